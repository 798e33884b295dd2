"""CES-RANSAC (Zhuang, Cao and Guo): a utility function prefilters the matches before sampling.

docs/design/matching.md describes this interpretation of the paper and what the paper leaves unspecified.
"""

import math

import numpy as np

from panoweave.geometry.transforms import MIN_SAMPLE_SIZES, PlanarMotion, fit_planar_transform
from panoweave.geometry.types import Array, Matrix
from panoweave.matching.descriptors import PutativeMatches
from panoweave.matching.estimators.consensus import MIN_GROUP_INLIER_RATIO, compute_squared_errors, run_sample_consensus

DELTA = 0.34
RETURN_VALUE = 1 - DELTA  # t in the paper
DISPLACEMENT_UNIT = 0.05  # fraction of the diagonal; the paper specifies no unit
MODE_CANDIDATE_COUNT = 64  # displacements tested as the mode


def estimate_ces(
    matches: PutativeMatches, motion: PlanarMotion, tolerance: float, rng: np.random.Generator
) -> Matrix | None:
    selected = filter_by_utility(matches)
    model = run_sample_consensus(matches[selected], motion, tolerance, rng, MIN_GROUP_INLIER_RATIO)
    if model is None:
        return None
    inliers = compute_squared_errors(model, matches) < (tolerance * np.where(selected, 1, RETURN_VALUE)) ** 2
    if inliers.sum() < MIN_SAMPLE_SIZES[motion]:
        return None
    return fit_planar_transform(motion, matches.source[inliers], matches.target[inliers])


def filter_by_utility(matches: PutativeMatches) -> Array:
    """Return a mask of the matches whose utility is within δ of the maximum.

    The two utility inputs are the closeness of the displacement to the modal one, in x and in y.
    """
    if not len(matches):
        return np.zeros(0, bool)
    unit_length = DISPLACEMENT_UNIT * math.hypot(*matches.photo_sizes[1])
    displacements = ((matches.target - matches.source).T / unit_length).astype(np.float32)
    delta = displacements[:, :MODE_CANDIDATE_COUNT, None] - displacements[:, None]
    utility = np.exp(-DELTA * delta * delta).mean(0)  # normalized (x^δ + y^δ) / δ, for x = exp(−delta²)
    masks: Array = utility > 1 - DELTA
    return np.asarray(masks[masks.sum(1).argmax()])
