"""The lazily rendered image that writers consume."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Image
from panoweave.imaging.raster import convert_pixels
from panoweave.imaging.tiles import Tile, TileRenderer
from panoweave.model.alignment import Alignment
from panoweave.record import Record


class TiledImage(Record, eq=False):
    """An image whose tiles are rendered on demand."""

    canvas: Canvas
    dtype: np.dtype[Any]  # uint8, uint16 or float32
    channel_count: int  # 1 or 3
    alignment: Alignment
    render_tiles: TileRenderer
    is_inpainted: bool = False  # some pixels are inpainted
    is_opaque: bool = False  # every pixel is valid, so no alpha channel is needed
    description: str = ""  # how the values were processed; PNG, TIFF and OME files record it
    layers: Sequence["ImageLayer"] = ()  # bottom first, for formats with layers

    def map_pixels(self, convert: Callable[[Image], Image], dtype: Any) -> "TiledImage":
        """Return an image of `dtype` that applies `convert` to each rendered tile."""

        def render_tiles(boxes: Sequence[Box]) -> Iterator[Tile]:
            return (tile._replace(pixels=convert(tile.pixels)) for tile in self.render_tiles(boxes))

        return replace(self, dtype=np.dtype(dtype), render_tiles=render_tiles)

    def to_uint8(self, tone_map: Callable[[Image], Image]) -> "TiledImage":
        """Return an 8-bit image that applies `tone_map` to each rendered tile."""
        return self.map_pixels(tone_map, np.uint8)


class ImageLayer(Record, eq=False):
    """One warped photo. Its images cover `box`."""

    name: str
    box: Box  # in pixels of the panorama
    image: TiledImage
    mask: TiledImage | None = None  # uint8; 255 where the panorama shows this photo


def unify_planes(planes: Sequence[TiledImage]) -> list[TiledImage]:
    """Return `planes` with a common dtype and channel count, as one file requires. Values are not scaled."""
    dtype, channel_count = np.result_type(*{plane.dtype for plane in planes}), max(p.channel_count for p in planes)

    def convert_tile(pixels: Image) -> Image:
        return convert_pixels(pixels, pixels.dtype, channel_count).astype(dtype)

    return [
        plane
        if (plane.dtype, plane.channel_count) == (dtype, channel_count)
        else replace(plane.map_pixels(convert_tile, dtype), channel_count=channel_count)
        for plane in planes
    ]
