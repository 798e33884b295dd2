"""The Python API as docs/reference describes it."""

import inspect
import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest
import tifffile

import panoweave
from panoweave.fill.filling import fill_array
from panoweave.options import Options

DEFAULT_OPTIONS = {
    **dict.fromkeys(["motion", "parallax", "detector", "estimator", "projection"], "auto"),
    **dict.fromkeys(["crop", "exposure", "blend", "depth"], "auto"),
    **dict.fromkeys(["points", "lens", "positions", "reference", "pitch", "scale", "width"]),
    **dict.fromkeys(["fill_model", "fill_prompt", "jobs", "cluster"]),
    "tuner": "on",
    "mask": (),
    "yaw": 0,
    "roll": 0,
    "interpolation": "cubic",
    "fill": "none",
    "quality": 92,
    "strip_metadata": False,
    "memory": "2G",
    "force": False,
}
PROJECTIONS = [
    "rectilinear",
    "cylindrical",
    "mercator",
    "equirectangular",
    "transverse",
    "transverse-mercator",
    "stereographic",
    "fisheye",
    "panini",
]
POINTS = np.array([[50.0, 60.0], [200.0, 150.0]])


@pytest.fixture(scope="module")
def row_arrays(row_paths):
    return [np.array(PIL.Image.open(path)) for path in row_paths]


def test_package_exports_released_names():
    error_names = {"PanoweaveError", "UsageError", "CancelledError", "PanoweaveWarning"}
    assert set(panoweave.__all__) >= {"stitch", "align", "rectify", "Panorama", "Job", *error_names}
    assert all(hasattr(panoweave, name) for name in panoweave.__all__)
    assert issubclass(panoweave.UsageError, panoweave.PanoweaveError)
    assert issubclass(panoweave.CancelledError, panoweave.PanoweaveError)
    assert issubclass(panoweave.PanoweaveWarning, Warning)
    assert re.match(r"\d+\.\d+\.\d+", panoweave.__version__)


@pytest.mark.parametrize(
    ("name", "positional_names", "keyword_names"),
    [
        ("stitch", ["photos"], ["job"]),
        ("align", ["photos"], ["job"]),
        ("rectify", ["photo", "corners"], ["job"]),
        ("Job", ["progress"], []),
        ("Panorama.load", ["path"], []),
        ("Panorama.write", ["self", "path"], ["job"]),
        ("Panorama.render", ["self", "box"], ["job"]),
        ("Panorama.owners", ["self"], ["job"]),
        ("Panorama.to_canvas", ["self", "index", "xy"], []),
        ("Panorama.to_photo", ["self", "index", "xy"], []),
        ("Panorama.changed", ["self"], []),
        ("Panorama.with_photos", ["self", "new"], ["job"]),
        ("Panorama.prepare", ["self"], ["job"]),
        ("Panorama.save", ["self", "path", "force"], []),
    ],
)
def test_signature_matches_documentation(name, positional_names, keyword_names):
    owner = panoweave.Panorama if "." in name else panoweave
    parameters = inspect.signature(getattr(owner, name.split(".")[-1])).parameters
    positional = [key for key, parameter in parameters.items() if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    assert positional[: len(positional_names)] == positional_names
    assert parameters.keys() >= set(keyword_names)


def test_options_have_released_fields_and_defaults():
    assert {name: getattr(Options(), name) for name in DEFAULT_OPTIONS} == DEFAULT_OPTIONS
    assert Options(**DEFAULT_OPTIONS) == Options()


def test_stitch_accepts_paths_directory_and_arrays(row_paths, row_arrays, capfd):
    image = panoweave.stitch([str(path) for path in row_paths])
    assert (image.dtype, image.shape[2]) == (np.uint8, 3)
    np.testing.assert_array_equal(panoweave.stitch(row_paths[0].parent), image)
    array_image = panoweave.stitch(row_arrays)
    assert array_image.shape == pytest.approx(image.shape, rel=0.1)
    assert array_image.mean(axis=(0, 1)) == pytest.approx(image.mean(axis=(0, 1)), abs=6)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("dtype", "gain"), [(np.uint8, 1), (np.uint16, 257), (np.float32, 1 / 255)])
