"""Refinement of a seam in a band around its defects, by a minimum cut on the error at a higher resolution.

The watershed minimizes the largest error on a seam, so it may prefer a long detour to a short crossing. The minimum
cut minimizes the sum, but is too slow for a whole overlap.
"""

import math

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.composite.seams.cost import compute_defects, compute_structure_error
from panoweave.composite.seams.cut import SeamCut
from panoweave.composite.seams.watershed import BACKGROUND, FOREGROUND, fuse_labels
from panoweave.geometry.types import Array
from panoweave.inputs.preview import compute_pyramid_scale

MIN_REFINED_ERROR = 17  # in 8-bit levels
BAND_RADIUS = 0.07  # fraction of the diagonal
MAX_FINE_SCALE = 0.5  # finer detail is mostly noise and demosaicing error
MAX_FINE_PIXEL_COUNT = 7e6
MIN_COSTED_ERROR, MAX_COSTED_ERROR = 10, 25  # the cost rises quadratically in between, and slowly above


def refine_cut(cut: SeamCut) -> SeamCut:
    """Return `cut` with the seam moved within a band around its visible errors, where that lowers their sum."""
    overlap, defect_mask = cut.overlap, cut.find_seam_pixels(MIN_REFINED_ERROR)
    if not (overlap.provider.has_detail and defect_mask.any()):
        return cut
    scale, radius = overlap.foreground.scale, round(BAND_RADIUS * math.hypot(*overlap.foreground.size)) + 1
    factor = round(min(MAX_FINE_SCALE, compute_pyramid_scale(overlap.layer.photo.size, MAX_FINE_PIXEL_COUNT)) / scale)
    band_mask = cv2.dilate(defect_mask.view(np.uint8), np.ones((2 * radius - 1,) * 2, np.uint8))
    labels, error, lower_defects = cut.labels.copy(), cut.error.copy(), overlap.lower_defects[cut.box.slices]
    for window in cut.find_windows(defect_mask, radius):
        slices = window.slices
        if factor > overlap.detail_factor:
            fine_images = overlap.sample_detail(window.add_offset(*cut.box[:2]), factor)
            error[slices] = np.maximum(error[slices], compute_structure_error(*fine_images, window.size, scale))
        current_seeds = np.where(labels[slices] > 0, np.uint8(FOREGROUND), np.uint8(BACKGROUND))
        seeds = np.where(band_mask[slices] > 0, cut.fixed_seeds[slices], current_seeds)
        excess = np.clip(error[slices], MIN_COSTED_ERROR, MAX_COSTED_ERROR) - MIN_COSTED_ERROR
        proposal = _segment_minimum_cut(1 + excess**2 * (0.5 + error[slices] / 40), seeds)
        labels[slices] = fuse_labels(labels[slices], proposal, compute_defects(error[slices]), lower_defects[slices])
    return replace(cut, labels=labels, error=error)


def _segment_minimum_cut(cost: Array, seeds: Array) -> Array:
    """Return 255 in the `FOREGROUND` segment of `seeds` and 0 in the other, with the least boundary `cost`."""
    # OpenCV's edge weight is the squared color difference of two images, and their masks are the terminals.
    cv2.ocl.setUseOpenCL(False)  # for this worker thread: the first `UMat` would otherwise start OpenCL
    images = [cv2.UMat(cv2.merge([plane] * 3)) for plane in (np.sqrt(cost), np.zeros_like(cost))]
    masks = [cv2.UMat((seeds != label) * np.uint8(255)) for label in (BACKGROUND, FOREGROUND)]
    finder = cv2.detail.GraphCutSeamFinder("COST_COLOR", 1e6, 0)
    return np.asarray(finder.find(images, [(0, 0), (0, 0)], masks)[0].get())
