"""Project, lens and tuner files written by 0.1.0 open whole and reproduce their results. See fixtures/README.md."""

import base64
import json

import cv2
import numpy as np
import PIL.ImageCms
import pytest

import panoweave

PROJECT_NAMES = ["rotational", "planar", "video", "hugin"]
PHOTO_POINTS = [(20, 30), (80.5, 60.25), (150, 100)]


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def assert_json_superset(actual, expected, key_path=""):
    """Assert that `actual` holds every key and value of `expected`. Later releases may add keys."""
    if isinstance(expected, dict):
        assert actual.keys() >= expected.keys(), key_path
        for key in expected:
            assert_json_superset(actual[key], expected[key], f"{key_path}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), key_path
        for index, item in enumerate(expected):
            assert_json_superset(actual[index], item, f"{key_path}/{index}")
    else:
        assert actual == (pytest.approx(expected, abs=1e-9) if isinstance(expected, float) else expected), key_path


@pytest.mark.parametrize("name", PROJECT_NAMES)
def test_project_maps_recorded_points_without_photos(name, fixture_directory, tmp_path):
    expected = read_json(fixture_directory / "expected" / "projects.json")[name]
    (tmp_path / "project.json").write_bytes((fixture_directory / f"{name}.json").read_bytes())
    panorama = panoweave.Panorama.load(tmp_path / "project.json")
    assert list(panorama.size) == expected["size"]
    assert (panorama.projection, panorama.motion) == (expected["projection"], expected["motion"])
    assert len(panorama.photos) == len(expected["to_canvas"])
    for index, canvas_points in enumerate(expected["to_canvas"]):
        np.testing.assert_allclose(panorama.to_canvas(index, PHOTO_POINTS), canvas_points, atol=0.01)
        np.testing.assert_allclose(panorama.to_photo(index, canvas_points), PHOTO_POINTS, atol=0.05)


@pytest.mark.parametrize("name", PROJECT_NAMES)
def test_project_round_trip_preserves_document(name, fixture_directory):
    saved_path = fixture_directory / f"{name}-saved.json"
    assert panoweave.Panorama.load(fixture_directory / f"{name}.json").save(saved_path) == []
    assert_json_superset(read_json(saved_path), read_json(fixture_directory / f"{name}.json"))


def test_project_round_trip_preserves_keys_absent_from_fixtures(fixture_directory, tmp_path):
    project = read_json(fixture_directory / "row.json")
    profile = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
    project["photos"][0] |= {"white_balance": [2.0, 1.0, 1.5, 1.0], "converted_to": base64.b64encode(profile).decode()}
    project["photos"][1] |= {"path": None, "converted_to": ""}
    project["lenses"][0]["circle"] = 240.0
    project["inferred"] = [2]
    (tmp_path / "edited.json").write_text(json.dumps(project))
    panoweave.Panorama.load(tmp_path / "edited.json").save(tmp_path / "saved.json")
    assert_json_superset(read_json(tmp_path / "saved.json"), project)


@pytest.mark.parametrize("name", PROJECT_NAMES)
def test_project_renders_recorded_image(name, fixture_directory):
    image = panoweave.Panorama.load(fixture_directory / f"{name}.json").render()
    expected = cv2.imread(str(fixture_directory / "expected" / f"{name}.png"), cv2.IMREAD_UNCHANGED)
    expected = np.stack(np.vsplit(expected, 2)) if name == "planar" else expected[..., ::-1]
    assert (image.shape, image.dtype) == (expected.shape, expected.dtype)
    assert cv2.PSNR(image.ravel(), expected.ravel(), float(expected.max())) > 35


def test_hugin_file_maps_recorded_points(fixture_directory):
    expected = read_json(fixture_directory / "expected" / "projects.json")["hugin"]
    panorama = panoweave.Panorama.load(fixture_directory / "hugin.pto")
    actual = [panorama.to_canvas(index, PHOTO_POINTS) for index in range(3)]
    np.testing.assert_allclose(actual, expected["to_canvas"], atol=0.01)


@pytest.mark.parametrize("key", ["version", "options"])
def test_project_rejects_later_version_and_run_option(key, fixture_directory, tmp_path):
    project = read_json(fixture_directory / "row.json") | {key: {"version": 999, "options": {"force": True}}[key]}
    (tmp_path / "edited.json").write_text(json.dumps(project))
    with pytest.raises(panoweave.PanoweaveError):
        panoweave.Panorama.load(tmp_path / "edited.json")


@pytest.mark.parametrize("extra_keys", [{}, {"circle": 260.0}])
def test_alignment_uses_lens_file(extra_keys, fixture_directory, row_paths, tmp_path):
    lens = read_json(fixture_directory / "lens.json") | extra_keys
    (tmp_path / "lens.json").write_text(json.dumps(lens))
    panorama = panoweave.align(row_paths, lens=tmp_path / "lens.json").panoramas[0]
    panorama.save(tmp_path / "project.json")
    assert len(panorama.photos) == 3
    del lens["format"], lens["version"]
    assert_json_superset(read_json(tmp_path / "project.json")["lenses"], [lens])


def test_stitch_accepts_tuner_file(fixture_directory, row_paths):
    result = panoweave.align([*row_paths, fixture_directory / "unrelated.png"], tuner=fixture_directory / "tuner.json")
    assert [photo.path for photo in result.panoramas[0].photos] == row_paths
    assert result.panoramas[0].render().shape[1] == pytest.approx(635, rel=0.05)


@pytest.mark.parametrize(("output_index", "cell_count"), [(0, 3), (3, 8)])
def test_tuner_file_selects_mesh_size(output_index, cell_count, fixture_directory, row_paths, tmp_path):
    tuner = read_json(fixture_directory / "tuner.json")
    tuner["warping"]["outer"][-1][output_index] = -1e6  # the bias of the predicted loss for `cell_count`
    (tmp_path / "tuner.json").write_text(json.dumps(tuner))
    image = cv2.imread(str(row_paths[1]))
    x, y = np.meshgrid(np.arange(400, dtype=np.float32), np.arange(300, dtype=np.float32))
    displaced = cv2.remap(image, x + 2 * np.sin(y / 35), y, cv2.INTER_CUBIC)  # only a mesh can model this
    result = panoweave.align([image[:, :340], displaced[:, 60:]], tuner=tmp_path / "tuner.json", motion="similarity")
    result.panoramas[0].save(tmp_path / "project.json")
    meshes = [camera["mesh"] for camera in read_json(tmp_path / "project.json")["cameras"] if "mesh" in camera]
    assert {len(mesh[0]) - 2 for mesh in meshes} in ({cell_count}, {2 * cell_count})  # the solver may subdivide cells
