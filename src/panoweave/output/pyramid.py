"""Image pyramids in a `TileStore`, and their codecs. `JpegCodec` and `DeflateCodec` produce TIFF segments."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol, Self

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Size
from panoweave.imaging.raster import convert_pixels, get_white_level
from panoweave.imaging.tiles import TILE_SIZE, Tile, list_tile_boxes
from panoweave.model.tiled_image import TiledImage
from panoweave.output.deflate import compress_array
from panoweave.output.strips import append_alpha_channel
from panoweave.output.tile_store import TileStore
from panoweave.output.writers.jpeg import encode_image
from panoweave.record import Record
from panoweave.runtime.executor import Executor

MAX_PENDING_BYTES = 16 << 20  # of halved tiles that wait for their siblings


class TileCodec(Protocol):
    def encode(self, pixels: Array) -> bytes: ...

    def decode(self, data: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...


class JpegCodec(Record):
    quality: int

    def encode(self, pixels: Array) -> bytes:
        return encode_image(pixels, self.quality)

    def decode(self, data: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        flags = cv2.IMREAD_COLOR_RGB if len(shape) == 3 else cv2.IMREAD_GRAYSCALE
        return np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), flags))


class DeflateCodec(Record):
    """Deflate compression, with the TIFF horizontal differencing predictor for integer pixels."""

    def encode(self, pixels: Array) -> bytes:
        residuals = pixels.copy()
        if pixels.dtype.kind == "u":
            np.subtract(pixels[:, 1:], pixels[:, :-1], out=residuals[:, 1:])
        return compress_array(residuals)

    def decode(self, data: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        import imagecodecs

        decoded = imagecodecs.deflate_decode(data, out=math.prod(shape) * dtype.itemsize)
        residuals = np.frombuffer(decoded, dtype).reshape(shape)
        return np.asarray(imagecodecs.delta_decode(residuals, axis=1)) if dtype.kind == "u" else residuals


class RawCodec(Record):
    """Uncompressed storage for intermediate tiles. An all-zero tile encodes to empty bytes."""

    def encode(self, pixels: Array) -> bytes:
        return pixels.tobytes() if pixels.any() else b""

    def decode(self, data: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.frombuffer(data, dtype).reshape(shape) if data else np.zeros(shape, dtype)


class PyramidLevel(Record):
    """One pyramid level. All stored tiles are square; edge tiles are padded."""

    store: TileStore
    name: str
    size: Size
    codec: TileCodec
    dtype: np.dtype[Any]
    channel_count: int  # 1 or 3, plus 1 with alpha

    @property
    def has_alpha(self) -> bool:
        return self.channel_count in (2, 4)

    def list_levels(self, max_coarsest_side: int) -> list[Self]:
        """Return this level and its 2x reductions (rounded up), until no side exceeds `max_coarsest_side`."""
        if max(self.size) <= max_coarsest_side:
            return [self]
        next_level = replace(self, name=f"{self.name}/2", size=Box.from_size(self.size).get_cell_range(2).size)
        return [self, *next_level.list_levels(max_coarsest_side)]

    def find_missing_tiles(self) -> list[Box]:
        return self.store.find_missing_tiles(self.name, list_tile_boxes(self.size))

    def read_encoded_tile(self, box: Box) -> bytes:
        return self.store.get_tile(self.name, box)

    def read_region(self, box: Box) -> Array:
        """Return the pixels of an arbitrary `box`; pixels outside the image are zero."""
        channel_shape = (self.channel_count,) if self.channel_count > 1 else ()
        tile_shape = (TILE_SIZE, TILE_SIZE, *channel_shape)
        pixels = np.zeros((*box.size[::-1], *channel_shape), self.dtype)
        for tile_box in list_tile_boxes(self.size, box):
            if (intersection := tile_box.intersect_box(box)).area:
                decoded = self.codec.decode(self.read_encoded_tile(tile_box), tile_shape, self.dtype)
                pixels[intersection.get_relative_slices(box)] = decoded[intersection.get_relative_slices(tile_box)]
        return pixels


class _EncodedTile(NamedTuple):
    level: PyramidLevel
    box: Box
    data: bytes


class PyramidBuilder:
    """Stores the missing tiles of `levels`, of which each is the 2x reduction of the previous one.

    A reduced tile is encoded as soon as its four children are, which saves decoding them. Those that remain, after a
    resumed run or beyond `MAX_PENDING_BYTES`, are reduced from the store, with the same result.
    """

    def __init__(self, levels: Sequence[PyramidLevel], executor: Executor) -> None:
        self._levels, self._executor, self._lock = levels, executor, threading.Lock()
        self._pending_tiles: dict[tuple[int, Box], list[Tile]] = {}  # by level index and box of their parent

    def render_tiles(self, image: TiledImage) -> None:
        """Complete the pyramid, with `image` as its first level."""

        def encode_tile(tile: Tile) -> list[_EncodedTile]:
            pixels = append_alpha_channel(tile) if level.has_alpha else tile.pixels
            return self._encode_tiles(0, tile.box, convert_pixels(pixels, level.dtype, 1))

        level = self._levels[0]
        if missing_boxes := level.find_missing_tiles():
            _store_tiles(self._executor.pipe_tasks(encode_tile, image.render_tiles(missing_boxes)))
        self._reduce_stored_tiles()

    def generate_tiles(self, compute_pixels: Callable[[Box], Array]) -> None:
        """Complete the pyramid, with `compute_pixels(box)` as the tiles of its first level."""
        self._generate_level(0, compute_pixels)
        self._reduce_stored_tiles()

    def _reduce_stored_tiles(self) -> None:
        for level_index, finer_level in enumerate(self._levels[:-1], 1):
            self._generate_level(level_index, partial(_read_halved_region, finer_level))

    def _generate_level(self, level_index: int, compute_pixels: Callable[[Box], Array]) -> None:
        boxes = self._executor.job.track_progress(self._levels[level_index].find_missing_tiles())
        _store_tiles(
            self._executor.pipe_tasks(lambda box: self._encode_tiles(level_index, box, compute_pixels(box)), boxes)
        )

    def _encode_tiles(self, level_index: int, box: Box, pixels: Array) -> list[_EncodedTile]:
        """Return the tile `box` with `pixels`, followed by the reduced tiles that it completes."""
        level, padded_pixels = self._levels[level_index], _pad_to_size(pixels, (TILE_SIZE, TILE_SIZE))
        tile = _EncodedTile(level, box, level.codec.encode(padded_pixels))
        if level_index + 1 == len(self._levels):
            return [tile]
        if isinstance(level.codec, JpegCodec):  # a resumed run has only the stored pixels
            pixels = level.codec.decode(tile.data, padded_pixels.shape, level.dtype)[: len(pixels), : box.size[0]]
        child = Tile(box.get_cell_range(2), _halve_pixels(pixels, level.has_alpha), None)
        (parent_box,) = list_tile_boxes(self._levels[level_index + 1].size, child.box)
        if not (children := self._collect_siblings(level_index + 1, parent_box, child)):
            return [tile]
        parent_pixels = np.empty((*parent_box.size[::-1], *pixels.shape[2:]), level.dtype)
        for child in children:
            parent_pixels[child.box.get_relative_slices(parent_box)] = child.pixels
        return [tile, *self._encode_tiles(level_index + 1, parent_box, parent_pixels)]

    def _collect_siblings(self, level_index: int, parent_box: Box, child: Tile) -> list[Tile]:
        """Return `child` and its siblings if they cover `parent_box`. Otherwise keep it, and return no tile."""
        with self._lock:
            children = [*self._pending_tiles.pop((level_index, parent_box), ()), child]
            if sum(tile.box.area for tile in children) == parent_box.area:
                return children
            pending_bytes = sum(tile.pixels.nbytes for tiles in self._pending_tiles.values() for tile in tiles)
            if len(children) > 1 or pending_bytes < MAX_PENDING_BYTES:
                self._pending_tiles[level_index, parent_box] = children
        return []


def render_pyramids(
    planes: Sequence[TiledImage], store: TileStore, codec: TileCodec, executor: Executor, *, include_alpha: bool
) -> list[list[PyramidLevel]]:
    """Render into `store` and return the levels of each plane, down to a single tile."""
    pyramids = []
    for index, plane in enumerate(planes):
        channel_count = plane.channel_count + include_alpha
        base_level = PyramidLevel(store, f"plane {index}", plane.canvas.size, codec, plane.dtype, channel_count)
        pyramids.append(base_level.list_levels(TILE_SIZE))
        PyramidBuilder(pyramids[-1], executor).render_tiles(plane)
    return pyramids


def _store_tiles(tile_lists: Iterable[list[_EncodedTile]]) -> None:
    for level, box, data in chain.from_iterable(tile_lists):
        level.store.put_tile(level.name, box, data)


def _read_halved_region(level: PyramidLevel, halved_box: Box) -> Array:
    box = halved_box.scale_coordinates(2).intersect_box(Box.from_size(level.size))
    return _halve_pixels(level.read_region(box), level.has_alpha)


def _halve_pixels(pixels: Array, has_alpha: bool) -> Array:
    width, height = Box.from_size((pixels.shape[1], len(pixels))).get_cell_range(2).size
    halved = cv2.resize(_pad_to_size(pixels, (2 * width, 2 * height)), (width, height), interpolation=cv2.INTER_AREA)
    if has_alpha:  # transparent pixels must not darken their neighbors
        _unpremultiply_alpha(halved)
    return halved


def _unpremultiply_alpha(pixels: Array) -> None:
    """Divide each partially transparent pixel by its opacity, in place, which makes it opaque."""
    white_level, alpha = get_white_level(pixels.dtype), pixels[..., -1]
    partial_mask = (alpha > 0) & (alpha < white_level)
    values = pixels[partial_mask] * (white_level / alpha[partial_mask][:, None].astype(float))
    pixels[partial_mask] = values if pixels.dtype.kind == "f" else np.minimum(values.round(), white_level)


def _pad_to_size(pixels: Array, size: Size) -> Array:
    right_padding, bottom_padding = size[0] - pixels.shape[1], size[1] - pixels.shape[0]
    if not (right_padding or bottom_padding):
        return pixels
    return cv2.copyMakeBorder(pixels, 0, bottom_padding, 0, right_padding, cv2.BORDER_REPLICATE)
