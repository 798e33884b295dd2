"""Stitch all panoramas among the photos. The one with the most photos is written to OUT, the next to OUT-2, etc."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from panoweave.api import AlignmentResult, align
from panoweave.cli.arguments import (
    add_option_arguments,
    add_output_arguments,
    get_option_overrides,
    get_output_paths,
)
from panoweave.cli.summary import CommandSummary
from panoweave.cli.video import add_video_arguments, has_video_output, write_video_output
from panoweave.errors import UsageError
from panoweave.options import Options, get_option_names
from panoweave.output.paths import check_output_directory
from panoweave.output.registry import FORMATS, check_format
from panoweave.pipeline.output_paths import OutputPaths
from panoweave.runtime.context import open_executor
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import Job


def configure_parser(parser: ArgumentParser) -> None:
    add_photo_arguments(parser)
    add_output_arguments(parser, "image, or a DIRECTORY/ for one image per panorama, named after its photos")
    parser.add_argument("--format", metavar="SUFFIX", help="image type in a DIRECTORY/, such as tif (default: jpg)")
    add_video_arguments(parser)


def add_photo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("photos", nargs="+", type=Path, metavar="PHOTOS", help="files or directories, in any order")
    for group in ("alignment", "view", "image", "run"):
        add_option_arguments(parser, get_option_names(group), group)


def run_command(arguments: Namespace, job: Job, summary: CommandSummary) -> None:
    overrides, outputs = get_option_overrides(arguments), get_output_paths(arguments)
    if has_video_output(arguments):
        return write_video_output(
            arguments, arguments.photos, Options().replace_values(**overrides), None, job, summary
        )
    if not arguments.output or not (arguments.output.endswith(("/", os.sep)) or _is_plain_directory(arguments.output)):
        if arguments.format:
            raise UsageError("--format requires -o DIRECTORY/. The suffix of an output file selects its format.")
        return align_and_write_outputs(arguments.photos, overrides, outputs, job, summary)
    directory, suffix = Path(arguments.output), "." + (arguments.format or "jpg").lower().removeprefix(".")
    check_format(Path(f"panorama{suffix}"))
    check_output_directory(directory)
    outputs = replace(outputs, paths={kind: path for kind, path in outputs.paths.items() if kind != "output"})
    with _align_photos(arguments.photos, overrides, outputs, job, summary) as (result, executor):
        from panoweave.cli.batch import write_batch

        return write_batch(result.panoramas, outputs, directory, suffix, executor, summary, result.left_out)


def align_and_write_outputs(
    photo_paths: Sequence[Path], overrides: dict[str, Any], outputs: OutputPaths, job: Job, summary: CommandSummary
) -> None:
    with _align_photos(photo_paths, overrides, outputs, job, summary) as (result, _):
        # Imported late, because `align` overlaps these slow imports with decoding.
        from panoweave.cli.outputs import write_and_summarize_outputs

        write_and_summarize_outputs(result.panoramas, outputs, job, summary, result.left_out)


@contextmanager
def _align_photos(
    photo_paths: Sequence[Path], overrides: dict[str, Any], outputs: OutputPaths, job: Job, summary: CommandSummary
) -> Iterator[tuple[AlignmentResult, Executor]]:
    """Yield the alignment for the caller to write, then add its notes and exclusions to `summary`."""
    options = Options().replace_values(**overrides)
    outputs.check_writable(photo_paths, options.force)  # reject invalid paths before aligning
    with open_executor(job, options) as executor:
        result = align(photo_paths, job=job, **overrides)
        summary.json_fields["notes"] = result.notes
        yield result, executor
    summary.lines += result.notes
    summary.add_exclusion_lines(result.left_out)


def _is_plain_directory(name: str) -> bool:
    """Whether `name` is an existing directory whose suffix is not that of an output format."""
    return Path(name).is_dir() and not any(name.lower().endswith(spec.suffixes) for spec in FORMATS)
