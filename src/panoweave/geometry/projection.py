"""Map projections between rays and a plane. Each has unit scale at the center of view."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from panoweave.geometry.types import Array
from panoweave.record import Record

ProjectionName: TypeAlias = Literal[
    "equirectangular",
    "cylindrical",
    "rectilinear",
    "transverse",
    "transverse-mercator",
    "mercator",
    "stereographic",
    "fisheye",
    "panini",
]


class Projection(Record):
    to_plane: Callable[[Array, Array, Array], tuple[Array, Array]]  # unit ray → (u, v); NaN if undefined
    to_ray: Callable[[Array, Array], tuple[Array, Array, Array]]
    max_extent: tuple[float, float]  # maximum |u| and |v| with acceptable distortion
    is_periodic: bool = False  # whether u is the longitude


def _create_cylindrical_projection(
    height_from_latitude: Callable[[Array], Array], latitude_from_height: Callable[[Array], Array], max_height: float
) -> Projection:
    def to_plane(x: Array, y: Array, z: Array) -> tuple[Array, Array]:
        return np.arctan2(x, z), height_from_latitude(np.arctan2(y, np.hypot(x, z)))

    def to_ray(u: Array, v: Array) -> tuple[Array, Array, Array]:
        latitude = latitude_from_height(v)
        return np.cos(latitude) * np.sin(u), np.sin(latitude), np.cos(latitude) * np.cos(u)

    return Projection(to_plane, to_ray, (np.pi, max_height), is_periodic=True)


def create_azimuthal_projection(
    radius_from_angle: Callable[[Array], Array], angle_from_radius: Callable[[Array], Array], max_radius: float
) -> Projection:
    def to_plane(x: Array, y: Array, z: Array) -> tuple[Array, Array]:
        radial_distance = np.hypot(x, y) + 1e-30
        scale = radius_from_angle(np.arctan2(radial_distance, z)) / radial_distance
        return x * scale, y * scale

    def to_ray(u: Array, v: Array) -> tuple[Array, Array, Array]:
        radial_distance = np.hypot(u, v) + 1e-30
        theta = angle_from_radius(radial_distance)
        scale = np.sin(theta) / radial_distance
        return u * scale, v * scale, np.cos(theta)

    return Projection(to_plane, to_ray, (max_radius, max_radius))


def _transpose_projection(projection: Projection) -> Projection:
    def to_ray(u: Array, v: Array) -> tuple[Array, Array, Array]:
        y, x, z = projection.to_ray(v, u)
        return x, y, z

    return Projection(lambda x, y, z: projection.to_plane(y, x, z)[::-1], to_ray, projection.max_extent[::-1])


def _project_rectilinear(x: Array, y: Array, z: Array) -> tuple[Array, Array]:
    depth = np.where(z > 1e-9, z, np.nan)
    return x / depth, y / depth


def _project_panini(x: Array, y: Array, z: Array) -> tuple[Array, Array]:
    scale = 2 / (np.hypot(x, z) + z + 1e-30)
    return x * scale, y * scale


_CYLINDRICAL = _create_cylindrical_projection(np.tan, np.arctan, max_height=2.0)
_MERCATOR = _create_cylindrical_projection(
    lambda a: np.arcsinh(np.tan(a)), lambda v: np.arctan(np.sinh(v)), max_height=2.4
)

PROJECTIONS: dict[ProjectionName, Projection] = {
    "equirectangular": _create_cylindrical_projection(np.positive, np.positive, max_height=np.pi / 2),
    "cylindrical": _CYLINDRICAL,
    "mercator": _MERCATOR,
    "transverse-mercator": _transpose_projection(_MERCATOR),
    "transverse": _transpose_projection(_CYLINDRICAL),
    "rectilinear": Projection(_project_rectilinear, lambda u, v: (u, v, np.ones_like(u)), (3.0, 3.0)),
    "stereographic": create_azimuthal_projection(
        lambda a: 2 * np.tan(a / 2), lambda r: 2 * np.arctan(r / 2), max_radius=4.0
    ),
    "fisheye": create_azimuthal_projection(np.positive, lambda r: np.where(r <= np.pi, r, np.nan), max_radius=np.pi),
    "panini": Projection(_project_panini, lambda u, v: (u, v, 1 - u * u / 4), (3.5, 2.5)),
}
