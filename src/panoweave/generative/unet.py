"""A small time-conditioned UNet."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

EMBEDDING_SIZE = 64
FREQUENCY_COUNT = 8


class UNet(nn.Module):
    """A network that predicts the flow velocity for images of any size.

    `conditions` is the length of the condition vector (a one-hot class or a text embedding; zeros mean
    unconditional) and `hints` is the number of extra input channels. There is no global pooling, so a
    model trained on patches applies to a whole panorama.
    """

    def __init__(
        self, channels: int, *, hints: int = 0, conditions: int = 0, widths: tuple[int, ...] = (32, 48, 64)
    ) -> None:
        super().__init__()
        self.time_projection = nn.Linear(2 * FREQUENCY_COUNT, EMBEDDING_SIZE)
        self.condition_projection = nn.Linear(conditions, EMBEDDING_SIZE, bias=False) if conditions else None
        self.embedding_layers = nn.Sequential(nn.SiLU(), nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE), nn.SiLU())
        # The first layer also downsamples: full-resolution layers would cost more than all the others.
        self.downsamplers = nn.ModuleList(
            nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise((channels + hints, *widths))
        )
        self.encoder_blocks = nn.ModuleList(_ResidualBlock(width) for width in widths)
        self.decoder_blocks = nn.ModuleList(_ResidualBlock(width) for width in widths)
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose2d(coarse, fine, 2, stride=2) for fine, coarse in pairwise((channels, *widths))
        )

    def forward(
        self, noisy: Tensor, time: Tensor | float, condition: Tensor | None = None, hints: Tensor | None = None
    ) -> Tensor:
        time = torch.as_tensor(time).to(noisy).reshape(-1, 1, 1, 1)
        angles = time[:, 0, 0] * 1.6 ** torch.arange(FREQUENCY_COUNT).to(noisy)
        embedding = self.time_projection(torch.cat([angles.sin(), angles.cos()], 1))
        if self.condition_projection is not None and condition is not None:
            embedding = embedding + self.condition_projection(condition) * condition.shape[1] ** 0.5
        embedding = self.embedding_layers(embedding)

        # Preconditioning (Karras et al. 2022): the layers predict the residual of the optimal linear estimate.
        variance = time**2 + (1 - time) ** 2
        estimate = noisy * time / variance
        residual = self._apply_layers(estimate if hints is None else torch.cat([estimate, hints], 1), embedding)
        velocity: Tensor = noisy * (2 * time - 1) / variance + residual / variance.sqrt()
        return velocity

    def _apply_layers(self, x: Tensor, embedding: Tensor) -> Tensor:
        height, width = x.shape[2:]
        total_stride = 1 << len(self.downsamplers)
        x = functional.pad(x, (0, -width % total_stride, 0, -height % total_stride), "replicate")
        x = x.contiguous(memory_format=torch.channels_last)
        skips = []
        for downsample, block in zip(self.downsamplers, self.encoder_blocks, strict=True):
            x = block(downsample(x), embedding)
            skips.append(x)
        for block, upsample in zip(reversed(self.decoder_blocks), reversed(self.upsamplers), strict=True):
            x = upsample(block(x + skips.pop(), embedding))
        return x[:, :, :height, :width]


class _ResidualBlock(nn.Module):
    """Two convolutions on a residual path, with a scale and shift from the embedding (FiLM) between them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input_convolution = nn.Conv2d(width, width, 3, padding=1)
        self.modulation = nn.Linear(EMBEDDING_SIZE, 2 * width)
        self.output_convolution = nn.Conv2d(width, width, 3, padding=1)
        nn.init.zeros_(self.output_convolution.weight)  # identity at initialization; needs no normalization

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, 1)
        hidden = functional.silu(torch.addcmul(shift, self.input_convolution(x), 1 + scale))
        residual: Tensor = self.output_convolution(hidden)
        return x + residual
