"""Calibrates two back-to-back fisheye lenses on the thin ring in which they overlap."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from panoweave.alignment.bundle_adjustment import FIXED_SIGMA, BundleAdjuster, LensPrior
from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import build_rotation
from panoweave.geometry.types import Array, Size
from panoweave.imaging.raster import Raster
from panoweave.imaging.resampling import remap_image
from panoweave.inputs.spherical.image_circles import ImageCircle
from panoweave.model.matches import PairMatch, TiePoints

logger = logging.getLogger(__name__)

NOMINAL_HALF_FOV = math.radians(97.5)
MIN_TIE_POINT_COUNT = 8
PATCH_COUNT = 64  # around the ring

_COARSE_WIDTH = 1024  # samples around the ring
_COARSE_STEP = 0.004  # of the circle radius, per row
_TEMPLATE_RADII = np.arange(0.915, 0.975, _COARSE_STEP)  # of the circle radius
_SEARCH_RADII = np.arange(1.04, 0.64, -_COARSE_STEP)  # descending, since the second lens faces the other way
_COARSE_SEARCH_COLUMNS = 20  # on each side
_MIN_COARSE_SCORE = 0.3  # mean NCC of the textured patches
_MAX_TILT = math.radians(6)  # of the second axis from back to back
_MIN_NCC = 0.6
_MIN_CONTRAST = 1.5  # standard deviation of a patch, in 8-bit levels
_RIM_FRACTION = 0.035  # of the radius; this outer ring has flare and blur
_MAX_VALID_ANGLE = math.radians(95)  # keeps the seam away from the steep vignetting near the rim
_LENS_SIGMAS = (0.02, FIXED_SIGMA, FIXED_SIGMA, FIXED_SIGMA, 0.003, 0.003)  # the ring does not constrain distortion


class RingEstimate(NamedTuple):
    score: float
    half_fov: float  # at the rim, in radians
    roll: float  # of the second lens, in degrees
    yaw: float = 0.0  # deviation from back to back, in degrees
    pitch: float = 0.0


def estimate_ring(grays: Sequence[Raster], circles: Sequence[ImageCircle]) -> RingEstimate | None:
    """Return the field of view and relative pose that best correlate the two rims, or None if none does."""
    angles = np.arange(_COARSE_WIDTH) * (2 * np.pi / _COARSE_WIDTH)
    # The frame may cut the rim, so the template lies within both.
    frame_radius = (min(grays[0].size) / 2 - 2) / grays[0].scale
    template_radii = _TEMPLATE_RADII - max(0.0, 1 - frame_radius / circles[0].radius)
    template_ring = _unwrap_circle(grays[0], circles[0], angles, template_radii)
    search_ring = _unwrap_circle(grays[1], circles[1], np.pi - angles, np.minimum(_SEARCH_RADII, 0.985))
    estimates = (_estimate_at_roll(template_ring, template_radii[0], search_ring, roll) for roll in (0, 180, 90, 270))
    best = max(estimates, key=lambda estimate: estimate.score)
    logger.debug("ring_estimate=%s", best)
    return best if best.score > _MIN_COARSE_SCORE and best.half_fov > math.radians(90.5) else None


def create_cameras(size: Size, circles: Sequence[ImageCircle], estimate: RingEstimate) -> list[Camera]:
    poses = np.eye(3), build_rotation(180 + estimate.yaw, estimate.pitch, estimate.roll)
    lenses = (_create_equidistant_lens(size, circle, estimate.half_fov) for circle in circles)
    return list(map(Camera, lenses, poses))


def refine_cameras(gray_pairs: Sequence[Sequence[Raster]], cameras: Sequence[Camera]) -> list[Camera] | None:
    """Return `cameras` adjusted to the ring of each frame in `gray_pairs`, or None if too few patches match."""
    priors = {index: LensPrior(camera.lens, _LENS_SIGMAS) for index, camera in enumerate(cameras)}
    for search_degrees in (2.5, 1.2):
        matches = [match_ring(grays, cameras, search_degrees) for grays in gray_pairs]
        points = TiePoints(
            *(np.concatenate(side) for side in zip(*((m.points_a, m.points_b) for m in matches), strict=True))
        )
        if len(points) < MIN_TIE_POINT_COUNT:
            return None
        adjuster = BundleAdjuster("rotation", priors, {(0, 1): PairMatch(points, 1.0)}, len(points))
        adjusted = adjuster.adjust_cameras(dict(enumerate(cameras)))
        cameras = [camera.transform_pose(adjusted[0].camera_from_world) for camera in adjusted.values()]
    return list(cameras)


def match_ring(grays: Sequence[Raster], cameras: Sequence[Camera], search_degrees: float) -> TiePoints:
    """Return sub-pixel tie points from patches on the great circle midway between the two optical axes."""
    width = PATCH_COUNT * round(2 * np.pi * cameras[0].lens.focal * grays[0].scale / PATCH_COUNT)
    step, stride = 2 * np.pi / width, width // PATCH_COUNT
    overlap = min(camera.lens.half_field_of_view for camera in cameras) - np.pi / 2
    half_height, margin = (
        max(3, round(min(overlap, math.radians(4)) / step)),
        math.ceil(math.radians(search_degrees) / step),
    )

    def compute_rays(columns: Array, rows: Array) -> Array:
        longitudes, latitudes = columns * step, rows * step
        components = np.cos(longitudes), np.sin(longitudes), np.tan(latitudes)
        return np.asarray(np.stack(np.broadcast_arrays(*components), -1) @ cameras[0].world_from_camera.T)

    columns = np.arange(-stride - margin, width + margin + 1)
    rows = np.arange(-half_height - margin, half_height + margin + 1)
    rays = compute_rays(columns[None], rows[:, None])
    ring_a, ring_b = (
        _remove_shading(gray.sample_points(camera.project_rays(rays)), stride)
        for gray, camera in zip(grays, cameras, strict=True)
    )
    positions = []
    for column in range(0, width, stride):
        window = slice(column, column + 2 * (stride + margin) + 1)
        template = ring_a[margin:-margin, window][:, margin:-margin]
        if template.std() > _MIN_CONTRAST and (offset := _find_peak(ring_b[:, window], template)) is not None:
            positions.append((column, 0, column + offset[0] - margin, offset[1] - margin))
    column_a, row_a, column_b, row_b = np.random.default_rng(0).permutation(np.reshape(positions, (-1, 4))).T
    return TiePoints(
        cameras[0].project_rays(compute_rays(column_a, row_a)), cameras[1].project_rays(compute_rays(column_b, row_b))
    )


def _create_equidistant_lens(size: Size, circle: ImageCircle, half_fov: float) -> Lens:
    """Return a lens whose valid circle omits the rim, as far as that leaves an overlap."""
    focal = circle.radius / half_fov
    max_angle = max(half_fov * (1 - _RIM_FRACTION), (half_fov + np.pi / 2) / 2 + math.radians(0.5))
    max_angle = min(max_angle, _MAX_VALID_ANGLE)
    radii = np.linspace(0.02, 1, 50)
    depths = radii * max_angle / np.tan(radii * max_angle)
    k1, k2, k3 = np.linalg.lstsq(radii[:, None] ** (2, 4, 6), depths - 1)[0].tolist()
    x, y = (circle.center - (np.array(size) - 1) / 2).tolist()
    return Lens(size, focal, (k1, k2, k3), (x, y), focal * max_angle)


def _unwrap_circle(gray: Raster, circle: ImageCircle, angles: Array, radius_fractions: Array) -> Array:
    """Return `gray` in polar coordinates, one row per radius, without shading."""
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    points = gray.from_photo(circle.center + circle.radius * radius_fractions[:, None, None] * directions)
    sigma = max(0.5, 0.6 * _COARSE_STEP * circle.radius * gray.scale)
    return _remove_shading(remap_image(cv2.GaussianBlur(gray.pixels, (0, 0), sigma), points.astype(np.float32)), 24)


def _remove_shading(ring: Array, width: int) -> Array:
    """Subtract a running mean along each row. Vignetting and the rim are constant along the ring."""
    values = ring.astype(np.float32)
    detail: Array = values - cv2.blur(values, (width | 1, 1))
    return detail


def _estimate_at_roll(template_ring: Array, template_radius: float, search_ring: Array, roll: int) -> RingEstimate:
    """Fit a constant shift along the ring, and a constant plus a sinusoid across it, to per-patch NCC maps."""
    stride, margin = _COARSE_WIDTH // PATCH_COUNT, _COARSE_SEARCH_COLUMNS
    columns, maps = [], []
    for column in range(0, _COARSE_WIDTH, stride):
        template = template_ring.take(range(column - stride, column + stride + 1), 1, mode="wrap")
        if template.std() > _MIN_CONTRAST:
            center = column + roll * _COARSE_WIDTH // 360
            window = search_ring.take(range(center - stride - margin, center + stride + margin + 1), 1, mode="wrap")
            columns.append(column)
            maps.append(cv2.matchTemplate(window, template, cv2.TM_CCOEFF_NORMED))
    if len(maps) < MIN_TIE_POINT_COUNT:
        return RingEstimate(0.0, NOMINAL_HALF_FOV, roll)
    angles = np.array(columns) * (2 * np.pi / _COARSE_WIDTH)
    design = np.column_stack([np.ones(len(maps)), np.cos(angles), np.sin(angles)])
    peak_rows, peak_columns = np.divmod(np.reshape(maps, (len(maps), -1)).argmax(1), 2 * margin + 1)
    samples = np.random.default_rng(0).integers(len(maps), size=(1500, 3))
    # The ridge term keeps the tilt small, and the system regular, when the sampled patches are adjacent.
    normal_matrices = design[samples].swapaxes(1, 2) @ design[samples] + np.diag([0, 0.02, 0.02])
    models = np.linalg.solve(normal_matrices, design[samples].swapaxes(1, 2) @ peak_rows[samples][..., None])[..., 0]
    shifts = np.median(peak_columns[samples], axis=1).astype(int)
    rows = np.rint(models @ design.T).astype(int).clip(0, len(maps[0]) - 1)
    tolerant_maps = np.array([cv2.dilate(ncc_map, np.ones((3, 3), np.uint8)) for ncc_map in maps])
    scores = tolerant_maps[np.arange(len(maps)), rows, shifts[:, None]].mean(1)
    scores[np.hypot(*models[:, 1:].T) * _COARSE_STEP * NOMINAL_HALF_FOV > _MAX_TILT] = 0
    best = int(scores.argmax())
    # A ray at the radius fractions a and b of the two lenses satisfies (a + b) · half_fov = π.
    half_fov = np.pi / (template_radius + _SEARCH_RADII[0] - models[best, 0] * _COARSE_STEP)
    yaw, pitch = np.degrees(models[best, 1:] * _COARSE_STEP * half_fov).tolist()
    roll_offset = (shifts[best] - margin) * 360 / _COARSE_WIDTH
    return RingEstimate(float(scores[best]), float(half_fov), roll + float(roll_offset), -yaw, -pitch)


def _find_peak(window: Array, template: Array) -> tuple[float, float] | None:
    """Return the sub-pixel position of `template` in `window`, or None if the best match is weak or at the border."""
    scores = cv2.matchTemplate(window, template, cv2.TM_CCOEFF_NORMED)
    _, peak, _, (x, y) = cv2.minMaxLoc(scores)
    if peak < _MIN_NCC or not (0 < x < scores.shape[1] - 1 and 0 < y < scores.shape[0] - 1):
        return None
    offset_x, offset_y = (
        float((before - after) / (2 * (before + after - 2 * peak) - 1e-9))
        for before, _, after in (scores[y, x - 1 : x + 2], scores[y - 1 : y + 2, x])
    )
    return x + offset_x, y + offset_y
