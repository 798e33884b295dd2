"""On-demand JPEG tiles of a panorama, its cubemap or a photo."""

import math
from pathlib import Path

import cv2
import numpy as np

from panoweave.composite.canvas.selection import CanvasSettings, is_full_sphere, select_canvas
from panoweave.composite.pixel_format import select_pixel_format
from panoweave.errors import PanoweaveError
from panoweave.fill.nadir import add_nadir_patch
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.projection import PROJECTIONS, ProjectionName
from panoweave.geometry.rotation import build_rotation, decompose_rotation
from panoweave.geometry.types import Array, Image, Matrix, Size
from panoweave.imaging.raster import convert_pixels
from panoweave.imaging.resampling import remap_image
from panoweave.imaging.tiles import Tile
from panoweave.inputs.preview import get_thumbnail
from panoweave.model.photo import Photo
from panoweave.model.tiled_image import TiledImage
from panoweave.output.metadata.exif import OutputMetadata
from panoweave.output.metadata.source_tags import SourceTags
from panoweave.output.web_tiles.cubemap import FACE_ANGLES
from panoweave.output.writers.jpeg import encode_image, encode_metadata_segments, insert_segments
from panoweave.render.labels import find_seam_pixels, render_source_labels
from panoweave.render.scheduler import render_image
from panoweave.runtime.cache import CacheKey, get_pixel_cache
from panoweave.runtime.executor import Executor
from panoweave.web.editing.item import PanoramaItem

VIEWER_TILE_SIZE = 1024
MAX_DRAG_PREVIEW_PIXELS = 0.3e6
MAX_THUMBNAIL_PIXELS = 20_000
MAX_CARD_SIZE = 3000  # longer side, in pixels
JPEG_QUALITY = 90
SEAM_COLOR = (255, 220, 60)
_MAX_THUMBNAIL_MAGNIFICATION = 0.9  # at which the renderer still resamples the thumbnail of a photo
_RAY_GRID_STEP = 4  # pixels between rays that sample the crop and fill


def compute_world_from_cube(item: PanoramaItem) -> Matrix:
    """Return the cubemap rotation: the user's view, unless a non-wrapping projection pitches over 45°."""
    canvas = item.plan.canvas
    is_polar_view = abs(canvas.view[1]) > 45 and not PROJECTIONS[canvas.projection].is_periodic
    return np.eye(3) if is_polar_view else canvas.world_from_view


def get_face_canvas(item: PanoramaItem, face: str) -> Canvas:
    """Return the canvas of `face`, which is "image", "uncropped" or the letter of a cube face."""
    if face in ("image", "uncropped"):
        return item.plan.canvas if face == "image" else item.uncropped_canvas
    if face not in FACE_ANGLES:
        raise PanoweaveError(f"Unknown face {face!r}.")
    half_size = 32 * math.ceil(item.plan.canvas.focal / 32)
    view = decompose_rotation(compute_world_from_cube(item) @ build_rotation(*FACE_ANGLES[face]))
    return Canvas("rectilinear", half_size, (half_size - 0.5, half_size - 0.5), (2 * half_size, 2 * half_size), view)


def render_panorama_tile(
    item: PanoramaItem, face: str, level: int, column: int, row: int, show_seams: bool, executor: Executor
) -> bytes:
    """Return one JPEG tile of `face`. `level` 0 is full resolution, and each further level halves it."""
    full_canvas = get_face_canvas(item, face)
    box, step = _compute_tile_box(full_canvas.size, level, column, row), 2**level
    canvas = full_canvas.downsample_grid(step, Box.from_size(full_canvas.size).get_cell_range(step).size)
    return _render_region(item, face, canvas, box, show_seams, executor)


def render_card_image(item: PanoramaItem, width: int, height: int, executor: Executor) -> bytes:
    """Return the whole image as a JPEG that fits `width` × `height` pixels."""
    size = item.plan.canvas.size
    scale = min(1, width / size[0], height / size[1], MAX_CARD_SIZE / max(size))
    if item.is_draft:  # no photo is decoded again
        layers = item.plan.composition.layers
        scales = (get_thumbnail(layer.photo).scale / item.plan.get_layer_scale(layer) for layer in layers)
        scale = min(scale, _MAX_THUMBNAIL_MAGNIFICATION * min(scales))
    canvas = item.plan.canvas.scale_resolution(scale)
    return _render_region(item, "image", canvas, Box.from_size(canvas.size), False, executor)


def render_projection_thumbnail(item: PanoramaItem, projection: ProjectionName, executor: Executor) -> bytes:
    options = item.panorama.options
    settings = CanvasSettings(projection, options.yaw, options.pitch, options.roll)
    canvas = select_canvas(item.panorama.alignment, settings).limit_pixel_count(MAX_THUMBNAIL_PIXELS)
    return _render_region(item, "uncropped", canvas, Box.from_size(canvas.size), False, executor)


