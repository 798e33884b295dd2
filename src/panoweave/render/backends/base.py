"""The boundary between planning and compositing: plans of plain arrays, and the protocol that executes them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image, Points
from panoweave.imaging.grid import crop_nodes
from panoweave.imaging.raster import Raster
from panoweave.options import InterpolationMode
from panoweave.render.backends.band_blending import BandPlan

SourceHandle = TypeVar("SourceHandle")
TaskMapper: TypeAlias = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]]], list[Any]]


class PlaneFormat(NamedTuple):
    """One plane of a rendered tile."""

    channel_count: int  # 1 is the luma of an RGB source
    interpolation: InterpolationMode
    subsampling: int = 1  # canvas pixels per plane pixel along each axis: 1 or 2


class RegionOverlap(NamedTuple):
    """The part of a warp region that is blended with earlier regions. Weights are float32 and not normalized."""

    box: Box  # in canvas pixels
    background_weight: Array  # of the earlier regions, for each pixel of `box`
    foreground_weight: Array


class WarpRegion(NamedTuple):
    """A canvas rectangle resampled from one photo. It replaces earlier regions, except within `overlap`.

    The edges of its boxes are even, except at the right and bottom of the canvas.
    """

    photo_index: int
    canvas_box: Box
    map_nodes: Points  # (row_count, column_count, 2) full-resolution photo pixels; NaN where undefined
    node_spacing: int  # in canvas pixels; even
    overlap: RegionOverlap | None = None


class TilePlan(NamedTuple):
    """The instructions for one tile. Holds no photo and no pixels, so it is reusable across frames.

    Node arrays have the layout of `imaging.grid.compute_node_axes`, and are interpolated bilinearly.
    """

    box: Box  # in canvas pixels
    regions: Sequence[WarpRegion]  # in compositing order
    gain_nodes: Mapping[int, Array]  # by photo index: float32 factors per source channel; 1 if absent
    gain_boxes: Mapping[int, Box]  # by photo index: what its gain nodes cover, which includes its regions
    gain_spacing: int  # in canvas pixels; even
    alpha: Array | None  # uint8, 0 or 255; None if every pixel is covered
    dtype: np.dtype[Any]  # of the sources and the tile
    planes: tuple[PlaneFormat, ...]
    hard_seams: bool  # in an overlap, select the larger weight (the background on a tie) instead of the weighted mean

    def crop_gain_nodes(self, nodes: Any, region: WarpRegion) -> Any:
        """Return the part of `nodes`, the gain nodes of the photo of `region`, that covers `region`."""
        return crop_nodes(nodes, self.gain_boxes[region.photo_index], region.canvas_box, self.gain_spacing)


class BlockPlan(NamedTuple):
    """Adjacent tiles that share their gain nodes."""

    tile_plans: Sequence[TilePlan]
    band_plan: BandPlan | None  # its result replaces the gain nodes of `tile_plans`


class RigPlan(NamedTuple):
    """The plans of a whole canvas, for frames in the dtype and channel count of the result."""

    blocks: Sequence[BlockPlan]
    frame_count: int
    sources: Mapping[int, Raster]  # by photo index: a black frame at the scale at which frames are resampled
    image_shape: tuple[int, ...]
    dtype: np.dtype[Any]


class RigCompositor(Protocol):
    def __call__(self, frames: Sequence[Image], gains: Array | None, map_tasks: TaskMapper) -> Image:
        """Return the canvas of `frames`. `gains`, float32 of shape (frame_count, channel_count), multiply them."""


class RenderBackend(Hashable, Protocol[SourceHandle]):
    """Executes tile plans. An implementation is thread-safe, hashable and picklable."""

    @property
    def is_accelerator(self) -> bool:
        """Whether kernel launches cost more than pixels, so that a `RigPlan` has a single tile."""

    def upload_source(self, raster: Raster) -> SourceHandle:
        """Return a handle to the pixels of `raster`, which the caller does not modify while the handle exists."""

    def composite_tile(self, plan: TilePlan, sources: Mapping[int, SourceHandle]) -> list[Image]:
        """Return the planes of the tile, from `sources` by photo index.

        Source borders are replicated. Each region is multiplied by its gain and saturated to the plan's
        `dtype`, then blended. Pixels with zero alpha are zero.
        """

    def create_rig_compositor(self, plan: RigPlan) -> RigCompositor:
        """Return a function that executes `plan` on each set of frames."""


def composite_regions(
    plan: TilePlan,
    plane: Any,
    draw_region: Callable[[int, Any], object],
    blend_overlap: Callable[[int, Any, Any], object],
    subsampling: int = 1,
    copy_array: Callable[[Any], Any] = np.copy,
) -> None:
    """Draw the regions of `plan` into `plane`, an array over `plan.box` with rows and columns as its first axes.

    `draw_region(region_index, out)` fills `out`. `blend_overlap(region_index, foreground, background)` updates
    `foreground`.
    """
    plane_box = plan.box.get_cell_range(subsampling)
    for index, region in enumerate(plan.regions):
        out = plane[region.canvas_box.get_cell_range(subsampling).get_relative_slices(plane_box)]
        if region.overlap is None:
            draw_region(index, out)
            continue
        foreground = plane[region.overlap.box.get_cell_range(subsampling).get_relative_slices(plane_box)]
        background = copy_array(foreground)
        draw_region(index, out)
        blend_overlap(index, foreground, background)


def locate_source_region(source: Raster, region: WarpRegion) -> tuple[Box, Points]:
    """Return the box of `source` that `region` reads, and the float32 map nodes relative to that box."""
    # Rounding preserves exact values when the pixel grids of the photo and the canvas coincide.
    map_nodes, source_box = np.rint(source.from_photo(region.map_nodes) * 256) / 256, Box.from_size(source.size)
    coordinates = map_nodes.reshape(-1, 2).T.copy()
    bounds = coordinates.min(1).tolist() + coordinates.max(1).tolist()
    if math.isfinite(sum(bounds)) and (box := Box(*map(int, bounds)).add_margin(3).intersect_box(source_box)).area:
        map_nodes.view(complex)[...] -= complex(box.left, box.top)
        source_box = box
    return source_box, map_nodes.astype(np.float32)
