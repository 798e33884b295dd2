"""Locates the image circles of a dual-fisheye camera, which fill their squares."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from panoweave.geometry.types import Array, Points
from panoweave.imaging.resampling import remap_image
from panoweave.inputs.preview import get_preview
from panoweave.model.photo import Photo

_RADIUS_FRACTIONS = np.linspace(0.8, 1.12, 129)  # of half the photo side, searched for the rim
_RAY_COUNT = 180
_MAX_CORNER_LEVEL = 24  # median, in 8-bit levels
_MIN_RIM_FRACTION = 0.3  # of the rays, whose edge must lie on the fitted circle


class ImageCircle(NamedTuple):
    center: Points  # in photo pixels
    radius: float


def has_dark_corners(image: Array) -> bool:
    """Whether the uint8 `image` is dark outside its inscribed circle, and brighter inside."""
    small = cv2.resize(image, (32, 32), interpolation=cv2.INTER_AREA)
    radii = np.hypot(*(np.indices(small.shape) - 15.5)) / 16
    corner_level = float(np.median(small[radii > 1.12]))
    return corner_level < _MAX_CORNER_LEVEL and float(small[radii < 0.9].mean()) > 2 * corner_level + 4


def fit_image_circle(photos: Sequence[Photo]) -> ImageCircle | None:
    """Return the circle of the lens that took `photos`, or None. It tolerates flare, dark scenes and a cut rim."""
    gray = get_preview(photos[0]).gray
    pixels = np.maximum.reduce([get_preview(photo).gray.pixels for photo in photos])
    center, half_side = (np.array(gray.size) - 1) / 2, gray.size[0] / 2
    angles = np.linspace(0, 2 * np.pi, _RAY_COUNT, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    coordinate_map = center + directions[:, None] * (half_side * _RADIUS_FRACTIONS)[:, None]
    profiles = np.sqrt(remap_image(pixels, coordinate_map.astype(np.float32)).astype(np.float32) + 4)
    drops = -cv2.Sobel(cv2.GaussianBlur(profiles, (0, 0), 1.2), -1, 1, 0) / 8
    has_edge = drops.max(1) > 0.15
    radii, design = _RADIUS_FRACTIONS[drops.argmax(1)], np.column_stack([directions, np.ones(_RAY_COUNT)])
    inlier_mask = has_edge
    for tolerance in (0.08, 0.04, 0.02, 0.012, 0.012):
        if inlier_mask.mean() < _MIN_RIM_FRACTION:
            return None
        solution = np.linalg.lstsq(design[inlier_mask], radii[inlier_mask])[0]  # to first order in the offset
        inlier_mask = has_edge & (np.abs(design @ solution - radii) < tolerance)
    return ImageCircle(gray.to_photo(center + half_side * solution[:2]), float(half_side * solution[2] / gray.scale))
