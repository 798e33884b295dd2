"""Compensation of exposure, white balance and vignetting.

All three are multiplicative in linear light, and remain so under a power-law response, so the problem
is linear in log intensity.
"""

import logging
from collections.abc import Hashable, Sequence

import numpy as np
from msgspec.structs import replace

from panoweave.composite.exposure.highlights import compute_highlight_corrections
from panoweave.composite.exposure.local_gain import compute_exposure_trend, compute_residual_gains
from panoweave.composite.exposure.rim import estimate_rim_falloff
from panoweave.composite.exposure.samples import (
    GRID_INSET,
    MAX_LOG_INTENSITY,
    MIN_LOG_INTENSITY,
    create_normalized_grid,
    sample_overlaps,
)
from panoweave.composite.layer import Layer
from panoweave.composite.pixel_format import PixelFormat
from panoweave.geometry.types import Array, Points
from panoweave.numerics.least_squares import solve_conjugate_gradient
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

LOG_INTENSITY_NOISE = 0.02  # expected residual after compensation
MAX_SAMPLE_COUNT = 12_000  # or 60 per photo, whichever is larger
MAX_LENS_COUNT = 8
RIM_PRIOR_WEIGHT = 0.5  # on the vignetting curve, in samples: an overlap only at the rim does not determine it
GAIN_PRIOR_WEIGHT = 0.002  # prevents gain drift along a long sequence


