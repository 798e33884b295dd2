"""A synthetic ball on a table with ArUco markers, for tests and benchmarks. The z axis points up."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import build_rotation, find_nearest_rotation, normalize_rays
from panoweave.geometry.types import Array, Image

BALL_CENTER, BALL_RADIUS = np.array([0, 0, 0.15]), 0.15
MARKER_SIZE = 0.2
MARKER_CENTERS = ((0.35, 0.0), (0.0, 0.36), (-0.34, 0.05), (0.02, -0.35))
_TEXTURE_SIZE, _TABLE_SIZE = 1500, 3.0


def generate_orbit_poses(pose_count: int, rng: np.random.Generator) -> list[Array]:
    """Return world-from-camera matrices of a hand-held orbit around the ball, at a distance of about 1.2."""
    poses = []
    for azimuth in np.arange(pose_count) * 2 * np.pi / pose_count:
        elevation = np.radians(rng.uniform(25, 55))
        radius = np.cos(elevation)
        forward = -np.array([radius * np.cos(azimuth), radius * np.sin(azimuth), np.sin(elevation)])
        right = normalize_rays(np.cross(forward, (0, 0, 1)))
        pose = np.eye(4)
        pose[:3, :3] = np.stack([right, np.cross(forward, right), forward], 1) @ build_rotation(*rng.normal(0, 2, 3))
        pose[:3, 3] = BALL_CENTER - forward * rng.uniform(1.1, 1.3)
        poses.append(pose)
    return poses


def render_tabletop(
    lens: Lens, pose: Array, marker_ids: Sequence[int] = (0, 1, 2, 3), noise_sigma: float = 0.0
) -> Image:
    """Render an 8-bit RGB photo from `pose`. `marker_ids` selects which of the four markers are present."""
    points = np.stack(np.meshgrid(*((np.arange(2 * side) - 0.5) / 2 for side in lens.size)), -1)
    rays = normalize_rays(lens.unproject_points(points) @ pose[:3, :3].T).astype(np.float32)
    origin = pose[:3, 3].astype(np.float32)
    table_points = origin[:2] + rays[..., :2] * (origin[2] / np.maximum(-rays[..., 2:], 1e-3))
    texels = (table_points * np.array([1, -1], np.float32) / _TABLE_SIZE + 0.5) * _TEXTURE_SIZE - 0.5
    texture = _generate_table_texture(tuple(marker_ids))
    image = cv2.remap(texture, texels[..., 0], texels[..., 1], cv2.INTER_LINEAR, borderValue=(170, 190, 215))
    center_depth = rays @ (BALL_CENTER - origin)
    discriminant = BALL_RADIUS**2 - ((BALL_CENTER - origin) ** 2).sum() + center_depth**2
    hit_mask = discriminant > 0
    hit_depths = center_depth[hit_mask] - np.sqrt(discriminant[hit_mask])
    normals = (origin + rays[hit_mask] * hit_depths[:, None] - BALL_CENTER) / BALL_RADIUS
    image[hit_mask] = 128 + 110 * np.sin(normals @ np.array([[9, 2, -4], [-3, 8, 5], [4, -5, 7]]))
    image = cv2.resize(image, lens.size, interpolation=cv2.INTER_AREA)
    sensor_noise = np.random.default_rng(int(abs(origin[0]) * 1e6)).normal(0, noise_sigma, image.shape)
    noisy: Image = np.rint(image + sensor_noise).clip(0, 255).astype(np.uint8)
    return noisy


def compute_pose_errors(estimated: Array, expected: Array) -> tuple[Array, Array]:
    """Return the errors of the (n, 4, 4) `estimated` poses after similarity alignment to `expected`.

    Rotation errors are in degrees; position errors are fractions of the distance to the ball.
    """
    positions, expected_positions = (poses[:, :3, 3] - poses[:, :3, 3].mean(0) for poses in (estimated, expected))
    rotation = find_nearest_rotation(expected_positions.T @ positions)
    positions = positions @ rotation.T * (np.linalg.norm(expected_positions) / np.linalg.norm(positions))
    traces = np.einsum("nij,nij->n", rotation @ estimated[:, :3, :3], expected[:, :3, :3])
    ball_distances = np.linalg.norm(expected[:, :3, 3] - BALL_CENTER, axis=1)
    relative_errors = np.linalg.norm(positions - expected_positions, axis=1) / ball_distances
    return np.degrees(np.arccos(np.clip((traces - 1) / 2, -1, 1))), relative_errors


@cache
def _generate_table_texture(marker_ids: tuple[int, ...]) -> Image:
    rng = np.random.default_rng(0)
    octaves = [cv2.resize(rng.random((n, n, 3), np.float32), (_TEXTURE_SIZE, _TEXTURE_SIZE)) for n in (12, 50, 200)]
    texture: Image = (np.sum(octaves, 0) * 85).astype(np.uint8)
    side = round(MARKER_SIZE / _TABLE_SIZE * _TEXTURE_SIZE)
    for marker_id in marker_ids:
        pattern = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50).generateImageMarker(marker_id, side)
        padded = np.pad(np.rot90(pattern, marker_id), side // 6, constant_values=255)
        center = (np.array(MARKER_CENTERS[marker_id]) * (1, -1) / _TABLE_SIZE + 0.5) * _TEXTURE_SIZE
        x, y = (center - len(padded) / 2).astype(int)
        texture[y : y + len(padded), x : x + len(padded)] = 25 + 0.82 * padded[..., None]
    return texture
