"""On-disk store of rendered tiles next to the output, from which an interrupted run resumes."""

import errno
import hashlib
import importlib.metadata
import logging
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from panoweave.errors import PanoweaveError
from panoweave.geometry.box import Box
from panoweave.inputs.decoders.registry import compute_fingerprint
from panoweave.model.tiled_image import TiledImage
from panoweave.output.settings import EncoderSettings

logger = logging.getLogger(__name__)

TILES_PER_COMMIT = 64
MIN_RESUME_TILE_COUNT = 1000  # a cancelled or failed run with fewer tiles deletes its store, unless the disk is full
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# The column `work` holds the resume key.
_SETUP_SQL = """
    PRAGMA page_size = 16384;
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA synchronous = NORMAL;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS tiles (work TEXT, level TEXT, x INT, y INT, data BLOB, UNIQUE (work, level, x, y));
"""


class TileStore:
    """A thread-safe SQLite tile store. Opening it deletes the tiles of any other `resume_key`."""

    def __init__(self, connection: sqlite3.Connection, resume_key: str) -> None:
        self._connection, self._resume_key, self._lock = connection, resume_key, threading.Lock()
        connection.executescript(_SETUP_SQL)
        connection.execute("DELETE FROM tiles WHERE work != ?", [resume_key])
        connection.commit()
        self.tile_count: int = connection.execute("SELECT count(*) FROM tiles").fetchone()[0]
        self.has_committed_tiles = self.tile_count > 0

    def find_missing_tiles(self, level_name: str, boxes: Sequence[Box]) -> list[Box]:
        query = "SELECT x, y FROM tiles WHERE work=? AND level=?"
        with self._lock:
            stored_origins = set(self._connection.execute(query, [self._resume_key, level_name]))
        return [box for box in boxes if box[:2] not in stored_origins]

    def put_tile(self, level_name: str, box: Box, data: bytes) -> None:
        statement = "INSERT INTO tiles VALUES (?, ?, ?, ?, ?)"
        with self._lock:
            self._connection.execute(statement, [self._resume_key, level_name, *box[:2], data])
            self.tile_count += 1
            if self.tile_count % TILES_PER_COMMIT == 0:
                self._connection.commit()
                self.has_committed_tiles = True

    def get_tile(self, level_name: str, box: Box) -> bytes:
        query = "SELECT data FROM tiles WHERE work=? AND level=? AND x=? AND y=?"
        with self._lock:
            data: bytes = self._connection.execute(query, [self._resume_key, level_name, *box[:2]]).fetchone()[0]
        return data

    def close(self) -> None:
        with self._lock, closing(self._connection):
            self._connection.commit()


@contextmanager
def open_tile_store(path: Path, planes: Sequence[TiledImage], settings: EncoderSettings) -> Iterator[TileStore]:
    """Yield the resumable tile store of the output `path`. It is deleted after a successful write."""
    store_path = path.with_name(f".{path.name}.resume")
    resume_key, store, keep_store = _compute_resume_key(planes, settings), None, False
    had_store = os.path.lexists(store_path)
    try:
        connection = sqlite3.connect(store_path, timeout=0, check_same_thread=False)
        with closing(connection), closing(store := TileStore(connection, resume_key)):
            logger.debug("Opened tile store: resume_key=%s tile_count=%d", resume_key, store.tile_count)
            yield store
    except sqlite3.Error as error:
        error_code = error.sqlite_errorcode & 0xFF  # without the extended code
        if error_code == sqlite3.SQLITE_BUSY:
            keep_store = True
            raise PanoweaveError(f"Cannot write {path}: another run is writing it.") from error
        if error_code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            keep_store = store.has_committed_tiles if store else had_store
        remedy = " Free disk space and repeat the command to resume." * keep_store
        raise PanoweaveError(f"Cannot write {path}: {error}.{remedy}") from error
    except BaseException as error:
        is_disk_full = getattr(error.__cause__, "errno", None) in _DISK_FULL_ERRNOS
        keep_store = (
            store is None or store.tile_count >= MIN_RESUME_TILE_COUNT or (is_disk_full and store.has_committed_tiles)
        )
        raise
    finally:
        if not keep_store:
            store_path.unlink(missing_ok=True)
            store_path.with_name(f"{store_path.name}-journal").unlink(missing_ok=True)  # left by a failed write


def _compute_resume_key(planes: Sequence[TiledImage], settings: EncoderSettings) -> str:
    """Return a digest of all inputs that determine the output pixels, including the panoweave version."""
    alignment, nadir = planes[0].alignment, settings.content_options.get("nadir")
    image_paths = alignment.photos[0].decode_settings.field_paths.given_paths + ([Path(str(nadir))] if nadir else [])
    key_parts = (
        importlib.metadata.version("panoweave"),
        settings.content_options,
        [(plane.canvas, plane.dtype, plane.channel_count, plane.is_opaque) for plane in planes],
        [photo.fingerprint for photo in alignment.photos],
        alignment.brackets,
        [compute_fingerprint([path]) for path in image_paths],
    )
    digest = hashlib.sha256(repr(key_parts).encode())
    for camera in alignment.cameras:
        digest.update(camera.unproject_points(camera.lens.sample_grid(9)).tobytes())
    for mask in dict.fromkeys(mask for photo in alignment.photos for mask in photo.masks):
        digest.update(mask.decode_raster(1.0).pixels.tobytes())
    return digest.hexdigest()[:16]
