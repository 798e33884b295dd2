"""Cubemap writer in Pannellum's multires layout: NAME.cube.json with tiles in NAME.cube_files."""

import json
import math
import os
from functools import partial
from pathlib import Path
from urllib.parse import quote

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.composite.canvas.selection import is_full_sphere
from panoweave.errors import PanoweaveError
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.rotation import compute_yaw_pitch
from panoweave.geometry.types import Array, Points
from panoweave.imaging.grid import compute_node_axes, upsample_nodes
from panoweave.imaging.resampling import remap_image
from panoweave.imaging.tiles import TILE_SIZE, create_black_image
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.tiled_image import TiledImage
from panoweave.output.paths import get_tile_directory, write_tile_directory
from panoweave.output.pyramid import PyramidBuilder, PyramidLevel
from panoweave.output.settings import EncoderSettings
from panoweave.output.tile_store import open_tile_store
from panoweave.output.web_tiles.tiler import WebTileWriter, render_raw_pyramid
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically

FACE_ANGLES = {"f": (0, 0), "r": (90, 0), "b": (180, 0), "l": (-90, 0), "u": (0, 90), "d": (0, -90)}  # (yaw, pitch)
_NODE_SPACING, _COARSE_NODE_SPACING = 8, 32  # pixels; for the map and the empty-tile test
_MAX_READ_SIDE = 2048  # pixels; a tile at a pole samples the full canvas width
_CUBIC_KERNEL_RADIUS = 2  # pixels


def write_image(
    image: TiledImage, path: Path, settings: EncoderSettings, executor: Executor, tour_path: Path | None = None
) -> None:
    """Write the descriptor `path` and its tiles. As part of a tour, the tile store is that of `tour_path`."""
    if image.alignment.is_planar:
        raise PanoweaveError(
            f"Cannot write {path}: a cubemap requires a rotating camera, and the photos form a planar mosaic "
            f"(motion={image.alignment.motion}). Write a .dzi file."
        )
    canvas = replace(image.canvas, view=(0.0, 0.0, 0.0))  # the view center becomes the front face
    reduction_count = max(0, math.ceil(math.log2(2 * canvas.focal / TILE_SIZE)))
    face_size = math.ceil(2 * canvas.focal / 2**reduction_count) << reduction_count
    tile_writer = WebTileWriter(image, settings, TILE_SIZE, omit_empty=not (image.is_opaque and is_full_sphere(canvas)))
    tile_directory, face_center = get_tile_directory(path), (face_size - 1) / 2
    with open_tile_store(tour_path or path, [image], settings) as store:
        (source,), pyramids = render_raw_pyramid(image, max(canvas.size), store, executor), {}
        for name, angles in FACE_ANGLES.items():
            face = Canvas("rectilinear", face_size / 2, (face_center,) * 2, (face_size,) * 2, (*angles, 0))
            pyramids[name] = replace(source, name=name, size=face.size).list_levels(face_size >> reduction_count)
            PyramidBuilder(pyramids[name], executor).generate_tiles(partial(_render_face_tile, source, canvas, face))
        config = _encode_viewer_config(canvas, tile_directory.name, face_size, reduction_count + 1)
        with (
            write_atomically(path, force=settings.force) as descriptor_path,
            write_tile_directory(path, settings.force) as directory,
        ):
            descriptor_path.write_bytes(config)
            for name, pyramid in pyramids.items():
                for level_number, level in enumerate(reversed(pyramid), 1):
                    get_tile_path = partial(_get_tile_path, directory / str(level_number), name)
                    tile_writer.write_level(level, get_tile_path, executor)


def _get_tile_path(directory: Path, face: str, column: int, row: int) -> Path:
    return directory / f"{face}{row}_{column}.jpg"


