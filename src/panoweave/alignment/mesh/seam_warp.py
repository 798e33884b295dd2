"""The seam warp: a correction of one photo's mesh that closes the gaps along its seam, and is zero elsewhere.

It is a sum of compactly supported kernels of several radii around the gaps. The displacement of a kernel is limited in
proportion to its radius, so that a large displacement fades out over a large distance.
"""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from panoweave.alignment.mesh.energy import build_line_deviation_matrix, complex_to_points, sample_lines
from panoweave.geometry.mesh import MESH_MARGIN_FRACTION, Mesh
from panoweave.geometry.types import Array, Points

KERNEL_RADII = (0.05, 0.13, 0.34)  # fractions of the diagonal
MAX_KERNEL_STRAIN = 0.03  # displacement of one kernel, relative to its radius
LINE_TOLERANCE = 0.0003  # deviation of a line, relative to its length, that costs as much as a standard error
LINE_SAMPLE_COUNT = 16  # enough for the smallest kernel not to fit between two samples
ITERATION_COUNT = 4
MAX_KERNEL_COUNT = 48  # per radius
MIN_AREA_RATIO = 0.3


class Displacements(NamedTuple):
    """Measured displacements, in photo pixels, from where a photo should show a feature to where it does."""

    points: Points
    vectors: Points
    precisions: Array  # (n, 2, 2) inverse covariances; of rank 1 on an edge


def fit_seam_warp(mesh: Mesh, displacements: Displacements, gap_points: Points, lines: Array) -> Mesh:
    """Return `mesh` with the seam warp that fits `displacements` around `gap_points` and keeps `lines` straight.

    `gap_points` are ordered by descending severity. `lines` has the shape (n, 2, 2).
    """
    diagonal = math.hypot(*mesh.size)
    line_samples, normals = sample_lines(lines, LINE_SAMPLE_COUNT)
    all_points = np.concatenate([displacements.points, gap_points, complex_to_points(line_samples.ravel())])
    lens_points = 2 * all_points - mesh.warp_points(all_points)  # the inverse, to first order
    points, gap_points, line_points = np.split(lens_points, np.cumsum([len(displacements.points), len(gap_points)]))
    kernels = np.concatenate([_place_kernels(gap_points, radius * diagonal) for radius in KERNEL_RADII])

    line_basis = _evaluate_basis(kernels, line_points).reshape(len(lines), LINE_SAMPLE_COUNT, len(kernels))
    line_deviations = build_line_deviation_matrix(LINE_SAMPLE_COUNT) @ line_basis
    tolerances = LINE_TOLERANCE * np.linalg.norm(lines[:, 0] - lines[:, 1], axis=1)[:, None]
    line_weights = complex_to_points((normals / tolerances).ravel()).astype(np.float32)
    line_rows = line_deviations[:, :, None] * line_weights[:, None, :, None]
    line_rows = line_rows.reshape(-1, 2 * len(kernels))
    limits = MAX_KERNEL_STRAIN * kernels[:, 2]
    coefficients = _solve_coefficients(_evaluate_basis(kernels, points), displacements, line_rows.T @ line_rows, limits)

    grid = mesh.subdivide_cells()
    while grid.spacing.max() > KERNEL_RADII[0] * diagonal / 2:
        grid = grid.subdivide_cells()
    x_profiles, y_profiles = (_compute_control_profiles(kernels, grid, axis) for axis in (0, 1))
    offsets = (y_profiles * (coefficients @ (1, 1j))) @ x_profiles.T
    for _ in range(4):
        warped_mesh = replace(mesh, seam_offsets=offsets.round(2))
        if not warped_mesh.has_area_ratio_below(MIN_AREA_RATIO):
            return warped_mesh
        offsets *= 0.7
    return mesh


def _place_kernels(gap_points: Points, radius: float) -> Array:
    """Return rows of (x, y, radius): the corners of the grid cells that contain `gap_points`, in their order."""
    spacing = radius / 2
    corners = (np.floor(gap_points / spacing) @ (1, 1j))[:, None] + [0, 1, 1j, 1 + 1j]
    first_indices = np.sort(np.unique(corners, return_index=True)[1])[:MAX_KERNEL_COUNT]
    centers = complex_to_points(corners.ravel()[first_indices]) * spacing
    return np.column_stack([centers, np.full(len(centers), radius)])


def _evaluate_profiles(kernels: Array, coordinates: Array, axis: int) -> Array:
    """Return the factor along `axis` of each separable kernel, shape (coordinate count, kernel count)."""
    distances = ((coordinates[:, None] - kernels[:, axis]) / kernels[:, 2]).astype(np.float32)
    profiles: Array = np.maximum(1 - distances * distances, 0)
    return np.asarray(profiles * profiles * profiles)


def _evaluate_basis(kernels: Array, points: Points) -> Array:
    return np.asarray(_evaluate_profiles(kernels, points[:, 0], 0) * _evaluate_profiles(kernels, points[:, 1], 1))


def _compute_control_profiles(kernels: Array, grid: Mesh, axis: int) -> Array:
    """Return the control points along `axis` of `grid` whose quadratic spline approximates each kernel profile."""
    positions = (np.arange(grid.cell_counts[axis] + 4) - 1.5) * grid.spacing[axis]
    profiles = _evaluate_profiles(kernels, positions - MESH_MARGIN_FRACTION * grid.size[axis], axis)
    return np.asarray(profiles[1:-1] - np.diff(profiles, 2, axis=0) / 8)


def _solve_coefficients(basis: Array, displacements: Displacements, line_matrix: Array, limits: Array) -> Array:
    """Return the displacement of each kernel, shape (kernel count, 2), under a Cauchy loss; `limits` are soft."""
    _, vectors, precisions = displacements
    weights, prior_weights = np.ones(len(vectors)), (2 / limits) ** 2
    for _ in range(ITERATION_COUNT):
        weighted = (precisions * weights[:, None, None]).astype(np.float32)
        xx, xy, yy = (basis.T @ (basis * weighted[:, i, j, None]) for i, j in ((0, 0), (0, 1), (1, 1)))
        right_side = (basis.T @ np.einsum("nij,nj->ni", weighted, vectors)).T.ravel()
        regularizer = line_matrix + np.diag(np.tile(prior_weights, 2))
        solution = np.linalg.solve(np.block([[xx, xy], [xy, yy]]) + regularizer, right_side)
        coefficients = solution.reshape(2, -1).T
        residuals = basis @ coefficients - vectors
        weights = 1 / (1 + np.einsum("ni,nij,nj->n", residuals, precisions, residuals) / 4)
        excess = np.maximum(np.hypot(*coefficients.T) / limits, 1)
        prior_weights *= excess**2
    return coefficients / max(1, excess.max() / 1.5)
