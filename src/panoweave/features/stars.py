"""Star detection: point sources with a position and a flux, but no descriptor."""

import cv2
import numpy as np

from panoweave.features.base import find_local_maxima
from panoweave.geometry.types import Array, Image, Points

MIN_SIGNAL_TO_NOISE = 5.0  # the noise is taken to be at least one gray level
RING_RADIUS = 5  # in pixels; a star must have decayed at this distance
_RING_OFFSETS = np.rint(RING_RADIUS * np.exp(2j * np.pi * np.arange(16) / 16))
_CORE_OFFSETS = np.arange(-2, 3)


def detect_stars(gray: Image, valid_mask: Array | None) -> Points:
    """Return star centroids, brightest first; empty if dark detail is about as frequent, as in daylight."""
    if min(gray.shape) < 8 * RING_RADIUS:
        return np.empty((0, 2))
    background = cv2.resize(cv2.medianBlur(gray[::4, ::4].copy(), 5), gray.shape[::-1])
    signal = cv2.GaussianBlur(cv2.subtract(gray, background, dtype=cv2.CV_32F), (5, 5), 1.0)
    threshold = MIN_SIGNAL_TO_NOISE * max(1.0, 1.48 * float(np.median(np.abs(signal[::7, ::7]))))
    star_points = _find_isolated_peaks(signal, valid_mask, threshold)
    dark_patch_count = np.count_nonzero(signal < -threshold) / (2 * RING_RADIUS) ** 2  # area, in star-sized patches
    dark_peak_count = len(_find_isolated_peaks(-signal, valid_mask, threshold))
    return star_points if len(star_points) > 0.5 * dark_patch_count + 4 * dark_peak_count else np.empty((0, 2))


def _find_isolated_peaks(signal: Image, valid_mask: Array | None, threshold: float) -> Points:
    """Return the centroids of the peaks of `signal` that decay in all directions, by descending flux."""
    y, x = find_local_maxima(signal, threshold, valid_mask, window_size=5, border_width=RING_RADIUS)
    ring_values = signal[y[:, None] + _RING_OFFSETS.imag.astype(int), x[:, None] + _RING_OFFSETS.real.astype(int)]
    is_isolated = np.abs(ring_values).max(1) < 0.4 * signal[y, x]
    y, x = y[is_isolated], x[is_isolated]
    core_patches = signal[y[:, None, None] + _CORE_OFFSETS[:, None], x[:, None, None] + _CORE_OFFSETS]
    weights = np.maximum(core_patches - 0.4 * signal[y, x, None, None], 0)
    flux = weights.sum((1, 2))
    x_offsets, y_offsets = (weights.sum(axis) @ _CORE_OFFSETS / flux for axis in (1, 2))
    centroids: Points = np.stack([x + x_offsets, y + y_offsets], 1)
    return centroids[np.argsort(-flux, kind="stable")]
