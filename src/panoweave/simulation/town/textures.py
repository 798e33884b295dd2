"""Fractal noise, an RGBA texture canvas with drawing coordinates in meters, and textured quads with baked lighting."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import cv2
import numpy as np

from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.types import Array, Image, Size
from panoweave.record import Record

Rng: TypeAlias = np.random.Generator
Color: TypeAlias = Sequence[float] | Array  # RGB, 0 to 255
_FRACTIONAL_BITS = 4  # fixed-point precision of OpenCV drawing coordinates
CAMERA_HEIGHT = 2.2  # distance from the origin to the ground, in meters
UP = np.array([0.0, -1.0, 0.0])
SUN_DIRECTION = normalize_rays(np.array([-0.55, -0.85, -0.6]))
HAZE_COLOR = np.array([205.0, 221.0, 238.0])
_SUNLIGHT_GAIN, _SKYLIGHT_GAIN = np.array([1.08, 1.04, 0.96]), np.array([0.76, 0.79, 0.87])


def generate_fractal_noise(rng: Rng, size: Size, max_scale: float, min_scale: float = 2.0, decay: float = 0.7) -> Array:
    """Return fractal noise of about unit variance, with octaves from `max_scale` to `min_scale` pixels."""
    field: Array = np.zeros((2, 2), np.float32)
    weight, variance, scale = 1.0, 0.0, max_scale
    while scale >= min_scale:
        shape = (int(size[1] / scale) + 2, int(size[0] / scale) + 2)
        octave = (rng.random(shape, np.float32) - 0.5) * (4 * weight)
        field = cv2.resize(field, shape[::-1], interpolation=cv2.INTER_CUBIC) + octave
        weight, variance, scale = weight * decay, variance + weight**2, scale / 2
    return cv2.resize(field / math.sqrt(variance), size, interpolation=cv2.INTER_CUBIC)


def interpolate_colors(start_color: Color, end_color: Color, weight: Array) -> Image:
    """Return an 8-bit image that goes from `start_color` to `end_color` as `weight` goes from 0 to 1."""
    colormap = np.linspace(start_color, end_color, 256).clip(0, 255).astype(np.uint8)[:, None]
    return cv2.applyColorMap(cv2.convertScaleAbs(np.maximum(weight, 0), alpha=255), colormap)


def apply_pixel_gain(image: Image, gain: Array) -> Image:
    """Multiply the color channels of `image` by the per-pixel `gain` in [0, 2]."""
    quantized_gain = cv2.convertScaleAbs(gain, alpha=128)
    channels = [quantized_gain] * 3 + [np.full_like(quantized_gain, 128)] * (image.shape[2] - 3)
    return cv2.multiply(image, cv2.merge(channels), scale=1 / 128)


class TextureCanvas:
    """A premultiplied RGBA drawing surface with `density` texels per meter.

    The origin is the lower-left corner, with x to the right and y up.
    """

    def __init__(self, width: float, height: float, density: float, color: Color | None = None) -> None:
        self.width, self.height, self.density = width, height, density
        self.size = (max(round(width * density), 2), max(round(height * density), 2))
        self.pixels: Image = np.zeros((*self.size[::-1], 4), np.uint8)
        if color is not None:
            self.draw_rectangle(0, 0, width, height, color)

    def draw_rectangle(self, x: float, y: float, width: float, height: float, color: Color) -> None:
        left, top, right, bottom = self._to_pixel_bounds(x, y, width, height)
        cv2.rectangle(self.pixels, (left, top), (right - 1, bottom - 1), _to_opaque_rgba(color), -1)

    def draw_shadow(self, x: float, y: float, width: float, height: float, gain: float) -> None:
        left, top, right, bottom = self._to_pixel_bounds(x, y, width, height)
        if (region := self.pixels[top:bottom, left:right]).size:
            region[:] = cv2.multiply(region, np.array([gain**1.1, gain, gain**0.8, 1.0]))  # skylight tints shadows blue

    def draw_circle(self, x: float, y: float, radius: float, color: Color) -> None:
        center, fixed_radius = self._to_fixed_point(x, y), round(radius * self.density * 2**_FRACTIONAL_BITS)
        cv2.circle(self.pixels, center, fixed_radius, _to_opaque_rgba(color), -1, cv2.LINE_AA, _FRACTIONAL_BITS)

    def draw_line(self, x0: float, y0: float, x1: float, y1: float, width: float, color: Color) -> None:
        thickness = max(round(width * self.density), 1)
        start, end = self._to_fixed_point(x0, y0), self._to_fixed_point(x1, y1)
        cv2.line(self.pixels, start, end, _to_opaque_rgba(color), thickness, cv2.LINE_AA, _FRACTIONAL_BITS)

    def draw_polygon(self, corners: Sequence[tuple[float, float]], color: Color) -> None:
        vertices = np.array([self._to_fixed_point(x, y) for x, y in corners], np.int32)
        cv2.fillPoly(self.pixels, [vertices], _to_opaque_rgba(color), cv2.LINE_AA, _FRACTIONAL_BITS)

    def draw_text(self, x: float, y: float, height: float, text: str, color: Color) -> None:
        """Draw `text` centered on `x` with its baseline at `y`. The background must already be opaque."""
        font = cv2.FONT_HERSHEY_DUPLEX
        scale = cv2.getFontScaleFromHeight(font, round(height * self.density))
        (width, _), _ = cv2.getTextSize(text, font, scale, 1)
        origin = (round(x * self.density - width / 2), round((self.height - y) * self.density))
        cv2.putText(self.pixels, text, origin, font, scale, _to_opaque_rgba(color), 1, cv2.LINE_AA)
        text_rows = self.pixels[max(origin[1] - 2 * round(height * self.density), 0) : origin[1] + 5]
        text_rows[:, max(origin[0] - 2, 0) : origin[0] + width + 2, 3] = 255  # putText overwrites alpha

    def draw_dots(self, positions: Array, radius: float, colors: Array) -> None:
        """Draw small circles at `positions` without anti-aliasing, much faster than `draw_circle` for each."""
        centers = ((positions - (0, self.height)) * (self.density, -self.density)).astype(int).tolist()
        for center, color in zip(centers, colors.tolist(), strict=True):
            cv2.circle(self.pixels, center, max(round(radius * self.density), 1), (*color, 255), -1)

    def apply_noise(self, rng: Rng, amplitude: float) -> None:
        noise = generate_fractal_noise(rng, self.size, 2 * self.density, 3, 0.85)
        self.pixels = apply_pixel_gain(self.pixels, 1 + amplitude * noise)

    def _to_fixed_point(self, x: float, y: float) -> tuple[int, int]:
        column, row = x * self.density - 0.5, (self.height - y) * self.density - 0.5
        return round(column * 2**_FRACTIONAL_BITS), round(row * 2**_FRACTIONAL_BITS)

    def _to_pixel_bounds(self, x: float, y: float, width: float, height: float) -> list[int]:
        edges = (x, self.height - y - height, x + width, self.height - y)
        return [max(round(edge * self.density), 0) for edge in edges]


def _to_opaque_rgba(color: Color) -> tuple[float, ...]:
    return float(color[0]), float(color[1]), float(color[2]), 255.0


class TexturedQuad(Record, eq=False):
    texture: Image  # premultiplied RGBA, with baked lighting
    origin: Array  # top-left corner
    top_edge: Array  # vector from `origin` to the top-right corner
    left_edge: Array  # vector from `origin` to the bottom-left corner

    @property
    def corners(self) -> Array:
        """Corner positions, shape (4, 3), clockwise from the top left in the front view."""
        edges = np.array([self.top_edge, self.left_edge])
        corners: Array = self.origin + np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) @ edges
        return corners


def create_quad(
    canvas: TextureCanvas, bottom_left: Array, width_vector: Array, height_vector: Array, is_lit: bool = True
) -> TexturedQuad:
    """Return `canvas` as a quad at `bottom_left` with the given edge vectors, with lighting and haze baked in."""
    sun_weight = np.clip(1.8 * normalize_rays(np.cross(width_vector, height_vector)) @ SUN_DIRECTION, 0, 1)
    light_gain = _SKYLIGHT_GAIN + sun_weight * (_SUNLIGHT_GAIN - _SKYLIGHT_GAIN) if is_lit else np.ones(3)
    transmittance = math.exp(-float(np.linalg.norm(bottom_left)) / 700)
    color_matrix = np.diag([*(light_gain * transmittance), 1])
    color_matrix[:3, 3] = HAZE_COLOR / 255 * (1 - transmittance)
    return TexturedQuad(
        cv2.transform(canvas.pixels, color_matrix), bottom_left + height_vector, width_vector, -height_vector
    )


def create_billboard(canvas: TextureCanvas, base_center: Array) -> TexturedQuad:
    """Return `canvas` as a vertical quad at `base_center` that faces the origin."""
    azimuth = math.atan2(base_center[0], base_center[2])
    width_vector = np.array([math.cos(azimuth), 0, -math.sin(azimuth)]) * canvas.width
    return create_quad(canvas, base_center - width_vector / 2, width_vector, UP * canvas.height, is_lit=False)
