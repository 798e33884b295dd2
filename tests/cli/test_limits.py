"""Tests of the memory limit, of signals and of errors that arise outside the stitcher, through the command line."""

import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image

from panoweave.cli.main import main
from support.images import make_texture

COMMAND = [sys.executable, "-m", "panoweave", "stitch"]
# The peak RSS of a child process includes that of its parent, so a small process starts the command.
MEASURING_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux")


def save_tiles(directory, scale):
    scene = Image.fromarray(make_texture(2400, 1200)).resize((800, 400), Image.Resampling.BOX)
    for index, left in enumerate((0, 150, 300)):
        scene.crop((left, 0, left + 500, 400)).resize((500 * scale, 400 * scale)).save(directory / f"{index}.jpg")
    return str(directory)


def has_partial_output(directory):
    with suppress(FileNotFoundError):  # the file that tests write access exists only briefly
        return any(path.stat().st_size for path in directory.glob(".*.part"))
    return False


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return save_tiles(tmp_path_factory.mktemp("photos"), 1)


@requires_linux
def test_memory_stated_in_a_refusal_bounds_peak_rss(tmp_path, capsys):
    arguments = [save_tiles(tmp_path, 5), "-o", str(tmp_path / "a.hdr"), "--jobs", "16", "--motion", "translation"]
    assert main(["stitch", *arguments, "--memory", "256M"]) == 1
    required_mib = int(re.search(r"Use --memory (\d+)M", capsys.readouterr().err)[1])
    command = [sys.executable, "-c", MEASURING_SCRIPT, *COMMAND, *arguments, "--memory", f"{required_mib}M"]
    assert required_mib / 2 < int(subprocess.run(command, capture_output=True, check=True).stdout) <= required_mib


def test_whole_image_encoder_is_refused_before_rendering(photos, tmp_path, capsys):
    assert main(["stitch", photos, "-o", str(tmp_path / "a.avif"), "--scale", "16", "--memory", "1G"]) == 1
    assert re.search(r"Use --memory \d{4}M, reduce --width", capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--width", "--memory", "--parallax", "--scale", "--jobs"])
@pytest.mark.parametrize("digit_count", [400, 5000])
def test_oversized_number_is_a_usage_error(photos, tmp_path, flag, digit_count):
    assert main(["stitch", photos, "-o", str(tmp_path / "a.jpg"), flag, "9" * digit_count]) == 2


@requires_linux
def test_full_stdout_is_reported(photos, tmp_path):
    with Path("/dev/full").open("w") as stdout:
        command = [*COMMAND, photos, "-o", tmp_path / "a.jpg", "--json"]
        result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1 and result.stderr.endswith("Cannot write to stdout: no space left on device.\n")


@requires_linux
def test_sighup_removes_the_partial_output(photos, tmp_path):
    command = [*COMMAND, photos, "-o", tmp_path / "a.png", "--scale", "8", "--jobs", "1"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as process:
        while process.poll() is None and not has_partial_output(tmp_path):
            time.sleep(0.05)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 130 and not list(tmp_path.iterdir())


def test_unexpected_exception_has_a_traceback_only_when_verbose(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("panoweave.pipeline.export.write_image", lambda *arguments: 1 / 0)
    for flags in ([], ["--verbose"]):
        assert main(["stitch", photos, "-o", str(tmp_path / "a.jpg"), *flags]) == 1
        stderr = capsys.readouterr().err
        assert "Internal error" in stderr and ("Traceback" in stderr) == bool(flags)


def test_report_has_no_image_of_an_excluded_photo(photos, tmp_path):
    Image.fromarray(make_texture(500, 400, seed=5)).save(private_path := tmp_path / "private.jpg")
    pages = []
    for inputs in ([photos], [photos, str(private_path)]):
        main(["stitch", *inputs, "-o", str(tmp_path / "a.jpg"), "--report", str(tmp_path / "a.html"), "--force"])
        pages.append((tmp_path / "a.html").read_text("utf-8"))
    assert "private.jpg" in pages[1] and pages[0].count("data:image") == pages[1].count("data:image")
