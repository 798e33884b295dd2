"""The mapping between the pixels of one photo and world rays."""

from functools import cached_property
from typing import Self

import numpy as np
from msgspec.structs import replace

from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.mesh import Mesh
from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.types import Matrix, Points, Rays
from panoweave.record import Record


class Camera(Record, eq=False):
    """World ray → pose → lens → mesh warp → photo pixel. For planar motion the pose is a general 3 × 3 matrix."""

    lens: Lens
    world_from_camera: Matrix
    mesh: Mesh | None = None

    @cached_property
    def camera_from_world(self) -> Matrix:
        return np.linalg.inv(self.world_from_camera)

    @property
    def optical_axis(self) -> Rays:
        return normalize_rays(self.world_from_camera[:, 2])

    @cached_property
    def max_angle(self) -> float:
        """The maximum angle between `optical_axis` and any ray of the photo, in radians."""
        cosines = normalize_rays(self.unproject_points(self.lens.sample_grid(3))) @ self.optical_axis
        return float(np.arccos(np.clip(cosines.min(), -1, 1)))

    def unproject_points(self, points: Points) -> Rays:
        """Return the world rays, shape (..., 3), of `points`, shape (..., 2), in photo pixels."""
        lens_points = self.mesh.unwarp_points(points) if self.mesh else points
        rays: Rays = self.lens.unproject_points(lens_points) @ self.world_from_camera.T
        return rays

    def project_rays(self, rays: Rays) -> Points:
        """Return the photo pixels, shape (..., 2), of the world `rays`; NaN outside the lens model's domain."""
        points = self.lens.project_rays(rays @ self.camera_from_world.T)
        return self.mesh.warp_points(points) if self.mesh else points

    def remove_seam_warp(self) -> Self:
        if self.mesh is None or self.mesh.seam_offsets is None:
            return self
        return replace(self, mesh=replace(self.mesh, seam_offsets=None))

    def transform_pose(self, new_from_old_world: Matrix) -> Self:
        return replace(self, world_from_camera=new_from_old_world @ self.world_from_camera)
