"""Reassembly of unordered tiles into full-width strips, top to bottom, for scanline formats."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image
from panoweave.imaging.raster import get_white_level
from panoweave.imaging.tiles import COLOR_SUBSAMPLING, TILE_SIZE, Tile, list_tile_boxes
from panoweave.model.tiled_image import TiledImage
from panoweave.runtime.executor import Executor
from panoweave.runtime.spill import SpilledArray, SpillFile

logger = logging.getLogger(__name__)

STRIP_PIXEL_COUNT = 1 << 20
MEMORY_BUDGET_DIVISOR = 16  # buffered tiles beyond memory / divisor spill to disk


def compute_strip_height(width: int) -> int:
    """Return a power of two, so that strips divide a tile row evenly and contain whole JPEG MCUs."""
    return min(TILE_SIZE, 1 << max(16, STRIP_PIXEL_COUNT // width).bit_length() - 1)


def render_strips(
    image: TiledImage, output_path: Path, memory_bytes: int, executor: Executor, *, include_alpha: bool
) -> Iterator[Image]:
    """Yield the strips of `render_strip_planes` for an image of one plane. `include_alpha` appends an alpha channel."""

    def render_tiles(boxes: Sequence[Box]) -> Iterator[Tile]:
        return (tile._replace(pixels=append_alpha_channel(tile)) for tile in image.render_tiles(boxes))

    source_image = replace(image, render_tiles=render_tiles) if include_alpha else image
    return (pixels for (pixels,) in render_strip_planes(source_image, output_path, memory_bytes, executor))


def render_strip_planes(
    image: TiledImage, output_path: Path, memory_bytes: int, executor: Executor
) -> Iterator[tuple[Image, ...]]:
    """Yield the `pixels`, and the `color` if tiles have it, of strips of `compute_strip_height` rows or fewer.

    Tiles that exceed a fraction of `memory_bytes` spill to the directory of `output_path`.
    """
    width, boxes, top = image.canvas.size[0], list_tile_boxes(image.canvas.size), 0
    received_width_by_top = Counter[int]()
    row_buffers: list[_TileRowBuffer] = []
    with ExitStack() as stack:
        for completed_count, tile in enumerate(image.render_tiles(boxes), 1):
            planes = [(tile.pixels, 1)] + ([] if tile.color is None else [(tile.color, COLOR_SUBSAMPLING)])
            for _, subsampling in planes[len(row_buffers) :]:
                spill_file = stack.enter_context(closing(SpillFile(output_path.parent)))
                budget_bytes = memory_bytes // MEMORY_BUDGET_DIVISOR // len(planes)
                row_buffers.append(_TileRowBuffer(width, subsampling, spill_file, budget_bytes))
            for row_buffer, (pixels, _) in zip(row_buffers, planes, strict=True):
                row_buffer.add_tile(tile.box, pixels)
            received_width_by_top[tile.box.top] += tile.box.size[0]
            while received_width_by_top[top] == width:
                plane_strips = [row_buffer.pop_strips(top, compute_strip_height(width)) for row_buffer in row_buffers]
                for strip in zip(*plane_strips, strict=True):
                    yield strip
                    executor.job.report_progress(completed_count, len(boxes))
                top += TILE_SIZE


def append_alpha_channel(tile: Tile) -> Array:
    """Return the pixels of `tile` with a binary alpha channel of the same dtype appended."""
    dtype = tile.pixels.dtype
    opaque_value = dtype.type(get_white_level(dtype))
    alpha = np.full(tile.pixels.shape[:2], opaque_value) if tile.alpha is None else (tile.alpha > 0) * opaque_value
    return cv2.merge([*cv2.split(tile.pixels), alpha])  # 14 times as fast as `np.dstack`


class _TileRowBuffer:
    """One plane of tile rows, by top coordinate: in memory up to `budget_bytes`, then in slots of `spill_file`."""

    def __init__(self, width: int, subsampling: int, spill_file: SpillFile, budget_bytes: int) -> None:
        self._width, self._subsampling = -(-width // subsampling), subsampling
        self._spill_file, self._available_bytes = spill_file, budget_bytes
        self._memory_rows: dict[int, Array] = {}
        self._spilled_rows: dict[int, dict[Box, SpilledArray]] = {}
        self._free_offsets: list[int] = []
        self._end_offset = 0

    def add_tile(self, box: Box, pixels: Array) -> None:
        if box.top not in self._memory_rows and box.top not in self._spilled_rows:
            self._allocate_row(box.top, pixels)
        if box.top in self._memory_rows:
            self._memory_rows[box.top][:, box.get_cell_range(self._subsampling).slices[1]] = pixels
        else:
            self._spilled_rows[box.top][box] = self._spill_tile(pixels)

    def pop_strips(self, top: int, strip_height: int) -> Iterator[Array]:
        """Remove the complete tile row at `top` and yield it in strips of `strip_height` canvas rows."""
        strip_height //= self._subsampling
        if top in self._memory_rows:
            tile_row = self._memory_rows.pop(top)
            for start in range(0, len(tile_row), strip_height):
                yield tile_row[start : start + strip_height]
            self._available_bytes += tile_row.nbytes
        else:
            tiles = [tile for _, tile in sorted(self._spilled_rows.pop(top).items())]
            for start in range(0, tiles[0].shape[0], strip_height):
                rows = slice(start, start + strip_height)
                yield np.concatenate([self._spill_file.read_rows(tile, rows) for tile in tiles], axis=1)
            self._free_offsets += [tile.offset for tile in tiles]

    def _allocate_row(self, top: int, tile_pixels: Array) -> None:
        row_bytes = tile_pixels[:, 0].nbytes * self._width
        if row_bytes <= self._available_bytes:
            # One large allocation is much faster than many tile-sized ones.
            shape = (len(tile_pixels), self._width, *tile_pixels.shape[2:])
            self._memory_rows[top] = np.empty(shape, tile_pixels.dtype)
            self._available_bytes -= row_bytes
        else:
            logger.debug("Spilling tile row: top=%d bytes=%d available_bytes=%d", top, row_bytes, self._available_bytes)
            self._spilled_rows[top] = {}

    def _spill_tile(self, pixels: Array) -> SpilledArray:
        """Write `pixels` to a free slot. Every slot has the size of a full tile."""
        if not self._free_offsets:
            self._free_offsets.append(self._end_offset)
            self._end_offset += (TILE_SIZE // self._subsampling) ** 2 * pixels[0, 0].nbytes
        return self._spill_file.write_array(pixels, self._free_offsets.pop())
