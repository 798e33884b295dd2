"""Rule-based selection of the next matching strategy. The learned policy is used when no rule applies."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from panoweave.features.detection import DetectorSettings
from panoweave.matching.verification.two_view import MatcherSettings
from panoweave.model.photo import Photo
from panoweave.options import Auto, DetectorName
from panoweave.registration.pair_matching import PairMatcher
from panoweave.registration.policy.features import PolicyFeatureExtractor
from panoweave.registration.policy.network import PolicyModel
from panoweave.registration.policy.strategies import (
    FALLBACK_STRATEGY,
    INITIAL_STRATEGY,
    STRATEGY_CATALOG,
    GraphStatistics,
    MatchingMethod,
    MatchingStrategy,
    StrategyTarget,
)
from panoweave.registration.view_graph import ViewGraph
from panoweave.runtime.executor import Executor

# (graph, matcher, components largest first, tried strategies) -> next strategy, or None if none is worth its cost.
StrategySelector: TypeAlias = Callable[
    [ViewGraph, PairMatcher, list[list[int]], Sequence[MatchingStrategy]], MatchingStrategy | None
]

_SIFT_DETECTOR = DetectorSettings("sift", max_feature_count=1000)
TILE_STRATEGY = MatchingStrategy(MatchingMethod.TILES)
STAR_STRATEGY = MatchingStrategy(MatchingMethod.STARS)
STRICT_STRATEGY = MatchingStrategy(
    detector_settings=_SIFT_DETECTOR,
    matcher_settings=MatcherSettings(ratio_threshold=0.7, threshold_scale=1.5),
    target=StrategyTarget.REJECTED,
)
WEAK_CONNECTION_STRATEGY = MatchingStrategy(detector_settings=_SIFT_DETECTOR, target=StrategyTarget.WEAKLY_CONNECTED)
MOTION_STRATEGY = MatchingStrategy(matcher_settings=MatcherSettings(ignore_static=True), target=StrategyTarget.STATIC)
MAX_QUERY_PAIR_COUNT = 16  # per policy query, which bounds its cost
# After this many failures of a strategy on a component, in earlier sequences, the input is mostly unrelated photos.
MAX_FAILURE_COUNT = 64
REDUCED_STRATEGY_COUNT = 2  # from the policy, for each further sequence of such an input


def select_rule_based_strategy(
    statistics: GraphStatistics, tried_strategies: Sequence[MatchingStrategy]
) -> MatchingStrategy | None:
    """Return the first untried strategy whose condition holds for `statistics`, or None."""
    unmatched_count = statistics.disconnected_count + statistics.textureless_count
    has_unmatched_tiles = unmatched_count > 0 and statistics.translation_fraction > 0.6
    has_only_unmatched_tiles = (
        statistics.disconnected_count > 0 and statistics.has_uniform_tiles and not statistics.match_count
    )
    applicable = {
        INITIAL_STRATEGY: True,
        STRICT_STRATEGY: statistics.rejected_count > 0,
        MOTION_STRATEGY: statistics.static_count > 0,
        TILE_STRATEGY: has_unmatched_tiles or has_only_unmatched_tiles,
        STAR_STRATEGY: statistics.has_star_field,
        WEAK_CONNECTION_STRATEGY: statistics.weakly_connected_count > 0,
    }
    return next(
        (strategy for strategy in applicable if applicable[strategy] and strategy not in tried_strategies), None
    )


def create_strategy_selector(
    photos: Sequence[Photo], policy: PolicyModel | None, detector: Auto | DetectorName, executor: Executor
) -> StrategySelector:
    """Return a selector that queries `policy`; without one, it selects only the fallback strategy."""
    extractor = PolicyFeatureExtractor(photos)
    detector_catalog = [strategy for strategy in STRATEGY_CATALOG if strategy.detector_settings.detector == detector]
    failure_counts: dict[int, int] = {}  # by the first photo index of each sequence that the policy gave up on

    def select_strategy(
        graph: ViewGraph,
        matcher: PairMatcher,
        components: list[list[int]],
        tried_strategies: Sequence[MatchingStrategy],
    ) -> MatchingStrategy | None:
        if not policy:
            return None if FALLBACK_STRATEGY in tried_strategies else FALLBACK_STRATEGY
        sequence_key = graph.photo_indices[0]
        policy_strategy_count = sum(strategy in STRATEGY_CATALOG for strategy in tried_strategies)
        other_failure_count = sum(failure_counts.values()) - failure_counts.get(sequence_key, 0)
        if other_failure_count >= MAX_FAILURE_COUNT and policy_strategy_count >= REDUCED_STRATEGY_COUNT:
            return None
        bridge_pairs = matcher.select_bridge_pairs(graph, components)
        query_pairs = bridge_pairs[:: len(bridge_pairs) // MAX_QUERY_PAIR_COUNT + 1]
        keypoint_features = matcher.feature_store.initial_features
        pair_features = extractor.extract_features(query_pairs, keypoint_features, graph.matches, executor)
        candidates = set(detector_catalog or STRATEGY_CATALOG).difference(tried_strategies)
        if not (selected := policy.select_strategy(pair_features, tried_strategies, candidates)):
            failure_counts[sequence_key] = policy_strategy_count * (len(components) - 1)
        return selected

    return select_strategy
