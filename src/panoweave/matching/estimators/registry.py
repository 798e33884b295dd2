"""The estimator registry, keyed by the value of `--estimator`, and the default estimator."""

import numpy as np

from panoweave.geometry.transforms import PlanarMotion
from panoweave.geometry.types import Matrix
from panoweave.matching.descriptors import PutativeMatches
from panoweave.matching.estimators.ces import estimate_ces
from panoweave.matching.estimators.consensus import (
    Estimator,
    compute_msac_score,
    estimate_ransac,
    select_best_group_model,
)
from panoweave.matching.estimators.geometric_hashing import estimate_geometric_hashing
from panoweave.matching.estimators.hough import estimate_hough, find_peak_bins
from panoweave.matching.estimators.incremental import estimate_incremental
from panoweave.options import Auto, EstimatorName

SUFFICIENT_SCORE = 15.0  # MSAC score, in inliers
MIN_HOUGH_MATCH_COUNT = 10


def estimate_auto(
    matches: PutativeMatches, motion: PlanarMotion, tolerance: float, rng: np.random.Generator
) -> Matrix | None:
    """Run the incremental estimator, then Hough voting if its score is low.

    The first needs no keypoint angles or scales and rejects unrelated photos fastest. The second finds
    inliers that are too sparse to be neighbors.
    """
    model = estimate_incremental(matches, motion, tolerance, rng)
    if len(matches) < MIN_HOUGH_MATCH_COUNT:
        return model
    if model is not None and compute_msac_score(model, matches, tolerance) > SUFFICIENT_SCORE:
        return model
    return select_best_group_model(find_peak_bins(matches), matches, motion, tolerance, rng, model)


ESTIMATORS: dict[Auto | EstimatorName, Estimator] = {
    "auto": estimate_auto,
    "ransac": estimate_ransac,
    "ces": estimate_ces,
    "hough": estimate_hough,
    "incremental": estimate_incremental,
    "hashing": estimate_geometric_hashing,
}
