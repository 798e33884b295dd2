"""Energy terms of the mesh warp: tie point alignment, line preservation and smoothness.

Points and displacements are complex numbers x + iy. Displacements are in thousandths of the diagonal.
"""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.alignment.residuals import MAX_ERROR
from panoweave.geometry.types import Array, Pair, Points
from panoweave.model.matches import TiePoints

BENDING_WEIGHT = 2e-4  # relative to one tie point residual; lengths in diagonals
DECAY_LENGTH = 0.25  # in diagonals, from the nearest tie point
SAMPLES_PER_LINE = 6


def build_line_deviation_matrix(sample_count: int) -> Array:
    """Return the matrix that subtracts the linear fit from `sample_count` evenly spaced values."""
    basis = np.vander(np.arange(sample_count), 2)
    return np.asarray(np.eye(sample_count) - basis @ np.linalg.pinv(basis), np.float32)


LINE_DEVIATION_MATRIX = build_line_deviation_matrix(SAMPLES_PER_LINE)


class MeshObservations:
    """Both observations of every tie point: first all those in photo a, then all those in photo b."""

    def __init__(self, cameras: Cameras, tie_points: Mapping[Pair, TiePoints]) -> None:
        self.cameras = dict(sorted(cameras.items()))
        pair_points = list(tie_points.values())
        points = np.concatenate([pair.points_a for pair in pair_points] + [pair.points_b for pair in pair_points])
        self.points = points @ (1, 1j)
        pair_rows = np.searchsorted(list(self.cameras), list(tie_points))
        self.photo_rows = np.repeat(pair_rows.T.ravel(), 2 * [len(pair) for pair in pair_points])  # into `cameras`
        self.photo_sizes = np.array([camera.lens.size for camera in self.cameras.values()])
        self.pixels_per_unit = np.hypot(*self.photo_sizes.T) / 1000
        self._indices_by_side = [
            group_indices_by_label(side_rows, len(cameras)) for side_rows in self.photo_rows.reshape(2, -1)
        ]
        self._point_units = self.pixels_per_unit[self.photo_rows].reshape(2, -1)
        self.initial_residuals = self.compute_residuals(np.zeros(len(points)))

    def __len__(self) -> int:
        return len(self.points) // 2

    def compute_residuals(self, displacements: Array) -> Array:
        """Return each point a transferred to photo b, minus its point b, after subtracting `displacements`."""
        points_a, points_b = self.points.reshape(2, -1) - displacements.reshape(2, -1) * self._point_units
        rays, transferred = np.empty((len(self), 3)), np.empty((len(self), 2))
        for camera, indices in zip(self.cameras.values(), self._indices_by_side[0], strict=True):
            rays[indices] = camera.unproject_points(complex_to_points(points_a[indices]))
        for camera, indices in zip(self.cameras.values(), self._indices_by_side[1], strict=True):
            transferred[indices] = camera.project_rays(rays[indices])
        residuals: Array = (transferred.view(complex)[:, 0] - points_b) / self._point_units[1]
        return residuals

    def compute_jacobians(self) -> Array:
        """Return (gain, skew): a small displacement z in photo a lowers the residual by gain·z + skew·conj(z)."""
        d_dx, d_dy = (
            self.initial_residuals - self.compute_residuals(np.repeat([step, 0], len(self))) for step in (1, 1j)
        )
        jacobians: Array = np.nan_to_num(np.array([d_dx - 1j * d_dy, d_dx + 1j * d_dy], np.complex64) / 2)
        return jacobians


def compute_residual_magnitudes(residuals: Array) -> Array:
    """Return the magnitudes of the complex `residuals`, with NaN and larger values set to `MAX_ERROR`."""
    magnitudes: Array = np.fmin(np.abs(residuals), MAX_ERROR)
    return magnitudes


def sample_lines(lines: Array, sample_count: int = SAMPLES_PER_LINE) -> tuple[Array, Array]:
    """Return the samples, shape (n, sample_count), and unit normals, shape (n, 1), of (n, 2, 2) `lines`."""
    start, end = np.split(lines @ (1, 1j), 2, axis=1)
    return start + (end - start) * np.linspace(0, 1, sample_count), 1j * (end - start) / np.abs(end - start)


@cache
def build_thin_plate_matrix(row_count: int, column_count: int) -> Array:
    """Return the bending energy matrix, plus lower-order terms that make a warp decay over `DECAY_LENGTH`."""
    spacing = 1 / math.hypot(row_count - 2, column_count - 2)

    def build_term(y_order: int, x_order: int) -> Array:
        vertical = np.diff(np.eye(row_count), y_order, axis=0)
        horizontal = np.diff(np.eye(column_count), x_order, axis=0)
        return np.kron(vertical.T @ vertical, horizontal.T @ horizontal) * spacing ** (2 - 2 * (y_order + x_order))

    bending = build_term(2, 0) + 2 * build_term(1, 1) + build_term(0, 2)
    decay = 2 * (build_term(1, 0) + build_term(0, 1)) / DECAY_LENGTH**2 + build_term(0, 0) / DECAY_LENGTH**4
    penalty: Array = (BENDING_WEIGHT * (bending + decay)).astype(np.float32)
    return penalty


def group_indices_by_label(point_labels: Array, label_count: int) -> list[Array]:
    """Return, for each of `label_count` labels, its indices in `point_labels` in ascending order."""
    boundaries = np.bincount(point_labels, minlength=label_count).cumsum()[:-1]
    return np.split(np.argsort(point_labels, kind="stable"), boundaries)


def complex_to_points(values: Array) -> Points:
    return values.view(float).reshape(-1, 2)
