"""Wave correction: estimation of the vertical direction and of the wrap boundary of a panorama."""

import numpy as np

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.geometry.rotation import build_rotation, normalize_rays
from panoweave.geometry.types import Array, Matrix, Rays
from panoweave.model.matches import PairMatches

# Typical ratio of roll variance to pitch variance. The prior resolves the ambiguity of a vertical pan.
DOWN_PRIOR_WEIGHT = 0.012
ROLL_LOSS_SCALE = 0.1  # radians
MAX_SINGLE_ROW_PITCH_RANGE = 0.08  # radians
_LONGITUDE_BIN_COUNT = 720


def apply_wave_correction(cameras: Cameras, pair_matches: PairMatches) -> Cameras:
    """Rotate `cameras` so that +y points down and the wrap boundary is at a longitude of 180°."""
    poses = np.array([camera.world_from_camera for camera in cameras.values()])
    return level_cameras(cameras, _estimate_down_vector(poses), pair_matches)


def level_cameras(cameras: Cameras, down: Rays, pair_matches: PairMatches) -> Cameras:
    """Rotate `cameras` so that `down` becomes +y and the wrap boundary is at a longitude of 180°."""
    z_axes = np.array([camera.world_from_camera[:, 2] for camera in cameras.values()])
    forward = z_axes[np.argmin(np.abs(z_axes @ down))]
    right = normalize_rays(np.cross(down, forward))
    level_from_world = np.array([right, down, np.cross(right, down)])
    cameras = {photo_index: camera.transform_pose(level_from_world) for photo_index, camera in cameras.items()}
    yaw_rotation = build_rotation(yaw=180 - _find_wrap_longitude(cameras, pair_matches))
    return {photo_index: camera.transform_pose(yaw_rotation) for photo_index, camera in cameras.items()}


def _estimate_down_vector(poses: Matrix) -> Rays:
    """Return the down direction, assuming that the camera x axes are near horizontal (Brown and Lowe)."""
    x_axes, y_axes = poses[:, :, 0], poses[:, :, 1]
    mean_y_axis = y_axes.mean(0)
    if np.linalg.norm(mean_y_axis) < 0.35 and np.linalg.norm(x_axes.mean(0)) > 0.9:
        x_axes, y_axes = -y_axes, x_axes  # a pan about x implies a camera rolled by 90°
    subset = slice(None, None, len(poses) // 30 + 1)
    cross_products = np.cross(x_axes[subset, None], x_axes[subset]).reshape(-1, 3)
    normals = normalize_rays(cross_products[np.linalg.norm(cross_products, axis=1) > 0.3])
    candidates = np.concatenate([y_axes[subset], normals])
    candidates *= np.where(candidates @ y_axes.sum(0) < 0, -1, 1)[:, None]
    # Any two x axes have a common normal, so a candidate must also agree with the y axis of some photo.
    support = np.maximum(candidates @ y_axes.T, 0).max(1)
    roll_costs = np.minimum(np.abs(candidates @ x_axes.T) / ROLL_LOSS_SCALE, 2).sum(1)
    down: Rays = candidates[np.argmin(roll_costs - 2 * support)]
    for iteration in range(4):
        weights = 1 / (1 + (x_axes @ down / ROLL_LOSS_SCALE) ** 4)
        prior = normalize_rays(weights @ y_axes + 1e-9)
        scatter = (x_axes.T * weights) @ x_axes - DOWN_PRIOR_WEIGHT * np.outer(prior, prior)
        centered_z_axes = poses[:, :, 2] - poses[:, :, 2].mean(0)
        if iteration and np.ptp(centered_z_axes @ down) < MAX_SINGLE_ROW_PITCH_RANGE:  # a single row has constant pitch
            scatter += 0.5 * centered_z_axes.T @ centered_z_axes
        down = np.linalg.eigh(scatter)[1][:, 0]
        down *= np.sign(down @ prior)
    return down


def _find_wrap_longitude(cameras: Cameras, pair_matches: PairMatches) -> float:
    """Return the longitude in degrees at the center of the widest gap or, at 360°, of the weakest pair."""
    longitudes = np.arange(_LONGITUDE_BIN_COUNT) * 2 * np.pi / _LONGITUDE_BIN_COUNT
    coverage = np.zeros(_LONGITUDE_BIN_COUNT)
    for camera in cameras.values():
        rays = normalize_rays(camera.unproject_points(camera.lens.sample_grid(9).reshape(-1, 2)))
        if len(rays := rays[np.abs(rays[:, 1]) < 0.95]):
            coverage += _compute_arc_mask(longitudes, _compute_longitude(rays), _compute_longitude(rays.mean(0)))
    if coverage.all():
        coverage[:] = 0
        for (a, b), pair_match in pair_matches.items():
            axes = np.array([cameras[a].optical_axis, cameras[b].optical_axis])
            arc_mask = _compute_arc_mask(longitudes, _compute_longitude(axes), _compute_longitude(axes.sum(0)))
            coverage += len(pair_match.tie_points) * arc_mask
    min_bins = np.flatnonzero(np.roll(coverage == coverage.min(), -int(coverage.argmax())))
    longest_run = max(np.split(min_bins, np.flatnonzero(np.diff(min_bins) > 1) + 1), key=len)
    return float((longest_run.mean() + coverage.argmax()) * 360 / _LONGITUDE_BIN_COUNT)


def _compute_longitude(rays: Rays) -> Array:
    longitude: Array = np.arctan2(rays[..., 0], rays[..., 2])
    return longitude


def _compute_arc_mask(longitudes: Array, arc_longitudes: Array, center: Array) -> Array:
    offsets, limits = ((angles - center + np.pi) % (2 * np.pi) - np.pi for angles in (longitudes, arc_longitudes))
    mask: Array = (offsets >= limits.min()) & (offsets <= limits.max())
    return mask
