"""Tests of frame selection from a panning video."""

import struct

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from panoweave import simulation
from panoweave.inputs.unresolved import resolve_photos
from panoweave.inputs.video import MAX_KEYFRAME_DISTANCE, select_keyframes
from support.inputs import load_input_set, round_trip_records

WIDTH, HEIGHT = 320, 240


@pytest.fixture(scope="module")
def map_image():
    return simulation.generate_map_image((1100, HEIGHT))


def write_pan_video(path, map_image, x_offsets, codec="mp4v"):
    """Write a video of crops of `map_image` at `x_offsets`. All but every fourth frame are blurred."""
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*codec), 30, (WIDTH, HEIGHT))
    for frame_index, left in enumerate(x_offsets):
        frame = map_image[:, left : left + WIDTH, ::-1].copy()
        writer.write(cv2.blur(frame, (7, 1)) if frame_index % 4 else frame)
    writer.release()
    return path


@pytest.mark.parametrize(("name", "codec"), [("é pan.MP4", "mp4v"), ("pan.avi", "MJPG")])
def test_pan_video_yields_sharp_overlapping_frames(tmp_path, executor, map_image, name, codec):
    x_offsets = [0] * 20 + list(range(0, 780, 10)) + [780] * 20
    input_set = load_input_set(write_pan_video(tmp_path / name, map_image, x_offsets, codec))
    frame_indices = [photo.decode_settings.video_frame.frame_index for photo in input_set.photos]
    selected_offsets = np.take(x_offsets, frame_indices)
    assert selected_offsets[0] <= 10 and selected_offsets[-1] >= 760 and np.diff(selected_offsets).max() < 0.45 * WIDTH
    assert len(frame_indices) < 14 and not any(index % 4 for index in frame_indices)
    assert input_set.notes == [f"Selected {len(frame_indices)} of the 118 frames of {name}."]
    photos = resolve_photos(round_trip_records(input_set.photos, tmp_path, tmp_path), executor)
    for photo, left in zip(photos[::-1], selected_offsets[::-1], strict=True):
        assert cv2.absdiff(photo.read_raster().pixels, map_image[:, left : left + WIDTH]).mean() < 6


def test_truncated_static_and_invalid_videos_are_excluded(tmp_path, map_image):
    static_path = write_pan_video(tmp_path / "static.mp4", map_image, [0] * 10)
    (tmp_path / "cut.mp4").write_bytes(static_path.read_bytes()[:3000])
    (tmp_path / "text.mp4").write_text("not a video")
    truncated, static, invalid = load_input_set(*tmp_path.iterdir()).excluded_photos
    assert "damaged" in truncated.reason and "too small" in static.reason and "not a video" in invalid.reason


def compute_frame_error(photo, expected_frames):
    """Compare at low resolution, since some frames are blurred."""
    expected = expected_frames[photo.decode_settings.video_frame.frame_index]
    return cv2.absdiff(cv2.blur(photo.read_raster().pixels, (15, 15)), cv2.blur(expected, (15, 15))).mean()


@pytest.mark.parametrize("matrix", [(-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0), (0, 1, -1, 0)])
@pytest.mark.parametrize("pixel_width", [1, 2])
def test_frames_follow_display_matrix_and_pixel_aspect_ratio(tmp_path, executor, map_image, matrix, pixel_width):
    path, (a, b, c, d) = write_pan_video(tmp_path / "pan.mp4", map_image, range(0, 200, 10)), matrix
    data = bytearray(path.read_bytes())
    header_offset = data.index(b"tkhd")
    struct.pack_into(">2i4x2i", data, header_offset + 44, *(value << 16 for value in matrix))
    struct.pack_into(">i", data, header_offset + 80, WIDTH * pixel_width << 16)
    if b"pasp" in data:
        struct.pack_into(">2i", data, data.index(b"pasp") + 4, pixel_width, 1)
    path.write_bytes(data)
    frames = [cv2.resize(map_image[:, left : left + WIDTH], None, fx=pixel_width, fy=1) for left in range(0, 200, 10)]
    frames = [frame[::d, ::a] if a else frame.swapaxes(0, 1)[::b, ::c] for frame in frames]
    photos = load_input_set(path).photos
    for photo in (photos[0], *resolve_photos(round_trip_records(photos[-1:], tmp_path, tmp_path), executor)):
        assert compute_frame_error(photo, frames) < 6


@pytest.mark.parametrize(("name", "codec"), [("pan.avi", "MJPG"), ("pan.mkv", "mp4v")])
def test_truncated_video_is_reported_and_keeps_intact_frames(tmp_path, executor, map_image, name, codec):
    path = write_pan_video(tmp_path / name, map_image, range(0, 600, 10), codec)
    assert not load_input_set(path).excluded_photos
    path.write_bytes(path.read_bytes()[: int(0.7 * path.stat().st_size)])
    input_set = load_input_set(path)
    assert name in input_set.excluded_photos[0].photo and "truncated" in input_set.excluded_photos[0].reason
    frames = [map_image[:, left : left + WIDTH] for left in range(0, 600, 10)]
    assert compute_frame_error(input_set.photos[-1], frames) < 6


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.floats(-0.15, 0.15), st.floats(-0.15, 0.15), st.floats(0, 1)), min_size=1, max_size=80))
def test_selected_frames_overlap_for_any_trajectory(frames):
    positions, sharpness = np.cumsum(np.array(frames)[:, :2], 0), np.array(frames)[:, 2]
    selected = list(select_keyframes(positions, sharpness))
    assert (np.diff(selected) > 0).all()
    assert (np.linalg.norm(np.diff(positions[selected], axis=0), axis=1) <= MAX_KEYFRAME_DISTANCE).all()
    assert np.linalg.norm(positions[:, None] - positions[selected], axis=2).min(1).max() <= MAX_KEYFRAME_DISTANCE
