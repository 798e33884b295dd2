"""Reads the frames of a video in presentation order, as a player shows them."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.geometry.types import Image

_MAX_MISSING_SECONDS = 0.5  # at the end of a stream, relative to its declared duration


class VideoInfo(NamedTuple):
    duration: float  # in seconds
    frame_rate: Fraction
    start_time: float  # of the first frame, on the clock of the container


class TimedFrame(NamedTuple):
    time: float  # in seconds from the first frame
    frame: av.VideoFrame
    pixel_aspect_ratio: float

    def to_image(self) -> Image:
        """Return upright RGB pixels with square proportions."""
        width = round(self.frame.width * self.pixel_aspect_ratio)
        pixels = self.frame.to_ndarray(format="rgb24", width=width, height=self.frame.height, interpolation="BICUBIC")
        return np.ascontiguousarray(np.rot90(pixels, round(self.frame.rotation / 90)))


@contextmanager
def open_video(path: Path) -> Iterator[av.container.InputContainer]:
    """Open the local file `path`, and report decoding errors by its name."""
    try:
        with av.open(f"file:{path}", options={"protocol_whitelist": "file"}) as container:
            if not container.streams.video:
                raise PanoweaveError(f"{path} has no video stream.")
            yield container
    except av.FFmpegError as error:
        raise PanoweaveError(f"{path} cannot be read as a video: {error.strerror}.") from None


def read_video_info(path: Path) -> VideoInfo:
    with open_video(path) as container:
        stream = container.streams.video[0]
        time_base = stream.time_base or 1
        duration = float(stream.duration * time_base) if stream.duration else (container.duration or 0) / av.time_base
        frame_rate = Fraction(rate.numerator, rate.denominator) if (rate := stream.guessed_rate) else Fraction(30)
        return VideoInfo(duration, frame_rate, float((stream.start_time or 0) * time_base))


def read_frames(path: Path, start_time: float) -> Iterator[TimedFrame]:
    """Yield the frames from the one nearest to `start_time`. Raise an error if the file is damaged or cut."""
    info, time = read_video_info(path), 0.0
    with open_video(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        if start_time > 1:
            container.seek(int((info.start_time + start_time - 1) * av.time_base))
        for frame in container.decode(stream):
            time = time + 1 / info.frame_rate if frame.time is None else frame.time - info.start_time
            if frame.is_corrupt:
                raise PanoweaveError(f"{path} is damaged at {time:.2f} s.")
            if time >= start_time - 0.5 / info.frame_rate:
                yield TimedFrame(time, frame, float(stream.sample_aspect_ratio or 1))
        if stream.duration and time + 1 / info.frame_rate < info.duration - _MAX_MISSING_SECONDS:
            raise PanoweaveError(f"{path} is truncated: it ends at {time:.2f} s of {info.duration:.2f} s.")


class FrameCursor:
    """Returns the frame nearest to each of a series of increasing times."""

    def __init__(self, path: Path, start_time: float) -> None:
        self._frames = read_frames(path, start_time)
        if not (first := next(self._frames, None)):
            raise PanoweaveError(f"{path} has no frame at {start_time:.2f} s.")
        self._current, self._upcoming = first, next(self._frames, None)

    def read_image(self, time: float) -> Image:
        while self._upcoming and self._upcoming.time - time < time - self._current.time:
            self._current, self._upcoming = self._upcoming, next(self._frames, None)
        return self._current.to_image()
