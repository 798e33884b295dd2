"""Carries positions that the user chose over to another canvas or another alignment of the same photos."""

from typing import Self

import numpy as np
from msgspec.structs import replace

from panoweave.geometry.box import Box
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array, Rays
from panoweave.model.alignment import Alignment
from panoweave.record import Record
from panoweave.web.editing.identifiers import compute_photo_id

MIN_CROP_SIZE = 8  # pixels
MAX_SIDE_RATIO = 2  # by which a crop's share of a canvas side may change before the crop stops following its content


class CropRegion(Record, eq=False):
    """A manual crop that is independent of the canvas. Both arrays are ordered left, top, right, bottom."""

    edge_rays: Rays  # (4, 3) world rays of the middle pixel of each edge
    fractions: Array  # (4,) edges as fractions of the uncropped canvas

    @classmethod
    def from_canvas(cls, cropped: Canvas, uncropped: Canvas) -> Self:
        right, bottom = np.array(cropped.size) - 1
        x, y = np.array([[0, right / 2, right, right / 2], [bottom / 2, 0, bottom / 2, bottom]])
        return cls(cropped.unproject_pixels(x, y), locate_canvas(cropped, uncropped) / np.tile(uncropped.size, 2))

    def scale_to_canvas(self, uncropped: Canvas) -> Box:
        """Return the box that covers the same fractions of `uncropped`."""
        return _round_box(self.fractions * np.tile(uncropped.size, 2), uncropped)

    def project_to_canvas(self, uncropped: Canvas) -> Box:
        """Return the box of `uncropped` with the same content, or else with the same fractions.

        The content has no such box if it crosses the wrap boundary or surrounds a pole.
        """
        size, scaled_box = np.array(uncropped.size), self.scale_to_canvas(uncropped)
        edges = uncropped.project_rays(self.edge_rays)[range(4), [0, 1, 0, 1]] + (0, 0, 1, 1)
        is_full_span = np.tile(self.fractions[2:] - self.fractions[:2] >= 1, 2)
        edges = np.where(is_full_span, scaled_box, edges)
        visible_sides = edges[2:].clip(0, size) - edges[:2].clip(0, size)
        is_plausible = (visible_sides * MAX_SIDE_RATIO >= scaled_box.size).all()
        return _round_box(edges, uncropped) if is_plausible else scaled_box


def locate_canvas(cropped: Canvas, uncropped: Canvas) -> Array:
    """Return the (left, top, right, bottom) edges of `cropped` in pixels of `uncropped`, which has the same view."""
    corners = np.array([(0, 0), cropped.size]) - 0.5
    return np.ravel((corners - cropped.center) * uncropped.focal / cropped.focal + uncropped.center + 0.5)


def transfer_rays(rays: Rays, source: Alignment, target: Alignment) -> Rays:
    """Return the world rays of `target` that show the same photo content as the `rays` of `source`.

    Each ray is transferred through the shared photo in which it is most central, or else left unchanged.
    """
    transferred, distances = rays.copy(), np.full(len(rays), np.inf)
    for source_camera, target_camera in _list_shared_cameras(source, target):
        points = source_camera.project_rays(rays)
        point_distances = np.linalg.norm(points - source_camera.lens.principal_point, axis=1)
        if (is_closer := point_distances < distances).any():
            transferred[is_closer] = target_camera.unproject_points(points[is_closer])
            distances[is_closer] = point_distances[is_closer]
    return transferred


def adopt_world_frame(alignment: Alignment, anchor: Alignment) -> Alignment:
    """Return `alignment` in the world frame of `anchor`, if they share a photo and the motion model."""
    if alignment.motion != anchor.motion or not (shared_cameras := _list_shared_cameras(anchor, alignment)):
        return alignment
    anchor_camera, camera = shared_cameras[len(shared_cameras) // 2]
    anchor_from_world = anchor_camera.world_from_camera @ camera.camera_from_world
    return replace(
        alignment,
        cameras=[camera.transform_pose(anchor_from_world) for camera in alignment.cameras],
        warnings=tuple(
            replace(warning, ray=tuple((anchor_from_world @ warning.ray).tolist())) for warning in alignment.warnings
        ),
    )


def _list_shared_cameras(a: Alignment, b: Alignment) -> list[tuple[Camera, Camera]]:
    cameras_a, cameras_b = (
        dict(zip(map(compute_photo_id, alignment.photos), alignment.cameras, strict=True)) for alignment in (a, b)
    )
    return [(camera, cameras_b[photo_id]) for photo_id, camera in cameras_a.items() if photo_id in cameras_b]


def _round_box(edges: Array, canvas: Canvas) -> Box:
    """Return `edges` as a box of at least one pixel within `canvas`."""
    size = np.array(canvas.size)
    lower = edges[:2].round().clip(0, size - 1)
    upper = edges[:2].round() + (edges[2:] - edges[:2]).round()  # a subpixel shift keeps the size
    return Box(*np.concatenate([lower, upper.clip(lower + 1, size)]).astype(int).tolist())
