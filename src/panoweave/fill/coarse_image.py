"""An image downsampled to cells, each with its mean color and full-resolution gradient magnitude."""

from typing import NamedTuple

import cv2
import numpy as np

from panoweave.fill.tile_buffer import TileBuffer
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Size
from panoweave.imaging.filters import resize_multichannel, to_perceptual
from panoweave.imaging.tiles import TILE_SIZE
from panoweave.runtime.executor import Executor

MAX_CELL_COUNT = 600_000
GRADIENT_CHANNELS = 2  # horizontal and vertical


class CoarseImage(NamedTuple):
    values: Array  # (height, width, channels + 2) means over valid pixels
    coverage: Array  # fraction of valid pixels in each cell

    @property
    def size(self) -> Size:
        return self.coverage.shape[1], self.coverage.shape[0]

    @property
    def colors(self) -> Array:
        return self.values[..., :-GRADIENT_CHANNELS]

    @property
    def gradient_magnitude(self) -> Array:
        return self.values[..., -GRADIENT_CHANNELS:]

    @property
    def valid_mask(self) -> Array:
        return self.coverage > 0.5 * float(self.coverage.max())

    def resize_cells(self, size: Size) -> "CoarseImage":
        coverage = resize_multichannel(self.coverage, size)
        weighted_values = resize_multichannel(self.values * self.coverage[..., None], size)
        return CoarseImage(weighted_values / (coverage[..., None] + 1e-12), coverage)

    def halve_resolution(self) -> "CoarseImage":
        width, height = self.size
        padded = self.pad_cells(0, width % 2, height % 2)
        return padded.resize_cells((padded.size[0] // 2, padded.size[1] // 2))

    def pad_cells(self, top_left: int, right: int, bottom: int) -> "CoarseImage":
        pad_widths = (top_left, bottom), (top_left, right)
        return CoarseImage(np.pad(self.values, (*pad_widths, (0, 0))), np.pad(self.coverage, pad_widths))


def compute_cell_size(size: Size) -> int:
    """Return the power-of-two cell size in pixels that fits `size` in `MAX_CELL_COUNT` cells, up to a tile."""
    cell_size = 2
    while Box.from_size(size).get_cell_range(cell_size).area > MAX_CELL_COUNT and cell_size < TILE_SIZE:
        cell_size *= 2
    return cell_size


def build_coarse_image(buffer: TileBuffer, cell_size: int, executor: Executor) -> CoarseImage:
    width, height = Box.from_size(buffer.size).get_cell_range(cell_size).size
    sums = np.zeros((height, width, buffer.channel_count + GRADIENT_CHANNELS + 1), np.float32)
    boxes = sorted(buffer.stored_tiles)
    results = executor.stream_tasks(_compute_cell_means, [(buffer, box, cell_size) for box in boxes])
    for box, tile_means in zip(boxes, results, strict=True):
        sums[box.get_cell_range(cell_size).slices] = tile_means
    return CoarseImage(sums[..., :-1] / (sums[..., -1:] + 1e-12), sums[..., -1].copy())


def _compute_cell_means(buffer: TileBuffer, box: Box, cell_size: int) -> Array:
    cell_box = box.get_cell_range(cell_size)
    pixel_box = cell_box.scale_coordinates(cell_size)
    values, valid_mask = to_perceptual(buffer.read_pixels(pixel_box)), buffer.read_valid_mask(pixel_box).view(np.uint8)
    gray = cv2.cvtColor(values, cv2.COLOR_RGB2GRAY) if buffer.channel_count == 3 else values
    inner_mask = cv2.erode(valid_mask, None)  # type: ignore[call-overload]
    coverage = resize_multichannel(valid_mask.astype(np.float32), cell_box.size)
    inner_fraction = resize_multichannel(inner_mask.astype(np.float32), cell_box.size) / (coverage + 1e-12)
    gradients = [np.abs(cv2.Sobel(gray, cv2.CV_32F, dx, 1 - dx, ksize=1)) * inner_mask for dx in (1, 0)]
    magnitudes = [resize_multichannel(gradient, cell_box.size) / (inner_fraction + 1e-12) for gradient in gradients]
    return np.dstack([resize_multichannel(values, cell_box.size), *magnitudes, coverage])
