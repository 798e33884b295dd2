"""Photometric similarity of two photos, robust to blur, noise and exposure."""

import cv2
import numpy as np

from panoweave.geometry.transforms import is_inside_image, transform_points
from panoweave.geometry.types import Array, Matrix
from panoweave.imaging.correlation import compute_ncc
from panoweave.inputs.preview import get_preview
from panoweave.model.photo import Photo

COMPARISON_SIZE = 64  # pixels along the longer side of a photo
HIGH_PASS_SIGMA = 4.0  # in pixels at `COMPARISON_SIZE`
MIN_SAME_VIEW_NCC = 0.6


def is_same_view(photo_a: Photo, photo_b: Photo) -> bool:
    """Return whether both photos show the same view, as in a bracket, even if few points can be tracked."""
    grays = (get_preview(photo).gray.pixels for photo in (photo_a, photo_b))
    thumbnails = (cv2.resize(gray, (24, 24), interpolation=cv2.INTER_AREA) for gray in grays)
    laplacians = (cv2.Laplacian(np.log(thumbnail + np.float32(8)), -1) for thumbnail in thumbnails)
    return bool(compute_ncc(*laplacians) > MIN_SAME_VIEW_NCC)


def compute_overlap_similarity(photo_a: Photo, photo_b: Photo, b_from_a: Matrix) -> float:
    """Return the NCC of the high-pass filtered overlap, which is low for a match of repeated structures."""
    raster_a, raster_b = (
        get_preview(photo).gray.resize_to_scale(COMPARISON_SIZE / max(photo.size)) for photo in (photo_a, photo_b)
    )
    points_a = raster_a.to_photo(np.indices(raster_a.size, float).T)
    points_b = transform_points(b_from_a, points_a.reshape(-1, 2)).reshape(points_a.shape)
    overlap = is_inside_image(points_b, photo_b.size)
    for photo, coordinates in ((photo_a, points_a), (photo_b, points_b)):
        if valid_mask := get_preview(photo).valid_mask:
            overlap &= valid_mask.sample_points(coordinates) == 255
    if overlap.sum() < 20:  # too few pixels for a meaningful NCC
        return 1.0
    detail_a = _apply_masked_high_pass(raster_a.pixels, overlap)
    detail_b = _apply_masked_high_pass(raster_b.sample_points(points_b), overlap)
    return float(compute_ncc(detail_a, detail_b))


def _apply_masked_high_pass(image: Array, mask: Array) -> Array:
    weights = mask.astype(np.float32)
    weighted_sum, weight_sum = (
        cv2.GaussianBlur(values, (0, 0), HIGH_PASS_SIGMA)[mask] for values in (image * weights, weights)
    )
    detail: Array = image[mask] - weighted_sum / weight_sum
    return detail
