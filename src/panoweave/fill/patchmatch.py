"""Exemplar search: a source patch for each patch of a hole.

Matching and voting alternate from coarse to fine (Wexler et al. 2007). PatchMatch (Barnes et al. 2009)
also compares gradient magnitudes, so textures stay distinct at low resolution (Newson et al. 2014).
"""

import logging
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from panoweave.fill.coarse_image import GRADIENT_CHANNELS, CoarseImage
from panoweave.geometry.types import Array
from panoweave.imaging.filters import blur_multichannel, fill_push_pull, resize_multichannel
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

NODE_SPACING = 4  # in cells; the patch of node (i, j) starts at cell (i - 1, j - 1) * NODE_SPACING
PATCH_SIZE = 2 * NODE_SPACING
MAX_HOLE_DEPTH = 12  # in cells, at the coarsest pyramid level
MIN_SOURCE_COUNT = 300  # fully valid patches required in a pyramid level
ITERATIONS_PER_LEVEL = (8, 4, 3, 2)  # coarsest level first
CHUNK_SIZE = 512  # patches per batch, sized for the CPU cache

# The data cost is the log of the squared difference, so these costs weigh equally in smooth and textured regions.
SEAM_COST = 0.1  # per neighbor with a different offset
DISTANCE_COST = (3.0, 8.0)  # (x, y) per image side; content varies faster vertically
GRADIENT_WEIGHT = 0.8
MEAN_COLOR_WEIGHT = 1.5  # ties patch means to the smooth fill, so borders do not drift
MAX_COLOR_OFFSET = 0.3  # per copied patch, so that color gradients stay smooth
NEIGHBOR_OFFSETS = ((0, 1), (1, 0), (0, -1), (-1, 0))
_HANN_WINDOW = np.sin((np.arange(PATCH_SIZE, dtype=np.float32) + 0.5) * np.pi / PATCH_SIZE) ** 2
PATCH_WEIGHTS = np.outer(_HANN_WINDOW, _HANN_WINDOW).reshape(-1, 1)  # overlapping windows sum to 1
FULL_COVERAGE = 0.99999  # coverage threshold of a cell with no missing pixel


class PatchMatchResult(NamedTuple):
    colors: Array  # colors of the coarse image, with the holes inpainted
    offsets: Array  # (rows, columns, 2) node-to-source (dy, dx) in cells; 0 if none


def run_patchmatch(coarse_image: CoarseImage, prior: Array | None, executor: Executor) -> PatchMatchResult:
    """Find a source patch for each hole patch of `coarse_image`.

    `prior`, an image of the same region at any resolution, sets the low-frequency content of the holes.
    """
    color_std = float(coarse_image.colors[coarse_image.valid_mask].std()) + 1e-6
    # Gradient magnitudes are compared by ratio, with a floor near the noise level of a clear sky.
    pyramid = [CoarseImage(coarse_image.values / color_std, coarse_image.coverage)]
    pyramid[0].gradient_magnitude[:] = GRADIENT_WEIGHT * np.log1p(coarse_image.gradient_magnitude / (0.03 * color_std))
    priors = [None if prior is None else resize_multichannel(prior, coarse_image.size) / color_std]
    while (
        _compute_hole_depth(pyramid[-1].valid_mask).max() > MAX_HOLE_DEPTH
        and _compute_source_mask(downsampled := pyramid[-1].halve_resolution()).sum() >= MIN_SOURCE_COUNT
    ):
        pyramid.append(downsampled)
        priors.append(None if priors[-1] is None else resize_multichannel(priors[-1], downsampled.size))

    logger.debug("coarse_size=%s level_count=%d", coarse_image.size, len(pyramid))
    rng, coarser_level = np.random.default_rng(0), None
    for level_index in range(len(pyramid)):
        size = pyramid[-1].size
        level = _PatchMatchLevel(pyramid.pop(), priors.pop(), 0 if prior is None else size[0] / prior.shape[1], rng)
        if level.source_mask.any() and len(level.nodes):
            level.initialize_offsets(coarser_level)
            for _ in range(ITERATIONS_PER_LEVEL[min(level_index, len(ITERATIONS_PER_LEVEL) - 1)]):
                level.update_offsets(search_radius=PATCH_SIZE if coarser_level else max(size))
                level.average_patches()
                executor.job.report_progress()
        coarser_level = level
    return PatchMatchResult(level.values[level.interior][..., :-GRADIENT_CHANNELS] * color_std, level.offsets)


def _compute_hole_depth(valid_mask: Array) -> Array:
    """Return the distance from each cell to the nearest valid cell."""
    return cv2.distanceTransform((~valid_mask).view(np.uint8), cv2.DIST_L2, 3)


