"""Grouping of photos into capture sequences, and separation of repeated panoramas of one scene."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress, pairwise

import numpy as np

from panoweave.alignment.fitting import CameraFit
from panoweave.alignment.overlap import compute_covered_fraction
from panoweave.alignment.residuals import TiePointBatch
from panoweave.geometry.types import Pair
from panoweave.matching.gps_pairs import select_gps_pairs
from panoweave.matching.pair_selection import rank_pairs, select_top_pairs
from panoweave.matching.verification.two_view import MatcherSettings, match_photo_pair
from panoweave.model.photo import Photo
from panoweave.numerics.graph import build_maximum_spanning_tree, find_connected_components, label_components, make_pair
from panoweave.registration.screening import ScreeningResult
from panoweave.registration.validation import is_single_view
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

MIN_PAUSE_SECONDS = 10.0
MIN_PAUSE_RATIO = 4.0  # relative to the median interval between photos
MIN_RETAKE_COVERAGE = 0.8
MIN_VIEWPOINT_ERROR_RATIO = 5.0  # relative to the match error within one viewpoint
MAX_UNSPLIT_PHOTO_COUNT = 30
MAX_SEQUENCE_GAP_SECONDS = 900.0
PROBE_PAIRS_PER_SEQUENCE = 6  # matched to test for overlap with other sequences


def group_capture_sequences(
    photos: Sequence[Photo], screening: ScreeningResult, given_pairs: Iterable[Pair], executor: Executor
) -> list[list[int]]:
    """Return the photo indices of each capture sequence.

    Photos are grouped if they match, are adjacent by GPS, or share directory, camera and size and are close in time.
    """
    photo_indices = list(screening.features)
    if len(photo_indices) <= MAX_UNSPLIT_PHOTO_COUNT:
        return [photo_indices]
    indices_by_key: dict[Hashable, list[int]] = defaultdict(list)
    for index in sorted(photo_indices, key=lambda index: photos[index].capture.timestamp or 0):
        photo = photos[index]
        indices_by_key[photo.path and photo.path.parent, photo.capture.camera_id, max(photo.size)].append(index)
    edges = [*given_pairs, *select_gps_pairs(photos, photo_indices)] + [
        (a, b)
        for indices in indices_by_key.values()
        for a, b in pairwise(indices)
        if (photos[b].capture.timestamp or 0) - (photos[a].capture.timestamp or 0) < MAX_SEQUENCE_GAP_SECONDS
    ]
    while len(sequences := find_connected_components(photo_indices, edges)) > 1:
        labels = label_components(sequences)
        pairs = select_top_pairs(rank_pairs(screening.features, labels, executor), PROBE_PAIRS_PER_SEQUENCE, labels)
        tasks = [
            (photos[a], photos[b], screening.features[a], screening.features[b], MatcherSettings()) for a, b in pairs
        ]
        results = executor.map_tasks(match_photo_pair, tasks)
        matched_pairs = list(compress(pairs, results))
        logger.debug("sequence_count=%d matched_pairs=%s", len(sequences), matched_pairs)
        if not matched_pairs:
            break
        edges += matched_pairs
    # Attach an isolated photo to its neighbor in name order, since a later strategy may still match them.
    isolated_indices = {sequence[0] for sequence in sequences if len(sequence) == 1}
    edges += [
        (photo_indices[rank - 1 if rank else 1], index)
        for rank, index in enumerate(photo_indices)
        if index in isolated_indices
    ]
    return find_connected_components(photo_indices, edges)


def split_retakes(photos: Sequence[Photo], fit: CameraFit) -> list[list[int]]:
    """Return the photo indices of each separate pan in `fit`; a single list if there is only one."""
    if fit.motion != "rotation":  # all passes over a plane agree, so they form one mosaic
        return [list(fit.cameras)]
    return _split_at_pause(photos, fit) or _split_by_viewpoint(fit) or [list(fit.cameras)]


def _split_at_pause(photos: Sequence[Photo], fit: CameraFit) -> list[list[int]]:
    times = {index: time for index in fit.cameras if (time := photos[index].capture.timestamp) is not None}
    if len(times) < max(4, len(fit.cameras)):
        return []
    order = sorted(times, key=times.__getitem__)
    intervals = np.diff([times[index] for index in order])
    pause_ranks = np.flatnonzero(intervals > max(MIN_PAUSE_SECONDS, MIN_PAUSE_RATIO * float(np.median(intervals)))) + 1
    # A pause can also occur between the rows of one pan, so split only if both parts cover the same view.
    for pause_rank in sorted(pause_ranks.tolist(), key=lambda rank: -intervals[rank - 1])[:8]:
        if _is_retake(fit, order[:pause_rank], order[pause_rank:]):
            return [order[:pause_rank], order[pause_rank:]]
    return []


def _split_by_viewpoint(fit: CameraFit) -> list[list[int]]:
    """Return the photo indices of two viewpoints, or an empty list.

    Matches within a viewpoint fit a homography, while all matches between viewpoints show parallax.
    """
    if len(fit.cameras) < 6 or max(fit.pair_errors.values()) < 1:
        return []
    batch = TiePointBatch(fit.pair_matches, 24, fit.priors)
    lenses = [fit.cameras[index].lens for index in batch.lens_photo_indices]
    errors = np.minimum(
        *(batch.compute_pairwise_errors(lenses, motion).mean(1) for motion in ("rotation", "homography"))
    )
    error_by_pair: dict[Pair, float] = dict(zip(batch.pairs, errors.tolist(), strict=True))
    # A small overlap may contain no near objects, so it is weak evidence of a shared viewpoint.
    parents = build_maximum_spanning_tree(
        {pair: len(fit.pair_matches[pair].tie_points) ** 0.5 / (error + 0.02) for pair, error in error_by_pair.items()}
    )
    tree_edges = sorted(
        (make_pair(*edge) for edge in parents.items() if edge[0] != edge[1]), key=error_by_pair.__getitem__
    )
    for bridge in tree_edges[:-4:-1]:
        first, second = components = find_connected_components(fit.cameras, set(tree_edges) - {bridge})
        labels = label_components(components)
        cut_mask = np.array([labels[a] != labels[b] for a, b in batch.pairs])
        has_parallax = np.median(errors[cut_mask]) > max(1.0, MIN_VIEWPOINT_ERROR_RATIO * np.median(errors[~cut_mask]))
        if len(second) >= 3 and has_parallax and _is_retake(fit, first, second):
            return components
    return []


def _is_retake(fit: CameraFit, first_indices: list[int], second_indices: list[int]) -> bool:
    """Return whether both photo sets are panoramas by themselves and cover most of each other."""
    smaller, larger = (
        [fit.cameras[index] for index in indices] for indices in sorted((first_indices, second_indices), key=len)
    )
    if len(smaller) < 2 or is_single_view(smaller):
        return False
    coverage = min(compute_covered_fraction(smaller, larger), compute_covered_fraction(larger, smaller))
    logger.debug("first_indices=%s second_indices=%s coverage=%.2f", first_indices, second_indices, coverage)
    return coverage > MIN_RETAKE_COVERAGE
