"""Fitting of one motion model to a connected view graph, with rejection of loop-inconsistent pairs."""

import logging
import math
from collections.abc import Collection, Mapping

import numpy as np
from msgspec.structs import replace

from panoweave.alignment.bundle_adjustment import FIXED_SIGMA, BundleAdjuster, Cameras, LensPrior
from panoweave.alignment.initialization import (
    InitialPoses,
    build_confidence_tree,
    compute_initial_poses,
    measure_loop_revolutions,
)
from panoweave.alignment.residuals import TiePointBatch, compute_geometric_mean_error
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.transforms import Motion
from panoweave.geometry.types import Array, Pair
from panoweave.model.matches import MatchOrigin, PairMatch, PairMatches
from panoweave.record import Record

logger = logging.getLogger(__name__)

COARSE_POINTS_PER_PAIR = 16  # during model selection
HELD_OUT_POINTS_PER_PAIR = 32
MAX_TIE_POINT_COUNT = 100_000  # per bundle adjustment; bounds its memory
LOOP_CLOSURE_TOLERANCE = 0.005  # in revolutions; within it the focal length is not rescaled
MAX_UNTESTED_FOCAL_CHANGE = 0.06  # log ratio; a larger loop-closing change is tested against no change
MAX_PAIR_ERROR = 20.0  # lower-quartile error that rejects a pair, in thousandths of the diagonal
STRIP_ERROR_SCALE = 4.0


class CameraFit(Record, eq=False):
    """Cameras fitted under one motion model, with the inlier pairs and the errors."""

    motion: Motion
    cameras: Cameras
    priors: Mapping[int, LensPrior]
    pair_matches: PairMatches  # those consistent with `cameras`
    pair_errors: Mapping[Pair, float]  # geometric mean per measured pair, in thousandths of the diagonal

    @property
    def mean_error(self) -> float:
        """The geometric mean of `pair_errors`."""
        return self.compute_mean_error(self.pair_errors)

    @property
    def is_strip(self) -> bool:
        """Whether the camera moved along a scene with depth, so that only one depth layer can be aligned."""
        return _has_attitude_prior(self.priors)

    def compute_mean_error(self, pairs: Collection[Pair]) -> float:
        """Return the geometric mean error of `pairs`, or 0 if `pairs` is empty."""
        return math.exp(sum(math.log(self.pair_errors[pair]) for pair in pairs) / len(pairs)) if pairs else 0.0


def fit_cameras(
    motion: Motion, priors: Mapping[int, LensPrior], pair_matches: PairMatches, preferred_pair: Pair | None = None
) -> CameraFit:
    """Fit cameras to `pair_matches`. `preferred_pair` takes precedence over the pairs that contradict it."""
    points_per_pair = _limit_points_per_pair(COARSE_POINTS_PER_PAIR, pair_matches)
    fitted_matches = _select_fitted_points(pair_matches, priors)
    batch = TiePointBatch(fitted_matches, points_per_pair, priors)
    lenses = [priors[photo_index].lens for photo_index in batch.lens_photo_indices]
    parents = build_confidence_tree(motion, batch, lenses, pair_matches, preferred_pair)

    def fit_from_poses(initial_poses: InitialPoses) -> CameraFit:
        closure_errors = dict(zip(pair_matches, initial_poses.closure_errors, strict=True))
        consistent_matches = {
            (a, b): pair_match
            for (a, b), pair_match in fitted_matches.items()
            if closure_errors[a, b] < 1 or parents[a] == b or parents[b] == a or pair_match.origin == MatchOrigin.GIVEN
        }
        cameras = initial_poses.cameras
        if len(consistent_matches) >= len(parents):
            adjuster = BundleAdjuster(motion, priors, consistent_matches, points_per_pair)
            cameras = adjuster.adjust_cameras(cameras, per_pair_loss_scale=True, max_iterations=5)
        initial_fit = CameraFit(motion, cameras, priors, consistent_matches, {})
        return refine_fit(initial_fit, pair_matches, COARSE_POINTS_PER_PAIR)

    initial_poses = compute_initial_poses(motion, batch, lenses, parents)
    revolutions = measure_loop_revolutions(initial_poses, pair_matches) if motion == "rotation" else None
    if not revolutions or all(prior.standard_deviations[0] <= FIXED_SIGMA for prior in priors.values()):
        return fit_from_poses(initial_poses)
    # Under a wrong focal length, the pair that closes a 360° loop has the error of a false match.
    closed_poses, rescaled_lenses = initial_poses, lenses
    for _ in range(3):
        if revolutions and abs(revolutions - 1) > LOOP_CLOSURE_TOLERANCE:
            rescaled_lenses = [_scale_focal_length(lens, revolutions) for lens in rescaled_lenses]
            closed_poses = compute_initial_poses(motion, batch, rescaled_lenses, parents)
            revolutions = measure_loop_revolutions(closed_poses, pair_matches)
    closed_fit = fit_from_poses(closed_poses)
    if abs(math.log(rescaled_lenses[0].focal / lenses[0].focal)) < MAX_UNTESTED_FOCAL_CHANGE:
        return closed_fit
    unclosed_fit = fit_from_poses(initial_poses)
    logger.debug("Loop closure: closed_error=%.3f unclosed_error=%.3f", closed_fit.mean_error, unclosed_fit.mean_error)
    return closed_fit if closed_fit.mean_error < 1.6 * unclosed_fit.mean_error else unclosed_fit


