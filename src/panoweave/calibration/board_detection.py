"""Detection of calibration targets: chessboards and ArUco markers."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import cv2
import numpy as np

from panoweave.errors import UsageError
from panoweave.geometry.types import Image, Points, Size
from panoweave.imaging.raster import Raster, convert_pixels, convert_to_gray
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.preview import compute_pyramid_scale
from panoweave.model.photo import Photo
from panoweave.runtime.executor import Executor, remote_task

logger = logging.getLogger(__name__)

MarkerCorners: TypeAlias = dict[int, Points]  # by id: (4, 2), clockwise from the marker's top left

# Each dictionary includes the smaller dictionaries of its family.
ARUCO_DICTIONARIES = (
    "4x4_1000",
    "5x5_1000",
    "6x6_1000",
    "7x7_1000",
    "aruco_original",
    "apriltag_36h11",
    "aruco_mip_36h12",
)

_DETECTION_PIXEL_COUNT = 2.5e6
_MIN_CORNER_COUNT = 12


def read_board_image(photo: Photo) -> Raster:
    """Return `photo` as full-resolution 8-bit grayscale."""
    raster = photo.read_raster()
    gray = convert_to_gray(raster.pixels)
    if gray.dtype != np.uint8:
        gray = convert_pixels(gray.astype(np.float32) / max(float(gray.max()), 1e-20), np.uint8, 1)
    return raster.replace_pixels(gray)


def detect_chessboard(image: Raster, pattern_size: Size | None = None) -> Points | None:
    """Return the inner corners, shape (row_count, column_count, 2), or None if there is no chessboard.

    If `pattern_size` is None, it is detected too.
    """
    downscaled = image.resize_to_scale(compute_pyramid_scale(image.size, _DETECTION_PIXEL_COUNT))
    flags = cv2.CALIB_CB_EXHAUSTIVE | (0 if pattern_size else cv2.CALIB_CB_LARGER)
    is_found, points, corner_metadata = cv2.findChessboardCornersSBWithMeta(
        downscaled.pixels, pattern_size or (3, 3), flags
    )
    if not is_found or (not pattern_size and corner_metadata.size < _MIN_CORNER_COUNT):
        return None
    corner_grid = downscaled.to_photo(points.reshape(*corner_metadata.shape, 2).astype(float))
    if downscaled is image:
        return corner_grid
    spacing = min(np.linalg.norm(np.diff(corner_grid, axis=axis), axis=2).min() for axis in (0, 1))
    return _refine_corners(image.pixels, corner_grid, int(min(spacing / 3, 6 / downscaled.scale)))


def detect_markers(image: Raster, dictionary: str) -> MarkerCorners:
    """Return the corners of each ArUco marker. An id detected more than once is ambiguous and is omitted."""
    downscaled = image.resize_to_scale(compute_pyramid_scale(image.size, 2 * _DETECTION_PIXEL_COUNT))
    settings = cv2.aruco.DetectorParameters()
    settings.minMarkerPerimeterRate = 0.015
    settings.minMarkerDistanceRate = 0.05  # else a narrow white margin suppresses its marker
    detector = cv2.aruco.ArucoDetector(_get_dictionary(dictionary), settings)
    quads, detected_ids, _ = detector.detectMarkers(downscaled.pixels)
    ids = [] if detected_ids is None else [int(marker_id) for marker_id in np.ravel(detected_ids)]
    markers = {}
    for marker_id, quad in zip(ids, quads, strict=True):
        if ids.count(marker_id) == 1:
            corners = downscaled.to_photo(quad.reshape(4, 2).astype(float))
            min_side_length = np.linalg.norm(corners - np.roll(corners, 1, 0), axis=1).min()
            window_radius = int(min(min_side_length / 10, 6 / downscaled.scale))
            markers[marker_id] = _refine_corners(image.pixels, corners, window_radius)
    return dict(sorted(markers.items()))


def detect_common_dictionary(
    photos: Sequence[Photo], executor: Executor, sample_count: int, min_marker_count: int = 1
) -> str | None:
    """Return the most common ArUco dictionary in `sample_count` evenly spaced photos, or None.

    A photo votes only if it shows at least `min_marker_count` markers.
    """
    sampled_photos = photos[:: -(-len(photos) // sample_count)]
    dictionaries = executor.map_tasks(_detect_dictionary, [(photo, min_marker_count) for photo in sampled_photos])
    votes = Counter(filter(None, dictionaries))
    logger.debug("ArUco dictionary: votes=%s", dict(votes))
    return max(votes, key=votes.__getitem__, default=None)


@remote_task
def _detect_dictionary(photo: Photo, min_marker_count: int) -> str | None:
    try:
        image = read_board_image(photo)
    except DecodeError:
        return None
    marker_counts = {name: len(detect_markers(image, name)) for name in ARUCO_DICTIONARIES}
    best_name = max(marker_counts, key=marker_counts.__getitem__)
    return best_name if marker_counts[best_name] >= min_marker_count else None


def _get_dictionary(name: str) -> cv2.aruco.Dictionary:
    dictionary_id = getattr(cv2.aruco, f"DICT_{name.upper().removeprefix('DICT_')}", None)
    if dictionary_id is None:
        raise UsageError(f"Unknown ArUco dictionary {name!r}. Use a name such as {', '.join(ARUCO_DICTIONARIES)}.")
    return cv2.aruco.getPredefinedDictionary(dictionary_id)


def _refine_corners(gray: Image, corners: Points, window_radius: int) -> Points:
    initial = np.clip(corners, 0, np.array(gray.shape[::-1]) - 1).astype(np.float32).reshape(-1, 1, 2)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 40, 0.01)
    refined = cv2.cornerSubPix(gray, initial, (max(window_radius, 2),) * 2, (-1, -1), criteria)
    return refined.reshape(corners.shape).astype(float)
