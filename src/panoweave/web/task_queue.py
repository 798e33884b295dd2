"""Background execution of jobs, so that they outlive the request and the page that started them."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from panoweave.errors import CancelledError, PanoweaveError
from panoweave.options import Options
from panoweave.runtime.cache import PixelCache
from panoweave.runtime.context import open_executor
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import Job

logger = logging.getLogger(__name__)


class SerialTaskQueue:
    """A FIFO queue that runs one job at a time. `on_change` is called, from any thread, on each state change."""

    def __init__(self, options: Options, cache: PixelCache, on_change: Callable[[], None]) -> None:
        self.progress: dict[str, Any] | None = None
        self.error_message: str | None = None  # of the last job; None if it did not fail
        self._options, self._cache, self._on_change = options, cache, on_change
        self._thread_pool = ThreadPoolExecutor(1)
        self._jobs: set[Job] = set()

    def submit_task(self, label: str, task: Callable[[Executor], None]) -> Future[str | None]:
        """Queue `task` and return a future of its error message, which is None unless it fails."""
        logger.debug("task queued: label=%s pending_count=%d", label, len(self._jobs))
        job = Job(partial(self._report_progress, label))
        self._jobs.add(job)
        return self._thread_pool.submit(self._run_task, job, task)

    def cancel_all(self) -> None:
        """Cancel the running job and all pending jobs."""
        for job in list(self._jobs):
            job.cancel()

    def close(self) -> None:
        self.cancel_all()
        self._thread_pool.shutdown()

    def _run_task(self, job: Job, task: Callable[[Executor], None]) -> str | None:
        self.error_message = None
        try:
            with open_executor(job, self._options, self._cache) as executor:
                job.report_progress()
                task(executor)
        except CancelledError:
            pass
        except PanoweaveError as error:
            self.error_message = str(error)
        except MemoryError:
            self.error_message = "Out of memory. Reduce “Width” or “Scale” in the export dialog."
        except Exception as error:
            logger.exception("A job failed.")
            self.error_message = f"Internal error: {error!r}. Edits are kept; see the terminal for details."
        self._jobs.remove(job)
        self.progress = None
        self._on_change()
        return self.error_message

    def _report_progress(self, label: str, stage: str, done: int, total: int) -> None:
        progress = {"label": label, "stage": stage, "done": done, "total": total}
        if progress != self.progress:
            self.progress = progress
            self._on_change()
