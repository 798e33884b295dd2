"""Synthetic frames of a dual-fisheye camera."""

from functools import cache

import cv2
import numpy as np

from panoweave.geometry.rotation import build_rotation

SIDE = 480


@cache
def make_sphere_texture(seed):
    rng = np.random.default_rng(seed)
    octaves = [
        cv2.resize(rng.normal(size=(n, 2 * n, 3)), (1440, 720), interpolation=cv2.INTER_CUBIC) for n in (20, 120)
    ]
    sky_gradient = np.linspace(35, -35, 720)[:, None, None]
    return np.clip(130 + 25 * sum(octaves) + sky_gradient, 0, 255).astype(np.uint8)


def compute_true_rays(points, pose, fov=195, radius=235):
    offsets = points - (SIDE - 1) / 2
    radii = np.linalg.norm(offsets, axis=-1, keepdims=True) + 1e-9
    angles = radii / radius * np.radians(fov / 2)
    return np.concatenate([offsets / radii * np.sin(angles), np.cos(angles)], -1) @ pose.T


def render_circle(pose, seed=0, fov=195, radius=235):
    points = np.indices((SIDE, SIDE), float).T
    x, y, z = np.moveaxis(compute_true_rays(points, pose, fov, radius), -1, 0)
    coordinates = np.dstack([(np.arctan2(x, z) / np.pi + 1) * 720, (np.arcsin(y) / np.pi + 0.5) * 720]) - 0.5
    image = cv2.remap(make_sphere_texture(seed), coordinates.astype("f"), None, cv2.INTER_LINEAR, None, cv2.BORDER_WRAP)
    return image * (np.linalg.norm(points - (SIDE - 1) / 2, axis=-1, keepdims=True) < radius)


def render_dual_fisheye_frame():
    return np.hstack([render_circle(pose) for pose in (np.eye(3), build_rotation(181, 1, 0))])
