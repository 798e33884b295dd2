"""Procedural houses and a clock tower, each as back-to-front quads and ground-truth line segments."""

import math

import numpy as np

from panoweave.geometry.types import Array
from panoweave.simulation.town.textures import (
    UP,
    Color,
    Rng,
    TextureCanvas,
    TexturedQuad,
    apply_pixel_gain,
    create_quad,
)

_TEXELS_PER_METER = 44  # about the resolution of the demo lens across the square
_STORY_HEIGHT, _SHOP_HEIGHT = 2.8, 3.5
_WALL_COLORS = np.array(
    [
        (236, 192, 108),  # ocher
        (204, 112, 84),  # terracotta
        (238, 226, 200),  # cream
        (138, 174, 192),  # blue
        (232, 160, 116),  # orange
        (164, 186, 146),  # green
        (226, 208, 160),  # beige
    ]
)
_TRIM_COLORS = np.array([(46, 98, 76), (48, 82, 128), (150, 48, 40), (98, 66, 44), (52, 120, 128), (196, 132, 40)])
_ROOF_COLORS = np.array([(184, 92, 58), (160, 78, 56), (198, 116, 72), (96, 102, 116)])
_STONE_COLOR = np.array([240, 233, 218])
_SHOP_NAMES = ("CAFE", "BAKERY", "BOOKS", "FLOWERS", "HOTEL", "GELATO", "CAMERAS", "TAILOR", "BISTRO", "MAPS", "CHEESE")


def build_house(
    rng: Rng, origin: Array, right: Array, width: float, style_index: int
) -> tuple[list[TexturedQuad], list[Array]]:
    """Return the quads and line segments of a house.

    `origin` is the lower-left corner of the facade and `right` is the unit vector along it.
    """
    back, depth = np.cross(UP, right), 8.0
    story_count, has_gable = int(rng.choice([1, 2, 2, 3])), width < 7.6 and rng.random() < 0.7
    height, roof_height = _SHOP_HEIGHT + story_count * _STORY_HEIGHT + rng.uniform(0.2, 0.8), rng.uniform(3.0, 4.0)
    wall_color = _WALL_COLORS[style_index % len(_WALL_COLORS)] + rng.uniform(-10, 10, 3)
    trim_color = rng.choice(_TRIM_COLORS)
    roof_color, eave, width_vector = rng.choice(_ROOF_COLORS), origin + UP * height, right * width

    side = TextureCanvas(depth, height + roof_height, 20)
    ridge_height = height + roof_height * (not has_gable)
    side.draw_polygon([(0, 0), (depth, 0), (depth, height), (depth / 2, ridge_height), (0, height)], wall_color)
    for story in range(story_count + 1):
        for x in (2.2, 5.8):
            _draw_window(rng, side, x, 1.3 + story * _STORY_HEIGHT, trim_color, has_shutters=False)
    side.apply_noise(rng, 0.04)
    quads = [
        create_quad(side, origin + back * depth + right * 0.03, -back * (depth + 0.03), UP * side.height),
        create_quad(side, origin + width_vector - right * 0.03 - back * 0.03, back * depth, UP * side.height),
    ]

    front = TextureCanvas(width, height + roof_height * has_gable, _TEXELS_PER_METER)
    front.draw_rectangle(0, 0, width, height, wall_color)
    if has_gable:
        roof, peak = _create_roof_texture(rng, depth, 5, roof_color, 20), eave + width_vector / 2 + UP * roof_height
        quads.append(create_quad(roof, eave + back * depth, -back * depth, peak - eave))
        quads.append(create_quad(roof, eave + width_vector, back * depth, peak - eave - width_vector))
        _draw_gable(rng, front, height, wall_color, trim_color)
    _draw_facade(rng, front, height, story_count, trim_color)
    if not has_gable:
        front.draw_shadow(0, height - 0.65, width, 0.65, 0.66)
    shop_width = rng.uniform(0.45, 0.62) * width
    _draw_shop(rng, front, shop_width, trim_color, _SHOP_NAMES[style_index % len(_SHOP_NAMES)])
    if has_awning := rng.random() < 0.7:
        front.draw_shadow(0.5, 1.5, shop_width + 0.3, 1.4, 0.62)
    front.apply_noise(rng, 0.028)
    quads.append(create_quad(front, origin, width_vector, UP * front.height))
    if not has_gable:
        slope = back * (depth / 2 + 0.4) + UP * (roof_height + 0.2)
        roof = _create_roof_texture(rng, width + 0.3, 5, roof_color, _TEXELS_PER_METER * 0.8)
        quads.append(create_quad(roof, eave - right * 0.15 - back * 0.4 - UP * 0.2, right * roof.width, slope))
        chimney = _create_masonry_texture(rng, 0.7, 1.7, wall_color * 0.85, (0.3, 0.12))
        chimney.draw_rectangle(0, 1.5, 0.7, 0.2, (90, 80, 76))
        chimney_origin = eave + width_vector * rng.uniform(0.1, 0.8) + slope * 0.7
        quads.append(create_quad(chimney, chimney_origin, right * 0.7, UP * 1.7))
    if has_awning:
        awning_texture = TextureCanvas(shop_width + 0.4, 1.0, _TEXELS_PER_METER)
        awning_origin = origin + right * 0.3 + UP * 2.1 - back * 1.2
        for stripe_index, x in enumerate(np.arange(0, awning_texture.width, 0.3)):
            color = _STONE_COLOR if stripe_index % 2 else trim_color * 1.25
            awning_texture.draw_circle(x + 0.15, 0.15, 0.14, color * 0.8)
            awning_texture.draw_rectangle(x, 0.2, 0.3, 0.8, color)
        quads.append(create_quad(awning_texture, awning_origin, right * awning_texture.width, UP * 0.85 + back * 1.2))
    segments = [(origin, eave), (origin, origin + width_vector), (eave, eave + width_vector)]
    return quads, [np.array(segment) for segment in segments]


