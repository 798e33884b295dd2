"""Correction of tiles with measured flat and dark fields: (tile − dark) / flat, with the flat scaled to mean 1."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.geometry.types import Array
from panoweave.imaging.raster import Raster, convert_to_gray
from panoweave.inputs.decoders.base import MeanSource
from panoweave.inputs.decoders.registry import read_header
from panoweave.inputs.microscopy.channels import list_channel_planes
from panoweave.model.photo import FieldPaths, Photo, PixelSource, format_size
from panoweave.record import Record
from panoweave.runtime.cache import CacheKey, CacheOwner, get_pixel_cache


class FieldPlane(CacheOwner):
    """One plane of a flat or dark field, which all tiles share."""

    source: PixelSource

    def get_gain(self, is_gray: bool) -> Array:
        """Return the inverse of this flat field; 1 where it is not positive."""

        def compute_gain() -> Array:
            flat = self.get_values(is_gray)
            return np.asarray(np.divide(flat.mean((0, 1)), flat, out=np.ones_like(flat), where=flat > 0))

        return get_pixel_cache().get_or_create(self, CacheKey("field_gain", is_gray), compute_gain)

    def get_values(self, is_gray: bool) -> Array:
        """Return the float32 values, in a shape that broadcasts to a gray or a color tile."""

        def decode_values() -> Array:
            values = self.source.decode_raster(1.0).pixels.astype(np.float32)
            return convert_to_gray(values) if is_gray else np.atleast_3d(values)

        return get_pixel_cache().get_or_create(self, CacheKey("field", is_gray), decode_values)


class FieldCorrectedSource(Record):
    source: PixelSource
    flat: FieldPlane | None
    dark: FieldPlane | None

    def decode_raster(self, scale: float) -> Raster:
        raster = self.source.decode_raster(1.0)
        values, dtype = raster.pixels.astype(np.float32), raster.pixels.dtype
        if self.dark:
            values -= self.dark.get_values(values.ndim == 2)
        if self.flat:
            values *= self.flat.get_gain(values.ndim == 2)
        if dtype.kind != "f":
            values = np.rint(values, out=values).clip(0, np.iinfo(dtype).max, out=values)
        return replace(raster, pixels=values.astype(dtype, copy=False))


def apply_fields(photos: Sequence[Photo], paths: FieldPaths) -> list[Photo]:
    """Return `photos` corrected by the given fields. Raise `PanoweaveError` if a field does not fit them."""
    if not photos or not paths.given_paths:
        return list(photos)
    flats, darks = (_select_field_planes(path, photos) for path in (paths.flat, paths.dark))
    corrected_photos = []
    for photo, photo_flats, photo_darks in zip(photos, flats, darks, strict=True):
        planes = tuple(map(FieldCorrectedSource, photo.planes or (photo.source,), photo_flats, photo_darks))
        settings = replace(photo.decode_settings, field_paths=paths)
        source = MeanSource(planes) if photo.planes else planes[0]
        corrected_photos.append(
            replace(photo, source=source, planes=planes if photo.planes else (), decode_settings=settings)
        )
    return corrected_photos


def _select_field_planes(path: Path | None, photos: Sequence[Photo]) -> list[Sequence[FieldPlane | None]]:
    """Return the field of each plane of each photo. The file has one plane, or one per channel."""
    if path is None:
        return [[None] * max(1, len(photo.planes)) for photo in photos]
    header = read_header(path)
    fields = list(map(FieldPlane, header.planes))
    plane_lists: list[Sequence[FieldPlane | None]] = []
    for photo in photos:
        channels = list_channel_planes(photo)
        if header.source.size != photo.size:
            raise PanoweaveError(
                f"The field {path} is {format_size(header.source.size)}, but {photo.name} is {format_size(photo.size)}."
            )
        if len(fields) not in (1, len(channels)):
            raise PanoweaveError(
                f"The field {path} has {len(fields)} planes, but {photo.name} has a channel count of {len(channels)}. "
                "Give one plane, or one per channel."
            )
        field_by_plane = {
            plane: fields[index % len(fields)] for index, planes in enumerate(channels) for plane in planes
        }
        plane_lists.append([field_by_plane[index] for index in sorted(field_by_plane)])
    return plane_lists
