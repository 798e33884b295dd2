"""Selection among the homographies that a repeated pattern admits, by the content that is not repeated."""

import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.features.base import Features, dequantize_descriptors
from panoweave.geometry.transforms import PlanarMotion, fit_planar_transform, transform_points
from panoweave.geometry.types import Array, Matrix, Size
from panoweave.matching.descriptors import PutativeMatches, select_matches
from panoweave.matching.estimators.consensus import compute_squared_errors, refine_model, run_sample_consensus
from panoweave.matching.tracking import track_points
from panoweave.matching.verification.dense import OverlapScore, OverlapVerdict, score_overlap
from panoweave.matching.verification.offset_search import find_rival_similarities
from panoweave.matching.verification.two_view import INLIER_TOLERANCE, MatcherSettings, verify_matches
from panoweave.model.matches import PairMatch, TiePoints
from panoweave.model.photo import Photo
from panoweave.record import Record
from panoweave.runtime.executor import remote_task

logger = logging.getLogger(__name__)

MIN_TWIN_SIMILARITY = 0.9  # of two descriptors of one photo
MIN_CANDIDATE_SIMILARITY = 0.7  # of two descriptors of different photos
SIMILARITY_SCALE = 0.06  # a match that is less similar by this much has 1/e of the weight
MIN_PEAK_WEIGHT = 1.5
MIN_REPEATED_FRACTION = 0.4  # of the features of a repetitive photo
PROBE_FEATURE_COUNT = 64
MIN_PERIOD = 0.03  # fraction of the diagonal; also the bin size of the displacement histogram
MIN_PEAK_MATCH_COUNT = 7
MIN_BLOCK_COUNT = 10  # textured, in the overlap of a hypothesis
MIN_ALIGNED_FRACTION = 0.75  # of a hypothesis
MIN_UNIQUE_BLOCK_COUNT = 2
MIN_FLAWLESS_FRACTION = 0.9  # of the blocks of a hypothesis that are aligned
MIN_REGION_BLOCK_COUNT = 4  # of a contradicted region that is not noise
ERROR_TOLERANCE = 0.02  # a smaller difference between the errors of two hypotheses is noise
MIN_RIVAL_BLOCK_COUNT = 4  # textured, in a narrow overlap that is well aligned
RIVAL_POINT_COUNT = 60  # tracked per offset
# These three bound the cost of a pair.
MAX_CANDIDATE_COUNT = 6000
MAX_HYPOTHESIS_COUNT = 80
MAX_EXCESS_FAILURE_COUNT = 3  # histogram peaks that fail verification, beyond the number that pass
_RIVAL_MOTIONS: tuple[PlanarMotion, ...] = ("similarity", "homography")


class PairResolution(NamedTuple):
    pair_match: PairMatch | None
    error: float  # 1 minus the mean NCC of its overlap
    has_rival: bool  # another hypothesis also aligns its overlap
    is_changed: bool  # it replaces the existing match, or marks it as ambiguous


class _Hypothesis(Record, eq=False):
    score: OverlapScore
    inliers: PutativeMatches | None  # None for the existing match

    @property
    def error(self) -> float:
        return 1 - self.score.mean_correlation

    @property
    def has_contradicted_region(self) -> bool:
        return bool(np.count_nonzero(self.score.contradicted_region) >= MIN_REGION_BLOCK_COUNT)

    @property
    def max_close_error(self) -> float:
        """The error up to which another hypothesis is not clearly worse."""
        return 2 * self.error + ERROR_TOLERANCE

    @property
    def max_plausible_error(self) -> float:
        """The error of another hypothesis up to which moving objects may explain the difference."""
        return 6 * self.error + 0.05


