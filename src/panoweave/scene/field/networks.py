"""Neural fields and their coordinate encodings.

Tensors are channel-first, (dimensions, point_count), so that kernels run over long contiguous rows.
"""

import itertools
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

# Spatial hash strides for grids larger than the table. The first is 1, so that neighbors share a cache line.
_HASH_STRIDES = (1, 2654435761, 805459861)


def encode_positions(points: Tensor, octave_count: int) -> Tensor:
    """Return `points` with their sines and cosines at doubling frequencies (Mildenhall et al., NeRF, 2020)."""
    frequencies = torch.pi * 2.0 ** torch.arange(octave_count, device=points.device)
    angles = (frequencies[:, None, None] * points).flatten(0, 1)
    return torch.cat([points, angles.sin(), angles.cos()])


class HashGrid(nn.Module):
    """A grid of trainable features over [-1, 1]ⁿ, with multilinear interpolation.

    Above `max_node_count`, a power of two, nodes are hashed (Müller et al., Instant NGP, 2022).
    """

    strides: Tensor
    corners: Tensor

    def __init__(self, dimensions: int, resolution: int, channel_count: int, max_node_count: int) -> None:
        super().__init__()
        node_count = (resolution + 1) ** dimensions
        strides = [
            (resolution + 1) ** axis if node_count <= max_node_count else _HASH_STRIDES[axis]
            for axis in range(dimensions)
        ]
        corner_offsets = [sum(offsets) for offsets in itertools.product(*((0, stride) for stride in strides))]
        self.resolution, self._index_mask = resolution, max_node_count - 1
        self.values = nn.Parameter(torch.zeros(channel_count, min(node_count, max_node_count)))
        self.register_buffer("strides", torch.tensor(strides)[:, None], persistent=False)
        self.register_buffer("corners", torch.tensor(corner_offsets)[:, None], persistent=False)

    def forward(self, points: Tensor) -> Tensor:
        grid_points = (points + 1).mul_(self.resolution / 2)
        cell_indices = grid_points.floor().clamp_(0, self.resolution - 1)
        fractions = grid_points.sub_(cell_indices)
        weights, *other_weights = torch.stack([1 - fractions, fractions], 1)
        for axis_weights in other_weights:
            weights = (weights[:, None] * axis_weights).flatten(0, 1)
        node_indices = (cell_indices.long().mul_(self.strides).sum(0) + self.corners).bitwise_and_(self._index_mask)
        values = self.values.gather(1, node_indices.view(1, -1).expand(len(self.values), -1))
        interpolated: Tensor = (values.view(-1, *weights.shape) * weights).sum(1)
        return interpolated


class NeuralField(nn.Module, ABC):
    """A feature backbone with a density head and a color head, defined over [-1, 1] in 2D or 3D."""

    learning_rate: float  # peak Adam learning rate
    rays_per_task: int  # batch size that takes one core tens of milliseconds

    def __init__(self, width: int, color_width: int, direction_octaves: int) -> None:
        super().__init__()
        self._direction_octaves = direction_octaves
        self.head = nn.Linear(width, 1 + color_width)
        self.direction_layer = nn.Linear(3 + 6 * direction_octaves, color_width, bias=False)
        self.color_layer = nn.Linear(color_width, 3)

    @abstractmethod
    def compute_features(self, points: Tensor, step: int) -> Tensor:
        """Return (width, n) features of (dimensions, n) `points` at the training step `step`."""

    def forward(self, points: Tensor, directions: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Return log density (rays, samples) and color (3, rays, samples).

        `points` has shape (dimensions, rays, samples) and `directions` has shape (3, rays).
        """
        features = self.compute_features(points.flatten(1), step)
        head_outputs = _apply_linear_layer(self.head, features).view(-1, *points.shape[1:])
        log_density, color_features = torch.split(head_outputs, [1, len(head_outputs) - 1])
        view_features = self.direction_layer.weight @ encode_positions(directions, self._direction_octaves)
        hidden = (color_features + view_features[..., None]).relu_().flatten(1)
        color = _apply_linear_layer(self.color_layer, hidden).sigmoid()
        return log_density[0], color.view(3, *points.shape[1:])


class MlpField(NeuralField):
    """The NeRF baseline: an eight-layer MLP on a positional encoding, with a skip connection at layer 4."""

    learning_rate, rays_per_task = 1e-3, 64
    WIDTH, OCTAVE_COUNT = 256, 10

    def __init__(self, dimensions: int) -> None:
        super().__init__(self.WIDTH, color_width=128, direction_octaves=4)
        encoding_width, width = dimensions * (1 + 2 * self.OCTAVE_COUNT), self.WIDTH
        input_widths = [encoding_width, width, width, width, width + encoding_width, width, width, width]
        self.layers = nn.ModuleList(nn.Linear(input_width, width) for input_width in input_widths)
        for weight in (parameter for parameter in self.layers.parameters() if parameter.ndim == 2):
            nn.init.kaiming_uniform_(weight, nonlinearity="relu")  # the default init vanishes over eight layers

    def compute_features(self, points: Tensor, step: int) -> Tensor:
        hidden = encoded = encode_positions(points, self.OCTAVE_COUNT)
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, nn.Linear)
            hidden = _apply_linear_layer(layer, torch.cat([hidden, encoded]) if index == 4 else hidden).relu_()
        return hidden


class GridField(NeuralField):
    """Multiresolution hash grids, decoded by one narrow layer.

    `LEVEL_SCHEDULE` holds (resolution, first training step) pairs. Fine levels are enabled later, so that
    the geometry converges before fine detail can compensate for errors in it.
    """

    learning_rate, rays_per_task = 1e-2, 768
    WIDTH, CHANNEL_COUNT, MAX_NODE_COUNT = 32, 4, 1 << 18
    LEVEL_SCHEDULE = ((20, 0), (48, 0), (112, 100), (256, 250), (600, 600))

    def __init__(self, dimensions: int) -> None:
        super().__init__(self.WIDTH, color_width=24, direction_octaves=1)
        self.grids = nn.ModuleList(
            HashGrid(dimensions, resolution, self.CHANNEL_COUNT, self.MAX_NODE_COUNT)
            for resolution, _ in self.LEVEL_SCHEDULE
        )
        self.layer = nn.Linear(self.CHANNEL_COUNT * len(self.grids), self.WIDTH)

    def compute_features(self, points: Tensor, step: int) -> Tensor:
        active_level_count = sum(step >= first_step for _, first_step in self.LEVEL_SCHEDULE)
        features = torch.cat([grid(points) for grid in list(self.grids)[:active_level_count]])
        return _apply_linear_layer(self.layer, features).relu_()


FIELD_TYPES: dict[str, type[GridField | MlpField]] = {"grid": GridField, "mlp": MlpField}


def _apply_linear_layer(layer: nn.Linear, features: Tensor) -> Tensor:
    """Apply `layer` to the columns of `features`. Missing trailing feature rows are treated as zero."""
    return torch.addmm(layer.bias[:, None], layer.weight[:, : len(features)], features)
