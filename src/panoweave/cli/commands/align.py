"""Find all panoramas among the photos and save their projects, for `render` or Hugin."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from panoweave.cli.arguments import add_report_argument, get_option_overrides
from panoweave.cli.commands.stitch import add_photo_arguments, align_and_write_outputs
from panoweave.cli.summary import CommandSummary
from panoweave.pipeline.output_paths import OutputKind, OutputPaths
from panoweave.runtime.job import Job


def configure_parser(parser: ArgumentParser) -> None:
    add_photo_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="PROJECT", help=".json, .pto or Fiji's .txt"
    )
    add_report_argument(parser)


def run_command(arguments: Namespace, job: Job, summary: CommandSummary) -> None:
    paths: dict[OutputKind, Path] = {"project": arguments.output}
    if arguments.report:
        paths["report"] = arguments.report
    outputs = OutputPaths(paths, needs_metrics=arguments.json)
    align_and_write_outputs(arguments.photos, get_option_overrides(arguments), outputs, job, summary)
