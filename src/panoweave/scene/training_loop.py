"""The training loop, with periodic evaluation on held-out photos."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from panoweave.runtime.executor import Executor
from panoweave.scene.field.model import RadianceModel
from panoweave.scene.field.rays import RayDataset
from panoweave.scene.field.trainer import compute_psnr

_VALIDATION_BATCH_COUNT = 24


class PsnrSample(NamedTuple):
    """One point of the PSNR history."""

    step: int
    seconds: float  # training time, summed over all runs
    psnr: float  # mean over the held-out views, on a fixed pixel subset

    def to_record(self) -> dict[str, float]:
        """Return the values by their released names: the columns of `psnr.csv` and the keys of `--json`."""
        return {"step": self.step, "seconds": self.seconds, "psnr": self.psnr}


def run_training_loop(
    model: RadianceModel,
    held_out_datasets: Sequence[RayDataset],
    previous_seconds: float,
    max_seconds: float,
    max_steps: int | None,
    executor: Executor,
) -> Iterator[PsnrSample]:
    """Train for `max_seconds` or `max_steps`, yielding the PSNR periodically and after the last step.

    `previous_seconds` is the training time of earlier runs.
    """
    trainer, start_time, start_step = model.trainer, time.perf_counter(), model.trainer.step
    ray_count = max(_VALIDATION_BATCH_COUNT * model.batch_size // len(held_out_datasets), 256)
    generator, device = torch.Generator().manual_seed(0), torch.device("cpu")
    validation_batches = [dataset.sample_rays(ray_count, generator, device) for dataset in held_out_datasets]
    progress = 0.0 if max_seconds and max_steps != 0 else 1.0
    while progress < 1:
        executor.job.report_progress(int(100 * progress), 100)
        trainer.run_step(executor)
        elapsed = time.perf_counter() - start_time
        progress = max(elapsed / max_seconds, (trainer.step - start_step) / (max_steps or math.inf))
        if progress >= 1 or trainer.step % (25 if trainer.step < 250 else 250) == 0:
            view_psnrs = [
                compute_psnr(model.render_rays(origins, rays, executor)[0], colors)
                for origins, rays, colors in validation_batches
            ]
            mean_psnr = sum(view_psnrs) / len(view_psnrs)
            yield PsnrSample(trainer.step, round(previous_seconds + elapsed, 2), round(mean_psnr, 3))
