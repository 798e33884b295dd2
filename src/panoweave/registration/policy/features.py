"""Input features of the policy networks: scale-normalized statistics of the first matching pass."""

import math
from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from panoweave.alignment.mesh.energy import MeshObservations, compute_residual_magnitudes
from panoweave.features.base import Features
from panoweave.geometry.types import Array, Pair
from panoweave.inputs.preview import get_preview
from panoweave.matching.descriptors import match_descriptors
from panoweave.model.matches import PairMatch
from panoweave.model.photo import Photo
from panoweave.runtime.executor import Executor, remote_task

PAIR_FEATURE_COUNT, MESH_FEATURE_COUNT = 34, 8
_PATCH_GRID_SIZE = 8  # patches per photo side


class PolicyFeatureExtractor:
    """A memoizing extractor of policy features for the pairs that the first pass did not match."""

    def __init__(self, photos: Sequence[Photo]) -> None:
        self._photos = photos
        self._photo_vectors: dict[int, Array] = {}
        self._pair_vectors: dict[Pair, Array] = {}

    def extract_features(
        self,
        pairs: Sequence[Pair],
        features: Mapping[int, Features],
        matches: Mapping[Pair, PairMatch],
        executor: Executor,
    ) -> Array:
        """Return the policy features of `pairs`, shape (pair_count, PAIR_FEATURE_COUNT)."""
        photos, vectors = self._photos, self._photo_vectors
        new_photos = sorted({photo_index for pair in pairs for photo_index in pair} - vectors.keys())
        tasks = [
            (photos[index], features[index], [matches[pair].tracked_ratio for pair in matches if index in pair])
            for index in new_photos
        ]
        vectors |= zip(new_photos, executor.map_tasks(_compute_photo_features, tasks), strict=True)
        new_pairs = [pair for pair in pairs if pair not in self._pair_vectors]
        rows = executor.map_tasks(
            _compute_pair_features,
            [(photos[a], photos[b], features[a], features[b], vectors[a], vectors[b]) for a, b in new_pairs],
        )
        self._pair_vectors |= zip(new_pairs, rows, strict=True)
        return np.array([self._pair_vectors[pair] for pair in pairs])


@remote_task
def _compute_photo_features(photo: Photo, features: Features, tracked_ratios: list[float]) -> Array:
    """Return the logarithms of the statistics of one photo.

    They are keypoint count, strength and distribution; pixel count; Laplacian magnitude at three scales;
    intensity mean and deviation; and the best tracked ratio. Noise appears as high-frequency energy in the
    least textured patches, and blur as its absence in the most textured ones.
    """
    gray = get_preview(photo).gray.pixels
    strengths = np.sort(features.responses) if len(features) else np.zeros(1)
    occupied_patches = np.unique(
        (features.points * _PATCH_GRID_SIZE / photo.size).astype(int) @ (1, _PATCH_GRID_SIZE + 1)
    )
    values = [len(features) + 10, *(strengths[[len(strengths) // 2, -1]] + 1e-5), len(occupied_patches) + 2, gray.size]
    for level_count in (0, 1 if gray.size < 0.4e6 else 2, 1):
        for _ in range(level_count):
            gray = cv2.pyrDown(gray)
        laplacian = cv2.convertScaleAbs(cv2.Laplacian(gray, cv2.CV_16S))[::2, ::2].astype(np.float32)
        patch_means = np.sort(
            cv2.resize(laplacian, (_PATCH_GRID_SIZE, _PATCH_GRID_SIZE), interpolation=cv2.INTER_AREA), axis=None
        )
        values += [patch_means[6] + 0.2, patch_means[-6] + 0.2]
    return np.log([*values, gray.mean() + 2, gray.std() + 1, max(tracked_ratios, default=0) + 0.3])


@remote_task
def _compute_pair_features(
    a: Photo, b: Photo, features_a: Features, features_b: Features, vector_a: Array, vector_b: Array
) -> Array:
    """Return the features of an unmatched pair: both photo vectors, weaker first; match counts; differences."""
    matches = match_descriptors(features_a, features_b, (a.size, b.size), ratio_threshold=0.9)
    displacements = ((matches.target - matches.source)[:100] @ (1, 1j)) / math.hypot(*b.size)
    consistent = np.abs(displacements - displacements[:, None]) < 0.04
    inlier_counts = [consistent[:count, :count].sum(1).max(initial=1) for count in (20, 100)]
    focal_ratio = (
        a.capture.focal_length / b.capture.focal_length if a.capture.focal_length and b.capture.focal_length else 1.0
    )
    weaker, stronger = sorted((vector_a, vector_b), key=lambda vector: vector[0] + vector[1])
    match_statistics = np.log([len(matches) + 2, (len(matches) + 2) / (len(features_a) + 10), *inlier_counts])
    differences = [min(1.0, abs(math.log(focal_ratio))), min(1.0, abs(vector_a[8] - vector_b[8]))]
    return np.concatenate([weaker, stronger, match_statistics, differences])


def compute_mesh_features(observations: MeshObservations) -> Array:
    """Return the logarithms of the error quantiles, the tie point, photo and pair counts, and the pixel scale."""
    errors = np.sort(compute_residual_magnitudes(observations.initial_residuals))
    quantiles = errors[(np.array([0.25, 0.5, 0.85, 0.97]) * len(errors)).astype(int)] + 0.05
    photo_count = len(observations.cameras)
    pair_count = np.count_nonzero(np.diff(observations.photo_rows.reshape(2, -1)).any(0)) + 1
    return np.log(
        [
            *quantiles,
            len(observations) / photo_count,
            min(photo_count, 16),
            min(pair_count / photo_count, 2.5),
            min(observations.pixels_per_unit.mean(), 2),
        ]
    )
