"""Self-contained HTML report. It has no scripts, directory paths, locations or pixels outside the panoramas."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import jinja2

from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.alignment import Alignment
from panoweave.model.photo import ExcludedPhoto
from panoweave.model.warning import project_warnings
from panoweave.quality.figures import build_figure_data
from panoweave.quality.metrics import QualityMetrics, QualityResult
from panoweave.record import Record
from panoweave.render.plan import RenderPlan
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically

MAX_ROW_COUNT = 500


class _MetricColumn(Record):
    heading: str
    value_format: str
    get_value: Callable[[QualityMetrics], float | None]

    def format_value(self, metrics: QualityMetrics) -> str:
        value = self.get_value(metrics)
        return "–" if value is None else self.value_format.format(value)


_METRIC_COLUMNS = (
    _MetricColumn("Tie points", "{:,}", lambda metrics: metrics.tie_point_count),
    _MetricColumn("Median error", "{:.2f} px", lambda metrics: metrics.median_reprojection_error),
    _MetricColumn("90th percentile", "{:.2f} px", lambda metrics: metrics.p90_reprojection_error),
    _MetricColumn("Overlap MSE", "{:.1f}", lambda metrics: metrics.overlap_mse),
    _MetricColumn("Overlap PSNR", "{:.1f} dB", lambda metrics: metrics.overlap_psnr),
    _MetricColumn("Overlap SSIM", "{:.3f}", lambda metrics: metrics.overlap_ssim),
    _MetricColumn("Seam step", "{:.2f}", lambda metrics: metrics.seam_step),
    _MetricColumn("Source MSE", "{:.1f}", lambda metrics: metrics.source_mse),
    _MetricColumn("Histogram diff.", "{:.3f}", lambda metrics: metrics.histogram_difference),
)


class ReportSection(Record, eq=False):
    """The report data of one panorama."""

    output_path: Path | None
    plan: RenderPlan
    alignment: Alignment
    quality: QualityResult


def write_report(
    path: Path,
    sections: Sequence[ReportSection],
    excluded_photos: Sequence[ExcludedPhoto],
    force: bool,
    executor: Executor,
) -> None:
    """Write the report to `path` atomically."""
    photo_names = [photo.name for section in sections for photo in section.alignment.photos]
    short_names = _shorten_names([*photo_names, *(excluded.photo for excluded in excluded_photos)])
    panoramas = []
    for section in sections:
        names = [short_names[photo.name] for photo in section.alignment.photos]
        figure = build_figure_data(section.plan, section.alignment, section.quality, executor)
        warnings = project_warnings(section.alignment.warnings, section.alignment.photos, section.plan.canvas)
        panoramas.append((section, names, figure, warnings))
    page = _load_template().render(
        software_name=SOFTWARE_NAME,
        max_row_count=MAX_ROW_COUNT,
        metric_columns=_METRIC_COLUMNS,
        photo_count=len(photo_names),
        panoramas=panoramas,
        short_names=short_names,
        excluded_photos=_describe_excluded_photos(excluded_photos, short_names),
        stage_seconds=executor.job.seconds,
    )
    with write_atomically(path, force=force) as temporary_path:
        temporary_path.write_bytes(page.encode(errors="replace"))


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_count"] = _format_count
    return environment.get_template("report.html")


def _shorten_names(names: Sequence[str]) -> dict[str, str]:
    """Map each path in `names` to its last components, as few as keep all names distinct."""
    parts_by_name = {name: Path(name).parts[1 if Path(name).anchor else 0 :] for name in names}
    depth, max_depth = 1, max(map(len, parts_by_name.values()), default=1)
    while depth < max_depth and len({parts[-depth:] for parts in parts_by_name.values()}) < len(parts_by_name):
        depth += 1
    return {name: "/".join(parts[-depth:]) for name, parts in parts_by_name.items()}


def _describe_excluded_photos(
    excluded_photos: Sequence[ExcludedPhoto], short_names: Mapping[str, str]
) -> list[tuple[str, str]]:
    """Return the short name and the exclusion reason of each photo."""
    # A reason may contain the path of another photo, or that of the interpreter in an install command.
    directory_pattern = _compile_directory_pattern([*short_names, sys.executable])
    return [(short_names[excluded.photo], directory_pattern.sub("", excluded.reason)) for excluded in excluded_photos]


def _compile_directory_pattern(paths: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the directories of `paths`, as `str` formats them, with a trailing separator."""
    directories = sorted({str(Path(path).parent) for path in paths} - {"."}, key=len, reverse=True)
    return re.compile("|".join(re.escape(directory + os.sep) for directory in directories))


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
