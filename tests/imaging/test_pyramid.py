import numpy as np
import pytest

from panoweave.geometry.box import Box
from panoweave.imaging.pyramid import blend_bands, blend_pyramids, build_weight_pyramid


def test_cropped_images_blend_like_whole_images():
    images = np.random.default_rng(0).uniform(0, 1, (2, 45, 203)).astype(np.float32)
    images[1] += 5
    weights = np.zeros_like(images)
    weights[0, :, :100] = weights[1, :, 100:] = 1
    boxes = [Box(0, 0, 136, 45), Box(64, 0, 203, 45)]
    cropped_images, cropped_weights = (
        [array[box.slices] for array, box in zip(arrays, boxes, strict=True)] for arrays in (images, weights)
    )
    blended = blend_pyramids(cropped_images, build_weight_pyramid(cropped_weights, boxes, (203, 45), level_count=3))
    assert blended == pytest.approx(blend_bands(list(images), list(weights), level_count=3), abs=1e-4)
    assert 1.5 < blended[:, 98].mean() < blended[:, 101].mean() < 4.5