def _encode_viewer_config(canvas: Canvas, directory_name: str, face_size: int, level_count: int) -> bytes:
    tile_config = {
        "basePath": quote(os.fsencode(directory_name)),
        "path": "/%l/%s%y_%x",
        "extension": "jpg",
        "tileResolution": TILE_SIZE,
        "maxLevel": level_count,
        "cubeResolution": face_size,
    }
    config: dict[str, object] = {"generator": SOFTWARE_NAME, "type": "multires", "autoLoad": True}
    if not is_full_sphere(canvas):
        x, y = (np.linspace(-0.5, length - 0.5, 65) for length in canvas.size)
        yaw, pitch = compute_yaw_pitch(canvas.unproject_pixels(x, y[:, None]))
        for name, angles in [("Pitch", pitch)] + [("Yaw", yaw)] * (not canvas.wraps_horizontally):
            config |= {f"min{name}": round(np.nanmin(angles), 2), f"max{name}": round(np.nanmax(angles), 2)}
        config["backgroundColor"] = [0, 0, 0]
    return json.dumps(config | {"multiRes": tile_config}, indent=2).encode()


def _render_face_tile(source: PyramidLevel, canvas: Canvas, face: Canvas, box: Box) -> Array:
    """Return the pixels in `box` of `face`. `source` is read in blocks, which bounds the memory use."""
    pixels = create_black_image(box.size, np.dtype(np.uint8), source.channel_count)
    coarse_nodes = canvas.project_rays(face.unproject_pixels(*compute_node_axes(box, _COARSE_NODE_SPACING)))
    if not _compute_inside_mask(coarse_nodes, canvas, _COARSE_NODE_SPACING).any():
        return pixels
    coordinate_map = _compute_coordinate_map(canvas, face, box)
    pending_mask = _compute_inside_mask(coordinate_map, canvas, 0.01)
    x, y = coordinate_map[..., 0] + 0.5, coordinate_map[..., 1] + 0.5
    block_x, block_y = (np.where(pending_mask, values / _MAX_READ_SIDE, 0).astype(np.int32) for values in (x, y))
    block_ids = block_y << 16 | block_x
    while pending_mask.any():
        block_mask = pending_mask & (block_ids == block_ids.flat[pending_mask.argmax()])
        (left, right), (top, bottom) = (cv2.minMaxLoc(values, block_mask.view(np.uint8))[:2] for values in (x, y))
        source_box = Box(int(left), int(top), int(right) + 1, int(bottom) + 1).add_margin(_CUBIC_KERNEL_RADIUS)
        source_pixels, source_box = _read_source_region(source, source_box, canvas.wraps_horizontally)
        local_map = cv2.patchNaNs(np.subtract(coordinate_map, source_box[:2], dtype=np.float32), -1)
        cv2.copyTo(remap_image(source_pixels, local_map, cv2.INTER_CUBIC), block_mask.view(np.uint8), pixels)
        pending_mask &= ~block_mask
    return pixels


def _compute_inside_mask(points: Points, canvas: Canvas, tolerance: float) -> Array:
    return cv2.inRange(points, (-0.5 - tolerance,) * 2, tuple(side - 0.5 + tolerance for side in canvas.size)) > 0


def _compute_coordinate_map(canvas: Canvas, face: Canvas, box: Box) -> Points:
    """Return the `canvas` coordinates of each pixel in `box` of `face`, interpolated if that is accurate."""
    nodes = canvas.project_rays(face.unproject_pixels(*compute_node_axes(box, _NODE_SPACING)))
    if all(np.abs(np.diff(nodes, 2, axis)).max() < 0.4 for axis in (0, 1)):  # error is 1/8 of the second difference
        return upsample_nodes(nodes.astype(np.float32), box, _NODE_SPACING)
    x, y = np.arange(box.left, box.right), np.arange(box.top, box.bottom)
    return canvas.project_rays(face.unproject_pixels(x, y[:, None]))


def _read_source_region(source: PyramidLevel, box: Box, wraps_horizontally: bool) -> tuple[Array, Box]:
    """Return the pixels of `box` clipped to `source`, and the clipped box. A 360° image is periodic in x."""
    width, height = source.size
    box = box.intersect_box(Box(-width, 0, 2 * width, height) if wraps_horizontally else Box.from_size(source.size))
    regions = [box.add_offset(period * width, 0).intersect_box(Box.from_size(source.size)) for period in (1, 0, -1)]
    return np.concatenate([source.read_region(region) for region in regions if region.area], axis=1), box
