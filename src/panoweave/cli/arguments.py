"""The command protocol and the flags generated from `Options`."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path
from typing import Any, Protocol, get_args

from panoweave.cli.summary import CommandSummary
from panoweave.options import Options, get_option_choices, get_option_metadata
from panoweave.pipeline.output_paths import OutputKind, OutputPaths
from panoweave.runtime.job import Job

DEFAULT_OUTPUT_PATH = Path("panorama.jpg")


class Command(Protocol):
    """A command module. Its docstring is its help text. Every command accepts --json and --verbose."""

    def configure_parser(self, parser: ArgumentParser) -> None: ...

    def run_command(self, arguments: Namespace, job: Job, summary: CommandSummary) -> None:
        """Run the command. Raise `PanoweaveError` if no output can be produced."""


def add_option_arguments(parser: ArgumentParser, names: list[str], title: str = "settings") -> None:
    group = parser.add_argument_group(title)
    for name in names:
        flag, metadata, default = f"--{name.replace('_', '-')}", get_option_metadata(name), getattr(Options(), name)
        if default is False:
            group.add_argument(flag, action="store_true", default=SUPPRESS, help=metadata["description"])
        else:
            default_suffix = f" (default: {default})" if default else ""
            group.add_argument(
                flag,
                action="append" if default == () else "store",
                default=SUPPRESS,
                metavar=metadata["metavar"] or "|".join(get_option_choices(name)),
                help=metadata["description"] + default_suffix,
            )


def get_option_overrides(arguments: Namespace) -> dict[str, Any]:
    """Return the options given on the command line, as keyword arguments for the library."""
    return {name: value for name, value in vars(arguments).items() if name in Options.__struct_fields__}


def add_output_arguments(parser: ArgumentParser, output_help: str = "image") -> None:
    parser.add_argument("-o", "--output", metavar="OUT", help=f"{output_help} (default: {DEFAULT_OUTPUT_PATH})")
    parser.add_argument("--project", type=Path, metavar="FILE", help="save the project: .json, .pto or Fiji's .txt")
    parser.add_argument("--layers", type=Path, metavar="DIRECTORY", help="also write each warped photo")
    add_report_argument(parser)


def add_report_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write an HTML quality report")


def get_output_paths(arguments: Namespace) -> OutputPaths:
    paths = {kind: Path(path) for kind in get_args(OutputKind) if (path := getattr(arguments, kind))}
    derived_kinds: frozenset[OutputKind] = frozenset(() if arguments.output else ["output"])
    return OutputPaths({"output": DEFAULT_OUTPUT_PATH, **paths}, derived_kinds, needs_metrics=arguments.json)
