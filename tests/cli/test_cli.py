import json
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from importlib import import_module
from pathlib import Path

import PIL.Image
import pytest

import panoweave
from panoweave import simulation as sim
from panoweave.cli.main import COMMANDS, main
from panoweave.options import Options, get_option_choices
from support.panoramas import LENS, save_photos

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    return save_photos(
        tmp_path_factory.mktemp("cli"), sim.simulate_captures(sim.generate_row_angles(4), LENS, angle_jitter=1, noise=1)
    )[0].parent


@pytest.fixture
def run_cli(source_directory, tmp_path, monkeypatch, capsys):
    """Return a function that runs the CLI in a temporary directory containing `photos`.

    The function returns (exit status, parsed JSON output, stderr summary).
    """
    shutil.copytree(source_directory, tmp_path / "photos")
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments):
        status = main([*arguments, "--json"])
        stdout, stderr = capsys.readouterr()
        return status, json.loads(stdout), stderr

    return run_cli


def add_second_panorama(directory):
    map_image = sim.generate_map_image((700, 300))
    for name, left in (("map1.jpg", 0), ("map2.jpg", 250)):
        sim.save_jpeg(directory / name, map_image[:, left : left + 450])


def test_stitch_reports_output_in_json_and_summary(run_cli):
    status, result, summary = run_cli("stitch", "photos")
    (panorama,) = result["panoramas"]
    assert (status, panorama["output"], len(panorama["photos"]), result["left_out"]) == (0, "panorama.jpg", 4, [])
    assert (panorama["projection"], panorama["motion"]) == ("cylindrical", "rotation")
    assert list(PIL.Image.open("panorama.jpg").size) == panorama["size"]
    assert result["seconds"]["rendering"] > 0
    assert "panorama.jpg: 4 photos" in summary


def test_align_then_render_is_byte_identical_to_stitch(run_cli, tmp_path):
    run_cli("stitch", "photos/photo3.jpg", "--jobs", "1", "photos/photo1.jpg", "photos", "-o", "a.jpg")
    run_cli("align", "photos", "-o", "p.json")
    run_cli("render", "p.json", "-o", "b.jpg", "--memory", "300M")
    assert (tmp_path / "a.jpg").read_bytes() == (tmp_path / "b.jpg").read_bytes()
    assert run_cli("render", "p.json", "--projection", "panini", "--width", "300")[1]["panoramas"][0]["size"][0] == 300


def test_stitch_numbers_outputs_and_skips_generated_files(run_cli, tmp_path):
    add_second_panorama(tmp_path / "photos")
    for _ in range(2):
        _, result, _ = run_cli("stitch", ".", "--project", "p.json", "--force")
        records = [(p["output"], p["project"], len(p["photos"])) for p in result["panoramas"]]
        assert records == [("panorama.jpg", "p.json", 4), ("panorama-2.jpg", "p-2.json", 2)]
        assert result["left_out"] == []


def test_foreign_file_at_derived_path_aborts_before_writing(run_cli, tmp_path):
    add_second_panorama(tmp_path / "photos")
    (tmp_path / "panorama-2.jpg").write_text("user data")
    status, result, _ = run_cli("stitch", "photos", "--force")
    assert (status, (tmp_path / "panorama-2.jpg").read_text()) == (1, "user data")
    assert "did not write it" in result["error"]
    assert not (tmp_path / "panorama.jpg").exists()


def test_partial_failure_exits_with_status_3(run_cli, tmp_path):
    add_second_panorama(tmp_path / "photos")
    status, result, _ = run_cli("stitch", "photos", "--projection", "rectilinear", "--yaw", "125", "--scale", "0.3")
    assert (status, len(result["panoramas"])) == (3, 1)
    assert "edge-on" in result["error"]


def test_stitch_excludes_and_reports_corrupt_files(run_cli, tmp_path):
    (tmp_path / "photos/cut.jpg").write_bytes((tmp_path / "photos/photo1.jpg").read_bytes()[:9000])
    (tmp_path / "photos/text\x1b[2J.jpg").write_text("hello")
    status, result, summary = run_cli("stitch", "photos")
    assert (status, len(result["panoramas"][0]["photos"])) == (0, 4)
    assert [item["photo"][7:10] for item in result["left_out"]] == ["cut", "tex"]
    assert "\x1b" not in summary


def test_project_save_failure_after_render_exits_with_status_3(run_cli, tmp_path):
    (tmp_path / "photos/photo1.jpg").rename(tmp_path / "photos/photo;1.jpg")
    status, result, _ = run_cli("stitch", "photos", "--project", "tiles.txt")
    assert (status, [(p["output"], p["project"]) for p in result["panoramas"]]) == (3, [("panorama.jpg", None)])
    assert run_cli("align", "photos", "-o", "tiles.txt", "--report", "r.html")[0] == 1


