"""Tests of normalized cross-correlation."""

import numpy as np
import pytest

from panoweave.imaging.correlation import compute_ncc


@pytest.fixture(params=[np.uint8, np.float32])
def images(request):
    signal, noise = np.random.default_rng(0).uniform(0, 120, (2, 5, 200))
    return signal.astype(request.param), (signal + noise).astype(request.param)


def test_ncc_equals_correlation_coefficient(images):
    a, b = images
    row_coefficients = np.corrcoef(a, b).diagonal(len(a))
    assert compute_ncc(a, b) == pytest.approx(np.corrcoef(a.ravel(), b.ravel())[0, 1], abs=1e-5)
    assert compute_ncc(a, b, per_row=True) == pytest.approx(row_coefficients, abs=1e-5)


@pytest.mark.parametrize("per_row", [False, True])
def test_ncc_with_constant_image_is_zero(images, per_row):
    assert compute_ncc(images[0], np.full_like(images[0], 7), per_row=per_row) == pytest.approx(0)


@pytest.mark.parametrize("regularizer", ["noise_variance", "denominator_offset"])
def test_regularizer_equal_to_variance_halves_autocorrelation(images, regularizer):
    image = images[0]
    assert compute_ncc(image, image, **{regularizer: image.var()}) == pytest.approx(0.5)
