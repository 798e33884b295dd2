"""Rectify a document or facade to a fronto-parallel view with its true aspect ratio, from four corners in a photo."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from panoweave.api import RECTIFY_OPTION_NAMES, create_rectified_panorama
from panoweave.cli.arguments import add_option_arguments, get_option_overrides
from panoweave.cli.outputs import write_and_summarize_outputs
from panoweave.cli.summary import CommandSummary
from panoweave.pipeline.output_paths import OutputPaths
from panoweave.runtime.job import Job

DEFAULT_OUTPUT_PATH = Path("rectified.jpg")


def configure_parser(parser: ArgumentParser) -> None:
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # else a corner with negative x parses as a flag
    parser.add_argument("photo", type=Path, metavar="PHOTO")
    corners_help = "top left, top right, bottom right and bottom left, in pixels of the upright photo"
    parser.add_argument("--corners", nargs=4, type=_parse_corner, required=True, metavar="X,Y", help=corners_help)
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help=f"image (default: {DEFAULT_OUTPUT_PATH})")
    add_option_arguments(parser, RECTIFY_OPTION_NAMES)


def run_command(arguments: Namespace, job: Job, summary: CommandSummary) -> None:
    panorama = create_rectified_panorama(arguments.photo, arguments.corners, job=job, **get_option_overrides(arguments))
    output_path = arguments.output or DEFAULT_OUTPUT_PATH
    outputs = OutputPaths({"output": output_path}, frozenset(() if arguments.output else ["output"]))
    write_and_summarize_outputs([panorama], outputs, job, summary)
    summary.lines[:1] = [f"{output_path}: {panorama.size[0]} × {panorama.size[1]}"]


def _parse_corner(text: str) -> tuple[float, float]:
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        raise ArgumentTypeError(f"expected four corners X,Y such as 120,45, not {text!r}") from None
    return x, y
