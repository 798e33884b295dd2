import json
import shutil
import subprocess
import sys
import urllib.request
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from panoweave.cli.main import main
from panoweave.errors import CancelledError, PanoweaveError
from panoweave.geometry.lenses.division import Lens
from panoweave.interchange.lens_file import serialize_lens
from panoweave.runtime.job import Job
from panoweave.scene import orbit
from panoweave.scene.building import build_scene
from panoweave.scene.checkpoint import SceneCheckpoint
from panoweave.scene.field import rays
from panoweave.scene.field.networks import GridField, HashGrid, MlpField
from panoweave.scene.field.volume import VolumeRenderer
from panoweave.scene.picture import fit_picture
from panoweave.scene.reports import DEPTH_SCALE
from panoweave.simulation.tabletop import BALL_CENTER, BALL_RADIUS, generate_orbit_poses, render_tabletop

LENS = Lens((48, 36), 45)
CAMERA_POSES = generate_orbit_poses(24, np.random.default_rng(0))


@pytest.fixture(scope="module", autouse=True)
def reduced_workload():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GridField, "rays_per_task", 256)
        patch.setattr(GridField, "MAX_NODE_COUNT", 1 << 15)
        patch.setattr(orbit, "_DEGREES_PER_FRAME", 45)
        yield


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    directory, frames = tmp_path_factory.mktemp("photos"), []
    for index, pose in enumerate(CAMERA_POSES):
        supersampled = render_tabletop(Lens((144, 108), 3 * LENS.focal), pose)
        image = cv2.resize(supersampled, LENS.size, interpolation=cv2.INTER_AREA)
        cv2.imwrite(str(directory / f"{index}.png"), image[..., ::-1])
        frames.append({"file_path": f"{index}.png", "transform_matrix": (pose * (1, -1, -1, 1)).tolist()})
    (directory / "transforms.json").write_text(json.dumps({"fl_x": LENS.focal, "frames": frames}))
    (directory / "truncated.jpg").write_bytes(b"\xff\xd8\xff")
    return directory


@pytest.fixture(scope="module")
def trained_scene(photo_directory, tmp_path_factory):
    return build_scene(photo_directory, tmp_path_factory.mktemp("scene"), steps=300, jobs=1)


@pytest.mark.parametrize("dimension_count", [2, 3])
def test_hash_grid_interpolation_matches_grid_sample(dimension_count):
    hash_grid, generator = HashGrid(dimension_count, 5, 2, 1 << 10), torch.Generator().manual_seed(0)
    hash_grid.values.data.normal_(generator=generator)
    points = torch.rand(dimension_count, 50, generator=generator) * 2 - 1
    grid = points.T.reshape(*[1] * dimension_count, 50, dimension_count)
    expected = torch.nn.functional.grid_sample(
        hash_grid.values.view(1, 2, *[6] * dimension_count), grid, align_corners=True
    )
    assert torch.allclose(hash_grid(points), expected.view(2, 50), atol=1e-5)


def test_volume_renderer_occludes_samples_behind_opaque_surface():
    class OpaqueWallField(torch.nn.Module):
        def forward(self, points, directions, step):
            behind = points[0] > 0.25
            return torch.where(points[0] > 0, 12.0, -20.0), torch.stack([~behind, behind, behind]).float()

    rendered = VolumeRenderer(OpaqueWallField())(torch.tensor([[-1.0], [0], [0]]), torch.tensor([[1.0], [0], [0]]), 0)
    assert rendered.color[:, 0].tolist() == pytest.approx([1, 0, 0], abs=1e-4)
    assert 1 < rendered.depth < 1.12


@pytest.mark.parametrize(("field", "step_count", "min_psnr"), [("grid", 150, 30), ("mlp", 60, 20)])
def test_field_fits_2d_image(photo_directory, field, step_count, min_psnr):
    image = cv2.imread(str(photo_directory / "0.png"))
    assert cv2.PSNR(image, np.full_like(image, image.mean((0, 1)))) < 17
    assert cv2.PSNR(image, fit_picture(image, field, step_count, jobs=1)) > min_psnr


def test_held_out_views_have_accurate_color_and_depth(trained_scene, photo_directory):
    assert [view.photo.path.name for view in trained_scene.held_out_views] == ["0.png", "8.png", "16.png"]
    assert len(trained_scene.model.dataset.positions) == 21
    rendered = cv2.imread(str(trained_scene.directory.views_directory / "02-8.png"))
    assert trained_scene.view_psnrs[1] == pytest.approx(cv2.PSNR(rendered, cv2.imread(str(photo_directory / "8.png"))))
    assert trained_scene.psnr > 18
    distances = [np.linalg.norm(pose[:3, 3] - BALL_CENTER) for pose in CAMERA_POSES]
    depth_path = trained_scene.directory.views_directory / "02-8-depth16.png"
    depth = cv2.imread(str(depth_path), cv2.IMREAD_UNCHANGED) / DEPTH_SCALE
    assert depth[18, 24] * np.median(distances) == pytest.approx(distances[8] - BALL_RADIUS, abs=0.06)


def test_orbit_video_and_training_curve_are_written(trained_scene):
    video = cv2.VideoCapture(str(trained_scene.directory.orbit_path))
    frames = [video.read()[1] for _ in range(8)]
    assert frames[0].shape == (36, 48, 3) and cv2.PSNR(frames[0], frames[4]) < 20
    table = np.loadtxt(trained_scene.directory.csv_path, delimiter=",", skiprows=1)
    assert table[-1, 0] == 300 and table[-1, 2] > table[0, 2] + 3
    polyline = ElementTree.parse(trained_scene.directory.chart_path).find("{*}polyline")
    assert len(polyline.get("points").split()) == len(table)


