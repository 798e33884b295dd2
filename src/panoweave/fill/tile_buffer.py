"""A random-access tile buffer for images of any size."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from msgspec import field
from msgspec.structs import replace

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Size
from panoweave.imaging.resampling import remap_image
from panoweave.imaging.tiles import TILE_SIZE, Tile, assemble_tiles, list_tile_boxes
from panoweave.record import Record
from panoweave.runtime.spill import SpilledArray, SpillFile


class _StoredTile(NamedTuple):
    """The location of a tile in the spill file."""

    pixels: SpilledArray
    alpha: SpilledArray | None  # None for an opaque tile


class TileBuffer(Record, eq=False):
    """An immutable tiled image, always with a channel axis.

    Pixels in missing tiles and outside `size` are invalid.
    """

    size: Size
    dtype: np.dtype[Any]
    channel_count: int
    spill_file: SpillFile
    stored_tiles: dict[Box, _StoredTile] = field(default_factory=dict)

    def replace_tiles(self, tiles: Iterable[Tile]) -> Self:
        """Return a copy with `tiles` replaced. This buffer is unchanged, so `tiles` may read from it lazily."""
        stored_tiles, write_array = dict(self.stored_tiles), self.spill_file.write_array
        for box, pixels, alpha, _ in tiles:
            pixels = pixels.reshape(pixels.shape[:2]) if self.channel_count == 1 else pixels
            if alpha is None or alpha.all():
                stored_tiles[box] = _StoredTile(write_array(pixels), None)
            elif alpha.any():
                stored_tiles[box] = _StoredTile(write_array(pixels), write_array(alpha))
        return replace(self, stored_tiles=stored_tiles)

    def create_empty(self, size: Size) -> Self:
        return replace(self, size=size, stored_tiles={})

    def find_incomplete_tiles(self, *regions: Box) -> list[Box]:
        """Return the boxes of the tiles that have an invalid pixel in one of `regions`."""
        intersecting = {box for region in regions if region.area for box in list_tile_boxes(self.size, region)}
        return [
            box
            for box in sorted(intersecting)
            if (box not in self.stored_tiles or self.stored_tiles[box].alpha)
            and any(not self.read_valid_mask(box.intersect_box(region)).all() for region in regions)
        ]

    def read_pixels(self, box: Box) -> Array:
        tiles = (
            Tile(region, self._read_region(stored.pixels, tile_box, region), None)
            for tile_box, region, stored in self._iterate_intersections(box)
        )
        pixels, _ = assemble_tiles(tiles, box, self.dtype, self.channel_count)
        return pixels.reshape(*pixels.shape[:2], self.channel_count)

    def read_valid_mask(self, box: Box) -> Array:
        valid_mask = np.zeros(box.size[::-1], bool)
        for tile_box, region, stored in self._iterate_intersections(box):
            slices = region.get_relative_slices(box)
            valid_mask[slices] = self._read_region(stored.alpha, tile_box, region) if stored.alpha else True
        return valid_mask

    def sample_pixels(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Return bicubic samples at the grids `x` and `y`, and a mask of those that use only valid pixels."""
        pixels, valid_mask = np.zeros((*x.shape, self.channel_count), self.dtype), np.zeros(x.shape, bool)
        width, height = self.size
        column_count = -(-width // TILE_SIZE)
        column = x.clip(0, width - 1).astype(np.int32) // TILE_SIZE
        row = y.clip(0, height - 1).astype(np.int32) // TILE_SIZE
        tile_labels = np.where((x > -1) & (x < width) & (y > -1) & (y < height), row * column_count + column + 1, 0)
        for tile_index in np.flatnonzero(np.bincount(tile_labels.ravel())[1:]).tolist():
            tile_mask = tile_labels == tile_index + 1
            slices = Box.from_mask(tile_mask).slices
            tile_row, tile_column = divmod(tile_index, column_count)
            tile_box = Box(tile_column, tile_row, tile_column + 1, tile_row + 1).scale_coordinates(TILE_SIZE)
            box = tile_box.add_margin(4).intersect_box(Box.from_size(self.size))
            coordinate_map = np.dstack([x[slices] - box.left, y[slices] - box.top]).astype(np.float32, copy=False)
            eroded_mask = cv2.erode(self.read_valid_mask(box).view(np.uint8), np.ones((5, 5), np.uint8))
            copy_mask = tile_mask[slices] & (remap_image(eroded_mask, coordinate_map, cv2.INTER_NEAREST) > 0)
            values = remap_image(self.read_pixels(box), coordinate_map, cv2.INTER_CUBIC)
            np.copyto(pixels[slices], np.atleast_3d(values), where=copy_mask[..., None])
            valid_mask[slices] |= copy_mask
        return pixels, valid_mask

    def _iterate_intersections(self, box: Box) -> Iterator[tuple[Box, Box, _StoredTile]]:
        """Yield the box, the intersection with `box` and the location of each stored tile that intersects `box`."""
        for tile_box in list_tile_boxes(self.size, box):
            if tile_box in self.stored_tiles and (region := tile_box.intersect_box(box)).area:
                yield tile_box, region, self.stored_tiles[tile_box]

    def _read_region(self, spilled: SpilledArray, tile_box: Box, region: Box) -> Array:
        rows, columns = region.get_relative_slices(tile_box)
        return self.spill_file.read_rows(spilled, rows)[:, columns]


def create_masked_tile(box: Box, pixels: Array, valid_mask: Array) -> Tile:
    return Tile(box, pixels, valid_mask.view(np.uint8) * np.uint8(255))
