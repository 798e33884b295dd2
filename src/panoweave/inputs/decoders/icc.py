"""Conversion of pixels between ICC profiles."""

import io
from contextlib import suppress
from functools import lru_cache

import cv2
import numpy as np
from msgspec.structs import replace
from PIL import Image, ImageCms

from panoweave.geometry.types import Array
from panoweave.imaging.raster import Raster, convert_pixels
from panoweave.imaging.resampling import remap_image
from panoweave.model.photo import PixelSource
from panoweave.record import Record

SRGB_PROFILE = b""
_LUT_SIZE = 86  # nodes per axis: every third 8-bit level
_ROWS_PER_CHUNK = 64


class IccConvertedSource(Record):
    source: PixelSource
    source_profile: bytes
    target_profile: bytes

    def decode_raster(self, scale: float) -> Raster:
        raster = self.source.decode_raster(scale)
        pixels = self._convert_pixels(raster.pixels)
        is_expanded = pixels.ndim > raster.pixels.ndim  # neutral colors stay neutral
        return replace(raster, pixels=np.ascontiguousarray(pixels[..., 1]) if is_expanded else pixels)

    def _convert_pixels(self, pixels: Array) -> Array:
        if not _is_gray_profile(self.target_profile):
            pixels = convert_pixels(pixels, pixels.dtype, 3)
        if pixels.dtype == np.uint8:
            return _apply_icc_transform(pixels, self.source_profile, self.target_profile)
        lut, result = _build_lut(self.source_profile, self.target_profile), np.empty_like(pixels)
        for top in range(0, len(pixels), _ROWS_PER_CHUNK):
            rows = slice(top, top + _ROWS_PER_CHUNK)
            result[rows] = _apply_lut(pixels[rows], lut)
        return result


@lru_cache(16)
def is_conversion_needed(source_profile: bytes, target_profile: bytes) -> bool:
    """Compare two profiles by their effect, since sRGB has many encodings. Return False if one is unreadable."""
    with suppress(OSError, ImageCms.PyCMSError):
        colors = _create_color_grid(16, source_profile, target_profile)
        return bool(cv2.absdiff(_apply_icc_transform(colors, source_profile, target_profile), colors).max() > 2)
    return False


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Convert a CMYK, Lab or YCbCr `image` to sRGB, using its embedded profile if that is readable."""
    with suppress(KeyError, OSError, ImageCms.PyCMSError):
        source_profile = _load_profile(image.info["icc_profile"])
        intent, flags = ImageCms.Intent.RELATIVE_COLORIMETRIC, ImageCms.Flags.BLACKPOINTCOMPENSATION
        target_profile = _load_profile(SRGB_PROFILE)
        transform = ImageCms.buildTransform(source_profile, target_profile, image.mode, "RGB", intent, flags=flags)
        return transform.apply(image)
    return image.convert("RGB")


def _is_gray_profile(profile: bytes) -> bool:
    return profile[16:20] == b"GRAY"


def _load_profile(profile: bytes) -> ImageCms.ImageCmsProfile:
    return ImageCms.ImageCmsProfile(io.BytesIO(profile) if profile else ImageCms.createProfile("sRGB"))


def _apply_icc_transform(pixels: Array, source_profile: bytes, target_profile: bytes) -> Array:
    """Convert 8-bit `pixels`. The result has the channel count of `target_profile`."""
    source_mode, target_mode = (
        "L" if _is_gray_profile(profile) else "RGB" for profile in (source_profile, target_profile)
    )
    intent = ImageCms.Intent.RELATIVE_COLORIMETRIC
    transform = ImageCms.buildTransform(
        _load_profile(source_profile), _load_profile(target_profile), source_mode, target_mode, intent
    )
    return np.array(transform.apply(Image.fromarray(pixels).convert(source_mode)))


def _create_color_grid(node_count: int, source_profile: bytes, target_profile: bytes) -> Array:
    """Return evenly spaced 8-bit colors: red and green by row, blue by column; grays if either profile is gray."""
    levels = np.linspace(0, 255, node_count).round().astype(np.uint8)
    colors = np.stack(np.meshgrid(levels, levels, levels, indexing="ij"), -1).reshape(-1, node_count, 3)
    if _is_gray_profile(target_profile):
        return np.ascontiguousarray(colors[..., 2])
    return colors[..., [2, 2, 2]] if _is_gray_profile(source_profile) else colors


@lru_cache(4)
def _build_lut(source_profile: bytes, target_profile: bytes) -> Array:
    """Return the conversion of `_create_color_grid` as float32 levels in the 16-bit range."""
    colors = _create_color_grid(_LUT_SIZE, source_profile, target_profile)
    return _apply_icc_transform(colors, source_profile, target_profile).astype(np.float32) * 257


def _apply_lut(pixels: Array, lut: Array) -> Array:
    """Convert high-bit-depth `pixels` by trilinear interpolation in `lut`, since Pillow converts only 8 bits."""
    # Float highlights exceed 1: normalize them, convert the color, then restore the magnitude.
    peak = np.maximum(np.atleast_3d(pixels).max(2), 1) if pixels.dtype.kind == "f" else None
    if peak is not None:
        peak = peak[..., None] if pixels.ndim == 3 else peak
        levels = _apply_lut(convert_pixels(pixels / peak, np.uint16, 1), lut)
        restored: Array = convert_pixels(levels, np.float32, 1) * peak
        return restored
    red, green, blue = cv2.split(convert_pixels(pixels, np.uint16, 3) * np.float32((_LUT_SIZE - 1) / 65535))
    lower_index = np.minimum(np.floor(red), _LUT_SIZE - 2)
    low, high = (
        remap_image(lut, cv2.merge([blue, red_index * _LUT_SIZE + green]))
        for red_index in (lower_index, lower_index + 1)
    )
    weight = (red - lower_index)[..., None] if lut.ndim == 3 else red - lower_index
    interpolated: Array = np.rint(low + (high - low) * weight).astype(np.uint16)
    return interpolated
