"""Tests of each feature detector, alone and through alignment."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import panoweave
from panoweave import simulation as sim
from panoweave.features.detection import DETECTORS
from panoweave.features.mops import rank_by_suppression_radius
from panoweave.features.stars import detect_stars
from panoweave.geometry.transforms import fit_planar_transform, transform_points
from panoweave.matching.descriptors import match_descriptors
from panoweave.matching.estimators.consensus import compute_squared_errors
from panoweave.matching.estimators.registry import ESTIMATORS
from panoweave.options import get_option_choices

GOLDENGATE_DIRECTORY = Path(__file__).parents[3] / "shared/photos/goldengate"


@pytest.fixture(scope="module")
def map_image():
    return cv2.cvtColor(sim.generate_map_image((640, 480)), cv2.COLOR_RGB2GRAY)


def test_detector_choices_match_registry():
    assert {"auto", *DETECTORS} == set(get_option_choices("detector"))


@pytest.mark.parametrize("name", DETECTORS)
def test_features_match_under_rotation(name, map_image):
    degrees = 3 if name == "corners" else 70
    homography = np.vstack([cv2.getRotationMatrix2D((300, 230), degrees, 1.0), [0, 0, 1]])
    rotated_image = cv2.warpPerspective(map_image, homography, (640, 480), borderMode=cv2.BORDER_REPLICATE)
    features_a, features_b = (DETECTORS[name](gray, None, 400, 1.0) for gray in (map_image, rotated_image))
    matches = match_descriptors(features_a, features_b, ((640, 480),) * 2, 0.8)
    inliers = compute_squared_errors(homography, matches) < 9
    assert len(features_a) <= 400
    assert inliers.sum() > max(40, 0.6 * len(matches))
    if name != "corners":
        assert np.degrees(np.angle(np.exp(1j * matches.rotations[inliers]).mean())) == pytest.approx(-degrees, abs=3)


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_respects_mask(name, map_image):
    valid_mask = np.zeros_like(map_image)
    valid_mask[:, 320:] = 255
    assert DETECTORS[name](map_image, valid_mask, 200, 1.0).points[:, 0].min() > 310


@pytest.mark.parametrize("name", DETECTORS)
@pytest.mark.parametrize("shape", [(200, 300), (7, 9)])
def test_uniform_image_yields_no_features(name, shape):
    assert len(DETECTORS[name](np.full(shape, 90, np.uint8), None, 200, 1.0)) == 0


def test_non_maximum_suppression_prefers_isolated_corner():
    points = np.array([[0, 0], [3, 0], [200, 0.0]])
    assert rank_by_suppression_radius(points, np.array([10, 8, 1.0])).tolist() == [0, 2, 1]


def test_star_detector_responds_only_to_star_field(map_image):
    assert len(detect_stars(sim.generate_star_field((640, 480))[..., 1].copy(), None)) > 150
    assert len(detect_stars(map_image, None)) == 0


@pytest.mark.parametrize("max_rotation", [0, 180])
def test_star_field_aligns_with_default_options(max_rotation):
    tiles = sim.extract_tiles(sim.generate_star_field((1600, 1300)), 3, 3, rotation_jitter=max_rotation)
    rng = np.random.default_rng(0)
    noisy_tiles = [(tile + rng.normal(0, 3, tile.shape)).clip(0, 255).astype(np.uint8) for tile, _ in tiles]
    (panorama,) = panoweave.align(noisy_tiles).panoramas
    assert len(panorama.photos) == 9
    center = np.array([[240.0, 180]])
    map_points = np.concatenate([transform_points(map_from_tile, center) for _, map_from_tile in tiles])
    canvas_points = np.concatenate([panorama.to_canvas(index, center) for index in range(9)])
    canvas_from_map = fit_planar_transform("similarity", map_points, canvas_points)
    assert np.abs(transform_points(canvas_from_map, map_points) - canvas_points).max() < 1


@pytest.fixture(scope="module")
def goldengate_tie_points():
    """Reference tie points from the default options, so that a method is not scored on its own matches."""
    return panoweave.align(GOLDENGATE_DIRECTORY, parallax="off").panoramas[0].alignment.tie_points


@pytest.mark.skipif(not GOLDENGATE_DIRECTORY.is_dir(), reason="needs ../shared")
@pytest.mark.parametrize(
    ("option", "method"),
    [("detector", name) for name in DETECTORS] + [("estimator", name) for name in ESTIMATORS if name != "auto"],
)
def test_every_detector_and_estimator_registers_real_photos(option, method, goldengate_tie_points):
    (panorama,) = panoweave.align(GOLDENGATE_DIRECTORY, parallax="off", **{option: method}).panoramas
    cameras, strategies = panorama.alignment.cameras, panorama.alignment.strategies
    assert len(cameras) == 6
    assert strategies and all(method in strategy for strategy in strategies)
    for a in range(5):
        tie_points = goldengate_tie_points[a, a + 1]
        transferred = cameras[a + 1].project_rays(cameras[a].unproject_points(tie_points.points_a))
        errors = np.linalg.norm(transferred - tie_points.points_b, axis=1)
        assert np.percentile(errors, 25) < 0.3  # many tie points are on moving clouds and water
