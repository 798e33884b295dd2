"""Renderer for a fixed camera rig: maps, seams and gains are computed once, and each call only composites."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from panoweave.composite.exposure.fusion import BracketSource
from panoweave.composite.pixel_format import DTYPE_BY_DEPTH
from panoweave.errors import PanoweaveError, UsageError
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image
from panoweave.imaging.raster import Raster, convert_to_gray
from panoweave.imaging.tiles import create_black_image, list_tile_boxes
from panoweave.inputs.decoders.base import create_raster
from panoweave.model.photo import Photo
from panoweave.render.backends.base import RigPlan
from panoweave.render.footprints import find_tile_layers, group_tile_boxes
from panoweave.render.plan import RenderPlan
from panoweave.render.sources import select_source_scale
from panoweave.render.tile_plan import plan_block
from panoweave.runtime.executor import Executor
from panoweave.runtime.native_threads import NATIVE_THREAD_LIMITER

PLAN_BYTES_PER_PIXEL = 20  # coordinate maps and weights


class RigRenderer:
    """A callable that composites one frame per camera with precomputed tile plans."""

    def __init__(self, plan: RenderPlan, photos: Sequence[Photo], memory_bytes: int, executor: Executor) -> None:
        if any(isinstance(layer.photo.source, BracketSource) for layer in plan.composition.layers) or photos[0].planes:
            raise PanoweaveError(
                "`prepare` requires one frame per camera. Use `with_photos` for brackets and multichannel photos."
            )
        if (plan_bytes := Box.from_size(plan.canvas.size).area * PLAN_BYTES_PER_PIXEL) > memory_bytes:
            raise PanoweaveError(
                f"The tile plans for output size {plan.canvas.size} require {plan_bytes >> 20:,} MB, which exceeds "
                f"memory={memory_bytes >> 20}M. Increase memory or reduce scale."
            )
        self._pixel_format, self._photos = plan.composition.pixel_format, photos
        self._composite_frames = plan.backend.create_rig_compositor(_plan_rig(plan, photos, executor))
        self._worker_count = executor.worker_count
        self._thread_pools: dict[int, ThreadPoolExecutor] = {}  # by process ID, since a fork inherits no threads

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_thread_pools": {}}

    def __call__(self, frames: Sequence[Array], gains: ArrayLike | None = None) -> Image:
        """Return the panorama of `frames`: one array per photo, in the same order and of the same size.

        `gains`, one value or one RGB triple per frame, multiply the prepared exposure compensation.
        """
        if len(frames) != len(self._photos):
            raise UsageError(f"The panorama has {len(self._photos)} photos, but {len(frames)} frames were given.")
        images = list(map(self._convert_frame, self._photos, frames))
        frame_gains = None if gains is None else self._convert_gains(gains)
        with NATIVE_THREAD_LIMITER.limit_threads():
            return self._composite_frames(images, frame_gains, self._map_tasks)

    def _map_tasks(self, task: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        if os.getpid() not in self._thread_pools:
            self._thread_pools[os.getpid()] = ThreadPoolExecutor(self._worker_count, "panoweave-rig")
        return list(self._thread_pools[os.getpid()].map(lambda values: task(*values), arguments))

    def _convert_frame(self, photo: Photo, frame: Array) -> Image:
        (width, height), frame = photo.size, np.asarray(frame)
        if frame.shape not in ((height, width), (height, width, 3)) or frame.dtype not in DTYPE_BY_DEPTH.values():
            expected = f"uint8, uint16 or float32 of shape ({height}, {width}) or ({height}, {width}, 3)"
            raise UsageError(
                f"The frame for {photo.name} is {frame.dtype} of shape {frame.shape}; it must be {expected}."
            )
        pixels = create_raster(frame).pixels
        return self._pixel_format.convert_pixels(
            pixels if self._pixel_format.channel_count == 3 else convert_to_gray(pixels)
        )

    def _convert_gains(self, gains: ArrayLike) -> Array:
        values, shape = np.asarray(gains, np.float32), (len(self._photos), self._pixel_format.channel_count)
        if values.shape not in (shape, shape[:1]) or not np.isfinite(values).all():
            raise UsageError(f"gains must be finite, and of shape {shape} or {shape[:1]}; its shape is {values.shape}.")
        return np.broadcast_to(values.reshape(shape[0], -1), shape).copy()


def _plan_rig(plan: RenderPlan, photos: Sequence[Photo], executor: Executor) -> RigPlan:
    dtype, channel_count = plan.composition.pixel_format.dtype, plan.composition.pixel_format.channel_count
    unit_gain = create_black_image((2, 2), np.dtype(np.float32), channel_count) + 1  # the gains of a call multiply it
    layers = [
        replace(layer, gain_map=unit_gain) if layer.gain_map is None else layer for layer in plan.composition.layers
    ]
    plan = replace(plan, composition=replace(plan.composition, layers=layers))
    canvas_box = Box.from_size(plan.canvas.size)
    blocks = group_tile_boxes(plan, list_tile_boxes(plan.canvas.size))
    if plan.backend.is_accelerator:
        blocks = {canvas_box: [canvas_box]}
    block_layers = find_tile_layers(plan, list(blocks))
    tasks = [(plan.settings, layers, *block) for layers, block in zip(block_layers, blocks.items(), strict=True)]
    sources = {
        layer.photo_index: Raster(create_black_image(layer.photo.size, dtype, channel_count)).resize_to_scale(
            select_source_scale(plan.settings, plan.get_layer_scale(layer))
        )
        for layer in layers
    }
    image_shape = *plan.canvas.size[::-1], *unit_gain.shape[2:]
    return RigPlan(executor.map_tasks(plan_block, tasks), len(photos), sources, image_shape, dtype)
