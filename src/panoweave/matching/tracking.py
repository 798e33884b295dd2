"""Subpixel tie points from Lucas–Kanade tracking between two approximately aligned photos."""

from collections.abc import Callable
from typing import TypeAlias

import cv2
import numpy as np

from panoweave.features.corners import detect_corner_features, find_corners
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image, Points
from panoweave.imaging.correlation import compute_ncc
from panoweave.imaging.grid import build_coordinate_map, compute_node_points
from panoweave.imaging.raster import Raster
from panoweave.imaging.resampling import remap_image
from panoweave.inputs.preview import get_preview, is_masked
from panoweave.matching.descriptors import match_descriptors
from panoweave.model.matches import EMPTY_TIE_POINTS, TiePoints
from panoweave.model.photo import Photo
from panoweave.numerics.neighbors import compute_motion_consistency_mask, find_nearest_neighbors
from panoweave.record import Record
from panoweave.runtime.cache import CacheKey, get_pixel_cache

PointMapping: TypeAlias = Callable[[Points], Points]

BORDER_MARGIN = 6  # in preview pixels; no keypoint is tracked within it
KEYPOINT_SPACING = 1 / 40  # fraction of the square root of the photo area
LK_WINDOW_SIZE = 16  # OpenCV processes 8 pixels at a time, so nearby odd sizes are slower
MIN_NCC = 0.7
_NODE_SPACING = 16
_LK_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.02)
_PATCH_OFFSETS = (np.arange(-4.5, 5) + 1j * np.arange(-4.5, 5)[:, None]).ravel().astype(np.complex64)


class TrackingImage(Record, eq=False):
    """A high-pass, contrast-normalized (thus exposure-invariant) image and the keypoints to track in it."""

    raster: Raster
    keypoints: Points  # in `raster` pixels; any prefix is evenly distributed

    @property
    def nbytes(self) -> int:
        return self.raster.nbytes + self.keypoints.nbytes


_TRACKING_IMAGE_KEY = CacheKey[TrackingImage]("tracking_image", transient=True)
_KEYPOINTS_KEY = CacheKey[Points]("keypoints")  # outlives the image, which a large job builds several times


def get_tracking_image(photo: Photo) -> TrackingImage:
    """Return the cached tracking image of `photo`."""
    return get_pixel_cache().get_or_create(photo, _TRACKING_IMAGE_KEY, lambda: _build_tracking_image(photo))


def _build_tracking_image(photo: Photo) -> TrackingImage:
    gray = get_preview(photo).gray
    smoothed = cv2.GaussianBlur(gray.pixels, (3, 3), 0)
    detail = cv2.subtract(smoothed, cv2.blur(smoothed, (25, 25)), dtype=cv2.CV_16S)
    contrast = cv2.convertScaleAbs(cv2.blur(cv2.convertScaleAbs(detail, alpha=4), (25, 25)), beta=8)
    normalized = cv2.divide(detail, contrast, scale=4 * 32, dtype=cv2.CV_16S)
    pixels = cv2.addWeighted(normalized, 1, normalized, 0, 128, dtype=cv2.CV_8U)
    keypoints = get_pixel_cache().get_or_create(photo, _KEYPOINTS_KEY, lambda: _find_keypoints(photo, smoothed))
    return TrackingImage(gray.replace_pixels(pixels), keypoints)


def _find_keypoints(photo: Photo, smoothed: Array) -> Points:
    preview = get_preview(photo)
    gray = preview.gray
    downscaled = gray.replace_pixels(smoothed).resize_to_scale(gray.scale / (2 if smoothed.size > 200_000 else 1))
    mask = None
    if valid_mask := preview.valid_mask:
        mask = cv2.erode(cv2.resize(valid_mask.pixels, downscaled.size), np.ones((9, 9), np.uint8)) // 255
    corners, _ = find_corners(downscaled.pixels, mask, 4000, sensitivity=1.0)
    points = gray.from_photo(downscaled.to_photo(corners)).round()
    spacing = KEYPOINT_SPACING * np.sqrt(smoothed.size)
    return _distribute_keypoints(points[_is_inside_margin(points, gray)], spacing)


def _is_inside_margin(points: Points, raster: Raster) -> Array:
    return np.asarray(((points > BORDER_MARGIN) & (points < np.array(raster.size) - BORDER_MARGIN)).all(1))


