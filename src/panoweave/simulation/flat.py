"""Synthetic planar images and overlapping tiles extracted from them."""

import itertools
import math

import cv2
import numpy as np

from panoweave.errors import UsageError
from panoweave.geometry.types import Image, Matrix, Size
from panoweave.simulation.town.textures import (
    TextureCanvas,
    apply_pixel_gain,
    generate_fractal_noise,
    interpolate_colors,
)


def generate_map_image(size: Size = (1600, 1200), seed: int = 0) -> Image:
    """Return an 8-bit RGB topographic map with relief, contours, lakes, roads and villages."""
    rng = np.random.default_rng(seed)
    elevation = generate_fractal_noise(rng, size, 260, 4, 0.52)
    land = interpolate_colors((170, 202, 144), (238, 216, 170), 0.45 + 0.3 * elevation)
    gradient_y, gradient_x = np.gradient(elevation)
    contour_distance = abs((elevation * 4 + 0.5) % 1 - 0.5) / (4 * np.hypot(gradient_x, gradient_y) + 1e-6)
    land[elevation < -1] = (150, 194, 222)
    contour_darkening, hill_shading = 0.25 * (1.2 - contour_distance).clip(0, 1), 1.5 * (gradient_x + gradient_y)
    gain = 1 - contour_darkening + hill_shading + 0.02 * generate_fractal_noise(rng, size, 8, 2, 1)
    canvas = TextureCanvas(*size, 1)
    canvas.pixels = cv2.cvtColor(apply_pixel_gain(land, gain), cv2.COLOR_RGB2RGBA)
    villages = rng.uniform((0, 0), size, (size[0] * size[1] // 12000 + 3, 2))
    for village in villages:
        for neighbor in villages[np.argsort(np.linalg.norm(villages - village, axis=1))[1:3]].tolist():
            canvas.draw_line(village[0], village[1], neighbor[0], neighbor[1], 1, (176, 74, 52))
    for x, y in villages.tolist():
        for left, bottom in rng.normal((x, y), 11, (rng.integers(4, 16), 2)).tolist():
            canvas.draw_rectangle(left, bottom, rng.uniform(3, 8), rng.uniform(3, 8), (84, 70, 66))
        name = "".join(rng.choice(list("bdfghklmnprstvw")) + rng.choice(list("aeiou")) for _ in range(3))
        canvas.draw_text(x, y + 22, 11, name.title(), (36, 36, 48))
    return cv2.cvtColor(canvas.pixels, cv2.COLOR_RGBA2RGB)


def generate_star_field(size: Size = (1600, 1200), seed: int = 0) -> Image:
    """Return an 8-bit RGB image of stars that differ only in brightness and color, on a dim background."""
    rng, star_count = np.random.default_rng(seed), size[0] * size[1] // 1200
    background_level = 0.4 + 0.25 * generate_fractal_noise(rng, size, 300, 16)
    image = interpolate_colors((5, 7, 14), (18, 20, 34), background_level).astype(np.float32)
    centers, offsets = rng.uniform((5, 5), np.array(size) - 6, (star_count, 2)), np.arange(-5, 6)
    brightness = np.minimum(40 * (1 + rng.pareto(1.1, (star_count, 1))), 1500)
    peaks = brightness * (1 + rng.normal(0, 0.1, (star_count, 1)) * (1, 0, -1))
    for (x, y), peak in zip(centers, peaks, strict=True):
        columns, rows = round(x) + offsets, round(y) + offsets[:, None]
        image[rows, columns] += np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 3)[..., None] * peak
    return np.rint(image).clip(0, 255).astype(np.uint8)


def extract_tiles(
    image: Image,
    column_count: int,
    row_count: int,
    size: Size = (480, 360),
    *,
    overlap: float = 0.3,
    jitter: float = 4.0,
    rotation_jitter: float = 0.0,
    scale_jitter: float = 0.0,
    perspective_jitter: float = 0.0,
    seed: int = 0,
) -> list[tuple[Image, Matrix]]:
    """Return (tile, image_from_tile) pairs in row-major order, for a grid centered on `image`.

    Each tile is perturbed by up to `jitter` pixels and `rotation_jitter` degrees. Its scale varies by up
    to the fraction `scale_jitter` overall, and by up to `perspective_jitter` from its center to an edge.
    """
    rng, tiles = np.random.default_rng(seed), []
    extent, max_coordinates = np.array(size), np.array(image.shape[1::-1]) - 1
    centering = np.array([[1, 0, (1 - size[0]) / 2], [0, 1, (1 - size[1]) / 2], [0, 0, 1]])
    corners = np.array([[[0, 0], [1, 0], [1, 1], [0, 1]]]) * (extent - 1.0)
    for row, column in itertools.product(range(row_count), range(column_count)):
        grid_position = np.array([column - (column_count - 1) / 2, row - (row_count - 1) / 2])
        x, y = max_coordinates / 2 + grid_position * extent * (1 - overlap) + rng.uniform(-jitter, jitter, 2)
        angle = math.radians(rng.uniform(-rotation_jitter, rotation_jitter))
        scale = 1 + rng.uniform(-scale_jitter, scale_jitter)
        cos, sin = scale * math.cos(angle), scale * math.sin(angle)
        perspective = np.eye(3)
        perspective[2, :2] = rng.uniform(-perspective_jitter, perspective_jitter, 2) * 2 / extent
        image_from_tile = np.array([[cos, -sin, x], [sin, cos, y], [0, 0, 1]]) @ perspective @ centering
        warped_corners = cv2.perspectiveTransform(corners, image_from_tile)
        if (warped_corners < 0).any() or (warped_corners > max_coordinates).any():
            raise UsageError(
                f"{column_count} × {row_count} tiles of size={size} with overlap={overlap} do not fit in an image of "
                f"size {image.shape[1::-1]}. Use a larger image."
            )
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        tile = cv2.warpPerspective(image, image_from_tile, size, flags=flags, borderMode=cv2.BORDER_REFLECT)
        tiles.append((tile, image_from_tile))
    return tiles
