"""Flow combinators. Each returns a flow, so they compose freely."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from panoweave.generative.device import map_torch_tasks
from panoweave.generative.sampling import Flow
from panoweave.runtime.executor import Executor


def guided(conditioned: Flow, plain: Flow, strength: float) -> Flow:
    """Return the flow with classifier-free guidance (Ho and Salimans 2022).

    A `strength` above 1 amplifies the difference between `conditioned` and the unconditional `plain`.
    """
    return lambda noisy, time: torch.lerp(plain(noisy, time), conditioned(noisy, time), strength)


def anagram(upright: Flow, upside_down: Flow) -> Flow:
    """Return a flow that follows `upright`, and `upside_down` when rotated by 180° (Geng et al. 2024)."""
    return lambda noisy, time: (upright(noisy, time) + upside_down(noisy.flip(2, 3), time).flip(2, 3)) / 2


def hybrid(far: Flow, near: Flow, sigma: float) -> Flow:
    """Return a flow whose low frequencies follow `far` and whose high frequencies follow `near`."""

    def compute_velocity(noisy: Tensor, time: float) -> Tensor:
        near_velocity = near(noisy, time)
        return near_velocity + blur_images(far(noisy, time) - near_velocity, sigma)

    return compute_velocity


def create_windowed_flow(
    get_window_flow: Callable[[tuple[slice, ...]], Flow], window_size: int, target_mask: Tensor, executor: Executor
) -> Flow:
    """Return a flow over a large image from overlapping square windows (MultiDiffusion, Bar-Tal et al. 2023).

    `get_window_flow` maps the slices of a window to its flow. Windows outside `target_mask` are skipped.
    """
    rows, columns = (_compute_window_slices(length, window_size) for length in target_mask.shape[2:])
    windows = [(slice(None), slice(None), row, column) for row in rows for column in columns]
    windows = [window for window in windows if target_mask[window].any()]
    ramp = 1 - (torch.arange(window_size, device=target_mask.device) * 2 + 1 - window_size).abs() / window_size
    tent_weights = ramp[:, None] * ramp

    def compute_velocity(noisy: Tensor, time: float) -> Tensor:
        velocity_sum, weight_sum = torch.zeros_like(noisy), torch.zeros_like(noisy)
        velocities = map_torch_tasks(executor, lambda window: get_window_flow(window)(noisy[window], time), windows)
        for window, velocity in zip(windows, velocities, strict=True):
            velocity_sum[window] += velocity * tent_weights
            weight_sum[window] += tent_weights
        return velocity_sum / weight_sum.clamp(min=1e-12)

    return compute_velocity


def blur_images(images: Tensor, sigma: float) -> Tensor:
    radius, channel_count = round(3 * sigma), images.shape[1]
    gaussian = torch.softmax(-(torch.arange(-radius, radius + 1).to(images) / sigma).square() / 2, 0)
    kernel = (gaussian[:, None] * gaussian).expand(channel_count, 1, -1, -1)
    return functional.conv2d(functional.pad(images, (radius,) * 4, "replicate"), kernel, groups=channel_count)


def _compute_window_slices(length: int, window_size: int) -> list[slice]:
    """Return evenly spaced slices of `window_size` that cover `length` and overlap by at least 25%."""
    interval_count = -(-(length - window_size) * 4 // (3 * window_size))
    starts = [(length - window_size) * index // max(interval_count, 1) for index in range(interval_count + 1)]
    return [slice(start, start + window_size) for start in starts]
