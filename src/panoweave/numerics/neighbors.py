"""Nearest neighbors, and a local motion consistency test that holds under parallax and lens distortion."""

import numpy as np

from panoweave.geometry.types import Array, Points


def find_nearest_neighbors(query_points: Points, reference_points: Points, neighbor_count: int) -> Array:
    """Return indices into `reference_points`, shape (n, neighbor_count), nearest first."""
    centroid = reference_points.mean(0)
    queries, references = (query_points - centroid).astype(np.float32), (reference_points - centroid).astype(np.float32)
    distances = queries @ (-2 * references.T)
    distances += (references * references).sum(1)
    rows, indices = np.arange(len(query_points)), np.empty((len(query_points), neighbor_count), np.intp)
    for rank in range(neighbor_count):  # for few neighbors, several times faster than a partition
        indices[:, rank] = distances.argmin(1)
        distances[rows, indices[:, rank]] = np.inf
    return indices


def compute_motion_consistency_mask(
    points: Points, flow: Points, tolerance: float, max_gradient: float = 0.12
) -> Array:
    """Return a mask of the `points` whose `flow` matches that of at least three of six nearest neighbors.

    Two flow vectors match within `tolerance` plus `max_gradient` times the distance between the points.
    """
    if len(points) < 7:
        return np.zeros(len(points), bool)
    neighbor_indices = find_nearest_neighbors(points, points, 7)[:, 1:]
    positions, displacements = points @ (1, 1j), flow @ (1, 1j)
    distances = np.abs(positions[neighbor_indices] - positions[:, None])
    thresholds = tolerance + max_gradient * np.minimum(distances, 3 * np.median(distances))
    consistent_mask: Array = (np.abs(displacements[neighbor_indices] - displacements[:, None]) < thresholds).sum(1) >= 3
    return consistent_mask
