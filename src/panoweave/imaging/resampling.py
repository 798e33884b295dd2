"""Image resampling at arbitrary coordinates."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np

from panoweave.geometry.types import Array, Image, Size

_NO_SECOND_MAP: Any = None


class Translation(NamedTuple):
    """The coordinate map of `size` whose first pixel is (`x`, `y`), and which has unit steps."""

    x: float
    y: float
    size: Size


def remap_image(
    image: Image,
    coordinate_map: Array,
    interpolation: int = cv2.INTER_LINEAR,
    border_mode: int = cv2.BORDER_REPLICATE,
    border_value: float = 0,
) -> Image:
    """Interpolate `image` at the float32 (x, y) pixel coordinates in `coordinate_map`, shape (height, width, 2).

    Coordinates must be finite. `border_value` applies to `cv2.BORDER_CONSTANT`.
    """
    return cv2.remap(image, coordinate_map, _NO_SECOND_MAP, interpolation, None, border_mode, border_value)


def translate_image(image: Image, translation: Translation, interpolation: int) -> Image:
    """Return `remap_image` for `translation`, as float32. It is a separable filter, which is five times as fast."""
    (width, height), left, top = translation.size, math.floor(translation.x) - 1, math.floor(translation.y) - 1
    impulse_map = np.array(
        [[(position, tap) for tap in range(4)] for position in (translation.x - left, translation.y - top)]
    )
    kernels = remap_image(np.eye(4, dtype=np.float32), impulse_map.astype(np.float32), interpolation)
    for axis, (start, stop) in enumerate([(top, top + height + 3), (left, left + width + 3)]):
        if start < 0 or stop > image.shape[axis]:
            image = image.take(np.arange(start, stop), axis, mode="clip")
        else:
            image = image[:, start:stop] if axis else image[start:stop]
    return cv2.sepFilter2D(image, cv2.CV_32F, kernels[0], kernels[1], anchor=(0, 0))[:height, :width]


def sample_smooth_image(
    image: Image, coordinate_map: Array, scale: tuple[float, float], offset: tuple[float, float]
) -> Image:
    """Interpolate `image` bilinearly at `coordinate_map` times `scale` plus `offset`, where NaN is the top left.

    Coordinates are clamped to just inside the last pixel center, because OpenCV is five times slower beyond it.
    """
    coordinates = cv2.transform(coordinate_map, np.array([[scale[0], 0, offset[0]], [0, scale[1], offset[1]]]))
    np.fmax(coordinates, 0, out=coordinates)
    limits: Any = (image.shape[1] - 1.001, image.shape[0] - 1.001, 0, 0)
    return remap_image(image, cv2.min(coordinates, limits, coordinates))
