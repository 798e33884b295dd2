"""Two-view geometric verification of feature matches."""

import logging
import math
from functools import partial

import numpy as np

from panoweave.features.base import Features
from panoweave.geometry.transforms import is_inside_image, transform_points
from panoweave.geometry.types import Array, Matrix, Points
from panoweave.matching.descriptors import PutativeMatches, match_descriptors
from panoweave.matching.estimators.consensus import compute_squared_errors
from panoweave.matching.estimators.registry import ESTIMATORS
from panoweave.matching.tracking import track_points
from panoweave.matching.verification.photometric import compute_overlap_similarity, is_same_view
from panoweave.model.matches import PairMatch, TiePoints
from panoweave.model.photo import Photo
from panoweave.numerics.neighbors import compute_motion_consistency_mask
from panoweave.options import Auto, EstimatorName
from panoweave.record import Record
from panoweave.runtime.executor import remote_task

logger = logging.getLogger(__name__)

INLIER_TOLERANCE = 0.005  # fraction of the photo diagonal
MIN_INLIER_COUNT = 6
MIN_TRACKED_COUNT, MIN_TRACKED_RATIO = 12, 0.3  # to accept a pair that fails the inlier test
MAX_PARALLAX = 30  # homography error of a true match, in multiples of the tolerance
MAX_ANISOTROPY, MAX_SCALE_CHANGE = 3, 12  # between the two photos
MAX_OVERLAY_FRACTION = 0.4  # a smaller static region is a caption, dust or the rig


class MatcherSettings(Record):
    """Settings of descriptor matching and two-view verification."""

    estimator: Auto | EstimatorName = "auto"
    ratio_threshold: float = 0.8
    threshold_scale: float = 1.0  # scales Brown and Lowe's inlier count threshold
    tracked_point_count: int = 300  # per overlap
    ignore_static: bool = False  # discard matches with no displacement between the photos


@remote_task
def match_photo_pair(
    photo_a: Photo, photo_b: Photo, features_a: Features, features_b: Features, settings: MatcherSettings
) -> PairMatch | None:
    """Match and verify the features of two photos; return None if the photos do not overlap."""
    matches = match_descriptors(features_a, features_b, (photo_a.size, photo_b.size), settings.ratio_threshold)
    return verify_matches(photo_a, photo_b, matches, settings)


def verify_matches(
    photo_a: Photo, photo_b: Photo, matches: PutativeMatches, settings: MatcherSettings
) -> PairMatch | None:
    """Return the pair match that `matches` support, or None. Matches on a static overlay are discarded."""
    tolerance = INLIER_TOLERANCE * math.hypot(*photo_b.size)
    displaced = np.hypot(*(matches.target - matches.source).T) > tolerance
    if settings.ignore_static:
        return _verify_homography(photo_a, photo_b, matches[displaced], tolerance, settings)
    pair_match = _verify_homography(photo_a, photo_b, matches, tolerance, settings)
    if not pair_match or not _is_static_overlay(pair_match, tolerance):
        return pair_match
    logger.debug("Static overlay: photo_a=%s photo_b=%s", photo_a.name, photo_b.name)
    if displaced_match := _verify_homography(photo_a, photo_b, matches[displaced], tolerance, settings):
        return displaced_match
    return pair_match if is_same_view(photo_a, photo_b) else None


def _is_static_overlay(pair_match: PairMatch, tolerance: float) -> bool:
    if pair_match.tracked_ratio >= MAX_OVERLAY_FRACTION:
        return False
    displacements = pair_match.tie_points.points_a - pair_match.tie_points.points_b
    return bool(np.median(np.hypot(*displacements.T)) < tolerance / 4)


