"""The pixels on which stage tiles are registered: one channel, without the camera's fixed pattern."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import TypeVar

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.geometry.types import Array, Pair, Points
from panoweave.imaging.raster import convert_to_gray
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.microscopy.channels import average_planes
from panoweave.inputs.preview import compute_pyramid_scale, get_preview, get_thumbnail, is_masked, read_cached_raster
from panoweave.model.photo import Photo
from panoweave.numerics.sampling import select_spread_indices
from panoweave.record import Record
from panoweave.registration.exclusions import Exclusion, ExclusionCode
from panoweave.registration.stage.correlation import TileCorrelation, TileImage, correlate_tiles, filter_band_pass
from panoweave.runtime.cache import CacheKey, CacheOwner, get_pixel_cache
from panoweave.runtime.executor import Executor, remote_task

Result = TypeVar("Result")

MAX_WORKING_PIXEL_COUNT = 1.5e6  # larger tiles are binned
MIN_PATTERN_TILE_COUNT, MAX_PATTERN_TILE_COUNT = 5, 13
MAX_PAIRS_PER_TASK = 32


class TileReader(CacheOwner):
    """Reads gray tile images at `scale`."""

    scale: float
    plane_indices: tuple[int, ...] = ()  # the planes to average; empty for the photo's own source
    pattern: Array | None = None  # hot pixels and dust shadows
    despeckle: bool = False  # removes hot pixels where there are too few tiles to estimate `pattern`

    def read_image(self, photo: Photo) -> TileImage:
        key: CacheKey[Array] = CacheKey("stage_tile", (self.scale, self.plane_indices, self.despeckle), transient=True)
        pixels = get_pixel_cache().get_or_create(photo, key, lambda: self._decode_pixels(photo))
        has_pattern = self.pattern is not None and self.pattern.shape == pixels.shape
        return TileImage(pixels, self.pattern if has_pattern else None)

    def _decode_pixels(self, photo: Photo) -> Array:
        if self.plane_indices:
            raster = average_planes(photo, self.plane_indices).decode_raster(self.scale).resize_to_scale(self.scale)
        else:
            raster = read_cached_raster(photo, self.scale)
        pixels = convert_to_gray(raster.pixels)
        if is_masked(photo) and (mask := get_preview(photo).valid_mask):
            valid_mask = cv2.resize(mask.pixels, raster.size, interpolation=cv2.INTER_NEAREST)
            pixels = np.where(valid_mask, pixels, cv2.mean(pixels, valid_mask)[0]).astype(pixels.dtype)
        return cv2.medianBlur(pixels, 3) if self.despeckle else pixels


class TileSet(Record, eq=False):
    """Tiles, their reader, and the executor that correlates them. Coordinates are full-resolution pixels."""

    photos: Sequence[Photo]
    contrasts: Array  # of each tile, or NaN if it was not sampled; ranks the pairs to probe
    reader: TileReader
    executor: Executor
    second_reader: TileReader | None = None  # for the second tile of each pair, if it is from another cycle

    @cached_property
    def sizes(self) -> Array:
        return np.array([photo.size for photo in self.photos])

    def correlate_pairs(
        self, pairs: Sequence[Pair], expected_offsets: Points, radius: Points | float, has_prior: bool = True
    ) -> list[TileCorrelation]:
        """Return the offset of the second tile of each pair in the first, within `radius` of `expected_offsets`."""
        radii = np.broadcast_to(radius, (len(pairs), 2))
        items = [
            (self.photos[a], self.photos[b], offset, pair_radius)
            for (a, b), offset, pair_radius in zip(pairs, expected_offsets, radii, strict=True)
        ]
        chunk_size = min(MAX_PAIRS_PER_TASK, len(items) // (4 * self.executor.worker_count) + 1)
        readers = self.reader, self.second_reader or self.reader
        tasks = [(*readers, items[start : start + chunk_size], has_prior) for start in range(0, len(items), chunk_size)]
        return list(chain.from_iterable(self.executor.map_tasks(_correlate_chunk, tasks)))

    def measure_overlaps(
        self, measure: Callable[[TileImage, TileImage, Points], Result], offsets: Mapping[Pair, Points]
    ) -> list[Result]:
        """Return the result of `measure` for the images of each pair and their offset, at the reader's scale."""
        tasks = [(measure, self.reader, self.photos[a], self.photos[b], offset) for (a, b), offset in offsets.items()]
        return self.executor.map_tasks(_measure_overlap, tasks)

    def select_planes(self, plane_indices: tuple[int, ...]) -> "TileSet":
        return replace(self, reader=TileReader(self.reader.scale, plane_indices))

    def remove_fixed_pattern(self) -> "TileSet":
        """Return these tiles without the fine detail that most of them have at the same pixel."""
        photos = [photo for photo in self.photos if photo.size == self.photos[0].size]
        if len(photos) < MIN_PATTERN_TILE_COUNT:
            return replace(self, reader=replace(self.reader, despeckle=True))
        sample_indices = select_spread_indices(len(photos), MAX_PATTERN_TILE_COUNT)
        details = self.executor.map_tasks(_extract_detail, [(self.reader, photos[index]) for index in sample_indices])
        return replace(self, reader=replace(self.reader, pattern=_compute_median_image(details)))


