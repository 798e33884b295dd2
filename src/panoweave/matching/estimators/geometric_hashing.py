"""Geometric hashing (Lamdan and Wolfson): matches points by the triangles they form with neighbors."""

import numpy as np

from panoweave.geometry.transforms import PlanarMotion
from panoweave.geometry.types import Array, Matrix, Points, Size
from panoweave.matching.descriptors import PutativeMatches
from panoweave.matching.estimators.consensus import refine_model
from panoweave.matching.estimators.incremental import estimate_incremental
from panoweave.numerics.neighbors import find_nearest_neighbors

MAX_HASHED_POINT_COUNT = 300
NEIGHBOR_COUNT = 7
BIN_SIZE = 0.04  # fraction of the longer triangle edge
MAX_BIN_OCCUPANCY = 40  # a more common shape, as on a regular grid, is not distinctive
MIN_VOTE_COUNT = 2
_NEAR_INDICES, _FAR_INDICES = np.triu_indices(NEIGHBOR_COUNT, 1)


def estimate_geometric_hashing(
    matches: PutativeMatches, motion: PlanarMotion, tolerance: float, rng: np.random.Generator
) -> Matrix | None:
    """Estimate the model from point positions alone; only the final refinement uses the correspondences."""
    source, target = matches.source[:MAX_HASHED_POINT_COUNT], matches.target[:MAX_HASHED_POINT_COUNT]
    hash_matches = match_positions(source, target, matches.photo_sizes)
    model = estimate_incremental(hash_matches, motion, tolerance, rng)
    return None if model is None else refine_model(model, matches, motion, tolerance)


def match_positions(source: Points, target: Points, photo_sizes: tuple[Size, Size]) -> PutativeMatches:
    """Match points that have similar triangles under one rotation, those with the most votes first."""
    source_indices = target_indices = np.empty(0, np.intp)
    similarities = np.empty(0, complex)
    if min(len(source), len(target)) > NEIGHBOR_COUNT:
        (shapes_a, edges_a), (shapes_b, edges_b) = _describe_triangles(source), _describe_triangles(target)
        a, b = _query_hash_table(shapes_a, shapes_b)
        source_indices, target_indices, similarities = _select_by_votes(
            a // len(_NEAR_INDICES), b // len(_NEAR_INDICES), edges_b[b] / edges_a[a]
        )
    return PutativeMatches(
        source[source_indices], target[target_indices], np.abs(similarities), np.angle(similarities), photo_sizes
    )


def _describe_triangles(points: Points) -> tuple[Array, Array]:
    """Return a shape and the longer edge, both complex, for each point and each pair of its neighbors.

    The shape is the shorter edge over the longer edge, which is invariant under similarities.
    """
    positions = points @ (1, 1j)
    edges = positions[find_nearest_neighbors(points, points, NEIGHBOR_COUNT + 1)[:, 1:]] - positions[:, None] + 1e-6
    return (edges[:, _NEAR_INDICES] / edges[:, _FAR_INDICES]).ravel(), edges[:, _FAR_INDICES].ravel()


def _query_hash_table(queries: Array, stored: Array) -> tuple[Array, Array]:
    """Return the indices into `queries` and `stored` of all pairs of shapes in the same bin."""
    bins_per_axis = round(2 / BIN_SIZE) + 3
    query_keys, keys = (
        ((shapes.view(float).reshape(-1, 2).clip(-1, 1) + 1) / BIN_SIZE + 0.37).astype(np.intp) @ (1, bins_per_axis)
        for shapes in (queries, stored)
    )
    table, counts = np.argsort(keys, kind="stable"), np.bincount(keys, minlength=bins_per_axis * bins_per_axis)
    starts = (np.cumsum(counts) - counts)[query_keys]
    hit_counts = np.where(counts > MAX_BIN_OCCUPANCY, 0, counts)[query_keys]
    entries = np.arange(hit_counts.sum()) + np.repeat(starts - (np.cumsum(hit_counts) - hit_counts), hit_counts)
    return np.repeat(np.arange(len(queries)), hit_counts), table[entries]


def _select_by_votes(source_indices: Array, target_indices: Array, similarities: Array) -> tuple[Array, Array, Array]:
    """Count votes per point pair and rotation bin, and keep the best-supported match of each point."""
    rotation_bins = np.rint(np.angle(similarities) * 12 / np.pi).astype(np.intp) % 24
    vote_keys = (source_indices << 32 | target_indices << 8) + rotation_bins
    _, first_indices, votes = np.unique(vote_keys, return_index=True, return_counts=True)
    selected = first_indices[np.argsort(-votes, kind="stable")[: np.count_nonzero(votes >= MIN_VOTE_COUNT)]]
    for point_indices in (source_indices, target_indices):
        selected = selected[np.sort(np.unique(point_indices[selected], return_index=True)[1])]
    return source_indices[selected], target_indices[selected], similarities[selected]
