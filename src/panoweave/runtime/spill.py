"""Temporary disk storage for arrays that exceed the memory budget."""

import math
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.geometry.types import Array


class SpilledArray(NamedTuple):
    """The location of an array in a `SpillFile`."""

    offset: int  # in bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class SpillFile:
    """A thread-safe anonymous file of arrays. It is deleted when closed or garbage-collected."""

    def __init__(self, directory: Path | None = None, memory_bytes: int = 0) -> None:
        """Create the file in `directory` (default: the system's) once its content exceeds `memory_bytes`."""
        self._directory = directory or Path(tempfile.gettempdir())
        self._lock = threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(max(1, memory_bytes), dir=str(self._directory))  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def write_array(self, array: Array, offset: int | None = None) -> SpilledArray:
        """Write `array` at the byte `offset`; by default, at the end of the file."""
        with self._lock, self._translate_errors():
            offset = self._file.seek(0, 2) if offset is None else self._file.seek(offset)
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        return SpilledArray(offset, array.shape, array.dtype)

    def read_rows(self, spilled: SpilledArray, rows: slice) -> Array:
        """Return a copy of the `rows` of a stored array."""
        start, stop, _ = rows.indices(spilled.shape[0])
        array = np.empty((stop - start, *spilled.shape[1:]), spilled.dtype)
        with self._lock:
            self._file.seek(spilled.offset + start * math.prod(spilled.shape[1:]) * spilled.dtype.itemsize)
            self._file.readinto(array.data)
        return array

    def map_array(self, spilled: SpilledArray) -> Array:
        """Return a read-only memory map. Only accessed rows use memory, and only while the array is referenced."""
        with self._lock, self._translate_errors():
            buffer = mmap(self._file.fileno(), 0, access=ACCESS_READ)
        return np.frombuffer(buffer, spilled.dtype, math.prod(spilled.shape), spilled.offset).reshape(spilled.shape)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PanoweaveError(
                f"Cannot write temporary data to {self._directory}: {(error.strerror or str(error)).lower()}. "
                "Free disk space there, or increase memory."
            ) from error
