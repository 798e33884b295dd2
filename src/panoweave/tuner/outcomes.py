"""Training targets: the outcome of each strategy on disconnected pairs, and of each mesh size on photo groups."""

import math
import time
from collections.abc import Sequence
from functools import cache
from itertools import combinations

import msgspec
import numpy as np
from msgspec.structs import replace

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.alignment.mesh.energy import (
    LINE_DEVIATION_MATRIX,
    MeshObservations,
    complex_to_points,
    compute_residual_magnitudes,
    sample_lines,
)
from panoweave.alignment.mesh.estimation import compute_visibility_threshold, estimate_cell_count, estimate_meshes
from panoweave.features.base import Features
from panoweave.features.detection import DetectorSettings, detect_features
from panoweave.geometry.transforms import fit_planar_transform, transform_points
from panoweave.geometry.types import Pair, Points
from panoweave.matching.verification.dense import MIN_VERIFIED_FRACTION, OverlapVerdict
from panoweave.matching.verification.hypotheses import score_tie_points
from panoweave.matching.verification.two_view import match_photo_pair
from panoweave.model.alignment import Alignment
from panoweave.model.matches import PairMatch
from panoweave.model.photo import Photo
from panoweave.numerics.graph import build_adjacency, label_components, select_subgraph, traverse_breadth_first
from panoweave.registration.feature_store import FeatureStore
from panoweave.registration.pair_matching import PairMatcher
from panoweave.registration.policy.features import PolicyFeatureExtractor, compute_mesh_features
from panoweave.registration.policy.strategies import (
    INITIAL_STRATEGY,
    MESH_CELL_COUNTS,
    STRATEGY_CATALOG,
    MatchingStrategy,
)
from panoweave.registration.screening import screen_photos
from panoweave.registration.view_graph import ViewGraph
from panoweave.runtime.cache import get_pixel_cache
from panoweave.runtime.executor import start_executor
from panoweave.tuner.trials import TrainingCase

BASE_ERROR_TOLERANCE = 5.0  # thousandths of the diagonal, excluding the parallax allowance
FALSE_MATCH_THRESHOLD = 8.0  # normalized error above which a match is false
HOLDOUT_INTERVAL = 5  # every n-th tie point is held out
# Each of these amounts adds as much loss as a 10% larger error:
LINE_DEVIATION_SCALE = 0.1  # percent of the line length
DURATION_SCALE_SECONDS = 0.005  # per photo
_SEGMENT_CENTERS = np.random.default_rng(0).uniform(0.1, 0.9, (60, 1, 2))  # as fractions of the photo size
_TEST_SEGMENTS = _SEGMENT_CENTERS + np.random.default_rng(1).normal(0, 0.05, (60, 2, 2))


class StrategyOutcome(msgspec.Struct, array_like=True):
    """The result of one strategy on one pair. Times are CPU seconds."""

    detection_seconds: float
    matching_seconds: float
    normalized_error: float | None  # from `compute_normalized_error`; None without a match
    verification_score: float  # the fraction of the overlap's textured blocks that match; 0 without a match

    @property
    def seconds(self) -> float:
        return self.detection_seconds + self.matching_seconds

    @property
    def reward(self) -> float:
        """The reward in [0, 1]. An inaccurate match earns part of it, since bundle adjustment refines it.

        The verification score earns it in full at the level where an overlap counts as verified.
        """
        if self.normalized_error is None:
            return 0.0
        verification = 0.85 * min(1.0, self.verification_score / MIN_VERIFIED_FRACTION) + 0.15 * self.verification_score
        return verification / (1 + (self.normalized_error / 2) ** 3)

    @property
    def is_false_match(self) -> bool:
        return self.normalized_error is not None and self.normalized_error > FALSE_MATCH_THRESHOLD


class PairOutcome(msgspec.Struct):
    """The policy features and strategy outcomes of one disconnected pair."""

    pair: Pair
    policy_features: list[float]
    strategy_outcomes: list[StrategyOutcome]  # one per strategy, in catalog order


