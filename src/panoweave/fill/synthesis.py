"""Texture synthesis: low frequencies from the coarse image, detail from full-resolution source patches."""

import cv2
import numpy as np

from panoweave.fill.patchmatch import NODE_SPACING, PatchMatchResult
from panoweave.fill.tile_buffer import TileBuffer, create_masked_tile
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array
from panoweave.imaging.filters import blur_multichannel, from_perceptual, resize_multichannel, to_perceptual
from panoweave.imaging.tiles import Tile

LOW_PASS_SIGMA = 1.5  # in cells; separates low frequencies from detail
FEATHER_KERNEL = np.array([0.25, 0.5, 0.25], np.float32)  # over cells, between adjacent source patches


class TextureSynthesizer:
    def __init__(self, buffer: TileBuffer, matches: PatchMatchResult, cell_size: int) -> None:
        self.buffer, self.offsets, self.cell_size = buffer, matches.offsets, cell_size
        self.low_band = np.pad(blur_multichannel(matches.colors, LOW_PASS_SIGMA), ((1, 1), (1, 1), (0, 0)), "edge")

    def inpaint_tile(self, tile_box: Box, target_box: Box) -> Tile:
        """Return the tile at `tile_box`, with its invalid pixels inside `target_box` inpainted."""
        pixels, valid_mask = self.buffer.read_pixels(tile_box), self.buffer.read_valid_mask(tile_box)
        hole_mask = np.zeros_like(valid_mask)
        target_slices = tile_box.intersect_box(target_box).get_relative_slices(tile_box)
        hole_mask[target_slices] = ~valid_mask[target_slices]
        hole_box = Box.from_mask(hole_mask).add_offset(tile_box.left, tile_box.top)
        sigma = min(self.cell_size / 2, 8)
        padded_box = hole_box.add_margin(int(4 * sigma)).intersect_box(Box.from_size(self.buffer.size))
        cell_box = padded_box.get_cell_range(self.cell_size)
        box = self._to_pixel_box(cell_box)
        values = self._upsample_low_band(cell_box) + self._synthesize_detail(cell_box)
        values = self._correct_boundary(values, box, sigma)
        inpainted = from_perceptual(values[hole_box.get_relative_slices(box)], self.buffer.dtype)
        hole_slices = hole_box.get_relative_slices(tile_box)
        np.copyto(pixels[hole_slices], inpainted, where=hole_mask[hole_slices][..., None])
        return create_masked_tile(tile_box, pixels, valid_mask | hole_mask)

    def _to_pixel_box(self, cell_box: Box) -> Box:
        return cell_box.scale_coordinates(self.cell_size)

    def _upsample_low_band(self, cell_box: Box) -> Array:
        padded_box = cell_box.add_margin(1)
        low_band = self.low_band[padded_box.add_offset(1, 1).slices]
        upsampled = resize_multichannel(low_band, self._to_pixel_box(padded_box).size)
        return upsampled[self.cell_size : -self.cell_size, self.cell_size : -self.cell_size]

    def _synthesize_detail(self, cell_box: Box) -> Array:
        width, height = self._to_pixel_box(cell_box).size
        detail_sum = np.zeros((height, width, self.buffer.channel_count), np.float32)
        squared_weight_sum = np.zeros((height, width, 1), np.float32)
        node_box = cell_box.get_cell_range(NODE_SPACING)
        offsets = self.offsets[node_box.top : node_box.bottom + 1, node_box.left : node_box.right + 1]
        unique_offsets, labels = np.unique(offsets.reshape(-1, 2), axis=0, return_inverse=True)
        for label, (dy, dx) in enumerate(unique_offsets.tolist()):
            if dy or dx:
                support_box, weight = self._compute_feather_weights(labels.reshape(offsets.shape[:2]) == label)
                support_box = support_box.add_offset(node_box.left * NODE_SPACING, node_box.top * NODE_SPACING)
                region = support_box.intersect_box(cell_box)
                pixel_region, source_box = self._to_pixel_box(region), region.add_offset(dx, dy)
                weight = weight[pixel_region.get_relative_slices(self._to_pixel_box(support_box))]
                source_values = to_perceptual(self.buffer.read_pixels(self._to_pixel_box(source_box)))
                detail = source_values - self._upsample_low_band(source_box)
                slices = pixel_region.get_relative_slices(self._to_pixel_box(cell_box))
                detail_sum[slices] += weight * detail
                squared_weight_sum[slices] += weight * weight
        # Variance-preserving normalization: uncorrelated details partly cancel where they are blended.
        detail_sum /= np.sqrt(np.maximum(squared_weight_sum, 0.25))
        return detail_sum

    def _compute_feather_weights(self, node_mask: Array) -> tuple[Box, Array]:
        """Return the box of cells that `node_mask` affects, and the blend weight of each pixel in that box."""
        node_box, margin = Box.from_mask(node_mask), NODE_SPACING // 2
        cell_mask = node_mask[node_box.slices].repeat(NODE_SPACING, 0).repeat(NODE_SPACING, 1)
        cell_mask = np.pad(cell_mask, margin).astype(np.float32)
        support_box = node_box.scale_coordinates(NODE_SPACING).add_offset(-margin, -margin).add_margin(margin)
        weight = cv2.sepFilter2D(cell_mask, -1, FEATHER_KERNEL, FEATHER_KERNEL, borderType=cv2.BORDER_CONSTANT)
        return support_box, resize_multichannel(weight, self._to_pixel_box(support_box).size)[..., None]

    def _correct_boundary(self, values: Array, box: Box, sigma: float) -> Array:
        """Offset `values` in place so that they are continuous with the adjacent valid pixels."""
        valid_mask = self.buffer.read_valid_mask(box)[..., None].astype(np.float32)
        if valid_mask.any():
            error = (to_perceptual(self.buffer.read_pixels(box)) - values) * valid_mask
            values += blur_multichannel(error, sigma) / np.maximum(blur_multichannel(valid_mask, sigma), 0.4)
        return values
