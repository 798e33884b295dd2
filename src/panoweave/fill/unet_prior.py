"""A low-resolution inpainting prior from a UNet trained on masked patches of the panorama itself."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from panoweave.fill.coarse_image import CoarseImage
from panoweave.generative.device import limit_torch_threads, map_torch_tasks, sample_noise_like, select_device
from panoweave.generative.sampling import sample
from panoweave.generative.training import FlowTrainingBatch, train_flow_model
from panoweave.generative.unet import UNet
from panoweave.geometry.types import Array
from panoweave.imaging.filters import blur_multichannel, fill_push_pull
from panoweave.runtime.executor import Executor

PRIOR_PIXEL_COUNT = 12_000  # valid pixels in the training image
LAYER_WIDTHS = (24, 32, 48)
TRAINING_PATCH_SIZE = 32  # in pixels
BATCH_SIZE = 16
TRAINING_STEP_COUNT = 1000
SAMPLING_STEP_COUNT = 12
SAMPLE_COUNT = 8  # averaged into a mean prediction; PatchMatch adds variation
MAX_RESIDUAL = 3.0  # in units of local contrast; limits outliers in the loss


class UNetPrior:
    """A UNet that predicts the residual of a smooth fill, such as the continuation of horizons and walls.

    It is trained on the first coarse image and reused for the reprojections of the same panorama.
    """

    def __init__(self) -> None:
        self._model: UNet | None = None

    @limit_torch_threads()
    def __call__(self, coarse_image: CoarseImage, executor: Executor) -> Array:
        if self._model is None:
            colors = coarse_image.colors[coarse_image.valid_mask]
            self._mean, self._std = colors.mean(0), float(colors.std()) + 1e-6
            self._scale = min(1.0, (PRIOR_PIXEL_COUNT / len(colors)) ** 0.5)
        width, height = (max(1, round(length * self._scale)) for length in coarse_image.size)
        downsampled = coarse_image.resize_cells((width, height))
        image, valid_mask = (downsampled.colors - self._mean) / self._std, downsampled.valid_mask
        smooth, contrast, conditioning = _compute_conditioning(image, valid_mask)
        if self._model is None:
            build_model = partial(UNet, image.shape[2], hints=conditioning.shape[2], widths=LAYER_WIDTHS)
            sample_batch = partial(_sample_training_batch, image, valid_mask, np.argwhere(valid_mask))
            self._model = train_flow_model(build_model, sample_batch, TRAINING_STEP_COUNT, executor)
        residual = _predict_mean_residual(self._model, conditioning, image.shape[2], executor)
        prior: Array = (smooth + residual * contrast) * self._std + self._mean
        return prior


def _predict_mean_residual(model: UNet, conditioning: Array, channel_count: int, executor: Executor) -> Array:
    """Return the mean of `SAMPLE_COUNT` sampled residuals, which are constrained to zero at valid pixels."""
    conditioning_tensor = _stack_to_tensor([conditioning]).to(select_device())
    zeros, valid_mask = torch.zeros_like(conditioning_tensor[:, :channel_count]), conditioning_tensor[:, -1:] > 0
    generator = torch.Generator().manual_seed(0)
    noises = [sample_noise_like(zeros, generator) for _ in range(SAMPLE_COUNT // 2)]
    noises += [-noise for noise in noises]  # antithetic pairs reduce the variance of the mean
    flow = partial(model, hints=conditioning_tensor)
    sample_residual = partial(sample, flow, steps=SAMPLING_STEP_COUNT, known=(zeros, valid_mask))
    return torch.cat(map_torch_tasks(executor, sample_residual, noises)).mean(0).permute(1, 2, 0).cpu().numpy()


def _compute_conditioning(image: Array, valid_mask: Array) -> tuple[Array, Array, Array]:
    """Return a smooth fill, the local contrast and the conditioning channels, the last being `valid_mask`.

    Residuals are normalized by the contrast, so errors are equally visible in smooth and textured regions.
    """
    smooth = fill_push_pull(image, valid_mask)
    detail = smooth - blur_multichannel(smooth, 2.5)
    variance = blur_multichannel(fill_push_pull((detail**2).mean(2, keepdims=True), valid_mask), 2.0)
    contrast = 1.5 * np.sqrt(variance) + 0.01
    return smooth, contrast, np.dstack([smooth, detail / contrast, np.log(4 * contrast) / 2, valid_mask])


def _sample_training_batch(
    image: Array, valid_mask: Array, valid_positions: Array, generator: torch.Generator
) -> FlowTrainingBatch:
    rng = np.random.default_rng(int(torch.randint(1 << 62, (), generator=generator)))
    size = np.minimum(valid_mask.shape, TRAINING_PATCH_SIZE)
    residuals, conditionings, weights = [], [], []
    for center in rng.choice(valid_positions, BATCH_SIZE):
        top, left = np.clip(center - size // 2, 0, valid_mask.shape - size)
        window, flip = np.s_[top : top + size[0], left : left + size[1]], np.s_[:, :: rng.choice([-1, 1])]
        # Augment exposure and color to prevent overfitting to the small image.
        patch = image[window][flip] * np.float32(rng.uniform(0.7, 1.3))
        patch += 0.2 * rng.standard_normal(image.shape[2:], np.float32)
        patch_mask = valid_mask[window][flip]
        visible_mask = patch_mask & ~_generate_hole_mask(patch_mask.shape, rng)
        smooth, contrast, conditioning = _compute_conditioning(patch, visible_mask)
        target_mask = (patch_mask & ~visible_mask)[..., None]
        residuals.append(((patch - smooth) / contrast).clip(-MAX_RESIDUAL, MAX_RESIDUAL) * target_mask)
        conditionings.append(conditioning)
        weights.append(target_mask)
    return FlowTrainingBatch(
        _stack_to_tensor(residuals), conditioning=_stack_to_tensor(conditionings), weights=_stack_to_tensor(weights)
    )


def _generate_hole_mask(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return a random mask: an ellipse, or a half-plane with a sinusoidal boundary."""
    y, x = np.ix_(*(np.linspace(-1, 1, length) for length in shape))
    if rng.random() < 0.4:
        (center_y, center_x), (radius_y, radius_x) = rng.uniform(-0.4, 0.4, 2), rng.uniform(0.25, 0.8, 2)
        mask: Array = np.hypot((y - center_y) / radius_y, (x - center_x) / radius_x) < 1
    else:
        angle = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.2)
        normal, tangent = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
        mask = normal > rng.uniform(-0.3, 0.5) + 0.15 * np.sin(rng.uniform(0, 4) * tangent + rng.uniform(0, 7))
    return mask


def _stack_to_tensor(images: list[Array]) -> Tensor:
    return torch.from_numpy(np.stack(images).astype(np.float32)).permute(0, 3, 1, 2)
