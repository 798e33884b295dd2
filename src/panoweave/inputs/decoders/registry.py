"""Creation of a `Photo` from file headers or from an array."""

import hashlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from msgspec.structs import replace

from panoweave.geometry.types import Array, Size
from panoweave.inputs.decoders import common
from panoweave.inputs.decoders.base import ArraySource, DecodeError, MeanSource, open_stream, translate_decode_errors
from panoweave.inputs.decoders.header import ImageHeader
from panoweave.inputs.discovery import RAW_SUFFIXES
from panoweave.inputs.microscopy.channels import describe_plane_files
from panoweave.inputs.microscopy.series import identify_series
from panoweave.model.photo import DecodeSettings, Photo, PixelSource, format_size

MAX_PHOTO_SIDE_LENGTH = 32766  # the source size limit of cv2.remap
MAX_PHOTO_PIXEL_COUNT = 500_000_000
MIN_PHOTO_SIDE_LENGTH = 16

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

# Decoders warn about corrupt tags that they skip. `warnings.catch_warnings` around each call is not thread-safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"(PIL\.\w+ImagePlugin|tifffile\.tifffile)$")


def read_header(path: Path, data: bytes | None = None) -> ImageHeader:
    """Read the header of the file at `path`, or of the file contents `data`, for which `path` is only a name."""
    with translate_decode_errors(path, "it is not an image, or is damaged"), open_stream(path, data) as stream:
        header = _read_stream_header(path, stream)
    if header.series and data is None:
        header = identify_series(header, compute_fingerprint([path]))
    return (
        header if data is None else replace(header, planes=tuple(replace(plane, data=data) for plane in header.planes))
    )


def _read_stream_header(path: Path, stream: BinaryIO) -> ImageHeader:
    """The signature selects the format; for RAW, often TIFF-based, the suffix does."""
    signature = stream.read(64)
    stream.seek(0)
    if path.suffix.lower() in RAW_SUFFIXES:
        from panoweave.inputs.decoders import raw

        return raw.read_header(path, stream)
    if signature.startswith(_TIFF_SIGNATURES):
        from panoweave.inputs.decoders import tiff

        return tiff.read_header(path, stream)
    if signature.startswith(b"ZISRAWFILE"):
        from panoweave.inputs.microscopy import czi

        return czi.read_header(path, stream)
    if path.suffix.lower() == ".lif":
        from panoweave.inputs.microscopy import lif

        return lif.read_header(path, stream)
    if signature[8:12] in _HEIF_BRANDS and b"avif" not in signature:
        from panoweave.inputs.decoders import heif

        return heif.read_header(path, stream)
    return common.read_header(path, stream)


def open_file(headers: Sequence[ImageHeader], settings: DecodeSettings) -> Photo:
    """Create a photo from the header of one file, or from one header per channel."""
    if (index := settings.series_index) is not None:
        if short_header := next((header for header in headers if len(header.series) <= index), None):
            raise DecodeError(short_header.source.path, f"it has no series {index}")
        headers = [header.series[index] for header in headers]
    first_header = headers[0]
    path, size = first_header.source.path, first_header.source.size
    validate_photo_size(path, size)
    if mismatched_path := next((header.source.path for header in headers if header.source.size != size), None):
        raise DecodeError(path, f"its channel {mismatched_path.name} is not {format_size(size)} pixels")
    planes, data = tuple(plane for header in headers for plane in header.planes), first_header.source.data
    data = "".join(header.fingerprint for header in headers).encode() or data
    photo = Photo(
        planes[0] if len(planes) == 1 else MeanSource(planes),
        path,
        size,
        hashlib.sha256(data).hexdigest()[:24] if data else compute_fingerprint([item.source.path for item in headers]),
        first_header.capture,
        icc_profile=first_header.icc_profile,
        planes=planes if len(planes) > 1 else (),
        orientation=first_header.orientation,
        is_gray=first_header.source.is_gray,
        is_opaque=all(header.is_opaque for header in headers),
        white_balance=first_header.white_balance,
        plane_metadata=describe_plane_files(headers, settings),
        stage_location=first_header.stage_location,
    )
    return apply_color_settings(photo, settings)


