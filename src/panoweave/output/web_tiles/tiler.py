"""Splitting of a pyramid level into JPEG tiles for web viewers."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from panoweave.geometry.box import Box
from panoweave.model.tiled_image import TiledImage
from panoweave.output.metadata.exif import build_tile_metadata
from panoweave.output.pyramid import PyramidBuilder, PyramidLevel, RawCodec
from panoweave.output.settings import EncoderSettings
from panoweave.output.tile_store import TileStore
from panoweave.output.writers.jpeg import encode_image, encode_metadata_segments, insert_segments
from panoweave.record import Record
from panoweave.runtime.executor import Executor

_BLOCK_SIDE_TILE_COUNT = 4  # one task writes a square block of tiles


def render_raw_pyramid(
    image: TiledImage, max_coarsest_side: int, store: TileStore, executor: Executor
) -> list[PyramidLevel]:
    """Render `image` into `store` as uncompressed 8-bit tiles, so that each web tile is compressed only once."""
    level = PyramidLevel(store, "image", image.canvas.size, RawCodec(), np.dtype(np.uint8), image.channel_count)
    levels = level.list_levels(max_coarsest_side)
    PyramidBuilder(levels, executor).render_tiles(image)
    return levels


class WebTileWriter(Record):
    image: TiledImage
    settings: EncoderSettings
    tile_size: int
    overlap: int = 0
    omit_empty: bool = False

    def write_level(self, level: PyramidLevel, get_tile_path: Callable[[int, int], Path], executor: Executor) -> None:
        """Write each tile of `level` to `get_tile_path(column, row)`."""
        segments = encode_metadata_segments(build_tile_metadata(self.image, self.settings))
        level_box = Box.from_size(level.size)
        level_cells = level_box.get_cell_range(self.tile_size)

        def to_pixel_box(cells: Box) -> Box:
            return cells.scale_coordinates(self.tile_size).add_margin(self.overlap).intersect_box(level_box)

        def write_block(block: Box) -> None:
            cells = block.scale_coordinates(_BLOCK_SIDE_TILE_COUNT).intersect_box(level_cells)
            pixels = level.read_region(to_pixel_box(cells))
            for cell in _list_cells(cells):
                tile_pixels = pixels[to_pixel_box(cell).get_relative_slices(to_pixel_box(cells))]
                if not self.omit_empty or tile_pixels.any():
                    data = insert_segments(encode_image(tile_pixels, self.settings.quality), segments)
                    get_tile_path(cell.left, cell.top).write_bytes(data)

        get_tile_path(0, 0).parent.mkdir(exist_ok=True)
        blocks = _list_cells(level_cells.get_cell_range(_BLOCK_SIDE_TILE_COUNT))
        for _ in executor.pipe_tasks(write_block, executor.job.track_progress(blocks)):
            pass


def _list_cells(cells: Box) -> list[Box]:
    return [Box(x, y, x + 1, y + 1) for y in range(cells.top, cells.bottom) for x in range(cells.left, cells.right)]
