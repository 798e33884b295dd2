"""The images of a layer that the seam finder compares."""

import math
from functools import lru_cache

import cv2
import numpy as np

from panoweave.composite.exposure.highlights import compute_clipped_mask
from panoweave.composite.layer import SIGNED_DISTANCE_OFFSET, Layer
from panoweave.composite.pixel_format import PixelFormat
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image, Size
from panoweave.imaging.grid import compute_node_points, upsample_nodes
from panoweave.imaging.raster import Raster, apply_gain, convert_pixels, convert_to_gray, threshold_image
from panoweave.inputs.masks import MASK_INCLUDE
from panoweave.inputs.preview import compute_pyramid_scale, get_preview, get_thumbnail, is_masked, read_cached_raster
from panoweave.model.photo import Photo
from panoweave.record import Record
from panoweave.runtime.cache import CacheKey, get_pixel_cache

MAX_CENTRALITY, INCLUDED_CENTRALITY = 240, 255  # the second marks pixels that a mask includes
_NODE_SPACING = 16
_MORPHOLOGY_KERNEL = np.ones((5, 5), np.uint8)


class SeamImageProvider(Record):
    """The provider of low-resolution layer images for the seam finder."""

    pixel_format: PixelFormat
    max_pixel_count: float
    has_detail: bool  # False limits the images to the resolution of thumbnails, which stay cached

    def get_image(self, layer: Layer) -> Raster:
        """Return the cached, gain-corrected uint8 RGB image, plus a centrality channel that is 0 where invalid."""
        key: CacheKey[Raster] = CacheKey("seam_image", self)
        return get_pixel_cache().get_or_create(_get_owner(layer), key, lambda: self._create_image(layer))

    def get_detail_image(self, layer: Layer, factor: int) -> Raster:
        """Return the cached uint8 luma, with the local brightness of `get_image` and `factor` times its resolution."""
        key: CacheKey[Raster] = CacheKey("seam_detail", (self, factor))
        return get_pixel_cache().get_or_create(_get_owner(layer), key, lambda: self._create_detail_image(layer, factor))

    def _create_detail_image(self, layer: Layer, factor: int) -> Raster:
        image = self.get_image(layer)
        luma = cv2.cvtColor(image.pixels, cv2.COLOR_RGBA2GRAY)
        if factor == 1:
            return image.replace_pixels(luma)
        gray = _read_gray_raster(layer.photo, min(image.scale * factor, 1))
        target, source = (_compute_local_mean(pixels) for pixels in (luma, gray.pixels))
        gain = cv2.resize((target + 1) / (source + 1), gray.size)
        return gray.replace_pixels(apply_gain(gray.pixels, gain, np.empty_like(gray.pixels)))

    def _create_image(self, layer: Layer) -> Raster:
        scale = compute_pyramid_scale(layer.photo.size, min(self.max_pixel_count, math.prod(layer.photo.size) / 3))
        raster = get_thumbnail(layer.photo).resize_to_scale(scale)
        pixels = self.pixel_format.convert_pixels(raster.pixels)
        if layer.gain_map is not None:
            box = Box.from_size(raster.size)
            gain = layer.sample_gain(raster.to_photo(compute_node_points(box, _NODE_SPACING)).astype(np.float32))
            pixels = apply_gain(pixels, upsample_nodes(gain, box, _NODE_SPACING), np.empty_like(pixels))
        if pixels.dtype != np.uint8:
            pixels = cv2.convertScaleAbs(self.pixel_format.to_perceptual(pixels), alpha=255)
        image = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA if pixels.ndim == 3 else cv2.COLOR_GRAY2RGBA)
        image[..., 3] = self._compute_masked_centrality(layer, raster.size)
        if layer.gain_map is not None and not self.pixel_format.quantitative:
            # Where this photo is clipped, one that has detail takes priority.
            clipped_mask = cv2.morphologyEx(compute_clipped_mask(raster.pixels), cv2.MORPH_OPEN, _MORPHOLOGY_KERNEL)
            if cv2.hasNonZero(clipped_mask):
                centrality = image[..., 3]
                is_demoted = (clipped_mask > 0) & (centrality <= MAX_CENTRALITY)
                centrality[is_demoted] = (centrality[is_demoted] + 3) // 4
        return raster.replace_pixels(image)

    def _compute_masked_centrality(self, layer: Layer, size: Size) -> Array:
        centrality = _compute_centrality(size)
        if signed_distance := layer.signed_distance:
            stored_distance = cv2.resize(signed_distance.pixels, size, interpolation=cv2.INTER_AREA)
            inner_distance = stored_distance - np.float32(SIGNED_DISTANCE_OFFSET + 1)
            centrality = (centrality * np.sqrt(np.clip(inner_distance / 100, 0, 1))).astype(np.uint8)
        if is_masked(layer.photo) and (mask := get_preview(layer.photo).mask):
            inclusion = cv2.resize((mask.pixels == MASK_INCLUDE).astype(np.float32), size, interpolation=cv2.INTER_AREA)
            included_mask = (cv2.dilate(inclusion, _MORPHOLOGY_KERNEL) > 0) & (centrality > 0)
            centrality = np.where(included_mask, INCLUDED_CENTRALITY, centrality)
        return centrality


def compute_inner_mask(centrality: Array) -> Array:
    """Return 255 where `centrality` marks valid pixels, eroded to exclude the interpolated border."""
    return cv2.erode(threshold_image(centrality), _MORPHOLOGY_KERNEL)


@lru_cache(maxsize=8)
def _compute_centrality(size: Size) -> Array:
    x_profile, y_profile = (np.sqrt(1 - np.abs(np.linspace(-1, 1, length))) for length in size)
    return np.asarray(MAX_CENTRALITY * np.outer(y_profile, x_profile), np.uint8)


def _get_owner(layer: Layer) -> object:
    """Return the object whose lifetime and identity the cached images of `layer` share."""
    return layer.photo if layer.gain_map is None else layer.gain_map


def _compute_local_mean(gray: Image) -> Array:
    """Return the means of `gray` on a 12 × 12 grid."""
    samples = cv2.resize(gray, (192, 192)).astype(np.float32)
    return cv2.resize(samples, (12, 12), interpolation=cv2.INTER_AREA)


def _read_gray_raster(photo: Photo, scale: float) -> Raster:
    """Return the uint8 luma at `scale`. At full resolution it is smoothed, to suppress noise and sharpening."""
    gray = get_preview(photo).gray
    if scale > gray.scale:
        with get_pixel_cache().decode_limiter:
            raster = read_cached_raster(photo, scale)
        gray = raster.replace_pixels(convert_pixels(convert_to_gray(raster.pixels), np.uint8, 1))
    gray = gray.resize_to_scale(scale)
    return gray.replace_pixels(cv2.GaussianBlur(gray.pixels, (3, 3), 0.8)) if scale == 1 else gray
