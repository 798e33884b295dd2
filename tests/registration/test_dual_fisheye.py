"""Tests of the registration of 360° cameras."""

import cv2
import numpy as np
import pytest

import panoweave
from panoweave.geometry.rotation import build_rotation
from support.fisheye import SIDE, compute_true_rays, render_circle, render_dual_fisheye_frame


def measure_ring_error(panorama, poses, fov=195, radius=235):
    """Return the largest angle in degrees between the true rays of points that the panorama maps together."""
    angles = np.linspace(0, 2 * np.pi, 24)
    points = (SIDE - 1) / 2 + radius * 180 / fov * np.column_stack([np.cos(angles), np.sin(angles)])
    transferred = panorama.to_photo(1, panorama.to_canvas(0, points))
    rays = [compute_true_rays(xy, pose, fov, radius) for xy, pose in zip((points, transferred), poses, strict=True)]
    return np.degrees(np.linalg.norm(rays[0] - rays[1], axis=1).max())


@pytest.mark.parametrize(
    ("fov", "radius", "angles"),
    [(195, 235, (181.5, -1, 0.5)), (188, 238, (179, 0.5, -2)), (210, 228, (180, 2.5, 180)), (200, 252, (182, 1, 1))],
)
def test_side_by_side_frame_gives_full_sphere(fov, radius, angles):
    poses = np.eye(3), build_rotation(*angles)
    result = panoweave.align(np.hstack([render_circle(pose, 0, fov, radius) for pose in poses]))
    (panorama,) = result.panoramas
    assert panorama.projection == "equirectangular" and panorama.size[0] == 2 * panorama.size[1]
    assert (panorama.owners() >= 0).all() and panorama.warnings == []
    assert measure_ring_error(panorama, poses, fov, radius) < 0.25


def test_two_files_give_full_sphere():
    poses = np.eye(3), build_rotation(178.5, 1, 0)
    (panorama,) = panoweave.align([render_circle(pose) for pose in poses]).panoramas
    poses = [poses[photo.input_index] for photo in panorama.photos]
    assert panorama.size[0] == 2 * panorama.size[1] and measure_ring_error(panorama, poses) < 0.25


def test_directory_shares_calibration_and_projects_reload(tmp_path):
    poses = np.eye(3), build_rotation(181, 1, 0)
    for seed in (0, 1):
        cv2.imwrite(tmp_path / f"frame{seed}.png", np.hstack([render_circle(pose, seed) for pose in poses]))
    textureless_circle = np.where(render_circle(poses[0]).any(-1, keepdims=True), np.uint8([90] * 3), 0)
    cv2.imwrite(tmp_path / "frame2.png", np.hstack([textureless_circle] * 2))
    panoramas = panoweave.align(tmp_path).panoramas
    assert [panorama.photos[0].path.name for panorama in panoramas] == ["frame0.png", "frame1.png", "frame2.png"]
    assert measure_ring_error(panoramas[2], poses) < 0.25
    panoramas[1].save(tmp_path / "p.json")
    assert np.array_equal(panoweave.Panorama.load(tmp_path / "p.json").render(), panoramas[1].render())
    assert panoramas[1].with_photos([tmp_path / "frame0.png"]).render().shape == panoramas[1].render().shape


def test_textureless_frame_warns():
    circle = np.where(render_circle(np.eye(3)).any(-1), np.uint8(90), 0)
    assert [item.kind for item in panoweave.align(np.hstack([circle] * 2)).panoramas[0].warnings] == ["unverified"]


@pytest.mark.parametrize("roll", [90, -90])
def test_sideways_circles_are_leveled(roll):
    poses = build_rotation(roll=roll), build_rotation(180, 0, -roll)
    frame = np.pad(np.hstack([render_circle(pose) for pose in poses]), ((0, 60), (0, 0), (0, 0)))
    upper, lower = np.array_split(panoweave.stitch(frame), 2)
    assert upper.mean() > lower.mean() + 20


def test_separate_lens_images_keep_their_input_order():
    images = np.hsplit(render_dual_fisheye_frame(), 2)
    for frames in (images, images[::-1]):
        (panorama,) = panoweave.align(frames, parallax="off", width=400).panoramas
        assert np.abs(panorama.prepare()(frames).astype(int) - panorama.render()).mean() < 2


def test_hugin_project_is_rejected(tmp_path):
    (panorama,) = panoweave.align(render_dual_fisheye_frame(), parallax="off").panoramas
    with pytest.raises(panoweave.PanoweaveError, match="part of a file"):
        panorama.save(tmp_path / "sphere.pto")
