"""The origins of all tiles of a stage scan, from the correlation of every overlap."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from panoweave.geometry.types import Pair, Points
from panoweave.numerics.graph import find_connected_components, label_components
from panoweave.record import Record
from panoweave.registration.stage.correlation import MIN_Z_SCORE, TileCorrelation
from panoweave.registration.stage.inference.probing import MIN_CONVINCING_NCC, Probe, compute_wide_radius
from panoweave.registration.stage.layout import compute_pair_offsets, find_overlapping_pairs
from panoweave.registration.stage.solver import StageModel, fit_stage_model, is_stage_exact, solve_tile_origins
from panoweave.registration.stage.tile_reader import TileSet

logger = logging.getLogger(__name__)

MIN_MODEL_MATCH_COUNT = 6  # to estimate the stage's error
MAX_CONTROL_PAIR_COUNT = 20


class StageFit(Record, eq=False):
    tiles: TileSet
    origins: Points  # (tile_count, 2), in pixels
    matches: dict[Pair, TileCorrelation]
    overlapping_pairs: list[Pair]  # matched or not

    def find_unmatched_bridges(self) -> dict[Pair, list[Pair]]:
        """Return the overlapping pairs between each two connected components of the matches, by component indices."""
        labels = label_components(self.find_components())
        bridges: dict[Pair, list[Pair]] = {}
        for a, b in self.overlapping_pairs:
            if labels[a] != labels[b]:
                bridges.setdefault((min(labels[a], labels[b]), max(labels[a], labels[b])), []).append((a, b))
        return bridges

    def find_components(self) -> list[list[int]]:
        return find_connected_components(range(len(self.origins)), self.matches)


def fit_stage_scan(probe: Probe, max_shift: float | None) -> StageFit:
    """Correlate all overlapping tiles and solve for their origins.

    Without `max_shift`, the window follows from the errors of `probe`, and is widened for tiles that do not match.
    """
    tiles, origins = probe.tiles, probe.origins
    radius = wide_radius = compute_wide_radius(tiles, max_shift)
    expected_origins = origins
    if max_shift is None and len(probe.matches) >= MIN_MODEL_MATCH_COUNT:
        model = _fit_model(origins, probe.matches)
        expected_origins = model.correct_origins(origins)
        radius = min(wide_radius, 3.5 * float(np.median(model.errors)) + 4 / tiles.reader.scale)
    pairs = find_overlapping_pairs(origins, tiles.sizes)
    matches = match_pairs(tiles, pairs, expected_origins, radius)
    if radius < wide_radius:
        labels = label_components(find_connected_components(range(len(origins)), matches))
        bridge_pairs = [(a, b) for a, b in pairs if labels[a] != labels[b]]
        # A stage slips rarely, so such a shift needs stronger evidence.
        wide_matches = match_pairs(tiles, bridge_pairs, expected_origins, wide_radius)
        matches |= {pair: match for pair, match in wide_matches.items() if match.ncc > MIN_CONVINCING_NCC}
    logger.debug("pair_count=%d match_count=%d radius=%.1f", len(pairs), len(matches), radius)
    if is_stage_exact(origins, matches):
        return StageFit(tiles, origins, matches, pairs)
    prior_origins = _fit_model(origins, matches).correct_origins(origins)
    return StageFit(tiles, *solve_tile_origins(prior_origins, matches), pairs)


def match_pairs(tiles: TileSet, pairs: Sequence[Pair], origins: Points, radius: float) -> dict[Pair, TileCorrelation]:
    """Return the correlations of `pairs` that exceed those of tiles that do not overlap."""
    if not pairs:
        return {}
    offsets, stride = compute_pair_offsets(origins, pairs), len(pairs) // MAX_CONTROL_PAIR_COUNT + 1
    results = tiles.correlate_pairs(pairs, offsets, radius)
    controls = tiles.correlate_pairs([(b, a) for a, b in pairs[::stride]], offsets[::stride], radius)
    # The upper half of the control scores has chance matches of single cells, which are rare in true overlaps.
    lower_quartile, median = np.percentile([control.z_score for control in controls], (25, 50))
    threshold = max(MIN_Z_SCORE, median + 6 * (median - lower_quartile))
    logger.debug("z_score_threshold=%.1f radius=%.1f", threshold, radius)
    # A periodic specimen also matches where it does not overlap.
    return {
        pair: result
        for pair, result in zip(pairs, results, strict=True)
        if result.z_score > (MIN_Z_SCORE if result.ncc > MIN_CONVINCING_NCC else threshold)
    }


def _fit_model(origins: Points, matches: Mapping[Pair, TileCorrelation]) -> StageModel:
    measured_offsets = np.array([match.offset for match in matches.values()])
    return fit_stage_model(compute_pair_offsets(origins, list(matches)), measured_offsets)
