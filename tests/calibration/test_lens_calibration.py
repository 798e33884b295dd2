"""Tests of lens files and of calibration from boards rendered through a known lens."""

import json

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from panoweave.calibration.board_pose import build_chessboard_observation
from panoweave.calibration.lens_calibration import calibrate_from_photos, calibrate_lens
from panoweave.cli.main import main
from panoweave.errors import PanoweaveError
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.orientation import Orientation
from panoweave.geometry.rotation import build_rotation
from panoweave.inputs.decoders.registry import open_array
from panoweave.interchange.lens_file import adapt_lens_to_photo, read_lens, serialize_lens

LENS = Lens((640, 480), 450.0, (-0.12, 0.01, 0.0), (7.0, -4.0))
# (direction of the board center, board rotation), each as (yaw, pitch, roll) in degrees.
BOARD_POSES = [
    ((0, 0, 0), (30, 0, 5)),
    ((-14, 9, 0), (-35, 20, 0)),
    ((14, 9, 0), (10, 35, -10)),
    ((-14, -9, 0), (5, -35, 10)),
    ((14, -9, 0), (40, -20, 0)),
    ((0, 0, 0), (-25, 20, 80)),
]


def make_chessboard():
    return np.pad(np.kron(np.indices((6, 8)).sum(0) % 2 * 255, np.ones((50, 50))), 40, constant_values=255)


def make_marker_board():
    """Return a board of irregularly spaced ArUco markers, rotated by multiples of 90°."""
    board, dictionary = np.full((400, 520), 255), cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_5X5_50)
    for index in range(12):
        x, y = 20 + index % 4 * 125 + index * 7 % 15, 20 + index // 4 * 125 + index * 5 % 13
        board[y : y + 91, x : x + 91] = np.rot90(cv2.aruco.generateImageMarker(dictionary, 2 * index, 91), index)
    return board


def render_board_views(board):
    supersampled_lens = replace(LENS, size=(1280, 960), focal=2 * LENS.focal, principal_point_offset=(14.0, -8.0))
    rays = supersampled_lens.unproject_points(np.indices(supersampled_lens.size, float).T).astype(np.float32)
    for direction, angles in BOARD_POSES:
        rotation = build_rotation(*angles)
        board_rays, origin = rays @ rotation.astype(np.float32), -620 * build_rotation(*direction)[:, 2] @ rotation
        board_points = origin[:2] - board_rays[..., :2] * (origin[2] / board_rays[..., 2:])
        coordinate_map = (board_points + np.array(board.shape[::-1]) / 2).astype(np.float32)
        image = cv2.remap(board.astype(np.uint8), coordinate_map, None, cv2.INTER_LINEAR, borderValue=150)
        yield cv2.resize(image, LENS.size, interpolation=cv2.INTER_AREA)


def compute_max_lens_error(estimated_lens, true_lens):
    points = true_lens.sample_grid(7, margin_fraction=0.15)
    return np.abs(estimated_lens.project_rays(true_lens.unproject_points(points)) - points).max()


def simulate_corner_observations(lens, poses, distance=12):
    board_points = np.stack([*np.indices((8, 6)).reshape(2, -1), np.zeros(48)], -1) - (3.5, 2.5, 0)
    rng = np.random.default_rng(0)
    projections = [
        lens.project_rays(board_points @ build_rotation(*angles).T + distance * build_rotation(*direction)[:, 2])
        for direction, angles in poses
    ]
    return {
        index: build_chessboard_observation(rng.normal(points, 0.05).reshape(8, 6, 2))
        for index, points in enumerate(projections)
    }


