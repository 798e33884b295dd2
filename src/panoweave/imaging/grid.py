"""Interpolation of smooth maps from the nodes of a coarse grid."""

from functools import lru_cache

import cv2
import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Points
from panoweave.imaging.resampling import Translation

INVALID_COORDINATE = -30000.0  # replaces NaN in a coordinate map
MAX_TRANSLATION_ERROR_PIXELS = 0.005


def compute_node_axes(box: Box, node_spacing: int) -> tuple[Array, Array]:
    """Return the x row and the y column of the nodes that `upsample_nodes` requires to cover `box`.

    Nodes are at the cell centers, to match the sampling convention of `cv2.resize`.
    """
    node_range = box.get_node_range(node_spacing)
    x = (np.arange(node_range.left, node_range.right) + 0.5) * node_spacing - 0.5
    y = (np.arange(node_range.top, node_range.bottom) + 0.5) * node_spacing - 0.5
    return x[None, :], y[:, None]


def compute_node_points(box: Box, node_spacing: int) -> Points:
    """Return the (x, y) positions of the nodes that cover `box`, shape (row_count, column_count, 2)."""
    x, y = compute_node_axes(box, node_spacing)
    points = np.empty((y.size, x.size, 2))
    points[..., 0], points[..., 1] = x, y
    return points


def upsample_nodes(node_values: Array, box: Box, node_spacing: int) -> Array:
    """Interpolate the float32 or uint8 `node_values` bilinearly at every pixel of `box`."""
    covered_box = box.get_node_range(node_spacing).scale_coordinates(node_spacing)
    return cv2.resize(node_values, covered_box.size)[box.get_relative_slices(covered_box)]


def build_coordinate_map(map_nodes: Points, box: Box, node_spacing: int) -> Array:
    """Interpolate `map_nodes` to a `cv2.remap` map over `box`. Cells with a NaN node get `INVALID_COORDINATE`."""
    dense_map = upsample_nodes(map_nodes.astype(np.float32, copy=False), box, node_spacing)
    if np.isnan(map_nodes).any():
        cv2.patchNaNs(dense_map, INVALID_COORDINATE)
    return dense_map


def find_translation(map_nodes: Points, box: Box, node_spacing: int) -> Translation | None:
    """Return the map of `build_coordinate_map` if it is a translation, as for the tiles of a stage."""
    if not abs(map_nodes[0, 1, 0] - map_nodes[0, 0, 0] - node_spacing) < MAX_TRANSLATION_ERROR_PIXELS:
        return None
    offsets = map_nodes - compute_node_points(box, node_spacing)
    x, y = offsets[1, 1].tolist()
    is_uniform = np.abs(offsets - offsets[1, 1]).max() < MAX_TRANSLATION_ERROR_PIXELS
    return Translation(box.left + x, box.top + y, box.size) if is_uniform else None


def crop_nodes(node_values: Array, outer_box: Box, box: Box, node_spacing: int) -> Array:
    """Return the subarray of `node_values`, which covers `outer_box`, that covers `box`."""
    return node_values[box.get_node_range(node_spacing).get_relative_slices(outer_box.get_node_range(node_spacing))]


def refine_nodes(node_values: Array, outer_box: Box, node_spacing: int, box: Box, fine_spacing: int) -> Array:
    """Interpolate `node_values` bicubically at the nodes of `box`, which are `fine_spacing` pixels apart.

    `node_values` covers `outer_box`, which must contain `box` with a margin.
    """
    ratio = node_spacing // fine_spacing
    refined_range = outer_box.get_node_range(node_spacing).scale_coordinates(ratio)
    rows, columns = box.get_node_range(fine_spacing).get_relative_slices(refined_range)
    row_weights = _compute_cubic_weights(len(node_values), ratio)[rows]
    column_weights = _compute_cubic_weights(node_values.shape[1], ratio)[columns]
    refined_rows = row_weights @ node_values.reshape(len(node_values), -1)
    return np.asarray(column_weights @ refined_rows.reshape(len(row_weights), *node_values.shape[1:]))


@lru_cache(maxsize=64)
def _compute_cubic_weights(node_count: int, ratio: int) -> Array:
    """Return the Lagrange weights of the four nearest nodes, shape (node_count * ratio, node_count)."""
    positions = (np.arange(node_count * ratio) + 0.5) / ratio - 0.5
    first_indices = np.clip(np.floor(positions).astype(int) - 1, 0, node_count - 4)
    weights = np.zeros((len(positions), node_count))
    local_weights = np.vander(positions - first_indices, 4) @ np.linalg.inv(np.vander(np.arange(4.0)))
    np.put_along_axis(weights, first_indices[:, None] + np.arange(4), local_weights, 1)
    return weights
