"""The step between adjacent tiles, by a vote of overlaps; and with it, the scale and axes of uncalibrated positions."""

import logging
from itertools import product

import numpy as np
from msgspec.structs import replace

from panoweave.geometry.types import Array, Pair, Points
from panoweave.inputs.preview import compute_pyramid_scale
from panoweave.registration.stage.correlation import MIN_Z_SCORE
from panoweave.registration.stage.inference.probing import select_contrasted_pairs
from panoweave.registration.stage.layout import compute_pair_offsets
from panoweave.registration.stage.tile_reader import TileReader, TileSet

logger = logging.getLogger(__name__)

MAX_VOTING_PIXEL_COUNT = 0.4e6  # per tile
MAX_OVERLAP_FRACTION = 0.6
STEP_TOLERANCE = 0.035  # between the steps of one axis, as a fraction of the tile size
MIN_VOTE_NCC = 0.4
VOTING_PAIR_COUNT = 16
DIRECTIONS = tuple(product((0, 1), (1, -1)))  # axis and sign
MIN_CALIBRATION_SCORE = 0.3  # per voting pair
MIN_CALIBRATION_OVERLAP_PIXELS = 15  # edges that cross the border of abutting tiles match in a narrower overlap
ANCHOR_TILE_COUNT = 32
LATTICE_TOLERANCE = 0.25  # between stage offsets that count as the same step, relative to its length


def prepare_voting_tiles(tiles: TileSet) -> TileSet:
    reader = TileReader(compute_pyramid_scale(tiles.photos[0].size, MAX_VOTING_PIXEL_COUNT))
    return replace(tiles, reader=reader).remove_fixed_pattern()


def vote_for_step(
    tiles: TileSet, pairs: list[Pair], axis: int, sign: int, min_vote_count: int = 2
) -> tuple[float, Points]:
    """Return the score and the median of the offset along `axis` on which most of `pairs` agree; score 0 if none."""
    size, direction = tiles.sizes[0], np.eye(2)[axis]
    center = sign * direction * size * (1 - MAX_OVERLAP_FRACTION / 2)
    radius = size * np.where(direction, MAX_OVERLAP_FRACTION / 2, 2 * STEP_TOLERANCE)
    results = tiles.correlate_pairs(pairs, np.tile(center, (len(pairs), 1)), radius, has_prior=False)
    results = [result for result in results if result.ncc > MIN_VOTE_NCC and result.z_score > MIN_Z_SCORE]
    if len(results) < min_vote_count:
        return 0.0, center
    offsets, weights = np.array([result.offset for result in results]), [result.ncc**2 for result in results]
    agreement = (np.abs(offsets[:, None] - offsets) < STEP_TOLERANCE * size + 2).all(2)
    best_index = int((agreement @ weights).argmax())
    if agreement[best_index].sum() < min_vote_count:
        return 0.0, center
    return float(agreement[best_index] @ weights), np.median(offsets[agreement[best_index]], 0)


def calibrate_positions(tiles: TileSet, positions: Points) -> Points | None:
    """Return the origins in pixels of tiles whose `positions` form a lattice in any unit and with any axes.

    Return None unless the overlaps clearly give the step along each direction of the lattice.
    """
    pair_lists = [
        select_contrasted_pairs(tiles, pairs, VOTING_PAIR_COUNT) for pairs in _find_lattice_pairs(tiles, positions)
    ]
    if not pair_lists:
        return None
    tiles, steps = prepare_voting_tiles(tiles), []
    for pairs in pair_lists:
        votes = sorted((vote_for_step(tiles, pairs, *direction) for direction in DIRECTIONS), key=lambda vote: -vote[0])
        logger.debug("step_votes=%s", votes)
        # A periodic specimen matches in every direction.
        if votes[0][0] < max(MIN_CALIBRATION_SCORE * len(pairs), 2 * votes[1][0]):
            return None
        steps.append(votes[0][1])
        if (tiles.sizes[0] - np.abs(steps[-1])).min() * tiles.reader.scale < MIN_CALIBRATION_OVERLAP_PIXELS:
            return None
    stage_steps = [np.median(compute_pair_offsets(positions, pairs), 0) for pairs in pair_lists]
    return np.asarray(positions @ np.linalg.solve(_complete_basis(stage_steps), _complete_basis(steps)))


def _find_lattice_pairs(tiles: TileSet, positions: Points) -> list[list[Pair]]:
    """Return the pairs of high-contrast tiles along each of the two shortest steps of `positions`; one for a row."""
    anchor_indices = np.argsort(-tiles.contrasts, kind="stable")[:ANCHOR_TILE_COUNT]
    points = positions @ (1, 1j)
    offsets = points - points[anchor_indices, None]
    candidate_mask, pair_lists = offsets != 0, list[list[Pair]]()
    while len(pair_lists) < 2 and candidate_mask.any():
        nearest_indices = np.where(candidate_mask, np.abs(offsets), np.inf).argmin(1)
        nearest_offsets = offsets[np.arange(len(offsets)), nearest_indices][candidate_mask.any(1)]
        ratios = offsets / sorted(nearest_offsets, key=abs)[len(nearest_offsets) // 2]
        forward, backward = (np.argwhere(np.abs(ratios - sign) < LATTICE_TOLERANCE).tolist() for sign in (1, -1))
        pairs = {(int(anchor_indices[row]), b) for row, b in forward}
        pair_lists.append(sorted(pairs | {(a, int(anchor_indices[row])) for row, a in backward}))
        candidate_mask &= np.abs(ratios.imag) > np.abs(ratios) / 2
    return pair_lists


def _complete_basis(steps: list[Points]) -> Array:
    """Return `steps` as the rows of a 2 × 2 matrix, with the perpendicular of a single step as the second."""
    return np.array([*steps, (-steps[0][1], steps[0][0])][:2])
