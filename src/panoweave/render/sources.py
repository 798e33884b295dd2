"""Decoding of photos at the resolution that a render needs, and their lifetime in the backend."""

import math
from typing import Any, NamedTuple

import numpy as np

from panoweave.composite.pixel_format import PixelFormat
from panoweave.imaging.raster import Raster
from panoweave.inputs.preview import get_thumbnail, pop_full_raster
from panoweave.model.photo import Photo
from panoweave.render.plan import RenderSettings
from panoweave.runtime.cache import CacheKey, get_pixel_cache
from panoweave.runtime.spill import SpillFile

MIN_ALIAS_FREE_SCALE = 0.75  # below this scale, a downsampled copy is resampled


class UploadedSource(NamedTuple):
    """A backend's source handle, with its size for the cache."""

    handle: Any
    nbytes: int


class SpilledRaster:
    """A raster whose pixels are stored in a temporary file."""

    nbytes = 0  # resident memory, as counted by the cache

    def __init__(self, raster: Raster) -> None:
        self._file, self._empty_raster = SpillFile(), raster.replace_pixels(raster.pixels[:0].copy())
        self._pixels = self._file.write_array(raster.pixels)

    def map_raster(self) -> Raster:
        return self._empty_raster.replace_pixels(self._file.map_array(self._pixels))


def load_source(settings: RenderSettings, photo: Photo, scale: float) -> Any:
    """Return the backend's handle of `photo`, to resample at `scale` canvas pixels per photo pixel."""
    source = cache_source(settings, photo, scale)
    return settings.backend.upload_source(source.map_raster()) if isinstance(source, SpilledRaster) else source.handle


def load_low_band(photo: Photo, scale: float, pixel_format: PixelFormat) -> Raster:
    """Return the cached copy of `photo`, at `scale`, from which its low-frequency bands are sampled."""
    key: CacheKey[Raster] = CacheKey("low_frequency", (scale, pixel_format))
    return get_pixel_cache().get_or_create(photo, key, lambda: read_converted_raster(photo, scale, pixel_format))


def cache_source(settings: RenderSettings, photo: Photo, scale: float) -> UploadedSource | SpilledRaster:
    """Decode `photo` for `load_source`, unless it is cached, and return the cache entry."""

    def decode_source() -> UploadedSource | SpilledRaster:
        with get_pixel_cache().decode_limiter:
            raster = read_converted_raster(photo, select_source_scale(settings, scale), settings.pixel_format)
            if settings.spill_sources:
                return SpilledRaster(raster)
        return UploadedSource(settings.backend.upload_source(raster), raster.nbytes)

    return get_pixel_cache().get_or_create(photo, _build_cache_key(settings, scale), decode_source)


def evict_source(settings: RenderSettings, photo: Photo, scale: float) -> None:
    get_pixel_cache().remove_entry(photo, _build_cache_key(settings, scale))


def estimate_source_bytes(settings: RenderSettings, photo: Photo, scale: float) -> float:
    return math.prod(photo.size) * select_source_scale(settings, scale) ** 2 * settings.pixel_format.bytes_per_pixel


def read_converted_raster(photo: Photo, scale: float, pixel_format: PixelFormat) -> Raster:
    """Return `photo` at `scale` times its full resolution, in `pixel_format`."""
    if scale == 1:
        raster = pop_full_raster(photo)
    else:
        thumbnail = get_thumbnail(photo)
        raster = thumbnail.resize_to_scale(scale) if scale <= thumbnail.scale else photo.read_raster(scale)
    return raster.replace_pixels(pixel_format.convert_pixels(raster.pixels))


def _build_cache_key(settings: RenderSettings, scale: float) -> CacheKey[UploadedSource | SpilledRaster]:
    return CacheKey("source", (select_source_scale(settings, scale), settings.pixel_format, settings.backend))


def select_source_scale(settings: RenderSettings, scale: float) -> float:
    if scale >= MIN_ALIAS_FREE_SCALE or settings.planes[0].interpolation == "nearest":
        return 1.0
    return float(2 ** (np.floor(3 * np.log2(scale / MIN_ALIAS_FREE_SCALE)) / 3))  # quantized, for cache reuse
