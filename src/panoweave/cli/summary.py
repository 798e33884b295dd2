"""Command summary. It has no slow imports, so that Ctrl-C during start-up is also reported."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

if TYPE_CHECKING:
    from panoweave.model.photo import ExcludedPhoto

EXIT_FAILURE, EXIT_USAGE_ERROR, EXIT_PARTIAL_SUCCESS, EXIT_INTERRUPTED = 1, 2, 3, 130
MAX_LISTED_EXCLUDED_COUNT = 20


def escape_control_characters(text: str) -> str:
    """Return `text` with unprintable characters escaped. A file name may contain terminal control sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class CommandSummary(Struct):
    """The result of a command, built incrementally so that a failure still reports completed work."""

    json_fields: dict[str, Any] = field(default_factory=dict)  # printed to stdout with --json
    lines: list[str] = field(default_factory=list)  # printed to stderr
    exit_status: int = 0

    def record_excluded_photos(self, excluded_photos: Sequence["ExcludedPhoto"]) -> None:
        """Set the `left_out` field of --json."""
        self.json_fields["left_out"] = [{"photo": item.photo, "reason": item.reason} for item in excluded_photos]

    def add_exclusion_lines(self, excluded_photos: Sequence["ExcludedPhoto"]) -> None:
        self.lines += [f"Excluded {item.photo}: {item.reason}." for item in excluded_photos[:MAX_LISTED_EXCLUDED_COUNT]]
        if (unlisted_count := len(excluded_photos) - MAX_LISTED_EXCLUDED_COUNT) > 0:
            self.lines.append(f"Excluded {unlisted_count} more photos; --json lists them all.")

    def record_failure(self, message: str, exit_status: int) -> None:
        self.json_fields["error"] = message
        self.lines.append(f"panoweave: {message}")
        self.exit_status = exit_status

    def print_report(self, as_json: bool) -> None:
        for line in self.lines:
            print(escape_control_characters(line), file=sys.stderr)
        if as_json:
            failure_defaults: dict[str, Any] = {"panoramas": [], "left_out": [], "warnings": [], "seconds": {}}
            defaults = failure_defaults if "error" in self.json_fields else {}
            with suppress(BrokenPipeError):  # the reader, such as `head`, closed the pipe
                print(json.dumps(defaults | self.json_fields), flush=True)
