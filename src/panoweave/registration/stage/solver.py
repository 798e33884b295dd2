"""Tile origins from pairwise offsets, by robust least squares with the stage positions as the prior."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from panoweave.geometry.types import Array, Matrix, Pair, Points
from panoweave.numerics.least_squares import NormalEquations
from panoweave.registration.stage.correlation import TileCorrelation
from panoweave.registration.stage.layout import compute_pair_offsets

STAGE_MATRIX_SIGMA = 0.02  # expected error of the pixel size, and rotation of the camera in radians
MIN_STAGE_SIGMA_PIXELS = 2.0
MIN_OUTLIER_PIXELS = 1.0  # a pair with a smaller residual is never rejected
MAX_EXACT_DEVIATION_PIXELS = 0.05  # positions that the measurements confirm this closely are used unchanged


class StageModel(NamedTuple):
    image_from_stage: Matrix  # (2, 2), which multiplies row vectors from the right
    errors: Array  # of each measured pair, in pixels along the worse axis

    def correct_origins(self, origins: Points) -> Points:
        """Return `origins` transformed about their centroid."""
        return np.asarray((origins - origins.mean(0)) @ self.image_from_stage + origins.mean(0))


def fit_stage_model(stage_offsets: Points, measured_offsets: Points) -> StageModel:
    """Fit the scale, rotation and shear between the stage's offsets and the measured ones, shape (pair_count, 2)."""
    correction, differences = np.zeros((2, 2)), measured_offsets - stage_offsets
    errors = np.abs(differences).max(1, initial=0)
    for _ in range(5 if len(errors) else 0):
        sigma = max(float(np.median(errors)), 0.1)
        weighted_offsets = stage_offsets.T / (sigma**2 + errors**2 / 4)
        normal_matrix = weighted_offsets @ stage_offsets + np.eye(2) / STAGE_MATRIX_SIGMA**2
        correction = np.linalg.solve(normal_matrix, weighted_offsets @ differences)
        errors = np.abs(differences - stage_offsets @ correction).max(1)
    return StageModel(np.eye(2) + correction, errors)


def solve_tile_origins(
    prior_origins: Points, matches: Mapping[Pair, TileCorrelation], fixed_count: int = 0
) -> tuple[Points, dict[Pair, TileCorrelation]]:
    """Return the origins that best explain `matches`, and the matches that agree with them.

    The prior is weak, so it positions only what no match connects. The first `fixed_count` tiles do not move.
    """
    if not matches:
        return prior_origins, {}
    pairs = np.array(list(matches))
    differences = np.array([match.offset for match in matches.values()]) - compute_pair_offsets(prior_origins, pairs)
    informations = np.array([match.information for match in matches.values()])
    prior_errors = np.abs(differences).max(1)
    stage_sigma = max(MIN_STAGE_SIGMA_PIXELS, 2 * float(np.median(prior_errors)))
    prior_weights = np.repeat(np.where(np.arange(len(prior_origins)) < fixed_count, 1e9, stage_sigma**-2), 2)
    # Where a cycle of matches is inconsistent, the match that is farthest from the stage's offset yields first.
    weights = 1 / (1 + (prior_errors / stage_sigma) ** 2)
    for iteration in range(7):
        shifts = _solve_shifts(pairs, differences, informations * weights[:, None, None], prior_weights)
        residuals = differences - compute_pair_offsets(shifts, pairs)
        # Only the directions that a match constrains count as its error.
        errors = np.sqrt(np.einsum("ni,nij,nj->n", residuals, informations, residuals) / informations.trace(0, 1, 2))
        threshold = max(MIN_OUTLIER_PIXELS, 6 * float(np.median(errors)))
        if iteration and errors.max() < threshold / 2:
            break
        weights = 1 / (1 + (errors / threshold) ** 2) ** 2 if iteration else weights / (1 + (errors / threshold) ** 2)
    inliers = {pair: match for (pair, match), error in zip(matches.items(), errors, strict=True) if error < threshold}
    return prior_origins + shifts, inliers


def is_stage_exact(stage_origins: Points, matches: Mapping[Pair, TileCorrelation]) -> bool:
    """Return whether `matches` show no error in `stage_origins`, as for tiles cut from one image."""
    measured_offsets = np.reshape([match.offset for match in matches.values()], (-1, 2))
    deviations = np.abs(measured_offsets - compute_pair_offsets(stage_origins, list(matches)))
    return bool(deviations.max(initial=0) < MAX_EXACT_DEVIATION_PIXELS)


def _solve_shifts(pairs: Array, differences: Points, informations: Matrix, prior_weights: Array) -> Points:
    """Return the shift of each tile such that shift[b] − shift[a] fits `differences` for each pair (a, b)."""
    column_indices = (2 * pairs[:, :, None] + np.arange(2)).reshape(-1, 4)
    blocks = np.block([[informations, -informations], [-informations, informations]])
    forces = np.einsum("nij,nj->ni", informations, differences)
    right_hand_side = np.bincount(column_indices.ravel(), np.hstack([-forces, forces]).ravel(), len(prior_weights))
    equations = NormalEquations(blocks, column_indices, len(prior_weights))
    return equations.solve_damped(prior_weights, right_hand_side).reshape(-1, 2)
