"""Camera RAW decoding to 16 bits with sRGB primaries. Requires the `raw` extra."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from PIL.JpegImagePlugin import JpegImageFile

from panoweave.errors import format_missing_extra_message
from panoweave.geometry.types import Array
from panoweave.imaging.raster import GAMMA
from panoweave.inputs.decoders.base import DecodeError, FileSource
from panoweave.inputs.decoders.color_space import SRGB_PRIMARIES_CODE, create_gamma_profile
from panoweave.inputs.decoders.header import ExifTagMap, ImageHeader, read_exif_tags

_ORIENTATION_BY_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)


class RawSource(FileSource):
    white_balance: tuple[float, ...] = ()
    has_color_mosaic: bool = True  # half-size decoding requires a color filter array

    def select_reduction(self, scale: float) -> int:
        return 2 if scale <= 0.5 and self.has_color_mosaic else 1

    def read_stored_pixels(self, reduction: int) -> Array:
        with self.open_stream() as stream, _open_raw(self.path, stream) as raw:
            pixels: Array = raw.postprocess(
                output_bps=16,
                gamma=(GAMMA, 0),  # a pure power law, which `convert_pixels` inverts exactly
                user_wb=list(self.white_balance),
                no_auto_bright=True,
                adjust_maximum_thr=0,  # keeps the white level independent of image content
                user_flip=0,
                half_size=reduction == 2,
            )
        return pixels


def read_header(path: Path, stream: BinaryIO) -> ImageHeader:
    with _open_raw(path, stream) as raw:
        size, orientation = (raw.sizes.width, raw.sizes.height), _ORIENTATION_BY_FLIP[raw.sizes.flip & 7]
        white_balance = raw.camera_whitebalance if all(raw.camera_whitebalance[:3]) else raw.daylight_whitebalance
        is_gray = raw.num_colors == 1
        has_color_mosaic = raw.raw_pattern is not None and not is_gray
        source = RawSource(path, size, orientation, is_gray, tuple(white_balance), has_color_mosaic)
        tags = read_exif_tags(stream) or _read_thumbnail_tags(raw)
        icc_profile = None if is_gray else create_gamma_profile(SRGB_PRIMARIES_CODE)
        return ImageHeader((source,), tags, icc_profile=icc_profile, white_balance=source.white_balance)


def _read_thumbnail_tags(raw: Any) -> ExifTagMap:
    """Return the EXIF tags of the embedded JPEG, where RAW formats that are not TIFF-based store them."""
    with suppress(Exception), JpegImageFile(io.BytesIO(raw.extract_thumb().data)) as thumbnail:
        return read_exif_tags(thumbnail.info.get("exif"))
    return {}


def _open_raw(path: Path, stream: BinaryIO) -> Any:
    try:
        import rawpy
    except ImportError:
        raise DecodeError(path, format_missing_extra_message("reading camera RAW", "raw")) from None
    return rawpy.imread(stream if isinstance(stream, io.BytesIO) else str(path))  # a path is read lazily
