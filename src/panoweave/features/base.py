"""The `Features` type and the `Detector` protocol."""

from typing import Protocol

import cv2
import numpy as np
from msgspec.structs import astuple

from panoweave.geometry.types import Array, Image, Points
from panoweave.record import Record

QUANTIZED_DESCRIPTOR_NORM = 254  # L2 norm of an int8 descriptor; 1/4 the memory of float32


class Features(Record, eq=False):
    """Keypoints and their descriptors, strongest first."""

    points: Points  # (n, 2)
    descriptors: Array  # (n, d) int8; the dot product measures similarity
    scales: Array  # (n,) descriptor patch size, in the units of `points`
    angles: Array  # (n,) radians, from +x toward +y; 0 for an upright descriptor
    responses: Array  # (n,) in detector-specific units

    def __len__(self) -> int:
        return len(self.points)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in astuple(self))


class Detector(Protocol):
    def __call__(self, gray: Image, valid_mask: Array | None, max_count: int, sensitivity: float) -> Features:
        """Return up to `max_count` features of the uint8 image `gray`, in its pixel coordinates.

        Features lie where the uint8 `valid_mask` is nonzero. `sensitivity` divides the default threshold.
        """


def quantize_descriptors(descriptors: Array) -> Array:
    norms = np.sqrt(np.einsum("ij,ij->i", descriptors, descriptors))[:, None] + np.float32(1e-12)
    quantized: Array = np.clip(np.rint(descriptors * (QUANTIZED_DESCRIPTOR_NORM / norms)), -127, 127).astype(np.int8)
    return quantized


def dequantize_descriptors(quantized: Array) -> Array:
    """Return the `quantized` descriptors as float32 unit vectors."""
    descriptors = quantized.astype(np.float32)
    descriptors /= np.sqrt(np.einsum("ij,ij->i", descriptors, descriptors))[:, None] + np.float32(1e-6)
    return descriptors


def find_local_maxima(
    response: Array, threshold: float, valid_mask: Array | None, window_size: int, border_width: int
) -> tuple[Array, Array]:
    """Return (rows, columns) of the `window_size` maxima of `response` above `threshold`, excluding the border."""
    window_maxima = cv2.dilate(response, np.ones((window_size, window_size), np.uint8))
    peak_mask = (response >= window_maxima) & (response > threshold)
    peak_mask[:border_width] = peak_mask[-border_width:] = False
    peak_mask[:, :border_width] = peak_mask[:, -border_width:] = False
    if valid_mask is not None:
        peak_mask &= valid_mask > 0
    return np.divmod(np.flatnonzero(peak_mask), response.shape[1])
