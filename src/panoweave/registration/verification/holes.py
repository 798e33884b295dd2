"""Detection of the regions that no photo covers although photos surround them."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.alignment.overlap import is_in_view
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.rotation import normalize_rays
from panoweave.model.warning import AlignmentWarning, WarningKind

MIN_CELL_COUNT, CELL_COUNT_PER_PHOTO = 10_000, 300  # of the coverage grid
MAX_NAMED_PHOTO_COUNT = 3


def find_holes(cameras_by_index: Cameras, is_planar: bool) -> list[AlignmentWarning]:
    """Return a warning for each hole, largest first. A gap at a pole is the border of the panorama, not a hole."""
    all_indices, cameras = list(cameras_by_index), [replace(camera, mesh=None) for camera in cameras_by_index.values()]
    if len(cameras) < 3:
        return []
    canvas = _create_coverage_canvas(cameras, is_planar)
    (width, height), axes = canvas.size, np.array([camera.optical_axis for camera in cameras])
    rays = normalize_rays(canvas.unproject_pixels(np.arange(width)[None], np.arange(height)[:, None])).reshape(-1, 3)
    uncovered_indices, uncovered_rays = np.arange(len(rays)), rays.astype(np.float32)
    is_uncovered = np.ones(len(rays), bool)
    for camera, axis in zip(cameras, axes.astype(np.float32), strict=True):
        is_near = uncovered_rays @ axis > math.cos(min(1.05 * camera.max_angle + 1e-3, math.pi))
        indices = uncovered_indices[is_near & is_uncovered]
        is_uncovered[indices] = ~is_in_view(camera, rays[indices])
    # Three copies connect the regions across 360°, and the dilation connects the tip of a narrow notch.
    copy_count = 3 if canvas.wraps_horizontally else 1
    mask = np.tile(is_uncovered.reshape(height, width), copy_count).astype(np.uint8)
    labels = cv2.connectedComponents(cv2.dilate(mask, np.ones((3, 3), np.uint8)))[1]
    depths = cv2.distanceTransform(mask, cv2.DIST_L2, 3)
    outer_labels = {0, *labels[[0, -1]].ravel().tolist(), *labels[:, [0, -1]].ravel().tolist()}
    holes = []
    for label in sorted(set(range(labels.max() + 1)) - outer_labels):
        _, depth, _, (x, y) = cv2.minMaxLoc(depths, (labels == label).astype(np.uint8))
        if x // width == copy_count // 2:
            ray = rays[y * width + x % width]
            photo_indices = tuple(all_indices[row] for row in np.argsort(-axes @ ray)[:MAX_NAMED_PHOTO_COUNT])
            message = "no photo covers the region between these photos"
            holes.append((depth, AlignmentWarning(WarningKind.HOLE, photo_indices, tuple(ray.tolist()), message)))
    return [warning for _, warning in sorted(holes, key=lambda hole: -hole[0])]


def _create_coverage_canvas(cameras: Sequence[Camera], is_planar: bool) -> Canvas:
    """Return a low-resolution canvas that contains the borders of all photos."""
    unit_canvas = Canvas("rectilinear" if is_planar else "equirectangular", 1.0, (0.0, 0.0), (1, 1))
    rays = np.concatenate([camera.unproject_points(camera.lens.sample_border(5)) for camera in cameras])
    points = unit_canvas.project_rays(rays)
    minimum, maximum = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    if not is_planar and maximum[0] - minimum[0] > 1.8 * math.pi:
        minimum[0], maximum[0] = -math.pi, math.pi
    extent = maximum - minimum
    cell_count = max(MIN_CELL_COUNT, CELL_COUNT_PER_PHOTO * min(len(cameras), 300))
    width = math.ceil(math.sqrt(cell_count * extent[0] / extent[1]))
    focal = width / extent[0]
    x, y = -minimum * focal - 0.5
    return Canvas(unit_canvas.projection, focal, (x, y), (width, math.ceil(extent[1] * focal)))
