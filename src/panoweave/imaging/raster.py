"""Pixels of a photo at some scale, with the mapping to full-resolution photo coordinates."""

from typing import Any, Self

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.geometry.types import Array, Image, Points, Size
from panoweave.imaging.resampling import remap_image, sample_smooth_image
from panoweave.record import Record

GAMMA = 2.2  # of integer images, relative to linear light
_MAX_CONVERSION_SAMPLE_COUNT = 1 << 18
_UINT8_LEVELS = np.arange(256, dtype=np.uint8)[None]


class Raster(Record, eq=False):
    pixels: Image
    scale: float = 1.0  # raster pixels per photo pixel
    offset: tuple[float, float] = (0.0, 0.0)  # of the photo's top-left corner, in raster pixels
    alpha: Array | None = None  # uint8

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + (0 if self.alpha is None else self.alpha.nbytes)

    def from_photo(self, points: Points) -> Points:
        """Map `points` from full-resolution photo pixels to raster pixels."""
        raster_points: Points = points * self.scale + self._translation
        return raster_points

    def to_photo(self, points: Points) -> Points:
        """Map `points` from raster pixels to full-resolution photo pixels."""
        photo_points: Points = (points - self._translation) / self.scale
        return photo_points

    def replace_pixels(self, pixels: Image) -> Self:
        """Return a raster of `pixels` on the same grid, without alpha."""
        return replace(self, pixels=pixels, alpha=None)

    def sample_points(self, points: Points, interpolation: int = cv2.INTER_LINEAR) -> Array:
        """Interpolate the raster at `points`, shape (m, n, 2), in photo pixels. The border is replicated."""
        coordinate_map = self.from_photo(points).astype(np.float32, "C", copy=False)
        cv2.patchNaNs(coordinate_map, -1)
        return remap_image(self.pixels, coordinate_map, interpolation)

    def sample_grid(self, coordinate_map: Array) -> Array:
        """Like a bilinear `sample_points`, but fast for a float32 map that lies largely outside the raster."""
        x, y = (offset + (self.scale - 1) / 2 for offset in self.offset)
        return sample_smooth_image(self.pixels, coordinate_map, (self.scale, self.scale), (x, y))

    def resize_to_scale(self, scale: float) -> "Raster":
        """Return this raster resampled to `scale` times the full photo resolution."""
        factor = max(scale / self.scale, 1 / min(self.size))
        if factor == 1:
            return self
        offset = (self.offset[0] * factor, self.offset[1] * factor)
        alpha = None if self.alpha is None else _resize_image(self.alpha, factor)
        return Raster(_resize_image(self.pixels, factor), self.scale * factor, offset, alpha)

    @property
    def _translation(self) -> Points | float:
        x, y = (offset + (self.scale - 1) / 2 for offset in self.offset)
        return x if x == y else np.array([x, y])  # broadcasting a scalar is 10 times faster


def _resize_image(pixels: Image, factor: float) -> Image:
    # INTER_AREA is fast only for exact halving, and other interpolation aliases at factors below 0.5.
    while factor <= 0.5:
        pixels, factor = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), factor * 2
    interpolation = cv2.INTER_CUBIC if factor > 1 else cv2.INTER_AREA if factor < 0.7 else cv2.INTER_LINEAR
    return pixels if factor == 1 else cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=interpolation)


def get_white_level(dtype: Any) -> float:
    """Return the value of full intensity: the maximum of an integer `dtype`, or 1 for floats."""
    return float(np.iinfo(dtype).max) if np.issubdtype(dtype, np.integer) else 1.0


def is_quantitative_image(pixels: Image) -> bool:
    """Return whether `pixels` are gray and of high bit depth, which in a planar mosaic indicates measurements."""
    return pixels.ndim == 2 and pixels.dtype != np.uint8


def convert_pixels(pixels: Image, dtype: Any, channel_count: int) -> Image:
    """Convert `pixels` to `dtype`, and gray to RGB if `channel_count` is 3.

    Float values are linear light; integer values are gamma-encoded.
    """
    if channel_count == 3 and pixels.ndim == 2:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    if pixels.dtype == dtype:
        return pixels
    if pixels.dtype == np.uint8 and pixels.size > _UINT8_LEVELS.size:
        return cv2.LUT(pixels, convert_pixels(_UINT8_LEVELS, dtype, 1)).reshape(pixels.shape)
    if pixels.size > _MAX_CONVERSION_SAMPLE_COUNT and len(pixels) > 1:  # bounds the float32 temporaries
        converted, row_count = np.empty(pixels.shape, dtype), max(1, _MAX_CONVERSION_SAMPLE_COUNT // pixels[0].size)
        for top in range(0, len(pixels), row_count):
            converted[top : top + row_count] = convert_pixels(pixels[top : top + row_count], dtype, 1)
        return converted
    values = pixels.astype(np.float32) * np.float32(1 / get_white_level(pixels.dtype))
    if np.issubdtype(dtype, np.floating):
        return cv2.pow(values, GAMMA)
    if np.issubdtype(pixels.dtype, np.floating):
        values = cv2.pow(np.clip(values, 0, 1), 1 / GAMMA)
    rounded: Image = (values * np.float32(get_white_level(dtype)) + np.float32(0.5)).astype(dtype)
    return rounded


def convert_to_gray(pixels: Image) -> Image:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.ndim == 3 else pixels


def threshold_image(pixels: Image, threshold: float = 0) -> Image:
    """Return 255 where `pixels` exceed `threshold`, and 0 elsewhere. `cv2.compare` takes 30 times as long."""
    return cv2.threshold(pixels, threshold, 255, cv2.THRESH_BINARY)[1]


def apply_gain(pixels: Image, gain: Array | None, out: Image) -> Image:
    """Write `pixels` times the elementwise float32 `gain` to `out`, rounded and saturated to its dtype."""
    depth = {1: cv2.CV_8U, 2: cv2.CV_16U, 4: cv2.CV_32F}[out.itemsize]
    if gain is None:
        return cv2.addWeighted(pixels, 1, pixels, 0, 0, out, depth)
    return cv2.multiply(pixels, gain, out, dtype=depth)
