"""Rectification of a rectangle that is selected in one photo or across a panorama."""

import numpy as np
from msgspec.structs import replace

from panoweave.alignment.overlap import is_in_view
from panoweave.calibration.rectification import compute_rectification
from panoweave.composite.canvas.selection import compute_native_focal
from panoweave.errors import PanoweaveError
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import build_rotation, compute_yaw_pitch, normalize_rays
from panoweave.geometry.types import Array, Rays
from panoweave.model.alignment import Alignment
from panoweave.record import Record

MIN_CORNER_COSINE = 0.15  # of the angle between a corner and the rectangle's center
_SAMPLE_COUNT = 24  # per side of the rectangle, to find the photos that show it


class Rectification(Record, eq=False):
    """Four corners, clockwise from the top left, and the canvas that shows their rectangle fronto-parallel."""

    corners: Array  # (4, 2) photo pixels, or (4, 3) world rays of the source panorama
    canvas: Canvas
    source_id: int | None = None  # of the panorama item; None for a single photo


def rectify_panorama(source: Alignment, corner_rays: Rays) -> tuple[Alignment, Canvas]:
    """Like `compute_rectification`, for a virtual pinhole photo of `source` that is centered on the rectangle."""
    corner_rays = normalize_rays(corner_rays)
    world_from_view = build_rotation(*compute_yaw_pitch(corner_rays.sum(0)))
    view_rays = corner_rays @ world_from_view
    if not (view_rays[:, 2] > MIN_CORNER_COSINE).all():
        raise PanoweaveError("The corners are too far apart for one flat surface. Select a smaller rectangle.")
    focal = compute_native_focal(source.cameras[0], source.is_planar)
    width, height = np.ceil(2 * focal * np.abs(view_rays[:, :2] / view_rays[:, 2:]).max(0) + 2).astype(int).tolist()
    lens = Lens((width, height), focal)
    virtual_photo = replace(source.photos[0], size=lens.size)
    virtual, canvas = compute_rectification(virtual_photo, lens.project_rays(view_rays), lens)
    plane_from_world = virtual.cameras[0].world_from_camera @ world_from_view.T
    cameras = [camera.transform_pose(plane_from_world) for camera in source.cameras]

    x, y = (np.linspace(0, side - 1, _SAMPLE_COUNT) for side in canvas.size)
    sample_rays = canvas.unproject_pixels(x, y[:, None]).reshape(-1, 3)
    indices = [index for index, camera in enumerate(cameras) if is_in_view(camera, sample_rays).any()]
    if not indices:
        raise PanoweaveError("No photo shows the rectangle. Move its corners onto the image.")
    brackets = tuple(tuple(map(indices.index, bracket)) for bracket in source.brackets if set(bracket) <= set(indices))
    photos = [source.photos[index] for index in indices]
    return Alignment(photos, [cameras[index] for index in indices], "homography", brackets=brackets), canvas
