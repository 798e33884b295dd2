"""Opening and verification of the files of photos that were loaded from a project."""

import os
from collections.abc import Sequence
from functools import cache

from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.imaging.raster import Raster
from panoweave.inputs.decoders.header import ImageHeader
from panoweave.inputs.decoders.registry import (
    apply_color_settings,
    compute_fingerprint,
    open_file,
    read_header,
    select_planes,
)
from panoweave.inputs.masks import get_mask_paths
from panoweave.inputs.microscopy.flat_field import apply_fields
from panoweave.inputs.spherical.lens_crop import crop_lens_photo
from panoweave.model.photo import Photo, format_size
from panoweave.record import Record
from panoweave.runtime.executor import Executor


class UnresolvedSource(Record):
    """The placeholder source of a photo that was loaded from a project and whose file is not yet open."""

    name: str

    def decode_raster(self, scale: float) -> Raster:
        raise PanoweaveError(f"{self.name} has no pixels: it was loaded from a project and is not resolved.")


def resolve_photos(photos: Sequence[Photo], executor: Executor) -> list[Photo]:
    """Open and verify the files of the unresolved `photos`. Other photos are returned unchanged."""
    unresolved_photos = [photo for photo in photos if isinstance(photo.source, UnresolvedSource)]
    if any(photo.path is None for photo in unresolved_photos):
        raise PanoweaveError("The project was made from arrays and stores no pixels. Supply them with `with_photos`.")
    mask_paths = [path for photo in unresolved_photos for path in get_mask_paths(photo)]
    paths = dict.fromkeys([path for photo in unresolved_photos for path in photo.source_paths] + mask_paths)
    if missing_paths := [path for path in paths if not os.path.isfile(path)]:  # noqa: PTH113 (it never raises)
        count_text = f" ({len(missing_paths)} missing files in total)" if len(missing_paths) > 1 else ""
        raise PanoweaveError(f"{missing_paths[0]} is missing{count_text}. Move a project together with its photos.")
    video_paths = {photo.source_paths[0] for photo in unresolved_photos if photo.decode_settings.video_frame}
    video_fingerprints = {path: compute_fingerprint([path]) for path in video_paths}
    read_cached_header = cache(read_header)  # the series of a file share it
    tasks = [
        (photo, video_fingerprints.get(photo.source_paths[0]) or list(map(read_cached_header, photo.source_paths)))
        for photo in unresolved_photos
    ]
    opened_photos = apply_fields(executor.map_tasks(_resolve_photo, tasks), photos[0].decode_settings.field_paths)
    resolved_photos = dict(zip(unresolved_photos, opened_photos, strict=True))
    return [resolved_photos.get(photo, photo) for photo in photos]


def _resolve_photo(photo: Photo, headers_or_fingerprint: list[ImageHeader] | str) -> Photo:
    if isinstance(headers_or_fingerprint, list):
        opened_photo = open_file(headers_or_fingerprint, photo.decode_settings)
    else:
        from panoweave.inputs.video import open_video_frame
        from panoweave.inputs.video_track import read_video_track

        frame = photo.decode_settings.video_frame
        assert photo.path and frame
        track = replace(read_video_track(photo.path), orientation=photo.orientation)  # as it was aligned
        opened_photo = open_video_frame(photo.path, frame, photo.size, track, headers_or_fingerprint)
        opened_photo = apply_color_settings(opened_photo, photo.decode_settings)
    if side := photo.decode_settings.lens_side:
        opened_photo = crop_lens_photo(opened_photo, side)
    if plane_indices := photo.decode_settings.plane_indices:
        opened_photo = select_planes(opened_photo, plane_indices)
    if opened_photo.size != photo.size:
        raise PanoweaveError(
            f"{photo.path} is {format_size(opened_photo.size)}, but the project expects {format_size(photo.size)}. "
            "Align the photos again."
        )
    if photo.fingerprint not in ("", opened_photo.fingerprint):
        raise PanoweaveError(
            f"{' or '.join(map(str, photo.source_paths))} has changed since it was aligned. "
            "Align the photos again, or pass them with --photos to keep the alignment."
        )
    return replace(opened_photo, masks=photo.masks, input_index=photo.input_index)
