"""Point correspondences between two photos."""

import math
from enum import StrEnum
from typing import TypeAlias

import numpy as np

from panoweave.geometry.types import Array, Pair, Points
from panoweave.record import Record


class MatchOrigin(StrEnum):
    """The source of the tie points of a pair."""

    MATCHED = "matched"  # feature matching
    GUIDED = "guided"  # tracking from the positions that the cameras predict
    CORRELATED = "correlated"  # phase correlation
    GIVEN = "given"  # the user's control points
    ASSUMED = "assumed"  # the layout of a tile grid; not measured


class TiePoints(Record, eq=False):
    """Corresponding points, shape (n, 2), in the pixels of two photos. Any prefix covers the whole overlap."""

    points_a: Points
    points_b: Points

    def __len__(self) -> int:
        return len(self.points_a)

    def __getitem__(self, selection: Array | slice) -> "TiePoints":
        return TiePoints(self.points_a[selection], self.points_b[selection])

    @property
    def inverse(self) -> "TiePoints":
        """The same correspondences with photos a and b exchanged."""
        return TiePoints(self.points_b, self.points_a)

    def concatenate_points(self, other: "TiePoints") -> "TiePoints":
        return TiePoints(
            np.concatenate([self.points_a, other.points_a]), np.concatenate([self.points_b, other.points_b])
        )


EMPTY_TIE_POINTS = TiePoints(np.empty((0, 2)), np.empty((0, 2)))


class PairMatch(Record, eq=False):
    """The verified correspondences of two photos: an edge of the view graph."""

    tie_points: TiePoints  # subpixel, if the overlap could be tracked
    tracked_ratio: float  # fraction of overlap keypoints tracked to their predicted position
    putative_points: TiePoints | None = None  # all descriptor matches
    inlier_mask: Array | None = None  # putative points that fit the homography or local motion
    origin: MatchOrigin = MatchOrigin.MATCHED
    is_ambiguous: bool = False  # another repetition of a pattern fits the pixels equally well

    @property
    def confidence(self) -> float:
        """The edge score. It includes `tracked_ratio`, because a repeated pattern also gives many matches."""
        if self.origin == MatchOrigin.GIVEN:
            return 1e6
        return math.pow(len(self.tie_points), 0.5) * (0.1 + self.tracked_ratio) ** 2

    @property
    def weight(self) -> float:
        """The weight in bundle adjustment, at most 1."""
        fixed_weights = {MatchOrigin.GIVEN: 1.0, MatchOrigin.ASSUMED: 1e-3}
        return fixed_weights.get(self.origin, min(1.0, len(self.tie_points) / 40))

    @property
    def initial_guess(self) -> TiePoints:
        """The correspondences that initialize tracking, including those with parallax."""
        if self.putative_points and self.inlier_mask is not None:
            return self.putative_points[self.inlier_mask]
        return self.tie_points


PairMatches: TypeAlias = dict[Pair, PairMatch]
