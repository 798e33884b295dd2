import json
import pickle
import sys
import time

import cv2
import numpy as np
import pytest

from panoweave.errors import CancelledError, PanoweaveError
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import build_rotation, compute_angle_between
from panoweave.inputs.loading import load_inputs
from panoweave.runtime.executor import start_executor
from panoweave.runtime.job import Job
from panoweave.scene.poses.estimation import TooFewViewsError, estimate_poses
from panoweave.scene.poses.transforms import find_transforms_file
from panoweave.scene.poses.views import PosedPhoto, select_posed_photos
from panoweave.simulation.tabletop import BALL_CENTER, compute_pose_errors, generate_orbit_poses, render_tabletop

LENS = Lens((400, 300), 330, (-0.08, 0.01, 0), (3, -2))
CAMERA_POSES = generate_orbit_poses(10, np.random.default_rng(0))
POSES_NEAR_FIRST_MARKER = [
    generate_orbit_poses(24, np.random.default_rng(2))[index] for index in (4, 5, 6, 7, 17, 18, 19, 20)
]


def compute_max_pose_errors(results, true_poses):
    pairs = [
        (view.world_from_camera, pose)
        for view, pose in zip(results, true_poses, strict=True)
        if isinstance(view, PosedPhoto)
    ]
    rotation_errors, position_errors = compute_pose_errors(*map(np.array, zip(*pairs, strict=True)))
    return rotation_errors.max(), position_errors.max()


@pytest.mark.parametrize(("marker_ids", "true_poses"), [((0, 1, 2, 3), CAMERA_POSES), ((0,), POSES_NEAR_FIRST_MARKER)])
def test_marker_pose_estimation_excludes_photo_without_marker(executor, marker_ids, true_poses):
    images = [render_tabletop(LENS, pose, marker_ids, noise_sigma=2) for pose in true_poses]
    images[3] = np.full_like(images[3], 128)
    source, results = estimate_poses(load_inputs(images, executor).photos, None, LENS, executor)
    rotation_error, position_error = compute_max_pose_errors(results, true_poses)
    assert source == "markers"
    assert rotation_error < 1 and position_error < 0.02
    assert len(select_posed_photos(results)) == len(true_poses) - 1
    assert (results[3].photo, results[3].reason) == ("array 3", "no marker was detected")


def test_colmap_estimates_poses_without_markers(executor, capfd):
    pytest.importorskip("pycolmap")
    lens, true_poses = Lens((240, 180), 220), generate_orbit_poses(36, np.random.default_rng(1))[:8]
    photos = load_inputs([render_tabletop(lens, pose, ()) for pose in true_poses], executor).photos
    source, results = estimate_poses(photos, None, lens, executor)
    rotation_error, position_error = compute_max_pose_errors(results, true_poses)
    assert source == "COLMAP" and len(select_posed_photos(results)) == 8
    assert rotation_error < 1 and position_error < 0.02
    assert capfd.readouterr() == ("", "")


def test_cancellation_stops_colmap_before_removing_its_directory(monkeypatch):
    pycolmap = pytest.importorskip("pycolmap")
    job, observed_states = Job(), []

    def extract_until_cancelled(database_path, *args, cancellation_token, **kwargs):
        job.cancel()
        for _ in range(3000):
            if not cancellation_token.is_cancelled:
                time.sleep(0.01)
        observed_states.append((cancellation_token.is_cancelled, database_path.exists()))

    monkeypatch.setattr(pycolmap, "extract_features", extract_until_cancelled)
    images = [np.full((60, 80), level, np.uint8) for level in range(6)]
    with start_executor(1, job) as executor, pytest.raises(CancelledError):
        estimate_poses(load_inputs(images, executor).photos, None, None, executor)
    assert observed_states == [(True, True)]


