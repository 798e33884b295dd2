"""RANSAC, and the parts that all robust estimators share: protocol, scoring, sampling and local optimization."""

import math
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from panoweave.geometry.transforms import MIN_SAMPLE_SIZES, PlanarMotion, fit_planar_transform
from panoweave.geometry.types import Array, Matrix, Points
from panoweave.matching.descriptors import PutativeMatches

CONFIDENCE = 0.995
MIN_BATCH_SIZE = 48
MAX_BATCH_RESIDUAL_COUNT = 400_000  # models times matches; bounds memory
REFIT_TOLERANCE_SCALE = 2.5  # a match within this many tolerances may be an inlier after a refit
MIN_EXTRA_INLIER_COUNT = 2  # beyond the minimal sample
MIN_GROUP_INLIER_RATIO = 0.3  # sampling within a candidate group assumes at least this ratio
MIN_RANSAC_INLIER_RATIO = 0.1  # detected reliably; half this ratio needs 16 times the trials


class Estimator(Protocol):
    def __call__(
        self, matches: PutativeMatches, motion: PlanarMotion, tolerance: float, rng: np.random.Generator
    ) -> Matrix | None:
        """Return target-from-source, or None. `tolerance` is the inlier threshold, in target photo pixels."""


def compute_squared_errors(models: Matrix, matches: PutativeMatches) -> Array:
    """Return squared transfer errors, shape (..., n), for (..., 3, 3) `models`; infinite past the horizon."""
    projected = models[..., :2] @ matches.source.T + models[..., 2:]
    depth = np.maximum(projected[..., 2, :], 1e-30)
    x, y = (projected[..., axis, :] / depth - matches.target[:, axis] for axis in (0, 1))
    return np.where(projected[..., 2, :] > 0, x * x + y * y, np.inf)


def compute_msac_score(models: Matrix, matches: PutativeMatches, tolerance: float) -> Array:
    """Return the inlier count, with each inlier weighted down by its squared error (MSAC)."""
    scores: Array = np.maximum(1 - compute_squared_errors(models, matches) / tolerance**2, 0).sum(-1)
    return scores


def get_min_inlier_count(motion: PlanarMotion) -> int:
    return MIN_SAMPLE_SIZES[motion] + MIN_EXTRA_INLIER_COUNT


def compute_trial_count(success_probability: float) -> int:
    """Return the number of trials that gives at least one success with probability `CONFIDENCE`."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-min(success_probability, 0.999)))


def refine_model(model: Matrix, matches: PutativeMatches, motion: PlanarMotion, tolerance: float) -> Matrix:
    """Optimize `model` locally (Chum et al.). The result never scores less than `model`.

    Refit with a widened tolerance while the inlier count grows, then with `tolerance`.
    """
    initial_model, inlier_count, tolerance_scale = model, MIN_SAMPLE_SIZES[motion], REFIT_TOLERANCE_SCALE
    squared_errors = compute_squared_errors(model, matches)
    while True:
        inliers = squared_errors < (tolerance_scale * tolerance) ** 2
        if inliers.sum() <= 1.05 * inlier_count:
            if tolerance_scale == 1:
                break
            inliers, tolerance_scale = squared_errors < tolerance**2, 1
            if inliers.sum() == inlier_count or inliers.sum() <= MIN_SAMPLE_SIZES[motion]:
                break
        inlier_count = inliers.sum()
        model = fit_planar_transform(motion, matches.source[inliers], matches.target[inliers])
        squared_errors = compute_squared_errors(model, matches)
    scores = compute_msac_score(np.array([model, initial_model]), matches, tolerance)
    return initial_model if scores.argmax() else model


def estimate_ransac(
    matches: PutativeMatches, motion: PlanarMotion, tolerance: float, rng: np.random.Generator
) -> Matrix | None:
    return run_sample_consensus(matches, motion, tolerance, rng, MIN_RANSAC_INLIER_RATIO)


def run_sample_consensus(
    matches: PutativeMatches, motion: PlanarMotion, tolerance: float, rng: np.random.Generator, min_inlier_ratio: float
) -> Matrix | None:
    """Run batched RANSAC until a better model with `min_inlier_ratio` is unlikely to have been missed."""
    sample_size, match_count = MIN_SAMPLE_SIZES[motion], len(matches)
    if match_count < sample_size:
        return None
    min_inliers = max(min_inlier_ratio * match_count, min(match_count, get_min_inlier_count(motion)))
    best_model, best_score, trial_count = None, 0.0, 0
    while trial_count < compute_trial_count(
        math.prod((max(min_inliers, best_score) - i) / match_count for i in range(sample_size))
    ):
        batch_size = max(MIN_BATCH_SIZE, min(2 * trial_count, MAX_BATCH_RESIDUAL_COUNT // match_count))
        # The first batch samples only the more distinctive matches.
        pool_size = match_count if trial_count else min(match_count, max(20, match_count // 2))
        samples = rng.integers(0, pool_size, (batch_size, sample_size))
        samples = samples[_check_sample_orientation(matches.source[samples], matches.target[samples])]
        trial_count += batch_size
        if not len(samples):
            continue
        models = fit_planar_transform(motion, matches.source[samples], matches.target[samples])
        if (scores := compute_msac_score(models, matches, tolerance)).max() > best_score:
            best_model = refine_model(models[scores.argmax()], matches, motion, tolerance)
            best_score = float(compute_msac_score(best_model, matches, tolerance))
    return best_model


def select_best_group_model(
    group_masks: Iterable[Array],
    matches: PutativeMatches,
    motion: PlanarMotion,
    tolerance: float,
    rng: np.random.Generator,
    best_model: Matrix | None = None,
) -> Matrix | None:
    """Fit a model within each of `group_masks`, refine it on all `matches`, and return the best."""
    explained, best_score = np.zeros(len(matches), bool), 0.0
    if best_model is not None:
        explained = compute_squared_errors(best_model, matches) < tolerance**2
        best_score = float(compute_msac_score(best_model, matches, tolerance))
    for group in group_masks:
        if (group & ~explained).sum() < max(best_score, get_min_inlier_count(motion)):
            continue
        model = run_sample_consensus(matches[group], motion, tolerance, rng, MIN_GROUP_INLIER_RATIO)
        if model is None:
            continue
        if (compute_squared_errors(model, matches)[~group] < (REFIT_TOLERANCE_SCALE * tolerance) ** 2).any():
            model = refine_model(model, matches, motion, tolerance)
        explained |= group | (compute_squared_errors(model, matches) < tolerance**2)
        if (model_score := float(compute_msac_score(model, matches, tolerance))) > best_score:
            best_model, best_score = model, model_score
    return best_model


def _check_sample_orientation(source: Points, target: Points) -> Array:
    """Return a mask of the samples with no degenerate or mirrored triangle; 90% of false samples fail."""
    vertices = np.stack([source, target]).view(complex)[..., 0]
    sample_size = vertices.shape[-1]
    edges = vertices[..., np.arange(1 - sample_size, 1)] - vertices
    if sample_size < 3:
        return np.asarray((edges != 0).all((0, 2)) | (sample_size == 1))
    signed_areas = (edges.conj() * edges[..., np.arange(1 - sample_size, 1)]).imag
    return np.asarray((signed_areas[0] * signed_areas[1] > 0).all(1))
