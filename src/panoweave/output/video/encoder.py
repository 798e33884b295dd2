"""Encodes frames as H.264, and interleaves the sound of a source video."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from panoweave.errors import PanoweaveError
from panoweave.geometry.types import Image, Size
from panoweave.inputs.streams.reader import open_video, read_video_info

MAX_VIDEO_SIDE_LENGTH = 8192  # the limit of common H.264 decoders
_TIME_BASE = Fraction(1, 90_000)
_BT709 = 1  # the code of the primaries, the transfer function and the matrix
_ENCODER_THREAD_COUNT = 8  # fixed, because the bytes depend on it
_COPIED_AUDIO_CODECS = ("aac", "mp3", "ac3", "eac3", "alac")


def encode_video(
    path: Path,
    container_format: str,
    frames: Iterable[tuple[float, Image]],
    size: Size,
    frame_rate: Fraction,
    quality: int,
    audio_source: tuple[Path, float],
) -> int:
    """Write `frames` of (seconds, uint8 pixels) to `path`, and return their count.

    `audio_source` is a video and the time in it of the first frame.
    """
    try:
        with ExitStack() as stack:
            output = stack.enter_context(av.open(f"file:{path}", "w", container_format))
            options = {"crf": str(round(51 - 0.35 * quality)), "preset": "veryfast"}
            stream: Any = output.add_stream("libx264", frame_rate, options)
            codec = stream.codec_context
            (codec.width, codec.height), codec.pix_fmt = size, "yuv420p"
            codec.time_base, codec.thread_type, codec.thread_count = _TIME_BASE, "FRAME", _ENCODER_THREAD_COUNT
            codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
            audio_packets = _open_audio(stack, output, *audio_source)
            audio_packet, frame_count = next(audio_packets, None), 0
            for time, pixels in frames:
                output.mux(stream.encode(_create_frame(pixels, time)))
                while audio_packet and audio_packet.pts * audio_packet.time_base < time + 1 / frame_rate:
                    output.mux(audio_packet)
                    audio_packet = next(audio_packets, None)
                frame_count += 1
            output.mux(stream.encode())
            return frame_count
    except av.FFmpegError as error:
        raise PanoweaveError(f"Video encoding failed: {error.strerror}.") from None


def _create_frame(pixels: Image, time: float) -> av.VideoFrame:
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24").reformat(
        format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
    )
    frame.pts, frame.time_base = round(time / _TIME_BASE), _TIME_BASE
    return frame


def _open_audio(stack: ExitStack, output: Any, path: Path, start_time: float) -> Iterator[Any]:
    """Add an audio stream to `output`, and return its packets from `start_time` of the video at `path`."""
    source = stack.enter_context(open_video(path))
    if not source.streams.audio:
        return iter(())
    source_stream, origin = source.streams.audio[0], read_video_info(path).start_time + start_time
    packets: Iterator[Any]
    if source_stream.codec_context.codec.canonical_name in _COPIED_AUDIO_CODECS:
        stream, packets = output.add_stream_from_template(source_stream), source.demux(source_stream)
    else:
        stream = output.add_stream("aac", 48_000, layout="stereo")
        packets = (packet for frame in source.decode(source_stream) for packet in stream.encode(frame))

    def shift_packets() -> Iterator[Any]:
        for packet in packets:
            # A packet that ends before the first frame is dropped. The edit list hides the start of the next one.
            if packet.pts is not None and (packet.pts + (packet.duration or 0)) * packet.time_base > origin:
                packet.pts = packet.dts = packet.pts - round(origin / packet.time_base)
                packet.stream = stream
                yield packet

    return shift_packets()
