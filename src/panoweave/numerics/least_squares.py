"""Linear solvers for least-squares problems: block-assembled normal equations and conjugate gradient."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from panoweave.geometry.types import Array

MAX_DENSE_PARAMETER_COUNT = 900  # below this, importing SciPy costs more than it saves


class NormalEquations:
    """A symmetric matrix summed from small dense blocks, stored dense or sparse by its size."""

    def __init__(self, blocks: Array, column_indices: Array, parameter_count: int) -> None:
        """Sum `blocks`, shape (block_count, k, k), at `column_indices`, shape (block_count, k)."""
        rows, columns = np.broadcast_arrays(column_indices[:, :, None], column_indices[:, None, :])
        shape = (parameter_count, parameter_count)
        if parameter_count <= MAX_DENSE_PARAMETER_COUNT:
            flat_indices = (rows * parameter_count + columns).ravel()
            self._matrix = np.bincount(flat_indices, blocks.ravel(), math.prod(shape)).reshape(shape)
        else:
            from scipy.sparse import csc_array

            self._matrix = csc_array((blocks.ravel(), (rows.ravel(), columns.ravel())), shape)

    @property
    def diagonal(self) -> Array:
        return self._matrix.diagonal()

    def solve_damped(self, added_diagonal: Array, right_hand_side: Array) -> Array:
        """Return x such that (matrix + diag(`added_diagonal`)) x = `right_hand_side`."""
        if isinstance(self._matrix, np.ndarray):
            return np.linalg.solve(self._matrix + np.diag(added_diagonal), right_hand_side)
        from scipy.sparse import diags_array
        from scipy.sparse.linalg import splu

        matrix = (self._matrix + diags_array(added_diagonal)).tocsc()
        return np.asarray(splu(matrix, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True}).solve(right_hand_side))


def solve_conjugate_gradient(
    apply_matrix: Callable[[Array], Array],
    right_hand_side: Array,
    *,
    apply_preconditioner: Callable[[Array], Array] = lambda residual: residual,
    max_iterations: int | None = None,
    relative_tolerance: float = 0.0,
    absolute_tolerance: float = 1e-30,
) -> Array:
    """Return x such that `apply_matrix`(x) = `right_hand_side`, for a symmetric positive definite operator.

    Arrays may have any shape; a complex element counts as two real unknowns. The iteration starts at zero. It ends
    after `max_iterations`, or when the squared residual norm (in the preconditioner's metric) is at most
    `relative_tolerance` times its initial value plus `absolute_tolerance`.
    """
    solution, direction = np.zeros_like(right_hand_side), np.zeros_like(right_hand_side)
    residual, previous_squared_norm, tolerance = right_hand_side, math.inf, absolute_tolerance
    for iteration in itertools.islice(itertools.count(), max_iterations):
        preconditioned_residual = apply_preconditioner(residual)
        squared_norm = float(np.vdot(residual, preconditioned_residual).real)
        if iteration == 0:
            tolerance += relative_tolerance * squared_norm
        if not squared_norm > tolerance:  # also true for NaN
            break
        direction = preconditioned_residual + squared_norm / previous_squared_norm * direction
        matrix_direction = apply_matrix(direction)
        step_length = squared_norm / float(np.vdot(direction, matrix_direction).real)
        solution += step_length * direction
        residual = residual - step_length * matrix_direction
        previous_squared_norm = squared_norm
    return solution
