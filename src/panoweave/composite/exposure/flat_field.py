"""The illumination that translated tiles share, from the intensity ratios of their overlaps."""

import logging
from collections.abc import Sequence

import cv2
import numpy as np

from panoweave.composite.exposure.samples import create_normalized_grid
from panoweave.composite.layer import Layer
from panoweave.geometry.types import Array, Pair, Points
from panoweave.inputs.preview import get_thumbnail
from panoweave.runtime.executor import Executor, remote_task

logger = logging.getLogger(__name__)

BLOCKS_PER_SIDE = 32
GAIN_GRID_SIZE = 33
MIN_RESIDUAL_SIGMA, MAX_RESIDUAL_SIGMA = 1e-4, 0.1  # in log intensity; above that, the overlaps differ in content
MIN_DEVIATION = 0.003  # a smaller correction is not applied
MIN_SIGNIFICANCE = 100  # of the correction, as a chi-squared value; neighboring blocks are not independent
_COEFFICIENT_SIGMAS = np.array([0.3, 0.3, 0.3, 0.1, 0.05, 0.05, 0.02])  # the prior of each term of `_compute_basis`
_PRIOR_SAMPLE_COUNT = 2  # blocks that count as one observation against the prior


def estimate_flat_gain(layers: Sequence[Layer], pairs: Sequence[Pair], executor: Executor) -> Array | None:
    """Return the gain map, with mean 1, that equalizes the overlaps of `pairs`; None if they show no shading."""
    results = executor.map_tasks(_sample_overlap, [(layers[a], layers[b]) for a, b in pairs])
    results = [result for result in results if len(result[1])]
    if len({log_ratios.shape[1] for _, log_ratios in results}) != 1:  # no overlap, or both gray and color tiles
        return None
    design_matrix, log_ratios = map(np.concatenate, zip(*results, strict=True))
    coefficients, significances = zip(*(_fit_shading(design_matrix, column) for column in log_ratios.T), strict=True)
    basis = _compute_basis(create_normalized_grid(GAIN_GRID_SIZE), layers[0].photo.size)
    flat_field = np.exp(basis @ np.transpose(coefficients))
    gains = flat_field.mean(0) / flat_field
    deviation = float(np.abs(gains - 1).max())
    logger.debug("block_count=%d deviation=%.4f significance=%.0f", len(log_ratios), deviation, max(significances))
    if deviation < MIN_DEVIATION or max(significances) < MIN_SIGNIFICANCE:
        return None
    return np.asarray(gains, np.float32).reshape(GAIN_GRID_SIZE, GAIN_GRID_SIZE, -1)


@remote_task
def _sample_overlap(layer_a: Layer, layer_b: Layer) -> tuple[Array, Array]:
    """Return the basis difference and the log ratio of the mean intensities of each block of the overlap."""
    size = np.array(layer_a.photo.size)
    offset = layer_a.camera.project_rays(layer_b.camera.unproject_points(np.zeros(2)))
    scale = get_thumbnail(layer_a.photo).scale
    lower, upper = np.maximum(offset, 0) + 1 / scale, np.minimum(offset, 0) + size - 1 - 1 / scale
    block_counts = np.maximum(np.rint((upper - lower) / size * BLOCKS_PER_SIDE), 2).astype(int)
    sample_counts = block_counts * np.maximum(np.ceil((upper - lower) * scale / block_counts), 1).astype(int)
    points = np.stack(np.meshgrid(*map(np.linspace, lower, upper, sample_counts)), -1).astype(np.float32)

    def average_blocks(values: Array) -> Array:
        means = cv2.resize(values.astype(np.float32), block_counts.tolist(), interpolation=cv2.INTER_AREA)
        return means.reshape(block_counts.prod(), -1)

    valid_mask, means, bases = np.full(block_counts.prod(), (upper > lower).all()), [], []
    for layer, layer_points in ((layer_a, points), (layer_b, points - offset.astype(np.float32))):
        values = get_thumbnail(layer.photo).sample_points(layer_points)
        means.append(average_blocks(values))
        bases.append(_compute_basis(average_blocks(layer_points) / (size - 1) * 2 - 1, layer.photo.size))
        saturation_level = np.inf if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        valid_mask &= ((means[-1] > 0) & (average_blocks(values >= saturation_level) < 0.1)).all(1)
        valid_mask &= average_blocks(layer.compute_valid_mask(layer_points))[:, 0] > 254
    return (bases[0] - bases[1])[valid_mask], np.log(means[0][valid_mask] / means[1][valid_mask])


def _compute_basis(normalized_points: Points, size: tuple[int, int]) -> Array:
    """Return the terms of the log illumination, shape (point_count, 7): off-center, radial and elliptical falloff."""
    x, y = (normalized_points * size / np.hypot(*size)).T
    squared_radius = x * x + y * y
    return np.column_stack([x, y, squared_radius, squared_radius**2, x * y, x * x - y * y, squared_radius**3])


def _fit_shading(design_matrix: Array, log_ratios: Array) -> tuple[Array, float]:
    """Return the coefficients and their chi-squared value. Reweighting ignores a tile of another exposure."""
    residuals, prior = log_ratios, np.diag(_PRIOR_SAMPLE_COUNT / _COEFFICIENT_SIGMAS**2)
    for _ in range(8):
        sigma = max(1.48 * float(np.median(np.abs(residuals))), MIN_RESIDUAL_SIGMA)
        weighted_matrix = design_matrix.T / (sigma * (1 + (residuals / (3 * sigma)) ** 2)) ** 2
        information = weighted_matrix @ design_matrix
        coefficients = np.linalg.solve(information + prior, weighted_matrix @ log_ratios)
        residuals = log_ratios - design_matrix @ coefficients
    if sigma > MAX_RESIDUAL_SIGMA:
        return np.zeros_like(coefficients), 0.0
    return coefficients, float(coefficients @ information @ coefficients)
