"""Detection of long line segments, which a mesh warp must keep straight."""

import math

import cv2
import numpy as np

from panoweave.geometry.types import Array
from panoweave.inputs.preview import compute_pyramid_scale, get_preview
from panoweave.model.photo import Photo
from panoweave.runtime.cache import CacheKey, get_pixel_cache
from panoweave.runtime.executor import remote_task

MAX_DETECTION_PIXEL_COUNT = 36_000  # enough for long segments, and LSD is slow
MIN_SEGMENT_LENGTH = 0.04  # fraction of the diagonal; no mesh bends shorter segments
MAX_SEGMENT_COUNT = 48
_SEGMENTS_KEY = CacheKey[Array]("line_segments")


@remote_task
def detect_line_segments(photo: Photo) -> Array:
    """Return LSD segments (von Gioi et al.), shape (n, 2, 2), in full-resolution photo pixels, longest first."""
    return get_pixel_cache().get_or_create(photo, _SEGMENTS_KEY, lambda: _detect_segments(photo))


def _detect_segments(photo: Photo) -> Array:
    gray = get_preview(photo).gray
    gray = gray.resize_to_scale(min(gray.scale, compute_pyramid_scale(photo.size, 2 * MAX_DETECTION_PIXEL_COUNT)))
    raster = gray.resize_to_scale(gray.scale * min(1, math.sqrt(MAX_DETECTION_PIXEL_COUNT / gray.pixels.size)))
    segments = cv2.createLineSegmentDetector(cv2.LSD_REFINE_NONE, 1.0, quant=5.0, n_bins=32).detect(raster.pixels)[0]
    endpoints = raster.to_photo(np.empty((0, 2, 2)) if segments is None else segments.reshape(-1, 2, 2).astype(float))
    lengths = np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1) / math.hypot(*photo.size)
    segment_count = min(MAX_SEGMENT_COUNT, np.count_nonzero(lengths > MIN_SEGMENT_LENGTH))
    return endpoints[np.argsort(-lengths, kind="stable")[:segment_count]]
