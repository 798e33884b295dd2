"""Framing: the field of view, the boundary warp and the crop of a canvas."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from panoweave.composite.canvas import crop
from panoweave.composite.canvas.content_crop import MIN_RETAINED_FRACTION, crop_by_content
from panoweave.composite.canvas.coverage import COVERAGE_PIXEL_COUNT, compute_coverage_mask
from panoweave.composite.canvas.selection import CanvasSettings, is_full_sphere
from panoweave.composite.layer import Layer
from panoweave.errors import UsageError
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array
from panoweave.inputs.masks import get_mask_polygons
from panoweave.model.alignment import Alignment
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

MIN_WARP_CELL_COUNT, MAX_WARP_CELL_COUNT = 60, 500  # at boundary_warp=0 and 1
HORIZON_WEIGHT = 0.5  # relative to a line segment


def frame_canvas(
    canvas: Canvas,
    alignment: Alignment,
    settings: CanvasSettings,
    get_layers: Callable[[], Sequence[Layer]],
    executor: Executor,
) -> Canvas:
    """Return the uncropped `canvas` with `fov`, `boundary_warp`, `crop` and `aspect` applied, in that order.

    `get_layers` opens the photos, and is called only if `settings` depend on their pixels.
    """
    planar, is_sphere = alignment.is_planar, is_full_sphere(canvas) and not settings.fov
    if settings.fov:
        if planar:
            raise UsageError(f"fov={settings.fov:g} does not apply to a planar mosaic. Use crop=X,Y,W,H.")
        canvas = crop.crop_to_field_of_view(canvas, settings.fov)
    if settings.boundary_warp and not is_full_sphere(canvas):
        canvas = _warp_canvas(canvas, get_layers(), planar, settings.boundary_warp, executor)
    is_forced = settings.crop == "inside"
    if isinstance(settings.crop, tuple):
        canvas = crop.crop_to_region(canvas, settings.crop)
    elif is_forced or (settings.crop == "auto" and settings.fill == "none"):
        is_forced |= bool(settings.aspect or settings.fov or canvas.boundary_warp)
        if is_forced or (canvas.wraps_horizontally and not (planar or is_sphere)) or _is_handheld_bracket(alignment):
            return _crop_to_coverage(canvas, get_layers(), planar, settings, is_forced)
        if planar and not alignment.is_exact and all(map(get_mask_polygons, alignment.photos)):
            return _trim_masked_margins(canvas, get_layers())
        if not (planar or is_sphere):
            # An explicit projection, like that of a Hugin project, and a reference photo must remain exact.
            is_exact = settings.projection != "auto" or alignment.reference_index is not None
            return crop_by_content(canvas, get_layers(), settings.boundary_warp is None and not is_exact, executor)
    if settings.aspect:
        return canvas.crop_to_box(crop.shrink_to_aspect(Box.from_size(canvas.size), settings.aspect))
    return canvas


def _is_handheld_bracket(alignment: Alignment) -> bool:
    """Return whether `alignment` is a single planar bracket, whose fused frame does not fill the canvas."""
    is_bracket = alignment.is_planar and len(alignment.photos) in map(len, alignment.brackets)
    return is_bracket and bool(np.ptp([camera.world_from_camera for camera in alignment.cameras], axis=0).any())


def _trim_masked_margins(canvas: Canvas, layers: Sequence[Layer]) -> Canvas:
    """Return the planar `canvas` without its empty margins, if masks leave much of it empty."""
    coarse_canvas = canvas.limit_pixel_count(COVERAGE_PIXEL_COUNT)
    box = Box.from_mask(compute_coverage_mask(coarse_canvas, layers, planar=True))
    if not 0 < box.area < MIN_RETAINED_FRACTION * Box.from_size(coarse_canvas.size).area:
        return canvas
    return canvas.crop_to_box(crop.scale_box_to_canvas(box.add_margin(1), coarse_canvas, canvas))


def _warp_canvas(canvas: Canvas, layers: Sequence[Layer], planar: bool, amount: float, executor: Executor) -> Canvas:
    """Return `canvas` with a boundary warp of strength `amount`, from 0 to 1."""
    from panoweave.composite.canvas.boundary_warp import (
        WarpConstraints,
        apply_boundary_warp,
        collect_segment_rays,
        solve_boundary_warp,
    )

    coarse_canvas = canvas.limit_pixel_count(COVERAGE_PIXEL_COUNT)
    coverage_mask = compute_coverage_mask(coarse_canvas, layers, planar)
    if coverage_mask.all() or not coverage_mask.any():
        return canvas
    cell_count = round(MIN_WARP_CELL_COUNT * (MAX_WARP_CELL_COUNT / MIN_WARP_CELL_COUNT) ** amount)
    constraints = WarpConstraints(
        collect_segment_rays(layers, executor), horizon_weight=0 if planar else HORIZON_WEIGHT
    )
    warp = solve_boundary_warp(coarse_canvas, coverage_mask, constraints, cell_count)
    return apply_boundary_warp(canvas, warp.scale_offsets(amount), coverage_mask)


def _crop_to_coverage(
    canvas: Canvas, layers: Sequence[Layer], planar: bool, settings: CanvasSettings, is_forced: bool
) -> Canvas:
    """Return `canvas` cropped to a covered rectangle. Unless `is_forced`, it must retain most of the coverage."""
    coarse_canvas = canvas.limit_pixel_count(COVERAGE_PIXEL_COUNT)
    coverage_mask = compute_coverage_mask(coarse_canvas, layers, planar)
    inner_mask = crop.compute_inner_mask(coverage_mask)
    if (canvas.wraps_horizontally or settings.fov) and (inner_mask.all(1).any() or not is_forced):
        inner_mask &= inner_mask.all(1, keepdims=True)
    if not inner_mask.any():
        return canvas
    if settings.aspect:
        box = crop.find_aspect_rectangle(inner_mask, settings.aspect, _compute_center_weights(coarse_canvas))
    else:
        box = crop.find_largest_rectangle(inner_mask)
    covered_area = np.count_nonzero(coverage_mask)
    logger.debug("crop=%s rectangle_area=%d covered_area=%d", settings.crop, box.area, covered_area)
    if not is_forced and box.area < MIN_RETAINED_FRACTION * covered_area:
        return canvas
    box = crop.scale_box_to_canvas(box, coarse_canvas, canvas)
    return canvas.crop_to_box(crop.shrink_to_aspect(box, settings.aspect) if settings.aspect else box)


def _compute_center_weights(canvas: Canvas) -> Array:
    x, y = ((np.arange(length) - center) / length for length, center in zip(canvas.size, canvas.center, strict=True))
    return np.asarray(-(x**2 + y[:, None] ** 2))
