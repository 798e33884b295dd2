"""The `Photo` type: metadata and a source of pixels."""

import re
import unicodedata
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeAlias

from msgspec import field

from panoweave.geometry.types import Size
from panoweave.imaging.raster import Raster
from panoweave.model.plane_metadata import PlaneMetadata
from panoweave.record import Record
from panoweave.runtime.cache import CacheOwner

MAX_CONTENT_ORDERED_COUNT = 30  # a larger set is processed in name order, in which neighbors share cached pixels

LensSide: TypeAlias = Literal["left", "right"]


class PixelSource(Protocol):
    def decode_raster(self, scale: float) -> Raster:
        """Return upright pixels at `scale`, or at any larger scale that is faster to decode."""


class CaptureMetadata(Record):
    """Metadata recorded by the camera. Any field may be missing or inaccurate."""

    camera_id: str = ""
    focal_length: float | None = None  # in pixels
    timestamp: float | None = None  # in seconds
    exposure_stops: float | None = None  # log2 of the exposure, up to a constant
    gimbal_angles: tuple[float, float, float] | None = None  # yaw, pitch and roll in degrees
    gps_position: tuple[float, float] | None = None  # latitude and longitude in degrees


class VideoFrameRef(NamedTuple):
    frame_index: int
    timestamp_ms: float  # the seek key, since phones record at variable frame rates


class StageLocation(Record):
    """Where and when a microscope acquired a tile."""

    position: tuple[float, float] | None = None  # in pixels, along the stage's axes
    region: str = ""  # a well, scene or slide, which is a mosaic of its own
    cycle_index: int = 0  # of the imaging cycle


class FieldPaths(Record):
    """The measured fields that correct a tile."""

    flat: Path | None = None
    dark: Path | None = None

    @property
    def given_paths(self) -> list[Path]:
        return [path for path in (self.flat, self.dark) if path]


class DecodeSettings(Record):
    """The settings that, together with the path, reproduce the decoded pixels of a file."""

    video_frame: VideoFrameRef | None = None  # for a video
    channel_paths: tuple[tuple[str, Path], ...] = ()  # (name, path) for a tile with one file per channel
    white_balance: tuple[float, ...] | None = None  # for a RAW file
    target_profile: bytes | None = None  # ICC profile; empty for sRGB
    plane_indices: tuple[int, ...] = ()  # the planes that are used, if only a z range is
    lens_side: LensSide | None = None  # for one half of a dual-fisheye frame
    series_index: int | None = None  # for a file with several tiles
    field_paths: FieldPaths = FieldPaths()


class Photo(CacheOwner):
    source: PixelSource
    path: Path | None  # None for an in-memory input
    size: Size  # after applying the EXIF orientation
    fingerprint: str
    capture: CaptureMetadata = field(default_factory=CaptureMetadata)
    masks: tuple[PixelSource, ...] = ()
    input_index: int = 0  # index in the input set
    icc_profile: bytes | None = None  # of the decoded pixels; None means sRGB
    planes: tuple[PixelSource, ...] = ()  # channels or slices, if several; `source` is their mean
    orientation: int = 1  # EXIF code of the stored pixels; decoded pixels are upright
    decode_settings: DecodeSettings = DecodeSettings()
    plane_metadata: PlaneMetadata | None = None  # if None, writers read it from the files
    stage_location: StageLocation = StageLocation()
    is_gray: bool = False
    is_opaque: bool = False  # known from the header to have no transparent pixel
    white_balance: tuple[float, ...] = ()  # channel multipliers with which a RAW file is decoded

    @property
    def name(self) -> str:
        frame, side = self.decode_settings.video_frame, self.decode_settings.lens_side
        name = str(self.path) if self.path else f"array {self.input_index}"
        name += "" if self.decode_settings.series_index is None else f"#{self.decode_settings.series_index}"
        return name + (f"#{frame.frame_index}" if frame else "") + (f"#{side}" if side else "")

    @property
    def source_paths(self) -> list[Path]:
        return [path for _, path in self.decode_settings.channel_paths] or ([self.path] if self.path else [])

    @property
    def sort_key(self) -> tuple[list[tuple[str, int]], str, str]:
        """A key that sorts photos independently of their input order."""
        return compute_natural_sort_key(self.name if self.path else ""), str(self.path), self.fingerprint

    def read_raster(self, scale: float = 1.0) -> Raster:
        """Decode the upright pixels at `scale` times the full resolution."""
        return self.source.decode_raster(scale).resize_to_scale(scale)


class ExcludedPhoto(Record):
    """The name of a photo that is in no panorama, and the reason."""

    photo: str
    reason: str


def format_size(size: Size) -> str:
    return f"{size[0]} × {size[1]}"


def abbreviate_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def normalize_name(name: str) -> str:
    """Return a key that is equal for file names that differ only in letter case or Unicode normal form."""
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).casefold())


def compute_natural_sort_key(path: Path | str) -> list[tuple[str, int]]:
    """Return a case-insensitive key that compares digit runs numerically, so that img2 precedes img10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,30})", str(path).casefold())]


def argsort_by_capture_time(photos: list[Photo]) -> list[int]:
    """Return the indices of `photos` by capture time if all have a timestamp, and otherwise by name."""
    has_timestamps = all(photo.capture.timestamp is not None for photo in photos)
    sort_keys = [(photo.capture.timestamp if has_timestamps else 0, photo.sort_key) for photo in photos]
    return sorted(range(len(photos)), key=sort_keys.__getitem__)
