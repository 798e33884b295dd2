"""Procedural sky, hills and pavement, and the textures of props such as trees and market stalls."""

from collections.abc import Iterable

import cv2
import numpy as np

from panoweave.geometry.rotation import build_rotation, normalize_rays
from panoweave.geometry.types import Array, Image
from panoweave.simulation.town.textures import (
    CAMERA_HEIGHT,
    HAZE_COLOR,
    SUN_DIRECTION,
    UP,
    Rng,
    TextureCanvas,
    TexturedQuad,
    apply_pixel_gain,
    create_quad,
    generate_fractal_noise,
    interpolate_colors,
)

GROUND_WIDTH, GROUND_DETAIL_WIDTH = 72.0, 4.8  # in meters; both are multiples of the stone size
_IRON_COLOR = (40, 48, 50)


def generate_sky_texture(rng: Rng, size: int = 1024) -> Image:
    """Return the upper hemisphere in stereographic projection, with world x to the right and z down."""
    x = np.linspace(-1, 1, size, dtype=np.float32)[None]
    radius_squared = np.minimum(x**2 + x.T**2, 1)
    sin_elevation = (1 - radius_squared) / (1 + radius_squared)
    clear_sky = interpolate_colors((58, 118, 208), HAZE_COLOR, (1 - sin_elevation) ** 2.2)
    # The cloud layer is nearly planar, so it is foreshortened toward the horizon.
    stretch = size * 0.27 / ((1 + radius_squared) * (sin_elevation + 0.55))
    cloud_noise = generate_fractal_noise(rng, (size, size), 48, 1.5, 0.66)
    density, density_above = (
        cv2.remap(cloud_noise, x * stretch * scale + size / 2, x.T * stretch * scale + size / 2, cv2.INTER_LINEAR)
        for scale in (1, 0.98)
    )
    cloud_darkness = 0.35 * (density_above - density) + 0.4 * (density_above - 0.4)
    cloud = interpolate_colors((255, 254, 250), (192, 202, 220), cloud_darkness)
    alpha = ((density - 0.15) * 1.2).clip(0, 1)
    alpha *= alpha * (3 - 2 * alpha) * np.minimum(sin_elevation * 7, 1)
    return cv2.blendLinear(cloud, clear_sky, alpha, 1 - alpha)


def build_hills(rng: Rng, distance: float, height: float) -> list[TexturedQuad]:
    """Return a 360° ring of quads textured with forested hills."""
    quad_count, column_count, row_count = 12, 300, 150
    azimuths = np.linspace(0, 2 * np.pi, quad_count * column_count, endpoint=False)
    harmonics = (np.sin(azimuths * frequency + rng.uniform(0, 7)) / frequency**1.3 for frequency in range(4, 60))
    ridge = sum(harmonics) * 0.7 + 0.62
    alpha = ((np.clip(ridge, 0.2, 1) - 1) * row_count + np.arange(row_count)[:, None]).clip(0, 1) * 255
    forest_noise = generate_fractal_noise(rng, (quad_count * column_count, row_count), 40, 2, 0.85)
    colors = interpolate_colors((44, 84, 58), (132, 156, 84), 0.4 + 0.35 * forest_noise)
    texture = cv2.cvtColor(np.dstack([colors, alpha.astype(np.uint8)]), cv2.COLOR_RGBA2mRGBA)
    quads = []
    for index in range(quad_count):
        # Adjacent quads overlap slightly, so that no sky is visible between them.
        left, right = (
            build_rotation(360 * position / quad_count)[:, 2] * distance for position in (index, index + 1.02)
        )
        canvas = TextureCanvas(1, 1, 1)
        canvas.pixels = texture.take(np.arange(column_count + 6) + index * column_count, 1, mode="wrap")
        quads.append(create_quad(canvas, left - UP * CAMERA_HEIGHT, right - left, UP * height, is_lit=False))
    return quads


