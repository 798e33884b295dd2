"""Overlap candidate search with 3D bounding spheres, which avoid wrap boundaries and poles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.types import Array, Points, Rays


class BoundingSpheres(NamedTuple):
    """An array of bounding spheres."""

    centers: Array  # (..., 3)
    radii: Array

    def select_spheres(self, indices: Array | int) -> "BoundingSpheres":
        return BoundingSpheres(self.centers[indices], self.radii[indices])

    def compute_intersections(self, others: "BoundingSpheres") -> Array:
        """Return whether each sphere intersects each of the 1D array `others`, along a new last axis."""
        squared_distances = compute_squared_distances(self.centers, others.centers)
        return np.asarray(squared_distances <= (self.radii[..., None] + others.radii) ** 2)


def compute_squared_distances(points: Array, other_points: Array) -> Array:
    a, b = points - other_points[0], other_points - other_points[0]  # centering avoids cancellation
    return np.asarray((a * a).sum(-1)[..., None] - 2 * a @ b.T + (b * b).sum(-1))


def project_to_surface(rays: Rays, planar: bool) -> Array:
    """Return the intersections of `rays` with the plane z = 1 if `planar`, else with the unit sphere."""
    return rays / rays[..., 2:] if planar else normalize_rays(rays)


def compute_bounding_spheres(positions: Array) -> BoundingSpheres:
    """Return a bounding sphere for each set of `positions`, shape (..., point_count, 3), ignoring NaN."""
    finite_mask = np.isfinite(positions[..., :1])
    centers = np.where(finite_mask, positions, 0).sum(-2) / np.maximum(finite_mask.sum(-2), 1)
    distances = np.linalg.norm(positions - centers[..., None, :], axis=-1)
    return BoundingSpheres(centers, np.fmax.reduce(distances, -1, initial=0))


def compute_cell_spheres(positions: Array) -> BoundingSpheres:
    """Return a bounding sphere for each cell of the grid `positions`, shape (..., row_count, column_count, 3).

    A cell with a NaN corner intersects nothing.
    """
    top_left, bottom_right = positions[..., :-1, :-1, :], positions[..., 1:, 1:, :]
    centers = (top_left + bottom_right) / 2
    corners = (top_left, positions[..., 1:, :-1, :], positions[..., :-1, 1:, :])
    squared_radii = np.maximum.reduce([np.einsum("...i,...i", *[corner - centers] * 2) for corner in corners])
    return BoundingSpheres(centers, 1.1 * np.sqrt(squared_radii))  # margin for the curvature of a cell


def approximate_surface_points(camera: Camera, points: Points, planar: bool) -> Array:
    """Return the surface positions of the photo `points`, ignoring the mesh, which is slow to invert.

    `compute_mesh_margin` bounds the error.
    """
    return project_to_surface(camera.lens.unproject_points(points) @ camera.world_from_camera.T, planar)


def compute_mesh_margin(camera: Camera) -> float:
    """Return the largest mesh displacement as a fraction of the photo radius, with a distortion margin."""
    return 1.5 * camera.mesh.max_displacement / camera.lens.radius if camera.mesh else 0.0


def compute_photo_spheres(cameras: Sequence[Camera], planar: bool) -> BoundingSpheres:
    positions = [
        approximate_surface_points(camera, camera.lens.sample_grid(5).reshape(-1, 2), planar) for camera in cameras
    ]
    centers, radii = compute_bounding_spheres(np.array(positions))
    return BoundingSpheres(centers, radii * [1.02 + compute_mesh_margin(camera) for camera in cameras])


def find_sphere_neighbors(spheres: BoundingSpheres) -> list[list[int]]:
    """Return, for each sphere, the indices of the other spheres that it intersects."""
    neighbor_lists: list[list[int]] = []
    for start in range(0, len(spheres.radii), 128):
        indices = np.arange(start, min(start + 128, len(spheres.radii)))
        intersections = spheres.select_spheres(indices).compute_intersections(spheres)
        intersections[indices - start, indices] = False
        neighbor_lists += [np.flatnonzero(row).tolist() for row in intersections]
    return neighbor_lists
