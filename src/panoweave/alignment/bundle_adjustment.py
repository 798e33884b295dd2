"""Robust bundle adjustment of poses and lenses for every motion model.

The solver is Levenberg–Marquardt with analytic Jacobians.
"""

import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from panoweave.alignment.residuals import TiePointBatch, compute_residual_norms
from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import LENS_PARAMETER_COUNT, Lens
from panoweave.geometry.transforms import MOTION_GENERATORS, Motion, update_poses
from panoweave.geometry.types import Array, Matrix
from panoweave.model.matches import PairMatches
from panoweave.numerics.least_squares import NormalEquations
from panoweave.record import Record

Cameras: TypeAlias = dict[int, Camera]

FIXED_SIGMA = 1e-9  # prior standard deviation of a fixed parameter
MIN_NOISE_SCALE = 0.03  # in thousandths of the photo diagonal
EFFECTIVE_SAMPLE_SIZE = 6.0  # per pair; parallax correlates adjacent residuals


class LensPrior(Record, eq=False):
    """A Gaussian prior on lens parameters. Photos with the same prior object share one lens."""

    lens: Lens
    standard_deviations: tuple[float, ...]  # one for each of `Lens.parameters`
    attitude_sigma: float = math.inf  # of the roll in radians and the log scale of a similarity pose, around zero


class BundleState(Record, eq=False):
    """The current estimate: a world-from-camera pose per photo, and the distinct lenses."""

    poses: Matrix
    lenses: list[Lens]


