"""Property tests: any pixels, at any depth, are read back from each lossless format by an independent reader."""

import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from panoweave.output.registry import get_format_spec
from support.images import make_tiled_image, write_test_image


def read_png(path):
    pixels = cv2.imread(path, cv2.IMREAD_UNCHANGED)
    return pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def read_tiff(path):
    return tifffile.imread(path, key=0)


def read_zarr(path):
    return np.moveaxis(pytest.importorskip("zarr").open_group(path, mode="r")["0"][:], 0, 2)


def read_exr(path):
    with pytest.importorskip("OpenEXR").File(str(path), separate_channels=True) as file:
        return np.dstack([file.channels()[name].pixels for name in "YRGBA" if name in file.channels()])


def read_psd(path):
    document = pytest.importorskip("psd_tools").PSDImage.open(path)
    dtype = np.dtype(f"u{document.depth // 8}")
    return np.rint(document[0].numpy() * np.iinfo(dtype).max).astype(dtype)


READERS = {".png": read_png, ".ome.zarr": read_zarr, ".exr": read_exr, ".psd": read_psd, ".psb": read_psd}
READERS |= dict.fromkeys([".tif", ".ptif", ".ome.tif"], read_tiff)


@st.composite
def generate_images(draw, dtypes):
    """Return random pixels of any size near the tile boundaries, and their alpha or None."""
    long_side, short_side = draw(st.sampled_from([1, 2, 7, 511, 512, 513, 1025])), draw(st.integers(1, 35))
    shape = (*draw(st.permutations([long_side, short_side])), *draw(st.sampled_from([(), (3,)])))
    dtype, rng = np.dtype(draw(st.sampled_from(dtypes))), np.random.default_rng(draw(st.integers(0, 2**32)))
    if dtype.kind == "f":
        pixels = (rng.normal(size=shape) * 10.0 ** rng.integers(-8, 9, shape)).astype(dtype)
    else:
        pixels = rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if draw(st.booleans()):
        return pixels, None
    pixels[transparent_mask := rng.random(shape[:2]) < 0.3] = 0
    return pixels, np.where(transparent_mask, 0, 255).astype(np.uint8)


@pytest.mark.parametrize("suffix", READERS)
@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(data=st.data())
def test_lossless_format_returns_the_pixels_and_alpha(suffix, data):
    spec = get_format_spec(Path(f"a{suffix}"))
    pixels, alpha = data.draw(generate_images(["u1", "u2"] * (not spec.is_linear) + ["f4"] * spec.supports_float))
    with tempfile.TemporaryDirectory() as directory:
        decoded = np.atleast_3d(
            READERS[suffix](write_test_image(make_tiled_image(pixels, alpha), Path(directory, f"a{suffix}")))
        )
    expected = np.atleast_3d(pixels)
    assert decoded.dtype == pixels.dtype and np.array_equal(decoded[..., : expected.shape[2]], expected)
    is_gray_tiff = "tif" in suffix and pixels.ndim == 2 and pixels.dtype != np.uint8
    if alpha is not None and ".ome" not in suffix and not is_gray_tiff:
        assert np.array_equal(decoded[..., -1] > 0, alpha > 0)


@pytest.mark.parametrize("size", [(5, 3), (700, 530), (33_000, 20)])
def test_radiance_file_is_within_its_mantissa_precision(tmp_path, size):
    rng = np.random.default_rng(0)
    pixels = (rng.random((*size[::-1], 3)) * 10.0 ** rng.integers(-5, 6, (*size[::-1], 1))).astype(np.float32)
    path = write_test_image(make_tiled_image(pixels), tmp_path / "a.hdr")
    decoded = pytest.importorskip("imagecodecs").rgbe_decode(path.read_bytes())
    assert (np.abs(decoded - pixels) <= pixels.max(2, keepdims=True) / 128).all()
