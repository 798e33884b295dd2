"""Tests of the repair of false matches, of photos without features, and of warnings."""

import json

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import panoweave
from panoweave import simulation as sim
from panoweave.alignment.overlap import is_in_view
from panoweave.cli.main import main
from panoweave.geometry.camera import Camera
from panoweave.geometry.rotation import build_rotation, compute_angle_between, compute_rotation_vectors, normalize_rays
from panoweave.inputs.decoders.registry import open_array
from panoweave.numerics.graph import find_bridges
from panoweave.registration.placement.direct_alignment import DirectAligner
from panoweave.registration.verification.holes import find_holes
from panoweave.registration.verification.overlaps import list_overlap_warnings, score_all_overlaps
from panoweave.simulation.repetition import generate_print, generate_wallpaper, render_plane
from support.panoramas import LENS, render_captures, save_photos


def align_crops(plane, offsets, width=400):
    rng = np.random.default_rng(0)
    crops = [plane[:, offset : offset + width] for offset in offsets]
    images = [(crop + rng.normal(0, 1, crop.shape)).clip(0, 255).astype(np.uint8) for crop in crops]
    return panoweave.align(images, jobs=1).panoramas[0]


def measure_offset(panorama):
    return -panorama.to_photo(1, panorama.to_canvas(0, [[350, 150]]))[0] + (350, 150)


@pytest.mark.parametrize(("period", "seed"), [(90, 0), (127, 1)])
def test_stains_select_the_true_repetition_of_a_pattern(period, seed):
    panorama = align_crops(generate_wallpaper((700, 300), period, 45, np.random.default_rng(seed)), [0, 280])
    assert measure_offset(panorama) == pytest.approx((280, 0), abs=1) and not panorama.warnings


def test_pattern_without_unique_detail_is_reported():
    (warning,) = align_crops(generate_wallpaper((700, 300), 110, 0, np.random.default_rng(2)), [0, 280]).warnings
    assert (warning.kind, warning.photos) == ("unverified", ("array 0", "array 1"))


def test_second_copy_of_a_poster_does_not_replace_the_true_overlap():
    rng = np.random.default_rng(3)
    plane = cv2.resize(generate_print((340, 150), rng), (680, 300))
    plane[30:270, 20:220] = plane[30:270, 450:650] = generate_print((200, 240), rng)
    panorama = align_crops(plane, [0, 280])
    assert measure_offset(panorama) == pytest.approx((280, 0), abs=1) and not panorama.warnings


@pytest.mark.parametrize(("seed", "blur_sigma"), [(1, 0.5), (4, 0.5), (0, 3)])
def test_near_copy_that_competes_with_a_narrow_overlap_is_not_accepted_silently(seed, blur_sigma):
    rng = np.random.default_rng(seed)
    plane = cv2.resize(generate_print((385, 150), rng), (770, 300))
    plane[:, 340:400] = plane[:, 70:130]
    plane[:, 400:670] = plane[:, 130:400]
    plane[20:120, 500:580] = generate_print((80, 100), rng)
    plane[:, 400:] = cv2.GaussianBlur(plane, (0, 0), blur_sigma)[:, 400:]
    panorama = align_crops(plane, [0, 370])
    assert panorama.warnings or measure_offset(panorama) == pytest.approx((370, 0), abs=5)


def test_poster_that_fills_a_false_overlap_is_not_accepted_silently():
    rng, lens = np.random.default_rng(6), sim.create_pinhole_lens((400, 300), 30)
    plane = cv2.resize(generate_print((200, 100), rng), (1000, 500))
    plane[:, 170:330] = plane[:, 670:830] = generate_print((160, 500), rng)
    images = [render_plane(plane, Camera(lens, build_rotation(yaw))) for yaw in (-8, 8)]
    (panorama,) = panoweave.align(images, jobs=1, motion="homography").panoramas
    assert panorama.warnings or measure_offset(panorama)[0] > 0


def test_object_shared_by_unrelated_photos_is_reported():
    rng = np.random.default_rng(5)
    plane = cv2.resize(generate_print((400, 150), rng), (800, 300))
    plane[:180, 400:600] = plane[:180, 200:400]
    (warning,) = align_crops(plane, [0, 400]).warnings
    assert (warning.kind, warning.photos) == ("misaligned", ("array 0", "array 1"))


def test_repeated_windows_do_not_join_opposite_views(tmp_path):
    paths = save_photos(tmp_path, sim.simulate_captures([(yaw, 0) for yaw in (0, 40, 180, 205)], LENS, noise=1))
    panoramas = panoweave.align(paths, jobs=1, tuner="off").panoramas
    assert sorted([photo.path for photo in panorama.photos] for panorama in panoramas) == [paths[:2], paths[2:]]


