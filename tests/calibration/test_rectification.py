"""Tests of rectification on a page projected through a known camera."""

import json

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import panoweave
from panoweave import simulation as sim
from panoweave.calibration.rectification import compute_rectification
from panoweave.cli.main import main
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import build_rotation
from panoweave.inputs.decoders.registry import open_array
from panoweave.model.photo import CaptureMetadata

PHOTO_SIZE, PAGE_SIZE = (1000, 750), (420, 297)
PAGE_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * PAGE_SIZE - 0.5
BLACK_IMAGE = np.zeros(PHOTO_SIZE[::-1], np.uint8)


def project_page_corners(lens, yaw, pitch):
    page_points = np.c_[PAGE_CORNERS + 0.5 - np.array(PAGE_SIZE) / 2, np.zeros(4)]
    return lens.project_rays(page_points @ build_rotation(yaw, pitch).T + (20, -10, 0.7 * lens.focal))


@pytest.fixture(scope="module")
def page_capture():
    page = cv2.GaussianBlur(sim.generate_map_image(PAGE_SIZE), (0, 0), 1)
    corners = project_page_corners(Lens(PHOTO_SIZE, 700), 30, -25)
    homography = cv2.getPerspectiveTransform(PAGE_CORNERS.astype(np.float32), corners.astype(np.float32))
    photo = cv2.warpPerspective(page, homography, PHOTO_SIZE, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return page, photo, corners


def test_rectify_recovers_fronto_parallel_page(page_capture):
    page, photo, corners = page_capture
    image = panoweave.rectify(photo, corners, width=PAGE_SIZE[0])
    assert abs(len(image) - PAGE_SIZE[1]) <= 1
    assert np.abs(image[:290].astype(float) - page[:290]).mean() < 2


@pytest.mark.parametrize(
    ("focal", "yaw", "pitch", "exif_focal"),
    [(600, 30, -25, None), (2000, 20, 35, None), (500, 0, 40, 500), (500, 0, 0, None)],
)
def test_rectify_recovers_aspect_ratio(focal, yaw, pitch, exif_focal):
    photo = replace(open_array(BLACK_IMAGE, 0), capture=CaptureMetadata(focal_length=exif_focal))
    _, canvas = compute_rectification(photo, project_page_corners(Lens(PHOTO_SIZE, focal), yaw, pitch))
    assert canvas.size[0] / canvas.size[1] == pytest.approx(PAGE_SIZE[0] / PAGE_SIZE[1], rel=0.01)


def test_rectify_corrects_calibrated_lens_distortion():
    lens = Lens(PHOTO_SIZE, 600, (-0.3, 0, 0))
    corners = project_page_corners(lens, 25, 10)
    alignment, canvas = compute_rectification(open_array(BLACK_IMAGE, 0), corners, lens)
    assert canvas.size[0] / canvas.size[1] == pytest.approx(PAGE_SIZE[0] / PAGE_SIZE[1], rel=0.005)
    canvas_corners = canvas.project_rays(alignment.cameras[0].unproject_points(corners))
    assert canvas_corners == pytest.approx((PAGE_CORNERS > 0) * canvas.size - 0.5, abs=0.01)


@pytest.mark.parametrize(
    ("corners", "message"),
    [
        ([(0, 0), (90, 0), (0, 90), (90, 90)], "out of order: two sides cross"),
        ([(0, 0), (0, 90), (90, 90), (90, 0)], "out of order: they are counterclockwise"),
        ([(0, 0), (90, 0), (20, 20), (0, 90)], "concave"),
        ([(0, 0), (50, 0), (90, 0), (0, 90)], "top right corner .* collinear"),
        ([(9, 9), (9, 9), (90, 70), (0, 90)], "collinear"),
        ([(0, 0), (90, 0), (90, 90)], "exactly four"),
        ([(0, 0), (9000, 0), (90, 90), (0, 90)], "far outside"),
        ("corners", "two numbers"),
    ],
)
def test_invalid_corners_raise_usage_error(corners, message):
    with pytest.raises(panoweave.UsageError, match=message):
        panoweave.rectify(BLACK_IMAGE, corners)


def test_rectify_command_writes_output_and_preserves_input(page_capture, tmp_path, capsys):
    input_path, output_path = tmp_path / "photo.png", tmp_path / "flat.png"
    cv2.imwrite(str(input_path), page_capture[1])
    arguments = ["rectify", str(input_path), "--corners", "-10,20", "390,20", "390,320", "-10,320", "--json", "-o"]
    assert main([*arguments, str(output_path)]) == 0
    assert json.loads(capsys.readouterr().out)["panoramas"][0]["size"] == [400, 300]
    assert cv2.imread(str(output_path)).shape == (300, 400, 3)
    assert main([*arguments, str(input_path), "--force"]) != 0
    assert (cv2.imread(str(input_path)) == page_capture[1]).all()
