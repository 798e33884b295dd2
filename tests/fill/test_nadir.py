"""Tests of the logo over the nadir."""

import cv2
import numpy as np
import pytest

import panoweave
from support.fisheye import render_dual_fisheye_frame
from support.panoramas import make_mosaic


@pytest.fixture
def logo_path(tmp_path):
    """Red at the top left, green at the top right, and transparent at the bottom."""
    logo = np.zeros((64, 64, 4), np.uint8)
    logo[:32, :32], logo[:32, 32:] = (0, 0, 255, 255), (0, 255, 0, 255)
    cv2.imwrite(tmp_path / "logo.png", logo)
    return tmp_path / "logo.png"


def test_logo_is_upright_from_above_and_leaves_other_pixels(logo_path):
    panorama = panoweave.align(render_dual_fisheye_frame()).panoramas[0]
    plain, patched = panorama.render(), panorama.render(nadir=logo_path)
    for ray, expected in (((-0.2, 1, 0.2), (255, 0, 0)), ((0.2, 1, 0.2), (0, 255, 0)), ((0.2, 1, -0.2), None)):
        x, y = panorama.canvas.project_rays(np.array(ray)).astype(int)
        assert tuple(patched[y, x]) == (expected or tuple(plain[y, x]))
    assert np.array_equal(*(image[: 3 * len(image) // 4] for image in (plain, patched)))


def test_planar_mosaic_is_refused(logo_path):
    with pytest.raises(panoweave.UsageError, match="planar"):
        make_mosaic([np.zeros((60, 80), np.uint8)] * 2, [(0, 0), (50, 0)]).render(nadir=logo_path)