class BundleAdjuster:
    """A bundle adjustment problem. The parameter vector has an increment per pose, then one per lens."""

    def __init__(
        self, motion: Motion, priors: Mapping[int, LensPrior], pair_matches: PairMatches, points_per_pair: int
    ) -> None:
        self.batch = batch = TiePointBatch(pair_matches, points_per_pair, priors)
        self._motion = motion
        match_weights = np.array([[pair_match.weight] for pair_match in pair_matches.values()])
        self._pair_weights = EFFECTIVE_SAMPLE_SIZE * match_weights / points_per_pair
        lens_priors = [priors[photo_index] for photo_index in batch.lens_photo_indices]
        self._prior_means = np.concatenate([prior.lens.parameters for prior in lens_priors])
        sigmas = np.array([prior.standard_deviations for prior in lens_priors])
        pose_precisions = np.zeros((len(batch.photo_indices), len(MOTION_GENERATORS[motion])))
        pose_precisions[:, 2:] = [[priors[photo_index].attitude_sigma ** -2.0] for photo_index in batch.photo_indices]
        self._prior_precisions = np.concatenate([pose_precisions.ravel(), sigmas.ravel() ** -2.0])
        self._free_lens_indices = np.flatnonzero((sigmas > FIXED_SIGMA).any(0))
        self._lens_offset = len(batch.photo_indices) * len(MOTION_GENERATORS[motion])
        pose_columns = np.arange(self._lens_offset).reshape(len(batch.photo_indices), -1)
        lens_columns = self._lens_offset + batch.lens_indices[:, None] * LENS_PARAMETER_COUNT + self._free_lens_indices
        photo_columns = np.hstack([pose_columns, lens_columns])
        self.column_indices = np.hstack([photo_columns[batch.rows_a], photo_columns[batch.rows_b]])
        self.parameter_count = self._lens_offset + sigmas.size

    def compute_reprojection_errors(self, cameras: Cameras) -> Array:
        """Return the error of each tie point transferred from photo a to b, shape (pair_count, point_count)."""
        return compute_residual_norms(self.compute_residuals(self.build_state(cameras)))

    def adjust_cameras(self, cameras: Cameras, per_pair_loss_scale: bool = False, max_iterations: int = 25) -> Cameras:
        """Return `cameras` optimized under a Cauchy loss.

        With `per_pair_loss_scale`, the loss scale grows with the median error of each pair, so a pair with a
        large error keeps its weight. This is required for loop closure.
        """
        state, damping = self.build_state(cameras), 1e-7
        residuals = self.compute_residuals(state)
        for _ in range(max_iterations):
            errors = compute_residual_norms(residuals)
            noise_scale = max(MIN_NOISE_SCALE, 1.5 * float(np.median(errors)))
            pair_scales = 1.5 * np.median(errors, axis=1, keepdims=True) if per_pair_loss_scale else 0
            loss_scale = np.maximum(noise_scale, pair_scales)
            weights = self._pair_weights / noise_scale**2 / (1 + (errors / loss_scale) ** 2)  # Cauchy loss
            equations, gradient = self._build_normal_equations(state, residuals, weights)
            precisions = np.maximum(self._prior_precisions, 1e-6)
            gradient += self._prior_precisions * self._compute_prior_residuals(state)
            cost = self._compute_cost(state, errors, noise_scale, loss_scale)
            for _ in range(6):
                step = equations.solve_damped(precisions + damping * equations.diagonal, -gradient)
                trial_state = self.apply_step(state, step)
                trial_residuals = self.compute_residuals(trial_state)
                trial_errors = compute_residual_norms(trial_residuals)
                cost_reduction = cost - self._compute_cost(trial_state, trial_errors, noise_scale, loss_scale)
                if cost_reduction > 0:
                    state, residuals, damping = trial_state, trial_residuals, max(damping / 30, 1e-12)
                    break
                damping = max(damping * 30, 1e-7)
            if not cost_reduction > 6e-3 * cost:
                break
        poses = zip(self.batch.photo_indices, self.batch.lens_indices, state.poses, strict=True)
        return {photo_index: Camera(state.lenses[lens_index], pose) for photo_index, lens_index, pose in poses}

    def build_state(self, cameras: Cameras) -> BundleState:
        poses = np.array([cameras[photo_index].world_from_camera for photo_index in self.batch.photo_indices])
        return BundleState(poses, [cameras[index].lens for index in self.batch.lens_photo_indices])

    def apply_step(self, state: BundleState, step: Array) -> BundleState:
        poses = update_poses(state.poses, step[: self._lens_offset].reshape(len(state.poses), -1), self._motion)
        lens_steps = step[self._lens_offset :].reshape(-1, LENS_PARAMETER_COUNT).clip(-1, 1)
        if not len(self._free_lens_indices):
            return BundleState(poses, state.lenses)
        lenses = [lens.apply_step(lens_step) for lens, lens_step in zip(state.lenses, lens_steps, strict=True)]
        return BundleState(poses, lenses)

    def compute_residuals(self, state: BundleState) -> Array:
        return self.batch.compute_residuals(state.lenses, self._compute_relative_poses(state))

    def compute_jacobian(self, state: BundleState, residuals: Array) -> Array:
        """Return the Jacobian of `residuals`, shape (pair_count, point_count, 2, k), for `column_indices`."""
        batch, lenses, b_from_a = self.batch, state.lenses, self._compute_relative_poses(state)
        error_scale = batch.compute_error_scale(lenses)
        rays_a = batch.map_lenses(Lens.unproject_points, lenses, batch.rows_a, batch.points_a)
        rays_b = batch.map_lenses(Lens.unproject_points, lenses, batch.rows_b, batch.points_b + residuals / error_scale)
        transferred = rays_a @ b_from_a.transpose(0, 2, 1)
        squared_lengths_b, squared_lengths_a = (np.einsum("...i,...i", rays, rays) for rays in (rays_b, transferred))
        length_ratio = np.sqrt(squared_lengths_b / squared_lengths_a)
        projection_jacobian = batch.map_lenses(Lens.compute_projection_jacobian, lenses, batch.rows_b, rays_b)
        ray_jacobian_b = projection_jacobian * error_scale[..., None]
        ray_jacobian_a = (ray_jacobian_b.reshape(len(b_from_a), -1, 3) @ b_from_a).reshape(ray_jacobian_b.shape)
        ray_jacobian_a *= length_ratio[..., None, None]
        generators = MOTION_GENERATORS[self._motion].transpose(2, 1, 0).reshape(3, -1)
        blocks = []
        sides = [(ray_jacobian_a, rays_a, batch.rows_a), (-ray_jacobian_b, rays_b, batch.rows_b)]
        for ray_jacobian, rays, photo_rows in sides:
            blocks.append(ray_jacobian @ (rays @ generators).reshape(*rays.shape, -1))
            if len(self._free_lens_indices):
                lens_jacobian = batch.map_lenses(Lens.compute_parameter_jacobian, lenses, photo_rows, rays)
                blocks.append((ray_jacobian @ lens_jacobian)[..., self._free_lens_indices])
        return np.concatenate(blocks, -1)

    def _compute_relative_poses(self, state: BundleState) -> Matrix:
        b_from_a: Matrix = np.linalg.inv(state.poses)[self.batch.rows_b] @ state.poses[self.batch.rows_a]
        return b_from_a

    def _build_normal_equations(
        self, state: BundleState, residuals: Array, weights: Array
    ) -> tuple[NormalEquations, Array]:
        augmented = np.concatenate([self.compute_jacobian(state, residuals), residuals[..., None]], -1)
        augmented *= np.sqrt(weights)[..., None, None]
        augmented[np.isnan(residuals[..., 0])] = 0
        augmented = augmented.reshape(len(self.column_indices), -1, augmented.shape[-1])
        blocks = augmented.transpose(0, 2, 1) @ augmented
        gradient = np.bincount(self.column_indices.ravel(), blocks[:, :-1, -1].ravel(), self.parameter_count)
        return NormalEquations(blocks[:, :-1, :-1], self.column_indices, self.parameter_count), gradient

    def _compute_cost(self, state: BundleState, errors: Array, noise_scale: float, loss_scale: Array) -> float:
        if any(lens.has_foldover for lens in state.lenses):
            return math.inf
        data_cost = (self._pair_weights * (loss_scale / noise_scale) ** 2 * np.log1p((errors / loss_scale) ** 2)).sum()
        return float(data_cost + self._prior_precisions @ self._compute_prior_residuals(state) ** 2)

    def _compute_prior_residuals(self, state: BundleState) -> Array:
        pose_residuals = np.zeros((len(state.poses), len(MOTION_GENERATORS[self._motion])))
        if self._motion == "similarity":
            log_attitudes = np.log(state.poses[:, :2, 0] @ (1, 1j))
            pose_residuals[:, 2], pose_residuals[:, 3] = log_attitudes.imag, log_attitudes.real
        lens_residuals = np.concatenate([lens.parameters for lens in state.lenses]) - self._prior_means
        return np.concatenate([pose_residuals.ravel(), lens_residuals])
