"""Limits on gain maps that keep clipped pixels white and keep highlight detail from clipping.

The limits are met by an exposure anchor and a smooth correction that overlapping photos share, so they cause no step
at a seam and cost nothing per output pixel.
"""

import logging
import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.composite.exposure.clipping import CLIPPED_LEVEL, compute_clipped_channel_gains, estimate_clipped_level
from panoweave.composite.exposure.samples import OverlapSamples
from panoweave.composite.layer import Layer
from panoweave.composite.pixel_format import PixelFormat
from panoweave.geometry.types import Array, Image
from panoweave.imaging.raster import convert_pixels, get_white_level
from panoweave.inputs.preview import get_thumbnail
from panoweave.runtime.executor import Executor, remote_task

logger = logging.getLogger(__name__)

BRIGHTEST_CHANNEL_WEIGHT = 0.75  # in the lightness of a pixel; the darkest channel has the rest
# The largest output level for a source highlight of each level: a shoulder that leaves room for small glints.
SHOULDER_SOURCE_LEVELS, SHOULDER_OUTPUT_LEVELS = (228, 240), (246, 254)
GLINT_MEAN_RATIOS = (0.5, 0.75)  # of a node's mean to its peak lightness, over which thin highlights cease to count
MIN_LOG_WHITE_LEVEL = -0.065  # of clipped pixels in the output: 239 of 255
HALF_RATE_WHITE_FRACTION = 0.026  # of a node's area, so that a glint has little effect
UPPER_RATE = 0.885  # see `_GainLimits.lower_rates`
HALF_TINT_FRACTION = 0.05  # white fraction at which the white balance correction is halved
HALF_TINT_CORRECTION = 0.15  # log gain correction at which the white balance correction is halved
OVERLAP_WEIGHT = 0.5  # of each of a node's two counterparts; each of its four grid neighbors has weight 1
DECAY_LENGTH = 0.15  # of a correction, as a fraction of the photo size
MIN_ANCHOR, MAX_ANCHOR = -0.02, 0.05  # log gain of the whole panorama: −0.06 to 0.16 stops
ANCHOR_PRIOR_WEIGHT, ANCHOR_WHITE_WEIGHT = 0.1, 10  # per node, relative to a violated upper limit
_ITERATION_COUNT, _MOMENTUM, _DAMPING = 40, 0.6, 0.7
_SAMPLES_PER_CELL = 4


class _GainLimits(NamedTuple):
    """Soft limits on the log gain correction of each node, shape (photo_count, grid_size, grid_size)."""

    lower: Array
    lower_rates: Array  # the fraction of a violation of `lower` that one iteration removes
    upper: Array


def compute_highlight_corrections(
    layers: Sequence[Layer],
    samples: OverlapSamples,
    log_gain_maps: Array,
    pixel_format: PixelFormat,
    executor: Executor,
) -> Array:
    """Return the term to add to `log_gain_maps`, shape (photo_count, grid_size², channel_count)."""
    if log_scale := math.log(pixel_format.white_level / get_white_level(pixel_format.dtype)):
        samples = replace(  # relative to the clipping level
            samples,
            node_log_intensities=samples.node_log_intensities + log_scale,
            other_log_intensities=samples.other_log_intensities + log_scale,
        )
    measurements = executor.map_tasks(_measure_highlights, [(layer, samples.grid_size) for layer in layers])
    peak_levels, white_fractions = np.stack(measurements, 1)
    log_gains = np.moveaxis(log_gain_maps, -1, 0).astype(np.float32, order="C").reshape(-1, *peak_levels.shape)
    brightness = log_gains.mean(0)
    tints = (log_gains - brightness) / (1 + white_fractions / HALF_TINT_FRACTION)
    # With this correction, the smallest channel gain is 1: white stays white, whatever the white balance.
    neutral_corrections = -brightness - tints.min(0)
    max_levels = np.interp(peak_levels, SHOULDER_SOURCE_LEVELS, SHOULDER_OUTPUT_LEVELS).astype(np.float32)
    headroom = np.log(max_levels / np.maximum(peak_levels, 1)) - brightness
    # Under an overcast sky that other photos resolve, pure white would be a bright spot.
    is_white, other_log_intensities = white_fractions.ravel() > 0.5, samples.other_log_intensities.mean(1)
    log_white_level = estimate_clipped_level(samples, is_white, other_log_intensities, brightness.ravel())
    limits = _GainLimits(
        neutral_corrections + max(log_white_level, MIN_LOG_WHITE_LEVEL),
        white_fractions / (white_fractions + HALF_RATE_WHITE_FRACTION),
        np.maximum(headroom, neutral_corrections),
    )
    anchor = _select_anchor(limits)
    logger.debug("log_white_level=%.3f anchor=%.3f", log_white_level, anchor)
    corrections = _relax_corrections(limits, anchor, *_select_counterparts(samples, brightness.ravel()))
    # The white balance was fitted to midtones, and does not hold in highlights that need a very different gain.
    tints /= 1 + ((corrections - anchor) / HALF_TINT_CORRECTION) ** 2
    corrected_log_gains = (brightness + corrections + tints).reshape(len(log_gains), -1)
    corrected_log_gains += compute_clipped_channel_gains(samples, corrected_log_gains)
    return np.asarray(corrected_log_gains.T.reshape(log_gain_maps.shape) - log_gain_maps)


def compute_clipped_mask(pixels: Image) -> Array:
    """Return 255 where every channel of the integer `pixels` is clipped; float pixels never are."""
    white_level = get_white_level(pixels.dtype) if pixels.dtype.kind == "u" else np.inf
    return cv2.inRange(pixels, (CLIPPED_LEVEL / 255 * white_level,) * 4, (white_level,) * 4)


