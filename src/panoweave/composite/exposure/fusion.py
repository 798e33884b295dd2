"""Merging of an exposure bracket into one photo: exposure fusion (Mertens et al.) or linear radiance."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.composite.layer import Layer
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image
from panoweave.imaging.filters import broadcast_channels
from panoweave.imaging.grid import build_coordinate_map, compute_node_points
from panoweave.imaging.pyramid import blend_bands
from panoweave.imaging.raster import GAMMA, Raster, convert_pixels, convert_to_gray, get_white_level
from panoweave.inputs.preview import get_thumbnail
from panoweave.record import Record
from panoweave.runtime.cache import CacheKey, get_pixel_cache

OPTIMAL_INTENSITY = 0.6  # slightly above 0.5, which would make skies dull
MIN_WELL_EXPOSED, MAX_WELL_EXPOSED = 0.08, 0.92  # gamma-encoded intensity
STRIP_ROW_COUNT = 128  # rows merged per iteration
_NODE_SPACING = 16
_FUSION_MAPS_KEY: "CacheKey[_FusionMaps]" = CacheKey("fusion")


def fuse_bracket(bracket: Sequence[Layer], linear: bool) -> Layer:
    """Return one layer for `bracket`, ordered darkest first, with the camera of its middle exposure."""
    reference = bracket[len(bracket) // 2]
    return replace(reference, photo=replace(reference.photo, source=BracketSource(tuple(bracket), reference, linear)))


class _FusionMaps(Record, eq=False):
    """Fusion data computed once on thumbnails, so that only the finest band is blended at full resolution."""

    weights: list[Raster]
    pyramid_offset: Raster  # pyramid blend minus the weighted mean
    relative_exposures: Array  # linear, relative to the reference exposure

    @property
    def nbytes(self) -> int:
        return self.pyramid_offset.nbytes + sum(weight.nbytes for weight in self.weights)


class BracketSource(Record, eq=False):
    """A pixel source that merges the exposures `layers` in the frame of `reference`."""

    layers: tuple[Layer, ...]
    reference: Layer
    linear: bool

    def decode_raster(self, scale: float) -> Raster:
        fusion_maps = get_pixel_cache().get_or_create(self, _FUSION_MAPS_KEY, self._compute_fusion_maps)
        rasters = [layer.photo.read_raster(scale) for layer in self.layers]
        target = rasters[self.layers.index(self.reference)]
        merged = np.empty(target.pixels.shape, np.float32 if self.linear else target.pixels.dtype)
        for top in range(0, target.size[1], STRIP_ROW_COUNT):
            box = Box(0, top, target.size[0], min(top + STRIP_ROW_COUNT, target.size[1]))
            exposures = list(self._warp_exposures(rasters, box))
            if self.linear:
                merged[box.slices] = _merge_radiance(exposures, fusion_maps.relative_exposures)
                continue
            map_nodes = target.to_photo(compute_node_points(box, _NODE_SPACING))
            coordinate_map = build_coordinate_map(map_nodes, box, _NODE_SPACING)
            fused_pixels = fusion_maps.pyramid_offset.sample_points(coordinate_map)
            for (pixels, _), weight in zip(exposures, fusion_maps.weights, strict=True):
                fused_pixels += pixels * broadcast_channels(weight.sample_points(coordinate_map), pixels)
            merged[box.slices] = _scale_to_dtype(fused_pixels, merged.dtype)
        return replace(target, pixels=merged)

    def _warp_exposures(self, rasters: Sequence[Raster], box: Box) -> Iterator[tuple[Image, Array]]:
        """Yield each exposure, scaled to [0, 1], and its valid mask over `box` of the reference raster."""
        target = rasters[self.layers.index(self.reference)]
        rays = self.reference.camera.unproject_points(target.to_photo(compute_node_points(box, _NODE_SPACING)))
        for layer, raster in zip(self.layers, rasters, strict=True):
            coordinate_map = build_coordinate_map(layer.camera.project_rays(rays), box, _NODE_SPACING)
            if layer is self.reference:
                pixels = raster.pixels[box.slices]
            else:
                pixels = raster.sample_points(coordinate_map, cv2.INTER_CUBIC)
            encoded_pixels = convert_pixels(pixels, np.uint16, 1) if pixels.dtype.kind == "f" else pixels
            valid_mask = layer.compute_valid_mask(coordinate_map, -1) > 0
            yield encoded_pixels * np.float32(1 / get_white_level(encoded_pixels.dtype)), valid_mask

    def _compute_fusion_maps(self) -> _FusionMaps:
        rasters = [get_thumbnail(layer.photo) for layer in self.layers]
        reference_index = self.layers.index(self.reference)
        target = rasters[reference_index]
        images, valid_masks = zip(*self._warp_exposures(rasters, Box.from_size(target.size)), strict=True)
        gray_images = [convert_to_gray(image) for image in images]
        relative_exposures = np.cumprod([1.0, *starmap(_estimate_exposure_ratio, pairwise(gray_images))])
        relative_exposures /= relative_exposures[reference_index]
        weights = [
            _compute_fusion_weight(gray, valid_mask, gray_images[reference_index], exposure)
            for gray, valid_mask, exposure in zip(gray_images, valid_masks, relative_exposures, strict=True)
        ]
        weights = [weight / sum(weights) for weight in weights]
        channel_weights = [broadcast_channels(weight, images[0]) for weight in weights]
        pyramid_offset = blend_bands(images, channel_weights, int(np.log2(min(target.size))) - 2)
        pyramid_offset -= sum(image * weight for image, weight in zip(images, channel_weights, strict=True))
        weight_rasters = [target.replace_pixels(weight) for weight in weights]
        return _FusionMaps(weight_rasters, target.replace_pixels(pyramid_offset), relative_exposures)


def _compute_fusion_weight(gray: Array, valid_mask: Array, reference_gray: Array, relative_exposure: float) -> Array:
    """Return a positive weight that is high where `gray` is well exposed, valid and static."""
    # A deviation from the intensity that the reference exposure predicts indicates motion.
    residual = gray - np.minimum(reference_gray * np.float32(relative_exposure ** (1 / GAMMA)), 1)
    is_predictable = (reference_gray > MIN_WELL_EXPOSED) & (reference_gray < MAX_WELL_EXPOSED)
    static_weight = np.exp(-((residual / 0.15) ** 2) * is_predictable)
    validity = cv2.erode((static_weight * valid_mask).astype(np.float32), np.ones((5, 5), np.uint8))
    exposure_weight = np.exp(-((gray - OPTIMAL_INTENSITY) ** 2) / 0.1) + 1e-4
    return np.asarray(cv2.GaussianBlur(exposure_weight * validity, (5, 5), 0) + 1e-9)


def _estimate_exposure_ratio(darker: Array, brighter: Array) -> float:
    """Return the linear exposure ratio of `brighter` to `darker`, two gamma-encoded gray images."""
    mask = (darker > MIN_WELL_EXPOSED) & (brighter < MAX_WELL_EXPOSED)
    ratios = brighter[mask] / darker[mask] if mask.sum() > 50 else (brighter + 0.01) / (darker + 0.01)
    return float(np.median(ratios) ** GAMMA)


def _merge_radiance(exposures: Sequence[tuple[Image, Array]], relative_exposures: Array) -> Image:
    """Return the linear radiance merged from `exposures`, given as (pixels, valid mask).

    Longer exposures have less noise and get more weight until they approach clipping. The shortest
    exposure always has a positive weight.
    """
    weighted_sum, weight_sum = np.zeros_like(exposures[0][0]), np.zeros(exposures[0][1].shape, np.float32)
    for (pixels, valid_mask), exposure in zip(exposures, relative_exposures.tolist(), strict=True):
        max_channel = np.maximum.reduce(cv2.split(pixels))
        weight = (np.clip((0.97 - max_channel) * 8, 0, 1) * exposure + 1e-6 / exposure**4) * valid_mask
        weighted_sum += cv2.pow(pixels, GAMMA) * broadcast_channels(weight / exposure, pixels)
        weight_sum += weight
    return weighted_sum / broadcast_channels(weight_sum, weighted_sum)


def _scale_to_dtype(pixels: Image, dtype: np.dtype[np.generic]) -> Image:
    pixels = np.clip(pixels, 0, 1)
    if dtype.kind == "f":
        return cv2.pow(pixels, GAMMA)
    return pixels * np.float32(get_white_level(dtype)) + np.float32(0.5)
