"""Tile rendering, scheduled to minimize the number of decoded photos in memory."""

import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array, Image
from panoweave.imaging.tiles import TILE_SIZE, Tile, assemble_tiles, list_tile_boxes
from panoweave.model.alignment import Alignment
from panoweave.model.photo import Photo
from panoweave.render.backends.band_blending import compute_band_gains
from panoweave.render.backends.opencv import sample_low_band
from panoweave.render.block_layout import ScaledLayer
from panoweave.render.footprints import find_tile_layers, group_tile_boxes
from panoweave.render.plan import RenderPlan, RenderSettings
from panoweave.render.sources import (
    MIN_ALIAS_FREE_SCALE,
    cache_source,
    estimate_source_bytes,
    evict_source,
    load_low_band,
    load_source,
)
from panoweave.render.tile_plan import plan_block
from panoweave.runtime.cache import get_pixel_cache
from panoweave.runtime.executor import Executor, remote_task

logger = logging.getLogger(__name__)

MAX_SOURCE_CACHE_FRACTION = 0.8  # for decoded photos; previews need the rest
MAX_BAND_HEIGHT_DIAGONALS = 3.0  # in photo diagonals
PENDING_TILES_PER_WORKER = 16


def render_tiles(
    plan: RenderPlan, boxes: Sequence[Box], executor: Executor, keep_photos: bool = False
) -> Iterator[Tile]:
    """Yield the tiles `boxes`, traversing the canvas in horizontal bands from left to right.

    A photo is released after its last tile in a band, unless `keep_photos` retains it for later requests.
    """
    band_height, blocks = _compute_band_height(plan), group_tile_boxes(plan, boxes)
    block_boxes = sorted(blocks, key=lambda box: (box.top // band_height, box.left, box.top))
    band_indices = [box.top // band_height for box in block_boxes]
    block_layers = find_tile_layers(plan, block_boxes) if boxes else []
    prefetches, releases = _schedule_sources(band_indices, block_layers, lookahead=executor.worker_count)
    peak_bytes = _estimate_peak_bytes(plan.settings, prefetches, releases)
    spill_sources = peak_bytes > MAX_SOURCE_CACHE_FRACTION * get_pixel_cache().available_bytes
    logger.debug(
        "tile_count=%d band_height=%d peak_bytes=%d spill=%s", len(boxes), band_height, peak_bytes, spill_sources
    )
    settings = plan.settings._replace(spill_sources=spill_sources)
    tasks = [
        (settings, layers, box, blocks[box], prefetch_layers)
        for layers, box, prefetch_layers in zip(block_layers, block_boxes, prefetches, strict=True)
    ]
    prefetch_count = PENDING_TILES_PER_WORKER // (plan.block_size // TILE_SIZE) ** 2
    for index, tiles in enumerate(executor.stream_tasks(render_block, tasks, prefetch_count)):
        for layer, scale in [] if keep_photos else releases[index]:
            evict_source(settings, layer.photo, scale)
        yield from tiles


@remote_task
def render_block(
    settings: RenderSettings,
    layers: Sequence[ScaledLayer],
    block_box: Box,
    tile_boxes: Sequence[Box],
    prefetch_layers: Sequence[ScaledLayer] = (),
) -> list[Tile]:
    """Return the tiles `tile_boxes` of one block, after decoding `prefetch_layers` for later blocks."""
    for layer, scale in prefetch_layers:
        cache_source(settings, layer.photo, scale)
    tile_plans, band_plan = plan_block(settings, layers, block_box, tile_boxes)
    photos = {layer.photo_index: (layer.photo, scale) for layer, scale in layers}
    if band_plan:
        samples = [
            sample_low_band(
                load_low_band(photos[layer.photo_index][0], layer.scale, settings.pixel_format), layer.coordinate_map
            )
            for layer in band_plan.layers
        ]
        gain_nodes = compute_band_gains(band_plan, samples)
        tile_plans = [tile_plan._replace(gain_nodes=gain_nodes) for tile_plan in tile_plans]
    tiles = []
    for tile_plan in tile_plans:
        photo_indices = dict.fromkeys(region.photo_index for region in tile_plan.regions)
        sources = {index: load_source(settings, *photos[index]) for index in photo_indices}
        pixels, *color = settings.backend.composite_tile(tile_plan, sources)
        tiles.append(Tile(tile_plan.box, pixels, tile_plan.alpha, *color))
    return tiles


def predict_decode_order(alignment: Alignment, canvas: Canvas) -> list[Photo]:
    """Return the photos in approximate full-resolution decode order; empty if they are not decoded that way."""
    is_downsampled = canvas.focal < MIN_ALIAS_FREE_SCALE * alignment.cameras[0].lens.focal
    if is_downsampled or alignment.brackets or alignment.photos[0].planes:
        return []
    canvas_x = canvas.project_rays(np.array([camera.optical_axis for camera in alignment.cameras]))[:, 0]
    return [alignment.photos[index] for index in np.argsort(canvas_x)]


def render_image(plan: RenderPlan, executor: Executor, box: Box | None = None) -> tuple[Image, Array]:
    """Return the pixels and alpha of the whole canvas, or of `box`, in which case its photos stay cached."""
    target_box, pixel_format = box or Box.from_size(plan.canvas.size), plan.composition.pixel_format
    tiles = render_tiles(plan, list_tile_boxes(plan.canvas.size, target_box), executor, keep_photos=box is not None)
    return assemble_tiles(tiles, target_box, pixel_format.dtype, pixel_format.channel_count)


def _schedule_sources(
    band_indices: Sequence[int], block_layers: Sequence[Sequence[ScaledLayer]], lookahead: int
) -> tuple[list[list[ScaledLayer]], list[list[ScaledLayer]]]:
    """Return, for each block, the layers to decode before it and the layers to release after it.

    A photo is decoded up to `lookahead` blocks before its first use, so other threads do not block on it.
    """
    first_use: dict[tuple[int, ScaledLayer], int] = {}
    last_use: dict[tuple[int, ScaledLayer], int] = {}
    for index, (band, scaled_layers) in enumerate(zip(band_indices, block_layers, strict=True)):
        for layer in scaled_layers:
            first_use.setdefault((band, layer), index)
            last_use[band, layer] = index
    prefetches: list[list[ScaledLayer]] = [[] for _ in block_layers]
    releases: list[list[ScaledLayer]] = [[] for _ in block_layers]
    for (band, layer), index in first_use.items():
        idle_indices = (earlier for earlier in range(max(0, index - lookahead), index) if not prefetches[earlier])
        prefetches[next(idle_indices, index)].append(layer)
        releases[last_use[band, layer]].append(layer)
    return prefetches, releases


def _estimate_peak_bytes(
    settings: RenderSettings, prefetches: Sequence[Sequence[ScaledLayer]], releases: Sequence[Sequence[ScaledLayer]]
) -> float:
    """Return the peak size of the decoded photos under a schedule, in bytes."""

    def sum_source_bytes(scaled_layers: Sequence[ScaledLayer]) -> float:
        return sum(estimate_source_bytes(settings, layer.photo, scale) for layer, scale in scaled_layers)

    allocated, freed = list(map(sum_source_bytes, prefetches)), list(map(sum_source_bytes, releases))
    return float((np.cumsum(allocated) - np.cumsum(freed) + freed).max(initial=0))


def _compute_band_height(plan: RenderPlan) -> int:
    """Return the band height in pixels at which two columns of photos fit in the cache.

    It is at least one photo diagonal, so that no photo spans three bands.
    """
    layers, pixel_format = plan.composition.layers, plan.composition.pixel_format
    photo_bytes = max(math.prod(layer.photo.size) for layer in layers) * pixel_format.bytes_per_pixel
    diagonal_count = min(MAX_BAND_HEIGHT_DIAGONALS, max(1.0, get_pixel_cache().available_bytes / photo_bytes / 10))
    return plan.block_size * math.ceil(diagonal_count * plan.median_photo_diagonal / plan.block_size)