def test_failed_stitch_lists_excluded_photos(run_cli):
    assert len(run_cli("stitch", "photos/photo1.jpg", "photos/photo4.jpg")[1]["left_out"]) == 2


def test_render_never_overwrites_mask_or_unused_input(run_cli, tmp_path):
    size = PIL.Image.open("photos/photo1.jpg").size
    sim.save_jpeg(tmp_path / "photos/unmatched.jpg", sim.generate_map_image(size))
    PIL.Image.new("L", size, 255).save("mask.png")
    run_cli("align", "photos", "--mask", "mask.png", "-o", "p.json")
    for output_path in ("mask.png", "photos/unmatched.jpg"):
        assert (
            "cannot be replaced"
            in run_cli("render", "p.json", "--photos", "photos", "-o", output_path, "--force")[1]["error"]
        )


def test_stitch_rejects_all_black_mask(run_cli):
    PIL.Image.new("L", PIL.Image.open("photos/photo1.jpg").size).save("mask.png")
    assert "black all over" in run_cli("stitch", "photos", "--mask", "mask.png")[1]["error"]


def test_crop_override_preserves_pto_projection(run_cli):
    run_cli("align", "photos", "-o", "p.pto", "--projection", "fisheye")
    assert run_cli("render", "p.pto", "--crop", "none")[1]["panoramas"][0]["projection"] == "fisheye"


def test_glob_patterns_expand_without_shell(run_cli, tmp_path):
    (tmp_path / "photos").rename(tmp_path / "day [1]")
    assert len(run_cli("stitch", "day [1]/photo?.*")[1]["panoramas"][0]["photos"]) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_non_unicode_filename_stitches_but_fails_project_save(run_cli, tmp_path):
    (tmp_path / "photos/photo1.jpg").rename(tmp_path / "photos/caf\udce9.jpg")
    assert run_cli("stitch", "photos", "-o", "caf\udce9.cube.json", "--width", "300")[0] == 0
    assert "not valid Unicode; rename it" in run_cli("align", "photos", "-o", "p.json")[1]["error"]


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_broken_symlinks_and_overlong_paths_are_reported(run_cli, tmp_path):
    (tmp_path / "photos/gone.jpg").symlink_to("nowhere")
    (tmp_path / "photos/loop.jpg").symlink_to("loop.jpg")
    assert [item["photo"][7:] for item in run_cli("stitch", "photos")[1]["left_out"]] == ["gone.jpg", "loop.jpg"]
    long_name = "x" * 300
    for arguments in ([long_name], ["--layers", long_name], ["--mask", long_name], ["--tuner", long_name]):
        assert long_name in run_cli("stitch", "photos", *arguments, "--force")[1]["error"]


@pytest.mark.parametrize(
    ("command_line", "expected_status", "message"),
    [
        ("stitch photos/photo1.jpg", 1, "at least two photos"),
        ("stitch photos/photo1.jpg photos/photo4.jpg", 1, "make no panorama"),
        ("stitch empty", 1, "no photos in empty"),
        ("stitch nowhere", 1, "nowhere does not exist"),
        ("stitch photos -o nowhere/p.jpg", 1, "directory nowhere does not exist"),
        ("stitch photos -o photos/photo1.jpg --force", 1, "cannot be replaced"),
        ("stitch photos -o p.gif", 2, "output format"),
        ("stitch photos --blend soft", 2, "Choose from"),
        ("stitch photos --quality 90%", 2, "Give an integer from 1 up to 100."),
        ("stitch photos --parallax 99", 2, "Choose from auto, off, an integer from 0 up to 32."),
        ("stitch photos/*.png", 1, "*.png does not exist"),
        ("stitch photos --width 70000", 1, "65,500"),
        ("stitch", 2, "PHOTOS"),
        ("stich photos", 2, "invalid choice"),
        ("align photos -o p.jpg", 2, "ends in .json"),
        ("render photos/photo1.jpg", 1, "photo1.jpg is not a .json or .pto project"),
    ],
)
def test_invalid_input_prints_single_error_and_writes_nothing(
    run_cli, tmp_path, command_line, expected_status, message
):
    (tmp_path / "empty").mkdir()
    initial_mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}
    exit_status, result, summary = run_cli(*command_line.split())
    assert (exit_status, summary) == (expected_status, f"panoweave: {result['error']}\n")
    assert message in result["error"]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()} == initial_mtimes


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_imports_and_prints_help(command, capsys):
    assert callable(import_module(f"panoweave.cli.commands.{command}").run_command)
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    help_text = capsys.readouterr().out
    assert f"usage: panoweave {command}" in help_text
    assert "-v, --verbose" in help_text


