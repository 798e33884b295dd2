"""Masks that exclude regions of a photo from the output, or force their inclusion."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.errors import PanoweaveError, UsageError
from panoweave.geometry.types import Array, Points, Size
from panoweave.imaging.raster import Raster, convert_pixels
from panoweave.inputs.decoders.base import ArraySource, DecodeError
from panoweave.inputs.decoders.registry import read_header, validate_photo_size
from panoweave.inputs.spherical.lens_crop import compute_lens_box
from panoweave.model.photo import Photo, PixelSource, format_size, normalize_name
from panoweave.record import Record

MASK_EXCLUDE, MASK_NEUTRAL, MASK_INCLUDE = 0, 128, 255
_MAX_POLYGON_RASTER_SIDE = 2048  # in pixels
_ASPECT_RATIO_TOLERANCE = 0.02

PolygonKind: TypeAlias = Literal["drop", "keep", "crop"]  # `crop` excludes the exterior


class MaskFile(Record):
    path: Path

    def decode_raster(self, scale: float) -> Raster:
        return read_header(self.path).source.decode_raster(scale)


class MaskPolygon(NamedTuple):
    kind: PolygonKind
    vertices: tuple[tuple[float, float], ...]  # in photo pixels

    @staticmethod
    def from_array(kind: PolygonKind, vertices: Points) -> "MaskPolygon":
        return MaskPolygon(kind, tuple((x, y) for x, y in vertices.tolist()))

    @staticmethod
    def from_circle(kind: PolygonKind, center: Points, radius: float) -> "MaskPolygon":
        angles = np.radians(np.arange(0, 360, 3))
        return MaskPolygon.from_array(kind, center + radius * np.stack([np.cos(angles), np.sin(angles)], -1))


class PolygonMask(Record):
    """Polygons that are rasterized with the color coding of a mask image."""

    size: Size
    polygons: tuple[MaskPolygon, ...]

    def decode_raster(self, scale: float) -> Raster:
        raster_scale = min(1.0, _MAX_POLYGON_RASTER_SIDE / max(self.size))
        width, height = (max(1, round(side * raster_scale)) for side in self.size)
        raster = Raster(np.full((height, width, 3), 255, np.uint8), raster_scale)
        for kind, vertices in sorted(self.polygons, key=lambda polygon: polygon.kind != "keep"):
            points = raster.from_photo(np.reshape(vertices, (-1, 2))).clip(-1e5, 1e5).round().astype(np.int32)
            contours = [points] if len(points) > 2 else []
            if kind == "crop":
                raster.pixels[cv2.fillPoly(np.zeros((height, width), np.uint8), contours, (1,)) == 0] = 0
            else:
                cv2.fillPoly(raster.pixels, contours, (0, 255, 0) if kind == "keep" else (0, 0, 0))
        return raster


def parse_mask_spec(spec: str) -> tuple[str | None, Path]:
    """Parse `spec`, `FILE` or `PHOTO=FILE`, to (photo name, mask path). Either name may contain `=`."""
    splits = [(None, spec)] + [(spec[:index], spec[index + 1 :]) for index, char in enumerate(spec) if char == "="]
    for photo_name, mask_name in splits:
        if os.path.isfile(mask_name):  # noqa: PTH113 (it never raises)
            return photo_name, Path(mask_name)
    raise PanoweaveError(f"The mask {splits[-1][1]} does not exist or is not accessible.")


def get_mask_paths(photo: Photo) -> list[Path]:
    return [mask.path for mask in photo.masks if isinstance(mask, MaskFile)]


def get_mask_polygons(photo: Photo) -> tuple[MaskPolygon, ...]:
    return tuple(polygon for mask in photo.masks if isinstance(mask, PolygonMask) for polygon in mask.polygons)


def add_mask_polygons(photo: Photo, polygons: Sequence[MaskPolygon]) -> Photo:
    """Return `photo` with `polygons` as a further mask; `photo` itself if there are none."""
    return replace(photo, masks=(*photo.masks, PolygonMask(photo.size, tuple(polygons)))) if polygons else photo


def find_photo(name: str, photos: Sequence[Photo]) -> Photo | None:
    """Return the photo that `name` identifies: a path, a path suffix, or the input index of an array.

    Letter case and Unicode normal form are ignored unless a photo matches exactly.
    """
    requested_path = Path(name)
    paths_by_photo = {
        photo: [Path(photo.name)] if photo.decode_settings.video_frame else photo.source_paths for photo in photos
    }
    try:
        resolved_path = Path(os.path.realpath(requested_path))
    except ValueError:  # a NUL, or a character that the file system cannot encode
        return None
    matches = [photo for photo in photos if any(path.resolve() == resolved_path for path in paths_by_photo[photo])] or [
        photo
        for photo in photos
        if any(path.parts[-len(requested_path.parts) :] == requested_path.parts for path in paths_by_photo[photo])
        or (not photo.path and name == str(photo.input_index))
    ]
    if not matches:
        key = Path(normalize_name(name)).parts
        matches = [
            photo
            for photo in photos
            if any(
                Path(normalize_name(str(path.absolute()))).parts[-len(key) :] == key for path in paths_by_photo[photo]
            )
        ]
    if len(matches) > 1:
        raise UsageError(f"{name} could be {matches[0].name} or {matches[1].name}. Specify more of its path.")
    return matches[0] if matches else None


def attach_masks(photos: list[Photo], masks: Sequence[tuple[str | None, Path | ArraySource]]) -> list[Photo]:
    """Return `photos` with `masks` of (photo name, path or array). A mask without a name applies to every photo."""
    masks_by_photo: dict[Photo, list[PixelSource]] = {photo: [] for photo in photos}
    for photo_name, mask in masks:
        if isinstance(mask, Path):
            label, size = str(mask), read_header(mask).source.size
            validate_photo_size(mask, size)
        else:
            label, size = "array", (mask.pixels.shape[1], mask.pixels.shape[0])
        source = MaskFile(mask) if isinstance(mask, Path) else mask
        if not photo_name and _decode_mask_regions(source)[0].all():
            raise PanoweaveError(f"The mask {label} is black all over. Make the pixels to keep white.")
        target_photo = find_photo(photo_name, photos) if photo_name else None
        if photo_name and not target_photo:
            raise UsageError(f"The mask {label} is for {photo_name}, which is not among the photos.")
        for photo in [target_photo] if target_photo else photos:
            if abs(size[0] * photo.size[1] / (size[1] * photo.size[0]) - 1) > _ASPECT_RATIO_TOLERANCE:
                raise PanoweaveError(
                    f"The mask {label} ({format_size(size)}) must have the aspect ratio of "
                    f"{photo.name} ({format_size(photo.size)})."
                )
            masks_by_photo[photo].append(source)
    return [replace(photo, masks=tuple(files)) if files else photo for photo, files in masks_by_photo.items()]


def build_combined_mask(photo: Photo, raster: Raster) -> Raster | None:
    """Merge the alpha of `raster` and the masks of `photo` on the grid of `raster`. Exclusion takes precedence."""
    if raster.alpha is None and not photo.masks:
        return None
    exclude_mask = np.zeros(raster.size[::-1], bool) if raster.alpha is None else raster.alpha < 255
    include_mask = np.zeros_like(exclude_mask)
    for source in photo.masks:
        for combined, source_mask in zip((exclude_mask, include_mask), _decode_mask_regions(source), strict=True):
            if not source_mask.any():
                continue
            uint8_mask = source_mask.view(np.uint8) * np.uint8(255)
            if (side := photo.decode_settings.lens_side) and not isinstance(
                source, PolygonMask
            ):  # it spans both lenses
                uint8_mask = uint8_mask[compute_lens_box(uint8_mask.shape[1::-1], side).slices]
            combined |= cv2.resize(uint8_mask, raster.size, interpolation=cv2.INTER_AREA) > 0
    # Interpolation kernels extend up to two pixels to each side, and must not sample excluded pixels.
    exclude_mask = cv2.dilate(exclude_mask.view(np.uint8), np.ones((5, 5), np.uint8)) > 0
    labels = np.full(exclude_mask.shape, MASK_NEUTRAL, np.uint8)
    labels[include_mask] = MASK_INCLUDE
    labels[exclude_mask] = MASK_EXCLUDE
    return raster.replace_pixels(labels)


def _decode_mask_regions(mask: PixelSource) -> tuple[Array, Array]:
    """Return the excluded (black) and the included (green) pixels of `mask`, as bool arrays."""
    try:
        raster = mask.decode_raster(1.0)
    except DecodeError as error:
        raise PanoweaveError(f"The mask {error}") from None
    red, green, blue = cv2.split(convert_pixels(raster.pixels, np.uint8, 3))
    red_or_blue = np.maximum(red, blue)
    is_black, is_green = np.maximum(red_or_blue, green) < 64, cv2.subtract(green, red_or_blue) > 64
    if raster.alpha is None:
        return is_black, is_green
    return is_black & (raster.alpha > 0), is_green & (raster.alpha > 0)
