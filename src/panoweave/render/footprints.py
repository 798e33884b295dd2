"""Conservative assignment of layers to tiles."""

from collections.abc import Sequence

import cv2
import numpy as np

from panoweave.composite.bounding_spheres import (
    BoundingSpheres,
    approximate_surface_points,
    compute_bounding_spheres,
    compute_cell_spheres,
    compute_mesh_margin,
    compute_photo_spheres,
    project_to_surface,
)
from panoweave.composite.layer import Layer
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array
from panoweave.render.block_layout import HALO_CELL_COUNT, ScaledLayer
from panoweave.render.plan import RenderPlan

_PHOTO_GRID_SIZE, _TILE_GRID_SIZE = 12, 4


def group_tile_boxes(plan: RenderPlan, boxes: Sequence[Box]) -> dict[Box, list[Box]]:
    """Return the tile `boxes` by the box of their block. Blocks lie on a fixed grid, whichever tiles are requested."""
    block_size, canvas_box = plan.block_size, Box.from_size(plan.canvas.size)
    blocks: dict[Box, list[Box]] = {}
    for box in boxes:
        block_box = box.get_cell_range(block_size).scale_coordinates(block_size).intersect_box(canvas_box)
        blocks.setdefault(block_box, []).append(box)
    return blocks


def find_tile_layers(plan: RenderPlan, boxes: Sequence[Box]) -> list[list[ScaledLayer]]:
    """Return, for each box, the layers whose seam masks may intersect it or its halo, bottom layer first.

    The result may include layers that are not needed, but omits none.
    """
    layers, planar = plan.composition.layers, plan.composition.planar
    halo_boxes = [box.add_margin(HALO_CELL_COUNT * plan.settings.cell_size) for box in boxes]
    corners = np.array(halo_boxes, float).reshape(-1, 2, 2, 1)
    x, y = np.moveaxis(corners[:, 0] + (corners[:, 1] - corners[:, 0]) * np.linspace(0, 1, _TILE_GRID_SIZE + 1), 1, 0)
    positions = project_to_surface(plan.canvas.unproject_pixels(x[:, None, :], y[:, :, None]), planar)
    tile_spheres = compute_bounding_spheres(positions.reshape(len(boxes), -1, 3))
    tile_spheres = BoundingSpheres(tile_spheres.centers, 1.1 * tile_spheres.radii)
    cell_spheres = compute_cell_spheres(positions)
    # The grid nodes do not bound a tile that spans a large part of the sphere.
    is_wide = not planar and np.ptp(x[0]) + np.ptp(y[0]) > 4 * plan.canvas.focal
    unbounded_mask: Array = np.isnan(positions.sum((1, 2, 3))) | is_wide
    photo_spheres = compute_photo_spheres([layer.camera for layer in layers], planar)
    tile_layers: list[list[ScaledLayer]] = [[] for _ in boxes]
    for index, layer in enumerate(layers):
        photo_sphere = photo_spheres.select_spheres(np.array([index]))
        candidates = np.flatnonzero(unbounded_mask | tile_spheres.compute_intersections(photo_sphere)[:, 0])
        if not len(candidates) or (layer.seam_mask and not layer.seam_mask.pixels.any()):
            continue
        scaled_layer = ScaledLayer(layer, plan.get_layer_scale(layer))
        seam_spheres = _compute_seam_mask_spheres(layer, planar, float(photo_spheres.radii[index]))
        for batch in np.array_split(candidates, len(candidates) // 64 + 1):
            intersects = cell_spheres.select_spheres(batch).compute_intersections(seam_spheres).any((1, 2, 3))
            for tile_index in batch[intersects | unbounded_mask[batch]]:
                tile_layers[tile_index].append(scaled_layer)
    return tile_layers


def _compute_seam_mask_spheres(layer: Layer, planar: bool, radius: float) -> BoundingSpheres:
    fractions = np.linspace(0, 1, _PHOTO_GRID_SIZE + 1)
    points = np.stack(np.meshgrid(fractions, fractions), -1) * layer.photo.size - 0.5
    centers, radii = compute_cell_spheres(approximate_surface_points(layer.camera, points, planar))
    cell_spheres = BoundingSpheres(centers, radii + radius * compute_mesh_margin(layer.camera))
    seam_mask = layer.seam_mask.pixels if layer.seam_mask else np.ones((1, 1), np.uint8)
    cell_opacity = cv2.resize(seam_mask.astype(np.float32), (_PHOTO_GRID_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    return cell_spheres.select_spheres(cell_opacity > 0)
