"""Properties of a stage scan that a few of its overlaps reveal: axes, best channel, fixed pattern and stage error."""

import logging
from collections.abc import Sequence
from itertools import product
from operator import attrgetter

import numpy as np

from panoweave.geometry.types import Pair, Points
from panoweave.matching.phase_correlation import POSITION_TOLERANCE
from panoweave.record import Record
from panoweave.registration.stage.correlation import MIN_Z_SCORE, TileCorrelation, measure_deformation
from panoweave.registration.stage.layout import compute_pair_offsets, find_overlapping_pairs
from panoweave.registration.stage.tile_reader import TileSet

logger = logging.getLogger(__name__)

PROBE_PAIR_COUNT, CONTROL_PAIR_COUNT = 8, 2  # per direction
MIN_CONVINCING_NCC, MIN_CLEAN_NCC = 0.7, 0.9
MAX_FIXED_PEAK_DISTANCE = 0.3  # in pixels, between the peaks that one fixed pattern causes in different pairs
MAX_RIGID_DEFORMATION_PIXELS = 0.7
# Every flip and swap of the stage's axes, other than the identity.
_AXIS_TRANSFORMS = [np.diag(signs)[::order] for order in (1, -1) for signs in product((1, -1), repeat=2)][1:]


class Probe(Record, eq=False):
    """The correlation of sample pairs of `tiles` around the positions `origins`."""

    tiles: TileSet
    origins: Points
    matches: dict[Pair, TileCorrelation]  # the significant correlations
    worst_median_ncc: float  # over the horizontal and the vertical pairs

    @property
    def evidence(self) -> float:
        return sum(match.ncc**2 for match in self.matches.values())

    @property
    def is_convincing(self) -> bool:
        return bool(self.matches) and self.worst_median_ncc >= MIN_CONVINCING_NCC

    @property
    def min_rival_evidence(self) -> float:
        """The evidence above which other positions replace `origins`."""
        return 1.25 * self.evidence + 0.3


def probe_stage_scan(
    tiles: TileSet, origins: Points, channels: Sequence[tuple[int, ...]], max_shift: float | None
) -> Probe:
    """Return the probe of the stage axes, the channel and the fixed-pattern removal that register best.

    Each of `channels` lists the plane indices of one candidate, which competes with the mean of the planes.
    """
    probe = _probe_overlaps(tiles, origins, max_shift)
    if probe.worst_median_ncc < MIN_CONVINCING_NCC:
        probe = _select_stage_axes(_select_pattern_removal(probe, max_shift), max_shift)
        if probe.origins is not origins and probe.tiles is not tiles:
            probe = max(probe, _probe_overlaps(tiles, probe.origins, max_shift), key=attrgetter("evidence"))
    elif probe.worst_median_ncc < MIN_CLEAN_NCC:
        probe = _select_pattern_removal(probe, max_shift)
    if len(channels) > 1:
        probes = [_probe_overlaps(tiles.select_planes(planes), probe.origins, max_shift) for planes in channels]
        best_probe = max(probes, key=attrgetter("evidence"))
        if best_probe.worst_median_ncc < MIN_CLEAN_NCC:
            best_probe = _select_pattern_removal(best_probe, max_shift)
        probe = max(probe, best_probe, key=attrgetter("evidence"))
    reader = probe.tiles.reader
    logger.debug("plane_indices=%s has_pattern=%s", reader.plane_indices, reader.pattern is not None)
    return probe


def is_rigid(probe: Probe) -> bool:
    """Return whether translations explain the overlaps of `probe`."""
    offsets = {pair: match.offset for pair, match in probe.matches.items()}
    deformations = [value for value in probe.tiles.measure_overlaps(measure_deformation, offsets) if value is not None]
    logger.debug("deformations=%s", np.round(deformations, 2))
    return not deformations or bool(np.median(deformations) <= MAX_RIGID_DEFORMATION_PIXELS)


def compute_wide_radius(tiles: TileSet, max_shift: float | None) -> float:
    """Return the largest shift of a pair that is searched, in pixels."""
    return POSITION_TOLERANCE * float(tiles.sizes.max()) if max_shift is None else max_shift


def select_contrasted_pairs(tiles: TileSet, pairs: Sequence[Pair], count: int) -> list[Pair]:
    """Return the `count` pairs with the highest contrast in both tiles."""
    contrasts = np.fmin(*tiles.contrasts[np.array(pairs, int).reshape(-1, 2).T])
    return [pairs[index] for index in np.argsort(-contrasts, kind="stable")[:count]]


def _probe_overlaps(tiles: TileSet, origins: Points, max_shift: float | None) -> Probe:
    all_pairs, radius = find_overlapping_pairs(origins, tiles.sizes), compute_wide_radius(tiles, max_shift)
    directions = np.abs(compute_pair_offsets(origins, all_pairs)).argmax(1)
    matches, median_nccs = dict[Pair, TileCorrelation](), []
    for direction in np.unique(directions):
        candidates = [all_pairs[index] for index in np.flatnonzero(directions == direction)]
        pairs = select_contrasted_pairs(tiles, candidates, PROBE_PAIR_COUNT)
        offsets = compute_pair_offsets(origins, pairs)
        # Exchanged tiles do not overlap, so a peak that they share with the true pairs is the camera's.
        control_pairs = [(b, a) for a, b in pairs[:CONTROL_PAIR_COUNT]]
        results = tiles.correlate_pairs(
            pairs + control_pairs, np.vstack([offsets, offsets[:CONTROL_PAIR_COUNT]]), radius
        )
        fixed_peaks = [control.offset for control in results[len(pairs) :] if control.z_score > MIN_Z_SCORE]
        matches |= {
            pair: result
            for pair, result in zip(pairs, results, strict=False)
            if result.z_score > MIN_Z_SCORE
            and all(np.abs(result.offset - peak).max() > MAX_FIXED_PEAK_DISTANCE for peak in fixed_peaks)
        }
        median_nccs.append(float(np.median([matches[pair].ncc if pair in matches else 0 for pair in pairs])))
    return Probe(tiles, origins, matches, min(median_nccs, default=1.0))


def _select_pattern_removal(probe: Probe, max_shift: float | None) -> Probe:
    """Return the probe without the fixed pattern, unless that adds noise or removes a periodic specimen."""
    candidate = _probe_overlaps(probe.tiles.remove_fixed_pattern(), probe.origins, max_shift)
    logger.debug("evidence=%.2f evidence_without_pattern=%.2f", probe.evidence, candidate.evidence)
    return candidate if candidate.evidence >= probe.evidence else probe


def _select_stage_axes(probe: Probe, max_shift: float | None) -> Probe:
    """Return the probe of the flip or swap of the axes that is clearly better than `probe`, or else `probe`."""
    if probe.worst_median_ncc >= MIN_CONVINCING_NCC:
        return probe
    best_probe, min_evidence = probe, probe.min_rival_evidence
    for transform in _AXIS_TRANSFORMS:
        candidate = _probe_overlaps(probe.tiles, probe.origins @ transform, max_shift)
        logger.debug("axes=%s evidence=%.2f min_evidence=%.2f", transform.tolist(), candidate.evidence, min_evidence)
        if candidate.evidence > min_evidence:
            best_probe, min_evidence = candidate, candidate.evidence
            if candidate.worst_median_ncc >= MIN_CONVINCING_NCC:
                break
    return best_probe
