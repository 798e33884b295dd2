"""Overlap between photos with known cameras."""

from collections.abc import Iterable, Mapping, Sequence

import cv2
import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.rotation import compute_angle_between
from panoweave.geometry.types import Array, Pair, Points, Rays
from panoweave.imaging.raster import GAMMA, get_white_level
from panoweave.inputs.preview import get_thumbnail
from panoweave.model.photo import Photo
from panoweave.numerics.graph import make_pair


def sample_grid_points(camera: Camera, grid_size: int = 12) -> Points:
    """Return `grid_size`² points on a regular grid over the photo, in photo pixels."""
    return camera.lens.sample_grid(grid_size, margin_fraction=0.03).reshape(-1, 2)


def is_in_view(camera: Camera, rays: Rays) -> Array:
    """Return a mask of the `rays` that project inside the photo of `camera`."""
    visible: Array = camera.lens.compute_border_distance(camera.project_rays(rays)) > 0
    return visible


def find_nearby_cameras(camera: Camera, others: Mapping[int, Camera]) -> dict[int, Camera]:
    """Return those of `others` whose bounding cones intersect that of `camera`."""
    angles = compute_angle_between(np.array([other.optical_axis for other in others.values()]), camera.optical_axis)
    return {
        index: other
        for (index, other), angle in zip(others.items(), angles, strict=True)
        if angle < other.max_angle + camera.max_angle
    }


def compute_covered_fraction(cameras: Sequence[Camera], other_cameras: Iterable[Camera]) -> float:
    """Return the fraction of the field of view of `cameras` that `other_cameras` also cover."""
    grid_size = 12 if len(cameras) < 5 else 5
    subset = cameras[:: len(cameras) // 40 + 1]
    rays = np.concatenate([camera.unproject_points(sample_grid_points(camera, grid_size)) for camera in subset])
    visible = np.zeros(len(rays), bool)
    for other in other_cameras:
        visible[~visible] = is_in_view(other, rays[~visible])
    return float(visible.mean())


def compute_overlap_fractions(cameras: Sequence[Camera], grid_size: int = 12) -> dict[Pair, float]:
    """Return, for each overlapping pair (a, b) with a < b, the larger of its two overlap fractions."""
    axes = np.array([camera.optical_axis for camera in cameras])
    max_angles = np.array([camera.max_angle for camera in cameras])
    grids = [camera.lens.sample_grid(grid_size, margin_fraction=0.02).reshape(-1, 2) for camera in cameras]
    rays = np.array([camera.unproject_points(grid) for camera, grid in zip(cameras, grids, strict=True)])
    fractions: dict[Pair, float] = {}
    for b, camera in enumerate(cameras):
        candidates = np.flatnonzero(np.arccos(np.clip(axes @ axes[b], -1, 1)) < max_angles + max_angles[b])
        visible_fractions = is_in_view(camera, rays[candidates]).mean(1)
        for a, fraction in zip(candidates.tolist(), visible_fractions.tolist(), strict=True):
            if fraction and a != b:
                pair = make_pair(a, b)
                fractions[pair] = max(fraction, fractions.get(pair, 0.0))
    return dict(sorted(fractions.items()))


def sample_overlap_intensities(
    photo_a: Photo, camera_a: Camera, photo_b: Photo, camera_b: Camera
) -> tuple[Array, Array]:
    """Return the blurred intensities of both photos at corresponding points of their overlap.

    Each array has shape (n, 3) and is gamma-encoded, from 0 to 1.
    """
    points_a = sample_grid_points(camera_a, 28)
    points_b = camera_b.project_rays(camera_a.unproject_points(points_a))
    inside = camera_b.lens.compute_border_distance(points_b) > 0
    return _sample_intensities(photo_a, points_a)[inside], _sample_intensities(photo_b, points_b)[inside]


def _sample_intensities(photo: Photo, points: Points) -> Array:
    thumbnail = get_thumbnail(photo)
    blurred = thumbnail.replace_pixels(cv2.blur(thumbnail.pixels, (7, 7)))
    values = blurred.sample_points(points[None]).reshape(len(points), -1)
    normalized = np.maximum(values, 0) / get_white_level(values.dtype)
    return np.broadcast_to(normalized ** (1 / GAMMA) if values.dtype.kind == "f" else normalized, (len(points), 3))
