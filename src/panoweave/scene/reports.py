"""Evaluation outputs of a scene: renderings of the held-out views and the PSNR history."""

import csv
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import cv2
import jinja2
import numpy as np
import torch
from PIL import Image, PngImagePlugin

from panoweave.geometry.types import Array
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.output.paths import write_marked_directory
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically
from panoweave.scene.field.model import RadianceModel
from panoweave.scene.field.rays import read_view_rays
from panoweave.scene.field.trainer import compute_psnr
from panoweave.scene.poses.views import PosedPhoto
from panoweave.scene.training_loop import PsnrSample

DEPTH_SCALE = 10_000  # 16-bit depth value of the median camera-to-subject distance


def write_rendered_views(
    directory: Path, model: RadianceModel, views: Sequence[PosedPhoto], max_side_length: int, executor: Executor
) -> list[float]:
    """Write the color and depth images of each view, and return each view's PSNR over all valid pixels."""
    view_psnrs = []
    with write_marked_directory(directory) as staging_directory:
        for index, view in enumerate(executor.job.track_progress(views)):
            directions, ground_truth, valid_mask = read_view_rays(view, max_side_length)
            rendered = model.render_view(view.position, directions, executor)
            predicted, expected = (torch.tensor(image[valid_mask] / 255) for image in (rendered.image, ground_truth))
            view_psnrs.append(compute_psnr(predicted, expected))
            quantized_depth = (rendered.depth * DEPTH_SCALE).clip(0, 65535).astype(np.uint16)
            stem = f"{index + 1:02}-{Path(view.photo.name).stem[:50]}"
            _write_tagged_png(staging_directory / f"{stem}.png", rendered.image)
            _write_tagged_png(staging_directory / f"{stem}-depth.png", _colorize_depth(rendered.depth))
            _write_tagged_png(staging_directory / f"{stem}-depth16.png", quantized_depth)
    return view_psnrs


def write_psnr_csv(path: Path, history: Sequence[PsnrSample]) -> None:
    records = [psnr_sample.to_record() for psnr_sample in history]
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)


def write_psnr_chart(path: Path, history: Sequence[PsnrSample]) -> None:
    """Write an SVG plot of PSNR against training time."""
    _, seconds, psnrs = np.array(history).T
    time_ticks, psnr_ticks = _compute_axis_ticks(0, seconds[-1]), _compute_axis_ticks(psnrs.min(), psnrs.max())

    def format_x(time: float) -> str:
        return f"{np.interp(time, time_ticks[[0, -1]], (60, 610)):.1f}"

    def format_y(level: float) -> str:
        return f"{np.interp(level, psnr_ticks[[0, -1]], (350, 40)):.1f}"

    source = files("panoweave.scene").joinpath("psnr_chart.svg.jinja").read_text("utf-8")
    chart = jinja2.Template(source, autoescape=True, trim_blocks=True, keep_trailing_newline=True).render(
        x_ticks=[(format_x(time), f"{time:g}") for time in time_ticks],
        y_ticks=[(format_y(level), f"{level:g}") for level in psnr_ticks],
        points=[(format_x(psnr_sample.seconds), format_y(psnr_sample.psnr)) for psnr_sample in history],
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(chart)


def _compute_axis_ticks(low: float, high: float) -> Array:
    """Return ticks that cover [`low`, `high`], spaced by 1, 2 or 5 times a power of ten."""
    min_step = max(high - low, 1) / 6
    step = next(step for step in 10 ** np.floor(np.log10(min_step)) * np.array([1, 2, 5, 10]) if step >= min_step)
    ticks: Array = np.arange(np.floor(low / step), np.floor(high / step) + 2) * step
    return ticks


def _colorize_depth(depth: Array) -> Array:
    """Return an RGB visualization of `depth` in which near surfaces are bright."""
    inverse_depth = np.interp(1 / depth, np.percentile(1 / depth, (1, 99)), (0, 255)).astype(np.uint8)
    return cv2.cvtColor(cv2.applyColorMap(inverse_depth, cv2.COLORMAP_MAGMA), cv2.COLOR_BGR2RGB)


def _write_tagged_png(path: Path, pixels: Array) -> None:
    """Write a PNG with the panoweave software tag, so that input discovery skips it."""
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", SOFTWARE_NAME)
    Image.fromarray(pixels).save(path, pnginfo=metadata)
