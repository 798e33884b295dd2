"""The registration of each stage scan among the photos. Other photos get feature matching."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Literal, TypeAlias

import numpy as np
from msgspec.structs import replace

from panoweave.errors import PanoweaveError, UsageError
from panoweave.geometry.transforms import Motion
from panoweave.geometry.types import Points
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.microscopy.channels import average_planes, find_channel_index, list_channel_planes
from panoweave.inputs.microscopy.detection import may_be_stage_tile
from panoweave.inputs.preview import get_thumbnail
from panoweave.model.photo import Photo
from panoweave.options import Auto
from panoweave.record import Record
from panoweave.registration.exclusions import Exclusion, ExclusionCode
from panoweave.registration.stage.cycles import register_cycle
from panoweave.registration.stage.fitting import StageFit, fit_stage_scan
from panoweave.registration.stage.inference.grid import infer_grid_origins, is_grid_contradicted
from panoweave.registration.stage.inference.probing import Probe, is_rigid, probe_stage_scan
from panoweave.registration.stage.inference.steps import calibrate_positions
from panoweave.registration.stage.layout import has_pixel_scale
from panoweave.registration.stage.mosaic import create_stage_alignment
from panoweave.registration.stage.regions import cluster_photos, group_photos, group_scans, split_wells
from panoweave.registration.stage.tile_reader import TileSet, screen_tiles
from panoweave.registration.stages import RegistrationPriors, RegistrationResult
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName

logger = logging.getLogger(__name__)

MIN_GRID_TILE_COUNT, MIN_8_BIT_GRID_TILE_COUNT = 4, 9
MAX_FEATURE_MATCHED_COUNT = 30  # up to this photo count, feature matching is cheap enough to prefer in doubt
MAX_SCREENED_TILE_COUNT = 200
MAX_CHANNEL_CANDIDATE_COUNT = 12
MAX_UNREPORTED_SCALE_ERROR = 0.1
_NO_POSITION = Exclusion(ExclusionCode.NO_OVERLAP, "it has no stage position, unlike the other tiles")
_ONLY_TILE = Exclusion(ExclusionCode.NO_OVERLAP, "it is the only tile of its well or region")

FeatureRegistration: TypeAlias = Callable[[Sequence[Photo], RegistrationPriors], RegistrationResult]


class StageSettings(Record):
    motion: Auto | Motion = "auto"
    parallax: Literal["auto", "off"] | int = "auto"
    detector: str = "auto"
    estimator: str = "auto"
    max_shift: float | None = None
    channel: str | None = None

    @property
    def allows_translation(self) -> bool:
        return self.motion in ("auto", "translation") and self.parallax in ("auto", "off", 0)


def register_stage_scans(
    photos: Sequence[Photo],
    priors: RegistrationPriors,
    settings: StageSettings,
    register_by_features: FeatureRegistration,
    executor: Executor,
) -> RegistrationResult:
    """Register `photos` from their stage positions or as a grid; or else by features."""
    working_photos = _select_channel(photos, settings.channel)
    positions = {
        photo: np.array(position, float)
        for index, photo in enumerate(working_photos)
        if (position := priors.tile_origins.get(index, photo.stage_location.position)) is not None
    }
    if not priors.tile_origins and len({tuple(position) for position in positions.values()}) < 2:
        positions = {}  # some programs write a constant position
    has_cycles = any(photo.stage_location.cycle_index for photo in photos)
    # Photos without a position are matched by features if that is cheap, unless they are a slide's label or overview.
    is_partial = 0 < len(positions) <= max(MAX_FEATURE_MATCHED_COUNT, len(photos) / 2) and any(
        photo not in positions and photo.decode_settings.series_index is None for photo in working_photos
    )
    if priors.control_points or priors.lenses or (is_partial and not has_cycles):
        if has_cycles:
            raise UsageError("cycles cannot be combined with points or lens.")
        origins = {index: positions[photo] for index, photo in enumerate(working_photos) if photo in positions}
        results = [register_by_features(working_photos, replace(priors, tile_origins=origins))]
    else:
        reference_photo = None if priors.reference_index is None else working_photos[priors.reference_index]
        registrar = _ScanRegistrar(positions, reference_photo, settings, register_by_features, executor)
        results, other_photos = [], [photo for photo in working_photos if positions and photo not in positions]
        for cycles in group_scans(list(positions) or working_photos, positions, has_cycles):
            results += [registrar.register_cycles(cycles)] if has_cycles else registrar.register_region(cycles[0])
        stray_photos = other_photos if has_cycles else list(filter(may_be_stage_tile, other_photos))
        results.append(RegistrationResult([], dict.fromkeys(stray_photos, _NO_POSITION)))
        if ordinary_photos := [photo for photo in other_photos if photo not in results[-1].exclusions]:
            results.append(register_by_features(ordinary_photos, RegistrationPriors()))
    return _merge_results(results, dict(zip(working_photos, photos, strict=True)))


class _ScanRegistrar(Record):
    positions: dict[Photo, Points]  # empty if grids are to be inferred
    reference_photo: Photo | None
    settings: StageSettings
    register_by_features: FeatureRegistration
    executor: Executor

    def register_region(self, photos: list[Photo]) -> list[RegistrationResult]:
        """Register the photos of one region. Without positions, each large set of similar files may be a grid."""
        if len(photos) == 1:
            return [RegistrationResult([], {photos[0]: _ONLY_TILE})]
        labels = [None if self.positions else (photo.size, photo.path and photo.path.parent) for photo in photos]
        groups = group_photos(photos, labels)
        results, registered_photos = [], set[Photo]()
        for group in groups:
            if len(groups) == 1 or len(group) > MAX_FEATURE_MATCHED_COUNT:
                scan_results = [(group, self._register_scan(group))]
                if not scan_results[0][1]:
                    scan_results = [(well, self._register_scan(well)) for well in split_wells(group)]
                results += [result for _, well_results in scan_results for result in well_results]
                registered_photos.update(*(scan for scan, well_results in scan_results if well_results))
        other_photos = [photo for photo in photos if photo not in registered_photos]
        return [*results, self._match_features(other_photos, {})] if other_photos else results

    def _register_scan(self, photos: list[Photo]) -> list[RegistrationResult]:
        """Return the mosaics of `photos`; none if they have no positions and form no grid."""
        if not self._may_fit_scan(photos):
            return []
        fit, is_translation, exclusions = self._fit_scan(photos)
        if not fit:
            return []
        origins, notes = dict(zip(fit.tiles.photos, fit.origins, strict=True)), []
        if self.positions:
            positions = np.array([self.positions[photo] for photo in origins])
            notes = _describe_rescaling(positions, fit.origins)
            is_clustered = not notes and has_pixel_scale(positions, fit.tiles.sizes)
            if not is_clustered and len(clusters := cluster_photos(list(origins), origins)) > 1:
                registrar = replace(self, positions=origins)
                results = [result for cluster in clusters for result in registrar.register_region(cluster)]
                return [*results, RegistrationResult([], exclusions, notes)]
        if is_translation:
            return [RegistrationResult([create_stage_alignment([fit], [], self.reference_photo)], exclusions, notes)]
        if self.positions or len(photos) > MAX_FEATURE_MATCHED_COUNT:
            return [replace(self._match_features(photos, origins), notes=notes)]
        return []

    def _match_features(self, photos: list[Photo], origins: dict[Photo, Points]) -> RegistrationResult:
        priors = RegistrationPriors(
            tile_origins={index: origins[photo] for index, photo in enumerate(photos) if photo in origins},
            reference_index=photos.index(self.reference_photo) if self.reference_photo in photos else None,
        )
        return self.register_by_features(photos, priors)

    def register_cycles(self, cycles: Sequence[list[Photo]]) -> RegistrationResult:
        """Return the mosaic of one region, given the photos of each of its cycles."""
        if not self.settings.allows_translation:
            raise UsageError("cycles supports only motion=translation, without parallax.")
        fits: list[StageFit] = []
        cycle_matches, exclusions = [], dict[Photo, Exclusion]()
        for photos in cycles:
            fit, _, cycle_exclusions = self._fit_scan(photos)
            if not fit:
                raise PanoweaveError(f"The tiles of the cycle with {photos[0].name} form no grid. Give --positions.")
            if fits:
                with self.executor.job.enter_stage(StageName.MATCHING):
                    origins, matches = register_cycle(fits[0], fit, compare_channels=not self.settings.channel)
                fit = replace(fit, origins=origins)
                cycle_matches.append(matches)
            fits.append(fit)
            exclusions |= cycle_exclusions
        return RegistrationResult([create_stage_alignment(fits, cycle_matches, self.reference_photo)], exclusions)

    def _may_fit_scan(self, photos: Sequence[Photo]) -> bool:
        """Return whether `photos` have positions, or resemble a grid and no feature matching is requested."""
        requests_features = (self.settings.detector, self.settings.estimator) != ("auto", "auto")
        is_grid_like = len(photos) >= MIN_GRID_TILE_COUNT and all(map(may_be_stage_tile, photos))
        if self.positions or not is_grid_like or requests_features or self.settings.motion == "rotation":
            return bool(self.positions)
        with suppress(DecodeError):  # a few 8-bit images are more often photos, which the search would only delay
            return len(photos) >= MIN_8_BIT_GRID_TILE_COUNT or get_thumbnail(photos[0]).pixels.dtype != np.uint8
        return False

    def _fit_scan(self, photos: Sequence[Photo]) -> tuple[StageFit | None, bool, dict[Photo, Exclusion]]:
        """Return the fit, or None if there is no grid; whether translations suffice; and the unreadable photos."""
        # Without positions, the order of arrays is that of the scan.
        photos = sorted(photos, key=attrgetter("sort_key" if self.positions else "input_index"))
        with suppress(DecodeError):  # of a tile outside the sample
            return self._fit_screened_tiles(photos, MAX_SCREENED_TILE_COUNT)
        return self._fit_screened_tiles(photos, len(photos))

    def _fit_screened_tiles(
        self, photos: Sequence[Photo], screened_count: int
    ) -> tuple[StageFit | None, bool, dict[Photo, Exclusion]]:
        with self.executor.job.enter_stage(StageName.MATCHING):
            tiles, exclusions = screen_tiles(photos, screened_count, self.executor)
            if not tiles.photos:
                return None, False, exclusions
            if self.positions or len(photos) == 1:
                probe = self._probe_positions(tiles)
            elif (origins := infer_grid_origins(tiles)) is not None:
                probe = self._probe_origins(tiles, origins)
            else:
                return None, False, exclusions
            fit = fit_stage_scan(probe, self.settings.max_shift)
            if not self.positions and is_grid_contradicted(fit):
                return None, False, exclusions
            is_translation = self.settings.allows_translation and (
                self.settings.motion == "translation" or is_rigid(probe)
            )
        return fit, is_translation and len(tiles.photos) > 1, exclusions

    def _probe_positions(self, tiles: TileSet) -> Probe:
        """Return the probe of the positions as they are, unless the overlaps show them to be in another unit."""
        positions = np.array([self.positions.get(photo, np.zeros(2)) for photo in tiles.photos])
        probe = self._probe_origins(tiles, positions) if has_pixel_scale(positions, tiles.sizes) else None
        if probe and (probe.is_convincing or self.settings.max_shift is not None):
            return probe
        if (origins := calibrate_positions(tiles, positions)) is None:
            return probe or self._probe_origins(tiles, positions)
        calibrated_probe = self._probe_origins(tiles, origins)
        return probe if probe and calibrated_probe.evidence <= probe.min_rival_evidence else calibrated_probe

    def _probe_origins(self, tiles: TileSet, origins: Points) -> Probe:
        channels = [] if self.settings.channel else list_channel_planes(tiles.photos[0])[:MAX_CHANNEL_CANDIDATE_COUNT]
        return probe_stage_scan(tiles, origins, channels, self.settings.max_shift)


def _describe_rescaling(positions: Points, origins: Points) -> list[str]:
    """Return a note if the fitted `origins` have another scale than the stage `positions`."""
    stage_spread, spread = (np.sqrt(points.var(0).sum()) for points in (positions, origins))
    if not stage_spread or abs(spread / stage_spread - 1) <= MAX_UNREPORTED_SCALE_ERROR:
        return []
    factor = np.format_float_positional(spread / stage_spread, 3, fractional=False, trim="-")
    return [
        f"The tile positions were multiplied by {factor} to fit the overlaps. "
        "If they are from the metadata, its pixel size or unit is wrong."
    ]


def _select_channel(photos: Sequence[Photo], channel: str | None) -> list[Photo]:
    """Return `photos` with `channel` as their source. A later cycle without that name uses the first one's index."""
    if channel is None:
        return list(photos)
    first_index = find_channel_index(min(photos, key=lambda photo: photo.stage_location.cycle_index), channel)
    selected_photos = []
    for photo in photos:
        try:
            channel_index = find_channel_index(photo, channel)
        except UsageError:
            channel_index = find_channel_index(photo, str(first_index) if photo.stage_location.cycle_index else channel)
        selected_photos.append(replace(photo, source=average_planes(photo, list_channel_planes(photo)[channel_index])))
    return selected_photos


def _merge_results(results: Sequence[RegistrationResult], originals: dict[Photo, Photo]) -> RegistrationResult:
    """Return the union of `results`, with each photo replaced by its value in `originals`."""
    alignments = [
        replace(alignment, photos=[originals.get(photo, photo) for photo in alignment.photos])
        for result in results
        for alignment in result.alignments
    ]
    exclusions = {originals[photo]: reason for result in results for photo, reason in result.exclusions.items()}
    return RegistrationResult(
        sorted(alignments, key=lambda alignment: -len(alignment.photos)),
        dict(sorted(exclusions.items(), key=lambda item: item[0].input_index)),
        list(dict.fromkeys(note for result in results for note in result.notes)),
    )
