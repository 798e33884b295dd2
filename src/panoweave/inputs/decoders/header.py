"""The header of an image file, and the capture metadata in its EXIF and XMP tags."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from msgspec import field
from PIL.ExifTags import GPS, IFD, Interop
from PIL.ExifTags import Base as Tag
from PIL.Image import Exif

from panoweave.geometry.lenses.division import FULL_FRAME_DIAGONAL_MM
from panoweave.geometry.types import Size
from panoweave.inputs.decoders.base import FileSource
from panoweave.inputs.decoders.color_space import create_profile
from panoweave.model.photo import CaptureMetadata, StageLocation
from panoweave.model.plane_metadata import PlaneMetadata
from panoweave.record import Record

_MM_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_UNCALIBRATED_COLOR_SPACE, _ADOBE_RGB_COLOR_SPACE = 65535, 2
SOFTWARE_NAME = "panoweave"  # the Software tag of every output file

ExifTagMap: TypeAlias = dict[int, Any]


class ImageHeader(Record):
    planes: tuple[FileSource, ...]
    tags: ExifTagMap = field(default_factory=dict)  # as returned by `read_exif_tags`
    xmp: bytes = b""
    icc_profile: bytes | None = None
    comment: str = ""
    stored_orientation: int | None = None  # set if the decoder may apply the orientation itself
    white_balance: tuple[float, ...] = ()  # as-shot channel multipliers of a RAW file
    notes: tuple[str, ...] = ()  # on content that is not decoded
    is_opaque: bool = False  # True only if no pixel can be transparent
    plane_metadata: PlaneMetadata | None = None
    stage_location: StageLocation = field(default_factory=StageLocation)
    series: tuple["ImageHeader", ...] = ()  # the tiles of a file that has several; each is a photo
    fingerprint: str = ""  # set for an item of `series`

    @property
    def source(self) -> FileSource:
        return self.planes[0]

    @property
    def orientation(self) -> int:
        return self.stored_orientation or self.source.orientation

    @property
    def capture(self) -> CaptureMetadata:
        return parse_capture_metadata(self.tags, self.xmp, self.source.size)

    @property
    def is_panoweave_output(self) -> bool:
        return any(str(text).startswith(SOFTWARE_NAME) for text in (self.tags.get(Tag.Software), self.comment))


def read_exif_tags(block: Exif | bytes | BinaryIO | None) -> ExifTagMap:
    """Return the merged main and Exif IFDs, with the GPS and Interop IFDs as dicts under their tags.

    `block` is EXIF data or an open TIFF file. Corrupt tags raise no error: the readable ones are returned.
    """
    exif, tags = block if isinstance(block, Exif) else Exif(), ExifTagMap()
    with suppress(Exception):
        if isinstance(block, bytes):
            exif.load(block)
        elif block and not isinstance(block, Exif):
            block.seek(0)
            exif.load_from_fp(block)
        tags.update(exif)
        tags.update(exif.get_ifd(IFD.Exif))
        if tags.pop(IFD.GPSInfo, None):
            tags[IFD.GPSInfo] = exif.get_ifd(IFD.GPSInfo)
        if tags.pop(IFD.Interop, None) and tags.get(Tag.ColorSpace) == _UNCALIBRATED_COLOR_SPACE:
            tags[IFD.Interop] = exif.get_ifd(IFD.Interop)
    tags.pop(IFD.MakerNote, None)
    return tags


def select_exif_profile(tags: ExifTagMap) -> bytes | None:
    """Return an Adobe RGB profile if `tags` declare that color space, as cameras do instead of embedding it."""
    is_dcf_option_file = str(tags.get(IFD.Interop, {}).get(Interop.InteropIndex)).startswith("R03")
    is_adobe_rgb = is_dcf_option_file or tags.get(Tag.ColorSpace) == _ADOBE_RGB_COLOR_SPACE
    return create_profile("adobergb") if is_adobe_rgb else None


def get_exif_orientation(tags: ExifTagMap) -> int:
    code = tags.get(Tag.Orientation)
    return code if isinstance(code, int) and 1 <= code <= 8 else 1


def parse_capture_metadata(tags: Mapping[int, Any], xmp: bytes, size: Size) -> CaptureMetadata:
    camera_id = " ".join(str(tags.get(tag, "")).strip("\0 ") for tag in (Tag.Make, Tag.Model, Tag.FocalLength))
    return CaptureMetadata(
        camera_id.strip(),
        _parse_focal_length(tags, size),
        _parse_timestamp(tags),
        _parse_exposure_stops(tags),
        _parse_gimbal_angles(xmp),
        parse_gps_position(tags.get(IFD.GPSInfo, {})),
    )


def parse_gps_position(gps: Mapping[int, Any]) -> tuple[float, float] | None:
    """Return the latitude and longitude in degrees from a GPS IFD; None if they are missing or invalid."""
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        latitude, longitude = (
            sum(float(part) / 60**index for index, part in enumerate(np.atleast_1d(gps[tag])))
            * (-1 if str(gps[reference_tag])[:1].upper() in ("S", "W") else 1)
            for tag, reference_tag in [(GPS.GPSLatitude, GPS.GPSLatitudeRef), (GPS.GPSLongitude, GPS.GPSLongitudeRef)]
        )
        if abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude):  # (0, 0) means no fix
            return latitude, longitude
    return None


def _get_positive_tag(tags: Mapping[int, Any], tag: int) -> float | None:
    try:
        value = float(tags.get(tag, 0))
    except (TypeError, ValueError, ZeroDivisionError):
        return None
    return value if 0 < value < math.inf else None


def _parse_focal_length(tags: Mapping[int, Any], size: Size) -> float | None:
    """Return the focal length in pixels, or None if the tags are missing or implausible."""
    diagonal, focal_mm = math.hypot(*size), _get_positive_tag(tags, Tag.FocalLength)
    if equivalent_focal_mm := _get_positive_tag(tags, Tag.FocalLengthIn35mmFilm):
        focal_length = equivalent_focal_mm * diagonal / FULL_FRAME_DIAGONAL_MM
    elif focal_mm and (pixels_per_unit := _get_positive_tag(tags, Tag.FocalPlaneXResolution)):
        exif_long_side = max(_get_positive_tag(tags, tag) or 0 for tag in (Tag.ExifImageWidth, Tag.ExifImageHeight))
        mm_per_unit = _MM_PER_RESOLUTION_UNIT.get(tags.get(Tag.FocalPlaneResolutionUnit, 2), 25.4)
        focal_length = focal_mm * pixels_per_unit / mm_per_unit * (max(size) / exif_long_side if exif_long_side else 1)
    else:
        return None
    return focal_length if 0.1 < focal_length / diagonal < 100 else None


def _parse_timestamp(tags: Mapping[int, Any]) -> float | None:
    try:
        capture_time = datetime.fromisoformat(str(tags[Tag.DateTimeOriginal])[:19].replace(":", "-", 2))
    except (KeyError, ValueError):
        return None
    subsecond_match = re.match(r"\d*", str(tags.get(Tag.SubsecTimeOriginal, "")))
    return capture_time.replace(tzinfo=UTC).timestamp() + float(f"0.{subsecond_match[0] if subsecond_match else ''}0")


def _parse_exposure_stops(tags: Mapping[int, Any]) -> float | None:
    if not (exposure_seconds := _get_positive_tag(tags, Tag.ExposureTime)):
        return None
    iso_speed = _get_positive_tag(tags, Tag.ISOSpeedRatings) or 100
    f_number = _get_positive_tag(tags, Tag.FNumber) or 1
    return math.log2(exposure_seconds * iso_speed / f_number**2)


def _parse_gimbal_angles(xmp: bytes) -> tuple[float, float, float] | None:
    angles = dict(re.findall(rb'Gimbal(Yaw|Pitch|Roll)Degree(?:="|>)([-+]?\d+\.?\d*)', xmp))
    if b"Yaw" not in angles or b"Pitch" not in angles:
        return None
    return float(angles[b"Yaw"]), float(angles[b"Pitch"]), float(angles.get(b"Roll", 0))
