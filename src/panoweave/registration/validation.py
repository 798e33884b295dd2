"""Validation of camera fits."""

import math
from collections.abc import Sequence

import numpy as np

from panoweave.alignment.fitting import CameraFit, compute_held_out_errors
from panoweave.alignment.leveling.planar import level_planar_cameras, measure_keystone
from panoweave.alignment.overlap import compute_covered_fraction, is_in_view, sample_grid_points
from panoweave.geometry.camera import Camera
from panoweave.model.matches import MatchOrigin
from panoweave.registration.exclusions import Exclusion, ExclusionCode

MAX_FIT_ERROR = 15.0  # in thousandths of the photo diagonal
PARALLAX_ERROR_THRESHOLD = 5.0
MAX_HALF_ANGLE_RADIANS = math.radians(135)  # from the optical axis to the corner
MAX_STRETCH_RATIO = 12.0  # of a photo side in a planar mosaic to the median side
MIN_SINGLE_VIEW_COVERAGE = 0.93

_DIVERGED_FIT = Exclusion(ExclusionCode.DIVERGED_FIT, "no camera poses fit its matches")
_ORBIT = Exclusion(
    ExclusionCode.ORBIT,
    "the camera orbited the subject instead of rotating at one position; use `panoweave scene` for such photos",
)
_IMPLAUSIBLE_LENS = Exclusion(
    ExclusionCode.IMPLAUSIBLE_LENS, "its matches imply an impossible lens, so they are probably false"
)
_OVERSTRETCHED = Exclusion(
    ExclusionCode.OVERSTRETCHED, "a planar mosaic would stretch it excessively; try --motion rotation"
)


def find_fit_failure(fit: CameraFit, is_motion_forced: bool) -> Exclusion | None:
    """Return why `fit` is invalid, or None if it is valid.

    `is_motion_forced` relaxes the checks, since the user chose a motion model that may not suit the photos.
    """
    cameras = list(fit.cameras.values())
    if not all(np.isfinite(camera.world_from_camera).all() for camera in cameras):
        return _DIVERGED_FIT
    if not is_motion_forced and _is_orbit(fit, cameras):
        return _ORBIT
    if fit.motion == "rotation":
        if any(map(_has_implausible_lens, cameras)):
            return _IMPLAUSIBLE_LENS
    elif _is_overstretched(list(level_planar_cameras(fit.cameras, fit.motion).values())):
        return _OVERSTRETCHED
    tracked_ratios = [
        1 if edge.origin is MatchOrigin.GIVEN else edge.tracked_ratio for edge in fit.pair_matches.values()
    ]
    is_well_tracked = np.median(tracked_ratios or [0]) > (0.2 if len(cameras) == 2 else 0.33)
    max_error = (MAX_FIT_ERROR if is_well_tracked else PARALLAX_ERROR_THRESHOLD) * (3 if is_motion_forced else 1)
    if fit.mean_error > max_error:
        return Exclusion(
            ExclusionCode.HIGH_REPROJECTION_ERROR,
            f"its reprojection error is {fit.mean_error / 10:.1f}% of the photo diagonal, above the limit of "
            f"{max_error / 10:.1f}%: the camera position changed too much, or a pattern repeats",
        )
    return None


def is_single_view(cameras: Sequence[Camera]) -> bool:
    """Return whether `cameras` together cover barely more than one of them does."""
    if len(cameras) > 8 and compute_covered_fraction([cameras[0], cameras[-1]], [cameras[len(cameras) // 2]]) < 0.7:
        return False
    first, others = cameras[:1], cameras[1:]
    if not all(compute_covered_fraction([camera], first) > MIN_SINGLE_VIEW_COVERAGE for camera in others):
        return False
    return compute_covered_fraction(first, others) > MIN_SINGLE_VIEW_COVERAGE


def _has_implausible_lens(camera: Camera) -> bool:
    lens = camera.lens
    return lens.half_field_of_view > MAX_HALF_ANGLE_RADIANS or lens.focal < 0.15 * lens.radius


def _is_orbit(fit: CameraFit, cameras: Sequence[Camera]) -> bool:
    """Return whether most cameras observe one point from different sides."""
    if len(cameras) < 5 or fit.is_strip:
        return False
    if fit.motion == "homography":
        # Oblique views of one plane, such as a document, have keystone but no point off the plane.
        has_parallax = (measure_keystone(fit.cameras) > 0.15 or fit.mean_error > PARALLAX_ERROR_THRESHOLD / 2) and (
            np.percentile(compute_held_out_errors(fit, fit.pair_matches), 85) > PARALLAX_ERROR_THRESHOLD
        )
    else:
        has_parallax = fit.mean_error > PARALLAX_ERROR_THRESHOLD
    if not has_parallax:
        return False
    sampled_cameras = cameras[:: len(cameras) // 20 + 1]
    rays = np.concatenate([camera.unproject_points(sample_grid_points(camera, 5)) for camera in sampled_cameras])
    return bool(np.mean([is_in_view(camera, rays) for camera in cameras], axis=0).max() > 0.75)


def _is_overstretched(cameras: Sequence[Camera]) -> bool:
    rays = np.array(
        [camera.unproject_points(camera.lens.sample_grid(2))[[0, 0, 1, 1], [0, 1, 1, 0]] for camera in cameras]
    )
    if (rays[..., 2] <= 0).any():
        return True
    corners = rays[..., :2] / rays[..., 2:]
    side_lengths = np.linalg.norm(corners - np.roll(corners, 1, axis=1), axis=2)
    return bool(
        side_lengths.max() > MAX_STRETCH_RATIO * np.median(side_lengths)
        or side_lengths.min() < np.median(side_lengths) / MAX_STRETCH_RATIO**2
    )
