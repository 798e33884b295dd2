"""Registration of scrolling screen captures, whose pages are joined exactly and whose toolbars appear once."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.types import Pair, Size
from panoweave.imaging.raster import convert_to_gray
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.masks import MaskPolygon, add_mask_polygons
from panoweave.inputs.preview import get_preview, read_cached_raster
from panoweave.matching.phase_correlation import synthesize_tie_points
from panoweave.matching.scroll_offsets import RowProfile, ScrollMatch, find_equal_rows, match_row_profiles
from panoweave.model.alignment import Alignment
from panoweave.model.photo import Photo, StageLocation, argsort_by_capture_time
from panoweave.numerics.graph import (
    build_maximum_spanning_tree,
    find_connected_components,
    make_pair,
    split_into_subgraphs,
)
from panoweave.registration.finalization import reindex_tie_points
from panoweave.runtime.executor import Executor, remote_task
from panoweave.runtime.job import StageName

logger = logging.getLogger(__name__)

MIN_FLAT_FRACTION = 0.25  # of the pixels; sensor noise leaves few pixels equal to their neighbors
MAX_RANK_DISTANCE = 24  # in capture order, between two captures that are compared
PROBE_COUNT = 3  # captures of which one must match another, before all pairs are compared
MIN_PLACED_FRACTION = 0.6
MIN_JOIN_MARGIN, MAX_JOIN_MARGIN = 8, 32  # rows that two captures keep on each side of their join
_COORDINATE_INDICES = (1, 0)  # scrolling is vertical or horizontal


def register_scrolling_captures(photos: Sequence[Photo], executor: Executor) -> tuple[list[Alignment], list[Photo]]:
    """Return an exact alignment for each scrolled page among `photos`, and the photos that belong to none."""
    groups: dict[Size, list[Photo]] = defaultdict(list)
    for photo in photos:
        if not photo.capture.focal_length and not photo.planes and photo.stage_location == StageLocation():
            groups[photo.size].append(photo)
    alignments: list[Alignment] = []
    with executor.job.enter_stage(StageName.MATCHING):
        for group in groups.values():
            if len(group) > 1 and any(map(_is_rendered, group[:2])):
                alignments += _register_group([group[rank] for rank in argsort_by_capture_time(group)], executor)
    placed_fingerprints = {photo.fingerprint for alignment in alignments for photo in alignment.photos}
    return alignments, [photo for photo in photos if photo.fingerprint not in placed_fingerprints]


def _is_rendered(photo: Photo) -> bool:
    """Return whether `photo` has the flat areas of a rendered page."""
    try:
        preview = get_preview(photo)
    except DecodeError:
        return False
    gray = preview.gray.pixels
    pixels = gray[:-2:4, :-2:4]
    is_flat = (pixels == gray[2::4, :-2:4]) & (pixels == gray[:-2:4, 2::4]) & (pixels == gray[1:-1:4, 1:-1:4])
    return preview.thumbnail.pixels.dtype == np.uint8 and bool(is_flat.mean() > MIN_FLAT_FRACTION)


@remote_task
def _compute_profiles(photo: Photo) -> tuple[RowProfile, RowProfile] | None:
    """Return the profiles along x and along y, or None if `photo` is unreadable."""
    try:
        gray = convert_to_gray(read_cached_raster(photo).pixels)
    except DecodeError:
        return None
    return RowProfile.from_gray(np.ascontiguousarray(gray.T)), RowProfile.from_gray(gray)


def _register_group(photos: list[Photo], executor: Executor) -> Iterator[Alignment]:
    """Yield the pages among equally sized `photos`, unless too few photos belong to any."""
    profiles: dict[int, tuple[RowProfile, RowProfile] | None] = {}

    def match_pairs(first_count: int, axis: int) -> dict[Pair, ScrollMatch]:
        indices = range(min(len(photos), first_count + MAX_RANK_DISTANCE))
        missing = [index for index in indices if index not in profiles]
        profiles.update(
            zip(missing, executor.map_tasks(_compute_profiles, [(photos[i],) for i in missing]), strict=True)
        )
        readable = {index: both[axis] for index in indices if (both := profiles[index])}
        pairs = [(a, b) for a in indices[:first_count] for b in indices[a + 1 : a + 1 + MAX_RANK_DISTANCE]]
        pairs = [(a, b) for a, b in pairs if a in readable and b in readable]
        results = executor.map_tasks(match_row_profiles, [(readable[a], readable[b]) for a, b in pairs])
        return {pair: match for pair, match in zip(pairs, results, strict=True) if match}

    if (axis := next((axis for axis in _COORDINATE_INDICES if match_pairs(PROBE_COUNT, axis)), None)) is None:
        return
    matches = match_pairs(len(photos), axis)
    pages = [page for page in find_connected_components(range(len(photos)), matches) if len(page) > 1]
    logger.debug("axis=%d pages=%s matches=%s", axis, pages, matches)
    axis_profiles = {index: both[axis] for index, both in profiles.items() if both}
    # Without a toolbar, several pages are the columns of a grid of tiles.
    is_grid = len(pages[0]) < len(photos) and not _has_toolbar([axis_profiles[index] for index in pages[0]])
    if sum(map(len, pages)) >= MIN_PLACED_FRACTION * len(photos) and not is_grid:
        for page_matches in split_into_subgraphs(pages, matches):
            yield _create_alignment(photos, axis_profiles, page_matches, axis)


def _has_toolbar(profiles: Sequence[RowProfile]) -> bool:
    first, last = profiles[0], profiles[-1]
    return bool((np.abs(first.edges - last.edges)[first.edge_rows].max(1) < 2).sum() >= 8)


def _create_alignment(
    photos: Sequence[Photo], profiles: Mapping[int, RowProfile], matches: Mapping[Pair, ScrollMatch], axis: int
) -> Alignment:
    positions: dict[int, int] = {}
    for index, parent in build_maximum_spanning_tree({pair: match.score for pair, match in matches.items()}).items():
        offset = 0 if index == parent else matches[make_pair(index, parent)].offset
        positions[index] = positions.get(parent, 0) + (offset if parent < index else -offset)
    order = sorted(positions, key=lambda index: (positions[index], photos[index].fingerprint))
    size, direction = photos[order[0]].size, np.eye(2)[axis]
    kept_rows: dict[int, list[int]] = defaultdict(list)
    tie_points = {}
    for upper, lower in pairwise(order):
        offset = positions[lower] - positions[upper]
        rows = find_equal_rows(profiles[upper], profiles[lower], offset)
        join, margin = rows[len(rows) // 2], min(max(len(rows) // 2, MIN_JOIN_MARGIN), MAX_JOIN_MARGIN)
        kept_rows[upper] += [join + offset - margin, join + offset + margin]
        kept_rows[lower] += [join - margin, join + margin]
        tie_points[upper, lower] = synthesize_tie_points(size, size, offset * direction)
    kept_rows[order[0]].append(-1)
    kept_rows[order[-1]].append(size[axis])

    def crop_photo(index: int) -> Photo:
        start, stop, length = min(kept_rows[index]), max(kept_rows[index]), size[1 - axis]
        corners = np.array([[start, -2], [start, length + 1], [stop, length + 1], [stop, -2]], float)
        return add_mask_polygons(photos[index], [MaskPolygon.from_array("crop", corners[:, [axis, 1 - axis]])])

    lens, center = Lens(size, math.hypot(*size)), (positions[order[0]] + positions[order[-1]]) // 2
    indices = sorted(order, key=lambda index: photos[index].input_index)
    poses = np.tile(np.eye(3), (len(indices), 1, 1))
    poses[:, axis, 2] = [(positions[index] - center) / lens.focal for index in indices]
    return Alignment(
        [crop_photo(index) for index in indices],
        [Camera(lens, pose) for pose in poses],
        "translation",
        reindex_tie_points(tie_points, {index: rank for rank, index in enumerate(indices)}),
        strategies=("equal pixel rows",),
        is_exact=True,
    )
