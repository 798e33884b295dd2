"""Tests of mesh warps on synthetic tie points and on simulated photos with parallax."""

import numpy as np
import pytest

import panoweave
from panoweave import simulation as sim
from panoweave.alignment.mesh.estimation import estimate_meshes
from panoweave.geometry.camera import Camera
from panoweave.geometry.mesh import Mesh
from panoweave.geometry.rotation import build_rotation
from panoweave.model.matches import TiePoints

LENS = sim.create_pinhole_lens((800, 600))


@pytest.fixture
def fit_meshes(executor):
    """`estimate_meshes` on tie points alone."""

    def fit_meshes(cameras, tie_points, cell_count=None, fixed_index=None):
        return estimate_meshes(cameras, tie_points, cell_count, fixed_index, (), executor)

    return fit_meshes


def simulate_row(photo_count, parallax, seed=0, noise=0.1):
    """Return cameras and tie points with a sinusoidal residual of amplitude `parallax` pixels."""
    rng = np.random.default_rng(seed)
    cameras, tie_points = {i: Camera(LENS, build_rotation(30 * i)) for i in range(photo_count)}, {}
    for a in range(photo_count - 1):
        points_a = rng.uniform((440, 40), (790, 560), (200, 2))
        displacement = parallax * np.sin(points_a[:, 1:] / 110) * (1, 0.3)
        points_b = cameras[a + 1].project_rays(cameras[a].unproject_points(points_a)) + displacement
        tie_points[a, a + 1] = TiePoints(points_a, points_b + rng.normal(0, noise, (200, 2)))
    return cameras, tie_points


def compute_p90_error(cameras, tie_points):
    residuals = [
        cameras[b].project_rays(cameras[a].unproject_points(pair_points.points_a)) - pair_points.points_b
        for (a, b), pair_points in tie_points.items()
    ]
    return np.percentile(np.linalg.norm(np.concatenate(residuals), axis=1), 90)


def get_max_cell_count(cameras):
    return max(max(camera.mesh.offsets.shape) - 2 if camera.mesh else 0 for camera in cameras.values())


def test_mesh_warp_aligns_held_out_tie_points(fit_meshes):
    cameras, tie_points = simulate_row(4, 8)
    held_out = simulate_row(4, 8, seed=1, noise=0)[1]
    assert compute_p90_error(cameras, held_out) > 7
    assert compute_p90_error(fit_meshes(cameras, tie_points), held_out) < 0.6


def test_cell_count_increases_with_parallax_from_zero(fit_meshes):
    cell_counts = [get_max_cell_count(fit_meshes(*simulate_row(4, parallax))) for parallax in (0, 1.5, 12)]
    assert 0 == cell_counts[0] < cell_counts[1] < cell_counts[2]


def test_noise_without_parallax_yields_no_mesh(fit_meshes):
    assert get_max_cell_count(fit_meshes(*simulate_row(5, 0, noise=2))) == 0


def test_explicit_cell_count_is_used_and_reference_is_not_warped(fit_meshes):
    cameras, tie_points = simulate_row(3, 8)
    result = fit_meshes(cameras, tie_points, cell_count=9, fixed_index=1)
    assert (get_max_cell_count(result), result[1].mesh) == (9, None)
    assert compute_p90_error(result, tie_points) < 1
    assert get_max_cell_count(fit_meshes(cameras, tie_points, cell_count=0)) == 0


def test_mesh_displacement_decays_outside_overlap(fit_meshes):
    mesh = fit_meshes(*simulate_row(2, 8))[0].mesh
    columns = (np.c_[np.full(20, x), np.linspace(0, 599, 20)] for x in (600.0, 0.0))
    overlap_displacement, edge_displacement = (np.abs(mesh.warp_points(points) - points).max() for points in columns)
    assert edge_displacement < overlap_displacement / 3


def test_mirrored_tie_points_do_not_fold_mesh(fit_meshes):
    cameras, tie_points = simulate_row(2, 0)
    points_a, points_b = tie_points[0, 1].points_a, tie_points[0, 1].points_b
    mirrored = TiePoints(points_a, points_b + np.outer(300 - points_b[:, 1], (0, 2)))
    mesh = fit_meshes(cameras, {(0, 1): mirrored}, cell_count=16, fixed_index=0)[1].mesh
    assert mesh is not None
    assert np.abs(mesh.offsets).max() > 10
    origin, right, below = (mesh.warp_points(LENS.sample_grid(80) + step).T for step in np.eye(3, 2, -1))
    (a, c), (b, d) = right - origin, below - origin
    assert (a * d - b * c).min() > 0.3


def test_unwarp_inverts_warp():
    mesh = Mesh(LENS.size, np.random.default_rng(0).normal(0, 8, (8, 10, 2)) @ (1, 1j))
    points = LENS.sample_grid(15)
    assert mesh.unwarp_points(mesh.warp_points(points)) == pytest.approx(points, abs=1e-3)


@pytest.mark.parametrize("photo_count", [2, 4])
def test_mesh_warp_reduces_parallax_error_and_preserves_lines(photo_count):
    scene = sim.build_town_square(0)
    lens = sim.create_pinhole_lens((800, 600), 65)
    captures = sim.simulate_captures(sim.generate_row_angles(photo_count, 32, 8), lens, parallax=0.12)
    images = [sim.render_photo(scene, capture) for capture in captures]
    global_alignment, alignment = (
        panoweave.align(images, parallax=mode).panoramas[0].alignment for mode in ("off", "auto")
    )
    global_error = compute_p90_error(global_alignment.cameras, global_alignment.tie_points)
    assert compute_p90_error(alignment.cameras, alignment.tie_points) < 0.5 * global_error
    line_points = scene.segments[:, :1] + np.linspace(0, 1, 50)[:, None] * np.diff(scene.segments, axis=1)
    relative_deviations = []
    for capture, camera in zip(captures, alignment.cameras, strict=True):
        for line in capture.project_points(line_points):
            if len(visible_points := line[camera.lens.compute_border_distance(line) > 0]) > 10:
                unwarped = camera.mesh.unwarp_points(visible_points)
                unwarped -= unwarped.mean(0)
                tangential, perpendicular = (unwarped @ np.linalg.svd(unwarped)[2].T).T
                relative_deviations.append(np.abs(perpendicular).max() / np.ptp(tangential))
    assert np.median(relative_deviations) < 1.25e-4  # 1.7e-4 or more without the line term
    assert max(relative_deviations) < 0.0035
