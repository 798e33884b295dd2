"""Multi-scale oriented patches (Brown, Szeliski and Winder): Harris corners, ANMS and intensity patches."""

import cv2
import numpy as np

from panoweave.features.base import Features, find_local_maxima, quantize_descriptors
from panoweave.geometry.types import Array, Image, Points
from panoweave.imaging.raster import Raster

WINDOW_SIZE, SAMPLES_PER_SIDE = 40, 8  # 8 × 8 samples of a 40 × 40 window
OCTAVE_COUNT = 4
MIN_HARRIS_RESPONSE = 3.0  # in (gray levels per pixel)²
ANMS_ROBUSTNESS = 0.9  # a corner suppresses those below this fraction of its response
_SAMPLE_OFFSETS = (np.arange(SAMPLES_PER_SIDE) - (SAMPLES_PER_SIDE - 1) / 2) * WINDOW_SIZE / SAMPLES_PER_SIDE
_PATCH_OFFSETS = (_SAMPLE_OFFSETS + 1j * _SAMPLE_OFFSETS[:, None]).ravel()


def detect_mops_features(gray: Image, valid_mask: Array | None, max_count: int, sensitivity: float) -> Features:
    level_image: Image = gray.astype(np.float32)
    octave_features = []
    for octave in range(OCTAVE_COUNT):
        level_mask = None if valid_mask is None else valid_mask[:: 2**octave, :: 2**octave]
        points, responses = _detect_harris_corners(level_image, level_mask, MIN_HARRIS_RESPONSE / sensitivity)
        quota = int(max_count * 0.6 * 0.4**octave)
        candidates = np.argsort(-responses, kind="stable")[: 5 * quota]
        selected = candidates[rank_by_suppression_radius(points[candidates], responses[candidates])[:quota]]
        descriptors, angles = _compute_patch_descriptors(level_image, points[selected])
        scales = np.full(len(selected), WINDOW_SIZE * 2.0**octave)
        octave_features.append((points[selected] * 2**octave, descriptors, scales, angles, responses[selected]))
        level_image = cv2.pyrDown(level_image)
    fields = [np.concatenate(field) for field in zip(*octave_features, strict=True)]
    order = np.argsort(-fields[-1], kind="stable")
    return Features(*(field[order] for field in fields))


def rank_by_suppression_radius(points: Points, responses: Array) -> Array:
    """Return indices by descending distance to a significantly stronger point (adaptive non-maximal suppression)."""
    x, y = points.T.astype(np.float32)
    squared_radii = np.empty(len(points))
    for start in range(0, len(points), 256):
        rows = slice(start, start + 256)
        stronger_indices = np.flatnonzero(ANMS_ROBUSTNESS * responses > responses[rows].min())
        squared_distances = (x[rows, None] - x[stronger_indices]) ** 2 + (y[rows, None] - y[stronger_indices]) ** 2
        squared_distances[ANMS_ROBUSTNESS * responses[stronger_indices] <= responses[rows, None]] = np.inf
        squared_radii[rows] = squared_distances.min(1, initial=np.inf)
    return np.argsort(-squared_radii, kind="stable")


def _detect_harris_corners(image: Image, valid_mask: Array | None, threshold: float) -> tuple[Points, Array]:
    """Return the subpixel peaks of the harmonic mean of the structure tensor eigenvalues, and their responses."""
    dx, dy = _compute_gradients(image, 1.0)
    xx, xy, yy = (cv2.GaussianBlur(product, (0, 0), 1.5) for product in (dx * dx, dx * dy, dy * dy))
    response = (xx * yy - xy * xy) / (xx + yy + 1e-6)
    y, x = find_local_maxima(response, threshold, valid_mask, window_size=3, border_width=WINDOW_SIZE // 4)
    previous_responses = np.stack([response[y, x - 1], response[y - 1, x]], 1)
    next_responses = np.stack([response[y, x + 1], response[y + 1, x]], 1)
    curvatures = 2 * response[y, x, None] - previous_responses - next_responses + 1e-6
    subpixel_offsets = 0.5 * (next_responses - previous_responses) / curvatures
    return np.stack([x, y], 1) + subpixel_offsets, response[y, x]


def _compute_patch_descriptors(image: Image, points: Points) -> tuple[Array, Array]:
    """Return zero-mean, normalized patches aligned with the smoothed gradient, and the gradient angles."""
    if not len(points):
        return np.empty((0, SAMPLES_PER_SIDE**2), np.int8), np.empty(0)
    dx, dy = (Raster(gradient).sample_points(points[None])[0] for gradient in _compute_gradients(image, 4.5))
    angles = np.arctan2(dy, dx).astype(float)
    sample_positions = (points @ (1, 1j))[:, None] + np.exp(1j * angles)[:, None] * _PATCH_OFFSETS
    blurred = Raster(cv2.GaussianBlur(image, (0, 0), 2.0))
    patches = blurred.sample_points(sample_positions.view(float).reshape(len(points), -1, 2))
    return quantize_descriptors(patches - patches.mean(1, keepdims=True)), angles


def _compute_gradients(image: Image, sigma: float) -> tuple[Image, Image]:
    blurred = cv2.GaussianBlur(image, (0, 0), sigma)
    return cv2.Sobel(blurred, -1, 1, 0, ksize=1, scale=0.5), cv2.Sobel(blurred, -1, 0, 1, ksize=1, scale=0.5)