def run_first_pass(case: TrainingCase) -> tuple[ViewGraph, dict[Pair, list[float]]]:
    """Match with the first strategy. Return the view graph and the policy features of disconnected pairs."""
    with start_executor(1, cache=get_pixel_cache()) as executor:
        screening = screen_photos(case.photos, INITIAL_STRATEGY.detector_settings, set(), executor)
        view_graph = ViewGraph(case.photos, list(screening.features), screening.textureless_indices)
        matcher = PairMatcher(FeatureStore(case.photos, screening), executor)
        matches = matcher.match_components(view_graph, INITIAL_STRATEGY, view_graph.photo_indices)
        view_graph = view_graph.add_matches(matches)
        component_labels = label_components(view_graph.find_components())
        textured_indices = [index for index in view_graph.photo_indices if index not in screening.textureless_indices]
        disconnected_pairs = [
            (a, b) for a, b in combinations(textured_indices, 2) if component_labels[a] != component_labels[b]
        ]
        features = PolicyFeatureExtractor(case.photos).extract_features(
            disconnected_pairs, screening.features, view_graph.matches, executor
        )
    return view_graph, dict(zip(disconnected_pairs, features.tolist(), strict=True))


def evaluate_disconnected_pairs(case: TrainingCase) -> list[PairOutcome]:
    photos, features_by_pair = case.photos, run_first_pass(case)[1]

    @cache
    def detect_with_timing(photo_index: int, settings: DetectorSettings) -> tuple[Features, float]:
        start_time = time.thread_time()
        return detect_features(photos[photo_index], settings), time.thread_time() - start_time

    def evaluate_strategy(a: int, b: int, strategy: MatchingStrategy) -> StrategyOutcome:
        features_a, seconds_a = detect_with_timing(a, strategy.detector_settings)
        features_b, seconds_b = detect_with_timing(b, strategy.detector_settings)
        start_time = time.thread_time()
        match = match_photo_pair(photos[a], photos[b], features_a, features_b, strategy.matcher_settings)
        matching_seconds = time.thread_time() - start_time
        normalized_error = _compute_match_error(case, (a, b), match) if match else None
        score = _compute_verification_score(photos[a], photos[b], match) if match else 0.0
        return StrategyOutcome(seconds_a + seconds_b, matching_seconds, normalized_error, score)

    return [
        PairOutcome(pair, policy_features, [evaluate_strategy(*pair, strategy) for strategy in STRATEGY_CATALOG])
        for pair, policy_features in features_by_pair.items()
    ]


def compute_normalized_error(case: TrainingCase, pair: Pair, transferred: Points) -> float:
    """Return the median transfer error of `transferred`, divided by a tolerance that allows for parallax."""
    tie_points = case.held_out_points[pair]
    homography = fit_planar_transform("homography", tie_points.points_a, tie_points.points_b)
    parallax = compute_median_transfer_error(case, pair, transform_points(homography, tie_points.points_a))
    tolerance = BASE_ERROR_TOLERANCE + 2 * min(parallax, 2 * BASE_ERROR_TOLERANCE)
    return compute_median_transfer_error(case, pair, transferred) / tolerance


def compute_median_transfer_error(case: TrainingCase, pair: Pair, transferred: Points) -> float:
    """Return the median distance of `transferred` from the held-out points, in thousandths of the diagonal."""
    errors = np.hypot(*(transferred - case.held_out_points[pair].points_b).T) / math.hypot(*case.photos[pair[1]].size)
    return float(np.median(np.fmin(errors, 1)) * 1000)


def _compute_verification_score(photo_a: Photo, photo_b: Photo, match: PairMatch) -> float:
    """Return the matched fraction of the overlap, or the tracked ratio if it has too few textured blocks."""
    score = score_tie_points(photo_a, photo_b, match.tie_points)
    return match.tracked_ratio if score.verdict is OverlapVerdict.TEXTURELESS else score.matched_fraction


def _compute_match_error(case: TrainingCase, pair: Pair, match: PairMatch) -> float:
    if pair not in case.held_out_points:
        return 1000 / BASE_ERROR_TOLERANCE
    homography = fit_planar_transform("homography", match.tie_points.points_a, match.tie_points.points_b)
    return compute_normalized_error(case, pair, transform_points(homography, case.held_out_points[pair].points_a))


