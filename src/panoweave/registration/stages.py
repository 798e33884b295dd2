"""The stages of registration: screening, grouping, the search of each capture sequence, and finalization."""

import logging
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Literal

from msgspec import field

from panoweave.alignment.model_selection import AlignmentConstraints
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.transforms import Motion
from panoweave.geometry.types import Pair, Points
from panoweave.model.alignment import Alignment
from panoweave.model.matches import MatchOrigin, PairMatch, TiePoints
from panoweave.model.photo import ExcludedPhoto, Photo
from panoweave.numerics.graph import select_subgraph
from panoweave.options import Auto, DetectorName, EstimatorName
from panoweave.record import Record
from panoweave.registration.exclusions import CONTRADICTED_MATCHES, Exclusion, ExclusionCode
from panoweave.registration.feature_store import FeatureStore
from panoweave.registration.finalization import finalize_alignment
from panoweave.registration.grouping import group_capture_sequences
from panoweave.registration.policy.network import PolicyModel
from panoweave.registration.policy.selection import StrategySelector, create_strategy_selector
from panoweave.registration.policy.strategies import INITIAL_STRATEGY, StrategyOverrides
from panoweave.registration.screening import screen_photos
from panoweave.registration.search import RegistrationSearch
from panoweave.registration.solver import ComponentFit
from panoweave.registration.view_graph import ViewGraph
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName

logger = logging.getLogger(__name__)

_TEXTURELESS = Exclusion(ExclusionCode.TEXTURELESS, "it has too little texture to match")
_NO_OVERLAP = Exclusion(ExclusionCode.NO_OVERLAP, "it overlaps no other photo")
_SAME_VIEW = Exclusion(ExclusionCode.MARGINAL_COMPONENT, "it overlaps only photos of the same view")
_OTHER_VIEWPOINT = Exclusion(ExclusionCode.MARGINAL_COMPONENT, "it overlaps only one photo, from another viewpoint")


class RegistrationSettings(Record):
    motion: Auto | Motion = "auto"
    parallax: Literal["auto", "off"] | int = "auto"
    detector: Auto | DetectorName = "auto"
    estimator: Auto | EstimatorName = "auto"

    @property
    def overrides(self) -> StrategyOverrides:
        return StrategyOverrides(self.detector, self.estimator)


class RegistrationPriors(Record):
    """What the user states about the photos, by photo index."""

    control_points: Mapping[Pair, TiePoints] = field(default_factory=dict)
    tile_origins: Mapping[int, Points] = field(default_factory=dict)  # approximate, in pixels
    lenses: Mapping[int, Lens] = field(default_factory=dict)  # calibrated, so not optimized
    reference_index: int | None = None

    @property
    def required_indices(self) -> set[int]:
        """The photos that a control point, a tile origin or the reference refers to."""
        reference_indices = [] if self.reference_index is None else [self.reference_index]
        return set(chain(*self.control_points, self.tile_origins, reference_indices))


class RegistrationResult(Record):
    alignments: list[Alignment]  # by descending photo count
    exclusions: dict[Photo, Exclusion]  # in input order
    notes: list[str] = field(default_factory=list)  # for the summary

    @property
    def excluded_photos(self) -> list[ExcludedPhoto]:
        return [ExcludedPhoto(photo.name, exclusion.reason) for photo, exclusion in self.exclusions.items()]