def is_repetitive(features: Features, size: Size) -> bool:
    """Return whether many of the `features` of a photo of `size` have a twin elsewhere in it."""
    if len(features) < PROBE_FEATURE_COUNT:
        return False
    probes = slice(None, None, len(features) // PROBE_FEATURE_COUNT)
    descriptors, positions = dequantize_descriptors(features.descriptors), features.points @ (1, 1j)
    rows, columns = np.nonzero(descriptors[probes] @ descriptors.T > MIN_TWIN_SIMILARITY)
    is_distant = np.abs(positions[probes][rows] - positions[columns]) > MIN_PERIOD * math.hypot(*size)
    return len(set(rows[is_distant].tolist())) > MIN_REPEATED_FRACTION * len(positions[probes])


@remote_task
def resolve_repeated_pattern(
    photo_a: Photo, photo_b: Photo, features_a: Features, features_b: Features, existing: PairMatch | None
) -> PairResolution:
    """Return the match that the pixels support best: `existing`, or another repetition of the pattern."""
    model = None
    if existing:
        model = fit_planar_transform("homography", existing.tie_points.points_a, existing.tie_points.points_b)
    candidates, weights = _match_all_twins(features_a, features_b, (photo_a.size, photo_b.size))
    hypotheses = list(islice(_generate_hypotheses(photo_a, photo_b, candidates, weights, model), MAX_HYPOTHESIS_COUNT))
    if existing and model is not None:
        hypotheses.insert(0, _Hypothesis(_score_model(photo_a, photo_b, model), None))
        if len(hypotheses) == 1:
            similarities = list(find_rival_similarities(photo_a, photo_b, existing.tie_points))
            max_error = hypotheses[0].error + ERROR_TOLERANCE
            hypotheses += _track_rival_hypotheses(photo_a, photo_b, similarities, existing, max_error)
            if len(hypotheses) == 1 and _has_better_coarse_rival(photo_a, photo_b, similarities, model):
                return PairResolution(replace(existing, is_ambiguous=True), hypotheses[0].error, True, True)
    has_rival = any(hypothesis.inliers for hypothesis in hypotheses)
    if not has_rival:
        return PairResolution(existing, hypotheses[0].error if hypotheses else 1.0, has_rival=False, is_changed=False)
    best, is_ambiguous = _select_hypothesis(hypotheses)
    pair_match = verify_matches(photo_a, photo_b, best.inliers, MatcherSettings()) if best.inliers else existing
    if not pair_match:
        pair_match, best, is_ambiguous = existing, hypotheses[0], True
    elif not is_ambiguous and all(other is best or other.error > best.max_plausible_error for other in hypotheses):
        # Defeating poor hypotheses does not prove unique detail, and features miss a repetition in a narrow overlap.
        similarities = list(find_rival_similarities(photo_a, photo_b, pair_match.tie_points))
        is_ambiguous = any(_track_rival_hypotheses(photo_a, photo_b, similarities, pair_match, best.max_close_error))
    is_changed = is_ambiguous or pair_match is not existing
    return PairResolution(pair_match and replace(pair_match, is_ambiguous=is_ambiguous), best.error, True, is_changed)


def _select_hypothesis(hypotheses: Sequence[_Hypothesis]) -> tuple[_Hypothesis, bool]:
    """Return the best of `hypotheses`, and whether another may as well be the true one."""
    unique_counts, defeat_counts = _compare_blocks([hypothesis.score for hypothesis in hypotheses])
    margins = unique_counts - defeat_counts
    errors = np.array([hypothesis.error for hypothesis in hypotheses])
    logger.debug("Hypotheses: unique_counts=%s defeat_counts=%s errors=%s", unique_counts, defeat_counts, errors)
    margins[errors > hypotheses[int(errors.argmin())].max_plausible_error] = 0
    if np.count_nonzero(margins >= max(MIN_UNIQUE_BLOCK_COUNT, margins.max() / 2)) == 1:
        best = hypotheses[int(margins.argmax())]
        # A region that differs may be a moving object, or the part in which a copy differs from the original.
        rivals = (other for other in hypotheses if other is not best and other.error < best.max_close_error)
        is_flawed = best.has_contradicted_region or best.score.aligned_fraction < MIN_FLAWLESS_FRACTION
        return best, is_flawed and not all(other.has_contradicted_region for other in rivals)
    # Without unique content, only a much lower error overrules the existing match.
    best = min(hypotheses, key=lambda hypothesis: hypothesis.error * (1 if hypothesis.inliers else 0.3))
    is_close = any(other is not best and other.error < best.max_close_error for other in hypotheses)
    # A small overlap may have the lowest error only because it misses every stain and moving object.
    is_unconfirmed = bool(best.inliers) and len(hypotheses) > 2 and not unique_counts[hypotheses.index(best)]
    return best, is_close or is_unconfirmed


def _match_all_twins(
    features_a: Features, features_b: Features, photo_sizes: tuple[Size, Size]
) -> tuple[PutativeMatches, Array]:
    """Return the matches that the ratio test would reject too, and weights that favor similar, unique ones."""
    similarity = dequantize_descriptors(features_a.descriptors) @ dequantize_descriptors(features_b.descriptors).T
    thresholds = np.maximum(MIN_CANDIDATE_SIMILARITY, 2 * similarity.max(1, keepdims=True, initial=0) - 1.02)
    indices_a, indices_b = np.divmod(np.flatnonzero(similarity > thresholds), max(len(features_b), 1))
    likelihoods = np.exp((similarity[indices_a, indices_b] - 1) / SIMILARITY_SCALE)
    weights = likelihoods / np.sqrt(np.bincount(indices_a)[indices_a])
    order = np.argsort(-weights, kind="stable")[:MAX_CANDIDATE_COUNT]
    return select_matches(features_a, features_b, indices_a[order], indices_b[order], photo_sizes), weights[order]


def _generate_hypotheses(
    photo_a: Photo, photo_b: Photo, matches: PutativeMatches, weights: Array, existing_model: Matrix | None
) -> Iterator[_Hypothesis]:
    """Yield the verified homography of each peak of the displacement histogram, except that of `existing_model`."""
    diagonal, rng = math.hypot(*photo_b.size), np.random.default_rng(len(matches))
    tolerance, bin_size = INLIER_TOLERANCE * diagonal, MIN_PERIOD * diagonal
    if not len(matches):
        return
    bins = ((matches.target - matches.source) // bin_size).astype(int)
    bins -= bins.min(0)
    width, height = bins.max(0) + 1
    remaining = np.ones(len(matches), bool)
    if existing_model is not None:
        remaining = compute_squared_errors(existing_model, matches) > bin_size**2
    failure_count = 0
    while failure_count < MAX_EXCESS_FAILURE_COUNT and remaining.any():
        votes = np.bincount(bins[remaining] @ (1, width), weights[remaining], width * height).reshape(height, width)
        kernel = np.array([1, 1.5, 1])
        smoothed = cv2.sepFilter2D(np.asarray(votes, float), -1, kernel, kernel, borderType=cv2.BORDER_CONSTANT)
        peak = cv2.minMaxLoc(smoothed)[3]
        group = remaining & (np.abs(bins - peak).max(1) <= 1)
        if group.sum() < MIN_PEAK_MATCH_COUNT or weights[group].sum() < MIN_PEAK_WEIGHT:
            return
        failure_count += 1
        model = run_sample_consensus(matches[group], "affine", tolerance, rng, min_inlier_ratio=0.4)
        if model is not None and (compute_squared_errors(model, matches[group]) < tolerance**2).sum() >= 6:
            model = refine_model(model, matches[remaining], "homography", tolerance)
            squared_errors = compute_squared_errors(model, matches)
            score = _score_model(photo_a, photo_b, model)
            if score.textured_count >= MIN_BLOCK_COUNT and score.aligned_fraction > MIN_ALIGNED_FRACTION:
                failure_count -= 2
                yield _Hypothesis(score, matches[squared_errors < tolerance**2])
                remaining &= squared_errors > bin_size**2
        remaining &= ~group


def _track_rival_hypotheses(
    photo_a: Photo, photo_b: Photo, similarities: Sequence[Matrix], existing: PairMatch, max_error: float
) -> Iterator[_Hypothesis]:
    """Yield those of `similarities` that tracking refines to an error below `max_error`, and not to `existing`."""
    for similarity in similarities:
        b_from_a, a_from_b = (partial(transform_points, model) for model in (similarity, np.linalg.inv(similarity)))
        tracked, _ = track_points(photo_a, photo_b, b_from_a, a_from_b, None, RIVAL_POINT_COUNT)
        if len(tracked) < MIN_PEAK_MATCH_COUNT:
            continue
        # A narrow overlap does not determine a homography, and a wide one may need it.
        models = [fit_planar_transform(motion, tracked.points_a, tracked.points_b) for motion in _RIVAL_MOTIONS]
        offsets = transform_points(models[0], existing.tie_points.points_a) - existing.tie_points.points_b
        if np.median(np.hypot(*offsets.T)) < MIN_PERIOD * math.hypot(*photo_b.size):
            continue
        score = max((_score_model(photo_a, photo_b, model) for model in models), key=lambda item: item.mean_correlation)
        if _is_rival_score(score, max_error):
            scale_ratios = np.full(len(tracked), math.hypot(*similarity[:2, 0]))
            rotations = np.full(len(tracked), math.atan2(similarity[1, 0], similarity[0, 0]))
            sizes = (photo_a.size, photo_b.size)
            yield _Hypothesis(
                score, PutativeMatches(tracked.points_a, tracked.points_b, scale_ratios, rotations, sizes)
            )


def _has_better_coarse_rival(photo_a: Photo, photo_b: Photo, similarities: Sequence[Matrix], model: Matrix) -> bool:
    """Return whether one of `similarities` is better than `model` at half resolution, where unequal blur vanishes."""
    if not similarities:
        return False
    max_error = 1 - _score_model(photo_a, photo_b, model, level=1).mean_correlation
    return any(_is_rival_score(_score_model(photo_a, photo_b, rival, level=1), max_error) for rival in similarities)


def _is_rival_score(score: OverlapScore, max_error: float) -> bool:
    is_aligned = score.textured_count >= MIN_RIVAL_BLOCK_COUNT and score.aligned_fraction > MIN_ALIGNED_FRACTION
    return (is_aligned or score.verdict is OverlapVerdict.VERIFIED) and 1 - score.mean_correlation < max_error


def score_tie_points(photo_a: Photo, photo_b: Photo, tie_points: TiePoints) -> OverlapScore:
    """Return the score of the homography that `tie_points` define."""
    b_from_a = fit_planar_transform("homography", tie_points.points_a, tie_points.points_b)
    return score_overlap(photo_a, photo_b, partial(transform_points, b_from_a))


def _score_model(photo_a: Photo, photo_b: Photo, b_from_a: Matrix, level: int = 0) -> OverlapScore:
    return score_overlap(photo_a, photo_b, partial(transform_points, b_from_a), level, max_flow_fraction=0)


def _compare_blocks(scores: Sequence[OverlapScore]) -> tuple[Array, Array]:
    """Return, per score, the number of blocks that only it aligns, and of those that another aligns far better.

    The pattern is aligned by every hypothesis and an object that has moved by none, so neither is unique.
    """
    errors = np.array([np.where(score.textured_mask, 1 - score.correlations, np.inf).ravel() for score in scores])
    best_errors = errors.min(0)
    is_covered = np.isfinite(errors)
    is_defeated = is_covered & (best_errors < 0.2) & (errors > 3 * best_errors + 0.05)
    is_unique = is_defeated.any(0) & (is_defeated.sum(0) == is_covered.sum(0) - 1)
    return (is_covered & ~is_defeated & is_unique).sum(1), is_defeated.sum(1)
