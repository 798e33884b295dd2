"""The tiles of a Leica LIF file, read by liffile."""

from itertools import product
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from msgspec.structs import replace

from panoweave.errors import format_missing_extra_message
from panoweave.geometry.types import Array
from panoweave.inputs.decoders.base import DecodeError, FileSource
from panoweave.inputs.decoders.header import ImageHeader
from panoweave.model.photo import StageLocation
from panoweave.model.plane_metadata import PlaneMetadata


class LifSource(FileSource):
    image_index: int = 0
    frame_indices: tuple[tuple[str, int], ...] = ()  # by axis name

    def read_stored_pixels(self, reduction: int) -> Array:
        import liffile

        with self.open_stream() as stream, liffile.LifFile(stream) as file:
            image: Any = file.images[self.image_index]
            return np.asarray(image.frame(**dict(self.frame_indices)))


def read_header(path: Path, stream: BinaryIO) -> ImageHeader:
    try:
        import liffile
    except ImportError:
        raise DecodeError(path, format_missing_extra_message("reading LIF", "microscopy")) from None
    with liffile.LifFile(stream) as file:
        series = [
            tile
            for image_index, image in enumerate(file.images)
            if not image.is_flim and {"M", "Y", "X"} <= image.sizes.keys() <= set("MTCZYXS")
            for tile in _list_tiles(path, image_index, image)
        ]
    if not series:
        raise DecodeError(path, "it contains no tile scan")
    return replace(series[0], series=tuple(series))


def _list_tiles(path: Path, image_index: int, image: Any) -> list[ImageHeader]:
    sizes, coordinates = image.sizes, image.coords
    x, y, z = (1e6 * abs(float(coordinates[a][1] - coordinates[a][0])) if a in coordinates else 0.0 for a in "XYZ")
    axes = {axis: sizes[axis] for axis in "TCZ" if axis in sizes}
    names = tuple(
        channel.get("LUTName", "") for channel in image.xml_element.iterfind("Data/Image//ChannelDescription")
    )
    pixel_size = (x, y) if x and y else None
    metadata = PlaneMetadata(
        tuple(axes.items()), names if len(names) == axes.get("C", 1) else (), pixel_size, z or None
    )
    stage_entries = image.tilescan.tiles if image.tilescan and pixel_size else ()
    positions = dict(enumerate((1e6 * float(row["pos_x"]) / x, 1e6 * float(row["pos_y"]) / y) for row in stage_entries))

    def create_source(tile_index: int, indices: tuple[int, ...]) -> LifSource:
        frame_indices = (("M", tile_index), *zip(axes, indices, strict=True))
        return LifSource(path, (sizes["X"], sizes["Y"]), 1, "S" not in sizes, image_index, frame_indices)

    return [
        ImageHeader(
            tuple(create_source(tile_index, indices) for indices in product(*map(range, axes.values()))),
            plane_metadata=metadata,
            stage_location=StageLocation(positions.get(tile_index), str(image_index)),
        )
        for tile_index in range(sizes["M"])
    ]
