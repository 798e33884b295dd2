"""The automatic crop: the covered rectangle with the most content, after a mild boundary warp if that saves much."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.composite.canvas import crop
from panoweave.composite.canvas.coverage import COVERAGE_PIXEL_COUNT, compute_coverage_mask, map_layers
from panoweave.composite.layer import Layer
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.types import Array, Rays
from panoweave.imaging.grid import build_coordinate_map, compute_node_axes, upsample_nodes
from panoweave.imaging.raster import Raster, convert_pixels, convert_to_gray
from panoweave.inputs.preview import compute_pyramid_scale, get_thumbnail
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

# Fractions of the total content weight.
MIN_RETAINED_FRACTION = 0.7  # a crop that retains less is not applied
TARGET_FRACTION = 0.93  # the warp is no stronger than it must be to retain this
WARP_THRESHOLD, RECTILINEAR_WARP_THRESHOLD = 0.89, 0.8  # a warp is tried if the plain crop retains less
MIN_WARP_GAIN = 0.04
MIN_CONTENT_GAIN = 0.02  # for which the crop deviates from the largest rectangle

WARP_CELL_COUNT = 48
WARP_AMOUNTS = (0.6, 1.0)
# Deviation from its chord that a mild warp adds to a line, relative to its length. Other projections bend lines anyway.
MAX_RECTILINEAR_BEND, MAX_BEND = 0.002, 0.008
MAX_STRETCH = 0.3  # relative change of an object's proportions
HORIZON_WEIGHT = 100.0  # relative to a line segment
MIN_VERTICAL_COUNT, MAX_VERTICAL_TILT = 20, 0.02  # segments, and radians
CONTENT_PIXEL_COUNT, DETAIL_PIXEL_COUNT = 40_000, 20_000  # of the canvas, and of each photo
DETAIL_CONTRAST_RANGE = (12, 48)  # in 8-bit levels; sky and clouds are mostly below it
PLAIN_WEIGHT = 0.5  # of an area without detail, relative to the detail of a row
SKYLINE_WEIGHT = 0.05  # as the fraction of a column with detail that weighs the same
_NODE_SPACING = 8


class ContentMap(NamedTuple):
    """An unwarped canvas, and images of it at a resolution of `CONTENT_PIXEL_COUNT`."""

    canvas: Canvas
    coverage_mask: Array  # uint8
    weights: Array  # float32


def crop_by_content(canvas: Canvas, layers: Sequence[Layer], may_warp: bool, executor: Executor) -> Canvas:
    """Return `canvas` cropped, and warped if `may_warp`; unchanged if no rectangle retains most of the content."""
    content = ContentMap(canvas, *_compute_weights(canvas.limit_pixel_count(CONTENT_PIXEL_COUNT), layers))
    best_canvas, best_fraction = canvas, _estimate_retained_fraction(canvas, content)
    logger.debug("unwarped crop: retained_fraction=%.3f", best_fraction)
    warp_threshold = RECTILINEAR_WARP_THRESHOLD if canvas.projection == "rectilinear" else WARP_THRESHOLD
    if may_warp and best_fraction < warp_threshold:
        warped_canvas, fraction = _select_warp(content, layers, best_fraction, executor)
        logger.debug("warped crop: retained_fraction=%.3f", fraction)
        if fraction > best_fraction + MIN_WARP_GAIN:
            best_canvas, best_fraction = warped_canvas, fraction
    if best_fraction < MIN_RETAINED_FRACTION:
        return canvas
    coarse_canvas = best_canvas.limit_pixel_count(COVERAGE_PIXEL_COUNT)
    boxes = crop.list_maximal_rectangles(crop.compute_inner_mask(compute_coverage_mask(coarse_canvas, layers, False)))
    if not len(boxes):
        return canvas
    fractions = _compute_box_fractions(boxes, coarse_canvas, content)
    best_index, largest_index = fractions.argmax(), crop.compute_box_areas(boxes).argmax()
    if best_canvas is canvas and fractions[best_index] < fractions[largest_index] + MIN_CONTENT_GAIN:
        best_index = largest_index
    return best_canvas.crop_to_box(
        crop.scale_box_to_canvas(Box(*boxes[best_index].tolist()), coarse_canvas, best_canvas)
    )


def _compute_weights(canvas: Canvas, layers: Sequence[Layer]) -> tuple[Array, Array]:
    """Return the coverage mask of `canvas` and its content weights: the solid angle, more where there is detail.

    Detail is relative to the mean of its row, so a tower against the sky weighs as much as a row of facades.
    """
    coverage_mask, contrast = np.zeros((2, *canvas.size[::-1]), np.uint8)
    for layer, box, coordinate_map in map_layers(canvas, layers, planar=False):
        valid_mask = layer.compute_valid_mask(coordinate_map)
        coverage_mask[box.slices] |= valid_mask
        cv2.copyTo(_compute_contrast(layer).sample_points(coordinate_map), valid_mask, contrast[box.slices])
    low, high = DETAIL_CONTRAST_RANGE
    detail = np.clip((contrast - np.float32(low)) / (high - low), 0, 1)
    row_means = detail.sum(1, keepdims=True) / (np.count_nonzero(coverage_mask, axis=1, keepdims=True) + 1)
    # The first detail below a plain area is the top of an object, and cutting it off spoils the whole object.
    skyline_rows = (detail > 0.5).argmax(0)
    (columns,) = np.nonzero(skyline_rows > coverage_mask.argmax(0) + 2)
    detail[skyline_rows[columns], columns] += SKYLINE_WEIGHT * len(detail)
    canvas_box = Box.from_size(canvas.size)
    rays = normalize_rays(canvas.unproject_pixels(*compute_node_axes(canvas_box, _NODE_SPACING)))
    solid_angles = np.nan_to_num(np.linalg.norm(np.cross(*np.gradient(rays, axis=(0, 1))), axis=-1))
    weights = upsample_nodes(solid_angles.astype(np.float32), canvas_box, _NODE_SPACING) * (coverage_mask > 0)
    weights *= PLAIN_WEIGHT + detail / (row_means + 0.05)
    return coverage_mask, weights / (weights.sum() + 1e-30)


def _compute_contrast(layer: Layer) -> Raster:
    raster = get_thumbnail(layer.photo)
    raster = raster.resize_to_scale(compute_pyramid_scale(layer.photo.size, DETAIL_PIXEL_COUNT))
    gray = convert_pixels(convert_to_gray(raster.pixels), np.uint8, 1)
    return raster.replace_pixels(cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)))


def _estimate_retained_fraction(canvas: Canvas, content: ContentMap) -> float:
    """Return the weight of the best covered rectangle of `canvas`, which is that of `content` with any warp."""
    coarse_canvas = canvas.limit_pixel_count(CONTENT_PIXEL_COUNT)
    boxes = crop.list_maximal_rectangles(_resample_image(content.coverage_mask, content.canvas, coarse_canvas) > 127)
    return float(_compute_box_fractions(boxes, coarse_canvas, content).max(initial=0))


def _compute_box_fractions(boxes: Array, canvas: Canvas, content: ContentMap) -> Array:
    """Return the fraction of the content weight within each of `boxes`, which are in pixels of `canvas`."""
    weight_canvas = canvas.limit_pixel_count(CONTENT_PIXEL_COUNT)
    weights = _resample_image(content.weights, content.canvas, weight_canvas)
    boxes = np.minimum(np.rint(boxes * weight_canvas.focal / canvas.focal).astype(int), weight_canvas.size * 2)
    return np.asarray(crop.sum_over_boxes(weights, boxes) / (weights.sum() + 1e-30))


def _resample_image(image: Array, source_canvas: Canvas, canvas: Canvas) -> Array:
    """Return `image`, which shows `source_canvas` at a lower resolution, on `canvas`."""
    source_canvas, box = (
        source_canvas.scale_resolution(image.shape[1] / source_canvas.size[0]),
        Box.from_size(canvas.size),
    )
    if source_canvas == canvas:
        return image
    map_nodes = source_canvas.project_rays(canvas.unproject_pixels(*compute_node_axes(box, _NODE_SPACING)))
    return cv2.remap(image, build_coordinate_map(map_nodes, box, _NODE_SPACING), None, cv2.INTER_LINEAR)


def _select_warp(
    content: ContentMap, layers: Sequence[Layer], unwarped_fraction: float, executor: Executor
) -> tuple[Canvas, float]:
    """Return the canvas with the weakest warp that retains `TARGET_FRACTION`, and the fraction that it retains.

    The warp keeps the horizon level, and its distortion is limited. Only a diagonal sweep over buildings, whose
    verticals show the viewer what is upright, is sheared as far as a rectangle requires.
    """
    from panoweave.composite.canvas import boundary_warp

    coarse_canvas = content.canvas.limit_pixel_count(CONTENT_PIXEL_COUNT)
    segment_rays = boundary_warp.collect_segment_rays(layers, executor)
    may_shear = unwarped_fraction < MIN_RETAINED_FRACTION and _count_verticals(segment_rays) >= MIN_VERTICAL_COUNT
    constraints = boundary_warp.WarpConstraints(
        segment_rays,
        horizon_weight=0 if may_shear else HORIZON_WEIGHT,
        keep_verticals=coarse_canvas.projection != "transverse-mercator",  # which curves them anyway
    )
    warp = boundary_warp.solve_boundary_warp(coarse_canvas, content.coverage_mask, constraints, WARP_CELL_COUNT)
    max_amount = 1.0 if may_shear else _limit_amount(replace(coarse_canvas, boundary_warp=warp), segment_rays)
    for amount in sorted({min(amount, max_amount) for amount in WARP_AMOUNTS}):
        canvas = boundary_warp.apply_boundary_warp(content.canvas, warp.scale_offsets(amount), content.coverage_mask)
        if (fraction := _estimate_retained_fraction(canvas, content)) > TARGET_FRACTION:
            break
    logger.debug("may_shear=%s max_amount=%.2f amount=%.2f", may_shear, max_amount, amount)
    return canvas, fraction


def _count_verticals(segment_rays: Rays) -> int:
    normals = normalize_rays(np.cross(segment_rays[:, 0], segment_rays[:, 1]))
    return int(np.count_nonzero(np.abs(normals[:, 1]) < MAX_VERTICAL_TILT))


def _limit_amount(warped_canvas: Canvas, segment_rays: Rays) -> float:
    """Return the factor, at most 1, on the warp of `warped_canvas` that makes its bending and stretching mild."""
    canvas = replace(warped_canvas, boundary_warp=None)
    rays = np.stack([segment_rays[:, 0], segment_rays.mean(1), segment_rays[:, 1]])
    points = np.array([canvas.project_rays(rays), warped_canvas.project_rays(rays)])
    is_visible = ((points[0] > 0) & (points[0] < canvas.size)).all((0, 2))
    start, middle, end = (points[:, :, is_visible] @ (1, 1j)).swapaxes(0, 1)
    bends = np.abs(np.diff(((middle - start) / (end - start)).imag, axis=0))
    bend = np.percentile(np.append(bends, 0), 95)
    grid_rays = canvas.unproject_pixels(*np.meshgrid(*(np.linspace(0.1, 0.9, 9) * length for length in canvas.size)))
    y_steps, x_steps = np.array(np.gradient(warped_canvas.project_rays(grid_rays) / canvas.size, axis=(0, 1)))
    stretch = np.percentile(np.abs(np.nan_to_num(y_steps[..., 1] / x_steps[..., 0], nan=1) - 1), 95)
    max_bend = MAX_RECTILINEAR_BEND if canvas.projection == "rectilinear" else MAX_BEND
    return float(1 / max(1, bend / max_bend, stretch / MAX_STRETCH))
