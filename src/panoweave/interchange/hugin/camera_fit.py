"""Approximation of a `Camera` by Hugin's camera model."""

import logging
import math
from functools import lru_cache

import numpy as np
from msgspec.structs import replace
from numpy.polynomial import Polynomial

from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.lenses.hugin import IDEAL_PROJECTIONS, HuginLens, LensKind
from panoweave.geometry.orientation import Orientation
from panoweave.geometry.rotation import find_nearest_rotation, normalize_rays
from panoweave.geometry.transforms import fit_planar_transform, to_homogeneous
from panoweave.geometry.types import Array, Matrix, Points, Rays
from panoweave.record import Record

logger = logging.getLogger(__name__)

FIT_TOLERANCE_PIXELS = 0.1
_CANDIDATE_LENS_KINDS: tuple[LensKind, ...] = ("rectilinear", "fisheye", "stereographic", "equisolid")
_CANDIDATE_FOCAL_RATIOS = np.geomspace(0.25, 4096, 29)


class HuginCamera(Record, eq=False):
    """A camera at `position` that views the plane with the given `normal` at unit distance from the origin."""

    lens: HuginLens
    rotation: Matrix
    position: tuple[float, float, float] = (0.0, 0.0, 0.0)
    normal: tuple[float, float, float] = (0.0, 0.0, 1.0)

    @property
    def camera(self) -> Camera:
        return Camera(self.lens, np.linalg.solve(np.eye(3) - np.outer(self.position, self.normal), self.rotation))


@lru_cache(64)
def fit_hugin_lens(lens: Lens, orientation: int) -> HuginLens:
    """Return the simplest Hugin lens within `FIT_TOLERANCE_PIXELS` of `lens`, or else the most accurate one."""
    if isinstance(lens, HuginLens):
        return lens
    d, e = (np.array(lens.principal_point_offset) @ Orientation.from_exif(orientation).matrix).tolist()
    undistorted_lens = HuginLens(
        lens.size, lens.focal, principal_point_offset=(d, e), circle_radius=lens.circle_radius, orientation=orientation
    )
    if not any(lens.distortion):
        return undistorted_lens
    radii = np.linspace(0.01, 1, 100) * np.linalg.norm(lens.sample_grid(2) - lens.principal_point, axis=-1).max()
    rays = normalize_rays(lens.unproject_points(lens.principal_point + radii[:, None] * (1, 0)))
    fits = [_fit_radial_distortion(replace(undistorted_lens, kind=kind), rays, radii) for kind in _CANDIDATE_LENS_KINDS]
    max_error, hugin_lens = min(fits, key=lambda fit: max(fit[0], FIT_TOLERANCE_PIXELS))
    logger.debug("Selected a Hugin lens: kind=%s max_error=%.3f", hugin_lens.kind, max_error)
    return hugin_lens


def _fit_radial_distortion(lens: HuginLens, rays: Rays, radii: Array) -> tuple[float, HuginLens]:
    """Fit the minimax quartic to `radii` by Lawson's iteration. Return the maximum error and the lens."""
    ideal_radii, half_side = IDEAL_PROJECTIONS[lens.kind].to_plane(*rays.T)[0], min(lens.size) / 2
    if not np.isfinite(ideal_radii).all():
        return math.inf, lens
    weights = np.ones(len(radii))
    for _ in range(20):
        quartic = Polynomial.fit(
            ideal_radii, radii, [1, 2, 3, 4], domain=(-ideal_radii[-1], ideal_radii[-1]), w=np.sqrt(weights)
        )
        errors = np.abs(quartic(ideal_radii) - radii)
        weights = weights * errors / (weights @ errors + 1e-30) + 1e-12
    # Hugin's coefficients sum to 1, so the focal length follows from where the curve equals half the short side.
    roots: Array = (quartic - half_side).roots()
    unit_radius = roots[np.abs(roots - np.interp(half_side, radii, ideal_radii)).argmin()].real
    _, _, c, b, a = (np.resize(quartic.coef, 5) * (unit_radius / ideal_radii[-1]) ** np.arange(5) / half_side).tolist()
    return errors.max(), replace(lens, focal=float(half_side / unit_radius), distortion=(a, b, c))


