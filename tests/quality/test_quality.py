"""Tests of quality metrics, the HTML report and layer export, on photos with ground-truth cameras."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import tifffile
from markupsafe import escape
from msgspec.structs import replace

from panoweave import simulation as sim
from panoweave.errors import PanoweaveError
from panoweave.geometry.rotation import build_rotation
from panoweave.imaging.tiles import list_tile_boxes
from panoweave.inputs.decoders.registry import open_array
from panoweave.model.alignment import Alignment
from panoweave.model.matches import TiePoints
from panoweave.model.photo import ExcludedPhoto
from panoweave.options import Options
from panoweave.output.layers import check_layer_paths, write_layers
from panoweave.output.paths import is_panoweave_output
from panoweave.panorama import Panorama
from panoweave.pipeline.rendering import create_render_plan
from panoweave.quality.downsampler import TileDownsampler
from panoweave.quality.metrics import evaluate_quality
from panoweave.quality.report import ReportSection, write_report
from panoweave.render.scheduler import render_tiles

CAPTURES = sim.simulate_captures(sim.generate_row_angles(3), sim.create_pinhole_lens((640, 480)))


@pytest.fixture(scope="module")
def images():
    scene = sim.build_town_square()
    return [sim.render_photo(scene, capture) for capture in CAPTURES]


def make_alignment(images, last_pitch_error=0.0):
    cameras = [capture.camera for capture in CAPTURES]
    points = cameras[0].lens.sample_grid(8, margin_fraction=0.1)[:, 5:].reshape(-1, 2)
    tie_points = {
        (a, a + 1): TiePoints(points, cameras[a + 1].project_rays(cameras[a].unproject_points(points))) for a in (0, 1)
    }
    cameras[2] = cameras[2].transform_pose(build_rotation(0, last_pitch_error, 0))
    return Alignment([open_array(image, index) for index, image in enumerate(images)], cameras, "rotation", tie_points)


def score_alignment(alignment, executor, **options):
    plan = create_render_plan(Panorama(alignment, Options(**options)), executor)
    downsampler = TileDownsampler(plan)
    list(downsampler.wrap_renderer(partial(render_tiles, plan, executor=executor))(list_tile_boxes(plan.canvas.size)))
    return evaluate_quality(alignment, downsampler, executor)


def test_ground_truth_cameras_meet_quality_thresholds(images, executor):
    quality = score_alignment(make_alignment(images), executor)
    assert {(0, 1), (1, 2)} <= quality.pairs.keys() and not quality.weak_pairs
    overall = quality.panorama
    assert overall.tie_point_count == 48 and overall.p90_reprojection_error < 0.01
    assert overall.overlap_ssim > 0.95 and overall.overlap_psnr > 32 and overall.source_mse < 40
    assert overall.seam_step < 0.7 and overall.histogram_difference < 0.02


def test_misaligned_pair_is_flagged_as_weak(images, executor):
    quality = score_alignment(make_alignment(images, last_pitch_error=0.8), executor)
    aligned_pair, misaligned_pair = quality.pairs[0, 1], quality.pairs[1, 2]
    assert (1, 2) in quality.weak_pairs and (0, 1) not in quality.weak_pairs
    expected_error = CAPTURES[0].camera.lens.focal * np.radians(0.8)
    assert misaligned_pair.median_reprojection_error == pytest.approx(expected_error, rel=0.15)
    assert misaligned_pair.overlap_mse > 5 * aligned_pair.overlap_mse
    assert misaligned_pair.source_mse > 3 * aligned_pair.source_mse


def test_report_lists_weak_pairs_and_removes_directories_from_reasons(images, executor, tmp_path, monkeypatch):
    monkeypatch.setattr("panoweave.quality.report.MAX_ROW_COUNT", 2)
    alignment = make_alignment(images, last_pitch_error=0.8)
    quality = score_alignment(alignment, executor)
    section = ReportSection(None, create_render_plan(Panorama(alignment, Options()), executor), alignment, quality)
    paths = [tmp_path / "private" / f"{name}.jpg" for name in "abc"]
    excluded_photos = [ExcludedPhoto(str(path), f"<duplicate> of {paths[0]} {sys.executable}") for path in paths]
    write_report(tmp_path / "report.html", [section], excluded_photos, False, executor)
    report_html = (tmp_path / "report.html").read_text("utf-8")
    assert '<tr class="weak">' in report_html and 'class="edge weak"' in report_html
    assert f"<td>{quality.pairs[1, 2].median_reprojection_error:.2f} px" in report_html
    assert report_html.count("&lt;duplicate&gt; of a.jpg") == 2 and "1 more row omitted" in report_html
    assert "private" not in report_html and sys.executable not in report_html


def test_metrics_measure_known_brightness_difference(executor):
    alignment = make_alignment([np.full((480, 640), level, np.uint8) for level in (100, 120, 120)])
    pairs = score_alignment(alignment, executor, exposure="off", blend="none").pairs
    assert pairs[0, 1].overlap_mse == 400 and pairs[0, 1].overlap_psnr == 22.11
    assert pairs[0, 1].source_mse == pytest.approx(200, rel=0.1)  # the panorama equals one of the two photos
    assert pairs[0, 1].seam_step == pytest.approx(20, rel=0.15)
    assert (pairs[1, 2].overlap_mse, pairs[1, 2].overlap_ssim, pairs[1, 2].seam_step) == (0, 1, 0)
    assert score_alignment(alignment, executor, exposure="off").pairs[0, 1].seam_step < 5


def test_single_photo_has_no_pair_metrics(images, executor):
    alignment = make_alignment(images)
    alignment = replace(alignment, photos=alignment.photos[:1], cameras=alignment.cameras[:1], tie_points={})
    quality = score_alignment(alignment, executor)
    assert not quality.pairs and quality.panorama.overlap_mse is None


def test_layer_position_tags_match_canvas_offsets(images, executor, tmp_path):
    panorama = Panorama(make_alignment(images), Options(crop="none", blend="none"))
    output_directory = tmp_path / "layers"
    check_layer_paths(panorama.alignment, output_directory, [], force=False)
    write_layers(
        [create_render_plan(panorama, executor)], panorama.alignment, output_directory, panorama.options, executor
    )
    image, source_labels = panorama.render(), panorama.owners()
    for index, path in enumerate(sorted(output_directory.iterdir())):
        with tifffile.TiffFile(path) as file:
            tags, layer = file.pages[0].tags, file.asarray()
            left, top = (
                round(np.divide(*tags[f"{axis}Position"].value) * np.divide(*tags[f"{axis}Resolution"].value))
                for axis in "XY"
            )
        region = np.s_[top : top + layer.shape[0], left : left + layer.shape[1]]
        source_mask = source_labels[region] == index
        assert source_mask.sum() == (source_labels == index).sum() and layer[..., 3][source_mask].mean() > 254
        assert source_mask.sum() < 0.9 * np.count_nonzero(layer[..., 3])
        assert np.abs(layer[..., :3][source_mask] - image[region][source_mask].astype(int)).mean() < 0.5
    assert index == 2
    with pytest.raises(PanoweaveError, match="--force"):
        check_layer_paths(panorama.alignment, output_directory, [], force=False)


def test_cli_report_escapes_filenames_and_omits_paths(images, tmp_path):
    photo_directory, unsafe_name = tmp_path / "private", "a&b'.jpg" if sys.platform == "win32" else '<b id="x">&.jpg'
    photo_directory.mkdir()
    for name, image, capture in zip([unsafe_name, "2.jpg", "3.jpg"], images, CAPTURES, strict=True):
        sim.save_jpeg(photo_directory / name, image, capture)
    sim.save_jpeg(photo_directory / "unrelated.jpg", sim.generate_map_image((640, 480)))
    (photo_directory / "corrupt.jpg").write_text("not an image")
    arguments = ["stitch", photo_directory, "--json", "--report", tmp_path / "report.html", "--layers", "layers"]
    process = subprocess.run(
        [sys.executable, "-m", "panoweave", *arguments], cwd=tmp_path, capture_output=True, check=True
    )
    quality = json.loads(process.stdout)["panoramas"][0]["quality"]
    assert quality["tie_median_px"] < 0.5 and len(quality["pairs"]) >= 2
    report_html = (tmp_path / "report.html").read_text("utf-8")
    assert escape(unsafe_name) in report_html and unsafe_name not in report_html
    assert "unrelated.jpg" in report_html and "corrupt.jpg" in report_html
    assert not any(text in report_html for text in ["private", tmp_path.name, "<script", "http:", "https:"])
    assert is_panoweave_output(tmp_path / "report.html") and len(list((tmp_path / "layers").iterdir())) == 3
