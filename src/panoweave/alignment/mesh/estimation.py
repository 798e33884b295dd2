"""Parallax correction: a smooth mesh per photo, solved jointly so that corresponding points coincide.

Each cell acts like a local homography of APAP (Zaragoza et al.), but the correction is distributed over
the photos, straight lines are preserved, and far from tie points a mesh decays to the global camera.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.alignment.mesh.energy import MeshObservations, compute_residual_magnitudes
from panoweave.alignment.mesh.solver import MeshSolver
from panoweave.features.lines import detect_line_segments
from panoweave.geometry.mesh import Mesh
from panoweave.geometry.types import Array, Pair
from panoweave.matching.optical_flow import match_by_optical_flow
from panoweave.model.matches import TiePoints
from panoweave.model.photo import Photo
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

# Parallax is the 85th percentile of the reprojection errors, in thousandths of the photo diagonal.
MIN_VISIBLE_ERROR = 0.3  # a smaller error is tracking noise, invisible at seams
MIN_VISIBLE_ERROR_PIXELS = 0.6  # the same threshold for small photos
MAX_TIE_POINT_COUNT = 8000  # total; `MIN_POINTS_PER_PAIR` takes precedence
MIN_POINTS_PER_PAIR = 40
HOLDOUT_STRIDE = 7  # every nth tie point is held out for validation
MAX_FLOW_PAIR_COUNT = 2  # up to this, optical flow drives a second, finer mesh
MAX_FLOW_CELL_COUNT = 22  # along the longer side of that mesh
MIN_AREA_RATIO = 0.35  # limit on local area compression


def compute_visibility_threshold(observations: MeshObservations) -> float:
    """Return the largest error that is invisible at a seam, in thousandths of the photo diagonal."""
    return max(MIN_VISIBLE_ERROR, MIN_VISIBLE_ERROR_PIXELS / float(np.median(observations.pixels_per_unit)))


def estimate_cell_count(observations: MeshObservations) -> int:
    """Return a heuristic mesh cell count, used when the policy model is disabled."""
    density_limit = 4 + 0.5 * math.sqrt(2 * len(observations) / len(observations.cameras))
    return round(min(4 + 1.8 * math.log2(_measure_parallax(observations)), density_limit))


def estimate_meshes(
    cameras: Cameras,
    tie_points: Mapping[Pair, TiePoints],
    cell_count: int | None,
    fixed_index: int | None,
    photos: Sequence[Photo],
    executor: Executor,
    select_cell_count: Callable[[MeshObservations], int] = estimate_cell_count,
) -> Cameras:
    """Return `cameras` with meshes that align `tie_points`.

    `cell_count` is along the longer photo side; if None, `select_cell_count` chooses it. The photo at
    `fixed_index` is not warped. `photos`, indexed like `cameras`, enable line preservation and optical
    flow; without them only `tie_points` are used.
    """
    if not tie_points or cell_count == 0:
        return cameras
    points_per_pair = max(MIN_POINTS_PER_PAIR, MAX_TIE_POINT_COUNT // len(tie_points))
    observations = MeshObservations(cameras, {pair: points[:points_per_pair] for pair, points in tie_points.items()})
    coarse_cell_count = cell_count or _resolve_cell_count(observations, select_cell_count)
    logger.debug("Mesh resolution: requested_cell_count=%s cell_count=%d", cell_count, coarse_cell_count)
    if not coarse_cell_count:
        return cameras
    lines: dict[int, Array] = {}
    if photos:
        segments = executor.map_tasks(detect_line_segments, [(photos[index],) for index in cameras])
        lines = dict(zip(cameras, segments, strict=True))
    solver = MeshSolver(observations, lines, _compute_mesh_shape(observations, coarse_cell_count), fixed_index)
    use_flow = bool(photos) and len(tie_points) <= MAX_FLOW_PAIR_COUNT
    held_out = np.arange(len(observations)) % HOLDOUT_STRIDE == 0
    for robust_scale in (5.0, 4.0):
        solver.run_iteration(robust_scale, ~held_out)
    initial_errors = compute_residual_magnitudes(observations.initial_residuals)
    if not (cell_count or use_flow or _is_improvement(initial_errors[held_out], solver.compute_errors()[held_out])):
        return cameras
    coarse = _solve_meshes(solver, cameras, (3.0,))
    if not use_flow:
        return coarse

    flow_tasks = [(photos[a], photos[b], coarse[a], coarse[b]) for a, b in tie_points]
    flow_points = zip(tie_points, executor.map_tasks(match_by_optical_flow, flow_tasks), strict=True)
    dense_points = {pair: tie_points[pair].concatenate_points(points) for pair, points in flow_points}
    observations = MeshObservations(cameras, dense_points)
    fine_shape = _compute_mesh_shape(observations, cell_count or min(MAX_FLOW_CELL_COUNT, 2 * coarse_cell_count))
    logger.debug("Optical flow mesh: shape=%s tie_point_count=%d", fine_shape, len(observations))
    solver = MeshSolver(observations, lines, fine_shape, fixed_index, stiffness=0.3)
    return _solve_meshes(solver, cameras, (8.0, 5.0, 5.0, 5.0))


def _resolve_cell_count(observations: MeshObservations, select_cell_count: Callable[[MeshObservations], int]) -> int:
    max_cell_count = 14 if len(observations.cameras) < 12 else 10 if len(observations.cameras) < 200 else 8
    return 0 if _measure_parallax(observations) < 1 else min(select_cell_count(observations), max_cell_count)


def _measure_parallax(observations: MeshObservations) -> float:
    """Return the parallax in multiples of the visibility threshold."""
    errors = compute_residual_magnitudes(observations.initial_residuals)
    return float(np.percentile(errors, 85)) / compute_visibility_threshold(observations)


def _compute_mesh_shape(observations: MeshObservations, cell_count: int) -> tuple[int, int]:
    """Return the control point row and column counts that give square cells at the median aspect ratio."""
    sizes = observations.photo_sizes
    width, height = np.median(sizes / sizes.max(1, keepdims=True), axis=0) * cell_count
    return max(1, round(height)) + 2, max(1, round(width)) + 2


def _is_improvement(initial_errors: Array, final_errors: Array) -> bool:
    """Return whether the held-out errors fell by 10% at the median or by 50% at the 85th percentile."""
    initial, final = np.percentile(initial_errors, [50, 85]), np.percentile(final_errors, [50, 85])
    logger.debug("Mesh validation, at percentiles 50 and 85: initial_errors=%s final_errors=%s", initial, final)
    return bool((final < initial * (0.9, 0.5)).any())


def _solve_meshes(solver: MeshSolver, cameras: Cameras, robust_scales: Sequence[float]) -> Cameras:
    """Run one iteration per robust scale, then stiffen near-folding meshes so that their neighbors deform."""
    for robust_scale in robust_scales:
        solver.run_iteration(robust_scale)
    meshes = solver.build_meshes()
    for _ in range(3):
        if compressed := [index for index, mesh in meshes.items() if mesh.has_area_ratio_below(MIN_AREA_RATIO)]:
            logger.debug("Stiffening compressed meshes: photo_indices=%s", compressed)
            solver.scale_stiffness(compressed, 8.0)
            solver.run_iteration(robust_scales[-1])
            meshes = solver.build_meshes()
    return {
        index: replace(camera, mesh=_limit_compression(meshes[index])) if index in meshes else camera
        for index, camera in cameras.items()
    }


def _limit_compression(mesh: Mesh) -> Mesh:
    while mesh.has_area_ratio_below(MIN_AREA_RATIO):
        mesh = replace(mesh, offsets=(0.8 * mesh.offsets).round(3))
    return mesh
