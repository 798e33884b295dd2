"""Writes a panorama to an image file or a project file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from panoweave.composite.canvas.coverage import is_fully_covered
from panoweave.composite.pixel_format import PixelFormat
from panoweave.errors import UsageError
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Image
from panoweave.imaging.tiles import list_tile_boxes
from panoweave.model.tiled_image import TiledImage
from panoweave.options import InMemoryValue
from panoweave.output.paths import check_output_path
from panoweave.output.registry import FormatSpec, check_format, get_format_spec, write_image
from panoweave.output.settings import EncoderSettings
from panoweave.pipeline.memory import limit_rendering
from panoweave.pipeline.rendering import create_render_plan, create_tiled_images, get_output_canvas, open_alignment
from panoweave.pipeline.settings import select_settings
from panoweave.pipeline.state import PanoramaState
from panoweave.runtime.context import open_executor
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import Job, StageName

if TYPE_CHECKING:
    from panoweave.quality.downsampler import TileDownsampler


def apply_format_options(state: PanoramaState, path: Path) -> PanoramaState:
    """Return `state` with the options that the format of `path` implies."""
    format_spec = get_format_spec(path)
    if not format_spec.is_linear or state.options.depth == "float":
        return state
    return replace(state, options=state.options.replace_values(depth="float"))


@contextmanager
def open_export_executor(state: PanoramaState, path: Path | None, job: Job | None) -> Iterator[Executor]:
    """Yield an executor that writes the image `path`, and any other output, within the memory limit."""
    state = apply_format_options(state, path) if path else state
    with open_executor(job, state.options, state.cache) as executor:
        alignment, size = open_alignment(state, executor), get_output_canvas(state, executor).size
        encoder_bytes_per_pixel = 0
        if path:
            check_format(path, size)  # before solving exposure and seams
            encoder_bytes_per_pixel = get_format_spec(path).encoder_bytes_per_pixel[state.options.quality == 100]
        with limit_rendering(alignment, size, encoder_bytes_per_pixel, state.options, executor) as limited_executor:
            yield limited_executor


def export_image(
    state: PanoramaState, path: Path, executor: Executor, downsampler: "TileDownsampler | None" = None
) -> None:
    """Stream the image to `path`. `downsampler`, if given, receives each tile, for the quality metrics."""
    state, format_spec = apply_format_options(state, path), get_format_spec(path)
    check_output_path(path, input_paths=state.input_paths, force=state.options.force, is_derived=False)
    plane_count = max(1, len(open_alignment(state, executor).photos[0].planes), len(set(state.alignment.cycle_indices)))
    check_format(path, get_output_canvas(state, executor).size, plane_count)
    images = create_tiled_images(state, executor, subsample_color=format_spec.name == "JPEG")
    plan = create_render_plan(state, executor)
    composition = plan.composition
    if format_spec.supports_alpha and is_fully_covered(images[0].canvas, composition.layers, composition.planar):
        images = [replace(image, is_opaque=True) for image in images]
    with executor.job.enter_stage(StageName.RENDERING):
        convert_image = _select_value_conversion(images[0], composition.pixel_format, format_spec)
        if downsampler:
            images[0] = replace(images[0], render_tiles=downsampler.wrap_renderer(images[0].render_tiles))
        images = list(map(convert_image, images))
        if format_spec.supports_layers:
            from panoweave.output.layers import create_masked_layers

            layers = create_masked_layers(plan, images[0].alignment, executor)
            images[0] = replace(
                images[0], layers=[replace(layer, image=convert_image(layer.image)) for layer in layers]
            )
        write_image(images, path, select_settings(state.options, EncoderSettings), executor)


def _select_value_conversion(
    image: TiledImage, pixel_format: PixelFormat, format_spec: FormatSpec
) -> Callable[[TiledImage], TiledImage]:
    """Return the conversion of rendered values to the range that the format expects."""
    if pixel_format.needs_display_scaling and not format_spec.supports_high_bit_depth:
        return lambda image: image.to_uint8(pixel_format.to_display)
    if pixel_format.quantitative and image.dtype.kind == "f" and not format_spec.supports_float:
        return partial(_scale_to_uint16, value_range=_measure_value_range(image))
    if (value_range := pixel_format.display_range) and not (pixel_format.quantitative or format_spec.supports_float):
        return lambda image: image.map_pixels(value_range.normalize_pixels, image.dtype)
    if format_spec.is_linear and not pixel_format.quantitative:  # cubic interpolation undershoots next to highlights
        return lambda image: image.map_pixels(lambda pixels: np.maximum(pixels, 0), image.dtype)
    return lambda image: image


def _measure_value_range(image: TiledImage) -> tuple[float, float]:
    """Render `image` and return the smallest range that contains its values and 0."""
    low = high = 0.0
    for tile in image.render_tiles(list_tile_boxes(image.canvas.size)):
        low, high = min(low, float(tile.pixels.min())), max(high, float(tile.pixels.max()))
    return low, high if high > low else 1.0


def _scale_to_uint16(image: TiledImage, value_range: tuple[float, float]) -> TiledImage:
    low, high = value_range

    def scale_pixels(pixels: Image) -> Image:
        return np.asarray(np.rint(((pixels - low) / (high - low)).clip(0, 1) * 65535), np.uint16)

    description = f"{image.description} The levels 0 to 65535 represent the values {low:.7g} to {high:.7g} linearly."
    return replace(image.map_pixels(scale_pixels, np.uint16), description=description.strip())


def export_project(state: PanoramaState, full_canvas: Canvas, path: Path, force: bool) -> list[str]:
    """Save a project in the format that the suffix of `path` selects. Return notes on what the format omits."""
    from panoweave.interchange.project import Project, save_project

    check_output_path(path, input_paths=state.input_paths, force=force, is_derived=False)
    if isinstance(state.options.mask, InMemoryValue):
        raise UsageError("A project refers to masks by path. To save this panorama, pass its masks as files.")
    alignment = state.memo.get_result("photos") or state.alignment
    notes = save_project(Project(alignment, state.options, full_canvas, state.input_photo_count), path, force)
    return notes + ["A project does not store nadir; pass it again to render."] * bool(state.options.nadir)
