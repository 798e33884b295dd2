"""The steep falloff at the rim of an image circle.

The overlaps cannot measure it where two lenses meet back to back, since both are equally dark at the seam. It is
estimated from the photos themselves: the median radial gradient of a scene is zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from panoweave.composite.exposure.samples import create_normalized_grid
from panoweave.composite.layer import Layer
from panoweave.composite.pixel_format import PixelFormat
from panoweave.geometry.types import Array, Points
from panoweave.imaging.raster import convert_to_gray
from panoweave.inputs.preview import get_thumbnail
from panoweave.runtime.executor import Executor, remote_task

RELATIVE_RADII = np.linspace(0.59, 0.98, 14)  # of the image circle
ONSET_STEP_COUNT = 4  # over which the falloff fades in; further inside, the scene dominates the gradient
MIN_INTENSITY, MAX_INTENSITY = 0.08, 0.95
MIN_GRADIENT_COUNT = 30  # per radius
MIN_LOG_FALLOFF = -0.7
MAX_PHOTO_COUNT = 8
GRID_SUBDIVISION = 4
_RAY_COUNT = 180


class RimFalloff(NamedTuple):
    """The log intensity falloff at `RELATIVE_RADII`, which all photos with an image circle share."""

    profile: Array
    circle_centers: Points  # per photo, normalized to [−1, 1] across it
    circle_scales: Points  # per photo: circle radii per normalized unit along each axis; 0 without a circle

    def evaluate_points(self, photo_indices: Array, normalized_points: Points) -> Array:
        offsets = (normalized_points - self.circle_centers[photo_indices]) * self.circle_scales[photo_indices]
        return np.asarray(np.interp(np.linalg.norm(offsets, axis=-1), RELATIVE_RADII, self.profile))

    def evaluate_grids(self, grid_size: int) -> Array:
        """Return the falloff on a grid over each photo, shape (photo_count, grid_size, grid_size)."""
        photo_indices = np.arange(len(self.circle_centers))[:, None]
        return self.evaluate_points(photo_indices, create_normalized_grid(grid_size)).reshape(-1, grid_size, grid_size)

    def refine_gain_maps(self, log_gain_maps: Array) -> Array:
        """Return `log_gain_maps`, which compensate the falloff at their nodes, on a grid that resolves the rim."""
        grid_size = log_gain_maps.shape[1]
        fine_size = GRID_SUBDIVISION * (grid_size - 1) + 1
        weights = np.maximum(1 - np.abs(np.arange(fine_size)[:, None] / GRID_SUBDIVISION - np.arange(grid_size)), 0)
        planes = np.moveaxis(log_gain_maps, -1, 0) + self.evaluate_grids(grid_size)
        return np.asarray(np.moveaxis(weights @ planes @ weights.T - self.evaluate_grids(fine_size), 0, -1))


def estimate_rim_falloff(layers: Sequence[Layer], pixel_format: PixelFormat, executor: Executor) -> RimFalloff | None:
    """Return the falloff of the `layers` that have an image circle, or None if there are none."""
    tasks = [(layer, pixel_format) for layer in layers if layer.camera.lens.circle_radius][:MAX_PHOTO_COUNT]
    if not tasks:
        return None
    columns = np.concatenate(executor.map_tasks(_measure_radial_gradients, tasks)).T
    finite_columns = [column[np.isfinite(column)] for column in columns]
    gradients = np.array([np.median(column) if len(column) >= MIN_GRADIENT_COUNT else 0 for column in finite_columns])
    gradients *= np.minimum(np.arange(1, len(gradients) + 1) / ONSET_STEP_COUNT, 1)
    lenses = [layer.camera.lens for layer in layers]
    half_sizes = (np.array([lens.size for lens in lenses]) - 1) / 2
    return RimFalloff(
        np.r_[0, gradients.cumsum()].clip(MIN_LOG_FALLOFF, 0),
        np.array([lens.principal_point for lens in lenses]) / half_sizes - 1,
        half_sizes / [[lens.circle_radius or np.inf] for lens in lenses],
    )


@remote_task
def _measure_radial_gradients(layer: Layer, pixel_format: PixelFormat) -> Array:
    """Return the log intensity steps between `RELATIVE_RADII` along rays; NaN where a pixel is unusable."""
    lens, thumbnail = layer.camera.lens, get_thumbnail(layer.photo)
    assert lens.circle_radius
    angles = np.linspace(0, 2 * np.pi, _RAY_COUNT, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    points = lens.principal_point + directions[:, None] * (lens.circle_radius * RELATIVE_RADII)[:, None]
    gray = cv2.blur(convert_to_gray(pixel_format.to_perceptual(thumbnail.pixels)), (3, 3))
    intensities = thumbnail.replace_pixels(gray).sample_points(points.astype(np.float32))
    is_usable = layer.compute_valid_mask(points.astype(np.float32), 2 / thumbnail.scale) > 0
    is_usable &= (intensities > MIN_INTENSITY) & (intensities < MAX_INTENSITY)
    return np.diff(np.log(np.where(is_usable, intensities, np.nan)), axis=1)
