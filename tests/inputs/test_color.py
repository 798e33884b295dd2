"""Tests of color spaces and value ranges, from the input files to the panorama."""

import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

import panoweave
from panoweave import simulation
from panoweave.inputs.color import unify_colors
from panoweave.inputs.decoders.color_space import create_gamma_profile, create_profile
from support.inputs import COLOR_IMAGE, load_input_set

P3_PROFILE = create_gamma_profile(12)


@pytest.fixture(scope="module")
def mosaic():
    return simulation.generate_map_image((360, 180))


def write_tiles(directory, pixels, **options):
    photometric = "rgb" if pixels.ndim == 3 else "minisblack"
    for left in (0, 120):
        tifffile.imwrite(directory / f"m{left}.tif", pixels[:, left : left + 240], photometric=photometric, **options)


def align_tiles(directory, **options):
    return panoweave.align(directory, motion="translation", exposure="off", jobs=1, **options).panoramas[0]


@pytest.mark.parametrize("is_gray", [False, True])
def test_excluded_photo_does_not_change_pixels_or_profile(tmp_path, mosaic, is_gray):
    write_tiles(
        tmp_path, mosaic[..., 1] * np.uint16(9) if is_gray else mosaic, iccprofile=None if is_gray else P3_PROFILE
    )
    expected = align_tiles(tmp_path)
    Image.fromarray(COLOR_IMAGE).save(tmp_path / "a.png", icc_profile=create_gamma_profile(9))
    actual = align_tiles(tmp_path)
    assert np.array_equal(actual.render(), expected.render())
    assert [photo.icc_profile for photo in actual.photos] == [None if is_gray else P3_PROFILE] * 2


def test_unrelated_photos_do_not_outvote_tiles_with_planes(tmp_path, mosaic):
    for left in (0, 120):
        tifffile.imwrite(
            tmp_path / f"{left}.tif", mosaic[:, left : left + 240], photometric="minisblack", planarconfig="contig"
        )
    for name in "abc":
        Image.fromarray(COLOR_IMAGE).save(tmp_path / f"{name}.png")
    assert align_tiles(tmp_path).render().shape == (3, 180, 360)


@pytest.mark.parametrize("names", ["abc", "cab"])
def test_largest_gamut_is_selected_for_any_names(tmp_path, names):
    for name, profile in zip(names, (None, None, P3_PROFILE), strict=True):
        Image.fromarray(COLOR_IMAGE).save(tmp_path / f"{name}.png", icc_profile=profile)
    assert {photo.icc_profile for photo in unify_colors(load_input_set(tmp_path).photos)} == {P3_PROFILE}


@pytest.mark.parametrize(("index", "is_adobe_rgb"), [("R03", True), ("R98", False)])
def test_dcf_option_file_has_adobe_rgb_profile(tmp_path, index, is_adobe_rgb):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 65535, ExifTags.IFD.Interop: {1: index}}
    Image.fromarray(COLOR_IMAGE).save(tmp_path / "a.jpg", exif=exif)
    assert load_input_set(tmp_path).photos[0].icc_profile == (create_profile("adobergb") if is_adobe_rgb else None)


@pytest.mark.parametrize(("transfer_code", "signals"), [(16, (0.3790, 0.5807, 0.7518)), (18, (0.4233, 0.75, 1.0))])
def test_hdr_transfer_is_tone_mapped(transfer_code, signals):
    """`signals` encode a gray card, reference white and a highlight."""
    pixels = np.broadcast_to(np.rint(np.repeat(signals, 16) * 65535).astype(np.uint16)[:, None], (16, 48, 3))
    data, chunk = cv2.imencode(".png", pixels.copy())[1].tobytes(), b"cICP" + bytes([9, transfer_code, 0, 1])
    (photo,) = load_input_set(data[:33] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + data[33:]).photos
    gray, white, highlight = (photo.read_raster().pixels[0, ::16, 0] / 65535) ** 2.2
    assert 0.12 < gray < 0.18 and white == pytest.approx(0.75, abs=0.01) and 0.9 < highlight < 1
    assert photo.icc_profile == create_gamma_profile(9)


@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
@pytest.mark.parametrize("depth", ["auto", "8"])
def test_color_with_fewer_significant_bits_is_scaled_to_8_bits(tmp_path, mosaic, bit_depth, depth):
    write_tiles(tmp_path, mosaic.astype(np.uint16) << bit_depth - 8)
    align_tiles(tmp_path, depth=depth).write(tmp_path / "out.jpg")
    assert np.mean(Image.open(tmp_path / "out.jpg")) == pytest.approx(mosaic.mean(), abs=2)


@pytest.mark.parametrize(
    ("gain", "offset", "dtype"), [(12, 100, "i2"), (4, -2000, "i2"), (4, -700, "f4"), (1e-6, 0, "f4")]
)
@pytest.mark.parametrize("channels", [1, slice(None)], ids=["gray", "rgb"])
def test_signed_and_unnormalized_values_are_visible_in_jpeg(tmp_path, mosaic, gain, offset, dtype, channels):
    values = (mosaic[..., channels].astype(float) * gain + offset).astype(dtype)
    write_tiles(tmp_path, values)
    panorama = align_tiles(tmp_path)
    assert panorama.render().mean() == pytest.approx(values.mean(), rel=0.02)
    panorama.write(tmp_path / "out.jpg")
    displayed = np.array(Image.open(tmp_path / "out.jpg"))
    assert displayed.std() > 10 and np.mean((displayed == 0) | (displayed == 255)) < 0.1


def test_nan_region_is_filled_from_other_tile(tmp_path, mosaic):
    values = mosaic[..., 1] + np.float32(100)
    for left, rows in ((0, slice(20, 50)), (120, slice(110, 140))):
        damaged = values.copy()
        damaged[rows, 150:210] = np.nan
        tifffile.imwrite(tmp_path / f"{left}.tif", damaged[:, left : left + 240])
    assert np.abs(align_tiles(tmp_path).render() - values).max() < 10
