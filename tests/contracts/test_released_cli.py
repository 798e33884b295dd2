"""Commands, flags, default output names, exit statuses and `--json` keys, as the user documentation shows them."""

import importlib.metadata
import json
import re
import signal
import subprocess
import sys
import time
import urllib.request

import cv2
import numpy as np
import pytest

import panoweave

# Each entry is a flag, followed by its enumerated values.
ALIGNMENT_FLAGS = [
    "--motion auto rotation translation similarity affine homography",
    "--parallax auto off",
    "--detector auto corners sift orb mops akaze",
    "--estimator auto ransac ces hough incremental hashing",
    "--tuner on off",
    *["--mask", "--points", "--lens", "--positions", "--reference"],
]
VIEW_FLAGS = [
    "--projection auto rectilinear cylindrical mercator equirectangular transverse transverse-mercator stereographic "
    "fisheye panini",
    "--crop auto inside none",
    *["--yaw", "--pitch", "--roll", "--scale", "--width"],
]
IMAGE_FLAGS = [
    "--interpolation cubic linear nearest",
    "--depth auto 8 16 float",
    "--fill none fast neural",
    *["--fill-model", "--fill-prompt", "--quality", "--strip-metadata"],
]
BLEND_FLAGS = ["--exposure auto off", "--blend auto multiband two-band feather none"]
RUN_FLAGS = ["--jobs", "--memory", "--cluster", "--force"]
OUTPUT_FLAGS = ["-o", "--output"]
RENDER_FLAGS = [*VIEW_FLAGS, *IMAGE_FLAGS, *BLEND_FLAGS, *RUN_FLAGS, *OUTPUT_FLAGS, "--report"]
COMMAND_FLAGS = {
    "stitch": [*ALIGNMENT_FLAGS, *RENDER_FLAGS, "--project", "--layers"],
    "align": [*ALIGNMENT_FLAGS, *RENDER_FLAGS],
    "render": [*RENDER_FLAGS, "--project", "--layers", "--photos"],
    "demo": [*VIEW_FLAGS, *RUN_FLAGS],
    "rectify": [*IMAGE_FLAGS, *RUN_FLAGS, *OUTPUT_FLAGS, "--corners", "--lens", "--scale", "--width"],
    "calibrate": [*OUTPUT_FLAGS, "--board", "--aruco", "--jobs", "--force"],
    "serve": ["--port", "--no-open", "--jobs", "--memory"],
    "train": [*OUTPUT_FLAGS, "--count", "--scene", "--towns", "--seed", "--cache", "--jobs", "--force"],
    "scene": [*OUTPUT_FLAGS, "--minutes", "--steps", "--field grid mlp", "--lens", "--view", "--jobs", "--force"],
}
SUMMARY_KEYS = {"panoramas", "left_out", "notes", "seconds"}
PANORAMA_KEYS = {"output", "project", "photos", "size", "projection", "motion", "inferred", "recipes", "notes"}
QUALITY_KEYS = {
    *["ties", "tie_median_px", "tie_p90_px", "overlap_mse", "overlap_psnr", "overlap_ssim"],
    *["seam_step", "source_mse", "histogram_difference"],
}
requires_posix_signals = pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")


def start_command(arguments, working_directory):
    return subprocess.Popen(
        [sys.executable, "-m", "panoweave", *map(str, arguments)],
        cwd=working_directory,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell job ignores SIGINT
    )


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_help_lists_flags_and_values(command, run_command):
    help_text = run_command(command, "--help").stdout
    assert set(re.findall(r"[\w-]+", help_text)) >= {flag.split()[0] for flag in COMMAND_FLAGS[command]} | {"--json"}
    for flag, *values in map(str.split, COMMAND_FLAGS[command]):
        if values:
            assert set(re.findall(r"[\w-]+", re.search(rf"{flag} (\S+)", help_text)[1])) >= set(values), flag


def test_version_flag_prints_package_version(run_command):
    assert run_command("--version").stdout.split() == ["panoweave", panoweave.__version__]


def test_distribution_declares_script_and_extras():
    distribution = importlib.metadata.distribution("panoweave")
    assert set(distribution.metadata.get_all("Provides-Extra")) >= {"web", "raw", "heif", "dask", "neural"}
    assert "panoweave" in distribution.entry_points.select(group="console_scripts").names


