"""Integer offsets between captures of a scrolled page, from the agreement of their pixel rows."""

from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from panoweave.geometry.types import Array, Image
from panoweave.record import Record
from panoweave.runtime.executor import remote_task

BIN_COUNT = 48  # across the scroll direction
BORDER_BIN_COUNT = 2  # on each side; they contain the scroll bar
MIN_EDGE_LEVELS = 8.0  # an edge is the difference between adjacent rows of one bin
MIN_TOLERANCE_LEVELS, MAX_TOLERANCE_LEVELS = 4.0, 20.0  # between equal edges; it grows with compression noise
MAX_VOTING_ROW_COUNT, CANDIDATE_COUNT = 300, 8
MAX_HEADER_FRACTION, MAX_FOOTER_FRACTION = 0.22, 0.15  # of the frame, for toolbars that change between captures
MIN_AGREEING_ROW_COUNT, MIN_SCORE = 12, 10.0
MIN_SCORE_RATIO = 1.5  # to the second best offset; the items of a list agree almost equally at any period
MAX_LEVEL_DIFFERENCE = 1.5  # median between equal rows; a larger one requires exposure compensation
MISMATCH_OFFSET = 10  # in cells; makes the score of a perfect match grow with its size


class RowProfile(Record, eq=False):
    """The mean gray level of each row of a capture, in `BIN_COUNT` column bins less those at the borders."""

    levels: Array

    @staticmethod
    def from_gray(gray: Image) -> "RowProfile":
        levels = cv2.resize(gray.astype(np.float32), (BIN_COUNT, len(gray)), interpolation=cv2.INTER_AREA)
        return RowProfile(levels[:, BORDER_BIN_COUNT:-BORDER_BIN_COUNT])

    @cached_property
    def edges(self) -> Array:
        return np.diff(self.levels, axis=0)

    @cached_property
    def edge_rows(self) -> Array:
        return np.flatnonzero((np.abs(self.edges) > MIN_EDGE_LEVELS).any(1))


class ScrollMatch(NamedTuple):
    offset: int  # the row of capture a that shows row 0 of capture b
    score: float  # ratio of agreeing to contradicting edges


@remote_task
def match_row_profiles(a: RowProfile, b: RowProfile) -> ScrollMatch | None:
    """Return the nonzero offset at which the page in `a` equals that in `b`, or None."""
    matches = [
        ScrollMatch(offset, (_score_offset(a, b, offset) if offset > 0 else _score_offset(b, a, -offset))[0])
        for offset in _propose_offsets(a, b)
    ]
    best, second_best, *_ = sorted([*matches, *[ScrollMatch(0, 0.0)] * 2], key=lambda match: -match.score)
    return best if best.score > max(MIN_SCORE, MIN_SCORE_RATIO * second_best.score) else None


def find_equal_rows(upper: RowProfile, lower: RowProfile, offset: int) -> range:
    """Return the longest run of page rows of `lower` that equal those of `upper`; `offset` is at least 0."""
    span = _score_offset(upper, lower, offset)[1] or range(len(lower.levels) - offset)
    differences = np.abs(upper.levels[offset:][span.start : span.stop] - lower.levels[span.start : span.stop])
    is_different = differences > 0.01 + 4 * np.percentile(differences, 50, axis=0).mean()
    is_sidebar = (np.abs(upper.levels - lower.levels) < 1).mean(0) > 0.95
    is_different[:, is_sidebar | (is_different.mean(0) > 0.5)] = False
    is_different[:, is_different.sum(0).argsort()[-2:]] = False  # the scroll bar of an inner pane
    run = _find_maximum_run(np.where(is_different.any(1), -len(span), 1))
    return range(span.start + run.start, span.start + run.stop) or span


def _propose_offsets(a: RowProfile, b: RowProfile) -> list[int]:
    """Return the offsets with the most votes. A row of `a` divides one vote among its equals in `b`."""
    rows_a = a.edge_rows[:: len(a.edge_rows) // MAX_VOTING_ROW_COUNT + 1]
    edges_a, edges_b = a.edges[rows_a], b.edges[b.edge_rows]
    energies = (edges_a**2).sum(1)[:, None] + (edges_b**2).sum(1)
    indices_a, indices_b = np.nonzero(edges_a @ edges_b.T > 0.49 * energies)
    offsets, inverse = np.unique(rows_a[indices_a] - b.edge_rows[indices_b], return_inverse=True)
    votes = np.bincount(inverse, 1 / np.bincount(indices_a)[indices_a]) * (offsets != 0)
    return [int(offsets[index]) for index in np.argsort(-votes, kind="stable")[:CANDIDATE_COUNT] if votes[index] > 1]


def _score_offset(upper: RowProfile, lower: RowProfile, offset: int) -> tuple[float, range]:
    """Return the score of `offset`, and the rows of `lower` that agree best with `upper`.

    Cells that are fixed in the frame are ignored. Contradictions count within those rows, and wherever no toolbar
    can be.
    """
    height, overlap = len(lower.edges), len(lower.edges) - offset
    is_fixed = np.abs(upper.edges - lower.edges) <= MIN_TOLERANCE_LEVELS
    kernel = np.ones((height // 60 * 2 + 1, 1), np.uint8)
    is_toolbar = cv2.morphologyEx(is_fixed.all(1, keepdims=True).view(np.uint8), cv2.MORPH_OPEN, kernel) > 0
    is_page = ~(is_toolbar[offset:] | is_toolbar[:overlap] | (is_fixed[offset:] & is_fixed[:overlap]))
    edges_upper, edges_lower = upper.edges[offset:], lower.edges[:overlap]
    strengths, differences = np.maximum(np.abs(edges_upper), np.abs(edges_lower)), np.abs(edges_upper - edges_lower)
    edge_differences = differences[is_page & (strengths > MIN_EDGE_LEVELS)]
    noise_level = float(np.median(edge_differences)) if len(edge_differences) else 0.0
    tolerance = min(MIN_TOLERANCE_LEVELS + 3 * noise_level, MAX_TOLERANCE_LEVELS)
    is_edge = is_page & (strengths > max(MIN_EDGE_LEVELS, 1.5 * tolerance))
    mismatch_counts = (is_edge & (differences > tolerance)).sum(1)
    agreement_counts = is_edge.sum(1) - mismatch_counts
    span = _find_maximum_run(agreement_counts - 3 * mismatch_counts - 1e-3)
    is_counted = np.zeros(overlap, bool)
    is_counted[int(MAX_HEADER_FRACTION * height) : max(0, overlap - int(MAX_FOOTER_FRACTION * height))] = True
    is_counted[span.start : span.stop] = True
    if not span or np.count_nonzero(agreement_counts[is_counted]) < MIN_AGREEING_ROW_COUNT:
        return 0.0, span
    if np.median(np.abs(upper.levels[offset:][span] - lower.levels[span])) > MAX_LEVEL_DIFFERENCE:
        return 0.0, span
    return float(agreement_counts[is_counted].sum() / (mismatch_counts[is_counted].sum() + MISMATCH_OFFSET)), span


def _find_maximum_run(values: Array) -> range:
    """Return the indices of the contiguous `values` with the largest sum; empty if none is positive."""
    sums = np.concatenate([[0], np.cumsum(values)])
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    return range(int(sums[: stop + 1].argmin()), stop)
