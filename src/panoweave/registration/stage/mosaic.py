"""Conversion of the fitted tile origins of one or more cycles to an `Alignment`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain

import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.types import Pair, Points
from panoweave.matching.phase_correlation import synthesize_tie_points
from panoweave.model.alignment import Alignment
from panoweave.model.photo import Photo
from panoweave.model.warning import AlignmentWarning, WarningKind
from panoweave.registration.finalization import reindex_tie_points
from panoweave.registration.stage.correlation import TileCorrelation
from panoweave.registration.stage.fitting import StageFit

TIE_POINTS_PER_PAIR = 8
STRATEGY_NAME = "windowed correlation"


def create_stage_alignment(
    fits: Sequence[StageFit], cycle_matches: Sequence[Mapping[Pair, TileCorrelation]], reference_photo: Photo | None
) -> Alignment:
    """Return the alignment of `fits`, one per cycle. `cycle_matches` connect each later cycle to the first."""
    photos = [photo for fit in fits for photo in fit.tiles.photos]
    order = sorted(range(len(photos)), key=lambda index: photos[index].input_index)
    new_indices = {index: rank for rank, index in enumerate(order)}
    first_indices = [0, *accumulate(len(fit.origins) for fit in fits)]
    reference_index = next((index for index, photo in enumerate(photos) if photo is reference_photo), None)
    cameras = _create_cameras(photos, np.vstack([fit.origins for fit in fits]), reference_index)

    matches = {
        (first + a, first + b): match
        for fit, first in zip(fits, first_indices, strict=False)
        for (a, b), match in fit.matches.items()
    }
    unverified_groups = list(_find_unverified_groups(fits[0]))
    for fit, first, fit_matches in zip(fits[1:], first_indices[1:], cycle_matches, strict=False):
        matches |= {(a, first + b): match for (a, b), match in fit_matches.items()}
        matched_indices = {b for _, b in fit_matches}
        if indices := [first + i for part in fit.find_components() if matched_indices.isdisjoint(part) for i in part]:
            unverified_groups.append((indices, "no pixels match the first cycle, so the stage gave the position"))
    warnings = tuple(
        AlignmentWarning(
            WarningKind.UNVERIFIED,
            tuple(sorted(new_indices[index] for index in indices)),
            tuple(np.mean([cameras[index].world_from_camera[:, 2] for index in indices[:2]], 0).tolist()),
            message,
        )
        for indices, message in unverified_groups
    )
    tie_points = {
        (a, b): synthesize_tie_points(photos[a].size, photos[b].size, match.offset, TIE_POINTS_PER_PAIR)
        for (a, b), match in matches.items()
    }
    overlapping_indices = {
        first + index
        for fit, first in zip(fits, first_indices, strict=False)
        for index in chain(*fit.overlapping_pairs)
    }
    return Alignment(
        [photos[index] for index in order],
        [cameras[index] for index in order],
        "translation",
        reindex_tie_points(tie_points, new_indices),
        inferred_indices=tuple(sorted(new_indices[index] for index in overlapping_indices.difference(*matches))),
        reference_index=None if reference_index is None else new_indices[reference_index],
        strategies=(STRATEGY_NAME,),
        warnings=warnings,
        is_stage_scan=True,
        cycle_indices=tuple(photos[index].stage_location.cycle_index for index in order) if len(fits) > 1 else (),
    )


def _create_cameras(photos: Sequence[Photo], origins: Points, reference_index: int | None) -> list[Camera]:
    focal = math.hypot(*photos[0].size)
    lenses = {size: Lens(size, focal) for size in {photo.size for photo in photos}}
    centers = origins + [lenses[photo.size].principal_point for photo in photos]
    poses = np.tile(np.eye(3), (len(photos), 1, 1))
    poses[:, :2, 2] = (centers - (centers.mean(0) if reference_index is None else centers[reference_index])) / focal
    return [Camera(lenses[photo.size], pose) for photo, pose in zip(photos, poses, strict=True)]


def _find_unverified_groups(fit: StageFit) -> Iterator[tuple[list[int], str]]:
    """Yield the tile indices and the message for each part that only the stage connects to the largest part.

    Abutting tiles have no overlap to verify. A part is named by a pair on its border; single tiles share a warning.
    """
    components = fit.find_components()
    border_pairs: dict[int, Pair] = {}
    for (label_a, label_b), pairs in sorted(fit.find_unmatched_bridges().items()):
        border_pairs.setdefault(label_b, pairs[0])
        border_pairs.setdefault(label_a, pairs[0])
    single_indices = []
    for label, pair in sorted(border_pairs.items()):
        if len(components[label]) == 1:
            single_indices += components[label]
        elif label:
            count = len(components[label])
            yield list(pair), f"their overlap has no match, so only the stage connects a part of {count} tiles"
    if single_indices:
        yield single_indices, "no overlap has a match, so the stage gave the position"
