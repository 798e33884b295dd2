"""Rotations as 3 × 3 matrices."""

import math

import numpy as np

from panoweave.geometry.types import Array, Matrix, Rays


def build_rotation(yaw: float = 0.0, pitch: float = 0.0, roll: float = 0.0) -> Matrix:
    """Return `world_from_camera` for angles in degrees: `yaw` to the right, `pitch` up and `roll` clockwise."""
    angles = map(math.radians, (yaw, pitch, roll))
    (cy, sy), (cp, sp), (cr, sr) = ((math.cos(angle), math.sin(angle)) for angle in angles)
    yaw_rotation = np.array([[cy, 0, sy], [0, 1, 0], [-sy, 0, cy]])
    pitch_rotation = np.array([[1, 0, 0], [0, cp, -sp], [0, sp, cp]])
    rotation: Matrix = yaw_rotation @ pitch_rotation @ np.array([[cr, -sr, 0], [sr, cr, 0], [0, 0, 1]])
    return rotation


def decompose_rotation(rotation: Matrix) -> tuple[float, float, float]:
    """Return yaw, pitch and roll in degrees; the inverse of `build_rotation`, also valid at gimbal lock."""
    yaw, pitch = compute_yaw_pitch(rotation[:, 2]).tolist()
    roll_rotation = build_rotation(yaw, pitch).T @ rotation
    return yaw, pitch, math.degrees(math.atan2(roll_rotation[1, 0], roll_rotation[0, 0]))


def compute_rotation_vectors(rotations: Matrix) -> Array:
    """Return the axis times the angle in radians, shape (..., 3), of `rotations`, shape (..., 3, 3)."""
    scaled_axes = (rotations - rotations.swapaxes(-1, -2))[..., [2, 0, 1], [1, 2, 0]] / 2
    sine = np.linalg.norm(scaled_axes, axis=-1) + 1e-15
    angle = np.arctan2(sine, (np.trace(rotations, axis1=-2, axis2=-1) - 1) / 2)
    vectors: Array = scaled_axes * (angle / sine)[..., None]
    # At 180° the antisymmetric part vanishes, and every row of R + I is a multiple of the axis.
    is_singular = angle > np.pi - 1e-8
    rows = rotations[is_singular] + np.eye(3)
    vectors[is_singular] = np.pi * normalize_rays(rows[np.arange(len(rows)), rows.diagonal(0, 1, 2).argmax(1)])
    return vectors


def compute_yaw_pitch(rays: Rays) -> Array:
    """Return the yaw and pitch in degrees, shape (2, ...), of `rays`, shape (..., 3)."""
    x, y, z = np.moveaxis(rays, -1, 0)
    return np.degrees([np.arctan2(x, z), np.arctan2(-y, np.hypot(x, z))])


def find_nearest_rotation(matrix: Matrix) -> Matrix:
    u, _, vt = np.linalg.svd(matrix)
    u[..., 2] *= np.sign(np.linalg.det(u @ vt))[..., None]
    rotation: Matrix = u @ vt
    return rotation


def fit_rotation(source: Rays, target: Rays) -> Matrix:
    """Return the least-squares rotation from the `source` rays to the `target` rays (Kabsch algorithm)."""
    return find_nearest_rotation(normalize_rays(target).T @ normalize_rays(source))


def normalize_rays(rays: Rays) -> Rays:
    unit_rays: Rays = rays / np.sqrt(np.einsum("...i,...i", rays, rays))[..., None]
    return unit_rays


def compute_angle_between(a: Rays, b: Rays) -> Array:
    """Return the angle between the rays `a` and `b`, in radians."""
    angle: Array = np.arccos(np.clip(np.einsum("...i,...i", normalize_rays(a), normalize_rays(b)), -1, 1))
    return angle
