"""Lens calibration from observations of a planar board (Zhang's method, with the division model)."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from panoweave.calibration.board_detection import (
    MarkerCorners,
    detect_chessboard,
    detect_common_dictionary,
    detect_markers,
    read_board_image,
)
from panoweave.calibration.board_pose import (
    BoardObservation,
    build_chessboard_observation,
    build_marker_observations,
    estimate_board_pose,
)
from panoweave.errors import PanoweaveError
from panoweave.geometry.lenses.division import LENS_PARAMETER_COUNT, Lens
from panoweave.geometry.orientation import Orientation
from panoweave.geometry.transforms import update_poses
from panoweave.geometry.types import Array, Points, Size
from panoweave.inputs.decoders.base import DecodeError
from panoweave.model.photo import ExcludedPhoto, Photo
from panoweave.record import Record
from panoweave.runtime.executor import Executor, remote_task
from panoweave.runtime.job import StageName

logger = logging.getLogger(__name__)

ObservationBuilder: TypeAlias = Callable[[Lens], dict[int, BoardObservation]]  # marker layouts depend on the lens
BoardDetection: TypeAlias = Points | MarkerCorners | str  # corners, or the failure reason

MIN_VIEW_COUNT = 3
MAX_PHOTO_COUNT = 300
_FOCAL_CANDIDATES = np.geomspace(0.15, 8, 18)  # in photo diagonals
_PRIOR_WEIGHTS = np.array([0.0, 0.1, 0.5, 2.0, 2.0, 2.0])  # residual in pixels per unit of each parameter
_MAX_FOCAL_UNCERTAINTY = 0.05  # relative standard deviation of the focal length
_MAX_RELATIVE_ERROR = 0.005  # fraction of the photo diagonal
_DICTIONARY_SAMPLE_COUNT = 3


class CalibrationResult(Record, eq=False):
    """A calibrated lens with its reprojection errors."""

    lens: Lens
    rms_error: float  # reprojection error of all corners, in pixels
    view_errors: dict[int, float]  # RMS error of each view used, by photo index
    coverage: float  # largest radius of a board corner, as a fraction of `lens.radius`


def calibrate_lens(build_observations: ObservationBuilder, size: Size) -> CalibrationResult:
    """Calibrate a lens for photos of `size`, rejecting views whose error is far above the median."""
    lens = _estimate_initial_lens(build_observations, size)
    observations = build_observations(lens)
    while len(observations) >= MIN_VIEW_COUNT:
        lens, view_errors, focal_uncertainty = CalibrationProblem(lens, list(observations.values())).solve_lens()
        if view_errors.max() <= max(1.0, 4 * np.median(view_errors)):
            break
        worst_index = list(observations)[view_errors.argmax()]
        logger.debug("Rejected board view: photo_index=%d rms_error=%.2f", worst_index, view_errors.max())
        del observations[worst_index]
    else:
        raise PanoweaveError(
            f"Only {len(observations)} board views are consistent with one lens; at least {MIN_VIEW_COUNT} are "
            "required. Add photos, and keep the board flat."
        )
    corner_counts = [len(observation.image_points) for observation in observations.values()]
    rms_error = math.sqrt(np.average(view_errors**2, weights=corner_counts))
    logger.debug("Calibrated: lens=%s rms_error=%.3f focal_uncertainty=%.4f", lens, rms_error, focal_uncertainty)
    _validate_calibration(lens, rms_error, focal_uncertainty)
    image_points = np.concatenate([observation.image_points for observation in observations.values()])
    coverage = min(1.0, np.linalg.norm(image_points - lens.principal_point, axis=1).max() / lens.radius)
    return CalibrationResult(lens, rms_error, dict(zip(observations, view_errors.tolist(), strict=True)), coverage)


def _validate_calibration(lens: Lens, rms_error: float, focal_uncertainty: float) -> None:
    max_error = _MAX_RELATIVE_ERROR * 2 * lens.radius
    if rms_error > max_error or lens.has_foldover:
        cause = (
            f"the reprojection error of {rms_error:.1f} px exceeds {max_error:.1f} px"
            if rms_error > max_error
            else "the fitted distortion is not monotonic"
        )
        raise PanoweaveError(
            f"Lens calibration failed: {cause}. "
            "Keep the board flat and the zoom fixed, and include views with the board in the image corners."
        )
    if not focal_uncertainty < _MAX_FOCAL_UNCERTAINTY:
        raise PanoweaveError(
            f"The relative uncertainty of the focal length, {focal_uncertainty:.2g}, exceeds {_MAX_FOCAL_UNCERTAINTY}. "
            "To constrain it, tilt the board by about 30° in several directions."
        )


def _estimate_initial_lens(build_observations: ObservationBuilder, size: Size) -> Lens:
    rectilinear = [Lens(size, focal * math.hypot(*size)) for focal in _FOCAL_CANDIDATES.tolist()]
    candidates = rectilinear + [lens.to_fisheye() for lens in rectilinear if 0.3 < lens.radius / lens.focal < 2.4]

    def compute_median_error(lens: Lens) -> float:
        observations = list(build_observations(lens).values())
        if len(observations) < MIN_VIEW_COUNT:
            return math.inf
        problem = CalibrationProblem(lens, observations[:: 1 + len(observations) // 12])
        return float(np.median(np.abs(problem.compute_residuals(problem.initial_parameters))))

    return min(candidates, key=compute_median_error)


class CalibrationProblem:
    """The least-squares problem of lens calibration.

    Parameters are increments from the initial guess: those of the lens, six per view and three per marker.
    """

    def __init__(self, lens: Lens, observations: Sequence[BoardObservation]) -> None:
        poses = [estimate_board_pose(lens, observation) for observation in observations]
        self.lens = lens
        self.rotations, self.translations = (np.array(component) for component in zip(*poses, strict=True))
        corner_counts = [len(observation.image_points) for observation in observations]
        self.view_indices = np.repeat(np.arange(len(observations)), corner_counts)
        self.image_points = np.concatenate([observation.image_points for observation in observations])
        self.board_points = np.concatenate([observation.board_points for observation in observations]) @ (1, 1j)
        marker_ids = [observation.marker_ids for observation in observations if observation.marker_ids is not None]
        unique_ids, self.marker_indices = np.unique(np.concatenate(marker_ids or [np.zeros(0)]), return_inverse=True)
        self.marker_offset = LENS_PARAMETER_COUNT + 6 * len(observations)
        self.initial_parameters = np.zeros(self.marker_offset + 3 * len(unique_ids))

    def solve_lens(self) -> tuple[Lens, Array, float]:
        """Return the lens, the RMS error of each view, and the standard deviation of the log focal length."""
        from scipy.optimize import least_squares

        solution = least_squares(
            self.compute_residuals,
            self.initial_parameters,
            jac_sparsity=self._build_jacobian_sparsity(),
            x_scale="jac",
            ftol=1e-6,
            max_nfev=60,
            tr_options={"atol": 1e-10, "btol": 1e-10, "maxiter": 1000},  # focal length and distance are correlated
        )
        parameters = solution.x
        squared_errors = (solution.fun[LENS_PARAMETER_COUNT:].reshape(-1, 2) ** 2).sum(1)
        normal_matrix = (solution.jac.T @ solution.jac).toarray() + 1e-9 * np.eye(len(parameters))
        variance = np.linalg.inv(normal_matrix)[0, 0] * max(squared_errors.mean(), 0.01)
        view_errors = np.sqrt(np.bincount(self.view_indices, squared_errors) / np.bincount(self.view_indices))
        return self.lens.apply_step(parameters[:LENS_PARAMETER_COUNT]), view_errors, math.sqrt(abs(variance))

    def compute_residuals(self, parameters: Array) -> Array:
        lens_step = parameters[:LENS_PARAMETER_COUNT]
        pose_steps = parameters[LENS_PARAMETER_COUNT : self.marker_offset].reshape(-1, 6)
        rotations = update_poses(self.rotations, pose_steps[:, :3], "rotation")
        translations = self.translations + pose_steps[:, 3:] * np.linalg.norm(self.translations, axis=1, keepdims=True)
        rays = np.einsum("nij,nj->ni", rotations[self.view_indices, :, :2], self._compute_board_points(parameters))
        rays += translations[self.view_indices]
        lens = self.lens.apply_step(lens_step.clip(-5, 5))
        residuals = np.nan_to_num(lens.project_rays(rays) - self.image_points, nan=lens.radius)
        return np.concatenate([_PRIOR_WEIGHTS * lens.parameters, residuals.ravel()])

    def _build_jacobian_sparsity(self) -> Array:
        """Return the mask of nonzero Jacobian entries: a view or a marker affects only its own corners."""
        mask = np.zeros((LENS_PARAMETER_COUNT + self.image_points.size, len(self.initial_parameters)), bool)
        mask[:, :LENS_PARAMETER_COUNT] = True
        blocks = [(LENS_PARAMETER_COUNT, 6, self.view_indices), (self.marker_offset, 3, self.marker_indices)]
        for offset, block_size, block_indices in blocks:
            rows = LENS_PARAMETER_COUNT + np.arange(2 * len(block_indices))[:, None]
            mask[rows, offset + block_size * block_indices.repeat(2)[:, None] + np.arange(block_size)] = True
        return mask

    def _compute_board_points(self, parameters: Array) -> Points:
        points = self.board_points
        if len(self.marker_indices):
            x, y, angle = parameters[self.marker_offset :].reshape(-1, 3)[self.marker_indices].T
            centers = points.reshape(-1, 4).mean(1).repeat(4)
            points = centers + x + 1j * y + (points - centers) * np.exp(1j * angle)
        return np.stack([points.real, points.imag], -1)


def calibrate_from_photos(
    photos: Sequence[Photo], executor: Executor, pattern_size: Size | None = None, dictionary: str | None = None
) -> tuple[CalibrationResult, list[ExcludedPhoto]]:
    """Calibrate a lens from `photos`; return the result and the excluded photos.

    `pattern_size` is the inner corner count of a chessboard and `dictionary` an ArUco dictionary name.
    If both are None, the board type is detected.
    """
    if len(photos) > MAX_PHOTO_COUNT:
        raise PanoweaveError(
            f"Photo count {len(photos)} exceeds the calibration limit of {MAX_PHOTO_COUNT}. "
            "About 20 varied views are sufficient."
        )
    sizes = [Orientation.from_exif(photo.orientation).transform_size(photo.size) for photo in photos]
    size = Counter(sizes).most_common(1)[0][0]
    exclusion_reasons = {
        index: "its size {} × {} differs from the most common size, {} × {}".format(*photo_size, *size)
        for index, photo_size in enumerate(sizes)
        if photo_size != size
    }
    with executor.job.enter_stage(StageName.BOARD_DETECTION):
        if not pattern_size and not dictionary:
            dictionary = detect_common_dictionary(photos, executor, _DICTIONARY_SAMPLE_COUNT, min_marker_count=3)
        detections = executor.map_tasks(_detect_board, [(photo, pattern_size, dictionary) for photo in photos])
        if not pattern_size and not dictionary:
            detections = _redetect_with_common_pattern_size(photos, detections, executor)
    exclusion_reasons |= {index: detection for index, detection in enumerate(detections) if isinstance(detection, str)}
    valid_detections: dict[int, Any] = {
        index: detection for index, detection in enumerate(detections) if index not in exclusion_reasons
    }
    if len(valid_detections) < MIN_VIEW_COUNT:
        target_name = "ArUco markers" if dictionary else "a board"
        if pattern_size:
            target_name = "{} × {} inner corners".format(*pattern_size)
        raise PanoweaveError(
            f"Detected {target_name} in {len(valid_detections)} of {len(photos)} photos; at least {MIN_VIEW_COUNT} are "
            "required. Photograph a whole chessboard or a sheet of ArUco markers, in focus and with a white margin."
        )
    build_observations: ObservationBuilder = (
        partial(build_marker_observations, valid_detections)
        if dictionary
        else lambda _: {index: build_chessboard_observation(valid_detections[index]) for index in valid_detections}
    )
    with executor.job.enter_stage(StageName.LENS_CALIBRATION):
        result = calibrate_lens(build_observations, size)
    outlier_indices = valid_detections.keys() - result.view_errors
    exclusion_reasons |= dict.fromkeys(outlier_indices, "its reprojection error is far above the median")
    return result, [ExcludedPhoto(photos[index].name, reason) for index, reason in sorted(exclusion_reasons.items())]


def _redetect_with_common_pattern_size(
    photos: Sequence[Photo], detections: list[BoardDetection], executor: Executor
) -> list[BoardDetection]:
    """Repeat detection with the most common pattern size, since a size-free search may miss or add rows."""
    shapes = [tuple(sorted(board.shape[:2])) if isinstance(board, np.ndarray) else () for board in detections]
    common_shape = max(filter(None, shapes), key=shapes.count, default=())
    retry_indices = [index for index, shape in enumerate(shapes) if shape != common_shape]
    logger.debug("Chessboard: pattern_size=%s retry_indices=%s", common_shape, retry_indices)
    results = executor.map_tasks(_detect_board, [(photos[index], common_shape, None) for index in retry_indices])
    retried = dict(zip(retry_indices, results, strict=True))
    return [
        retried[index] if isinstance(retried.get(index), np.ndarray) else board
        for index, board in enumerate(detections)
    ]


@remote_task
def _detect_board(photo: Photo, pattern_size: Size | None, dictionary: str | None) -> BoardDetection:
    """Return the corners in sensor coordinates (before EXIF orientation), or the failure reason."""
    try:
        image = read_board_image(photo)
    except DecodeError as error:
        return error.reason
    to_stored = partial(Orientation.from_exif(photo.orientation).to_stored, upright_size=photo.size)
    if dictionary:
        markers = {marker_id: to_stored(corners) for marker_id, corners in detect_markers(image, dictionary).items()}
        return markers if len(markers) > 1 else "fewer than two markers were detected"
    corner_grid = detect_chessboard(image, pattern_size)
    return "no chessboard was detected" if corner_grid is None else to_stored(corner_grid)