def fit_planar_camera(lens: HuginLens, photo_points: Points, plane_points: Points) -> HuginCamera:
    """Fit the camera that projects `plane_points`, shape (n, 2), on the plane z = 1 to `photo_points`.

    A homography has 8 degrees of freedom and a pose 6, so focal length, shift and shear are also fitted.
    """

    def compute_residuals(fit: HuginCamera) -> Array:
        projected_points = fit.lens.project_rays((to_homogeneous(plane_points) - fit.position) @ fit.rotation)
        return np.ravel(np.nan_to_num(projected_points - photo_points, nan=1e4))

    def compute_max_error(fit: HuginCamera) -> float:
        return max(float(np.abs(compute_residuals(fit)).max()), FIT_TOLERANCE_PIXELS)

    def refine_camera(initial_lens: HuginLens) -> HuginCamera:
        from scipy.optimize import least_squares

        def create_camera(step: Array) -> HuginCamera:
            return _estimate_planar_pose(_apply_lens_step(initial_lens, step), photo_points, plane_points)

        def compute_regularized_residuals(step: Array) -> Array:
            return np.concatenate([compute_residuals(create_camera(step)), 0.01 * step])

        return create_camera(least_squares(compute_regularized_residuals, np.zeros(8), x_scale="jac", max_nfev=40).x)

    best_fit = _estimate_planar_pose(lens, photo_points, plane_points)
    if compute_max_error(best_fit) == FIT_TOLERANCE_PIXELS or lens.kind != "rectilinear":
        return best_fit
    candidate_lenses = [replace(lens, focal=lens.focal * ratio) for ratio in _CANDIDATE_FOCAL_RATIOS.tolist()]
    candidate_fits = (_estimate_planar_pose(candidate, photo_points, plane_points) for candidate in candidate_lenses)
    best_fit = min(candidate_fits, key=compute_max_error)
    for initial_lens in (best_fit.lens, *candidate_lenses[4::8]):
        if compute_max_error(best_fit) > 2 * FIT_TOLERANCE_PIXELS:
            best_fit = min(best_fit, refine_camera(initial_lens), key=compute_max_error)
    return best_fit


def _apply_lens_step(lens: HuginLens, step: Array) -> HuginLens:
    log_focal_ratio, a, b, c = (step[:4] + np.array([0, *lens.distortion])).tolist()
    d, e, g, t = (step[4:] * lens.radius + np.array([*lens.principal_point_offset, 0, 0])).tolist()
    focal = lens.focal * math.exp(np.clip(log_focal_ratio, -3, 3))
    return replace(lens, focal=focal, distortion=(a, b, c), principal_point_offset=(d, e), shear=(g, t))


def _estimate_planar_pose(lens: HuginLens, photo_points: Points, plane_points: Points) -> HuginCamera:
    """Return the camera whose pose is exact, to first order, on the optical axis of `lens`."""
    rays = lens.unproject_points(photo_points)
    plane_from_view = fit_planar_transform("homography", rays[:, :2] / rays[:, 2:], plane_points)
    axis_point = plane_from_view[:2, 2] / plane_from_view[2, 2]
    axis_translation = np.array([[1, 0, axis_point[0]], [0, 1, axis_point[1]], [0, 0, 1]])
    view_from_plane = np.linalg.inv(plane_from_view) @ axis_translation
    view_from_plane /= view_from_plane[2, 2]
    _, (major_scale, minor_scale), (_, minor_axis) = np.linalg.svd(view_from_plane[:2, :2])
    tilt_sine = math.sqrt(max(0.0, 1 - (minor_scale / major_scale) ** 2))
    depth_gradient = minor_axis * math.copysign(tilt_sine, minor_axis @ view_from_plane[2, :2])
    plane_axes = np.vstack([view_from_plane[:2, :2] / major_scale, depth_gradient])
    rotation = find_nearest_rotation(np.vstack([plane_axes.T, np.cross(*plane_axes.T)]))
    x, y, z = (np.append(axis_point, 1) - rotation[:, 2] / major_scale).tolist()
    return HuginCamera(lens, rotation, (x, y, z))
