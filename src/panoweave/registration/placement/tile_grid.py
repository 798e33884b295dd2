"""Registration of microscope stage and scanner tiles, by phase correlation and their acquisition grid."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, product

import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.types import Array, Pair, Points
from panoweave.matching.phase_correlation import POSITION_TOLERANCE, match_by_phase_correlation, synthesize_tie_points
from panoweave.model.matches import MatchOrigin, PairMatch, PairMatches, TiePoints
from panoweave.model.photo import Photo
from panoweave.numerics.graph import (
    build_adjacency,
    find_connected_components,
    label_components,
    make_pair,
    select_subgraph,
    sort_pairs_for_locality,
)
from panoweave.registration.placement.pose_inference import MAX_VIGNETTING_DIFFERENCE, compute_photometric_error
from panoweave.registration.stage.layout import find_adjacent_pairs
from panoweave.registration.view_graph import ViewGraph
from panoweave.runtime.executor import Executor, remote_task

logger = logging.getLogger(__name__)

PROBE_TILE_COUNT = 25  # tiles correlated with many successors to find the row length
MIN_GRID_INLIER_FRACTION = 0.8  # of the matches, which a grid must explain


def connect_tiles(graph: ViewGraph, executor: Executor) -> ViewGraph:
    """Return `graph` with its tiles matched by phase correlation and from the inferred grid."""
    size = Counter(graph.photos[index].size for index in graph.photo_indices).most_common(1)[0][0]
    tile_indices = [index for index in graph.photo_indices if graph.photos[index].size == size]
    order = graph.sort_by_acquisition_order(tile_indices)
    if not (layout := _fit_tile_grid(order, graph.matches, size)):
        graph = graph.add_matches(_correlate_pairs(graph, dict.fromkeys(_select_probe_pairs(graph, order)), executor))
        layout = _fit_tile_grid(order, graph.matches, size)
    logger.debug("tile_size=%s tile_count=%d has_grid=%s", size, len(order), bool(layout))
    return connect_tiles_from_layout(graph, layout, executor, is_trusted=False) if layout else graph


def connect_tiles_from_layout(
    graph: ViewGraph, layout: Mapping[int, Points], executor: Executor, *, is_trusted: bool
) -> ViewGraph:
    """Return `graph` with matches that agree with `layout`, the approximate origin of each tile in pixels.

    Where no offset can be measured, that of `layout` is assumed: always if `is_trusted`, otherwise only if the
    overlap is photometrically consistent.
    """
    offsets = _find_adjacent_offsets(graph.photos, layout)
    graph = graph.remove_matches(_find_contradicted_pairs(graph, layout))
    # Between two well-connected tiles, guided tracking finds the overlap at lower cost.
    adjacency = build_adjacency(graph.matches)
    well_connected = {index for index in graph.find_components()[0] if len(adjacency[index]) > 1}
    expected_offsets = {
        pair: offset
        for pair, offset in offsets.items()
        if pair not in graph.matches
        and not well_connected.issuperset(pair)
        and graph.textureless_indices.isdisjoint(pair)
    }
    graph = graph.add_matches(_correlate_pairs(graph, expected_offsets, executor))
    labels = label_components(graph.find_components())
    pairs = sort_pairs_for_locality([(a, b) for a, b in offsets if labels[a] != labels[b]])
    if not is_trusted:
        pairs = _select_consistent_pairs(graph, pairs, offsets, executor)
    logger.debug("assumed_pairs=%s is_trusted=%s", pairs, is_trusted)
    return graph.add_matches({(a, b): _create_assumed_match(graph.photos[a], offsets[a, b]) for a, b in pairs})


def compute_match_offset(pair_match: PairMatch) -> Points:
    offset: Points = (pair_match.tie_points.points_a[:16] - pair_match.tie_points.points_b[:16]).mean(0)
    return offset


def is_translation(pair_match: PairMatch, photo: Photo) -> bool:
    """Return whether `pair_match` is a pure translation of significant length."""
    offset, diagonal = compute_match_offset(pair_match), math.hypot(*photo.size)
    deviations = np.hypot(*(pair_match.tie_points.points_a[:16] - pair_match.tie_points.points_b[:16] - offset).T)
    return bool(np.median(deviations) < 0.0025 * diagonal and np.hypot(*offset) > 0.05 * diagonal)


def _select_probe_pairs(graph: ViewGraph, order: list[int]) -> list[Pair]:
    """Return each textured tile paired with its successor in `order`, and a few tiles with many successors."""
    labels = label_components(graph.find_components())
    textured_indices = [index for index in order if index not in graph.textureless_indices]
    search_range = max(PROBE_TILE_COUNT, round(3 * math.sqrt(len(order))))
    stride = len(textured_indices) // (PROBE_TILE_COUNT + 1) + 1
    return [
        make_pair(a, b)
        for rank, a in enumerate(textured_indices)
        for b in textured_indices[rank + 1 : rank + 1 + (1 if rank % stride else search_range)]
        if labels[a] != labels[b]
    ]


def _find_contradicted_pairs(graph: ViewGraph, layout: Mapping[int, Points]) -> Iterator[Pair]:
    """Yield the matched pairs whose offset disagrees with `layout`, except those of control points."""
    for (a, b), pair_match in select_subgraph(layout, graph.matches).items():
        deviation = np.abs(compute_match_offset(pair_match) - layout[b] + layout[a])
        if (
            pair_match.origin is not MatchOrigin.GIVEN
            and (deviation > 2 * POSITION_TOLERANCE * max(graph.photos[a].size)).any()
        ):
            yield a, b


def _correlate_pairs(
    graph: ViewGraph, expected_offsets: Mapping[Pair, Points | None], executor: Executor
) -> PairMatches:
    pairs = sort_pairs_for_locality(expected_offsets)
    tasks = [(graph.photos[a], graph.photos[b], expected_offsets[a, b]) for a, b in pairs]
    results = executor.map_tasks(match_by_phase_correlation, tasks)
    return {pair: pair_match for pair, pair_match in zip(pairs, results, strict=True) if pair_match}


def _select_consistent_pairs(
    graph: ViewGraph, pairs: list[Pair], offsets: Mapping[Pair, Points], executor: Executor
) -> list[Pair]:
    """Return the `pairs` that agree photometrically at their `offsets` and are connected to a measured match."""
    photos, textureless_indices = graph.photos, graph.textureless_indices
    tasks = [(photos[a], photos[b], offsets[a, b], not textureless_indices.isdisjoint((a, b))) for a, b in pairs]
    pairs = list(compress(pairs, executor.map_tasks(_is_overlap_consistent, tasks)))
    labels = label_components(find_connected_components(graph.photo_indices, [*graph.matches, *pairs]))
    measured_labels = {labels[a] for a, _ in graph.matches}
    return [(a, b) for a, b in pairs if labels[a] in measured_labels]


def _create_assumed_match(photo_a: Photo, offset: Points) -> PairMatch:
    points = synthesize_tie_points(photo_a.size, photo_a.size, np.zeros(2)).points_a
    return PairMatch(TiePoints(points, points - offset), 0.0, origin=MatchOrigin.ASSUMED)


@remote_task
def _is_overlap_consistent(photo_a: Photo, photo_b: Photo, offset: Points, is_textureless: bool) -> bool:
    """Return whether two tiles at `offset` agree photometrically; only in mean color if `is_textureless`."""
    lens, pose = Lens(photo_a.size, 1000.0), np.eye(3)
    pose[:2, 2] = offset / lens.focal
    max_vignetting = math.inf if is_textureless else MAX_VIGNETTING_DIFFERENCE
    return compute_photometric_error(photo_a, Camera(lens, np.eye(3)), photo_b, Camera(lens, pose), max_vignetting) < 1


def _find_adjacent_offsets(photos: Sequence[Photo], layout: Mapping[int, Points]) -> dict[Pair, Points]:
    """Return the offset of each pair of tiles that overlap or abut along a side."""
    indices = sorted(layout)
    origins, sizes = np.array([layout[index] for index in indices]), np.array([photos[index].size for index in indices])
    return {(indices[a], indices[b]): origins[b] - origins[a] for a, b in sorted(find_adjacent_pairs(origins, sizes))}


def _fit_tile_grid(order: list[int], matches: Mapping[Pair, PairMatch], size: tuple[int, int]) -> dict[int, Points]:
    """Return the origin of each tile if `matches` fit a raster or serpentine scan in `order`; else empty."""
    ranks, tile_matches = {index: rank for rank, index in enumerate(order)}, select_subgraph(order, matches)
    if len(tile_matches) < 3:
        return {}
    pair_ranks = np.array([(ranks[a], ranks[b]) for a, b in tile_matches])
    offsets = np.array([compute_match_offset(pair_match) for pair_match in tile_matches.values()])
    strides = np.abs(pair_ranks[:, 1] - pair_ranks[:, 0])
    row_lengths = {stride for stride, _ in Counter(strides.tolist()).most_common(4)} | {(int(strides.max()) + 1) // 2}
    row_lengths |= {row_length for row_length in range(2, len(order) + 1) if len(order) % row_length == 0}
    best_fraction, layout = MIN_GRID_INLIER_FRACTION, {}
    for row_length, serpentine in product(sorted(row_lengths - {1}), (False, True)):
        row, column = np.divmod(np.arange(len(order)), row_length)
        cells = np.stack([np.where(serpentine & (row % 2 == 1), row_length - 1 - column, column), row], 1)
        cells = cells[:, :1] if row_length == len(order) else cells
        steps = _estimate_grid_steps(cells[pair_ranks[:, 1]] - cells[pair_ranks[:, 0]], offsets)
        if steps is not None and _are_steps_plausible(steps / size):
            origins = cells @ steps
            deviations = np.abs(origins[pair_ranks[:, 1]] - origins[pair_ranks[:, 0]] - offsets)
            inlier_fraction = (deviations < POSITION_TOLERANCE * np.array(size)).all(1).mean()
            if inlier_fraction > best_fraction:
                best_fraction, layout = inlier_fraction, dict(zip(order, origins, strict=True))
    return layout


def _are_steps_plausible(steps: Points) -> bool:
    """Return whether `steps`, in tile sizes, give overlapping but distinct tiles. Parallel steps would fold a row."""
    lengths = np.abs(steps).max(1)
    is_parallel = len(steps) == 2 and abs(np.linalg.det(steps)) < lengths.prod() / 2
    return bool(lengths.max() < 1 and lengths.min() > 2 * POSITION_TOLERANCE and not is_parallel)


def _estimate_grid_steps(cell_offsets: Array, offsets: Points) -> Points | None:
    """Return the median offset between neighbors along each grid axis, or None if an axis has no match."""
    steps = []
    for axis in range(cell_offsets.shape[1]):
        axis_mask = (np.abs(cell_offsets[:, axis]) == 1) & (np.abs(cell_offsets).sum(1) == 1)
        if not axis_mask.any():
            return None
        steps.append(np.median(offsets[axis_mask] * cell_offsets[axis_mask, axis, None], axis=0))
    return np.array(steps)