def refine_fit(initial_fit: CameraFit, pair_matches: PairMatches, points_per_pair: int) -> CameraFit:
    """Bundle-adjust `initial_fit` on `pair_matches`, and reject the pairs that remain inconsistent."""
    points_per_pair = _limit_points_per_pair(points_per_pair, pair_matches)
    fitted_matches = _select_fitted_points(pair_matches, initial_fit.priors)
    adjuster = BundleAdjuster(initial_fit.motion, initial_fit.priors, fitted_matches, points_per_pair)
    cameras = adjuster.adjust_cameras(initial_fit.cameras)
    point_errors = adjuster.compute_reprojection_errors(cameras)
    quartile_errors = np.sort(point_errors, axis=1)[:, point_errors.shape[1] // 4]
    threshold = max(MAX_PAIR_ERROR / 4, min(MAX_PAIR_ERROR, 15 * float(np.median(quartile_errors))))
    if initial_fit.is_strip:  # the pairs of a loop may be aligned on different depth layers
        threshold = STRIP_ERROR_SCALE * MAX_PAIR_ERROR
    # A guided match starts at the predicted position, so its error is parallax, not a repeated pattern.
    guided_scale = 4.0 if threshold == MAX_PAIR_ERROR else 1.0
    threshold_scales = {MatchOrigin.GIVEN: math.inf, MatchOrigin.ASSUMED: math.inf, MatchOrigin.GUIDED: guided_scale}
    inlier_matches = {}
    for (pair, pair_match), quartile_error in zip(pair_matches.items(), quartile_errors.tolist(), strict=True):
        max_error = threshold * threshold_scales.get(pair_match.origin, 1.0)
        if quartile_error < max_error:
            inlier_matches[pair] = pair_match
        else:
            logger.debug("Rejected pair: pair=%s quartile_error=%.2f max_error=%.2f", pair, quartile_error, max_error)
    mean_errors = zip(pair_matches.items(), compute_geometric_mean_error(point_errors).tolist(), strict=True)
    pair_errors = {pair: error for (pair, pair_match), error in mean_errors if pair_match.origin != MatchOrigin.ASSUMED}
    return replace(initial_fit, cameras=cameras, pair_matches=inlier_matches, pair_errors=pair_errors)


def compute_held_out_errors(fit: CameraFit, pair_matches: PairMatches) -> Array:
    """Return the errors, shape (pair_count, point_count), of tie points that `fit_cameras` does not use."""
    fitted_matches = _select_fitted_points(pair_matches, fit.priors)
    held_out_matches = {pair: _select_held_out_points(pair_match) for pair, pair_match in fitted_matches.items()}
    points_per_pair = _limit_points_per_pair(HELD_OUT_POINTS_PER_PAIR, pair_matches)
    adjuster = BundleAdjuster(fit.motion, fit.priors, held_out_matches, points_per_pair)
    return adjuster.compute_reprojection_errors(fit.cameras)


def _has_attitude_prior(priors: Mapping[int, LensPrior]) -> bool:
    return math.isfinite(next(iter(priors.values())).attitude_sigma)


def _select_fitted_points(pair_matches: PairMatches, priors: Mapping[int, LensPrior]) -> PairMatches:
    """Return `pair_matches`; for a strip, with only the tie points of each pair's dominant depth layer."""
    if not _has_attitude_prior(priors):
        return pair_matches
    return {pair: _select_dominant_layer(pair_match) for pair, pair_match in pair_matches.items()}


def _select_dominant_layer(pair_match: PairMatch) -> PairMatch:
    """Keep the half of the tie points whose displacements agree best. Tracked points sample the overlap by area."""
    tie_points = pair_match.tie_points
    if len(tie_points) < 2 * COARSE_POINTS_PER_PAIR or pair_match.origin is MatchOrigin.GIVEN:
        return pair_match
    displacements = (tie_points.points_b - tie_points.points_a) @ (1, 1j)
    distances = np.abs(displacements[:: len(tie_points) // 64 + 1, None] - displacements)
    mode_distances = distances[np.percentile(distances, 35, axis=1).argmin()]
    return replace(pair_match, tie_points=tie_points[mode_distances <= np.median(mode_distances)])


def _select_held_out_points(pair_match: PairMatch) -> PairMatch:
    """Return `pair_match` without the tie points of the coarse fit, unless too few would remain."""
    has_spare_points = len(pair_match.tie_points) >= 1.5 * COARSE_POINTS_PER_PAIR
    return replace(pair_match, tie_points=pair_match.tie_points[COARSE_POINTS_PER_PAIR * has_spare_points :])


def _limit_points_per_pair(requested_count: int, pair_matches: PairMatches) -> int:
    return max(4, min(requested_count, MAX_TIE_POINT_COUNT // len(pair_matches)))


def _scale_focal_length(lens: Lens, factor: float) -> Lens:
    return replace(lens, focal=lens.focal * factor)
