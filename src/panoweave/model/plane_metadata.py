"""The meaning of a photo's planes, and its physical scale."""

import math
import re

from msgspec.structs import replace

from panoweave.record import Record

_UNIT_PATTERNS = {  # by length in micrometers. ImageJ escapes the micro sign, and old files have it in Latin-1.
    1e6: r"m|met(er|re)s?",
    25400: r"in|inch(es)?",
    1e4: r"cm|centimet(er|re)s?",
    1e3: r"mm|millimet(er|re)s?",
    1: r"([uµμ\ufffd]|\\u00b5|\\u03bc|&#181;|&#xb5;)m|microns?|micromet(er|re)s?",
    1e-3: r"nm|nanomet(er|re)s?",
    1e-4: r"å|\\u00c5|[aå]ngstr[oö]ms?",
    1e-6: r"pm|picomet(er|re)s?",
}


class PlaneMetadata(Record):
    """What OME-TIFF and OME-Zarr outputs record about the planes. Lengths are in micrometers."""

    axes: tuple[tuple[str, int], ...] = ()  # ("T", "C" or "Z", size), slowest first; their product is the plane count
    channel_names: tuple[str, ...] = ()  # empty if unknown
    pixel_size: tuple[float, float] | None = None  # x, y
    z_spacing: float | None = None

    def resize_z_axis(self, plane_count: int) -> "PlaneMetadata":
        """Return the metadata of a z range that has `plane_count` planes in total."""
        z_count = plane_count // math.prod(size for axis, size in self.axes if axis != "Z")
        return replace(self, axes=tuple((axis, z_count if axis == "Z" else size) for axis, size in self.axes))


def parse_length_unit(unit: str) -> float:
    """Return the length of an OME or ImageJ `unit` in micrometers; NaN if it is unknown."""
    lengths = (length for length, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, unit.strip().lower()))
    return next(lengths, math.nan)