@pytest.mark.parametrize("name", panoweave.__all__)
def test_every_package_export_imports(name):
    assert getattr(panoweave, name).__name__ == name


def test_verbose_prints_escaped_debug_records_for_one_call_only(run_cli):
    handlers = list(logging.getLogger("panoweave").handlers)
    _, _, verbose_summary = run_cli("stitch", "photos", "-v", "-o", "a\u200e.jpg")
    assert "runtime.job: stage=rendering\n" in verbose_summary
    assert "path=a\\u200e.jpg" in verbose_summary
    assert "\u200e" not in verbose_summary
    assert "stage=" not in run_cli("stitch", "photos")[2]
    assert logging.getLogger("panoweave").handlers == handlers


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudoterminal")
def test_log_record_erases_progress_bar_line():
    script = """
import logging
from panoweave.cli import log, progress
progress.DISPLAY_DELAY_SECONDS = -1
with log.display_log_records(True), progress.display_progress() as update_progress:
    update_progress("reading", 1, 2)
    logging.getLogger("panoweave.test").debug("path=[red]a.jpg")
"""
    controller, terminal = os.openpty()
    try:
        subprocess.run([sys.executable, "-c", script], stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
        output = os.read(controller, 1 << 16).decode(errors="replace")
    finally:
        os.close(terminal)
        os.close(controller)
    assert "\x1b[2Ktest: path=[red]a.jpg\r\n" in output


def test_library_log_records_print_nothing_by_default():
    script = "import logging, panoweave; logging.getLogger('panoweave.test').error('message')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""


def test_missing_extra_error_names_interpreter_and_requirements(run_cli, monkeypatch):
    monkeypatch.setattr("panoweave.cli.commands.serve.find_spec", lambda name: None)
    monkeypatch.setattr(sys, "executable", "/my env/python")
    status, result, _ = run_cli("serve")
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    command = shlex.split(result["error"].partition(": ")[2])
    assert (status, command[:4]) == (1, ["/my env/python", "-m", "pip", "install"])
    assert sorted(command[4:]) == sorted(project["optional-dependencies"]["web"])


def test_interrupted_job_reports_written_panorama(run_cli, monkeypatch):
    def interrupt_scoring(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("panoweave.quality.metrics.evaluate_quality", interrupt_scoring)
    status, result, _ = run_cli("stitch", "photos")
    assert (status, [panorama["output"] for panorama in result["panoramas"]]) == (130, ["panorama.jpg"])


def test_demo_registers_all_photos(run_cli):
    status, result, _ = run_cli("demo", "new/demo", "--width", "400")
    assert (status, len(result["panoramas"][0]["photos"])) == (0, 7)
    assert PIL.Image.open("new/demo/panorama.jpg").width == 400


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_sigint_exits_with_status_130_and_removes_partial_output(source_directory, tmp_path):
    # A background shell ignores SIGINT, and child processes inherit that.
    script = (
        "import signal; from panoweave.cli.main import run_program; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); run_program()"
    )
    command = [sys.executable, "-c", script, "stitch", source_directory, "--scale", "16", "-o", tmp_path / "p.tif"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob(".*.part")):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1] == "panoweave: Interrupted.\n"
    assert process.returncode == 130
    assert not list(tmp_path.iterdir())


def test_cli_entry_point_does_not_import_numpy():
    script = "import sys, panoweave.cli.main; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe is another error there")
def test_closed_stdout_pipe_exits_with_status_0(source_directory, tmp_path):
    command = [sys.executable, "-m", "panoweave", "align", source_directory, "-o", tmp_path / "p.json", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.close()
    assert process.returncode == 0


def test_default_stitch_does_not_import_slow_dependencies(source_directory, tmp_path):
    script = "import sys, panoweave; panoweave.align(sys.argv[1]).panoramas[0].write(sys.argv[2]); print(*sys.modules)"
    loaded_modules = subprocess.check_output(
        [sys.executable, "-c", script, source_directory, tmp_path / "p.jpg"], text=True
    ).split()
    assert not {"torch", "scipy", "dask", "rich", "tifffile"} & set(loaded_modules)


@pytest.fixture(scope="module")
def options_reference():
    return (REPOSITORY_ROOT / "docs/reference/options.md").read_text("utf-8")


def test_reference_documents_every_command(options_reference):
    assert [command for command in COMMANDS if f"panoweave {command}" not in options_reference] == []


@pytest.mark.parametrize("name", Options.__struct_fields__)
def test_reference_lists_each_choice_in_row_of_its_option(options_reference, name):
    rows = re.findall(rf"^\| `--{name.replace('_', '-')}[` ].*", options_reference, re.MULTILINE)
    assert rows
    assert [choice for choice in get_option_choices(name) if f"`{choice}`" not in rows[0]] == []
