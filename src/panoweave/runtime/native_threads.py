"""Limits OpenCV and BLAS to one thread while any job runs: BLAS results depend on the thread count."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import cv2
from threadpoolctl import ThreadpoolController


class NativeThreadLimiter:
    """Reference-counts the running jobs, because the libraries' thread counts are process-wide."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._job_count = 0

    @cached_property
    def _controller(self) -> Any:
        return ThreadpoolController()

    @contextmanager
    def limit_threads(self) -> Iterator[None]:
        with self._lock:
            self._job_count += 1
            if self._job_count == 1:
                self._opencv_thread_count, self._blas_limits = cv2.getNumThreads(), self._controller.limit(limits=1)
                cv2.setNumThreads(1)
        try:
            yield
        finally:
            with self._lock:
                self._job_count -= 1
                if self._job_count == 0:
                    cv2.setNumThreads(self._opencv_thread_count)
                    self._blas_limits.restore_original_limits()


NATIVE_THREAD_LIMITER = NativeThreadLimiter()
