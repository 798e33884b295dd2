"""Inference of the scan grid of tiles without positions, from a number of correlations that is nearly constant."""

import logging
import math
import re
from collections.abc import Sequence
from itertools import compress, pairwise, product

import numpy as np

from panoweave.geometry.types import Array, Points
from panoweave.inputs.microscopy.names import parse_grid_cells
from panoweave.model.photo import Photo
from panoweave.registration.stage.correlation import has_textured_overlap
from panoweave.registration.stage.fitting import StageFit
from panoweave.registration.stage.inference.probing import select_contrasted_pairs
from panoweave.registration.stage.inference.steps import (
    DIRECTIONS,
    STEP_TOLERANCE,
    VOTING_PAIR_COUNT,
    calibrate_positions,
    prepare_voting_tiles,
    vote_for_step,
)
from panoweave.registration.stage.layout import compute_pair_offsets
from panoweave.registration.stage.tile_reader import TileSet

logger = logging.getLogger(__name__)

MAX_CONTRADICTED_FRACTION = 0.15  # textured overlaps without a match, relative to those with one
SCREENING_PAIR_COUNT = 3
MAX_VOTING_CANDIDATE_COUNT = 4


def infer_grid_origins(tiles: TileSet) -> Points | None:
    """Return the approximate origin of each tile, if its name gives its cell, or its rank in a regular scan."""
    cells = parse_grid_cells([photo.name for photo in tiles.photos])
    if cells is not None and (origins := calibrate_positions(tiles, cells)) is not None:
        return origins
    tiles, ranks = prepare_voting_tiles(tiles), _get_scan_ranks(tiles.photos)
    count = int(ranks[-1]) + 1
    row_step = _find_row_step(tiles)
    if row_step is None:
        return None
    row_lengths = range(2, min(count - 1, max(12, 4 * math.isqrt(count))))
    complete_lengths = [length for length in range(2, count) if count % length == 0]
    for lengths in (complete_lengths, [length for length in row_lengths if count % length]):
        if (origins := _find_rows(tiles, ranks, row_step, lengths)) is not None:
            return origins
    return None


def is_grid_contradicted(fit: StageFit) -> bool:
    """Return whether two parts of `fit` have texture where they should overlap, and yet do not match."""
    bridges = fit.find_unmatched_bridges()
    pairs = [pair for border in bridges.values() for pair in border]
    offsets = dict(zip(pairs, compute_pair_offsets(fit.origins, pairs), strict=True))
    textured_pairs = set(compress(pairs, fit.tiles.measure_overlaps(has_textured_overlap, offsets)))
    logger.debug("textured_unmatched_count=%d match_count=%d", len(textured_pairs), len(fit.matches))
    if len(textured_pairs) > MAX_CONTRADICTED_FRACTION * len(fit.matches):
        return True
    # Two slides in sequence form one grid, except along one border.
    components = fit.find_components()
    borders = [border for (_, smaller_label), border in bridges.items() if len(components[smaller_label]) > 2]
    return any(len(textured_pairs.intersection(border)) > max(1, 0.7 * len(border)) for border in borders)


def _get_scan_ranks(photos: Sequence[Photo]) -> Array:
    """Return the index of each tile in the scan. A gap in the serial numbers of the names is a missing tile."""
    for numbers in zip(*(re.findall(r"\d{1,9}", photo.name) for photo in photos), strict=False):
        ranks = np.array(numbers, int) - int(numbers[0])
        if (np.diff(ranks) > 0).all() and ranks[-1] < 1.5 * len(ranks):
            return np.asarray(ranks)
    return np.arange(len(photos))


def _find_row_step(tiles: TileSet) -> Points | None:
    """Return the offset between consecutive tiles of a row, up to its sign."""
    pairs = select_contrasted_pairs(tiles, list(pairwise(range(len(tiles.photos)))), VOTING_PAIR_COUNT)
    votes = []
    for axis, sign in DIRECTIONS:
        votes.append(vote_for_step(tiles, pairs, axis, sign))
        if votes[-1][0] > 0.4 * len(pairs):
            break
    score, step = max(votes, key=lambda vote: vote[0])
    logger.debug("row_step=%s score=%.1f", step, score)
    return step if score else None


def _find_rows(tiles: TileSet, ranks: Array, row_step: Points, row_lengths: list[int]) -> Points | None:
    """Return the origins of the grid with one of `row_lengths` whose consecutive rows match best, if any does."""
    axis, count = 1 - int(np.abs(row_step).argmax()), int(ranks[-1]) + 1

    def vote_for_grid(grid: tuple[int, bool, int], pair_count: int) -> tuple[float, Points]:
        row_length, is_serpentine, sign = grid
        columns, rows = _compute_cells(ranks, row_length, is_serpentine)
        indices = np.full((rows[-1] + 2, row_length), -1)
        indices[rows, columns] = np.arange(len(ranks))
        pairs = [(a, b) for a, b in enumerate(indices[rows + 1, columns].tolist()) if b >= 0]
        pairs = select_contrasted_pairs(tiles, pairs, pair_count)
        min_vote_count = 1 if pair_count == SCREENING_PAIR_COUNT else 2
        return vote_for_step(tiles, pairs, axis, sign, min_vote_count)

    grids = list(product(sorted(row_lengths, key=lambda length: abs(length**2 - count)), (False, True), (1, -1)))
    scores = {}
    for grid in grids:
        scores[grid] = vote_for_grid(grid, SCREENING_PAIR_COUNT)[0]
        if scores[grid] > 0.8 * SCREENING_PAIR_COUNT:
            scores[grid[0], True, grid[2]] = scores[grid]  # a serpentine scan shares the pairs of the middle column
            break
    candidates = sorted(filter(scores.get, scores), key=lambda grid: -scores[grid])[:MAX_VOTING_CANDIDATE_COUNT]
    votes = {grid: vote_for_grid(grid, VOTING_PAIR_COUNT) for grid in candidates}
    logger.debug("grid_votes=%s", votes)
    if not any(score for score, _ in votes.values()):
        return None
    grid = max(votes, key=lambda grid: votes[grid][0])
    columns, rows = _compute_cells(ranks, *grid[:2])
    sign = _find_row_direction(tiles, columns, rows, row_step)
    return np.asarray(columns[:, None] * sign * row_step + rows[:, None] * votes[grid][1])


def _find_row_direction(tiles: TileSet, columns: Array, rows: Array, row_step: Points) -> int:
    """Return 1 if the column index increases along `row_step`, and otherwise −1."""
    row_pairs = [(a, b) for a, b in pairwise(range(len(rows))) if rows[a] == rows[b]]
    pairs = select_contrasted_pairs(tiles, row_pairs, VOTING_PAIR_COUNT)
    offsets, radius = compute_pair_offsets(columns[:, None] * row_step, pairs), STEP_TOLERANCE * tiles.sizes[0] + 2
    forward, backward = (
        sum(result.ncc**2 for result in tiles.correlate_pairs(pairs, sign * offsets, radius)) for sign in (1, -1)
    )
    return 1 if forward >= backward else -1


def _compute_cells(ranks: Array, row_length: int, is_serpentine: bool) -> tuple[Array, Array]:
    rows, columns = np.divmod(ranks, row_length)
    return np.where(is_serpentine & (rows % 2 == 1), row_length - 1 - columns, columns), rows
