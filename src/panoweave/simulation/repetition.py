"""Planar scenes with repeated content, and photos of them from a rotating camera."""

import cv2
import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.types import Image, Size


def generate_print(size: Size, rng: np.random.Generator) -> Image:
    """Return an RGB print of random triangles on a plain ground."""
    image = np.full((size[1], size[0], 3), rng.integers(120, 220, 3), np.uint8)
    for _ in range(size[0] * size[1] // 300):
        vertices = (rng.uniform(0, size) + rng.normal(0, 9, (3, 2))).astype(np.int32)
        cv2.fillConvexPoly(image, vertices, rng.integers(0, 256, 3).tolist(), cv2.LINE_AA)
    return image


def generate_wallpaper(size: Size, period: int, stain_count: int, rng: np.random.Generator) -> Image:
    """Return an RGB pattern that repeats every `period` pixels, in which only `stain_count` stains are unique."""
    (width, height), tile = size, generate_print((period, period), rng)
    opacity = np.zeros((height, width), np.float32)
    for _ in range(stain_count):
        center, axes = rng.integers(size).tolist(), rng.integers(5, 13, 2).tolist()
        cv2.ellipse(opacity, center, axes, rng.uniform(0, 180), 0, 360, [0.6], -1)
    pattern = np.tile(tile, (height // period + 1, width // period + 1, 1))[:height, :width]
    return np.asarray(pattern * (1 - cv2.GaussianBlur(opacity, (0, 0), 1.5)[..., None]), np.uint8)


def render_plane(plane: Image, camera: Camera) -> Image:
    """Return the view of the pinhole `camera` of `plane`, which is centered on +z at the scale of the focal length."""
    focal, (height, width) = camera.lens.focal, plane.shape[:2]
    plane_from_ray, photo_from_ray = (
        np.array([[focal, 0, x], [0, focal, y], [0, 0, 1]])
        for x, y in ((width / 2, height / 2), camera.lens.principal_point)
    )
    photo_from_plane = photo_from_ray @ camera.camera_from_world @ np.linalg.inv(plane_from_ray)
    return cv2.warpPerspective(plane, photo_from_plane, camera.lens.size, borderMode=cv2.BORDER_REPLICATE)
