"""The render backend that runs OpenCV kernels on the CPU."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias

import cv2
import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image
from panoweave.imaging.grid import build_coordinate_map, find_translation, upsample_nodes
from panoweave.imaging.raster import Raster, apply_gain, convert_to_gray
from panoweave.imaging.resampling import Translation, remap_image, translate_image
from panoweave.imaging.tiles import create_black_image, subsample_plane
from panoweave.render.backends.band_blending import compute_band_gains, scale_by_gains
from panoweave.render.backends.base import (
    BlockPlan,
    PlaneFormat,
    RigCompositor,
    RigPlan,
    TaskMapper,
    TilePlan,
    WarpRegion,
    composite_regions,
    locate_source_region,
)

INTERPOLATION_FLAGS = {"nearest": cv2.INTER_NEAREST, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
LUMA_TOLERANCE = 2  # in 8-bit levels; above the rounding error of a luma difference


_PlaneMaps: TypeAlias = list[tuple[Box, Array | Translation]]  # by region: its source box, and its map within it


class OpenCvBackend(NamedTuple):
    """A `RenderBackend` that reads its sources in place, so a source handle is the raster itself."""

    is_accelerator: bool = False

    def upload_source(self, raster: Raster) -> Raster:
        return raster

    def composite_tile(self, plan: TilePlan, sources: Mapping[int, Raster]) -> list[Image]:
        return _composite_planes(plan, sources, _build_maps(plan, sources))

    def create_rig_compositor(self, plan: RigPlan) -> RigCompositor:
        maps = {tile.box: _build_maps(tile, plan.sources) for block in plan.blocks for tile in block.tile_plans}
        return partial(_composite_frames, plan, maps)


def _composite_frames(
    plan: RigPlan,
    maps: Mapping[Box, list[_PlaneMaps]],
    frames: Sequence[Image],
    gains: Array | None,
    map_tasks: TaskMapper,
) -> Image:
    def resize_frame(index: int) -> tuple[Raster, Raster]:
        source = Raster(frames[index]).resize_to_scale(plan.sources[index].scale)
        return source, source.resize_to_scale(low_band_scales.get(index, source.scale))

    def apply_block_gains(block: BlockPlan) -> list[TilePlan]:
        gain_nodes = dict(block.tile_plans[0].gain_nodes)
        if band_plan := block.band_plan:
            samples = {
                layer.photo_index: sample_low_band(low_bands[layer.photo_index], layer.coordinate_map)
                for layer in band_plan.layers
            }
            gain_nodes = compute_band_gains(band_plan, list(scale_by_gains(samples, gains).values()))
        gain_nodes = scale_by_gains(gain_nodes, gains)
        return [tile_plan._replace(gain_nodes=gain_nodes) for tile_plan in block.tile_plans]

    def write_tile(tile_plan: TilePlan) -> None:
        (image[tile_plan.box.slices],) = _composite_planes(tile_plan, sources, maps[tile_plan.box])

    band_plans = [block.band_plan for block in plan.blocks if block.band_plan]
    low_band_scales = {layer.photo_index: layer.scale for band_plan in band_plans for layer in band_plan.layers}
    rasters = map_tasks(resize_frame, [(index,) for index in plan.sources])
    sources, low_bands = (dict(zip(plan.sources, column, strict=True)) for column in zip(*rasters, strict=True))
    tile_plans = chain.from_iterable(map_tasks(apply_block_gains, [(block,) for block in plan.blocks]))
    image = np.empty(plan.image_shape, plan.dtype)
    map_tasks(write_tile, [(tile_plan,) for tile_plan in tile_plans])
    return image


def sample_low_band(raster: Raster, coordinate_map: Array) -> Array:
    return raster.sample_grid(coordinate_map).astype(np.float32)


def blend_overlap(
    foreground: Image, background: Image, region: WarpRegion, hard_seams: bool, subsampling: int = 1
) -> None:
    """Replace `foreground` with the weighted mean, or with `hard_seams` with the pixels of the larger weight."""
    assert region.overlap
    background_weight, foreground_weight = (subsample_plane(weight, subsampling) for weight in region.overlap[1:])
    if hard_seams:
        cv2.copyTo(background, cv2.compare(background_weight, foreground_weight, cv2.CMP_GE), foreground)
    elif foreground.dtype == np.uint16:  # not supported by cv2.blendLinear
        images = background.astype(np.float32), foreground.astype(np.float32)
        foreground[:] = np.rint(cv2.blendLinear(*images, background_weight, foreground_weight))
    else:
        cv2.blendLinear(background, foreground, background_weight, foreground_weight, foreground)


def _build_maps(plan: TilePlan, sources: Mapping[int, Raster]) -> list[_PlaneMaps]:
    maps: list[_PlaneMaps] = [[] for _ in plan.planes]
    for region in plan.regions:
        source_box, map_nodes = locate_source_region(sources[region.photo_index], region)
        for plane_maps, plane in zip(maps, plan.planes, strict=True):
            box, spacing = region.canvas_box.get_cell_range(plane.subsampling), region.node_spacing // plane.subsampling
            translation = plane.interpolation == "cubic" and find_translation(map_nodes, box, spacing)
            plane_maps.append((source_box, translation or build_coordinate_map(map_nodes, box, spacing)))
    return maps


def _composite_planes(plan: TilePlan, sources: Mapping[int, Raster], maps: Sequence[_PlaneMaps]) -> list[Image]:
    luma_errors: dict[int, Array] = {}
    reversed_planes = zip(plan.planes[::-1], maps[::-1], strict=True)
    return [_composite_plane(plan, sources, *plane, luma_errors) for plane in reversed_planes][::-1]


def _composite_plane(
    plan: TilePlan, sources: Mapping[int, Raster], plane: PlaneFormat, maps: _PlaneMaps, luma_errors: dict[int, Array]
) -> Image:
    """Return one plane. A subsampled plane records `luma_errors` by region index, which the luma plane subtracts."""

    def draw_region(index: int, out: Image) -> None:
        region, (source_box, coordinate_map) = plan.regions[index], maps[index]
        pixels = _resample_region(sources[region.photo_index].pixels[source_box.slices], coordinate_map, plane)
        gain = _interpolate_gain(plan, region, plane)
        apply_gain(pixels, gain, out)
        if plane.subsampling > 1:
            if gain is not None and (error := _measure_luma_error(pixels, gain, out)) is not None:
                luma_errors[index] = error
        elif index in luma_errors:
            cv2.subtract(out, cv2.resize(luma_errors[index], region.canvas_box.size), out, dtype=cv2.CV_8U)

    def blend_region(index: int, foreground: Image, background: Image) -> None:
        blend_overlap(foreground, background, plan.regions[index], plan.hard_seams, plane.subsampling)

    pixels = create_black_image(plan.box.get_cell_range(plane.subsampling).size, plan.dtype, plane.channel_count)
    composite_regions(plan, pixels, draw_region, blend_region, plane.subsampling)
    if plan.alpha is None or not plan.regions:
        return pixels
    return cv2.copyTo(pixels, subsample_plane(plan.alpha, plane.subsampling) & np.uint8(128))


def _measure_luma_error(color: Image, gain: Array, result: Image) -> Array | None:
    """Return the excess of the luma of `color` times the luma of `gain` over that of `result`; None if negligible.

    They differ where a single channel saturates, or where a vivid color meets unequal channel gains.
    """
    estimate, luma = convert_to_gray(color), convert_to_gray(result)
    apply_gain(estimate, convert_to_gray(gain), estimate)
    if cv2.norm(estimate, luma, cv2.NORM_INF) <= LUMA_TOLERANCE:
        return None
    error = cv2.subtract(estimate, luma, dtype=cv2.CV_32F)
    return np.asarray(error - error.clip(-LUMA_TOLERANCE, LUMA_TOLERANCE))


def _resample_region(pixels: Image, coordinate_map: Array | Translation, plane: PlaneFormat) -> Image:
    if isinstance(coordinate_map, Translation):
        pixels = convert_to_gray(pixels) if plane.channel_count == 1 else pixels
        return translate_image(pixels, coordinate_map, INTERPOLATION_FLAGS[plane.interpolation])
    # OpenCV is twice as fast for cubic on float32 and for linear on four channels, which repays conversion.
    if pixels.shape[0] * pixels.shape[1] < 3 * coordinate_map.size * plane.subsampling**2 + 10_000:
        pixels = convert_to_gray(pixels) if plane.channel_count == 1 else pixels
        if plane.interpolation == "cubic":
            pixels = pixels.astype(np.float32, copy=False)
        elif plane.interpolation == "linear" and pixels.ndim == 3 and pixels.dtype == np.uint8:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)
    pixels = remap_image(pixels, coordinate_map, INTERPOLATION_FLAGS[plane.interpolation])
    if pixels.shape[2:] == (4,):
        return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
    return convert_to_gray(pixels) if plane.channel_count == 1 else pixels


def _interpolate_gain(plan: TilePlan, region: WarpRegion, plane: PlaneFormat) -> Array | None:
    if (block_nodes := plan.gain_nodes.get(region.photo_index)) is None:
        return None
    nodes = plan.crop_gain_nodes(block_nodes, region)
    if nodes.ndim == 3 and plane.channel_count == 1:
        nodes = convert_to_gray(nodes)
    box = region.canvas_box.get_cell_range(plane.subsampling)
    return upsample_nodes(nodes, box, plan.gain_spacing // plane.subsampling)
