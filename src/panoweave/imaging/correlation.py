"""Normalized cross-correlation (NCC)."""

import cv2
import numpy as np

from panoweave.geometry.types import Array


def compute_ncc(
    a: Array, b: Array, *, per_row: bool = False, noise_variance: float = 0.0, denominator_offset: float = 1e-9
) -> Array:
    """Return the NCC of two single-channel arrays of equal shape and dtype: a scalar, or one value `per_row`.

    It is 0 if either is constant. Two regularizers lower it for textureless input: `noise_variance` is added to each
    variance, and `denominator_offset` to the product of the standard deviations.
    """
    covariance, variance_a, variance_b = _compute_row_moments(a, b) if per_row else _compute_image_moments(a, b)
    sigma_product = np.sqrt(variance_a + noise_variance) * np.sqrt(variance_b + noise_variance)
    return np.asarray(covariance / (sigma_product + denominator_offset))


def _compute_row_moments(a: Array, b: Array) -> Array:
    a, b = a.astype(np.float32), b.astype(np.float32)
    a -= a.mean(1, keepdims=True)
    b -= b.mean(1, keepdims=True)
    return np.asarray(np.array([np.vecdot(a, b), np.vecdot(a, a), np.vecdot(b, b)]) / a.shape[1])


def _compute_image_moments(a: Array, b: Array) -> Array:
    """Avoids a floating-point copy, which makes large uint8 images several times slower."""
    sigma_a, sigma_b = (float(cv2.meanStdDev(image)[1][0, 0]) for image in (a, b))
    difference_variance = cv2.norm(a, b, cv2.NORM_L2SQR) / a.size - (cv2.mean(a)[0] - cv2.mean(b)[0]) ** 2
    covariance = (sigma_a**2 + sigma_b**2 - difference_variance) / 2 if sigma_a and sigma_b else 0.0
    return np.array([covariance, sigma_a**2, sigma_b**2])