def _distribute_keypoints(keypoints: Points, spacing: float) -> Points:
    """Keep the strongest keypoint per grid cell, ordered so that those of coarser grids come first."""
    rank = np.zeros(len(keypoints), int)
    for level in range(4):
        rank[np.unique(keypoints // (spacing * 1.6**level) @ (1, 4096), return_index=True)[1]] = level + 1
    return keypoints[np.argsort(-rank, kind="stable")[: np.count_nonzero(rank)]]


def choose_tracked_point_count(photo_count: int) -> int:
    """Return the keypoint count per overlap: fewer in a large set, where each photo has many overlaps."""
    return min(300, max(60 if photo_count > 300 else 130, 4000 // photo_count))


def track_points(
    photo_a: Photo,
    photo_b: Photo,
    b_from_a: PointMapping,
    a_from_b: PointMapping,
    initial_guess: TiePoints | None,
    max_point_count: int,
) -> tuple[TiePoints, int]:
    """Track keypoints by Lucas–Kanade between `photo_a` and `photo_b` warped onto it.

    `initial_guess` corrects the mapping locally. Return the tie points and the number of keypoints
    attempted, which is at most `max_point_count`.
    """
    tracking_a, raster_b = get_tracking_image(photo_a), get_tracking_image(photo_b).raster

    def map_to_b(points: Points) -> Points:
        return raster_b.from_photo(b_from_a(tracking_a.raster.to_photo(points)))

    flow = np.zeros_like(tracking_a.keypoints)
    if initial_guess:
        guess_a = tracking_a.raster.from_photo(initial_guess.points_a)
        guess_b = tracking_a.raster.from_photo(a_from_b(initial_guess.points_b))
        finite = np.isfinite(guess_b[:, 0])
        if finite.sum() >= 3:
            neighbor_indices = find_nearest_neighbors(tracking_a.keypoints, guess_a[finite], 3)
            flow = np.sort((guess_b - guess_a)[finite][neighbor_indices], axis=1)[:, 1]  # the median
    predicted = map_to_b(tracking_a.keypoints + flow)
    visible = _is_inside_margin(predicted, raster_b)
    if is_masked(photo_b) and (valid_mask := get_preview(photo_b).valid_mask):
        visible &= valid_mask.sample_points(raster_b.to_photo(predicted)[None])[0] == 255
    selected = np.flatnonzero(visible)[:max_point_count]
    if len(selected) < 4:
        return EMPTY_TIE_POINTS, 0
    keypoints, flow = tracking_a.keypoints[selected], flow[selected]

    endpoints = np.concatenate([keypoints, keypoints + flow])
    box = Box(*map(int, endpoints.min(0)), *map(int, endpoints.max(0)))
    box = box.add_margin(LK_WINDOW_SIZE).intersect_box(Box.from_size(tracking_a.raster.size))
    warped, coordinate_map = _warp_raster(raster_b, map_to_b, box)
    origin = np.array(box[:2])
    image_a = tracking_a.raster.pixels[box.slices]
    tracked, valid = _run_lucas_kanade(image_a, warped, keypoints - origin, flow, 1 if initial_guess else 2)
    keypoints, tracked = keypoints[valid], tracked[valid]
    consistent = compute_motion_consistency_mask(keypoints, tracked + origin - keypoints, tolerance=1.0)
    if not consistent.any():
        return EMPTY_TIE_POINTS, len(selected)
    # Sampling the map that produced `warped` cancels the interpolation error of that map.
    points_b = Raster(coordinate_map).sample_points(tracked[None, consistent])[0].astype(float)
    return TiePoints(tracking_a.raster.to_photo(keypoints[consistent]), raster_b.to_photo(points_b)), len(selected)


def match_warped_features(photo_a: Photo, photo_b: Photo, b_from_a: PointMapping) -> TiePoints:
    """Match features of `photo_a` and `photo_b` warped onto it, for parallax beyond the tracking range."""
    raster_a, raster_b = get_tracking_image(photo_a).raster, get_tracking_image(photo_b).raster

    def map_to_b(points: Points) -> Points:
        return raster_b.from_photo(b_from_a(raster_a.to_photo(points)))

    warped, coordinate_map = _warp_raster(raster_b, map_to_b, Box.from_size(raster_a.size))
    overlap = cv2.inRange(coordinate_map, np.zeros(2), np.array(raster_b.size, float))
    box = Box.from_mask(overlap).add_margin(4 * LK_WINDOW_SIZE).intersect_box(Box.from_size(raster_a.size))
    features_a = detect_corner_features(raster_a.pixels[box.slices], None, max_count=600, sensitivity=1)
    features_b = detect_corner_features(warped[box.slices], overlap[box.slices], max_count=600, sensitivity=1)
    matches = match_descriptors(features_a, features_b, (box.size, box.size), ratio_threshold=0.85)
    flow = matches.target - matches.source
    matches = matches[compute_motion_consistency_mask(matches.source, flow, tolerance=2.0, max_gradient=0.25)]
    return TiePoints(raster_a.to_photo(matches.source + box[:2]), b_from_a(raster_a.to_photo(matches.target + box[:2])))


def _warp_raster(raster: Raster, mapping: PointMapping, box: Box) -> tuple[Image, Array]:
    coordinate_map = build_coordinate_map(mapping(compute_node_points(box, _NODE_SPACING)), box, _NODE_SPACING)
    return remap_image(raster.pixels, coordinate_map, border_mode=cv2.BORDER_CONSTANT, border_value=128), coordinate_map


def _run_lucas_kanade(
    image_a: Image, image_b: Image, keypoints: Points, flow: Points, max_level: int
) -> tuple[Points, Array]:
    points, guess = keypoints.astype(np.float32, "C"), (keypoints + flow).astype(np.float32, "C")
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(
        image_a,
        image_b,
        points,
        guess,
        winSize=(LK_WINDOW_SIZE, LK_WINDOW_SIZE),
        maxLevel=max_level,
        criteria=_LK_CRITERIA,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW | cv2.OPTFLOW_LK_GET_MIN_EIGENVALS,
    )
    ncc = compute_ncc(_extract_patches(image_a, points), _extract_patches(image_b, tracked), per_row=True)
    return tracked.astype(float), (status[:, 0] == 1) & (ncc > MIN_NCC)


def _extract_patches(image: Image, centers: Points) -> Array:
    coordinate_map = (centers.view(np.complex64) + _PATCH_OFFSETS).view(np.float32).reshape(len(centers), -1, 2)
    return remap_image(image, coordinate_map, border_mode=cv2.BORDER_CONSTANT, border_value=128)
