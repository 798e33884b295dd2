"""Stitch unordered photos into panoramas."""

import gc
import logging
import os
import signal
import sys
import traceback
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

import panoweave
from panoweave.cli.log import display_log_records
from panoweave.cli.summary import EXIT_FAILURE, EXIT_INTERRUPTED, EXIT_USAGE_ERROR, CommandSummary
from panoweave.errors import InsufficientPhotosError, PanoweaveError, UsageError

if TYPE_CHECKING:
    from panoweave.cli.arguments import Command

logger = logging.getLogger(__name__)

COMMANDS = {
    "stitch": "stitch photos into panoramas",
    "align": "align photos and save the projects, without rendering",
    "render": "render the image of a project",
    "rectify": "correct the perspective of a document or a facade",
    "calibrate": "calibrate a lens from photos of a chessboard or an ArUco board",
    "train": "train the network that selects the matching settings",
    "serve": "view, edit and export panoramas in a browser",
    "scene": "reconstruct a 3D scene from photos taken around an object",
    "demo": "generate sample photos and stitch them",
}


class _UsageErrorParser(ArgumentParser):
    """An argument parser that raises `UsageError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


def run_program() -> NoReturn:
    """Run the console entry point, skipping start-up and shutdown work that a short-lived process does not need."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # panoweave reports these errors itself
    gc.set_threshold(200_000)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    exit_status = main(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(exit_status)


def main(argv: Sequence[str]) -> int:
    """Run the command in `argv`, which excludes the program name, and return the exit status."""
    summary = CommandSummary()
    try:
        _dispatch_command(argv, summary)
    except InsufficientPhotosError as error:
        summary.record_excluded_photos(error.left_out)
        summary.record_failure(str(error), EXIT_FAILURE)
    except PanoweaveError as error:
        summary.record_failure(str(error), EXIT_USAGE_ERROR if isinstance(error, UsageError) else EXIT_FAILURE)
    except OSError as error:
        summary.record_failure(f"Cannot access {error.filename or 'a file'}: {error.strerror or error}.", EXIT_FAILURE)
    except MemoryError:
        summary.record_failure("Out of memory. Reduce --memory or --scale.", EXIT_FAILURE)
    except KeyboardInterrupt:
        summary.record_failure("Interrupted.", EXIT_INTERRUPTED)
    except Exception as error:
        summary.record_failure(_describe_internal_error(error), EXIT_FAILURE)
    try:
        summary.print_report(as_json="--json" in argv)
    except OSError as error:
        with suppress(OSError):
            print(f"panoweave: Cannot write to stdout: {(error.strerror or str(error)).lower()}.", file=sys.stderr)
        return summary.exit_status or EXIT_FAILURE
    return summary.exit_status


def _describe_internal_error(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = f"{frame.filename.rpartition(os.sep)[2]}:{frame.lineno}"
    return f"Internal error at {location}: {error!r}. Repeat the command with --verbose and report its output."


def _dispatch_command(argv: Sequence[str], summary: CommandSummary) -> None:
    from panoweave.cli.progress import display_progress
    from panoweave.runtime.job import Job

    command_name = _build_root_parser().parse_args(argv[:1]).command
    command: Command = import_module(f"{__package__}.commands.{command_name}")
    parser = _UsageErrorParser(f"panoweave {command_name}", description=command.__doc__, allow_abbrev=False)
    command.configure_parser(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("-v", "--verbose", action="store_true", help="log each decision and its values to stderr")
    arguments = parser.parse_intermixed_args(argv[1:])
    with display_log_records(arguments.verbose), display_progress() as progress:
        job = Job(progress)
        try:
            command.run_command(arguments, job, summary)
        except PanoweaveError:
            raise
        except Exception:
            for line in traceback.format_exc().splitlines():
                logger.debug("%s", line)
            raise
        finally:
            summary.json_fields["seconds"] = {stage: round(seconds, 3) for stage, seconds in job.seconds.items()}


def _build_root_parser() -> ArgumentParser:
    """Return a parser of the command name only, so that only the selected command module is imported."""
    epilog = "commands:\n" + "\n".join(f"  {name:<11}{description}" for name, description in COMMANDS.items())
    parser = _UsageErrorParser(
        "panoweave", description=__doc__, epilog=epilog, formatter_class=RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see below; each command has a --help")
    parser.add_argument("--version", action="version", version=f"panoweave {panoweave.__version__}")
    return parser
