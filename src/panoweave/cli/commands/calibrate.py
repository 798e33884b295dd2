"""Calibrate a lens from photos of a chessboard or a planar ArUco board, for use with --lens."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

import numpy as np

from panoweave.calibration.lens_calibration import calibrate_from_photos
from panoweave.cli.arguments import add_option_arguments, get_option_overrides
from panoweave.cli.summary import CommandSummary
from panoweave.errors import PanoweaveError
from panoweave.geometry.rotation import compute_angle_between
from panoweave.geometry.types import Size
from panoweave.inputs.loading import load_inputs
from panoweave.interchange.lens_file import serialize_lens
from panoweave.options import Options
from panoweave.output.paths import check_output_path
from panoweave.runtime.context import open_executor
from panoweave.runtime.files import write_atomically
from panoweave.runtime.job import Job

DEFAULT_OUTPUT_PATH = Path("lens.json")
_MIN_COVERAGE = 0.75
_LENS_JSON_KEYS = ("size", "focal", "distortion", "shift", "circle")  # with the values of the lens file


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument("photos", nargs="+", metavar="PHOTOS", help="files or directories; ideally ten or more")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=f"lens file (default: {DEFAULT_OUTPUT_PATH})")
    board_group = parser.add_mutually_exclusive_group()
    board_group.add_argument(
        "--board", type=_parse_board_size, metavar="8x6", help="inner corner count (default: detected)"
    )
    board_group.add_argument(
        "--aruco", metavar="DICTIONARY", help="marker dictionary, such as 4x4_50 (default: detected)"
    )
    add_option_arguments(parser, ["jobs", "force"], "run")


def run_command(arguments: Namespace, job: Job, summary: CommandSummary) -> None:
    options = Options().replace_values(**get_option_overrides(arguments))
    output_path = arguments.output or DEFAULT_OUTPUT_PATH
    with open_executor(job, options) as executor:
        input_set = load_inputs(arguments.photos, executor)
        check_output_path(
            output_path, input_paths=input_set.paths, force=options.force, is_derived=not arguments.output
        )
        if not input_set.photos:
            first_excluded = input_set.excluded_photos[0]
            raise PanoweaveError(f"No photo can be used. {first_excluded.photo}: {first_excluded.reason}.")
        result, excluded_photos = calibrate_from_photos(input_set.photos, executor, arguments.board, arguments.aruco)
    with write_atomically(output_path, force=options.force) as temporary_path:
        temporary_path.write_bytes(serialize_lens(result.lens))

    lens, excluded_photos = result.lens, input_set.excluded_photos + excluded_photos
    fov_degrees = np.degrees(compute_angle_between(*lens.unproject_points(lens.sample_grid(3)[1, ::2])))
    lens_record = json.loads(serialize_lens(lens))
    summary.json_fields |= {
        "output": str(output_path),
        "lens": {key: lens_record.get(key) for key in _LENS_JSON_KEYS},
        "reprojection_error": result.rms_error,
        "photos": [input_set.photos[index].name for index in result.view_errors],
    }
    summary.record_excluded_photos(excluded_photos)
    summary.lines.append(
        f"{output_path}: focal length {lens.focal:.1f} px, {fov_degrees:.1f}° across, "
        f"from {len(result.view_errors)} photos; reprojection error {result.rms_error:.2f} px."
    )
    summary.add_exclusion_lines(excluded_photos)
    if result.coverage < _MIN_COVERAGE:
        summary.lines.append("No board was near the image corners, so the calibration is less accurate there.")


def _parse_board_size(text: str) -> Size:
    match = re.fullmatch(r"(\d{1,3})\s*[x×X]\s*(\d{1,3})", text)
    if not match or min(int(match[1]), int(match[2])) < 3:
        raise ArgumentTypeError(f"expected inner corners as COLUMNSxROWS, each at least 3, such as 8x6, not {text!r}")
    return int(match[1]), int(match[2])
