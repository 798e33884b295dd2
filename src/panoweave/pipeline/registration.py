"""Runs registration with the settings, auxiliary files and policy that the options specify."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from panoweave.errors import UsageError
from panoweave.geometry.transforms import Motion
from panoweave.geometry.types import Pair
from panoweave.inputs.color import unify_colors
from panoweave.inputs.masks import find_photo
from panoweave.inputs.microscopy.detection import may_be_stage_tile
from panoweave.inputs.spherical.lens_crop import has_dual_fisheye_shape
from panoweave.model.alignment import Alignment
from panoweave.model.matches import TiePoints
from panoweave.model.photo import MAX_CONTENT_ORDERED_COUNT, Photo
from panoweave.options import Options
from panoweave.pipeline.priors import load_control_points, load_lenses, load_positions
from panoweave.pipeline.settings import select_settings
from panoweave.registration.finalization import reindex_tie_points
from panoweave.registration.placement.static_content import register_without_static_content
from panoweave.registration.policy.network import load_policy
from panoweave.registration.policy.selection import StrategySelector
from panoweave.registration.stages import RegistrationPriors, RegistrationResult, RegistrationSettings, register_photos
from panoweave.runtime.executor import Executor


def find_alignments(
    photos: Sequence[Photo],
    options: Options,
    executor: Executor,
    control_points: Mapping[Pair, TiePoints] | None = None,
    select_strategy: StrategySelector | None = None,
) -> RegistrationResult:
    """Register `photos`, given in any order. Each auxiliary file of `options` is read once.

    `control_points` are added to those of `options.points`. `select_strategy` replaces the learned policy.
    """
    if len({len(photo.planes) for photo in photos}) > 1 and not options.cycles:
        return _register_by_plane_count(photos, options, executor, control_points or {})
    spheres: list[Alignment] = []
    if not control_points and _may_contain_dual_fisheye(photos, options):
        from panoweave.registration.placement.rig import register_dual_fisheye

        spheres, photos = register_dual_fisheye(
            sorted(photos, key=lambda photo: photo.sort_key), options.parallax, executor
        )
    pages: list[Alignment] = []
    if not control_points and _may_contain_screen_captures(photos, options):
        from panoweave.registration.placement.scrolling import register_scrolling_captures

        pages, photos = register_scrolling_captures(sorted(photos, key=lambda photo: photo.sort_key), executor)
        pages = [replace(page, photos=unify_colors(page.photos)) for page in pages]
    result = _register_ordinary_photos(photos, options, executor, control_points, select_strategy)
    alignments = sorted(pages + result.alignments, key=lambda alignment: -len(alignment.photos))
    return replace(result, alignments=alignments + spheres)


def _register_by_plane_count(
    photos: Sequence[Photo], options: Options, executor: Executor, control_points: Mapping[Pair, TiePoints]
) -> RegistrationResult:
    """Register the photos of each plane count separately. Options that name photos apply to the largest group."""
    groups: dict[int, list[int]] = {}
    for index, photo in enumerate(photos):
        groups.setdefault(len(photo.planes), []).append(index)
    merged = RegistrationResult([], {})
    for _, group in sorted(groups.items(), key=lambda item: (len(item[1]), item[0]), reverse=True):
        ranks = {index: rank for rank, index in enumerate(group)}
        points = reindex_tie_points(
            {pair: control_points[pair] for pair in control_points if ranks.keys() >= set(pair)}, ranks
        )
        result = find_alignments([photos[index] for index in group], options, executor, points)
        alignments = sorted(merged.alignments + result.alignments, key=lambda alignment: -len(alignment.photos))
        merged = RegistrationResult(alignments, merged.exclusions | result.exclusions, merged.notes + result.notes)
        options = options.replace_values(points=None, positions=None, reference=None)
    return merged


def _may_contain_dual_fisheye(photos: Sequence[Photo], options: Options) -> bool:
    """Whether the sizes of `photos` allow it, and no option prescribes another geometry. Reads no pixels."""
    return _is_motion_allowed("rotation", photos, options) and any(
        has_dual_fisheye_shape(photo) or photo.size[0] == photo.size[1] for photo in photos
    )


def _may_contain_screen_captures(photos: Sequence[Photo], options: Options) -> bool:
    return _is_motion_allowed("translation", photos, options) and not all(
        photo.capture.focal_length for photo in photos
    )


def _is_motion_allowed(motion: Motion, photos: Sequence[Photo], options: Options) -> bool:
    has_geometry_option = any((options.points, options.positions, options.lens, options.reference))
    has_stage_position = bool(photos and photos[0].stage_location.position)
    return options.motion in ("auto", motion) and not (has_geometry_option or has_stage_position)


def _register_ordinary_photos(
    photos: Sequence[Photo],
    options: Options,
    executor: Executor,
    control_points: Mapping[Pair, TiePoints] | None,
    select_strategy: StrategySelector | None,
) -> RegistrationResult:
    if not photos:
        return RegistrationResult([], {})
    order = _argsort_photos(photos)
    sorted_photos = [photos[index] for index in order]
    sorted_points = reindex_tie_points(control_points or {}, {index: rank for rank, index in enumerate(order)})
    tiles = load_positions(options.positions, sorted_photos) if options.positions else None
    if tiles and len({z for _, _, z in tiles.positions.values()}) > 1:
        from panoweave.pipeline.workflows.z_offsets import crop_to_common_z_range

        z_offsets = {index: z for index, (_, _, z) in tiles.positions.items()}
        sorted_photos, z_notes = crop_to_common_z_range(sorted_photos, z_offsets)
        tiles = replace(tiles, notes=tiles.notes + z_notes)
    priors = _read_priors(sorted_photos, options, sorted_points, tiles.positions if tiles else {})
    settings = select_settings(options, RegistrationSettings)
    policy = load_policy(options.tuner)

    def register(photos: Sequence[Photo], priors: RegistrationPriors) -> RegistrationResult:
        register_as_given = partial(
            register_photos,
            priors=priors,
            settings=settings,
            policy=policy,
            executor=executor,
            select_strategy=select_strategy,
        )
        if priors.tile_origins or priors.control_points:
            return register_as_given(photos)
        return register_without_static_content(photos, register_as_given, executor)

    if priors.tile_origins or options.channel or any(map(may_be_stage_tile, photos)):
        from panoweave.registration.stage.scans import StageSettings, register_stage_scans

        result = register_stage_scans(
            sorted_photos, priors, select_settings(options, StageSettings), register, executor
        )
    else:
        result = register(sorted_photos, priors)
    alignments = [replace(alignment, photos=unify_colors(alignment.photos)) for alignment in result.alignments]
    return replace(result, alignments=alignments, notes=(tiles.notes if tiles else []) + result.notes)


def _argsort_photos(photos: Sequence[Photo]) -> list[int]:
    """Return the order in which to register `photos`.

    The direction in which a pair is matched affects a fit that has few pairs, so a small set is ordered by content.
    """
    order = sorted(range(len(photos)), key=lambda index: photos[index].sort_key)
    if len(photos) <= MAX_CONTENT_ORDERED_COUNT and not any(photo.decode_settings.video_frame for photo in photos):
        order.sort(key=lambda index: (photos[index].capture.timestamp or 0, photos[index].fingerprint))
    return order


def _read_priors(
    photos: list[Photo],
    options: Options,
    control_points: dict[Pair, TiePoints],
    positions: Mapping[int, Sequence[float]],
) -> RegistrationPriors:
    file_points = load_control_points(options.points, photos) if options.points else {}
    reference_index = None if options.reference is None else _find_reference_index(options.reference, photos)
    return RegistrationPriors(
        control_points=file_points | control_points,
        tile_origins={index: np.array(position[:2]) for index, position in positions.items()},
        lenses=dict(enumerate(load_lenses(options.lens, photos))) if options.lens else {},
        reference_index=reference_index,
    )


def _find_reference_index(reference: str, photos: list[Photo]) -> int:
    if not (photo := find_photo(reference, photos)):
        raise UsageError(f"reference={reference} is not among the input photos. Give the file name of one of them.")
    return photos.index(photo)
