"""Phase correlation, for translated tiles whose overlap has too little texture for feature matching."""

import logging
import math

import cv2
import numpy as np

from panoweave.geometry.types import Array, Image, Points, Size
from panoweave.imaging.correlation import compute_ncc
from panoweave.matching.tracking import get_tracking_image
from panoweave.model.matches import MatchOrigin, PairMatch, TiePoints
from panoweave.model.photo import Photo
from panoweave.runtime.cache import CacheKey, get_pixel_cache
from panoweave.runtime.executor import remote_task

logger = logging.getLogger(__name__)

PEAK_COUNT = 4
MIN_OVERLAP_PIXELS = 5
MIN_NCC = 0.3
CORRELATION_AREA_PIXELS = 12  # pixels per independent texture sample
MIN_Z_SCORE = 7.0
POSITION_TOLERANCE = 0.12  # stage position error, as a fraction of the tile size
_SPECTRUM_KEY = CacheKey[Array]("spectrum", transient=True)


@remote_task
def match_by_phase_correlation(photo_a: Photo, photo_b: Photo, expected_offset: Points | None) -> PairMatch | None:
    """Return the pair match of two translated tiles, or None if no correlation peak is significant.

    `expected_offset` is the approximate position of the origin of `photo_b` in `photo_a`, in pixels.
    """
    if photo_a.size != photo_b.size:
        return None
    raster_a, raster_b = get_tracking_image(photo_a).raster, get_tracking_image(photo_b).raster
    cross_spectrum = cv2.mulSpectrums(_get_spectrum(photo_a), _get_spectrum(photo_b), 0, conjB=True)
    surface = cv2.idft(cross_spectrum, flags=cv2.DFT_REAL_OUTPUT)
    period, candidates = np.array(surface.shape[::-1]), []
    if expected_offset is None:
        _suppress_peak(surface, np.zeros(2, int))  # dust and fixed-pattern noise peak at zero offset
    else:
        x, y = (
            np.abs((np.arange(n) - center + n / 2) % n - n / 2) > POSITION_TOLERANCE * n
            for n, center in zip(period, expected_offset * raster_a.scale, strict=True)
        )
        surface[y] = surface[:, x] = -np.inf
    for _ in range(PEAK_COUNT):
        peak = np.array(cv2.minMaxLoc(surface)[3])
        _suppress_peak(surface, peak)
        translations = peak - period * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])  # the DFT is periodic
        if expected_offset is not None:
            translations = translations[None, np.abs(translations - expected_offset * raster_a.scale).sum(1).argmin()]
        candidates += [
            (*_score_translation(raster_a.pixels, raster_b.pixels, translation), translation)
            for translation in translations
        ]
    (z_score, ncc, translation), second_best = sorted(candidates, key=lambda candidate: -candidate[0])[:2]
    threshold = max(MIN_Z_SCORE, 1.3 * second_best[0])
    logger.debug("Phase correlation: z_score=%.1f threshold=%.1f ncc=%.2f", z_score, threshold, ncc)
    if z_score < threshold or ncc < MIN_NCC:
        return None
    subpixel = translation.astype(float)
    for axis, step in enumerate(np.eye(2, dtype=int)):
        ncc_before, ncc_after = (
            _score_translation(raster_a.pixels, raster_b.pixels, translation + sign * step)[1] for sign in (-1, 1)
        )
        subpixel[axis] += np.clip((ncc_after - ncc_before) / max(2 * (2 * ncc - ncc_before - ncc_after), 1e-6), -1, 1)
    offset = raster_a.to_photo(subpixel) - raster_b.to_photo(np.zeros(2))
    return PairMatch(synthesize_tie_points(photo_a.size, photo_b.size, offset), ncc, origin=MatchOrigin.CORRELATED)


def synthesize_tie_points(size_a: Size, size_b: Size, offset: Points, count: int = 24) -> TiePoints:
    """Return tie points over the overlap of two tiles, with the origin of the second at `offset` in the first."""
    overlap_min, overlap_max = np.maximum(offset, 0), np.minimum(offset + size_b, size_a) - 1
    points = overlap_min + (np.arange(1, count + 1)[:, None] * (0.7549, 0.5698) % 1) * (overlap_max - overlap_min)
    return TiePoints(points, points - offset)


def _get_spectrum(photo: Photo) -> Array:
    def compute_spectrum() -> Array:
        detail = cv2.subtract(get_tracking_image(photo).raster.pixels, np.array(128.0), dtype=cv2.CV_32F)
        row_padding, column_padding = (cv2.getOptimalDFTSize(side) - side for side in detail.shape)
        spectrum = cv2.dft(np.pad(detail, ((0, row_padding), (0, column_padding))), flags=cv2.DFT_COMPLEX_OUTPUT)
        # Partial whitening keeps the peak sharp without amplifying high-frequency noise.
        whitened: Array = spectrum / np.sqrt(np.abs(spectrum.view(np.complex64)[..., 0]) + 1)[..., None]
        return whitened

    return get_pixel_cache().get_or_create(photo, _SPECTRUM_KEY, compute_spectrum)


def _suppress_peak(surface: Array, peak: Array) -> None:
    x, y = (np.arange(center - 3, center + 4) % side for center, side in zip(peak, surface.shape[::-1], strict=True))
    surface[np.ix_(y, x)] = -np.inf


def _score_translation(image_a: Image, image_b: Image, translation: Array) -> tuple[float, float]:
    """Return the z-score and the value of the normalized cross-correlation (NCC) over the overlap."""
    (x, y), (height, width) = translation.tolist(), image_a.shape
    if min(width - abs(x), height - abs(y)) < MIN_OVERLAP_PIXELS:
        return 0.0, 0.0
    overlap_a = image_a[max(y, 0) : height + min(y, 0), max(x, 0) : width + min(x, 0)]
    overlap_b = image_b[max(-y, 0) : height + min(-y, 0), max(-x, 0) : width + min(-x, 0)]
    ncc = float(compute_ncc(overlap_a, overlap_b, denominator_offset=0.5))
    return ncc * math.sqrt(overlap_a.size / CORRELATION_AREA_PIXELS), ncc
