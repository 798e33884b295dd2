"""The output level of clipped channels, estimated from the photos that resolve them."""

import math

import cv2
import numpy as np

from panoweave.composite.exposure.samples import OverlapSamples
from panoweave.geometry.types import Array

CLIPPED_LEVEL = 249  # of 255
LOG_CLIPPED, LOG_CHANNEL_ONSET = math.log(CLIPPED_LEVEL / 255), math.log(220 / 255)  # cameras compress in between
MAX_LOG_WHITE_LEVEL = -0.015  # 251 of 255
WHITE_PRIOR_SAMPLE_COUNT = 8


def compute_clipped_channel_gains(samples: OverlapSamples, log_gains: Array) -> Array:
    """Return the term to add to `log_gains`, shape (channel_count, node_count), where only some channels clip.

    Such a channel is brighter than its value, so a plain gain below 1 turns a pale blue sky green. The channel that
    clips most in each photo is raised to the level that other photos show where it clips.
    """
    clipping = np.clip((samples.node_log_intensities.T - LOG_CHANNEL_ONSET) / (LOG_CLIPPED - LOG_CHANNEL_ONSET), 0, 1)
    channels = zip(clipping == 1, samples.other_log_intensities.T, log_gains, strict=True)
    log_levels = np.array([[estimate_clipped_level(samples, *channel)] for channel in channels])
    excess = np.clip(1.5 * (clipping - clipping.min(0)) - 0.5, 0, 1).reshape(len(clipping), -1, samples.grid_size**2)
    excess *= (np.arange(len(clipping))[:, None] == (excess.sum(2) * np.exp(log_levels)).argmax(0))[..., None]
    # The dilation keeps the full gain up to the edge of the sky. It is less visible on the darker side.
    planes = excess.reshape(-1, samples.grid_size, samples.grid_size)
    for index in np.flatnonzero(planes.any((1, 2))):
        planes[index] = cv2.GaussianBlur(cv2.dilate(planes[index], np.ones((3, 3), np.uint8)), (3, 3), 0)
    return np.asarray(planes.reshape(log_gains.shape) * np.maximum(log_levels - log_gains, 0))


def estimate_clipped_level(
    samples: OverlapSamples, is_clipped: Array, other_log_intensities: Array, log_gains: Array
) -> float:
    """Return the mean log output level that other photos show at the nodes of `is_clipped`; white without evidence."""
    indices = np.flatnonzero(is_clipped[samples.node_indices])
    log_intensities = other_log_intensities[indices]
    log_levels = np.minimum(log_intensities + log_gains[samples.other_node_indices[indices]], 0)
    resolved_sum = log_levels[log_intensities < LOG_CLIPPED].sum()
    return min(float(resolved_sum) / (len(indices) + WHITE_PRIOR_SAMPLE_COUNT), MAX_LOG_WHITE_LEVEL)