def register_photos(
    photos: Sequence[Photo],
    priors: RegistrationPriors,
    settings: RegistrationSettings,
    policy: PolicyModel | None,
    executor: Executor,
    select_strategy: StrategySelector | None = None,
) -> RegistrationResult:
    """Find the panoramas in `photos`, which are sorted by `sort_key` so that the input order has no effect.

    Without a `policy`, fixed rules choose strategies and mesh sizes. `select_strategy` replaces its strategy choice.
    """
    detector_settings = INITIAL_STRATEGY.apply_overrides(settings.overrides).detector_settings
    with executor.job.enter_stage(StageName.FEATURES):
        screening = screen_photos(photos, detector_settings, priors.required_indices, executor)
    with executor.job.enter_stage(StageName.MATCHING):
        given_pairs = [*priors.control_points, *pairwise(priors.tile_origins)]
        sequences = group_capture_sequences(photos, screening, given_pairs, executor)

    given_matches = {
        pair: PairMatch(points, 1.0, origin=MatchOrigin.GIVEN) for pair, points in priors.control_points.items()
    }
    motion = None if settings.motion == "auto" else settings.motion
    constraints = AlignmentConstraints(motion, priors.lenses, priors.reference_index)
    select_strategy = select_strategy or create_strategy_selector(photos, policy, settings.detector, executor)
    feature_store, searches = FeatureStore(photos, screening), []
    for photo_indices in sequences:
        textureless_indices = screening.textureless_indices.intersection(photo_indices)
        graph = ViewGraph(photos, photo_indices, textureless_indices, select_subgraph(photo_indices, given_matches))
        search = RegistrationSearch(graph, feature_store, constraints, settings.overrides, select_strategy, executor)
        search.run_strategies(priors.tile_origins)
        searches.append(search)

    alignments, exclusions = [], dict(screening.exclusions)
    exclude_marginal = any(
        not fit.failure and not fit.is_marginal for search in searches for fit in search.component_fits
    )
    for search in searches:
        new_alignments = _finalize_search(search, exclude_marginal, priors.reference_index, settings, policy, executor)
        alignments += new_alignments
        exclusions |= _explain_exclusions(search, new_alignments)
    logger.debug("alignment_count=%d exclusions=%s", len(alignments), exclusions)
    excluded_indices = sorted(exclusions, key=lambda index: photos[index].input_index)
    return RegistrationResult(
        sorted(alignments, key=lambda alignment: -len(alignment.photos)),
        {photos[index]: exclusions[index] for index in excluded_indices},
    )


def _finalize_search(
    search: RegistrationSearch,
    exclude_marginal: bool,
    reference_index: int | None,
    settings: RegistrationSettings,
    policy: PolicyModel | None,
    executor: Executor,
) -> list[Alignment]:
    """Return an alignment for each valid fit of `search`; with `exclude_marginal`, except for the marginal ones."""
    graph = search.graph
    # Two sky photos may match only each other, so excluded marginal fits are candidates for pose inference.
    fits = [fit for fit in search.component_fits if fit.failure or not (exclude_marginal and fit.is_marginal)]
    unassigned_indices = set(graph.photo_indices).difference(*(fit.photo_indices for fit in fits))
    valid_fits = [fit for fit in fits if not fit.failure]
    strategy_names = [str(strategy.apply_overrides(settings.overrides)) for strategy in search.tried_strategies]
    alignments = []
    with executor.job.enter_stage(StageName.ALIGNMENT):
        for fit in sorted(valid_fits, key=lambda fit: (-len(fit.photo_indices), fit.photo_indices)):
            alignment = finalize_alignment(
                graph, fit, unassigned_indices, reference_index, settings.parallax, policy, strategy_names, executor
            )
            alignments.append(alignment)
            unassigned_indices = {index for index in unassigned_indices if graph.photos[index] not in alignment.photos}
    return alignments


def _explain_exclusions(search: RegistrationSearch, alignments: list[Alignment]) -> dict[int, Exclusion]:
    """Return, by index, the exclusion of each photo of `search` that is in none of `alignments`."""
    graph, aligned_photos = search.graph, {photo for alignment in alignments for photo in alignment.photos}
    exclusions = dict.fromkeys(graph.textureless_indices, _TEXTURELESS) | search.discarded_exclusions
    exclusions |= {index: _explain_unused_fit(fit) for fit in search.component_fits for index in fit.photo_indices}
    excluded_indices = [index for index in graph.photo_indices if graph.photos[index] not in aligned_photos]
    return {index: exclusions.get(index, _NO_OVERLAP) for index in excluded_indices}


def _explain_unused_fit(fit: ComponentFit) -> Exclusion:
    """Return why a photo of `fit` is in no alignment."""
    if not fit.failure and not fit.is_marginal:  # the final verification removed the photo
        return CONTRADICTED_MATCHES
    return fit.failure or (_SAME_VIEW if fit.is_single_view else _OTHER_VIEWPOINT)
