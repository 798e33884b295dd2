"""The view graph: photos as nodes, and their pair matches as edges."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Self

from msgspec import field
from msgspec.structs import replace

from panoweave.geometry.types import Pair
from panoweave.model.matches import PairMatch
from panoweave.model.photo import Photo, argsort_by_capture_time
from panoweave.numerics.graph import find_connected_components, make_pair
from panoweave.record import Record


class ViewGraph(Record, eq=False):
    """An immutable graph of one capture sequence. `matches` are in insertion order, on which fits depend."""

    photos: Sequence[Photo]  # the whole input set, to which all indices refer
    photo_indices: Sequence[int]  # the nodes
    textureless_indices: frozenset[int] = frozenset()
    matches: Mapping[Pair, PairMatch] = field(default_factory=dict)

    def add_matches(self, matches: Mapping[Pair, PairMatch]) -> Self:
        """Return a graph with `matches` appended. A pair that is already matched keeps its position."""
        return replace(self, matches={**self.matches, **matches})

    def remove_matches(self, pairs: Iterable[Pair]) -> Self:
        """Return a graph without the matches of `pairs`."""
        removed_pairs = set(pairs)
        return replace(self, matches={pair: edge for pair, edge in self.matches.items() if pair not in removed_pairs})

    def find_components(self) -> list[list[int]]:
        """Return the photo indices of each connected component, largest first."""
        return find_connected_components(self.photo_indices, self.matches)

    def list_consecutive_pairs(self, photo_indices: Collection[int]) -> list[Pair]:
        """Return the pairs among `photo_indices` that were captured one after the other."""
        included_indices = set(photo_indices)
        capture_order = self.sort_by_capture_order(self.photo_indices)
        return [make_pair(*pair) for pair in pairwise(capture_order) if included_indices.issuperset(pair)]

    def sort_by_capture_order(self, photo_indices: Sequence[int]) -> list[int]:
        ranks = argsort_by_capture_time([self.photos[index] for index in photo_indices])
        return [photo_indices[rank] for rank in ranks]

    def sort_by_acquisition_order(self, photo_indices: Sequence[int]) -> list[int]:
        """Sort like `sort_by_capture_order`, but use the input order for arrays, which have no name or time."""
        if any(self.photos[index].path for index in photo_indices):
            return self.sort_by_capture_order(photo_indices)
        return sorted(photo_indices, key=lambda index: self.photos[index].input_index)
