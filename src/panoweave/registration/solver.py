"""Fitting and validation of connected components, which are split if their matches are inconsistent."""

import logging

from panoweave.alignment import fitting
from panoweave.alignment.brackets import find_brackets
from panoweave.alignment.fitting import CameraFit
from panoweave.alignment.guided_matching import refine_by_guided_matching
from panoweave.alignment.model_selection import AlignmentConstraints, fit_best_model
from panoweave.geometry.types import Pair
from panoweave.matching.tracking import choose_tracked_point_count
from panoweave.model.matches import MatchOrigin, PairMatches
from panoweave.numerics.graph import find_connected_components, split_into_subgraphs
from panoweave.record import Record
from panoweave.registration.exclusions import Exclusion
from panoweave.registration.grouping import split_retakes
from panoweave.registration.validation import find_fit_failure, is_single_view
from panoweave.registration.view_graph import ViewGraph
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

MIN_RELIABLE_TRACKED_RATIO = 0.3  # above this, a pair match is reliable by itself


class ComponentFit(Record, eq=False):
    """The camera fit of one connected component, with its validation result."""

    fit: CameraFit
    matches: PairMatches  # the edges that connect the component
    failure: Exclusion | None  # None if the fit is valid
    brackets: list[list[int]]
    is_single_view: bool

    @property
    def photo_indices(self) -> list[int]:
        return list(self.fit.cameras)

    @property
    def is_static(self) -> bool:
        """Whether the fit is valid and shows a single view at a single exposure."""
        return self.is_single_view and not self.brackets and not self.failure

    @property
    def given_matches(self) -> PairMatches:
        return {pair: edge for pair, edge in self.matches.items() if edge.origin is MatchOrigin.GIVEN}

    @property
    def reliable_matches(self) -> PairMatches:
        return {pair: edge for pair, edge in self.matches.items() if edge.tracked_ratio > MIN_RELIABLE_TRACKED_RATIO}

    @property
    def is_weakly_connected(self) -> bool:
        """Whether only unreliable matches connect two subsets of several photos each."""
        components = find_connected_components(self.photo_indices, self.reliable_matches)
        has_second_component = len(components) > 1 and len(components[1]) > max(1, len(components[0]) / 20)
        return self.fit.motion == "rotation" and not self.failure and has_second_component

    @property
    def is_marginal(self) -> bool:
        """Whether this is output only if nothing better exists: a single view, or two poorly matched photos."""
        return self.is_single_view or (
            len(self.photo_indices) == 2
            and all(edge.tracked_ratio < 0.25 for edge in self.matches.values())
            and self.fit.mean_error > 1
        )


def fit_component(
    graph: ViewGraph, matches: PairMatches, constraints: AlignmentConstraints, executor: Executor
) -> list[ComponentFit]:
    """Return the fits of `matches`, a connected subgraph of `graph`: one, or any number if it splits."""
    photos, is_motion_forced = graph.photos, constraints.motion is not None
    fit = fit_best_model(photos, matches, constraints)
    subsets = find_connected_components(fit.cameras, fit.pair_matches)
    if len(subsets) == 1 and not find_fit_failure(fit, is_motion_forced):
        fit = _refine_fit(graph, fit, matches, executor)
        subsets = find_connected_components(fit.cameras, fit.pair_matches)
    if len(subsets) == 1:
        subsets = split_retakes(photos, fit)
    failure = find_fit_failure(fit, is_motion_forced)
    logger.debug("subsets=%s motion=%s mean_error=%.3f failure=%s", subsets, fit.motion, fit.mean_error, failure)
    # If many matches are rejected, the remaining ones are consistent only by chance.
    if len(subsets) == 1 or (failure and len(fit.pair_matches) < 0.7 * len(matches)):
        has_single_view = is_single_view(list(fit.cameras.values()))
        brackets = [] if failure else find_brackets(photos, fit)
        return [ComponentFit(fit, matches if failure else fit.pair_matches, failure, brackets, has_single_view)]
    kept_matches = {
        pair: edge for subgraph in split_into_subgraphs(subsets, fit.pair_matches) for pair, edge in subgraph.items()
    }
    components = [component for component in find_connected_components(fit.cameras, kept_matches) if len(component) > 1]
    return [
        component_fit
        for subgraph in split_into_subgraphs(components, kept_matches)
        for component_fit in fit_component(graph, subgraph, constraints, executor)
    ]


def _refine_fit(graph: ViewGraph, initial_fit: CameraFit, matches: PairMatches, executor: Executor) -> CameraFit:
    """Return `initial_fit` refined by guided matching, or a better supported alternative to it."""
    point_count = choose_tracked_point_count(len(graph.photo_indices))
    fit = refine_by_guided_matching(graph.photos, initial_fit, point_count, executor)
    # With repetitive texture the rejected matches may be the correct ones; the other overlaps decide.
    for pair in _find_competing_pairs(initial_fit, matches):
        if pair not in fit.pair_matches:
            alternative = fitting.fit_cameras(initial_fit.motion, initial_fit.priors, matches, preferred_pair=pair)
            alternative = refine_by_guided_matching(graph.photos, alternative, point_count, executor)
            fit = max(fit, alternative, key=_compute_fit_support)
            logger.debug("competing_pair=%s is_accepted=%s", pair, fit is alternative)
    return fit


def _find_competing_pairs(fit: CameraFit, matches: PairMatches) -> list[Pair]:
    """Return the pairs with the highest confidence among the reliable `matches` that `fit` contradicts."""
    rejected_pairs = [
        pair
        for pair, error in fit.pair_errors.items()
        if error > 3 * fitting.MAX_PAIR_ERROR and matches[pair].tracked_ratio > MIN_RELIABLE_TRACKED_RATIO
    ]
    return sorted(rejected_pairs, key=lambda pair: -matches[pair].confidence)[: 2 if len(fit.cameras) < 200 else 0]


def _compute_fit_support(fit: CameraFit) -> float:
    return sum(pair_match.tracked_ratio**2 for pair_match in fit.pair_matches.values())
