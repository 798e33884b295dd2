"""Tiles, the units in which an image is rendered and written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import cv2
import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image, Size

TILE_SIZE = 512
COLOR_SUBSAMPLING = 2


class Tile(NamedTuple):
    box: Box
    pixels: Image  # zero where uncovered
    alpha: Array | None  # uint8, 0 or 255; None if every pixel is covered
    color: Image | None = None  # RGB, subsampled by COLOR_SUBSAMPLING, in which case `pixels` is the luma


TileRenderer: TypeAlias = Callable[[Sequence[Box]], Iterator[Tile]]  # may yield the tiles in any order


def create_black_image(size: Size, dtype: np.dtype[Any], channel_count: int) -> Image:
    return np.zeros((*size[::-1], 3) if channel_count == 3 else size[::-1], dtype)


def subsample_plane(plane: Array, subsampling: int) -> Array:
    """Return the means of `plane` over squares of `subsampling` pixels, which is 1 or 2. The size is rounded up."""
    height, width = plane.shape[:2]
    return plane if subsampling == 1 else cv2.resize(plane, (-(-width // subsampling), -(-height // subsampling)))


def list_tile_boxes(size: Size, region: Box | None = None) -> list[Box]:
    """Return the tile boxes of an image of `size` that intersect `region`, in row-major order."""
    image_box = Box.from_size(size)
    tile_range = (region or image_box).intersect_box(image_box).get_cell_range(TILE_SIZE)
    return [
        Box(column, row, column + 1, row + 1).scale_coordinates(TILE_SIZE).intersect_box(image_box)
        for row in range(tile_range.top, tile_range.bottom)
        for column in range(tile_range.left, tile_range.right)
    ]


def assemble_tiles(tiles: Iterable[Tile], box: Box, dtype: np.dtype[Any], channel_count: int) -> tuple[Image, Array]:
    """Return the pixels and alpha of `box` from `tiles` that cover it."""
    alpha = np.zeros(box.size[::-1], np.uint8)
    image = create_black_image(box.size, dtype, channel_count)
    for tile in tiles:
        intersection = tile.box.intersect_box(box)
        source, destination = intersection.get_relative_slices(tile.box), intersection.get_relative_slices(box)
        image[destination] = tile.pixels[source]
        alpha[destination] = 255 if tile.alpha is None else tile.alpha[source]
    return image, alpha
