"""Selection of the motion model and lens model that best explain the pair matches."""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from msgspec import field

from panoweave.alignment.camera_path import is_sideways_motion
from panoweave.alignment.fitting import COARSE_POINTS_PER_PAIR, CameraFit, compute_held_out_errors, fit_cameras
from panoweave.alignment.intrinsics import (
    LensPriors,
    add_attitude_prior,
    build_fixed_priors,
    build_planar_priors,
    estimate_rotational_priors,
    remove_distortion,
)
from panoweave.alignment.leveling.planar import measure_keystone
from panoweave.alignment.residuals import TiePointBatch, compute_geometric_mean_error, compute_residual_norms
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.transforms import Motion, PlanarMotion, fit_planar_transform, transform_points
from panoweave.geometry.types import Array, Pair, Points
from panoweave.inputs.preview import MAX_PREVIEW_PIXEL_COUNT, compute_pyramid_scale
from panoweave.model.matches import MatchOrigin, PairMatches
from panoweave.model.photo import Photo
from panoweave.numerics.graph import build_adjacency, find_connected_components, select_subgraph, traverse_breadth_first
from panoweave.record import Record

logger = logging.getLogger(__name__)

NARROW_HALF_ANGLE = math.radians(5)  # below it, rotation and translation are indistinguishable
MAX_ERROR_RATIO = 0.7  # error of a more general model relative to the simpler one
MAX_PLANAR_ERROR_RATIO = 0.8  # the same among the planar models, which are nested
MAX_WEAK_ERROR_RATIO = 0.9  # the same, where the more general model has no other support
MAX_FOCAL_RATIO = 1.5  # of the fitted to the EXIF focal length; translation resembles a long lens
MAX_VIEW_DISPLACEMENT = 0.04  # between photos of one view, as a fraction of the diagonal
MIN_ERROR_REDUCTION_PIXELS = 0.25  # in preview pixels; a smaller reduction is invisible
PARALLAX_ERROR = 2.5  # in thousandths of the diagonal; above it, a model does not verify
OFF_PLANE_ERROR = 8.0  # the same for the 85th percentile of the errors
MAX_STRIP_ERROR_RATIO = 2.5  # to the error of a free similarity; above it, the camera rolled or zoomed
MAX_KEYSTONE = 0.12  # photos of a planar scene are nearly fronto-parallel
MAX_PLANAR_ERROR = 1.0  # in thousandths of the diagonal
FISHEYE_TRIAL_ERROR = 4.0  # in thousandths of the diagonal; above it, a fisheye is tried
MAX_RELIABLE_ERROR = 10.0  # in thousandths of the diagonal; above it, poses are meaningless
FISHEYE_TRIAL_TRACKED_RATIO = 0.4  # below it, a fisheye is tried
MIN_ERROR_PIXELS = 0.12  # in preview pixels; a smaller error needs no more general model
MIN_ZOOM_CHANGE = 0.04  # log scale change within a pair that parallax rarely explains
MAX_COMPARED_PHOTO_COUNT = 120  # for more photos, the model is selected on a subgraph


class AlignmentConstraints(Record):
    """User-specified constraints on the alignment."""

    motion: Motion | None = None
    lenses: Mapping[int, Lens] = field(default_factory=dict)
    reference_index: int | None = None  # this photo gets no lens distortion


