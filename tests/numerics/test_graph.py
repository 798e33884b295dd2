"""Tests of graph algorithms."""

import itertools

import numpy as np

from panoweave.numerics.graph import find_connected_components, make_pair, sort_pairs_for_locality


def test_pair_traversal_bounds_working_set_size():
    index_grid = np.random.default_rng(0).permutation(400).reshape(40, 10).tolist()
    grid_lines = [*index_grid, *zip(*index_grid, strict=True)]
    pairs = sort_pairs_for_locality([make_pair(a, b) for line in grid_lines for a, b in itertools.pairwise(line)])
    last_use = {photo: step for step, pair in enumerate(pairs) for photo in pair}
    first_use = {photo: step for step, pair in reversed(list(enumerate(pairs))) for photo in pair}
    working_set_sizes = [sum(first_use[p] <= step <= last_use[p] for p in last_use) for step in range(0, 750, 10)]
    assert len(pairs) == 750
    assert max(working_set_sizes) < 25


def test_connected_components_ignore_repeated_edges():
    assert find_connected_components(range(4), [(0, 1), (1, 0), (0, 1), (0, 1), (1, 2), (2, 3)]) == [[0, 1, 2, 3]]
