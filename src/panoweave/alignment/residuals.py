"""Tie points batched as (pair_count, point_count) arrays, and their residuals."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import find_nearest_rotation, normalize_rays
from panoweave.geometry.transforms import Motion, fit_planar_transform
from panoweave.geometry.types import Array, Matrix, Rays
from panoweave.model.matches import PairMatches

# Errors are in thousandths of the photo diagonal, so that thresholds are independent of resolution.
MAX_ERROR = 2000.0  # also the error of a tie point that cannot be projected
ERROR_OFFSET = 0.02  # keeps the logarithm of an error finite


class TiePointBatch:
    """The same number of tie points from every pair, for vectorized evaluation.

    Photos with equal `lens_keys` share a lens. `lens_photo_indices` has the first photo of each lens, in
    the order of every `lenses` argument. `rows_a` and `rows_b` index `photo_indices`, once per pair.
    """

    def __init__(self, pair_matches: PairMatches, points_per_pair: int, lens_keys: Mapping[int, Hashable]) -> None:
        self.pairs = list(pair_matches)
        self.photo_indices = sorted({index for pair in pair_matches for index in pair})
        first_by_key: dict[Hashable, int] = {}
        representatives = [first_by_key.setdefault(lens_keys[index], index) for index in self.photo_indices]
        self.lens_photo_indices = list(first_by_key.values())
        self.lens_indices = np.searchsorted(self.lens_photo_indices, representatives)
        self.rows_a, self.rows_b = np.searchsorted(self.photo_indices, self.pairs).T
        pair_points = [pair_match.tie_points[:points_per_pair] for pair_match in pair_matches.values()]
        counts = np.array([[len(tie_points)] for tie_points in pair_points])
        indices = np.arange(points_per_pair) % counts + counts.cumsum(0) - counts  # repeats the points of a small pair
        self.points_a = np.concatenate([tie_points.points_a for tie_points in pair_points])[indices]
        self.points_b = np.concatenate([tie_points.points_b for tie_points in pair_points])[indices]

    def map_lenses(
        self, method: Callable[[Lens, Array], Array], lenses: Sequence[Lens], photo_rows: Array, values: Array
    ) -> Array:
        """Apply `method` to the `values` of each pair, with the lens of `photo_rows` (`rows_a` or `rows_b`)."""
        if len(lenses) == 1:
            result = method(lenses[0], values.reshape(-1, values.shape[-1]))
            return result.reshape(*values.shape[:2], *result.shape[1:])
        order = np.argsort(self.lens_indices[photo_rows], kind="stable")
        bounds = np.searchsorted(self.lens_indices[photo_rows][order], np.arange(len(lenses) + 1)) * values.shape[1]
        sorted_values = values[order].reshape(-1, values.shape[-1])
        lens_results = [method(lens, sorted_values[bounds[i] : bounds[i + 1]]) for i, lens in enumerate(lenses)]
        result = np.concatenate(lens_results)
        return result.reshape(*values.shape[:2], *result.shape[1:])[np.argsort(order)]

    def compute_rays(self, lenses: Sequence[Lens]) -> tuple[Rays, Rays]:
        """Return the camera-frame rays of `points_a` and of `points_b`."""
        rays_a = self.map_lenses(Lens.unproject_points, lenses, self.rows_a, self.points_a)
        rays_b = self.map_lenses(Lens.unproject_points, lenses, self.rows_b, self.points_b)
        return rays_a, rays_b

    def compute_error_scale(self, lenses: Sequence[Lens]) -> Array:
        """Return the size of one pixel of photo b in error units, shape (pair_count, 1, 1)."""
        lens_scales = np.array([1000 / math.hypot(*lens.size) for lens in lenses])
        return np.asarray(lens_scales[self.lens_indices[self.rows_b], None, None])

    def compute_residuals(self, lenses: Sequence[Lens], b_from_a: Matrix) -> Array:
        """Return `points_a` transferred to photo b, minus `points_b`, shape (pair_count, point_count, 2)."""
        rays = self.map_lenses(Lens.unproject_points, lenses, self.rows_a, self.points_a) @ b_from_a.transpose(0, 2, 1)
        transferred = self.map_lenses(Lens.project_rays, lenses, self.rows_b, rays)
        residuals: Array = (transferred - self.points_b) * self.compute_error_scale(lenses)
        return residuals

    def estimate_relative_poses(self, lenses: Sequence[Lens], motion: Motion) -> Matrix:
        """Return the best-fitting b-from-a transform of each pair."""
        rays_a, rays_b = self.compute_rays(lenses)
        if motion == "rotation":
            return find_nearest_rotation(normalize_rays(rays_b).transpose(0, 2, 1) @ normalize_rays(rays_a))
        return fit_planar_transform(motion, rays_a[..., :2] / rays_a[..., 2:], rays_b[..., :2] / rays_b[..., 2:])

    def compute_pairwise_errors(self, lenses: Sequence[Lens], motion: Motion) -> Array:
        """Return the errors, shape (pair_count, point_count), when each pair is fitted independently."""
        return compute_residual_norms(self.compute_residuals(lenses, self.estimate_relative_poses(lenses, motion)))


def compute_residual_norms(residuals: Array) -> Array:
    """Return the norms of (..., 2) `residuals`, with NaN and larger values set to `MAX_ERROR`."""
    norms: Array = np.fmin(np.sqrt(residuals[..., 0] ** 2 + residuals[..., 1] ** 2), MAX_ERROR)
    return norms


def compute_geometric_mean_error(errors: Array) -> Array:
    """Return the geometric mean of `errors`, shape (..., point_count), over the last axis.

    It responds to a minority of large errors, but a few gross outliers cannot dominate it.
    """
    mean_error: Array = np.exp(np.log(errors + ERROR_OFFSET).mean(-1))
    return mean_error
