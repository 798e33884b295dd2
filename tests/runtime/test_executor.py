"""Tests of task execution, and of the isolation between jobs."""

import ast
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import panoweave
from panoweave import simulation as sim
from panoweave.runtime.cache import get_pixel_cache
from panoweave.runtime.context import CACHE_FRACTION
from panoweave.runtime.executor import is_remote_task
from panoweave.runtime.spill import SpillFile
from support.panoramas import LENS, render_captures

SOURCE_DIRECTORY = Path(panoweave.__file__).parent


def test_concurrent_jobs_keep_their_own_cache_budgets():
    images = render_captures(sim.simulate_captures(sim.generate_row_angles(3), LENS))
    barrier = threading.Barrier(2, timeout=60)

    def collect_budgets(memory):
        budgets = []

        def record_budget(stage, done, total):
            if not budgets:
                barrier.wait()  # both jobs have set their budgets
            budgets.append(get_pixel_cache().budget)

        panoweave.stitch(images, memory=memory, job=panoweave.Job(record_budget))
        return set(budgets)

    with ThreadPoolExecutor(2) as thread_pool:
        small, large = thread_pool.map(collect_budgets, ["256M", "8G"])
    assert (small, large) == ({int(CACHE_FRACTION * 2**28)}, {int(CACHE_FRACTION * 2**33)})


def test_tasks_use_the_cache_of_their_executor(executor):
    assert executor.map_tasks(get_pixel_cache, [()] * 4) == [executor.cache] * 4


def test_piped_results_keep_item_order(executor):
    assert list(executor.pipe_tasks(str, iter(range(50)))) == [str(number) for number in range(50)]


def test_cancellation_does_not_wait_for_uninterruptible_task(executor):
    release = threading.Event()
    executor.job.cancel()
    with pytest.raises(panoweave.CancelledError):
        executor.run_cancellable_task(release.wait)
    release.set()


@pytest.mark.parametrize("package", ["matching", "alignment", "registration", "composite"])
def test_mapped_tasks_of_compute_stages_are_marked_remote(package):
    tasks = []
    for path in (SOURCE_DIRECTORY / package).rglob("*.py"):
        module = import_module(".".join(path.relative_to(SOURCE_DIRECTORY.parent).with_suffix("").parts))
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("map_tasks", "stream_tasks"):
                tasks.append(getattr(module, ast.unparse(node.args[0]), None))
    assert any(tasks)
    assert [task.__name__ for task in tasks if task and not is_remote_task(task)] == []


@pytest.mark.parametrize("memory_bytes", [0, 1 << 20])
def test_spill_file_returns_written_arrays(tmp_path, memory_bytes):
    arrays = [np.arange(60, dtype=dtype).reshape(5, 4, 3) for dtype in (np.uint8, np.float32)]
    spill_file = SpillFile(tmp_path, memory_bytes)
    for array, spilled in zip(arrays, [spill_file.write_array(array) for array in arrays], strict=True):
        assert np.array_equal(spill_file.read_rows(spilled, slice(2, 9)), array[2:])
        assert np.array_equal(spill_file.map_array(spilled), array)
    assert list(tmp_path.iterdir()) == []
