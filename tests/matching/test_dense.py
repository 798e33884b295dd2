"""Tests of the block-wise comparison of overlaps."""

import cv2
import numpy as np
import pytest

from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.inputs.decoders.registry import open_array
from panoweave.matching.verification.dense import OverlapVerdict, is_offset_determined, score_overlap
from panoweave.simulation.repetition import generate_print

pytestmark = pytest.mark.usefixtures("executor")
OFFSET = 200
SCENE = generate_print((680, 360), np.random.default_rng(0))


def score_views(image_b, image_a=SCENE[:, :480]):
    photo_a, photo_b = (open_array(np.ascontiguousarray(image), 0) for image in (image_a, image_b))
    return score_overlap(photo_a, photo_b, lambda points: points - (OFFSET, 0))


@pytest.mark.parametrize("gain", [1.0, 0.2])
def test_true_overlap_is_aligned_at_any_exposure(gain):
    score = score_views((SCENE[:, OFFSET:] * gain).astype(np.uint8))
    assert score.verdict is OverlapVerdict.VERIFIED and score.aligned_fraction > 0.98


@pytest.mark.parametrize("seed", range(1, 5))
def test_unrelated_photos_are_contradicted(seed):
    assert score_views(generate_print((480, 360), np.random.default_rng(seed))).verdict is OverlapVerdict.CONTRADICTED


def test_parallax_displaces_blocks_without_contradicting_them():
    score = score_views(np.roll(SCENE, 6, axis=1)[:, OFFSET:])
    assert score.verdict is OverlapVerdict.VERIFIED and score.has_parallax and score.aligned_fraction < 0.3


def test_moving_object_contradicts_only_its_blocks():
    image_b = SCENE[:, OFFSET:].copy()
    cv2.rectangle(image_b, (80, 100), (180, 200), (20, 20, 20), -1)
    score = score_views(image_b)
    points = score.points[score.textured_mask & ~score.matched_mask]
    assert score.verdict is OverlapVerdict.VERIFIED and not score.has_parallax
    assert len(points) >= 6 and np.abs(points - (OFFSET + 130, 150)).max() < 75


def test_noise_is_not_texture():
    image_a, image_b = np.random.default_rng(0).normal(128, 8, (2, 360, 480)).astype(np.uint8)
    assert score_views(image_b, image_a).verdict is OverlapVerdict.TEXTURELESS


@pytest.mark.parametrize("angle_degrees", [0, 11, 57])
def test_parallel_edges_do_not_determine_the_offset(angle_degrees):
    camera, angle = Camera(Lens((480, 360), 500.0), np.eye(3)), np.radians(angle_degrees)
    stripes = (128 + 80 * np.sin(np.indices((480, 360)).T @ (np.sin(angle), np.cos(angle)) / 4)).astype(np.uint8, "C")
    marked = stripes.copy()
    marked[100:170, 100:170] = SCENE[:70, :70, 0]
    for image, expected in ((stripes, False), (marked, True)):
        assert is_offset_determined(open_array(image, 0), open_array(image, 1), camera, camera) == expected
