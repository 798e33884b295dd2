"""Exceptions and warnings raised by the library."""

import sys
from typing import Any


class PanoweaveError(Exception):
    """Base class of the library's errors. The message states the cause and, if there is one, the remedy."""


class UsageError(PanoweaveError):
    """An option or argument is invalid, regardless of the content of the photos."""


class InsufficientPhotosError(PanoweaveError):
    """Too few usable photos remain. `left_out` holds an `ExcludedPhoto` for each excluded photo."""

    def __init__(self, message: str, left_out: list[Any]) -> None:
        super().__init__(message)
        self.left_out = left_out

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.left_out)


class CancelledError(PanoweaveError):
    """The job was stopped by `Job.cancel`."""


class PanoweaveWarning(UserWarning):
    """An input is missing from the result, or a region of the result is unverified."""


def format_missing_extra_message(feature: str, extra: str) -> str:
    """Return the error message for a `feature` that requires the optional dependency group `extra`.

    The command names the extra's requirements, so it works without panoweave being on a package index.
    """
    from importlib.metadata import requires

    requirements = [
        f'"{specifier.strip()}"'
        for specifier, _, marker in (line.partition(";") for line in requires("panoweave") or ())
        if f"extra == '{extra}'" in marker.replace('"', "'")
    ]
    interpreter = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f"{feature} requires the `{extra}` extra: {interpreter} -m pip install {' '.join(requirements)}"
