"""Guided matching: the current cameras predict further overlapping pairs and their correspondences."""

import logging
import math
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from panoweave.alignment.fitting import CameraFit, refine_fit
from panoweave.alignment.overlap import compute_overlap_fractions
from panoweave.geometry.camera import Camera
from panoweave.geometry.types import Pair, Points
from panoweave.matching.tracking import choose_tracked_point_count, match_warped_features, track_points
from panoweave.model.matches import MatchOrigin, PairMatch, TiePoints
from panoweave.model.photo import Photo
from panoweave.numerics.graph import build_adjacency, is_within_distance, sort_pairs_for_locality
from panoweave.runtime.executor import Executor, remote_task

logger = logging.getLogger(__name__)

MIN_OVERLAP_FRACTION = 0.05
MAX_PAIRS_PER_PHOTO = 6  # more add no accuracy, unless they close a long loop
MIN_TIE_POINT_COUNT = 8
RELIABLE_TRACKED_RATIO = 0.6
PARALLAX_ERROR_THRESHOLD = 2.0  # in thousandths of the diagonal; above it, predictions may be far off
FINAL_TIE_POINT_COUNT = 2500  # total in the final bundle adjustment


def refine_by_guided_matching(
    photos: Sequence[Photo], initial_fit: CameraFit, previous_point_count: int, executor: Executor
) -> CameraFit:
    """Track the overlaps that have no pair match or a weak one, then repeat the bundle adjustment.

    `previous_point_count` is the maximum number of points tracked per existing pair match.
    """
    cameras, existing_matches = initial_fit.cameras, initial_fit.pair_matches
    point_count = choose_tracked_point_count(len(cameras))
    min_tracked_ratio = RELIABLE_TRACKED_RATIO if previous_point_count > 0.7 * point_count else math.inf
    weak_pairs = [
        pair
        for pair, pair_match in existing_matches.items()
        if pair_match.origin == MatchOrigin.MATCHED and pair_match.tracked_ratio < min_tracked_ratio
    ]
    pairs = sort_pairs_for_locality(weak_pairs + _select_new_pairs(initial_fit))
    has_parallax = initial_fit.mean_error > PARALLAX_ERROR_THRESHOLD
    tasks = [
        (photos[a], photos[b], cameras[a], cameras[b], existing_matches.get((a, b)), point_count, has_parallax)
        for a, b in pairs
    ]
    results = zip(pairs, executor.map_tasks(_track_pair, tasks), strict=True)
    guided_matches = {pair: pair_match for pair, pair_match in results if pair_match}
    logger.debug("Guided matching: pairs=%d tracked=%d has_parallax=%s", len(pairs), len(guided_matches), has_parallax)
    pair_matches = dict(sorted((existing_matches | guided_matches).items()))
    points_per_pair = min(150, max(20, FINAL_TIE_POINT_COUNT // len(pair_matches)))
    return refine_fit(initial_fit, pair_matches, points_per_pair)


def _select_new_pairs(fit: CameraFit) -> list[Pair]:
    """Return the overlapping, unmatched pairs that close a long loop or include a photo with few pairs."""
    photo_indices, adjacency = list(fit.cameras), build_adjacency(fit.pair_matches)
    grid_size = 12 if len(photo_indices) < 20 else 8
    overlap_fractions = compute_overlap_fractions(list(fit.cameras.values()), grid_size)
    pairs = []
    for (row_a, row_b), fraction in sorted(overlap_fractions.items(), key=lambda item: -item[1]):
        a, b = photo_indices[row_a], photo_indices[row_b]
        if fraction < MIN_OVERLAP_FRACTION or (a, b) in fit.pair_matches:
            continue
        has_few_pairs = min(len(adjacency[a]), len(adjacency[b])) < MAX_PAIRS_PER_PHOTO
        if has_few_pairs or not is_within_distance(a, b, adjacency, max_distance=2):
            pairs.append((a, b))
            adjacency[a].append(b)
            adjacency[b].append(a)
    return pairs


def track_with_cameras(
    photo_a: Photo,
    photo_b: Photo,
    camera_a: Camera,
    camera_b: Camera,
    initial_guess: TiePoints | None,
    max_point_count: int,
) -> tuple[TiePoints, int]:
    """Call `track_points` with the mapping between `camera_a` and `camera_b`."""
    b_from_a, a_from_b = partial(_transfer_points, camera_a, camera_b), partial(_transfer_points, camera_b, camera_a)
    return track_points(photo_a, photo_b, b_from_a, a_from_b, initial_guess, max_point_count)


def _transfer_points(source: Camera, target: Camera, points: Points) -> Points:
    return target.project_rays(source.unproject_points(points))


@remote_task
def _track_pair(
    photo_a: Photo,
    photo_b: Photo,
    camera_a: Camera,
    camera_b: Camera,
    existing: PairMatch | None,
    point_count: int,
    has_parallax: bool,
) -> PairMatch | None:
    initial_guess = existing.initial_guess if existing else None
    tie_points, attempted_count = track_with_cameras(photo_a, photo_b, camera_a, camera_b, initial_guess, point_count)
    is_poorly_tracked = attempted_count >= 30 and len(tie_points) < RELIABLE_TRACKED_RATIO / 2 * attempted_count
    if not existing and has_parallax and is_poorly_tracked:
        b_from_a = partial(_transfer_points, camera_a, camera_b)
        seeds = tie_points if len(tie_points) >= 12 else match_warped_features(photo_a, photo_b, b_from_a)
        if len(seeds) >= MIN_TIE_POINT_COUNT:
            tie_points, attempted_count = track_with_cameras(photo_a, photo_b, camera_a, camera_b, seeds, point_count)
    if len(tie_points) < max(MIN_TIE_POINT_COUNT, 0.2 * attempted_count, len(existing.tie_points) if existing else 0):
        return None
    return replace(
        existing or PairMatch(tie_points, 0),
        tie_points=tie_points,
        tracked_ratio=len(tie_points) / attempted_count,
        origin=MatchOrigin.GUIDED,
    )
