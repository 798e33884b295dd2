"""A downsampled copy of the panorama, collected from the tiles that pass to a writer."""

import math

import cv2
import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Size
from panoweave.imaging.raster import Raster
from panoweave.imaging.tiles import COLOR_SUBSAMPLING, TILE_SIZE, Tile, TileRenderer, create_black_image
from panoweave.inputs.preview import MAX_THUMBNAIL_PIXEL_COUNT, compute_pyramid_scale
from panoweave.render.plan import RenderPlan
from panoweave.render.scheduler import render_image
from panoweave.runtime.executor import Executor

MAX_PIXEL_COUNT = 8e6


class TileDownsampler:
    """A collector of rendered tiles at about the scale of the photo thumbnails."""

    def __init__(self, plan: RenderPlan) -> None:
        self.plan = plan
        canvas, layers = plan.canvas, plan.composition.layers
        scale_ratios = [
            plan.get_layer_scale(layer) / compute_pyramid_scale(layer.photo.size, MAX_THUMBNAIL_PIXEL_COUNT)
            for layer in layers
        ]
        thumbnail_factor = 2 ** round(math.log2(np.median(scale_ratios)))
        min_factor = round(1 / compute_pyramid_scale(canvas.size, MAX_PIXEL_COUNT))
        self.factor: int = min(max(thumbnail_factor, min_factor), TILE_SIZE)  # canvas pixels per downsampled pixel
        size = max(1, canvas.size[0] // self.factor), max(1, canvas.size[1] // self.factor)
        self.canvas = canvas.downsample_grid(self.factor, size)
        pixel_format = plan.composition.pixel_format
        self._pixels = create_black_image(size, pixel_format.dtype, pixel_format.channel_count)
        self._alpha = np.zeros(size[::-1], np.uint8)
        self._recorded_boxes: set[Box] = set()

    def wrap_renderer(self, tile_renderer: TileRenderer) -> TileRenderer:
        """Return a renderer that yields the tiles of `tile_renderer` unchanged and records each of them."""
        return lambda boxes: map(self._record_tile, tile_renderer(boxes))

    def get_raster(self, executor: Executor) -> Raster:
        """Return the downsampled panorama, rendering it if any tile was not recorded."""
        if sum(box.area for box in self._recorded_boxes) == math.prod(self.plan.canvas.size):
            return Raster(self._pixels, alpha=self._alpha)
        pixels, alpha = render_image(self.plan.with_canvas(self.canvas), executor)
        return Raster(pixels, alpha=alpha)

    def _record_tile(self, tile: Tile) -> Tile:
        pixels, subsampling = (tile.pixels, 1) if tile.color is None else (tile.color, COLOR_SUBSAMPLING)
        if subsampling > self.factor:
            return tile
        self._recorded_boxes.add(tile.box)
        width, height = (length // self.factor for length in self.plan.canvas.size)
        target_box = tile.box.get_cell_range(self.factor).intersect_box(Box(0, 0, width, height))
        if target_box.area:
            self._pixels[target_box.slices] = _downsample_pixels(pixels, target_box.size, self.factor // subsampling)
            alpha = 255 if tile.alpha is None else _downsample_pixels(tile.alpha, target_box.size, self.factor)
            self._alpha[target_box.slices] = alpha
        return tile


def _downsample_pixels(pixels: Array, size: Size, factor: int) -> Array:
    """Return an image of `size` from the top left part of `pixels`, reduced by `factor`."""
    pixels = pixels[: size[1] * factor, : size[0] * factor]
    if factor < 8:
        return Raster(pixels).resize_to_scale(1 / factor).pixels
    # Bilinear reduction skips half of the rows, but each output still averages at least 16 pixels.
    return Raster(cv2.resize(pixels, None, fx=0.25, fy=0.25)).resize_to_scale(4 / factor).pixels
