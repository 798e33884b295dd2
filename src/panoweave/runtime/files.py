"""Text file input and atomic file output."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from panoweave.errors import PanoweaveError

MAX_TEXT_FILE_BYTES = 200_000_000
MAX_TEMPORARY_PREFIX_LENGTH = 50  # keeps temporary names within the file system's limit


def read_text_file(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_FILE_BYTES:
            raise PanoweaveError(
                f"{path} is larger than {MAX_TEXT_FILE_BYTES // 10**6} MB; it cannot be the file meant."
            )
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise PanoweaveError(f"{path} cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise PanoweaveError(f"{path} is not UTF-8 text; save it again as UTF-8.") from None


@contextmanager
def write_atomically(path: Path, *, force: bool = True) -> Iterator[Path]:
    """Yield a temporary file, which becomes `path` only if the block succeeds.

    With `force`, it replaces an existing file and takes its mode. Otherwise a file at `path` raises an error.
    """
    with translate_write_errors(path), _create_temporary_entry(path, is_directory=False) as temporary_path:
        yield temporary_path
        if force:
            with suppress(OSError):
                shutil.copymode(path, temporary_path)
            temporary_path.replace(path)
            return
        try:
            path.hardlink_to(temporary_path)  # unlike a rename, it fails if `path` exists
        except OSError:  # or the file system has no hard links, like exFAT
            raise_if_created(path)
            temporary_path.rename(path)


@contextmanager
def write_directory_atomically(path: Path, *, force: bool) -> Iterator[Path]:
    """Like `write_atomically`, for a directory. With `force`, all previous content of `path` is deleted."""
    with translate_write_errors(path), _create_temporary_entry(path, is_directory=True) as staging_directory:
        (new_directory := staging_directory / "new").mkdir()
        yield new_directory
        if not force:
            raise_if_created(path)
        elif path.exists():
            shutil.copymode(path, new_directory)
            path.rename(staging_directory / "previous")
        new_directory.rename(path)


def make_temporary_path(path: Path) -> Path:
    """Return a hidden sibling of `path`, so that input discovery skips the partial files of a killed run."""
    return path.with_name(f"{_get_temporary_prefix(path)}{os.urandom(4).hex()}.part")


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Re-raise `OSError` and `UnicodeEncodeError` as a `PanoweaveError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise PanoweaveError(f"Cannot write {path}: {(error.strerror or str(error)).lower()}.") from error
    except UnicodeEncodeError as error:
        name = error.object if len(error.object) < 300 else "a photo's path"
        raise PanoweaveError(f"Cannot write {path}: {name} is not valid Unicode; rename it.") from None


def raise_if_created(path: Path) -> None:
    """Raise `PanoweaveError` if `path`, which did not exist when it was checked, exists now."""
    if os.path.lexists(path):
        raise PanoweaveError(
            f"Another program created {path} during this run, and it was not replaced. Use --force to replace it, "
            "or use another output path."
        )


def _get_temporary_prefix(path: Path) -> str:
    return f".{path.name[:MAX_TEMPORARY_PREFIX_LENGTH]}."


@contextmanager
def _create_temporary_entry(path: Path, is_directory: bool) -> Iterator[Path]:
    """Yield a new, locked file or directory next to `path`, after removing those that killed runs left."""
    name_pattern = re.compile(re.escape(_get_temporary_prefix(path)) + r"[0-9a-f]{8}\.part")
    with suppress(OSError):
        for stale_path in [entry for entry in path.parent.iterdir() if name_pattern.fullmatch(entry.name)]:
            with _lock_entry(stale_path) as is_abandoned:
                if is_abandoned:
                    _remove_entry(stale_path)
    temporary_path = make_temporary_path(path)
    try:
        if is_directory:
            temporary_path.mkdir(0o700)
        else:  # the new content of a private file is private from the start
            temporary_path.touch(path.stat().st_mode & 0o666 | 0o600 if path.exists() else 0o666, exist_ok=False)
        with _lock_entry(temporary_path):
            yield temporary_path
    finally:
        _remove_entry(temporary_path)


@contextmanager
def _lock_entry(path: Path) -> Iterator[bool]:
    """Hold an advisory lock on `path`, which ends with the process. Yield False if it may be in use."""
    if sys.platform == "win32":  # Windows does not delete an open file, which makes a lock unnecessary for files
        yield path.is_file()
    else:
        import fcntl

        with ExitStack() as stack:
            is_locked = False
            with suppress(OSError):
                stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_locked = True
            yield is_locked


def _remove_entry(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
