"""Portable paths for the files that a project refers to."""

import os
from contextlib import suppress
from pathlib import Path

from panoweave.model.photo import normalize_name


def find_equivalent_path(path: Path) -> Path:
    """Return the one existing path that differs from `path` only in letter case or normal form; otherwise `path`."""
    if os.path.lexists(path) or path.parent == path:
        return path
    with suppress(OSError, ValueError):
        directory, key = find_equivalent_path(path.parent), normalize_name(path.name)
        (path,) = (entry for entry in directory.iterdir() if normalize_name(entry.name) == key)
    return path


def compute_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`. Directory symlinks are resolved, as by `..`; a file symlink is kept."""
    real_path = path.parent.resolve() / path.name
    try:
        return Path(os.path.relpath(real_path, directory.resolve())).as_posix()
    except ValueError:  # on another Windows drive
        return real_path.as_posix()