def test_overlap_without_a_link_is_verified(executor):
    captures = sim.simulate_captures([(0, 0), (30, 0), (150, 0)], LENS)
    photos = [open_array(image, index) for index, image in enumerate(render_captures(captures))]
    cameras = {0: captures[0].camera, 1: captures[1].camera, 2: Camera(LENS, build_rotation(65))}
    (warning,) = list_overlap_warnings(cameras, score_all_overlaps(photos, cameras, [(0, 1)], executor), {})
    assert (warning.kind, warning.photo_indices) == ("misaligned", (1, 2))
    assert compute_angle_between(np.array(warning.ray), build_rotation(47)[:, 2]) < np.radians(15)


@pytest.mark.parametrize("center_yaw", [0, 180])
def test_hole_is_found_only_where_photos_surround_it(center_yaw):
    angles = [(center_yaw + yaw, pitch) for yaw in (-48, 0, 48) for pitch in (-32, 0, 32)]
    cameras = {index: Camera(LENS, build_rotation(*angle)) for index, angle in enumerate(angles)}
    assert not find_holes(cameras, is_planar=False)
    (hole,) = find_holes({index: camera for index, camera in cameras.items() if index != 4}, is_planar=False)
    assert [index for index, camera in cameras.items() if is_in_view(camera, np.array(hole.ray))] == [4]
    assert not find_holes({index: camera for index, camera in cameras.items() if index not in (3, 4)}, is_planar=False)


def test_warning_is_in_summary_json_project_report_and_python_result(tmp_path, capsys):
    angles = [(yaw, pitch) for yaw in (-42, 0, 42) for pitch in (-36, -4, 28) if (yaw, pitch) != (0, -4)]
    paths = save_photos(tmp_path / "photos", sim.simulate_captures(angles, LENS, noise=1))
    project_path, report_path = tmp_path / "out.json", tmp_path / "out.html"
    assert main(["align", *map(str, paths), "-o", str(project_path), "--report", str(report_path), "--json"]) == 0
    output = capsys.readouterr()
    (record,), panorama = json.loads(output.out)["warnings"], panoweave.Panorama.load(project_path)
    assert record["kind"] == "hole" and set(record["photos"]) <= set(map(str, paths))
    assert list(panorama.warnings[0].position) == record["position"]
    assert panorama.owners()[tuple(record["position"][::-1])] == -1
    assert record["message"] in output.err and record["message"] in report_path.read_text(encoding="utf-8")
    with pytest.warns(panoweave.PanoweaveWarning, match="no photo covers"):
        panoweave.stitch(paths, width=100)


def test_clipped_exposure_follows_its_bracket():
    captures = sim.simulate_captures(sim.generate_row_angles(2), LENS, noise=1)
    images = render_captures([replace(capture, gain=(gain,) * 3) for capture in captures for gain in (1, 0.25, 3)])
    images[5][:] = 255
    result = panoweave.align(images, jobs=1)
    alignment = result.panoramas[0].alignment
    assert sorted(alignment.brackets) == [(1, 0, 2), (4, 3, 5)] and not result.left_out and not alignment.warnings
    assert compute_angle_between(alignment.cameras[5].optical_axis, alignment.cameras[3].optical_axis) < 1e-3


@pytest.mark.usefixtures("executor")
def test_direct_alignment_recovers_pose_from_a_gradient_despite_vignetting():
    rng, points = np.random.default_rng(0), np.indices(LENS.size, float).T
    falloff = 1 - 0.2 * ((points - LENS.principal_point) ** 2).sum(-1, keepdims=True) / LENS.radius**2
    angles = [(-35, 0), (-35, 25), (0, 0), (35, 0), (35, 25), (0, 30)]
    cameras, photos = [Camera(LENS, build_rotation(*angle)) for angle in angles], []
    for index, camera in enumerate(cameras):
        rays = normalize_rays(camera.unproject_points(points))
        glow = np.exp(4 * (rays @ build_rotation(20, 30)[:, 2:] - 1))
        sky = (130, 150, 190) + rays[..., 1:2] * (90, 70, 30) + glow * (90, 70, 30)
        photos.append(
            open_array((sky * falloff * rng.uniform(0.8, 1) + rng.normal(0, 1, sky.shape)).astype("u1"), index)
        )
    neighbors = dict(enumerate(cameras[:-1]))
    aligned = DirectAligner(photos, neighbors).align_camera(5, Camera(LENS, build_rotation(6, 25, 3)), neighbors)
    error = compute_rotation_vectors(aligned.camera_from_world @ cameras[5].world_from_camera)
    assert np.degrees(np.linalg.norm(error)) < 0.7


def test_bridges_are_the_edges_on_no_cycle():
    assert find_bridges([(0, 1), (1, 2), (0, 2), (2, 3), (3, 4), (4, 5), (3, 5), (5, 6)]) == {(2, 3), (5, 6)}
