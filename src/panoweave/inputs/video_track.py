"""Properties of the video track of an MP4 or QuickTime file that OpenCV does not report."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from msgspec import field

from panoweave.inputs.decoders.color_space import ColorCodes, find_color_codes
from panoweave.record import Record

_MAX_BOX_READ_BYTES = 1 << 16
_MAX_BOX_COUNT = 100_000  # per parent box


class VideoTrack(Record):
    orientation: int = 1  # EXIF code of the mirroring that remains after OpenCV has applied the rotation
    duration_ms: float | None = None  # after the edit list
    color_codes: ColorCodes = field(default_factory=ColorCodes)


def read_video_track(path: Path) -> VideoTrack:
    """Return the first video track of `path`; defaults if it is another container or its boxes are invalid."""
    with suppress(OSError, StopIteration, struct.error), path.open("rb") as stream:
        movie = next(find_boxes(stream, range(stream.seek(0, os.SEEK_END)), b"moov"))
        movie_header = _read_box(stream, movie, b"mvhd")
        (timescale,) = struct.unpack_from(">I", movie_header, 20 if movie_header[:1] == b"\1" else 12)
        for track in find_boxes(stream, movie, b"trak"):
            if _read_box(stream, track, b"mdia", b"hdlr")[8:12] != b"vide":
                continue
            track_header = _read_box(stream, track, b"tkhd")
            layout = ">28xQ16x2i4x2i" if track_header[:1] == b"\1" else ">20xI16x2i4x2i"
            duration, a, b, c, d = struct.unpack_from(layout, track_header)
            # A mirrored matrix is a vertical flip followed by the rotation of its first row.
            orientation = 1 if a * d >= b * c else 4 if abs(a) > abs(b) else 2
            color_codes = find_color_codes(_read_box(stream, track, b"mdia", b"minf", b"stbl", b"stsd"))
            is_duration_known = timescale and 0 < duration < 0xFFFFFFFF
            return VideoTrack(orientation, 1e3 * duration / timescale if is_duration_known else None, color_codes)
    return VideoTrack()


def find_boxes(stream: BinaryIO, parent: range, box_type: bytes) -> Iterator[range]:
    """Yield the byte range of the payload of each box of `box_type` in the byte range `parent`."""
    offset = parent.start
    for _ in range(_MAX_BOX_COUNT):
        if offset + 8 > parent.stop:
            return
        stream.seek(offset)
        size, current_type, large_size = struct.unpack(">I4sQ", stream.read(16).ljust(16, b"\0"))
        header_size, size = (16, large_size) if size == 1 else (8, size or parent.stop - offset)
        if current_type == box_type:
            yield range(offset + header_size, min(offset + size, parent.stop))
        offset += max(size, header_size)


def _read_box(stream: BinaryIO, parent: range, *box_types: bytes) -> bytes:
    """Return the start of the payload of the box at the path `box_types` below `parent`."""
    for box_type in box_types:
        parent = next(find_boxes(stream, parent, box_type))
    stream.seek(parent.start)
    return stream.read(min(len(parent), _MAX_BOX_READ_BYTES))
