"""The pixels of posed photos as a dataset of rays and colors."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.types import Array, Size
from panoweave.imaging.raster import convert_pixels
from panoweave.record import Record
from panoweave.runtime.executor import Executor
from panoweave.scene.poses.views import PosedPhoto

MAX_SIDE_LENGTH = 800  # resolution limit of the finest grid
MAX_PIXEL_COUNT = 30_000_000  # total over all photos, at 19 bytes per pixel


class RayDataset(Record, eq=False):
    positions: Tensor  # (view_count, 3)
    view_indices: Tensor  # (n,) index into `positions` for each ray
    directions: Tensor  # (n, 3)
    colors: Tensor  # (n, 3) uint8

    @classmethod
    def from_views(cls, views: Sequence[PosedPhoto], max_side_length: int, executor: Executor) -> Self:
        directions, colors = [], []
        arguments = [(view, max_side_length) for view in views]
        for rays, image, valid_mask in executor.stream_tasks(read_view_rays, arguments):
            directions.append(torch.from_numpy(rays[valid_mask]))
            colors.append(torch.from_numpy(image[valid_mask]))
        positions = torch.tensor(np.array([view.position for view in views]), dtype=torch.float32)
        ray_counts = torch.tensor([len(view_colors) for view_colors in colors], dtype=torch.int32)
        return cls(positions, torch.repeat_interleave(ray_counts), torch.cat(directions), torch.cat(colors))

    def sample_rays(
        self, ray_count: int, generator: torch.Generator, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the origins, directions and colors in [0, 1] of random rays, each of shape (3, ray_count)."""
        indices = torch.randint(len(self.view_indices), (ray_count,), generator=generator)
        positions = self.positions[self.view_indices[indices]]
        rows = torch.cat([positions, self.directions[indices], self.colors[indices] / 255], 1)
        origins, directions, colors = rows.T.contiguous().to(device).chunk(3)
        return origins, directions, colors


def compute_training_resolution(sizes: Sequence[Size]) -> int:
    """Return the maximum side length, in pixels, at which photos of `sizes` are used for training."""
    return min(MAX_SIDE_LENGTH, math.isqrt(int(MAX_PIXEL_COUNT / sum(min(size) / max(size) for size in sizes))))


def read_view_rays(view: PosedPhoto, max_side_length: int) -> tuple[Array, Array, Array]:
    """Return the ray direction, color and validity of each pixel. Transparency is composited over white."""
    raster = view.photo.read_raster(min(1, max_side_length / max(view.photo.size)))
    image = convert_pixels(raster.pixels, np.uint8, 3)
    if raster.alpha is not None:
        image = np.rint(255 - (255 - image) * (raster.alpha[..., None] / 255)).astype(np.uint8)
    points = raster.to_photo(np.stack(np.meshgrid(*map(np.arange, raster.size)), -1))
    if isinstance(view.lens, Lens):
        valid_mask = view.lens.compute_border_distance(points) > 0
    else:
        valid_mask = np.ones(image.shape[:2], bool)
    return view.compute_ray_directions(points).astype(np.float32), image, valid_mask
