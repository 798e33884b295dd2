"""Corresponding intensity samples in overlapping photos, the input of exposure compensation."""

import math
from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np

from panoweave.composite.layer import Layer
from panoweave.composite.pixel_format import PixelFormat
from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.types import Array, Points, Rays, Size
from panoweave.imaging.raster import convert_to_gray
from panoweave.inputs.preview import compute_pyramid_scale, get_thumbnail
from panoweave.record import Record
from panoweave.runtime.executor import Executor, remote_task

GRID_INSET = 0.02  # from the photo border, as a fraction of the photo size
MAX_NODE_COUNT = 150_000  # total over all photos
MAX_NEIGHBOR_COUNT = 14
INTENSITY_OFFSET = 0.004  # keeps the logarithm finite
MAX_LOG_INTENSITY, MIN_LOG_INTENSITY = np.log(0.95), np.log(0.06)  # the response's power-law range


class OverlapSamples(Record, eq=False):
    """Intensity correspondences. Each photo has a square grid; a sample is a node observed in another photo."""

    grid_size: int
    node_log_intensities: Array  # (photo_count · grid_size², channel_count), perceptual
    node_indices: Array  # per sample: its row in `node_log_intensities`
    other_indices: Array  # per sample: the index of the other photo
    other_points: Points  # position in the other photo, normalized to [−1, 1]
    other_log_intensities: Array
    weights: Array  # lower in texture, where misalignment causes differences

    @cached_property
    def other_node_indices(self) -> Array:
        """Per sample: the row in `node_log_intensities` of the nearest node of the other photo."""
        grid_points = (self.other_points / (1 - 2 * GRID_INSET) + 1) * (self.grid_size - 1) / 2
        column, row = np.rint(grid_points).astype(np.intp).T
        return np.asarray((self.other_indices * self.grid_size + row) * self.grid_size + column)


def create_normalized_grid(grid_size: int, inset: float = 0.0) -> Points:
    """Return grid points, shape (grid_size², 2), normalized to [−1, 1] across a photo."""
    coordinates = np.linspace(2 * inset - 1, 1 - 2 * inset, grid_size)
    return np.stack(np.meshgrid(coordinates, coordinates), -1).reshape(-1, 2)


def denormalize_points(normalized_points: Points, size: Size) -> Points:
    """Convert `normalized_points` from [−1, 1] to the pixel coordinates of a photo of `size`."""
    points: Points = (normalized_points + 1) * (np.array(size) - 1) / 2
    return points


def sample_overlaps(
    layers: Sequence[Layer], neighbor_lists: Sequence[Sequence[int]], pixel_format: PixelFormat, executor: Executor
) -> OverlapSamples:
    grid_size = min(16, max(8, math.isqrt(MAX_NODE_COUNT // len(layers))))
    grid_points = create_normalized_grid(grid_size, GRID_INSET)
    nodes = [denormalize_points(grid_points, layer.photo.size) for layer in layers]
    rays = np.array([layer.camera.unproject_points(points) for layer, points in zip(layers, nodes, strict=True)])
    rays, neighbors = normalize_rays(rays), _select_neighbors(layers, neighbor_lists)
    tasks = [
        (layer, nodes[index], rays[index], rays[neighbors[index]], pixel_format) for index, layer in enumerate(layers)
    ]
    results = executor.map_tasks(_sample_layer, tasks)
    node_values, ray_indices, other_points, other_values = map(np.concatenate, zip(*results, strict=True))
    other_indices = np.repeat(np.arange(len(layers)), [len(result[1]) for result in results])
    neighbor_offsets = np.cumsum([0] + [len(others) for others in neighbors])
    neighbor_ranks, grid_indices = np.divmod(ray_indices, grid_size**2)
    photo_indices = np.concatenate(neighbors)[neighbor_offsets[other_indices] + neighbor_ranks]
    node_indices = photo_indices * grid_size**2 + grid_indices
    weights = np.minimum(node_values[node_indices, -1], other_values[:, -1])
    valid_mask = weights > 0
    log_intensities, other_log_intensities = (
        np.log(rows[:, :-1] + np.float32(INTENSITY_OFFSET)) for rows in (node_values, other_values[valid_mask])
    )
    return OverlapSamples(
        grid_size,
        log_intensities,
        node_indices[valid_mask],
        other_indices[valid_mask],
        other_points[valid_mask],
        other_log_intensities,
        weights[valid_mask],
    )


def _select_neighbors(layers: Sequence[Layer], neighbor_lists: Sequence[Sequence[int]]) -> list[Array]:
    """Return at most `MAX_NEIGHBOR_COUNT` neighbor indices per layer, by increasing angle between optical axes."""
    axes = np.array([layer.camera.optical_axis for layer in layers])
    sorted_lists = [
        np.array(others, int)[np.argsort(-axes[others] @ axes[index])] for index, others in enumerate(neighbor_lists)
    ]
    return [others[:: len(others) // (2 * MAX_NEIGHBOR_COUNT) + 1][:MAX_NEIGHBOR_COUNT] for others in sorted_lists]


@remote_task
def _sample_layer(
    layer: Layer, nodes: Points, node_rays: Rays, rays: Rays, pixel_format: PixelFormat
) -> tuple[Array, Array, Points, Array]:
    """Return the values at `nodes`, then the indices, normalized positions and values of the visible `rays`.

    The last channel of each value is its weight.
    """
    reduced = get_thumbnail(layer.photo)
    if not layer.camera.lens.circle_radius:  # two image circles may overlap by only a few pixels of a thumbnail
        reduced = reduced.resize_to_scale(compute_pyramid_scale(layer.photo.size, 12_000))
    colors = cv2.blur(pixel_format.to_perceptual(reduced.pixels), (3, 3))
    gray = convert_to_gray(colors)
    relative_gradient = cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) / (gray + 0.1)
    raster = reduced.replace_pixels(cv2.merge([colors, 1 / (1 + (relative_gradient / 0.08) ** 2)]))
    rays = rays.reshape(-1, 3)
    candidates = np.flatnonzero(rays @ layer.camera.optical_axis > (node_rays @ layer.camera.optical_axis).min())
    projected = layer.camera.project_rays(rays[candidates])
    normalized_points = projected / ((np.array(layer.photo.size) - 1) / 2) - 1
    visible = np.flatnonzero(np.maximum(*np.abs(normalized_points).T) < 1 - 2 * GRID_INSET)
    coordinate_map = np.concatenate([nodes, projected[visible]]).astype(np.float32)[None]
    values = raster.sample_points(coordinate_map)[0]
    if layer.signed_distance:
        values[:, -1] *= layer.compute_valid_mask(coordinate_map, 3 / reduced.scale)[0] > 0
    node_values, ray_values = values[: len(nodes)], values[len(nodes) :]
    return node_values, candidates[visible], normalized_points[visible].astype(np.float32), ray_values
