"""Dense verification of the overlaps of a panorama under its final cameras."""

import logging
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.alignment.overlap import compute_overlap_fractions
from panoweave.geometry.types import Array, Pair, Rays
from panoweave.matching.pair_selection import select_top_pairs
from panoweave.matching.verification.dense import (
    OverlapScore,
    OverlapVerdict,
    is_offset_determined,
    score_camera_overlap,
    verify_overlaps,
)
from panoweave.model.matches import PairMatches
from panoweave.model.photo import Photo
from panoweave.model.warning import AlignmentWarning, WarningKind
from panoweave.numerics.graph import build_adjacency, find_connected_components, is_within_distance, label_components
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

MIN_OVERLAP_FRACTION = 0.04  # a smaller overlap has too few blocks for a verdict
MAX_PAIRS_PER_PHOTO = 8  # keeps the cost linear where every photo overlaps many others
MIN_CONFIRMING_FRACTION = 0.7  # of the blocks of an overlap that confirms the poses of other pairs
MAX_CONTRADICTED_FRACTION = 0.15  # of the textured blocks, in one region of a link that no other overlap supports
MIN_EDGE_CONTRAST = 14.0  # in gray levels; a displaced texture of less contrast is hidden by blending
MAX_BROKEN_EDGE_NCC = 0.35
MIN_BROKEN_BLOCK_COUNT = 4

_MESSAGES = {
    WarningKind.MISALIGNED: "the photos show different content in their overlap, so one may be misplaced",
    WarningKind.PARALLAX: "edges are displaced across the whole overlap, so the seam may break them",
    WarningKind.UNVERIFIED: "a pattern repeats and no unique detail confirms the offset between the photos",
}


def score_all_overlaps(
    photos: Sequence[Photo], cameras: Cameras, linked_pairs: Collection[Pair], executor: Executor
) -> dict[Pair, OverlapScore]:
    """Score the overlapping pairs, linked or not. Beyond the limit, those far apart in the graph take precedence."""
    indices, adjacency = sorted(cameras), build_adjacency(linked_pairs)
    fractions = compute_overlap_fractions([replace(cameras[index], mesh=None) for index in indices], grid_size=10)
    pairs = [
        (indices[a], indices[b])
        for (a, b), fraction in sorted(fractions.items(), key=lambda item: -item[1])
        if fraction >= MIN_OVERLAP_FRACTION
    ]
    distant_pairs = [pair for pair in pairs if not is_within_distance(*pair, adjacency, max_distance=2)]
    selected = {*select_top_pairs(pairs, MAX_PAIRS_PER_PHOTO), *select_top_pairs(distant_pairs, MAX_PAIRS_PER_PHOTO)}
    scores = verify_overlaps(photos, cameras, sorted(selected), executor)
    unsupported_pairs = _list_unsupported_links(scores, linked_pairs)
    return scores | verify_overlaps(photos, cameras, unsupported_pairs, executor, MIN_CONFIRMING_FRACTION)


def _list_unsupported_links(scores: Mapping[Pair, OverlapScore], linked_pairs: Collection[Pair]) -> list[Pair]:
    """Return the `linked_pairs` of which too few blocks match, and whose photos no better overlaps connect."""
    weak_pairs = {
        pair
        for pair, score in scores.items()
        if score.verdict is not OverlapVerdict.TEXTURELESS and score.matched_fraction < MIN_CONFIRMING_FRACTION
    }
    verified_pairs = [pair for pair in scores if scores[pair].verdict is OverlapVerdict.VERIFIED]
    strong_pairs = {*linked_pairs, *verified_pairs} - weak_pairs
    labels = label_components(find_connected_components(build_adjacency(weak_pairs), strong_pairs))
    return [(a, b) for a, b in sorted(weak_pairs.intersection(linked_pairs)) if labels[a] != labels[b]]


def list_overlap_warnings(
    cameras: Cameras, scores: Mapping[Pair, OverlapScore], pair_matches: PairMatches
) -> list[AlignmentWarning]:
    """Return the warnings for `scores`, most severe first. A fault that other photos cover is omitted."""
    warnings, adjacency = [], build_adjacency(scores)
    verified_adjacency = build_adjacency(pair for pair in scores if _is_confirming(scores[pair]))
    unsupported_pairs = set(_list_unsupported_links(scores, pair_matches))
    for (a, b), score in scores.items():
        logger.debug(
            "pair=%s verdict=%s aligned_fraction=%.2f matched_fraction=%.2f",
            (a, b),
            score.verdict,
            score.aligned_fraction,
            score.matched_fraction,
        )
        is_ambiguous = (a, b) in pair_matches and pair_matches[a, b].is_ambiguous
        # If verified overlaps tie both photos together, their poses are right and their difference is parallax.
        is_confirmed = is_within_distance(a, b, verified_adjacency, max_distance=3)
        if _is_misaligned(score) and not is_confirmed:
            kind, fault_mask = WarningKind.MISALIGNED, score.textured_mask & ~score.matched_mask
        elif is_ambiguous:
            kind, fault_mask = WarningKind.UNVERIFIED, score.covered_mask
        elif (a, b) in unsupported_pairs and _is_partly_contradicted(score):
            kind, fault_mask = WarningKind.MISALIGNED, score.contradicted_region
        else:
            kind, fault_mask = WarningKind.PARALLAX, _find_unavoidable_region(score)
        if not fault_mask.any():
            continue
        rays = cameras[a].unproject_points(score.points[fault_mask])
        if not is_ambiguous:
            rays = rays[_is_near_seam(rays, (a, b), {*adjacency[a], *adjacency[b]} - {a, b}, cameras)]
        logger.debug("pair=%s kind=%s block_count=%d", (a, b), kind, len(rays))
        if len(rays) >= MIN_BROKEN_BLOCK_COUNT:
            ray = rays[np.linalg.norm(rays - rays.mean(0), axis=1).argmin()]
            severity = (kind is not WarningKind.PARALLAX, len(rays))
            warnings.append((severity, AlignmentWarning(kind, (a, b), tuple(ray.tolist()), _MESSAGES[kind])))
    return [warning for _, warning in sorted(warnings, key=lambda item: item[0], reverse=True)]


