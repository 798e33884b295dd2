"""JPEG, PNG, WebP, AVIF and similar formats. Pillow reads the headers; faster libraries decode the pixels."""

import io
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import simplejpeg
from PIL import Image, JpegImagePlugin

from panoweave.geometry.types import Array
from panoweave.inputs.decoders.base import CORRUPT_FILE_REASON, DecodeError, FileSource
from panoweave.inputs.decoders.color_space import find_color_codes
from panoweave.inputs.decoders.header import ImageHeader, get_exif_orientation, read_exif_tags, select_exif_profile
from panoweave.model.photo import format_size

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_MAX_JPEG_PIXELS_PER_BYTE = 512  # one bit per 8 × 8 block
_PILLOW_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "PPM", "JPEG2000", "TIFF"]
_COLOR_CODE_SEARCH_BYTES = 1 << 16
_PIXEL_LIMIT_LOCK = threading.Lock()


class JpegSource(FileSource):
    """A JPEG decoded directly into its array. OpenCV makes a copy, which takes 50% longer for a large photo."""

    def select_reduction(self, scale: float) -> int:
        return max(factor for factor in (1, 2, 4, 8) if factor * scale <= 1 or factor == 1)

    def read_stored_pixels(self, reduction: int) -> Array:
        data = self.read_bytes()
        with suppress(ValueError):
            return self._decode_strictly(data, reduction)
        from panoweave.inputs.decoders import jpeg_recovery

        data = jpeg_recovery.remove_harmless_deviations(data)
        try:
            return self._decode_strictly(data, reduction)
        except ValueError as error:
            warning = str(error)
        # Unread scan data is either a camera's padding or the result of a decoder that lost synchronization.
        if (
            jpeg_recovery.is_damage_warning(warning, "progressive" in open_pillow_image(io.BytesIO(data)).info)
            or _is_jpeg_truncated(data)
            or ("extraneous" in warning and jpeg_recovery.has_block_row_discontinuity(_decode_jpeg_luma(data)))
        ):
            raise DecodeError(self.path, CORRUPT_FILE_REASON)
        return _decode_jpeg_with_pillow(data, reduction)

    def _decode_strictly(self, data: bytes, reduction: int) -> Array:
        """Raise `ValueError` at the first warning of libjpeg."""
        width, height = (-(-side // reduction) for side in self.stored_size)
        pixels: Array = simplejpeg.decode_jpeg(
            data, "GRAY" if self.is_gray else "RGB", min_height=height, min_width=width
        )
        return pixels[..., 0] if self.is_gray else pixels


class AvifSource(FileSource):
    def read_stored_pixels(self, reduction: int) -> Array:
        pixels = super().read_stored_pixels(reduction)
        if pixels.dtype == np.uint8:
            return pixels
        data = self.read_bytes()
        is_12_bit = data[data.index(b"av1C") + 6] & 0x20
        return np.rint(pixels * np.float32(65535 / (4095 if is_12_bit else 1023))).astype(np.uint16)


class CmykJpegSource(JpegSource):
    """A CMYK JPEG, converted to sRGB with its profile."""

    def select_reduction(self, scale: float) -> int:
        return 1

    def read_stored_pixels(self, reduction: int) -> Array:
        from panoweave.inputs.decoders.icc import convert_to_srgb

        super().read_stored_pixels(8)  # detects damage, which Pillow ignores
        with open_pillow_image(io.BytesIO(self.read_bytes())) as image:
            return np.array(convert_to_srgb(image))


def read_header(path: Path, stream: BinaryIO) -> ImageHeader:
    is_jpeg = stream.read(len(_JPEG_SIGNATURE)) == _JPEG_SIGNATURE  # includes MPO: a JPEG with a preview
    stream.seek(0)
    with open_pillow_image(stream, is_jpeg) as image:
        info, size = image.info, image.size
    tags = read_exif_tags(info.get("exif"))
    if is_jpeg and size[0] * size[1] > _MAX_JPEG_PIXELS_PER_BYTE * stream.seek(0, os.SEEK_END):
        raise DecodeError(path, f"the file is too short for the {format_size(size)} pixels in its header")
    stream.seek(0)
    file_start = stream.read(_COLOR_CODE_SEARCH_BYTES) if image.format in ("AVIF", "PNG") else b""
    is_cmyk, codes = image.mode == "CMYK", find_color_codes(file_start)
    source_class = (
        CmykJpegSource
        if is_cmyk and is_jpeg
        else JpegSource
        if is_jpeg
        else AvifSource
        if image.format == "AVIF"
        else FileSource
    )
    is_gray = Image.getmodebase(image.mode) == "L" or _is_gray_alpha_png(file_start)
    source = source_class(path, size, get_exif_orientation(tags), is_gray, hdr_transfer=codes.hdr_transfer)
    comment = info.get("Software") or info.get("comment", b"")
    comment = comment.decode("latin-1") if isinstance(comment, bytes) else comment
    icc_profile = None if is_cmyk else codes.select_profile(info.get("icc_profile") or select_exif_profile(tags))
    return ImageHeader((source,), tags, info.get("xmp", b""), icc_profile, comment)


def open_pillow_image(file: Path | BinaryIO, is_jpeg: bool = False) -> Image.Image:
    """Open `file` without Pillow's pixel limit, which rejects 200-megapixel phone photos.

    `validate_photo_size` applies the library's own limit before any decode. `is_jpeg` skips format detection,
    which imports the plugins of four other formats.
    """
    with _PIXEL_LIMIT_LOCK:
        saved_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return JpegImagePlugin.JpegImageFile(file) if is_jpeg else Image.open(file, formats=_PILLOW_FORMATS)
        finally:
            Image.MAX_IMAGE_PIXELS = saved_limit


def _is_gray_alpha_png(signature: bytes) -> bool:
    """Check the PNG color type directly, since Pillow reports 16-bit gray with alpha as RGBA."""
    return signature.startswith(b"\x89PNG") and signature[25] == 4


def _decode_jpeg_with_pillow(data: bytes, reduction: int) -> Array:
    with open_pillow_image(io.BytesIO(data)) as image:
        image.draft(None, (image.width // reduction, image.height // reduction))
        return np.array(image)


def _decode_jpeg_luma(data: bytes) -> Array:
    with open_pillow_image(io.BytesIO(data)) as image:
        image.draft("L", None)
        return np.array(image.convert("L"))


def _is_jpeg_truncated(data: bytes) -> bool:
    """Return whether extra scan data changes the image; a decoder fills missing blocks with mid-gray."""
    end_marker_offset = data.rfind(b"\xff\xd9")
    padded_data = data[:end_marker_offset] + bytes(range(255)) + data[end_marker_offset:]
    return not np.array_equal(_decode_jpeg_with_pillow(data, 8), _decode_jpeg_with_pillow(padded_data, 8))
