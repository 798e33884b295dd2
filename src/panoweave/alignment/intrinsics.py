"""Initial lens estimates and priors, from EXIF and from tie points."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from panoweave.alignment.bundle_adjustment import FIXED_SIGMA, LensPrior
from panoweave.alignment.residuals import TiePointBatch
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import find_nearest_rotation, normalize_rays
from panoweave.geometry.types import Array
from panoweave.inputs.image_circle import detect_image_circle
from panoweave.model.matches import PairMatches
from panoweave.model.photo import Photo
from panoweave.numerics.graph import build_maximum_spanning_tree, make_pair

LensPriors: TypeAlias = dict[int, LensPrior]

# Prior standard deviations of the log focal length, three distortion terms and the principal point.
RECTILINEAR_SIGMAS = (1.0, 0.04, 0.02, 0.005, 0.01, 0.01)
EXIF_SIGMAS = (0.15, *RECTILINEAR_SIGMAS[1:])
FISHEYE_SIGMAS = (1.0, 0.3, 0.2, 0.1, 0.02, 0.02)
PLANAR_SIGMAS = (FIXED_SIGMA, 0.01, 0.003, FIXED_SIGMA, FIXED_SIGMA, FIXED_SIGMA)
FIXED_LENS_SIGMAS = (FIXED_SIGMA,) * 6
STRIP_ATTITUDE_SIGMA = 0.01

_FOCAL_CANDIDATES = np.geomspace(0.25, 12, 22)  # in photo diagonals
_FISHEYE_HALF_ANGLES = np.radians(np.arange(50, 126, 7.5))  # from the axis to the corner or image circle
_SAMPLED_PAIR_COUNT = 8


def estimate_rotational_priors(
    photos: Sequence[Photo], pair_matches: PairMatches, per_photo_focal: bool
) -> tuple[LensPriors, LensPriors, bool]:
    """Return the best rectilinear priors, the best fisheye priors, and whether a fisheye is likely.

    Photos with equal size, camera and EXIF focal length share a lens, unless `per_photo_focal` is set.
    """
    photo_indices = sorted({index for pair in pair_matches for index in pair})
    if per_photo_focal:
        focals = _estimate_relative_focals(photos, pair_matches)
        representatives = {i: i for i in photo_indices}
    else:
        focals = {i: photos[i].capture.focal_length or 0.0 for i in photo_indices}
        index_by_lens_key: dict[Hashable, int] = {}
        representatives = {
            i: index_by_lens_key.setdefault((photos[i].size, photos[i].capture.camera_id, focals[i]), i)
            for i in photo_indices
        }
    has_exif_focal = not per_photo_focal and all(focals.values())
    base_lenses = {}
    for i in dict.fromkeys(representatives.values()):
        image_circle = detect_image_circle([photos[j] for j in photo_indices if representatives[j] == i])
        offset, circle_radius = image_circle or ((0.0, 0.0), None)
        focal = focals[i] if has_exif_focal or per_photo_focal else math.hypot(*photos[i].size)
        base_lenses[i] = Lens(photos[i].size, focal, principal_point_offset=offset, circle_radius=circle_radius)

    best_pairs = sorted(pair_matches, key=lambda pair: -pair_matches[pair].confidence)[:_SAMPLED_PAIR_COUNT]
    batch = TiePointBatch({pair: pair_matches[pair] for pair in best_pairs}, 24, representatives)
    first_lens = base_lenses[representatives[best_pairs[0][0]]]
    candidates: list[tuple[float, tuple[float, ...]]] = [(1.0, EXIF_SIGMAS)] * has_exif_focal
    candidates += [
        (focal * math.hypot(*first_lens.size) / first_lens.focal, RECTILINEAR_SIGMAS) for focal in _FOCAL_CANDIDATES
    ]
    candidates += [(first_lens.radius / angle / first_lens.focal, FISHEYE_SIGMAS) for angle in _FISHEYE_HALF_ANGLES]

    def build_lens(representative: int, focal_ratio: float, sigmas: tuple[float, ...]) -> Lens:
        scaled = replace(base_lenses[representative], focal=base_lenses[representative].focal * focal_ratio)
        return scaled.to_fisheye() if sigmas is FISHEYE_SIGMAS else scaled

    errors = _compute_rotation_errors(
        batch,
        [[build_lens(representatives[i], *candidate) for i in batch.lens_photo_indices] for candidate in candidates],
    )
    # Barrel distortion and parallax both bias the focal length estimate, so the EXIF value is preferred.
    penalties: dict[tuple[float, ...], float] = {EXIF_SIGMAS: 1, RECTILINEAR_SIGMAS: 2, FISHEYE_SIGMAS: np.inf}
    best_rectilinear = int(np.argmin(errors * [penalties[sigmas] for _, sigmas in candidates]))
    best_fisheye = int(np.argmin(errors * [1 if sigmas is FISHEYE_SIGMAS else np.inf for _, sigmas in candidates]))
    is_fisheye_likely = bool(first_lens.circle_radius or errors[best_fisheye] < 0.7 * errors[best_rectilinear])

    def build_priors(focal_ratio: float, sigmas: tuple[float, ...]) -> LensPriors:
        shared_priors = {i: LensPrior(build_lens(i, focal_ratio, sigmas), sigmas) for i in base_lenses}
        return {i: shared_priors[representatives[i]] for i in photo_indices}

    return build_priors(*candidates[best_rectilinear]), build_priors(*candidates[best_fisheye]), is_fisheye_likely


def build_planar_priors(photos: Sequence[Photo], photo_indices: Sequence[int], allow_distortion: bool) -> LensPriors:
    """Return priors for a planar scene, where the focal length is only a unit shared by all photos."""
    focal = math.hypot(*photos[photo_indices[0]].size)
    sigmas = PLANAR_SIGMAS if allow_distortion else FIXED_LENS_SIGMAS
    priors = {photos[i].size: LensPrior(Lens(photos[i].size, focal), sigmas) for i in photo_indices}
    return {i: priors[photos[i].size] for i in photo_indices}


def add_attitude_prior(priors: LensPriors) -> LensPriors:
    """Return `priors` for a strip, whose photos are nearly upright and equal in scale."""
    replacements = {prior: replace(prior, attitude_sigma=STRIP_ATTITUDE_SIGMA) for prior in priors.values()}
    return {index: replacements[prior] for index, prior in priors.items()}


def build_fixed_priors(lenses: Mapping[int, Lens], photo_indices: Sequence[int]) -> LensPriors:
    """Return priors that hold `lenses` constant."""
    priors = {lenses[i]: LensPrior(lenses[i], FIXED_LENS_SIGMAS) for i in photo_indices}
    return {i: priors[lenses[i]] for i in photo_indices}


def remove_distortion(prior: LensPrior) -> LensPrior:
    """Return `prior` with distortion and principal point offset fixed at zero."""
    sigmas = (prior.standard_deviations[0], *FIXED_LENS_SIGMAS[1:])
    return replace(prior, lens=Lens(prior.lens.size, prior.lens.focal), standard_deviations=sigmas)


def _estimate_relative_focals(photos: Sequence[Photo], pair_matches: PairMatches) -> dict[int, float]:
    """Return focal lengths up to a common factor, from the standard deviation of tie points in each photo."""
    focals: dict[int, float] = {}
    confidences = {pair: pair_match.confidence for pair, pair_match in pair_matches.items()}
    for index, parent in build_maximum_spanning_tree(confidences).items():
        if index == parent:
            focals[index] = math.hypot(*photos[index].size)
        else:
            tie_points = pair_matches[make_pair(index, parent)].tie_points
            variance_a, variance_b = tie_points.points_a.var(0).sum(), tie_points.points_b.var(0).sum()
            focal_ratio = math.sqrt((variance_a + 1e-6) / (variance_b + 1e-6))
            focals[index] = focals[parent] * (focal_ratio if index < parent else 1 / focal_ratio)
    return focals


def _compute_rotation_errors(batch: TiePointBatch, candidates: Sequence[Sequence[Lens]]) -> Array:
    """Return each candidate's error under per-pair rotations, relative to the rays' standard deviation."""
    rays_a, rays_b = normalize_rays(np.array([batch.compute_rays(lenses) for lenses in candidates])).swapaxes(0, 1)
    errors = np.linalg.norm(rays_a @ find_nearest_rotation(rays_a.swapaxes(-1, -2) @ rays_b) - rays_b, axis=-1).mean(-1)
    mean_errors: Array = np.exp(np.log(errors / np.sqrt(rays_b.var(-2).sum(-1) + 1e-18) + 1e-9).mean(-1))
    return mean_errors
