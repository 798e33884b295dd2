"""Compare panoweave's and OpenCV's robust estimators on simulated matches and real photo pairs.

    python benchmarks/estimators.py [--trials N] [DIRECTORY...]

Each DIRECTORY contains one set of photos.
"""

import argparse
import itertools
import math
import time
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from panoweave.features.detection import DetectorSettings, detect_features
from panoweave.geometry.rotation import build_rotation
from panoweave.geometry.transforms import transform_points
from panoweave.inputs.loading import load_inputs
from panoweave.matching.descriptors import PutativeMatches, match_descriptors
from panoweave.matching.estimators.ces import filter_by_utility
from panoweave.matching.estimators.consensus import compute_msac_score, compute_squared_errors
from panoweave.matching.estimators.registry import ESTIMATORS
from panoweave.matching.verification.two_view import INLIER_TOLERANCE
from panoweave.runtime.executor import start_executor

IMAGE_SIZE, MATCH_COUNT, NOISE_SIGMA = (1600, 1200), 300, 1.5
OUTLIER_RATIOS = (0.2, 0.5, 0.8, 0.9, 0.95)
MIN_INLIER_COUNT = 15  # a real pair whose best model has fewer is unrelated


@dataclass
class EstimatorCase:
    """Putative matches with their ground-truth homography (None for an unrelated pair) and inlier mask."""

    matches: PutativeMatches
    model: np.ndarray | None
    inlier_mask: np.ndarray

    @property
    def tolerance(self):
        return INLIER_TOLERANCE * math.hypot(*self.matches.photo_sizes[1])


def estimate_with_opencv(method, matches, motion, tolerance, rng, max_iterations=53_000):
    """Estimate a homography with OpenCV's `method`. `max_iterations` defaults to the limit of `ransac`."""
    if len(matches) < 4:
        return None
    model, inliers = cv2.findHomography(matches.source, matches.target, method, tolerance, maxIters=max_iterations)
    if model is None or not inliers.any():
        return None
    return model * np.sign(model[2] @ [*matches.source[inliers.argmax()], 1])


ALL_ESTIMATORS = ESTIMATORS | {
    "OpenCV RANSAC": partial(estimate_with_opencv, cv2.RANSAC),
    "OpenCV MAGSAC": partial(estimate_with_opencv, cv2.USAC_MAGSAC),
}


def simulate_case(outlier_ratio, rng):
    """Simulate a camera with a 60° field of view, 15–40° of yaw and up to 10° of pitch and roll.

    The order of the matches is independent of their correctness.
    """
    focal = IMAGE_SIZE[0] / 2 / math.tan(math.radians(30))
    camera_matrix = np.array([[focal, 0, IMAGE_SIZE[0] / 2], [0, focal, IMAGE_SIZE[1] / 2], [0, 0, 1]])
    model = camera_matrix @ build_rotation(rng.uniform(15, 40), *rng.uniform(-10, 10, 2)) @ np.linalg.inv(camera_matrix)
    source, target = rng.uniform(0, IMAGE_SIZE, (2, MATCH_COUNT, 2))
    scales, rotations = 2 ** rng.normal(0, 1, MATCH_COUNT), rng.uniform(-np.pi, np.pi, MATCH_COUNT)
    inliers = rng.permutation(MATCH_COUNT) >= round(outlier_ratio * MATCH_COUNT)
    candidates = rng.uniform(0, IMAGE_SIZE, (20 * MATCH_COUNT, 2))
    projected = transform_points(model, candidates)
    source[inliers] = candidates[((projected > 0) & (projected < IMAGE_SIZE)).all(1)][: inliers.sum()]
    target[inliers] = transform_points(model, source[inliers])
    local_similarity = (transform_points(model, source[inliers] + (0, 1)) - target[inliers]) @ (1, 1j) / 1j
    scales[inliers] = np.abs(local_similarity) * rng.lognormal(0, 0.15, inliers.sum())
    rotations[inliers] = np.angle(local_similarity) + rng.normal(0, 0.1, inliers.sum())
    target += rng.normal(0, NOISE_SIGMA, target.shape)
    return EstimatorCase(PutativeMatches(source, target, scales, rotations, (IMAGE_SIZE, IMAGE_SIZE)), model, inliers)


