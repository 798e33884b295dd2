"""The registration loop: run a matching strategy, validate the result, and select the next strategy."""

import logging
from collections import Counter
from collections.abc import Mapping
from itertools import chain

import numpy as np
from msgspec.structs import replace

from panoweave.alignment.model_selection import AlignmentConstraints
from panoweave.geometry.types import Points
from panoweave.inputs.preview import release_full_rasters
from panoweave.matching.stars import is_star_field
from panoweave.model.matches import PairMatches
from panoweave.numerics.graph import find_connected_components, label_components, select_subgraph, split_into_subgraphs
from panoweave.registration.exclusions import CONTRADICTED_MATCHES, Exclusion, ExclusionCode
from panoweave.registration.feature_store import FeatureStore
from panoweave.registration.pair_matching import PairMatcher
from panoweave.registration.placement.tile_grid import connect_tiles, connect_tiles_from_layout, is_translation
from panoweave.registration.policy.selection import StrategySelector, select_rule_based_strategy
from panoweave.registration.policy.strategies import (
    GraphStatistics,
    MatchingMethod,
    MatchingStrategy,
    StrategyOverrides,
    StrategyTarget,
)
from panoweave.registration.solver import ComponentFit
from panoweave.registration.verification.repair import GraphRepairer
from panoweave.registration.view_graph import ViewGraph
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName

logger = logging.getLogger(__name__)

MIN_REMATCHED_FRACTION = 0.6  # of a component's photos, which its replacement fits must contain


