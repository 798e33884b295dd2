"""Lowe's Hough transform: each match votes for the rotation, scale and position of its keypoints."""

import itertools

import numpy as np

from panoweave.geometry.transforms import PlanarMotion
from panoweave.geometry.types import Array, Matrix
from panoweave.matching.descriptors import PutativeMatches
from panoweave.matching.estimators.consensus import select_best_group_model

ROTATION_BIN_COUNT = 12  # 30° each
POSITION_BIN_SIZE = 0.25  # fraction of the longer photo side
VERIFIED_BIN_COUNT = 8
_BIN_OFFSETS = np.array(list(itertools.product((0, 1), repeat=4)))


def estimate_hough(
    matches: PutativeMatches, motion: PlanarMotion, tolerance: float, rng: np.random.Generator
) -> Matrix | None:
    return select_best_group_model(find_peak_bins(matches), matches, motion, tolerance, rng)


def find_peak_bins(matches: PutativeMatches) -> Array:
    """Return masks, shape (bin_count, n), of the matches in each of the bins with the most votes."""
    votes = _compute_bin_ids(matches)
    bins, counts = np.unique(votes, return_counts=True)
    peak_bins = bins[np.argsort(-counts, kind="stable")[:VERIFIED_BIN_COUNT]]
    return np.asarray((votes == peak_bins[:, None, None]).any(2))


def _compute_bin_ids(matches: PutativeMatches) -> Array:
    """Return the bin ids of each match, shape (n, 16): the two nearest in each of four dimensions."""
    source_offsets = (matches.source - np.array(matches.photo_sizes[0]) / 2) @ (1, 1j)
    center = matches.target @ (1, 1j) - matches.scale_ratios * np.exp(1j * matches.rotations) * source_offsets
    position = center / (POSITION_BIN_SIZE * max(matches.photo_sizes[1]))
    rotation = matches.rotations * ROTATION_BIN_COUNT / (2 * np.pi)
    pose = np.stack([rotation, np.log2(matches.scale_ratios), position.real, position.imag], 1)
    # Offset so that zero rotation and unit scale, the most common case, is not on a bin boundary.
    bins = np.floor(pose + 0.5).astype(np.int64)[:, None] + _BIN_OFFSETS
    bin_ids: Array = (bins % (ROTATION_BIN_COUNT, 1024, 1024, 1024)) @ 1024 ** np.arange(4)
    return bin_ids
