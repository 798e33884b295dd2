"""Correspondences between photo corners and a planar calibration board, and board pose estimation."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from panoweave.calibration.board_detection import MarkerCorners
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import find_nearest_rotation, normalize_rays
from panoweave.geometry.transforms import to_homogeneous
from panoweave.geometry.types import Array, Matrix, Points, Rays
from panoweave.record import Record

_MARKER_CORNERS = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2


class BoardObservation(Record, eq=False):
    """The corners detected in one photo, with their coordinates on the board."""

    image_points: Points  # (n, 2), in photo pixels
    board_points: Points  # (n, 2), in squares or marker side lengths
    marker_ids: Array | None = None  # per corner; set if `board_points` is an estimate


def build_chessboard_observation(corners: Points) -> BoardObservation:
    row_indices, column_indices = np.indices(corners.shape[:2], float)
    return BoardObservation(corners.reshape(-1, 2), np.stack([column_indices.ravel(), row_indices.ravel()], -1))


def build_marker_observations(markers_by_photo: Mapping[int, MarkerCorners], lens: Lens) -> dict[int, BoardObservation]:
    """Return an observation for each photo that shows at least two located markers.

    The layout of the equal square markers is estimated incrementally from one of them, so any planar
    arrangement is supported.
    """
    detections = markers_by_photo.values()
    detection_counts = Counter(marker_id for markers in detections for marker_id in markers)
    largest_detection = max(detections, key=len)
    # A marker detected only once may be a false positive.
    confirmed_ids = {marker_id for marker_id, count in detection_counts.items() if count > 1}
    layout = {max(largest_detection, key=detection_counts.__getitem__): _MARKER_CORNERS}

    def build_observation(markers: MarkerCorners) -> BoardObservation:
        located_ids = [marker_id for marker_id in markers if marker_id in layout]
        board_points = np.concatenate([layout[marker_id] for marker_id in located_ids]).view(float).reshape(-1, 2)
        image_points = np.concatenate([markers[marker_id] for marker_id in located_ids])
        return BoardObservation(image_points, board_points, np.repeat(located_ids, 4))

    while pending := [
        detection
        for detection in detections
        if detection.keys() & layout.keys() and detection.keys() & confirmed_ids - layout.keys()
    ]:
        markers = max(pending, key=lambda detection: (len(detection.keys() & layout.keys()), len(detection)))
        observation = build_observation(markers)
        rotation, translation = estimate_board_pose(lens, observation)
        # A pose from few markers is only locally accurate, so each step at most doubles the marker count.
        new_ids = sorted(
            markers.keys() & confirmed_ids - layout.keys(),
            key=lambda new_id: np.linalg.norm(markers[new_id].mean(0) - observation.image_points.mean(0)),
        )
        for marker_id in new_ids[: len(observation.image_points) // 4]:
            rays, origin = lens.unproject_points(markers[marker_id]) @ rotation, -translation @ rotation
            corners = (origin - rays * (origin[2] / rays[:, 2:]))[:, :2] @ (1, 1j)
            angle = np.angle(corners @ _MARKER_CORNERS.conj())
            layout[marker_id] = corners.mean() + _MARKER_CORNERS * np.exp(1j * angle)
    return {
        photo_index: build_observation(markers)
        for photo_index, markers in markers_by_photo.items()
        if len(markers.keys() & layout.keys()) > 1
    }


def estimate_board_pose(lens: Lens, observation: BoardObservation) -> tuple[Matrix, Rays]:
    """Return the rotation and translation from board (x, y, 0) to camera frame, from a ray homography."""
    rays = normalize_rays(lens.unproject_points(observation.image_points))
    centroid, scale = observation.board_points.mean(0), observation.board_points.std(0).mean()
    normalized_points = to_homogeneous((observation.board_points - centroid) / scale)
    cross_matrices = np.cross(rays[:, None, :], np.eye(3))
    design_matrix = (cross_matrices[..., None] * normalized_points[:, None, None, :]).reshape(-1, 9)
    homography = np.linalg.eigh(design_matrix.T @ design_matrix)[1][:, 0].reshape(3, 3)
    depth_sign = np.sign((normalized_points @ homography.T * rays).sum())
    homography *= depth_sign / np.linalg.norm(homography[:, :2], axis=0).mean()
    x_axis, y_axis, center = homography.T
    rotation = find_nearest_rotation(np.column_stack([x_axis, y_axis, np.cross(x_axis, y_axis)]))
    return rotation, center * scale - rotation[:, :2] @ centroid
