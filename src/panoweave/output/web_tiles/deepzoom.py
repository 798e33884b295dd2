"""Deep Zoom writer, for viewers such as OpenSeadragon: NAME.dzi with tiles in NAME_files."""

from functools import partial
from pathlib import Path

from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.tiled_image import TiledImage
from panoweave.output.paths import write_tile_directory
from panoweave.output.settings import EncoderSettings
from panoweave.output.tile_store import open_tile_store
from panoweave.output.web_tiles.tiler import WebTileWriter, render_raw_pyramid
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically

WEB_TILE_SIZE, WEB_TILE_OVERLAP = 510, 1  # size + 2 * overlap is a multiple of the JPEG MCU size


def write_image(
    image: TiledImage, path: Path, settings: EncoderSettings, executor: Executor, tour_path: Path | None = None
) -> None:
    """Write the descriptor `path` and its tiles. As part of a tour, the tile store is that of `tour_path`."""
    tile_writer = WebTileWriter(image, settings, WEB_TILE_SIZE, WEB_TILE_OVERLAP)
    with open_tile_store(tour_path or path, [image], settings) as store:
        levels = render_raw_pyramid(image, 1, store, executor)
        with (
            write_atomically(path, force=settings.force) as descriptor_path,
            write_tile_directory(path, settings.force) as directory,
        ):
            descriptor_path.write_bytes(_encode_descriptor(*image.canvas.size))
            for level_index, level in enumerate(reversed(levels)):
                tile_writer.write_level(level, partial(_get_tile_path, directory / str(level_index)), executor)


def _encode_descriptor(width: int, height: int) -> bytes:
    return (
        f'<?xml version="1.0" encoding="UTF-8"?>\n<!-- {SOFTWARE_NAME} -->\n'
        '<Image xmlns="http://schemas.microsoft.com/deepzoom/2008" Format="jpg" '
        f'Overlap="{WEB_TILE_OVERLAP}" TileSize="{WEB_TILE_SIZE}">\n'
        f'  <Size Width="{width}" Height="{height}"/>\n</Image>\n'
    ).encode()


def _get_tile_path(directory: Path, column: int, row: int) -> Path:
    return directory / f"{column}_{row}.jpg"