def test_missing_pycolmap_error_names_extra(executor, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    images = [np.full((60, 80), level, np.uint8) for level in range(6)]
    with pytest.raises(PanoweaveError, match=r"COLMAP.*neural.*pip install"):
        estimate_poses(load_inputs(images, executor).photos, None, None, executor)


def test_too_few_views_error_lists_excluded_photos(executor):
    pytest.importorskip("pycolmap")
    images = [np.full((60, 80), level, np.uint8) for level in range(6)]
    with pytest.raises(TooFewViewsError, match=r"Only 0 of 6 photos have a pose.*array 0") as exception_info:
        estimate_poses(load_inputs(images, executor).photos, None, None, executor)
    assert len(pickle.loads(pickle.dumps(exception_info.value)).left_out) == 6


def load_poses_from_transforms(
    directory, executor, header, poses=CAMERA_POSES, name="images/{}.png", encoding="utf-8", input_name="."
):
    """Write photos and a transforms.json to `directory`, and return the poses loaded from them."""
    (directory / "images").mkdir(exist_ok=True)
    for index in range(len(CAMERA_POSES)):
        cv2.imwrite(str(directory / f"images/{index}.png"), np.full((30, 40), index, np.uint8))
    frames = [
        {"file_path": name.format(index), "transform_matrix": (pose * (1, -1, -1, 1)).tolist()}
        for index, pose in enumerate(poses)
    ]
    text = header if isinstance(header, str) else json.dumps(header | {"frames": frames})
    (directory / "transforms.json").write_text(text, encoding)
    photos = load_inputs(directory / input_name, executor).photos
    return estimate_poses(photos, find_transforms_file(photos, [directory / input_name]), None, executor)[1]


@pytest.mark.parametrize(
    "variant",
    [
        {"header": {"fl_x": 50}},
        {"header": {"fl_x": 50}, "input_name": "images", "encoding": "utf-8-sig"},
        {"header": {"camera_angle_x": 2 * np.arctan(0.4)}, "name": "./images/{}"},
        {"header": {"fl_x": 200, "fl_y": 200, "w": 160, "h": 120, "cx": 80, "cy": 60}, "name": "C:\\old\\{}.JPG"},
    ],
)
def test_transforms_variants_yield_identical_normalized_views(tmp_path, executor, variant):
    views = load_poses_from_transforms(tmp_path, executor, **variant)
    assert max(compute_max_pose_errors(views, CAMERA_POSES)) < 1e-4
    assert np.median([np.linalg.norm(view.position) for view in views]) == pytest.approx(1)
    heights = [view.position[2] / np.linalg.norm(view.position) for view in views]
    assert heights == pytest.approx(
        [(p[2, 3] - 0.15) / np.linalg.norm(p[:3, 3] - BALL_CENTER) for p in CAMERA_POSES], abs=0.06
    )
    assert views[0].lens.unproject_points(np.array([[39.5, 14.5]]))[0] == pytest.approx([0.4, 0, 1])


def test_transforms_distortion_matches_opencv(tmp_path, executor):
    coefficients = {"k1": 0.1, "k2": -0.05, "p1": 0.01, "p2": -0.02}
    header = {"fl_x": 50, "fl_y": 55, "cx": 21, "cy": 14} | coefficients
    lens = load_poses_from_transforms(tmp_path, executor, header)[0].lens
    ray, camera_matrix = np.array([[0.3, -0.2, 1]]), np.array([[50, 0, 20.5], [0, 55, 13.5], [0, 0, 1]])
    pixel = cv2.projectPoints(ray, np.zeros(3), np.zeros(3), camera_matrix, np.array(list(coefficients.values())))[0][0]
    assert compute_angle_between(lens.unproject_points(pixel), ray) < 1e-4


def test_photos_with_missing_or_invalid_frame_are_excluded(tmp_path, executor):
    results = load_poses_from_transforms(
        tmp_path, executor, {"fl_x": 50}, [CAMERA_POSES[0] * np.nan, np.zeros((4, 4)), *CAMERA_POSES[2:-1]]
    )
    assert [index for index, item in enumerate(results) if not isinstance(item, PosedPhoto)] == [0, 1, 9]
    assert "does not list it" in results[9].reason


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ('{"frames": [', "Cannot read poses"),
        ("{}", '"frames" is missing'),
        ({}, "neither fl_x nor camera_angle_x"),
        ({"fl_x": -1}, "fl_x"),
        ({"fl_x": 50, "camera_model": "EQUIRECTANGULAR"}, "camera model"),
        ({"fl_x": 50, "w": 30, "h": 40}, "Only 0 of 10"),
    ],
)
def test_invalid_transforms_file_reports_cause(tmp_path, executor, header, message):
    with pytest.raises(PanoweaveError, match=message):
        load_poses_from_transforms(tmp_path, executor, header)


@pytest.mark.parametrize("pivot_offset", [0, 0.2])
def test_rotation_only_poses_error_suggests_stitch(tmp_path, executor, pivot_offset):
    rotations = [build_rotation(yaw) for yaw in range(0, 200, 20)]
    poses = [np.block([[rotation, 1 + pivot_offset * rotation[:, 2:]], [np.eye(4)[3]]]) for rotation in rotations]
    with pytest.raises(PanoweaveError, match="panoweave stitch"):
        load_poses_from_transforms(tmp_path, executor, {"fl_x": 50}, poses)