def test_orbit_stays_within_camera_arc():
    azimuths = np.radians([150, 170, -170, -140])
    poses, order = orbit.compute_orbit_poses(np.stack([np.cos(azimuths), np.sin(azimuths), np.zeros(4)], 1))
    assert np.degrees(np.arctan2(poses[[0, -1], 1, 3], poses[[0, -1], 0, 3])) == pytest.approx([150, -140])
    assert poses[:, 0, 3].max() < 0 and order[-1] == 1


def test_resumed_training_matches_uninterrupted_for_any_thread_count(photo_directory, tmp_path):
    uninterrupted = build_scene(photo_directory, tmp_path / "uninterrupted", steps=6, jobs=1)
    build_scene(photo_directory, tmp_path / "resumed", steps=3, jobs=2)
    resumed = build_scene(photo_directory, tmp_path / "resumed", steps=3, jobs=3)
    assert resumed.start_step == 3
    assert all(map(torch.equal, uninterrupted.model.renderer.parameters(), resumed.model.renderer.parameters()))
    assert uninterrupted.directory.orbit_path.read_bytes() == resumed.directory.orbit_path.read_bytes()


def test_cancellation_saves_checkpoint(photo_directory, tmp_path):
    job = Job(lambda stage, done, total: job.cancel() if stage == "training" and done >= 30 else None)
    with pytest.raises(CancelledError):
        build_scene(photo_directory, tmp_path, steps=100, jobs=1, job=job)
    assert SceneCheckpoint.load(tmp_path / "checkpoint.pt").trainer_state["step"] == 31


def test_build_scene_rejects_mismatched_checkpoint_and_foreign_files(trained_scene, photo_directory, tmp_path):
    with pytest.raises(PanoweaveError, match=r"other photos.*--force"):
        build_scene(sorted(photo_directory.glob("1*.png")), trained_scene.directory.path, steps=1)
    with pytest.raises(PanoweaveError, match="the grid field"):
        build_scene(photo_directory, trained_scene.directory.path, steps=1, field="mlp")
    for name in ("orbit.mp4", "checkpoint.pt"):
        (tmp_path / name).write_text("user data")
        with pytest.raises(PanoweaveError, match=f"{name} exists"):
            build_scene(photo_directory, tmp_path, steps=1, force=True)
        assert (tmp_path / name).read_text() == "user data"


def test_scene_command_reports_existing_scene(trained_scene, photo_directory, tmp_path, capsys):
    scene_directory = shutil.copytree(trained_scene.directory.path, tmp_path / "moved")
    assert main(["scene", str(photo_directory), "-o", str(scene_directory), "--minutes", "0", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["psnr"] == round(trained_scene.psnr, 3) and result["steps"] == 300
    assert [item["photo"] for item in result["left_out"]] == [str(photo_directory / "truncated.jpg")]


def test_scene_command_with_given_poses_needs_no_pycolmap_or_viser(photo_directory, tmp_path):
    script = """
import sys
sys.modules["pycolmap"] = sys.modules["viser"] = None  # as if they were not installed
from panoweave.cli.main import main
from panoweave.scene import orbit
from panoweave.scene.field.networks import GridField
GridField.rays_per_task, orbit._DEGREES_PER_FRAME = 256, 45
sys.exit(main(sys.argv[1:]))
"""
    arguments = ["scene", photo_directory, "-o", tmp_path / "scene", "--steps", "1", "--json"]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["poses"] == "transforms.json"


@pytest.mark.parametrize("arguments", [["--minutes", "-1"], ["--minutes", "nan"], ["--minutes", "0"], ["--field", "x"]])
def test_usage_error_writes_no_files(photo_directory, tmp_path, arguments):
    assert main(["scene", str(photo_directory), "-o", str(tmp_path / "out"), *arguments]) == 2
    assert not list(tmp_path.iterdir())


def test_viewer_listens_on_loopback(trained_scene, capsys):
    pytest.importorskip("viser")
    from panoweave.scene.viewer import serve_scene

    with serve_scene(trained_scene, port=0) as url:
        assert url.startswith("http://127.0.0.1:")
        assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).status == 200
    assert capsys.readouterr().out == ""


def test_mlp_field_trains_and_resumes_with_markers_and_lens_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(MlpField, "WIDTH", 16)
    monkeypatch.setattr(rays, "MAX_SIDE_LENGTH", 40)
    monkeypatch.setattr(orbit, "_BATCHES_PER_FRAME", 4)
    lens = Lens((320, 240), 260, (-0.05, 0, 0))
    (tmp_path / "lens.json").write_bytes(serialize_lens(lens))
    for index, pose in enumerate(CAMERA_POSES[::4]):
        cv2.imwrite(str(tmp_path / f"{index}.png"), render_tabletop(lens, pose))
    arguments = ["scene", str(tmp_path), "-o", str(tmp_path / "out"), "--lens", str(tmp_path / "lens.json"), "--json"]
    for extra_arguments, expected_steps in ((["--field", "mlp"], 1), ([], 2)):
        assert main([*arguments, "--steps", "1", *extra_arguments]) == 0
        result = json.loads(capsys.readouterr().out)
        assert (result["poses"], result["steps"], len(result["photos"])) == ("markers", expected_steps, 6)
