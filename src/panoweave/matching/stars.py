"""Matching of star fields by point geometry, since their descriptors are not distinctive."""

import math

import numpy as np

from panoweave.features.stars import detect_stars
from panoweave.geometry.transforms import transform_points
from panoweave.geometry.types import Points
from panoweave.inputs.preview import get_preview
from panoweave.matching.descriptors import PutativeMatches
from panoweave.matching.estimators.geometric_hashing import MAX_HASHED_POINT_COUNT, match_positions
from panoweave.matching.estimators.hough import estimate_hough
from panoweave.model.photo import Photo
from panoweave.numerics.neighbors import find_nearest_neighbors
from panoweave.runtime.cache import CacheKey, get_pixel_cache

MIN_STAR_COUNT = 15
MIN_INLIER_COUNT = 8
INLIER_TOLERANCE = 0.006  # fraction of the diagonal; a random match has probability <= 1/15
_STARS_KEY = CacheKey[Points]("stars")


def is_star_field(photo: Photo) -> bool:
    return len(_get_star_positions(photo)) >= MIN_STAR_COUNT


def match_stars(photo_a: Photo, photo_b: Photo) -> PutativeMatches:
    """Return the star matches, which are empty unless both photos are star fields."""
    max_count = MAX_HASHED_POINT_COUNT if is_star_field(photo_a) and is_star_field(photo_b) else 0
    stars_a, stars_b = _get_star_positions(photo_a)[:max_count], _get_star_positions(photo_b)[:max_count]
    hash_matches = match_positions(stars_a, stars_b, (photo_a.size, photo_b.size))
    tolerance = INLIER_TOLERANCE * math.hypot(*photo_b.size)
    model = estimate_hough(hash_matches, "similarity", tolerance, np.random.default_rng(0))
    if model is None:
        return hash_matches
    # Triangles cut by a photo border get no votes, so match the remaining stars with the model.
    transferred = transform_points(model, stars_a)
    nearest_indices = find_nearest_neighbors(transferred, stars_b, 1)[:, 0]
    inliers = np.hypot(*(transferred - stars_b[nearest_indices]).T) < tolerance
    in_overlap = ((transferred >= 0) & (transferred < photo_b.size)).all(1)
    if inliers.sum() < max(MIN_INLIER_COUNT, in_overlap.sum() / 2):
        return hash_matches
    source, target = stars_a[inliers], stars_b[nearest_indices[inliers]]
    return PutativeMatches(source, target, np.ones(len(source)), np.zeros(len(source)), hash_matches.photo_sizes)


def _get_star_positions(photo: Photo) -> Points:
    def compute_positions() -> Points:
        preview = get_preview(photo)
        stars = detect_stars(preview.gray.pixels, preview.valid_mask.pixels if preview.valid_mask else None)
        return preview.gray.to_photo(stars[:MAX_HASHED_POINT_COUNT])

    return get_pixel_cache().get_or_create(photo, _STARS_KEY, compute_positions)
