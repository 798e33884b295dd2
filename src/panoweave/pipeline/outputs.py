"""The output sequence of a job: image, project, layers and quality metrics per panorama, then one report."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from panoweave.errors import CancelledError, PanoweaveError, UsageError
from panoweave.geometry.canvas import Canvas
from panoweave.model.alignment import Alignment
from panoweave.model.photo import ExcludedPhoto
from panoweave.output.settings import EncoderSettings
from panoweave.pipeline.export import apply_format_options, export_image, export_project, open_export_executor
from panoweave.pipeline.output_paths import OutputKind, OutputPaths
from panoweave.pipeline.rendering import (
    create_plane_plans,
    create_render_plan,
    get_full_canvas,
    get_output_canvas,
    open_alignment,
)
from panoweave.pipeline.settings import select_settings
from panoweave.pipeline.state import PanoramaState
from panoweave.record import Record
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import Job, StageName

if TYPE_CHECKING:
    from panoweave.output.georeference import Georeference
    from panoweave.quality.downsampler import TileDownsampler
    from panoweave.quality.metrics import QualityResult

logger = logging.getLogger(__name__)


class WrittenPanorama(Record, eq=False):
    """A panorama of which at least one file was written."""

    state: PanoramaState
    canvas: Canvas  # of the output image
    paths: dict[OutputKind, Path]  # without the outputs that failed
    notes: list[str]  # features that the loaded or the saved project does not support
    quality: "QualityResult | None" = None
    georeference: "Georeference | None" = None

    @property
    def alignment(self) -> Alignment:
        return self.state.alignment


class OutputResult(Record):
    """The panoramas that were written, and one error for each output that failed."""

    panoramas: list[WrittenPanorama]
    failures: list[PanoweaveError]


def write_outputs(
    states: Sequence[PanoramaState],
    outputs: OutputPaths,
    excluded_photos: Sequence[ExcludedPhoto],
    job: Job,
    on_written: Callable[[WrittenPanorama], None],
) -> OutputResult:
    """Check all paths, then write the outputs of each panorama. Raise the first error if none is written.

    `outputs` are the paths of the first panorama; the others get numbered names. `on_written` receives each
    panorama once it is complete, so that the caller knows of its files even if the job is then interrupted.
    """
    numbered_outputs = [outputs.add_panorama_number(index + 1) for index in range(len(states))]
    _check_paths(states, numbered_outputs)
    if image_path := numbered_outputs[0].paths.get("output"):
        states = [apply_format_options(state, image_path) for state in states]
    if "project" in outputs.paths and outputs.paths["project"].suffix.lower() != ".json":  # cannot store a warp
        states = [
            replace(state, options=state.options.replace_values(boundary_warp=state.options.boundary_warp or 0))
            for state in states
        ]
    needs_metrics = outputs.needs_metrics or "report" in outputs.paths
    panoramas: list[WrittenPanorama] = []
    failures: list[PanoweaveError] = []
    for state, numbered in zip(states, numbered_outputs, strict=True):
        with _collect_failures(failures), open_export_executor(state, numbered.paths.get("output"), job) as executor:
            georeference = _locate_panorama(state, executor)
            downsampler = _write_image(state, numbered.paths.get("output"), needs_metrics, executor)
            panorama = _write_project_and_layers(state, numbered.paths, failures, executor)
            panorama = replace(panorama, georeference=georeference)
            if not panorama.paths.keys() - {"report"}:
                continue
            try:
                if downsampler:
                    from panoweave.quality.metrics import evaluate_quality

                    with job.enter_stage(StageName.SCORING):
                        quality = evaluate_quality(open_alignment(state, executor), downsampler, executor)
                    panorama = replace(panorama, quality=quality)
            finally:  # the files exist even if scoring fails
                panoramas.append(panorama)
                on_written(panorama)
    if not panoramas:
        raise failures[0]
    if "report" in outputs.paths:
        with _collect_failures(failures), open_export_executor(panoramas[0].state, None, job) as executor:
            _write_report(outputs.paths["report"], panoramas, excluded_photos, executor)
    return OutputResult(panoramas, failures)


def _check_paths(states: Sequence[PanoramaState], numbered_outputs: Sequence[OutputPaths]) -> None:
    real_paths = [os.path.realpath(path) for outputs in numbered_outputs for path in outputs.paths.values()]
    if duplicates := [path for path in real_paths if real_paths.count(path) > 1]:
        raise UsageError(f"Two outputs have the same path, {duplicates[0]}. Give them different names.")
    for state, outputs in zip(states, numbered_outputs, strict=True):
        outputs.check_writable(state.input_paths, state.options.force)
        if "layers" in outputs.paths:
            from panoweave.output.layers import check_layer_paths

            check_layer_paths(state.alignment, outputs.paths["layers"], state.input_paths, state.options.force)


@contextmanager
def _collect_failures(failures: list[PanoweaveError]) -> Iterator[None]:
    """Append a `PanoweaveError` to `failures`, so that other outputs are still written. Cancellation propagates."""
    try:
        yield
    except CancelledError:
        raise
    except PanoweaveError as error:
        logger.debug("output failed: error=%s", error)
        failures.append(error)


def _locate_panorama(state: PanoramaState, executor: Executor) -> "Georeference | None":
    if not state.options.georeference:
        return None
    from panoweave.output.georeference import compute_georeference

    return compute_georeference(open_alignment(state, executor), get_output_canvas(state, executor))


def _write_image(
    state: PanoramaState, path: Path | None, needs_metrics: bool, executor: Executor
) -> "TileDownsampler | None":
    """Write the image if `path` is given. Return the downsampler for quality metrics if `needs_metrics`."""
    canvas = get_output_canvas(state, executor)
    logger.debug("writing panorama: path=%s size=%s needs_metrics=%s", path, canvas.size, needs_metrics)
    downsampler = None
    if needs_metrics:
        from panoweave.quality.downsampler import TileDownsampler

        downsampler = TileDownsampler(create_render_plan(state, executor))
    if path:
        export_image(state, path, executor, downsampler)
    return downsampler


def _write_project_and_layers(
    state: PanoramaState, paths: dict[OutputKind, Path], failures: list[PanoweaveError], executor: Executor
) -> WrittenPanorama:
    written_kinds, notes = {"output", "report"}, list(state.notes)
    if "project" in paths:
        with _collect_failures(failures):
            notes += export_project(state, get_full_canvas(state, executor), paths["project"], state.options.force)
            written_kinds.add("project")
    if "layers" in paths:
        from panoweave.output.layers import write_layers

        with _collect_failures(failures), executor.job.enter_stage(StageName.LAYERS):
            plans, settings = create_plane_plans(state, executor), select_settings(state.options, EncoderSettings)
            write_layers(plans, open_alignment(state, executor), paths["layers"], settings, executor)
            written_kinds.add("layers")
    written_paths = {kind: path for kind, path in paths.items() if kind in written_kinds}
    return WrittenPanorama(state, get_output_canvas(state, executor), written_paths, notes)


def _write_report(
    path: Path, panoramas: Sequence[WrittenPanorama], excluded_photos: Sequence[ExcludedPhoto], executor: Executor
) -> None:
    from panoweave.quality.report import ReportSection, write_report

    with executor.job.enter_stage(StageName.REPORT):
        sections = [
            ReportSection(
                panorama.paths.get("output"),
                create_render_plan(panorama.state, executor),
                open_alignment(panorama.state, executor),
                panorama.quality,
            )
            for panorama in panoramas
            if panorama.quality
        ]
        write_report(path, sections, excluded_photos, panoramas[0].state.options.force, executor)
