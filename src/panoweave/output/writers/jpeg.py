"""JPEG writer that encodes strips in parallel.

With the standard Huffman tables, a strip's entropy-coded data equals one restart interval of the image.
"""

import math
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from panoweave.geometry.types import Image
from panoweave.imaging.raster import convert_pixels
from panoweave.model.tiled_image import TiledImage
from panoweave.output.metadata.exif import OutputMetadata, build_metadata
from panoweave.output.settings import EncoderSettings
from panoweave.output.strips import compute_strip_height, render_strip_planes
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically

SOF0, RST0, SOI, EOI, SOS, DRI = 0xC0, 0xD0, 0xD8, 0xD9, 0xDA, 0xDD
APP0, APP1, APP2 = 0xE0, 0xE1, 0xE2
_ICC_CHUNK_BYTES = 65_000


def write_image(image: TiledImage, path: Path, settings: EncoderSettings, executor: Executor) -> None:
    metadata = build_metadata(image, settings, np.uint8)
    encode = partial(_encode_planes, quality=settings.quality)
    strips = render_strip_planes(image, path, settings.memory_bytes, executor)
    with write_atomically(path, force=settings.force) as temporary_path, temporary_path.open("wb") as file:
        for index, encoded_strip in enumerate(executor.pipe_tasks(encode, strips)):
            header, data = _split_header(encoded_strip)
            file.write(_encode_marker(RST0 + (index - 1) % 8) if index else _build_header(header, image, metadata))
            file.write(data)
        file.write(_encode_marker(EOI))


def encode_image(pixels: Image, quality: int) -> bytes:
    """Return a complete JPEG file without metadata. Color images use 4:2:0 chroma subsampling."""
    pixels = convert_pixels(pixels, np.uint8, 1)
    bgr_pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    return cv2.imencode(".jpg", bgr_pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def insert_segments(jpeg: bytes, segments: bytes) -> bytes:
    """Return `jpeg`, from `encode_image`, with `segments` inserted after its JFIF segment."""
    insert_offset = 4 + int.from_bytes(jpeg[4:6])
    return jpeg[:insert_offset] + segments + jpeg[insert_offset:]


def encode_metadata_segments(metadata: OutputMetadata) -> bytes:
    segments = [_encode_segment(APP1, metadata.exif)]
    if metadata.xmp:
        segments.append(_encode_segment(APP1, b"http://ns.adobe.com/xap/1.0/\0" + metadata.xmp))
    profile = metadata.icc_profile or b""
    chunks = [profile[offset : offset + _ICC_CHUNK_BYTES] for offset in range(0, len(profile), _ICC_CHUNK_BYTES)]
    segments += [
        _encode_segment(APP2, b"ICC_PROFILE\0" + bytes([number, len(chunks)]) + chunk)
        for number, chunk in enumerate(chunks, 1)
    ]
    return b"".join(segments)


def _encode_planes(planes: tuple[Image, ...], quality: int) -> bytes:
    """Like `encode_image`, for either one plane or a luma plane with a subsampled RGB plane."""
    if len(planes) == 1:
        return encode_image(planes[0], quality)
    luma, color = planes
    if luma.shape[0] % 2 or luma.shape[1] % 2:  # the encoder requires even sizes, which have the same MCU count
        luma = cv2.copyMakeBorder(luma, 0, luma.shape[0] % 2, 0, luma.shape[1] % 2, cv2.BORDER_REPLICATE)
    _, red_chroma, blue_chroma = cv2.split(cv2.cvtColor(color, cv2.COLOR_RGB2YCrCb))
    jpeg: bytes = simplejpeg.encode_jpeg_yuv_planes(luma, blue_chroma, red_chroma, quality)
    return jpeg


def _build_header(strip_segments: list[tuple[int, bytes]], image: TiledImage, metadata: OutputMetadata) -> bytes:
    """Return the header of the whole image, derived from `strip_segments`, the header of the first strip."""
    width, height = image.canvas.size
    mcu_size = 16 if image.channel_count == 3 else 8
    header = _encode_marker(SOI)
    for marker, payload in strip_segments:
        if marker == APP0 and metadata.dpi and max(metadata.dpi) < 65535 and min(metadata.dpi) >= 1:
            payload = payload[:7] + struct.pack(">BHH", 1, *map(round, metadata.dpi)) + payload[12:]
        elif marker == SOF0:
            payload = payload[:1] + struct.pack(">HH", height, width) + payload[5:]
        elif marker == SOS:
            mcus_per_strip = math.ceil(width / mcu_size) * compute_strip_height(width) // mcu_size
            header += _encode_segment(DRI, mcus_per_strip.to_bytes(2))
        header += _encode_segment(marker, payload)
    return insert_segments(header, encode_metadata_segments(metadata))


def _split_header(jpeg: bytes) -> tuple[list[tuple[int, bytes]], memoryview]:
    """Return the header segments and the entropy-coded data of `jpeg`."""
    header = list(_parse_segments(jpeg))
    return header, memoryview(jpeg)[2 + sum(4 + len(payload) for _, payload in header) : -2]


def _parse_segments(jpeg: bytes) -> Iterator[tuple[int, bytes]]:
    offset, marker = 2, SOI
    while marker != SOS:
        marker, length = struct.unpack_from(">xBH", jpeg, offset)
        yield marker, jpeg[offset + 4 : offset + 2 + length]
        offset += 2 + length


def _encode_segment(marker: int, payload: bytes) -> bytes:
    return _encode_marker(marker) + (len(payload) + 2).to_bytes(2) + payload


def _encode_marker(marker: int) -> bytes:
    return bytes([0xFF, marker])
