"""A smooth local warp of one photo, which compensates for parallax that the camera model cannot represent."""

from functools import cached_property

import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import sliding_window_view

from panoweave.geometry.types import Array, Points, Size
from panoweave.record import Record

MESH_MARGIN_FRACTION = 0.06  # of the photo size, beyond each edge
MAX_NEWTON_STEP = 0.1  # in pixels; an inversion ends with such a step, which leaves an error below 0.001 px
# Weights of a cell's three control points, as coefficients of 1, t, t² in the local coordinate t.
_SPLINE_BASIS_MATRIX = np.array([[0.5, -1, 0.5], [0.5, 1, -1], [0, 0, 0.5]])


class Mesh(Record, eq=False):
    """A quadratic B-spline displacement from the position predicted by the lens to the observed position."""

    size: Size
    offsets: Array  # (row_count, column_count) control points; x + iy in photo pixels
    seam_offsets: Array | None = None  # the seam warp: added to `offsets` on a grid from `subdivide_cells`

    def __post_init__(self) -> None:
        if self.seam_offsets is None:
            return
        row_ratio, column_ratio = np.divide(np.subtract(self.seam_offsets.shape, 2), self.cell_counts[::-1])
        if row_ratio != column_ratio or row_ratio < 2 or np.log2(row_ratio) % 1:
            raise ValueError(
                f"a seam mesh of shape {self.seam_offsets.shape} does not subdivide the shape {self.offsets.shape}"
            )

    @property
    def cell_counts(self) -> Size:
        """The number of cells as (column_count, row_count)."""
        return self.offsets.shape[1] - 2, self.offsets.shape[0] - 2

    @property
    def spacing(self) -> Array:
        """The horizontal and vertical distance between control points, in pixels."""
        spacing: Array = np.array(self.size) * (1 + 2 * MESH_MARGIN_FRACTION) / self.cell_counts
        return spacing

    @cached_property
    def max_displacement(self) -> float:
        """An upper bound of the displacement of any point, in pixels."""
        return float(np.abs(self._total_mesh.offsets).max())

    def subdivide_cells(self) -> "Mesh":
        """Return the warp of `offsets` on twice as many cells along each axis (Chaikin's algorithm)."""
        offsets = self.offsets
        for _ in range(2):
            pairs = np.stack([3 * offsets[:-1] + offsets[1:], offsets[:-1] + 3 * offsets[1:]], 1)
            offsets = pairs.reshape(-1, offsets.shape[1]).T / 4
        return Mesh(self.size, offsets)

    def has_area_ratio_below(self, min_area_ratio: float) -> bool:
        """Return whether the local area ratio may fall below `min_area_ratio`; 0 tests for foldover.

        The test is conservative: within a cell, each derivative of the warp is a convex combination of the
        differences between its 3 × 3 control points.
        """
        offsets, (width, height) = self._total_mesh.offsets, self._total_mesh.spacing
        x_derivatives, y_derivatives = np.diff(offsets, axis=1) / width, np.diff(offsets, axis=0) / height
        if np.abs(x_derivatives).max() + np.abs(y_derivatives).max() < 1 - min_area_ratio:
            return False
        x_tangents = sliding_window_view(1 + x_derivatives, (3, 2))
        y_tangents = sliding_window_view(1j + y_derivatives, (2, 3))
        determinants = (x_tangents.conj()[..., None, None] * y_tangents[:, :, None, None]).imag
        return bool(determinants.min() < min_area_ratio)

    def evaluate_basis(self, points: Points) -> tuple[Array, Array]:
        """Return the flat control point indices and their weights, each of shape (9, n), for (n, 2) `points`."""
        column_count = self.offsets.shape[1]
        (column, row), t = self._locate_cells(points)
        x_weights, y_weights = _SPLINE_BASIS_MATRIX @ np.stack([np.ones_like(t), t, t * t], 1)
        index_offsets = (np.arange(3)[:, None] * column_count + np.arange(3)).reshape(9, 1)
        return row * column_count + column + index_offsets, (y_weights[:, None] * x_weights).reshape(9, -1)

    def warp_points(self, points: Points) -> Points:
        coefficients, (x, y) = self._total_mesh._get_cell_coefficients(points)
        displacements = _evaluate_quadratic(_evaluate_quadratic(coefficients, x), y)
        warped_points: Points = points + displacements.T.reshape(points.shape)
        return warped_points

    def unwarp_points(self, points: Points) -> Points:
        """Invert `warp_points` by Newton's method."""
        target = points.reshape(-1, 2).T
        estimate, (width, height) = target.astype(float, order="C"), self._total_mesh.spacing
        for _ in range(12):
            coefficients, (x, y) = self._total_mesh._get_cell_coefficients(estimate.T)
            y_coefficients = _evaluate_quadratic(coefficients, x)
            residual = estimate + _evaluate_quadratic(y_coefficients, y) - target
            a, c = _evaluate_quadratic(_evaluate_quadratic_derivative(coefficients, x), y) / width
            b, d = _evaluate_quadratic_derivative(y_coefficients, y) / height
            a, d = a + 1, d + 1  # the Jacobian is [[a, b], [c, d]]
            determinant = a * d - b * c
            estimate -= np.array([d * residual[0] - b * residual[1], a * residual[1] - c * residual[0]]) / determinant
            if not (np.abs(residual) > MAX_NEWTON_STEP).any():
                break
        return estimate.T.reshape(points.shape).copy()

    def _locate_cells(self, points: Points) -> tuple[Array, Array]:
        """Return cell indices and local coordinates in [0, 1), each of shape (2, n), clamped to the mesh border."""
        origin, spacing, max_position = self._grid_parameters
        position = np.subtract(points.reshape(-1, 2).T, origin, order="C") / spacing
        position = np.fmin(np.fmax(position, 0), max_position)  # fmax also maps NaN to a valid index
        cell_indices = position.astype(np.intp)
        return cell_indices, position - cell_indices

    def _get_cell_coefficients(self, points: Points) -> tuple[Array, Array]:
        """Return each point's polynomial, shape (x power, y power, axis, n), and its local coordinates."""
        (column, row), t = self._locate_cells(points)
        return self._cell_coefficients.take(row * (self.offsets.shape[1] - 2) + column, axis=3), t

    @property
    def _total_mesh(self) -> "Mesh":
        return self if self.seam_offsets is None else self._merged_mesh

    @cached_property
    def _merged_mesh(self) -> "Mesh":
        """The sum of both warps as one spline, so that the seam warp costs no time per point."""
        assert self.seam_offsets is not None
        mesh = self.subdivide_cells()
        while len(mesh.offsets) < len(self.seam_offsets):
            mesh = mesh.subdivide_cells()
        return replace(mesh, offsets=mesh.offsets + self.seam_offsets)

    @cached_property
    def _grid_parameters(self) -> Array:
        origin, max_position = -MESH_MARGIN_FRACTION * np.array(self.size), np.array(self.cell_counts) - 1e-9
        return np.array([origin, self.spacing, max_position])[..., None]

    @cached_property
    def _cell_coefficients(self) -> Array:
        cell_offsets = sliding_window_view(self.offsets, (3, 3))
        coefficients = (_SPLINE_BASIS_MATRIX.T @ cell_offsets @ _SPLINE_BASIS_MATRIX).reshape(-1, 3, 3).T
        return np.ascontiguousarray(np.stack([coefficients.real, coefficients.imag], 2))


def _evaluate_quadratic(coefficients: Array, t: Array) -> Array:
    value: Array = (coefficients[2] * t + coefficients[1]) * t + coefficients[0]
    return value


def _evaluate_quadratic_derivative(coefficients: Array, t: Array) -> Array:
    derivative: Array = coefficients[2] * (2 * t) + coefficients[1]
    return derivative
