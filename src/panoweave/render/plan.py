"""The parameters of a render, which are fixed before any full-resolution pixel is read."""

import math
from functools import cached_property
from typing import Any, NamedTuple, Self

from msgspec import field
from msgspec.structs import replace

from panoweave.composite.composition import Composition
from panoweave.composite.layer import Layer
from panoweave.composite.pixel_format import PixelFormat
from panoweave.geometry.canvas import Canvas
from panoweave.imaging.tiles import COLOR_SUBSAMPLING, TILE_SIZE
from panoweave.options import Auto, BlendMode, InterpolationMode
from panoweave.record import Record
from panoweave.render.backends.base import PlaneFormat, RenderBackend
from panoweave.render.backends.opencv import OpenCvBackend
from panoweave.render.blending import BLENDERS, Blender

MIN_LARGE_BLOCK_DIAGONAL = 500  # of the photos, in canvas pixels; smaller photos cover too little of a large block
MIN_LARGE_BLOCK_CANVAS_AREA = 2e6  # a smaller canvas has too few large blocks for the threads
MAX_CELL_LEVEL = 4


class RenderSettings(NamedTuple):
    """The parameters that all tiles of a render share."""

    canvas: Canvas
    pixel_format: PixelFormat
    blender: Blender
    planes: tuple[PlaneFormat, ...]
    backend: RenderBackend[Any]
    cell_size: int  # canvas pixels per cell of the seam, gain and coarse-band grid
    spill_sources: bool = False  # store decoded photos on disk


class RenderPlan(Record, eq=False):
    """A composition with the canvas and the methods to render it with."""

    composition: Composition
    canvas: Canvas
    blend: Auto | BlendMode = "auto"
    interpolation: InterpolationMode = "cubic"
    backend: RenderBackend[Any] = field(default_factory=OpenCvBackend)
    subsample_color: bool = False  # for a 4:2:0 encoder: render 8-bit color as a luma plane and a subsampled RGB plane

    @cached_property
    def settings(self) -> RenderSettings:
        pixel_format = self.composition.pixel_format
        default_blend: BlendMode = "feather" if pixel_format.quantitative else "multiband"
        default_blend = "none" if self.composition.is_exact else default_blend
        blender = BLENDERS[default_blend if self.blend == "auto" else self.blend]
        planes: tuple[PlaneFormat, ...] = (PlaneFormat(pixel_format.channel_count, self.interpolation),)
        if self.subsample_color and pixel_format.channel_count == 3 and pixel_format.dtype == "uint8":
            planes = PlaneFormat(1, self.interpolation), PlaneFormat(3, "linear", COLOR_SUBSAMPLING)
        return RenderSettings(self.canvas, pixel_format, blender, planes, self.backend, self._select_cell_size())

    @property
    def block_size(self) -> int:
        """The side length in pixels of the square of tiles that are planned together."""
        is_large_canvas = math.prod(self.canvas.size) >= MIN_LARGE_BLOCK_CANVAS_AREA
        return TILE_SIZE * (2 if is_large_canvas and self.median_photo_diagonal >= MIN_LARGE_BLOCK_DIAGONAL else 1)

    @cached_property
    def median_photo_diagonal(self) -> float:
        """The median photo diagonal, in canvas pixels."""
        diagonals = sorted(
            math.hypot(*layer.photo.size) * self.get_layer_scale(layer) for layer in self.composition.layers
        )
        return diagonals[len(diagonals) // 2]

    def get_layer_scale(self, layer: Layer) -> float:
        """Return the number of canvas pixels per photo pixel of `layer`."""
        return self.canvas.focal / self.composition.native_focals[layer.photo_index]

    def with_canvas(self, canvas: Canvas) -> Self:
        return replace(self, canvas=canvas)

    def _select_cell_size(self) -> int:
        """Return a power of two that grows with the photos, and is no finer than their seam masks."""
        diagonal = self.median_photo_diagonal
        mask_pixel_sizes = [
            self.get_layer_scale(layer) / layer.seam_mask.scale for layer in self.composition.layers if layer.seam_mask
        ]
        min_size = 4 if self.composition.pixel_format.quantitative and diagonal > 200 else 2  # its seams are smooth
        size = max(min_size, math.sqrt(diagonal) / 4.5, 1.1 * min(mask_pixel_sizes, default=0))
        return 1 << min(MAX_CELL_LEVEL, int(math.log2(size)))