@remote_task
def _measure_highlights(layer: Layer, grid_size: int) -> Array:
    """Return the peak lightness, of 255, and the white fraction of the area that each gain node affects."""
    side_length = _SAMPLES_PER_CELL * (grid_size - 1)
    # `cv2.INTER_AREA` is fast only for an integer ratio.
    pixels = convert_pixels(cv2.resize(get_thumbnail(layer.photo).pixels, (4 * side_length,) * 2), np.uint8, 1)
    darkest, brightest = (reduce(operation, cv2.split(pixels)) for operation in (cv2.min, cv2.max))
    lightness = cv2.addWeighted(darkest, 1 - BRIGHTEST_CHANNEL_WEIGHT, brightest, BRIGHTEST_CHANNEL_WEIGHT, 0)
    planes = cv2.merge([lightness, cv2.dilate(lightness, np.ones((3, 3), np.uint8)), compute_clipped_mask(darkest)])
    planes = cv2.resize(planes, (side_length, side_length), interpolation=cv2.INTER_AREA).astype(np.float32)
    if layer.signed_distance:
        points = layer.camera.lens.sample_grid(side_length).astype(np.float32)
        planes *= layer.compute_valid_mask(points)[..., None] > 0
    planes = cv2.copyMakeBorder(planes, 0, 1, 0, 1, cv2.BORDER_REPLICATE)
    window_size = (_SAMPLES_PER_CELL + 2,) * 2
    nodes = np.s_[::_SAMPLES_PER_CELL, ::_SAMPLES_PER_CELL]
    peak_levels, glint_levels, _ = np.moveaxis(cv2.dilate(planes, np.ones(window_size, np.uint8))[nodes], -1, 0)
    mean_levels, _, white_levels = np.moveaxis(cv2.blur(planes, window_size)[nodes], -1, 0)
    # Sky between leaves needs headroom. In an open sky, headroom for a glint would leave a dark spot.
    peak_levels += (glint_levels - peak_levels) * np.interp(mean_levels / (peak_levels + 1), GLINT_MEAN_RATIOS, (1, 0))
    return np.stack([peak_levels, np.maximum(white_levels, 0) / 255])


def _select_anchor(limits: _GainLimits) -> float:
    """Return the log gain of the whole panorama that leaves the least squared violation of `limits`."""
    anchors = np.linspace(MIN_ANCHOR, MAX_ANCHOR, 15, dtype=np.float32)
    is_white = limits.lower_rates > 0
    white_weights = ANCHOR_WHITE_WEIGHT * limits.lower_rates[is_white]
    costs = np.maximum(limits.lower[is_white] - anchors[:, None], 0) ** 2 @ white_weights
    costs += (np.maximum(anchors[:, None] - limits.upper[limits.upper < MAX_ANCHOR], 0) ** 2).sum(1)
    return float(anchors[(costs + ANCHOR_PRIOR_WEIGHT * is_white.size * anchors**2).argmin()])


def _select_counterparts(samples: OverlapSamples, log_gains: Array) -> tuple[Array, Array]:
    """Return two nodes of other photos at each node's position, and by how much they are brighter with `log_gains`.

    Both results have the shape (2, node_count). A node outside the overlaps is its own counterpart.
    """
    counterparts = np.tile(np.arange(log_gains.size), (2, 1))
    differences = np.zeros(counterparts.shape, np.float32)
    for row, step in enumerate((1, -1)):
        nodes, sample_indices = np.unique(samples.node_indices[::step], return_index=True)
        counterparts[row, nodes] = samples.other_node_indices[::step][sample_indices]
        other_log_intensities = samples.other_log_intensities[::step][sample_indices]
        differences[row, nodes] = (other_log_intensities - samples.node_log_intensities[nodes]).mean(1)
    return counterparts, differences + log_gains[counterparts] - log_gains


def _relax_corrections(limits: _GainLimits, anchor: float, counterparts: Array, differences: Array) -> Array:
    """Return smooth corrections within `limits`, in their shape.

    This is a damped Jacobi iteration on a membrane. Away from the limits, it decays to `anchor`.
    """
    nodes, grid_size = np.arange(limits.lower.size).reshape(limits.lower.shape), limits.lower.shape[1]
    shifts = [np.clip(np.arange(grid_size) + step, 0, grid_size - 1) for step in (-1, 1)]
    neighbors = np.array([nodes.take(shift, axis).ravel() for shift in shifts for axis in (1, 2)])
    weight_sum = 4 + 2 * OVERLAP_WEIGHT + (DECAY_LENGTH * grid_size) ** -2
    lower, lower_rates, upper = limits.lower.ravel() - anchor, limits.lower_rates.ravel(), limits.upper.ravel() - anchor
    corrections = previous = np.zeros_like(lower)
    for _ in range(_ITERATION_COUNT):
        values = corrections + _MOMENTUM * (corrections - previous)
        # A counterpart's correction is followed only as far as that makes the two agree: cameras compress highlights.
        other_values = values.take(counterparts)
        targets = np.minimum(
            np.maximum(other_values + differences, np.minimum(other_values, 0)), np.maximum(other_values, 0)
        )
        sums = values.take(neighbors).sum(0) + OVERLAP_WEIGHT * targets.sum(0)
        smoothed = values + _DAMPING * (sums / weight_sum - values)
        smoothed += lower_rates * np.maximum(lower - smoothed, 0) - UPPER_RATE * np.maximum(smoothed - upper, 0)
        previous, corrections = corrections, smoothed
    return corrections.reshape(nodes.shape) + anchor
