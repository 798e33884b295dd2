"""Canvas selection: projection, view direction, resolution and bounds."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from panoweave.alignment.overlap import is_in_view
from panoweave.composite.bounding_spheres import BoundingSpheres, approximate_surface_points, compute_photo_spheres
from panoweave.composite.layer import get_canonical_order
from panoweave.errors import PanoweaveError
from panoweave.geometry.box import Box
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.projection import PROJECTIONS, ProjectionName
from panoweave.geometry.rotation import build_rotation, normalize_rays
from panoweave.geometry.types import Array, Points, Rays
from panoweave.model.alignment import Alignment
from panoweave.options import Auto
from panoweave.record import Record

logger = logging.getLogger(__name__)

# Angles from the view center up to which the distortion of each projection is acceptable.
MAX_RECTILINEAR_DEGREES, MAX_REFERENCE_DEGREES = 48, 80
MAX_CYLINDRICAL_DEGREES, MAX_MERCATOR_DEGREES, MAX_TRANSVERSE_DEGREES = 40, 62, 50
MAX_LEVEL_PITCH_DEGREES = 20  # beyond this, a narrow panorama is centered on its own pitch
MAX_MAGNIFICATION = 6
MIN_FULL_SPHERE_SPAN_RADIANS = math.radians(120)
_POLE_RAYS = np.array([[0.0, -1, 0], [0, 1, 0]])
_WRAPPING_PROJECTIONS = [name for name, projection in PROJECTIONS.items() if projection.is_periodic]


class CanvasSettings(Record):
    """The options that the full-resolution canvas depends on. Angles are in degrees."""

    projection: Auto | ProjectionName = "auto"
    yaw: float = 0.0
    pitch: float | None = None  # None selects it from the coverage
    roll: float = 0.0
    crop: str | tuple[int, int, int, int] = "auto"
    aspect: float | None = None
    fov: float | None = None
    boundary_warp: float | None = None  # None allows a mild warp with crop="auto"
    fill: str = "none"  # any other value disables crop="auto"


def select_canvas(alignment: Alignment, settings: CanvasSettings) -> Canvas:
    """Return the canvas that contains every photo at full resolution."""
    cameras = [alignment.cameras[index] for index in get_canonical_order(alignment.photos)]
    reference_cameras = cameras if alignment.reference_index is None else [alignment.cameras[alignment.reference_index]]
    photo_borders = [camera.unproject_points(_sample_photo_border(camera, len(cameras))) for camera in cameras]
    border_rays = normalize_rays(np.concatenate(photo_borders))
    spheres = compute_photo_spheres(cameras, planar=False)
    full_circle = not alignment.is_planar and _has_full_circle_coverage(cameras)
    pole_mask = _compute_ray_coverage(cameras, spheres, _POLE_RAYS)
    projection, pitch = settings.projection, settings.pitch
    if pitch is None:
        pitch = _select_default_pitch(alignment, projection, border_rays, full_circle)
    view = (settings.yaw, pitch, settings.roll)
    if projection == "auto":
        view_rays = np.concatenate([border_rays, _POLE_RAYS[pole_mask]]) @ build_rotation(*view)
        projection = "equirectangular" if full_circle else _select_projection(alignment, view_rays)
    logger.debug("projection=%s view=%s full_circle=%s", projection, view, full_circle)

    unit_canvas = Canvas(projection, 1.0, (0.0, 0.0), (0, 0), view)
    unbounded = alignment.is_planar and projection == "rectilinear"
    if unbounded and _is_grazing_view(border_rays, view):
        raise PanoweaveError(
            f"The planar mosaic is nearly edge-on at yaw={view[0]:g}, pitch={pitch:g}. Reduce yaw or pitch."
        )
    lower, upper = _compute_bounds(unit_canvas, border_rays, cameras, spheres, unbounded)
    focal = _compute_median_focal(reference_cameras, alignment.is_planar)
    if not full_circle and not alignment.is_planar and alignment.reference_index is None:
        focal /= _compute_min_scale(unit_canvas, (lower + upper) / 2)
    if PROJECTIONS[projection].is_periodic and upper[0] - lower[0] > 2 * np.pi - 1e-6:
        return _create_wrapping_canvas(unit_canvas, focal, lower[1], upper[1])
    return _create_bounded_canvas(unit_canvas, focal, lower, upper, reference_cameras[0])


def is_full_sphere(canvas: Canvas) -> bool:
    return canvas.wraps_horizontally and canvas.projection == "equirectangular" and canvas.size[0] == 2 * canvas.size[1]


def compute_native_focal(camera: Camera, planar: bool) -> float:
    """Return the canvas focal length that gives one canvas pixel per photo pixel at the photo center."""
    positions = approximate_surface_points(camera, camera.lens.principal_point + np.eye(3, 2), planar)
    return float(np.linalg.norm(np.cross(positions[0] - positions[2], positions[1] - positions[2])) ** -0.5)


def _compute_median_focal(cameras: Sequence[Camera], planar: bool) -> float:
    native_focals = sorted(compute_native_focal(camera, planar) for camera in cameras[:: len(cameras) // 200 + 1])
    median_focal, lens_focal = native_focals[len(native_focals) // 2], cameras[0].lens.focal
    return lens_focal if math.isclose(median_focal, lens_focal, rel_tol=1e-5) else median_focal


def _sample_photo_border(camera: Camera, photo_count: int) -> Points:
    """Return points along the outer edges of the border pixels, in photo pixels."""
    border_centers = camera.lens.sample_border(33 if photo_count < 300 else 5)
    border_points: Points = border_centers + (border_centers / (np.array(camera.lens.size) - 1) - 0.5)
    return border_points


def _compute_ray_coverage(cameras: Sequence[Camera], spheres: BoundingSpheres, rays: Rays) -> Array:
    coverage_mask = np.zeros(len(rays), bool)
    ray_spheres = BoundingSpheres(normalize_rays(np.nan_to_num(rays, nan=1)), np.zeros(len(rays)))
    candidate_mask = spheres.compute_intersections(ray_spheres)
    for index in np.flatnonzero(candidate_mask.any(1)).tolist():
        coverage_mask[candidate_mask[index]] |= is_in_view(cameras[index], rays[candidate_mask[index]])
    return coverage_mask


def _has_full_circle_coverage(cameras: Sequence[Camera]) -> bool:
    """Return whether `cameras` cover every longitude, ignoring rays near the poles."""
    grid_size = 33 if len(cameras) < 20 else 13
    rays = np.array(
        [approximate_surface_points(camera, camera.lens.sample_grid(grid_size), planar=False) for camera in cameras]
    )
    rays = rays[np.abs(rays[..., 1]) < 0.85]
    longitudes = np.sort(np.arctan2(rays[:, 0], rays[:, 2]))
    return len(rays) > 0 and bool(np.diff(longitudes, append=longitudes[0] + 2 * np.pi).max() < math.radians(4))


def _select_default_pitch(alignment: Alignment, projection: str, border_rays: Rays, full_circle: bool) -> float:
    if full_circle and projection == "stereographic":
        return -90.0  # little planet view, centered on the nadir
    if full_circle or alignment.is_planar or alignment.reference_index is not None:
        return 0.0
    mean_ray = border_rays.mean(0)
    pitch = math.degrees(math.atan2(-mean_ray[1], mean_ray[2]))
    narrow = max(_compute_max_angles(border_rays @ build_rotation(pitch=pitch))) < MAX_RECTILINEAR_DEGREES
    centered = projection in ("stereographic", "fisheye") or (narrow and abs(pitch) > MAX_LEVEL_PITCH_DEGREES)
    horizontal_angle, vertical_angle = _compute_max_angles(border_rays)
    too_tall = narrow and vertical_angle >= MAX_RECTILINEAR_DEGREES and vertical_angle > horizontal_angle
    return round(pitch, 2) if (centered or too_tall) and projection not in _WRAPPING_PROJECTIONS else 0.0


def _compute_max_angles(rays: Rays) -> tuple[float, float]:
    """Return the largest horizontal and vertical angles of `rays` on a rectilinear canvas, in degrees."""
    horizontal, vertical = np.degrees(np.abs(np.arctan2(rays[:, :2], rays[:, 2:])).max(0)).tolist()
    return horizontal, vertical


def _select_projection(alignment: Alignment, rays: Rays) -> ProjectionName:
    """Return the projection with the least distortion for `rays`, given in the view frame."""
    max_rectilinear_angle = MAX_RECTILINEAR_DEGREES if alignment.reference_index is None else MAX_REFERENCE_DEGREES
    if alignment.is_planar or max(_compute_max_angles(rays)) < max_rectilinear_angle:
        return "rectilinear"
    lateral_angle, latitude = np.degrees(np.arcsin(np.abs(rays[:, :2]).max(0).clip(0, 1))).tolist()
    if lateral_angle < min(latitude, MAX_TRANSVERSE_DEGREES):
        return "transverse-mercator"
    if latitude < MAX_CYLINDRICAL_DEGREES:
        return "cylindrical"
    return "mercator" if latitude < MAX_MERCATOR_DEGREES else "equirectangular"


def _is_grazing_view(border_rays: Rays, view: tuple[float, float, float]) -> bool:
    """Return whether `view` magnifies part of a planar subject by more than `MAX_MAGNIFICATION`."""
    front_rays = border_rays[border_rays[:, 2] > 0]
    return bool(((front_rays @ build_rotation(*view))[:, 2] * MAX_MAGNIFICATION < front_rays[:, 2]).any())


def _compute_bounds(
    unit_canvas: Canvas, border_rays: Rays, cameras: Sequence[Camera], spheres: BoundingSpheres, unbounded: bool
) -> tuple[Array, Array]:
    """Return the lower and upper corners of the covered area of `unit_canvas`.

    `border_rays` miss a pole or wrap boundary inside a photo, so the projection boundary is also tested.
    """
    points = unit_canvas.project_rays(border_rays)
    if not unbounded:
        limit, fractions = np.array(PROJECTIONS[unit_canvas.projection].max_extent), np.linspace(-1, 1, 181)
        edges = [np.column_stack([fractions, np.full_like(fractions, side)]) for side in (-1, 1)]
        boundary = np.concatenate([edge[:, ::axis_order] for edge in edges for axis_order in (1, -1)]) * limit
        coverage_mask = _compute_ray_coverage(cameras, spheres, unit_canvas.unproject_pixels(*boundary.T))
        points = np.concatenate([points[(np.abs(points) <= limit).all(1)], boundary[coverage_mask]])
    if not len(points := points[np.isfinite(points).all(1)]):
        yaw, pitch, _ = unit_canvas.view
        raise PanoweaveError(
            f"No photo is visible with projection={unit_canvas.projection}, yaw={yaw:g}, pitch={pitch:g}. "
            "Change yaw or pitch."
        )
    return points.min(0), points.max(0)


def _compute_min_scale(unit_canvas: Canvas, point: Points) -> float:
    """Return the smaller of the horizontal and vertical scales of the projection at `point`."""
    points = point + 1e-5 * np.eye(3, 2, -1)
    center_ray, right_ray, lower_ray = normalize_rays(unit_canvas.unproject_pixels(*points.T))
    return float(1e-5 / max(np.linalg.norm(right_ray - center_ray), np.linalg.norm(lower_ray - center_ray)))


def _create_bounded_canvas(unit_canvas: Canvas, focal: float, lower: Array, upper: Array, anchor: Camera) -> Canvas:
    """Return the canvas between the corners `lower` and `upper` of `unit_canvas`, at the focal length `focal`.

    Its pixel grid is aligned with that of the camera `anchor`, whose photo may then need no resampling.
    """
    anchor_ray = anchor.unproject_points(np.array([anchor.lens.principal_point.round()]))
    subpixel_offset = np.nan_to_num(focal * unit_canvas.project_rays(anchor_ray)[0]) % 1
    first_pixel = np.ceil(lower * focal - subpixel_offset - 1e-6)
    last_pixel = np.floor(upper * focal - subpixel_offset + 1e-6)
    x, y = (-first_pixel - subpixel_offset).tolist()
    width, height = (last_pixel - first_pixel + 1).astype(int).tolist()
    return replace(unit_canvas, focal=focal, center=(x, y), size=(max(width, 1), max(height, 1)))


def _create_wrapping_canvas(unit_canvas: Canvas, focal: float, top: float, bottom: float) -> Canvas:
    half_width = round(np.pi * focal)
    full_canvas = replace(
        unit_canvas,
        focal=half_width / np.pi,
        center=(half_width - 0.5, half_width / 2 - 0.5),
        size=(2 * half_width, half_width),
    )
    if unit_canvas.projection == "equirectangular" and bottom - top > MIN_FULL_SPHERE_SPAN_RADIANS:
        return full_canvas
    first_row, last_row = (edge * full_canvas.focal + full_canvas.center[1] for edge in (top, bottom))
    return full_canvas.crop_to_box(Box(0, math.ceil(first_row), 2 * half_width, math.floor(last_row) + 1))
