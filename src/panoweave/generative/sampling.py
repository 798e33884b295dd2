"""The sampler shared by all flows."""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor

from panoweave.generative.device import StepCallback, sample_noise_like

Flow: TypeAlias = Callable[[Tensor, float], Tensor]  # (images, time) -> velocity, clean minus noise


def noised(pictures: Tensor, time: float, generator: torch.Generator) -> Tensor:
    """Return `time * pictures + (1 - time) * noise`, with Gaussian noise from `generator`."""
    return torch.lerp(sample_noise_like(pictures, generator), pictures, time)


@torch.no_grad()
def sample(
    flow: Flow,
    noisy: Tensor,
    steps: int,
    *,
    start: float = 0.0,
    known: tuple[Tensor, Tensor] | None = None,
    limit: float | None = None,
    renewal: float = 0.0,
    generator: torch.Generator | None = None,
    progress: StepCallback | None = None,
) -> Tensor:
    """Integrate `flow` from `noisy` at time `start` to clean images, in `steps` equal steps.

    - Pure noise at time 0 generates images; the output of `noised` varies them (SDEdit, Meng et al. 2022).
    - With `steps=1`, the result is the posterior mean of the clean image (one-step denoising).
    - `known` is (images, mask): masked pixels are kept and the rest are inpainted.
    - `limit` clamps the predicted clean images to [-limit, limit].
    - `renewal`, in [0, 1], is the weight of fresh noise at each step. At 0 this is Euler's method (and
      DDIM); higher values let a model not trained on masks become consistent with the known pixels.
    """
    generator = generator or torch.Generator().manual_seed(0)
    times = [start + (1 - start) * step / steps for step in range(steps)] + [1.0]
    for step, (time, next_time) in enumerate(pairwise(times)):
        clean = noisy + (1 - time) * flow(noisy, time)
        if limit:
            clean = clean.clamp(-limit, limit)
        if known:
            clean = torch.where(known[1], known[0], clean)
        noise = (noisy - time * clean) / (1 - time)
        if renewal:
            noise = (1 - renewal**2) ** 0.5 * noise + renewal * sample_noise_like(noise, generator)
        noisy = next_time * clean + (1 - next_time) * noise
        if progress:
            progress(step + 1, steps)
    return noisy
