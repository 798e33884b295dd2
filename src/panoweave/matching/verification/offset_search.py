"""Exhaustive search for other offsets at which two matched photos correlate, by masked NCC in the Fourier domain.

A copy of an object usually has the orientation and size of the original, so a false match still gives the rotation
and scale of the true one. The search needs no features, which a narrow or blurred overlap lacks.
"""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from panoweave.geometry.transforms import fit_planar_transform, transform_points
from panoweave.geometry.types import Array, Matrix
from panoweave.matching.verification.dense import apply_high_pass, get_dense_image
from panoweave.model.matches import TiePoints
from panoweave.model.photo import Photo

SEARCH_PIXEL_COUNT = 8000  # the geometric mean of both resampled photos
MAX_SCALE_RATIO = 3.0  # between the photos; it bounds the size of the transforms
MIN_OVERLAP_FRACTION = 0.05  # of the smaller resampled photo
MIN_PEAK_NCC = 0.5
MIN_PEAK_RATIO = 0.85  # to the NCC of the existing match; rounding an offset to search pixels costs the rest
MIN_EXACT_POINT_COUNT = 80
MAX_PEAK_COUNT = 3
PEAK_RADIUS = 5  # in search pixels
CONTRAST_SCALE = 12.0  # in gray levels; stronger detail is compressed, so that no single edge dominates


def find_rival_similarities(photo_a: Photo, photo_b: Photo, tie_points: TiePoints) -> Iterator[Matrix]:
    """Yield the similarity of `tie_points`, from a to b, translated to each comparable peak of the NCC, best first."""
    b_from_a = fit_planar_transform("similarity", tie_points.points_a, tie_points.points_b)
    area_a, area_b = math.prod(photo_a.size), math.prod(photo_b.size) / max(np.linalg.det(b_from_a), 1e-12)
    if not MAX_SCALE_RATIO**-2 < area_a / area_b < MAX_SCALE_RATIO**2:
        return
    scale = math.sqrt(SEARCH_PIXEL_COUNT / math.sqrt(area_a * area_b))
    detail_a, mask_a, search_from_a = _resample_detail(photo_a, scale * np.eye(2))
    detail_b, mask_b, search_from_b = _resample_detail(photo_b, scale * np.linalg.inv(b_from_a[:2, :2]))
    correlations, pixel_counts = _correlate_masked_images(detail_a, mask_a, detail_b, mask_b)
    surface = correlations * (pixel_counts > MIN_OVERLAP_FRACTION * min(mask_a.sum(), mask_b.sum()))
    # Element (y, x) compares pixel p of image a with pixel p + (x, y) − `zero_shift` of image b.
    zero_shift = np.array(detail_a.shape[::-1]) - 1
    peak = transform_points(search_from_b @ b_from_a @ np.linalg.inv(search_from_a), zero_shift[None] * 1.0)[0]
    own_ncc = _suppress_peak(surface, peak)
    # Few tie points give an inexact rotation and scale, which lower every peak but their own.
    min_ncc = max(MIN_PEAK_NCC, MIN_PEAK_RATIO * own_ncc if len(tie_points) >= MIN_EXACT_POINT_COUNT else 0)
    for _ in range(MAX_PEAK_COUNT):
        peak, translation = np.array(cv2.minMaxLoc(surface)[3]), np.eye(3)
        if _suppress_peak(surface, peak) < min_ncc:
            return
        translation[:2, 2] = peak - zero_shift
        yield np.linalg.inv(search_from_b) @ translation @ search_from_a


def _suppress_peak(surface: Array, peak: Array) -> float:
    """Set `surface` to 0 around `peak`, given as (x, y), and return its previous maximum there."""
    (left, top), (right, bottom) = np.maximum([peak - PEAK_RADIUS, peak + PEAK_RADIUS + 1], 0).astype(int)
    window = surface[top:bottom, left:right]
    maximum = float(window.max(initial=0))
    window[:] = 0
    return maximum


def _resample_detail(photo: Photo, linear_part: Matrix) -> tuple[Array, Array, Matrix]:
    """Return the detail of `photo` under the 2 × 2 `linear_part`, its 0-or-1 mask, and the transform from the photo."""
    image, search_from_photo = get_dense_image(photo), np.eye(3)
    corners = (np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * photo.size) @ linear_part.T
    search_from_photo[:2] = np.column_stack([linear_part, -corners.min(0)])
    size, scale = np.ceil(np.ptp(corners, axis=0)).astype(int).tolist(), math.sqrt(np.linalg.det(linear_part))

    def warp_pixels(pixels: Array) -> Array:
        raster = image.raster.replace_pixels(pixels).resize_to_scale(min(scale, image.raster.scale))
        photo_from_raster = np.diag([1 / raster.scale, 1 / raster.scale, 1])
        photo_from_raster[:2, 2] = raster.to_photo(np.zeros(2))
        return cv2.warpAffine(raster.pixels, (search_from_photo @ photo_from_raster)[:2], size)

    mask = (warp_pixels(image.valid_mask) == 255).astype(np.float32)
    (detail,) = apply_high_pass([warp_pixels(image.raster.pixels)], mask)
    return detail / (np.abs(detail) + np.float32(CONTRAST_SCALE)), mask, search_from_photo


def _correlate_masked_images(detail_a: Array, mask_a: Array, detail_b: Array, mask_b: Array) -> tuple[Array, Array]:
    """Return the NCC of two zero-mean images and the pixel count of their overlap, for every translation."""
    height, width = (cv2.getOptimalDFTSize(a + b - 1) for a, b in zip(mask_a.shape, mask_b.shape, strict=True))

    def compute_spectrum(image: Array) -> Array:
        padding = (0, height - image.shape[0], 0, width - image.shape[1], cv2.BORDER_CONSTANT)
        return cv2.dft(cv2.copyMakeBorder(image, *padding), nonzeroRows=len(image))

    spectra_a = [compute_spectrum(cv2.flip(image, -1)) for image in (detail_a, detail_a**2, mask_a)]
    spectra_b = [compute_spectrum(image) for image in (detail_b, detail_b**2, mask_b)]
    products, energies_a, energies_b, pixel_counts = (
        cv2.idft(cv2.mulSpectrums(spectra_a[a], spectra_b[b], 0), flags=cv2.DFT_SCALE | cv2.DFT_REAL_OUTPUT)
        for a, b in ((0, 0), (1, 2), (2, 1), (2, 2))
    )
    return products / np.sqrt(np.abs(energies_a * energies_b) + 1), pixel_counts