def apply_color_settings(photo: Photo, settings: DecodeSettings) -> Photo:
    """Return `photo` with `settings`, and with their white balance and target profile applied to its pixels."""
    planes = tuple(_wrap_source(plane, photo.icc_profile, settings) for plane in photo.planes)
    source = photo.source
    if planes != photo.planes:
        source = MeanSource(planes)
    elif not planes:
        source = _wrap_source(source, photo.icc_profile, settings)
    return replace(
        photo,
        source=source,
        planes=planes,
        icc_profile=photo.icc_profile if settings.target_profile is None else settings.target_profile or None,
        white_balance=photo.white_balance and (settings.white_balance or photo.white_balance),
        decode_settings=settings,
    )


def select_planes(photo: Photo, plane_indices: tuple[int, ...]) -> Photo:
    """Return `photo` with only the planes at `plane_indices`, which form a z range."""
    if max(plane_indices) >= len(photo.planes):
        raise DecodeError(photo.name, f"it has no plane {max(plane_indices)}")
    planes = tuple(photo.planes[index] for index in plane_indices)
    return replace(
        photo,
        source=MeanSource(planes) if len(planes) > 1 else planes[0],
        planes=planes if len(planes) > 1 else (),
        plane_metadata=photo.plane_metadata and photo.plane_metadata.resize_z_axis(len(planes)),
        decode_settings=replace(photo.decode_settings, plane_indices=plane_indices),
    )


def open_array(pixels: Array, input_index: int, has_alpha: bool = True) -> Photo:
    """Create a photo from `pixels`. Channels that are neither gray, RGB nor alpha become one plane each."""
    size, channel_count = (pixels.shape[1], pixels.shape[0]), np.atleast_3d(pixels).shape[2]
    validate_photo_size(f"array {input_index}", size)
    digest = hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:24]
    if channel_count in (1, 3) or (channel_count <= 4 and has_alpha):
        return Photo(ArraySource(pixels), None, size, digest, input_index=input_index, is_gray=channel_count < 3)
    planes = tuple(ArraySource(pixels[..., band_index]) for band_index in range(channel_count))
    return Photo(MeanSource(planes), None, size, digest, input_index=input_index, planes=planes, is_gray=True)


def compute_fingerprint(paths: Sequence[Path]) -> str:
    """Return a truncated SHA-256 digest of the concatenated contents of `paths`."""
    digest = hashlib.sha256()
    for path in paths:
        with translate_decode_errors(path), path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:24]


def validate_photo_size(name: object, size: Size) -> None:
    has_valid_sides = min(size) >= MIN_PHOTO_SIDE_LENGTH and max(size) <= MAX_PHOTO_SIDE_LENGTH
    if not has_valid_sides or size[0] * size[1] > MAX_PHOTO_PIXEL_COUNT:
        raise DecodeError(
            name,
            f"its size {format_size(size)} is outside the limits of {MIN_PHOTO_SIDE_LENGTH} to "
            f"{MAX_PHOTO_SIDE_LENGTH:,} pixels per side and {MAX_PHOTO_PIXEL_COUNT:,} in total",
        )


def _wrap_source(plane: PixelSource, icc_profile: bytes | None, settings: DecodeSettings) -> PixelSource:
    if settings.white_balance:
        from panoweave.inputs.decoders.raw import RawSource

        plane = replace(plane, white_balance=settings.white_balance) if isinstance(plane, RawSource) else plane
    if settings.target_profile is not None:
        from panoweave.inputs.decoders.icc import SRGB_PROFILE, IccConvertedSource, is_conversion_needed

        source_profile = icc_profile or SRGB_PROFILE
        if is_conversion_needed(source_profile, settings.target_profile):
            return IccConvertedSource(plane, source_profile, settings.target_profile)
    return plane
