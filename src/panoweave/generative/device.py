"""Device selection, threading and seeding for PyTorch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

import torch

from panoweave.runtime.executor import Executor

Item = TypeVar("Item")
Result = TypeVar("Result")
StepCallback: TypeAlias = Callable[[int, int], None]  # (completed steps, total steps)


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Limit PyTorch to one thread per task, because its reductions depend on the thread count."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def map_torch_tasks(executor: Executor, task: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `task(item)` for each item, computed on the local threads of `executor`, inside `limit_torch_threads`.

    The tasks are parts of one training or sampling step, so they report no progress and are not canceled.
    """

    def run_single_threaded(item: Item) -> Result:
        if torch.get_num_threads() != 1:  # OpenMP keeps a count per thread, which this query also initializes
            torch.set_num_threads(1)
        return task(item)

    return list(executor.pipe_tasks(run_single_threaded, items))


@contextmanager
def use_torch_seed(seed: int = 0) -> Iterator[None]:
    """Seed the global CPU generator for reproducible weight initialization, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def sample_noise_like(images: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return Gaussian noise like `images`, sampled on the CPU so that seeds are device-independent."""
    return torch.randn(images.shape, generator=generator).to(images)