def generate_real_cases(directory, executor):
    """Yield a case per pair of the first 12 photos. Ground truth is the best model of any estimator."""
    photos = load_inputs(directory, executor).photos[:12]
    features = {photo: detect_features(photo, DetectorSettings()) for photo in photos}
    for a, b in itertools.combinations(photos, 2):
        matches = match_descriptors(features[a], features[b], (a.size, b.size), 0.8)
        case = EstimatorCase(matches, None, np.zeros(len(matches), bool))
        models = [time_estimator(estimator, case)[0] for estimator in ALL_ESTIMATORS.values()]
        if models := [model for model in models if model is not None]:
            best_model = max(models, key=lambda model: compute_msac_score(model, matches, case.tolerance))
            inliers = compute_squared_errors(best_model, matches) < case.tolerance**2
            case = EstimatorCase(matches, best_model, inliers) if inliers.sum() >= MIN_INLIER_COUNT else case
        yield case


def time_estimator(estimator, case):
    rng, start = np.random.default_rng(0), time.process_time()
    return estimator(case.matches, "homography", case.tolerance, rng), 1000 * (time.process_time() - start)


def evaluate_estimator(estimator, case):
    """Return (precision, recall, mean inlier error as a fraction of the tolerance, milliseconds)."""
    model, milliseconds = time_estimator(estimator, case)
    if model is None or case.model is None:
        return 0, 0, math.inf, milliseconds
    predicted_inliers = compute_squared_errors(model, case.matches) < case.tolerance**2
    points = case.matches.source[case.inlier_mask]
    error = np.linalg.norm(transform_points(model, points) - transform_points(case.model, points), axis=1).mean()
    true_positive_count = (predicted_inliers & case.inlier_mask).sum()
    precision = true_positive_count / max(predicted_inliers.sum(), 1)
    recall = true_positive_count / case.inlier_mask.sum()
    return precision, recall, np.fmin(error / case.tolerance, math.inf), milliseconds


def print_comparison(groups):
    print("| matches | estimator | correct model | precision | recall | error, px | ms |\n" + "|---" * 7 + "|")
    for title, cases in groups.items():
        for name, estimator in ALL_ESTIMATORS.items():
            precision, recall, error, milliseconds = np.array([evaluate_estimator(estimator, case) for case in cases]).T
            median_error = np.median(error * [case.tolerance for case in cases])
            error_cell = f"{median_error:.2f}" if median_error < 100 else "–"
            quality_cells = f"{np.mean(error < 0.5):.0%} | {precision.mean():.1%} | {recall.mean():.1%} | {error_cell}"
            quality_cells = "– | – | – | –" if cases[0].model is None else quality_cells
            print(f"| {title} | {name} | {quality_cells} | {milliseconds.mean():.2f} |", flush=True)
            title = ""


def print_ces_metrics(groups):
    """Print the CES paper's metrics: precision before and after filtering, fraction removed, and speedup."""
    print("\n| matches | precision before | after | matches removed | speedup of `ces` over `ransac` |")
    print("|---" * 5 + "|")
    for title, cases in groups.items():
        if cases[0].model is not None:
            selections = [filter_by_utility(case.matches) for case in cases]
            precision_before = np.mean([case.inlier_mask.mean() for case in cases])
            precision_after = np.mean(
                [case.inlier_mask[selected].mean() for case, selected in zip(cases, selections, strict=True)]
            )
            ransac_time, ces_time = (
                sum(time_estimator(ESTIMATORS[name], case)[1] for case in cases) for name in ("ransac", "ces")
            )
            removed_fraction = 1 - np.mean([selected.mean() for selected in selections])
            precision_cells = f"{precision_before:.0%} | {precision_after:.0%}"
            print(f"| {title} | {precision_cells} | {removed_fraction:.0%} | {ransac_time / ces_time:.1f} × |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="*")
    parser.add_argument("--trials", type=int, default=40)
    arguments = parser.parse_args()
    rng = np.random.default_rng(1)
    with start_executor(1) as executor:
        groups = {
            f"{ratio:.0%} outliers": [simulate_case(ratio, rng) for _ in range(arguments.trials)]
            for ratio in OUTLIER_RATIOS
        }
        real_cases = [case for directory in arguments.directories for case in generate_real_cases(directory, executor)]
        for kind, has_overlap in (("real", True), ("unrelated", False)):
            if cases := [case for case in real_cases if (case.model is not None) == has_overlap]:
                groups[f"{len(cases)} {kind} pairs"] = cases
        print_comparison(groups)
        print_ces_metrics(groups)


if __name__ == "__main__":
    main()
