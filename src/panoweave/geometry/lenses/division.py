"""A single lens model that covers telephoto lenses through fisheyes wider than 180°."""

import math
from functools import cache, cached_property
from typing import Self

import numpy as np
from msgspec.structs import replace

from panoweave.geometry.types import Array, Points, Rays, Size
from panoweave.record import Record

FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
LENS_PARAMETER_COUNT = 6  # log focal length, k1, k2, k3, principal point
# Beyond this squared radius the polynomial is extrapolated linearly, to prevent foldover just outside the image.
_MAX_POLYNOMIAL_SQUARED_RADIUS = 1.1
_TABLE_RADII = np.concatenate([np.linspace(0, 1.2, 3000, endpoint=False), np.geomspace(1.2, 10, 1000)])


class Lens(Record):
    """A lens that maps the offset (u, v) from the principal point to the ray (u, v, z).

    z = focal · (1 + k1 r² + k2 r⁴ + k3 r⁶), where r is 1 at `radius`. This is Fitzgibbon's division
    model with additional terms, which Scaramuzza showed to fit fisheyes.
    """

    size: Size
    focal: float  # in pixels
    distortion: tuple[float, float, float] = (0.0, 0.0, 0.0)  # negative values are barrel distortion
    principal_point_offset: tuple[float, float] = (0.0, 0.0)  # from the image center, in pixels
    circle_radius: float | None = None  # of the image circle of a circular fisheye, in pixels

    @cached_property
    def principal_point(self) -> Points:
        return np.array(
            [(side - 1) / 2 + shift for side, shift in zip(self.size, self.principal_point_offset, strict=True)]
        )

    @cached_property
    def radius(self) -> float:
        """The normalization radius in pixels: that of the image circle, or else half the image diagonal."""
        return self.circle_radius or math.hypot(*self.size) / 2

    @property
    def half_field_of_view(self) -> float:
        """The angle between the optical axis and the farthest corner, in radians."""
        return math.atan2(self.radius, self.focal * (1 + sum(self.distortion)))

    @property
    def has_foldover(self) -> bool:
        """Whether the distortion is non-monotonic within the image, which is physically impossible."""
        return bool(self._angle_radius_table[1][-1] < self.radius)

    def to_fisheye(self) -> Self:
        """Return an equidistant fisheye with the same focal length, from the Taylor series of θ / tan θ."""
        angle = self.radius / self.focal
        return replace(self, distortion=(-(angle**2) / 3, -(angle**4) / 45, -2 * angle**6 / 945))

    def unproject_points(self, points: Points) -> Rays:
        """Return the unnormalized camera-frame rays, shape (..., 3), of `points`, in photo pixels."""
        center = self.principal_point
        rays = np.empty((*points.shape[:-1], 3))
        rays[..., 0] = u = points[..., 0] - center[0]
        rays[..., 1] = v = points[..., 1] - center[1]
        rays[..., 2] = self._compute_depth((u * u + v * v) / self.radius**2)
        return rays

    def project_rays(self, rays: Rays) -> Points:
        """Return the photo pixels, shape (..., 2), of the camera-frame `rays`; NaN outside the model's domain."""
        x, y, center = rays[..., 0], rays[..., 1], self.principal_point
        radial_distance = np.sqrt(x * x + y * y) + 1e-30
        angle = np.arctan2(radial_distance, rays[..., 2])
        scale = np.interp(angle, *self._angle_radius_table, right=np.nan) / radial_distance
        points = np.empty((*rays.shape[:-1], 2))
        points[..., 0] = x * scale + center[0]
        points[..., 1] = y * scale + center[1]
        return points

    def compute_border_distance(self, points: Points) -> Array:
        """Return the signed distance in pixels from `points` to the image border: negative outside, NaN for NaN."""
        x, y = points[..., 0], points[..., 1]
        width, height = self.size
        distance: Array = np.minimum(width / 2 - np.abs(x - (width - 1) / 2), height / 2 - np.abs(y - (height - 1) / 2))
        if self.circle_radius:
            center_x, center_y = self.principal_point
            distance = np.minimum(distance, self.circle_radius - np.hypot(x - center_x, y - center_y))
        return distance

    def sample_grid(self, points_per_side: int, margin_fraction: float = 0.0) -> Points:
        """Return a regular grid over the image, shape (points_per_side, points_per_side, 2).

        The grid is inset by `margin_fraction` of the image size and clamped to the image circle.
        """
        points: Points = _create_unit_grid(points_per_side, margin_fraction) * (np.array(self.size) - 1)
        if self.circle_radius:
            offsets, max_radius = points - self.principal_point, self.circle_radius * (1 - 2 * margin_fraction)
            relative_radii = np.linalg.norm(offsets, axis=-1, keepdims=True) / max_radius
            points = self.principal_point + offsets / np.maximum(relative_radii, 1)
        return points

    def sample_border(self, points_per_side: int) -> Points:
        """Return `points_per_side` points along each image edge, clockwise from the top left."""
        points = self.sample_grid(points_per_side)
        return np.concatenate([points[0], points[:, -1], points[-1, ::-1], points[::-1, 0]])

    def compute_projection_jacobian(self, rays: Rays) -> Array:
        """Return the Jacobian of `project_rays`, shape (n, 2, 3), at `rays` scaled as by `unproject_points`."""
        offset = rays[:, :2]
        squared_radius = (offset[:, 0] ** 2 + offset[:, 1] ** 2) / self.radius**2
        depth, depth_derivative = self._compute_depth(squared_radius), self._compute_depth_derivative(squared_radius)
        normal = rays * (2 * depth_derivative / self.radius**2)[:, None]
        normal[:, 2] = -1
        scaled_offset = offset / (depth - 2 * depth_derivative * squared_radius)[:, None]
        jacobian: Array = scaled_offset[:, :, None] * normal[:, None, :]
        return jacobian + np.eye(2, 3)

    def compute_parameter_jacobian(self, rays: Rays) -> Array:
        """Return the Jacobian of `unproject_points` with respect to `parameters`, for points inside the image.

        The shape is (n, 3, LENS_PARAMETER_COUNT).
        """
        squared_radius = (rays[:, 0] ** 2 + rays[:, 1] ** 2) / self.radius**2
        jacobian = np.zeros((len(rays), 3, LENS_PARAMETER_COUNT))
        jacobian[:, 2, 0] = rays[:, 2]
        term = self.focal * squared_radius
        for column in (1, 2, 3):
            jacobian[:, 2, column], term = term, term * squared_radius
        jacobian[:, 0, 4] = jacobian[:, 1, 5] = -self.radius
        jacobian[:, 2, 4:] = rays[:, :2] * (-2 * self._compute_depth_derivative(squared_radius) / self.radius)[:, None]
        return jacobian

    @property
    def parameters(self) -> Array:
        return np.array(
            [math.log(self.focal), *self.distortion, *(np.array(self.principal_point_offset) / self.radius)]
        )

    def apply_step(self, step: Array) -> Self:
        """Return this lens with `step` added to its `parameters`."""
        log_focal, k1, k2, k3, x, y = (self.parameters + step).tolist()
        shift = (x * self.radius, y * self.radius)
        return replace(self, focal=math.exp(log_focal), distortion=(k1, k2, k3), principal_point_offset=shift)

    def _compute_depth(self, squared_radius: Array) -> Array:
        """Return the z component of the ray at each `squared_radius`."""
        k1, k2, k3 = self._depth_coefficients
        clamped = np.minimum(squared_radius, _MAX_POLYNOMIAL_SQUARED_RADIUS)
        depth: Array = self.focal + clamped * (k1 + clamped * (k2 + clamped * k3))
        if np.count_nonzero(squared_radius > _MAX_POLYNOMIAL_SQUARED_RADIUS):
            depth += self._compute_depth_derivative(clamped) * (squared_radius - clamped)
        return depth

    def _compute_depth_derivative(self, squared_radius: Array) -> Array:
        """Return the derivative of `_compute_depth` with respect to `squared_radius`."""
        k1, k2, k3 = self._depth_coefficients
        clamped = np.minimum(squared_radius, _MAX_POLYNOMIAL_SQUARED_RADIUS)
        derivative: Array = k1 + clamped * (2 * k2 + clamped * (3 * k3))
        return derivative

    @property
    def _depth_coefficients(self) -> tuple[float, float, float]:
        k1, k2, k3 = self.distortion
        return self.focal * k1, self.focal * k2, self.focal * k3

    @cached_property
    def _angle_radius_table(self) -> tuple[Array, Array]:
        radii = _TABLE_RADII * self.radius
        angles = np.arctan2(radii, self._compute_depth(_TABLE_RADII**2))
        monotonic_range = find_increasing_prefix(angles)
        return angles[monotonic_range], radii[monotonic_range]


def find_increasing_prefix(values: Array) -> slice:
    """Return the slice of the longest strictly increasing, and therefore invertible, prefix of `values`."""
    reversal_indices = np.flatnonzero(np.diff(values) <= 0)
    return slice(reversal_indices[0] + 1 if len(reversal_indices) else None)


@cache
def _create_unit_grid(points_per_side: int, margin_fraction: float) -> Points:
    fractions = np.linspace(margin_fraction, 1 - margin_fraction, points_per_side)
    return np.stack(np.meshgrid(fractions, fractions), -1)
