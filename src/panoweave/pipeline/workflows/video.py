"""The stages of a panoramic video: synchronization, alignment on one instant, then rendering frame by frame."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from panoweave.composite.exposure.drift import ExposureDriftTracker
from panoweave.errors import InsufficientPhotosError, PanoweaveError, UsageError
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Image
from panoweave.inputs.loading import load_replacement_photos
from panoweave.inputs.spherical.lens_crop import compute_lens_box
from panoweave.inputs.streams.reader import FrameCursor, VideoInfo, read_frames, read_video_info
from panoweave.inputs.streams.synchronization import estimate_offset, read_soundtrack
from panoweave.model.photo import Photo
from panoweave.options import Options
from panoweave.output.paths import check_output_path
from panoweave.output.video.encoder import MAX_VIDEO_SIDE_LENGTH, encode_video
from panoweave.output.video.spherical import add_spherical_metadata
from panoweave.pipeline.alignment import align_inputs
from panoweave.pipeline.rendering import create_rig_renderer, get_full_canvas, get_output_canvas
from panoweave.pipeline.state import PanoramaState
from panoweave.record import Record
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically
from panoweave.runtime.job import StageName

ALIGNMENT_FRACTIONS = (0.5, 0.15, 0.85)  # of the duration: the instants that are tried, in order


class SynchronizedVideos(Record):
    """The interval that all videos of a rig cover."""

    paths: Sequence[Path]
    infos: Sequence[VideoInfo]
    start_times: Sequence[float]  # in seconds, in each video
    notes: list[str]

    @property
    def duration(self) -> float:
        return min(info.duration - start for info, start in zip(self.infos, self.start_times, strict=True))

    def read_images(self, fraction: float) -> list[Image]:
        """Return the frame of each video at `fraction` of the interval."""
        elapsed = fraction * max(0.0, self.duration - 1 / self.infos[0].frame_rate)
        times = [start + elapsed for start in self.start_times]
        return [FrameCursor(path, time).read_image(time) for path, time in zip(self.paths, times, strict=True)]


def synchronize_videos(paths: Sequence[Path], offsets: Sequence[float] | None) -> SynchronizedVideos:
    """`offsets` are the times, one per video, of a common instant. By default they are estimated from the sound."""
    infos, notes = list(map(read_video_info, paths)), []
    if offsets is None:
        offsets = [0.0] * len(paths)
        reference = read_soundtrack(paths[0]) if len(paths) > 1 else None
        for index, path in enumerate(paths[1:], 1):
            if reference is None or (soundtrack := read_soundtrack(path)) is None:
                notes.append(f"{path} was taken to start with {paths[0]}, because one of them has no sound.")
            elif (offset := estimate_offset(reference, soundtrack)) is not None:
                offsets[index] = offset
            else:
                raise PanoweaveError(f"The sound of {path} does not match that of {paths[0]}. Give --sync-offsets.")
    if len(offsets) != len(paths) or not all(map(math.isfinite, offsets)):
        raise UsageError(f"sync_offsets must be one finite number per video ({len(paths)}), not {list(offsets)}.")
    videos = SynchronizedVideos(paths, infos, [offset - min(offsets) for offset in offsets], notes)
    if videos.duration <= 0:
        raise PanoweaveError(f"The videos have no instant in common at the offsets {list(offsets)}.")
    return videos


def align_videos(videos: SynchronizedVideos, options: Options, executor: Executor) -> tuple[PanoramaState, list[Image]]:
    """Return a panorama of all videos at one instant, and its frames. Prefer an instant without warnings."""
    candidates, failure_text = [], ""
    for fraction in ALIGNMENT_FRACTIONS:
        with executor.job.enter_stage(StageName.READING):
            images = videos.read_images(fraction)
        try:
            states = align_inputs(images, options, executor).states
        except InsufficientPhotosError:
            states = []
        aligned_indices = {photo.input_index for state in states[:1] for photo in state.alignment.photos}
        if unaligned := [str(path) for index, path in enumerate(videos.paths) if index not in aligned_indices]:
            failure_text = ", ".join(unaligned)
            continue
        candidates.append((states[0], images))
        if not states[0].alignment.warnings:
            break
    if not candidates:
        raise PanoweaveError(
            f"The frames of {failure_text} make no panorama at {len(ALIGNMENT_FRACTIONS)} instants. A video output "
            "requires the overlapping videos of a rig, or one dual-fisheye video."
        )
    return min(candidates, key=lambda candidate: len(candidate[0].alignment.warnings))


def substitute_frames(
    state: PanoramaState, videos: SynchronizedVideos, executor: Executor
) -> tuple[PanoramaState, list[Image]]:
    """Return the saved rig `state` with frames of `videos` as its photos, and those frames."""
    images, old_photos = videos.read_images(ALIGNMENT_FRACTIONS[0]), state.alignment.photos
    if len(images) != len(old_photos) and not (len(images) == 1 and old_photos[0].decode_settings.lens_side):
        raise PanoweaveError(f"The project has {len(old_photos)} photos, but {len(images)} videos were given.")
    input_set = load_replacement_photos(old_photos, len(images), images, executor)
    return state.replace_photos(input_set, get_full_canvas(state, executor)), images


def write_video(
    state: PanoramaState, reference_images: list[Image], videos: SynchronizedVideos, path: Path, executor: Executor
) -> tuple[Canvas, int]:
    """Render `videos` to `path` with the seams and gains of `state`. Return the canvas and the frame count."""
    check_output_path(
        path, input_paths={*state.input_paths, *videos.paths}, force=state.options.force, is_derived=False
    )
    canvas = _fit_canvas_to_codec(get_output_canvas(state, executor))
    state = replace(state, fixed_canvas=canvas, options=state.options.replace_values(scale=None))
    render_frame, photos = create_rig_renderer(state, executor), state.alignment.photos
    tracker = ExposureDriftTracker(state.alignment.cameras, _split_lenses(reference_images, photos))
    expected_count = round(videos.duration * videos.infos[0].frame_rate)

    def render_frames() -> Iterator[tuple[float, Image]]:
        for index, (time, images) in enumerate(_read_instants(videos, executor)):
            executor.job.report_progress(min(index, expected_count), expected_count)
            images = _split_lenses(images, photos)
            yield time, render_frame(images, None if state.options.exposure == "off" else tracker.update_gains(images))

    with (
        executor.job.enter_stage(StageName.RENDERING),
        write_atomically(path, force=state.options.force) as temporary_path,
    ):
        audio_source, frame_rate = (videos.paths[0], videos.start_times[0]), videos.infos[0].frame_rate
        container_format = path.suffix.lower().removeprefix(".")
        frame_count = encode_video(
            temporary_path,
            container_format,
            render_frames(),
            canvas.size,
            frame_rate,
            state.options.quality,
            audio_source,
        )
        if canvas.wraps_horizontally and canvas.projection == "equirectangular":
            add_spherical_metadata(temporary_path, canvas)
    return canvas, frame_count


def _fit_canvas_to_codec(canvas: Canvas) -> Canvas:
    """Return `canvas` within the size limit and with even sides, which 4:2:0 chroma requires."""
    scale = min(1.0, MAX_VIDEO_SIDE_LENGTH / max(canvas.size))
    if canvas.wraps_horizontally:  # cropping a column would open the loop
        scale = max(4, scale * canvas.size[0] // 4 * 4) / canvas.size[0]
    canvas = canvas.scale_resolution(scale) if scale != 1 else canvas
    return canvas.crop_to_box(Box(0, 0, *(max(2, side // 2 * 2) for side in canvas.size)))


def _split_lenses(images: list[Image], photos: Sequence[Photo]) -> list[Image]:
    """Return one image per photo: `images`, or the two halves of a dual-fisheye frame."""
    sides = [side for photo in photos if (side := photo.decode_settings.lens_side)]
    boxes = [compute_lens_box(images[0].shape[1::-1], side) for side in sides]
    return [np.ascontiguousarray(images[0][box.slices]) for box in boxes] or images


def _read_instants(videos: SynchronizedVideos, executor: Executor) -> Iterator[tuple[float, list[Image]]]:
    """Yield each frame time of the first video, from 0, with the nearest frame of every video.

    The next instant is decoded while the caller renders the current one.
    """
    other_videos = zip(videos.paths[1:], videos.start_times[1:], strict=True)
    cursors = [(FrameCursor(path, start), start) for path, start in other_videos]
    end_time, first_time = videos.duration - 0.25 / videos.infos[0].frame_rate, None
    pending: tuple[float, list[Future[Image]]] | None = None
    for frame in read_frames(videos.paths[0], videos.start_times[0]):
        if (time := frame.time - videos.start_times[0]) >= end_time:
            break
        first_time = time if first_time is None else first_time
        decoded = (pending[0], [future.result() for future in pending[1]]) if pending else None
        futures = [executor.submit_task(cursor.read_image, start + time) for cursor, start in cursors]
        pending = time - first_time, [executor.submit_task(frame.to_image), *futures]
        if decoded:
            yield decoded
    if pending:
        yield pending[0], [future.result() for future in pending[1]]
