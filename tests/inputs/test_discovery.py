"""Tests of input discovery in camera and microscope directories."""

import os

import numpy as np
import pytest
import tifffile
from PIL import Image

from panoweave.errors import PanoweaveError
from panoweave.inputs import discovery
from support.inputs import COLOR_IMAGE, GRAY_IMAGE, load_input_set, write_images


def test_discovery_skips_sidecar_hidden_and_generated_files(tmp_path):
    photo_names = ["DCIM/100/IMG_2.JPG", "DCIM/100/IMG_10.JPG", "DCIM/101/IMG_2.JPG"]
    sidecar_names = ["IMG_2.CR2", "IMG_2.xmp", "._IMG_2.JPG", "MVI_3.MOV", "MVI_3.THM", "IMG_2_thumb.jpg", "p.dzi"]
    hidden_names = [".Trashes/a.jpg", "THMBNL/C1.JPG", "DCIM/100/p_files/0/0_0.jpg", "tiles/.panoweave", "tiles/f0.jpg"]
    write_images(tmp_path, photo_names + [f"DCIM/100/{name}" for name in sidecar_names] + hidden_names)
    exif = Image.Exif()
    exif[0x0131] = "panoweave 1"
    Image.fromarray(COLOR_IMAGE).save(tmp_path / "panorama.jpg", exif=exif)
    input_set = load_input_set(tmp_path)
    assert [photo.path for photo in input_set.photos] == [tmp_path / name for name in photo_names]
    assert not input_set.excluded_photos
    assert input_set.notes == ["Used the JPEG of 1 RAW+JPEG pair."]
    assert tmp_path / "DCIM/100/IMG_2.CR2" in input_set.paths
    assert len(load_input_set(tmp_path, tmp_path / "panorama.jpg").photos) == 4


def test_video_only_directory_error_suggests_file_path(tmp_path):
    with pytest.raises(PanoweaveError, match="path of the video file"):
        load_input_set(write_images(tmp_path, ["pan.mp4"]))


def test_unreadable_subdirectory_is_reported(tmp_path, monkeypatch):
    write_images(tmp_path, ["1.jpg", "day2/2.jpg", "lost+found/3.jpg"])
    scan_directory = os.scandir

    def scan_root_only(directory):  # file modes do not restrict the root user
        if directory != str(tmp_path):
            raise PermissionError(13, "Permission denied")
        return scan_directory(directory)

    monkeypatch.setattr(os, "scandir", scan_root_only)
    (excluded,) = load_input_set(tmp_path).excluded_photos
    assert excluded.photo == str(tmp_path / "day2") and "Permission denied" in excluded.reason


def test_discovery_enforces_photo_count_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "MAX_PHOTO_COUNT", 2)
    with pytest.raises(PanoweaveError, match="more than 2 photos"):
        load_input_set(write_images(tmp_path, ["1.jpg", "2.jpg", "3.jpg"]))


@pytest.mark.parametrize(
    ("pattern", "channels"),
    [
        ("tile_{}_{}.tif", ["ch00", "ch01"]),
        ("tile{}_{}.tif", ["DAPI", "GFP"]),
        ("r1_c{}_{}.tif", ["Cy5", "FITC"]),
        ("r1_c{}_{}.tif", ["c0", "c1"]),
        ("r01c0{}f01-{}sk1.tif", ["ch1", "ch2"]),
        ("well_s{}_{}.TIF", ["w1", "w2"]),
        ("xy{}{}.tif", ["c1", "c2"]),
        ("{1}/tile{0}.tif", ["DAPI", "GFP"]),
        ("dapi_test/{1}-tile{0}.tif", ["C1", "C2"]),
        ("t{}_{}.tif", ["488nm", "561nm"]),
    ],
)
def test_channel_files_are_grouped_into_planes(tmp_path, pattern, channels):
    write_images(tmp_path, [pattern.format(tile, name) for tile in (1, 2, 3) for name in channels])
    input_set = load_input_set(tmp_path)
    assert [[name for name, _ in photo.decode_settings.channel_paths] for photo in input_set.photos] == [channels] * 3
    assert [plane.decode_raster(1).pixels[0, 0] - GRAY_IMAGE[0, 0] for plane in input_set.photos[1].planes] == [2, 3]
    assert len(input_set.paths) == 6 and channels[1] in input_set.notes[0]


@pytest.mark.parametrize(
    "pattern",
    ["r{}_c{}.tif", "c000{1}_r000{0}.tif", "row{}_x_c{}.tif", "dapi_{}_{}.tif", "arch{}_{}.tif", "t{}_c{}.jpg"],
)
def test_grid_indices_are_not_parsed_as_channels(tmp_path, pattern):
    write_images(tmp_path, [pattern.format(row, column) for row in (1, 2) for column in (1, 2)], COLOR_IMAGE)
    input_set = load_input_set(tmp_path)
    assert [photo.planes for photo in input_set.photos] == [()] * 4


def test_rig_camera_names_are_not_parsed_as_channels(tmp_path):
    assert len(load_input_set(write_images(tmp_path, ["ch1.jpg", "ch2.jpg", "ch3.jpg"], COLOR_IMAGE)).photos) == 3


def test_tiles_with_mismatched_planes_are_excluded(tmp_path):
    write_images(tmp_path, ["1_ch0.tif", "1_ch1.tif", "2_ch0.tif", "2_ch1.tif", "3_ch1.tif"])
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([GRAY_IMAGE] * 5))
    input_set = load_input_set(tmp_path)
    assert [item.reason for item in input_set.excluded_photos] == [
        "its tile has no channel ch0",
        "its plane count is 5, but that of most photos is 2",
    ]
    assert len(input_set.photos) == 2
