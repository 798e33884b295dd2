"""Detection of exposure brackets: one view captured at several exposures."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from panoweave.alignment.fitting import CameraFit
from panoweave.alignment.overlap import sample_overlap_intensities
from panoweave.geometry.camera import Camera
from panoweave.geometry.types import Pair
from panoweave.imaging.raster import GAMMA
from panoweave.model.matches import PairMatch
from panoweave.model.photo import Photo
from panoweave.numerics.graph import (
    build_adjacency,
    build_maximum_spanning_tree,
    find_connected_components,
    make_pair,
    split_into_subgraphs,
)

logger = logging.getLogger(__name__)

MAX_BRACKET_DISPLACEMENT = 0.04  # fraction of the photo diagonal
MIN_EXIF_RANGE_STOPS = 0.9
MIN_MEASURED_RANGE_STOPS = 1.2  # higher, because auto exposure varies by up to one stop


def find_brackets(photos: Sequence[Photo], camera_fit: CameraFit) -> list[list[int]]:
    """Return the photo indices of each bracket, darkest first."""
    differences = {
        pair: difference
        for pair, pair_match in camera_fit.pair_matches.items()
        if _is_static_pair(photos[pair[0]], pair_match)
        and abs(difference := _estimate_stop_difference(photos, camera_fit, pair)) > 0.25
    }
    brackets = []
    components = find_connected_components(sorted(build_adjacency(differences)), differences)
    for component, edges in zip(components, split_into_subgraphs(components, differences), strict=True):
        stops = _accumulate_stops(edges)
        stop_range = max(stops.values()) - min(stops.values())
        from_exif = _has_distinct_exif_exposures(photos, component)
        min_range = MIN_EXIF_RANGE_STOPS if from_exif else MIN_MEASURED_RANGE_STOPS
        # A slow pan under auto exposure also forms such a component, but drifts from the first view.
        drift = _measure_drift([camera_fit.cameras[index] for index in component])
        logger.debug("Bracket test: photo_indices=%s stop_range=%.2f drift=%.3f", component, stop_range, drift)
        if stop_range > min_range and drift < 1.5 * MAX_BRACKET_DISPLACEMENT:
            brackets.append(sorted(component, key=stops.__getitem__))
    return sorted(brackets)


def _accumulate_stops(differences: Mapping[Pair, float]) -> dict[int, float]:
    """Return the relative exposure of each photo, summed along the smallest `differences`."""
    stops: dict[int, float] = {}
    parents = build_maximum_spanning_tree({pair: -abs(difference) for pair, difference in differences.items()})
    for index, parent in parents.items():
        difference = differences.get(make_pair(index, parent), 0.0)
        stops[index] = stops.get(parent, 0.0) + (difference if index > parent else -difference)
    return stops


def _measure_drift(cameras: Sequence[Camera]) -> float:
    """Return the largest displacement of a principal point in the first photo, as a fraction of its diagonal."""
    first, *others = cameras
    centers = first.project_rays(np.array([other.unproject_points(other.lens.principal_point) for other in others]))
    return float(np.linalg.norm(centers - first.lens.principal_point, axis=1).max()) / math.hypot(*first.lens.size)


def _is_static_pair(photo: Photo, pair_match: PairMatch) -> bool:
    tie_points = pair_match.tie_points[:9]
    displacement = np.abs(tie_points.points_a - tie_points.points_b).mean(0).max()
    return bool(displacement < MAX_BRACKET_DISPLACEMENT * math.hypot(*photo.size))


def _has_distinct_exif_exposures(photos: Sequence[Photo], photo_indices: Sequence[int]) -> bool:
    """Equal EXIF exposures are uninformative: editors copy them to all exposures derived from one raw file."""
    stops = {photos[index].capture.exposure_stops for index in photo_indices}
    return None not in stops and len(stops) > 1


def _estimate_stop_difference(photos: Sequence[Photo], camera_fit: CameraFit, pair: Pair) -> float:
    a, b = pair
    if _has_distinct_exif_exposures(photos, pair):
        return (photos[b].capture.exposure_stops or 0.0) - (photos[a].capture.exposure_stops or 0.0)
    colors = sample_overlap_intensities(photos[a], camera_fit.cameras[a], photos[b], camera_fit.cameras[b])
    intensity_a, intensity_b = (photo_colors.mean(1) for photo_colors in colors)
    if not len(intensity_a):
        return 0.0
    unclipped = (np.minimum(intensity_a, intensity_b) > 0.04) & (np.maximum(intensity_a, intensity_b) < 0.96)
    log_ratios = np.log2((intensity_b + 1e-3) / (intensity_a + 1e-3))
    return GAMMA * float(np.median(log_ratios[unclipped] if unclipped.sum() >= 10 else log_ratios))