def generate_ground_texture(rng: Rng, curb_distance: float, shadow_casters: Iterable[TexturedQuad]) -> Image:
    """Return the ground texture with stone colors, stains and shadows; world x is to the right and z down."""
    size, density = 1440, 20
    x, z = np.meshgrid((np.arange(240) - 119.5) * 0.3, (np.arange(360) - 179.5) * 0.2)
    radius, max_norm = np.hypot(x, z), np.maximum(abs(x), abs(z))
    ring_mask = (radius % 4.5 < 0.6) & (max_norm < curb_distance)
    stones = np.where(ring_mask[..., None], (168, 134, 116), (196, 182, 162))
    stones = stones * rng.normal(1, 0.065, (360, 240, 1)) + rng.normal(0, 2, (360, 240, 3))
    texture: Image = stones.clip(0, 255).astype(np.uint8).repeat(4, 0).repeat(6, 1)
    odd_stone_rows = texture.reshape(-1, 8, size, 3)[:, 4:]
    odd_stone_rows[:] = np.roll(odd_stone_rows, 3, 2)
    edge = size // 2 - round(curb_distance * density)
    for inset, color in ((edge - 3, (224, 218, 206)), (edge + 3, (120, 114, 108))):
        cv2.rectangle(texture, (inset, inset), (size - 1 - inset, size - 1 - inset), color, 5)
    texture = apply_pixel_gain(texture, 1 + 0.045 * generate_fractal_noise(rng, (size, size), 90, 2.5, 0.85))

    shadow = np.zeros((size, size), np.uint8)
    for quad in shadow_casters:
        corners = quad.corners
        ground_corners = corners + np.outer((CAMERA_HEIGHT - corners[:, 1]) / SUN_DIRECTION[1], SUN_DIRECTION)
        projected = ground_corners[:, ::2] * density + (size - 1) / 2
        left, top, width, height = cv2.boundingRect(projected.clip(0, size - 1).astype(np.float32))
        alpha = cv2.resize(cv2.extractChannel(quad.texture, 3), (96, 96))
        affine = np.column_stack(
            [(projected[1] - projected[0]) / 96, (projected[3] - projected[0]) / 96, projected[0] - (left, top)]
        )
        if abs(np.linalg.det(affine[:, :2])) > 1e-4:
            region = shadow[top : top + height, left : left + width]
            np.maximum(region, cv2.warpAffine(alpha, affine, (width, height)), out=region)
    light = interpolate_colors((255, 255, 255), (142, 154, 184), cv2.GaussianBlur(shadow, (5, 5), 0) / np.float32(255))
    texture = cv2.multiply(texture, light, scale=1 / 255)
    return cv2.rectangle(texture, (0, 0), (size - 1, size - 1), (112, 142, 78), 40)  # grass outside the town


