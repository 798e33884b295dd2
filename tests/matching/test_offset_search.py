"""Tests of the exhaustive search for other offsets of a match."""

import cv2
import numpy as np
import pytest

from panoweave.geometry.transforms import transform_points
from panoweave.inputs.decoders.registry import open_array
from panoweave.matching.verification.offset_search import find_rival_similarities
from panoweave.model.matches import TiePoints
from panoweave.simulation.repetition import generate_print

pytestmark = pytest.mark.usefixtures("executor")
SCENE = cv2.resize(generate_print((450, 180), np.random.default_rng(0)), (900, 360))
OVERLAP_POINTS = np.array([[420.0, 20], [470, 40], [430, 300], [475, 340]])


def find_offset_errors(scale, is_rotated, match_offset):
    """Return the largest error of each rival of a match at `match_offset`, in pixels of photo a."""
    image_b = cv2.resize(SCENE[:, 410:890], None, fx=scale, fy=scale)
    b_from_a = np.array([[scale, 0, -410 * scale], [0, scale, 0], [0, 0, 1]])
    if is_rotated:
        b_from_a = np.array([[0, 1, 0], [-1, 0, image_b.shape[1] - 1], [0, 0, 1]]) @ b_from_a
        image_b = np.rot90(image_b)
    photos = [open_array(image.copy(), index) for index, image in enumerate((SCENE[:, :480], image_b))]
    expected = transform_points(b_from_a, OVERLAP_POINTS)
    rivals = find_rival_similarities(*photos, TiePoints(OVERLAP_POINTS - match_offset, expected))
    return [np.abs(transform_points(rival, OVERLAP_POINTS) - expected).max() / scale for rival in rivals]


@pytest.mark.parametrize(("scale", "is_rotated"), [(1, False), (0.6, False), (1.5, True)])
def test_true_offset_is_the_first_rival_of_a_false_match(scale, is_rotated):
    assert find_offset_errors(scale, is_rotated, (300, 20))[0] < 4


def test_true_match_has_no_rival():
    assert not find_offset_errors(1, False, (0, 0))
