"""The geometry of tile positions: which tiles are adjacent, and which belong to one mosaic."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, product

import numpy as np

from panoweave.geometry.types import Array, Pair, Points
from panoweave.numerics.graph import find_connected_components
from panoweave.numerics.sampling import select_spread_indices

MIN_SHARED_SIDE_FRACTION = 0.3  # tiles that share less of a side are diagonal neighbors
MAX_SUCCESSOR_COUNT = 4  # pairs per tile, which bounds the work for heavily overlapping tiles
BAND_HEIGHT_TILES = 8  # pairs are visited band by band, so that two columns of a band suffice in the cache
MAX_GAP_TILES = 2.0  # a wider gap, in tile sizes, separates two wells
MIN_PITCH_TILES = 0.02  # a smaller distance between adjacent tiles suggests positions in another unit
PITCH_SAMPLE_COUNT = 32


def find_adjacent_pairs(origins: Points, sizes: Array) -> list[Pair]:
    """Return the pairs of tiles that overlap or abut along a side, in an order that suits a cache."""
    pairs = _find_nearby_pairs(origins, sizes.max(0) + 1.0)
    overlaps = compute_overlap_sizes(origins, sizes, pairs)
    fractions = overlaps / np.minimum(sizes[pairs[:, 0]], sizes[pairs[:, 1]])
    adjacent_mask = (overlaps.min(1) > -1) & (fractions.max(1) > MIN_SHARED_SIDE_FRACTION)
    pairs, fractions = pairs[adjacent_mask], fractions[adjacent_mask]
    pairs = pairs[np.lexsort((-fractions.prod(1), pairs[:, 0]))]
    ranks = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
    # A quasi-random sample of the other pairs connects the clusters that the nearest neighbors form.
    counts = np.bincount(pairs[:, 0], minlength=len(origins))[pairs[:, 0]]
    is_sampled = np.arange(len(pairs)) * 0.618034 % 1 * counts < MAX_SUCCESSOR_COUNT
    pairs = pairs[(ranks < MAX_SUCCESSOR_COUNT) | is_sampled]
    x, y = (origins[pairs].max(1) - origins.min(0)).T
    return [(a, b) for a, b in pairs[np.lexsort((y, x, y // (BAND_HEIGHT_TILES * sizes[:, 1].max())))].tolist()]


def find_overlapping_pairs(origins: Points, sizes: Array) -> list[Pair]:
    """Return the adjacent pairs that overlap, and do not just abut."""
    pairs = find_adjacent_pairs(origins, sizes)
    return list(compress(pairs, compute_overlap_sizes(origins, sizes, pairs).min(1) >= 1))


def compute_pair_offsets(origins: Points, pairs: Sequence[Pair] | Array) -> Points:
    """Return the origin of the second tile of each pair in the first tile, shape (pair_count, 2)."""
    indices_a, indices_b = np.asarray(pairs, int).reshape(-1, 2).T
    return np.asarray(origins[indices_b] - origins[indices_a])


def compute_overlap_sizes(origins: Points, sizes: Array, pairs: Sequence[Pair] | Array) -> Array:
    """Return the (width, height) of the overlap of each pair; negative for a gap."""
    indices = np.asarray(pairs, int).reshape(-1, 2)
    return np.asarray((origins + sizes)[indices].min(1) - origins[indices].max(1))


def has_pixel_scale(positions: Points, sizes: Array) -> bool:
    """Return whether the typical distance between nearest distinct `positions` is plausible in pixels."""
    points = np.unique(positions @ (1, 1j))
    if len(points) < 2:
        return True
    distances = np.abs(points - points[select_spread_indices(len(points), PITCH_SAMPLE_COUNT), None])
    pitch = np.median(np.partition(distances, 1)[:, 1]) / sizes.max()
    return bool(MIN_PITCH_TILES < pitch <= 1 + MAX_GAP_TILES)


def cluster_tiles(origins: Points, sizes: Array) -> list[list[int]]:
    """Return the tile indices of each spatially separate group, for any orientation of the stage axes."""
    pairs = _find_nearby_pairs(origins, np.full(2, (1 + MAX_GAP_TILES) * sizes.max()))
    return find_connected_components(range(len(origins)), pairs.tolist())


def _find_nearby_pairs(origins: Points, max_distance: Points) -> Array:
    """Return the index pairs, shape (pair_count, 2), whose `origins` differ by at most `max_distance` per axis."""
    cells = defaultdict(list)
    for index, (x, y) in enumerate((origins // max_distance).tolist()):
        cells[x, y].append(index)
    pair_arrays = []
    for (x, y), indices in cells.items():
        candidates = [index for dx, dy in product((-1, 0, 1), repeat=2) for index in cells.get((x + dx, y + dy), ())]
        a, b = np.array(indices), np.array(candidates)
        rows, columns = np.nonzero((np.abs(origins[b] - origins[a, None]) <= max_distance).all(2) & (a[:, None] < b))
        pair_arrays.append(np.column_stack([a[rows], b[columns]]))
    return np.concatenate(pair_arrays)
