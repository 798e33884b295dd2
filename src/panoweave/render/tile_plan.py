"""Tile planning: the regions, coordinate maps and weights that a backend needs. Reads no full-resolution pixels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Points
from panoweave.imaging.grid import build_coordinate_map, compute_node_axes, crop_nodes, refine_nodes, upsample_nodes
from panoweave.render.backends.base import BlockPlan, RegionOverlap, TilePlan, WarpRegion
from panoweave.render.block_layout import CELLS_PER_NODE, CellGrid, SampledLayer, ScaledLayer, compute_block_layout
from panoweave.render.plan import RenderSettings

MAX_MAP_ERROR_PIXELS = 0.05  # in photo pixels
MAX_CUBIC_ERROR_RATIO = 12  # below this multiple of the tolerance, cubic refinement suffices
REGION_OVERHEAD_FRACTION = 0.08  # setup time of a region, relative to the time to resample a tile
MIN_REGION_OVERHEAD_PIXELS = 20_000
_WEIGHT_SCALE = 1e5  # makes the epsilon in `cv2.blendLinear` negligible


class _VisibleLayer(NamedTuple):
    """A layer with a positive weight in a block."""

    sampled: SampledLayer
    weight: Array  # of the finest band, per grid cell
    visible_mask: Array  # where `weight` is positive
    border_mask: Array  # visible cells that may contain invalid pixels
    box: Box  # bounds of the visible pixels in the block
    map_nodes: Points  # over `box`
    node_spacing: int


def plan_block(
    settings: RenderSettings, scaled_layers: Sequence[ScaledLayer], block_box: Box, tile_boxes: Sequence[Box]
) -> BlockPlan:
    """Return the plans of `tile_boxes`, which lie in `block_box`. A plan does not depend on the other boxes."""
    layout = compute_block_layout(settings.canvas, settings.cell_size, scaled_layers, block_box)
    layers = [layer for sampled in layout.layers if (layer := _create_visible_layer(settings, sampled, block_box))]
    uncertain_mask = np.ones(layout.grid.cells.size[::-1], bool)
    for layer in layers:
        slices = layer.sampled.grid.cells.get_relative_slices(layout.grid.cells)
        uncertain_mask[slices] &= layer.border_mask | ~layer.visible_mask
    gain_nodes = {sampled.layer.photo_index: sampled.gain for sampled in layout.layers if sampled.gain is not None}
    gain_boxes = {sampled.layer.photo_index: sampled.grid.inner_box for sampled in layout.layers}
    tile_plans = []
    for box in tile_boxes:
        regions, alpha = _plan_warp_regions(settings, layers, layout.grid.find_mask_bounds(uncertain_mask, box), box)
        dtype, hard_seams = settings.pixel_format.dtype, settings.blender.hard_seams
        tile_plans.append(
            TilePlan(
                box, regions, gain_nodes, gain_boxes, settings.cell_size, alpha, dtype, settings.planes, hard_seams
            )
        )
    return BlockPlan(tile_plans, settings.blender.plan_band_blending(layout, settings.pixel_format))


def _create_visible_layer(settings: RenderSettings, sampled: SampledLayer, block_box: Box) -> _VisibleLayer | None:
    weight = settings.blender.compute_fine_weight(sampled.seam_weight, sampled.inner_mask)
    visible_mask = weight > 0
    if not (box := sampled.grid.find_mask_bounds(visible_mask, block_box)).area:
        return None
    map_nodes, spacing = _refine_map_nodes(settings, sampled, box)
    border_mask = visible_mask & (sampled.inner_mask == 0)
    return _VisibleLayer(sampled, weight * _WEIGHT_SCALE, visible_mask, border_mask, box, map_nodes, spacing)


def _plan_warp_regions(
    settings: RenderSettings, layers: Sequence[_VisibleLayer], uncertain_box: Box, tile_box: Box
) -> tuple[list[WarpRegion], Array | None]:
    """Return the warp regions in compositing order, and the tile alpha, or None if the tile is fully covered.

    Weights are computed per pixel only where regions overlap, and in `uncertain_box`, whose coverage is open.
    """

    def sum_weights(box: Box) -> Array:
        """Return the total weight of the regions so far at each pixel of `box`."""
        weight_sum = np.zeros(box.size[::-1], np.float32)
        for layer, region_box in drawn_boxes:
            if (shared_box := region_box.intersect_box(box)).area:
                accumulated = weight_sum[shared_box.get_relative_slices(box)]
                accumulate(accumulated, _compute_pixel_weights(settings, layer, shared_box), out=accumulated)
        return weight_sum

    accumulate = np.maximum if settings.blender.hard_seams else np.add
    overhead = max(MIN_REGION_OVERHEAD_PIXELS, REGION_OVERHEAD_FRACTION * tile_box.area)
    regions: list[WarpRegion] = []
    drawn_boxes: list[tuple[_VisibleLayer, Box]] = []
    for layer in layers:
        grid = layer.sampled.grid
        bounds = grid.find_mask_bounds(layer.visible_mask, layer.box.intersect_box(tile_box))
        for box in _cover_with_boxes(grid, layer.visible_mask, bounds, overhead):
            overlap = None
            if intersections := [shared for _, other in drawn_boxes if (shared := other.intersect_box(box)).area]:
                overlap_box = _compute_bounding_box(intersections)
                weight = _compute_pixel_weights(settings, layer, overlap_box)
                overlap = RegionOverlap(overlap_box, sum_weights(overlap_box), weight)
            map_nodes = crop_nodes(layer.map_nodes, layer.box, box, layer.node_spacing)
            regions.append(WarpRegion(layer.sampled.layer.photo_index, box, map_nodes, layer.node_spacing, overlap))
            drawn_boxes.append((layer, box))
    if not uncertain_box.area:
        return regions, None
    if not regions:
        return regions, np.zeros(tile_box.size[::-1], np.uint8)
    alpha = np.full(tile_box.size[::-1], 255, np.uint8)
    uncertain_alpha = alpha[uncertain_box.get_relative_slices(tile_box)]
    uncertain_alpha[:] = (sum_weights(uncertain_box) > 0) * np.uint8(255)
    return regions, None if uncertain_alpha.all() else alpha


def _compute_pixel_weights(settings: RenderSettings, layer: _VisibleLayer, box: Box) -> Array:
    """Return the weight of `layer` at each pixel of `box`: zero outside the valid area of its photo."""
    grid = layer.sampled.grid
    weight = upsample_nodes(crop_nodes(layer.weight, grid.inner_box, box, grid.cell_size), box, grid.cell_size)
    if not settings.blender.feather_fine:  # narrow the fine-band transition to a few pixels
        np.square(np.square(weight, out=weight), out=weight)
    if (border_box := grid.find_mask_bounds(layer.border_mask, box)).area:
        map_nodes = crop_nodes(layer.map_nodes, layer.box, border_box, layer.node_spacing)
        coordinate_map = build_coordinate_map(map_nodes, border_box, layer.node_spacing)
        border_weight = weight[border_box.get_relative_slices(box)]
        border_weight[:] = cv2.copyTo(border_weight, layer.sampled.layer.compute_valid_mask(coordinate_map))
    return weight


def _refine_map_nodes(settings: RenderSettings, sampled: SampledLayer, box: Box) -> tuple[Points, int]:
    """Return map nodes over `box`, in photo pixels, and a spacing at which bilinear interpolation suffices."""
    camera, halo_box = sampled.layer.camera, sampled.grid.cells.scale_coordinates(settings.cell_size)
    spacing = initial_spacing = settings.cell_size * CELLS_PER_NODE
    map_nodes = crop_nodes(sampled.map_nodes, halo_box, box, spacing)
    tolerance = MAX_MAP_ERROR_PIXELS / min(sampled.scale, 1)
    while spacing > 2:
        complex_nodes = map_nodes.view(complex)[..., 0]
        curvature = np.abs(complex_nodes[2:, 1:-1] + complex_nodes[:-2, 1:-1] - 2 * complex_nodes[1:-1, 1:-1])
        curvature += np.abs(complex_nodes[1:-1, 2:] + complex_nodes[1:-1, :-2] - 2 * complex_nodes[1:-1, 1:-1])
        near_photo = camera.lens.compute_border_distance(map_nodes[1:-1, 1:-1]) > -spacing / sampled.scale
        error = curvature[near_photo].max(initial=0) / 8
        error = 4 * tolerance if math.isnan(error) else error
        if error <= tolerance:
            break
        cubic_suffices = spacing == initial_spacing and error < MAX_CUBIC_ERROR_RATIO * tolerance
        spacing = max(2, spacing >> max(1, math.ceil(math.log(error / tolerance, 4))))
        if cubic_suffices and np.isfinite(sampled.map_nodes).all():
            return refine_nodes(sampled.map_nodes, halo_box, initial_spacing, box, spacing), spacing
        map_nodes = camera.project_rays(settings.canvas.unproject_pixels(*compute_node_axes(box, spacing)))
        if np.isfinite(map_nodes).all():
            break
    return map_nodes, spacing


def _cover_with_boxes(grid: CellGrid, visible_mask: Array, box: Box, overhead: float) -> list[Box]:
    """Return boxes that cover `visible_mask` in its bounds `box`, bisected while that saves `overhead` pixels."""
    if (area := box.area) < 2 * overhead:
        return [box] if area else []
    visible_cells = visible_mask[box.get_cell_range(grid.cell_size).get_relative_slices(grid.cells)]
    if area - np.count_nonzero(visible_cells) * grid.cell_size**2 < 2 * overhead:
        return [box]
    left, top, right, bottom = box
    x, y = (left + right) // 4 * 2, (top + bottom) // 4 * 2
    splits = [
        [grid.find_mask_bounds(visible_mask, half) for half in halves]
        for halves in (
            (Box(left, top, right, y), Box(left, y, right, bottom)),
            (Box(left, top, x, bottom), Box(x, top, right, bottom)),
        )
    ]
    halves = min(splits, key=lambda halves: halves[0].area + halves[1].area)
    boxes = [child for half in halves for child in _cover_with_boxes(grid, visible_mask, half, overhead)]
    return boxes if sum(child.area + overhead for child in boxes) < area + overhead else [box]


def _compute_bounding_box(boxes: list[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return Box(min(lefts), min(tops), max(rights), max(bottoms))
