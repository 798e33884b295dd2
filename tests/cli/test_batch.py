"""Tests of `stitch -o DIRECTORY/`."""

import json

import pytest

from panoweave import simulation as sim
from panoweave.cli.main import main
from support.panoramas import LENS, save_photos


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """Two panoramas in `card`: photos 1 to 3, and photos 4 and 5."""
    monkeypatch.chdir(tmp_path)
    angles = [(yaw, 0) for yaw in (0, 10, 20, 130, 145)]
    return save_photos(tmp_path / "card", sim.simulate_captures(angles, LENS, noise=1))


@pytest.fixture
def run_batch(capsys):
    def run_command(*arguments):
        status = main(["stitch", "card", "-o", "out/", "--json", "--tuner", "off", *arguments])
        result = json.loads(capsys.readouterr().out)
        return status, [item["output"] for item in result["panoramas"] if not item.get("up_to_date")]

    return run_command


def test_outputs_are_named_after_first_and_last_photo(photos, run_batch, tmp_path):
    expected = ["out/photo1-photo3.png", "out/photo4-photo5.png"]
    assert run_batch("--format", "PNG", "--project", "p.json") == (0, expected)
    assert sorted(path.name for path in tmp_path.glob("*.json")) == ["p-photo1-photo3.json", "p-photo4-photo5.json"]


def test_second_run_renders_only_changed_panorama(photos, run_batch, tmp_path):
    photos[1].rename(tmp_path / "withheld.jpg")
    assert len(run_batch()[1]) == 2
    assert run_batch() == (0, [])
    (tmp_path / "withheld.jpg").rename(photos[1])
    assert run_batch() == (0, ["out/photo1-photo3.jpg"])


def test_edited_output_is_kept(photos, run_batch, tmp_path):
    photos[1].rename(tmp_path / "withheld.jpg")
    run_batch()
    (tmp_path / "out/photo1-photo3.jpg").write_bytes(b"retouched")
    (tmp_path / "withheld.jpg").rename(photos[1])
    (tmp_path / "out/photo4-photo5.jpg").unlink()
    assert run_batch() == (3, ["out/photo4-photo5.jpg"])
    assert (tmp_path / "out/photo1-photo3.jpg").read_bytes() == b"retouched"


def test_other_options_require_force(photos, run_batch):
    run_batch()
    assert run_batch("--width", "300") == (1, [])
    assert len(run_batch("--width", "300", "--force")[1]) == 2


def test_format_requires_directory(photos):
    assert main(["stitch", "card", "-o", "a.jpg", "--format", "png"]) == 2


def test_other_photos_with_equal_names_do_not_replace_an_output(photos, run_batch, tmp_path):
    run_batch()
    expected = (tmp_path / "out/photo1-photo3.jpg").read_bytes()
    (tmp_path / "card").rename(tmp_path / "first_card")
    save_photos(tmp_path / "card", sim.simulate_captures([(yaw, 0) for yaw in (200, 210, 220)], LENS, noise=1))
    status, (path,) = run_batch()
    assert status == 0 and path.startswith("out/photo1-photo3-")
    assert (tmp_path / "out/photo1-photo3.jpg").read_bytes() == expected


def test_missing_project_is_written_once(photos, run_batch, tmp_path):
    run_batch("--format", "hdr")
    assert len(run_batch("--format", "hdr", "--project", "p.pto")[1]) == len(list(tmp_path.glob("*.pto"))) == 2
    assert run_batch("--format", "hdr", "--project", "p.pto") == (0, [])
