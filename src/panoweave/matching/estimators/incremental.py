"""Incremental estimator: grows a consensus set from seed matches that are neighbors in both photos.

Inliers cluster in the 4D (source, target) space and outliers do not, so the nearest neighbor of an
inlier is usually an inlier too, at any outlier ratio.
"""

import math

import numpy as np

from panoweave.geometry.transforms import PlanarMotion
from panoweave.geometry.types import Array, Matrix
from panoweave.matching.descriptors import PutativeMatches
from panoweave.matching.estimators.consensus import (
    compute_msac_score,
    compute_trial_count,
    get_min_inlier_count,
    select_best_group_model,
)
from panoweave.numerics.neighbors import find_nearest_neighbors

MIN_SEED_BATCH_SIZE = 16
SEED_NEIGHBOR_COUNT = 2
TOLERANCE_PER_DISTANCE = 0.2  # from the seed; allows for perspective, parallax and noise
SEED_SUCCESS_PROBABILITY = 0.4  # lower bound, for a seed that is an inlier
MIN_INLIER_RATIO = 0.03  # the lowest ratio that is detected reliably
MIN_LOG_LIKELIHOOD_RATIO = 3.0  # a random seed reaches it with probability at most e⁻³
MAX_GROUPS_PER_BATCH = 3


def estimate_incremental(
    matches: PutativeMatches, motion: PlanarMotion, tolerance: float, rng: np.random.Generator
) -> Matrix | None:
    match_count = len(matches)
    if match_count < get_min_inlier_count(motion):
        return None
    best_model, inlier_ratio, trial_count = None, MIN_INLIER_RATIO, 0
    while trial_count < min(match_count, compute_trial_count(SEED_SUCCESS_PROBABILITY * inlier_ratio)):
        batch_size = max(MIN_SEED_BATCH_SIZE, trial_count, 2000 // match_count)
        seeds = np.arange(trial_count, min(match_count, trial_count + batch_size))
        group_masks = _find_seed_groups(matches, seeds, tolerance)
        best_model = select_best_group_model(group_masks, matches, motion, tolerance, rng, best_model)
        if best_model is not None:
            inlier_ratio = max(inlier_ratio, float(compute_msac_score(best_model, matches, tolerance)) / match_count)
        trial_count += len(seeds)
    return best_model


def _find_seed_groups(matches: PutativeMatches, seeds: Array, tolerance: float) -> Array:
    """Return, for the best `seeds`, masks of the matches that fit the similarity of a seed and its neighbor."""
    coordinates = np.hstack([matches.source, matches.target])
    neighbor_indices = find_nearest_neighbors(coordinates[seeds], coordinates, SEED_NEIGHBOR_COUNT + 1)[:, 1:]
    source, target = coordinates.astype(np.float32).view(np.complex64).T
    source, target = source - source[seeds, None], target - target[seeds, None]
    rows = np.arange(len(seeds))[:, None]
    similarities = target[rows, neighbor_indices] / (source[rows, neighbor_indices] + np.float32(1e-3))
    thresholds = (2 * tolerance + TOLERANCE_PER_DISTANCE * np.abs(target))[:, None]
    support = np.abs(target[:, None] - similarities[..., None] * source[:, None]) < thresholds

    # Wald's likelihood ratio: `inlier_ratio` of the matches fit the seed, versus all are uniformly random.
    inlier_ratio = min(0.5, max(0.05, 5 / len(matches)))
    chance_probability = np.minimum(math.pi / math.prod(matches.photo_sizes[1]) * thresholds**2, 1)
    log_odds = np.log1p(inlier_ratio / (1 - inlier_ratio) / chance_probability)
    seed_log_odds = log_odds[rows, 0, seeds[:, None]] + log_odds[rows, 0, neighbor_indices]
    log_ratios = ((support * log_odds).sum(-1) - seed_log_odds).ravel() + (len(matches) - 2) * math.log1p(-inlier_ratio)
    best_indices = np.argsort(-log_ratios, kind="stable")[: np.count_nonzero(log_ratios > MIN_LOG_LIKELIHOOD_RATIO)]
    return _select_distinct_groups(support.reshape(-1, len(matches))[best_indices])


def _select_distinct_groups(group_masks: Array) -> Array:
    """Return the first `MAX_GROUPS_PER_BATCH` masks that are not mostly contained in an earlier one."""
    selected: list[Array] = []
    while len(group_masks) and len(selected) < MAX_GROUPS_PER_BATCH:
        selected.append(group_masks[0])
        group_masks = group_masks[2 * (group_masks & ~group_masks[0]).sum(1) > group_masks.sum(1)]
    return np.array(selected)
