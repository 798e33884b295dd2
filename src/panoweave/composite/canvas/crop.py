"""Rectangles within a coverage mask, and the cropping and resizing of a canvas."""

import math

import cv2
import numpy as np

from panoweave.errors import PanoweaveError, UsageError
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.rotation import build_rotation
from panoweave.geometry.types import Array

MAX_SIDE_LENGTH, MAX_PIXEL_COUNT = 4_000_000, 10**12


def resize_canvas(canvas: Canvas, *, scale: float | None, width: int | None) -> Canvas:
    """Return `canvas` resized by the factor `scale` or to `width` pixels; unchanged if both are None."""
    if scale or width:
        canvas = canvas.scale_resolution(scale or (width or 0) / canvas.size[0])
    if max(canvas.size) > MAX_SIDE_LENGTH or math.prod(canvas.size) > MAX_PIXEL_COUNT:
        raise PanoweaveError(
            f"Output size {canvas.size} (scale={scale}, width={width}) exceeds the limit of "
            f"{MAX_SIDE_LENGTH:,} pixels per side or {MAX_PIXEL_COUNT:,} in total. Reduce scale or width."
        )
    return canvas


def crop_to_region(canvas: Canvas, region: tuple[int, int, int, int]) -> Canvas:
    """Return the part of `canvas` given by `region` = (x, y, width, height)."""
    x, y, width, height = region
    if x + width > canvas.size[0] or y + height > canvas.size[1]:
        raise UsageError(
            f"crop={x},{y},{width},{height} is not within the uncropped image of "
            f"{canvas.size[0]} × {canvas.size[1]} pixels."
        )
    return canvas.crop_to_box(Box(x, y, x + width, y + height))


def crop_to_field_of_view(canvas: Canvas, fov: float) -> Canvas:
    """Return the columns of `canvas` that are within `fov` / 2 degrees of the center of view."""
    if fov == 360:
        return canvas
    half_width = canvas.project_rays(canvas.world_from_view @ build_rotation(fov / 2)[:, 2])[0] - canvas.center[0]
    if not np.isfinite(half_width):
        raise UsageError(f"projection={canvas.projection} cannot show fov={fov:g}. Reduce fov.")
    box = Box(math.ceil(canvas.center[0] - half_width), 0, int(canvas.center[0] + half_width) + 1, canvas.size[1])
    if not (box := box.intersect_box(Box.from_size(canvas.size))).area:
        raise PanoweaveError(f"No photo is visible with fov={fov:g}, yaw={canvas.view[0]:g}. Change fov or yaw.")
    return canvas.crop_to_box(box)


def compute_inner_mask(coverage_mask: Array) -> Array:
    """Return where the low-resolution `coverage_mask` has a margin of one pixel, because a notch can be subpixel."""
    return np.asarray(cv2.erode(coverage_mask, np.ones((3, 3), np.uint8)) == 255)


def scale_box_to_canvas(box: Box, coarse_canvas: Canvas, canvas: Canvas) -> Box:
    """Return the largest box of `canvas` within `box` of `coarse_canvas`, which is `canvas` at a lower resolution."""
    factor = canvas.size[0] / coarse_canvas.size[0]
    left, top = math.ceil(box.left * factor), math.ceil(box.top * factor)
    right, bottom = int(box.right * factor + 1e-6), int(box.bottom * factor)
    return Box(left, top, right, bottom).intersect_box(Box.from_size(canvas.size))


def shrink_to_aspect(box: Box, aspect: float) -> Box:
    """Return the largest centered part of `box` whose width / height is `aspect`, to within rounding."""
    height = max(1, min(box.size[1], int(box.size[0] / aspect + 1e-6)))
    width = max(1, min(box.size[0], round(height * aspect)))
    return Box(0, 0, width, height).add_offset(
        (box.left + box.right - width) // 2, (box.top + box.bottom - height) // 2
    )


def list_maximal_rectangles(mask: Array) -> Array:
    """Return (left, top, right, bottom) rows that include every maximal rectangle within the boolean `mask`.

    The candidate at each pixel has the height of the vertical run above it and the largest valid width.
    """
    height, width = mask.shape
    rows, columns = np.arange(height, dtype=np.int32)[:, None], np.arange(width, dtype=np.int32)
    top = np.maximum.accumulate((rows + 1) * ~mask, 0)
    offset = top * (width + 1)  # increases at each gap, which resets the running maximum

    def compute_left_bounds(mask: Array, offset: Array) -> Array:
        row_bounds = np.maximum.accumulate((columns + 1) * ~mask, 1) * mask
        return np.asarray(np.maximum.accumulate(row_bounds + offset, 0) - offset)

    left, right_margin = compute_left_bounds(mask, offset), compute_left_bounds(mask[:, ::-1], offset[:, ::-1])[:, ::-1]
    is_maximal = mask.copy()  # downward: in the next row, the run ends or the candidate is narrower
    is_maximal[:-1] &= ~mask[1:] | (left[1:] > left[:-1]) | (right_margin[1:] > right_margin[:-1])
    y, x = np.divmod(np.flatnonzero(is_maximal), width)
    return np.column_stack([left[y, x], top[y, x], width - right_margin[y, x], y + 1])


def compute_box_areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))


def sum_over_boxes(values: Array, boxes: Array) -> Array:
    """Return the sum of the image `values` within each (left, top, right, bottom) row of `boxes`."""
    integral, (left, top, right, bottom) = cv2.integral(values, sdepth=cv2.CV_64F), boxes.T
    return np.asarray(integral[bottom, right] - integral[top, right] - integral[bottom, left] + integral[top, left])


def find_largest_rectangle(mask: Array) -> Box:
    """Return the largest axis-aligned box within the boolean `mask`; an empty box if `mask` is all false."""
    boxes = list_maximal_rectangles(mask)
    return Box(*boxes[compute_box_areas(boxes).argmax()].tolist()) if len(boxes) else Box(0, 0, 0, 0)


def find_aspect_rectangle(mask: Array, aspect: float, weights: Array) -> Box:
    """Return a largest box within the boolean `mask` whose width / height is `aspect`, to within rounding.

    Of all its positions, return the one with the largest sum of `weights`. `mask` must not be all false.
    """
    boxes = list_maximal_rectangles(mask)
    exact_width = np.minimum(boxes[:, 2] - boxes[:, 0], (boxes[:, 3] - boxes[:, 1]) * aspect).max()
    width, height = math.ceil(exact_width - 1e-6), math.ceil(exact_width / aspect - 1e-6)
    top, left = np.mgrid[: mask.shape[0] - height + 1, : mask.shape[1] - width + 1].reshape(2, -1)
    boxes = np.column_stack([left, top, left + width, top + height])
    boxes = boxes[sum_over_boxes(mask.view(np.uint8), boxes) == width * height]
    return Box(*boxes[sum_over_boxes(weights, boxes).argmax()].tolist())
