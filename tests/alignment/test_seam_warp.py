import numpy as np
import pytest

from panoweave.alignment.mesh.seam_warp import Displacements, fit_seam_warp
from panoweave.geometry.mesh import Mesh

SIZE = (800, 600)
FLAT_MESH = Mesh(SIZE, np.zeros((5, 6), complex))
NO_LINES = np.empty((0, 2, 2))


def fit_gap(vector, lines=NO_LINES):
    """Return the warp for a gap of `vector` on a vertical seam through (200, 300)."""
    points = np.c_[np.full(20, 200.0), np.linspace(280, 320, 20)]
    displacements = Displacements(points, np.tile(vector, (20, 1)), np.tile(2 * np.eye(2), (20, 1, 1)))
    return fit_seam_warp(FLAT_MESH, displacements, points, lines)


def test_subdivision_preserves_the_warp():
    rng = np.random.default_rng(0)
    mesh, points = Mesh(SIZE, rng.normal(0, 5, (5, 6, 2)) @ (1, 1j)), rng.uniform(0, SIZE, (200, 2))
    assert mesh.subdivide_cells().cell_counts == (8, 6)
    assert mesh.subdivide_cells().warp_points(points) == pytest.approx(mesh.warp_points(points))


@pytest.mark.parametrize("shape", [(5, 6), (11, 14), (8, 18)])
def test_seam_offsets_must_subdivide_the_mesh(shape):
    with pytest.raises(ValueError, match="does not subdivide"):
        Mesh(SIZE, FLAT_MESH.offsets, np.zeros(shape, complex))


def test_seam_warp_fits_the_gap_and_is_zero_far_from_it():
    warped = fit_gap((3.0, -2.0)).warp_points(np.array([[200.0, 300], [780, 300]]))
    assert warped == pytest.approx(np.array([[203, 298], [780, 300]]), abs=0.2)


def test_line_across_the_gap_stays_straight():
    line = np.array([[100.0, 300], [300, 300]])
    samples = np.linspace(*line, 49)

    def measure_deviation(mesh):
        x, y = mesh.warp_points(samples).T
        return np.abs(y - np.polyval(np.polyfit(x, y, 1), x)).max() / np.ptp(x)

    assert measure_deviation(fit_gap((0.0, 4.0))) > 0.003
    mesh = fit_gap((0.0, 4.0), line[None])
    assert measure_deviation(mesh) < 0.002
    assert mesh.warp_points(np.array([[200.0, 300]]))[0] == pytest.approx([200, 304], abs=0.5)
