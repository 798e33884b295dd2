"""Detection of the image circle of a circular fisheye."""

import logging
import math
from collections.abc import Sequence

import cv2
import numpy as np

from panoweave.inputs.preview import get_preview
from panoweave.model.photo import Photo

logger = logging.getLogger(__name__)

BLACK_THRESHOLD = 20
BORDER_FRACTION = 0.015  # of the radius; this outer ring is blurred and dark


def detect_image_circle(photos: Sequence[Photo]) -> tuple[tuple[float, float], float] | None:
    """Return the circle's offset from the image center and its radius, in pixels, or None if there is none.

    All `photos` must share one lens.
    """
    gray_rasters = [get_preview(photo).gray for photo in photos[:8]]
    if any(gray.pixels[[2, 2, -3, -3], [2, -3, 2, -3]].max() > BLACK_THRESHOLD for gray in gray_rasters):
        return None
    foreground_mask = cv2.medianBlur(np.maximum.reduce([gray.pixels for gray in gray_rasters]), 5) > BLACK_THRESHOLD
    if not 0.2 < foreground_mask.mean() < 0.99:
        return None
    contours, _ = cv2.findContours(foreground_mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    contour = max(contours, key=len)[:, 0]
    arc_points = contour[((contour > 0) & (contour < np.array(gray_rasters[0].size) - 1)).all(1)].astype(float)
    if len(arc_points) < 50:
        return None
    center, radius = cv2.minEnclosingCircle(contour)
    if np.percentile(np.abs(np.hypot(*(arc_points - center).T) / radius - 1), 70) > 0.02:
        return None
    x, y = gray_rasters[0].to_photo(np.array(center)) - (np.array(photos[0].size) - 1) / 2
    radius *= (1 - BORDER_FRACTION) / gray_rasters[0].scale
    if math.hypot(x, y) >= 0.2 * radius:
        return None
    logger.debug("Detected an image circle: offset=(%.1f, %.1f) radius=%.1f", x, y, radius)
    return (float(x), float(y)), radius
