"""Reprojections in which the wrap boundary of a 360° canvas, or a pole, is an ordinary planar region.

Inpainting works only on planar images. It processes the center of the canvas first and then each
reprojection, whose target region is by then surrounded by valid pixels.
"""

from typing import Protocol

import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array, Size
from panoweave.record import Record

POLAR_FILL_ANGLE = np.radians(45)  # angular radius inpainted around a pole
POLAR_VIEW_ANGLE = np.radians(62)  # angular radius of a polar reprojection
MAX_POLE_DISTANCE = np.radians(20)  # a canvas that ends farther away needs no reprojection


class Reprojection(Protocol):
    """An invertible mapping between an auxiliary image and the canvas."""

    @property
    def size(self) -> Size: ...

    @property
    def target_boxes(self) -> tuple[Box, ...]:
        """The canvas regions that are inpainted in this reprojection."""

    def to_canvas(self, x: Array, y: Array) -> tuple[Array, Array]: ...

    def from_canvas(self, x: Array, y: Array) -> tuple[Array, Array]: ...


class WrapReprojection(Record):
    """The right quarter of the canvas followed by its left quarter."""

    canvas_width: int
    size: Size
    target_boxes: tuple[Box, ...]

    def to_canvas(self, x: Array, y: Array) -> tuple[Array, Array]:
        return (x - self.size[0] // 2) % self.canvas_width, y

    def from_canvas(self, x: Array, y: Array) -> tuple[Array, Array]:
        return (x + self.size[0] // 2) % self.canvas_width, y


class PolarReprojection(Record):
    """An azimuthal equidistant view of one pole of an equirectangular canvas."""

    focal: float
    pole_row: float  # in canvas pixels
    direction: int  # 1 if the canvas is below `pole_row`, -1 if above
    target_boxes: tuple[Box, ...]

    @property
    def radius(self) -> int:
        return int(self.focal * POLAR_VIEW_ANGLE) + 1

    @property
    def size(self) -> Size:
        return 2 * self.radius + 1, 2 * self.radius + 1

    def to_canvas(self, x: Array, y: Array) -> tuple[Array, Array]:
        x, y = self.radius - x, self.radius - y
        return (np.arctan2(y, x) + np.pi) * self.focal - 0.5, self.pole_row + self.direction * np.sqrt(x * x + y * y)

    def from_canvas(self, x: Array, y: Array) -> tuple[Array, Array]:
        angle, distance = (x + 0.5) / self.focal, (y - self.pole_row) * self.direction
        return self.radius + distance * np.cos(angle), self.radius + distance * np.sin(angle)


def plan_reprojections(canvas: Canvas) -> tuple[Box, list[Reprojection]]:
    """Return the central box that is inpainted directly, and the other reprojections in processing order."""
    (width, height), focal = canvas.size, float(canvas.focal)
    top, bottom, reprojections = 0, height, list[Reprojection]()
    if canvas.projection == "equirectangular" and width > np.pi * focal:
        zenith, nadir = (float(canvas.center[1] + sign * focal * np.pi / 2) for sign in (-1, 1))
        if zenith + MAX_POLE_DISTANCE * focal > 0:
            top = min(height, int(zenith + POLAR_FILL_ANGLE * focal))
            reprojections.append(PolarReprojection(focal, zenith, 1, (Box(0, 0, width, top),)))
        if nadir - MAX_POLE_DISTANCE * focal < height:
            bottom = max(0, int(nadir - POLAR_FILL_ANGLE * focal))
            reprojections.append(PolarReprojection(focal, nadir, -1, (Box(0, bottom, width, height),)))
    margin = width // 16 if canvas.wraps_horizontally else 0
    if margin:
        margin_boxes = Box(0, top, margin, bottom), Box(width - margin, top, width, bottom)
        reprojections.insert(0, WrapReprojection(width, (width // 2, height), margin_boxes))
    return Box(margin, top, width - margin, bottom), reprojections
