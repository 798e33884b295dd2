"""World frame of a planar mosaic: fronto-parallel, upright and at the scale of the photos."""

import math
from collections.abc import Mapping

import numpy as np

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.geometry.camera import Camera
from panoweave.geometry.transforms import PlanarMotion, fit_planar_transform, transform_points
from panoweave.geometry.types import Array, Matrix, Points

MAX_IDENTITY_OFFSET_PIXELS = 0.25
MAX_TILT_RADIANS = math.radians(55)  # a more oblique plane is the ground of a scene, not its subject
MAX_MAGNIFICATION_RATIO = 3.0  # between the far and the near corner of a photo of such a subject
SHAPE_PRIOR_WEIGHT = 0.05  # decides only what calibrated cameras leave undetermined
_REFERENCE_SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * 0.3
_FINITE_DIFFERENCE_STEP = 1e-6


def level_planar_cameras(
    cameras: Cameras, motion: PlanarMotion, focal_lengths: Mapping[int, float | None] | None = None
) -> Cameras:
    """Return `cameras` in the world frame that shows the plane head-on.

    Bundle adjustment determines only relative poses, which leaves this gauge freedom. With `focal_lengths` in pixels
    for all photos, homographies determine the plane's normal. Otherwise the frame distorts the photos least.
    """
    poses = np.array([camera.world_from_camera for camera in cameras.values()])
    if motion == "translation" and _is_identity(list(cameras.values())):
        return {photo_index: Camera(camera.lens, np.eye(3)) for photo_index, camera in cameras.items()}
    correction = _estimate_fronto_parallel_transform(poses, motion)
    focal_ratios = np.array([((focal_lengths or {}).get(i) or 0) / camera.lens.focal for i, camera in cameras.items()])
    if motion == "homography" and focal_ratios.all():
        calibrated_poses = poses * np.stack([focal_ratios, focal_ratios, np.ones(len(poses))], -1)[:, None]
        metric_correction = _estimate_fronto_parallel_transform(poses, motion, calibrated_poses)
        if _is_moderately_oblique(metric_correction @ calibrated_poses, focal_ratios * _get_focal_ratios(cameras)):
            correction = metric_correction
    if motion != "translation":
        correction = _estimate_upright_similarity(correction @ poses) @ correction
    centroid = transform_points(correction @ poses, np.zeros((1, 2))).mean((0, 1))
    correction[:2] -= centroid[:, None] * correction[2]
    return {photo_index: camera.transform_pose(correction) for photo_index, camera in cameras.items()}


def measure_keystone(cameras: Cameras) -> float:
    """Return the largest shape distortion of a photo in the fronto-parallel frame, relative to its size."""
    poses = np.array([camera.world_from_camera for camera in cameras.values()])
    square, corners = _project_reference_square(_estimate_fronto_parallel_transform(poses, "homography") @ poses)
    fitted_corners = transform_points(fit_planar_transform("similarity", square, corners), square)
    side_lengths = np.linalg.norm(fitted_corners[:, 0] - fitted_corners[:, 1], axis=1)
    distortions = np.linalg.norm(corners - fitted_corners, axis=2).max(1) / side_lengths
    return float(np.nan_to_num(distortions, nan=np.inf).max())


def _get_focal_ratios(cameras: Cameras) -> Array:
    """Return the focal length of each lens, in photo diagonals."""
    return np.array([camera.lens.focal / math.hypot(*camera.lens.size) for camera in cameras.values()])


def _is_identity(cameras: list[Camera]) -> bool:
    offsets = [camera.lens.focal * camera.world_from_camera[:2, 2] for camera in cameras]
    return bool(np.ptp(offsets, axis=0).max() < MAX_IDENTITY_OFFSET_PIXELS)


def _is_moderately_oblique(calibrated_poses: Matrix, focals: Array) -> bool:
    """Return whether each camera faces the plane z = 1. `focals` are in photo diagonals."""
    normals = calibrated_poses[:, 2]  # in the camera frames
    tilts = np.arctan2(np.hypot(normals[:, 0], normals[:, 1]), normals[:, 2])
    depth_spreads = np.tan(tilts) * 0.4 / focals  # at the border of a photo, relative to its center
    max_spread = (MAX_MAGNIFICATION_RATIO - 1) / (MAX_MAGNIFICATION_RATIO + 1)
    return bool((tilts < MAX_TILT_RADIANS).all() and (depth_spreads < max_spread).all())


