"""Tests of motion model selection on simulated photos."""

from functools import cache
from itertools import pairwise

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import panoweave
from panoweave import simulation as sim
from panoweave.alignment.camera_path import is_sideways_motion
from panoweave.alignment.fitting import fit_cameras
from panoweave.alignment.intrinsics import build_planar_priors
from panoweave.geometry.camera import Camera
from panoweave.geometry.rotation import build_rotation
from panoweave.geometry.transforms import fit_planar_transform, is_inside_image, transform_points
from panoweave.inputs.decoders.registry import open_array
from panoweave.matching.gps_pairs import select_gps_pairs
from panoweave.model.matches import PairMatch, TiePoints
from panoweave.model.photo import CaptureMetadata

LENS = sim.create_pinhole_lens((400, 300))
GRID = LENS.sample_grid(8).reshape(-1, 2)
get_scene = cache(sim.build_town_square)
get_map_image = cache(sim.generate_map_image)


def compute_plane_from_photo(center, angles, distance=400):
    """Return the homography of a camera with the yaw, pitch and roll `angles` that looks at `center` on a plane."""
    rotation = build_rotation(*angles)
    x, y, z = np.append(center, 0) - distance * rotation[:, 2]
    intrinsics = np.array([[LENS.focal, 0, 199.5], [0, LENS.focal, 149.5], [0, 0, 1]])
    return np.array([[-z, 0, x], [0, -z, y], [0, 0, 1]]) @ rotation @ np.linalg.inv(intrinsics)


def photograph_plane(directory, homographies, times=None):
    for index, homography in enumerate(homographies):
        image = cv2.warpPerspective(get_map_image(), homography, LENS.size, flags=cv2.WARP_INVERSE_MAP | 1)
        capture = sim.SimulatedCapture(Camera(LENS, np.eye(3)))
        sim.save_jpeg(directory / f"{index:02}.jpg", image, capture, elapsed_seconds=times[index] if times else index)


def measure_plane_error(panorama, homographies):
    """Return the largest residual of a similarity from the plane to the canvas, relative to the photos' extent."""
    plane_points = np.concatenate([transform_points(homography, GRID) for homography in homographies])
    canvas_points = np.concatenate([panorama.to_canvas(index, GRID) for index in range(len(homographies))])
    fitted_points = transform_points(fit_planar_transform("similarity", canvas_points, plane_points), canvas_points)
    return np.linalg.norm(fitted_points - plane_points, axis=1).max() / np.ptp(plane_points, axis=0).max()


@pytest.mark.parametrize(
    "views",
    [
        [((800, 500), (8, 25, 3)), ((800, 680), (-10, 12, -4))],
        [((600, 600), (0, 25, 0)), ((780, 600), (0, 25, 0)), ((960, 600), (0, 25, 0))],
        [((800 + 25 * index, 600), (angle, 10, 0)) for index, angle in enumerate(range(-30, 31, 12))],
    ],
    ids=["two-views", "parallel-views", "converging-views"],
)
def test_oblique_photos_show_plane_head_on(tmp_path, views):
    homographies = [compute_plane_from_photo(*view) for view in views]
    photograph_plane(tmp_path, homographies)
    (panorama,) = panoweave.align(tmp_path).panoramas
    assert len(panorama.photos) == len(views) and measure_plane_error(panorama, homographies) < 0.01


def test_survey_is_one_mosaic_across_passes(tmp_path):
    rng = np.random.default_rng(1)
    centers = [(x, y) for y in (580, 620) for x in range(400, 1200, 190)]
    homographies = [compute_plane_from_photo(center, rng.normal(0, 4, 3)) for center in centers]
    photograph_plane(tmp_path, homographies, times=[3 * index + 600 * (index >= 5) for index in range(10)])
    (panorama,) = panoweave.align(tmp_path).panoramas
    assert len(panorama.photos) == 10 and measure_plane_error(panorama, homographies) < 0.005


def test_sideways_motion_gives_strip_aligned_on_dominant_layer():
    wall, panels, frames = get_map_image()[200:500], sim.generate_map_image(seed=1)[:300], []
    for index in range(6):
        frames.append(wall[:, 70 * index : 70 * index + 400].copy())
        frames[-1][210:] = panels[210:, 105 * index : 105 * index + 400]
    (panorama,) = panoweave.align(frames, parallax="off").panoramas
    for index in range(6):
        assert panorama.to_canvas(index, GRID) - panorama.to_canvas(0, GRID) == pytest.approx(
            np.tile([70 * index, 0], (len(GRID), 1)), abs=1.5
        )


