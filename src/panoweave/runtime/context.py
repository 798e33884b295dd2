"""Opens an executor with the thread count, memory budget and cluster that the options specify."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Protocol

from msgspec.structs import replace

from panoweave.errors import PanoweaveError, format_missing_extra_message
from panoweave.runtime.cache import PixelCache
from panoweave.runtime.executor import Executor, start_executor
from panoweave.runtime.job import Job

CACHE_FRACTION = 0.4  # of the memory limit; the rest is for the program, pending tiles and the writer's buffers

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt
MAX_RETAINED_BYTES = 64 << 20  # freed memory that glibc may keep for each thread
_LOW_RETAINED_BYTES = 4 << 20

_ACTIVE_EXECUTOR = ContextVar[Executor | None]("executor", default=None)


class ResourceLimits(Protocol):
    """The run options that an executor depends on."""

    @property
    def jobs(self) -> int | None: ...

    @property
    def memory_bytes(self) -> int: ...

    @property
    def cluster(self) -> str | None: ...


@contextmanager
def open_executor(job: Job | None, limits: ResourceLimits, cache: PixelCache | None = None) -> Iterator[Executor]:
    """Yield an executor for `job`. A nested call for the same job reuses its threads, cluster and cache."""
    with ExitStack() as stack:
        executor = _ACTIVE_EXECUTOR.get()
        if not executor or executor.job is not job:
            executor = stack.enter_context(start_executor(limits.jobs, job, cache))
        executor.cache.budget = int(CACHE_FRACTION * limits.memory_bytes)
        if limits.cluster and not executor.remote:
            if not find_spec("distributed"):
                raise PanoweaveError(format_missing_extra_message("--cluster", "dask"))
            from panoweave.runtime.dask_executor import connect_to_cluster

            cluster = connect_to_cluster(limits.cluster, executor.worker_count, executor.cache.budget)
            executor = replace(executor, remote=stack.enter_context(cluster))
        stack.callback(_ACTIVE_EXECUTOR.reset, _ACTIVE_EXECUTOR.set(executor))
        yield executor


@contextmanager
def restrict_executor(
    executor: Executor, worker_count: int, decode_count: int, cache_budget: int, is_tight: bool
) -> Iterator[Executor]:
    """Yield `executor` with at most `worker_count` threads and a cache of `cache_budget` bytes.

    At most `decode_count` of them decode a full-resolution photo at once. If `is_tight`, freed memory is returned to
    the system promptly, at the cost of more page faults.
    """
    with ExitStack() as stack:
        if worker_count < executor.worker_count:
            local_executor = stack.enter_context(start_executor(worker_count, executor.job, executor.cache))
            executor = replace(local_executor, remote=executor.remote)
        stack.callback(setattr, executor.cache, "budget", executor.cache.budget)
        stack.callback(setattr, executor.cache, "decode_limiter", executor.cache.decode_limiter)
        executor.cache.budget, executor.cache.decode_limiter = cache_budget, threading.Semaphore(decode_count)
        executor.cache.evict_excess_entries()
        if is_tight:
            _set_retained_bytes(_LOW_RETAINED_BYTES)
            stack.callback(_set_retained_bytes, MAX_RETAINED_BYTES)
        yield executor


def _set_retained_bytes(byte_count: int) -> None:
    """Limit the freed memory that glibc keeps for each thread. Other C libraries have no such setting."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(_M_TRIM_THRESHOLD, byte_count)
        libc.mallopt(_M_MMAP_THRESHOLD, byte_count // 2)
        libc.malloc_trim(0)
