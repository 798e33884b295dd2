"""The blend modes. Low-frequency bands are blended on the grid of a block, and the finest band during compositing."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from panoweave.composite.pixel_format import PixelFormat
from panoweave.geometry.types import Array
from panoweave.imaging.pyramid import build_weight_pyramid
from panoweave.inputs.preview import MAX_THUMBNAIL_PIXEL_COUNT, compute_pyramid_scale
from panoweave.options import BlendMode
from panoweave.render.backends.band_blending import BandLayer, BandPlan
from panoweave.render.block_layout import HALO_CELL_COUNT, BlockLayout

_FEATHER_KERNEL_SIZE = (HALO_CELL_COUNT - 1, HALO_CELL_COUNT - 1)


class Blender(NamedTuple):
    """The parameters and operations of one blend mode."""

    level_count: int | None  # pyramid levels below the grid; None disables coarse blending
    feather_coarse: bool = False
    feather_fine: bool = False
    hard_seams: bool = False  # each output pixel comes from a single photo

    def compute_fine_weight(self, seam_weight: Array, inner_mask: Array) -> Array:
        return _feather_weight(seam_weight, inner_mask) if self.feather_fine else seam_weight

    def plan_band_blending(self, layout: BlockLayout, pixel_format: PixelFormat) -> BandPlan | None:
        """Return the plan that blends the low-frequency bands of `layout`; None if there is nothing to blend."""
        layers, channel_count, (cells, cell_size) = layout.layers, pixel_format.channel_count, layout.grid
        if len(layers) < 2 or self.level_count is None:
            return None
        boxes = [layer.grid.cells.add_offset(-cells.left, -cells.top) for layer in layers]
        valid_masks = [layer.inner_mask if layer.layer.signed_distance else layer.outer_mask for layer in layers]
        weights = [cv2.copyTo(layer.seam_weight, mask) for layer, mask in zip(layers, valid_masks, strict=True)]
        covered_mask = np.zeros(cells.size[::-1], bool)
        for weight, box in zip(weights, boxes, strict=True):
            covered_mask[box.slices] |= weight > 0
        band_layers = []
        for layer, valid_mask, box in zip(layers, valid_masks, boxes, strict=True):
            thumbnail_scale = compute_pyramid_scale(layer.layer.photo.size, MAX_THUMBNAIL_PIXEL_COUNT)
            scale = min(2.0 ** round(math.log2(layer.scale / cell_size)), thumbnail_scale)
            mask = cv2.merge([(covered_mask[box.slices] & (valid_mask > 0)).astype(np.float32)] * channel_count)
            band_layers.append(BandLayer(layer.layer.photo_index, scale, layer.coordinate_map, layer.gain, mask))
        levels = blend_levels = build_weight_pyramid(weights, boxes, cells.size, self.level_count, channel_count)
        if self.feather_coarse:
            feathered_weights = list(map(_feather_weight, weights, valid_masks))
            blend_levels = build_weight_pyramid(feathered_weights, boxes, cells.size, self.level_count, channel_count)
        return BandPlan(band_layers, levels[0], blend_levels, intensity_offset=0.01 * pixel_format.white_level)


BLENDERS: dict[BlendMode, Blender] = {
    "multiband": Blender(level_count=3),
    "two-band": Blender(level_count=0, feather_coarse=True),
    "feather": Blender(level_count=None, feather_fine=True),
    "none": Blender(level_count=None, hard_seams=True),
}


def _feather_weight(seam_weight: Array, valid_mask: Array) -> Array:
    """Return `seam_weight` blurred, and attenuated to zero before the boundary of `valid_mask`."""
    blurred_weight, blurred_mask = (
        cv2.blur(cv2.blur(plane, _FEATHER_KERNEL_SIZE), _FEATHER_KERNEL_SIZE)
        for plane in (seam_weight, valid_mask * np.float32(1 / 255))
    )
    feathered_weight = np.where(blurred_weight > 1e-4, blurred_weight, 0) * np.clip(2 * blurred_mask - 1, 0, 1)
    return np.asarray(feathered_weight + 0.01 * seam_weight, np.float32)
