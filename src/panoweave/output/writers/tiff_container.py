"""TIFF and BigTIFF container writer for already encoded pixel data.

tifffile cannot write an EXIF or GPS IFD, nor JPEG tiles without imagecodecs.
"""

import struct
from collections.abc import Iterable, Mapping
from typing import IO, Any, TypeAlias

import numpy as np
from PIL.ExifTags import Base as Tag

from panoweave.geometry.types import Array
from panoweave.inputs.decoders.header import ExifTagMap
from panoweave.output.metadata.source_tags import build_ifd

TiffFields: TypeAlias = dict[int, Any]  # bytes: ASCII; float: RATIONAL; NumPy arrays and integers: by dtype

_TYPE_ASCII, _TYPE_RATIONAL, _TYPE_UNDEFINED, _TYPE_DOUBLE = 2, 5, 7, 12
_TYPE_BY_ITEM_SIZE = {1: 1, 2: 3, 4: 4, 8: 16}


class TiffContainerWriter:
    """A writer that appends segments and image file directories (IFDs) to a little-endian TIFF file."""

    def __init__(self, file: IO[bytes], is_bigtiff: bool) -> None:
        self._file = file
        self._offset_format, self._count_format = ("Q", "Q") if is_bigtiff else ("I", "H")  # struct format codes
        self._header = b"II+\0\x08\0\0\0" + bytes(8) if is_bigtiff else b"II*\0" + bytes(4)
        self._next_ifd_pointer_offset = len(self._header) // 2
        file.write(self._header)

    def to_offset_array(self, values: Iterable[int]) -> Array:
        """Return `values` as an array of the file's offset type: uint32, or uint64 for BigTIFF."""
        return np.array(list(values), self._offset_format)

    def write_segments(self, segments: Iterable[bytes]) -> tuple[Array, Array]:
        """Write strips or tiles and return their offsets and byte counts."""
        spans = [(self._append_bytes(segment), len(segment)) for segment in segments]
        return self.to_offset_array(offset for offset, _ in spans), self.to_offset_array(length for _, length in spans)

    def write_tag_ifd(self, tags: ExifTagMap, group: int) -> Array:
        """Write an EXIF or GPS IFD and return the value of the field that points to it."""
        data = build_ifd(tags, group, self._header).tobytes(self._file.tell())
        return self.to_offset_array([self._append_bytes(data)])

    def write_ifd(self, fields: Mapping[int, Any], *, is_page: bool) -> int:
        """Write an IFD and return its offset.

        If `is_page`, it is linked into the main IFD chain; otherwise a SubIFDs field must reference it.
        """
        entries = b"".join(self._encode_entry(tag, fields[tag]) for tag in sorted(fields))
        next_ifd_pointer = struct.pack(f"<{self._offset_format}", 0)
        offset = self._append_bytes(struct.pack(f"<{self._count_format}", len(fields)) + entries + next_ifd_pointer)
        if is_page:
            end_offset = self._file.tell()
            self._file.seek(self._next_ifd_pointer_offset)
            self._file.write(struct.pack(f"<{self._offset_format}", offset))
            self._file.seek(end_offset)
            self._next_ifd_pointer_offset = end_offset - len(next_ifd_pointer)
        return offset

    def _encode_entry(self, tag: int, value: Any) -> bytes:
        if isinstance(value, bytes):
            field_type, count, data = _TYPE_ASCII, len(value) + 1, value + b"\0"
        elif isinstance(value, float):
            denominator = int(2**31 / max(value, 1))
            field_type, count, data = _TYPE_RATIONAL, 1, struct.pack("<II", round(value * denominator), denominator)
        elif (values := np.asarray(value)).dtype == np.float64:
            field_type, count, data = _TYPE_DOUBLE, values.size, values.astype("<f8").tobytes()
        else:
            field_type = _TYPE_UNDEFINED if tag == Tag.InterColorProfile else _TYPE_BY_ITEM_SIZE[values.itemsize]
            count, data = values.size, values.astype(f"<u{values.itemsize}").tobytes()
        inline_size = struct.calcsize(f"<{self._offset_format}")
        if len(data) <= inline_size:
            value_or_offset = data.ljust(inline_size, b"\0")
        else:
            value_or_offset = struct.pack(f"<{self._offset_format}", self._append_bytes(data))
        return struct.pack(f"<HH{self._offset_format}", tag, field_type, count) + value_or_offset

    def _append_bytes(self, data: bytes) -> int:
        offset = self._file.tell()
        self._file.write(data)
        self._file.write(bytes(len(data) % 2))  # TIFF offsets must be even
        return offset
