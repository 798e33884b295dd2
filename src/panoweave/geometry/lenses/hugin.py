"""Hugin's lens model, for rendering its projects as Hugin does. Its parameters are never optimized."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from panoweave.geometry.lenses.division import Lens, find_increasing_prefix
from panoweave.geometry.orientation import Orientation
from panoweave.geometry.projection import PROJECTIONS, Projection, create_azimuthal_projection
from panoweave.geometry.rotation import compute_angle_between, normalize_rays
from panoweave.geometry.types import Array, Points, Rays, Size

LensKind: TypeAlias = Literal[
    "rectilinear", "cylindrical", "fisheye", "equirectangular", "orthographic", "stereographic", "thoby", "equisolid"
]


def _create_sine_projection(amplitude: float, frequency: float) -> Projection:
    def compute_radius(angle: Array) -> Array:
        return np.where(frequency * angle <= np.pi / 2, amplitude * np.sin(frequency * angle), np.nan)

    return create_azimuthal_projection(
        compute_radius, lambda r: np.arcsin(np.minimum(r / amplitude, 1)) / frequency, max_radius=amplitude
    )


IDEAL_PROJECTIONS: dict[LensKind, Projection] = {
    "rectilinear": PROJECTIONS["rectilinear"],
    "cylindrical": PROJECTIONS["cylindrical"],
    "equirectangular": PROJECTIONS["equirectangular"],
    "stereographic": PROJECTIONS["stereographic"],
    "fisheye": create_azimuthal_projection(np.positive, lambda r: np.minimum(r, np.pi), max_radius=np.pi),
    "orthographic": _create_sine_projection(1.0, 1.0),
    "equisolid": _create_sine_projection(2.0, 0.5),
    "thoby": _create_sine_projection(1.47, 0.713),
}


class HuginLens(Lens):
    """An ideal projection, the radial distortion r (a r³ + b r² + c r + 1 − a − b − c), a shift and a shear.

    `distortion` is (a, b, c) and `principal_point_offset` is (d, e); r is 1 at half the shorter side. Hugin ignores the
    EXIF orientation, so these and the rays are in the frame of the stored pixels, whereas `size` and all
    points refer to the upright photo.
    """

    kind: LensKind = "rectilinear"
    shear: tuple[float, float] = (0.0, 0.0)  # g and t, in pixels
    orientation: int = 1

    @property
    def stored_size(self) -> Size:
        return Orientation.from_exif(self.orientation).transform_size(self.size)

    @property
    def principal_point(self) -> Points:
        principal_point: Points = self._upright_from_plane @ self.principal_point_offset + (np.array(self.size) - 1) / 2
        return principal_point

    @property
    def half_field_of_view(self) -> float:
        return float(compute_angle_between(self.unproject_points(self.sample_grid(3)), np.array([0.0, 0.0, 1.0])).max())

    @property
    def has_foldover(self) -> bool:
        return bool(self._radius_table[1][-1] < self.radius)

    def unproject_points(self, points: Points) -> Rays:
        plane_points = (points - self.principal_point) @ np.linalg.inv(self._upright_from_plane).T
        ideal_radii, distorted_radii = self._radius_table
        ideal_points = _remap_radii(plane_points, lambda r: np.interp(r, distorted_radii, ideal_radii))
        u, v = np.moveaxis(ideal_points / self.focal, -1, 0)
        return np.stack([component * self.focal for component in IDEAL_PROJECTIONS[self.kind].to_ray(u, v)], -1)

    def project_rays(self, rays: Rays) -> Points:
        x, y, z = np.moveaxis(normalize_rays(rays), -1, 0)
        ideal_points = np.stack(IDEAL_PROJECTIONS[self.kind].to_plane(x, y, z), -1) * self.focal
        plane_points = _remap_radii(ideal_points, lambda r: np.interp(r, *self._radius_table, right=np.nan))
        points: Points = plane_points @ self._upright_from_plane.T + self.principal_point
        return points

    @cached_property
    def _upright_from_plane(self) -> Array:
        (g, t), (width, height) = self.shear, self.stored_size
        matrix: Array = Orientation.from_exif(self.orientation).matrix @ np.array([[1, g / height], [t / width, 1]])
        return matrix

    @cached_property
    def _radius_table(self) -> tuple[Array, Array]:
        """The ideal and distorted radii, in pixels, over the range in which the polynomial increases."""
        (a, b, c), half_side = self.distortion, min(self.size) / 2
        max_radius = (math.hypot(*self.size) / 2 + math.hypot(*self.principal_point_offset)) / half_side
        ideal_radii = max_radius * np.concatenate([np.linspace(0, 2, 3000, endpoint=False), np.geomspace(2, 50, 1000)])
        distorted_radii = np.polyval([a, b, c, 1 - a - b - c, 0], ideal_radii)
        monotonic_range = find_increasing_prefix(distorted_radii)
        return ideal_radii[monotonic_range] * half_side, distorted_radii[monotonic_range] * half_side


def _remap_radii(plane_points: Points, map_radius: Callable[[Array], Array]) -> Points:
    radii = np.hypot(plane_points[..., 0], plane_points[..., 1]) + 1e-30
    remapped_points: Points = plane_points * (map_radius(radii) / radii)[..., None]
    return remapped_points


def compute_focal_length(projection: Projection, width: float, fov_degrees: float) -> float:
    """Return the focal length in pixels of an image whose `width` spans `fov_degrees` horizontally."""
    half_angle = np.radians(np.array(fov_degrees / 2))
    return width / 2 / float(projection.to_plane(np.sin(half_angle), np.zeros(()), np.cos(half_angle))[0])


def compute_horizontal_fov(projection: Projection, width: float, focal: float) -> float:
    """Return the horizontal field of view in degrees; the inverse of `compute_focal_length`."""
    x, _, z = projection.to_ray(np.array(width / 2 / focal), np.zeros(()))
    return 2 * math.degrees(math.atan2(x, z) % math.tau)
