"""Property-based tests that projects keep their content, and tests of the project content that is not trusted."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from panoweave.errors import PanoweaveError
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.lenses.hugin import HuginLens
from panoweave.geometry.mesh import Mesh
from panoweave.geometry.rotation import build_rotation
from panoweave.inputs.masks import MaskPolygon, PolygonMask, get_mask_polygons
from panoweave.inputs.unresolved import UnresolvedSource
from panoweave.interchange.lens_file import read_lens, serialize_lens
from panoweave.interchange.project import Project, load_project, save_project
from panoweave.model.alignment import Alignment
from panoweave.model.matches import TiePoints
from panoweave.model.photo import Photo
from panoweave.options import Options

CANVAS = Canvas("equirectangular", 1800 / np.pi, (1799.5, 899.5), (3600, 1800))
deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=25)
file_names = st.lists(st.text("ab1é写 #=(),'", min_size=1, max_size=6), min_size=3, max_size=5, unique=True)


def generate_project(directory, names, seed, has_meshes=False, options=None):
    rng, photos, cameras = np.random.default_rng(seed), [], []
    for index, name in enumerate(names):
        size = tuple(rng.integers(200, 900, 2).tolist())
        polygon = MaskPolygon.from_array(["drop", "keep"][index % 2], rng.integers(0, 200, (4, 2)).astype(float))
        masks, path = (PolygonMask(size, (polygon,)),), directory / f"{name}.jpg"
        photos.append(Photo(UnresolvedSource(name), path, size, "", masks=masks, input_index=index))
        distortion, offset = tuple(rng.uniform(-0.01, 0.01, 3).tolist()), tuple(rng.uniform(-9, 9, 2).tolist())
        lens = HuginLens(size, rng.uniform(700, 2000), distortion, offset, kind=["rectilinear", "fisheye"][seed % 2])
        mesh = Mesh(size, rng.normal(size=(4, 5, 2)) @ (1, 1j)) if has_meshes else None
        cameras.append(Camera(lens, build_rotation(*rng.uniform(-1, 1, 3) * (180, 50, 180)), mesh))
    tie_points = {(0, 2): TiePoints(*rng.uniform(0, 200, (2, 9, 2)))}
    brackets = (tuple(rng.permutation(len(names))[:2].tolist()),)
    return Project(Alignment(photos, cameras, "rotation", tie_points, brackets), options or Options(), CANVAS)


@pytest.mark.parametrize(("suffix", "tolerance"), [(".json", 1e-9), (".pto", 0.01)])
@deterministic
@given(names=file_names, seed=st.integers(0, 2**32))
def test_project_round_trip_keeps_mapping_masks_and_brackets(tmp_path_factory, suffix, tolerance, names, seed):
    path = tmp_path_factory.mktemp("project") / f"p{suffix}"
    project = generate_project(path.parent, names, seed, has_meshes=suffix == ".json")
    save_project(project, path)
    loaded = load_project(path)[0]
    actual, expected = loaded.alignment, project.alignment
    assert actual.brackets == expected.brackets and loaded.canvas.size == CANVAS.size
    assert np.allclose(actual.tie_points[0, 2].points_b, expected.tie_points[0, 2].points_b, atol=1e-3)
    for index, (photo, camera) in enumerate(zip(expected.photos, expected.cameras, strict=True)):
        assert (actual.photos[index].path, actual.photos[index].size) == (photo.path, photo.size)
        assert get_mask_polygons(actual.photos[index]) == get_mask_polygons(photo)
        points = camera.lens.sample_grid(4)
        projected = loaded.canvas.project_rays(actual.cameras[index].unproject_points(points))
        assert np.abs(projected - CANVAS.project_rays(camera.unproject_points(points))).max() < tolerance


def test_project_does_not_select_fill_model(tmp_path):
    options = Options(fill="neural", fill_model="owner/model", fill_prompt="sky")
    save_project(generate_project(tmp_path, "abc", 0, options=options), tmp_path / "p.json")
    project, (note,) = load_project(tmp_path / "p.json")
    assert project.options == Options(fill="neural") and "owner/model" in note


@pytest.mark.parametrize("stacks", [[[0, 1], [0, 2]], [[1, 1]]])
def test_photo_in_two_stacks_is_rejected(tmp_path, stacks):
    save_project(generate_project(tmp_path, "abc", 0), path := tmp_path / "p.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"stacks": stacks}))
    with pytest.raises(PanoweaveError, match="more than once in `stacks`"):
        load_project(path)


def test_lens_file_may_have_extra_keys(tmp_path):
    lens = Lens((400, 300), 346.4, (0.01, 0.0, 0.0), (2.0, 3.0))
    (tmp_path / "lens.json").write_text(json.dumps(json.loads(serialize_lens(lens)) | {"comment": "18 mm"}))
    assert read_lens(tmp_path / "lens.json") == lens
