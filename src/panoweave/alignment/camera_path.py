"""Evidence that a camera moved sideways along a scene, instead of turning or orbiting."""

import logging
import math

import numpy as np

from panoweave.alignment.fitting import CameraFit
from panoweave.geometry.types import Array
from panoweave.model.matches import TiePoints

logger = logging.getLogger(__name__)

MIN_PATH_DEVIATION = 0.04  # standard deviation of the photo centers along the path, in photo diagonals
MAX_PATH_WIDTH_RATIO = 0.2  # of their standard deviations across and along the path
MAX_TURN_RATIO = 0.65  # relative to a rotation that would displace the photos equally
DEFAULT_FOCAL_RATIO = 0.75  # in photo diagonals


def is_sideways_motion(translational_fit: CameraFit, focal_length: float | None) -> bool:
    """Return whether the photos advance along a line, at a constant heading. `focal_length` is in pixels."""
    cameras = translational_fit.cameras
    lens = next(iter(cameras.values())).lens
    diagonal = math.hypot(*lens.size)
    centers = {index: camera.world_from_camera[:2, 2] * lens.focal / diagonal for index, camera in cameras.items()}
    positions = np.array(list(centers.values()))
    _, singular_values, axes = np.linalg.svd(positions - positions.mean(0), full_matrices=False)
    along, across = singular_values / math.sqrt(len(centers))
    if along < MIN_PATH_DEVIATION or across > MAX_PATH_WIDTH_RATIO * along:
        return False
    turn = distance = 0.0
    for (a, b), pair_match in translational_fit.pair_matches.items():
        step = (centers[a] - centers[b]) @ axes[0]
        turn += np.sign(step) * _estimate_keystone(pair_match.tie_points, lens.principal_point, axes / diagonal)
        distance += abs(step)
    turn_ratio = abs(turn) * (focal_length / diagonal if focal_length else DEFAULT_FOCAL_RATIO) ** 2 / (distance + 1e-9)
    logger.debug("along=%.2f across=%.2f turn_ratio=%.2f", along, across, turn_ratio)
    return bool(turn_ratio < MAX_TURN_RATIO)


def _estimate_keystone(tie_points: TiePoints, center: Array, axes: Array) -> float:
    """Return the change of heading between two photos, in radians, divided by the focal length.

    A turn displaces the point (u, v), in the `axes` along and across the path, by that value times u·v across the
    path. Unlike the displacement along the path, this does not depend on the depth of the point.
    """
    points_a, points_b = (tie_points.points_a - center) @ axes.T, (tie_points.points_b - center) @ axes.T
    (u, v), (along, across) = (points_a + points_b).T / 2, (points_b - points_a).T
    design = np.column_stack([u * v, u, v, v * v, np.ones(len(u)), along - np.median(along)])
    weights = np.ones(len(u))
    for _ in range(4):
        coefficients = np.linalg.lstsq(design * weights[:, None], across * weights)[0]
        residuals = np.abs(design @ coefficients - across)
        weights = 1 / np.hypot(1, residuals / (np.median(residuals) + 1e-9))
    return float(coefficients[0])
