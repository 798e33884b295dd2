"""Camera poses from ArUco markers, whose layout is estimated together with the poses."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import cv2
import numpy as np

from panoweave.calibration.board_detection import detect_common_dictionary, detect_markers, read_board_image
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import compute_angle_between, find_nearest_rotation, normalize_rays
from panoweave.geometry.types import Array, Rays
from panoweave.imaging.raster import Raster
from panoweave.interchange.lens_file import adapt_lens_to_photo
from panoweave.model.photo import ExcludedPhoto, Photo
from panoweave.runtime.executor import Executor
from panoweave.scene.poses.views import PosedPhoto, PoseResults, triangulate_rays

MarkerDetections: TypeAlias = dict[int, Rays]  # marker id -> (4, 3) unit rays, clockwise from top left
MarkerLayout: TypeAlias = dict[int, Array]  # marker id -> (4, 3) world corners

_DICTIONARY_SAMPLE_COUNT = 8
MAX_ANGULAR_ERROR = np.radians(0.2)  # RMS corner error: 3 pixels at a focal length of 860
_MAX_RAY_ANGLE = np.radians(80)  # from the optical axis; PnP uses the image plane
_EDGE_FRACTIONS, _PROFILE_OFFSETS = np.linspace(0.12, 0.88, 40), np.linspace(-1, 1, 17)
_UNIT_SQUARE = np.array([[-1, 1, 0], [1, 1, 0], [1, -1, 0], [-1, -1, 0]]) / 2
_ITERATION_COUNT = 40
_MIN_AMBIGUITY_RATIO = 3  # error ratio that disambiguates a single marker's two poses


class _MarkerPoseFit(NamedTuple):
    world_from_camera: Array
    rms_error: float  # in radians
    inlier_ids: list[int]  # markers used in the fit
    is_ambiguous: bool = False


def estimate_marker_poses(photos: Sequence[Photo], lens: Lens, executor: Executor) -> PoseResults:
    """Alternate between fitting the camera poses and triangulating the markers, from the most frequent marker."""
    lenses = [adapt_lens_to_photo(lens, photo) for photo in photos]
    photo_detections = _detect_marker_rays(photos, lenses, executor)
    detection_counts = Counter(marker_id for detections in photo_detections for marker_id in sorted(detections))
    layout = {marker_id: _UNIT_SQUARE for marker_id, _ in detection_counts.most_common(1)}
    fits = [_fit_camera_pose(detections, layout) for detections in photo_detections]
    for _ in range(_ITERATION_COUNT):
        executor.job.report_progress()
        layout |= _triangulate_markers(photo_detections, fits)
        fits = [_fit_camera_pose(detections, layout) for detections in photo_detections]
    return list(map(_validate_pose_fit, photos, lenses, photo_detections, fits))


def _detect_marker_rays(photos: Sequence[Photo], lenses: Sequence[Lens], executor: Executor) -> list[MarkerDetections]:
    """Return the marker detections of each photo."""
    if not (dictionary := detect_common_dictionary(photos, executor, _DICTIONARY_SAMPLE_COUNT)):
        return [{} for _ in photos]
    arguments = [(photo, lens, dictionary) for photo, lens in zip(photos, lenses, strict=True)]
    return executor.map_tasks(_detect_photo_markers, arguments)


def _detect_photo_markers(photo: Photo, lens: Lens, dictionary: str) -> MarkerDetections:
    raster, detections = read_board_image(photo), {}
    for marker_id, corners in detect_markers(raster, dictionary).items():
        rays = normalize_rays(lens.unproject_points(corners))
        if rays[:, 2].min() > np.cos(_MAX_RAY_ANGLE):
            detections[marker_id] = _refine_corners(raster, lens, _refine_corners(raster, lens, rays))
    return detections


def _refine_corners(raster: Raster, lens: Lens, corners: Rays) -> Rays:
    """Refine `corners` as the intersections of fitted edges. Blur biases corners but not edge positions."""
    plane_normals = []
    for start, end in zip(corners, np.roll(corners, -1, 0), strict=True):
        outward = normalize_rays(np.cross(end, start))
        radius = max(-(corners @ outward).sum() / 2 / 14, 1.5 / lens.focal)  # stay within the black border
        edge_rays = normalize_rays(start + _EDGE_FRACTIONS[:, None] * (end - start))
        profile_rays = edge_rays[:, None] + radius * _PROFILE_OFFSETS[:, None] * outward
        profiles = raster.sample_points(lens.project_rays(profile_rays)).astype(float)
        edge_weights = np.diff(profiles).clip(0) ** 2 + 1e-9
        offsets = radius * (edge_weights @ (_PROFILE_OFFSETS[1:] + _PROFILE_OFFSETS[:-1]) / 2) / edge_weights.sum(1)
        plane_normals.append(np.linalg.svd(edge_rays + offsets[:, None] * outward, full_matrices=False)[2][2])
    intersections = normalize_rays(np.cross(np.roll(plane_normals, 1, 0), plane_normals))
    return intersections * np.sign(intersections[:, 2:])


def _validate_pose_fit(
    photo: Photo, lens: Lens, detections: MarkerDetections, fit: _MarkerPoseFit | None
) -> PosedPhoto | ExcludedPhoto:
    """Return `photo` posed by `fit`, or an exclusion record if `fit` is missing, inaccurate or ambiguous."""
    if not fit:
        reason = "its markers appear in no posed photo" if detections else "no marker was detected"
    elif fit.rms_error > MAX_ANGULAR_ERROR:
        reason = f"its markers fit no pose (reprojection error {fit.rms_error * lens.focal:.1f} pixels)"
    elif fit.is_ambiguous:
        reason = "its pose is ambiguous, because its only marker is too small or nearly fronto-parallel"
    else:
        return PosedPhoto(photo, lens, fit.world_from_camera)
    return ExcludedPhoto(photo.name, reason)


def _fit_camera_pose(detections: MarkerDetections, layout: MarkerLayout) -> _MarkerPoseFit | None:
    """Fit a pose to `detections`, rejecting moved or occluded markers while a majority remains."""
    marker_ids = sorted(detections.keys() & layout.keys())
    min_marker_count = len(marker_ids) // 2 + 1
    fit = _solve_pnp(detections, layout, marker_ids) if marker_ids else None
    while fit and fit.rms_error > MAX_ANGULAR_ERROR / 2 and len(fit.inlier_ids) > min_marker_count:
        candidates = (
            _solve_pnp(detections, layout, [marker_id for marker_id in fit.inlier_ids if marker_id != removed_id])
            for removed_id in fit.inlier_ids
        )
        best_fit = min(filter(None, candidates), key=lambda candidate: candidate.rms_error, default=fit)
        if best_fit.rms_error >= 0.9 * fit.rms_error:
            break
        fit = best_fit
    return fit


def _solve_pnp(detections: MarkerDetections, layout: MarkerLayout, marker_ids: list[int]) -> _MarkerPoseFit | None:
    corners, rays = (
        np.concatenate([by_marker[marker_id] for marker_id in marker_ids]) for by_marker in (layout, detections)
    )
    points, intrinsics, distortion = rays[:, :2] / rays[:, 2:], np.eye(3), np.zeros(4)
    method = cv2.SOLVEPNP_IPPE if len(marker_ids) == 1 else cv2.SOLVEPNP_SQPNP
    fits = []
    _, rvecs, tvecs, _ = cv2.solvePnPGeneric(corners, points, intrinsics, distortion, flags=method)
    for rvec, tvec in zip(rvecs, tvecs, strict=True):
        rvec, tvec = cv2.solvePnPRefineLM(corners, points, intrinsics, distortion, rvec, tvec)
        rotation = cv2.Rodrigues(rvec)[0]
        error = float(np.sqrt(np.mean(compute_angle_between(corners @ rotation.T + tvec.T, rays) ** 2)))
        if np.isfinite(error):
            fits.append(_MarkerPoseFit(np.linalg.inv(np.block([[rotation, tvec], [np.eye(4)[3]]])), error, marker_ids))
    if not fits:
        return None
    best, *alternatives = sorted(fits, key=lambda fit: fit.rms_error)
    is_ambiguous = any(
        alternative.rms_error < _MIN_AMBIGUITY_RATIO * best.rms_error
        and np.abs(alternative.world_from_camera - best.world_from_camera)[:3, :3].max() > 0.03
        for alternative in alternatives
    )
    return best._replace(is_ambiguous=is_ambiguous)


def _triangulate_markers(
    photo_detections: Sequence[MarkerDetections], fits: Sequence[_MarkerPoseFit | None]
) -> MarkerLayout:
    """Return the world corners of each marker that posed cameras observe with sufficient parallax."""
    posed = [
        (detections, fit)
        for detections, fit in zip(photo_detections, fits, strict=True)
        if fit and not fit.is_ambiguous
    ]
    layout = {}
    for marker_id in sorted({marker_id for detections, _ in posed for marker_id in detections}):
        observations = [(detections[marker_id], fit) for detections, fit in posed if marker_id in detections]
        origins = np.array([fit.world_from_camera[:3, 3] for _, fit in observations])
        rays = np.array([rays @ fit.world_from_camera[:3, :3].T for rays, fit in observations])
        if (corners := _triangulate_corners(origins, rays)) is not None:
            layout[marker_id] = _fit_square(corners)
    return layout


def _triangulate_corners(origins: Array, rays: Rays) -> Array | None:
    """Triangulate four corners from (camera_count, 4, 3) `rays`, down-weighting outlier cameras."""
    weights = np.ones(len(origins))
    for _ in range(4):
        points = [triangulate_rays(origins, rays[:, corner_index], weights) for corner_index in range(4)]
        if any(point is None for point in points):
            return None
        corners = np.array(points)
        errors = compute_angle_between(corners - origins[:, None], rays).mean(1)
        weights = 1 / (1 + (errors / (2 * np.median(errors) + 1e-6)) ** 2)
    return corners


def _fit_square(corners: Array) -> Array:
    """Return the least-squares fit to `corners` of a square of any size."""
    center = corners.mean(0)
    rotated = _UNIT_SQUARE @ find_nearest_rotation((corners - center).T @ _UNIT_SQUARE).T
    square: Array = center + rotated * (rotated * (corners - center)).sum() / (rotated**2).sum()
    return square
