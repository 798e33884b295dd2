"""Tests of the cameras, warped arrays and previews that a panorama exposes."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

import panoweave
from panoweave import simulation as sim
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.lenses.hugin import HuginLens
from panoweave.geometry.lenses.opencv import fit_lens
from panoweave.geometry.rotation import build_rotation
from panoweave.interchange.opencv import export_camera
from support.panoramas import LENS, make_mosaic, make_panorama, render_captures

CAPTURES = sim.simulate_captures(sim.generate_row_angles(3), LENS, angle_jitter=1)
CANVAS = Canvas("cylindrical", 300.0, (0.0, 0.0), (100, 100))


@pytest.mark.parametrize(
    ("lens", "model"),
    [
        (Lens((800, 600), 700.0), "pinhole"),
        (Lens((800, 600), 700.0, (-0.05, 0.01, 0.0), (6.0, -4.0)), "pinhole"),
        (Lens((800, 600), 360.0).to_fisheye(), "fisheye"),
        (HuginLens((600, 800), 700.0, orientation=6), "pinhole"),
    ],
)
def test_opencv_projection_matches_solved_camera(lens, model):
    camera = Camera(lens, build_rotation(30, 10, 5))
    exported, points = export_camera(camera, CANVAS, False), lens.sample_grid(7).reshape(-1, 2)
    project_points = cv2.fisheye.projectPoints if model == "fisheye" else cv2.projectPoints
    pose = cv2.Rodrigues(exported.rotation)[0], np.zeros((3, 1))
    rays = camera.unproject_points(points)[:, None]
    projected = project_points(rays, *pose, exported.camera_matrix, exported.distortion_coefficients)[0]
    assert exported.distortion_model == model and exported.homography is None
    np.testing.assert_allclose(projected.reshape(-1, 2), points, atol=0.1)


def test_homography_of_planar_mosaic_matches_to_canvas():
    mosaic = make_mosaic([np.zeros((60, 80), np.uint8)] * 2, [(0, 0), (50, 7)], scale=2)
    camera, points = mosaic.cameras[1], np.array([[0.0, 0], [79, 59]])
    assert camera.rotation is None
    transformed = cv2.perspectiveTransform(points[None], camera.homography)[0]
    np.testing.assert_allclose(transformed, mosaic.to_canvas(1, points), atol=1e-6)


def test_fitted_lens_matches_opencv_calibration():
    camera_matrix, coefficients = np.array([[700.0, 0, 405], [0, 700, 296], [0, 0, 1]]), np.array([-0.2, 0.05, 0, 0])
    lens, error = fit_lens((800, 600), camera_matrix, coefficients)
    rays = np.array([[0.4, 0.3, 1], [-0.2, 0.1, 1]])
    expected = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), camera_matrix, coefficients)[0][:, 0]
    assert error < 0.1
    np.testing.assert_allclose(lens.project_rays(rays), expected, atol=0.1)


def test_warp_carries_labels_exactly():
    panorama = make_panorama(CAPTURES, crop="none")
    labels = np.arange(300 * 400, dtype=np.int64).reshape(300, 400) + 2**40
    warped = panorama.warp(2, labels, fill_value=-1)
    rows, columns = np.nonzero(warped >= 0)
    source_rows, source_columns = np.divmod(warped[rows, columns] - 2**40, 400)
    expected = panorama.to_photo(2, np.column_stack([columns, rows]))
    assert warped.shape == panorama.size[::-1] and len(rows) > 0.7 * labels.size
    assert np.abs(np.column_stack([source_columns, source_rows]) - expected).max() < 0.55


def test_warped_photo_matches_rendered_image():
    panorama = make_panorama(CAPTURES, exposure="off", blend="none")
    warped = panorama.warp(1, render_captures(CAPTURES)[1], interpolation="cubic")
    assert np.abs(warped.astype(int) - panorama.render())[panorama.owners() == 1].mean() < 1


def test_warp_rejects_array_of_other_size():
    with pytest.raises(panoweave.UsageError, match="400 × 300"):
        make_panorama(CAPTURES).warp(0, np.zeros((400, 300)))


def test_jupyter_preview_is_reduced_jpeg():
    panorama = make_panorama(CAPTURES, scale=4)
    width, height = Image.open(io.BytesIO(panorama._repr_jpeg_())).size
    assert width * height <= 610_000 and width / height == pytest.approx(np.divide(*panorama.size), rel=0.01)


def test_jupyter_preview_scales_12_bit_photos():
    images = render_captures(CAPTURES)
    expected, preview = (
        np.mean(Image.open(io.BytesIO(make_panorama(CAPTURES, photos)._repr_jpeg_())))
        for photos in (images, [image * np.uint16(16) for image in images])
    )
    assert preview == pytest.approx(expected, rel=0.05)
