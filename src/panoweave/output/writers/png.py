"""PNG writer that compresses strips in parallel."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from panoweave.geometry.types import Image
from panoweave.imaging.raster import convert_pixels
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.tiled_image import TiledImage
from panoweave.output.deflate import ZLIB_HEADER, StreamPart, compress_part, encode_trailer
from panoweave.output.metadata.exif import OutputMetadata, build_metadata
from panoweave.output.settings import EncoderSettings
from panoweave.output.strips import render_strips
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_NO_FILTER, _UP_FILTER = 0, 2
_METERS_PER_INCH = 0.0254


def write_image(image: TiledImage, path: Path, settings: EncoderSettings, executor: Executor) -> None:
    dtype = np.dtype(np.uint8 if image.dtype == np.uint8 else np.uint16)
    color_type = 2 * (image.channel_count == 3) + 4 * (not image.is_opaque)
    with write_atomically(path, force=settings.force) as temporary_path, temporary_path.open("wb") as file:
        file.write(_SIGNATURE)
        file.write(_encode_chunk(b"IHDR", struct.pack(">IIBBxxx", *image.canvas.size, 8 * dtype.itemsize, color_type)))
        file.writelines(_encode_metadata_chunks(build_metadata(image, settings, dtype), image.description))
        file.write(_encode_chunk(b"IDAT", ZLIB_HEADER))
        parts = []
        strips = render_strips(image, path, settings.memory_bytes, executor, include_alpha=not image.is_opaque)
        for chunk, part in executor.pipe_tasks(_compress_strip, strips):
            file.write(chunk)
            parts.append(part)
        file.write(_encode_chunk(b"IDAT", encode_trailer(parts)) + _encode_chunk(b"IEND", b""))


def _compress_strip(strip: Image) -> tuple[bytes, StreamPart]:
    if strip.dtype != np.uint8:
        strip = convert_pixels(strip, np.uint16, 1).astype(">u2")
    rows = strip.reshape(len(strip), -1).view(np.uint8)
    filtered = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    filtered[0, 0], filtered[0, 1:] = _NO_FILTER, rows[0]
    filtered[1:, 0] = _UP_FILTER
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    data, part = compress_part(filtered)
    return _encode_chunk(b"IDAT", data), part


def _encode_metadata_chunks(metadata: OutputMetadata, description: str) -> Iterator[bytes]:
    if metadata.icc_profile:
        yield _encode_chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.icc_profile))
    pixels_per_meter = [dpi / _METERS_PER_INCH for dpi in metadata.dpi or ()]
    if pixels_per_meter and all(1 <= density < 2**31 for density in pixels_per_meter):
        yield _encode_chunk(b"pHYs", struct.pack(">IIB", *map(round, pixels_per_meter), 1))
    yield _encode_chunk(b"tEXt", b"Software\0" + SOFTWARE_NAME.encode())
    if description:
        yield _encode_chunk(b"iTXt", b"Description\0\0\0\0\0" + description.encode(errors="replace"))
    yield _encode_chunk(b"eXIf", metadata.exif.removeprefix(b"Exif\0\0"))
    if metadata.xmp:
        yield _encode_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + metadata.xmp)


def _encode_chunk(chunk_type: bytes, payload: bytes) -> bytes:
    checksum = zlib.crc32(payload, zlib.crc32(chunk_type))
    return b"".join([len(payload).to_bytes(4), chunk_type, payload, checksum.to_bytes(4)])
