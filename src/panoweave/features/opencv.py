"""Wrappers for OpenCV's feature detectors."""

from collections.abc import Callable

import cv2
import numpy as np

from panoweave.features.base import Features, quantize_descriptors
from panoweave.geometry.types import Array, Image


def detect_sift_features(gray: Image, valid_mask: Array | None, max_count: int, sensitivity: float) -> Features:
    """Detect SIFT features (Lowe) with RootSIFT descriptors (Arandjelović and Zisserman)."""
    detector = cv2.SIFT.create(max_count, contrastThreshold=0.03 / sensitivity, enable_precise_upscale=True)
    return _run_opencv_detector(detector, gray, valid_mask, max_count, np.sqrt, patch_scale=6)


def detect_orb_features(gray: Image, valid_mask: Array | None, max_count: int, sensitivity: float) -> Features:
    """Detect ORB features (Rublee et al.): oriented FAST corners with binary descriptors."""
    threshold = max(2, round(10 / sensitivity))
    detector = cv2.ORB.create(max_count, scaleFactor=1.3, nlevels=5, edgeThreshold=16, fastThreshold=threshold)
    return _run_opencv_detector(detector, gray, valid_mask, max_count, _unpack_binary_descriptors, patch_scale=1)


def detect_akaze_features(gray: Image, valid_mask: Array | None, max_count: int, sensitivity: float) -> Features:
    """Detect AKAZE features (Alcantarilla et al.): blobs in a nonlinear scale space with binary descriptors."""
    detector = cv2.xfeatures2d.AKAZE.create(threshold=2e-4 / sensitivity)
    return _run_opencv_detector(detector, gray, valid_mask, max_count, _unpack_binary_descriptors, patch_scale=10)


def _run_opencv_detector(
    detector: cv2.Feature2D,
    gray: Image,
    valid_mask: Array | None,
    max_count: int,
    convert_descriptors: Callable[[Array], Array],
    patch_scale: float,
) -> Features:
    """Return the `max_count` strongest features. `patch_scale` is the descriptor width over the keypoint size."""
    keypoints, descriptors = detector.detectAndCompute(gray, valid_mask) if min(gray.shape) > 8 else ((), np.empty(0))
    if not keypoints:
        descriptors = np.empty((0, detector.descriptorSize()), np.uint8)
    rows = [(*keypoint.pt, keypoint.size, keypoint.angle, keypoint.response) for keypoint in keypoints]
    attributes = np.array(rows).reshape(-1, 5)
    best_indices = np.argsort(-attributes[:, 4], kind="stable")[:max_count]
    points, (sizes, angles, responses) = attributes[best_indices, :2], attributes[best_indices, 2:].T
    quantized_descriptors = quantize_descriptors(convert_descriptors(descriptors[best_indices]))
    return Features(points, quantized_descriptors, patch_scale * sizes, np.radians(angles), responses)


def _unpack_binary_descriptors(packed: Array) -> Array:
    """Unpack bits to ±1, so that the dot product decreases with the Hamming distance."""
    return np.unpackbits(packed, axis=1).astype(np.float32) * 2 - 1
