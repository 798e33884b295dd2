"""Output path validation, overwrite protection and atomic replacement of tile directories."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from panoweave.errors import PanoweaveError
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.inputs.decoders.registry import read_header
from panoweave.runtime.files import (
    make_temporary_path,
    raise_if_created,
    translate_write_errors,
    write_directory_atomically,
)

_COMPOUND_SUFFIXES = (".ome.tif", ".ome.tiff", ".ome.btf", ".ome.zarr", ".cube.json")
_TILE_DIRECTORY_SUFFIXES = (".dzi", ".cube.json", ".html", ".htm")
_DIRECTORY_MARKER = f".{SOFTWARE_NAME}"
# Headers that panoweave writes: projects, viewer settings and Zarr attributes; reports; Deep Zoom; PSD, OpenEXR and
# Radiance files; Hugin and Fiji files.
_SIGNATURE_PATTERN = rf"""(?x) \s*\{{\s*"(format|generator)":\s*"{SOFTWARE_NAME}
    | [\s\S]*<meta\ name="generator"\ content="{SOFTWARE_NAME}
    | <\?xml.*\s*<!--\ {SOFTWARE_NAME}
    | (8BPS|v/1\x01|\#\?RADIANCE)[\s\S]*{SOFTWARE_NAME}
    | (\#.*\n)*\#.*\b(?i:written\ by)\ {SOFTWARE_NAME}"""


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, including both parts of a compound suffix such as .ome.tif."""
    return next((suffix for suffix in _COMPOUND_SUFFIXES if path.name.lower().endswith(suffix)), path.suffix.lower())


def add_path_number(path: Path, number: int) -> Path:
    """Return the path of result `number`: `path` for 1, else e.g. panorama-2.jpg or slide-2.ome.tif."""
    return path if number == 1 else append_to_stem(path, str(number))


def append_to_stem(path: Path, text: str) -> Path:
    """Insert a hyphen and `text` before the suffix. A directory without a name, such as `.`, gets a subdirectory."""
    if path.name in ("", ".."):
        return path / text
    stem_length = len(path.name) - len(get_suffix(path))
    return path.with_name(f"{path.name[:stem_length]}-{text}{path.name[stem_length:]}")


def get_tile_directory(path: Path) -> Path:
    return path.with_name(f"{path.stem}_files")


def check_output_path(
    path: Path, *, input_paths: Iterable[Path], force: bool, is_derived: bool, skip_tile_directory: bool = False
) -> None:
    """Raise `PanoweaveError` unless `path` and its tile directory, if any, may be written.

    `is_derived` means that panoweave, not the user, chose the name.
    """
    input_paths = list(filter(os.path.exists, input_paths))
    with translate_write_errors(path):
        if not path.parent.is_dir():
            raise PanoweaveError(f"Cannot write {path}: the directory {path.parent} does not exist.")
        if path.suffix.lower() == ".zarr" and os.path.lexists(path):
            check_directory_replaceable(path, input_paths, force)
        elif path.exists() or path.is_symlink():
            _check_file_replaceable(path, input_paths, force, is_derived)
        has_tile_directory = get_suffix(path) in _TILE_DIRECTORY_SUFFIXES and get_tile_directory(path).exists()
        if has_tile_directory and not skip_tile_directory:
            check_directory_replaceable(get_tile_directory(path), input_paths, force)
        probe_path = make_temporary_path(path)
        try:
            probe_path.touch(exist_ok=False)
        finally:  # also after an interrupt
            probe_path.unlink(missing_ok=True)


def check_output_directory(directory: Path) -> None:
    """Raise `PanoweaveError` unless `directory` is a directory or can be created."""
    with translate_write_errors(directory):
        if not directory.exists():
            check_output_path(directory, input_paths=(), force=False, is_derived=False)
        elif not directory.is_dir():
            raise PanoweaveError(f"Cannot write into {directory}: it is not a directory.")


@contextmanager
def write_marked_directory(path: Path, force: bool = True) -> Iterator[Path]:
    """Like `write_directory_atomically`, but mark the directory, and replace only one that has the mark."""
    with write_directory_atomically(path, force=force) as directory:
        (directory / _DIRECTORY_MARKER).touch()
        yield directory
        if path.exists() and any(path.iterdir()):
            check_directory_replaceable(path, [], force)


@contextmanager
def write_tile_directory(path: Path, force: bool) -> Iterator[Path]:
    """Yield an empty directory, which becomes the tile directory of `path` only if the block succeeds."""
    with write_marked_directory(get_tile_directory(path), force) as directory:
        yield directory
        if not force:
            raise_if_created(path)


def is_panoweave_output(path: Path) -> bool:
    if path.is_dir():  # Zarr readers warn about unknown files, so there the attributes serve as the marker
        attributes_path = path / ".zattrs"
        return (path / _DIRECTORY_MARKER).exists() or (
            attributes_path.is_file() and is_panoweave_output(attributes_path)
        )
    with path.open("rb") as file:
        if re.match(_SIGNATURE_PATTERN.encode(), file.read(512)):
            return True
    try:
        return read_header(path).is_panoweave_output
    except DecodeError:
        return False


def _check_file_replaceable(path: Path, input_paths: list[Path], force: bool, is_derived: bool) -> None:
    if path.exists() and not path.is_file():
        raise PanoweaveError(f"Cannot write {path}: it is {'a directory' if path.is_dir() else 'not a regular file'}.")
    if path.exists() and any(path.samefile(input_path) for input_path in input_paths):
        raise PanoweaveError(f"{path} is one of the inputs and cannot be replaced. Use another output path.")
    if not force:
        raise PanoweaveError(f"{path} exists already. Use --force to replace it, or use another output path.")
    if is_derived and not (path.exists() and is_panoweave_output(path)):
        raise PanoweaveError(f"{path} exists and panoweave did not write it. Move it, or use another output path.")


def check_directory_replaceable(directory: Path, input_paths: list[Path], force: bool) -> None:
    """Raise `PanoweaveError` unless the existing `directory` may be deleted."""
    if directory.is_symlink() or not directory.is_dir() or not is_panoweave_output(directory):
        raise PanoweaveError(f"{directory} exists and panoweave did not write it. Move it, or use another output path.")
    if any(input_path.resolve().is_relative_to(directory.resolve()) for input_path in input_paths):
        raise PanoweaveError(f"{directory} contains an input file and cannot be replaced. Use another output path.")
    if not force:
        raise PanoweaveError(f"{directory} exists already. Use --force to replace it, or use another output path.")