def _compute_source_mask(coarse_image: CoarseImage) -> Array:
    """Return a mask of the cells that are the top-left corner of a fully valid patch."""
    full_mask = (coarse_image.coverage > FULL_COVERAGE).view(np.uint8)
    kernel = np.ones((PATCH_SIZE, PATCH_SIZE), np.uint8)
    return cv2.erode(full_mask, kernel, anchor=(0, 0), borderType=cv2.BORDER_CONSTANT, borderValue=(0,)) > 0


def _split_into_chunks(nodes: Array) -> list[Array]:
    return [nodes[start : start + CHUNK_SIZE] for start in range(0, len(nodes), CHUNK_SIZE)]


def _get_patch_view(values: Array) -> Array:
    """Return a sliding-window view of `values`, shape (rows, columns, PATCH_SIZE, PATCH_SIZE * channels)."""
    channel_count = values.shape[2]
    windows: Array = sliding_window_view(values.reshape(len(values), -1), (PATCH_SIZE, PATCH_SIZE * channel_count))
    return windows[:, ::channel_count]


class _PatchMatchLevel:
    """One pyramid level, padded to contain the patch of every node."""

    def __init__(
        self, coarse_image: CoarseImage, prior: Array | None, prior_cell_size: float, rng: np.random.Generator
    ) -> None:
        width, height = coarse_image.size
        padded = coarse_image.pad_cells(
            NODE_SPACING, NODE_SPACING + -width % NODE_SPACING, NODE_SPACING + -height % NODE_SPACING
        )
        self.interior = np.s_[NODE_SPACING : NODE_SPACING + height, NODE_SPACING : NODE_SPACING + width]
        self.prior, self.prior_cell_size, self.rng = prior, prior_cell_size, rng
        self.valid_mask, self.source_mask = padded.valid_mask, _compute_source_mask(padded)
        self.source_positions = np.argwhere(self.source_mask).astype(np.int32)
        self.distance_cost = np.array(DISTANCE_COST[::-1]) / np.sqrt(width * height)

        hole_mask = np.zeros_like(self.valid_mask)
        hole_mask[self.interior] = coarse_image.coverage <= FULL_COVERAGE
        hole_patches = sliding_window_view(hole_mask, (PATCH_SIZE, PATCH_SIZE))[::NODE_SPACING, ::NODE_SPACING]
        target_mask = hole_patches.any((2, 3))
        self.nodes = np.argwhere(target_mask)
        self.offsets = np.zeros((*target_mask.shape, 2), np.int64)
        # Valid cells have full confidence; the padding has almost none.
        self.confidence = np.full(self.valid_mask.shape, 1e-3, np.float32)
        hole_confidence = 0.1 + 0.4 * 0.8 ** _compute_hole_depth(coarse_image.valid_mask)
        self.confidence[self.interior] = np.where(coarse_image.valid_mask, 1, hole_confidence)
        near_hole_mask = cv2.dilate((~self.valid_mask).view(np.uint8), np.ones((3, 3), np.uint8)) > 0
        self.border_mask = self.valid_mask & near_hole_mask
        self.values = fill_push_pull(padded.values, self.valid_mask)
        del coarse_image, padded, hole_confidence  # the finest level determines peak memory
        self._update_hole_values(self.values.copy())
        self.patch_means = cv2.blur(
            self.values, (PATCH_SIZE, PATCH_SIZE), anchor=(0, 0), borderType=cv2.BORDER_REPLICATE
        )

    def initialize_offsets(self, coarser_level: "_PatchMatchLevel | None") -> None:
        """Initialize offsets and hole values from `coarser_level`, or with random offsets if it is None."""
        offsets = self._sample_random_offsets(self.nodes)
        if coarser_level:
            coarser_nodes = np.minimum(self.nodes // 2, np.array(coarser_level.offsets.shape[:2]) - 1)
            inherited = 2 * coarser_level.offsets[tuple(coarser_nodes.T)]
            offsets = np.where(self._is_valid_source(self.nodes, inherited)[:, None], inherited, offsets)
        self.offsets[tuple(self.nodes.T)] = offsets
        if coarser_level:
            values, coarser_values = self.values[self.interior], coarser_level.values[coarser_level.interior]
            height, width = values.shape[:2]
            size = 2 * coarser_values.shape[1], 2 * coarser_values.shape[0]
            hole_mask = ~self.valid_mask[self.interior][..., None]
            np.copyto(values, resize_multichannel(coarser_values, size)[:height, :width], where=hole_mask)
            self.average_patches()

    def update_offsets(self, search_radius: int) -> None:
        """Run one iteration of propagation and random search, in checkerboard order."""
        patches = _get_patch_view(self.values)
        confidences = _get_patch_view(np.broadcast_to(self.confidence[..., None], self.values.shape))
        for parity in range(2):
            padded_offsets = np.pad(self.offsets, ((1, 1), (1, 1), (0, 0)))
            for nodes in _split_into_chunks(self.nodes[self.nodes.sum(1) % 2 == parity]):
                neighbor_offsets = np.stack(
                    [padded_offsets[tuple((nodes + direction + 1).T)] for direction in NEIGHBOR_OFFSETS]
                )
                self.offsets[tuple(nodes.T)] = self._find_best_offsets(
                    nodes, neighbor_offsets, search_radius, patches, confidences
                )

    def _find_best_offsets(
        self, nodes: Array, neighbor_offsets: Array, search_radius: int, patches: Array, confidences: Array
    ) -> Array:
        targets, weights = patches[tuple(nodes.T * NODE_SPACING)], confidences[tuple(nodes.T * NODE_SPACING)]
        weights /= weights.sum((1, 2), keepdims=True)
        target_means = self.patch_means[tuple(nodes.T * NODE_SPACING)]
        best_offsets, best_costs = np.zeros_like(nodes), np.full(len(nodes), np.inf)

        def evaluate_offsets(offsets: Array) -> None:
            indices = np.flatnonzero(self._is_valid_source(nodes, offsets) & (offsets != best_offsets).any(1))
            offsets = offsets[indices]
            sources = tuple((nodes[indices] * NODE_SPACING + offsets).T)
            error = np.einsum("nij,nij->n", (patches[sources] - targets[indices]) ** 2, weights[indices])
            mean_error = ((self.patch_means[sources] - target_means[indices]) ** 2).mean(1)
            cost = np.log(error + MEAN_COLOR_WEIGHT * mean_error + 1e-4)
            cost += np.hypot(*(offsets * self.distance_cost).T)
            cost += SEAM_COST * (neighbor_offsets[:, indices] != offsets).any(2).sum(0)
            improved = cost < best_costs[indices]
            best_offsets[indices[improved]], best_costs[indices[improved]] = offsets[improved], cost[improved]

        for offsets in (self.offsets[tuple(nodes.T)], *neighbor_offsets, self._sample_random_offsets(nodes)):
            evaluate_offsets(offsets)
        evaluate_offsets(best_offsets * (1, 0) + self._sample_random_offsets(nodes) * (0, 1))
        for radius in (search_radius >> exponent for exponent in range(search_radius.bit_length())):
            evaluate_offsets(best_offsets + self.rng.integers(-radius, radius + 1, nodes.shape))
        return best_offsets

    def average_patches(self) -> None:
        """Set each hole cell to the weighted mean of the four source patches that overlap it."""
        height, width, channel_count = self.values.shape
        patches, mean = _get_patch_view(self.values), self.values.copy()
        blocks = mean.reshape(height // NODE_SPACING, NODE_SPACING, width // NODE_SPACING, NODE_SPACING * channel_count)
        for nodes in _split_into_chunks(self.nodes):
            sources = nodes * NODE_SPACING + self.offsets[tuple(nodes.T)]
            differences = patches[tuple(sources.T)] - patches[tuple(nodes.T * NODE_SPACING)]
            differences = differences.reshape(len(nodes), -1, channel_count)
            mean_differences = PATCH_WEIGHTS.T / PATCH_WEIGHTS.sum() @ differences
            color_offsets = mean_differences.clip(-MAX_COLOR_OFFSET, MAX_COLOR_OFFSET)
            color_offsets[..., -GRADIENT_CHANNELS:] = 0
            updates = (differences - color_offsets) * PATCH_WEIGHTS
            quadrants = updates.reshape(-1, 2, NODE_SPACING, 2, NODE_SPACING * channel_count)
            for dy, dx in np.ndindex(2, 2):
                blocks[nodes[:, 0] + dy, :, nodes[:, 1] + dx] += quadrants[:, dy, :, dx]
        self._update_hole_values(mean)

    def _update_hole_values(self, proposal: Array) -> None:
        """Copy `proposal` into the holes, with its colors corrected to match the prior and the hole borders."""
        colors = proposal[..., :-GRADIENT_CHANNELS]
        if self.prior is not None:
            sigma = max(self.prior_cell_size, 0.3)
            colors[self.interior] += blur_multichannel(self.prior - colors[self.interior], sigma)
        colors += fill_push_pull(self.values[..., :-GRADIENT_CHANNELS] - colors, self.border_mask)
        np.copyto(self.values, proposal, where=~self.valid_mask[..., None])

    def _sample_random_offsets(self, nodes: Array) -> Array:
        source_indices = self.rng.integers(len(self.source_positions), size=len(nodes))
        offsets: Array = self.source_positions[source_indices] - nodes * NODE_SPACING
        return offsets

    def _is_valid_source(self, nodes: Array, offsets: Array) -> Array:
        # The padding contains no source, so positions clipped into it are rejected.
        positions = np.clip(nodes * NODE_SPACING + offsets, 0, np.array(self.source_mask.shape) - 1)
        is_valid: Array = self.source_mask[tuple(positions.T)]
        return is_valid
