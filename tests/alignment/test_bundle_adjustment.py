"""Tests of bundle adjustment on noise-free tie points."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from panoweave.alignment.bundle_adjustment import BundleAdjuster, LensPrior
from panoweave.alignment.fitting import fit_cameras
from panoweave.alignment.intrinsics import RECTILINEAR_SIGMAS
from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import build_rotation
from panoweave.geometry.transforms import MOTION_GENERATORS
from panoweave.model.matches import PairMatch, TiePoints
from panoweave.numerics import least_squares

LENS = Lens((800, 600), 700.0, (-0.03, 0.004, 0.001), (3.0, -2.0))


def make_exact_matches(cameras):
    matches, rng = {}, np.random.default_rng(0)
    for a, b in itertools.combinations(cameras, 2):
        points_a = rng.uniform((0, 0), cameras[a].lens.size, (300, 2))
        points_b = cameras[b].project_rays(cameras[a].unproject_points(points_a))
        if (visible := cameras[b].lens.compute_border_distance(points_b) > 20).sum() > 20:
            matches[a, b] = PairMatch(TiePoints(points_a[visible], points_b[visible]), 0.9)
    return matches


def make_two_camera_rings():
    directions = [(yaw, pitch) for pitch in (-12, 12) for yaw in range(0, 360, 36)]
    return {index: Camera(LENS, build_rotation(*direction)) for index, direction in enumerate(directions)}


@pytest.mark.parametrize("motion", MOTION_GENERATORS)
def test_jacobian_matches_finite_differences(motion):
    lenses = [LENS, Lens((700, 700), 420.0).to_fisheye(), LENS]
    cameras = {index: Camera(lens, build_rotation(14 * index, 3 * index, 2)) for index, lens in enumerate(lenses)}
    priors = {lens: LensPrior(lens, RECTILINEAR_SIGMAS) for lens in lenses}
    photo_priors = {index: priors[lens] for index, lens in enumerate(lenses)}
    adjuster = BundleAdjuster(motion, photo_priors, make_exact_matches(cameras), 10)
    perturbation = np.random.default_rng(1).normal(0, 0.002, adjuster.parameter_count)
    state = adjuster.apply_step(adjuster.build_state(cameras), perturbation)
    analytic = adjuster.compute_jacobian(state, adjuster.compute_residuals(state))
    for column, step in enumerate(1e-4 * np.eye(adjuster.parameter_count)):
        forward, backward = (adjuster.compute_residuals(adjuster.apply_step(state, sign * step)) for sign in (1, -1))
        numeric = (forward - backward) / 2e-4
        analytic_column = (analytic * (adjuster.column_indices == column)[:, None, None, :]).sum(-1)
        assert analytic_column == pytest.approx(numeric, rel=0.01, abs=0.5)


@pytest.mark.parametrize("max_dense_size", [0, 900])
def test_dense_and_sparse_solvers_recover_focal_length(max_dense_size, monkeypatch):
    monkeypatch.setattr(least_squares, "MAX_DENSE_PARAMETER_COUNT", max_dense_size)
    cameras = make_two_camera_rings()
    prior = LensPrior(Lens(LENS.size, 560.0), RECTILINEAR_SIGMAS)
    result = fit_cameras("rotation", dict.fromkeys(cameras, prior), matches := make_exact_matches(cameras))
    assert result.pair_matches.keys() == matches.keys() and result.mean_error < 0.05
    assert result.cameras[0].lens.focal == pytest.approx(LENS.focal, rel=1e-3)


def test_loop_consistency_rejects_false_matches():
    cameras = make_two_camera_rings()
    matches = make_exact_matches(cameras)
    false_matches = {
        (0, 5): replace(matches[0, 1], tracked_ratio=1.0),
        (3, 14): replace(matches[3, 13], tracked_ratio=1.0),
    }
    priors = dict.fromkeys(cameras, LensPrior(LENS, RECTILINEAR_SIGMAS))
    result = fit_cameras("rotation", priors, dict(sorted((matches | false_matches).items())))
    assert result.pair_matches.keys() == matches.keys() - false_matches.keys()