def build_tower(rng: Rng, origin: Array, right: Array, width: float) -> tuple[list[TexturedQuad], list[Array]]:
    """Return the quads and line segments of the clock tower, positioned as in `build_house`."""
    height, center_x, back = 16.5, width / 2, np.cross(UP, right)
    face = _create_masonry_texture(rng, width, height, np.array([222, 198, 158]), (0.7, 0.35))
    for y in (4.4, 8.8, 12.9, height - 0.3):
        face.draw_shadow(0, y - 0.2, width, 0.2, 0.62)
        face.draw_rectangle(0, y, width, 0.3, _STONE_COLOR)
    openings = [(0.0, 0.0, 1.0, 2.4), (0, 5.6, 0.4, 1.7), (-1, 13.7, 0.45, 1.4), (1, 13.7, 0.45, 1.4)]
    for x, y, half_width, opening_height in openings:
        for radius, color in ((half_width + 0.2, _STONE_COLOR), (half_width, np.array([62, 48, 42]))):
            face.draw_rectangle(center_x + x - radius, y, 2 * radius, opening_height, color)
            face.draw_circle(center_x + x, y + opening_height, radius, color)
    for x in np.arange(center_x - 0.97, center_x + 0.9, 0.245).tolist():
        face.draw_rectangle(x, 0, 0.215, 2.4, np.array([128, 84, 52]) * rng.uniform(0.8, 1.1))
    face.draw_circle(center_x, 10.9, 1.5, (44, 62, 96))
    face.draw_circle(center_x, 10.9, 1.28, _STONE_COLOR)
    for angle in np.arange(12) * math.pi / 6:
        face.draw_circle(center_x + 1.08 * math.sin(angle), 10.9 + 1.08 * math.cos(angle), 0.07, (44, 50, 66))
    for x, y in ((-0.55, 0.4), (0.85, 0.5)):
        face.draw_line(center_x, 10.9, center_x + x, 10.9 + y, 0.09, (36, 38, 48))
    spire = TextureCanvas(width + 0.6, 7, _TEXELS_PER_METER)
    for rib_index in range(10):
        base = [(spire.width * edge_index / 10, 0.0) for edge_index in (rib_index, min(rib_index + 2, 10))]
        spire.draw_polygon([*base, (spire.width / 2, 7)], np.array([88, 158, 140]) * rng.uniform(0.85, 1.1))
    spire.apply_noise(rng, 0.06)
    apex = origin + (right + back) * center_x + UP * (height + 5.2)
    quads = []
    for corner, direction in ((origin + back * width, -back), (origin + right * width, back), (origin, right)):
        quads.append(create_quad(face, corner - direction * 0.02, direction * (width + 0.04), UP * height))
        eave = corner + UP * (height - 0.25) + (np.cross(direction, UP) - direction) * 0.3
        quads.append(create_quad(spire, eave, direction * spire.width, apex - eave - direction * spire.width / 2))
    return quads, [np.array([corner, corner + UP * height]) for corner in (origin, origin + right * width)]


