"""Quality probes: small windows on each photo and across its seams, sampled in the photos and the panorama."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.composite.bounding_spheres import compute_photo_spheres, find_sphere_neighbors
from panoweave.composite.layer import Layer
from panoweave.composite.pixel_format import PixelFormat
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array, Points, Rays
from panoweave.imaging.grid import INVALID_COORDINATE
from panoweave.imaging.raster import Raster, convert_to_gray
from panoweave.imaging.resampling import remap_image
from panoweave.inputs.preview import get_thumbnail
from panoweave.quality.downsampler import TileDownsampler
from panoweave.record import Record
from panoweave.runtime.executor import Executor, remote_task

GRID_PROBE_COUNT = 640  # in total, but at least 36 per photo
WINDOW_SIZE = 8  # in pixels; a seam runs along the center column of its window

_OFFSETS = np.arange(WINDOW_SIZE) - (WINDOW_SIZE - 1) / 2
_OFFSETS_X, _OFFSETS_Y = (part.ravel() for part in np.meshgrid(_OFFSETS, _OFFSETS))
_PIXELS_FROM_BASIS = np.array([1 - _OFFSETS_X - _OFFSETS_Y, _OFFSETS_X, _OFFSETS_Y], np.float32).T
_ENDPOINTS_FROM_BASIS = np.array(
    [[1 + WINDOW_SIZE / 2, -WINDOW_SIZE / 2, 0], [1 - WINDOW_SIZE / 2, WINDOW_SIZE / 2, 0]], np.float32
)


class ProbeObservations(NamedTuple):
    """Observations of probes in photos, one per row."""

    probe_indices: Array
    layer_indices: Array
    intensities: Array  # (observation_count, WINDOW_SIZE²) uint8
    inside_photo: Array  # bool: the entire window is in the valid area of the photo
    inside_seam_mask: Array  # (observation_count, 2) bool, for each window endpoint


class ProbeSet(Record, eq=False):
    """The probes of a panorama and their observations. Layer indices count from the bottom layer."""

    source_layers: Array  # index of the layer on which each probe was generated
    on_seam: Array  # bool: it crosses that layer's seam, from inside to outside
    panorama_intensities: Array  # (probe_count, WINDOW_SIZE²) uint8
    inside_panorama: Array  # bool: the entire window is in the covered area
    observations: ProbeObservations


def sample_probes(downsampler: TileDownsampler, executor: Executor) -> ProbeSet:
    """Generate probes on every layer, and sample them in the photos and in the downsampled panorama."""
    plan, raster = downsampler.plan, downsampler.get_raster(executor)
    layers, pixel_format = plan.composition.layers, plan.composition.pixel_format
    unwarped_cameras = [replace(layer.camera, mesh=None) for layer in layers]
    neighbor_lists = find_sphere_neighbors(compute_photo_spheres(unwarped_cameras, plan.composition.planar))
    pixel_sizes = [downsampler.factor / plan.get_layer_scale(layer) for layer in layers]
    grid_size = max(6, math.isqrt(GRID_PROBE_COUNT // len(layers)))
    layer_rays = [
        _create_probe_rays(layer, grid_size, pixel_size) for layer, pixel_size in zip(layers, pixel_sizes, strict=True)
    ]
    probe_counts, rays = [len(bases) for bases in layer_rays], np.concatenate(layer_rays)
    probe_indices = np.split(np.arange(len(rays)), np.cumsum(probe_counts[:-1]))
    candidates = [
        np.concatenate([probe_indices[other] for other in [index, *neighbor_lists[index]]])
        for index in range(len(layers))
    ]
    tasks = [
        (index, layer, pixel_format, pixel_sizes[index], candidates[index], rays[candidates[index]])
        for index, layer in enumerate(layers)
    ]
    photo_samples = executor.map_tasks(_sample_photo_probes, tasks)
    observations = ProbeObservations(*map(np.concatenate, zip(*photo_samples, strict=True)))
    panorama_samples = [
        _sample_panorama_probes(raster, downsampler.canvas, pixel_format, chunk) for chunk in split_into_chunks(rays)
    ]
    panorama_intensities, inside_panorama = map(np.concatenate, zip(*panorama_samples, strict=True))
    source_layers = np.repeat(np.arange(len(layers)), probe_counts)
    on_seam = np.concatenate([np.arange(count) >= grid_size**2 for count in probe_counts])
    return ProbeSet(source_layers, on_seam, panorama_intensities, inside_panorama, observations)


def split_into_chunks(items: Array) -> list[Array]:
    """Split `items` into chunks whose windows fit in the CPU cache."""
    return np.array_split(items, len(items) // 1000 + 1)


def _create_probe_rays(layer: Layer, grid_size: int, pixel_size: float) -> Rays:
    """Return three rays for each of `grid_size`² grid probes and for the seam probes of `layer`.

    The rays are the window center and its neighbors in x and y, which form an affine basis. `pixel_size` is
    the width of a window pixel, in photo pixels.
    """
    centers = layer.camera.lens.sample_grid(grid_size, margin_fraction=0.04).reshape(-1, 2)
    seam_points, normals = _sample_seam_points(layer, 4 * grid_size)
    x_steps = pixel_size * np.concatenate([np.broadcast_to([1.0, 0.0], centers.shape), normals])
    centers = np.concatenate([centers, seam_points])
    if layer.camera.mesh:  # centers only: unwarping is slow and nearly constant per window
        centers = layer.camera.mesh.unwarp_points(centers)
    bases = np.stack([centers, centers + x_steps, centers + x_steps[:, ::-1] * [-1, 1]], 1)
    return replace(layer.camera, mesh=None).unproject_points(bases)


@remote_task
def _sample_photo_probes(
    layer_index: int, layer: Layer, pixel_format: PixelFormat, pixel_size: float, probe_indices: Array, rays: Rays
) -> ProbeObservations:
    """Return gain-corrected observations of the probes that have an endpoint inside the photo."""
    bases = _to_coordinate_map(layer.camera.project_rays(rays))
    endpoints = _ENDPOINTS_FROM_BASIS @ bases
    valid_mask = layer.compute_valid_mask(endpoints) > 0
    # OpenCV rejects an empty map, so at least one probe is kept.
    visible = np.flatnonzero(valid_mask[:, 0] | valid_mask[:, 1]) if valid_mask.any() else np.array([0])
    bases, centers, inside_seam_mask = bases[visible], bases[visible, :1], valid_mask[visible]
    if layer.seam_mask:
        inside_seam_mask &= layer.seam_mask.sample_points(endpoints[visible]) > 127
    raster = get_thumbnail(layer.photo)
    raster = raster.resize_to_scale(min(raster.scale, 2.0 ** -round(math.log2(pixel_size))))
    raster = raster.replace_pixels(pixel_format.convert_pixels(raster.pixels))
    values = raster.sample_points(_PIXELS_FROM_BASIS @ bases, cv2.INTER_CUBIC)
    if layer.gain_map is not None:
        values = values * layer.sample_gain(centers).repeat(WINDOW_SIZE**2, 1)
    inside_photo = layer.compute_valid_mask(centers, 0.6 * WINDOW_SIZE * pixel_size)[:, 0] > 0
    layer_indices, intensities = np.full(len(visible), layer_index), _to_gray_levels(values, pixel_format)
    return ProbeObservations(probe_indices[visible], layer_indices, intensities, inside_photo, inside_seam_mask)


def _sample_panorama_probes(
    raster: Raster, canvas: Canvas, pixel_format: PixelFormat, rays: Rays
) -> tuple[Array, Array]:
    assert raster.alpha is not None
    coordinate_map = _PIXELS_FROM_BASIS @ _to_coordinate_map(canvas.project_rays(rays))
    inside_panorama = remap_image(raster.alpha, coordinate_map, border_mode=cv2.BORDER_CONSTANT).min(1) == 255
    return _to_gray_levels(raster.sample_points(coordinate_map, cv2.INTER_CUBIC), pixel_format), inside_panorama


def _to_coordinate_map(points: Points) -> Array:
    return cv2.patchNaNs(points.astype(np.float32), INVALID_COORDINATE)


def _to_gray_levels(values: Array, pixel_format: PixelFormat) -> Array:
    """Return the perceptual intensity, as uint8, of `values` in the units of `pixel_format`."""
    normalized = convert_to_gray(np.clip(values * np.float32(1 / pixel_format.white_level), 0, 1))
    return cv2.convertScaleAbs(cv2.pow(normalized, 1 / pixel_format.gamma), alpha=255)


def _sample_seam_points(layer: Layer, max_count: int) -> tuple[Points, Points]:
    """Return evenly spaced photo points on the seam mask boundary of `layer`, and their outward normals."""
    if layer.seam_mask is None:
        return np.empty((0, 2)), np.empty((0, 2))
    contours, _ = cv2.findContours((layer.seam_mask.pixels > 127).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    polygons = [contour[:, 0] for contour in contours if len(contour) > 2 * WINDOW_SIZE] or [np.empty((0, 2))]
    points = np.concatenate(polygons)
    indices = np.unique(np.linspace(0, len(points), min(max_count, len(points)), endpoint=False).astype(int))
    tangents = np.concatenate([np.roll(polygon, -3, 0) - np.roll(polygon, 3, 0) for polygon in polygons])[indices]
    normals = tangents[:, ::-1] * [-1, 1] / np.maximum(np.hypot(*tangents.T), 1)[:, None]
    return layer.seam_mask.to_photo(points[indices] + 0.5 * normals), normals
