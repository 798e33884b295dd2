"""Repair of a view graph from dense evidence: a match is replaced by a better hypothesis, or removed."""

import logging
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from panoweave.alignment.model_selection import AlignmentConstraints
from panoweave.features.base import Features
from panoweave.geometry.types import Pair
from panoweave.matching.verification.dense import OverlapVerdict, verify_overlaps
from panoweave.matching.verification.hypotheses import (
    PairResolution,
    is_repetitive,
    resolve_repeated_pattern,
    score_tie_points,
)
from panoweave.model.matches import PairMatches
from panoweave.numerics.graph import (
    build_adjacency,
    build_maximum_spanning_tree,
    find_bridges,
    find_connected_components,
    is_within_distance,
    make_pair,
    select_subgraph,
    split_into_subgraphs,
)
from panoweave.record import Record
from panoweave.registration.exclusions import ExclusionCode
from panoweave.registration.solver import ComponentFit, fit_component
from panoweave.registration.view_graph import ViewGraph
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

CONCLUSIVE_FRACTION = 0.9  # of an overlap that is tracked or aligned
# If more of an overlap matches, no other hypothesis is sought: for a pair on no loop, and for one on a loop.
CONCLUSIVE_BRIDGE_FRACTION, CONCLUSIVE_LOOP_FRACTION = 0.97, 0.8
MAX_REPAIR_COUNT = 4  # successive fits of one component


