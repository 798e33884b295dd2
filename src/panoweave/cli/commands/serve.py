"""Serve a local web page to upload photos and to view, edit and export panoramas. Ctrl-C stops the server."""

import threading
import webbrowser
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from panoweave.cli.arguments import add_option_arguments, get_option_overrides
from panoweave.cli.summary import CommandSummary
from panoweave.errors import PanoweaveError, UsageError, format_missing_extra_message
from panoweave.options import Options
from panoweave.runtime.job import Job


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, nargs="?", metavar="PATH", help="photo directory or project; never modified")
    parser.add_argument("--port", type=int, default=0, metavar="N", help="port on 127.0.0.1 (default: any free port)")
    parser.add_argument("--no-open", action="store_true", help="print the URL without opening a browser")
    add_option_arguments(parser, ["jobs", "memory"], "run")


def run_command(arguments: Namespace, job: Job, summary: CommandSummary) -> None:
    if not 0 <= arguments.port < 2**16:
        raise UsageError(f"--port must be from 0 to 65535, not {arguments.port}.")
    if not all(map(find_spec, ("filelock", "platformdirs", "starlette", "uvicorn"))):
        raise PanoweaveError(format_missing_extra_message("`panoweave serve`", "web"))
    from panoweave.web.server import WebServer

    server = WebServer(arguments.path, arguments.port, Options().replace_values(**get_option_overrides(arguments)))
    summary.json_fields["address"] = server.url
    with suppress(KeyboardInterrupt):
        print(server.url, flush=True)
        if not arguments.no_open:  # a text-mode browser would block this thread
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.run()
