"""Joint solver for the meshes of all photos, linear in time and memory in tie point and photo count.

The normal equations are never formed: conjugate gradient uses one block per photo as a preconditioner.
"""

import math
from collections.abc import Iterable, Mapping

import cv2
import numpy as np

from panoweave.alignment.mesh.energy import (
    LINE_DEVIATION_MATRIX,
    SAMPLES_PER_LINE,
    MeshObservations,
    build_thin_plate_matrix,
    complex_to_points,
    compute_residual_magnitudes,
    group_indices_by_label,
    sample_lines,
)
from panoweave.alignment.residuals import MAX_ERROR
from panoweave.geometry.mesh import Mesh
from panoweave.geometry.types import Array
from panoweave.numerics.least_squares import solve_conjugate_gradient

CG_ITERATION_COUNT = 3  # per Gauss–Newton step; more only add motion common to overlapping photos
LINE_WEIGHT = 9.0  # scale of a line deviation relative to a tie point residual
_RIDGE = 1e-3  # keeps each block positive definite under float32 rounding


class MeshSolver:
    """A Gauss–Newton solver for meshes that each have `shape` = (row_count, column_count) control points.

    Point arrays hold the tie point observations first, then the line samples.
    """

    def __init__(
        self,
        observations: MeshObservations,
        lines: Mapping[int, Array],
        shape: tuple[int, int],
        fixed_index: int | None,
        stiffness: float = 1.0,
    ) -> None:
        self._observations, self._shape, self._photo_indices = observations, shape, list(observations.cameras)
        photo_lines = [lines.get(photo_index, np.empty((0, 2, 2))) for photo_index in self._photo_indices]
        line_samples, normals = sample_lines(np.concatenate(photo_lines))
        line_photo_rows = np.repeat(np.arange(len(photo_lines)), [len(segments) for segments in photo_lines])
        self._points = np.r_[observations.points, line_samples.ravel()]
        self._photo_rows = np.r_[observations.photo_rows, line_photo_rows.repeat(SAMPLES_PER_LINE)]
        self._points_by_photo = group_indices_by_label(self._photo_rows, len(photo_lines))
        self._lines_by_photo = group_indices_by_label(line_photo_rows, len(photo_lines))
        self._normals = (LINE_WEIGHT * normals).astype(np.complex64)
        self._free_mask = np.array([photo_index != fixed_index for photo_index in self._photo_indices])
        self._jacobians = observations.compute_jacobians()
        self._cached_residuals: Array | None = observations.initial_residuals
        self._stiffness = np.full((len(photo_lines), 1), stiffness, np.float32)
        self._offsets = np.zeros((len(photo_lines), math.prod(shape)), np.complex64)
        self._displacements = np.zeros(len(self._points), np.complex64)
        self._inverse_blocks = np.zeros((len(photo_lines), 2, *build_thin_plate_matrix(*shape).shape), np.float32)
        self._stale_rows = np.flatnonzero(self._free_mask)

    @property
    def _residuals(self) -> Array:
        """The tie point residuals, computed lazily because they are not needed after the last iteration."""
        if self._cached_residuals is None:
            displacements = self._displacements[: 2 * len(self._observations)]
            self._cached_residuals = self._observations.compute_residuals(displacements)
        return self._cached_residuals

    def compute_errors(self) -> Array:
        """Return the reprojection error of each tie point, in thousandths of the photo diagonal."""
        return compute_residual_magnitudes(self._residuals)

    def scale_stiffness(self, photo_indices: Iterable[int], factor: float) -> None:
        self._stale_rows = np.searchsorted(self._photo_indices, list(photo_indices))
        self._stiffness[self._stale_rows] *= factor

    def run_iteration(self, robust_scale: float, active_mask: Array | bool = True) -> None:
        """Run one Gauss–Newton iteration. The Cauchy loss scale is `robust_scale` times the median error."""
        errors, point_count, (gain, skew) = self.compute_errors(), len(self._observations), self._jacobians
        loss_scale = robust_scale * max(np.median(errors), 0.1)
        weights = (active_mask * (errors < MAX_ERROR) / (1 + (errors / loss_scale) ** 2)).astype(np.float32)
        pixel_displacements = self._displacements * self._observations.pixels_per_unit[self._photo_rows]
        unwarped = complex_to_points(self._points - pixel_displacements)
        unit_mesh = Mesh((1, 1), np.empty(self._shape))
        node_indices, basis = unit_mesh.evaluate_basis(unwarped / self._observations.photo_sizes[self._photo_rows])
        basis = basis.astype(np.float32)
        if len(self._stale_rows):
            line_weights = np.ones(len(unwarped) - 2 * point_count, np.float32)
            point_weights = np.r_[weights * np.abs(gain) ** 2, weights, line_weights]
            self._update_preconditioner(node_indices, basis * np.sqrt(point_weights))
        node_indices += self._photo_rows * self._offsets.shape[1]

        def interpolate_offsets(offsets: Array) -> Array:
            return np.asarray((offsets.take(node_indices) * basis).sum(0))

        def apply_jacobian(displacements: Array) -> Array:
            in_a, in_b = displacements[:point_count], displacements[point_count : 2 * point_count]
            return np.asarray(gain * in_a + skew * in_a.conj() - in_b)

        def compute_gradient(offsets: Array, displacements: Array, target: Array | float = 0.0) -> Array:
            weighted_residuals = weights * (apply_jacobian(displacements) - target)
            line_displacements = displacements[2 * point_count :].reshape(-1, SAMPLES_PER_LINE)
            line_deviations = (line_displacements * self._normals.conj()).real @ LINE_DEVIATION_MATRIX
            gradients_a = gain.conj() * weighted_residuals + skew * weighted_residuals.conj()
            line_gradients = (line_deviations * self._normals).ravel()
            point_gradients = np.concatenate([gradients_a, -weighted_residuals, line_gradients])
            regularizer = build_thin_plate_matrix(*self._shape)
            total: Array = self._stiffness * (offsets.real @ regularizer + 1j * (offsets.imag @ regularizer))
            np.add.at(total.ravel(), node_indices.ravel(), (basis * point_gradients).ravel())
            return total

        target = np.nan_to_num(self._residuals).astype(np.complex64) + apply_jacobian(self._displacements)
        initial_gradient = compute_gradient(self._offsets, interpolate_offsets(self._offsets), target)
        self._offsets -= solve_conjugate_gradient(
            lambda step: compute_gradient(step, interpolate_offsets(step)),
            initial_gradient,
            apply_preconditioner=self._apply_preconditioner,
            max_iterations=CG_ITERATION_COUNT,
            absolute_tolerance=1e-9,
        )
        self._displacements = interpolate_offsets(self._offsets)
        self._cached_residuals = None

    def build_meshes(self) -> dict[int, Mesh]:
        """Return the meshes that have a nonzero offset, by photo index."""
        pixel_offsets = (self._offsets * self._observations.pixels_per_unit[:, None]).round(3).reshape(-1, *self._shape)
        camera_offsets = zip(self._observations.cameras.items(), pixel_offsets, strict=True)
        return {
            photo_index: Mesh(camera.lens.size, offsets)
            for (photo_index, camera), offsets in camera_offsets
            if offsets.any()
        }

    def _update_preconditioner(self, node_indices: Array, weighted_basis: Array) -> None:
        """Invert the stale blocks, separately for x and y because a line constrains only its normal direction.

        The blocks of a fixed photo stay zero.
        """
        regularizer, node_count = build_thin_plate_matrix(*self._shape), math.prod(self._shape)
        for row in self._stale_rows:
            point_indices, normals = self._points_by_photo[row], self._normals[self._lines_by_photo[row], :, None]
            design_matrix = np.zeros((len(point_indices), node_count), np.float32)
            matrix_rows = np.arange(len(point_indices))
            design_matrix[matrix_rows, node_indices[:, point_indices]] = weighted_basis[:, point_indices]
            tie_point_rows, line_rows = np.split(design_matrix, [len(point_indices) - SAMPLES_PER_LINE * len(normals)])
            common_block = (
                tie_point_rows.T @ tie_point_rows
                + self._stiffness[row] * regularizer
                + _RIDGE * np.eye(node_count, dtype=np.float32)
            )
            line_deviations = LINE_DEVIATION_MATRIX @ line_rows.reshape(len(normals), SAMPLES_PER_LINE, node_count)
            for axis, normal_component in enumerate((normals.real, normals.imag)):
                line_jacobian = (line_deviations * normal_component).reshape(line_rows.shape)
                block = common_block + line_jacobian.T @ line_jacobian
                self._inverse_blocks[row, axis] = cv2.invert(block, flags=cv2.DECOMP_CHOLESKY)[1]
        self._stale_rows = self._stale_rows[:0]

    def _apply_preconditioner(self, residual: Array) -> Array:
        steps = self._inverse_blocks @ np.stack([residual.real, residual.imag], 1)[..., None]
        return np.asarray(steps[:, 0, :, 0] + 1j * steps[:, 1, :, 0])
