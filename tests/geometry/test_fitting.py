"""Property-based tests of lenses, meshes, rotations and planar transform fitting."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.mesh import Mesh
from panoweave.geometry.rotation import build_rotation, fit_rotation
from panoweave.geometry.transforms import MIN_SAMPLE_SIZES, MOTION_GENERATORS, fit_planar_transform, transform_points

few_examples = settings(max_examples=25, deadline=None, derandomize=True, database=None)
sizes = st.tuples(st.integers(200, 6000), st.integers(200, 6000))
rotations = st.builds(build_rotation, *[st.floats(-180, 180)] * 3)
random_generators = st.builds(np.random.default_rng, st.integers(0, 1000))


@st.composite
def generate_lenses(draw):
    size = draw(sizes)
    radius = np.hypot(*size) / 2
    if draw(st.booleans()):
        return Lens(size, radius / draw(st.floats(0.9, 2.0))).to_fisheye()
    principal_point_offset = (radius * draw(st.floats(-0.02, 0.02)), radius * draw(st.floats(-0.02, 0.02)))
    return Lens(size, radius * draw(st.floats(0.7, 30)), (draw(st.floats(-0.2, 0.1)), 0.0, 0.0), principal_point_offset)


@few_examples
@given(generate_lenses(), rotations, random_generators)
def test_pixel_to_ray_round_trips_with_mesh(lens, pose, rng):
    mesh = Mesh(lens.size, rng.normal(0, 0.004 * min(lens.size), (8, 8, 2)) @ (1, 1j))
    camera, points = Camera(lens, pose, mesh), lens.sample_grid(7)
    assert not lens.has_foldover
    assert camera.project_rays(3 * camera.unproject_points(points)) == pytest.approx(points, abs=0.01)


@few_examples
@given(rotations, random_generators)
def test_rotation_fit_recovers_rotation_from_rays(rotation, rng):
    rays = rng.normal(size=(5, 3))
    assert fit_rotation(rays, 2 * rays @ rotation.T) == pytest.approx(rotation, abs=1e-9)


@pytest.mark.parametrize("motion", MIN_SAMPLE_SIZES)
@few_examples
@given(random_generators)
def test_planar_fit_recovers_transform_from_points(motion, rng):
    scale = np.diag([2000, 2000, 1])
    step = rng.uniform(-0.1, 0.1, len(MOTION_GENERATORS[motion]))
    true_transform = scale @ (np.eye(3) + np.tensordot(step, MOTION_GENERATORS[motion], 1)) @ np.linalg.inv(scale)
    source = rng.uniform(0, 2000, (12, 2))
    target = transform_points(true_transform, source)
    assert transform_points(fit_planar_transform(motion, source, target), source) == pytest.approx(target, abs=1e-3)
