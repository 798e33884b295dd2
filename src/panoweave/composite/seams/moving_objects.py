"""Detection of objects that moved between two photos. A seam that only avoids them could duplicate one."""

from typing import NamedTuple

import cv2
import numpy as np

from panoweave.composite.bounding_spheres import compute_squared_distances
from panoweave.composite.seams.watershed import BACKGROUND, FOREGROUND
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image
from panoweave.imaging.raster import threshold_image

DIFFERENCE_THRESHOLD = 28  # in 8-bit levels
MIN_OBJECT_AREA = 60  # in seam image pixels
MAX_OBJECT_COUNT = 12  # more indicates water, foliage or a crowd
MAX_TRACK_LENGTH = 0.2  # fraction of the diagonal
# Raises the contrast of shadows, in which dark clothes differ by few levels.
_SHADOW_TABLE = np.rint(340 * ((np.arange(256) + 16) / 271) ** 0.5 - 82.6).clip(0, 255).astype(np.uint8)
_KERNEL_RADIUS = 4
_MORPHOLOGY_KERNEL = np.ones((2 * _KERNEL_RADIUS + 1,) * 2, np.uint8)


class MovingObject(NamedTuple):
    box: Box
    mask: Array  # over `box`: the object and a margin
    core_mask: Array  # the pixels of `mask` that differ between the images
    label: int  # FOREGROUND or BACKGROUND: the image that contains it


class SceneChanges(NamedTuple):
    moving_objects: list[MovingObject]
    # 255 between changes that lie side by side. They may be one object, which a seam between them would show twice.
    track_mask: Array


def seed_moving_objects(
    seeds: Array, moving_objects: list[MovingObject], valid_masks: dict[int, Array], keep_objects: bool
) -> None:
    """Label each of `moving_objects` in `seeds`, in place, with one image that is valid on all of it.

    If both are, that is the one without the object, unless `keep_objects` is set. `valid_masks` are by label.
    """
    for box, mask, _, label in moving_objects:
        other_label = BACKGROUND if label == FOREGROUND else FOREGROUND
        for seed_label in (label, other_label) if keep_objects else (other_label, label):
            if valid_masks[seed_label][box.slices][mask > 0].all():
                seeds[box.slices][mask > 0] = seed_label
                break


def compute_max_channel_difference(first: Image, second: Image) -> Array:
    """Return the per-pixel maximum absolute RGB difference of two four-channel images."""
    red, green, blue, _ = cv2.split(cv2.absdiff(first, second))
    return cv2.max(cv2.max(red, green), blue)


def detect_changes(foreground: Image, background: Image, overlap_mask: Array, diagonal: float) -> SceneChanges:
    """Return the changes within `overlap_mask`. `diagonal` is that of a whole photo, in pixels of the images."""
    # The blur tolerates slight misalignment.
    foreground, background = (cv2.LUT(cv2.blur(image, (3, 3)), _SHADOW_TABLE) for image in (foreground, background))
    difference = cv2.bitwise_and(compute_max_channel_difference(foreground, background), overlap_mask)
    change_mask = threshold_image(cv2.medianBlur(difference, 3), DIFFERENCE_THRESHOLD)
    if cv2.countNonZero(change_mask) < MIN_OBJECT_AREA:
        return SceneChanges([], np.zeros_like(change_mask))
    solid_mask = cv2.morphologyEx(change_mask, cv2.MORPH_OPEN, _MORPHOLOGY_KERNEL[:3, :3])
    track_kernel = np.ones((1, round(MAX_TRACK_LENGTH * diagonal) | 1), np.uint8)
    solid_mask = cv2.dilate(solid_mask, _MORPHOLOGY_KERNEL[:5, :1])
    padding = track_kernel.size  # keeps the closing from extending a change to the image border
    track_mask = cv2.morphologyEx(np.pad(solid_mask, ((0, 0), (padding, padding))), cv2.MORPH_CLOSE, track_kernel)
    track_mask = track_mask[:, padding:-padding]
    return SceneChanges(_detect_objects(change_mask, difference, foreground, background, overlap_mask), track_mask)


def _detect_objects(
    change_mask: Array, difference: Array, foreground: Image, background: Image, overlap_mask: Array
) -> list[MovingObject]:
    """Return the moving objects among the components of `change_mask`, largest first."""
    closed_mask = cv2.morphologyEx(change_mask, cv2.MORPH_CLOSE, _MORPHOLOGY_KERNEL)
    _, components, stats, _ = cv2.connectedComponentsWithStats(closed_mask)
    large_components = np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= MIN_OBJECT_AREA) + 1
    area_order = np.argsort(-stats[large_components, cv2.CC_STAT_AREA], kind="stable")
    image_box, moving_objects = Box.from_size(overlap_mask.shape[::-1]), []
    for component in large_components[area_order[:MAX_OBJECT_COUNT]]:
        left, top, width, height = stats[component, :4].tolist()
        box = Box(left, top, left + width, top + height).add_margin(2 * _KERNEL_RADIUS).intersect_box(image_box)
        blob = (components[box.slices] == component).view(np.uint8)
        if moving_object := _classify_blob(box, blob, difference, foreground, background, overlap_mask):
            moving_objects.append(moving_object)
    return moving_objects


def _classify_blob(
    box: Box, blob: Array, difference: Array, foreground: Image, background: Image, overlap_mask: Array
) -> MovingObject | None:
    """Return `blob` as a moving object if it is salient in only one image and both agree around it."""
    dilated_mask = cv2.dilate(blob, _MORPHOLOGY_KERNEL)
    ring_mask = (dilated_mask - cv2.dilate(blob, _MORPHOLOGY_KERNEL[:5, :5])) & overlap_mask[box.slices]
    if not ring_mask.any() or cv2.mean(difference[box.slices], ring_mask)[0] > DIFFERENCE_THRESHOLD / 3:
        return None
    inner_mask = blob & overlap_mask[box.slices]
    contour_mask = cv2.morphologyEx(blob, cv2.MORPH_GRADIENT, _MORPHOLOGY_KERNEL[:3, :3]) & overlap_mask[box.slices]
    foreground_saliency, background_saliency = (
        _compute_saliency(image[box.slices], inner_mask, contour_mask, ring_mask) for image in (foreground, background)
    )
    if max(foreground_saliency, background_saliency) <= 2 * min(foreground_saliency, background_saliency):
        return None
    label = FOREGROUND if foreground_saliency > background_saliency else BACKGROUND
    return MovingObject(box, dilated_mask, inner_mask, label)


def _compute_saliency(image: Image, inner_mask: Array, contour_mask: Array, ring_mask: Array) -> float:
    """Return the contour sharpness times the mean distance from inner colors to the nearest ring color."""
    sharpness = sum(cv2.mean(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, _MORPHOLOGY_KERNEL[:3, :3]), contour_mask)[:3])
    inner_colors, ring_colors = (
        image[mask > 0][:: cv2.countNonZero(mask) // 48 + 1, :3].astype(float) for mask in (inner_mask, ring_mask)
    )
    return sharpness * float(np.sqrt(np.abs(compute_squared_distances(inner_colors, ring_colors).min(1))).mean() + 5)
