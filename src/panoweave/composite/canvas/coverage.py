"""Low-resolution maps of a canvas: the area that the photos cover."""

from collections.abc import Iterator, Sequence

import numpy as np

from panoweave.composite.bounding_spheres import compute_cell_spheres, compute_photo_spheres, project_to_surface
from panoweave.composite.layer import Layer
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array
from panoweave.imaging.grid import build_coordinate_map, compute_node_axes, crop_nodes

COVERAGE_PIXEL_COUNT = 0.4e6
_NODE_SPACING = 8


def is_fully_covered(canvas: Canvas, layers: Sequence[Layer], planar: bool) -> bool:
    """Return whether `layers` cover `canvas`. Edges are tested at full resolution, for one-pixel gaps."""
    width, height = canvas.size
    edge_boxes = [Box(0, y, width, y + 1) for y in (0, height - 1)] + [Box(x, 0, x + 1, height) for x in (0, width - 1)]
    return all(
        compute_coverage_mask(subcanvas, layers, planar).all()
        for subcanvas in (*map(canvas.crop_to_box, edge_boxes), canvas.limit_pixel_count(COVERAGE_PIXEL_COUNT))
    )


def compute_coverage_mask(canvas: Canvas, layers: Sequence[Layer], planar: bool) -> Array:
    """Return a uint8 mask of a low-resolution `canvas` that is 255 where any layer has valid pixels."""
    coverage_mask = np.zeros(canvas.size[::-1], np.uint8)
    for layer, box, coordinate_map in map_layers(canvas, layers, planar):
        coverage_mask[box.slices] |= layer.compute_valid_mask(coordinate_map)
    return coverage_mask


def map_layers(canvas: Canvas, layers: Sequence[Layer], planar: bool) -> Iterator[tuple[Layer, Box, Array]]:
    """Yield each layer that may be visible on `canvas`, its bounding box and the photo coordinates of that box."""
    canvas_box = Box.from_size(canvas.size)
    rays = canvas.unproject_pixels(*compute_node_axes(canvas_box, _NODE_SPACING))
    cell_spheres = compute_cell_spheres(project_to_surface(rays, planar))
    photo_spheres = compute_photo_spheres([layer.camera for layer in layers], planar)
    for batch_indices in np.array_split(np.arange(len(layers)), len(layers) // 32 + 1):
        intersections = cell_spheres.compute_intersections(photo_spheres.select_spheres(batch_indices))
        for index in np.flatnonzero(intersections.any((0, 1))).tolist():
            layer = layers[batch_indices[index]]
            cell_box = Box.from_mask(intersections[..., index].copy()).add_margin(1).add_offset(-1, -1)
            box = cell_box.scale_coordinates(_NODE_SPACING).intersect_box(canvas_box)
            map_nodes = layer.camera.project_rays(crop_nodes(rays, canvas_box, box, _NODE_SPACING))
            yield layer, box, build_coordinate_map(map_nodes, box, _NODE_SPACING)
