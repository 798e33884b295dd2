"""Formats the written panoramas as summary lines and `--json` records."""

from collections.abc import Callable, Sequence
from typing import Any

from panoweave.cli.summary import EXIT_PARTIAL_SUCCESS, CommandSummary
from panoweave.model.photo import ExcludedPhoto
from panoweave.model.warning import project_warnings
from panoweave.pipeline.output_paths import OutputPaths
from panoweave.pipeline.outputs import WrittenPanorama, write_outputs
from panoweave.pipeline.state import PanoramaState
from panoweave.runtime.job import Job

MAX_LISTED_INFERRED_COUNT = 5
MAX_LISTED_WARNING_COUNT = 10


def write_and_summarize_outputs(
    states: Sequence[PanoramaState],
    outputs: OutputPaths,
    job: Job,
    summary: CommandSummary,
    excluded_photos: Sequence[ExcludedPhoto] = (),
    on_written: Callable[[WrittenPanorama], None] | None = None,
) -> None:
    """Write `outputs` for each panorama in `states`, and record the files and failures in `summary`."""

    def record_panorama(panorama: WrittenPanorama) -> None:
        summarize_panorama(summary, panorama)
        if on_written:
            on_written(panorama)

    begin_summary(summary, excluded_photos)
    result = write_outputs(states, outputs, excluded_photos, job, record_panorama)
    for failure in result.failures:
        summary.record_failure(str(failure), EXIT_PARTIAL_SUCCESS)


def begin_summary(summary: CommandSummary, excluded_photos: Sequence[ExcludedPhoto]) -> None:
    """Add the `--json` keys that are present even if no panorama is written."""
    summary.json_fields = {"panoramas": [], "warnings": []} | summary.json_fields
    summary.record_excluded_photos(excluded_photos)


def summarize_panorama(summary: CommandSummary, panorama: WrittenPanorama) -> None:
    alignment, (width, height) = panorama.alignment, panorama.canvas.size
    record = _serialize_panorama(panorama)
    projection_label = f"planar, {alignment.motion}" if alignment.is_planar else panorama.canvas.projection
    path_list = ", ".join(map(str, panorama.paths.values()))
    summary.lines.append(f"{path_list}: {len(alignment.photos)} photos, {width} × {height}, {projection_label}")
    summary.lines += [f"  {note}" for note in record["notes"]]
    warnings = project_warnings(alignment.warnings, alignment.photos, panorama.canvas)
    summary.lines += [f"  Warning: {warning}" for warning in warnings[:MAX_LISTED_WARNING_COUNT]]
    if (unlisted_count := len(warnings) - MAX_LISTED_WARNING_COUNT) > 0:
        summary.lines.append(f"  {unlisted_count} more warning{'s' * (unlisted_count > 1)}; --json lists them all.")
    record["warnings"] = [warning.to_json() for warning in warnings]
    panorama_index = len(summary.json_fields["panoramas"])
    summary.json_fields["warnings"] += [{**fields, "panorama": panorama_index} for fields in record["warnings"]]
    if fit := panorama.georeference:
        record["georeference"] = {
            "epsg": fit.epsg,
            "origin": list(fit.origin),
            "pixel_size_m": fit.pixel_size,
            "residual_m": round(fit.residual, 3),
            "positions": fit.inlier_count,
            "outliers": fit.outlier_count,
        }
        summary.lines.append(
            f"  North-up in EPSG:{fit.epsg} at {fit.pixel_size:.3g} m per pixel. RMS residual: {fit.residual:.2f} m "
            f"over {fit.inlier_count} GPS positions"
            + (f"; {fit.outlier_count} rejected." if fit.outlier_count else ".")
        )
    summary.json_fields["panoramas"].append(record)


def _serialize_panorama(panorama: WrittenPanorama) -> dict[str, Any]:
    """Return the `--json` record of `panorama`. Its keys are released."""
    alignment = panorama.alignment
    photo_names = [photo.name for photo in alignment.photos]
    inferred_names = [photo_names[index] for index in alignment.inferred_indices]
    sequence_names = [] if alignment.is_stage_scan else inferred_names  # a warning names such tiles
    return {
        "output": None,
        "project": None,
        **{kind: str(path) for kind, path in panorama.paths.items()},
        "photos": photo_names,
        "size": list(panorama.canvas.size),
        "projection": panorama.canvas.projection,
        "motion": alignment.motion,
        "inferred": inferred_names,
        "recipes": list(alignment.strategies),
        "notes": panorama.notes + _format_alignment_notes(sequence_names, len(alignment.brackets)),
        **({"quality": panorama.quality.to_json(photo_names)} if panorama.quality else {}),
    }


def _format_alignment_notes(inferred_names: list[str], bracket_count: int) -> list[str]:
    notes = []
    if inferred_names:
        name_list = ", ".join(inferred_names[:MAX_LISTED_INFERRED_COUNT])
        if (unlisted_count := len(inferred_names) - MAX_LISTED_INFERRED_COUNT) > 0:
            name_list += f" and {unlisted_count} more"
        notes.append(f"The position of {name_list} was inferred from the capture sequence.")
    if bracket_count:
        notes.append(f"Merged {bracket_count} exposure bracket{'s' * (bracket_count > 1)}.")
    return notes
