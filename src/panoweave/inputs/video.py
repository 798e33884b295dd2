"""Selection of the keyframes of a video, and decoding of individual frames."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from panoweave.geometry.types import Array, Image, Points, Size
from panoweave.imaging.raster import Raster
from panoweave.inputs.decoders.base import CORRUPT_FILE_REASON, DecodeError
from panoweave.inputs.decoders.color_space import tone_map_hdr
from panoweave.inputs.decoders.registry import compute_fingerprint, validate_photo_size
from panoweave.inputs.video_track import VideoTrack, read_video_track
from panoweave.model.photo import CaptureMetadata, DecodeSettings, ExcludedPhoto, Photo, VideoFrameRef
from panoweave.record import Record
from panoweave.runtime.cache import CacheKey, get_pixel_cache
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

# Allowed signatures by byte offset. FFmpeg would also follow playlists and scripts, regardless of their suffix.
_CONTAINER_SIGNATURES = {
    0: (b"RIFF", b"\x1aE\xdf\xa3", b"\0\0\1\xba", b"0&\xb2u", b"G@"),
    4: (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"G@"),
}
MAX_FRAME_COUNT = 72_000  # 20 minutes at 60 frames per second
# The displacement between consecutive keyframes, as a fraction of the frame size.
MIN_KEYFRAME_DISTANCE, MAX_KEYFRAME_DISTANCE = 0.2, 0.4
_ENDPOINT_TOLERANCE = 0.03  # coverage traded for sharpness at each end of the pan
_MAX_SHARPNESS_SIDE, _MAX_MOTION_SIDE = 960, 240  # in pixels
_MIN_CORRELATION_RESPONSE = 0.05  # for a reliable phase correlation
_MIN_DECODED_DURATION_FRACTION = 0.95  # of the duration in the header, which may be that of the audio
_MAX_REORDERED_FRAME_COUNT = 4  # frames that may be displayed after a partial packet and depend on it
_FRAME_KEY = CacheKey[Raster]("frame")


class VideoFrameSource(Record):
    path: Path
    frame: VideoFrameRef
    size: Size  # as displayed, with square pixels
    track: VideoTrack

    def decode_raster(self, scale: float) -> Raster:
        return get_pixel_cache().get_or_create(self, _FRAME_KEY, self._seek_frame)

    def _seek_frame(self) -> Raster:
        """Decode the frame, retrying with a longer preroll: seeking assumes a constant frame rate and may overshoot."""
        target_ms = self.frame.timestamp_ms
        for preroll_ms in (0.0, 1e3, 1e4, target_ms):
            with open_video(self.path) as video:
                if target_ms > preroll_ms:
                    video.set(cv2.CAP_PROP_POS_MSEC, target_ms - preroll_ms)
                timestamps = iterate_frame_timestamps(video)
                reached_ms = next((timestamp_ms for timestamp_ms in timestamps if timestamp_ms >= target_ms), None)
                if reached_ms == target_ms:
                    return Raster(self._convert_for_display(retrieve_frame(video, self.path)))
        raise DecodeError(self.path, f"its frame {self.frame.frame_index} cannot be found")

    def _convert_for_display(self, bgr_pixels: Image) -> Image:
        pixels = cv2.cvtColor(bgr_pixels, cv2.COLOR_BGR2RGB)
        if self.track.orientation != 1:
            pixels = cv2.flip(pixels, int(self.track.orientation == 2))
        if hdr_transfer := self.track.color_codes.hdr_transfer:
            pixels = tone_map_hdr(pixels, hdr_transfer)
        is_anamorphic = pixels.shape[1::-1] != self.size
        return cv2.resize(pixels, self.size, interpolation=cv2.INTER_CUBIC) if is_anamorphic else pixels


def open_video_frame(path: Path, frame: VideoFrameRef, size: Size, track: VideoTrack, fingerprint: str) -> Photo:
    """Create a photo for `frame`. `fingerprint` is that of the entire video file."""
    return Photo(
        VideoFrameSource(path, frame, size, track),
        path,
        size,
        f"{fingerprint}#{frame.frame_index}",
        CaptureMetadata(camera_id=fingerprint),
        icc_profile=track.color_codes.select_profile(None),
        orientation=track.orientation,
        decode_settings=DecodeSettings(video_frame=frame),
    )


@contextmanager
def open_video(path: Path) -> Iterator[cv2.VideoCapture]:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # AV_LOG_QUIET
    try:
        with path.open("rb") as file:
            header = file.read(8)
    except OSError as error:
        raise DecodeError(path, f"it cannot be read ({error.strerror})") from None
    if not any(header.startswith(signatures, offset) for offset, signatures in _CONTAINER_SIGNATURES.items()):
        raise DecodeError(path, "it is not a video, or is damaged")
    video = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 2])
    try:
        if not video.isOpened():
            raise DecodeError(path, "it is damaged, or its codec cannot be decoded; convert it to H.264")
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        validate_photo_size(path, (int(video.get(cv2.CAP_PROP_FRAME_WIDTH)), int(video.get(cv2.CAP_PROP_FRAME_HEIGHT))))
        yield video
    finally:
        video.release()


def iterate_frame_timestamps(video: cv2.VideoCapture) -> Iterator[float]:
    """Advance `video` frame by frame, yielding each timestamp in milliseconds."""
    while video.grab():
        yield round(video.get(cv2.CAP_PROP_POS_MSEC), 3)


def retrieve_frame(video: cv2.VideoCapture, path: Path) -> Image:
    """Return the current frame of `video` in BGR order."""
    success, pixels = video.retrieve()
    if not success:
        raise DecodeError(path, CORRUPT_FILE_REASON)
    return pixels


def extract_keyframes(path: Path, executor: Executor) -> tuple[list[Photo], int, list[ExcludedPhoto]]:
    """Return the keyframes of the video at `path`, the number of candidate frames, and its missing end, if any."""
    frames: list[VideoFrameRef] = []
    sharpness, displacements, previous_image = [], [np.zeros(2)], None
    with open_video(path) as video:
        frame_count = max(0, int(video.get(cv2.CAP_PROP_FRAME_COUNT)))
        if frame_count > MAX_FRAME_COUNT:
            raise DecodeError(path, f"it has more than {MAX_FRAME_COUNT:,} frames; trim it to the pan")
        for frame_index, timestamp_ms in enumerate(islice(iterate_frame_timestamps(video), MAX_FRAME_COUNT)):
            executor.job.report_progress(frame_index, max(frame_count, frame_index))
            if frames and timestamp_ms <= frames[-1].timestamp_ms:
                continue  # seeking requires increasing timestamps
            full_raster = Raster(cv2.cvtColor(retrieve_frame(video, path), cv2.COLOR_BGR2GRAY))
            sharpness_raster = _downsample_raster(full_raster, _MAX_SHARPNESS_SIDE)
            motion_image = _downsample_raster(sharpness_raster, _MAX_MOTION_SIDE).pixels.astype(np.float32)
            frames.append(VideoFrameRef(frame_index, timestamp_ms))
            sharpness.append(_measure_sharpness(sharpness_raster.pixels))
            if previous_image is not None:
                displacements.append(_estimate_displacement(previous_image, motion_image, displacements[-1]))
            previous_image = motion_image
        if not frames:
            raise DecodeError(path, CORRUPT_FILE_REASON)
        size, track = _compute_display_size(video, full_raster.size), read_video_track(path)
        duration_ms = track.duration_ms or 1e3 * frame_count / max(video.get(cv2.CAP_PROP_FPS), 1e-3)
    validate_photo_size(path, size)
    missing_frames = []
    if truncation_reason := _explain_truncation(frames, duration_ms):
        frames = frames[:-_MAX_REORDERED_FRAME_COUNT] or frames[:1]
        missing_frames.append(ExcludedPhoto(f"{path} after frame {frames[-1].frame_index}", truncation_reason))
    keyframe_indices = select_keyframes(np.cumsum(displacements[: len(frames)], 0), np.array(sharpness[: len(frames)]))
    keyframes = [frames[index] for index in keyframe_indices]
    logger.debug("Selected keyframes: path=%s frame_count=%d keyframes=%s", path, len(frames), keyframes)
    if len(keyframes) < 2:
        raise DecodeError(path, truncation_reason or "its camera motion is too small for a panorama")
    fingerprint = compute_fingerprint([path])
    return [open_video_frame(path, frame, size, track, fingerprint) for frame in keyframes], len(frames), missing_frames


def _compute_display_size(video: cv2.VideoCapture, frame_size: Size) -> Size:
    """Return `frame_size` for square pixels. One side is enlarged, so that no resolution is lost."""
    numerator, denominator = video.get(cv2.CAP_PROP_SAR_NUM), video.get(cv2.CAP_PROP_SAR_DEN)
    aspect_ratio = numerator / denominator if min(numerator, denominator) > 0 else 1.0
    if video.get(cv2.CAP_PROP_ORIENTATION_META) % 180 == 90:
        aspect_ratio = 1 / aspect_ratio
    return round(frame_size[0] * max(aspect_ratio, 1)), round(frame_size[1] * max(1 / aspect_ratio, 1))


def _explain_truncation(frames: list[VideoFrameRef], duration_ms: float) -> str | None:
    """Return an exclusion reason if `frames` end well before the `duration_ms` that the header declares."""
    timestamps_ms = [frame.timestamp_ms for frame in frames]
    end_ms = timestamps_ms[-1] + np.diff(timestamps_ms).max(initial=0)
    if end_ms >= _MIN_DECODED_DURATION_FRACTION * duration_ms:
        return None
    return f"the video is truncated or damaged: it ends at {end_ms / 1e3:.1f} s of {duration_ms / 1e3:.1f} s"


def select_keyframes(positions: Points, sharpness: Array) -> Iterator[int]:
    """Yield keyframe indices, given the (x, y) `positions` of all frames in units of the frame size."""

    def compute_distances(origin_index: int, start_index: int) -> Array:
        distances: Array = np.linalg.norm(positions[start_index:] - positions[origin_index], axis=1)
        return distances

    def count_leading_true(mask: Array) -> int:
        return len(mask) if mask.all() else int(mask.argmin())

    last_index = len(positions) - 1
    keyframe_index = int(sharpness[: count_leading_true(compute_distances(0, 0) <= _ENDPOINT_TOLERANCE)].argmax())
    yield keyframe_index
    while keyframe_index < last_index:
        distances = compute_distances(keyframe_index, keyframe_index + 1)
        distances = distances[: max(1, count_leading_true(distances <= MAX_KEYFRAME_DISTANCE))]
        candidate_indices = np.arange(len(distances)) + keyframe_index + 1
        if candidate_indices[-1] < last_index or distances.max() - distances[-1] > MIN_KEYFRAME_DISTANCE:
            candidate_mask = distances >= min(MIN_KEYFRAME_DISTANCE, distances.max())
        elif distances[-1] > 2 * _ENDPOINT_TOLERANCE:
            candidate_mask = compute_distances(last_index, keyframe_index + 1) <= _ENDPOINT_TOLERANCE
        else:
            return
        keyframe_index = int(candidate_indices[candidate_mask][sharpness[candidate_indices[candidate_mask]].argmax()])
        yield keyframe_index


def _downsample_raster(raster: Raster, max_side_length: int) -> Raster:
    while max(raster.size) > max_side_length:
        raster = raster.resize_to_scale(raster.scale / 2)
    return raster


def _measure_sharpness(gray: Image) -> float:
    """Return the product of the second-derivative norms in x and y, since a pan blurs only one direction."""
    dxx, dyy = (cv2.Sobel(gray, cv2.CV_16S, *order, ksize=1) for order in ((2, 0), (0, 2)))
    return cv2.norm(dxx) * cv2.norm(dyy)


def _estimate_displacement(previous_image: Image, image: Image, previous_displacement: Points) -> Points:
    """Return the translation as a fraction of the frame size; `previous_displacement` if the images are textureless."""
    size = previous_image.shape[1], previous_image.shape[0]
    window = cv2.createHanningWindow(size, cv2.CV_32F)
    translation, response = cv2.phaseCorrelate(previous_image - previous_image.mean(), image - image.mean(), window)
    return np.array(translation) / size if response > _MIN_CORRELATION_RESPONSE else previous_displacement
