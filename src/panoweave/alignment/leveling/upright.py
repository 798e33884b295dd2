"""Upright correction: the vertical direction from the vanishing point of line segments.

Wave correction supplies the prior. It assumes that the photos have no roll, which few photos cannot verify.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.alignment.leveling.wave_correction import level_cameras
from panoweave.features.lines import detect_line_segments
from panoweave.geometry.rotation import compute_angle_between, normalize_rays
from panoweave.geometry.types import Array, Rays
from panoweave.model.matches import PairMatches
from panoweave.model.photo import Photo
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

MAX_PHOTO_COUNT = 10  # whose segments are used
MAX_CORRECTION_RADIANS = math.radians(40)
INLIER_SIGMA = math.radians(1.0)  # of the angle between a vertical segment and the direction to the vanishing point
REFERENCE_LENGTH = 0.1  # fraction of the photo diagonal at which a segment has weight 1
MAX_OBJECT_WIDTH = math.radians(8)  # of longitude
ROLL_SIGMA = math.radians(1.5)  # of a hand-held camera
COST_PER_RADIAN = 12.0  # of the correction, in segment weights
MIN_SCORE_GAIN, MIN_INLIER_COUNT = 2.0, 8
# The pitch is not corrected if that moves a photo beyond this latitude, and by more than this gain.
MAX_LATITUDE, MAX_LATITUDE_GAIN = math.radians(68), math.radians(10)
_HYPOTHESIS_SEGMENT_COUNT = 36
_PRIOR_DOWN = np.array([0.0, 1.0, 0.0])


class SegmentPlanes(NamedTuple):
    """Line segments as planes through the center of projection, in the world frame."""

    normals: Rays  # (segment_count, 3), unit length
    midpoints: Rays  # unit length
    weights: Array

    def compute_errors(self, directions: Rays) -> Array:
        """Return the sine of each segment's angle to each of the unit `directions`, along a new last axis."""
        return np.asarray(directions @ self.normals.T / np.sqrt(1.01 - (directions @ self.midpoints.T) ** 2))

    def compute_support(self, directions: Rays) -> Array:
        """Return each segment's weight if it points to each of `directions`, less the weight expected by chance."""
        errors = self.compute_errors(directions) / INLIER_SIGMA
        return np.asarray((np.exp(-0.5 * errors**2) - np.exp(-0.5 * (errors / 8) ** 2) / 8) * self.weights)


def apply_upright_correction(
    cameras: Cameras, pair_matches: PairMatches, photos: Sequence[Photo], executor: Executor
) -> Cameras:
    """Rotate the wave-corrected `cameras` so that vertical lines point to +y; unchanged if the evidence is weak."""
    x_axes = np.array([camera.world_from_camera[:, 0] for camera in cameras.values()]) * (1, 0, 1)
    down = estimate_vertical_direction(_collect_segments(cameras, photos, executor), x_axes)
    if down is None:
        return cameras
    upright_cameras = level_cameras(cameras, down, pair_matches)
    if _compute_max_latitude(upright_cameras) > max(MAX_LATITUDE, _compute_max_latitude(cameras) + MAX_LATITUDE_GAIN):
        # A level view of a ceiling or a tower's top would be stretched, so only the roll is corrected.
        return level_cameras(cameras, normalize_rays(down * (1, 1, 0)), pair_matches)
    return upright_cameras


