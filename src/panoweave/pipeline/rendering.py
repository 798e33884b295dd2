"""The stages from an alignment to pixels: canvas, gains and seams, tiles, inpainting."""

from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from panoweave.composite.canvas.crop import resize_canvas
from panoweave.composite.canvas.framing import frame_canvas
from panoweave.composite.canvas.selection import CanvasSettings, select_canvas
from panoweave.composite.composition import (
    Composition,
    ExposureSettings,
    compute_composition,
    convert_composition_depth,
    create_layers,
    create_plane_composition,
)
from panoweave.errors import PanoweaveError
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Image
from panoweave.imaging.tiles import assemble_tiles, list_tile_boxes
from panoweave.inputs.decoders.base import ArraySource
from panoweave.inputs.preview import prefetch_photos, read_cached_raster
from panoweave.model.alignment import Alignment
from panoweave.model.tiled_image import TiledImage
from panoweave.options import Options
from panoweave.pipeline.settings import select_settings
from panoweave.pipeline.state import PanoramaState
from panoweave.render.backends.registry import create_backend
from panoweave.render.plan import RenderPlan
from panoweave.render.scheduler import predict_decode_order, render_tiles
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName

if TYPE_CHECKING:
    from panoweave.render.rig import RigRenderer

CANVAS_OPTION_NAMES = CanvasSettings.__struct_fields__


def open_alignment(state: PanoramaState, executor: Executor) -> Alignment:
    """Return the alignment with its photos opened. A loaded project has only their paths and sizes until then."""
    from panoweave.inputs.unresolved import resolve_photos

    return state.memo.get_or_compute(
        "photos", lambda: replace(state.alignment, photos=resolve_photos(state.alignment.photos, executor))
    )


def find_full_canvas(state: PanoramaState) -> Canvas | None:
    """Return the result of `get_full_canvas` if it requires no computation."""
    return state.fixed_canvas or state.memo.get_result(select_settings(state.options, CanvasSettings))


def get_full_canvas(state: PanoramaState, executor: Executor) -> Canvas:
    """Return the cropped canvas at full resolution, before `scale` or `width` is applied."""

    def compute_canvas() -> Canvas:
        with executor.job.enter_stage(StageName.CANVAS_SELECTION):
            canvas = select_canvas(state.alignment, settings)
            get_layers = cache(lambda: create_layers(open_alignment(state, executor), depth="auto"))
            return frame_canvas(canvas, state.alignment, settings, get_layers, executor)

    settings = select_settings(state.options, CanvasSettings)
    return state.fixed_canvas or state.memo.get_or_compute(settings, compute_canvas)


def get_output_canvas(state: PanoramaState, executor: Executor) -> Canvas:
    return resize_canvas(get_full_canvas(state, executor), scale=state.options.scale, width=state.options.width)


def create_render_plan(state: PanoramaState, executor: Executor) -> RenderPlan:
    """Return the render plan. Gains and seams are solved on first use."""
    alignment, canvas = open_alignment(state, executor), get_output_canvas(state, executor)

    def get_composition(settings: ExposureSettings) -> Composition:
        return state.memo.get_or_compute(settings, partial(solve_composition, settings))

    def solve_composition(settings: ExposureSettings) -> Composition:
        if alignment.is_stage_scan:
            from panoweave.composite.stage_mosaic import compute_stage_composition

            return compute_stage_composition(alignment, settings, executor)
        if settings.depth != "auto" and not alignment.is_exact:
            composition = get_composition(replace(settings, depth="auto"))
            return convert_composition_depth(composition, alignment, settings, executor)
        with prefetch_photos(predict_decode_order(alignment, canvas), read_cached_raster, executor):
            return compute_composition(alignment, settings, executor)

    composition = get_composition(select_settings(state.options, ExposureSettings))
    return RenderPlan(
        composition, canvas, state.options.blend, state.options.interpolation, create_backend(state.options.backend)
    )


def create_rig_renderer(state: PanoramaState, executor: Executor) -> "RigRenderer":
    from panoweave.render.rig import RigRenderer

    plan, photos = create_render_plan(state, executor), open_alignment(state, executor).photos
    return RigRenderer(plan, photos, state.options.memory_bytes, executor)


