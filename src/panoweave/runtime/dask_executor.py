"""Runs tasks on Dask distributed. Workers read the photos from a file system that they share with the client."""

import io
import logging
import pickle
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import distributed
from cachetools import LRUCache
from distributed.client import ClosedClientError

from panoweave.errors import PanoweaveError
from panoweave.runtime.cache import CacheOwner, PixelCache
from panoweave.runtime.native_threads import NATIVE_THREAD_LIMITER

logger = logging.getLogger(__name__)

VERSION = metadata.version("panoweave")
MAX_BATCH_SIZE = 48  # tasks sent together: adjacent tiles share photos, which one worker then decodes once
CONNECT_TIMEOUT = 5  # seconds to wait for the scheduler
WORKER_TIMEOUT = 15  # seconds to wait while the cluster has no worker
MAX_WORKER_OWNER_COUNT = 4096  # photos and layers that a worker keeps


@contextmanager
def connect_to_cluster(address: str, worker_count: int, cache_budget: int) -> Iterator["DaskExecutor"]:
    """Connect to the scheduler at `address`; `local` starts workers on loopback, with temporary TLS keys."""
    with ExitStack() as stack:
        stack.enter_context(distributed.utils.silence_logging_cmgr(logging.CRITICAL))  # it logs tracebacks
        scheduler: Any = address
        if address == "local":
            scheduler = stack.enter_context(
                distributed.LocalCluster(
                    n_workers=worker_count,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    dashboard_address=None,
                    security=True,
                    silence_logs=logging.CRITICAL,
                )
            )
            cache_budget //= worker_count
        try:
            client = stack.enter_context(distributed.Client(scheduler, timeout=CONNECT_TIMEOUT, set_as_default=False))
        except (OSError, ValueError) as error:
            raise PanoweaveError(f"There is no Dask scheduler at {address} ({error}).") from None
        _count_worker_threads(client)
        yield DaskExecutor(client, cache_budget)


class DaskExecutor:
    def __init__(self, client: Any, cache_budget: int) -> None:
        self._client, self._cache_budget = client, cache_budget
        self._serialized_owners = weakref.WeakKeyDictionary[object, tuple[str, bytes]]()

    def stream_tasks(
        self, task: Callable[..., Any], arguments: Sequence[tuple[Any, ...]], raise_if_cancelled: Callable[[], None]
    ) -> Iterator[Any]:
        """Yield the results in task order. `raise_if_cancelled` is polled while waiting."""
        thread_count = _count_worker_threads(self._client)
        batch_size = max(1, min(MAX_BATCH_SIZE, len(arguments) // (2 * thread_count)))
        start_indices, pending = deque(range(0, len(arguments), batch_size)), deque[Any]()
        while start_indices or pending:
            while start_indices and len(pending) < 2 * thread_count:
                start_index = start_indices.popleft()
                batch = self._serialize_value((task, arguments[start_index : start_index + batch_size]))
                with _translate_cluster_errors():
                    pending.append(self._client.submit(_run_batch, batch, VERSION, self._cache_budget, pure=False))
            yield from _wait_for_batch(self._client, pending.popleft(), raise_if_cancelled)

    def _serialize_value(self, root: object) -> bytes:
        """Pickle `root`. Each `CacheOwner` gets a token, by which a worker restores the same object in every batch."""

        def reduce_value(value: object) -> Any:
            if isinstance(value, Path):
                return Path, (str(value.absolute()),)
            if value is root or not isinstance(value, CacheOwner):
                return NotImplemented
            if value not in self._serialized_owners:
                self._serialized_owners[value] = uuid.uuid4().hex, self._serialize_value(value)
            return _restore_owner, self._serialized_owners[value]

        class OwnerPickler(pickle.Pickler):
            def reducer_override(self, value: object) -> Any:
                return reduce_value(value)

        OwnerPickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(root)
        return buffer.getvalue()


@contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    try:
        yield
    except (distributed.KilledWorker, distributed.CancelledError, ClosedClientError, OSError) as error:
        detail = str(error).strip().partition("\n")[0]
        raise PanoweaveError(f"The cluster could not finish a task ({detail}).") from None


def _count_worker_threads(client: Any) -> int:
    """Return the thread count of the cluster. If it has no worker, log a warning and wait for one."""
    with _translate_cluster_errors():
        if client.status != "running":
            raise ConnectionError("the connection to the scheduler was lost")
        if thread_count := sum(client.nthreads().values()):
            return int(thread_count)
        address = client.scheduler.address
        logger.warning("The Dask scheduler at %s has no worker. Waiting up to %g s for one.", address, WORKER_TIMEOUT)
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT)
        except TimeoutError:
            raise PanoweaveError(
                f"The Dask scheduler at {address} has no worker. Start one with `dask worker`."
            ) from None
        return max(1, int(sum(client.nthreads().values())))


def _wait_for_batch(client: Any, future: Any, raise_if_cancelled: Callable[[], None]) -> list[Any]:
    with _translate_cluster_errors():
        while True:
            with suppress(TimeoutError):
                results: list[Any] | PanoweaveError = future.result(timeout=0.5)
                break
            raise_if_cancelled()
            _count_worker_threads(client)
    if isinstance(results, PanoweaveError):
        raise results
    return results


class _WorkerState:
    """The pixel cache of one Dask worker, and the owners of its entries."""

    def __init__(self) -> None:
        self.cache = PixelCache()
        self.owners = LRUCache[str, object](MAX_WORKER_OWNER_COUNT)
        self.lock = threading.RLock()


def _get_worker_state() -> _WorkerState:
    state: _WorkerState = vars(distributed.get_worker()).setdefault("panoweave_state", _WorkerState())
    return state


def _restore_owner(token: str, serialized_owner: bytes) -> object:
    state = _get_worker_state()
    with state.lock:
        if token not in state.owners:
            state.owners[token] = pickle.loads(serialized_owner)
        return state.owners[token]


def _run_batch(batch: bytes, client_version: str, cache_budget: int) -> list[Any] | PanoweaveError:
    """Run tasks on a worker. A `PanoweaveError` is returned, because Dask logs a raised one with its traceback."""
    if client_version != VERSION:
        return PanoweaveError(f"A worker has panoweave {VERSION}, but the client has {client_version}.")
    cache = _get_worker_state().cache
    cache.budget = cache_budget
    task, arguments = pickle.loads(batch)
    try:
        with NATIVE_THREAD_LIMITER.limit_threads(), cache.activate():
            return [task(*values) for values in arguments]
    except PanoweaveError as error:
        return error
