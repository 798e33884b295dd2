"""Fitting of a 2D neural field to one image, which measures its capacity independently of geometry."""

import numpy as np
import torch
from torch import Tensor

from panoweave.generative.device import limit_torch_threads, select_device, use_torch_seed
from panoweave.geometry.types import Image
from panoweave.imaging.raster import convert_pixels
from panoweave.runtime.executor import start_executor
from panoweave.scene.field.networks import FIELD_TYPES
from panoweave.scene.field.trainer import FieldTrainer

_PIXELS_PER_RAY = 4


def fit_picture(picture: Image, field: str = "grid", steps: int = 1000, jobs: int | None = None) -> Image:
    """Train a field on `picture` for `steps` steps, and return its reconstruction as 8-bit RGB."""
    (height, width), device = picture.shape[:2], select_device()
    colors = torch.tensor(convert_pixels(picture, np.uint8, 3).reshape(-1, 3).T, device=device) / 255
    axes = ((2 * torch.arange(side, device=device) + 1) / max(width, height) - 1 for side in (width, height))
    points = torch.stack(torch.meshgrid(*axes, indexing="xy")).flatten(1)
    with use_torch_seed():
        network = FIELD_TYPES[field](dimensions=2).to(device)
    batch_size = network.rays_per_task * _PIXELS_PER_RAY

    def predict_colors(coordinates: Tensor, step: int) -> Tensor:
        color: Tensor = network(coordinates[:, None], torch.zeros(3, 1, device=device), step)[1][:, 0]
        return color

    def compute_loss(step: int, generator: torch.Generator) -> Tensor:
        indices = torch.randint(width * height, (batch_size,), generator=generator).to(device)
        return (predict_colors(points[:, indices], step) - colors[:, indices]).square().mean()

    trainer = FieldTrainer(network, compute_loss, network.learning_rate)
    with limit_torch_threads(), start_executor(jobs) as executor:
        for _ in range(steps):
            trainer.run_step(executor)
        with torch.no_grad():
            fitted = torch.cat([predict_colors(chunk, steps) for chunk in torch.split(points, batch_size, 1)], 1)
    return (fitted.T * 255).round().byte().cpu().numpy().reshape(height, width, 3)
