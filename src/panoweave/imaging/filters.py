"""Image filters: resizing, hole filling and perceptual value conversion."""

from typing import Any

import cv2
import numpy as np

from panoweave.geometry.types import Array, Size

FULL_CONFIDENCE_COVERAGE = 1 / 6  # above this valid fraction, push-pull ignores coarser levels


def to_perceptual(pixels: Array) -> Array:
    """Return perceptually uniform values: the cube root of linear floats, or integers cast to float32."""
    return np.cbrt(np.nan_to_num(pixels, posinf=0, neginf=0)) if pixels.dtype.kind == "f" else pixels.astype(np.float32)


def from_perceptual(values: Array, dtype: np.dtype[Any]) -> Array:
    """Invert `to_perceptual`, returning pixels of `dtype`."""
    pixels = values.clip(0) ** 3 if dtype.kind == "f" else (values + 0.5).clip(0, np.iinfo(dtype).max)
    return pixels.astype(dtype)


def resize_multichannel(values: Array, size: Size) -> Array:
    """Resize `values`, with any number of channels, to `size`. The channel axis is preserved."""
    interpolation = cv2.INTER_AREA if size[0] < values.shape[1] or size[1] < values.shape[0] else cv2.INTER_LINEAR
    if values.ndim == 3 and values.shape[2] > 4:
        return np.dstack([resize_multichannel(values[..., :4], size), resize_multichannel(values[..., 4:], size)])
    return cv2.resize(values, size, interpolation=interpolation).reshape(size[1], size[0], *values.shape[2:])


def blur_multichannel(values: Array, sigma: float) -> Array:
    """Apply a Gaussian blur of `sigma` pixels. The channel axis is preserved."""
    return cv2.GaussianBlur(values, (0, 0), sigma).reshape(values.shape)


def fill_push_pull(values: Array, valid_mask: Array) -> Array:
    """Interpolate `values` smoothly into the pixels outside `valid_mask` with the push-pull algorithm."""

    def fill_level(weighted: Array, weight: Array) -> Array:
        height, width = weight.shape[:2]
        if max(height, width) <= 2:
            return np.full_like(weighted, weighted.sum((0, 1)) / (weight.sum() + 1e-12))
        coarse = fill_level(np.atleast_3d(cv2.pyrDown(weighted)), np.atleast_3d(cv2.pyrDown(weight)))
        confidence = np.minimum(weight / FULL_CONFIDENCE_COVERAGE, 1)
        upsampled = np.atleast_3d(cv2.pyrUp(coarse, dstsize=(width, height)))
        upsampled *= 1 - confidence
        weighted *= confidence / (weight + 1e-12)
        weighted += upsampled
        return weighted

    weight = valid_mask[..., None].astype(np.float32)
    return fill_level(values * weight, weight)


def broadcast_channels(plane: Array, image: Array) -> Array:
    """Return the single-channel `plane` repeated to the channel count of `image`."""
    return cv2.merge([plane] * 3) if image.ndim == 3 else plane
