"""The default detector: Shi–Tomasi corners with upright gradient histogram descriptors.

The histograms are those of RootSIFT, but sampled from blurred orientation maps as in DAISY (Tola et al.),
so that a descriptor costs 16 lookups.
"""

import cv2
import numpy as np

from panoweave.features.base import Features, find_local_maxima, quantize_descriptors
from panoweave.geometry.types import Array, Image, Points

HISTOGRAM_SPACING = 3  # of a descriptor's 4 × 4 histograms, in orientation map pixels
MIN_CORNER_RESPONSE = 1.2e-5  # minimum eigenvalue, just above sensor noise
_HISTOGRAM_OFFSETS = (np.indices((4, 4)).T.reshape(16, 2) - 1.5) * HISTOGRAM_SPACING
_BIN_ANGLES = np.arange(8) * np.pi / 4
# Maps (dx, dy, magnitude) to eight overlapping orientation bins, once negative values are clamped to zero.
_BIN_WEIGHTS = np.stack([np.cos(_BIN_ANGLES), np.sin(_BIN_ANGLES), np.full(8, -0.6)]).astype(np.float32)


def detect_corner_features(gray: Image, valid_mask: Array | None, max_count: int, sensitivity: float) -> Features:
    blurred = cv2.GaussianBlur(gray, (5, 5), 0)
    points, responses = find_corners(blurred, valid_mask, max_count, sensitivity)
    stride = 2 if gray.size > 100_000 else 1
    orientation_maps = _compute_orientation_maps(blurred[::stride, ::stride].copy())
    height, width = orientation_maps.shape[:2]
    x, y = np.moveaxis(np.rint(points[:, None] / stride + _HISTOGRAM_OFFSETS + 0.01).astype(np.intp), -1, 0)
    histograms = orientation_maps.reshape(-1, 8).take(y.clip(0, height - 1) * width + x.clip(0, width - 1), axis=0)
    descriptors = np.sqrt(histograms.reshape(len(points), 128))
    descriptors -= descriptors.mean(1, keepdims=True)
    scales = np.full(len(points), 4.0 * HISTOGRAM_SPACING * stride)
    return Features(points, quantize_descriptors(descriptors), scales, np.zeros(len(points)), responses)


def find_corners(blurred: Image, valid_mask: Array | None, max_count: int, sensitivity: float) -> tuple[Points, Array]:
    """Return corners and their responses, ranked against the local mean so that low-contrast areas get some."""
    response_map = cv2.cornerMinEigenVal(blurred, 5)
    y, x = find_local_maxima(response_map, MIN_CORNER_RESPONSE / sensitivity, valid_mask, window_size=5, border_width=3)
    responses = response_map[y, x]
    local_mean = cv2.blur(response_map[::4, ::4].copy(), (13, 13))[y // 4, x // 4]
    relative_responses = responses / (np.maximum(local_mean, 0) + 4 * MIN_CORNER_RESPONSE) ** 0.8
    min_response = np.sort(relative_responses)[-max_count:][:1]  # a stable sort of all of them takes 10 times as long
    best_indices = np.flatnonzero(relative_responses >= min_response)
    best_indices = best_indices[np.argsort(-relative_responses[best_indices], kind="stable")[:max_count]]
    return np.stack([x[best_indices], y[best_indices]], 1).astype(float), responses[best_indices]


def _compute_orientation_maps(gray: Image) -> Array:
    dx, dy = (cv2.Sobel(gray, cv2.CV_32F, *order, ksize=1) for order in ((1, 0), (0, 1)))
    # Avoid `cv2.magnitude`: its least significant bit depends on the memory alignment of the arrays.
    bin_responses = cv2.merge([dx, dy, np.sqrt(dx * dx + dy * dy)]).reshape(-1, 3) @ _BIN_WEIGHTS
    np.maximum(bin_responses, 0, out=bin_responses)
    return cv2.GaussianBlur(bin_responses.reshape(*gray.shape, 8), (5, 5), 1.5)
