"""Detection of frame-fixed content: captions, watermarks, dust, the rig, or the background of a moving subject."""

import logging
from collections.abc import Sequence

import cv2
import numpy as np

from panoweave.geometry.types import Array, Points
from panoweave.imaging.raster import Raster
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.preview import compute_pyramid_scale, get_preview
from panoweave.model.photo import Photo
from panoweave.record import Record
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

MAX_PIXEL_COUNT = 0.1e6  # of the compared images
MAX_SAMPLE_COUNT = 8
WINDOW_SIZE = 11
GRADIENT_SCALE = 24.0  # Sobel response above which gradients are normalized; it is three gray levels per pixel
MIN_EIGENVALUE = 0.01  # of the common gradients' structure tensor, after subtracting the chance level
MIN_CHANGED_FRACTION = 0.04  # of the frame; with less change, the photos show one view
MIN_BACKGROUND_FRACTION = 0.2  # of the frame; a larger static area is a background instead of an overlay
MAX_BACKGROUND_BRIGHTNESS_RATIO = 1.25  # above it, the photos are an exposure bracket
MERGE_DISTANCE_FRACTION = 0.07  # of the diagonal; closer parts form one overlay


class StaticContent(Record, eq=False):
    """The regions that equally sized photos have in common while the rest of their frames changes."""

    mask: Raster  # 255 in any region
    outlines: list[Points]  # of each region, in photo pixels
    is_background: bool  # whether the regions surround a moving subject


def detect_static_content(photos: Sequence[Photo], executor: Executor) -> StaticContent | None:
    """Return the frame-fixed content of `photos`, which have equal size and are in capture order, or None.

    A region is static where the photos share gradients in two directions. One direction is no evidence, since a
    horizon stays in place during a pan.
    """
    ranks = np.linspace(0, len(photos) - 1, min(len(photos), MAX_SAMPLE_COUNT)).round().astype(int)
    rasters = [raster for raster in executor.map_tasks(_read_gray, [(photos[rank],) for rank in ranks]) if raster]
    if len(rasters) < 2:
        return None
    grays = [raster.pixels for raster in rasters]
    own, common = _compute_structure_tensors(grays)
    xx, xy, yy = common - np.float32(0.4 + 0.9 / len(grays)) * own  # fewer photos agree more by chance
    radius = np.sqrt((xx - yy) ** 2 + 4 * xy**2)
    seed_mask = xx + yy - radius > 2 * MIN_EIGENVALUE
    if np.count_nonzero(seed_mask) < WINDOW_SIZE**2 / 4:
        return None
    own_energy, common_energy = own[0] + own[2], common[0] + common[2]
    changed_fraction = np.mean((own_energy > 0.1) & (common_energy < 0.3 * own_energy))
    mask = _select_seeded_regions(xx + yy + radius > 4 * MIN_EIGENVALUE, seed_mask)
    is_background = bool(mask.mean() > 255 * MIN_BACKGROUND_FRACTION)
    logger.debug("static_fraction=%.3f changed_fraction=%.3f", mask.mean() / 255, changed_fraction)
    if changed_fraction < MIN_CHANGED_FRACTION:
        return None
    if is_background:
        brightnesses = [cv2.mean(gray, mask)[0] for gray in grays]
        if max(brightnesses) > MAX_BACKGROUND_BRIGHTNESS_RATIO * min(brightnesses):
            return None
        mask = _find_background(grays, seed_mask)
    else:
        mask = _merge_overlay_parts(mask)
    raster = rasters[0].replace_pixels(mask)
    return StaticContent(raster, outlines, is_background) if (outlines := _trace_outlines(raster)) else None


def _read_gray(photo: Photo) -> Raster | None:
    try:
        return get_preview(photo).gray.resize_to_scale(compute_pyramid_scale(photo.size, MAX_PIXEL_COUNT))
    except DecodeError:
        return None


def _compute_structure_tensors(grays: Sequence[Array]) -> tuple[Array, Array]:
    """Return the mean local products (xx, xy, yy) of normalized gradients, within photos and between photos."""
    height, width = grays[0].shape
    gradient_sum, own = np.zeros((2, height, width), np.float32), np.zeros((3, height, width), np.float32)
    for gray in grays:
        x, y = cv2.Sobel(gray, cv2.CV_32F, 1, 0), cv2.Sobel(gray, cv2.CV_32F, 0, 1)
        norm = np.sqrt(x * x + y * y + np.float32(GRADIENT_SCALE**2))
        x, y = x / norm, y / norm
        for total, term in zip((*gradient_sum, *own), (x, y, x * x, x * y, y * y), strict=True):
            total += term
    x, y = gradient_sum
    common = (np.stack([x * x, x * y, y * y]) - own) / (len(grays) - 1)
    for plane in (*own, *common):
        cv2.blur(plane / len(grays), (WINDOW_SIZE, WINDOW_SIZE), plane)
    return own, common


def _select_seeded_regions(mask: Array, seed_mask: Array) -> Array:
    """Return 255 in the connected regions of `mask` that intersect `seed_mask`."""
    labels = cv2.connectedComponents(mask.view(np.uint8))[1]
    return np.asarray(np.isin(labels, labels[seed_mask & mask]) * np.uint8(255))


def _find_background(grays: Sequence[Array], seed_mask: Array) -> Array:
    """Return the area around `seed_mask` in which `grays` are equal, less a margin that protects the subject."""
    ranges = cv2.blur(np.ptp(grays, axis=0), (3, 3))
    is_unchanged = (ranges <= 4 + 3 * np.percentile(ranges[seed_mask], 75)).view(np.uint8)
    kernel = np.ones((WINDOW_SIZE, WINDOW_SIZE), np.uint8)
    is_unchanged = cv2.morphologyEx(cv2.medianBlur(is_unchanged, 5), cv2.MORPH_OPEN, kernel)
    return cv2.erode(_select_seeded_regions(is_unchanged > 0, seed_mask), np.ones((3, 3), np.uint8))


def _merge_overlay_parts(mask: Array) -> Array:
    distance = round(MERGE_DISTANCE_FRACTION * np.hypot(*mask.shape)) | 1
    padded = np.pad(cv2.dilate(mask, np.ones((5, 5), np.uint8)), distance)
    closed = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, np.ones((distance, distance), np.uint8))
    return np.ascontiguousarray(closed[distance:-distance, distance:-distance])


def _trace_outlines(mask: Raster) -> list[Points]:
    """Return one polygon per region of `mask`. A zero-width bridge joins each hole to its outer contour."""
    padded = cv2.copyMakeBorder(mask.pixels, 2, 2, 2, 2, cv2.BORDER_REPLICATE)
    contours, hierarchy = cv2.findContours(padded, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    polygons = [cv2.approxPolyDP(contour, 1.0, closed=True)[:, 0] - 2.0 for contour in contours]
    parents = hierarchy[0, :, 3].tolist() if contours else []
    outlines = {index: polygons[index] for index, parent in enumerate(parents) if parent < 0}
    for hole, parent in zip(polygons, parents, strict=True):
        if parent >= 0:
            outline = outlines[parent]
            start, hole_start = divmod(int(np.abs(outline[:, None] - hole).sum(2).argmin()), len(hole))
            loop = np.roll(hole, -hole_start, axis=0)
            outlines[parent] = np.concatenate([outline[: start + 1], loop, loop[:1], outline[start:]])
    return [mask.to_photo(outline) for outline in outlines.values() if len(outline) > 2]
