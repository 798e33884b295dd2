"""Data-parallel gradient descent whose result is independent of the thread count."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from panoweave.generative.device import map_torch_tasks
from panoweave.runtime.executor import Executor

LossFunction: TypeAlias = Callable[[int, torch.Generator], Tensor]  # (step, generator) -> loss of a random batch

_WARMUP_STEP_COUNT, _HALF_RATE_STEP = 20, 1500
_BATCH_GROWTH_INTERVAL, _MAX_TASK_COUNT = 1500, 8


class FieldTrainer:
    """An Adam trainer whose schedule depends only on `step`, so that resuming does not change the result."""

    def __init__(self, model: nn.Module, loss_function: LossFunction, learning_rate: float) -> None:
        self.model, self.step = model, 0
        self._loss_function, self._learning_rate = loss_function, learning_rate
        self._parameters = list(model.parameters())
        self._optimizer = torch.optim.Adam(self._parameters, betas=(0.9, 0.99), eps=1e-15, fused=True)

    def run_step(self, executor: Executor) -> None:
        """Run one optimization step. The batch size grows with `step` to reduce gradient noise."""
        task_count = min(2 * (1 + self.step // _BATCH_GROWTH_INTERVAL), _MAX_TASK_COUNT)
        first_gradients, *other_gradients = map_torch_tasks(executor, self._compute_gradients, range(task_count))
        for index, parameter in enumerate(self._parameters):
            parameter.grad = first_gradients[index]
            if parameter.grad is not None:
                for gradients in other_gradients:
                    parameter.grad += gradients[index]
                parameter.grad /= task_count
        self.step += 1
        learning_rate = self._learning_rate * min(self.step / _WARMUP_STEP_COUNT, 1) / (1 + self.step / _HALF_RATE_STEP)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        torch.set_flush_denormal(True)  # momentum of unvisited nodes decays to slow denormals
        try:
            self._optimizer.step()
        finally:
            torch.set_flush_denormal(False)

    def get_state(self) -> dict[str, Any]:
        return {"step": self.step, "model": self.model.state_dict(), "adam": self._optimizer.state_dict()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["adam"])
        self.step = state["step"]

    def _compute_gradients(self, task_index: int) -> tuple[Tensor, ...]:
        loss = self._loss_function(self.step, torch.Generator().manual_seed(self.step * _MAX_TASK_COUNT + task_index))
        return torch.autograd.grad(loss, self._parameters, allow_unused=True)


def compute_psnr(predicted: Tensor, expected: Tensor) -> float:
    """Return the PSNR in dB of colors in [0, 1]."""
    return float(-10 * (predicted - expected).square().mean().clamp(min=1e-10).log10())
