"""Prints the package's log records to stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from panoweave.cli.summary import escape_control_characters


class _EscapingFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_control_characters(f"{record.name.removeprefix('panoweave.')}: {record.message}")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record: the progress bar replaces it in order to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(f"{self.format(record)}\n")


@contextmanager
def display_log_records(is_verbose: bool) -> Iterator[None]:
    """Print warnings and errors, and with `is_verbose` also DEBUG records, while the context is open."""
    package_logger, handler = logging.getLogger("panoweave"), _StderrHandler()
    handler.setFormatter(_EscapingFormatter())
    with ExitStack() as stack:
        stack.callback(package_logger.setLevel, package_logger.level)
        stack.callback(package_logger.removeHandler, handler)
        package_logger.setLevel(logging.DEBUG if is_verbose else logging.WARNING)
        package_logger.addHandler(handler)
        yield
