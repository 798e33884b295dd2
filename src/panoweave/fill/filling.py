"""Inpainting as a render stage, from partly covered tiles to opaque tiles."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from panoweave.errors import PanoweaveError, UsageError, format_missing_extra_message
from panoweave.fill.coarse_image import CoarseImage, build_coarse_image, compute_cell_size
from panoweave.fill.patchmatch import run_patchmatch
from panoweave.fill.reprojection import Reprojection, plan_reprojections
from panoweave.fill.synthesis import TextureSynthesizer
from panoweave.fill.tile_buffer import TileBuffer, create_masked_tile
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array, Image
from panoweave.imaging.tiles import Tile, TileRenderer, list_tile_boxes
from panoweave.options import Options
from panoweave.record import Record
from panoweave.runtime.executor import Executor, start_executor
from panoweave.runtime.job import StageName
from panoweave.runtime.spill import SpillFile

logger = logging.getLogger(__name__)

InpaintingPrior: TypeAlias = Callable[[CoarseImage, Executor], Array]  # predicts all colors, at any resolution


class FillSettings(Record):
    fill: str  # "neural" uses a prior; any other value, PatchMatch alone
    fill_model: str | None
    fill_prompt: str | None
    memory_bytes: int


def inpaint_tiles(
    tile_renderer: TileRenderer,
    canvas: Canvas,
    dtype: np.dtype[Any],
    channel_count: int,
    settings: FillSettings,
    executor: Executor,
) -> TileRenderer:
    """Return a tile renderer that inpaints the uncovered pixels of `tile_renderer`.

    The first request renders and inpaints the entire canvas.
    """
    prior_model = create_prior_model(settings)

    @cache
    def compute_inpainted_buffer() -> TileBuffer:
        buffer = TileBuffer(canvas.size, dtype, channel_count, SpillFile(memory_bytes=settings.memory_bytes // 8))
        buffer = buffer.replace_tiles(tile_renderer(list_tile_boxes(canvas.size)))
        with executor.job.enter_stage(StageName.INPAINTING):
            return _Inpainter(compute_cell_size(canvas.size), prior_model, executor).inpaint_canvas(buffer, canvas)

    def read_inpainted_tiles(boxes: Sequence[Box]) -> Iterator[Tile]:
        buffer = compute_inpainted_buffer()
        for box in executor.job.track_progress(boxes):
            pixels = buffer.read_pixels(box)
            yield Tile(box, pixels[..., 0] if channel_count == 1 else pixels, None)

    return read_inpainted_tiles


def create_prior_model(settings: FillSettings) -> InpaintingPrior | None:
    """Return the prior that `settings` select, if any. Invalid settings raise here, before any rendering."""
    logger.debug("fill=%s fill_model=%s", settings.fill, settings.fill_model)
    if settings.fill_model and settings.fill != "neural":
        raise UsageError(f"--fill-model {settings.fill_model} requires --fill neural, but --fill is {settings.fill}.")
    if settings.fill_prompt and not settings.fill_model:
        raise UsageError("--fill-prompt requires --fill-model with a text-conditioned model.")
    if settings.fill != "neural":
        return None
    try:
        if settings.fill_model:
            from panoweave.fill.diffusion_prior import DiffusionPrior

            return DiffusionPrior(settings.fill_model, settings.fill_prompt)
        from panoweave.fill.unet_prior import UNetPrior
    except ImportError as error:
        raise PanoweaveError(format_missing_extra_message("--fill neural", "neural")) from error
    return UNetPrior()


def fill_array(pixels: Image, known: Array, options: Options, canvas: Canvas | None = None) -> Image:
    """Return a copy of `pixels` with the pixels outside the boolean mask `known` inpainted.

    Without `canvas`, the image is treated as planar.
    """
    canvas = canvas or Canvas("rectilinear", 1.0, (0.0, 0.0), (known.shape[1], known.shape[0]))
    result = pixels.copy()
    result[~known] = 0

    def read_tiles(boxes: Sequence[Box]) -> Iterator[Tile]:
        return (create_masked_tile(box, result[box.slices], known[box.slices]) for box in boxes)

    channel_count = np.atleast_3d(pixels).shape[2]
    settings = FillSettings(options.fill, options.fill_model, options.fill_prompt, options.memory_bytes)
    with start_executor(options.jobs) as executor:
        tile_renderer = inpaint_tiles(read_tiles, canvas, pixels.dtype, channel_count, settings, executor)
        for tile in tile_renderer(list_tile_boxes(canvas.size)):
            result[tile.box.slices] = tile.pixels
    return result


class _Inpainter(Record):
    cell_size: int
    prior_model: InpaintingPrior | None
    executor: Executor

    def inpaint_canvas(self, buffer: TileBuffer, canvas: Canvas) -> TileBuffer:
        central_box, reprojections = plan_reprojections(canvas)
        logger.debug("cell_size=%d central_box=%s reprojections=%s", self.cell_size, central_box, reprojections)
        buffer = self._inpaint_region(buffer, central_box)
        for reprojection in reprojections:
            if boxes := buffer.find_incomplete_tiles(*reprojection.target_boxes):
                view_tiles = self._map_tiles(_reproject_tile, list_tile_boxes(reprojection.size), buffer, reprojection)
                view = buffer.create_empty(reprojection.size).replace_tiles(view_tiles)
                view = self._inpaint_region(view, Box.from_size(reprojection.size))
                buffer = buffer.replace_tiles(self._map_tiles(_back_project_tile, boxes, buffer, reprojection, view))
        return buffer

    def _inpaint_region(self, buffer: TileBuffer, target_box: Box) -> TileBuffer:
        if not buffer.stored_tiles or not (boxes := buffer.find_incomplete_tiles(target_box)):
            return buffer
        coarse_image = build_coarse_image(buffer, self.cell_size, self.executor)
        prior = self.prior_model(coarse_image, self.executor) if self.prior_model else None
        synthesizer = TextureSynthesizer(buffer, run_patchmatch(coarse_image, prior, self.executor), self.cell_size)
        return buffer.replace_tiles(self._map_tiles(synthesizer.inpaint_tile, boxes, target_box))

    def _map_tiles(self, task: Callable[..., Tile], boxes: list[Box], *args: Any) -> Iterator[Tile]:
        return self.executor.stream_tasks(task, [(box, *args) for box in boxes])


def _reproject_tile(box: Box, buffer: TileBuffer, reprojection: Reprojection) -> Tile:
    """Return the tile `box` of `reprojection`, resampled from the canvas `buffer`."""
    x, y = np.broadcast_arrays(*reprojection.to_canvas(*_create_coordinate_axes(box)))
    return create_masked_tile(box, *buffer.sample_pixels(x, y))


def _back_project_tile(box: Box, buffer: TileBuffer, reprojection: Reprojection, view: TileBuffer) -> Tile:
    """Return the canvas tile `box`, with its holes resampled from the inpainted reprojection `view`."""
    pixels, valid_mask = buffer.read_pixels(box), buffer.read_valid_mask(box)
    for region in (box.intersect_box(target_box) for target_box in reprojection.target_boxes):
        if region.area:
            x, y = np.broadcast_arrays(*reprojection.from_canvas(*_create_coordinate_axes(region)))
            inpainted, _ = view.sample_pixels(x, y)
            slices = region.get_relative_slices(box)
            np.copyto(pixels[slices], inpainted, where=~valid_mask[slices][..., None])
            valid_mask[slices] = True
    return create_masked_tile(box, pixels, valid_mask)


def _create_coordinate_axes(box: Box) -> tuple[Array, Array]:
    x, y = np.arange(box.left, box.right, dtype=np.float32), np.arange(box.top, box.bottom, dtype=np.float32)
    return x[None, :], y[:, None]
