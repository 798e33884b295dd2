"""Progress bar, displayed only when stderr is a terminal."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

from panoweave.runtime.job import ProgressCallback

if TYPE_CHECKING:
    from rich import progress as rich

DISPLAY_DELAY_SECONDS = 0.25  # importing rich would dominate a shorter job


@contextmanager
def display_progress() -> Iterator[ProgressCallback | None]:
    """Yield a progress callback, or None if stderr is not a terminal."""
    start_time, exit_stack = time.monotonic(), ExitStack()

    @cache
    def get_progress_bar() -> "tuple[rich.Progress, rich.TaskID]":
        from rich import progress as rich
        from rich.console import Console

        label_column = rich.TextColumn("{task.description:<10}", markup=False)
        columns = label_column, rich.BarColumn(), rich.TaskProgressColumn()
        progress_bar = rich.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        return exit_stack.enter_context(progress_bar), progress_bar.add_task("")

    def update_progress(stage: str, done: int, total: int) -> None:
        if time.monotonic() - start_time > DISPLAY_DELAY_SECONDS:
            progress_bar, task_id = get_progress_bar()
            progress_bar.update(task_id, description=stage.capitalize(), completed=done, total=total or 1)

    with exit_stack:
        yield update_progress if sys.stderr.isatty() else None
