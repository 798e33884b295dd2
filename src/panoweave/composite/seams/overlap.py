"""A layer and the composite of the layers below it, resampled into the frame of that layer."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from panoweave.composite.layer import Layer
from panoweave.composite.seams.images import SeamImageProvider, compute_inner_mask
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image, Rays
from panoweave.imaging.grid import build_coordinate_map, compute_node_points, crop_nodes
from panoweave.imaging.raster import Raster, threshold_image
from panoweave.imaging.resampling import remap_image
from panoweave.inputs.preview import MAX_PREVIEW_PIXEL_COUNT, compute_pyramid_scale
from panoweave.record import Record

NO_SOURCE = -1
MAX_DETAIL_FACTOR = 4
_NODE_SPACING = 16


class ObjectInstance(NamedTuple):
    """A moving object as one photo shows it."""

    photo_index: int
    outline: Rays  # a convex polygon around it
    area: float  # in photo pixels
    color: tuple[float, ...]  # mean RGB
    centrality: float  # in its photo
    is_restorable: bool  # its photo contains all of it, and a seam on `outline` is invisible


class CutLayer(NamedTuple):
    """A layer with its seam mask."""

    layer: Layer
    seam_defects: Array | None = None  # uint8 `compute_defects` on the seam and 0 elsewhere; grid of the seam mask
    object_instances: tuple[ObjectInstance, ...] = ()  # found in it or below it by its cut


class LayerOverlap(Record, eq=False):
    """The seam images of `layer` and of the composite below it. Arrays and boxes are on the grid of `foreground`."""

    layer: Layer
    lower_layers: Sequence[Layer]
    provider: SeamImageProvider
    foreground: Raster
    background: Image
    source_indices: Array  # int16, into `lower_layers`; NO_SOURCE where none of them is visible
    lower_defects: Array  # the visible `CutLayer.seam_defects` of the lower layers

    @cached_property
    def background_mask(self) -> Array:
        return compute_inner_mask(cv2.extractChannel(self.background, 3))

    @cached_property
    def foreground_mask(self) -> Array:
        return compute_inner_mask(cv2.extractChannel(self.foreground.pixels, 3))

    @cached_property
    def shared_mask(self) -> Array:
        return np.asarray(self.foreground_mask & self.background_mask)

    @property
    def detail_factor(self) -> int:
        """The resolution at which structure is compared over the whole overlap, relative to `foreground`."""
        preview_scale = compute_pyramid_scale(self.layer.photo.size, MAX_PREVIEW_PIXEL_COUNT)
        return round(min(preview_scale / self.foreground.scale, MAX_DETAIL_FACTOR)) if self.provider.has_detail else 1

    def sample_detail(self, box: Box, factor: int) -> tuple[Image, Image]:
        """Return the foreground and background luma over `box`, at `factor` times the resolution.

        Where no lower layer is visible, the background equals the foreground.
        """
        detail = self.provider.get_detail_image(self.layer, factor)
        detail_box = box.scale_coordinates(factor)
        foreground = detail.pixels[detail_box.slices]
        missing_rows, missing_columns = np.subtract(detail_box.size[::-1], foreground.shape).tolist()
        foreground = cv2.copyMakeBorder(foreground, 0, missing_rows, 0, missing_columns, cv2.BORDER_REPLICATE)
        background, source_indices = foreground.copy(), self.source_indices[box.slices]
        rays = self.layer.camera.unproject_points(detail.to_photo(compute_node_points(detail_box, _NODE_SPACING)))
        for index in np.flatnonzero(np.bincount(source_indices[::2, ::2].ravel() - NO_SOURCE)[1:]).tolist():
            lower_layer, visible_mask = self.lower_layers[index], (source_indices == index).view(np.uint8)
            visible_box = Box.from_mask(visible_mask)
            warp_box = visible_box.add_offset(box.left, box.top).scale_coordinates(factor)
            source = self.provider.get_detail_image(lower_layer, factor)
            map_nodes = lower_layer.camera.project_rays(crop_nodes(rays, detail_box, warp_box, _NODE_SPACING))
            pixels = remap_image(
                source.pixels, build_coordinate_map(source.from_photo(map_nodes), warp_box, _NODE_SPACING)
            )
            detail_mask = cv2.resize(visible_mask[visible_box.slices], warp_box.size, interpolation=cv2.INTER_NEAREST)
            cv2.copyTo(pixels, detail_mask, background[warp_box.get_relative_slices(detail_box)])
        return foreground, background


def composite_overlap(layer: Layer, lower_layers: Sequence[CutLayer], provider: SeamImageProvider) -> LayerOverlap:
    """Return the overlap of `layer` with the composite of `lower_layers`, which is filled from the top layer down."""
    foreground = provider.get_image(layer)
    source_indices = np.full(foreground.size[::-1], NO_SOURCE, np.int16)
    lower_defects = np.zeros(source_indices.shape, np.uint8)
    full_box, background = Box.from_size(foreground.size), np.zeros_like(foreground.pixels)
    uncovered_mask: Array = np.full(foreground.size[::-1], 255, np.uint8)
    rays = layer.camera.unproject_points(foreground.to_photo(compute_node_points(full_box, _NODE_SPACING)))
    box = full_box
    for index, (lower_layer, seam_defects, _) in reversed(list(enumerate(lower_layers))):
        if not box.area:
            break
        projected = lower_layer.camera.project_rays(crop_nodes(rays, full_box, box, _NODE_SPACING))
        cell_size = math.hypot(*lower_layer.photo.size) * _NODE_SPACING / math.hypot(*foreground.size)
        node_box = box.get_node_range(_NODE_SPACING)
        covered_nodes = Box.from_mask(lower_layer.camera.lens.compute_border_distance(projected) > -cell_size)
        covered_box = covered_nodes.add_offset(node_box.left, node_box.top).scale_coordinates(_NODE_SPACING)
        warp_box = covered_box.intersect_box(box)
        if not warp_box.area or not cv2.hasNonZero(uncovered_mask[warp_box.slices]):
            continue
        source = provider.get_image(lower_layer)
        warp_box = Box.from_mask(uncovered_mask[warp_box.slices]).add_offset(warp_box.left, warp_box.top)
        map_nodes = source.from_photo(crop_nodes(projected, box, warp_box, _NODE_SPACING))
        coordinate_map = build_coordinate_map(map_nodes, warp_box, _NODE_SPACING)
        pixels = remap_image(source.pixels, coordinate_map, border_mode=cv2.BORDER_CONSTANT)
        visible_mask = cv2.min(cv2.extractChannel(pixels, 3), uncovered_mask[warp_box.slices])
        if seam_defects is not None:
            defects = remap_image(seam_defects, coordinate_map, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT)
            lower_defects[warp_box.slices] |= defects & uncovered_mask[warp_box.slices]
        if lower_layer.seam_mask:
            seam_mask = remap_image(
                lower_layer.seam_mask.pixels, coordinate_map, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT
            )
            visible_mask = cv2.min(visible_mask, threshold_image(seam_mask, 127))
        cv2.copyTo(pixels, visible_mask, background[warp_box.slices])
        cv2.copyTo(np.full(visible_mask.shape, index, np.int16), visible_mask, source_indices[warp_box.slices])
        uncovered_mask[warp_box.slices] &= ~threshold_image(visible_mask)
        box = Box.from_mask(uncovered_mask)
    return LayerOverlap(
        layer, [lower.layer for lower in lower_layers], provider, foreground, background, source_indices, lower_defects
    )
