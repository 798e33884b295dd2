"""Pose inference for textureless photos of a regular sequence, from gimbal angles or adjacent photos."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice, pairwise, product, starmap

import cv2
import numpy as np

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.alignment.guided_matching import track_with_cameras
from panoweave.alignment.overlap import compute_covered_fraction, find_nearby_cameras, sample_overlap_intensities
from panoweave.features.detection import DetectorSettings, detect_features
from panoweave.geometry.box import Box
from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import (
    build_rotation,
    compute_rotation_vectors,
    find_nearest_rotation,
    fit_rotation,
)
from panoweave.geometry.types import Matrix
from panoweave.imaging.grid import build_coordinate_map, compute_node_points, upsample_nodes
from panoweave.imaging.resampling import remap_image
from panoweave.inputs.decoders.registry import open_array
from panoweave.inputs.preview import get_preview
from panoweave.matching.verification.two_view import MatcherSettings, match_photo_pair
from panoweave.model.photo import Photo
from panoweave.registration.placement.direct_alignment import DirectAligner

# Log intensity differences that exposure, white balance and vignetting can explain.
MAX_EXPOSURE_DIFFERENCE, MAX_COLOR_DIFFERENCE, MAX_VIGNETTING_DIFFERENCE = 0.5, 0.2, 0.13
MAX_POLE_PHOTO_COUNT = 6
MAX_START_COUNT = 5  # candidate poses of one photo from which direct alignment starts
POLE_PITCHES = (90, 75, -75, -90)
STEP_TOLERANCE = 0.2  # fraction of the step angle
MIN_POLE_HALF_ANGLE_RADIANS = math.radians(60)  # from the optical axis to the corner
_NODE_SPACING = 8
_POLE_DETECTOR = DetectorSettings("sift", max_feature_count=1500, sensitivity=2)


def infer_cameras(photos: Sequence[Photo], capture_order: Sequence[int], cameras: Cameras) -> Cameras:
    """Return cameras for the photos of `capture_order` that have none, for leveled, rotational `cameras`."""
    posed_cameras, rank_by_photo = dict(cameras), {photo: rank for rank, photo in enumerate(capture_order)}
    poses = {rank_by_photo[photo]: camera.world_from_camera for photo, camera in cameras.items()}
    steps = _find_regular_steps(poses, next(iter(cameras.values())))
    world_from_gimbal = _estimate_world_from_gimbal(photos, cameras)
    lenses = {(photos[photo].size, photos[photo].capture.camera_id): camera.lens for photo, camera in cameras.items()}
    get_aligner = cache(partial(DirectAligner, photos, cameras))

    def assign_best_pose(
        rank: int, candidate_poses: Iterable[Matrix], neighbor_cameras: Cameras = posed_cameras
    ) -> None:
        photo = photos[capture_order[rank]]
        if rank in poses or not (lens := lenses.get((photo.size, photo.capture.camera_id))):
            return
        index, aligner = capture_order[rank], get_aligner()
        measure_error = partial(aligner.measure_error, index, neighbors=neighbor_cameras)
        candidates = sorted((Camera(lens, pose) for pose in candidate_poses), key=measure_error)
        candidates = [camera for camera in candidates if _is_partly_covered(camera, neighbor_cameras)]
        candidates = [
            aligner.align_camera(index, camera, neighbor_cameras, 1) for camera in candidates[:MAX_START_COUNT]
        ]
        for candidate in sorted(candidates, key=measure_error):
            camera = _refine_camera(photo, aligner.align_camera(index, candidate, neighbor_cameras), photos, cameras)
            if _is_consistent(photo, camera, photos, neighbor_cameras):
                posed_cameras[index], poses[rank] = camera, camera.world_from_camera
                return

    unposed_photos = [(rank, photo) for rank, photo in enumerate(capture_order) if rank not in poses]
    for rank, photo in unposed_photos[:MAX_POLE_PHOTO_COUNT]:
        if lens := lenses.get((photos[photo].size, photos[photo].capture.camera_id)):
            for pose in islice(estimate_pole_poses(photos[photo], lens, photos, cameras), 1):
                posed_cameras[photo] = _refine_camera(photos[photo], Camera(lens, pose), photos, cameras)
                poses[rank] = pose
    for rank, photo in enumerate(capture_order):
        if world_from_gimbal is not None and (angles := photos[photo].capture.gimbal_angles):
            assign_best_pose(rank, [world_from_gimbal @ build_rotation(*angles)])
    if steps:
        for previous_rank, next_rank in pairwise(sorted(poses)):
            start_pose, end_pose, step_count = poses[previous_rank], poses[next_rank], next_rank - previous_rank
            for step_index in range(1, step_count):
                candidate_poses = _interpolate_pose(start_pose, end_pose, step_index, step_count, steps)
                assign_best_pose(previous_rank + step_index, candidate_poses)
        for direction in (1, -1):
            for rank in range(len(capture_order))[::direction]:
                if rank - direction in poses:
                    nearest_rank = list(steps)[np.abs(np.array(list(steps)) - rank).argmin()]
                    assign_best_pose(rank, [_extrapolate_pose(poses[rank - direction], direction, steps[nearest_rank])])
        row_cameras = dict(posed_cameras)  # several photos may cover the same gap at a pole
        for rank in range(len(capture_order)):
            if not poses.keys().isdisjoint((rank - 1, rank + 1)) and len(cameras) >= 8:
                pole_angles = product(range(0, 360, 30), POLE_PITCHES)
                assign_best_pose(rank, starmap(build_rotation, pole_angles), row_cameras)
    return {photo: camera for photo, camera in posed_cameras.items() if photo not in cameras}


def infer_stack_cameras(
    photos: Sequence[Photo], stack: Sequence[int], cameras: Cameras, is_rotational: bool
) -> Cameras:
    """Return cameras for the exposures of `stack`, darkest first, that have none: those of the nearest exposures."""
    posed_ranks, stack_cameras = [rank for rank, index in enumerate(stack) if index in cameras], {}
    for rank, index in enumerate(stack):
        if posed_ranks and index not in cameras:
            leader = stack[posed_ranks[np.abs(np.array(posed_ranks) - rank).argmin()]]
            if photos[index].size == photos[leader].size:
                neighbors = {leader: cameras[leader]} if is_rotational else None
                camera = cameras[leader]
                stack_cameras[index] = _refine_camera(photos[index], camera, photos, neighbors) if neighbors else camera
    return stack_cameras


def compute_photometric_error(
    photo_a: Photo,
    camera_a: Camera,
    photo_b: Photo,
    camera_b: Camera,
    max_vignetting: float = MAX_VIGNETTING_DIFFERENCE,
) -> float:
    """Return the normalized overlap error of two photos: below 1 if consistent, 0 only if they barely overlap."""
    colors_a, colors_b = sample_overlap_intensities(photo_a, camera_a, photo_b, camera_b)
    if len(colors_a) < 12:
        return 0.0
    offset = 0.1 * max(colors_a.max(), colors_b.max()) + 1e-9
    log_ratios = np.log((colors_a + offset) / (colors_b + offset))
    log_gains = np.median(log_ratios, axis=0)
    vignetting = np.percentile(np.abs((log_ratios - log_gains).mean(1)), 75)
    return float(
        max(
            abs(log_gains.mean()) / MAX_EXPOSURE_DIFFERENCE,
            np.ptp(log_gains) / MAX_COLOR_DIFFERENCE,
            vignetting / max_vignetting,
            1e-9,
        )
    )


def _is_partly_covered(camera: Camera, posed_cameras: Cameras) -> bool:
    return 0.03 < compute_covered_fraction([camera], find_nearby_cameras(camera, posed_cameras).values()) < 1


def _is_consistent(photo: Photo, camera: Camera, photos: Sequence[Photo], posed_cameras: Cameras) -> bool:
    """Return whether the intensities of `photo` agree with those of most of its neighbors."""
    errors = [
        error
        for index, other in find_nearby_cameras(camera, posed_cameras).items()
        if (error := compute_photometric_error(photo, camera, photos[index], other))
    ]
    return bool(errors and np.percentile(errors, 65) < 1)


def _refine_camera(photo: Photo, camera: Camera, photos: Sequence[Photo], fitted_cameras: Cameras) -> Camera:
    """Return `camera` refined by tracking, which can use texture that is too faint for feature detection."""
    camera_rays, world_rays = [], []
    for index, other in find_nearby_cameras(camera, fitted_cameras).items():
        tie_points, attempt_count = track_with_cameras(photo, photos[index], camera, other, None, max_point_count=100)
        if len(tie_points) >= max(8, 0.3 * attempt_count):
            camera_rays.append(camera.lens.unproject_points(tie_points.points_a))
            world_rays.append(other.unproject_points(tie_points.points_b))
    if not camera_rays:
        return camera
    return Camera(camera.lens, fit_rotation(np.concatenate(camera_rays), np.concatenate(world_rays)))


def _find_regular_steps(poses: Mapping[int, Matrix], camera: Camera) -> dict[int, tuple[Matrix, Matrix]]:
    """Return, by rank, the start and end poses of each small rotation that an adjacent step repeats."""
    steps = {
        rank: compute_rotation_vectors(pose.T @ poses[rank + 1]) for rank, pose in poses.items() if rank + 1 in poses
    }
    angles = {rank: float(np.linalg.norm(step)) for rank, step in steps.items()}
    regular_steps = {
        rank: (poses[rank], poses[rank + 1])
        for rank, step in steps.items()
        if 0.1 * camera.max_angle < angles[rank] < 2 * camera.max_angle
        and any(
            np.linalg.norm(step - steps[other]) < STEP_TOLERANCE * angles[rank]
            for other in (rank - 1, rank + 1)
            if other in steps
        )
    }
    return regular_steps if len(regular_steps) > 0.4 * len(steps) else {}


def _interpolate_pose(
    start_pose: Matrix, end_pose: Matrix, step_index: int, step_count: int, steps: Mapping[int, tuple[Matrix, Matrix]]
) -> Iterator[Matrix]:
    """Yield the pose after `step_index` of `step_count` equal steps, if their angle is that of one of `steps`."""
    step = compute_rotation_vectors(start_pose.T @ end_pose) / step_count
    regular_angles = np.array(
        [np.linalg.norm(compute_rotation_vectors(start.T @ end)) for start, end in steps.values()]
    )
    if np.abs(np.linalg.norm(step) / regular_angles - 1).min() < STEP_TOLERANCE:
        yield start_pose @ cv2.Rodrigues(step * step_index)[0]


def _extrapolate_pose(pose: Matrix, direction: int, step: tuple[Matrix, Matrix]) -> Matrix:
    """Return `pose` advanced by `step`, a start and an end pose, in `direction` 1 or −1.

    A yaw step, as along a row, is applied in the world frame; any other step in the camera frame.
    """
    start, end = step[::direction]
    rotation_vector = compute_rotation_vectors(end @ start.T)
    if abs(rotation_vector[1]) > 0.9 * np.linalg.norm(rotation_vector):
        return build_rotation(yaw=math.degrees(rotation_vector[1])) @ pose
    next_pose: Matrix = pose @ start.T @ end
    return next_pose


def _estimate_world_from_gimbal(photos: Sequence[Photo], cameras: Cameras) -> Matrix | None:
    """Return the rotation from the gimbal frame to the world, or None if the angles disagree with `cameras`."""
    estimates = [
        camera.world_from_camera @ build_rotation(*angles).T
        for index, camera in cameras.items()
        if (angles := photos[index].capture.gimbal_angles)
    ]
    if len(estimates) < 2:
        return None
    mean_rotation = find_nearest_rotation(np.sum(estimates, axis=0))
    deviation_angles = [np.linalg.norm(compute_rotation_vectors(mean_rotation.T @ estimate)) for estimate in estimates]
    return mean_rotation if np.median(deviation_angles) < 0.09 else None


def estimate_pole_poses(photo: Photo, lens: Lens, photos: Sequence[Photo], cameras: Cameras) -> Iterator[Matrix]:
    """Yield poses of `photo` by matching it to zenith and nadir views synthesized from the leveled `cameras`."""
    if lens.half_field_of_view < MIN_POLE_HALF_ANGLE_RADIANS:
        return
    raster = get_preview(photo).gray
    box, actual = Box.from_size(raster.size), open_array(raster.pixels, 1)
    features = detect_features(actual, _POLE_DETECTOR)
    for pitch in (90, -90):
        camera = Camera(lens, build_rotation(pitch=pitch))
        rays = camera.unproject_points(raster.to_photo(compute_node_points(box, _NODE_SPACING)))
        predicted, best_margin = np.zeros(raster.pixels.shape, np.uint8), np.zeros(raster.pixels.shape, np.float32)
        for index, other in cameras.items():
            gray, points = get_preview(photos[index]).gray, other.project_rays(rays)
            margin = upsample_nodes(other.lens.compute_border_distance(points).astype(np.float32), box, _NODE_SPACING)
            coordinate_map = build_coordinate_map(gray.from_photo(points), box, _NODE_SPACING)
            warped = remap_image(gray.pixels, coordinate_map, border_mode=cv2.BORDER_CONSTANT)
            predicted, best_margin = np.where(margin > best_margin, warped, predicted), np.fmax(margin, best_margin)
        expected = open_array(predicted, 0)
        expected_features = detect_features(expected, _POLE_DETECTOR)
        if pair_match := match_photo_pair(actual, expected, features, expected_features, MatcherSettings()):
            actual_points = raster.to_photo(pair_match.tie_points.points_a)
            expected_points = raster.to_photo(pair_match.tie_points.points_b)
            yield fit_rotation(lens.unproject_points(actual_points), camera.unproject_points(expected_points))
