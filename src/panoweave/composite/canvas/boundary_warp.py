"""Rectangling: a line-preserving mesh that bends the outline of a panorama toward a rectangle.

The energy follows He, Chang and Sun, "Rectangling Panoramic Images via Warping" (2013): shape, line and boundary terms.
The mesh is regular on the output and maps backward, so it needs no seam carving for its initial placement.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.composite.bounding_spheres import approximate_surface_points
from panoweave.composite.layer import Layer
from panoweave.features.lines import detect_line_segments
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import BoundaryWarp, Canvas
from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.types import Array, Points, Rays
from panoweave.record import Record
from panoweave.runtime.executor import Executor

# Weights of the energy terms. The unit of length is the square root of the rectangle's area.
VERTICAL_TILT_WEIGHT, HORIZONTAL_TILT_WEIGHT, ANISOTROPY_WEIGHT, SCALE_WEIGHT = 4.0, 1.0, 1.0, 0.1
BENDING_WEIGHT = 2e-3
LINE_ROTATION_WEIGHT, LINE_BENDING_WEIGHT = 1.0, 0.06
BOUNDARY_WEIGHT = 30.0  # per control point: a finer mesh follows the outline more closely
CONSTRAINT_WEIGHT = 1e5
MAX_OUTLINE_SLOPE = 0.9  # a steeper step of the outline is followed on its inner side
STEEP_CORNER_SLOPE = 2.0  # assigns a diagonal part of the outline to the top or the bottom
MIN_AREA_RATIO = 0.2  # limit on local area compression
MAX_LINE_COUNT, MAX_LAYER_COUNT = 200, 20
_HORIZON_SEGMENT_COUNT = 24
_POINTS_PER_LINE = 5
_SAMPLES_PER_CELL = 4
_INITIAL_ITERATION_COUNT, _ITERATION_COUNT = 4, 36


class WarpConstraints(Record, eq=False):
    """What a boundary warp preserves."""

    segment_rays: Rays  # (segment_count, 2, 3): the unit rays of the endpoints of straight lines
    horizon_weight: float = 0.0  # relative to a segment
    keep_verticals: bool = False  # bend only the top and the bottom of the outline, so that no vertical tilts


def collect_segment_rays(layers: Sequence[Layer], executor: Executor) -> Rays:
    """Return the endpoints of the longest line segments of `layers` as unit rays, shape (segment_count, 2, 3)."""
    layers = layers[:: -(-len(layers) // MAX_LAYER_COUNT)]
    segment_lists = executor.map_tasks(detect_line_segments, [(layer.photo,) for layer in layers])
    endpoints = [
        approximate_surface_points(layer.camera, segments[: MAX_LINE_COUNT // len(layers)], planar=False)
        for layer, segments in zip(layers, segment_lists, strict=True)
    ]
    return np.concatenate(endpoints)


def solve_boundary_warp(
    canvas: Canvas, coverage_mask: Array, constraints: WarpConstraints, cell_count: int
) -> BoundaryWarp:
    """Return a warp of about `cell_count` cells that maps a rectangle onto the covered area of the unwarped `canvas`.

    `canvas` has the low resolution of `coverage_mask`.
    """
    keep_verticals = constraints.keep_verticals
    profiles = _trace_outline(coverage_mask > 0, canvas.wraps_horizontally, STEEP_CORNER_SLOPE if keep_verticals else 1)
    rectangle = np.array([profile.mean() for profile in profiles]).reshape(2, 2)
    if keep_verticals:
        profiles[0][:], profiles[2][:] = rectangle[:, 0]
    warp = _create_identity_warp(canvas, rectangle, cell_count)
    unit_length = math.sqrt(np.prod(rectangle[1] - rectangle[0]))
    vertical_tilt_weight = CONSTRAINT_WEIGHT if keep_verticals else VERTICAL_TILT_WEIGHT
    shape_matrix = _build_shape_matrix(warp, unit_length / canvas.focal, vertical_tilt_weight)
    offsets = _fit_outline(canvas, warp, rectangle, profiles, shape_matrix, _INITIAL_ITERATION_COUNT)
    # The line terms are linearized at the positions that the lines have without them.
    initial_canvas = replace(canvas, boundary_warp=_reduce_to_invertible(warp.replace_offsets(offsets)))
    line_rows = _build_line_rows(initial_canvas, constraints, unit_length)
    offsets = _fit_outline(canvas, warp, rectangle, profiles, shape_matrix + line_rows.T @ line_rows, _ITERATION_COUNT)
    return _reduce_to_invertible(warp.replace_offsets(offsets))


def apply_boundary_warp(canvas: Canvas, warp: BoundaryWarp, coverage_mask: Array) -> Canvas:
    """Return `canvas` with `warp`, bounded by the warped outline. `coverage_mask` is of the unwarped `canvas`."""
    coarse_canvas = canvas.scale_resolution(coverage_mask.shape[1] / canvas.size[0])
    contours = cv2.findContours(coverage_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    warped_canvas = replace(canvas, boundary_warp=warp)
    points = warped_canvas.project_rays(coarse_canvas.unproject_pixels(*np.concatenate(contours)[:, 0].T))
    margin = canvas.focal / coarse_canvas.focal  # the contour is up to one coarse pixel inside the outline
    (left, top), (right, bottom) = np.nanmin(points, 0) - margin, np.nanmax(points, 0) + margin
    if warp.is_periodic:
        left, right = 0, canvas.size[0] - 1
    return warped_canvas.crop_to_box(Box(math.ceil(left), math.ceil(top), int(right) + 1, int(bottom) + 1))


def _trace_outline(mask: Array, is_periodic: bool, corner_slope: float) -> list[Array]:
    """Return the left, top, right and bottom sides of `mask`: x for each row, or y for each column.

    The sides meet where lines of slope ±`corner_slope` touch `mask`, and are constant beyond them.
    """
    profiles = []
    for axis, sign in [(1, 1), (0, 1), (1, -1), (0, -1)]:
        oriented_mask = np.moveaxis(mask, axis, 0)[::sign]
        length, positions = len(oriented_mask), np.arange(oriented_mask.shape[1])
        depths = np.where(oriented_mask.any(0), oriented_mask.argmax(0), np.inf)
        if not is_periodic:
            ramp = positions * (1 / corner_slope if axis else corner_slope)
            depths = depths[positions.clip((depths + ramp).argmin(), (depths - ramp).argmin())]
        elif axis == 1:
            depths[:] = 0
        depths = np.interp(positions, positions[np.isfinite(depths)], depths[np.isfinite(depths)])
        ramp = MAX_OUTLINE_SLOPE * positions
        forward, backward = np.maximum.accumulate(depths + ramp), np.maximum.accumulate((depths - ramp)[::-1])[::-1]
        depths = np.maximum(forward - ramp, backward + ramp)
        profiles.append(depths - 0.5 if sign > 0 else length - 0.5 - depths)
    return profiles


def _create_identity_warp(canvas: Canvas, rectangle: Array, cell_count: int) -> BoundaryWarp:
    """Return a warp whose mesh covers `rectangle`, the (lower, upper) corners in pixels of `canvas`, with a margin."""
    size = rectangle[1] - rectangle[0]
    cell_size = math.sqrt(size.prod() / cell_count)
    margin = np.array([0 if canvas.wraps_horizontally else cell_size / 2, cell_size / 2])
    lower, upper = ((rectangle + np.array([-margin, margin]) - canvas.center) / canvas.focal).tolist()
    column_count, row_count = np.clip(np.rint(size / cell_size).astype(int) + 1, 2, cell_count // 4)
    offsets = ((0j,) * (column_count + 2),) * (row_count + 2)
    return BoundaryWarp((lower[0], lower[1]), (upper[0], upper[1]), offsets, canvas.wraps_horizontally)


def _build_shape_matrix(warp: BoundaryWarp, unit_length: float, vertical_tilt_weight: float) -> Array:
    """Return the normal matrix of the shape terms. The unknowns are all x offsets, then all y offsets."""
    counts = np.shape(warp.offsets)[::-1]
    spacings = np.subtract(warp.upper, warp.lower) / np.subtract(counts, 2) / unit_length
    # For each axis: the value and the first derivative between control points, and the second derivative.
    x_operators, y_operators = (
        [np.abs(np.diff(identity, axis=0)) / 2, *(np.diff(identity, order, 0) / spacing**order for order in (1, 2))]
        for identity, spacing in zip(map(np.eye, counts), spacings, strict=True)
    )
    (x0, x1, x2), (y0, y1, y2) = x_operators, y_operators
    x_stretch, y_stretch = np.kron(np.eye(counts[1]), x1.T @ x1), np.kron(y1.T @ y1, np.eye(counts[0]))
    bending = np.kron(np.eye(counts[1]), x2.T @ x2) + np.kron(y2.T @ y2, np.eye(counts[0]))
    shared = BENDING_WEIGHT * (bending + 2 * np.kron(y1.T @ y1, x1.T @ x1))
    if warp.is_periodic:
        wrap_rows = np.eye(2, counts[0]) - np.eye(2, counts[0], counts[0] - 2)
        shared += CONSTRAINT_WEIGHT * np.kron(np.eye(counts[1]), wrap_rows.T @ wrap_rows)
    coupling, stretch_weight = -ANISOTROPY_WEIGHT * np.kron(y0.T @ y1, x1.T @ x0), ANISOTROPY_WEIGHT + SCALE_WEIGHT
    x_block = shared + stretch_weight * x_stretch + vertical_tilt_weight * y_stretch
    y_block = shared + stretch_weight * y_stretch + HORIZONTAL_TILT_WEIGHT * x_stretch
    return np.asarray(spacings.prod() * np.block([[x_block, coupling], [coupling.T, y_block]]))


def _build_offset_rows(canvas: Canvas, warp: BoundaryWarp, points: Points, directions: Points) -> Array:
    """Return the matrix from the unknowns to the offsets along `directions` at `points`, in pixels of `canvas`."""
    indices, weights = warp.evaluate_basis((points - canvas.center) / canvas.focal)
    rows = np.zeros((len(points), 2, np.size(warp.offsets)))
    rows[np.arange(len(points)), :, indices] = weights[..., None] * directions
    return rows.reshape(len(points), 2 * rows.shape[2])


def _build_line_rows(warped_canvas: Canvas, constraints: WarpConstraints, unit_length: float) -> Array:
    """Return the weighted residual rows of the rotation and the bending of each visible line."""
    assert warped_canvas.boundary_warp
    canvas, fractions = replace(warped_canvas, boundary_warp=None), np.linspace(0, 1, _POINTS_PER_LINE)
    columns = np.linspace(0.5, canvas.size[0] - 1.5, _HORIZON_SEGMENT_COUNT + 2)
    horizon_rays = normalize_rays(canvas.unproject_pixels(columns, np.array(canvas.center[1])) * (1, 0, 1) + 1e-12)
    endpoints = np.concatenate([constraints.segment_rays, np.stack([horizon_rays[:-2], horizon_rays[2:]], 1)])
    weights = np.repeat([1, constraints.horizon_weight], [len(constraints.segment_rays), _HORIZON_SEGMENT_COUNT])
    line_rays = np.column_stack([1 - fractions, fractions]) @ endpoints
    points = canvas.project_rays(line_rays)
    chords = points[:, -1] - points[:, 0]
    lengths = np.linalg.norm(chords, axis=1)
    is_visible = ((points > 0) & (points < warped_canvas.size)).all((1, 2)) & (lengths > 0)
    is_visible &= np.abs(chords[:, 0]) < np.pi * warped_canvas.focal  # does not cross the wrap boundary
    normals = np.repeat(chords[is_visible, ::-1] * (-1, 1) / lengths[is_visible, None], _POINTS_PER_LINE, 0)
    warped_points = warped_canvas.project_rays(line_rays[is_visible].reshape(-1, 3))
    rows = _build_offset_rows(warped_canvas, warped_canvas.boundary_warp, warped_points, normals)
    rows = rows.reshape(-1, _POINTS_PER_LINE, rows.shape[1]) * np.sqrt(weights[is_visible, None, None])
    steps = lengths[is_visible, None, None] / unit_length / (_POINTS_PER_LINE - 1)
    rotation_rows = (rows[:, -1:] - rows[:, :1]) * np.sqrt(LINE_ROTATION_WEIGHT / steps / (_POINTS_PER_LINE - 1))
    # A uniform vertical shear bends no line, so only the horizon resists it: project it out of the segments' rows.
    is_segment = np.arange(len(points)) < len(constraints.segment_rays)
    shear = normalize_rays((is_segment * chords[:, 0] ** 2)[is_visible] / lengths[is_visible] ** 1.5 + 1e-30)
    rotation_rows -= np.outer(shear, shear @ rotation_rows[:, 0])[:, None] * is_segment[is_visible, None, None]
    bending_rows = np.diff(rows, 2, 1) * np.sqrt(LINE_BENDING_WEIGHT / steps**3)
    return np.concatenate([rotation_rows, bending_rows], 1).reshape(-1, rows.shape[2])


def _fit_outline(
    canvas: Canvas,
    warp: BoundaryWarp,
    rectangle: Array,
    profiles: list[Array],
    normal_matrix: Array,
    iteration_count: int,
) -> Array:
    """Return the complex offsets that minimize `normal_matrix` with the sides of `rectangle` on `profiles`.

    A side slides along its profile. Lagrange multipliers keep it inside where the mesh cannot follow the profile.
    """
    size, cell_counts = rectangle[1] - rectangle[0], np.shape(warp.offsets)[::-1]
    sides = []
    for side_index in range(4):
        corner_index, axis = divmod(side_index, 2)
        side = np.linspace(rectangle[0], rectangle[1], _SAMPLES_PER_CELL * cell_counts[1 - axis])
        side[:, axis] = rectangle[corner_index, axis]
        sides.append(side)
    points, side_indices = np.concatenate(sides), np.repeat(np.arange(4), [len(side) for side in sides])
    normals, inward_signs = np.eye(2)[side_indices % 2], np.where(side_indices < 2, 1, -1)
    normal_rows, tangent_rows = (_build_offset_rows(canvas, warp, points, axes) for axes in (normals, 1 - normals))
    weight = BOUNDARY_WEIGHT * math.prod(cell_counts) * 2 * size.sum() / math.sqrt(size.prod()) / len(points)
    offsets_from_targets = np.linalg.solve(normal_matrix + weight * normal_rows.T @ normal_rows, weight * normal_rows.T)
    normal_response, tangent_response = normal_rows @ offsets_from_targets, tangent_rows @ offsets_from_targets
    depths, positions = (points * normals).sum(1), (points * (1 - normals)).sum(1)
    # A corner of the outline may lie between two samples, so each takes the innermost value of its interval.
    kernel = np.ones((int(size.max() / max(map(len, sides))) + 1 | 1, 1), np.uint8)
    signed_profiles = zip((1, 1, -1, -1), profiles, strict=True)
    outline = np.concatenate(
        [sign * cv2.dilate(sign * profile[:, None], kernel)[:, 0] for sign, profile in signed_profiles]
    )
    lengths = np.array([len(profile) for profile in profiles])
    first_indices = lengths.cumsum() - lengths
    targets, multipliers = np.zeros(len(points)), np.zeros(len(points))
    for iteration in range(iteration_count):
        source_positions = positions + tangent_response @ targets
        profile_indices = source_positions.clip(0, lengths[side_indices] - 1) + first_indices[side_indices]
        outline_offsets = np.interp(profile_indices, np.arange(len(outline)), outline) - depths
        if iteration >= _INITIAL_ITERATION_COUNT:
            multipliers = np.maximum(multipliers + inward_signs * (outline_offsets - normal_response @ targets), 0)
        targets += 0.8 * (outline_offsets + inward_signs * multipliers - targets)
    x_offsets, y_offsets = (offsets_from_targets @ targets).reshape(2, *cell_counts[::-1]) / canvas.focal
    offsets: Array = x_offsets + 1j * y_offsets
    if warp.is_periodic:
        offsets[:, -2:] = offsets[:, :2]
    return offsets


def _reduce_to_invertible(warp: BoundaryWarp) -> BoundaryWarp:
    while warp.mesh.has_area_ratio_below(MIN_AREA_RATIO):
        warp = warp.scale_offsets(0.9)
    return warp
