"""Tests that every TIFF encoding decodes to the stored pixels or is refused by name."""

import struct

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from support.inputs import COLOR_IMAGE, GRAY_IMAGE, load_input_set

GRAY_16 = GRAY_IMAGE * np.uint16(257)
OPACITY = np.full_like(GRAY_IMAGE, 180)
LAB = cv2.cvtColor(COLOR_IMAGE / np.float32(255), cv2.COLOR_RGB2Lab)
CMYK = np.dstack([255 - COLOR_IMAGE, np.zeros_like(GRAY_IMAGE)])
PALETTE = np.arange(256, dtype=np.uint16) * np.array([[257], [0], [257]], np.uint16)


def decode_tiff(directory, samples, **options):
    tifffile.imwrite(directory / "a.tif", samples, **options)
    return load_input_set(directory).photos[0].read_raster()


@pytest.mark.parametrize(
    "compression", ["lzw", "packbits", "zstd", "lzma", "lerc", "png", "jpeg2000", "jpegxl", "jpegxr"]
)
@pytest.mark.parametrize("pixels", [COLOR_IMAGE, GRAY_16], ids=["rgb8", "gray16"])
def test_lossless_compressions_decode_exactly(tmp_path, compression, pixels):
    assert np.array_equal(decode_tiff(tmp_path, pixels, compression=compression).pixels, pixels)


@pytest.mark.parametrize(
    ("samples", "options", "expected", "tolerance"),
    [
        (COLOR_IMAGE, {"compression": "jpeg", "tile": (32, 32)}, COLOR_IMAGE, 3),
        (~GRAY_IMAGE, {"photometric": "miniswhite"}, GRAY_IMAGE, 0),
        (~GRAY_16, {"photometric": "miniswhite"}, GRAY_16, 0),
        (GRAY_IMAGE > 128, {"photometric": "miniswhite"}, (GRAY_IMAGE <= 128) * 255, 0),
        (GRAY_IMAGE >> 4, {"bitspersample": 4}, (GRAY_IMAGE >> 4) * 17, 0),
        (GRAY_16 >> 4, {"bitspersample": 12}, GRAY_16 >> 4, 0),
        (GRAY_16, {"compression": "lzw", "predictor": True, "byteorder": ">", "tile": (32, 48)}, GRAY_16, 0),
        (GRAY_IMAGE.astype("i2") - 200, {"compression": "lzw", "predictor": True}, GRAY_IMAGE - 200.0, 0),
        (GRAY_IMAGE.astype("f8"), {"compression": "lzw", "predictor": True}, GRAY_IMAGE, 0),
        (GRAY_IMAGE, {"colormap": PALETTE}, GRAY_IMAGE[..., None] * (1, 0, 1), 0),
        (CMYK * np.uint16(257), {"photometric": "separated"}, COLOR_IMAGE, 0),
        ((LAB * (655.35, 256, 256)).astype("i4").astype("u2"), {"photometric": "cielab"}, COLOR_IMAGE * 257.0, 900),
        ((LAB * (2.55, 1, 1) + (0, 128, 128)).round().astype("u1"), {"photometric": "icclab"}, COLOR_IMAGE, 4),
        (
            np.array(Image.fromarray(COLOR_IMAGE).convert("YCbCr")),
            {"photometric": "ycbcr", "subsampling": (1, 1)},
            COLOR_IMAGE,
            2,
        ),
        (np.dstack([COLOR_IMAGE, GRAY_IMAGE]), {"compression": "lzw", "extrasamples": ["unspecified"]}, COLOR_IMAGE, 0),
        (np.dstack([COLOR_IMAGE, OPACITY]), {"compression": "lzw", "extrasamples": ["unassalpha"]}, COLOR_IMAGE, 0),
        (
            np.dstack([(COLOR_IMAGE * (180 / 255)).round().astype("u1"), OPACITY]),
            {"extrasamples": ["assocalpha"]},
            COLOR_IMAGE,
            1,
        ),
    ],
)
def test_sample_layouts_decode_to_gray_or_rgb(tmp_path, samples, options, expected, tolerance):
    raster = decode_tiff(tmp_path, samples, **options)
    assert raster.pixels.shape == expected.shape and raster.alpha is None
    assert np.abs(raster.pixels.astype(float) - expected).mean() <= tolerance


@pytest.mark.parametrize("missing_value", [np.nan, np.inf, -9999])
def test_missing_values_are_transparent(tmp_path, missing_value):
    samples = np.where(GRAY_IMAGE > 150, missing_value, GRAY_IMAGE.astype(float)).astype(np.float32)
    raster = decode_tiff(tmp_path, samples, extratags=[(42113, "s", 0, "-9999")])
    assert np.array_equal(raster.alpha == 0, GRAY_IMAGE > 150) and 0 < raster.pixels.min() < raster.pixels.max() <= 150


@pytest.mark.parametrize(("tag", "code", "name"), [(259, 32809, "compression THUNDERSCAN"), (262, 32844, "LOGL")])
def test_unsupported_encoding_is_refused_by_name(tmp_path, tag, code, name):
    tifffile.imwrite(path := tmp_path / "a.tif", GRAY_IMAGE)
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<HHIH", tag, 3, 1, 1), struct.pack("<HHIH", tag, 3, 1, code))
    )
    assert name in load_input_set(path).excluded_photos[0].reason