def create_tiled_images(
    state: PanoramaState, executor: Executor, keep_photos: bool = False, subsample_color: bool = False
) -> list[TiledImage]:
    """Return one lazily rendered image per plane of the photos. With `subsample_color`, tiles may have `color`."""
    alignment, images = open_alignment(state, executor), []
    for plan in (plans := create_plane_plans(state, executor)):
        dtype, channel_count = plan.composition.pixel_format.dtype, plan.composition.pixel_format.channel_count
        plan = replace(
            plan, subsample_color=subsample_color and state.options.fill == "none" and not state.options.nadir
        )
        tile_renderer = partial(render_tiles, plan, executor=executor, keep_photos=keep_photos)
        image = TiledImage(plan.canvas, dtype, channel_count, alignment, tile_renderer)
        if state.options.fill != "none":
            from panoweave.fill.filling import FillSettings, inpaint_tiles

            settings = select_settings(state.options, FillSettings)
            inpainting_renderer = inpaint_tiles(tile_renderer, plan.canvas, dtype, channel_count, settings, executor)
            image = replace(image, render_tiles=inpainting_renderer, is_inpainted=True, is_opaque=True)
        if state.options.nadir:
            from panoweave.fill.nadir import add_nadir_patch

            image = add_nadir_patch(image, Path(state.options.nadir), state.options.nadir_radius)
        images.append(image)
    if alignment.is_stage_scan or alignment.photos[0].decode_settings.field_paths.given_paths:
        from panoweave.pipeline.workflows.stage_scans import describe_stage_images

        return describe_stage_images(images, [plan.composition for plan in plans], state.options.exposure)
    return images


def render_array(state: PanoramaState, box: Box | None, executor: Executor) -> Image:
    """Render `box`, or the entire canvas, into memory. Planes stack on axis 0; the bands of arrays stay last."""
    images = create_tiled_images(state, executor, keep_photos=box is not None)
    canvas_size, dtype, channel_count = images[0].canvas.size, images[0].dtype, images[0].channel_count
    region = box or Box.from_size(canvas_size)
    if (byte_count := region.area * channel_count * dtype.itemsize * len(images)) > state.options.memory_bytes:
        raise PanoweaveError(
            f"An array of {region.size[0]:,} × {region.size[1]:,} pixels requires {byte_count >> 20:,} MB, which "
            f"exceeds memory={state.options.memory}. Increase memory, or use `write`."
        )
    with executor.job.enter_stage(StageName.RENDERING):
        boxes = list_tile_boxes(canvas_size, region)
        planes = [assemble_tiles(image.render_tiles(boxes), region, dtype, channel_count)[0] for image in images]
    has_array_bands = any(isinstance(plane, ArraySource) for plane in images[0].alignment.photos[0].planes)
    return planes[0] if len(planes) == 1 else np.stack(planes, -1 if has_array_bands else 0)


def validate_render_options(options: Options) -> None:
    """Raise an error if `options` request a backend or a fill model that cannot be used."""
    create_backend(options.backend)
    if options.fill == "neural" or options.fill_model or options.fill_prompt:
        from panoweave.fill.filling import FillSettings, create_prior_model

        create_prior_model(select_settings(options, FillSettings))


def create_plane_plans(state: PanoramaState, executor: Executor) -> list[RenderPlan]:
    def solve_planes() -> list[Composition]:
        if alignment.is_stage_scan:
            from panoweave.composite.stage_mosaic import compute_stage_planes

            return compute_stage_planes(alignment, plan.composition, settings, executor)
        plane_indices = range(len(alignment.photos[0].planes))
        return [create_plane_composition(plan.composition, index, settings, executor) for index in plane_indices]

    plan, alignment = create_render_plan(state, executor), open_alignment(state, executor)
    settings = select_settings(state.options, ExposureSettings)
    compositions = state.memo.get_or_compute(("planes", settings), solve_planes)
    return [replace(plan, composition=composition) for composition in compositions] or [plan]
