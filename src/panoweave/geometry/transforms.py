"""Motion models of a 3 × 3 pose (camera rotation or one of four planar transforms), and their fitting."""

from typing import Literal, TypeAlias

import numpy as np

from panoweave.geometry.rotation import find_nearest_rotation
from panoweave.geometry.types import Array, Matrix, Points, Size

PlanarMotion: TypeAlias = Literal["translation", "similarity", "affine", "homography"]
Motion: TypeAlias = Literal["rotation", PlanarMotion]

_E = np.eye(9).reshape(3, 3, 3, 3)  # standard basis: _E[i, j] is 1 at (i, j), else 0
_TRANSLATION_GENERATORS = [_E[0, 2], _E[1, 2]]
_SIMILARITY_GENERATORS = [*_TRANSLATION_GENERATORS, _E[1, 0] - _E[0, 1], _E[0, 0] + _E[1, 1]]
_AFFINE_GENERATORS = [*_SIMILARITY_GENERATORS, _E[0, 0] - _E[1, 1], _E[1, 0] + _E[0, 1]]

# The Lie algebra basis of each motion model: its tangent directions at the identity.
MOTION_GENERATORS: dict[Motion, Array] = {
    "rotation": np.array([_E[2, 1] - _E[1, 2], _E[0, 2] - _E[2, 0], _E[1, 0] - _E[0, 1]]),
    "translation": np.array(_TRANSLATION_GENERATORS),
    "similarity": np.array(_SIMILARITY_GENERATORS),
    "affine": np.array(_AFFINE_GENERATORS),
    "homography": np.array([*_AFFINE_GENERATORS, _E[2, 0], _E[2, 1]]),
}
MIN_SAMPLE_SIZES: dict[PlanarMotion, int] = {"translation": 1, "similarity": 2, "affine": 3, "homography": 4}
_RIDGE_WEIGHT = 1e-10  # keeps the system solvable for a degenerate sample


def update_poses(poses: Matrix, steps: Array, motion: Motion) -> Matrix:
    """Return `poses`, shape (n, 3, 3), after `steps` along the generators of `motion`, in the camera frame."""
    updated_poses: Matrix = poses @ (np.eye(3) + np.tensordot(steps, MOTION_GENERATORS[motion], 1))
    return find_nearest_rotation(updated_poses) if motion == "rotation" else updated_poses


def to_homogeneous(points: Points) -> Array:
    return np.concatenate([points, np.ones((*points.shape[:-1], 1))], -1)


def transform_points(matrix: Matrix, points: Points) -> Points:
    """Apply `matrix`, shape (..., 3, 3), to `points`, shape (..., n, 2); NaN beyond the transform's horizon."""
    homogeneous_points = to_homogeneous(points) @ np.swapaxes(matrix, -1, -2)
    depths = homogeneous_points[..., 2:]
    transformed_points: Points = homogeneous_points[..., :2] / np.where(depths > 1e-9, depths, np.nan)
    return transformed_points


def fit_planar_transform(motion: PlanarMotion, source: Points, target: Points) -> Matrix:
    """Fit the transform from `source` to `target`, shape (..., n, 2). Homographies use Hartley's normalized DLT."""
    source_centroid, target_centroid = source.mean(-2), target.mean(-2)
    p, q = source - source_centroid[..., None, :], target - target_centroid[..., None, :]
    scale = np.sqrt((p * p).mean((-2, -1), keepdims=True)) + 1e-9
    p, q = p / scale, q / scale
    model = np.broadcast_to(np.eye(3), (*p.shape[:-2], 3, 3)).copy()
    if motion == "similarity":
        scaled_cosine = (p * q).mean((-2, -1))
        scaled_sine = (p[..., 0] * q[..., 1] - p[..., 1] * q[..., 0]).mean(-1) / 2
        model[..., 0, 0] = model[..., 1, 1] = scaled_cosine
        model[..., 0, 1], model[..., 1, 0] = -scaled_sine, scaled_sine
    elif motion == "affine":
        model[..., :2, :2] = np.swapaxes(_solve_ridge_regression(p, q), -1, -2)
    elif motion == "homography":
        design_matrix = np.zeros((*p.shape[:-1], 2, 8))
        design_matrix[..., 0, :3] = design_matrix[..., 1, 3:6] = to_homogeneous(p)
        design_matrix[..., 6:] = -q[..., :, None] * p[..., None, :]
        solution = _solve_ridge_regression(design_matrix.reshape(*p.shape[:-2], -1, 8), q.reshape(*p.shape[:-2], -1, 1))
        model.reshape(*p.shape[:-2], 9)[..., :8] = solution[..., 0]
    model[..., :2, 2:] *= scale
    model[..., 2:, :2] /= scale
    model[..., 2:] -= model[..., :2] @ source_centroid[..., None]
    model[..., :2, :] += target_centroid[..., None] * model[..., 2:, :]
    return model


def _solve_ridge_regression(a: Array, b: Array) -> Array:
    transposed = np.swapaxes(a, -1, -2)
    normal_matrix = transposed @ a
    ridge = _RIDGE_WEIGHT * (1 + np.trace(normal_matrix, axis1=-2, axis2=-1))[..., None, None] * np.eye(a.shape[-1])
    solution: Array = np.linalg.solve(normal_matrix + ridge, transposed @ b)
    return solution


def is_inside_image(points: Points, size: Size) -> Array:
    return np.asarray(((points >= 0) & (points < size)).all(-1))
