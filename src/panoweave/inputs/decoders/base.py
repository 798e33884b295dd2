"""Pixel sources backed by an image file or an array."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.geometry.orientation import Orientation
from panoweave.geometry.types import Array, Size
from panoweave.imaging.raster import Raster, convert_pixels
from panoweave.inputs.decoders.color_space import tone_map_hdr
from panoweave.model.photo import PixelSource, format_size
from panoweave.record import Record

CORRUPT_FILE_REASON = "it is damaged or truncated"
_MAX_AVERAGED_PLANE_COUNT = 8

if "OPENCV_LOG_LEVEL" not in os.environ:  # silence the decoders' warnings about unknown tags
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


class DecodeError(PanoweaveError):
    """An input that cannot be decoded, with the `reason`."""

    def __init__(self, photo: object, reason: str) -> None:
        super().__init__(photo, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.reason}."


@contextmanager
def translate_decode_errors(path: Path, reason: str = CORRUPT_FILE_REASON) -> Iterator[None]:
    """Re-raise the arbitrary exceptions of third-party decoders as a `DecodeError` for `path`."""
    try:
        yield
    except (PanoweaveError, MemoryError):
        raise
    except Exception as error:
        os_error_text = getattr(error, "strerror", None)
        raise DecodeError(path, f"it cannot be read ({os_error_text})" if os_error_text else reason) from error


def open_stream(path: Path, data: bytes | None) -> BinaryIO:
    """Open the contents `data` of a file or, if that is None, the file at `path`."""
    return path.open("rb") if data is None else io.BytesIO(data)


class _FileSourceKeywords(Record, kw_only=True):
    hdr_transfer: int | None = None  # H.273 code of PQ or HLG
    data: bytes | None = None  # if set, `path` is only a name


class FileSource(_FileSourceKeywords):
    """A file decoded by OpenCV. Subclasses override `read_stored_pixels` and optionally `select_reduction`."""

    path: Path
    stored_size: Size
    orientation: int = 1
    is_gray: bool = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.path}>"

    @property
    def size(self) -> Size:
        return Orientation.from_exif(self.orientation).transform_size(self.stored_size)

    def decode_raster(self, scale: float) -> Raster:
        reduction = self.select_reduction(scale)
        with translate_decode_errors(self.path):
            pixels = self.read_stored_pixels(reduction)
        if np.abs(np.array(pixels.shape[1::-1]) - np.array(self.stored_size) / reduction).max() >= 1:
            raise DecodeError(
                self.path, f"its decoded size differs from the {format_size(self.stored_size)} in its header"
            )
        if self.hdr_transfer:
            pixels = tone_map_hdr(pixels, self.hdr_transfer)
        return self._apply_orientation(pixels, reduction)

    def open_stream(self) -> BinaryIO:
        return open_stream(self.path, self.data)

    def read_bytes(self) -> bytes:
        return self.path.read_bytes() if self.data is None else self.data

    def select_reduction(self, scale: float) -> int:
        """Return the integer downscale factor that the decoder can apply natively for `scale`."""
        return 1

    def read_stored_pixels(self, reduction: int) -> Array:
        """Return gray or RGB pixels, with optional alpha, in stored orientation and downscaled by `reduction`."""
        pixels = cv2.imdecode(np.frombuffer(self.read_bytes(), np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise DecodeError(self.path, CORRUPT_FILE_REASON)
        if pixels.ndim == 2 or pixels.shape[2] == 2:
            return pixels
        if self.is_gray:
            return pixels[..., ::3]  # OpenCV expands gray with alpha to four channels
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)

    def _apply_orientation(self, pixels: Array, reduction: int) -> Raster:
        transposed, mirror_x, mirror_y = Orientation.from_exif(self.orientation)
        if transposed:
            pixels = cv2.transpose(pixels)
        if mirror_x or mirror_y:
            pixels = cv2.flip(pixels, mirror_x - 2 * mirror_x * mirror_y)
        # A reduced decode rounds its size up, and mirroring moves that padding to the left or top.
        padding = (pixels.shape[1] - self.size[0] / reduction, pixels.shape[0] - self.size[1] / reduction)
        return create_raster(pixels, 1 / reduction, (mirror_x * padding[0], mirror_y * padding[1]))


class MeanSource(Record):
    """The mean of several planes, used for alignment since any one plane of a tile may be textureless."""

    planes: tuple[PixelSource, ...]

    def decode_raster(self, scale: float) -> Raster:
        sampled_planes = self.planes[:: -(-len(self.planes) // _MAX_AVERAGED_PLANE_COUNT)]
        rasters = [plane.decode_raster(1.0).resize_to_scale(min(scale, 1.0)) for plane in sampled_planes]
        first_raster, channel_count = rasters[0], 3 if any(raster.pixels.ndim == 3 for raster in rasters) else 1
        dtype = first_raster.pixels.dtype
        mean = np.mean([convert_pixels(raster.pixels, dtype, channel_count) for raster in rasters], 0, np.float32)
        pixels = (mean if dtype.kind == "f" else np.rint(mean)).astype(dtype)
        alphas = [raster.alpha for raster in rasters if raster.alpha is not None]
        return Raster(pixels, first_raster.scale, alpha=np.minimum.reduce(alphas) if alphas else None)


class ArraySource(Record, eq=False):
    pixels: Array

    def decode_raster(self, scale: float) -> Raster:
        return create_raster(self.pixels)


def create_raster(pixels: Array, scale: float = 1.0, offset: tuple[float, float] = (0.0, 0.0)) -> Raster:
    """Return a gray or RGB raster of uint8, uint16 or float32, with any alpha channel of `pixels` split off.

    NaN and infinite pixels are transparent, and get the mean value so that they add no false contrast.
    """
    alpha = None
    if pixels.ndim == 3 and pixels.shape[2] in (2, 4):
        opaque_mask = pixels[..., -1] >= (np.iinfo(pixels.dtype).max / 2 if pixels.dtype.kind in "ui" else 0.5)
        pixels, alpha = pixels[..., :-1], None if opaque_mask.all() else opaque_mask.view(np.uint8) * np.uint8(255)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype not in (np.uint8, np.uint16):
        with np.errstate(over="ignore"):
            pixels = pixels.astype(np.float32, copy=False)
        if not (finite_mask := np.isfinite(pixels)).all():
            pixels = np.where(finite_mask, pixels, np.float32(pixels[finite_mask].mean() if finite_mask.any() else 0))
            valid_alpha = np.where(np.atleast_3d(finite_mask).all(2), np.uint8(255), np.uint8(0))
            alpha = valid_alpha if alpha is None else alpha & valid_alpha
    return Raster(np.ascontiguousarray(pixels), scale, offset, alpha)
