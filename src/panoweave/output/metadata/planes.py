"""The axes, channel names and physical scale of an output's planes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import tifffile
from msgspec.structs import replace

from panoweave.inputs.decoders.base import DecodeError, translate_decode_errors
from panoweave.model.photo import Photo
from panoweave.model.plane_metadata import PlaneMetadata, parse_length_unit
from panoweave.model.tiled_image import TiledImage
from panoweave.output.metadata.exif import OutputMetadata
from panoweave.output.metadata.source_tags import MICRONS_PER_INCH


def describe_planes(planes: Sequence[TiledImage], metadata: OutputMetadata) -> PlaneMetadata:
    """Return the metadata of `planes`, with the output's pixel size. Unknown axes become a single Z axis."""
    photo = planes[0].alignment.photos[0]
    source = photo.plane_metadata or read_photo_metadata(photo, len(planes))
    source = source.resize_z_axis(len(planes)) if photo.decode_settings.plane_indices else source
    axes = tuple((axis, size) for axis, size in source.axes if size > 1)
    if math.prod(size for _, size in axes) != len(planes):
        axes = (("Z", len(planes)),) if len(planes) > 1 else ()
    has_names = len(source.channel_names) == dict(axes).get("C", 1)
    x, y = (float(f"{MICRONS_PER_INCH / dpi:.9g}") for dpi in metadata.dpi or (1, 1))
    pixel_size = (x, y) if metadata.dpi else None
    return PlaneMetadata(axes, source.channel_names if has_names else (), pixel_size, source.z_spacing)


def read_photo_metadata(photo: Photo, plane_count: int) -> PlaneMetadata:
    """Return the metadata in the files of `photo`. With one file per channel, C is the slowest axis."""
    file_metadata = _read_file_metadata(photo.path) if photo.path else PlaneMetadata()
    if not (names := tuple(name for name, _ in photo.decode_settings.channel_paths)):
        return file_metadata
    file_axes, file_plane_count = dict(file_metadata.axes), plane_count // len(names)
    if file_axes.keys() == {"C"}:
        return replace(file_metadata, axes=(("C", plane_count),), channel_names=())
    if "C" in file_axes or math.prod(file_axes.values()) != file_plane_count:
        file_axes = {"Z": file_plane_count}
    return replace(file_metadata, axes=(("C", len(names)), *file_axes.items()), channel_names=names)


def _read_file_metadata(path: Path) -> PlaneMetadata:
    """Return the metadata of an OME, ImageJ or tifffile TIFF; nothing for any other file."""
    with suppress(DecodeError), translate_decode_errors(path), tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        # The samples of a gray page are separate planes, and therefore channels.
        is_gray = series.keyframe.photometric <= tifffile.PHOTOMETRIC.MINISBLACK
        axis_names = series.axes.replace("S", "C") if is_gray and "C" not in series.axes else series.axes
        axes = tuple((axis, size) for axis, size in zip(axis_names, series.shape, strict=True) if axis in "TCZ")
        names, z_spacing = [], math.nan
        if tiff.ome_metadata and (pixels := ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels")) is not None:
            names = [channel.get("Name", "") for channel in pixels.findall("{*}Channel")]
            unit_length = parse_length_unit(pixels.get("PhysicalSizeZUnit", "um"))
            z_spacing = float(pixels.get("PhysicalSizeZ", "nan")) * unit_length
        elif imagej := tiff.imagej_metadata:
            names = imagej.get("Labels", [])[: dict(axes).get("C", 0)]
            z_spacing = float(imagej.get("spacing", "nan")) * parse_length_unit(
                imagej.get("zunit", imagej.get("unit", ""))
            )
        return PlaneMetadata(axes, tuple(names) if any(names) else (), None, z_spacing if z_spacing > 0 else None)
    return PlaneMetadata()