def _verify_homography(
    photo_a: Photo, photo_b: Photo, matches: PutativeMatches, tolerance: float, settings: MatcherSettings
) -> PairMatch | None:
    if len(matches) < MIN_INLIER_COUNT:
        return None
    model = ESTIMATORS[settings.estimator](matches, "homography", tolerance, np.random.default_rng(len(matches)))
    if model is None:
        return None
    inliers = compute_squared_errors(model, matches) < tolerance**2
    if inliers.sum() < MIN_INLIER_COUNT or not _is_plausible_homography(model, matches[inliers], tolerance):
        return None
    transferred = transform_points(model, matches.source)
    inliers |= _find_parallax_inliers(transferred, matches, tolerance)
    b_from_a, a_from_b = partial(transform_points, model), partial(transform_points, np.linalg.inv(model))
    in_overlap = is_inside_image(transferred, photo_b.size) & is_inside_image(a_from_b(matches.target), photo_a.size)
    in_overlap |= inliers
    # Brown and Lowe's test, from the inlier probabilities in the overlap of a true and of a false pair.
    is_significant = inliers.sum() > settings.threshold_scale * (8 + 0.3 * in_overlap.sum())
    inlier_points = TiePoints(matches.source[inliers], matches.target[inliers])
    tracked, attempted_count = track_points(
        photo_a, photo_b, b_from_a, a_from_b, inlier_points, settings.tracked_point_count
    )
    tracked_ratio = len(tracked) / max(attempted_count, 1)
    is_tracked = len(tracked) >= MIN_TRACKED_COUNT and tracked_ratio >= MIN_TRACKED_RATIO * settings.threshold_scale
    logger.debug(
        "Two-view test: photo_a=%s photo_b=%s inlier_count=%d is_significant=%s tracked_ratio=%.2f is_tracked=%s",
        *(photo_a.name, photo_b.name, len(inlier_points), is_significant, tracked_ratio, is_tracked),
    )
    if not (is_significant or is_tracked):
        return None
    # A lowered threshold admits repeated patterns, so also verify the overlap photometrically.
    if settings.threshold_scale < 1 and compute_overlap_similarity(photo_a, photo_b, model) < 0.7 - 0.3 * tracked_ratio:
        logger.debug("Rejected by overlap NCC: photo_a=%s photo_b=%s", photo_a.name, photo_b.name)
        return None
    tie_points = tracked if len(tracked) >= max(10, 0.2 * len(inlier_points)) else inlier_points
    return PairMatch(tie_points, tracked_ratio, TiePoints(matches.source, matches.target), inliers)


def _is_plausible_homography(model: Matrix, inliers: PutativeMatches, tolerance: float) -> bool:
    """Return whether `model` has no reflection or extreme scale, and `inliers` are not degenerate."""
    centroid = inliers.source.mean(0)
    transferred = transform_points(model, centroid + np.array([[0, 0], [1, 0], [0, 1]]))
    jacobian = transferred[1:] - transferred[0]
    if not np.isfinite(jacobian).all() or np.linalg.det(jacobian) <= 0:
        return False
    max_scale, min_scale = np.linalg.svd(jacobian, compute_uv=False)
    principal_sigmas = np.sqrt(np.abs(np.linalg.eigvalsh(np.cov(inliers.target.T))))
    is_scale_valid = (
        max_scale < MAX_ANISOTROPY * min_scale and max_scale < MAX_SCALE_CHANGE and min_scale > 1 / MAX_SCALE_CHANGE
    )
    return bool(is_scale_valid and principal_sigmas[0] > 0.25 * tolerance and principal_sigmas[1] > 2 * tolerance)


def _find_parallax_inliers(transferred: Points, matches: PutativeMatches, tolerance: float) -> Array:
    """Return a mask of the matches whose homography residual is consistent with those of their neighbors."""
    residuals = matches.target - transferred
    candidates = np.flatnonzero(np.hypot(*residuals.T) < MAX_PARALLAX * tolerance)
    inlier_mask = np.zeros(len(matches), bool)
    inlier_mask[candidates] = compute_motion_consistency_mask(
        matches.target[candidates], residuals[candidates], 0.7 * tolerance, max_gradient=0.2
    )
    return inlier_mask
