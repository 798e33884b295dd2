"""Conversion of pointer gestures: brush strokes to mask polygons, and drags to view rotations."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, TypeAlias

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.geometry.box import Box
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.projection import PROJECTIONS
from panoweave.geometry.rotation import build_rotation, compute_yaw_pitch, decompose_rotation, normalize_rays
from panoweave.geometry.types import Array, Matrix, Points, Rays
from panoweave.inputs.masks import MaskPolygon, PolygonKind, PolygonMask, get_mask_polygons
from panoweave.model.photo import Photo, PixelSource

Point: TypeAlias = tuple[float, float]
BrushMode: TypeAlias = Literal["keep", "drop", "erase"]

MIN_ROLL_LEVER = 0.25  # distance of a drag from the center, as a fraction of the half width, from which it rolls

_MASK_COLORS = {"keep": (0, 255, 0), "drop": (0, 0, 0), "erase": (255, 255, 255)}
_POLYGON_KINDS: tuple[PolygonKind, ...] = ("keep", "drop")


def apply_brush_stroke(
    photo: Photo, mode: BrushMode, path: Points, radius: float, preserves_drop: bool = False
) -> tuple[PixelSource, ...]:
    """Return the masks of `photo` with a stroke drawn over its polygons. `path` and `radius` are in photo pixels."""
    raster = PolygonMask(photo.size, get_mask_polygons(photo)).decode_raster(1.0)
    preserved_mask = ~raster.pixels.any(2) if preserves_drop else False
    polyline = raster.from_photo(np.concatenate([path, path[-1:]])).round().astype(np.int32)
    thickness = round(min(max(2 * radius * raster.scale, 2), max(raster.size)))
    cv2.polylines(raster.pixels, [polyline], False, _MASK_COLORS[mode], thickness)
    raster.pixels[preserved_mask] = _MASK_COLORS["drop"]
    polygons = tuple(
        MaskPolygon.from_array(kind, raster.to_photo(vertices).round(2))
        for kind in _POLYGON_KINDS
        for vertices in trace_polygons(cv2.inRange(raster.pixels, _MASK_COLORS[kind], _MASK_COLORS[kind]))
    )
    file_masks = tuple(mask for mask in photo.masks if not isinstance(mask, PolygonMask))
    return (*file_masks, PolygonMask(photo.size, polygons)) if polygons else file_masks


def project_stroke(canvas: Canvas, camera: Camera, path: Points, radius: float) -> tuple[Points, float] | None:
    """Return the `path` and `radius` of a stroke on `canvas` in photo pixels; None if it misses the photo."""
    points, *offset_points = (
        camera.project_rays(canvas.unproject_pixels(*(path + offset).T)) for offset in np.eye(3, 2, -1)
    )
    radii = radius * np.linalg.norm(np.array(offset_points) - points, axis=2).max(0)
    is_near = (np.abs(points - np.array(camera.lens.size) / 2) < np.array(camera.lens.size)).all(1) & (radii > 0)
    is_touching = is_near & ((points > -radii[:, None]) & (points < camera.lens.size + radii[:, None])).all(1)
    return (points[is_near], float(np.median(radii[is_touching]))) if is_touching.any() else None


def trace_polygons(mask: Array) -> Iterator[Points]:
    """Yield the polygons of `mask`. A polygon cannot have holes, so `mask` is split at each hole's top row."""
    contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    holes: Sequence[Array] = [contour for index, contour in enumerate(contours) if hierarchy[0, index, 3] >= 0]
    split_rows = sorted({0, len(mask), *(cv2.boundingRect(hole)[1] + 2 for hole in holes)})
    for top, bottom in pairwise(split_rows):
        for contour in cv2.findContours(mask[top:bottom], cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(0, top))[0]:
            yield np.resize(contour[:, 0], (max(3, len(contour)), 2)).astype(float)


