"""Conversion between `Lens` and OpenCV's camera matrix with distortion coefficients."""

import math
from typing import Literal

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.types import Array, Matrix, Rays, Size
from panoweave.record import Record

_MAX_PINHOLE_ANGLE = math.radians(75)  # from the optical axis
_ACCEPTABLE_ERROR = 0.2  # in pixels
_POINTS_PER_SIDE = 25


class OpenCvIntrinsics(Record, eq=False):
    """The arguments of `cv2.projectPoints`, or of `cv2.fisheye.projectPoints` if `distortion_model` is "fisheye"."""

    camera_matrix: Matrix
    distortion_coefficients: Array  # (k1, k2, p1, p2, k3), or (k1, k2, k3, k4) for a fisheye
    distortion_model: Literal["pinhole", "fisheye"]
    fit_error: float  # the largest deviation from the solved lens, in pixels


def fit_opencv_intrinsics(lens: Lens) -> tuple[OpenCvIntrinsics, Matrix]:
    """Return the OpenCV model closest to `lens`, and the rotation from the frame of `lens` to that of the photo.

    The rotation is the identity, unless `lens` describes stored pixels that the EXIF orientation rotates.
    """
    center = lens.principal_point
    axis, right, below = normalize_rays(lens.unproject_points(center + np.array([[0.0, 0], [1, 0], [0, 1]])))
    photo_from_lens = np.rint(normalize_rays(np.array([right - axis, below - axis, axis])))
    points = lens.sample_grid(_POINTS_PER_SIDE).reshape(-1, 2)
    rays = lens.unproject_points(points) @ photo_from_lens.T
    fisheye = _fit_radial_model(rays, points - center, center, "fisheye")
    if lens.half_field_of_view > _MAX_PINHOLE_ANGLE:
        return fisheye, photo_from_lens
    pinhole = _fit_radial_model(rays, points - center, center, "pinhole")
    is_pinhole_adequate = pinhole.fit_error < max(_ACCEPTABLE_ERROR, 2 * fisheye.fit_error)
    return pinhole if is_pinhole_adequate else fisheye, photo_from_lens


def fit_lens(
    size: Size, camera_matrix: Matrix, distortion_coefficients: Array, is_fisheye: bool = False
) -> tuple[Lens, float]:
    """Return the `Lens` closest to a `cv2.calibrateCamera` result, and the largest deviation in pixels."""
    offset = camera_matrix[:2, 2] - (np.array(size) - 1) / 2
    lens = Lens(size, float(camera_matrix[0, 0]), principal_point_offset=(float(offset[0]), float(offset[1])))
    points = lens.sample_grid(_POINTS_PER_SIDE).reshape(-1, 2)
    criteria = (cv2.TERM_CRITERIA_COUNT, 50, 0.0)
    undistort_points = cv2.fisheye.undistortPoints if is_fisheye else cv2.undistortPoints
    try:
        normalized = undistort_points(points[:, None], camera_matrix, distortion_coefficients, criteria=criteria)[:, 0]
    except cv2.error:
        raise ValueError(f"OpenCV has no model with {len(distortion_coefficients)} coefficients") from None
    radii = np.linalg.norm(points - lens.principal_point, axis=1)
    # The ray of a pixel is (u, v, z), so z times the normalized radius equals the pixel radius.
    design = np.linalg.norm(normalized, axis=1)[:, None] * (radii[:, None] / lens.radius) ** (0, 2, 4, 6)
    focal, k1, k2, k3 = np.linalg.lstsq(design, radii)[0].tolist()
    lens = replace(lens, focal=focal, distortion=(k1 / focal, k2 / focal, k3 / focal))
    rays = np.column_stack([normalized, np.ones(len(points))])
    return lens, float(np.linalg.norm(lens.project_rays(rays) - points, axis=1).max())


def _fit_radial_model(
    rays: Rays, offsets: Array, center: Array, model: Literal["pinhole", "fisheye"]
) -> OpenCvIntrinsics:
    """Fit the pixel `offsets` from `center` as an odd polynomial of each ray's angle, or of its tangent."""
    distances = np.hypot(rays[:, 0], rays[:, 1]) + 1e-30
    radii = np.arctan2(distances, rays[:, 2]) if model == "fisheye" else distances / rays[:, 2]
    powers = np.arange(1, 10 if model == "fisheye" else 8, 2)
    terms = (radii[:, None] / radii.max()) ** powers  # normalized, for conditioning
    design = (rays[:, :2] / distances[:, None])[..., None] * terms[:, None]
    weights = np.linalg.lstsq(design.reshape(-1, len(powers)), offsets.ravel())[0]
    error = float(np.linalg.norm(design @ weights - offsets, axis=1).max())
    focal, *higher_terms = weights / radii.max() ** powers
    coefficients = np.array(higher_terms) / focal
    camera_matrix = np.array([[focal, 0, center[0]], [0, focal, center[1]], [0, 0, 1]])
    return OpenCvIntrinsics(
        camera_matrix, coefficients if model == "fisheye" else np.insert(coefficients, 2, [0, 0]), model, error
    )