class MeshOutcome(msgspec.Struct, array_like=True):
    """The result of mesh estimation with one cell count."""

    error: float  # on held-out tie points, in thousandths of the diagonal
    line_deviation: float  # in percent of the line length
    seconds: float  # CPU time per photo

    @property
    def loss(self) -> float:
        penalty = self.line_deviation / LINE_DEVIATION_SCALE + self.seconds / DURATION_SCALE_SECONDS
        return float(np.log(self.error)) + 0.1 * penalty


class MeshCase(msgspec.Struct):
    """The policy features and mesh outcomes of one group of photos."""

    policy_features: list[float]
    default_cell_count: int  # from `estimate_cell_count`
    mesh_outcomes: list[MeshOutcome]  # one per candidate cell count


def evaluate_mesh_case(datasets: Sequence[Alignment], seed: int, case_index: int) -> MeshCase | None:
    """Return the outcomes of case `case_index`, or None if it has negligible parallax or too few tie points.

    Timing uses process CPU time, so no other work may run in the process.
    """
    rng = np.random.default_rng([seed, case_index])
    dataset = datasets[int(rng.integers(len(datasets)))]
    adjacency = build_adjacency(dataset.tie_points)
    photo_indices = traverse_breadth_first(int(rng.choice(sorted(adjacency))), adjacency, rng.choice([2, 3, 4, 5, 8]))
    max_point_count, tie_points = rng.choice([50, 120, 400]), select_subgraph(photo_indices, dataset.tie_points)
    if min(map(len, tie_points.values())) < HOLDOUT_INTERVAL:
        return None
    cameras = {index: replace(dataset.cameras[index], mesh=None) for index in sorted(photo_indices)}
    held_out = {pair: points[1::HOLDOUT_INTERVAL] for pair, points in tie_points.items()}
    training_points = {
        pair: points[np.arange(len(points)) % HOLDOUT_INTERVAL != 1][:max_point_count]
        for pair, points in tie_points.items()
    }
    recorded_observations: list[MeshObservations] = []
    with start_executor(1, cache=get_pixel_cache()) as executor:

        def evaluate_cell_count(cell_count: int) -> MeshOutcome:
            def select_cell_count(observations: MeshObservations) -> int:
                recorded_observations.append(observations)
                return cell_count

            start_time = time.process_time()
            warped_cameras = estimate_meshes(
                cameras, training_points, None, None, dataset.photos, executor, select_cell_count
            )
            seconds, observations = time.process_time() - start_time, MeshObservations(warped_cameras, held_out)
            errors = np.hypot(
                np.percentile(compute_residual_magnitudes(observations.initial_residuals), [50, 75, 90]),
                compute_visibility_threshold(observations) / 2,
            )
            return MeshOutcome(
                float(np.exp(np.log(errors).mean())), _compute_line_deviation(warped_cameras), seconds / len(cameras)
            )

        evaluate_cell_count(MESH_CELL_COUNTS[0])  # warm-up: excludes photo decoding from the first timing
        if not recorded_observations:
            return None
        outcomes = [evaluate_cell_count(cell_count) for cell_count in MESH_CELL_COUNTS]
    observations = recorded_observations[0]
    return MeshCase(compute_mesh_features(observations).tolist(), estimate_cell_count(observations), outcomes)


def _compute_line_deviation(cameras: Cameras) -> float:
    """Return the mean deviation from straightness of random segments, in percent of their length."""
    total = 0.0
    for mesh in (camera.mesh for camera in cameras.values() if camera.mesh):
        points, normals = sample_lines(_TEST_SEGMENTS * mesh.size)
        displacements = mesh.warp_points(complex_to_points(points)).view(complex).reshape(points.shape) - points
        total += np.mean(
            np.abs((displacements * normals.conj()).real @ LINE_DEVIATION_MATRIX).max(1)
            / np.abs(points[:, -1] - points[:, 0])
        )
    return 100 * float(total) / len(cameras)
