"""Train the policy that selects the matching settings on your own unlabeled photo sets, for use with --tuner."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from panoweave.cli.arguments import add_option_arguments, get_option_overrides
from panoweave.cli.summary import CommandSummary
from panoweave.errors import PanoweaveError, UsageError
from panoweave.options import Options
from panoweave.output.paths import check_output_directory, check_output_path
from panoweave.runtime.context import open_executor
from panoweave.runtime.files import write_atomically
from panoweave.runtime.job import Job
from panoweave.tuner.datasets import load_photo_datasets, sample_scene_datasets, simulate_town_datasets
from panoweave.tuner.outcome_cache import OutcomeCache
from panoweave.tuner.training import train_policy_model

DEFAULT_OUTPUT_PATH = Path("tuner.json")
_ARGUMENT_RANGES = {"count": (20, 1_000_000), "towns": (0, 100), "seed": (0, 2**31)}


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument("sets", nargs="*", type=Path, metavar="SETS", help="photo directories, or their parent")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=f"weights (default: {DEFAULT_OUTPUT_PATH})")
    parser.add_argument(
        "--scene", action="append", default=[], type=Path, metavar="PATH", help="additional equirectangular images"
    )
    parser.add_argument("--towns", type=int, default=4, metavar="N", help="simulated town count (default: 4)")
    parser.add_argument("--count", type=int, default=2000, metavar="N", help="training case count (default: 2000)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="random seed (default: 0)")
    parser.add_argument("--cache", type=Path, metavar="DIRECTORY", help="cache outcomes for later runs")
    add_option_arguments(parser, ["jobs", "force"], "run")


def run_command(arguments: Namespace, job: Job, summary: CommandSummary) -> None:
    options = Options().replace_values(**get_option_overrides(arguments))
    output_path = arguments.output or DEFAULT_OUTPUT_PATH
    for name, (minimum, maximum) in _ARGUMENT_RANGES.items():
        if not minimum <= getattr(arguments, name) <= maximum:
            raise UsageError(f"--{name} must be from {minimum} to {maximum:,}, not {getattr(arguments, name)}.")
    check_output_path(output_path, input_paths=(), force=options.force, is_derived=not arguments.output)
    if arguments.cache:
        check_output_directory(arguments.cache)
    with open_executor(job, options) as executor, TemporaryDirectory() as temporary_directory:
        datasets = [*load_photo_datasets(arguments.sets, executor), *sample_scene_datasets(arguments.scene, executor)]
        if arguments.sets and not any(dataset.photos[0].path for dataset in datasets):
            raise PanoweaveError("No panorama was found in SETS, so they provide no training data.")
        datasets += simulate_town_datasets(arguments.towns, arguments.seed, executor)
        if not datasets:
            raise UsageError("There is nothing to train on; give SETS, --scene, or --towns above 0.")
        outcome_cache = OutcomeCache(arguments.cache or Path(temporary_directory), datasets, arguments.seed)
        policy_model = train_policy_model(datasets, arguments.count, arguments.seed, outcome_cache, executor)
    with write_atomically(output_path, force=options.force) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode(policy_model))
    summary.json_fields |= {"output": str(output_path), "jobs": arguments.count, "sources": len(datasets)}
    summary.lines.append(f"{output_path}: trained on {arguments.count} cases; use it with --tuner {output_path}.")
