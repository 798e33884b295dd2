"""All session state, held by the server: the document, its history, the task queues and the recent exports."""

import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.options import Options
from panoweave.runtime.cache import PixelCache
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import translate_write_errors
from panoweave.web.editing.document import Document
from panoweave.web.editing.edits import DetectPanoramas, Edit
from panoweave.web.editing.identifiers import compute_file_id
from panoweave.web.editing.item import PanoramaItem
from panoweave.web.exports import export_items
from panoweave.web.serialization import format_message, serialize_document
from panoweave.web.storage.file_store import FileStore
from panoweave.web.storage.sessions import Session
from panoweave.web.task_queue import SerialTaskQueue

MAX_DOWNLOAD_COUNT = 3  # the most recent exports that stay available
MAX_HISTORY_LENGTH = 200


class HistoryEntry(NamedTuple):
    document: Document
    label: str  # of the edit that produced `document`
    version: int


class Workspace:
    """An editing session. Edits run serially; an export runs concurrently on a snapshot of its items."""

    def __init__(self, served_path: Path | None, options: Options, session: Session) -> None:
        self.cache, self.options, self.session = PixelCache(), options, session
        self.file_store = FileStore(served_path, session.upload_directory, session.temp_directory)
        self.queues = {name: SerialTaskQueue(options, self.cache, self.notify_change) for name in ("edit", "export")}
        self.downloads: dict[str, Path] = {}  # by ID, oldest first
        self.on_change: Callable[[], object] = lambda: None
        self.revision = 0  # incremented on every state change
        self._version_counter, self._revision_lock = count(1), threading.Lock()
        self._has_restored_uploads = bool(self.file_store.uploaded_paths)
        self._undo_stack = deque([HistoryEntry(self._purge_removed_uploads(), "", 0)], MAX_HISTORY_LENGTH)
        self._redo_stack: list[HistoryEntry] = []
        self._draft: HistoryEntry | None = None  # the latest one, whose tiles the client may still request
        self._completion_event = threading.Event()  # clear while `_draft` is displayed
        self._completion_event.set()
        if served_path or self._has_restored_uploads:
            self.submit_edit(DetectPanoramas())

    @property
    def document(self) -> Document:
        return self._undo_stack[-1].document

    @property
    def displayed_entry(self) -> HistoryEntry:
        """The current entry of the history, or the draft of the running edit."""
        return self._undo_stack[-1] if self._completion_event.is_set() else self._draft or self._undo_stack[-1]

    def wait_until_complete(self) -> None:
        """Block while a draft is displayed."""
        self._completion_event.wait()

    def get_item_by_cache_key(self, cache_key: int) -> PanoramaItem:
        """Search the whole history for `cache_key`, because the client may still display an earlier version."""
        for entry in [*filter(None, [self._draft]), *self._redo_stack, *self._undo_stack][::-1]:
            for item in entry.document.items:
                if item.cache_key == cache_key:
                    return item
        raise PanoweaveError(f"The panorama with cache key {cache_key} no longer exists.")

    def submit_edit(self, edit: Edit) -> Future[str | None]:
        def run_task(executor: Executor) -> None:
            document = edit.apply_to(self.document, self.file_store, executor)
            try:
                if document.complete:
                    self._draft = HistoryEntry(document, edit.label, next(self._version_counter))
                    self._completion_event.clear()
                    self.notify_change()
                    document = document.complete(executor)
                executor.job.report_progress()
                self._record_edit(edit, document)
            finally:
                self._completion_event.set()
            self._save_document()

        return self.queues["edit"].submit_task(edit.label, run_task)

    def submit_undo(self) -> Future[str | None]:
        def run_task(executor: Executor) -> None:
            if len(self._undo_stack) > 1:
                self._redo_stack.append(self._undo_stack.pop())
                self._save_document()

        return self.queues["edit"].submit_task("Undoing", run_task)

    def submit_redo(self) -> Future[str | None]:
        def run_task(executor: Executor) -> None:
            if self._redo_stack:
                self._undo_stack.append(self._redo_stack.pop())
                self._save_document()

        return self.queues["edit"].submit_task("Redoing", run_task)

    def submit_discard(self) -> Future[str | None]:
        """Delete the uploads, the edits, their history and the exports, then scan the served path afresh."""

        def run_task(executor: Executor) -> None:
            self.file_store.delete_uploads(lambda path: True)
            self._undo_stack.append(HistoryEntry(Document(self.options), "", next(self._version_counter)))
            while len(self._undo_stack) > 1:  # other threads require a nonempty stack
                self._undo_stack.popleft()
            self._redo_stack.clear()
            self._draft, self._has_restored_uploads = None, False
            self._retain_downloads(0)
            self._save_document()
            if self.file_store.served_path:
                self.submit_edit(DetectPanoramas())

        return self.queues["edit"].submit_task("Deleting", run_task)

    def submit_export(self, item_ids: list[int], format_name: str) -> Future[str | None]:
        """Queue an export. If some items fail, the others are offered for download and the error names the failed."""
        items = list(map(self.document.get_item, dict.fromkeys(item_ids)))

        def run_task(executor: Executor) -> None:
            directory = Path(tempfile.mkdtemp(dir=self.session.temp_directory))
            try:
                path, failures = export_items(items, format_name, self.file_store, directory, executor)
                if path:
                    self.downloads = self.downloads | {directory.name: path}
                    self._retain_downloads(MAX_DOWNLOAD_COUNT)
            finally:
                if directory.name not in self.downloads:
                    shutil.rmtree(directory, ignore_errors=True)
            if failures:
                raise PanoweaveError(" ".join(failures))

        return self.queues["export"].submit_task("Exporting", run_task)

    def get_status(self, client_version: int | None) -> dict[str, Any]:
        """Return the status as a JSON value. The document is omitted if `client_version` is current."""
        revision, downloads = self.revision, list(self.downloads.items())  # other threads change these meanwhile
        undo_stack, redo_entries = list(self._undo_stack), self._redo_stack[-1:]
        (document, _, version), queues = self.displayed_entry, self.queues.items()
        return {
            "revision": revision,
            "version": version,
            "document": None if version == client_version else serialize_document(document, self.file_store),
            "undo": undo_stack[-1].label if len(undo_stack) > 1 else None,
            "redo": redo_entries[0].label if redo_entries else None,
            "uploadCount": len(self.file_store.uploaded_paths),
            "needsDetection": (document.upload_count or 0) != len(self.file_store.uploaded_paths)
            or (document.upload_count is None and bool(self.file_store.served_path)),
            "isRestored": self._has_restored_uploads,
            "notes": [format_message(note, self.file_store) for note in self.session.notes],
            "progress": {name: queue.progress for name, queue in queues},
            "errors": {
                name: queue.error_message and format_message(queue.error_message, self.file_store)
                for name, queue in queues
            },
            "download": {"id": downloads[-1][0], "name": downloads[-1][1].name} if downloads else None,
        }

    def notify_change(self) -> None:
        with self._revision_lock:
            self.revision += 1
        self.on_change()

    def close(self) -> None:
        self.on_change = lambda: None
        for queue in self.queues.values():
            queue.close()

    def _record_edit(self, edit: Edit, document: Document) -> None:
        previous, entry = self._undo_stack[-1], HistoryEntry(document, edit.label, next(self._version_counter))
        if previous.document.upload_count is None:  # a document before its first scan is not an undo target
            self._undo_stack[-1] = entry
        elif isinstance(edit, DetectPanoramas) and document.has_same_content(previous.document):
            self._undo_stack[-1] = entry._replace(label=previous.label)
        else:
            self._undo_stack.append(entry)
            self._redo_stack.clear()

    def _save_document(self) -> None:
        document, document_file = self.document, self.session.document_file
        try:
            if document.definitions or document.has_photo_edits or document.options != self.options:
                document_file.write_document(document)
            else:
                with translate_write_errors(document_file.path):
                    document_file.path.unlink(missing_ok=True)
        except PanoweaveError as error:
            raise PanoweaveError(f"The edit is applied, but a restart would lose it. {error}") from None

    def _purge_removed_uploads(self) -> Document:
        """Delete the uploads that the saved document has removed, now that no undo can restore them."""
        document, upload_ids = self.session.saved_document, set(map(compute_file_id, self.file_store.uploaded_paths))
        self.file_store.delete_uploads(lambda path: compute_file_id(path) in document.removed_ids)
        return replace(document, removed_ids=document.removed_ids - upload_ids)

    def _retain_downloads(self, max_count: int) -> None:
        download_ids = list(self.downloads)
        expired_ids = download_ids[: max(0, len(download_ids) - max_count)]
        self.downloads = {key: path for key, path in self.downloads.items() if key not in expired_ids}
        for download_id in expired_ids:
            shutil.rmtree(self.session.temp_directory / download_id, ignore_errors=True)