def test_stitch_preserves_gray_array_type(dtype, gain, row_arrays):
    image = panoweave.stitch([array[..., 1].astype(dtype) * dtype(gain) for array in row_arrays[:2]])
    assert (image.ndim, image.dtype) == (2, dtype)


def test_align_reports_panoramas_and_excluded_photos(row_paths, fixture_directory):
    paths = [*reversed(row_paths), fixture_directory / "unrelated.png"]
    result = panoweave.align(paths, projection="cylindrical", tuner="off")
    [panorama], [excluded] = result.panoramas, result.left_out
    assert isinstance(panorama, panoweave.Panorama)
    assert [(photo.path, photo.size) for photo in panorama.photos] == [(path, (400, 300)) for path in row_paths]
    assert (panorama.projection, panorama.motion) == ("cylindrical", "rotation")
    assert excluded.photo == str(paths[-1])
    assert isinstance(excluded.reason, str) and excluded.reason
    assert list(result.notes) == list(panorama.notes) == []


def test_stitch_warns_about_excluded_photo(row_paths, tmp_path):
    (tmp_path / "truncated.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.warns(panoweave.PanoweaveWarning, match="truncated.jpg"):
        panoweave.stitch([*row_paths[:2], tmp_path / "truncated.jpg"])


def test_single_photo_raises_panoweave_error(row_paths):
    with pytest.raises(panoweave.PanoweaveError):
        panoweave.stitch(row_paths[:1])


@pytest.mark.parametrize(
    "options",
    [{"no_such_option": 1}, {"blend": "?"}, {"scale": 17}, {"quality": 0}, {"parallax": 33}, {"memory": "255M"}],
    ids=str,
)
def test_invalid_option_raises_usage_error(options, row_paths):
    with pytest.raises(panoweave.UsageError):
        panoweave.align(row_paths, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [("detector", value) for value in ("corners", "sift", "orb", "mops", "akaze")]
    + [("estimator", value) for value in ("ransac", "ces", "hough", "incremental", "hashing")]
    + [("motion", "rotation"), ("parallax", "off"), ("parallax", 0), ("parallax", 6), ("reference", "1.jpg")],
)
def test_alignment_option_registers_photos(name, value, row_paths, panorama):
    aligned = panoweave.align(row_paths[:2], **{name: value}).panoramas[0]
    actual, expected = (item.to_photo(1, item.to_canvas(0, [(300, 150)])) for item in (aligned, panorama))
    np.testing.assert_allclose(actual, expected, atol=3)


@pytest.mark.parametrize("motion", ["translation", "similarity", "affine", "homography"])
def test_planar_motion_recovers_translation(motion, row_arrays):
    panorama = panoweave.align([row_arrays[1][:, :280], row_arrays[1][:, 120:]], motion=motion).panoramas[0]
    assert panorama.motion == motion
    np.testing.assert_allclose(panorama.to_photo(1, panorama.to_canvas(0, [(200, 150)])), [(80, 150)], atol=0.5)


@pytest.mark.parametrize("suffix", [".csv", ".json"])
def test_control_points_join_unrelated_arrays(suffix, tmp_path):
    columns = ["photo_a", "x_a", "y_a", "photo_b", "x_b", "y_b"]
    rows = [["0", x + 100, y, "1", x, y] for x, y in [(5, 10), (50, 15), (55, 100), (10, 110)]]
    csv_text = "\n".join(",".join(map(str, reversed(row))) for row in [columns, *rows])
    json_text = json.dumps([dict(zip(columns, row, strict=True)) for row in rows])
    (path := tmp_path / f"points{suffix}").write_text(csv_text if suffix == ".csv" else json_text)
    arrays = list(np.random.default_rng(0).integers(0, 256, (2, 120, 160), np.uint8))
    panorama = panoweave.align(arrays, points=path, motion="translation").panoramas[0]
    np.testing.assert_allclose(panorama.to_photo(1, panorama.to_canvas(0, [(130, 60)])), [(30, 60)], atol=0.5)


def test_point_mappings_accept_documented_keywords(panorama):
    canvas_points = panorama.to_canvas(index=1, xy=POINTS)
    np.testing.assert_allclose(panorama.to_photo(index=1, xy=canvas_points), POINTS, atol=0.01)


def test_render_box_equals_crop_of_whole_image(panorama):
    image = panorama.render()
    assert image.shape[1::-1] == tuple(panorama.size)
    np.testing.assert_array_equal(panorama.render(box=(30, 20, 330, 120)), image[20:120, 30:330])


def test_render_rejects_array_larger_than_memory(panorama):
    with pytest.raises(panoweave.PanoweaveError):
        panorama.render(scale=16, depth="float", memory="256M")


def test_owners_returns_photo_indices(panorama):
    uncropped = panorama.changed(crop="none")
    labels = uncropped.owners()
    assert labels.shape[::-1] == tuple(uncropped.size)
    assert set(np.unique(labels)) == {-1, 0, 1, 2}


@pytest.mark.parametrize("projection", PROJECTIONS)
def test_changed_sets_projection_on_copy(projection, panorama):
    changed = panorama.changed(projection=projection, width=120)
    assert (changed.projection, changed.render().shape[1]) == (projection, 120)
    assert (panorama.projection, tuple(panorama.size)) == ("cylindrical", (635, 261))


@pytest.mark.parametrize(
    "options",
    [{"blend": value} for value in ("two-band", "feather", "none")]
    + [{"interpolation": value} for value in ("linear", "nearest")]
    + [{"exposure": "off"}, {"yaw": 10}, {"pitch": 20}, {"roll": 5}, {"crop": "none"}, {"scale": 0.5}],
    ids=str,
)
def test_render_option_changes_image(options, panorama):
    rectilinear = panorama.changed(projection="rectilinear")  # a cropped cylinder is invariant to yaw
    assert not np.array_equal(rectilinear.render(**options), rectilinear.render())


def test_default_equivalents_and_run_options_preserve_image(panorama):
    image = panorama.render(blend="multiband", crop="inside", depth="8", jobs=1, memory="256M", force=True)
    np.testing.assert_array_equal(image, panorama.render())


@pytest.mark.parametrize(("depth", "dtype"), [("8", np.uint8), (16, np.uint16), ("float", np.float32)])
def test_depth_sets_array_type(depth, dtype, panorama):
    assert panorama.render(depth=depth, width=100).dtype == dtype


def test_with_photos_accepts_documented_keyword(panorama, row_arrays):
    image, original = panorama.with_photos(new=[array // 2 for array in row_arrays]).render(), panorama.render()
    assert image.shape == original.shape
    assert image.mean() == pytest.approx(original.mean() / 2, rel=0.1)


def test_prepare_returns_rig_renderer(panorama, row_arrays):
    assert cv2.PSNR(panorama.prepare()(row_arrays), panorama.render()) > 35


def test_save_accepts_positional_force(panorama, tmp_path):
    (path := tmp_path / "project.json").write_text("existing")
    with pytest.raises(panoweave.PanoweaveError):
        panorama.save(path)
    assert panorama.save(path, True) == []
    assert panorama.save(path=path, force=True) == []
    assert panoweave.Panorama.load(path=path).size == panorama.size


def test_hugin_export_reports_unsupported_features(fixture_directory, tmp_path):
    notes = panoweave.Panorama.load(fixture_directory / "rotational.json").save(tmp_path / "project.pto")
    assert notes and all(isinstance(note, str) for note in notes)
    assert len(panoweave.Panorama.load(tmp_path / "project.pto").photos) == 6


def test_write_replaces_file_only_with_force(panorama, tmp_path):
    (path := tmp_path / "out.png").write_text("existing")
    with pytest.raises(panoweave.PanoweaveError):
        panorama.write(path)
    assert path.read_text() == "existing"
    panorama.write(path=path, force=True)
    np.testing.assert_array_equal(PIL.Image.open(path), panorama.render())


@pytest.mark.parametrize("suffix", ["jpg", "jpeg", "png", "webp", "avif"])
def test_write_selects_image_format_by_suffix(suffix, panorama, tmp_path):
    panorama.write(path := tmp_path / f"out.{suffix}", width=120, quality=80)
    with PIL.Image.open(path) as image:
        assert (image.format, image.width) == (suffix.replace("jpg", "jpeg").upper(), 120)


@pytest.mark.parametrize("suffix", ["tif", "tiff", "ptif", "btf", "ome.tif"])
def test_write_selects_tiff_layout_by_suffix(suffix, panorama, tmp_path):
    panorama.write(path := tmp_path / f"out.{suffix}", width=120)
    with tifffile.TiffFile(path) as tiff:
        assert (tiff.pages[0].imagewidth, tiff.pages[0].software) == (120, "panoweave")
        assert (tiff.pages[0].is_tiled, tiff.is_ome) == (suffix not in ("tif", "tiff"), suffix == "ome.tif")


@pytest.mark.parametrize(
    ("name", "directory_name"), [("a.dzi", "a_files"), ("a.cube.json", "a.cube_files"), ("a.html", "a_files")]
)
def test_write_creates_marked_tile_directory(name, directory_name, panorama, tmp_path):
    panorama.write(tmp_path / name, width=120)
    assert {path.name for path in tmp_path.iterdir()} == {name, directory_name}
    assert (tmp_path / directory_name / ".panoweave").exists()
    assert list((tmp_path / directory_name).rglob("*.jpg"))


@pytest.mark.parametrize("strip_metadata", [False, True])
def test_strip_metadata_keeps_software_tag(strip_metadata, panorama, tmp_path):
    panorama.write(tmp_path / "out.jpg", width=120, strip_metadata=strip_metadata)
    with PIL.Image.open(tmp_path / "out.jpg") as image:
        exif = image.getexif()
        assert exif[PIL.ExifTags.Base.Software] == "panoweave"
        assert (PIL.ExifTags.Base.DateTimeOriginal in exif.get_ifd(PIL.ExifTags.IFD.Exif)) != strip_metadata


def test_directory_input_skips_own_output(panorama, row_paths, tmp_path):
    directory = Path(shutil.copytree(row_paths[0].parent, tmp_path / "photos"))
    panorama.write(directory / "out.jpg")
    result = panoweave.align(directory)
    assert (len(result.panoramas[0].photos), list(result.left_out)) == (3, [])


def test_job_reports_released_stage_names(row_paths):
    calls = []
    job = panoweave.Job(progress=lambda stage, done, total: calls.append((stage, done, total)))
    image = panoweave.stitch(row_paths, job=job, parallax=4, fill="fast", width=120)
    expected = {"reading", "features", "matching", "alignment", "parallax", "framing", "colour", "seams", "rendering"}
    assert {f"{stage}" for stage, _, _ in calls} >= {*expected, "filling"}
    assert job.seconds.keys() >= {*expected, "filling"}
    assert all(0 <= done <= total for _, done, total in calls)
    assert image.any(axis=2).all()


def test_cancel_raises_and_leaves_no_file(panorama, tmp_path):
    job = panoweave.Job(lambda stage, done, total: stage == "rendering" and job.cancel())
    with pytest.raises(panoweave.CancelledError):
        panorama.write(tmp_path / "out.tif", job=job)
    assert not list(tmp_path.iterdir())


def test_rectify_extracts_rectangle(row_arrays):
    corners = [(99.5, 49.5), (299.5, 49.5), (299.5, 149.5), (99.5, 149.5)]
    image = panoweave.rectify(row_arrays[1], corners, width=200)
    assert cv2.PSNR(image, row_arrays[1][50:150, 100:300]) > 30


def test_fill_array_preserves_known_pixels(row_arrays):
    pixels, valid_mask = row_arrays[1][100:164, 100:196].copy(), np.ones((64, 96), bool)
    valid_mask[20:36, 30:46] = False
    pixels[~valid_mask] = 0
    filled = fill_array(pixels=pixels, known=valid_mask, options=Options(fill="fast"))
    assert list(inspect.signature(fill_array).parameters)[:4] == ["pixels", "known", "options", "canvas"]
    np.testing.assert_array_equal(filled[valid_mask], pixels[valid_mask])
    assert filled[~valid_mask].any(axis=1).all()
