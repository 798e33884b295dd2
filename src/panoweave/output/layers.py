"""Each warped, exposure-compensated photo as a layer for retouching: a separate TIFF, or part of a layered file."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from panoweave.geometry.box import Box
from panoweave.geometry.types import Size
from panoweave.imaging.grid import compute_node_axes
from panoweave.imaging.tiles import Tile, assemble_tiles, list_tile_boxes
from panoweave.model.alignment import Alignment
from panoweave.model.tiled_image import ImageLayer, TiledImage, unify_planes
from panoweave.output.metadata.exif import OutputMetadata
from panoweave.output.metadata.icc import select_icc_profile
from panoweave.output.metadata.source_tags import SourceTags
from panoweave.output.paths import check_output_directory, check_output_path
from panoweave.output.settings import EncoderSettings
from panoweave.output.writers.tiff import write_strips
from panoweave.output.writers.tiff_container import TiffFields
from panoweave.render.footprints import find_tile_layers
from panoweave.render.labels import render_label_tiles
from panoweave.render.plan import RenderPlan
from panoweave.render.scheduler import render_tiles
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import translate_write_errors

_DPI = 150.0  # TIFF positions are in inches, so a resolution is required; this is Hugin's
_TAG_X_POSITION, _TAG_Y_POSITION, _TAG_FULL_WIDTH, _TAG_FULL_HEIGHT = 286, 287, 33300, 33301


def check_layer_paths(alignment: Alignment, directory: Path, input_paths: Collection[Path], force: bool) -> None:
    """Raise `PanoweaveError` unless the layer files may be written. `directory` need not exist."""
    check_output_directory(directory)
    for path in _build_layer_paths(alignment, directory) if directory.exists() else []:
        check_output_path(path, input_paths=input_paths, force=force, is_derived=True)


def write_layers(
    plane_plans: Sequence[RenderPlan],
    alignment: Alignment,
    directory: Path,
    settings: EncoderSettings,
    executor: Executor,
) -> None:
    """Write one TIFF per photo, with alpha, a page per plane and the position tags that Enblend and GIMP read."""
    with translate_write_errors(directory):
        directory.mkdir(exist_ok=True)
    paths, canvas_size = _build_layer_paths(alignment, directory), plane_plans[0].canvas.size
    for photo_index, box, planes in _render_layer_planes(plane_plans, alignment, executor):
        profile = select_icc_profile(planes[0], planes[0].dtype)
        metadata = OutputMetadata(SourceTags(dpi=(_DPI, _DPI)), icc_profile=profile, size=box.size)
        fields: TiffFields = {_TAG_X_POSITION: box.left / _DPI, _TAG_Y_POSITION: box.top / _DPI}
        fields[_TAG_FULL_WIDTH], fields[_TAG_FULL_HEIGHT] = np.array(canvas_size, np.uint32)
        write_strips(planes, paths[photo_index], settings, executor, metadata, fields, include_alpha=True)


def create_masked_layers(plan: RenderPlan, alignment: Alignment, executor: Executor) -> list[ImageLayer]:
    """Return a layer per photo, bottom first. With their masks, they composite to the image of blend="none"."""
    plan = replace(plan, blend="none")
    packed_masks: dict[int, dict[Box, bytes]] = defaultdict(dict)  # by photo index and tile
    for tile_box, labels in render_label_tiles(plan, executor):
        for label in np.flatnonzero(np.bincount(labels.ravel() + 1)[1:]).tolist():
            packed_masks[label][tile_box] = zlib.compress(np.packbits(labels == label).data)
    layers = []
    for photo_index, box, (image,) in _render_layer_planes([plan], alignment, executor):
        mask_renderer = partial(_unpack_mask_tiles, packed_masks[photo_index], box, plan.canvas.size)
        mask = replace(image, dtype=np.dtype(np.uint8), channel_count=1, render_tiles=mask_renderer, is_opaque=True)
        layers.append(ImageLayer(Path(alignment.photos[photo_index].name).name, box, image, mask))
    return layers


def _render_layer_planes(
    plane_plans: Sequence[RenderPlan], alignment: Alignment, executor: Executor
) -> Iterator[tuple[int, Box, list[TiledImage]]]:
    """Yield the photo index, the bounds and the lazily rendered planes of each photo that is on the canvas."""
    plans_by_photo: dict[int, list[RenderPlan]] = defaultdict(list)
    for plan in plane_plans:
        for layer in plan.composition.layers:
            composition = replace(plan.composition, layers=[replace(layer, seam_mask=None)])
            plans_by_photo[layer.photo_index].append(replace(plan, composition=composition))
    for photo_index, plans in plans_by_photo.items():
        if not (box := _compute_layer_bounds(plans[0])).area:
            continue
        canvas, planes = plans[0].canvas.crop_to_box(box), []
        for plan in plans:
            pixel_format = plan.composition.pixel_format
            tile_renderer = partial(render_tiles, plan.with_canvas(canvas), executor=executor)
            planes.append(TiledImage(canvas, pixel_format.dtype, pixel_format.channel_count, alignment, tile_renderer))
        yield photo_index, box, unify_planes(planes)


def _unpack_mask_tiles(
    packed_masks: Mapping[Box, bytes], layer_box: Box, canvas_size: Size, boxes: Sequence[Box]
) -> Iterator[Tile]:
    """Yield the tiles `boxes`, which are relative to `layer_box`, from masks on the tile grid of the canvas."""

    def unpack_tile(box: Box) -> Tile:
        bits = np.unpackbits(np.frombuffer(zlib.decompress(packed_masks[box]), np.uint8), count=box.area)
        return Tile(box, bits.reshape(box.size[::-1]) * np.uint8(255), None)

    for box in boxes:
        region = box.add_offset(layer_box.left, layer_box.top)
        tiles = [unpack_tile(tile_box) for tile_box in list_tile_boxes(canvas_size, region) if tile_box in packed_masks]
        yield Tile(box, assemble_tiles(tiles, region, np.dtype(np.uint8), 1)[0], None)


def _build_layer_paths(alignment: Alignment, directory: Path) -> list[Path]:
    """Return one path per photo, numbered because photos from different directories may share a name."""
    stems = [photo.path.stem[:100] if photo.path else "array" for photo in alignment.photos]
    digit_count = len(str(len(stems)))
    return [directory / f"{photo_number:0{digit_count}}-{stem}.tif" for photo_number, stem in enumerate(stems, 1)]


def _compute_layer_bounds(plan: RenderPlan) -> Box:
    """Return the bounding box, in canvas pixels, of the single layer of `plan`."""
    boxes, camera = list_tile_boxes(plan.canvas.size), plan.composition.layers[0].camera
    layers_by_tile = zip(boxes, find_tile_layers(plan, boxes), strict=True)
    covered_boxes = np.array([box for box, tile_layers in layers_by_tile if tile_layers])
    if not len(covered_boxes):
        return Box(0, 0, 0, 0)
    coarse_bounds = Box(*covered_boxes[:, :2].min(0).tolist(), *covered_boxes[:, 2:].max(0).tolist())
    node_spacing = max(2, int(plan.median_photo_diagonal / 200))
    tolerance = 2 * node_spacing / plan.get_layer_scale(plan.composition.layers[0])
    node_rays = plan.canvas.unproject_pixels(*compute_node_axes(coarse_bounds, node_spacing))
    node_bounds = Box.from_mask(camera.lens.compute_border_distance(camera.project_rays(node_rays)) > -tolerance)
    grid_origin = coarse_bounds.get_cell_range(node_spacing).add_margin(1)[:2]
    return node_bounds.add_offset(*grid_origin).scale_coordinates(node_spacing).intersect_box(coarse_bounds)