def test_tripod_bracket_keeps_its_frame():
    camera = Camera(LENS, build_rotation(pitch=5))
    captures = [sim.SimulatedCapture(camera, gain=(gain,) * 3, noise=2, seed=round(4 * gain)) for gain in (0.25, 1, 3)]
    (panorama,) = panoweave.align([sim.render_photo(get_scene(), capture) for capture in captures]).panoramas
    assert panorama.size == LENS.size and panorama.alignment.brackets
    assert all(panorama.to_canvas(index, GRID) == pytest.approx(GRID, abs=1e-6) for index in range(3))


def test_reference_stays_unwarped_in_wide_panorama():
    captures = sim.simulate_captures([(-42, 0), (0, 0), (42, 0)], LENS)
    (panorama,) = panoweave.align([sim.render_photo(get_scene(), item) for item in captures], reference=1).panoramas
    assert len(panorama.photos) == 3 and np.ptp(panorama.to_canvas(1, GRID) - GRID, axis=0).max() < 0.01


def test_file_names_do_not_affect_alignment(tmp_path):
    captures = [
        sim.SimulatedCapture(Camera(LENS, build_rotation(yaw, 5)), position=(yaw / 40, 0, 0)) for yaw in (0, 25)
    ]
    mappings = []
    for names in ("ab", "ba"):
        (tmp_path / names).mkdir()
        for name, capture in zip(names, captures, strict=True):
            sim.save_jpeg(tmp_path / names / f"{name}.jpg", sim.render_photo(get_scene(), capture))
        (panorama,) = panoweave.align(tmp_path / names).panoramas
        mappings.append(panorama.to_canvas(names.index("a"), GRID))
    assert mappings[0] == pytest.approx(mappings[1], abs=0.01)


def test_gps_positions_propose_pairs_across_passes():
    def make_photos(spacing_meters):
        meters = [(row * 1.2 * spacing_meters, column * spacing_meters) for row in (0, 1) for column in range(12)]
        photo = open_array(np.zeros((32, 32), np.uint8), 0)
        positions = [(60 + north / 111_195, (359.999 + east / 55_597) % 360 - 180) for north, east in meters]
        return [replace(photo, capture=CaptureMetadata(gps_position=position)) for position in positions]

    pairs = select_gps_pairs(make_photos(30), range(24))
    assert {(column, column + 12) for column in range(12)} | {(i, i + 1) for i in range(11)} <= set(pairs)
    assert all(abs(a % 12 - b % 12) <= 4 for a, b in pairs)
    assert not select_gps_pairs(make_photos(0.5), range(24))


@pytest.mark.parametrize(("step_meters", "step_degrees", "expected"), [(2, 0, True), (2, -7, False), (0, 4, False)])
def test_sideways_motion_requires_constant_heading(step_meters, step_degrees, expected):
    world_points = np.random.default_rng(0).uniform((-15, -8, 15), (20, 8, 60), (400, 3))
    points = [
        Camera(LENS, build_rotation(step_degrees * index)).project_rays(world_points - (step_meters * index, 0, 0))
        for index in range(8)
    ]
    matches = {}
    for a, b in pairwise(range(8)):
        visible = is_inside_image(points[a], LENS.size) & is_inside_image(points[b], LENS.size)
        matches[a, b] = PairMatch(TiePoints(points[a][visible], points[b][visible]), 1.0)
    photos = [open_array(np.zeros((300, 400), np.uint8), index) for index in range(8)]
    fit = fit_cameras("translation", build_planar_priors(photos, range(8), allow_distortion=False), matches)
    assert is_sideways_motion(fit, LENS.focal) == expected


def test_handheld_bracket_has_no_empty_margin():
    shifts_and_gains = [(0, 0.4), (5, 0.7), (9, 1.0)]
    images = [
        cv2.convertScaleAbs(get_map_image()[shift:, shift:][:300, :400], alpha=gain) for shift, gain in shifts_and_gains
    ]
    (panorama,) = panoweave.align(images).panoramas
    assert panorama.size == pytest.approx((400, 300), abs=10) and (panorama.owners() >= 0).all()
