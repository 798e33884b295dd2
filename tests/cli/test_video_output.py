"""Tests of panoramic video from the videos of a rig."""

import json

import numpy as np
import pytest

from panoweave import simulation as sim
from panoweave.cli.main import main
from support.fisheye import render_dual_fisheye_frame
from support.panoramas import LENS, render_captures

av = pytest.importorskip("av")

FRAME_RATE, SAMPLE_RATE = 10, 16_000
SOUND = np.random.default_rng(0).normal(0, 0.1, 4 * SAMPLE_RATE).astype(np.float32)


def write_test_video(path, frames, sound=None, audio_codec="aac"):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"crf": "12", "preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if sound is not None:
            audio_stream = container.add_stream(audio_codec, SAMPLE_RATE, layout="mono")
            audio = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
            audio.sample_rate, audio.pts = SAMPLE_RATE, 0
            container.mux(audio_stream.encode(audio) + audio_stream.encode())
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def read_test_video(path):
    with av.open(str(path)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.fixture(scope="module")
def views():
    return render_captures(sim.simulate_captures(sim.generate_row_angles(2), LENS))


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda text: (main([*text.split(), "--json"]), json.loads(capsys.readouterr().out))


@pytest.mark.parametrize("audio_codec", ["aac", "pcm_s16le"])
def test_rig_is_synchronized_by_sound(views, run_command, audio_codec):
    """The scene is dark for one frame at 1.5 s. The second camera starts 0.7 s late."""
    from panoweave.inputs.streams.synchronization import estimate_offset, read_soundtrack

    for name, view, start in (("a.mov", views[0], 0), ("b.mov", views[1], 7)):
        frames = [view // 4 if index == 15 else view for index in range(start, 20)]
        write_test_video(name, frames, SOUND[start * 1600 : 20 * 1600], audio_codec)
    status, result = run_command("stitch a.mov b.mov -o out.mp4 --project rig.json")
    assert status == 0 and result["panoramas"][0]["photos"] == ["a.mov", "b.mov"]
    assert result["panoramas"][0]["sync_offsets"] == pytest.approx([0.7, 0], abs=0.002)
    frames = read_test_video("out.mp4")
    for edge in (frames[:, :, :100], frames[:, :, -100:]):
        assert len(edge) == 13 and edge.mean((1, 2, 3)).argmin() == 8
    assert estimate_offset(read_soundtrack("out.mp4"), read_soundtrack("a.mov")) == pytest.approx(0.7, abs=0.005)
    assert run_command("render rig.json --photos a.mov b.mov --sync-offsets 0.7,0 -o again.mp4")[0] == 0
    assert np.abs(read_test_video("again.mp4").astype(int) - frames).mean() < 1


def test_gains_follow_exposure_drift(views, run_command):
    write_test_video("a.mp4", [(views[0] * 0.8).astype(np.uint8)] * 12)
    write_test_video("b.mp4", [(views[1] * gain).astype(np.uint8) for gain in np.linspace(0.95, 0.6, 12)])
    assert run_command("stitch a.mp4 b.mp4 -o out.mp4")[0] == 0
    frames = read_test_video("out.mp4")
    ratios = frames[:, :, :100].mean((1, 2, 3)) / frames[:, :, -100:].mean((1, 2, 3))
    assert np.ptp(ratios) / ratios.mean() < 0.04


def test_file_created_during_encoding_is_kept(views, run_command, monkeypatch, tmp_path):
    from panoweave.pipeline.workflows import video

    def create_file_and_encode(*arguments, encode_video=video.encode_video):
        (tmp_path / "out.mp4").write_bytes(b"other")
        return encode_video(*arguments)

    monkeypatch.setattr(video, "encode_video", create_file_and_encode)
    for name, view in zip(("a.mp4", "b.mp4"), views, strict=True):
        write_test_video(name, [view] * 3)
    assert run_command("stitch a.mp4 b.mp4 -o out.mp4")[0] == 1
    assert (tmp_path / "out.mp4").read_bytes() == b"other"


def test_unrelated_sound_is_refused(views, run_command):
    write_test_video("a.mp4", [views[0]] * 10, SOUND[:16_000])
    write_test_video("b.mp4", [views[1]] * 10, SOUND[-16_000:])
    status, result = run_command("stitch a.mp4 b.mp4 -o out.mp4")
    assert status == 1 and "--sync-offsets" in result["error"]


def test_dual_fisheye_video_has_spherical_metadata(run_command):
    write_test_video("in.mp4", [render_dual_fisheye_frame()] * 3)
    assert run_command("stitch in.mp4 -o out.mp4")[0] == 0
    with av.open("out.mp4") as container:
        frame = next(container.decode(video=0))
    assert frame.width == 2 * frame.height and frame.side_data.get("SPHERICAL")
