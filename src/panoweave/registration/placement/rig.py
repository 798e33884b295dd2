"""Registers the frames of a dual-fisheye camera: one sphere per frame, with one calibration per camera."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np
from msgspec.structs import replace

from panoweave.alignment.mesh.estimation import estimate_meshes
from panoweave.geometry.camera import Camera
from panoweave.geometry.rotation import build_rotation
from panoweave.imaging.raster import Raster
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.preview import get_preview
from panoweave.inputs.spherical.image_circles import ImageCircle, fit_image_circle, has_dark_corners
from panoweave.inputs.spherical.lens_crop import compute_lens_box, crop_lens_photo, crop_raster, has_dual_fisheye_shape
from panoweave.model.alignment import Alignment
from panoweave.model.photo import Photo
from panoweave.model.warning import AlignmentWarning, WarningKind
from panoweave.registration.placement import fisheye_ring as ring
from panoweave.runtime.executor import Executor, remote_task
from panoweave.runtime.job import StageName

logger = logging.getLogger(__name__)

LensPair: TypeAlias = tuple[Photo, Photo]

MAX_CALIBRATION_FRAME_COUNT = 5
_UNVERIFIED_MESSAGE = "the overlap of the two lenses has too little texture to calibrate them"


def register_dual_fisheye(
    photos: Sequence[Photo], parallax: Literal["auto", "off"] | int, executor: Executor
) -> tuple[list[Alignment], list[Photo]]:
    """Return an alignment for each dual-fisheye frame among the sorted `photos`, and the other photos."""
    candidates = dict(_find_candidates(photos))
    with executor.job.enter_stage(StageName.FEATURES):
        are_circular = executor.map_tasks(_has_two_circles, [(frames,) for frames in candidates.values()])
    pairs_by_camera: dict[Hashable, list[LensPair]] = defaultdict(list)
    for pair, is_circular in zip(candidates, are_circular, strict=True):
        if is_circular:
            pairs_by_camera[candidates[pair][0].size, pair[0].capture.camera_id].append(pair)
    alignments, used_photos = [], set[Photo]()
    for pairs in pairs_by_camera.values():
        with executor.job.enter_stage(StageName.ALIGNMENT):
            calibration = _calibrate_lenses(pairs[:: -(-len(pairs) // MAX_CALIBRATION_FRAME_COUNT)])
        logger.debug("dual fisheye: frame_count=%d is_calibrated=%s", len(pairs), calibration and calibration[1])
        for pair in executor.job.track_progress(pairs if calibration else []):
            assert calibration
            alignment = _align_frame(pair, *calibration, candidates[pair][0], parallax, executor)
            alignments.append(_swap_lenses(alignment) if pair[0].input_index > pair[1].input_index else alignment)
            used_photos.update(candidates[pair])
    return alignments, [photo for photo in photos if photo not in used_photos]


def _find_candidates(photos: Sequence[Photo]) -> Iterator[tuple[LensPair, tuple[Photo, ...]]]:
    """Yield each possible pair of lens photos with the inputs that it consists of.

    Separate files form a pair if there are only two, or if they have the same capture time.
    """
    for photo in filter(has_dual_fisheye_shape, photos):
        yield (crop_lens_photo(photo, "left"), crop_lens_photo(photo, "right")), (photo,)
    squares_by_time: dict[float | None, list[Photo]] = defaultdict(list)
    for photo in photos:
        if photo.size[0] == photo.size[1]:
            squares_by_time[photo.capture.timestamp if len(photos) > 2 else None].append(photo)
    for squares in squares_by_time.values():
        if len(squares) == 2 and squares[0].size == squares[1].size:
            yield (squares[0], squares[1]), tuple(squares)


@remote_task
def _has_two_circles(inputs: Sequence[Photo]) -> bool:
    """Test the previews of `inputs`, which ordinary registration then reuses."""
    try:
        grays = _get_grays(inputs)
    except DecodeError:  # reported when the photo is registered as an ordinary one
        return False
    if len(inputs) == 1:
        grays = [crop_raster(grays[0], compute_lens_box(inputs[0].size, side)) for side in ("left", "right")]
    return all(has_dark_corners(gray.pixels) for gray in grays)


def _get_grays(photos: Sequence[Photo]) -> list[Raster]:
    return [get_preview(photo).gray for photo in photos]


def _calibrate_lenses(pairs: Sequence[LensPair]) -> tuple[list[Camera], bool] | None:
    """Return the cameras and whether pixels confirm them, or None if `pairs` are not from back-to-back lenses."""
    size, fitted_circles = pairs[0][0].size, [fit_image_circle(photos) for photos in zip(*pairs, strict=True)]
    if not any(fitted_circles):
        return None
    circles = [circle or ImageCircle((np.array(size) - 1) / 2, size[0] / 2) for circle in fitted_circles]
    gray_pairs = list(map(_get_grays, pairs))
    estimates = [estimate for grays in gray_pairs if (estimate := ring.estimate_ring(grays, circles))]
    if estimates and (cameras := ring.refine_cameras(gray_pairs, ring.create_cameras(size, circles, max(estimates)))):
        return cameras, True
    if pairs[0][0].decode_settings.lens_side and all(fitted_circles):
        return ring.create_cameras(size, circles, ring.RingEstimate(0.0, ring.NOMINAL_HALF_FOV, 0.0)), False
    return None


def _align_frame(
    pair: LensPair,
    cameras: Sequence[Camera],
    is_calibrated: bool,
    frame: Photo,
    parallax: Literal["auto", "off"] | int,
    executor: Executor,
) -> Alignment:
    grays = _get_grays(pair)
    if frame.size[0] < 1.9 * frame.size[1] and pair[0].decode_settings.lens_side:
        cameras = _level_sideways_lenses(grays, cameras)
    if not is_calibrated:
        warning = AlignmentWarning(WarningKind.UNVERIFIED, (0, 1), (1.0, 0.0, 0.0), _UNVERIFIED_MESSAGE)
        return Alignment(pair, cameras, "rotation", strategies=("dual fisheye",), warnings=(warning,))
    with executor.job.enter_stage(StageName.MATCHING):
        points = ring.match_ring(grays, cameras, search_degrees=2.5)
    tie_points = {(0, 1): points} if len(points) >= ring.MIN_TIE_POINT_COUNT else {}
    if parallax != "off":
        with executor.job.enter_stage(StageName.LOCAL_WARP):
            cell_count = None if parallax == "auto" else parallax
            cameras = list(
                estimate_meshes(dict(enumerate(cameras)), tie_points, cell_count, None, (), executor).values()
            )
    return Alignment(pair, cameras, "rotation", tie_points, strategies=("dual fisheye",))


def _swap_lenses(alignment: Alignment) -> Alignment:
    """Return `alignment` with its two photos in reverse order, which is their input order."""
    tie_points = {pair: points.inverse for pair, points in alignment.tie_points.items()}
    return replace(alignment, photos=alignment.photos[::-1], cameras=alignment.cameras[::-1], tie_points=tie_points)


def _level_sideways_lenses(grays: Sequence[Raster], cameras: Sequence[Camera]) -> list[Camera]:
    """Rotate the world so that the brighter side is up. The circles of a 16:9 frame are stored on their sides."""
    brightness = 0.0
    for gray, camera in zip(grays, cameras, strict=True):
        points = camera.lens.sample_grid(24)
        brightness += float((gray.sample_points(points) * np.sign(camera.unproject_points(points)[..., 0])).sum())
    return [camera.transform_pose(build_rotation(roll=-90 if brightness > 0 else 90)) for camera in cameras]