def screen_tiles(photos: Sequence[Photo], max_count: int, executor: Executor) -> tuple[TileSet, dict[Photo, Exclusion]]:
    """Decode up to `max_count` of `photos`. Return the tiles without the unreadable ones, and their exclusions."""
    sample = [photos[index] for index in select_spread_indices(len(photos), max_count)]
    results = dict(zip(sample, executor.map_tasks(_measure_contrast, [(photo,) for photo in sample]), strict=True))
    exclusions = {photo: result for photo, result in results.items() if isinstance(result, Exclusion)}
    contrasts = {photo: results.get(photo, np.nan) for photo in photos if photo not in exclusions}
    reader = TileReader(min(compute_pyramid_scale(photo.size, MAX_WORKING_PIXEL_COUNT) for photo in photos))
    return TileSet(list(contrasts), np.array(list(contrasts.values())), reader, executor), exclusions


@remote_task
def _measure_contrast(photo: Photo) -> float | Exclusion:
    try:
        thumbnail = get_thumbnail(photo)
    except DecodeError as error:
        return Exclusion(ExclusionCode.UNREADABLE, error.reason)
    pixels = convert_to_gray(thumbnail.resize_to_scale(thumbnail.scale / 2).pixels)
    return float(np.abs(filter_band_pass(pixels.astype(np.float32))).mean())


@remote_task
def _correlate_chunk(
    reader_a: TileReader, reader_b: TileReader, items: Sequence[tuple[Photo, Photo, Points, Points]], has_prior: bool
) -> list[TileCorrelation]:
    scale = reader_a.scale
    correlations = (
        correlate_tiles(reader_a.read_image(a), reader_b.read_image(b), offset * scale, radius * scale, has_prior)
        for a, b, offset, radius in items
    )
    return [correlation.scale_coordinates(1 / scale) for correlation in correlations]


@remote_task
def _measure_overlap(
    measure: Callable[[TileImage, TileImage, Points], Result], reader: TileReader, a: Photo, b: Photo, offset: Points
) -> Result:
    return measure(reader.read_image(a), reader.read_image(b), offset * reader.scale)


@remote_task
def _extract_detail(reader: TileReader, photo: Photo) -> Array:
    pixels = reader.read_image(photo).pixels.astype(np.float32)
    return cv2.subtract(pixels, cv2.blur(pixels, (65, 65)), pixels)


def _compute_median_image(images: list[Array]) -> Array:
    """Return the median of each pixel. An odd-even sort of `images`, in place, is 5 times faster than `np.median`."""
    for pass_index in range(len(images)):
        for index in range(pass_index % 2, len(images) - 1, 2):
            first, second = images[index : index + 2]
            images[index] = np.minimum(first, second)
            np.maximum(first, second, out=second)
    return np.asarray((images[len(images) // 2] + images[(len(images) - 1) // 2]) / 2)
