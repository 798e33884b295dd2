"""Cached pixels of a photo: its preview, its thumbnail and, while memory allows, its full-resolution raster."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import cv2
import numpy as np

from panoweave.geometry.types import Image, Size
from panoweave.imaging.raster import GAMMA, Raster, convert_to_gray, get_white_level, threshold_image
from panoweave.inputs.masks import MASK_EXCLUDE, build_combined_mask
from panoweave.model.photo import Photo
from panoweave.record import Record
from panoweave.runtime.cache import CacheKey, get_pixel_cache
from panoweave.runtime.executor import Executor

PREFETCH_BUDGET_FRACTION = 0.3  # of the cache budget
MAX_PREVIEW_PIXEL_COUNT = 1.0e6  # halving leaves at least a quarter of this
MAX_THUMBNAIL_PIXEL_COUNT = 0.14e6


class Preview(Record, eq=False):
    gray: Raster  # uint8, for feature detection
    thumbnail: Raster  # original dtype and channels, for gains and seams
    mask: Raster | None  # MASK_EXCLUDE, MASK_NEUTRAL or MASK_INCLUDE, on the grid of `gray`

    @property
    def nbytes(self) -> int:
        return self.gray.nbytes + self.thumbnail.nbytes + (self.mask.nbytes if self.mask else 0)

    @property
    def valid_mask(self) -> Raster | None:
        """A raster that is 255 where the photo is not excluded by `mask`; None without a mask."""
        if self.mask is None:
            return None
        return self.mask.replace_pixels(threshold_image(self.mask.pixels, MASK_EXCLUDE))


class CachedThumbnail(NamedTuple):
    """The part of a preview that compositing uses. It stays cached when a large job evicts the rest."""

    thumbnail: Raster
    has_mask: bool

    @property
    def nbytes(self) -> int:
        return self.thumbnail.nbytes


_FULL_RASTER_KEY = CacheKey[Raster]("full_raster")
_PREVIEW_KEY = CacheKey[Preview]("preview", transient=True)
_THUMBNAIL_KEY = CacheKey[CachedThumbnail]("thumbnail")


def read_cached_raster(photo: Photo, scale: float = 1.0) -> Raster:
    """Return `photo` at `scale`. For `scale` >= 0.5, decode at full resolution and cache the result.

    A half-resolution decode costs two thirds as much as a full one.
    """
    if scale < 0.5:
        return photo.read_raster(scale)
    cache = get_pixel_cache()
    full_raster = cache.get_or_create(photo, _FULL_RASTER_KEY, photo.read_raster)
    if cache.committed_bytes > PREFETCH_BUDGET_FRACTION * cache.budget:
        cache.remove_entry(photo, _FULL_RASTER_KEY)
    return full_raster.resize_to_scale(scale)


def pop_full_raster(photo: Photo) -> Raster:
    """Return the full-resolution raster of `photo` and evict it from the cache; the caller then owns it."""
    full_raster = get_pixel_cache().get_or_create(photo, _FULL_RASTER_KEY, photo.read_raster)
    get_pixel_cache().remove_entry(photo, _FULL_RASTER_KEY)
    return full_raster


def release_full_rasters(photos: Sequence[Photo]) -> None:
    for photo in photos:
        get_pixel_cache().remove_entry(photo, _FULL_RASTER_KEY)


def prefetch_photos(
    photos: Sequence[Photo], load_photo: Callable[[Photo], object], executor: Executor
) -> AbstractContextManager[None]:
    """Within the block, call `load_photo` on as many of `photos` as the cache has room for, on idle cores."""

    def load_if_affordable(photo: Photo) -> None:
        if executor.cache.used_bytes + 3 * math.prod(photo.size) <= budget_bytes:
            load_photo(photo)

    budget_bytes = PREFETCH_BUDGET_FRACTION * executor.cache.budget
    total_bytes = np.cumsum([3 * math.prod(photo.size) for photo in photos])
    return executor.run_when_idle(load_if_affordable, photos[: int(np.sum(total_bytes <= budget_bytes))])


def get_preview(photo: Photo) -> Preview:
    return get_pixel_cache().get_or_create(photo, _PREVIEW_KEY, lambda: _create_preview(photo))


def get_thumbnail(photo: Photo) -> Raster:
    return _get_cached_thumbnail(photo).thumbnail


def is_masked(photo: Photo) -> bool:
    return (bool(photo.masks) or not photo.is_opaque) and _get_cached_thumbnail(photo).has_mask


def estimate_preview_bytes(photo: Photo) -> float:
    """Estimate the bytes that registration caches for an 8-bit photo: gray image, tracking image and thumbnail."""
    gray_pixel_count, thumbnail_pixel_count = (
        math.prod(photo.size) * compute_pyramid_scale(photo.size, limit) ** 2
        for limit in (MAX_PREVIEW_PIXEL_COUNT, MAX_THUMBNAIL_PIXEL_COUNT)
    )
    return 2 * gray_pixel_count + 6 * thumbnail_pixel_count


def compute_pyramid_scale(size: Size, max_pixel_count: float) -> float:
    """Return the largest power-of-two scale, at most 1, that reduces `size` to `max_pixel_count` or fewer."""
    return 0.5 ** max(0, math.ceil(math.log(size[0] * size[1] / max_pixel_count, 4)))


def _get_cached_thumbnail(photo: Photo) -> CachedThumbnail:
    def create_thumbnail() -> CachedThumbnail:
        preview = get_preview(photo)
        return CachedThumbnail(preview.thumbnail, preview.mask is not None)

    return get_pixel_cache().get_or_create(photo, _THUMBNAIL_KEY, create_thumbnail)


def _create_preview(photo: Photo) -> Preview:
    raster = read_cached_raster(photo, compute_pyramid_scale(photo.size, MAX_PREVIEW_PIXEL_COUNT))
    thumbnail = raster.resize_to_scale(compute_pyramid_scale(photo.size, MAX_THUMBNAIL_PIXEL_COUNT))
    gray = raster.replace_pixels(_normalize_to_uint8(convert_to_gray(raster.pixels)))
    return Preview(gray, thumbnail, build_combined_mask(photo, raster))


def _normalize_to_uint8(gray: Image) -> Image:
    """Convert `gray` to uint8 with a contrast stretch, as high-bit-depth images often use little of their range."""
    if gray.dtype == np.uint8:
        return gray
    low, high = np.percentile(gray[::3, ::3], [0.1, 99.9])
    if gray.dtype.kind == "u" and high - low > get_white_level(gray.dtype) / 2:
        low, high = 0, get_white_level(gray.dtype)
    if gray.dtype.kind == "u":
        gain = 255 / max(high - low, 1)
        return cv2.addWeighted(gray, gain, gray, 0, -gain * low, dtype=cv2.CV_8U)
    normalized = np.clip((gray.astype(np.float32) - np.float32(low)) / np.float32(max(high - low, 1e-20)), 0, 1)
    return cv2.convertScaleAbs(cv2.pow(normalized, 1 / GAMMA), alpha=255)