def generate_ground_detail(rng: Rng) -> Array:
    """Return a tileable high-resolution gain texture of stone joints and grain. A value of 200 is unit gain."""
    size = 960
    x, z = np.meshgrid(np.arange(size, dtype=np.float32) + 0.5, np.arange(size, dtype=np.float32) + 0.5)
    dx, dz = abs((x + z // 40 % 2 * 30) % 60 - 30), abs(z % 40 - 20)
    core_distance = np.hypot(np.maximum(dx - 22, 0), np.maximum(dz - 12, 0))
    edge_distance = 8 - core_distance + 0.6 * generate_fractal_noise(rng, (size, size), 24, 6)
    relief = 0.6 + 0.43 * (edge_distance / 3).clip(0, 1)
    grain = generate_fractal_noise(rng, (size, size), 24, 3, 1)
    pits = (abs(grain) - 1.5).clip(0, 0.6) * np.sign(grain)  # makes each stone distinguishable
    gain: Array = relief * (1 + 0.04 * grain + 0.3 * pits)
    return cv2.convertScaleAbs(gain, alpha=200)


def create_tree_texture(rng: Rng, height: float) -> TextureCanvas:
    canvas, center_x = TextureCanvas(height * 0.84, height, 64), height * 0.42
    crown_center = np.array([center_x, height * 0.63])
    clusters = normalize_rays(rng.normal(size=(60, 3))) * rng.uniform(0.55, 1, (60, 1))
    clusters = clusters[np.argsort(clusters[:, 2])]
    centers = crown_center + clusters[:, :2] * height * 0.29
    for x, y in centers[::5].tolist():
        canvas.draw_line(center_x, height * 0.27, x, y, 0.09, (70, 56, 44))
    for inset, bark_color in ((0.17, (66, 54, 44)), (0.0, (112, 94, 72))):
        base = [(center_x - 0.19, 0.0), (center_x + inset, 0.0)]
        top = [(center_x + inset * 0.6, height * 0.32), (center_x - 0.11, height * 0.32)]
        canvas.draw_polygon([*base, *top], bark_color)
    leaf_color = np.array([rng.uniform(130, 175), rng.uniform(176, 192), 72])
    for cluster, center in zip(clusters, centers, strict=True):
        _draw_foliage(rng, canvas, center, height * 0.1, leaf_color, 0.25 * (cluster[1] - 0.5 * cluster[0]))
    return canvas


def create_planter_texture(rng: Rng) -> TextureCanvas:
    canvas = TextureCanvas(1.5, 1.3, 130)
    canvas.draw_polygon([(0.4, 0), (1.1, 0), (1.25, 0.5), (0.25, 0.5)], (186, 110, 74))
    canvas.draw_shadow(0.9, 0, 0.4, 0.5, 0.8)
    canvas.draw_shadow(0, 0.34, 1.5, 0.2, 0.7)
    canvas.apply_noise(rng, 0.05)
    for x, y in ((0.75, 0.9), (0.45, 0.72), (1.05, 0.72), (0.75, 0.68)):
        _draw_foliage(rng, canvas, np.array([x, y]), 0.3, np.array([120, 170, 70]), 0)
    flower_colors = rng.choice([(232, 56, 40), (252, 204, 56), (250, 246, 238)]) * rng.uniform(0.75, 1, (90, 1))
    canvas.draw_dots(normalize_rays(rng.normal(size=(90, 3)))[:, :2] * (0.56, 0.3) + (0.75, 0.82), 0.025, flower_colors)
    return canvas


def create_lamp_post_texture() -> TextureCanvas:
    canvas = TextureCanvas(0.6, 4.6, 100)
    for half_width, y, height in ((0.04, 0, 3.7), (0.08, 0, 1), (0.14, 0, 0.22), (0.1, 0.98, 0.06), (0.2, 3.4, 0.04)):
        canvas.draw_rectangle(0.3 - half_width, y, 2 * half_width, height, _IRON_COLOR)
    canvas.draw_rectangle(0.27, 0.25, 0.02, 3.1, (92, 104, 106))
    canvas.draw_polygon([(0.17, 3.66), (0.43, 3.66), (0.56, 4.2), (0.3, 4.5), (0.04, 4.2)], _IRON_COLOR)
    canvas.draw_polygon([(0.2, 3.72), (0.4, 3.72), (0.5, 4.16), (0.1, 4.16)], (244, 236, 204))
    canvas.draw_rectangle(0.29, 3.7, 0.02, 0.9, _IRON_COLOR)
    return canvas


def create_stall_texture(rng: Rng) -> TextureCanvas:
    canvas = TextureCanvas(3.2, 3.0, 90)
    for x in (0.3, 2.84):
        canvas.draw_rectangle(x, 0, 0.06, 2.3, (96, 70, 48))
    for x in np.arange(0.3, 2.8, 0.26).tolist():
        canvas.draw_rectangle(x, 0.1, 0.26, 0.75, np.array([170, 124, 80]) * rng.uniform(0.75, 1.05))
    for x in (0.42, 1.02, 1.62, 2.22):
        fruit_color = rng.choice([(214, 48, 36), (246, 150, 32), (132, 180, 58), (246, 212, 70)])
        fruit_positions = rng.triangular((x, 0.85), (x + 0.28, 0.9), (x + 0.56, 1.3), (70, 2))
        canvas.draw_dots(fruit_positions, 0.045, fruit_color * rng.uniform(0.6, 1.03, (70, 1)))
        canvas.draw_rectangle(x, 0.8, 0.56, 0.16, (206, 172, 120))
    awning_color = rng.choice([(200, 54, 44), (44, 104, 164), (44, 130, 96), (236, 170, 44)])
    for stripe_index in range(10):
        x, top_x = 0.1 + 0.3 * stripe_index, 0.6 + 0.2 * stripe_index
        color = np.array([248, 244, 232]) if stripe_index % 2 else awning_color
        canvas.draw_polygon([(x, 2.3), (x + 0.3, 2.3), (top_x + 0.2, 2.95), (top_x, 2.95)], color)
        canvas.draw_circle(x + 0.15, 2.16, 0.145, color * 0.82)
        canvas.draw_rectangle(x, 2.16, 0.3, 0.14, color * 0.82)
    canvas.apply_noise(rng, 0.02)
    return canvas


def create_balloon_texture(diameter: float) -> TextureCanvas:
    """Return a shaded disk in magenta, a color distinct from all others in the scene."""
    canvas = TextureCanvas(diameter, diameter, 160 / diameter)
    for fraction in np.linspace(0, 1, 24).tolist():
        x, y, radius = diameter * np.array([0.5 - 0.15 * fraction, 0.5 + 0.17 * fraction, 0.49 - 0.44 * fraction])
        canvas.draw_circle(x, y, radius, (200 + 55 * fraction, 50 * fraction**3, 200 + 55 * fraction))
    return canvas


def compute_balloon_mask(image: Image) -> Array:
    """Return the mask of balloon pixels in an RGB `image` of any bit depth."""
    red, green, blue = np.moveaxis(image.astype(np.float32), -1, 0)
    mask: Array = np.minimum(red, blue) - 2 * green > 0.1 * image.max()
    return mask


def _draw_foliage(
    rng: Rng, canvas: TextureCanvas, center: Array, radius: float, leaf_color: Array, brightness_offset: float
) -> None:
    leaves = normalize_rays(rng.normal(size=(170, 3))) * rng.uniform(0.6, 1.15, (170, 1))
    brightness = np.sort(0.45 + brightness_offset + leaves @ (-0.12, 0.3, 0))  # bright leaves are drawn last
    leaves = leaves[np.argsort(leaves @ (-0.12, 0.3, 0))]
    weight = (brightness + rng.normal(0, 0.1, 170)).clip(0, 1)[:, None]
    canvas.draw_dots(center + leaves[:, :2] * radius, radius * 0.085, weight * leaf_color + (1 - weight) * (22, 52, 34))
