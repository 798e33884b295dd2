"""Two-label watershed segmentation along the minimum-cost boundary."""

import cv2
import numpy as np

from panoweave.geometry.types import Array
from panoweave.imaging.raster import threshold_image

FOREGROUND, BACKGROUND = 1, 2
_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def segment_watershed(cost: Array, seeds: Array) -> Array:
    """Return 255 in the `FOREGROUND` segment of `seeds` and 0 in the other, for a uint8 `cost`.

    High-cost pixels are flooded first, so a high-cost area gets one label and the boundary has minimum cost.
    """
    # OpenCV floods by neighbor differences; interleaving a checkerboard of zeros makes them equal the heights.
    heights = np.pad(~cost, 1)
    heights[::2, ::2] = heights[1::2, 1::2] = 0
    labels: Array = cv2.watershed(cv2.merge([heights] * 3), np.pad(seeds, 1).astype(np.int32))[1:-1, 1:-1]
    opacity = np.array([0, 255, 0, 128], np.uint8).take(labels)  # the boundary label −1 maps to 128
    return threshold_image(cv2.GaussianBlur(opacity, (3, 3), 0), 127)


def find_boundary(labels: Array) -> Array:
    """Return 255 on the pixels that have a neighbor with the other label."""
    return cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, _CROSS_KERNEL)


def fuse_labels(labels: Array, proposal: Array, boundary_cost: Array, background_cost: Array) -> Array:
    """Return `labels`, with each connected region in which `proposal` differs replaced if that lowers the cost.

    The cost is the sum of the uint8 `boundary_cost` on the boundary and of `background_cost` where the label is 0.
    """
    cost, proposal_cost = (
        cv2.add(cv2.copyTo(boundary_cost, find_boundary(candidate)), cv2.subtract(background_cost, candidate))
        for candidate in (labels, proposal)
    )
    region_count, regions = cv2.connectedComponents(cv2.dilate(cv2.bitwise_xor(labels, proposal), _CROSS_KERNEL))
    changed_mask = cost != proposal_cost
    savings = cost[changed_mask].astype(float) - proposal_cost[changed_mask]
    return np.where(
        (np.bincount(regions[changed_mask], savings, region_count) > 0).take(np.asarray(regions, np.intp)),
        proposal,
        labels,
    )
