"""Reading and writing of a calibrated lens as JSON."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.orientation import Orientation
from panoweave.geometry.types import Size
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.interchange.project_schema import FormatHeader, SideLength
from panoweave.model.photo import Photo, format_size
from panoweave.runtime.files import read_text_file

LENS_FORMAT_NAME, LENS_FORMAT_VERSION = f"{SOFTWARE_NAME} lens", 1

_PixelLength = Annotated[float, Meta(ge=1, le=1e8)]
_BoundedFloat = Annotated[float, Meta(ge=-1e5, le=1e5)]


class _LensFileRecord(msgspec.Struct, omit_defaults=True):
    """Version 1 of the lens file. The keys and their order are released."""

    format: str
    version: int
    size: tuple[SideLength, SideLength]
    focal_length: _PixelLength = msgspec.field(name="focal")
    distortion: tuple[_BoundedFloat, _BoundedFloat, _BoundedFloat]
    principal_point_offset: tuple[_BoundedFloat, _BoundedFloat] = msgspec.field(name="shift")
    image_circle_radius: _PixelLength | None = msgspec.field(name="circle", default=None)


def serialize_lens(lens: Lens) -> bytes:
    record = _LensFileRecord(
        LENS_FORMAT_NAME,
        LENS_FORMAT_VERSION,
        lens.size,
        lens.focal,
        lens.distortion,
        lens.principal_point_offset,
        lens.circle_radius,
    )
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def read_lens(path: Path) -> Lens:
    """Read a lens in the sensor frame, before EXIF orientation; see `adapt_lens_to_photo`."""
    text = read_text_file(path)
    try:
        header = msgspec.json.decode(text, type=FormatHeader, strict=False)
        if header.format != LENS_FORMAT_NAME:
            raise PanoweaveError(f"{path} is not a lens file. Create one with `panoweave calibrate`.")
        if header.version > LENS_FORMAT_VERSION:
            raise PanoweaveError(f"{path} is a lens file of version {header.version}; update panoweave to read it.")
        record = msgspec.json.decode(text, type=_LensFileRecord, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise PanoweaveError(f"{path} is not a valid lens file: {error}.") from None
    lens = Lens(
        record.size, record.focal_length, record.distortion, record.principal_point_offset, record.image_circle_radius
    )
    if lens.has_foldover:
        raise PanoweaveError(f"{path}: distortion={record.distortion} folds the image over. Calibrate the lens again.")
    return lens


def adapt_lens_to_photo(lens: Lens, photo: Photo) -> Lens:
    """Return `lens` for the orientation and resolution of `photo`. Raise if their aspect ratios differ."""
    orientation = Orientation.from_exif(photo.orientation)
    if not _has_same_aspect_ratio(orientation.transform_size(lens.size), photo):
        # Rotated without an EXIF tag: the direction is unknown, so the principal point offset is discarded.
        orientation, lens = Orientation(not orientation.transposed), replace(lens, principal_point_offset=(0.0, 0.0))
    if not _has_same_aspect_ratio(orientation.transform_size(lens.size), photo):
        raise PanoweaveError(
            f"The lens was calibrated at {format_size(lens.size)}, another shape than {photo.name} "
            f"({format_size(photo.size)}). Calibrate at the aspect ratio of the photos."
        )
    scale = math.hypot(*photo.size) / math.hypot(*lens.size)
    x, y = (orientation.matrix @ np.array(lens.principal_point_offset) * scale).tolist()
    return Lens(
        photo.size, lens.focal * scale, lens.distortion, (x, y), lens.circle_radius and lens.circle_radius * scale
    )


def _has_same_aspect_ratio(size: Size, photo: Photo) -> bool:
    """Compare aspect ratios, allowing for the rounding error of a resize."""
    return abs(size[0] * photo.size[1] - size[1] * photo.size[0]) <= 1.5 * max(*size, *photo.size)
