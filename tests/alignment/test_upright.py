import cv2
import numpy as np
import pytest

from panoweave import simulation as sim
from panoweave.alignment.leveling.upright import apply_upright_correction
from panoweave.alignment.leveling.wave_correction import apply_wave_correction
from panoweave.geometry.camera import Camera
from panoweave.geometry.rotation import build_rotation
from panoweave.inputs.decoders.registry import open_array

LENS = sim.create_pinhole_lens((480, 360), 60)


def create_poles(xs, lean=0.0):
    """Return world segments, shape (n, 2, 3), of poles at different heights on a wall 10 m away."""
    return np.array([[(x - lean * y, y, 10) for y in (top, top + 3)] for x in xs for top in np.arange(-60, 8, 3.5)])


def level_views(segments, rotations, executor):
    """Return the wave-corrected and the upright `world_from_true_world` rotations for photos of `segments`."""
    cameras, photos = dict(enumerate(Camera(LENS, rotation) for rotation in rotations)), []
    for index, camera in cameras.items():
        image, points = np.full((360, 480), 200, np.uint8), camera.project_rays(segments)
        points = points[(np.abs(points) < 2000).all((1, 2))]
        cv2.polylines(image, list(np.rint(16 * points).astype(np.int32)), False, 40, 4, cv2.LINE_AA, 4)
        photos.append(open_array(image, index))
    leveled = apply_wave_correction(cameras, {})
    upright = apply_upright_correction(leveled, {}, photos, executor)
    return [result[0].world_from_camera @ rotations[0].T for result in (leveled, upright)]


def compute_tilt(rotation):
    return np.degrees(np.arccos(min(rotation[1, 1], 1)))


@pytest.mark.parametrize(("yaws", "pitch", "roll"), [((-12, 12), 14, -3), ((-30, 0, 30), 24, 5), ((-15, 15), -8, 20)])
def test_vertical_lines_correct_common_roll(yaws, pitch, roll, executor):
    rotations = [build_rotation(yaw, pitch, roll) for yaw in yaws]
    leveled, upright = level_views(create_poles(np.arange(-14, 14, 1.3)), rotations, executor)
    assert compute_tilt(leveled) > 2
    assert compute_tilt(upright) < 0.4


@pytest.mark.parametrize(
    "segments",
    [
        np.empty((0, 2, 3)),
        create_poles([1.0, 1.3], lean=0.12),
        np.random.default_rng(0).uniform((-9, -5, 10), (9, 5, 10), (200, 1, 3))
        + np.random.default_rng(1).normal(0, (0.8, 0.8, 0), (200, 2, 3)),
    ],
    ids=["blank", "leaning-pole", "random"],
)
def test_weak_evidence_keeps_wave_correction(segments, executor):
    leveled, upright = level_views(segments, [build_rotation(yaw) for yaw in (-15, 0, 15)], executor)
    assert np.array_equal(leveled, upright)


def test_view_of_tower_top_is_not_moved_toward_pole(executor):
    rotations = [build_rotation(pitch=25) @ build_rotation(yaw, 30) for yaw in (-20, 0, 20)]
    leveled, upright = level_views(create_poles(np.arange(-14, 14, 1.3)), rotations, executor)
    assert compute_tilt(leveled) > 15
    assert compute_tilt(upright) == pytest.approx(compute_tilt(leveled), abs=1)