def compute_drag_preview_box(canvas: Canvas) -> Box:
    """Return the region that drag previews show: `canvas` plus a margin, within the projection's limits."""
    max_extent = np.array(PROJECTIONS[canvas.projection].max_extent) * canvas.focal
    projection_box = Box(
        *np.concatenate([canvas.center - max_extent, canvas.center + max_extent]).round().astype(int).tolist()
    )
    padded_box = Box.from_size(canvas.size).add_margin(max(canvas.size) // 8)
    return padded_box if canvas.projection == "rectilinear" else padded_box.intersect_box(projection_box)


def rotate_view_by_drag(canvas: Canvas, start: Point, end: Point, is_roll: bool) -> Canvas:
    """Return `canvas` with its view rotated so that the content at `start` moves to `end`.

    A horizontal drag changes the yaw. A vertical drag near the center, or on a 360° panorama, tilts the horizon at the
    dragged point; elsewhere it rolls the horizon about the center. With `is_roll`, the view only rolls.
    """
    if is_roll:
        start_angle, end_angle = np.angle((np.array([start, end]) - canvas.center) @ (1, 1j), deg=True)
        return _rotate_view(canvas, build_rotation(roll=start_angle - end_angle))
    start_ray, end_ray = _compute_view_rays(canvas, start, end)
    lever = complex(*start_ray[:2])
    is_off_center = abs(start[0] - canvas.center[0]) > MIN_ROLL_LEVER * canvas.size[0] / 2
    new_from_old = np.eye(3)
    if is_off_center and start_ray[2] > 0 and abs(end_ray[1]) < abs(lever) and not canvas.wraps_horizontally:
        rolled_lever = complex(np.copysign(np.sqrt(abs(lever) ** 2 - end_ray[1] ** 2), lever.real), end_ray[1])
        new_from_old = build_rotation(roll=float(np.angle(rolled_lever / lever, deg=True)))
    start_yaw_pitch, end_yaw_pitch = compute_yaw_pitch(np.array([new_from_old @ start_ray, end_ray])).T
    return _rotate_view(canvas, new_from_old.T @ build_rotation(*start_yaw_pitch) @ build_rotation(*end_yaw_pitch).T)


def straighten_view(canvas: Canvas, start: Point, end: Point) -> Canvas:
    """Return `canvas` rolled so that the line from `start` to `end` is horizontal or vertical, whichever is closer.

    A line far to the side is rolled about its own direction, because the view axis would barely change its slope.
    """
    rays = _compute_view_rays(canvas, start, end)
    line_yaw = float(compute_yaw_pitch(rays.sum(0))[0])
    view_from_pivot = build_rotation(line_yaw if abs(line_yaw) > 45 else 0)
    pivot_rays, rolls = rays @ view_from_pivot, np.linspace(-50, 50, 10001)
    levers = np.exp(-1j * np.radians(rolls))[:, None] * (pivot_rays[:, :2] @ (1, 1j))
    rolled_rays = np.stack(np.broadcast_arrays(levers.real, levers.imag, pivot_rays[:, 2]), -1) @ view_from_pivot.T
    points = replace(canvas, view=(0.0, 0.0, 0.0), boundary_warp=None).project_rays(rolled_rays)
    axis = int(abs(end[0] - start[0]) > abs(end[1] - start[1]))
    roll = rolls[np.nanargmin(np.abs(points[:, 0, axis] - points[:, 1, axis]))]
    return _rotate_view(canvas, view_from_pivot @ build_rotation(roll=roll) @ view_from_pivot.T)


def _compute_view_rays(canvas: Canvas, start: Point, end: Point) -> Rays:
    rays = normalize_rays(replace(canvas, view=(0.0, 0.0, 0.0)).unproject_pixels(*np.array([start, end]).T))
    if not np.isfinite(rays).all():
        raise PanoweaveError("The drag must start and end inside the image.")
    return rays


def _rotate_view(canvas: Canvas, old_from_new: Matrix) -> Canvas:
    angles = decompose_rotation(canvas.world_from_view @ old_from_new)
    yaw, pitch, roll = (round(angle, 2) + 0.0 for angle in angles)  # adding 0.0 turns -0.0 into 0.0
    return replace(canvas, view=(yaw, pitch, roll))
