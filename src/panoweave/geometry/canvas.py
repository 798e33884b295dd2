"""The mapping between the pixels of the output image and world rays."""

import math
from functools import cached_property
from typing import Self

import numpy as np
from msgspec.structs import replace

from panoweave.geometry.box import Box
from panoweave.geometry.mesh import MESH_MARGIN_FRACTION, Mesh
from panoweave.geometry.projection import PROJECTIONS, ProjectionName
from panoweave.geometry.rotation import build_rotation, normalize_rays
from panoweave.geometry.types import Array, Matrix, Points, Rays, Size
from panoweave.record import Record

_MESH_SIDE_LENGTH = 10_000  # in mesh units, which set the precision of the inverse


class BoundaryWarp(Record):
    """A B-spline displacement from the output to the projection plane.

    All coordinates are relative to the center of view and in units of the focal length, so cropping and resizing the
    canvas do not change them.
    """

    lower: tuple[float, float]  # corners of the spline's domain; the displacement is constant beyond them
    upper: tuple[float, float]
    offsets: tuple[tuple[complex, ...], ...]  # control points by row, as u + iv
    is_periodic: bool = False  # whether the domain repeats horizontally

    @cached_property
    def mesh(self) -> Mesh:
        offsets, (x_scale, y_scale) = np.array(self.offsets), self._mesh_scale
        return Mesh((_MESH_SIDE_LENGTH,) * 2, offsets.real * x_scale + 1j * offsets.imag * y_scale)

    def replace_offsets(self, offsets: Array) -> Self:
        return replace(self, offsets=tuple(map(tuple, offsets.tolist())))

    def scale_offsets(self, factor: float) -> Self:
        return self.replace_offsets(factor * np.array(self.offsets))

    def evaluate_basis(self, points: Points) -> tuple[Array, Array]:
        return self.mesh.evaluate_basis(self._to_mesh(points))

    def to_plane(self, points: Points) -> Points:
        """Map `points`, shape (..., 2), from the output to the projection plane."""
        mesh_points = self._to_mesh(points)
        return np.asarray(points + (self.mesh.warp_points(mesh_points) - mesh_points) / self._mesh_scale)

    def to_output(self, points: Points) -> Points:
        """Invert `to_plane`."""
        mesh_points = self._to_mesh(points)
        return np.asarray(points + (self.mesh.unwarp_points(mesh_points) - mesh_points) / self._mesh_scale)

    @cached_property
    def _mesh_scale(self) -> Array:
        return np.asarray(_MESH_SIDE_LENGTH * (1 + 2 * MESH_MARGIN_FRACTION) / np.subtract(self.upper, self.lower))

    def _to_mesh(self, points: Points) -> Points:
        relative_points = points - self.lower
        if self.is_periodic:
            relative_points[..., 0] %= self.upper[0] - self.lower[0]
        return np.asarray(relative_points * self._mesh_scale - MESH_MARGIN_FRACTION * _MESH_SIDE_LENGTH)


class Canvas(Record):
    projection: ProjectionName
    focal: float  # pixels per radian at the center of view
    center: tuple[float, float]  # pixel coordinates of the center of view
    size: Size
    view: tuple[float, float, float] = (0.0, 0.0, 0.0)  # yaw, pitch and roll, in degrees
    boundary_warp: BoundaryWarp | None = None

    @cached_property
    def world_from_view(self) -> Matrix:
        return build_rotation(*self.view)

    @property
    def wraps_horizontally(self) -> bool:
        """Whether the canvas spans 360°, so that its right edge is adjacent to its left edge."""
        return PROJECTIONS[self.projection].is_periodic and abs(self.size[0] - 2 * np.pi * self.focal) < 0.01

    def unproject_pixels(self, x: Array, y: Array) -> Rays:
        """Return the world rays of the pixels (`x`, `y`). They broadcast, so a row and a column give a grid."""
        u, v = (x - self.center[0]) / self.focal, (y - self.center[1]) / self.focal
        if self.boundary_warp:
            u, v = np.moveaxis(self.boundary_warp.to_plane(np.stack(np.broadcast_arrays(u, v), -1)), -1, 0)
        rays = np.empty((*np.broadcast_shapes(x.shape, y.shape), 3))
        rays[..., 0], rays[..., 1], rays[..., 2] = PROJECTIONS[self.projection].to_ray(u, v)
        return rays @ self.world_from_view.T if any(self.view) else rays

    def project_rays(self, rays: Rays) -> Points:
        """Return the canvas pixels, shape (..., 2), of the world `rays`; NaN where the projection is undefined."""
        x, y, z = np.moveaxis(normalize_rays(rays @ self.world_from_view), -1, 0)
        normalized_points = np.stack(PROJECTIONS[self.projection].to_plane(x, y, z), -1)
        if self.boundary_warp:
            normalized_points = self.boundary_warp.to_output(normalized_points)
        points: Points = normalized_points * self.focal + self.center
        return points

    def crop_to_box(self, box: Box) -> Self:
        return replace(self, center=(self.center[0] - box.left, self.center[1] - box.top), size=box.size)

    def scale_resolution(self, factor: float) -> Self:
        """Return this canvas resized by `factor`, which is adjusted so that the width is an integer."""
        width = max(1, round(self.size[0] * factor))
        factor = width / self.size[0]
        x, y = ((coordinate + 0.5) * factor - 0.5 for coordinate in self.center)
        height = max(1, int(self.size[1] * factor + 1e-6))
        return replace(self, focal=self.focal * factor, center=(x, y), size=(width, height))

    def limit_pixel_count(self, max_pixel_count: float) -> Self:
        """Return this canvas, downscaled if it has more than `max_pixel_count` pixels."""
        return self.scale_resolution(min(1.0, math.sqrt(max_pixel_count / math.prod(self.size))))

    def downsample_grid(self, block_size: int, size: Size) -> Self:
        """Return a canvas with one pixel per `block_size` square. `size` decides whether partial blocks count."""
        x, y = ((coordinate + 0.5) / block_size - 0.5 for coordinate in self.center)
        return replace(self, focal=self.focal / block_size, center=(x, y), size=size)
