"""Runs tasks on a thread pool or a cluster, and returns their results in task order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

import numpy as np
from msgspec import field

from panoweave.record import Record
from panoweave.runtime.cache import PixelCache
from panoweave.runtime.job import Job
from panoweave.runtime.native_threads import NATIVE_THREAD_LIMITER

MAX_BACKGROUND_THREAD_COUNT = 6
IDLE_POLL_SECONDS = 0.004

Item = TypeVar("Item")
Result = TypeVar("Result")
Task = TypeVar("Task", bound=Callable[..., Any])


def remote_task(task: Task) -> Task:
    """Mark a top-level function of picklable values as one that may run on a cluster."""
    vars(task)["is_remote_task"] = True
    return task


def is_remote_task(task: Callable[..., Any]) -> bool:
    return getattr(task, "is_remote_task", False)


class RemoteExecutor(Protocol):
    """A cluster of other machines."""

    def stream_tasks(
        self, task: Callable[..., Any], arguments: Sequence[tuple[Any, ...]], raise_if_cancelled: Callable[[], None]
    ) -> Iterator[Any]: ...


class Executor(Record):
    """The workers and the pixel cache of a running job. Created by `start_executor`."""

    job: Job
    worker_count: int
    cache: PixelCache
    thread_pool: ThreadPoolExecutor
    background_pool: ThreadPoolExecutor
    remote: RemoteExecutor | None = None
    _pending_futures: set[Future[Any]] = field(default_factory=set)
    _awaited_futures: set[Future[Any]] = field(default_factory=set)  # a caller that awaits one uses no core

    def submit_task(self, task: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Start `task` on a local thread."""
        future = self.thread_pool.submit(task, *arguments)
        self._pending_futures.add(future)
        future.add_done_callback(self._pending_futures.discard)
        return future

    @contextmanager
    def run_when_idle(self, task: Callable[[Item], object], items: Iterable[Item]) -> Iterator[None]:
        """Within the block, call `task` on `items` whenever the caller and its tasks leave a core idle.

        Any of the calls may be skipped, and their errors are ignored, so `task` must only fill caches.
        """
        stop_event, remaining_items = threading.Event(), deque(items)

        def run_tasks(max_pending_count: int) -> None:
            while remaining_items and not stop_event.is_set():
                if len(self._pending_futures) > max_pending_count + bool(self._awaited_futures):
                    stop_event.wait(IDLE_POLL_SECONDS)
                    continue
                with suppress(Exception):
                    task(remaining_items.popleft())

        for thread_index in range(0 if self.remote else min(self.worker_count - 1, MAX_BACKGROUND_THREAD_COUNT)):
            self.background_pool.submit(run_tasks, self.worker_count - 2 - thread_index)
        try:
            yield
        finally:
            stop_event.set()

    def map_tasks(self, task: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]) -> list[Result]:
        """Return `task(*values)` for each tuple in `arguments`, and report progress."""
        return list(self.stream_tasks(task, arguments, prefetch_count=16))

    def stream_tasks(
        self, task: Callable[..., Result], arguments: Sequence[tuple[Any, ...]], prefetch_count: int = 4
    ) -> Iterator[Result]:
        """Like `map_tasks`, but lazy: at most `prefetch_count` results per worker are pending."""
        if self.remote and is_remote_task(task):
            results = self.remote.stream_tasks(task, arguments, self.job.raise_if_cancelled)
        else:
            results = self._stream_local_tasks(task, arguments, prefetch_count)
        for completed_count, result in enumerate(results, 1):
            yield result
            self.job.report_progress(completed_count, len(arguments))

    def pipe_tasks(self, task: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `task(item)` in order, on local threads, for `items` that other tasks are still producing."""
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(self.submit_task(task, item))
                while pending and (pending[0].done() or len(pending) > 4 * self.worker_count):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:  # no task may still use a file when a failed writer removes it
            wait([future for future in pending if not future.cancel()])

    def run_cancellable_task(self, task: Callable[[], Result]) -> Result:
        """Run an uninterruptible native call on a daemon thread, which a cancelled job does not wait for."""
        future: Future[Result] = Future()

        def run_task() -> None:
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run_task, daemon=True).start()
        while not wait([future], timeout=0.1).done:
            self.job.report_progress()
        return future.result()

    def _stream_local_tasks(
        self, task: Callable[..., Result], arguments: Sequence[tuple[Any, ...]], prefetch_count: int
    ) -> Iterator[Result]:
        pending: deque[Future[Result]] = deque()
        for index in range(len(arguments)):
            for values in arguments[index + len(pending) : index + prefetch_count * self.worker_count]:
                pending.append(self.submit_task(task, *values))
            yield self._await_result(pending.popleft())

    def _await_result(self, future: Future[Result]) -> Result:
        self._awaited_futures.add(future)
        try:
            return future.result()
        finally:
            self._awaited_futures.discard(future)


@contextmanager
def start_executor(
    worker_count: int | None = None, job: Job | None = None, cache: PixelCache | None = None
) -> Iterator[Executor]:
    """Start `worker_count` threads (default: one per core). They and the caller use `cache` (default: a new one)."""
    # After freeing a block this large, glibc stops returning each tile's temporary arrays to the system.
    np.empty(16 << 20, np.uint8)
    worker_count, cache = worker_count or count_usable_cores(), cache or PixelCache()
    thread_pool, background_pool = (
        ThreadPoolExecutor(worker_count, thread_name_prefix=name, initializer=cache.bind_to_thread)
        for name in ("panoweave", "panoweave-background")
    )
    with NATIVE_THREAD_LIMITER.limit_threads(), cache.activate():
        try:
            yield Executor(job or Job(), worker_count, cache, thread_pool, background_pool)
        finally:
            thread_pool.shutdown(cancel_futures=True)
            background_pool.shutdown(cancel_futures=True)


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