def estimate_vertical_direction(segments: SegmentPlanes, x_axes: Rays) -> Rays | None:
    """Return the down direction, or None unless `segments` outweigh the prior that it is +y.

    `x_axes` are the horizontal components of the cameras' x axes, which a correction should not tilt.
    """

    def compute_scores(directions: Rays) -> Array:
        roll_costs = np.log1p((directions @ x_axes.T / (2 * ROLL_SIGMA)) ** 2).sum(-1) / 2
        angle_costs = COST_PER_RADIAN * compute_angle_between(directions, _PRIOR_DOWN)
        return np.asarray(segments.compute_support(directions).sum(-1) - roll_costs - angle_costs)

    candidates = np.flatnonzero(np.abs(segments.compute_errors(_PRIOR_DOWN)) < math.sin(MAX_CORRECTION_RADIANS))
    if len(candidates) < MIN_INLIER_COUNT:
        return None
    normals = segments.normals[candidates[np.argsort(-segments.weights[candidates], kind="stable")]]
    first, second = np.triu_indices(min(len(normals), _HYPOTHESIS_SEGMENT_COUNT), 1)
    hypotheses = normalize_rays(np.vstack([_PRIOR_DOWN, np.cross(normals[first], normals[second]) + 1e-12]))
    hypotheses *= np.sign(hypotheses[:, 1:2])
    hypotheses = hypotheses[hypotheses[:, 1] > math.cos(MAX_CORRECTION_RADIANS)]
    down = _refine_direction(hypotheses[compute_scores(hypotheses).argmax()], segments, x_axes)
    score_gain = float(compute_scores(down) - compute_scores(_PRIOR_DOWN)) - _compute_max_object_gain(down, segments)
    inlier_count = np.count_nonzero(np.abs(segments.compute_errors(down)) < 2 * INLIER_SIGMA)
    logger.debug("down=%s score_gain=%.1f inlier_count=%d", down, score_gain, inlier_count)
    return down if score_gain > MIN_SCORE_GAIN and inlier_count >= MIN_INLIER_COUNT else None


def _collect_segments(cameras: Cameras, photos: Sequence[Photo], executor: Executor) -> SegmentPlanes:
    indices = sorted(cameras)[:: -(-len(cameras) // MAX_PHOTO_COUNT)]
    segment_lists = executor.map_tasks(detect_line_segments, [(photos[index],) for index in indices])
    rays, lengths = [], []
    for index, segments in zip(indices, segment_lists, strict=True):
        rays.append(cameras[index].unproject_points(segments))
        lengths.append(np.linalg.norm(segments[:, 0] - segments[:, 1], axis=1) / math.hypot(*photos[index].size))
    endpoints, weights = normalize_rays(np.concatenate(rays)), np.concatenate(lengths) / REFERENCE_LENGTH
    is_finite = np.isfinite(endpoints).all((1, 2))
    starts, ends = endpoints[is_finite].swapaxes(0, 1)
    return SegmentPlanes(normalize_rays(np.cross(starts, ends)), normalize_rays(starts + ends), weights[is_finite])


def _refine_direction(down: Rays, segments: SegmentPlanes, x_axes: Rays) -> Rays:
    """Return `down` after iteratively reweighted least squares."""
    for _ in range(8):
        errors, rolls = segments.compute_errors(down) / INLIER_SIGMA, x_axes @ down / ROLL_SIGMA
        weights = segments.weights / (1 + (errors / 1.5) ** 2) ** 2 / (1.01 - (segments.midpoints @ down) ** 2)
        line_information = (segments.normals.T * weights) @ segments.normals / INLIER_SIGMA**2
        roll_information = (x_axes.T / (1 + (rolls / 2) ** 2)) @ x_axes / ROLL_SIGMA**2
        prior_information = roll_information + np.diag(1 - _PRIOR_DOWN) / MAX_CORRECTION_RADIANS**2
        down = np.linalg.eigh(line_information + prior_information)[1][:, 0]
        down *= np.sign(down[1])
    return down


def _compute_max_object_gain(down: Rays, segments: SegmentPlanes) -> float:
    """Return the most support that `down` gains from one narrow sector, such as a pole or a tree, which may lean."""
    gains = segments.compute_support(down) - segments.compute_support(_PRIOR_DOWN)
    x, _, z = (segments.midpoints - np.outer(segments.midpoints @ down, down)).T
    longitudes = np.arctan2(x, z)
    is_near = np.abs(longitudes[:, None] - longitudes) <= MAX_OBJECT_WIDTH / 2
    return float((is_near @ gains).max(initial=0))


def _compute_max_latitude(cameras: Cameras) -> float:
    rays = np.array([camera.unproject_points(camera.lens.sample_grid(5)) for camera in cameras.values()])
    return float(np.arcsin(np.nanmax(np.abs(normalize_rays(rays)[..., 1]))))
