"""Selection and matching of the photo pairs that may connect the components of a view graph."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, combinations, islice

from msgspec.structs import replace

from panoweave.features.base import Features
from panoweave.geometry.types import Pair
from panoweave.matching.gps_pairs import select_gps_pairs
from panoweave.matching.pair_selection import rank_pairs, select_top_pairs
from panoweave.matching.stars import match_stars
from panoweave.matching.tracking import choose_tracked_point_count
from panoweave.matching.verification.two_view import MatcherSettings, match_photo_pair, verify_matches
from panoweave.model.matches import PairMatch, PairMatches
from panoweave.model.photo import Photo
from panoweave.numerics.graph import (
    build_adjacency,
    find_connected_components,
    is_within_distance,
    label_components,
    make_pair,
    select_subgraph,
    sort_pairs_for_locality,
)
from panoweave.registration.feature_store import FeatureStore
from panoweave.registration.policy.strategies import MatchingMethod, MatchingStrategy, StrategyTarget
from panoweave.registration.view_graph import ViewGraph
from panoweave.runtime.executor import Executor, remote_task
from panoweave.runtime.job import StageName

logger = logging.getLogger(__name__)

CANDIDATES_PER_PHOTO = 3  # in one matching round
MAX_BOUNDARY_PHOTO_COUNT = 12  # photos that represent a component when matching to others
MAX_BATCH_COMPONENT_COUNT = 24  # a later strategy takes more in batches, and stops at one without a match
MAX_EXHAUSTIVE_STAR_PHOTO_COUNT = 40  # star descriptors are ambiguous, so up to this count no pair is skipped


class PairMatcher:
    """Finds new matches for the view graph of one capture sequence, and tries no pair twice with one strategy."""

    def __init__(self, feature_store: FeatureStore, executor: Executor) -> None:
        self.feature_store = feature_store
        self._executor = executor
        self._tried_pairs: dict[MatchingStrategy, set[Pair]] = defaultdict(set)
        self._candidate_pairs: list[Pair] = []  # the highest-ranked pairs of the first round

    def match_components(
        self, graph: ViewGraph, strategy: MatchingStrategy, photo_indices: Collection[int]
    ) -> PairMatches:
        """Return new matches between the components of `photo_indices`, found in rounds until none of them grows."""
        textured_indices = sorted(set(photo_indices) - graph.textureless_indices)
        exhausted_components: set[tuple[int, ...]] = set()
        new_matches: PairMatches = {}
        # The first round includes every photo; later rounds only the disconnected photos and their candidates.
        include_all = not self._tried_pairs or strategy.target in (StrategyTarget.REJECTED, StrategyTarget.STATIC)
        while True:
            components = find_connected_components(textured_indices, select_subgraph(textured_indices, graph.matches))
            active_components = [component for component in components if tuple(component) not in exhausted_components]
            if len(components) < 2 or not active_components:
                return new_matches
            is_batched = len(active_components) > MAX_BATCH_COMPONENT_COUNT and not include_all
            if is_batched and strategy.method is MatchingMethod.FEATURES:
                active_components = self._select_batch(graph, active_components)
                components = [components[0], *(other for other in active_components if other is not components[0])]
            matches = self._match_round(graph, strategy, components, set(chain(*active_components)), include_all)
            if is_batched and not matches:  # the less likely components are not worth their cost
                return new_matches
            new_matches |= matches
            graph = graph.add_matches(new_matches)
            if not include_all:
                exhausted_components.update(map(tuple, active_components))
            include_all = False

    def select_bridge_pairs(self, graph: ViewGraph, components: list[list[int]]) -> list[Pair]:
        """Return the pairs most likely to connect `components`: a few for each except the largest."""
        labels = label_components(components)
        photo_indices = sorted(labels.keys() - graph.textureless_indices)
        all_pairs = combinations(photo_indices, 2) if len(photo_indices) <= MAX_BOUNDARY_PHOTO_COUNT else ()
        pairs = dict.fromkeys(chain(graph.list_consecutive_pairs(photo_indices), self._candidate_pairs, all_pairs))
        cross_pairs = [(a, b) for a, b in pairs if {a, b} <= labels.keys() and labels[a] != labels[b]]
        default_pair = make_pair(components[0][0], components[1][0])  # for components without a candidate pair
        return select_top_pairs(cross_pairs, CANDIDATES_PER_PHOTO, labels) or [default_pair]

    def _select_batch(self, graph: ViewGraph, components: list[list[int]]) -> list[list[int]]:
        """Return the `components` that the best candidate pairs connect, and those next to them in capture order."""
        labels = label_components(components)
        successors = dict(graph.list_consecutive_pairs(labels))
        indices = [
            index
            for a, b in self._candidate_pairs
            if labels.get(a) != labels.get(b)
            for index in (a, b, successors.get(a, a))
        ]
        ranked_labels = dict.fromkeys(labels[index] for index in chain(indices, labels) if index in labels)
        return [components[label] for label in sorted(islice(ranked_labels, MAX_BATCH_COMPONENT_COUNT))]

    def _match_round(
        self,
        graph: ViewGraph,
        strategy: MatchingStrategy,
        components: list[list[int]],
        active_indices: set[int],
        include_all: bool,
    ) -> PairMatches:
        labels = label_components(components)
        photo_indices = sorted(labels) if include_all else self._select_boundary_photos(graph, components)
        features = self.feature_store.get_or_detect_features(strategy.detector_settings, photo_indices, self._executor)
        with self._executor.job.enter_stage(StageName.MATCHING):
            if strategy.method is MatchingMethod.STARS and len(photo_indices) <= MAX_EXHAUSTIVE_STAR_PHOTO_COUNT:
                cross_pairs = [(a, b) for a, b in combinations(photo_indices, 2) if labels[a] != labels[b]]
                return self._match_pairs(graph, strategy, features, cross_pairs)
            votes = rank_pairs(features, labels, self._executor)
            ranked_pairs = [
                pair
                for pair in votes
                if pair not in self._tried_pairs[strategy] and not active_indices.isdisjoint(pair)
            ]
            candidate_pairs = select_top_pairs(ranked_pairs, 2 * CANDIDATES_PER_PHOTO)
            self._candidate_pairs = self._candidate_pairs or candidate_pairs
            pairs = select_top_pairs(ranked_pairs, CANDIDATES_PER_PHOTO)
            if not include_all:
                pairs = select_top_pairs(pairs, 2 * CANDIDATES_PER_PHOTO, labels)
                pairs += [(a, b) for a, b in graph.list_consecutive_pairs(photo_indices) if labels[a] != labels[b]]
                pairs += _select_gps_bridges(graph, labels)
            if matches := self._match_pairs(graph, strategy, features, pairs):
                loop_pairs = _select_loop_closure_pairs(graph.add_matches(matches), votes, candidate_pairs)
                matches |= self._match_pairs(graph, strategy, features, loop_pairs)
            return matches

    def _select_boundary_photos(self, graph: ViewGraph, components: list[list[int]]) -> list[int]:
        """Return the lowest-degree photos of each component, and the candidates of those outside the largest."""
        adjacency, labels = build_adjacency(graph.matches), label_components(components)
        boundary_indices = {
            index
            for component in components
            for index in sorted(component, key=lambda index: len(adjacency[index]))[:MAX_BOUNDARY_PHOTO_COUNT]
        }
        disconnected_indices = {index for index in boundary_indices if labels[index]}
        cross_pairs = [
            (a, b)
            for a, b in self._candidate_pairs + graph.list_consecutive_pairs(labels)
            if not disconnected_indices.isdisjoint((a, b)) and labels.get(a) != labels.get(b)
        ]
        cross_pairs += _select_gps_bridges(graph, labels)
        return sorted(boundary_indices.union(*cross_pairs) & labels.keys())

    def _match_pairs(
        self, graph: ViewGraph, strategy: MatchingStrategy, features: Mapping[int, Features], pairs: Iterable[Pair]
    ) -> PairMatches:
        """Return the matches of those `pairs` that are unmatched in `graph` and untried with `strategy`."""
        pairs = sort_pairs_for_locality(sorted(set(pairs) - self._tried_pairs[strategy] - graph.matches.keys()))
        self._tried_pairs[strategy].update(pairs)
        settings, max_point_count = strategy.matcher_settings, choose_tracked_point_count(len(graph.photo_indices))
        settings = replace(settings, tracked_point_count=min(settings.tracked_point_count, max_point_count))
        task = _match_star_pair if strategy.method is MatchingMethod.STARS else match_photo_pair
        tasks = [(graph.photos[a], graph.photos[b], features[a], features[b], settings) for a, b in pairs]
        results = self._executor.map_tasks(task, tasks)
        matches = {pair: pair_match for pair, pair_match in zip(pairs, results, strict=True) if pair_match}
        logger.debug("tried_pairs=%s matched_pairs=%s", pairs, list(matches))
        return matches


def _select_gps_bridges(graph: ViewGraph, labels: Mapping[int, int]) -> list[Pair]:
    """Return the nearest pairs by GPS whose photos have different component `labels`, a few per component."""
    pairs = [(a, b) for a, b in select_gps_pairs(graph.photos, sorted(labels)) if labels[a] != labels[b]]
    return select_top_pairs(pairs, 2 * CANDIDATES_PER_PHOTO, labels)


def _select_loop_closure_pairs(graph: ViewGraph, votes: dict[Pair, float], candidate_pairs: list[Pair]) -> list[Pair]:
    """Return the `candidate_pairs` whose photos are far apart in `graph`, which may close a 360° loop."""
    adjacency, labels = build_adjacency(graph.matches), label_components(graph.find_components())
    max_votes = {index: count for pair, count in reversed(votes.items()) for index in pair}
    return [
        (a, b)
        for a, b in candidate_pairs
        if labels[a] == labels[b]
        and votes[a, b] > 0.1 * min(max_votes[a], max_votes[b])
        and not is_within_distance(a, b, adjacency, max_distance=4)
    ]


@remote_task
def _match_star_pair(
    photo_a: Photo, photo_b: Photo, features_a: Features, features_b: Features, settings: MatcherSettings
) -> PairMatch | None:
    return verify_matches(photo_a, photo_b, match_stars(photo_a, photo_b), settings)
