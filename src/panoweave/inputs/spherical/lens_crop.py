"""Splits a side-by-side dual-fisheye frame into one photo per lens."""

from msgspec.structs import replace

from panoweave.geometry.box import Box
from panoweave.geometry.types import Size
from panoweave.imaging.raster import Raster
from panoweave.model.photo import LensSide, Photo, PixelSource
from panoweave.record import Record
from panoweave.runtime.cache import CacheKey, get_pixel_cache


class CroppedSource(Record, eq=False):
    """A rectangle of a frame. The rectangles of one frame share its decode."""

    frame: PixelSource
    box: Box

    def decode_raster(self, scale: float) -> Raster:
        key: CacheKey[Raster] = CacheKey("cropped_frame", scale, transient=True)
        return crop_raster(
            get_pixel_cache().get_or_create(self.frame, key, lambda: self.frame.decode_raster(scale)), self.box
        )


def has_dual_fisheye_shape(photo: Photo) -> bool:
    """Whether `photo` is 2:1, or 16:9 with room for two circles at the top."""
    return not photo.planes and any(abs(photo.size[0] / photo.size[1] - ratio) < 0.005 for ratio in (2, 16 / 9))


def compute_lens_box(frame_size: Size, side: LensSide) -> Box:
    """Return the square that holds the image circle on `side`."""
    width, height = frame_size
    left = 0 if side == "left" else width - width // 2
    return Box(left, 0, left + width // 2, min(height, width // 2))


def crop_lens_photo(frame: Photo, side: LensSide) -> Photo:
    """Return the photo of one lens. Its masks are those of `frame`, and are cropped when they are decoded."""
    box = compute_lens_box(frame.size, side)
    return replace(
        frame,
        source=CroppedSource(frame.source, box),
        size=box.size,
        decode_settings=replace(frame.decode_settings, lens_side=side),
    )


def crop_raster(raster: Raster, box: Box) -> Raster:
    """Return the part of `raster` that shows `box`, in the coordinates of a photo that consists of `box` alone."""
    left, top, right, bottom = (edge * raster.scale + raster.offset[axis % 2] for axis, edge in enumerate(box))
    slices = Box(*map(round, (left, top, right, bottom))).slices
    alpha = None if raster.alpha is None else raster.alpha[slices]
    return Raster(raster.pixels[slices], raster.scale, (left - round(left), top - round(top)), alpha)
