import json
import shutil
import threading

import numpy as np
import pytest

import panoweave
from panoweave import simulation as sim
from support.panoramas import LENS, render_captures, save_photos

CAPTURES = sim.simulate_captures(sim.generate_row_angles(4), LENS, angle_jitter=1, exposure_jitter=0.3, noise=1)


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    return save_photos(tmp_path_factory.mktemp("api") / "photos", CAPTURES)[0].parent


@pytest.fixture
def project(photo_directory, tmp_path):
    shutil.copytree(photo_directory, tmp_path / "here" / "photos")
    panorama = panoweave.align(tmp_path / "here" / "photos", parallax=4, scale=0.5).panoramas[0]
    panorama.save(tmp_path / "here" / "p.json")
    return panorama, tmp_path / "here" / "p.json"


def test_stitch_is_order_independent_and_silent(capfd):
    images = render_captures(CAPTURES)
    stitched_image = panoweave.stitch(images)
    assert stitched_image.shape[1] > 800
    assert np.array_equal(stitched_image, panoweave.stitch([images[index] for index in (2, 0, 3, 1)], jobs=1))
    assert capfd.readouterr() == ("", "")


def test_point_transfer_via_canvas_matches_ground_truth(photo_directory):
    panorama = panoweave.align(photo_directory).panoramas[0]
    assert [photo.path.name for photo in panorama.photos] == [f"photo{n}.jpg" for n in (1, 2, 3, 4)]
    points = np.array([[300.0, 100], [380, 250]])
    expected = CAPTURES[2].camera.project_rays(CAPTURES[1].camera.unproject_points(points))
    assert panorama.to_photo(2, panorama.to_canvas(1, points)) == pytest.approx(expected, abs=0.2)
    assert np.isnan(panorama.to_photo(0, panorama.to_canvas(3, points[1:]))).all()


def test_stitch_warns_about_excluded_photo():
    with pytest.warns(panoweave.PanoweaveWarning, match="array 4 was excluded"):
        panoweave.stitch([*render_captures(CAPTURES), sim.generate_map_image((400, 300))])


def test_relocated_project_renders_identical_image(project, tmp_path):
    panorama, path = project
    expected = panorama.render()
    assert str(tmp_path) not in path.read_text()
    path.parent.rename(tmp_path / "there")
    assert np.array_equal(panoweave.Panorama.load(tmp_path / "there" / "p.json").render(), expected)


def test_project_maps_points_without_photo_files(project):
    panorama, path = project
    shutil.rmtree(path.parent / "photos")
    loaded = panoweave.Panorama.load(path)
    assert np.array_equal(loaded.to_canvas(2, [[5, 7]]), panorama.to_canvas(2, [[5, 7]]))
    with pytest.raises(panoweave.PanoweaveError, match=r"photo1\.jpg is missing"):
        loaded.render()


def test_render_rejects_photo_modified_after_alignment(project):
    _, path = project
    shutil.copy(path.parent / "photos/photo1.jpg", path.parent / "photos/photo2.jpg")
    with pytest.raises(panoweave.PanoweaveError, match=r"photo2\.jpg has changed"):
        panoweave.Panorama.load(path).render()


@pytest.mark.parametrize(
    ("corrupt_fields", "message"),
    [
        (lambda p: p.update(version=99), "later panoweave"),
        (lambda p: p.update(format="other"), "not a panoweave project"),
        (lambda p: p["cameras"].pop(), "cameras do not match"),
        (lambda p: p["cameras"][0].update(world_from_camera=[[0] * 3] * 3), "singular"),
        (lambda p: p["cameras"][0].update(mesh=[[[0, 0]]]), "mesh"),
        (lambda p: p["cameras"][0].update(lens=7), "damaged"),
        (lambda p: p["links"][0].update(photos=[0, 40]), "does not list"),
        (lambda p: p["canvas"].update(size=[0, 5]), "canvas is empty"),
        (lambda p: p["options"].update(blend="soft"), "blend cannot be"),
        (lambda p: p["options"].update(force=True), "'force' is not an option that a project holds"),
        (lambda p: p["options"].update(cluster="local"), "'cluster' is not an option"),
        (lambda p: p["lenses"][0].update(circle=-5), "impossible"),
        (lambda p: p["lenses"][0].update(focal=1e30), "impossible"),
        (lambda p: p["photos"][0].update(position=77), "position"),
        (lambda p: p.pop("photos"), "missing required field"),
    ],
)
def test_load_reports_cause_of_corrupt_project(project, corrupt_fields, message):
    _, path = project
    fields = json.loads(path.read_text())
    corrupt_fields(fields)
    path.write_text(json.dumps(fields))
    with pytest.raises(panoweave.PanoweaveError, match=message):
        panoweave.Panorama.load(path)


def test_load_accepts_bom_and_crlf(project):
    panorama, path = project
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert panoweave.Panorama.load(path).canvas == panorama.canvas


def test_with_photos_reuses_alignment_with_or_without_excluded_photos():
    images = [sim.generate_map_image((400, 300)), *render_captures(CAPTURES)]
    panorama = panoweave.align(images, exposure="off").panoramas[0]
    inverted_images = [255 - image for image in images]
    for replacements in (inverted_images, inverted_images[1:]):
        assert np.abs(panorama.with_photos(replacements).render() - (255.0 - panorama.render())).mean() < 1
    with pytest.raises(panoweave.PanoweaveError, match="4 photos, but 3 new"):
        panorama.with_photos(inverted_images[:3])
    with pytest.raises(panoweave.PanoweaveError, match="is 400 × 200, but"):
        panorama.with_photos([image[:200] for image in inverted_images])


def test_write_and_save_require_force_to_overwrite(photo_directory, tmp_path):
    panorama = panoweave.align(photo_directory).panoramas[0]
    for write_file, path in ((panorama.write, tmp_path / "p.jpg"), (panorama.save, tmp_path / "p.json")):
        path.write_text("mine")
        with pytest.raises(panoweave.PanoweaveError, match="exists already"):
            write_file(path)
        write_file(path, force=True)
        assert path.stat().st_size > 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"projektion": "panini"}, "Did you mean 'projection'"),
        ({"blend": "soft"}, "Choose from auto, multiband"),
        ({"scale": 1, "width": 100}, "not both"),
        ({"scale": float("nan")}, "scale cannot be"),
        ({"tuner": np.zeros((9, 9))}, "tuner cannot be an array. Give text or a path"),
        ({"memory": "lots"}, "such as 800M"),
    ],
)
def test_invalid_option_raises_usage_error(photo_directory, options, message):
    with pytest.raises(panoweave.UsageError, match=message):
        panoweave.align(photo_directory, **options)


def test_job_reports_progress_and_cancels_from_another_thread(photo_directory, tmp_path):
    def cancel_during_rendering(stage, done, total):
        if stage == "rendering" and done:
            cancel_thread = threading.Thread(target=job.cancel)
            cancel_thread.start()
            cancel_thread.join()

    job = panoweave.Job(cancel_during_rendering)
    with pytest.raises(panoweave.CancelledError):
        panoweave.align(photo_directory, job=job).panoramas[0].write(tmp_path / "p.jpg", job=job, scale=2)
    assert not list(tmp_path.iterdir())
    assert job.seconds["features"] > 0
