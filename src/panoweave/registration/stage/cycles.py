"""Registration of a later imaging cycle of a slide to the mosaic of the first cycle."""

import logging
from itertools import product

import numpy as np
from msgspec.structs import replace

from panoweave.geometry.types import Pair, Points
from panoweave.inputs.microscopy.channels import get_channel_names, list_channel_planes
from panoweave.numerics.neighbors import find_nearest_neighbors
from panoweave.registration.stage.correlation import MIN_Z_SCORE, TileCorrelation
from panoweave.registration.stage.fitting import StageFit
from panoweave.registration.stage.inference.probing import (
    MIN_CONVINCING_NCC,
    compute_wide_radius,
    select_contrasted_pairs,
)
from panoweave.registration.stage.layout import compute_pair_offsets
from panoweave.registration.stage.solver import solve_tile_origins
from panoweave.registration.stage.tile_reader import TileSet

logger = logging.getLogger(__name__)

PROBE_TILE_COUNT = 4
MAX_CHANNEL_PAIR_COUNT = 16
MAX_SLIDE_SHIFT = 0.6  # between cycles, as a fraction of the tile size
MIN_CYCLE_NCC = 0.3


def register_cycle(
    reference: StageFit, fit: StageFit, compare_channels: bool
) -> tuple[Points, dict[Pair, TileCorrelation]]:
    """Return the origins of the tiles of `fit` in the frame of `reference`, and the matches between the two.

    A match is keyed by (index in `reference`, index in `fit`). If `compare_channels`, the two channels that agree
    best are used, and otherwise the photos' own sources.
    """
    count = len(reference.origins)
    best_evidence, best_tiles, origins = -1.0, reference.tiles, fit.origins
    # The stage frames are equal unless the slide was mounted elsewhere, in which case the scanned area moved with it.
    guesses = fit.origins, fit.origins - fit.origins.mean(0) + reference.origins.mean(0)
    for planes_a, planes_b in _list_channel_pairs(reference.tiles, fit.tiles) if compare_channels else [((), ())]:
        tiles = _combine_tiles(reference.tiles.select_planes(planes_a), fit.tiles.select_planes(planes_b))
        for guess in guesses[: 1 + (np.abs(guesses[1] - guesses[0]) > 0.2 * tiles.sizes.min()).any()]:
            evidence, shift = _probe_slide_shift(tiles, reference.origins, guess)
            logger.debug("plane_indices=%s evidence=%.2f shift=%s", (planes_a, planes_b), evidence, shift)
            if evidence > best_evidence:
                best_evidence, best_tiles, origins = evidence, tiles, guess + shift
        if best_evidence > MIN_CONVINCING_NCC**2:
            break
    pairs, prior_origins = _find_nearest_pairs(reference.origins, origins), np.vstack([reference.origins, origins])
    matches = _match_cycle_pairs(best_tiles, pairs, prior_origins, compute_wide_radius(best_tiles, None))
    matches |= {(a + count, b + count): match for (a, b), match in fit.matches.items()}
    solved_origins, inliers = solve_tile_origins(prior_origins, matches, fixed_count=count)
    return solved_origins[count:], {(a, b - count): match for (a, b), match in inliers.items() if a < count}


def _list_channel_pairs(tiles_a: TileSet, tiles_b: TileSet) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Return the plane indices of the channels to compare: those with equal names first, then with equal indices."""
    photos = tiles_a.photos[0], tiles_b.photos[0]
    channels_a, channels_b = (list_channel_planes(photo) if photo.planes else [()] for photo in photos)
    names_a, names_b = (dict(enumerate(get_channel_names(photo))) for photo in photos)
    index_pairs = sorted(
        product(range(len(channels_a)), range(len(channels_b))),
        key=lambda pair: (names_a.get(pair[0], 0) != names_b.get(pair[1], 1), pair[0] != pair[1]),
    )
    return [(channels_a[a], channels_b[b]) for a, b in index_pairs[:MAX_CHANNEL_PAIR_COUNT]]


def _combine_tiles(tiles_a: TileSet, tiles_b: TileSet) -> TileSet:
    """Return the tiles of both cycles. Their fixed pattern is removed, since it would match at zero offset."""
    tiles_b = replace(tiles_b, reader=replace(tiles_b.reader, scale=tiles_a.reader.scale))
    return replace(
        tiles_a.remove_fixed_pattern(),
        photos=[*tiles_a.photos, *tiles_b.photos],
        contrasts=np.concatenate([tiles_a.contrasts, tiles_b.contrasts]),
        second_reader=tiles_b.remove_fixed_pattern().reader,
    )


def _find_nearest_pairs(reference_origins: Points, origins: Points) -> list[Pair]:
    """Return the nearest reference tile of each of `origins`, and its own index after the reference tiles."""
    chunks = np.array_split(origins, len(origins) // 512 + 1)
    nearest_indices = np.concatenate([find_nearest_neighbors(chunk, reference_origins, 1)[:, 0] for chunk in chunks])
    return [(a, b) for b, a in enumerate(nearest_indices.tolist(), len(reference_origins))]


def _probe_slide_shift(tiles: TileSet, reference_origins: Points, origins: Points) -> tuple[float, Points]:
    """Return the mean squared NCC of a few tiles with the reference, and their median shift from `origins`."""
    pairs = select_contrasted_pairs(tiles, _find_nearest_pairs(reference_origins, origins), PROBE_TILE_COUNT)
    all_origins = np.vstack([reference_origins, origins])
    matches = _match_cycle_pairs(tiles, pairs, all_origins, MAX_SLIDE_SHIFT * tiles.sizes[0])
    if not matches:
        return 0.0, np.zeros(2)
    shifts = np.array([match.offset for match in matches.values()]) - compute_pair_offsets(all_origins, list(matches))
    return sum(match.ncc**2 for match in matches.values()) / len(pairs), np.median(shifts, 0)


def _match_cycle_pairs(
    tiles: TileSet, pairs: list[Pair], origins: Points, radius: Points | float
) -> dict[Pair, TileCorrelation]:
    results = zip(pairs, tiles.correlate_pairs(pairs, compute_pair_offsets(origins, pairs), radius), strict=True)
    return {pair: result for pair, result in results if result.ncc > MIN_CYCLE_NCC and result.z_score > 2 * MIN_Z_SCORE}
