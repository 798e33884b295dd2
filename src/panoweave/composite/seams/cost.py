"""The visible error of a seam at each pixel of an overlap, in 8-bit levels."""

import cv2
import numpy as np

from panoweave.composite.seams.moving_objects import compute_max_channel_difference
from panoweave.composite.seams.overlap import LayerOverlap
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image, Size

BLEND_WIDTH = 12  # in photo pixels: the span over which both photos contribute to a seam
MAX_INVISIBLE_ERROR = 13
_DEFECT_UNITS_PER_LEVEL = 8
# Blending hides a small color difference; a large one is an object that only one image shows.
_COLOR_ERROR_TABLE = (np.arange(256) * np.interp(np.arange(256), (30, 90), (0.25, 0.5))).astype(np.float32)


def compute_seam_error(overlap: LayerOverlap, box: Box, detail_images: tuple[Image, Image]) -> Array:
    """Return the float32 error over `box`: the larger of the structural error and the weighted color difference."""
    structure_error = compute_structure_error(*detail_images, box.size, overlap.foreground.scale)
    difference = compute_max_channel_difference(overlap.foreground.pixels[box.slices], overlap.background[box.slices])
    shared_difference = cv2.bitwise_and(difference, overlap.shared_mask[box.slices])
    color_error = cv2.LUT(cv2.blur(shared_difference, (3, 3)), _COLOR_ERROR_TABLE)
    return cv2.max(structure_error, color_error)


def compute_structure_error(foreground: Image, background: Image, size: Size, scale: float) -> Array:
    """Return the local standard deviation of the difference, on a grid of `size` at `scale` times the photo resolution.

    It is high where an edge or a line of one image is displaced or absent in the other, and ignores exposure.
    """
    difference = cv2.subtract(foreground, background, dtype=cv2.CV_32F)
    factor = min(len(foreground) // size[1], max(1, round(3 / (BLEND_WIDTH * scale))))
    window_size = (max(3, round(BLEND_WIDTH * scale) | 1),) * 2
    mean, mean_square = (
        cv2.blur(cv2.resize(values, (size[0] * factor, size[1] * factor), interpolation=cv2.INTER_AREA), window_size)
        for values in (difference, difference * difference)
    )
    variance = np.maximum(mean_square - mean * mean, 0)
    if factor > 1:  # a mean over the pixels of the grid would hide a small defect
        variance = cv2.resize(
            cv2.dilate(variance, np.ones((factor + 1,) * 2, np.uint8)), size, interpolation=cv2.INTER_AREA
        )
    return np.asarray(np.sqrt(variance))


def quantize_cost(error: Array) -> Array:
    """Return `error` as a uint8 watershed cost, with finer steps at small errors."""
    return cv2.convertScaleAbs(np.sqrt(error), alpha=28)


def compute_defects(error: Array) -> Array:
    """Return the visible part of `error`, as uint8. It rises more slowly for large errors, so as not to saturate."""
    excess: Array = np.maximum(error - MAX_INVISIBLE_ERROR, 0)
    return cv2.convertScaleAbs(cv2.min(_DEFECT_UNITS_PER_LEVEL * excess, 2 * excess + 60))
