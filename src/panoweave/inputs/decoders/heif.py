"""HEIC and HEIF decoding. Requires the `heif` extra."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from panoweave.errors import format_missing_extra_message
from panoweave.geometry.types import Array
from panoweave.inputs.decoders.base import DecodeError, FileSource
from panoweave.inputs.decoders.color_space import ColorCodes
from panoweave.inputs.decoders.header import ImageHeader, read_exif_tags


class HeifSource(FileSource):
    def read_stored_pixels(self, reduction: int) -> Array:
        with self.open_stream() as stream:
            return np.array(_open_heif(self.path, stream))


def read_header(path: Path, stream: BinaryIO) -> ImageHeader:
    file = _open_heif(path, stream)
    info, nclx = file.info, file.info.get("nclx_profile")
    codes = ColorCodes(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else ColorCodes()
    # The decoder applies the orientation from the container's boxes, which the EXIF tag only duplicates.
    source = HeifSource(path, file.size, is_gray=file.mode[0] in "LI", hdr_transfer=codes.hdr_transfer)
    icc_profile = codes.select_profile(info.get("icc_profile"))
    return ImageHeader((source,), read_exif_tags(info.get("exif")), info.get("xmp") or b"", icc_profile)


def _open_heif(path: Path, stream: BinaryIO) -> Any:
    try:
        import pillow_heif
    except ImportError:
        raise DecodeError(path, format_missing_extra_message("reading HEIC", "heif")) from None
    return pillow_heif.open_heif(stream, convert_hdr_to_8bit=False)