def list_inference_warnings(
    photos: Sequence[Photo],
    cameras: Cameras,
    linked_pairs: Collection[Pair],
    bracket_pairs: Collection[Pair],
    scores: Mapping[Pair, OverlapScore],
) -> list[AlignmentWarning]:
    """Return a warning for each group of photos with detail that no link, bracket or overlap ties to the largest."""
    measured_pairs, linked_indices = [*linked_pairs, *bracket_pairs], set(chain(*linked_pairs))
    labels = label_components(find_connected_components(cameras, measured_pairs))
    confirmed_pairs = [
        (a, b)
        for (a, b), score in scores.items()
        if labels[a] != labels[b]
        and score.verdict is OverlapVerdict.VERIFIED
        and is_offset_determined(photos[a], photos[b], cameras[a], cameras[b])
    ]

    def score_photo(index: int) -> OverlapScore:
        return score_camera_overlap(photos[index], photos[index], cameras[index], cameras[index])

    def has_detail(index: int) -> bool:
        return index in linked_indices or bool(_get_edge_mask(score_photo(index)).sum() >= MIN_BROKEN_BLOCK_COUNT)

    warnings = []
    for group in find_connected_components(sorted(cameras), {*measured_pairs, *confirmed_pairs})[1:]:
        if any(map(has_detail, group)):
            index = next((a if a in group else b for a, b in scores if (a in group) != (b in group)), group[0])
            score = score_photo(index)
            ray = cameras[index].unproject_points(score.points.reshape(-1, 2)[score.contrasts.argmax()])
            message = "the position was inferred from the capture sequence, and no detail in an overlap confirms it"
            warnings.append(AlignmentWarning(WarningKind.UNVERIFIED, (index,), tuple(ray.tolist()), message))
    return warnings


def _get_edge_mask(score: OverlapScore) -> Array:
    return np.asarray(score.textured_mask & (score.contrasts > MIN_EDGE_CONTRAST))


def _is_misaligned(score: OverlapScore) -> bool:
    if score.verdict is OverlapVerdict.DOUBTFUL:
        return _has_unmatched_edges(score)
    return score.verdict is OverlapVerdict.CONTRADICTED


def _is_partly_contradicted(score: OverlapScore) -> bool:
    """Return whether a large region differs, as around a copy of an object. Blur and noise fail scattered blocks."""
    block_count = np.count_nonzero(score.contradicted_region)
    return bool(block_count > MAX_CONTRADICTED_FRACTION * score.textured_count) and _has_unmatched_edges(score)


def _has_unmatched_edges(score: OverlapScore) -> bool:
    """Return False if only blocks of low contrast, such as a defocused background, fail to match."""
    edge_mask = _get_edge_mask(score)
    matched_count = np.count_nonzero(score.matched_mask & edge_mask)
    return bool(matched_count <= MIN_CONFIRMING_FRACTION * np.count_nonzero(edge_mask))


def _is_confirming(score: OverlapScore) -> bool:
    return score.verdict is OverlapVerdict.VERIFIED and (
        score.has_parallax or score.matched_fraction > MIN_CONFIRMING_FRACTION
    )


def _find_unavoidable_region(score: OverlapScore) -> Array:
    """Return a mask of the broken edges that every seam must cross: they connect photo a's border with photo b's."""
    broken_mask = _get_edge_mask(score) & (score.correlations < MAX_BROKEN_EDGE_NCC)
    if np.count_nonzero(broken_mask) < MIN_BROKEN_BLOCK_COUNT:
        return np.zeros_like(broken_mask)
    labels = cv2.connectedComponents(broken_mask.view(np.uint8))[1]
    at_border_b = cv2.dilate((~score.inside_mask).view(np.uint8), np.ones((3, 3), np.uint8)) > 0
    at_border_a = np.ones_like(broken_mask)
    at_border_a[1:-1, 1:-1] = False
    return np.isin(
        labels, list(set(labels[at_border_a & ~at_border_b]) & set(labels[at_border_b & ~at_border_a]) - {0})
    )


def _is_near_seam(rays: Rays, pair: Pair, other_indices: Collection[int], cameras: Cameras) -> Array:
    """Return a mask of the `rays` that lie deeper inside both photos of `pair` than inside any other."""

    def measure_depth(index: int) -> Array:
        camera = cameras[index]
        points = camera.lens.project_rays(rays @ camera.camera_from_world.T)
        return np.nan_to_num(camera.lens.compute_border_distance(points) / camera.lens.radius, nan=-1)

    pair_depths = np.minimum(*map(measure_depth, pair))
    return np.asarray(pair_depths >= np.max([pair_depths, *map(measure_depth, other_indices)], axis=0))
