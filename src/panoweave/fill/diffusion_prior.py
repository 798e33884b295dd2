"""A low-resolution inpainting prior from a pretrained diffusion model."""

from functools import lru_cache

import numpy as np
import torch
from torch.nn import functional

from panoweave.fill.coarse_image import CoarseImage
from panoweave.generative.device import limit_torch_threads, select_device
from panoweave.generative.flows import create_windowed_flow
from panoweave.generative.pretrained import Pretrained
from panoweave.generative.sampling import noised, sample
from panoweave.geometry.types import Array
from panoweave.imaging.filters import fill_push_pull, resize_multichannel
from panoweave.runtime.executor import Executor

WINDOW_COUNT = 4  # approximate area of the prior, in model windows
MAX_SIDE_WINDOW_COUNT = 12  # longer sides are downscaled to this many windows
SAMPLING_STEP_COUNT = 20
START_TIME = 0.25  # weight of the smooth fill, which anchors the sample
PROMPTED_START_TIME = 0.08  # more noise gives a prompt more influence

_load_cached_model = lru_cache(maxsize=1)(Pretrained)  # loaded for option validation and for each image


class DiffusionPrior:
    def __init__(self, name: str, prompt: str | None) -> None:
        self._model = _load_cached_model(name, prompt)

    def __call__(self, coarse_image: CoarseImage, executor: Executor) -> Array:
        model, colors = self._model, coarse_image.colors[coarse_image.valid_mask]
        min_value, value_range = colors.min(), np.ptp(colors) + 1e-6
        scale = (WINDOW_COUNT / coarse_image.coverage.size) ** 0.5
        width, height = (
            round(np.clip(length * scale, 1, MAX_SIDE_WINDOW_COUNT) * model.window_size) * model.downscale_factor
            for length in coarse_image.size
        )
        smooth = resize_multichannel(fill_push_pull(coarse_image.colors, coarse_image.valid_mask), (width, height))
        hole_mask = resize_multichannel(coarse_image.coverage, (width, height)) < 0.99

        generator = torch.Generator().manual_seed(0)
        start_time = PROMPTED_START_TIME if model.has_prompt else START_TIME
        with limit_torch_threads(), torch.no_grad():
            image = torch.from_numpy((smooth - min_value) / value_range * 2 - 1).permute(2, 0, 1).expand(1, 3, -1, -1)
            image, hole_tensor = image.to(select_device()), torch.from_numpy(hole_mask)[None, None].to(select_device())
            latents, conditioning = model.encode(image), model.build_conditioning(image, hole_tensor)
            target_mask = functional.max_pool2d(hole_tensor.float(), model.downscale_factor) > 0
            flow = create_windowed_flow(
                lambda window: model.flow(conditioning[window]), model.window_size, target_mask, executor
            )
            latents = sample(
                flow,
                noised(latents, start_time, generator),
                SAMPLING_STEP_COUNT,
                start=start_time,
                known=(latents, ~target_mask),
                limit=model.clamp_limit,
                renewal=1.0,
                generator=generator,
                progress=executor.job.report_progress,
            )
            decoded = model.decode(latents)[0].clamp(-1, 1).permute(1, 2, 0).cpu().numpy()
        if smooth.shape[2] == 1:
            decoded = decoded.mean(2, keepdims=True)
        prior: Array = (decoded + 1) / 2 * value_range + min_value
        return prior
