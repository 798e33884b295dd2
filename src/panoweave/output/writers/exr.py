"""OpenEXR writer: 32-bit float scanlines with ZIP compression, in parallel.

The Python binding of the OpenEXR library requires the entire image in memory, except in its deprecated interface.
"""

import math
import struct
from pathlib import Path

import numpy as np

from panoweave.composite.canvas.selection import is_full_sphere
from panoweave.geometry.types import Array, Image
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.tiled_image import TiledImage
from panoweave.output.deflate import compress_array
from panoweave.output.linear_light import convert_to_linear_srgb
from panoweave.output.metadata.exif import build_text_fields
from panoweave.output.settings import EncoderSettings
from panoweave.output.strips import render_strips
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically

_MAGIC_AND_VERSION = b"v/1\x01\x02\0\0\0"
_PIXEL_TYPE_FLOAT, _COMPRESSION_ZIP, _ROWS_PER_BLOCK = 2, 3, 16


def write_image(image: TiledImage, path: Path, settings: EncoderSettings, executor: Executor) -> None:
    linear_image, offsets = convert_to_linear_srgb(image), list[int]()
    strips = render_strips(linear_image, path, settings.memory_bytes, executor, include_alpha=not image.is_opaque)
    with write_atomically(path, force=settings.force) as temporary_path, temporary_path.open("wb") as file:
        table_offset = file.write(_encode_header(image, settings))
        file.write(bytes(8 * math.ceil(image.canvas.size[1] / _ROWS_PER_BLOCK)))
        for blocks in executor.pipe_tasks(_compress_strip, strips):
            for block in blocks:
                offsets.append(file.tell())
                file.writelines([struct.pack("<ii", (len(offsets) - 1) * _ROWS_PER_BLOCK, len(block)), block])
        file.seek(table_offset)
        file.write(np.array(offsets, "<u8").tobytes())


def _encode_header(image: TiledImage, settings: EncoderSettings) -> bytes:
    channel_names = "A" * (not image.is_opaque) + ("BGR" if image.channel_count == 3 else "Y")  # alphabetical order
    channels = b"".join(struct.pack("<cxi4xii", name.encode(), _PIXEL_TYPE_FLOAT, 1, 1) for name in channel_names)
    window = struct.pack("<4i", 0, 0, image.canvas.size[0] - 1, image.canvas.size[1] - 1)
    text_fields = {"software": SOFTWARE_NAME} | build_text_fields(image, settings)
    attributes = [
        *((name, "string", text.encode()) for name, text in text_fields.items()),
        ("channels", "chlist", channels + b"\0"),
        ("compression", "compression", bytes([_COMPRESSION_ZIP])),
        ("dataWindow", "box2i", window),
        ("displayWindow", "box2i", window),
        ("lineOrder", "lineOrder", b"\0"),
        ("pixelAspectRatio", "float", struct.pack("<f", 1)),
        ("screenWindowCenter", "v2f", bytes(8)),
        ("screenWindowWidth", "float", struct.pack("<f", 1)),
    ]
    if is_full_sphere(image.canvas):
        attributes.append(("envmap", "envmap", b"\0"))  # a latitude-longitude map
    entries = (f"{name}\0{kind}\0".encode() + struct.pack("<i", len(value)) + value for name, kind, value in attributes)
    return _MAGIC_AND_VERSION + b"".join(entries) + b"\0"


def _compress_strip(strip: Image) -> list[bytes]:
    rows = np.moveaxis(np.atleast_3d(strip)[..., ::-1], 2, 1)  # row, channel, column
    return [_compress_block(rows[top : top + _ROWS_PER_BLOCK]) for top in range(0, len(rows), _ROWS_PER_BLOCK)]


def _compress_block(rows: Array) -> bytes:
    """Deflate the differences of the even bytes followed by the odd bytes, unless that is longer than `rows`."""
    data = np.ascontiguousarray(rows, "<f4").reshape(-1).view(np.uint8)
    residuals = np.concatenate([data[::2], data[1::2]])
    residuals[1:] = np.diff(residuals) + np.uint8(128)
    compressed = compress_array(residuals)
    return compressed if len(compressed) < len(data) else data.tobytes()
