"""Posed photos and the normalized scene frame, centered on their subject."""

from collections.abc import Sequence
from typing import TypeAlias

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.types import Array, Points, Rays, Size
from panoweave.model.photo import ExcludedPhoto, Photo
from panoweave.record import Record

_MIN_RAY_CONVERGENCE = np.sin(np.radians(2)) ** 2
_MEAN_UP_WEIGHT = 0.05


class OpenCVLens(Record):
    """The lens model of transforms.json and COLMAP.

    Unlike `Lens`, it supports non-square pixels and tangential distortion.
    """

    size: Size
    focal: tuple[float, float]
    principal_point: tuple[float, float]
    distortion: tuple[float, ...]  # k1, k2, p1, p2, k3; for a fisheye, k1 to k4
    is_fisheye: bool = False

    def unproject_points(self, points: Points) -> Rays:
        normalized = ((points - self.principal_point) / self.focal).reshape(-1, 1, 2)
        undistort_points = cv2.fisheye.undistortPoints if self.is_fisheye else cv2.undistortPoints
        undistorted_points = undistort_points(normalized, np.eye(3), np.array(self.distortion)).reshape(points.shape)
        return np.concatenate([undistorted_points, np.ones_like(undistorted_points[..., :1])], -1)


class PosedPhoto(Record, eq=False):
    photo: Photo
    lens: Lens | OpenCVLens
    world_from_camera: Array  # (4, 4); camera axes are x right, y down, z forward

    @property
    def position(self) -> Array:
        return self.world_from_camera[:3, 3]

    @property
    def vertical_fov(self) -> float:
        """Vertical field of view in radians, limited to 100° so that a pinhole camera can display it."""
        width, height = self.photo.size
        rays = normalize_rays(self.lens.unproject_points(np.array([[width / 2, 0.0], [width / 2, height]]) - 0.5))
        return min(float(np.arccos(rays[0] @ rays[1])), np.radians(100))

    def compute_ray_directions(self, points: Points) -> Rays:
        """Return the world-frame unit rays through the photo coordinates `points`."""
        return normalize_rays(self.lens.unproject_points(points) @ self.world_from_camera[:3, :3].T)


PoseResults: TypeAlias = list[PosedPhoto | ExcludedPhoto]  # the result of a pose source for each photo


def select_posed_photos(pose_results: PoseResults) -> list[PosedPhoto]:
    return [result for result in pose_results if isinstance(result, PosedPhoto)]


def select_excluded_photos(pose_results: PoseResults) -> list[ExcludedPhoto]:
    return [result for result in pose_results if isinstance(result, ExcludedPhoto)]


def normalize_poses(views: Sequence[PosedPhoto]) -> list[PosedPhoto]:
    """Return `views` with the subject at the origin, z up and a median camera distance of 1."""
    poses = np.array([view.world_from_camera for view in views])
    subject = _estimate_subject_position(poses[:, :3, 3], poses[:, :3, 2])
    up = _estimate_up_vector(poses[:, :3, 0], -poses[:, :3, 1])
    x_axis = normalize_rays(np.cross(up, np.eye(3)[np.argmin(np.abs(up))]))
    poses[:, :3, 3] -= subject
    poses[:, :3, 3] /= np.median(np.linalg.norm(poses[:, :3, 3], axis=1))
    poses[:, :3] = np.array([x_axis, np.cross(up, x_axis), up]) @ poses[:, :3]
    return [replace(view, world_from_camera=pose) for view, pose in zip(views, poses, strict=True)]


def triangulate_rays(origins: Array, directions: Rays, weights: Array | None = None) -> Array | None:
    """Return the least-squares intersection of the rays, or None if they are nearly parallel."""
    projectors = np.eye(3) - directions[:, :, None] * directions[:, None, :]
    normal_matrix = np.average(projectors, 0, weights)
    if np.linalg.eigvalsh(normal_matrix)[0] < _MIN_RAY_CONVERGENCE:
        return None
    return np.linalg.solve(normal_matrix, np.average(np.einsum("nij,nj->ni", projectors, origins), 0, weights))


def _estimate_subject_position(positions: Array, optical_axes: Rays) -> Array:
    subject = triangulate_rays(positions, optical_axes)
    if subject is not None and np.ptp(positions, axis=0).any():
        depths = np.einsum("ni,ni->n", subject - positions, optical_axes)
        if np.median(depths - 0.7 * np.linalg.norm(subject - positions, axis=1)) > 0:
            return subject
    raise PanoweaveError(
        "The optical axes of the cameras do not converge on a subject. A scene requires photos taken around it; "
        "for photos from a single position, use `panoweave stitch`."
    )


def _estimate_up_vector(x_axes: Rays, up_axes: Rays) -> Rays:
    """Return the direction most perpendicular to the cameras' `x_axes`, assuming little roll.

    The mean of `up_axes` regularizes the estimate and selects its sign.
    """
    mean_up = normalize_rays(up_axes.mean(0) + 1e-9)
    up: Rays = np.linalg.eigh(x_axes.T @ x_axes / len(x_axes) - _MEAN_UP_WEIGHT * np.outer(mean_up, mean_up))[1][:, 0]
    return up if up @ mean_up > 0 else -up
