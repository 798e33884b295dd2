"""The tiles of a Zeiss CZI file, read by czifile."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree.ElementTree import fromstring

import numpy as np
from msgspec.structs import replace

from panoweave.errors import format_missing_extra_message
from panoweave.geometry.types import Array
from panoweave.inputs.decoders.base import DecodeError, FileSource
from panoweave.inputs.decoders.header import ImageHeader
from panoweave.model.photo import StageLocation
from panoweave.model.plane_metadata import PlaneMetadata

_PLANE_AXES = "TCZ"
_ZSTD, _ZSTD_WITH_HEADER = 5, 6
_SUPPORTED_COMPRESSIONS = (0, 1, 4, _ZSTD, _ZSTD_WITH_HEADER)  # czifile decodes none, JPEG and JPEG XR


class CziSource(FileSource):
    """One subblock, which is read without parsing the file's directory."""

    file_position: int = 0

    def read_stored_pixels(self, reduction: int) -> Array:
        from czifile.czifile import Segment
        from tifffile import FileHandle

        with self.open_stream() as stream, FileHandle(stream) as handle:
            subblock = Segment(handle, self.file_position).data()
            pixels = _decode_zstd(subblock) if subblock.compression >= _ZSTD else subblock.data()
        return np.reshape(pixels, (*self.stored_size[::-1], -1))[..., :3]


def read_header(path: Path, stream: BinaryIO) -> ImageHeader:
    try:
        import czifile
    except ImportError:
        raise DecodeError(path, format_missing_extra_message("reading CZI", "microscopy")) from None
    with czifile.CziFile(stream) as file:
        root = fromstring(file.metadata() or "<Metadata/>")
        entries = [entry for entry in file.subblock_directory if entry.stored_shape == entry.shape]  # no pyramid levels
    if unsupported := {entry.compression for entry in entries}.difference(_SUPPORTED_COMPRESSIONS):
        raise DecodeError(path, f"its CZI compression {min(unsupported)} is not supported; export it as OME-TIFF")
    channels = root.iterfind(".//Information/Image/Dimensions/Channels/Channel")
    channel_names = tuple(channel.get("Name", "") for channel in channels)
    x, y, z = (1e6 * float(root.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value") or 0) for axis in "XYZ")

    tiles: dict[tuple[Any, int], dict[tuple[int, ...], Any]] = defaultdict(dict)
    for entry in entries:
        start = dict(zip(entry.axes, entry.start, strict=True))
        scene = tuple(index for axis, index in sorted(start.items()) if axis not in f"{_PLANE_AXES}YX0")
        tiles[scene, entry.mosaic_index or 0][tuple(start.get(axis, 0) for axis in _PLANE_AXES)] = entry
    series = []
    for (scene, _), plane_entries in sorted(tiles.items()):
        axes = tuple(zip(_PLANE_AXES, map(len, map(set, zip(*plane_entries, strict=True))), strict=True))
        sorted_entries = [plane_entries[key] for key in sorted(plane_entries)]
        start = dict(zip(sorted_entries[0].axes, sorted_entries[0].start, strict=True))
        names = channel_names if len(channel_names) == dict(axes)["C"] else ()
        metadata = PlaneMetadata(axes, names, (x, y) if x > 0 and y > 0 else None, z if z > 0 else None)
        series.append(
            ImageHeader(
                tuple(_create_source(path, entry) for entry in sorted_entries),
                plane_metadata=metadata if np.prod([size for _, size in axes]) == len(sorted_entries) else None,
                stage_location=StageLocation((start["X"], start["Y"]), str(scene)),
            )
        )
    return replace(series[0], series=tuple(series))


def _decode_zstd(subblock: Any) -> Array:
    import imagecodecs

    data, dtype = subblock.data(raw=True), np.dtype(subblock.dtype).base
    header = data[: data[0]] if subblock.compression == _ZSTD_WITH_HEADER else b""
    byte_count = math.prod(subblock.shape) * dtype.itemsize
    decoded = np.frombuffer(imagecodecs.zstd_decode(data[len(header) :], out=byte_count), np.uint8)
    if header == b"\x03\x01\x01" and dtype.itemsize == 2:  # all low bytes precede all high bytes
        decoded = decoded.reshape(2, -1).T.ravel()
    return np.asarray(decoded.view(dtype).reshape(subblock.shape)[..., 2::-1])  # color is stored as BGR


def _create_source(path: Path, entry: Any) -> CziSource:
    height, width, sample_count = entry.shape[-3:]
    return CziSource(path, (width, height), is_gray=sample_count == 1, file_position=entry.file_position)
