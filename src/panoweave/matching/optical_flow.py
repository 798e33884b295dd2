"""Dense tie points, including on edges, from optical flow between two nearly aligned photos."""

import math
from typing import Any

import cv2
import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.camera import Camera
from panoweave.geometry.types import Array, Image
from panoweave.imaging.correlation import compute_ncc
from panoweave.imaging.grid import build_coordinate_map, compute_node_points
from panoweave.imaging.raster import Raster
from panoweave.imaging.resampling import remap_image
from panoweave.inputs.preview import get_preview
from panoweave.model.matches import EMPTY_TIE_POINTS, TiePoints
from panoweave.model.photo import Photo
from panoweave.runtime.executor import remote_task

MAX_FLOW_PIXEL_COUNT = 0.3e6
PATCH_SIZE = 12
POINT_SPACING = 8  # in pixels
NCC_WINDOW_SIZE = 9  # in pixels
MIN_NCC = 0.82
NOISE_VARIANCE = 20.0  # in gray levels²; lowers the NCC of textureless patches
_NODE_SPACING = 16


@remote_task
def match_by_optical_flow(photo_a: Photo, photo_b: Photo, camera_a: Camera, camera_b: Camera) -> TiePoints:
    """Return tie points on a regular grid over the overlap that `camera_a` and `camera_b` predict."""
    (raster_a, valid_a), (raster_b, valid_b) = _load_flow_image(photo_a), _load_flow_image(photo_b)
    bounds = Box.from_size(raster_a.size)
    node_rays = camera_a.unproject_points(raster_a.to_photo(compute_node_points(bounds, _NODE_SPACING)))
    coordinate_map = build_coordinate_map(raster_b.from_photo(camera_b.project_rays(node_rays)), bounds, _NODE_SPACING)
    overlap: Array = remap_image(valid_b, coordinate_map, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT) & valid_a
    box = Box.from_mask(overlap)
    if min(box.size) < 4 * PATCH_SIZE:
        return EMPTY_TIE_POINTS
    image_a, coordinate_map, overlap = (
        array[box.slices].copy() for array in (raster_a.pixels, coordinate_map, overlap)
    )
    warped_b = remap_image(raster_b.pixels, coordinate_map, border_mode=cv2.BORDER_CONSTANT)
    warped_b = _match_intensity(image_a, warped_b, overlap)

    grid_axes = (np.arange(POINT_SPACING // 2, side, POINT_SPACING) for side in box.size)
    points = np.stack(np.meshgrid(*grid_axes), -1).reshape(-1, 2)
    tracked = points + compute_flow(image_a, warped_b, PATCH_SIZE, POINT_SPACING)[points[:, 1], points[:, 0]]
    eroded_overlap = Raster(cv2.erode(overlap, np.ones((NCC_WINDOW_SIZE, NCC_WINDOW_SIZE), np.uint8), borderValue=0))
    valid = (eroded_overlap.sample_points(np.array([points, tracked])) == 255).all(0)
    valid &= _compute_patch_ncc(image_a, warped_b, points, tracked) > MIN_NCC
    points_b = Raster(coordinate_map).sample_points(tracked[None])[0].astype(float)
    return TiePoints(raster_a.to_photo(points + box[:2]), raster_b.to_photo(points_b))[valid]


def _load_flow_image(photo: Photo) -> tuple[Raster, Array]:
    """Return the downscaled grayscale photo and its mask, which is 255 at valid pixels."""
    preview = get_preview(photo)
    gray = preview.gray.resize_to_scale(
        min(preview.gray.scale, math.sqrt(MAX_FLOW_PIXEL_COUNT / math.prod(photo.size)))
    )
    if valid_mask := preview.valid_mask:
        return gray, cv2.resize(valid_mask.pixels, gray.size, interpolation=cv2.INTER_NEAREST)
    return gray, np.full_like(gray.pixels, 255)


def _match_intensity(reference: Image, image: Image, overlap: Array) -> Image:
    """Return `image` with the mean and contrast of `reference`.

    Pixels outside `overlap` are copied from `reference`, so that the boundary does not bias the flow.
    """
    target_mean, target_sigma = np.ravel(cv2.meanStdDev(reference, mask=overlap))
    source_mean, source_sigma = np.ravel(cv2.meanStdDev(image, mask=overlap))
    levels = (np.arange(256) - source_mean) * target_sigma / (source_sigma + 1e-6) + target_mean
    return np.where(overlap, cv2.LUT(image, levels.round().clip(0, 255).astype(np.uint8)), reference)


def compute_flow(image_a: Image, image_b: Image, patch_size: int, patch_stride: int, finest_level: int = 0) -> Array:
    """Return the dense inverse search flow (Kroeger et al.), unrefined because the mesh regularizes it."""
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    flow_estimator.setFinestScale(finest_level)
    flow_estimator.setGradientDescentIterations(6)
    flow_estimator.setPatchSize(patch_size)
    flow_estimator.setPatchStride(patch_stride)
    flow_estimator.setVariationalRefinementIterations(0)
    no_initial_flow: Any = None
    return flow_estimator.calc(image_a, image_b, no_initial_flow)


def _compute_patch_ncc(image_a: Image, image_b: Image, points_a: Array, points_b: Array) -> Array:
    offsets = np.stack(np.divmod(np.arange(NCC_WINDOW_SIZE**2), NCC_WINDOW_SIZE), 1) - NCC_WINDOW_SIZE // 2
    patches_a = Raster(image_a).sample_points(points_a[:, None] + offsets)
    patches_b = Raster(image_b).sample_points(points_b[:, None] + offsets)
    return compute_ncc(patches_a, patches_b, per_row=True, noise_variance=NOISE_VARIANCE)