def compensate_exposure(
    layers: Sequence[Layer],
    neighbor_lists: Sequence[Sequence[int]],
    pixel_format: PixelFormat,
    planar: bool,
    executor: Executor,
) -> list[Layer]:
    """Return `layers` with gain maps. Quantitative data gets only a shared flat-field correction."""
    samples = sample_overlaps(layers, neighbor_lists, pixel_format, executor)
    logger.debug("sample_count=%d grid_size=%d", len(samples.node_indices), samples.grid_size)
    if not len(samples.node_indices):
        return list(layers)
    vignetting = VignettingModel(layers, pixel_format.quantitative)
    photo_count, grid_size, node_count = len(layers), samples.grid_size, samples.grid_size**2
    photo_indices, other_indices = samples.node_indices // node_count, samples.other_indices
    node_points = create_normalized_grid(grid_size, GRID_INSET)[samples.node_indices % node_count]
    log_intensities = samples.node_log_intensities[samples.node_indices]
    differences = log_intensities - samples.other_log_intensities
    if rim := estimate_rim_falloff(layers, pixel_format, executor):
        differences -= rim.evaluate_points(photo_indices, node_points)[:, None]
        differences += rim.evaluate_points(other_indices, samples.other_points)[:, None]
    well_exposed_mask = _compute_well_exposed_mask(log_intensities, pixel_format)
    well_exposed_mask &= _compute_well_exposed_mask(samples.other_log_intensities, pixel_format)
    confidences = samples.weights * np.where(well_exposed_mask, 1, 1e-3)

    subset = slice(None, None, len(photo_indices) // max(MAX_SAMPLE_COUNT, 60 * photo_count) + 1)
    design_matrix = vignetting.build_design_matrix(photo_indices[subset], node_points[subset])
    design_matrix -= vignetting.build_design_matrix(other_indices[subset], samples.other_points[subset])
    sample_keys = photo_indices[subset] * photo_count + other_indices[subset]
    pair_keys, pair_indices = np.unique(sample_keys, return_inverse=True)
    coefficients, pair_offsets, pair_weights = _fit_vignetting_and_offsets(
        pair_indices,
        design_matrix,
        differences[subset],
        confidences[subset],
        pixel_format.quantitative,
        RIM_PRIOR_WEIGHT if rim else 0,
    )

    grid_points = create_normalized_grid(grid_size)
    log_gain_maps = -vignetting.evaluate_falloff(
        coefficients, np.repeat(np.arange(photo_count), node_count), np.tile(grid_points, (photo_count, 1))
    )
    if rim:
        log_gain_maps -= rim.evaluate_grids(grid_size).ravel()
    log_gain_maps = np.repeat(log_gain_maps.reshape(photo_count, node_count, 1), pixel_format.channel_count, 2)
    if pixel_format.quantitative:
        log_gain_maps -= log_gain_maps.mean()
    else:
        log_gains = _solve_log_gains(photo_count, *np.divmod(pair_keys, photo_count), pair_offsets, pair_weights)
        falloff_differences = vignetting.evaluate_falloff(coefficients, photo_indices, node_points)
        falloff_differences -= vignetting.evaluate_falloff(coefficients, other_indices, samples.other_points)
        residuals = differences - falloff_differences[:, None] + log_gains[photo_indices] - log_gains[other_indices]
        log_gain_maps += log_gains[:, None] + compute_residual_gains(samples, residuals.astype(np.float32), photo_count)
        if pixel_format.dtype.kind != "f":  # float output does not clip
            log_gain_maps -= compute_exposure_trend(layers, log_gains, grid_points, planar)
            log_gain_maps += compute_highlight_corrections(layers, samples, log_gain_maps, pixel_format, executor)
    log_gain_maps = log_gain_maps.reshape(photo_count, grid_size, grid_size, -1)
    log_gain_maps = rim.refine_gain_maps(log_gain_maps) if rim else log_gain_maps
    gain_maps = np.exp(pixel_format.gamma * log_gain_maps).astype(np.float32, order="C")
    return [replace(layer, gain_map=gain_map) for layer, gain_map in zip(layers, gain_maps, strict=True)]


class VignettingModel:
    """Log intensity falloff across a photo: radial for a lens, anisotropic for microscope illumination."""

    def __init__(self, layers: Sequence[Layer], anisotropic: bool) -> None:
        index_by_key: dict[Hashable, int] = {}
        keys = [(*sorted(layer.photo.size), layer.photo.capture.camera_id) for layer in layers]
        lens_indices = np.array([index_by_key.setdefault(key, len(index_by_key)) for key in keys])
        self._lens_indices = lens_indices.clip(0, MAX_LENS_COUNT - 1)
        self._half_extents = np.array([np.array(layer.photo.size) / 2 / layer.camera.lens.radius for layer in layers])
        self._anisotropic = anisotropic

    def build_design_matrix(self, photo_indices: Array, normalized_points: Points) -> Array:
        """Return the basis values, shape (point_count, lens_count · term_count); zero for other lenses."""
        basis = self._compute_basis(photo_indices, normalized_points)
        design_matrix = np.zeros((len(photo_indices), self._lens_indices.max() + 1, len(basis)))
        design_matrix[np.arange(len(photo_indices)), self._lens_indices[photo_indices]] = basis.T
        return design_matrix.reshape(len(photo_indices), -1)

    def evaluate_falloff(self, coefficients: Array, photo_indices: Array, normalized_points: Points) -> Array:
        basis = self._compute_basis(photo_indices, normalized_points)
        falloff_by_lens = coefficients.reshape(-1, len(basis)) @ basis
        return np.asarray(falloff_by_lens[self._lens_indices[photo_indices], np.arange(len(photo_indices))])

    def _compute_basis(self, photo_indices: Array, normalized_points: Points) -> Array:
        x, y = (normalized_points * self._half_extents[photo_indices]).T
        squared_radius = np.minimum(x * x + y * y, 1)
        radial_terms = [
            squared_radius,
            0.5 * squared_radius * squared_radius,
            0.25 * squared_radius * squared_radius * squared_radius,
        ]
        return np.array([*radial_terms, x, y, x * y, x * x - y * y] if self._anisotropic else radial_terms)


def _compute_well_exposed_mask(log_intensities: Array, pixel_format: PixelFormat) -> Array:
    if pixel_format.quantitative or pixel_format.dtype.kind == "f":
        return np.ones(len(log_intensities), bool)
    channel_masks = [(channel < MAX_LOG_INTENSITY) & (channel > MIN_LOG_INTENSITY) for channel in log_intensities.T]
    return np.asarray(np.logical_and.reduce(channel_masks))


def _fit_vignetting_and_offsets(
    pair_indices: Array,
    design_matrix: Array,
    differences: Array,
    confidences: Array,
    zero_offsets: bool,
    prior_weight: float,
) -> tuple[Array, Array, Array]:
    """Decompose the log intensity `differences` by iteratively reweighted least squares.

    Return the vignetting coefficients, and the offset and weight of each photo pair.
    """
    weights, gray_differences = confidences, differences.mean(1)

    def compute_pair_means(values: Array) -> Array:
        return np.stack([np.bincount(pair_indices, weights * column) for column in values.T], 1) / weight_sums[:, None]

    for robust_scale in (4, 2, 1, 1):
        weight_sums = np.bincount(pair_indices, weights) + 1e-12
        augmented_matrix = np.column_stack([design_matrix, gray_differences])
        if not zero_offsets:
            augmented_matrix -= compute_pair_means(augmented_matrix)[pair_indices]
        normal_matrix = (augmented_matrix.T * weights) @ augmented_matrix
        regularization = (1e-4 * weights.sum() + prior_weight) * np.eye(design_matrix.shape[1])
        coefficients = np.linalg.solve(normal_matrix[:-1, :-1] + regularization, normal_matrix[:-1, -1])
        residuals = differences - (design_matrix @ coefficients)[:, None]
        residuals -= 0 if zero_offsets else compute_pair_means(residuals)[pair_indices]
        squared_errors = np.einsum("ij,ij->i", residuals, residuals) / residuals.shape[1]
        weights = confidences / (1 + squared_errors / (robust_scale * LOG_INTENSITY_NOISE) ** 2)
    weight_sums = np.bincount(pair_indices, weights) + 1e-12
    return coefficients, compute_pair_means(differences - (design_matrix @ coefficients)[:, None]), np.sqrt(weight_sums)


def _solve_log_gains(
    photo_count: int, indices_a: Array, indices_b: Array, pair_offsets: Array, weights: Array
) -> Array:
    """Return log gains g, shape (photo_count, channel_count), by conjugate gradient.

    They solve g[indices_b] − g[indices_a] = `pair_offsets` in the weighted least-squares sense.
    """
    prior_weight = GAIN_PRIOR_WEIGHT * 2 * weights.sum() / photo_count
    channel_count = pair_offsets.shape[1]
    flat_indices = (np.stack([indices_b, indices_a])[..., None] * channel_count + np.arange(channel_count)).ravel()

    def scatter_to_photos(pair_values: Array) -> Array:
        signed_values = np.array([1, -1])[:, None, None] * (weights[:, None] * pair_values)
        return np.bincount(flat_indices, signed_values.ravel(), photo_count * channel_count).reshape(photo_count, -1)

    def apply_normal_matrix(log_gains: Array) -> Array:
        return np.asarray(scatter_to_photos(log_gains[indices_b] - log_gains[indices_a]) + prior_weight * log_gains)

    return solve_conjugate_gradient(apply_normal_matrix, scatter_to_photos(pair_offsets), relative_tolerance=1e-9)
