"""A least-recently-used cache of decoded and derived pixels, with a byte budget. No result depends on its contents."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, cast

from msgspec import Struct, field

from panoweave.record import Record

DEFAULT_BUDGET = 1 << 30
SCAN_FRACTION = 0.15  # of the available bytes, for transient entries during a scan that does not fit
OWNER_OVERHEAD_BYTES = 60_000  # a photo's features, matches and seam mask, which are stored outside the cache
MIN_ENTRY_COUNT = 4

_ACTIVE_CACHE = ContextVar["PixelCache"]("pixel_cache")


class SupportsNbytes(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=SupportsNbytes)


class CacheOwner(Record, eq=False):
    """Base class of the objects whose identity keys cache entries. Cluster workers preserve that identity."""


class CacheKey(NamedTuple, Generic[Value]):
    """Identifies one of an owner's entries, and declares its type."""

    name: str
    parameters: Hashable = ()
    transient: bool = False  # needed by registration only, so `limit_transient_entries` applies


_EntryId: TypeAlias = tuple[int, CacheKey[Any]]  # id(owner), key


class _CacheEntry(Struct):
    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    nbytes: int = 0


class PixelCache:
    """Entries are evicted in least-recently-used order, and when their owner is garbage-collected."""

    def __init__(self, budget: int = DEFAULT_BUDGET) -> None:
        self.budget = budget
        self.used_bytes = 0
        # Held while a full-resolution photo is decoded and reduced or stored. It is not reentrant.
        self.decode_limiter: AbstractContextManager[object] = nullcontext()
        self.eviction_count = 0  # of entries removed to stay within `budget`
        self._entries: OrderedDict[_EntryId, _CacheEntry] = OrderedDict()
        self._transient_ids: OrderedDict[_EntryId, None] = OrderedDict()
        self._transient_bytes, self._transient_fraction = 0, 1.0
        self._scanned_bytes = 0.0
        self._keys_by_owner: dict[int, set[CacheKey[Any]]] = {}
        self._lock = threading.RLock()
        self._reserved_bytes, self._reservation_changed = 0, threading.Condition(self._lock)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty cache with the same budget."""
        return PixelCache, (self.budget,)

    @property
    def available_bytes(self) -> int:
        return max(self.budget // 4, self.budget - OWNER_OVERHEAD_BYTES * len(self._keys_by_owner))

    @property
    def committed_bytes(self) -> float:
        """`used_bytes`, plus the transient entries that the current scan has yet to create."""
        return self.used_bytes + max(0, self._scanned_bytes - self._transient_bytes)

    def bind_to_thread(self) -> None:
        """Make `get_pixel_cache` return this cache for the lifetime of the calling worker thread."""
        _ACTIVE_CACHE.set(self)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make `get_pixel_cache` return this cache within the block."""
        token = _ACTIVE_CACHE.set(self)
        try:
            yield
        finally:
            _ACTIVE_CACHE.reset(token)

    def get_or_create(self, owner: object, key: CacheKey[Value], create_value: Callable[[], Value]) -> Value:
        """Return the cached value. Concurrent callers of a missing entry wait for one call of `create_value`."""
        entry_id = (id(owner), key)
        with self._lock:
            if entry_id not in self._entries:
                self._entries[entry_id] = _CacheEntry()
                if id(owner) not in self._keys_by_owner:
                    self._keys_by_owner[id(owner)] = set()
                    weakref.finalize(owner, _remove_owner, weakref.ref(self), id(owner))
                self._keys_by_owner[id(owner)].add(key)
            self._entries.move_to_end(entry_id)
            if key.transient:
                self._transient_ids[entry_id] = self._transient_ids.pop(entry_id, None)
            entry = self._entries[entry_id]
        with entry.lock:
            if entry.value is None:
                entry.value = create_value()
                self._admit_entry(entry_id, entry)
            return cast(Value, entry.value)

    def remove_entry(self, owner: object, key: CacheKey[Any]) -> None:
        self._remove_entry((id(owner), key))

    def remove_owner(self, owner_id: int) -> None:
        with self._lock:
            for key in list(self._keys_by_owner[owner_id]):
                self._remove_entry((owner_id, key))
            del self._keys_by_owner[owner_id]

    @contextmanager
    def limit_transient_entries(self, scanned_bytes: float) -> Iterator[None]:
        """Keep few transient entries while `scanned_bytes` are read in sequence, unless they all fit.

        A sequential scan that exceeds a least-recently-used cache has no hits, so more entries only use more memory.
        """
        self._transient_fraction = 1.0 if scanned_bytes < self.available_bytes else SCAN_FRACTION
        self._scanned_bytes = scanned_bytes
        try:
            yield
        finally:
            with self._lock:
                for entry_id in list(self._transient_ids) if self._transient_fraction < 1 else ():
                    self._remove_entry(entry_id)
                self._transient_fraction, self._scanned_bytes = 1.0, 0.0

    @contextmanager
    def reserve_bytes(self, byte_count: int) -> Iterator[None]:
        """Lend part of the budget to a block that does not use the cache. Wait while other blocks have too much."""
        with self._reservation_changed:
            self._reservation_changed.wait_for(
                lambda: not self._reserved_bytes or self._reserved_bytes + byte_count <= self.available_bytes
            )
            self._reserved_bytes += byte_count
            self.evict_excess_entries()
        try:
            yield
        finally:
            with self._reservation_changed:
                self._reserved_bytes -= byte_count
                self._reservation_changed.notify_all()

    def evict_excess_entries(self) -> None:
        with self._lock:
            while (
                self.used_bytes + self._reserved_bytes > self.available_bytes and len(self._entries) > MIN_ENTRY_COUNT
            ):
                self._evict_entry(next(iter(self._entries)))

    def _admit_entry(self, entry_id: _EntryId, entry: _CacheEntry) -> None:
        with self._lock:
            if self._entries.get(entry_id) is entry:
                entry.nbytes = entry.value.nbytes
                self.used_bytes += entry.nbytes
                self._transient_bytes += entry.nbytes * (entry_id in self._transient_ids)
            max_transient_bytes = self._transient_fraction * self.available_bytes
            while self._transient_bytes > max_transient_bytes and len(self._transient_ids) > MIN_ENTRY_COUNT:
                self._evict_entry(next(iter(self._transient_ids)))
            self.evict_excess_entries()

    def _evict_entry(self, entry_id: _EntryId) -> None:
        self.eviction_count += 1
        self._remove_entry(entry_id)

    def _remove_entry(self, entry_id: _EntryId) -> None:
        with self._lock:
            if entry := self._entries.pop(entry_id, None):
                self.used_bytes -= entry.nbytes
                if entry_id in self._transient_ids:
                    del self._transient_ids[entry_id]
                    self._transient_bytes -= entry.nbytes
                self._keys_by_owner[entry_id[0]].discard(entry_id[1])


def get_pixel_cache() -> PixelCache:
    """Return the cache of the executor that runs the calling code. Raises `LookupError` outside an executor."""
    return _ACTIVE_CACHE.get()


def _remove_owner(cache_reference: weakref.ref[PixelCache], owner_id: int) -> None:
    """The reference is weak, so that an owner does not keep a discarded cache alive."""
    if cache := cache_reference():
        cache.remove_owner(owner_id)
