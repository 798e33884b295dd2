"""Tests of photos that are passed as arrays, PIL images, bytes and open files."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

import panoweave
from panoweave import simulation
from support.inputs import COLOR_IMAGE, GRAY_IMAGE, load_input_set, make_swapped_icc_profile


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_in_memory_forms_equal_the_file(tmp_path, name):
    exif, path = Image.Exif(), tmp_path / name
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.FocalLengthIn35mmFilm] = 6, 28
    Image.fromarray(COLOR_IMAGE).save(path, exif=exif, icc_profile=make_swapped_icc_profile())
    with path.open("rb") as file, Image.open(path) as image:
        expected, *photos = load_input_set(path, path.read_bytes(), io.BytesIO(path.read_bytes()), file, image).photos
    assert len(photos) == 4 and expected.size == (75, 101) and expected.capture.focal_length
    for photo in photos:
        assert (photo.path, photo.capture, photo.icc_profile) == (None, expected.capture, expected.icc_profile)
        assert np.abs(photo.read_raster().pixels - expected.read_raster().pixels.astype(int)).mean() < 1


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "I", "I;16", "F", "CMYK", "YCbCr", "HSV", "RGBA"])
def test_pil_modes_are_converted(mode):
    image = Image.fromarray(GRAY_IMAGE).convert(mode)
    pixels = np.atleast_3d(load_input_set(image).photos[0].read_raster().pixels)
    assert pixels.mean() == pytest.approx(GRAY_IMAGE.mean(), abs=2)


def test_invalid_bytes_are_excluded_and_text_files_are_rejected():
    (excluded,) = load_input_set(COLOR_IMAGE, b"not an image").excluded_photos
    assert excluded.photo == "array 1" and "not an image" in excluded.reason
    with pytest.raises(panoweave.UsageError, match="mode='rb'"):
        load_input_set(io.StringIO("text"))


@pytest.mark.parametrize(("band_count", "gain"), [(4, 0.4), (4, 0.9), (4, 0), (6, 0.4)])
def test_bands_of_arrays_are_stitched(band_count, gain):
    rgb = simulation.generate_map_image((360, 180))
    bands = np.dstack([rgb, ((255 - rgb) * gain).astype(np.uint8)])[..., :band_count]
    image = panoweave.stitch([bands[:, :240], bands[:, 120:]], motion="translation", jobs=1)
    assert image.shape == bands.shape and np.abs(image - bands.astype(int)).mean() < 1


def test_mostly_opaque_fourth_channel_is_alpha():
    alpha = np.where(GRAY_IMAGE > 150, 255, 0).astype(np.uint8)
    (photo,) = load_input_set(np.dstack([COLOR_IMAGE, alpha])).photos
    assert not photo.planes and np.array_equal(photo.read_raster().alpha, alpha)
