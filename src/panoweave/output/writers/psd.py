"""Photoshop writer (PSD and PSB): the blended image, below one masked layer per photo.

The format stores one channel after another, so the compressed strips of a layer pass through a temporary file. The
Python libraries for the format hold all layers in memory.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image
from panoweave.imaging.raster import convert_pixels
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.tiled_image import ImageLayer, TiledImage
from panoweave.output.deflate import ZLIB_HEADER, StreamPart, compress_part, encode_trailer
from panoweave.output.metadata.exif import OutputMetadata, build_metadata
from panoweave.output.paths import get_suffix
from panoweave.output.settings import EncoderSettings
from panoweave.output.strips import render_strips
from panoweave.record import Record
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically
from panoweave.runtime.spill import SpilledArray, SpillFile

BLENDED_LAYER_NAME = "Blended"
MAX_PSD_BYTES, MAX_LAYER_COUNT = 2**31 - 1, 8000  # Photoshop's limits
_MODE_GRAY, _MODE_RGB = 1, 3
_COMPRESSION_NONE, _COMPRESSION_ZIP_WITH_PREDICTION = 0, 3
_CHANNEL_ALPHA, _CHANNEL_MASK = -1, -2
_RESOURCE_RESOLUTION, _RESOURCE_ICC, _RESOURCE_EXIF, _RESOURCE_XMP = 1005, 1039, 1058, 1060


def write_image(image: TiledImage, path: Path, settings: EncoderSettings, executor: Executor) -> None:
    layers = [ImageLayer(BLENDED_LAYER_NAME, Box.from_size(image.canvas.size), image), *image.layers]
    if len(layers) > MAX_LAYER_COUNT:
        raise PanoweaveError(
            f"Cannot write {path}: {len(layers):,} layers exceed the limit of {MAX_LAYER_COUNT:,}. Use --layers."
        )
    dtype, is_psb = np.dtype(np.uint8 if image.dtype == np.uint8 else np.uint16), get_suffix(path) == ".psb"
    with (
        write_atomically(path, force=settings.force) as temporary_path,
        temporary_path.open("wb") as file,
        closing(SpillFile(path.parent)) as merged_file,
    ):
        writer = _DocumentWriter(file, path, is_psb, dtype, settings.memory_bytes, executor)
        writer.write_header(image, build_metadata(image, settings, dtype))
        merged_channels = _SpilledChannels(merged_file)
        writer.write_layer_section(layers, merged_channels)
        file.write(_COMPRESSION_NONE.to_bytes(2))  # the alternative, run-length encoding, does not shrink photos
        for channel_index in range(image.channel_count + (not image.is_opaque)):
            merged_channels.copy_channel(channel_index, file)


class _SpilledChannels:
    """The bytes of several channels, which arrive interleaved."""

    def __init__(self, file: SpillFile) -> None:
        self._file, self._parts = file, defaultdict[int, list[SpilledArray]](list)

    def append_bytes(self, channel_index: int, data: bytes) -> None:
        self._parts[channel_index].append(self._file.write_array(np.frombuffer(data, np.uint8)))

    def copy_channel(self, channel_index: int, file: IO[bytes]) -> None:
        file.writelines(self._file.read_rows(part, slice(None)).data for part in self._parts[channel_index])


class _DocumentWriter(Record):
    file: IO[bytes]
    path: Path
    is_psb: bool
    dtype: np.dtype[Any]
    memory_bytes: int
    executor: Executor

    def write_header(self, image: TiledImage, metadata: OutputMetadata) -> None:
        (width, height), mode = image.canvas.size, _MODE_RGB if image.channel_count == 3 else _MODE_GRAY
        version, channel_count = 1 + self.is_psb, image.channel_count + (not image.is_opaque)
        self._check_size(width * height * channel_count * self.dtype.itemsize)
        depth, resources = 8 * self.dtype.itemsize, _encode_resources(metadata)
        self.file.write(struct.pack(">4sH6xHIIHH4x", b"8BPS", version, channel_count, height, width, depth, mode))
        self.file.write(len(resources).to_bytes(4) + resources)

    def write_layer_section(self, layers: Sequence[ImageLayer], merged_channels: _SpilledChannels) -> None:
        """Write `layers`, and store the uncompressed pixels of the first in `merged_channels`."""
        image = layers[0].image
        merged_bytes = layers[0].box.area * (image.channel_count + (not image.is_opaque)) * self.dtype.itemsize
        with self._write_sized_block():
            if self.dtype == np.uint16:  # empty layer and mask blocks; the layers are in a tagged block
                self.file.write(self._encode_length(0) + bytes(4) + b"8BIMLr16")
            with self._write_sized_block():
                # A negative count declares that the merged image has transparency.
                self.file.write(struct.pack(">h", len(layers) if image.is_opaque else -len(layers)))
                records_offset = self.file.tell()
                self.file.writelines(
                    self._encode_record(layer, [0] * len(_list_channel_ids(layer))) for layer in layers
                )
                records = []
                for layer in layers:
                    lengths = self._write_channels(layer.image, merged_channels if layer is layers[0] else None)
                    lengths += self._write_channels(layer.mask) if layer.mask else []
                    self._check_size(self.file.tell() + merged_bytes)
                    records.append(self._encode_record(layer, lengths))
                self._overwrite_bytes(records_offset, b"".join(records))
            if self.dtype == np.uint8:
                self.file.write(bytes(4))  # no global mask

    def _write_channels(self, image: TiledImage, merged_channels: _SpilledChannels | None = None) -> list[int]:
        """Write the channels of `image`, then its alpha unless it is opaque. Return their byte counts."""

        def encode_strip(strip: Image) -> list[tuple[bytes, StreamPart, bytes]]:
            strip = np.atleast_3d(convert_pixels(strip, self.dtype, 1))
            channels = list(np.ascontiguousarray(np.moveaxis(strip, 2, 0)))
            merged = _encode_merged_channels(channels, image.is_opaque) if merged_channels else [b""] * len(channels)
            return [(*_compress_channel(channel), data) for channel, data in zip(channels, merged, strict=True)]

        strips = render_strips(image, self.path, self.memory_bytes, self.executor, include_alpha=not image.is_opaque)
        parts_by_channel, lengths = defaultdict[int, list[StreamPart]](list), []
        with closing(SpillFile(self.path.parent)) as spill_file:
            compressed_channels = _SpilledChannels(spill_file)
            for encoded_channels in self.executor.pipe_tasks(encode_strip, strips):
                for index, (data, part, merged_data) in enumerate(encoded_channels):
                    compressed_channels.append_bytes(index, data)
                    parts_by_channel[index].append(part)
                    if merged_channels:
                        merged_channels.append_bytes(index, merged_data)
            for index, parts in parts_by_channel.items():
                start_offset = self.file.tell()
                self.file.write(_COMPRESSION_ZIP_WITH_PREDICTION.to_bytes(2) + ZLIB_HEADER)
                compressed_channels.copy_channel(index, self.file)
                self.file.write(encode_trailer(parts))
                lengths.append(self.file.tell() - start_offset)
        return lengths

    def _encode_record(self, layer: ImageLayer, channel_lengths: Sequence[int]) -> bytes:
        bounds = struct.pack(">4i", layer.box.top, layer.box.left, layer.box.bottom, layer.box.right)
        channels = zip(_list_channel_ids(layer), channel_lengths, strict=True)
        channel_table = b"".join(struct.pack(">h", number) + self._encode_length(length) for number, length in channels)
        mask = bounds + bytes(4) if layer.mask else b""  # black outside the bounds, and no flags
        ascii_name, name = layer.name.encode("ascii", "replace")[:255], layer.name.encode("utf-16-be", "replace")
        unicode_name = _pad_bytes((len(name) // 2).to_bytes(4) + name, 4)
        extra = len(mask).to_bytes(4) + mask + bytes(4) + _pad_bytes(bytes([len(ascii_name)]) + ascii_name, 4)
        extra += b"8BIMluni" + len(unicode_name).to_bytes(4) + unicode_name
        blending = b"8BIMnorm\xff\0\x08\0"  # opaque, not clipped, visible
        return bounds + len(channel_lengths).to_bytes(2) + channel_table + blending + len(extra).to_bytes(4) + extra

    @contextmanager
    def _write_sized_block(self) -> Iterator[None]:
        """Prefix the bytes written in the context with their length, and pad them to a multiple of four."""
        length_offset = self.file.tell()
        start_offset = length_offset + self.file.write(self._encode_length(0))
        yield
        self.file.write(bytes((start_offset - self.file.tell()) % 4))
        self._overwrite_bytes(length_offset, self._encode_length(self.file.tell() - start_offset))

    def _overwrite_bytes(self, offset: int, data: bytes) -> None:
        self.file.seek(offset)
        self.file.write(data)
        self.file.seek(0, 2)

    def _encode_length(self, length: int) -> bytes:
        return length.to_bytes(8 if self.is_psb else 4)

    def _check_size(self, byte_count: int) -> None:
        if not self.is_psb and byte_count > MAX_PSD_BYTES:
            raise PanoweaveError(f"Cannot write {self.path}: it exceeds the PSD limit of 2 GB. Write a .psb file.")


def _list_channel_ids(layer: ImageLayer) -> list[int]:
    alpha_ids, mask_ids = [] if layer.image.is_opaque else [_CHANNEL_ALPHA], [_CHANNEL_MASK] if layer.mask else []
    return [*range(layer.image.channel_count), *alpha_ids, *mask_ids]


def _compress_channel(channel: Array) -> tuple[bytes, StreamPart]:
    residuals = np.diff(channel, prepend=channel.dtype.type(0))
    return compress_part(residuals.astype(channel.dtype.newbyteorder(">"), copy=False))


def _encode_merged_channels(channels: list[Array], is_opaque: bool) -> list[bytes]:
    if not is_opaque:  # the merged image is white where it is transparent
        channels = [*(channel | ~channels[-1] for channel in channels[:-1]), channels[-1]]
    return [channel.astype(channel.dtype.newbyteorder(">"), copy=False).tobytes() for channel in channels]


def _encode_resources(metadata: OutputMetadata) -> bytes:
    resources = {
        _RESOURCE_EXIF: metadata.exif.removeprefix(b"Exif\0\0"),
        _RESOURCE_XMP: metadata.xmp,
        _RESOURCE_ICC: metadata.icc_profile,
    }
    if metadata.dpi and max(metadata.dpi) < 2**15:
        resources[_RESOURCE_RESOLUTION] = b"".join(
            struct.pack(">IHH", round(dpi * 65536), 1, 1) for dpi in metadata.dpi
        )
    # The resource names identify the file as an output of this program.
    name = _pad_bytes(bytes([len(SOFTWARE_NAME)]) + SOFTWARE_NAME.encode(), 2)
    return b"".join(
        b"8BIM" + resource_id.to_bytes(2) + name + len(data).to_bytes(4) + _pad_bytes(data, 2)
        for resource_id, data in resources.items()
        if data
    )


def _pad_bytes(data: bytes, multiple: int) -> bytes:
    return data + bytes(-len(data) % multiple)
