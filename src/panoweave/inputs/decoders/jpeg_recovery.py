"""Decoding of a JPEG that libjpeg warns about: harmless deviations are accepted, and damaged scan data is not."""

import re

import cv2
import numpy as np

from panoweave.geometry.types import Array

_START_OF_SCAN, _END_OF_IMAGE = 0xDA, b"\xff\xd9"
_SEQUENTIAL_FRAME_MARKERS = (0xC0, 0xC1)
_SEGMENT_PATTERN = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_DAMAGE_WARNING_PATTERN = re.compile(r"premature end|bad \w+ code|instead of RST|progression", re.IGNORECASE)
_EXTRA_BYTES_PATTERN = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_MAX_INTERIOR_PADDING_BYTES = 4  # webcams align their restart markers
_BLOCK_SIZE = 8
_MAX_BOUNDARY_STEP_RATIO = 2.0  # relative to the median over all block rows


def remove_harmless_deviations(data: bytes) -> bytes:
    """Return `data` without the deviations that cameras write, since libjpeg reports only its first warning.

    They are bytes between segments, unknown JFIF versions, invalid scan parameters, zero padding and no end marker.
    """
    segments, offset, is_sequential = [data[:2]], 2, False
    while segment_match := _SEGMENT_PATTERN.search(data, offset):
        marker = segment_match[1][0]
        offset = segment_match.start() + 2 + max(2, int.from_bytes(segment_match[2]))
        segment = data[segment_match.start() : offset]
        is_sequential |= marker in _SEQUENTIAL_FRAME_MARKERS
        if segment[4:9] == b"JFIF\0":
            segment = segment[:9] + b"\1" + segment[10:]
        if marker == _START_OF_SCAN:
            segment = segment[:-3] + b"\0\x3f\0" if is_sequential else segment
            scan_data = data[offset:].partition(_END_OF_IMAGE)[0]
            # The last two zeros may be data.
            return b"".join([*segments, segment, scan_data[: len(scan_data.rstrip(b"\0")) + 2], _END_OF_IMAGE])
        segments.append(segment)
    return data


def is_damage_warning(warning: str, is_progressive: bool) -> bool:
    """Return whether the libjpeg `warning` proves damage. Cameras leave extra bytes only after a sequential scan."""
    if extra_bytes_match := _EXTRA_BYTES_PATTERN.search(warning):
        is_interior = is_progressive or extra_bytes_match[2] != "d9"
        return is_interior and int(extra_bytes_match[1]) > _MAX_INTERIOR_PADDING_BYTES
    return bool(_DAMAGE_WARNING_PATTERN.search(warning))


def has_block_row_discontinuity(gray: Array) -> bool:
    """Return whether one boundary between block rows has a much larger step than the rows on either side.

    After damaged scan data, the remaining blocks are displaced or offset in brightness, which leaves such a step.
    """
    row_steps = cv2.absdiff(gray[1:], gray[:-1]).mean(1) + 0.5
    boundaries = np.arange(_BLOCK_SIZE - 1, len(row_steps) - 1, _BLOCK_SIZE)
    ratios = row_steps[boundaries] / np.maximum(row_steps[boundaries - 1], row_steps[boundaries + 1])
    return bool(len(ratios) and ratios.max() > _MAX_BOUNDARY_STEP_RATIO * np.median(ratios))
