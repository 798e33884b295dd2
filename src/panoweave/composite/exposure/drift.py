"""Compensates the exposure and white balance changes of a rig's cameras after gains were solved on one frame."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.types import Array, Image, Pair

_POINTS_PER_SIDE = 96
_MIN_POINT_COUNT = 30
_VALID_LEVELS = (8, 247)
_SMOOTHING_RATE = 0.15  # per frame, for changes within the measurement noise
_STEP_SIZE = 0.04  # log gain; a larger change is followed at once


class ExposureDriftTracker:
    """Keeps the color ratio of each overlap at its value in `reference_frames`, which are uint8 RGB."""

    def __init__(self, cameras: Sequence[Camera], reference_frames: Sequence[Image]) -> None:
        self._samples = {
            pair: points for pair in combinations(range(len(cameras)), 2) if (points := _sample_overlap(cameras, pair))
        }
        self._incidence = np.zeros((len(self._samples), len(cameras)))
        for row, pair in enumerate(self._samples):
            self._incidence[row, pair] = (-1, 1)
        self._reference_ratios = self._measure_log_ratios(reference_frames)
        self._log_gains: Array | None = None

    def update_gains(self, frames: Sequence[Image]) -> Array:
        """Return the gains for the next `frames`, shape (camera_count, 3)."""
        changes = self._measure_log_ratios(frames) - self._reference_ratios
        is_valid = np.isfinite(changes).all(1)
        target = np.linalg.lstsq(self._incidence[is_valid], changes[is_valid])[0]
        target -= np.median(target, axis=0)  # the majority keeps its exposure
        previous = target if self._log_gains is None else self._log_gains
        rates = np.clip((np.abs(target - previous).max(1, keepdims=True) / _STEP_SIZE) ** 2, _SMOOTHING_RATE, 1)
        self._log_gains = log_gains = previous + rates * (target - previous)
        return np.asarray(np.exp(log_gains))

    def _measure_log_ratios(self, frames: Sequence[Image]) -> Array:
        """Return the log color ratio of each overlap, shape (pair_count, 3); NaN if it is clipped."""
        ratios = np.full((len(self._samples), 3), np.nan)
        for row, (pair, pixel_indices) in enumerate(self._samples.items()):
            colors = np.array(
                [frames[index][indices] for index, indices in zip(pair, pixel_indices, strict=True)], float
            )
            colors = colors[:, ((colors > _VALID_LEVELS[0]) & (colors < _VALID_LEVELS[1])).all((0, 2))]
            if colors.shape[1] >= _MIN_POINT_COUNT:
                # The interquartile mean ignores moving objects, and has no quantization steps, unlike the median.
                log_ratios = np.sort(np.log(colors[0] / colors[1]), axis=0)
                ratios[row] = log_ratios[len(log_ratios) // 4 : -(len(log_ratios) // 4)].mean(0)
        return ratios


def _sample_overlap(cameras: Sequence[Camera], pair: Pair) -> list[tuple[Array, Array]]:
    """Return the (rows, columns) of common points in each camera of `pair`; empty if they overlap too little."""
    camera_a, camera_b = (cameras[index] for index in pair)
    points_a = camera_a.lens.sample_grid(_POINTS_PER_SIDE, 0.005).reshape(-1, 2)
    points_b = camera_b.project_rays(camera_a.unproject_points(points_a))
    is_shared = camera_b.lens.compute_border_distance(points_b) > 1
    if is_shared.sum() < _MIN_POINT_COUNT:
        return []
    rounded = [np.rint(points[is_shared]).astype(int) for points in (points_a, points_b)]
    return [(points[:, 1], points[:, 0]) for points in rounded]