class RegistrationSearch:
    """The search for the panoramas of one capture sequence. It alone holds the current view graph."""

    def __init__(
        self,
        graph: ViewGraph,
        feature_store: FeatureStore,
        constraints: AlignmentConstraints,
        overrides: StrategyOverrides,
        select_strategy: StrategySelector,
        executor: Executor,
    ) -> None:
        self.graph = graph
        self.tried_strategies: list[MatchingStrategy] = []  # as selected, without `overrides`
        self.component_fits: list[ComponentFit] = []
        self.discarded_exclusions: dict[int, Exclusion] = {}  # why the earlier matches of a photo were discarded
        self._matcher = PairMatcher(feature_store, executor)
        self._constraints = constraints
        self._overrides = overrides
        self._select_strategy = select_strategy
        self._executor = executor

    def run_strategies(self, tile_origins: Mapping[int, Points]) -> None:
        """Match and fit until no strategy remains. `tile_origins` holds known positions by photo index.

        Matching is cheaper than fitting, so components are fitted only when the policy returns no strategy.
        """
        if layout := {index: tile_origins[index] for index in self.graph.photo_indices if index in tile_origins}:
            with self._executor.job.enter_stage(StageName.MATCHING):
                self.graph = connect_tiles_from_layout(self.graph, layout, self._executor, is_trusted=True)
        is_fitted = False
        while True:
            strategy = None if len(layout) == len(self.graph.photo_indices) else self._select_next_strategy()
            if strategy:
                self._apply_strategy(strategy.apply_overrides(self._overrides))
                self.tried_strategies.append(strategy)
            elif is_fitted:
                return
            else:
                self._update_component_fits()
            is_fitted = not strategy

    def _select_next_strategy(self) -> MatchingStrategy | None:
        components = self._find_active_components()
        textured_components = [
            component for component in components if not self.graph.textureless_indices.issuperset(component)
        ]
        statistics = self._compute_statistics(components, textured_components)
        strategy = select_rule_based_strategy(statistics, self.tried_strategies)
        if not strategy and len(textured_components) > 1:
            with self._executor.job.enter_stage(StageName.MATCHING):
                strategy = self._select_strategy(self.graph, self._matcher, textured_components, self.tried_strategies)
        logger.debug("strategy=%s statistics=%s", strategy, statistics)
        return strategy

    def _compute_statistics(self, components: list[list[int]], textured_components: list[list[int]]) -> GraphStatistics:
        def count_photos(target: StrategyTarget) -> int:
            return sum(len(fit.photo_indices) for fit in self._get_rematch_candidates(target))

        graph, photos = self.graph, self.graph.photos
        isolated_indices = [component[0] for component in components if len(component) == 1]
        disconnected_indices = list(chain(*textured_components[1:]))
        sampled_matches = list(graph.matches.items())[:: len(graph.matches) // 100 + 1] if len(components) > 1 else []
        translation_flags = [is_translation(pair_match, photos[a]) for (a, _), pair_match in sampled_matches]
        size_counts = Counter(
            photos[index].size for index in graph.photo_indices if not photos[index].capture.focal_length
        )
        star_candidates = disconnected_indices[:4] if self.tried_strategies else []
        return GraphStatistics(
            disconnected_count=len(disconnected_indices),
            textureless_count=len(graph.textureless_indices.intersection(isolated_indices)),
            rejected_count=count_photos(StrategyTarget.REJECTED),
            static_count=count_photos(StrategyTarget.STATIC),
            weakly_connected_count=count_photos(StrategyTarget.WEAKLY_CONNECTED),
            match_count=len(graph.matches),
            translation_fraction=float(np.mean(translation_flags or [False])),
            has_uniform_tiles=max(size_counts.values(), default=0) > 0.7 * len(graph.photo_indices),
            has_star_field=any(is_star_field(photos[index]) for index in star_candidates),
        )

    def _apply_strategy(self, strategy: MatchingStrategy) -> None:
        if len(self.tried_strategies) > 1:  # a photo that is still isolated will probably not be rendered
            components = self.graph.find_components()
            release_full_rasters([self.graph.photos[component[0]] for component in components if len(component) == 1])
        if strategy.method is MatchingMethod.TILES:
            with self._executor.job.enter_stage(StageName.MATCHING):
                self.graph = connect_tiles(self.graph, self._executor)
        elif strategy.target is StrategyTarget.DISCONNECTED:
            active_indices = list(chain(*self._find_active_components()))
            self.graph = self.graph.add_matches(self._matcher.match_components(self.graph, strategy, active_indices))
        for component_fit in self._get_rematch_candidates(strategy.target):
            self._rematch_component(component_fit, strategy)

    def _rematch_component(self, previous: ComponentFit, strategy: MatchingStrategy) -> None:
        """Rematch `previous` with `strategy`; keep the result only if valid fits contain most of its photos."""
        is_weak = strategy.target is StrategyTarget.WEAKLY_CONNECTED
        kept_matches = previous.reliable_matches if is_weak else previous.given_matches
        graph = self.graph.remove_matches(previous.matches).add_matches(kept_matches)
        graph = graph.add_matches(self._matcher.match_components(graph, strategy, previous.photo_indices))
        if is_weak:  # an unreliable match is restored where no new one replaces it
            labels = label_components(graph.find_components())
            bridge_matches = {(a, b): edge for (a, b), edge in previous.matches.items() if labels[a] != labels[b]}
            graph = graph.add_matches(bridge_matches)
        matches = select_subgraph(previous.photo_indices, graph.matches)
        has_changed = any(edge is not previous.matches.get(pair) for pair, edge in matches.items())
        components = find_connected_components(previous.photo_indices, matches)
        new_fits = self._fit_components(graph, components) if has_changed else []
        valid_fits = [fit for fit in new_fits if not fit.failure and not fit.is_single_view]
        valid_photo_count = sum(len(fit.photo_indices) for fit in valid_fits)
        logger.debug("rematched_indices=%s valid_photo_count=%d", previous.photo_indices, valid_photo_count)
        if valid_photo_count > MIN_REMATCHED_FRACTION * len(previous.photo_indices):
            self.component_fits = [fit for fit in self.component_fits if fit is not previous] + valid_fits
            for fit in (previous, *new_fits):
                if fit.failure:
                    self.discarded_exclusions |= dict.fromkeys(fit.photo_indices, fit.failure)
        else:
            valid_fits = [previous]
        self.graph = graph.remove_matches(matches).add_matches(_merge_matches(valid_fits))

    def _update_component_fits(self) -> None:
        """Fit the components that have no fit yet, and keep only the matches of the fits in the graph."""
        existing_fits = {tuple(fit.photo_indices): fit for fit in self.component_fits}
        components = self.graph.find_components()
        kept_fits = [existing_fits[key] for key in map(tuple, components) if key in existing_fits]
        new_components = [component for component in components if tuple(component) not in existing_fits]
        self.component_fits = kept_fits + self._fit_components(self.graph, new_components)
        fitted_indices = set(chain(*(fit.photo_indices for fit in self.component_fits)))
        self.discarded_exclusions |= dict.fromkeys(
            set(chain(*self.graph.matches)) - fitted_indices, CONTRADICTED_MATCHES
        )
        self.graph = replace(self.graph, matches=_merge_matches(self.component_fits))

    def _fit_components(self, graph: ViewGraph, components: list[list[int]]) -> list[ComponentFit]:
        repairer = GraphRepairer(graph, self._matcher.feature_store.initial_features, self._constraints, self._executor)
        with self._executor.job.enter_stage(StageName.ALIGNMENT):
            return [
                fit
                for matches in filter(None, split_into_subgraphs(components, graph.matches))
                for fit in repairer.fit_verified_components(matches)
            ]

    def _find_active_components(self) -> list[list[int]]:
        """Return the connected components that have not failed validation."""
        rejected_roots = {fit.photo_indices[0] for fit in self.component_fits if fit.failure}
        return [component for component in self.graph.find_components() if component[0] not in rejected_roots]

    def _get_rematch_candidates(self, target: StrategyTarget) -> list[ComponentFit]:
        fits = self.component_fits
        match target:
            case StrategyTarget.REJECTED:  # no other matches can make an orbit a panorama
                return [fit for fit in fits if fit.failure and fit.failure.code is not ExclusionCode.ORBIT]
            case StrategyTarget.STATIC:
                return [fit for fit in fits if fit.is_static]
            case StrategyTarget.WEAKLY_CONNECTED:
                return [fit for fit in fits if fit.is_weakly_connected]
            case StrategyTarget.DISCONNECTED:
                return []


def _merge_matches(fits: list[ComponentFit]) -> PairMatches:
    return {pair: edge for fit in fits for pair, edge in fit.matches.items()}
