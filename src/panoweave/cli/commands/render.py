"""Render a panoweave or Hugin project. Options override those saved in the project."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from msgspec.structs import replace

from panoweave.cli.arguments import add_option_arguments, add_output_arguments, get_option_overrides, get_output_paths
from panoweave.cli.outputs import write_and_summarize_outputs
from panoweave.cli.summary import CommandSummary
from panoweave.cli.video import add_video_arguments, has_video_output, write_video_output
from panoweave.options import get_option_names
from panoweave.panorama import Panorama
from panoweave.runtime.context import open_executor
from panoweave.runtime.job import Job


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="PROJECT", help="a .json or .pto file")
    add_output_arguments(parser)
    add_video_arguments(parser)
    parser.add_argument(
        "--photos", nargs="+", type=Path, metavar="NEW", help="replacement photos, one per photo, in order"
    )
    for group in ("view", "image", "run"):
        add_option_arguments(parser, get_option_names(group), group)


def run_command(arguments: Namespace, job: Job, summary: CommandSummary) -> None:
    loaded = Panorama.load(arguments.source)
    overrides = get_option_overrides(arguments)
    if has_video_output(arguments):
        rig = loaded.changed(**overrides)
        write_video_output(arguments, arguments.photos, rig.options, rig, job, summary)
        return
    with open_executor(job, loaded.options.replace_values(**overrides), loaded.cache):
        panorama = (loaded.with_photos(arguments.photos, job=job) if arguments.photos else loaded).changed(**overrides)
    panorama = replace(panorama, auxiliary_paths=panorama.auxiliary_paths | {arguments.source})
    write_and_summarize_outputs([panorama], get_output_paths(arguments), job, summary)
