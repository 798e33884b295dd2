"""Tests of raster sampling."""

import numpy as np

from panoweave.imaging.raster import Raster


def test_points_may_have_any_memory_layout():
    pixels = np.arange(12, dtype=np.uint8).reshape(3, 4)
    assert np.array_equal(Raster(pixels).sample_points(np.indices((4, 3), float).T), pixels)
