"""Candidate pairs of an aerial survey, from the GPS positions of its photos."""

from collections.abc import Iterable, Sequence

import numpy as np

from panoweave.geometry.types import Pair
from panoweave.model.photo import Photo
from panoweave.numerics.graph import make_pair
from panoweave.numerics.neighbors import find_nearest_neighbors

METERS_PER_DEGREE = 111_195.0
NEIGHBOR_COUNT = 8
MIN_SPACING_METERS = 3.0  # closer positions are the noise of a receiver that stays in place
MAX_SPACING_RATIO = 4.0  # to the median distance between a photo and its second nearest neighbor
_CHUNK_SIZE = 1024  # bounds the distance matrix


def select_gps_pairs(photos: Sequence[Photo], photo_indices: Iterable[int]) -> list[Pair]:
    """Return the pairs of nearby photos among `photo_indices`, nearest first; none unless the camera traveled."""
    positions = {index: position for index in photo_indices if (position := photos[index].capture.gps_position)}
    if len(positions) < 3:
        return []
    indices, degrees = list(positions), np.array(list(positions.values()))
    points = ((degrees - degrees[0] + 180) % 360 - 180) * METERS_PER_DEGREE * (1, np.cos(np.radians(degrees[0, 0])))
    chunks = np.array_split(points, len(points) // _CHUNK_SIZE + 1)
    neighbor_count = min(NEIGHBOR_COUNT + 1, len(points))  # a photo is its own nearest neighbor
    neighbors = np.concatenate([find_nearest_neighbors(chunk, points, neighbor_count) for chunk in chunks])
    distances = np.linalg.norm(points[neighbors] - points[:, None], axis=2)
    if (spacing := np.median(distances[:, 2])) < MIN_SPACING_METERS:
        return []
    pair_distances = {
        make_pair(indices[row], indices[neighbors[row, rank]]): distances[row, rank]
        for row, rank in np.argwhere(distances < MAX_SPACING_RATIO * spacing).tolist()
        if neighbors[row, rank] != row
    }
    return sorted(pair_distances, key=pair_distances.__getitem__)
