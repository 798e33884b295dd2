"""Flow matching (Lipman et al. 2023): regression of the velocity of the linear path from noise to image."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from panoweave.generative.device import (
    limit_torch_threads,
    map_torch_tasks,
    sample_noise_like,
    select_device,
    use_torch_seed,
)
from panoweave.generative.unet import UNet
from panoweave.runtime.executor import Executor

SHARD_COUNT = 2  # parallel batches per step; fixed for reproducibility
MUON_RATE_FACTOR = 6.0  # relative to the Adam learning rate
CONDITION_DROPOUT = 0.1  # trains the unconditional flow that guidance needs


class FlowTrainingBatch(NamedTuple):
    images: Tensor
    condition: Tensor | None = None  # a vector per image, such as a one-hot class
    conditioning: Tensor | None = None  # extra input channels
    weights: Tensor | None = None  # per-pixel loss weights


@limit_torch_threads()
def train_flow_model(
    build_model: Callable[[], UNet],
    sample_batch: Callable[[torch.Generator], FlowTrainingBatch],
    step_count: int,
    executor: Executor,
    *,
    learning_rate: float = 3e-3,
    seed: int = 0,
) -> UNet:
    """Train the model from `build_model` on batches from `sample_batch`, and return it frozen."""
    with use_torch_seed(seed):
        model = build_model().to(select_device())
    optimizer = _MuonAdamOptimizer(model)
    generators = [torch.Generator().manual_seed(seed * SHARD_COUNT + shard_index) for shard_index in range(SHARD_COUNT)]
    for step in range(step_count):
        shard_gradients = map_torch_tasks(executor, partial(_compute_gradients, model, sample_batch), generators)
        for parameter, *gradients in zip(model.parameters(), *shard_gradients, strict=True):
            parameter.grad = torch.stack(gradients).mean(0).contiguous()
        optimizer.update_parameters(learning_rate * min((step + 1) / 20, 1, 1.5 * (1 - step / step_count)))
        executor.job.report_progress(step + 1, step_count)
    return model.requires_grad_(False).eval()


class _MuonAdamOptimizer:
    """Muon (Jordan et al. 2024) for 3 × 3 convolutions, where it converges faster, and Adam for the rest."""

    def __init__(self, model: UNet) -> None:
        kernels = [parameter for parameter in model.parameters() if parameter.shape[2:] == (3, 3)]
        self.momenta = {kernel: torch.zeros_like(kernel) for kernel in kernels}
        other_parameters = [parameter for parameter in model.parameters() if parameter not in self.momenta]
        self.adam = torch.optim.Adam(other_parameters, fused=True)

    @torch.no_grad()
    def update_parameters(self, learning_rate: float) -> None:
        self.adam.param_groups[0]["lr"] = learning_rate
        self.adam.step()
        for kernel, momentum in self.momenta.items():
            assert kernel.grad is not None
            update = kernel.grad.lerp(momentum.lerp_(kernel.grad, 0.1), 0.9).flatten(1)
            update /= update.norm() + 1e-12
            for _ in range(5):  # Newton–Schulz iteration: drives singular values toward 1
                gram = update @ update.T
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            kernel.sub_(update.view_as(kernel), alpha=MUON_RATE_FACTOR * learning_rate)


def _compute_gradients(
    model: UNet, sample_batch: Callable[[torch.Generator], FlowTrainingBatch], generator: torch.Generator
) -> tuple[Tensor, ...]:
    device = model.time_projection.weight.device
    batch = sample_batch(generator)
    images = batch.images.to(device)
    condition, conditioning, weights = (None if tensor is None else tensor.to(device) for tensor in batch[1:])
    noise = sample_noise_like(images, generator)
    time, dropout_samples = torch.rand(2, len(images), generator=generator).to(device)
    time = time.square()  # oversample early times, which determine the structure
    if condition is not None:
        condition = condition * (dropout_samples > CONDITION_DROPOUT)[:, None]
    velocity = model(torch.lerp(noise, images, time[:, None, None, None]), time, condition, conditioning)
    errors = (velocity - (images - noise)).square().mean(1, keepdim=True)
    loss = errors.mean() if weights is None else (errors * weights).sum() / weights.sum().clamp(min=1)
    return torch.autograd.grad(loss, list(model.parameters()))
