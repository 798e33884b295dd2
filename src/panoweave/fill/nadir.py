"""Composites a logo or patch over the nadir of a panorama."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.errors import PanoweaveError, UsageError
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.types import Array
from panoweave.imaging.grid import build_coordinate_map, compute_node_axes
from panoweave.imaging.raster import convert_pixels, convert_to_gray
from panoweave.imaging.resampling import remap_image
from panoweave.imaging.tiles import Tile
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.decoders.registry import apply_color_settings, open_file, read_header
from panoweave.model.photo import DecodeSettings
from panoweave.model.tiled_image import TiledImage

_NODE_SPACING = 4  # in canvas pixels


def add_nadir_patch(image: TiledImage, path: Path, radius_degrees: float) -> TiledImage:
    """Return `image` with the patch at `path` lying on the ground, its top toward the panorama's center.

    The longer side of the patch spans twice `radius_degrees`. Its alpha channel is honored.
    """
    if image.alignment.is_planar:
        raise UsageError(f"nadir={path} requires a rotating camera, but the photos form a planar mosaic.")
    half_extent = math.tan(math.radians(radius_degrees))
    patch = _load_patch(path, image, max_side_length=max(8.0, 2 * half_extent * image.canvas.focal))

    def render_tiles(boxes: Sequence[Box]) -> Iterator[Tile]:
        return (_composite_patch(tile, patch, half_extent, image.canvas) for tile in image.render_tiles(boxes))

    return replace(image, render_tiles=render_tiles)


def _load_patch(path: Path, image: TiledImage, max_side_length: float) -> Array:
    """Return float32 pixels in the color space and value range of `image`, premultiplied, with alpha last."""
    try:
        photo = open_file([read_header(path)], DecodeSettings())
        if photo.icc_profile != (profile := image.alignment.photos[0].icc_profile):
            photo = apply_color_settings(photo, DecodeSettings(target_profile=profile or b""))
        raster = photo.read_raster()
    except DecodeError as error:
        raise PanoweaveError(f"nadir={path} cannot be used: {error.reason}.") from None
    colors = convert_pixels(raster.pixels, image.dtype, image.channel_count)
    colors = np.atleast_3d(convert_to_gray(colors) if image.channel_count == 1 else colors)
    alpha = (
        np.ones_like(colors[..., :1], np.float32) if raster.alpha is None else raster.alpha[..., None] / np.float32(255)
    )
    patch = np.dstack([colors * alpha, alpha]).astype(np.float32)
    scale = min(1.0, max_side_length / max(raster.size))
    return cv2.resize(patch, [max(1, round(scale * side)) for side in raster.size], interpolation=cv2.INTER_AREA)


def _composite_patch(tile: Tile, patch: Array, half_extent: float, canvas: Canvas) -> Tile:
    rays = normalize_rays(canvas.unproject_pixels(*compute_node_axes(tile.box, _NODE_SPACING)))
    ground_points = rays[..., ::2] * (1, -1) / np.where(rays[..., 1:2] > 0.1, rays[..., 1:2], np.nan) / half_extent
    if not (np.abs(ground_points) < 1.2).all(-1).any():
        return tile
    size = np.array(patch.shape[1::-1])
    coordinate_map = build_coordinate_map(ground_points * size.max() / 2 + (size - 1) / 2, tile.box, _NODE_SPACING)
    sampled = remap_image(patch, coordinate_map, border_mode=cv2.BORDER_CONSTANT)
    colors, opacity = sampled[..., :-1], sampled[..., -1:]
    blended = colors + np.atleast_3d(tile.pixels) * (1 - opacity)
    pixels = (blended if tile.pixels.dtype.kind == "f" else np.rint(blended)).astype(tile.pixels.dtype)
    alpha = None if tile.alpha is None else np.where(opacity[..., 0] > 0.5, np.uint8(255), tile.alpha)
    if alpha is not None:
        pixels[alpha == 0] = 0
    return tile._replace(pixels=pixels.reshape(tile.pixels.shape), alpha=alpha)
