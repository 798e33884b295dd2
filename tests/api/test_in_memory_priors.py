"""Tests of masks, control points, positions and lenses that are passed as objects."""

import cv2
import numpy as np
import pytest

import panoweave
from panoweave import simulation as sim
from support.panoramas import LENS, render_captures, save_photos

CAPTURES = sim.simulate_captures(sim.generate_row_angles(2), LENS, noise=1)
POINTS = np.array([[300.0, 60], [380, 80], [310, 240], [390, 220], [350, 150]])
TRANSFERRED_POINTS = CAPTURES[1].camera.project_rays(CAPTURES[0].camera.unproject_points(POINTS))
CAMERA_MATRIX = np.array([[LENS.focal, 0, 199.5], [0, LENS.focal, 149.5], [0, 0, 1]])


@pytest.fixture(scope="module")
def images():
    return render_captures(CAPTURES)


def measure_transfer_error(panorama):
    return np.abs(panorama.to_photo(1, panorama.to_canvas(0, POINTS)) - TRANSFERRED_POINTS).max()


def test_mask_index_refers_to_order_of_given_paths(tmp_path):
    paths = save_photos(tmp_path, CAPTURES)[::-1]
    mask = np.ones((300, 400), bool)
    mask[100:200, 320:] = False
    for value in ([mask, None], {0: mask}, {"photo2.jpg": mask.astype(np.uint8)}):
        panorama = panoweave.align(paths, mask=value, crop="none").panoramas[0]
        (x, y), owners = panorama.to_canvas(1, [(370, 150)])[0].astype(int), panorama.owners()
        assert owners[y, x] == -1 and [bool(photo.masks) for photo in panorama.photos] == [False, True]
    with pytest.raises(panoweave.UsageError, match="as files"):
        panorama.save(tmp_path / "p.json")


@pytest.mark.parametrize(
    "points",
    [{(0, 1): np.hstack([POINTS, TRANSFERRED_POINTS])}, np.c_[np.zeros(5), POINTS, np.ones(5), TRANSFERRED_POINTS]],
)
def test_points_align_textureless_photos(points):
    images = [np.full((300, 400), level, np.uint8) for level in (100, 101)]
    assert measure_transfer_error(panoweave.align(images, points=points, focal_length=LENS.focal).panoramas[0]) < 0.5


def test_positions_place_tiles():
    texture = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 255, (200, 500), np.uint8), (0, 0), 1.5)
    tiles = [texture[:, left : left + 200] for left in (300, 0, 150)]
    panorama = panoweave.align(tiles, positions=np.array([[302, 1], [0, 0], [149, -2]])).panoramas[0]
    offsets = np.vstack([panorama.to_canvas(index, [(0, 0)]) for index in range(3)])
    np.testing.assert_allclose(offsets - offsets[1], [[300, 0], [0, 0], [150, 0]], atol=0.3)


@pytest.mark.parametrize("lens", [CAMERA_MATRIX, (CAMERA_MATRIX, np.zeros((1, 5)))])
def test_opencv_lens_is_kept(images, lens):
    panorama = panoweave.align(images, lens=lens).panoramas[0]
    np.testing.assert_allclose(panorama.cameras[0].camera_matrix, CAMERA_MATRIX, atol=1e-3)
    assert measure_transfer_error(panoweave.align(images, lens=panorama.cameras[0]).panoramas[0]) < 0.5


def test_equivalent_focal_length_is_converted_to_pixels(images):
    panorama = panoweave.align(images, focal_length_35mm=30).panoramas[0]
    assert panorama.photos[0].capture.focal_length == pytest.approx(30 * 500 / 43.27, rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": np.ones(5)},
        {"mask": [np.ones((300, 400))]},
        {"points": np.ones((4, 3))},
        {"positions": [[0, 0], [np.nan, 0]]},
        {"lens": 5},
        {"lens": (CAMERA_MATRIX, np.ones(3))},
    ],
)
def test_invalid_object_names_its_option(images, options):
    with pytest.raises(panoweave.UsageError, match=f"^{next(iter(options))} "):
        panoweave.align(images, **options)
