"""Source photo tags that remain valid for the stitched panorama."""

import re
import struct
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import field
from PIL import TiffImagePlugin, TiffTags
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.decoders.common import open_pillow_image
from panoweave.inputs.decoders.header import ExifTagMap
from panoweave.inputs.decoders.registry import read_header
from panoweave.model.plane_metadata import parse_length_unit
from panoweave.record import Record

# Allowlist: serial numbers, maker notes, thumbnails and orientation are never copied.
_MAIN_TAGS = {Tag.Make, Tag.Model, Tag.Artist, Tag.Copyright, Tag.DateTime}
_EXIF_TAGS = {
    *(Tag.DateTimeOriginal, Tag.SubsecTimeOriginal, Tag.OffsetTimeOriginal),
    *(Tag.DateTimeDigitized, Tag.SubsecTimeDigitized, Tag.OffsetTimeDigitized),
    *(Tag.LensMake, Tag.LensModel, Tag.ExposureTime, Tag.FNumber, Tag.ISOSpeedRatings),
}
_GPS_TAGS = range(32)
_MAX_TAG_BYTES = 1000  # all tags together must fit in one JPEG segment
_CORRUPT_TAG_ERRORS = (OSError, SyntaxError, ValueError, TypeError, struct.error)

MICRONS_PER_INCH = 25400
_PLACEHOLDER_DPI = (1, 72, 96)  # defaults written when the resolution is unknown


class SourceTags(Record):
    main: ExifTagMap = field(default_factory=dict)
    exif: ExifTagMap = field(default_factory=dict)
    gps: ExifTagMap = field(default_factory=dict)
    dpi: tuple[float, float] | None = None  # at the object plane of a scanner or microscope


def read_source_tags(path: Path | None) -> SourceTags:
    """Return the allowlisted tags of `path`; empty for an array, a video or an unreadable file."""
    try:
        header = read_header(path) if path else None
    except DecodeError:
        header = None
    if not header:
        return SourceTags()
    tags, gps = header.tags, header.tags.get(IFD.GPSInfo, {})
    # The resolution tag of a camera is a print setting, not a physical scale.
    dpi = None if Tag.FocalLength in tags else _read_dpi(tags, header.source.path)
    main_tags, exif_tags = _filter_tags(tags, _MAIN_TAGS), _filter_tags(tags, _EXIF_TAGS, IFD.Exif)
    return SourceTags(main_tags, exif_tags, _filter_tags(gps, _GPS_TAGS, IFD.GPSInfo), dpi)


def build_ifd(
    tags: ExifTagMap, group: int | None, header: bytes = b"II*\0\0\0\0\0"
) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Return `tags` as an IFD for the TIFF file that begins with `header`."""
    ifd = TiffImagePlugin.ImageFileDirectory_v2(header, group=group)
    for tag, value in tags.items():
        if isinstance(value, str):  # Pillow reads Latin-1 but writes ASCII, which would corrupt UTF-8
            ifd.tagtype[tag], value = TiffTags.ASCII, value.rstrip("\0").encode("latin-1")
        elif isinstance(value, bytes) and group == IFD.Exif:
            ifd.tagtype[tag] = TiffTags.UNDEFINED
        elif isinstance(value, float):  # some programs store doubles, which EXIF does not allow
            ifd.tagtype[tag] = TiffTags.RATIONAL
        ifd[tag] = value
    return ifd


def _filter_tags(tags: Mapping[int, Any], allowed_tags: Collection[int], group: int | None = None) -> ExifTagMap:
    filtered = {}
    for tag in sorted(tags.keys() & set(allowed_tags)):
        with suppress(*_CORRUPT_TAG_ERRORS, AttributeError):
            is_empty = isinstance(tags[tag], str) and not tags[tag].strip("\0 ")
            if not is_empty and len(build_ifd({tag: tags[tag]}, group).tobytes()) <= _MAX_TAG_BYTES:
                filtered[int(tag)] = tags[tag]
    return filtered


def _read_dpi(tags: ExifTagMap, path: Path) -> tuple[float, float] | None:
    description = str(tags.get(Tag.ImageDescription, "")).encode("latin-1", "replace").decode(errors="replace")
    ome_sizes = dict(re.findall(r'PhysicalSize([XY](?:Unit)?)="([^"]*)"', description)[::-1])
    imagej_unit = re.search(r"^unit=(.*)", description, re.MULTILINE)
    with suppress(*_CORRUPT_TAG_ERRORS, KeyError, ZeroDivisionError):
        if ome_sizes:
            x, y = (
                MICRONS_PER_INCH / (float(ome_sizes[axis]) * parse_length_unit(ome_sizes.get(f"{axis}Unit", "um")))
                for axis in "XY"
            )
        elif Tag.XResolution not in tags:
            with open_pillow_image(path) as image:
                if image.format not in ("JPEG", "MPO", "PNG", "BMP"):
                    return None
                x, y = image.info["dpi"]
        else:
            microns_by_unit = {
                2: MICRONS_PER_INCH,
                3: parse_length_unit("cm"),
                1: imagej_unit and parse_length_unit(imagej_unit[1]),
            }
            microns: Any = microns_by_unit[tags.get(Tag.ResolutionUnit, 2)]
            x, y = (float(tags[tag]) * MICRONS_PER_INCH / microns for tag in (Tag.XResolution, Tag.YResolution))
        if 0 < x < 2e9 and 0 < y < 2e9 and round(x) not in _PLACEHOLDER_DPI:
            return x, y
    return None
