"""Photos that are passed as objects: arrays, PIL images, and the contents of image files."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TypeAlias, TypeGuard

import numpy as np
from msgspec.structs import replace
from PIL import Image

from panoweave.errors import UsageError
from panoweave.geometry.types import Array
from panoweave.imaging.raster import get_white_level
from panoweave.inputs.decoders.base import DecodeError, translate_decode_errors
from panoweave.inputs.decoders.header import parse_capture_metadata, read_exif_tags, select_exif_profile
from panoweave.inputs.decoders.registry import open_array, open_file, read_header
from panoweave.model.photo import DecodeSettings, ExcludedPhoto, Photo

InMemoryInput: TypeAlias = Array | Image.Image | bytes | bytearray | memoryview | IO[bytes]

MAX_BAND_COUNT = 1024
_ARRAY_MODES = ("L", "LA", "RGB", "RGBA", "F", "I", "I;16", "I;16L", "I;16B")


def is_in_memory_input(item: object) -> TypeGuard[InMemoryInput]:
    return isinstance(item, np.ndarray | Image.Image | bytes | bytearray | memoryview) or hasattr(item, "read")


def open_in_memory_inputs(items: Mapping[int, InMemoryInput]) -> list[Photo | ExcludedPhoto]:
    """Return a photo for each of `items`, given by input index, or the reason why it cannot be decoded."""
    arrays = {index: _validate_array(item, index) for index, item in items.items() if isinstance(item, np.ndarray)}
    has_alpha = _is_last_channel_alpha([pixels for pixels in arrays.values() if pixels.shape[2:] in ((2,), (4,))])
    results: list[Photo | ExcludedPhoto] = []
    for index, item in items.items():
        if isinstance(item, np.ndarray):
            results.append(open_array(arrays[index], index, has_alpha))
            continue
        try:
            results.append(_open_pil_image(item, index) if isinstance(item, Image.Image) else _open_bytes(item, index))
        except DecodeError as error:
            results.append(ExcludedPhoto(f"array {index}", error.reason))
    return results


def _validate_array(pixels: Array, input_index: int) -> Array:
    """Return `pixels` in native byte order."""
    has_valid_shape = pixels.ndim == 2 or (pixels.ndim == 3 and 1 <= pixels.shape[2] <= MAX_BAND_COUNT)
    dtype = pixels.dtype.newbyteorder("=")
    if not has_valid_shape or not (dtype in (np.uint8, np.uint16) or dtype.kind == "f"):
        raise UsageError(
            f"Array {input_index} is {pixels.dtype} of shape {pixels.shape}. Expected uint8, uint16 or float "
            "of shape (height, width) or (height, width, 3)."
        )
    return pixels.astype(dtype, copy=False)


def _is_last_channel_alpha(arrays: list[Array]) -> bool:
    """Return whether most nonzero values of the last channel are fully opaque, which is not true of a band."""
    channels = [pixels[::3, ::3, -1] for pixels in arrays]
    opaque_count = sum(np.count_nonzero(channel == get_white_level(channel.dtype)) for channel in channels)
    return bool(2 * opaque_count > sum(map(np.count_nonzero, channels)))


def _open_pil_image(image: Image.Image, input_index: int) -> Photo:
    from PIL import ImageOps

    with translate_decode_errors(Path(f"array {input_index}")):
        tags, upright = read_exif_tags(image.getexif()), ImageOps.exif_transpose(image)
        icc_profile = image.info.get("icc_profile") or select_exif_profile(tags)
        if image.mode in ("CMYK", "LAB"):
            from panoweave.inputs.decoders.icc import convert_to_srgb

            upright, icc_profile = convert_to_srgb(upright), None
        elif image.mode not in _ARRAY_MODES:
            upright = upright.convert("RGBA" if image.has_transparency_data else "L" if image.mode == "1" else "RGB")
        pixels = np.asarray(upright)
    photo = open_array(pixels.astype(pixels.dtype.newbyteorder("="), copy=False), input_index)
    capture = parse_capture_metadata(tags, image.info.get("xmp", b""), photo.size)
    return replace(photo, capture=capture, icc_profile=icc_profile)


def _open_bytes(item: bytes | bytearray | memoryview | IO[bytes], input_index: int) -> Photo:
    if isinstance(item, io.TextIOBase):
        raise UsageError(f"Input {input_index} is a file in text mode. Open it with mode='rb'.")
    name = Path(f"array {input_index}{Path(str(getattr(item, 'name', ''))).suffix}")  # the suffix identifies RAW
    with translate_decode_errors(name, "it cannot be read"):
        data = bytes(item) if isinstance(item, bytes | bytearray | memoryview) else item.read()
    return replace(open_file([read_header(name, data)], DecodeSettings()), path=None, input_index=input_index)
