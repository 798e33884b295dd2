"""Pretrained diffusion models, adapted to the flow interface of the sampler.

A diffusion model takes a * clean + s * noise with a² + s² = 1. Divided by a + s, this is the flow's
image at time a / (a + s), so the two differ only in scale and time parameterization.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from torch import Tensor

from panoweave.errors import PanoweaveError, UsageError
from panoweave.generative.device import select_device
from panoweave.generative.flows import guided
from panoweave.generative.sampling import Flow

GUIDANCE_SCALE = 7.0


class Pretrained:
    """A UNet-based diffusers pipeline: pixel or latent space, with optional text and inpainting inputs."""

    def __init__(self, name: str, prompt: str | None = None) -> None:
        """Load `name`, a Hugging Face model name or a directory, from safetensors and without custom code."""
        pipeline = _load_pipeline(name)
        self._unet: Any = getattr(pipeline, "unet", None)
        self._vae: Any = getattr(pipeline, "vae", None)
        if not self._is_supported(pipeline):
            raise PanoweaveError(
                f"Model {name} is an unsupported {type(pipeline).__name__}. "
                "Use a UNet pipeline such as DDPM, or Stable Diffusion 1 or 2."
            )
        supports_text = hasattr(pipeline, "encode_prompt")
        if prompt and not supports_text:
            raise UsageError(f"Model {name} has no text encoder. Omit the prompt, or use a text-conditioned model.")
        pipeline.to(select_device())
        self._prompt_embedding: Tensor | None = None
        self._null_embedding: Tensor | None = None
        if supports_text:
            with torch.no_grad(), _suppress_library_logs():
                self._prompt_embedding, self._null_embedding = pipeline.encode_prompt(
                    prompt or "", device=select_device(), num_images_per_prompt=1, do_classifier_free_guidance=True
                )
        self.has_prompt = bool(prompt)
        self._prediction_type = pipeline.scheduler.config.get("prediction_type", "epsilon")
        alphas = pipeline.scheduler.alphas_cumprod.double().numpy()[::-1]
        self._times = alphas**0.5 / (alphas**0.5 + (1 - alphas) ** 0.5)  # ascending, from the last timestep

        self.window_size = int(np.min(pipeline.unet.config.sample_size))  # training resolution, in latent pixels
        # In pixels per latent pixel.
        self.downscale_factor = 2 ** (len(self._vae.config.block_out_channels) - 1) if self._vae else 1
        self.clamp_limit = None if self._vae else 1.0

    def encode(self, images: Tensor) -> Tensor:
        """Convert RGB `images` in [-1, 1] to latents. A pixel-space model returns them unchanged."""
        if not self._vae:
            return images
        latents: Tensor = self._vae.encode(images).latent_dist.mode() * self._vae.config.scaling_factor
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        images: Tensor = self._vae.decode(latents / self._vae.config.scaling_factor).sample if self._vae else latents
        return images

    def build_conditioning(self, images: Tensor, hole_mask: Tensor) -> Tensor:
        """Return the mask and masked latents that an inpainting model takes; zero channels for other models."""
        mask = torch.nn.functional.max_pool2d(hole_mask.to(images), self.downscale_factor)
        if self._vae and self._unet.config.in_channels > self._vae.config.latent_channels:
            return torch.cat([mask, self.encode(images * ~hole_mask)], 1)
        return mask[:, :0]

    def flow(self, hints: Tensor | None = None) -> Flow:
        """Return the model as a flow, guided by the prompt if any. `hints` are extra input channels."""
        unconditional = partial(self._predict_velocity, self._null_embedding, hints)
        if not self.has_prompt:
            return unconditional
        return guided(partial(self._predict_velocity, self._prompt_embedding, hints), unconditional, GUIDANCE_SCALE)

    @torch.no_grad()
    def _predict_velocity(
        self, embedding: Tensor | None, conditioning: Tensor | None, noisy: Tensor, time: float
    ) -> Tensor:
        timestep = len(self._times) - 1 - int(np.abs(self._times - time).argmin())
        clamped = max(time, float(self._times[0]), 1e-4)  # most schedules end before pure noise
        alpha, sigma = clamped / math.hypot(clamped, 1 - clamped), (1 - clamped) / math.hypot(clamped, 1 - clamped)
        scaled = noisy / math.hypot(time, 1 - time)
        text_args = () if embedding is None else (embedding.expand(len(noisy), -1, -1),)
        inputs = scaled if conditioning is None else torch.cat([scaled, conditioning], 1)
        output = self._unet(inputs, timestep, *text_args).sample
        output = output[:, : noisy.shape[1]]  # some models also predict a variance
        if self._prediction_type == "epsilon":
            output = (scaled - sigma * output) / alpha
        elif self._prediction_type == "v_prediction":
            output = alpha * scaled - sigma * output
        velocity: Tensor = (output - noisy) / (1 - time)
        return velocity

    def _is_supported(self, pipeline: Any) -> bool:
        if not hasattr(getattr(pipeline, "scheduler", None), "alphas_cumprod") or hasattr(pipeline, "vqvae"):
            return False
        config, channels = getattr(self._unet, "config", {}), self._vae.config.latent_channels if self._vae else 3
        expected_class_name = "UNet2DConditionModel" if hasattr(pipeline, "encode_prompt") else "UNet2DModel"
        return (
            type(self._unet).__name__ == expected_class_name
            and config["in_channels"] in ((channels, 2 * channels + 1) if self._vae else (channels,))
            and config.get("addition_embed_type") in (None, "text")
            and not (config.get("num_class_embeds") or config.get("class_embed_type"))
        )


def _load_pipeline(name: str) -> Any:
    loader: Any = diffusers.DiffusionPipeline
    try:
        with _suppress_library_logs():
            return loader.from_pretrained(name, use_safetensors=True, safety_checker=None)
    except Exception as error:  # three libraries raise errors with no common base class
        cause = str(error).strip().partition("\n")[0]
        raise PanoweaveError(f"Cannot load the model {name}: {cause}") from error


@contextmanager
def _suppress_library_logs() -> Iterator[None]:
    loggers: list[Any] = [diffusers.utils.logging, transformers.utils.logging]
    previous_states = [(logger.get_verbosity(), logger.is_progress_bar_enabled()) for logger in loggers]
    for logger in loggers:
        logger.set_verbosity(logger.CRITICAL)
        logger.disable_progress_bar()
    try:
        yield
    finally:
        for logger, (verbosity, had_progress_bar) in zip(loggers, previous_states, strict=True):
            logger.set_verbosity(verbosity)
            if had_progress_bar:
                logger.enable_progress_bar()
