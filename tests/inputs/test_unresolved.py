"""Tests of reopening the photos of a project."""

import shutil

import numpy as np
import pytest
from PIL import Image

from panoweave.errors import PanoweaveError
from panoweave.inputs.masks import attach_masks
from panoweave.inputs.unresolved import resolve_photos
from support.inputs import (
    COLOR_IMAGE,
    GRAY_IMAGE,
    load_input_set,
    make_swapped_icc_profile,
    round_trip_records,
    write_images,
)


def test_records_restore_identical_pixels_after_relocation(tmp_path, executor):
    old_directory = write_images(tmp_path / "before", ["mask.jpg", "t/1_ch0.tif", "t/1_ch1.tif"])
    write_images(old_directory, ["in/1.jpg"], COLOR_IMAGE)
    Image.fromarray(COLOR_IMAGE).save(old_directory / "in/2.png", icc_profile=make_swapped_icc_profile())
    photos = load_input_set(old_directory / "in").photos[1:] + load_input_set(old_directory / "t").photos
    photos = attach_masks(photos, [(None, old_directory / "mask.jpg")])
    expected_pixels = [photo.read_raster().pixels for photo in photos]
    unresolved = round_trip_records(photos, old_directory, tmp_path / "after")
    shutil.move(old_directory, tmp_path / "after")
    restored = resolve_photos(unresolved, executor)
    for photo, pixels in zip(restored, expected_pixels, strict=True):
        assert np.array_equal(photo.read_raster().pixels, pixels)
    assert restored[0].input_index == 1 and len(restored[1].planes) == 2
    assert restored[0].masks[0].decode_raster(1).size == (101, 75)


def test_resolving_reports_modified_or_missing_photo(tmp_path, executor):
    photos = load_input_set(write_images(tmp_path, ["1.jpg", "2.jpg"])).photos
    unresolved = round_trip_records(photos, tmp_path, tmp_path)
    for pixels, message in [(COLOR_IMAGE, "2.jpg has changed"), (GRAY_IMAGE[:50], "2.jpg is 101 × 50")]:
        write_images(tmp_path, ["2.jpg"], pixels)
        with pytest.raises(PanoweaveError, match=message):
            resolve_photos(unresolved, executor)
    (tmp_path / "1.jpg").unlink()
    with pytest.raises(PanoweaveError, match=r"1\.jpg is missing"):
        resolve_photos(unresolved, executor)


def test_resolving_rejects_array_photo(tmp_path, executor):
    unresolved = round_trip_records(load_input_set(GRAY_IMAGE).photos, tmp_path, tmp_path)
    with pytest.raises(PanoweaveError, match="made from arrays"):
        resolve_photos(unresolved, executor)