def test_stitch_prints_released_json_keys(run_json_command, row_paths, fixture_directory, tmp_path):
    unrelated_path, mask_directory = fixture_directory / "unrelated.png", fixture_directory / "masks"
    summary = run_json_command(
        *["stitch", *row_paths, unrelated_path, "--tuner", "off"],
        *["--project", "out.json", "--layers", "layers", "--report", "report.html"],
        *["--mask", mask_directory / "drop.png", "--mask", f"1.jpg={mask_directory / 'keep.png'}"],
    )
    assert summary.keys() >= SUMMARY_KEYS and "error" not in summary
    assert summary["seconds"].keys() >= {"features", "colour", "rendering", "scoring", "layers", "report"}
    [entry], [excluded] = summary["panoramas"], summary["left_out"]
    assert excluded["photo"] == str(unrelated_path) and excluded["reason"]
    assert entry.keys() >= PANORAMA_KEYS
    assert (entry["output"], entry["project"], entry["motion"]) == ("panorama.jpg", "out.json", "rotation")
    assert (entry["photos"], entry["inferred"]) == ([str(path) for path in row_paths], [])
    assert entry["recipes"] and all(isinstance(strategy, str) for strategy in entry["recipes"])
    assert entry["size"] == list(cv2.imread(str(tmp_path / "panorama.jpg")).shape[1::-1])
    assert all(entry["quality"][key] >= 0 for key in QUALITY_KEYS)
    assert entry["quality"]["pairs"]
    assert all(pair.keys() >= QUALITY_KEYS | {"photos", "weak"} for pair in entry["quality"]["pairs"])
    assert {path.name for path in (tmp_path / "layers").glob("*.tif")} == {"1-0.tif", "2-1.tif", "3-2.tif"}
    assert '<meta name="generator" content="panoweave' in (tmp_path / "report.html").read_text("utf-8")[:512]
    assert [len(photo["masks"]) for photo in json.loads((tmp_path / "out.json").read_text())["photos"]] == [1, 2, 1]


def test_stitch_numbers_outputs_and_exits_3_on_partial_failure(run_json_command, row_paths, tmp_path):
    generator = np.random.default_rng(0)
    texture = cv2.resize(generator.integers(0, 256, (12, 420, 3), np.uint8), (4200, 120), interpolation=cv2.INTER_CUBIC)
    cv2.imwrite(str(tmp_path / "left.png"), texture[:, :2500])
    cv2.imwrite(str(tmp_path / "right.png"), texture[:, 1700:])
    arguments = ["stitch", *row_paths, "left.png", "right.png", "--tuner", "off"]
    summary = run_json_command(*arguments, "-o", "out.jpg")
    assert [entry["output"] for entry in summary["panoramas"]] == ["out.jpg", "out-2.jpg"]
    # At scale 4, only the second panorama exceeds the WebP limit of 16,383 pixels per side.
    summary = run_json_command(*arguments, "-o", "out.webp", "--scale", "4", expected_status=3)
    assert summary["error"] and [entry["output"] for entry in summary["panoramas"]] == ["out.webp"]


def test_align_writes_fiji_positions(run_json_command, fixture_directory, tmp_path):
    summary = run_json_command(
        *["align", fixture_directory / "tiles", "--positions", fixture_directory / "TileConfiguration.txt"],
        *["--motion", "translation", "--parallax", "off", "-o", "registered.txt"],
    )
    [entry] = summary["panoramas"]
    assert summary.keys() >= SUMMARY_KEYS and entry.keys() >= PANORAMA_KEYS | {"quality"}
    assert (entry["output"], entry["project"]) == (None, "registered.txt")
    text = (tmp_path / "registered.txt").read_text()
    assert "dim = 2" in text
    positions = np.array(re.findall(r"; ; \((.+), (.+)\)", text), float)
    np.testing.assert_allclose(np.diff(positions, axis=0), [(100, 3), (100, 3)], atol=0.3)


def test_render_replaces_output_only_with_force(run_command, fixture_directory, row_paths, tmp_path):
    (tmp_path / "out.png").write_text("existing")
    arguments = ["render", fixture_directory / "row.json", "-o", "out.png", "--width", "150", "--photos", *row_paths]
    run_command(*arguments, expected_status=1)
    assert (tmp_path / "out.png").read_text() == "existing"
    result = run_command(*arguments, "--force")
    assert result.stdout == "" and "out.png" in result.stderr
    assert cv2.imread(str(tmp_path / "out.png")).shape[1] == 150


def test_rectify_writes_default_output(run_json_command, row_paths):
    summary = run_json_command("rectify", row_paths[0], "--corners", "50,50", "350,50", "350,200", "50,200")
    [entry] = summary["panoramas"]
    assert entry.keys() >= PANORAMA_KEYS
    assert (entry["output"], entry["size"]) == ("rectified.jpg", pytest.approx([300, 150], abs=1))