def _estimate_upright_similarity(poses: Matrix) -> Matrix:
    """Return the similarity that cancels the modal rotation and the median scale of `poses`."""
    similarities = fit_planar_transform("similarity", *_project_reference_square(poses))[:, :2, 0] @ (1, 1j)
    if not len(similarities := similarities[np.abs(similarities) > 0]):  # NaN if a photo's center is at the horizon
        return np.eye(3)
    rotations = similarities / np.abs(similarities)
    modal_rotation = rotations[np.argmax((np.abs(rotations[:200, None] - rotations) < 0.2).sum(1))]
    near_mode = np.abs(rotations - modal_rotation) < 0.2
    inverse = np.exp(-1j * np.median(np.angle(rotations[near_mode] / modal_rotation))) / modal_rotation
    inverse /= np.sort(np.abs(similarities))[(len(similarities) - 1) // 2]
    return np.array([[inverse.real, -inverse.imag, 0], [inverse.imag, inverse.real, 0], [0, 0, 1]])


def _project_reference_square(poses: Matrix) -> tuple[Points, Points]:
    return np.broadcast_to(_REFERENCE_SQUARE, (len(poses), 4, 2)), transform_points(poses, _REFERENCE_SQUARE)


def _estimate_fronto_parallel_transform(
    poses: Matrix, motion: PlanarMotion, calibrated_poses: Matrix | None = None
) -> Matrix:
    """Optimize stretch, shear and perspective by Gauss–Newton so that each reference square stays square.

    `calibrated_poses` act on true rays. With them, the plane's axes are made orthogonal and equal in length in each
    camera frame instead, which are the constraints of Zhang's calibration.
    """
    centers = np.nan_to_num(transform_points(poses, np.zeros((1, 2)))[:, 0])
    initial = np.linalg.inv(poses[np.argmin(np.linalg.norm(centers - centers.mean(0), axis=1))])
    parameter_count = {"affine": 2, "homography": 4}.get(motion, 0)

    def build_transform(parameters: Points) -> Matrix:
        stretch, shear, x, y = np.pad(parameters, (0, 4 - parameter_count))
        matrix: Matrix = np.array([[1 + stretch, shear, 0], [shear, 1 - stretch, 0], [x, y, 1]]) @ initial
        return matrix

    def compute_shape_residuals(parameters: Points) -> Points:
        corners = transform_points(build_transform(parameters) @ poses, _REFERENCE_SQUARE) @ (1, 1j)
        harmonics = np.fft.fft(corners, axis=1)  # a square has only harmonics 0 and 1
        with np.errstate(invalid="ignore"):
            residuals: Points = np.nan_to_num((harmonics[:, 2:] / harmonics[:, 1:2]).ravel().view(float))
        return residuals

    def compute_residuals(parameters: Points) -> Points:
        if calibrated_poses is None:
            return compute_shape_residuals(parameters)
        axes = np.linalg.inv(build_transform(parameters) @ calibrated_poses)[..., :2] @ (1, 1j)
        anisotropy = (axes**2).sum(1) / (np.abs(axes) ** 2).sum(1)
        return np.concatenate([anisotropy.view(float), SHAPE_PRIOR_WEIGHT * compute_shape_residuals(parameters)])

    parameters = np.zeros(parameter_count)
    for _ in range(0 if not parameter_count else 4 if calibrated_poses is None else 12):
        residuals = compute_residuals(parameters)
        steps = _FINITE_DIFFERENCE_STEP * np.eye(parameter_count)
        differences = np.stack([compute_residuals(parameters + step) - residuals for step in steps], -1)
        step = np.linalg.lstsq(differences / _FINITE_DIFFERENCE_STEP, residuals)[0]
        parameters = parameters - (step if calibrated_poses is None else step / max(1, 5 * np.abs(step).max()))
    return build_transform(parameters)