def test_calibrate_command_recovers_lens_from_chessboard(tmp_path, capsys):
    for index, image in enumerate([*render_board_views(make_chessboard()), np.full((480, 640), 90, np.uint8)]):
        cv2.imwrite(tmp_path / f"{index}.png", image)
    assert main(["calibrate", str(tmp_path), "-o", str(tmp_path / "lens.json"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["reprojection_error"] < 0.2 and [item["photo"][-5:] for item in report["left_out"]] == ["6.png"]
    assert compute_max_lens_error(read_lens(tmp_path / "lens.json"), LENS) < 1


def test_calibration_accepts_arbitrary_marker_layout(executor):
    photos = [open_array(image, index) for index, image in enumerate(render_board_views(make_marker_board()))]
    result, excluded = calibrate_from_photos(photos, executor)
    assert not excluded and result.rms_error < 0.4 and compute_max_lens_error(result.lens, LENS) < 3


def test_fisheye_calibration_rejects_outlier_view():
    lens = Lens((1000, 1000), 330.0, principal_point_offset=(5.0, 3.0)).to_fisheye()
    poses = [(np.multiply(direction, 3), angles) for direction, angles in BOARD_POSES]
    observations = simulate_corner_observations(lens, poses, distance=7)
    noisy_points = np.random.default_rng(1).normal(observations[0].image_points, 4)
    observations[9] = replace(observations[0], image_points=noisy_points)
    result = calibrate_lens(lambda _: observations, lens.size)
    assert list(result.view_errors) == list(range(6)) and compute_max_lens_error(result.lens, lens) < 0.5


def test_calibration_rejects_only_fronto_parallel_boards():
    poses = [(direction, (0, 0, 0)) for direction, _ in BOARD_POSES]
    observations = simulate_corner_observations(Lens((640, 480), 600.0), poses, distance=20)
    with pytest.raises(PanoweaveError, match="tilt the board"):
        calibrate_lens(lambda _: observations, (640, 480))


@pytest.mark.parametrize("orientation_code", range(1, 9))
def test_lens_adapts_to_photo_orientation_and_size(orientation_code):
    orientation = Orientation.from_exif(orientation_code)
    width, height = orientation.transform_size((320, 240))
    photo = replace(open_array(np.zeros((height, width), np.uint8), 0), orientation=orientation_code)
    adapted_lens = adapt_lens_to_photo(LENS, photo)
    assert adapted_lens.focal == 225 and adapted_lens.size == photo.size
    expected_point = orientation.to_upright((LENS.principal_point + 0.5) / 2 - 0.5, photo.size)
    assert adapted_lens.principal_point == pytest.approx(expected_point)


def test_lens_rejects_photo_with_different_aspect_ratio():
    with pytest.raises(PanoweaveError, match="640 × 480, another shape"):
        adapt_lens_to_photo(LENS, open_array(np.zeros((360, 640), np.uint8), 0))


def test_lens_file_accepts_bom_and_crlf_and_rejects_invalid_fields(tmp_path):
    path, text = tmp_path / "lens.json", serialize_lens(LENS)
    path.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    assert read_lens(path) == LENS
    for old, new, message in [
        (b'"version": 1', b'"version": 2', "update panoweave"),
        (b"panoweave lens", b"other", "not a lens file"),
        (b"450.0", b"-450", "focal"),
        (b"450.0", b"450,0", "malformed"),
        (b"-0.12", b"9", "folds"),
    ]:
        path.write_bytes(text.replace(old, new))
        with pytest.raises(PanoweaveError, match=message):
            read_lens(path)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.integers(0, 200), st.integers(0, 5), st.text('019-.,e"[]{} ', max_size=4))
def test_fuzzed_lens_file_loads_or_raises_panoweave_error(tmp_path_factory, offset, deleted_count, inserted_text):
    path, text = tmp_path_factory.getbasetemp() / "lens.json", serialize_lens(LENS).decode()
    path.write_text(text[:offset] + inserted_text + text[offset + deleted_count :])
    try:
        lens = read_lens(path)
    except PanoweaveError as error:
        assert "lens.json" in str(error)
    else:
        point = lens.principal_point + 1
        assert lens.project_rays(lens.unproject_points(point)) == pytest.approx(point, abs=0.1)