def fit_best_model(photos: Sequence[Photo], pair_matches: PairMatches, constraints: AlignmentConstraints) -> CameraFit:
    """Fit cameras under `constraints.motion`, or under the best motion model if that is None."""
    selector = MotionModelSelector(photos, pair_matches, constraints)
    if constraints.motion:
        fit = selector.fit_motion(constraints.motion)
    elif len(selector.photo_indices) > MAX_COMPARED_PHOTO_COUNT:
        measured = _select_measured_matches(pair_matches) or pair_matches
        component = find_connected_components(selector.photo_indices, measured)[0]
        start_index = component[len(component) // 2]
        subset = traverse_breadth_first(start_index, build_adjacency(measured), MAX_COMPARED_PHOTO_COUNT)
        subset_fit = MotionModelSelector(photos, select_subgraph(subset, measured), constraints).select_best_fit()
        fit = (selector.fit_strip if subset_fit.is_strip else selector.fit_motion)(subset_fit.motion)
    else:
        fit = selector.select_best_fit()
    logger.debug("Selected model: motion=%s photo_count=%d error=%.3f", fit.motion, len(fit.cameras), fit.mean_error)
    return fit


class MotionModelSelector:
    """Fits and compares the motion models of one connected component, by their errors on held-out tie points."""

    def __init__(self, photos: Sequence[Photo], pair_matches: PairMatches, constraints: AlignmentConstraints) -> None:
        self._photos, self._pair_matches, self._constraints = photos, pair_matches, constraints
        self.photo_indices = sorted({index for pair in pair_matches for index in pair})
        self._measured_matches = _select_measured_matches(pair_matches)
        self._planar_fits: dict[PlanarMotion, CameraFit] = {}
        self._held_out_errors: dict[CameraFit, Array] = {}

    def select_best_fit(self) -> CameraFit:
        if len(self._measured_matches) < len(self._pair_matches):
            return self._select_simplest_planar_fit()
        first_photo = self._photos[self.photo_indices[0]]
        if self._has_single_view():  # the photos do not determine a focal length
            planar = self._select_simplest_planar_fit()
            if planar.motion == "translation" or not (first_photo.capture.focal_length or self._constraints.lenses):
                return planar
        rotational = self.fit_rotational()
        return self._select_planar_fit() if self._has_planar_evidence(rotational) else rotational

    def fit_motion(self, motion: Motion) -> CameraFit:
        return self.fit_rotational() if motion == "rotation" else self.fit_planar(motion)

    def fit_rotational(self) -> CameraFit:
        """Fit the rotation model, with per-photo focal lengths if they reduce the error enough."""
        if self._constraints.lenses:
            return self._fit_model("rotation", build_fixed_priors(self._constraints.lenses, self.photo_indices))
        shared_fit = self._select_lens_model(per_photo_focal=False)
        if len(self.photo_indices) > MAX_COMPARED_PHOTO_COUNT or not (zoom_pairs := self._find_zoom_pairs(shared_fit)):
            return shared_fit
        zoom_fit = self._select_lens_model(per_photo_focal=True)
        is_better = (
            zoom_fit.compute_mean_error(zoom_pairs) < MAX_ERROR_RATIO**2 * shared_fit.compute_mean_error(zoom_pairs)
            and zoom_fit.mean_error < shared_fit.mean_error
        )
        logger.debug("Zoom test: zoom_pair_count=%d per_photo_focal=%s", len(zoom_pairs), is_better)
        return zoom_fit if is_better else shared_fit

    def fit_planar(self, motion: PlanarMotion) -> CameraFit:
        if motion not in self._planar_fits:
            self._planar_fits[motion] = self._fit_model(motion, self._build_planar_priors(motion != "translation"))
        return self._planar_fits[motion]

    def fit_strip(self, motion: Motion) -> CameraFit:
        """Fit a translation or similarity to the dominant depth layer, with every photo nearly upright."""
        return self._fit_model(motion, add_attitude_prior(self._build_planar_priors(allow_distortion=False)))

    def _build_planar_priors(self, allow_distortion: bool) -> LensPriors:
        if self._constraints.lenses:
            return build_fixed_priors(self._constraints.lenses, self.photo_indices)
        return build_planar_priors(self._photos, self.photo_indices, allow_distortion)

    def _has_single_view(self) -> bool:
        """Return whether every photo shows what the others show, at nearly the same pixels."""
        batch = TiePointBatch(self._pair_matches, COARSE_POINTS_PER_PAIR, dict.fromkeys(self.photo_indices))
        diagonal = math.hypot(*self._photos[self.photo_indices[0]].size)
        if np.median(np.abs(batch.points_a - batch.points_b), axis=1).max() > MAX_VIEW_DISPLACEMENT * diagonal:
            return False
        cameras = self.fit_planar("translation").cameras.values()
        centers = [camera.lens.focal * camera.world_from_camera[:2, 2] for camera in cameras]
        return bool(np.ptp(centers, axis=0).max() < MAX_VIEW_DISPLACEMENT * diagonal)

    def _has_planar_evidence(self, rotational: CameraFit) -> bool:
        """Return whether the tie points favor a planar model over `rotational`, which is the default."""
        index, camera = next(iter(rotational.cameras.items()))
        exif_focal, half_angle = self._photos[index].capture.focal_length, camera.lens.half_field_of_view
        is_focal_contradicted = bool(exif_focal and camera.lens.focal > MAX_FOCAL_RATIO * exif_focal)
        is_focal_confirmed = bool(self._constraints.lenses or (exif_focal and not is_focal_contradicted))
        is_narrow, is_wide = half_angle < 2 * NARROW_HALF_ANGLE, _has_obtuse_axis_angle(rotational)
        if is_wide and rotational.mean_error < max(PARALLAX_ERROR, 4 * self._error_floor):
            return False
        error = self._measure_error(rotational)
        is_pair = len(self.photo_indices) == 2
        if is_focal_confirmed:
            is_doubtful = error > 2 * PARALLAX_ERROR and len(self.photo_indices) > 4
        else:
            is_doubtful = is_narrow or is_focal_contradicted or error > PARALLAX_ERROR
        if is_doubtful and not is_wide:
            # Accept the rotation only if its perspective explains what a model without perspective cannot.
            ratio = MAX_ERROR_RATIO if half_angle < NARROW_HALF_ANGLE else MAX_WEAK_ERROR_RATIO
            if is_pair and error > PARALLAX_ERROR:  # a free focal length absorbs part of one pair's parallax
                ratio = MAX_ERROR_RATIO**2
            motions: tuple[PlanarMotion, ...] = ("translation", "similarity", "affine")
            if any(ratio * self._measure_error(self.fit_planar(motion)) < error for motion in motions):
                return True
        error_ratio = MAX_ERROR_RATIO ** (4 if is_focal_confirmed and (is_pair or is_narrow) else 2)
        if rotational.mean_error * error_ratio < self._error_floor:
            return False
        homography_fit = self.fit_planar("homography")
        # A homography absorbs some parallax, so a small set is planar only if its error is negligible.
        is_plausible = measure_keystone(homography_fit.cameras) < MAX_KEYSTONE and (
            len(self.photo_indices) > 4 or homography_fit.mean_error < MAX_PLANAR_ERROR
        )
        if is_wide and not is_plausible:
            return False
        return self._measure_error(homography_fit) < error * (error_ratio if is_plausible else MAX_ERROR_RATIO**5)

    def _select_planar_fit(self) -> CameraFit:
        """Return the simplest planar fit, or a straight strip if the camera moved along a scene with depth.

        There, shear and perspective terms absorb parallax, and accumulate along the path.
        """
        best = self._select_simplest_planar_fit()
        has_parallax = self._measure_error(best) > PARALLAX_ERROR or (
            np.percentile(self._get_held_out_errors(best), 85) > OFF_PLANE_ERROR
            and measure_keystone(best.cameras) > MAX_KEYSTONE
        )
        focal_lengths = [self._photos[index].capture.focal_length for index in self.photo_indices]
        is_strip_possible = has_parallax and len(self.photo_indices) > 2
        if is_strip_possible and is_sideways_motion(self.fit_planar("translation"), focal_lengths[0]):
            strip = self.fit_strip("similarity")
            error = self._measure_error(strip)
            if error < MAX_STRIP_ERROR_RATIO * self._measure_error(self.fit_planar("similarity")):
                translational = self.fit_strip("translation")
                return strip if error < MAX_WEAK_ERROR_RATIO * self._measure_error(translational) else translational
        # A lens sees shear only on an oblique plane, which takes a homography to rectify.
        return self.fit_planar("homography") if best.motion == "affine" and all(focal_lengths) else best

    def _select_simplest_planar_fit(self) -> CameraFit:
        """Return the simplest planar fit whose error no more general one reduces both visibly and significantly."""
        best = self.fit_planar("translation")
        for motion in ("similarity", "affine", "homography"):
            error = self._measure_error(best)
            max_error = min(
                MAX_PLANAR_ERROR_RATIO * error, error - MIN_ERROR_REDUCTION_PIXELS * self._preview_pixel_error
            )
            if max_error > self._error_floor and self._measure_error(self.fit_planar(motion)) < max_error:
                best = self.fit_planar(motion)
        return best

    def _measure_error(self, fit: CameraFit) -> float:
        return float(compute_geometric_mean_error(self._get_held_out_errors(fit).ravel()))

    def _get_held_out_errors(self, fit: CameraFit) -> Array:
        if fit not in self._held_out_errors:
            matches = self._measured_matches
            self._held_out_errors[fit] = compute_held_out_errors(fit, matches) if matches else np.zeros((1, 1))
        return self._held_out_errors[fit]

    def _select_lens_model(self, per_photo_focal: bool) -> CameraFit:
        rectilinear_priors, fisheye_priors, is_fisheye_likely = estimate_rotational_priors(
            self._photos, self._pair_matches, per_photo_focal
        )
        rectilinear_fit = self._fit_model("rotation", rectilinear_priors)
        # With a fisheye lens, one homography fits only a small part of each overlap.
        tracked_ratios = [pair_match.tracked_ratio for pair_match in self._pair_matches.values()]
        is_poorly_tracked = np.median(tracked_ratios) < FISHEYE_TRIAL_TRACKED_RATIO
        is_poor_fit = rectilinear_fit.mean_error > FISHEYE_TRIAL_ERROR and not per_photo_focal
        if not (is_fisheye_likely or is_poorly_tracked or is_poor_fit):
            return rectilinear_fit
        fisheye_fit = self._fit_model("rotation", fisheye_priors)
        max_error = MAX_ERROR_RATIO ** (1 if is_fisheye_likely else 2) * rectilinear_fit.mean_error
        logger.debug("Fisheye test: error=%.3f max_error=%.3f", fisheye_fit.mean_error, max_error)
        return fisheye_fit if fisheye_fit.mean_error < max_error else rectilinear_fit

    def _fit_model(self, motion: Motion, priors: LensPriors) -> CameraFit:
        if (reference_index := self._constraints.reference_index) is not None and reference_index in priors:
            priors[reference_index] = remove_distortion(priors[reference_index])
        fit = fit_cameras(motion, priors, self._pair_matches)
        logger.debug("Fitted model: motion=%s pair_count=%d error=%.3f", motion, len(fit.pair_matches), fit.mean_error)
        return fit

    def _find_zoom_pairs(self, shared_fit: CameraFit) -> list[Pair]:
        """Return the pairs whose tie points span a wider angle in one photo than in the other."""
        batch = TiePointBatch(self._pair_matches, 40, shared_fit.priors)
        variance_a, variance_b = (
            normalize_rays(rays).var(1).sum(1) + 1e-18
            for rays in batch.compute_rays([shared_fit.cameras[i].lens for i in batch.lens_photo_indices])
        )
        has_exif_focal = all(self._photos[i].capture.focal_length for i in self.photo_indices)
        zoom_mask = np.abs(np.log(variance_a / variance_b)) / 2 > MIN_ZOOM_CHANGE * (3 if has_exif_focal else 1)
        return [
            pair
            for pair, is_zoomed in zip(batch.pairs, zoom_mask, strict=True)
            if is_zoomed and pair in shared_fit.pair_errors
        ]

    @cached_property
    def _error_floor(self) -> float:
        """The error of a trimmed homography fit per pair: a lower bound for any model without mesh warps."""
        if not self._measured_matches:
            return 0.0
        batch = TiePointBatch(self._measured_matches, COARSE_POINTS_PER_PAIR, dict.fromkeys(self.photo_indices))
        error_scale = np.array([[1000 / math.hypot(*self._photos[b].size)] for _, b in batch.pairs])

        def compute_errors(points_a: Points, points_b: Points) -> Array:
            """Return the errors of all of `batch` under the homographies fitted to the given points."""
            homographies = fit_planar_transform("homography", points_a, points_b)
            return compute_residual_norms(transform_points(homographies, batch.points_a) - batch.points_b)

        both_points = (batch.points_a, batch.points_b)
        errors = compute_errors(*both_points)
        for _ in range(2):
            inlier_indices = np.argsort(errors, axis=1)[:, :-4, None]
            errors = compute_errors(*(np.take_along_axis(points, inlier_indices, 1) for points in both_points))
        mean_error = float(compute_geometric_mean_error((errors * error_scale).ravel()))
        return max(mean_error, MIN_ERROR_PIXELS * self._preview_pixel_error)

    @cached_property
    def _preview_pixel_error(self) -> float:
        """The size of a preview pixel, in thousandths of the diagonal."""
        size = self._photos[self.photo_indices[0]].size
        return 1000 / (compute_pyramid_scale(size, MAX_PREVIEW_PIXEL_COUNT) * math.hypot(*size))


def _select_measured_matches(pair_matches: PairMatches) -> PairMatches:
    return {pair: pair_match for pair, pair_match in pair_matches.items() if pair_match.origin != MatchOrigin.ASSUMED}


def _has_obtuse_axis_angle(rotational_fit: CameraFit) -> bool:
    """Return whether two optical axes are more than 90° apart, which rules out a planar model."""
    axes = np.array([camera.optical_axis for camera in rotational_fit.cameras.values()])
    return rotational_fit.mean_error < MAX_RELIABLE_ERROR and bool((axes @ axes[np.argmin(axes @ axes[0])]).min() < 0)
