"""Block layout: the layers that are visible in a block of tiles, sampled on a low-resolution grid."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from panoweave.composite.layer import Layer
from panoweave.geometry.box import EMPTY_BOX, Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array, Points, Rays
from panoweave.imaging.grid import build_coordinate_map, compute_node_axes, crop_nodes

HALO_CELL_COUNT = 16  # grid cells around a block; farther seams have no visible effect
CELLS_PER_NODE = 4  # node spacing of the initial map, in grid cells
GRID_ALIGNMENT = 8  # in cells, so that the pyramids of all layers have the same sample positions
BORDER_TRANSPARENCY = 0.1  # weight that lower layers keep near a layer's border


class ScaledLayer(NamedTuple):
    """A layer with its scale on a canvas."""

    layer: Layer
    scale: float  # canvas pixels per photo pixel


class CellGrid(NamedTuple):
    """A rectangle of the low-resolution grid. An array on it has one value per cell."""

    cells: Box
    cell_size: int  # in canvas pixels

    @property
    def inner_box(self) -> Box:
        """The canvas pixels at which an array on this grid can be interpolated."""
        return self.cells.add_margin(-1).scale_coordinates(self.cell_size)

    def find_mask_bounds(self, mask: Array, box: Box) -> Box:
        """Return the bounds, with even edges, of the pixels of `box` that are interpolated from a cell of `mask`."""
        cells = box.get_node_range(self.cell_size).intersect_box(self.cells)
        if not (box.area and cells.area):
            return EMPTY_BOX
        if not (bounds := Box.from_mask(mask[cells.get_relative_slices(self.cells)])).area:
            return EMPTY_BOX
        pixel_bounds = bounds.add_offset(cells.left, cells.top).scale_coordinates(self.cell_size)
        return pixel_bounds.add_margin(max(2, self.cell_size // 2)).intersect_box(box)


class SampledLayer(NamedTuple):
    """One layer on the cells of a block that are within `HALO_CELL_COUNT` of its visible part."""

    layer: Layer
    scale: float  # canvas pixels per photo pixel
    grid: CellGrid
    map_nodes: Points  # photo pixel coordinates, every CELLS_PER_NODE cells
    coordinate_map: Array  # photo pixel coordinates of every cell
    seam_weight: Array  # blend weight from the seam masks, 0 to 1
    outer_mask: Array  # 255 on the valid area, dilated by two cells
    inner_mask: Array  # 255 on the valid area, eroded by two cells
    gain: Array | None


class BlockLayout(NamedTuple):
    """The layers that are visible in a block or its halo."""

    grid: CellGrid  # of the block and its halo; contains the grid of each layer
    layers: list[SampledLayer]  # bottom layer first


def compute_block_layout(canvas: Canvas, cell_size: int, scaled_layers: Sequence[ScaledLayer], box: Box) -> BlockLayout:
    """Return the layout of the block `box`, without the `scaled_layers` that higher layers hide."""
    block_cells = box.get_cell_range(cell_size).add_margin(HALO_CELL_COUNT)
    node_axes = compute_node_axes(block_cells.scale_coordinates(cell_size), cell_size * CELLS_PER_NODE)
    rays = canvas.unproject_pixels(*node_axes)
    remaining_weight = np.ones(block_cells.size[::-1], np.float32)
    layers, open_cells = [], block_cells
    for scaled_layer in reversed(scaled_layers):
        open_rays = crop_nodes(rays, block_cells, open_cells, CELLS_PER_NODE)
        open_weight = remaining_weight[open_cells.get_relative_slices(block_cells)]
        if not (sampled := _sample_layer(scaled_layer, CellGrid(open_cells, cell_size), open_rays, open_weight)):
            continue
        layers.append(sampled)
        weight = remaining_weight[sampled.grid.cells.get_relative_slices(block_cells)]
        border_weight = sampled.seam_weight * np.float32(1 - BORDER_TRANSPARENCY)
        weight -= cv2.copyTo(sampled.seam_weight, sampled.inner_mask, border_weight)
        cv2.threshold(weight, 1e-3, 0, cv2.THRESH_TOZERO, weight)
        if not (open_cells := _find_surrounding_cells(open_weight > 0, open_cells)).area:
            break
    return BlockLayout(CellGrid(block_cells, cell_size), layers[::-1])


def _sample_layer(
    scaled_layer: ScaledLayer, open_grid: CellGrid, rays: Rays, open_weight: Array
) -> SampledLayer | None:
    """Return the layer with its share of `open_weight`, which higher layers leave on `open_grid`; None without one."""
    (layer, scale), (open_cells, cell_size) = scaled_layer, open_grid
    map_nodes, margin = layer.camera.project_rays(rays), 2 * cell_size / scale
    is_near = layer.camera.lens.compute_border_distance(map_nodes) > -CELLS_PER_NODE * margin
    if not (near_nodes := Box.from_mask(is_near)).area:
        return None
    near_cells = near_nodes.add_offset(*open_cells.get_node_range(CELLS_PER_NODE)[:2]).scale_coordinates(CELLS_PER_NODE)
    photo_cells = _add_halo(near_cells, open_cells)
    photo_nodes = crop_nodes(map_nodes, open_cells, photo_cells, CELLS_PER_NODE)
    coordinate_map = build_coordinate_map(photo_nodes, photo_cells, CELLS_PER_NODE)
    outer_mask = layer.compute_valid_mask(coordinate_map, -margin)
    opacity = cv2.min(outer_mask, layer.seam_mask.sample_grid(coordinate_map)) if layer.seam_mask else outer_mask
    weight = cv2.multiply(opacity, open_weight[photo_cells.get_relative_slices(open_cells)], None, 1 / 255, cv2.CV_32F)
    if not (cells := _find_surrounding_cells(weight > 0, photo_cells)).area:
        return None
    slices = cells.get_relative_slices(photo_cells)
    coordinate_map = coordinate_map[slices]
    return SampledLayer(
        layer,
        scale,
        CellGrid(cells, cell_size),
        crop_nodes(map_nodes, open_cells, cells, CELLS_PER_NODE),
        coordinate_map,
        weight[slices],
        outer_mask[slices],
        inner_mask=layer.compute_valid_mask(coordinate_map, margin),
        gain=None if layer.gain_map is None else layer.sample_gain(coordinate_map),
    )


def _find_surrounding_cells(mask: Array, cells: Box) -> Box:
    """Return the part of `cells` within a halo of the bounds of `mask`, which covers `cells`."""
    bounds = Box.from_mask(mask)
    return _add_halo(bounds.add_offset(cells.left, cells.top), cells) if bounds.area else EMPTY_BOX


def _add_halo(cells: Box, outer_cells: Box) -> Box:
    aligned_cells = cells.get_cell_range(GRID_ALIGNMENT).scale_coordinates(GRID_ALIGNMENT)
    return aligned_cells.add_margin(HALO_CELL_COUNT).intersect_box(outer_cells)
