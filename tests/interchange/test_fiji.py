"""Tests of reading and writing Fiji's TileConfiguration.txt."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import panoweave
from panoweave import simulation
from panoweave.errors import PanoweaveError
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.inputs.unresolved import UnresolvedSource
from panoweave.interchange.fiji import parse_tile_configuration, read_tile_configuration, write_tile_configuration
from panoweave.model.alignment import Alignment
from panoweave.model.photo import DecodeSettings, Photo, StageLocation

VALID_TEXT = "# Define the number of dimensions\ndim = 2\n\na.tif; ; (0.0, -3.5)\nb (2).tif; ; (1.205E2, 4)\n"
LENS, CANVAS = Lens((200, 100), 500), Canvas("rectilinear", 500, (99.5, 49.5), (900, 900))
deterministic = settings(derandomize=True, deadline=None, database=None)


def make_photos(directory, *names):
    return [Photo(UnresolvedSource(name), directory / name, LENS.size, "") for name in names]


def read_tile_positions(path, photos):
    return {index: position[:2] for index, position in read_tile_configuration(path, photos).positions.items()}


def read_positions_from_text(directory, text, names=("a.tif", "b (2).tif")):
    (directory / "tiles.txt").write_bytes(text.encode())
    return read_tile_positions(directory / "tiles.txt", make_photos(directory, *names))


def make_mosaic_alignment(photos, offsets, scale=1.0):
    poses = [
        np.array([[scale**index, 0, x / 500], [0, scale**index, y / 500], [0, 0, 1]])
        for index, (x, y) in enumerate(offsets)
    ]
    return Alignment(photos, [Camera(LENS, pose) for pose in poses], "translation")


@pytest.mark.parametrize(
    "text",
    [
        VALID_TEXT,
        "\ufeff" + VALID_TEXT.replace("\n", "\r\n"),
        "Slide 4, left half\n;;\n" + VALID_TEXT + "\n;;\n",
        VALID_TEXT.replace("; ; ", "\t\t").upper(),
        VALID_TEXT.replace("0.0, -3.5", "0,000, -3,500").replace("1.205E2", "120,500"),
        VALID_TEXT.replace("0.0, -3.5", "0,0,-3,5").replace("1.205E2, ", "120,5; "),
        VALID_TEXT.replace("; ; ", "; 0; ").replace("a.tif", "D:\\scans\\a.tif"),
        VALID_TEXT.replace("= 2", "= 3").replace(")\n", ", 0.0)\n") + "other.tif; ; (9, 9, 0)",
    ],
)
def test_reader_accepts_format_variants(tmp_path, text):
    assert read_positions_from_text(tmp_path, text) == {0: (0, -3.5), 1: (120.5, 4)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dim = 2", "no tiles"),
        ("a.tif; ; (1,200, 0)", "Line 1 .* thousands or decimals"),
        (VALID_TEXT.replace("0.0, -3.5", "0, 3, 5"), "Line 4 .* three numbers"),
        (VALID_TEXT[:-5], "Line 5"),
        (VALID_TEXT + "a.tif; ; (5, 5)", "second position"),
        (VALID_TEXT.replace(".tif", ".png"), "None of the tiles"),
    ],
)
def test_reader_reports_cause_of_invalid_file(tmp_path, text, message):
    with pytest.raises(PanoweaveError, match=message):
        read_positions_from_text(tmp_path, text)


def test_names_match_in_any_normal_form_and_unmatched_names_are_noted(tmp_path):
    (tmp_path / "tiles.txt").write_text("KO\u0308LN.tif; ; (1, 2)\nmissing.tif; ; (3, 4)", "utf-8")
    tiles = read_tile_configuration(tmp_path / "tiles.txt", make_photos(tmp_path, "köln.tif", "unlisted.tif"))
    assert tiles.positions == {0: (1, 2, 0)} and "missing.tif" in tiles.notes[0] and "unlisted.tif" in tiles.notes[1]


@pytest.mark.parametrize("z_offset", [1, -2])
def test_z_offsets_join_same_specimen_planes(tmp_path, z_offset):
    texture = simulation.generate_map_image((360, 160))[..., 1] // 3
    specimen = texture + np.arange(0, 160, 10, np.uint8).reshape(8, 2, 1, 1)  # z, channel, y, x
    for name, left, z in (("a", 0, 2), ("b", 120, 2 + z_offset)):
        tifffile.imwrite(
            tmp_path / f"{name}.tif",
            specimen[z : z + 4, ..., left : left + 240],
            imagej=True,
            metadata={"axes": "ZCYX"},
        )
    (tmp_path / "tiles.txt").write_text(f"dim = 3\na.tif; ; (0, 0, 0)\nb.tif; ; (120, 0, {z_offset})")
    panoweave.align(tmp_path, positions=tmp_path / "tiles.txt", exposure="off").panoramas[0].save(tmp_path / "p.json")
    panoweave.Panorama.load(tmp_path / "p.json").write(tmp_path / "out.ome.tif")
    actual, expected = tifffile.imread(tmp_path / "out.ome.tif"), specimen[2 + max(z_offset, 0) : 6 + min(z_offset, 0)]
    assert actual.shape == expected.shape and np.abs(actual - expected.astype(int)).mean() < 1


def test_series_of_one_file_round_trip(tmp_path):
    (photo,), path = make_photos(tmp_path, "slide.ome.tif"), tmp_path / "tiles.txt"
    photos = [replace(photo, decode_settings=DecodeSettings(series_index=index)) for index in (0, 3)]
    write_tile_configuration(make_mosaic_alignment(photos, [(0, 0), (150, 8)]), CANVAS, path)
    assert "slide.ome.tif; 3; (" in path.read_text()
    assert read_tile_positions(path, photos[::-1]) == {0: (150, 8), 1: (0, 0)}


def test_name_positions_its_tile_in_every_cycle(tmp_path):
    first, second = make_photos(tmp_path, "cycle1/a.tif", "cycle2/a.tif")
    (tmp_path / "tiles.txt").write_text("a.tif; ; (1, 2)")
    photos = [first, replace(second, stage_location=StageLocation(cycle_index=1))]
    assert read_tile_positions(tmp_path / "tiles.txt", photos) == {0: (1, 2), 1: (1, 2)}


def test_duplicate_filenames_are_resolved_by_directory(tmp_path):
    assert read_positions_from_text(tmp_path, "y/a.tif; ; (1, 2)", ["x/a.tif", "y/a.tif"]) == {1: (1, 2)}
    with pytest.raises(PanoweaveError, match="more of its path"):
        read_positions_from_text(tmp_path, "a.tif; ; (1, 2)", ["x/a.tif", "y/a.tif"])


@deterministic
@given(
    st.dictionaries(st.text("ab1é#,()_-", min_size=1, max_size=8), st.tuples(*[st.floats(-1e5, 1e5)] * 2), min_size=1)
)
def test_positions_round_trip(tmp_path_factory, offsets):
    path = tmp_path_factory.getbasetemp() / "tiles.txt"
    photos = make_photos(path.parent, *(f"{name}.tif" for name in offsets))
    assert write_tile_configuration(make_mosaic_alignment(photos, offsets.values()), CANVAS, path) == []
    assert np.allclose(list(read_tile_positions(path, photos).values()), list(offsets.values()), rtol=0, atol=1e-3)


def test_writer_uses_tile_pixels_and_reports_lossy_export(tmp_path):
    photos, path = make_photos(tmp_path, "a.tif", "b.tif"), tmp_path / "tiles.txt"
    write_tile_configuration(make_mosaic_alignment(photos, [(0, 0), (150, 8)]), CANVAS.scale_resolution(0.5), path)
    assert read_tile_positions(path, photos) == {0: (0, 0), 1: (150, 8)}
    (note,) = write_tile_configuration(make_mosaic_alignment(photos, [(0, 0), (150, 8)], scale=1.05), CANVAS, path)
    assert "only translations" in note


@deterministic
@given(st.integers(0, len(VALID_TEXT)), st.integers(0, 6), st.text("019-.,;e()# \n", max_size=5))
def test_fuzzed_file_parses_or_raises_panoweave_error(offset, deleted_count, inserted_text):
    try:
        tiles = parse_tile_configuration(
            VALID_TEXT[:offset] + inserted_text + VALID_TEXT[offset + deleted_count :], Path("tiles.txt")
        )
    except PanoweaveError as error:
        assert "tiles.txt" in str(error)
    else:
        assert np.isfinite(list(tiles.values())).all()
