"""The directories, in the user's data directory, that hold the uploads and the edits of each served path."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from panoweave.errors import PanoweaveError
from panoweave.options import Options
from panoweave.runtime.files import translate_write_errors
from panoweave.web.editing.document import Document
from panoweave.web.editing.identifiers import compute_file_id
from panoweave.web.storage.document_file import DocumentFile

DATA_DIRECTORY_VARIABLE = "PANOWEAVE_DATA_DIR"
_PRIVATE_MODE = 0o700


class Session:
    """One session directory. A server holds its lock, which ends with the process, for as long as it runs."""

    def __init__(self, directory: Path, options: Options) -> None:
        self.directory, self._options = directory, options
        self.upload_directory, self.temp_directory = directory / "uploads", directory / "temp"
        self.document_file = DocumentFile(directory / "document.json", options)
        self.source_file = directory / "source"  # holds the served path; empty if there is none
        self.lock = FileLock(directory.with_suffix(".lock"), blocking=False, thread_local=False)
        self.saved_document = Document(options)  # as it was at the start
        self.notes: list[str] = []

    def list_others(self) -> list[dict[str, Any]]:
        """Describe the other sessions that hold uploads, which occupy disk space until they are deleted."""
        descriptions = []
        for session in self._iterate_others():
            with suppress(OSError):  # another server may be changing it
                if sizes := [path.stat().st_size for path in session.upload_directory.rglob("*") if path.is_file()]:
                    source = session.source_file.read_bytes().decode(errors="replace")
                    descriptions.append(
                        {"id": session.directory.name, "source": source, "fileCount": len(sizes), "bytes": sum(sizes)}
                    )
        return descriptions

    def delete_other(self, session_id: str) -> None:
        for session in self._iterate_others():
            if session.directory.name == session_id:
                try:
                    with session.lock, translate_write_errors(session.directory):
                        shutil.rmtree(session.directory)
                except Timeout:
                    raise PanoweaveError("That work is open in another server. Stop it first.") from None

    def _iterate_others(self) -> Iterator["Session"]:
        for directory in sorted(self.directory.parent.iterdir()):
            if directory.is_dir() and directory != self.directory:
                yield Session(directory, self._options)


@contextmanager
def open_session(served_path: Path | None, options: Options) -> Iterator[Session]:
    """Yield the session of `served_path`, which is resolved. A session with nothing saved leaves no directory."""
    root = Path(os.environ.get(DATA_DIRECTORY_VARIABLE) or platformdirs.user_data_dir("panoweave", False), "web")
    with translate_write_errors(root):
        root.mkdir(_PRIVATE_MODE, parents=True, exist_ok=True)
        root.chmod(_PRIVATE_MODE)
        session = _lock_session(root.resolve(), compute_file_id(served_path) if served_path else "dropped", options)
        shutil.rmtree(session.temp_directory, ignore_errors=True)  # left by a killed server
        for directory in (session.directory, session.upload_directory, session.temp_directory):
            directory.mkdir(_PRIVATE_MODE, exist_ok=True)
        session.source_file.write_bytes(os.fsencode(served_path or ""))
    try:
        yield session
    finally:
        is_empty = not session.document_file.path.exists() and not any(session.upload_directory.glob("*"))
        shutil.rmtree(session.directory if is_empty else session.temp_directory, ignore_errors=True)
        session.lock.release()


def _lock_session(root: Path, key: str, options: Options) -> Session:
    """Return the first session of `key` that is unused and readable. The others are left untouched."""
    notes = []
    for number in count(1):
        session = Session(root / f"{key}-{number}", options)
        try:
            session.lock.acquire()
            session.saved_document = session.document_file.read_document()
            break
        except Timeout:
            notes.append("Another server has the earlier work open, so this page keeps its edits separately.")
        except PanoweaveError as error:
            session.lock.release()
            notes.append(f"The earlier work is left untouched, and is not shown: {error}")
    session.notes = list(dict.fromkeys(notes))
    return session
