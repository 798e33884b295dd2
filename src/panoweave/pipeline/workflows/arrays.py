"""In-memory results other than the panorama itself: warped arrays and previews."""

import numpy as np

from panoweave.errors import PanoweaveError, UsageError
from panoweave.geometry.box import Box
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array, Image
from panoweave.imaging.grid import build_coordinate_map, compute_node_axes
from panoweave.imaging.resampling import remap_image
from panoweave.imaging.tiles import list_tile_boxes
from panoweave.model.photo import format_size
from panoweave.options import InterpolationMode
from panoweave.pipeline.rendering import create_render_plan, get_output_canvas
from panoweave.pipeline.state import PanoramaState
from panoweave.render.backends.opencv import INTERPOLATION_FLAGS
from panoweave.render.scheduler import render_image
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName

PREVIEW_PIXEL_COUNT = 600_000
_NODE_SPACING = 4  # in canvas pixels


def warp_array(
    state: PanoramaState,
    photo_index: int,
    array: Array,
    interpolation: InterpolationMode | None,
    fill_value: float,
    executor: Executor,
) -> Array:
    """Resample `array`, shape (height, width, ...), from the pixels of a photo to those of the output image."""
    camera, canvas = state.alignment.cameras[photo_index], get_output_canvas(state, executor)
    mode = interpolation or ("linear" if array.dtype.kind == "f" else "nearest")
    if array.shape[1::-1] != camera.lens.size or array.dtype.kind not in "buif":
        raise UsageError(
            f"array is {array.dtype} of shape {array.shape}. It must be numeric, and have the size of photo "
            f"{photo_index}: {format_size(camera.lens.size)} pixels, rows first."
        )
    if mode not in tuple(INTERPOLATION_FLAGS):
        raise UsageError(f"interpolation cannot be {mode!r}. Choose from nearest, linear, cubic.")
    if (byte_count := array[0, 0].nbytes * Box.from_size(canvas.size).area) > state.options.memory_bytes:
        raise PanoweaveError(
            f"The warped array requires {byte_count >> 20:,} MB, which exceeds memory={state.options.memory}. "
            "Increase memory, or reduce scale."
        )
    bands = array.reshape(*array.shape[:2], -1)
    sources = [] if mode == "nearest" else [bands[..., index].astype(np.float32) for index in range(bands.shape[2])]
    warped = np.full((*canvas.size[::-1], bands.shape[2]), fill_value, array.dtype)

    def warp_tile(box: Box) -> None:
        if (coordinate_map := _map_tile(camera, canvas, box)) is None:
            return
        is_inside = camera.lens.compute_border_distance(coordinate_map) > 0
        if mode == "nearest":
            columns, rows = np.rint(coordinate_map[is_inside]).astype(int).T
            warped[box.slices][is_inside] = bands[rows, columns]
            return
        values = np.dstack([remap_image(source, coordinate_map, INTERPOLATION_FLAGS[mode]) for source in sources])
        if array.dtype.kind in "ui":
            values = np.rint(values).clip(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
        warped[box.slices][is_inside] = values[is_inside]

    with executor.job.enter_stage(StageName.RENDERING):
        executor.map_tasks(warp_tile, [(box,) for box in list_tile_boxes(canvas.size)])
    return warped.reshape(*warped.shape[:2], *array.shape[2:])


def render_preview(state: PanoramaState, executor: Executor) -> Image:
    """Return a uint8 image of at most `PREVIEW_PIXEL_COUNT` pixels, without inpainting."""
    plan = create_render_plan(state, executor)
    pixel_format = plan.composition.pixel_format
    pixels, _ = render_image(plan.with_canvas(plan.canvas.limit_pixel_count(PREVIEW_PIXEL_COUNT)), executor)
    return pixel_format.to_display(pixels)


def _map_tile(camera: Camera, canvas: Canvas, box: Box) -> Array | None:
    """Return the photo coordinates of each pixel of `box`, or None if the photo does not reach it."""
    nodes = camera.project_rays(canvas.unproject_pixels(*compute_node_axes(box, _NODE_SPACING)))
    margin = max(camera.lens.size) / 8
    if not (camera.lens.compute_border_distance(nodes) > -margin).any():
        return None
    return build_coordinate_map(nodes, box, _NODE_SPACING)