def render_drag_preview(item: PanoramaItem, canvas: Canvas, executor: Executor) -> bytes:
    """Return all of `canvas` as a JPEG small enough to render interactively during a drag."""
    canvas = canvas.limit_pixel_count(MAX_DRAG_PREVIEW_PIXELS)
    return _render_region(item, "uncropped", canvas, Box.from_size(canvas.size), False, executor)


def _render_region(
    item: PanoramaItem, face: str, canvas: Canvas, box: Box, show_seams: bool, executor: Executor
) -> bytes:
    pixels, alpha = render_image(item.plan.with_canvas(canvas), executor, box)
    needs_crop = face in FACE_ANGLES and not is_full_sphere(item.plan.canvas)
    if needs_crop or (item.fill_preview is not None and face != "uncropped"):
        pixels = _apply_fill_and_crop(item, canvas.crop_to_box(box), pixels, alpha)
    if (nadir := item.panorama.options.nadir) and Path(nadir).is_file():
        pixels = _add_nadir_patch(item, Path(nadir), canvas, Tile(box, pixels, None))
    display_pixels = item.plan.composition.pixel_format.to_display(pixels)
    if show_seams:
        display_pixels = convert_pixels(display_pixels, np.uint8, 3)
        source_labels = render_source_labels(item.plan.with_canvas(canvas.crop_to_box(box.add_margin(1))), executor)
        display_pixels[find_seam_pixels(source_labels)] = SEAM_COLOR
    return _encode_tile(display_pixels, item.panorama.photos[0])


def render_photo_tile(photo: Photo, level: int, column: int, row: int, executor: Executor) -> bytes:
    box, scale = _compute_tile_box(photo.size, level, column, row), 0.5**level
    raster = get_pixel_cache().get_or_create(
        photo.source, CacheKey("web_preview", level), lambda: photo.read_raster(scale)
    )
    translation = np.array([[1, 0, box.left + raster.offset[0]], [0, 1, box.top + raster.offset[1]]])
    tile_pixels = cv2.warpAffine(
        raster.pixels, translation, box.size, flags=cv2.WARP_INVERSE_MAP, borderMode=cv2.BORDER_REPLICATE
    )
    return _encode_tile(select_pixel_format([photo], True, "auto", executor).to_display(tile_pixels), photo)


def render_photo_thumbnail(photo: Photo, executor: Executor) -> bytes:
    return _encode_tile(
        select_pixel_format([photo], True, "auto", executor).to_display(get_thumbnail(photo).pixels), photo
    )


def _compute_tile_box(size: Size, level: int, column: int, row: int) -> Box:
    if level <= max(size).bit_length():
        box = (
            Box(column, row, column + 1, row + 1)
            .scale_coordinates(VIEWER_TILE_SIZE)
            .intersect_box(Box.from_size(size).get_cell_range(2**level))
        )
        if box.area:
            return box
    raise PanoweaveError(f"The tile at level={level}, column={column}, row={row} is outside the image.")


def _apply_fill_and_crop(item: PanoramaItem, canvas: Canvas, pixels: Image, alpha: Array) -> Image:
    """Return `pixels` inpainted where `alpha` is 0 and zeroed outside the crop, as in an export."""
    coarse_canvas, output_canvas = canvas.scale_resolution(1 / _RAY_GRID_STEP), item.plan.canvas
    rays = coarse_canvas.unproject_pixels(np.arange(coarse_canvas.size[0]), np.arange(coarse_canvas.size[1])[:, None])
    output_points = output_canvas.project_rays(rays)
    normalized_coordinates = np.nan_to_num((output_points + 0.5) / output_canvas.size, nan=-1).astype(np.float32)
    if item.fill_preview is not None:
        coordinate_map = normalized_coordinates * np.array(item.fill_preview.shape[1::-1], np.float32) - 0.5
        fill = remap_image(item.fill_preview, coordinate_map)
        pixels = cv2.copyTo(pixels, alpha, cv2.resize(fill, canvas.size))
    center_offsets = cv2.resize(np.abs(normalized_coordinates - 0.5), canvas.size)
    return cv2.copyTo(pixels, cv2.inRange(center_offsets, (0, 0), (0.5001, 0.5001)))


def _add_nadir_patch(item: PanoramaItem, path: Path, canvas: Canvas, tile: Tile) -> Image:
    channel_count = item.plan.composition.pixel_format.channel_count
    image = TiledImage(canvas, tile.pixels.dtype, channel_count, item.panorama.alignment, lambda boxes: iter([tile]))
    return next(add_nadir_patch(image, path, item.panorama.options.nadir_radius).render_tiles([tile.box])).pixels


def _encode_tile(pixels: Image, photo: Photo) -> bytes:
    profile_segments = encode_metadata_segments(OutputMetadata(SourceTags(), icc_profile=photo.icc_profile))
    return insert_segments(encode_image(pixels, JPEG_QUALITY), profile_segments)
