"""Selection of candidate photo pairs for matching, in O(n log n)."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product

import numpy as np

from panoweave.features.base import Features, dequantize_descriptors
from panoweave.geometry.types import Array, Pair
from panoweave.runtime.executor import Executor, remote_task

logger = logging.getLogger(__name__)

LEAF_SIZE = 768
MAX_EXHAUSTIVE_PHOTO_COUNT = 4  # up to this, ranking costs more than matching all pairs


def rank_pairs(
    features: Mapping[int, Features], component_indices: Mapping[int, int], executor: Executor
) -> dict[Pair, float]:
    """Return the votes of the pairs from different components that have similar descriptors, best first.

    As in Brown and Lowe, one tree holds all descriptors; each votes for the photo of its nearest neighbor.
    """
    photo_indices = [index for index, photo_features in features.items() if len(photo_features)]
    if len(photo_indices) <= MAX_EXHAUSTIVE_PHOTO_COUNT:
        all_pairs = product(photo_indices, repeat=2)
        return {(a, b): 1.0 for a, b in all_pairs if a < b and component_indices[a] != component_indices[b]}
    descriptors = np.concatenate([features[index].descriptors for index in photo_indices])
    descriptor_photos = np.repeat(np.array(photo_indices, np.int32), [len(features[index]) for index in photo_indices])
    components = np.zeros(max(photo_indices) + 1, np.int32)
    components[photo_indices] = [component_indices[index] for index in photo_indices]
    leaves = _split_into_leaves(descriptors, np.arange(len(descriptor_photos)))
    votes: dict[Pair, float] = defaultdict(float)
    while batch := list(islice(leaves, 256)):
        tasks = [(descriptors[leaf], descriptor_photos[leaf], components[descriptor_photos[leaf]]) for leaf in batch]
        for pairs, weights in executor.map_tasks(_compute_leaf_votes, tasks):
            for (a, b), weight in zip(pairs.tolist(), weights.tolist(), strict=True):
                votes[a, b] += weight
    logger.debug("Ranked pairs: photo_count=%d pair_count=%d", len(photo_indices), len(votes))
    return dict(sorted(votes.items(), key=lambda item: (-item[1], item[0])))


def select_top_pairs(
    ranked: Iterable[Pair], pairs_per_photo: int, component_indices: Mapping[int, int] | None = None
) -> list[Pair]:
    """Return the first `pairs_per_photo` pairs of each photo or, with `component_indices`, of each component."""
    selected, pair_counts = [], Counter[int]()
    for pair in ranked:
        a, b = (component_indices[index] for index in pair) if component_indices else pair
        if min(pair_counts[a], pair_counts[b]) < pairs_per_photo:
            selected.append(pair)
            pair_counts.update((a, b))
    return selected


def _split_into_leaves(descriptors: Array, indices: Array) -> Iterator[Array]:
    """Split `indices` recursively at the median of the principal axis, down to `LEAF_SIZE`."""
    if len(indices) <= LEAF_SIZE:
        yield indices
        return
    sample = descriptors[indices[:: len(indices) // 256]].astype(np.float32)
    sample -= sample.mean(0)
    direction = sample[0]
    for _ in range(4):
        direction = (sample @ direction) @ sample
        direction /= np.linalg.norm(direction) + 1e-12
    chunks = np.array_split(indices, len(indices) // 4096 + 1)
    projections = np.concatenate([descriptors[chunk].astype(np.float32) @ direction for chunk in chunks])
    order, half = np.argpartition(projections, len(indices) // 2), len(indices) // 2
    yield from _split_into_leaves(descriptors, indices[order[:half]])
    yield from _split_into_leaves(descriptors, indices[order[half:]])


@remote_task
def _compute_leaf_votes(descriptors: Array, photo_indices: Array, components: Array) -> tuple[Array, Array]:
    """Return the pairs and weights of mutual nearest neighbors, weighted by their ratio test margin."""
    vectors, rows = dequantize_descriptors(descriptors), np.arange(len(photo_indices))
    similarity = vectors @ vectors.T.copy()
    similarity[components[:, None] == components] = -1
    nearest_indices = similarity.argmax(1)
    best_similarity = similarity[rows, nearest_indices]
    for _ in range(2):  # the second nearest may be the same point in a third photo
        similarity[rows, similarity.argmax(1)] = -1
    margin = 1 - (1 - best_similarity) / (1 - similarity.max(1) + 1e-6)
    voters = np.flatnonzero((nearest_indices[nearest_indices] == rows) & (best_similarity > -1) & (margin > 0.2))
    pairs = np.sort(np.stack([photo_indices[voters], photo_indices[nearest_indices[voters]]], 1), axis=1)
    return pairs, (margin[voters] - 0.2) ** 2
