"""The only files that the client may read: those in the served directory and those that were uploaded."""

import asyncio
import filecmp
import os
import re
import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PureWindowsPath

from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.inputs.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_input_files, is_video
from panoweave.inputs.loading import InputSet, NoPhotosError, load_inputs
from panoweave.model.photo import ExcludedPhoto, normalize_name
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import translate_write_errors

MAX_UPLOAD_COUNT = 5000
MAX_FILE_BYTES = 2 * 10**9
MAX_TOTAL_UPLOAD_BYTES = 64 * 10**9
PROJECT_SUFFIXES, ARCHIVE_SUFFIX = (".json", ".pto"), ".zip"
_STORED_SUFFIXES = {*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, *PROJECT_SUFFIXES}
ACCEPTED_SUFFIXES = sorted({*_STORED_SUFFIXES, ARCHIVE_SUFFIX})
MAX_PATH_DEPTH, MAX_NAME_BYTES = 16, 240

# Characters and names that some operating systems interpret as a drive, a separator or a device.
_NON_PORTABLE_PATTERN = re.compile(
    r'[\x00-\x1f<>:"\\|?*]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.IGNORECASE
)


class LimitExceededError(PanoweaveError):
    """An upload or request exceeds a size or count limit."""


class FileStore:
    """The served and uploaded files. Each has a unique name relative to its root directory.

    `served_path` is a directory, or a project whose directory is searched only for the files that it names.
    """

    def __init__(self, served_path: Path | None, upload_directory: Path, temp_directory: Path) -> None:
        self.served_path = served_path
        self.uploaded_paths = sorted(path for path in upload_directory.rglob("*") if path.is_file())
        self._upload_directory, self._temp_directory = upload_directory, temp_directory
        self._served_projects = [served_path] if served_path and served_path.is_file() else []
        served_directories = [path.parent for path in self._served_projects] or filter(None, [served_path])
        self._roots = [upload_directory, *served_directories]
        self._uploaded_bytes = sum(path.stat().st_size for path in self.uploaded_paths)
        self._paths_by_name: dict[str, dict[Path, None]] = {}  # ordered sets, by normalized file name
        self._lock = threading.Lock()
        self._index_paths(self.uploaded_paths)

    @property
    def project_paths(self) -> list[Path]:
        return self._served_projects + [path for path in self.uploaded_paths if path.suffix.lower() in PROJECT_SUFFIXES]

    def load_input_set(self, is_removed: Callable[[Path], bool], executor: Executor) -> InputSet:
        """Load all files except the removed ones. Each file that gives no photo is listed with the reason."""
        directories = [self._upload_directory] if self._served_projects else self._roots
        inputs = [*directories, *filter(is_video, self.uploaded_paths)]
        paths = find_input_files(inputs, [])
        external_paths = [path for path in paths if not self.find_root(path.resolve())]
        ignored_paths = {*external_paths, *filter(is_removed, paths)}
        self._index_paths([path for path in paths if path not in external_paths])
        try:
            input_set = load_inputs(inputs, executor, ignored_paths)
        except NoPhotosError:
            input_set = InputSet([], [], [])
        reasons = dict.fromkeys(external_paths, "it is a link to a file outside the directory")
        found_paths, used_paths = set(paths), ignored_paths.union(input_set.paths)
        for path in [*paths, *(path for path in self.uploaded_paths if path.suffix.lower() in IMAGE_SUFFIXES)]:
            if path not in used_paths:
                is_output = path in found_paths
                reasons[path] = "it is an earlier output of panoweave" if is_output else "it is a thumbnail or hidden"
        skipped = [ExcludedPhoto(str(path), reason) for path, reason in reasons.items() if not is_removed(path)]
        return replace(input_set, excluded_photos=input_set.excluded_photos + skipped)

    def locate_file(self, directory: Path, name: str) -> Path:
        """Return the file that a project in `directory` calls `name`, or else the only known file of that name."""
        windows_path = PureWindowsPath(name)
        for relative_path in (name, windows_path.as_posix(), windows_path.name):
            with suppress(OSError, ValueError):
                path = Path(os.path.normpath(directory / relative_path))
                if self.find_root(path) and self.find_root(path.resolve()) and path.is_file():
                    return path.parent.resolve() / path.name
        if len(matches := self._find_by_name(windows_path.name)) == 1:
            return matches[0]
        raise PanoweaveError(
            f"It needs {windows_path.name[:80]}, which is not among the served or dropped files. Drop that file too."
        )

    def find_root(self, path: Path) -> Path | None:
        return next((root for root in self._roots if path.is_relative_to(root)), None)

    def get_relative_path(self, path: Path) -> Path:
        return path.relative_to(self.find_root(path) or path.parent)

    def strip_roots(self, text: str) -> str:
        """Return `text` with absolute paths made relative to their root directory."""
        for root in self._roots:
            text = text.replace(f"{root}{os.sep}", "")
        return text

    async def receive_upload(self, name: str, size: int, chunks: AsyncIterable[bytes]) -> list[Path]:
        """Store the upload `name` and return the paths of its content, which may have been stored before.

        `size` is the declared content length, which the HTTP server enforces.
        """
        relative_path = _parse_upload_path(name)
        if relative_path.suffix.lower() not in ACCEPTED_SUFFIXES:
            raise PanoweaveError(f"{name} is not a photo, a video or a project.")
        self._check_upload_limits(name, size)
        with self._create_temp_file(relative_path) as temp_path:
            with temp_path.open("wb") as file:
                async for chunk in chunks:
                    file.write(chunk)
            if relative_path.suffix.lower() == ARCHIVE_SUFFIX:
                return await asyncio.to_thread(self._extract_archive, temp_path, relative_path)
            return [await asyncio.to_thread(self._store_file, temp_path, relative_path)]

    def delete_uploads(self, is_selected: Callable[[Path], bool]) -> None:
        with self._lock, translate_write_errors(self._upload_directory):
            for path in list(filter(is_selected, self.uploaded_paths)):
                with suppress(FileNotFoundError):
                    self._uploaded_bytes -= path.stat().st_size
                    path.unlink()
                self.uploaded_paths.remove(path)
            for directory, _, _ in os.walk(self._upload_directory, topdown=False):
                if Path(directory) != self._upload_directory and not any(Path(directory).iterdir()):
                    Path(directory).rmdir()

    def _extract_archive(self, archive_path: Path, relative_path: Path) -> list[Path]:
        """Store the photos and projects of an archive under its stem. Entries only ever become regular files."""
        paths, directory = [], _parse_upload_path(relative_path.with_suffix("").as_posix())
        try:
            with zipfile.ZipFile(archive_path) as archive:
                entries = {
                    directory / _parse_upload_path(entry.filename): entry
                    for entry in archive.infolist()
                    if Path(entry.filename).suffix.lower() in _STORED_SUFFIXES
                    and not (entry.is_dir() or entry.filename.startswith("__MACOSX/"))
                }
                self._check_upload_limits(relative_path.name, *(entry.file_size for entry in entries.values()))
                for entry_path, entry in entries.items():
                    with self._create_temp_file(entry_path) as temp_path:
                        with archive.open(entry) as source, temp_path.open("wb") as file:
                            shutil.copyfileobj(source, file)
                        paths.append(self._store_file(temp_path, entry_path))
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise PanoweaveError(f"{relative_path} cannot be unpacked: {error}.") from None
        if not paths:
            raise PanoweaveError(f"{relative_path} contains no photo or project.")
        return paths

    @contextmanager
    def _create_temp_file(self, relative_path: Path) -> Iterator[Path]:
        with translate_write_errors(relative_path), tempfile.TemporaryDirectory(dir=self._temp_directory) as directory:
            (temp_path := Path(directory, "upload")).touch(0o600)
            yield temp_path

    def _store_file(self, temp_path: Path, relative_path: Path) -> Path:
        """Move `temp_path` to an unused path, numbered on a name collision, unless the same file is already known."""
        with self._lock:
            for number in count(1):
                name = relative_path if number == 1 else relative_path.with_stem(f"{relative_path.stem} ({number})")
                for path in self._find_by_name(name.name):
                    if filecmp.cmp(temp_path, path, shallow=False):
                        return path
                if not any(os.path.lexists(root / name) for root in self._roots):
                    break
            self._check_upload_limits(str(relative_path), size := temp_path.stat().st_size)
            for parent in reversed(name.parents):
                (self._upload_directory / parent).mkdir(0o700, exist_ok=True)
            self.uploaded_paths.append(path := temp_path.rename(self._upload_directory / name))
            self._uploaded_bytes += size
            self._index_paths([path])
            return path

    def _index_paths(self, paths: list[Path]) -> None:
        for path in paths:
            self._paths_by_name.setdefault(normalize_name(path.name), {})[path] = None

    def _find_by_name(self, name: str) -> list[Path]:
        paths = list(self._paths_by_name.get(normalize_name(name), ()))
        return [path for path in paths if path.is_file() and self.find_root(path.resolve())]

    def _check_upload_limits(self, name: str, *sizes: int) -> None:
        file_count, byte_count = len(self.uploaded_paths) + len(sizes), self._uploaded_bytes + sum(sizes)
        if max(sizes, default=0) > MAX_FILE_BYTES:
            message = f"{name} exceeds the limit of {MAX_FILE_BYTES / 1e9:g} GB per file"
        elif file_count > MAX_UPLOAD_COUNT or byte_count > MAX_TOTAL_UPLOAD_BYTES:
            message = (
                f"Uploads are limited to {MAX_UPLOAD_COUNT:,} files and {MAX_TOTAL_UPLOAD_BYTES / 1e9:g} GB in total"
            )
        else:
            return
        raise LimitExceededError(f"{message}; start `panoweave serve` on the photo directory instead.")


def make_portable_name(name: str) -> str:
    return _NON_PORTABLE_PATTERN.sub("_", name.replace("/", "_"))


def _parse_upload_path(name: str) -> Path:
    parts = name.split("/")
    if {"", ".", ".."}.intersection(parts):
        raise PanoweaveError(f"{name!r} is not a relative file path.")
    if len(parts) > MAX_PATH_DEPTH or max(len(part.encode()) for part in parts) > MAX_NAME_BYTES:
        raise PanoweaveError(
            f"The path {name[:60]}… exceeds {MAX_PATH_DEPTH} levels or {MAX_NAME_BYTES} bytes per name."
        )
    return Path(*map(make_portable_name, parts))
