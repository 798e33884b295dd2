"""Putative matches from nearest-neighbor descriptor matching."""

from typing import Self

import numpy as np

from panoweave.features.base import Features, dequantize_descriptors
from panoweave.geometry.types import Array, Points, Size
from panoweave.record import Record


class PutativeMatches(Record, eq=False):
    """Unverified feature matches, most distinctive first."""

    source: Points
    target: Points
    scale_ratios: Array  # target keypoint scale over source keypoint scale
    rotations: Array  # target keypoint angle minus source keypoint angle, in radians
    photo_sizes: tuple[Size, Size]  # source, target

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, selection: Array) -> Self:
        return type(self)(
            self.source[selection],
            self.target[selection],
            self.scale_ratios[selection],
            self.rotations[selection],
            self.photo_sizes,
        )


def match_descriptors(
    features_a: Features, features_b: Features, photo_sizes: tuple[Size, Size], ratio_threshold: float
) -> PutativeMatches:
    """Return the nearest neighbors that pass Lowe's ratio test, at most one per position in `features_b`."""
    indices_a = indices_b = np.empty(0, np.intp)
    if min(len(features_a), len(features_b)) >= 2:
        similarity = dequantize_descriptors(features_a.descriptors) @ dequantize_descriptors(features_b.descriptors).T
        rows = np.arange(len(features_a))
        nearest_indices = similarity.argmax(1)
        best_similarity = similarity[rows, nearest_indices]
        similarity[rows, nearest_indices] = -1
        squared_ratio = (1 - best_similarity + 1e-5) / (1 - similarity[rows, similarity.argmax(1)] + 1e-5)
        indices_a = np.argsort(squared_ratio, kind="stable")[: np.count_nonzero(squared_ratio < ratio_threshold**2)]
        position_keys = features_b.points[nearest_indices[indices_a]].round() @ (1, 1 << 16)
        indices_a = indices_a[np.sort(np.unique(position_keys, return_index=True)[1])]
        indices_b = nearest_indices[indices_a]
    return select_matches(features_a, features_b, indices_a, indices_b, photo_sizes)


def select_matches(
    features_a: Features, features_b: Features, indices_a: Array, indices_b: Array, photo_sizes: tuple[Size, Size]
) -> PutativeMatches:
    """Return the matches of the features at `indices_a` with those at `indices_b`."""
    return PutativeMatches(
        source=features_a.points[indices_a],
        target=features_b.points[indices_b],
        scale_ratios=features_b.scales[indices_b] / features_a.scales[indices_a],
        rotations=features_b.angles[indices_b] - features_a.angles[indices_a],
        photo_sizes=photo_sizes,
    )
