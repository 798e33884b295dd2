"""Panorama stitching from unordered photos. The main entry points are `stitch` and `align`."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from panoweave.errors import CancelledError, PanoweaveError, PanoweaveWarning, UsageError

if TYPE_CHECKING:
    from panoweave.api import AlignmentResult, align, rectify, stitch
    from panoweave.panorama import Panorama
    from panoweave.runtime.job import Job

__version__ = "0.2.0"
__all__ = [
    "AlignmentResult",
    "CancelledError",
    "Job",
    "Panorama",
    "PanoweaveError",
    "PanoweaveWarning",
    "UsageError",
    "align",
    "rectify",
    "stitch",
]

# Imported lazily, so that the CLI can configure NumPy before NumPy is imported.
_LAZY_EXPORT_MODULES = {
    "AlignmentResult": "api",
    "Job": "runtime.job",
    "Panorama": "panorama",
    "align": "api",
    "rectify": "api",
    "stitch": "api",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
