"""Zlib streams whose parts are compressed in parallel.

ISA-L would be two to three times as fast, but its output depends on memory addresses, so files would differ.
"""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from panoweave.geometry.types import Array

ZLIB_HEADER = b"\x78\x01"
_FINAL_BLOCK = b"\x03\x00"
_ADLER_MODULUS = 65521


class StreamPart(NamedTuple):
    """The uncompressed bytes of one part of a stream."""

    checksum: int  # Adler-32
    length: int


def compress_array(values: Array) -> bytes:
    """Return a complete zlib stream of the contiguous `values`."""
    import imagecodecs  # its libdeflate is twice as fast as zlib, but cannot write parts of a stream

    return bytes(imagecodecs.deflate_encode(values.tobytes(), 1))


def compress_part(values: Array) -> tuple[bytes, StreamPart]:
    """Return Deflate blocks of the contiguous `values`. A stream is `ZLIB_HEADER`, such blocks and a trailer."""
    # Photos contain few repeated sequences, so run-length matching is fastest and compresses almost as well.
    compressor = zlib.compressobj(1, wbits=-15, memLevel=9, strategy=zlib.Z_RLE)
    data = compressor.compress(values.data) + compressor.flush(zlib.Z_SYNC_FLUSH)
    return data, StreamPart(zlib.adler32(values.data), values.nbytes)


def encode_trailer(parts: Iterable[StreamPart]) -> bytes:
    """Return the end of the stream of `parts`, with their combined checksum."""
    high, low = 0, 1
    for part in parts:
        part_high, part_low = divmod(part.checksum, 1 << 16)
        high = (high + part_high + part.length * (low - 1)) % _ADLER_MODULUS
        low = (low + part_low - 1) % _ADLER_MODULUS
    return _FINAL_BLOCK + (high << 16 | low).to_bytes(4)
