"""Deterministic samples of large sequences."""

import numpy as np

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def select_spread_indices(count: int, max_count: int) -> list[int]:
    """Return up to `max_count` ascending indices below `count`, with no period in common with the rows of a grid."""
    return sorted(np.argsort(np.arange(count) * _GOLDEN_RATIO % 1)[:max_count].tolist())
