"""A radiance field with its training data, trainer and view rendering."""

import numpy as np
import torch
from torch import Tensor

from panoweave.generative.device import map_torch_tasks, select_device, use_torch_seed
from panoweave.geometry.types import Array, Image, Rays
from panoweave.record import Record
from panoweave.runtime.executor import Executor
from panoweave.scene.field.networks import FIELD_TYPES
from panoweave.scene.field.rays import RayDataset
from panoweave.scene.field.trainer import FieldTrainer
from panoweave.scene.field.volume import VolumeRenderer

_CUDA_BATCH_FACTOR = 8  # a batch sized for a CPU cache underuses a GPU


class RenderedView(Record, eq=False):
    image: Image  # 8-bit RGB
    depth: Array  # distance along each ray


class RadianceModel:
    def __init__(self, field_type: str, dataset: RayDataset) -> None:
        self.dataset, self.device = dataset, select_device()
        with use_torch_seed():
            self.renderer = VolumeRenderer(FIELD_TYPES[field_type](dimensions=3)).to(self.device)
        self.trainer = FieldTrainer(self.renderer, self._compute_loss, self.renderer.field.learning_rate)
        self.batch_size = self.renderer.field.rays_per_task * (_CUDA_BATCH_FACTOR if self.device.type == "cuda" else 1)

    def render_rays(self, origins: Tensor, directions: Tensor, executor: Executor) -> tuple[Tensor, Tensor]:
        """Return the colors (3, n) and depths (n,) of the rays with (3, n) `origins` and `directions`."""
        batches = zip(*(torch.split(rays, 2 * self.batch_size, 1) for rays in (origins, directions)), strict=True)
        outputs = torch.cat(map_torch_tasks(executor, lambda batch: self._render_batch(*batch), batches), 1)
        return outputs[:3], outputs[3]

    def render_view(self, position: Array, directions: Rays, executor: Executor) -> RenderedView:
        """Render the view from `position` along the (height, width, 3) unit vectors `directions`."""
        rays = torch.tensor(directions.reshape(-1, 3).T, dtype=torch.float32).contiguous()
        origins = torch.tensor(position, dtype=torch.float32)[:, None].expand_as(rays)
        colors, depths = self.render_rays(origins, rays, executor)
        image = (colors.T * 255).round().byte().numpy().reshape(directions.shape)
        return RenderedView(np.ascontiguousarray(image), depths.numpy().reshape(directions.shape[:2]))

    @torch.no_grad()
    def _render_batch(self, origins: Tensor, directions: Tensor) -> Tensor:
        output = self.renderer(origins.to(self.device), directions.to(self.device), self.trainer.step)
        return torch.cat([output.color, output.depth[None]]).cpu()

    def _compute_loss(self, step: int, generator: torch.Generator) -> Tensor:
        origins, directions, colors = self.dataset.sample_rays(self.batch_size, generator, self.device)
        jitter = torch.rand(2, self.batch_size, 1, generator=generator).to(self.device)
        output = self.renderer(origins, directions, step, jitter)
        loss: Tensor = (output.color - colors).square().mean() + output.regularization_loss
        return loss
