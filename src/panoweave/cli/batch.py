"""`stitch -o DIRECTORY/`: writes the panoramas that are new or changed, and reports the others."""

from collections.abc import Sequence
from pathlib import Path

from panoweave.cli.outputs import begin_summary, summarize_panorama, write_and_summarize_outputs
from panoweave.cli.summary import EXIT_FAILURE, EXIT_PARTIAL_SUCCESS, CommandSummary
from panoweave.errors import PanoweaveError
from panoweave.model.photo import ExcludedPhoto
from panoweave.pipeline.output_paths import OutputPaths
from panoweave.pipeline.outputs import WrittenPanorama
from panoweave.pipeline.rendering import get_output_canvas
from panoweave.pipeline.state import PanoramaState
from panoweave.pipeline.workflows.batch import BatchDirectory, BatchOutputPaths
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import translate_write_errors


def write_batch(
    states: Sequence[PanoramaState],
    outputs: OutputPaths,
    directory: Path,
    suffix: str,
    executor: Executor,
    summary: CommandSummary,
    excluded_photos: Sequence[ExcludedPhoto],
) -> None:
    """Write one image per panorama into `directory`, unless it is up to date. `outputs` are the other files."""
    with translate_write_errors(directory):
        directory.mkdir(exist_ok=True)
    batch = BatchDirectory(directory, suffix)
    pending: dict[Path, PanoramaState] = {}
    failures: list[PanoweaveError] = []
    begin_summary(summary, excluded_photos)
    for state, path in zip(states, batch.name_outputs(states), strict=True):
        requested_paths = BatchOutputPaths(outputs.paths, image_paths=[path]).add_panorama_number(1).paths.values()
        if not state.options.force and all(map(Path.exists, requested_paths)) and batch.is_up_to_date(state, path):
            canvas = get_output_canvas(state, executor)
            summarize_panorama(summary, WrittenPanorama(state, canvas, {"output": path}, ["Up to date; not rendered."]))
            summary.json_fields["panoramas"][-1]["up_to_date"] = True
            continue
        try:
            pending[path] = batch.prepare_output(state, path, outputs)
        except PanoweaveError as error:
            failures.append(error)
    if pending:
        batch_outputs = BatchOutputPaths(outputs.paths, needs_metrics=outputs.needs_metrics, image_paths=list(pending))
        write_and_summarize_outputs(
            list(pending.values()),
            batch_outputs,
            executor.job,
            summary,
            excluded_photos,
            lambda panorama: batch.record_output(pending[panorama.paths["output"]], panorama.paths["output"]),
        )
    for failure in failures:
        summary.record_failure(str(failure), EXIT_PARTIAL_SUCCESS if summary.json_fields["panoramas"] else EXIT_FAILURE)
