"""The stages from inputs to aligned panoramas.

Importing the later stages takes as long as detecting the features of a few photos, so the two overlap.
"""

from collections import Counter
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from panoweave.errors import InsufficientPhotosError
from panoweave.features.detection import DetectorSettings, prefetch_features
from panoweave.features.lines import detect_line_segments
from panoweave.inputs.loading import Inputs, InputSet, load_inputs
from panoweave.inputs.masks import attach_masks, parse_mask_spec
from panoweave.inputs.microscopy.flat_field import apply_fields
from panoweave.inputs.preview import prefetch_photos, read_cached_raster
from panoweave.matching.tracking import get_tracking_image
from panoweave.model.photo import ExcludedPhoto, FieldPaths, Photo, compute_natural_sort_key
from panoweave.options import InMemoryValue, Options
from panoweave.pipeline.memory import check_photo_sizes, limit_composition, limit_registration
from panoweave.pipeline.priors import apply_focal_length, bind_input_names, load_mask_arrays
from panoweave.pipeline.state import PanoramaState
from panoweave.record import Record
from panoweave.registration.exclusions import Exclusion, ExclusionCode
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName


class AlignedInputs(Record):
    states: list[PanoramaState]  # by descending photo count
    excluded_photos: list[ExcludedPhoto]  # in natural name order
    notes: list[str]


def align_inputs(inputs: Inputs, options: Options, executor: Executor) -> AlignedInputs:
    """Load and register `inputs`. Raise `InsufficientPhotosError` if they contain no panorama."""
    with executor.job.enter_stage(StageName.READING):
        options = bind_input_names(options, inputs)
        mask_files = [] if isinstance(options.mask, InMemoryValue) else list(map(parse_mask_spec, options.mask))
        mask_paths = [mask_path for _, mask_path in mask_files]
        field_paths = FieldPaths(*(Path(name) if name else None for name in (options.flat_field, options.dark_field)))
        ignored_paths = mask_paths + field_paths.given_paths + ([Path(options.nadir)] if options.nadir else [])
        if options.cycles:
            from panoweave.pipeline.workflows.stage_scans import load_cycles

            input_set = load_cycles(inputs, executor, ignored_paths)
        else:
            input_set = load_inputs(inputs, executor, ignored_paths)
        mask_arrays = (
            load_mask_arrays(options.mask, input_set.photos) if isinstance(options.mask, InMemoryValue) else []
        )
        photos = apply_focal_length(attach_masks(input_set.photos, [*mask_files, *mask_arrays]), options)
        photos = apply_fields(photos, field_paths)
    check_photo_sizes(photos, options)
    with prefetch_photos(photos, _prepare_for_matching, executor):
        from panoweave.pipeline.registration import find_alignments
        from panoweave.pipeline.rendering import validate_render_options
        from panoweave.pipeline.seam_alignment import align_seams

        import_module("panoweave.pipeline.export")
    validate_render_options(options)
    is_downscaled = bool(options.width) or (options.scale or 1) < 1
    render_sources = [] if is_downscaled else [photo for photo in photos if not photo.planes]
    with (
        limit_registration(photos, options, executor) as limited_executor,
        prefetch_photos(render_sources, _prepare_for_compositing, limited_executor),
    ):
        if options.georeference:
            from panoweave.pipeline.workflows.georeferencing import find_north_up_alignments

            result = find_north_up_alignments(photos, options, limited_executor)
        else:
            result = find_alignments(photos, options, limited_executor)

    excluded_photos = input_set.excluded_photos + result.excluded_photos
    excluded_photos.sort(key=lambda excluded: compute_natural_sort_key(excluded.photo))
    if not result.alignments:
        raise InsufficientPhotosError(_format_failure(input_set, result.exclusions), excluded_photos)
    input_paths = frozenset(input_set.paths + mask_paths + _list_auxiliary_paths(options))
    states = [
        PanoramaState(alignment, options, None, input_paths, input_photo_count=len(photos), cache=executor.cache)
        for alignment in result.alignments
    ]
    with limit_composition(photos, options, executor) as limited_executor:
        states = [align_seams(state, limited_executor, render_sources) for state in states]
    return AlignedInputs(states, excluded_photos, input_set.notes + result.notes)


def _prepare_for_matching(photo: Photo) -> None:
    """Cache what the first matching strategy needs of `photo`."""
    prefetch_features(photo, DetectorSettings())
    get_tracking_image(photo)


def _prepare_for_compositing(photo: Photo) -> None:
    read_cached_raster(photo)
    detect_line_segments(photo)


def _list_auxiliary_paths(options: Options) -> list[Path]:
    tuner_file = None if options.tuner.lower() in ("on", "off") else options.tuner
    return [
        Path(name)
        for name in (options.points, options.lens, options.positions, tuner_file)
        if name and isinstance(name, str)
    ]


def _format_failure(input_set: InputSet, exclusions: Mapping[Photo, Exclusion]) -> str:
    """Return the error message for `input_set`, which cites the most frequent of `exclusions`."""
    if len(input_set.photos) < 2:
        usable_text = f"only {input_set.photos[0].name} is usable" if input_set.photos else "no input is usable"
        cause = "".join(f" ({excluded.photo}: {excluded.reason})" for excluded in input_set.excluded_photos[:1])
        return f"A panorama requires at least two photos, but {usable_text}{cause}."
    exclusion = Counter(exclusions.values()).most_common(1)[0][0]
    photo = next(photo for photo in exclusions if exclusions[photo] == exclusion)
    message = f"The {len(input_set.photos)} photos make no panorama ({photo.name}: {exclusion.reason})."
    if exclusion.code in (ExclusionCode.ORBIT, ExclusionCode.UNREADABLE):  # more overlap is no remedy
        return message
    return f"{message} Overlap adjacent photos by at least 25%, or give control points with --points."