def _create_masonry_texture(
    rng: Rng, width: float, height: float, color: Array, block_size: tuple[float, float]
) -> TextureCanvas:
    wall = TextureCanvas(width, height, _TEXELS_PER_METER, color * 0.8)
    for row, y in enumerate(np.arange(0, height, block_size[1]).tolist()):
        for x in np.arange(-block_size[0] * (row % 2) / 2, width, block_size[0]).tolist():
            wall.draw_rectangle(x, y, block_size[0] - 0.03, block_size[1] - 0.03, color * rng.uniform(0.88, 1.06))
    wall.apply_noise(rng, 0.03)
    return wall


def _create_roof_texture(rng: Rng, width: float, height: float, color: Array, density: float) -> TextureCanvas:
    roof = TextureCanvas(width, height, density, color)
    rows, columns = np.arange(roof.size[1]), np.arange(roof.size[0])
    gain = rng.uniform(0.8, 1.15, (len(rows), len(columns) // 7 + 1))[rows // 11][:, columns // 7]
    gain[rows % 11 > 8] *= 0.72
    roof.pixels = apply_pixel_gain(roof.pixels, gain)
    roof.draw_rectangle(0, 0, width, 0.16, (84, 72, 66))
    roof.apply_noise(rng, 0.05)
    return roof


def _draw_gable(rng: Rng, front: TextureCanvas, height: float, wall_color: Array, trim_color: Array) -> None:
    width, gable_height = front.width, front.height - height
    if rng.random() < 0.5:
        for step in range(5):
            inset, y = width * step / 10.5, height + gable_height * step / 5
            front.draw_rectangle(inset, y, width - 2 * inset, gable_height / 5, wall_color)
            for x in (inset, width - inset - width / 10.5):
                front.draw_rectangle(x, y + gable_height / 5 - 0.14, width / 10.5, 0.14, _STONE_COLOR)
    else:
        for y_offset, color in ((0, _STONE_COLOR), (0.3, wall_color * 0.7), (0.5, wall_color)):
            base_y, apex_y = height - y_offset, height + gable_height - y_offset
            front.draw_polygon([(0, base_y), (width, base_y), (width / 2, apex_y)], color)
    _draw_window(rng, front, width / 2, height + 0.3, trim_color, has_shutters=False)


def _draw_facade(rng: Rng, front: TextureCanvas, height: float, story_count: int, trim_color: Array) -> None:
    has_shutters, has_arches = rng.random() < 0.6, rng.random() < 0.4
    window_count = int(front.width / rng.uniform(2.0, 2.5))
    if rng.random() < 0.5:
        for row, y in enumerate(np.arange(_SHOP_HEIGHT, height - 0.7, 0.4)):
            block_width = 0.25 + 0.17 * (row % 2)
            for x in (0, front.width - block_width):
                front.draw_rectangle(x, y, block_width, 0.36, _STONE_COLOR * rng.uniform(0.88, 1))
    front.draw_shadow(0, 0, front.width, _SHOP_HEIGHT, 0.92)
    front.draw_rectangle(0, 0, front.width, 0.5, (150, 144, 136))
    for story in range(story_count):
        y = _SHOP_HEIGHT + story * _STORY_HEIGHT
        if story == 0 or not has_shutters:
            front.draw_shadow(0, y - 0.1, front.width, 0.1, 0.7)
            front.draw_rectangle(0, y, front.width, 0.14, _STONE_COLOR)
        for x in (0.25 + (np.arange(window_count) + 0.5) * (front.width - 0.5) / window_count).tolist():
            if has_arches:
                front.draw_circle(x, y + 2.15, 0.52, _STONE_COLOR)
                front.draw_circle(x, y + 2.15, 0.38, (60, 74, 94))
            _draw_window(rng, front, x, y + 0.7, trim_color, has_shutters)
    front.draw_rectangle(0.04, 0, 0.08, height, (104, 98, 94))


def _draw_window(rng: Rng, wall: TextureCanvas, x: float, y: float, trim_color: Array, has_shutters: bool) -> None:
    wall.draw_shadow(x - 0.48, y - 0.24, 1.12, 1.7, 0.74)
    wall.draw_rectangle(x - 0.53, y - 0.1, 1.06, 1.66, _STONE_COLOR)
    wall.draw_rectangle(x - 0.42, y, 0.84, 1.45, np.array([62, 82, 108]) * rng.uniform(0.5, 1.5))
    curtain_width, blind_height = rng.uniform(0.08, 0.3), rng.uniform(0.2, 1)
    if rng.random() < 0.4:
        for left in (x - 0.42, x + 0.42 - curtain_width):
            wall.draw_rectangle(left, y, curtain_width, 1.45, rng.choice(_WALL_COLORS) * 0.8)
    elif rng.random() < 0.5:
        wall.draw_rectangle(x - 0.42, y + 1.45 - blind_height, 0.84, blind_height, (200, 194, 178))
    wall.draw_rectangle(x - 0.025, y, 0.05, 1.45, _STONE_COLOR)
    wall.draw_rectangle(x - 0.42, y + 0.95, 0.84, 0.05, _STONE_COLOR)
    wall.draw_shadow(x - 0.42, y + 1.28, 0.84, 0.17, 0.55)
    if has_shutters:
        for left in (x - 0.42 - 0.42 * (rng.random() < 0.85), x + 0.42 * (rng.random() < 0.85)):
            wall.draw_rectangle(left, y, 0.42, 1.45, trim_color * rng.uniform(0.9, 1.25))
            for panel_offset in (0.1, 0.78):
                wall.draw_rectangle(left + 0.07, y + panel_offset, 0.28, 0.57, trim_color * 0.8)
    if rng.random() < 0.35:
        wall.draw_rectangle(x - 0.5, y - 0.2, 1, 0.2, (124, 78, 52))
        flower_color: Color = rng.choice([(226, 52, 40), (250, 206, 70), (248, 244, 236)])
        colors = np.array([(52, 104, 44), (88, 138, 58), flower_color])[rng.integers(0, 3, 45)]
        wall.draw_dots(rng.uniform((x - 0.52, y - 0.08), (x + 0.52, y + 0.26), (45, 2)), 0.05, colors)


def _draw_shop(rng: Rng, front: TextureCanvas, shop_width: float, trim_color: Array, shop_name: str) -> None:
    front.draw_rectangle(0.5, 0.3, shop_width, 3.1, trim_color)
    front.draw_rectangle(0.65, 0.7, shop_width - 0.3, 2.0, (44, 50, 58))
    for shelf_y in (0.72, 1.3):
        for x in rng.uniform(0.7, shop_width, 10).tolist():
            item_width, item_height = rng.uniform(0.1, 0.3), rng.uniform(0.15, 0.45)
            front.draw_rectangle(x, shelf_y, item_width, item_height, rng.choice(_WALL_COLORS) * 0.85)
    for fraction in (1 / 3, 2 / 3):
        front.draw_rectangle(0.46 + shop_width * fraction, 0.7, 0.08, 2.0, trim_color)
    front.draw_text(0.5 + shop_width / 2, 3.02, 0.3, shop_name, (248, 232, 186))
    door_x = (0.5 + shop_width + front.width) / 2
    for radius, color in ((0.7, _STONE_COLOR), (0.54, rng.choice(_TRIM_COLORS) * 0.85)):
        front.draw_rectangle(door_x - radius, 0, 2 * radius, 2.2, color)
        front.draw_circle(door_x, 2.2, radius, color)
    for x in (door_x - 0.42, door_x + 0.06):
        front.draw_shadow(x, 0.25, 0.36, 0.7, 0.7)
        front.draw_shadow(x, 1.1, 0.36, 1.05, 0.55)
