"""The detector registry, keyed by the value of `--detector`."""

import math

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.features.base import Detector, Features
from panoweave.features.corners import detect_corner_features
from panoweave.features.mops import detect_mops_features
from panoweave.features.opencv import detect_akaze_features, detect_orb_features, detect_sift_features
from panoweave.inputs.preview import get_preview
from panoweave.model.photo import Photo
from panoweave.options import DetectorName
from panoweave.record import Record
from panoweave.runtime.cache import CacheKey, get_pixel_cache
from panoweave.runtime.executor import remote_task

DETECTORS: dict[DetectorName, Detector] = {
    "corners": detect_corner_features,
    "sift": detect_sift_features,
    "orb": detect_orb_features,
    "mops": detect_mops_features,
    "akaze": detect_akaze_features,
}
_SCALE_SPACE_BYTES_PER_PIXEL = {"sift": 240, "akaze": 120}


class DetectorSettings(Record):
    detector: DetectorName = "corners"
    max_pixel_count: float = 0.3e6  # larger photos are downscaled to this
    max_feature_count: int = 800
    sensitivity: float = 1.0


@remote_task
def detect_features(photo: Photo, settings: DetectorSettings) -> Features:
    """Return the features of `photo`, in full-resolution photo pixels."""
    features = prefetch_features(photo, settings)
    get_pixel_cache().remove_entry(photo, _build_cache_key(settings))
    return features


def prefetch_features(photo: Photo, settings: DetectorSettings) -> Features:
    """Detect features and cache them until `detect_features` requests them."""
    return get_pixel_cache().get_or_create(photo, _build_cache_key(settings), lambda: _run_detector(photo, settings))


def _build_cache_key(settings: DetectorSettings) -> CacheKey[Features]:
    return CacheKey("features", settings, transient=True)


def _run_detector(photo: Photo, settings: DetectorSettings) -> Features:
    preview = get_preview(photo)
    scale = math.sqrt(settings.max_pixel_count / (photo.size[0] * photo.size[1]))
    gray = preview.gray.resize_to_scale(scale) if scale < preview.gray.scale else preview.gray
    valid_mask = None
    if mask_raster := preview.valid_mask:
        # A descriptor patch that overlaps the mask boundary would match that boundary in every photo.
        resized_mask = cv2.resize(mask_raster.pixels, gray.size, interpolation=cv2.INTER_NEAREST)
        valid_mask = cv2.erode(resized_mask, np.ones((15, 15), np.uint8))
    with get_pixel_cache().reserve_bytes(gray.pixels.size * _SCALE_SPACE_BYTES_PER_PIXEL.get(settings.detector, 0)):
        detect = DETECTORS[settings.detector]
        features = detect(gray.pixels, valid_mask, settings.max_feature_count, settings.sensitivity)
    return replace(features, points=gray.to_photo(features.points), scales=features.scales / gray.scale)
