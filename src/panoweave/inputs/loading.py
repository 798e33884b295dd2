"""Loading of user inputs (files, directories, videos and in-memory images) as photos."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from msgspec import field
from msgspec.structs import replace

from panoweave.errors import PanoweaveError, UsageError
from panoweave.inputs.color import unify_colors
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.decoders.header import ImageHeader
from panoweave.inputs.decoders.registry import open_file, read_header, select_planes, validate_photo_size
from panoweave.inputs.discovery import (
    MAX_PHOTO_COUNT,
    expand_wildcards,
    find_duplicate_raw_files,
    find_input_files,
    is_video,
)
from panoweave.inputs.in_memory import InMemoryInput, is_in_memory_input, open_in_memory_inputs
from panoweave.inputs.microscopy.channels import find_multichannel_tiles
from panoweave.inputs.microscopy.flat_field import apply_fields
from panoweave.inputs.spherical.lens_crop import crop_lens_photo
from panoweave.model.photo import DecodeSettings, ExcludedPhoto, Photo, format_size
from panoweave.record import Record
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

PathLike: TypeAlias = str | os.PathLike[str]
Inputs: TypeAlias = PathLike | InMemoryInput | Iterable[PathLike | InMemoryInput]


class NoPhotosError(PanoweaveError):
    """The inputs contain no image file, video or array."""


class InputSet(Record):
    """The photos loaded from the inputs, and the inputs that were excluded."""

    photos: list[Photo]  # files in natural path order, then in-memory inputs in input order
    excluded_photos: list[ExcludedPhoto]
    paths: list[Path]  # all input files, including unused ones
    notes: list[str] = field(default_factory=list)  # for the summary


def load_inputs(inputs: Inputs, executor: Executor, ignored_paths: Iterable[Path] = ()) -> InputSet:
    """Load `inputs` as photos. `ignored_paths` are image files that are not photos, such as masks."""
    items = _normalize_inputs(inputs)
    paths = [path for item in items if isinstance(item, str | os.PathLike) for path in expand_wildcards(Path(item))]
    input_set = InputSet([], [], [])
    files = find_input_files(paths, ignored_paths, input_set.excluded_photos)
    if duplicate_raw_paths := find_duplicate_raw_files(files):
        input_set.paths.extend(sorted(duplicate_raw_paths))
        pair_count = len(duplicate_raw_paths)
        input_set.notes.append(f"Used the JPEG of {pair_count} RAW+JPEG pair{'s' * (pair_count > 1)}.")
    image_paths = [path for path in files if path not in duplicate_raw_paths and not is_video(path)]
    _add_image_files(input_set, image_paths, set(paths), executor)
    for path in filter(is_video, files):
        _add_video(input_set, path, executor)
    input_set.photos.sort(key=lambda photo: photo.sort_key)
    in_memory_items = {index: item for index, item in enumerate(items) if is_in_memory_input(item)}
    _add_results(input_set, open_in_memory_inputs(in_memory_items))
    photos = input_set.photos
    if not photos and not input_set.excluded_photos:
        location_text = f" in {', '.join(map(str, paths))}" if paths else ""
        has_video = any(is_video(file) for path in paths if path.is_dir() for file in path.iterdir())
        remedy = " To stitch a video, pass the path of the video file." if has_video else ""
        raise NoPhotosError(f"There are no photos{location_text}.{remedy}")
    photos = _filter_by_plane_count(photos, input_set.excluded_photos)
    for excluded in input_set.excluded_photos:
        logger.debug("Excluded input: photo=%s reason=%r", excluded.photo, excluded.reason)
    logger.debug("Loaded inputs: file_count=%d photo_count=%d", len(files), len(photos))
    return replace(input_set, photos=[replace(photo, input_index=index) for index, photo in enumerate(photos)])


def load_replacement_photos(
    photos: Sequence[Photo], input_photo_count: int, inputs: Inputs, executor: Executor
) -> InputSet:
    """Load one replacement for each of `photos`, in input order (natural order for a directory), keeping masks.

    `inputs` may instead hold `input_photo_count` photos: one per original input, including excluded ones.
    """
    input_set = load_inputs(inputs, executor)
    if input_set.excluded_photos:
        raise create_unusable_photo_error(input_set.excluded_photos[0])
    new_photos = input_set.photos
    if isinstance(inputs, Sequence) and not isinstance(inputs, str):
        photos_by_path = {photo.path: photo for photo in new_photos}
        paths = [Path(item) for item in inputs if isinstance(item, str | os.PathLike)]
        if len(paths) == len(inputs) == len(new_photos) and set(paths) == set(photos_by_path):
            new_photos = [photos_by_path[path] for path in paths]
    if photos[0].decode_settings.lens_side and len(new_photos) in (1, input_photo_count):
        frame = new_photos[photos[0].input_index if len(new_photos) > 1 else 0]
        new_photos = [crop_lens_photo(frame, side) for side in ("left", "right")]
    if len(new_photos) == input_photo_count and len(new_photos) != len(photos):
        new_photos = [new_photos[photo.input_index] for photo in photos]
    if len(new_photos) != len(photos):
        raise PanoweaveError(f"The panorama has {len(photos)} photos, but {len(new_photos)} new photos were given.")
    if len({len(photo.planes) for photo in new_photos}) > 1:
        raise PanoweaveError("The new photos differ in their plane counts.")
    replacements = []
    for old_photo, new_photo in zip(photos, new_photos, strict=True):
        if new_photo.size != old_photo.size:
            raise PanoweaveError(
                f"{new_photo.name} is {format_size(new_photo.size)}, "
                f"but it replaces {old_photo.name}, which is {format_size(old_photo.size)}."
            )
        if plane_indices := old_photo.decode_settings.plane_indices:
            new_photo = select_planes(new_photo, plane_indices)
        replacements.append(replace(new_photo, masks=old_photo.masks, input_index=old_photo.input_index))
    return replace(input_set, photos=unify_colors(apply_fields(replacements, photos[0].decode_settings.field_paths)))


def create_unusable_photo_error(excluded: ExcludedPhoto) -> PanoweaveError:
    """Return the error for an operation that requires the `excluded` photo."""
    return PanoweaveError(f"{excluded.photo} cannot be used: {excluded.reason}.")


def _normalize_inputs(inputs: Inputs) -> list[object]:
    is_array_stack = isinstance(inputs, np.ndarray) and (inputs.ndim > 3 or (inputs.ndim == 3 and inputs.shape[2] > 4))
    is_single_input = isinstance(inputs, str) or (is_in_memory_input(inputs) and not is_array_stack)
    items: list[object] = list(inputs) if isinstance(inputs, Iterable) and not is_single_input else [inputs]
    if len(items) > MAX_PHOTO_COUNT:
        raise PanoweaveError(f"The input count {len(items):,} exceeds the limit of {MAX_PHOTO_COUNT:,} photos.")
    for item in items:
        if not isinstance(item, str | os.PathLike) and not is_in_memory_input(item):
            raise UsageError(
                f"Each input must be a path, an array, a PIL image, bytes or a file, not {type(item).__name__}."
            )
    return items


def _add_image_files(input_set: InputSet, files: list[Path], explicit_paths: set[Path], executor: Executor) -> None:
    headers: dict[Path, ImageHeader] = {}
    for path in files:
        executor.job.report_progress()
        try:
            header = read_header(path)
            if header.is_panoweave_output and path not in explicit_paths:
                logger.debug("Skipped an earlier output: path=%s", path)
                continue
            validate_photo_size(path, header.source.size)
            headers[path] = header
        except DecodeError as error:
            input_set.excluded_photos.append(ExcludedPhoto(str(path), error.reason))
        input_set.paths.append(path)
    tasks = [
        ([headers[path] for path in paths], replace(settings, series_index=series_index))
        for paths, settings in _plan_decoding(headers, input_set)
        for series_index in range(len(headers[paths[0]].series)) or [None]
    ]
    input_set.notes.extend(dict.fromkeys(note for header in headers.values() for note in header.notes))
    _add_results(input_set, executor.map_tasks(_try_open_photo, tasks))


def _add_results(input_set: InputSet, results: Iterable[Photo | ExcludedPhoto]) -> None:
    for result in results:
        if isinstance(result, Photo):
            input_set.photos.append(result)
        else:
            input_set.excluded_photos.append(result)


def _plan_decoding(headers: dict[Path, ImageHeader], input_set: InputSet) -> list[tuple[list[Path], DecodeSettings]]:
    """Return the paths and the decode settings of each photo."""
    tiles, tile_entries = find_multichannel_tiles(headers), []
    channel_names = list(dict.fromkeys(name for tile in tiles for name in tile))
    for tile in tiles:
        if missing_channels := [name for name in channel_names if name not in tile]:
            input_set.excluded_photos.extend(
                ExcludedPhoto(str(path), f"its tile has no channel {missing_channels[0]}") for path in tile.values()
            )
        else:
            channels = tuple((name, tile[name]) for name in channel_names)
            tile_entries.append(([path for _, path in channels], DecodeSettings(channel_paths=channels)))
    if tiles:
        listed_names = ", ".join(channel_names[:8]) + ", ..." * (len(channel_names) > 8)
        input_set.notes.append(f"Grouped files into multichannel tiles by the names {listed_names}.")
    channel_paths = {path for tile in tiles for path in tile.values()}
    return tile_entries + [([path], DecodeSettings()) for path in headers if path not in channel_paths]


def _try_open_photo(headers: list[ImageHeader], settings: DecodeSettings) -> Photo | ExcludedPhoto:
    try:
        return open_file(headers, settings)
    except DecodeError as error:
        return ExcludedPhoto(str(error.args[0]), error.reason)


def _add_video(input_set: InputSet, path: Path, executor: Executor) -> None:
    from panoweave.inputs.video import extract_keyframes

    input_set.paths.append(path)
    try:
        photos, frame_count, missing_frames = extract_keyframes(path, executor)
    except DecodeError as error:
        input_set.excluded_photos.append(ExcludedPhoto(str(path), error.reason))
    else:
        _add_results(input_set, [*photos, *missing_frames])
        input_set.notes.append(f"Selected {len(photos)} of the {frame_count:,} frames of {path.name}.")


def _filter_by_plane_count(photos: list[Photo], excluded_photos: list[ExcludedPhoto]) -> list[Photo]:
    """Exclude each photo whose plane count no other photo has, since planes are stitched by index."""
    frequencies = Counter(len(photo.planes) for photo in photos)
    modal_count = max(frequencies, key=lambda plane_count: (frequencies[plane_count], plane_count), default=0)
    valid_counts = {modal_count} | {plane_count for plane_count, frequency in frequencies.items() if frequency > 1}
    for photo in photos:
        if (plane_count := len(photo.planes)) not in valid_counts:
            reason = f"its plane count is {plane_count or 1}, but that of most photos is {modal_count or 1}"
            excluded_photos.append(ExcludedPhoto(photo.name, reason))
    return [photo for photo in photos if len(photo.planes) in valid_counts]
