"""Round-trip tests of each geometric mapping and its inverse over realistic parameter ranges."""

import cv2
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.lenses.hugin import IDEAL_PROJECTIONS, HuginLens
from panoweave.geometry.orientation import Orientation
from panoweave.geometry.projection import PROJECTIONS
from panoweave.geometry.rotation import build_rotation, compute_rotation_vectors, decompose_rotation
from panoweave.interchange.hugin.camera_fit import fit_hugin_lens

deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=60)
sizes = st.tuples(st.integers(1500, 4000), st.integers(1500, 4000))
angles = st.tuples(st.floats(-180, 180), st.floats(-90, 90), st.floats(-180, 180))
offsets = st.tuples(st.floats(-40, 40), st.floats(-40, 40))
orientations = st.integers(1, 8)


def make_tuple_strategy(*limits):
    return st.tuples(*(st.floats(-limit, limit) for limit in limits))


@deterministic
@given(angles)
def test_euler_angles_round_trip(euler_angles):
    rotation = build_rotation(*euler_angles)
    assert build_rotation(*decompose_rotation(rotation)) == pytest.approx(rotation, abs=1e-9)


@deterministic
@given(angles)
def test_rotation_vectors_round_trip(euler_angles):
    half_revolution = build_rotation(*euler_angles) @ build_rotation(180) @ build_rotation(*euler_angles).T
    rotations = np.array([build_rotation(*euler_angles), half_revolution, np.eye(3)])
    for rotation, vector in zip(rotations, compute_rotation_vectors(rotations), strict=True):
        assert cv2.Rodrigues(vector)[0] == pytest.approx(rotation, abs=1e-5)
        assert compute_rotation_vectors(rotation) == pytest.approx(vector)


@deterministic
@given(st.builds(Lens, sizes, st.floats(600, 30000), make_tuple_strategy(0.5, 0.1, 0.05), offsets))
def test_lens_projection_round_trips(lens):
    assume(not lens.has_foldover)
    points = lens.sample_grid(6, margin_fraction=0.05)
    assert lens.project_rays(3 * lens.unproject_points(points)) == pytest.approx(points, abs=0.02)


@deterministic
@given(
    sizes,
    st.floats(3500, 30000),
    make_tuple_strategy(0.01, 0.02, 0.02),
    offsets,
    st.sampled_from(list(IDEAL_PROJECTIONS)),
    offsets,
    orientations,
)
def test_hugin_lens_projection_round_trips(size, focal, distortion, offset, projection, shear, orientation):
    lens = HuginLens(size, focal, distortion, offset, None, projection, shear, orientation)
    assume(not lens.has_foldover)
    points = lens.sample_grid(6, margin_fraction=0.1)
    assert lens.project_rays(lens.unproject_points(points)) == pytest.approx(points, abs=0.02)


@deterministic
@given(st.builds(Lens, sizes, st.floats(2000, 30000), make_tuple_strategy(0.05, 0.01, 0.003), offsets))
def test_hugin_lens_fit_approximates_division_model(lens):
    points = lens.sample_grid(9)
    assert fit_hugin_lens(lens, 1).project_rays(lens.unproject_points(points)) == pytest.approx(points, abs=0.5)


@deterministic
@given(st.sampled_from(list(PROJECTIONS)), angles, make_tuple_strategy(700, 700))
def test_canvas_projection_round_trips(projection, view, point):
    canvas = Canvas(projection, 500, (10.3, -7.1), (100, 100), view)
    assert canvas.project_rays(canvas.unproject_pixels(*np.array(point)[:, None]))[0] == pytest.approx(point, abs=1e-6)


@deterministic
@given(orientations, sizes)
def test_exif_orientation_round_trips(orientation_code, size):
    orientation, corners = Orientation.from_exif(orientation_code), Lens(size, 1).sample_grid(2).reshape(-1, 2)
    stored_corners = orientation.to_stored(corners, size)
    assert orientation.to_upright(stored_corners, size).tolist() == corners.tolist()
    expected_corners = Lens(orientation.transform_size(size), 1).sample_grid(2).reshape(-1, 2)
    assert sorted(stored_corners.tolist()) == sorted(expected_corners.tolist())
    assert orientation.is_mirrored == (orientation_code in (2, 4, 5, 7))