class GraphRepairer(Record, eq=False):
    """Fits components, and repairs the matches that their pixels contradict."""

    graph: ViewGraph
    features: Mapping[int, Features]
    constraints: AlignmentConstraints
    executor: Executor

    def fit_verified_components(self, matches: PairMatches) -> Iterator[ComponentFit]:
        """Yield the fits of the connected subgraph `matches`, after repairs that may split it."""
        photos, photo_indices = self.graph.photos, sorted(build_adjacency(matches))
        repetitive = {index for index in photo_indices if is_repetitive(self.features[index], photos[index].size)}
        pairs = [pair for pair in select_subgraph(repetitive, matches) if matches[pair].putative_points]
        pairs += [pair for pair in self.graph.list_consecutive_pairs(repetitive) if pair not in matches]
        matches = _apply_resolutions(matches, self._resolve_pairs(matches, pairs))
        return self._fit_and_repair(matches, set(pairs), MAX_REPAIR_COUNT)

    def _fit_and_repair(self, matches: PairMatches, resolved_pairs: set[Pair], budget: int) -> Iterator[ComponentFit]:
        for component in fit_component(self.graph, matches, self.constraints, self.executor):
            own_matches = select_subgraph(component.photo_indices, matches)
            if len(find_connected_components(component.photo_indices, own_matches)) > 1:  # guided matches connect it
                own_matches = component.matches | own_matches
            repaired = self._repair_matches(component, own_matches, resolved_pairs) if budget else None
            if repaired is None:
                yield component
                continue
            subsets = find_connected_components(component.photo_indices, repaired)
            for subgraph in filter(None, split_into_subgraphs(subsets, repaired)):
                yield from self._fit_and_repair(subgraph, resolved_pairs, budget - 1)

    def _repair_matches(
        self, component: ComponentFit, matches: PairMatches, resolved_pairs: set[Pair]
    ) -> PairMatches | None:
        """Return `matches` repaired, or None if they need no repair. Add the examined pairs to `resolved_pairs`."""
        if component.failure and component.failure.code is ExclusionCode.ORBIT:
            return None
        suspect_pairs, false_pairs = self._find_suspect_pairs(component, matches)
        resolutions = self._resolve_pairs(matches, sorted(suspect_pairs - resolved_pairs))
        resolved_pairs.update(resolutions)
        changed_indices = {index for pair, result in resolutions.items() if result.is_changed for index in pair}
        logger.debug("suspect_pairs=%s false_pairs=%s changed_indices=%s", suspect_pairs, false_pairs, changed_indices)
        if changed_indices:  # the adjacent matches may be consistent with the replaced one
            pairs = [pair for pair in matches if changed_indices.intersection(pair) and matches[pair].putative_points]
            resolutions |= self._resolve_pairs(matches, sorted(set(pairs) - resolved_pairs))
            resolved_pairs.update(resolutions)
            return _apply_resolutions(matches, resolutions)
        return {pair: edge for pair, edge in matches.items() if pair not in false_pairs} if false_pairs else None

    def _find_suspect_pairs(self, component: ComponentFit, matches: PairMatches) -> tuple[set[Pair], set[Pair]]:
        """Return the `matches` on which the fit depends that its pixels do not confirm, and those that are false."""
        photos, fit = self.graph.photos, component.fit
        fractions = {pair: edge.tracked_ratio if edge.putative_points else 1.0 for pair, edge in matches.items()}
        # The tree of the fit consists of the matches that it kept, and of rejected ones only where there is no other.
        tree_pairs = _list_tree_pairs({pair: fractions[pair] + (pair in fit.pair_matches) for pair in matches})
        bridges = {pair for pair in find_bridges(matches) if matches[pair].putative_points}
        # A homography per photo fits any copy of a planar object, so a small error is no evidence for a match.
        unconstrained_pairs = {
            pair for pair in tree_pairs if fit.motion == "homography" and matches[pair].putative_points
        }
        critical_pairs = bridges | unconstrained_pairs
        pairs = sorted(pair for pair in tree_pairs if fractions[pair] < CONCLUSIVE_FRACTION or pair in critical_pairs)
        if not pairs or component.failure:
            return set(pairs), set()
        scores = verify_overlaps(photos, fit.cameras, pairs, self.executor)
        pairs = [pair for pair in pairs if scores[pair].verdict is not OverlapVerdict.TEXTURELESS]
        suspect_pairs = unconstrained_pairs | {
            pair
            for pair in pairs
            if scores[pair].matched_fraction
            < (CONCLUSIVE_BRIDGE_FRACTION if pair in bridges else CONCLUSIVE_LOOP_FRACTION)
        }
        # Two false matches of one repeated object close a loop, and either may have displaced a true match.
        rigid_indices = {index for pair in suspect_pairs if not scores[pair].has_parallax for index in pair}
        suspect_pairs.update(
            pair for pair in matches if rigid_indices.intersection(pair) and fractions[pair] < CONCLUSIVE_FRACTION
        )
        # Where the other overlaps align in place, there is no parallax that could explain a doubtful one.
        aligned_fractions = sorted(scores[pair].aligned_fraction if pair in pairs else 1.0 for pair in tree_pairs)
        is_rigid = np.median(aligned_fractions[1:] or [0]) > CONCLUSIVE_FRACTION
        false_verdicts = {OverlapVerdict.CONTRADICTED, *([OverlapVerdict.DOUBTFUL] if is_rigid else [])}
        # If the pair's own homography fits the pixels, the fault is in the camera model and not in the match.
        return suspect_pairs, {
            (a, b)
            for a, b in pairs
            if scores[a, b].verdict in false_verdicts
            and score_tie_points(photos[a], photos[b], matches[a, b].tie_points).verdict is not OverlapVerdict.VERIFIED
        }

    def _resolve_pairs(self, matches: PairMatches, pairs: Collection[Pair]) -> dict[Pair, PairResolution]:
        photos, features = self.graph.photos, self.features
        tasks = [(photos[a], photos[b], features[a], features[b], matches.get((a, b))) for a, b in pairs]
        return dict(zip(pairs, self.executor.map_tasks(resolve_repeated_pattern, tasks), strict=True))


def _apply_resolutions(matches: PairMatches, resolutions: Mapping[Pair, PairResolution]) -> PairMatches:
    """Return `matches` with `resolutions` applied. An inconclusive match is kept only where no better one connects.

    Guided matching restores the removed pairs that overlap.
    """
    if not any(result.has_rival for result in resolutions.values()):
        return matches
    matches = matches | {pair: result.pair_match for pair, result in resolutions.items() if result.pair_match}
    weights = {
        pair: 1 - result.error
        for pair, result in resolutions.items()
        if result.pair_match
        and (result.pair_match.is_ambiguous or (not result.has_rival and 1 - result.error < CONCLUSIVE_FRACTION))
    }
    tree_pairs = _list_tree_pairs({pair: weights.get(pair, 2.0) for pair in matches})
    adjacency = build_adjacency(tree_pairs | (matches.keys() - weights.keys()))
    return {
        pair: edge
        for pair, edge in matches.items()
        if pair not in weights
        or pair in tree_pairs
        or not (edge.is_ambiguous or is_within_distance(*pair, adjacency, max_distance=3))  # it may close 360°
    }


def _list_tree_pairs(weights: Mapping[Pair, float]) -> set[Pair]:
    parents = build_maximum_spanning_tree(weights) if weights else {}
    return {make_pair(node, parent) for node, parent in parents.items() if node != parent}
