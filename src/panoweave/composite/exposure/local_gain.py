"""Smooth residual gain after gain and vignetting correction: flare, polarizers, tone curves, clouds."""

import logging
from collections.abc import Sequence

import numpy as np

from panoweave.composite.bounding_spheres import (
    BoundingSpheres,
    approximate_surface_points,
    compute_photo_spheres,
    compute_squared_distances,
)
from panoweave.composite.exposure.samples import MAX_LOG_INTENSITY, OverlapSamples, denormalize_points
from panoweave.composite.layer import Layer
from panoweave.geometry.types import Array, Points

logger = logging.getLogger(__name__)

# Gaussian (sigma as a fraction of the photo, weight). The wide ones fade a correction out beyond the overlap.
SMOOTHING_KERNELS = ((0.05, 1.0), (0.14, 0.12), (0.35, 0.02))
RESIDUAL_REGULARIZATION = 0.01
RESIDUAL_LOSS_SCALE = 0.12  # a larger log intensity difference is probably motion
# Standard deviations of the log gains between which the trend strength rises from 0 to 1.
TREND_ONSET_STD, TREND_SATURATION_STD = 0.13, 0.22
TREND_RELATIVE_SIGMA = 0.85  # fraction of the median photo radius


def compute_residual_gains(samples: OverlapSamples, differences: Array, photo_count: int) -> Array:
    """Return log gains, shape (photo_count, grid_size², channel_count), that cancel `differences`.

    Each photo is corrected by half of its difference from its neighbors.
    """
    grid_size, channel_count = samples.grid_size, differences.shape[1]
    node_count = photo_count * grid_size**2
    sample_counts = np.bincount(samples.node_indices, minlength=node_count)
    divisors = np.array([sample_counts + 1, np.maximum(sample_counts, 1)])[:, None]
    distances = np.subtract.outer(np.arange(grid_size), np.arange(grid_size)) / (grid_size - 1)
    kernels = [(np.exp(-0.5 * (distances / sigma) ** 2), weight) for sigma, weight in SMOOTHING_KERNELS]
    kernels = [((kernel / kernel.sum(1).max()).astype(np.float32), weight) for kernel, weight in kernels]

    is_other_resolved = samples.other_log_intensities.T < MAX_LOG_INTENSITY
    log_gains = np.zeros((channel_count, node_count), np.float32)
    for _ in range(3):
        residuals = (
            differences.T + log_gains.take(samples.node_indices, 1) - log_gains.take(samples.other_node_indices, 1)
        )
        weights = samples.weights / (1 + (np.abs(residuals).max(0) / RESIDUAL_LOSS_SCALE) ** 2) ** 2
        # A clipped channel is only a lower bound, so no photo is darkened to match it.
        weights = weights * (is_other_resolved | (residuals < 0))
        sums = [np.bincount(samples.node_indices, row, node_count) for row in (*(-weights * residuals), *weights)]
        planes = np.reshape(sums, (2, channel_count, node_count)) / divisors
        planes = planes.astype(np.float32).reshape(-1, grid_size, grid_size)
        smoothed = sum(weight * (kernel @ planes @ kernel) for kernel, weight in kernels)
        residual_sums, weight_sums = np.reshape(smoothed, (2, channel_count, node_count))
        log_gains += residual_sums / (weight_sums + RESIDUAL_REGULARIZATION)
    return log_gains.T.reshape(photo_count, grid_size**2, channel_count)


def compute_exposure_trend(layers: Sequence[Layer], log_gains: Array, normalized_points: Points, planar: bool) -> Array:
    """Return the trend to subtract from `log_gains`, shape (photo_count, point_count, channel_count).

    `normalized_points` range from −1 to 1 across a photo.
    """
    strength = np.interp(log_gains.mean(1).std(), (TREND_ONSET_STD, TREND_SATURATION_STD), (0, 1))
    logger.debug("exposure trend: strength=%.2f", strength)
    trend = np.zeros((len(layers), len(normalized_points), log_gains.shape[1]))
    if strength:
        spheres = compute_photo_spheres([layer.camera for layer in layers], planar)
        sigma = TREND_RELATIVE_SIGMA * float(np.median(spheres.radii))
        kernel_spheres = BoundingSpheres(spheres.centers, np.full(len(layers), 4 * sigma))
        for index, layer in enumerate(layers):
            neighbor_mask = spheres.select_spheres(index).compute_intersections(kernel_spheres)
            points = denormalize_points(normalized_points, layer.photo.size)
            positions = approximate_surface_points(layer.camera, points, planar)
            squared_distances = compute_squared_distances(positions, spheres.centers[neighbor_mask])
            weights = np.exp(-0.5 * squared_distances / sigma**2) + 1e-30
            trend[index] = weights @ log_gains[neighbor_mask] / weights.sum(1, keepdims=True)
    return np.asarray(strength * trend)
