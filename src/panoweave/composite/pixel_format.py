"""The data type and channel count in which a panorama is composited."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.errors import UsageError
from panoweave.geometry.types import Array, Image
from panoweave.imaging.raster import GAMMA, convert_pixels, get_white_level, is_quantitative_image
from panoweave.inputs.preview import get_thumbnail
from panoweave.model.photo import Photo
from panoweave.record import Record
from panoweave.runtime.executor import Executor, remote_task

logger = logging.getLogger(__name__)

DTYPE_BY_DEPTH = {"8": np.uint8, "16": np.uint16, "float": np.float32}
HIGHLIGHT_HEADROOM = 1.5  # factor above `white_level` that is shown without clipping
_MIN_FLOAT_HIGHLIGHT = 0.01  # float photos with a lower highlight level would be shown black


class ValueRange(NamedTuple):
    """The values to show as black and white, for photos that do not use the nominal range of their dtype."""

    black: float
    white: float

    def normalize_pixels(self, pixels: Image) -> Image:
        """Return `pixels` with this range stretched to that of their dtype."""
        gain = get_white_level(pixels.dtype) / (self.white - self.black)
        return cv2.addWeighted(pixels, gain, pixels, 0, -gain * self.black)


class _PhotoLevels(NamedTuple):
    highlight: Image  # 1 × 1, with the dtype and channel count of the photo
    low: float = 0.0
    median: float = 0.0
    peak: float = 0.0


class PixelFormat(Record):
    """The working pixel format of a panorama."""

    dtype: np.dtype[Any]
    channel_count: int
    white_level: float  # near the maximum; high-depth data often uses a narrow range
    quantitative: bool  # values are measurements, as in microscopy, and are not enhanced
    input_range: ValueRange | None = None  # applied to photos that are converted to another dtype
    display_range: ValueRange | None = None  # applied by `to_display` if the photos' values are kept

    @property
    def gamma(self) -> float:
        """The exponent that converts perceptual intensity to stored values."""
        return GAMMA if self.dtype.kind == "f" else 1.0

    @property
    def bytes_per_pixel(self) -> int:
        return self.channel_count * self.dtype.itemsize

    @property
    def needs_display_scaling(self) -> bool:
        """Whether an 8-bit format requires `to_display` instead of a plain dtype conversion."""
        return self.quantitative or self.display_range is not None

    def convert_pixels(self, pixels: Image) -> Image:
        """Return `pixels` converted to this format."""
        if self.quantitative and self.dtype.kind == "f":
            return pixels.astype(np.float32, copy=False)
        if self.input_range and pixels.dtype != self.dtype:
            pixels = self.input_range.normalize_pixels(pixels)
        return convert_pixels(pixels, self.dtype, self.channel_count)

    def to_display(self, pixels: Image) -> Image:
        """Return `pixels` as uint8. Data that does not use the nominal range of its dtype is contrast-stretched."""
        if self.display_range:
            return convert_pixels(self.display_range.normalize_pixels(pixels), np.uint8, 1)
        has_narrow_range = HIGHLIGHT_HEADROOM * self.white_level < get_white_level(self.dtype) / 2
        if self.quantitative and (self.dtype.kind == "f" or has_narrow_range):
            return cv2.convertScaleAbs(self.to_perceptual(pixels), alpha=255 / HIGHLIGHT_HEADROOM)
        return convert_pixels(pixels, np.uint8, 1)

    def to_perceptual(self, pixels: Image) -> Array:
        """Return the perceptual intensity of `pixels` as float32, from 0 to about 1."""
        normalized = self.convert_pixels(pixels).astype(np.float32) * np.float32(1 / self.white_level)
        return cv2.pow(np.maximum(normalized, 0), 1 / GAMMA) if self.dtype.kind == "f" else normalized


def select_pixel_format(photos: Sequence[Photo], planar: bool, depth: str, executor: Executor) -> PixelFormat:
    """Return the pixel format for `photos`: color if any is color; their highest depth if `depth` is "auto"."""
    levels = executor.map_tasks(_measure_levels, [(photo,) for photo in photos])
    highlights = [photo_levels.highlight for photo_levels in levels]
    common_dtype = np.result_type(*{highlight.dtype for highlight in highlights})
    channel_count = max(highlight.size for highlight in highlights)
    quantitative = planar and channel_count == 1 and any(map(is_quantitative_image, highlights))
    if quantitative and depth == "8":
        raise UsageError(
            f"depth=8 would discard most of the range of these quantitative {common_dtype} images. "
            "Use depth=auto, or write a JPEG for a contrast-stretched 8-bit image."
        )
    pixel_format = PixelFormat(np.dtype(DTYPE_BY_DEPTH.get(depth, common_dtype)), channel_count, 1.0, quantitative)
    value_range = _estimate_value_range(levels, planar)
    if pixel_format.dtype != common_dtype and not (quantitative and common_dtype.kind == "u"):
        pixel_format = replace(pixel_format, input_range=value_range)
    elif not quantitative or (value_range and value_range.black < 0):
        pixel_format = replace(pixel_format, display_range=value_range)
    white_level = float(np.percentile([pixel_format.convert_pixels(highlight).max() for highlight in highlights], 90))
    white_level = 255.0 if pixel_format.dtype == np.uint8 else abs(white_level) or get_white_level(common_dtype)
    pixel_format = replace(pixel_format, white_level=white_level)
    logger.debug("depth=%s pixel_format=%s", depth, pixel_format)
    return pixel_format


def _estimate_value_range(levels: Sequence[_PhotoLevels], planar: bool) -> ValueRange | None:
    """Return the range of 8- to 14-bit values in uint16, or of floats that are not relative to white; else None."""
    dtypes = {photo_levels.highlight.dtype.name for photo_levels in levels}
    peak = max(photo_levels.peak for photo_levels in levels)
    if dtypes == {"uint16"}:
        # A dark 16-bit photo may stay below 14 bits, but a scan is exposed to fill its range.
        bit_depths = (8, 10, 12, 14) if planar else (8, 10, 12)
        return next((ValueRange(0, 2**bit_depth - 1) for bit_depth in bit_depths if peak < 2**bit_depth), None)
    low = min(photo_levels.low for photo_levels in levels)
    if dtypes != {"float32"} or peak <= low:
        return None
    highlight = max(float(photo_levels.highlight.max()) for photo_levels in levels)
    is_signed = low < -0.1 * abs(highlight)  # more than noise or colors outside the gamut
    median = float(np.median([photo_levels.median for photo_levels in levels]))
    if is_signed or median > 1 or 0 < highlight < _MIN_FLOAT_HIGHLIGHT:
        black = low if is_signed else 0.0
        return ValueRange(
            black, min(peak, black + HIGHLIGHT_HEADROOM * (highlight - black)) if highlight > black else peak
        )
    return None


@remote_task
def _measure_levels(photo: Photo) -> _PhotoLevels:
    pixels = get_thumbnail(photo).pixels
    if pixels.dtype == np.uint8:
        return _PhotoLevels(np.full_like(pixels[:1, :1], 255))
    low, median, highlight = np.percentile(pixels[::4, ::4], [0.5, 50, 99.5]).tolist()
    return _PhotoLevels(np.full_like(pixels[:1, :1], highlight), low, median, float(pixels.max()))