def test_demo_writes_photos_and_panorama(run_json_command, tmp_path):
    summary = run_json_command("demo", "demo", "--width", "300")
    assert "shooting" in summary["seconds"]
    assert len(summary["panoramas"][0]["photos"]) == len(list((tmp_path / "demo" / "photos").iterdir()))
    assert cv2.imread(str(tmp_path / "demo" / "panorama.jpg")).shape[1] == 300


def test_calibrate_writes_lens_file(run_json_command, tmp_path):
    board = np.pad(np.kron(np.indices((7, 9)).sum(axis=0) % 2 * 255, np.ones((40, 40))), 40, constant_values=255)
    intrinsics = np.array([[1050, 0, 599.5], [0, 1050, 449.5], [0, 0, 1]])  # supersampled by a factor of 3
    (tmp_path / "boards").mkdir()
    for index in range(6):
        rotation = cv2.Rodrigues(np.array([0.5 * np.cos(index), 0.5 * np.sin(index), 0.1 * index]))[0]
        translation = np.array([90 * np.cos(2 * index), 40 * np.sin(2 * index), 650]) - rotation @ (220, 180, 0)
        homography = intrinsics @ np.column_stack([rotation[:, :2], translation])
        view = cv2.warpPerspective(board.astype(np.uint8), homography, (1200, 900), borderValue=200)
        cv2.imwrite(str(tmp_path / f"boards/{index}.png"), cv2.resize(view, (400, 300), interpolation=cv2.INTER_AREA))
    summary = run_json_command("calibrate", "boards", "--board", "8x6")
    assert summary.keys() >= {"output", "lens", "reprojection_error", "photos", "left_out", "seconds"}
    assert summary["lens"].keys() >= {"size", "focal", "distortion", "shift", "circle"}
    assert summary["seconds"].keys() >= {"boards", "lens"}
    assert summary["output"] == "lens.json" and summary["reprojection_error"] < 0.5
    lens = json.loads((tmp_path / "lens.json").read_text())
    assert (lens["format"], lens["version"], lens["size"]) == ("panoweave lens", 1, [400, 300])
    assert (lens["focal"], len(lens["distortion"]), len(lens["shift"])) == (pytest.approx(350, rel=0.02), 3, 2)


def test_train_writes_tuner_file(run_json_command, fixture_directory, tmp_path):
    summary = run_json_command("train", fixture_directory / "row", "--towns", "0", "--count", "20", "--seed", "0")
    assert (summary["output"], summary["jobs"], summary["sources"]) == ("tuner.json", 20, 1)
    assert summary["seconds"].keys() >= {"linking", "warping", "learning"}
    tuner, released = (json.loads((path / "tuner.json").read_text()) for path in (tmp_path, fixture_directory))
    assert tuner["format"] == "panoweave tuner 1"
    assert all(tuner[network].keys() >= released[network].keys() for network in ("linking", "warping"))


def test_failure_exits_1_with_json(run_json_command, row_paths, tmp_path):
    (tmp_path / "truncated.jpg").write_bytes(b"\xff\xd8\xff")
    summary = run_json_command("stitch", row_paths[0], "truncated.jpg", expected_status=1)
    assert summary.keys() >= SUMMARY_KEYS - {"notes"} and summary["error"] and summary["panoramas"] == []
    assert "truncated.jpg" in [excluded["photo"] for excluded in summary["left_out"]]


@pytest.mark.parametrize("arguments", ["no-such-command", "stitch a.jpg b.jpg --blend invalid", "train --count -1"])
def test_usage_error_exits_2_with_json(arguments, run_json_command):
    assert run_json_command(*arguments.split(), expected_status=2)["error"]


@requires_posix_signals
def test_interrupt_exits_130_without_partial_file(fixture_directory, tmp_path):
    arguments = ["render", fixture_directory / "row.json", "-o", "out.png", "--scale", "16", "--jobs", "1", "--json"]
    with start_command(arguments, tmp_path) as process:
        while process.poll() is None and not any(tmp_path.iterdir()):
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        stdout, _ = process.communicate(timeout=60)
    assert process.returncode == 130 and json.loads(stdout)["error"]
    assert not list(tmp_path.iterdir())


@requires_posix_signals
def test_serve_prints_loopback_address(tmp_path):
    pytest.importorskip("starlette")
    pytest.importorskip("uvicorn")
    with start_command(["serve", "--no-open", "--jobs", "1", "--memory", "256M", "--json"], tmp_path) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
            with opener.open(address, timeout=60) as response:
                assert response.headers.get_content_type() == "text/html"
        finally:
            process.send_signal(signal.SIGINT)
        stdout, _ = process.communicate(timeout=60)
    assert process.returncode == 0 and json.loads(stdout)["address"] == address
