"""Tests of the robust estimators on simulated matches."""

import math

import numpy as np
import pytest

from panoweave.geometry.transforms import transform_points
from panoweave.matching.descriptors import PutativeMatches
from panoweave.matching.estimators.ces import filter_by_utility
from panoweave.matching.estimators.consensus import compute_squared_errors
from panoweave.matching.estimators.geometric_hashing import match_positions
from panoweave.matching.estimators.registry import ESTIMATORS
from panoweave.options import get_option_choices

SIZE, TOLERANCE = (800, 600), 5.0
MODELS = {
    "translation": np.array([[1, 0, -300], [0, 1, 20], [0, 0, 1.0]]),
    "similarity": np.array([[1.03, -0.08, -280], [0.08, 1.03, -30], [0, 0, 1]]),
    "affine": np.array([[1.05, 0.04, -330], [0.03, 0.97, 10], [0, 0, 1]]),
    "homography": np.array([[1.25, 0.02, -400], [0.1, 1.17, -50], [3e-4, 0, 1]]),
}
ROTATION_180 = np.array([[-1, 0, 1100], [0, -1, 620], [0, 0, 1.0]])


def simulate_matches(model, outlier_ratio, seed=0, count=200):
    """Return putative matches of `model` and their inlier mask. Scales and rotations carry no information."""
    rng = np.random.default_rng(seed)
    source, target = rng.uniform(0, SIZE, (2, count, 2))
    inliers = rng.permutation(count) >= outlier_ratio * count
    source[inliers] = rng.uniform((340, 50), (780, 550), (inliers.sum(), 2))
    target[inliers] = transform_points(model, source[inliers]) + rng.normal(0, 0.7, (inliers.sum(), 2))
    return PutativeMatches(source, target, np.ones(count), np.zeros(count), (SIZE, SIZE)), inliers


def measure_estimator_error(name, model, outlier_ratio, motion="homography", seed=0):
    matches, inliers = simulate_matches(model, outlier_ratio, seed)
    estimate = ESTIMATORS[name](matches, motion, TOLERANCE, np.random.default_rng(seed))
    if estimate is None:
        return math.inf
    points = matches.source[inliers]
    return np.linalg.norm(transform_points(estimate, points) - transform_points(model, points), axis=1).mean()


def test_estimator_choices_match_registry():
    assert set(ESTIMATORS) == set(get_option_choices("estimator"))


@pytest.mark.parametrize("motion", MODELS)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_recovers_each_motion_model(name, motion):
    assert measure_estimator_error(name, MODELS[motion], 0.2 if name == "hashing" else 0.7, motion) < 0.5


def test_auto_estimator_tolerates_90_percent_outliers():
    assert sum(measure_estimator_error("auto", MODELS["homography"], 0.9, seed=seed) < 2 for seed in range(100)) >= 95


@pytest.mark.parametrize("name", ["auto", "ransac", "incremental", "hashing"])
def test_estimator_recovers_rotation_without_keypoint_orientations(name):
    assert measure_estimator_error(name, ROTATION_180, 0.3) < 0.5


@pytest.mark.parametrize("name", ESTIMATORS)
def test_random_matches_yield_few_inliers(name):
    matches, _ = simulate_matches(MODELS["homography"], 1.0, count=40)
    estimate = ESTIMATORS[name](matches, "homography", TOLERANCE, np.random.default_rng(0))
    assert estimate is None or (compute_squared_errors(estimate, matches) < TOLERANCE**2).sum() < 8


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("points", [np.empty((0, 2)), np.eye(3, 2), np.ones((30, 2)), np.arange(60.0).reshape(-1, 2)])
def test_degenerate_matches_yield_no_homography(name, points):
    matches = PutativeMatches(points, points + 5, np.ones(len(points)), np.zeros(len(points)), (SIZE, SIZE))
    assert ESTIMATORS[name](matches, "homography", TOLERANCE, np.random.default_rng(0)) is None


def test_ces_filter_has_high_precision_and_recall():
    matches, inliers = simulate_matches(MODELS["similarity"], 0.5)
    selected = filter_by_utility(matches)
    assert inliers[selected].mean() > 0.9
    assert selected[inliers].mean() > 0.9


def test_geometric_hashing_matches_shuffled_points():
    rng = np.random.default_rng(0)
    source = rng.uniform(0, SIZE, (150, 2))
    target = rng.permutation(transform_points(ROTATION_180, source))[:130] + rng.normal(0, 0.2, (130, 2))
    assert (compute_squared_errors(ROTATION_180, match_positions(source, target, (SIZE, SIZE))) < 1).sum() > 100
