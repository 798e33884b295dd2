"""Dense verification: the block-wise comparison of two photos under a mapping, on low-resolution warps.

A textured block is aligned if it correlates in place, displaced if it correlates after optical flow, and otherwise
contradicted. Parallax displaces blocks, a moving object contradicts a few, and a false pose contradicts most.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.geometry.box import Box
from panoweave.geometry.camera import Camera
from panoweave.geometry.types import Array, Pair, Points, Rays
from panoweave.imaging.grid import build_coordinate_map, compute_node_points, crop_nodes
from panoweave.imaging.raster import GAMMA, Raster, convert_to_gray, get_white_level
from panoweave.imaging.resampling import remap_image
from panoweave.inputs.preview import get_preview, get_thumbnail, is_masked
from panoweave.matching.tracking import PointMapping
from panoweave.model.photo import Photo
from panoweave.numerics.graph import sort_pairs_for_locality
from panoweave.record import Record
from panoweave.runtime.cache import CacheKey, get_pixel_cache
from panoweave.runtime.executor import Executor, remote_task

DENSE_PIXEL_COUNT = 36_000  # per photo, at level 0
BLOCK_SIZE = 12  # in dense pixels
MIN_BLOCK_COVERAGE = 0.6  # fraction of a block that is valid in both photos
MIN_CONTRAST = 2.5  # standard deviation of a textured block, in gray levels of a normally exposed photo
MIN_SIGNAL_TO_NOISE = 2.5
MIN_BLOCK_NCC = 0.7
MAX_UNRELATED_NCC = 0.5
MIN_VERDICT_BLOCK_COUNT = 8
MAX_CHANCE_FRACTION = 0.2
MIN_VERIFIED_FRACTION = 0.45
MIN_DISPLACED_FRACTION = 0.1
PROBE_SHIFT = 4  # in dense pixels
PROBE_DIRECTION_COUNT = 8  # over 180°
MIN_DETERMINING_BLOCK_COUNT = 2
MAX_GAIN = 8.0  # applied to a dark or hazy photo
CLIPPING_LEVEL = 0.98  # fraction of the white level
_HIGH_PASS_KERNEL_SIZE = (9, 9)
_SMOOTHED_NOISE_RATIO = 0.375  # of white noise, after the 3 × 3 binomial filter
_NOISE_KERNEL = np.outer([1, -2, 1], [1, -2, 1]).astype(np.float32) / 6  # unit gain for white noise


class DenseImage(Record, eq=False):
    """The smoothed, contrast-stretched intensities of a photo at low resolution."""

    raster: Raster  # float32, in gray levels; a whole number of blocks
    valid_mask: Array  # uint8; 255 where the photo is neither masked nor clipped
    min_contrast: float  # standard deviation of a textured block, in gray levels
    block_centers: Points  # in photo pixels

    @property
    def nbytes(self) -> int:
        return self.raster.nbytes + self.valid_mask.nbytes


class OverlapVerdict(Enum):
    VERIFIED = auto()
    TEXTURELESS = auto()  # too few blocks for a verdict
    DOUBTFUL = auto()  # more blocks match than by chance, but fewer than parallax and moving objects leave
    CONTRADICTED = auto()


class OverlapScore(Record, eq=False):
    """The comparison of an overlap. Each array has one element per block of photo a, by row and column."""

    points: Points  # block centers, in pixels of photo a
    inside_mask: Array  # the center is inside photo b
    covered_mask: Array  # mostly valid in both photos
    textured_mask: Array  # covered, and textured in at least one photo
    contrasts: Array  # the larger standard deviation of both photos, in gray levels
    correlations: Array  # NCC in place
    flow_correlations: Array  # NCC after optical flow; equal to `correlations` if no flow was estimated

    @property
    def verdict(self) -> OverlapVerdict:
        if self.textured_count < MIN_VERDICT_BLOCK_COUNT:
            return OverlapVerdict.TEXTURELESS
        if (fraction := self.matched_fraction) >= MIN_VERIFIED_FRACTION:
            return OverlapVerdict.VERIFIED
        return OverlapVerdict.DOUBTFUL if fraction > MAX_CHANCE_FRACTION else OverlapVerdict.CONTRADICTED

    @property
    def textured_count(self) -> int:
        return int(np.count_nonzero(self.textured_mask))

    @property
    def aligned_mask(self) -> Array:
        return np.asarray(self.textured_mask & (self.correlations > MIN_BLOCK_NCC))

    @property
    def matched_mask(self) -> Array:
        """The blocks that are aligned or displaced."""
        return np.asarray(self.aligned_mask | (self.textured_mask & (self.flow_correlations > MIN_BLOCK_NCC)))

    @property
    def contradicted_region(self) -> Array:
        """The largest connected set of textured blocks that correlate neither in place nor after optical flow."""
        mask = self.textured_mask & (self.flow_correlations < MAX_UNRELATED_NCC)
        labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)[1]
        return np.asarray(mask & (labels == np.bincount(labels[mask], minlength=1).argmax()))

    @property
    def aligned_fraction(self) -> float:
        return int(np.count_nonzero(self.aligned_mask)) / max(self.textured_count, 1)

    @property
    def matched_fraction(self) -> float:
        return int(np.count_nonzero(self.matched_mask)) / max(self.textured_count, 1)

    @property
    def has_parallax(self) -> bool:
        """Whether many blocks are displaced, which different content does not explain."""
        return self.matched_fraction - self.aligned_fraction > MIN_DISPLACED_FRACTION

    @property
    def mean_correlation(self) -> float:
        """The mean NCC of the textured blocks in place, or 0 without any."""
        return float(self.correlations[self.textured_mask].sum()) / max(self.textured_count, 1)


def get_dense_image(photo: Photo, level: int = 0) -> DenseImage:
    """Return the cached dense image of `photo`. Each `level` halves the resolution."""
    key = CacheKey[DenseImage]("dense_image", level, transient=True)
    return get_pixel_cache().get_or_create(photo, key, lambda: _create_dense_image(photo, level))


def _create_dense_image(photo: Photo, level: int) -> DenseImage:
    thumbnail = get_thumbnail(photo)
    scale = min(1.0, math.sqrt(DENSE_PIXEL_COUNT / math.prod(photo.size))) / 2**level
    gray = thumbnail.replace_pixels(convert_to_gray(thumbnail.pixels)).resize_to_scale(scale)
    pixels: Array = gray.pixels.astype(np.float32) * np.float32(1 / get_white_level(gray.pixels.dtype))
    valid_mask: Array
    if gray.pixels.dtype.kind == "f":
        pixels, valid_mask = cv2.pow(np.fmax(pixels, 0), 1 / GAMMA), np.full(pixels.shape, 255, np.uint8)
    else:
        # The edge of a clipped region is detail, so only the interior is invalid.
        valid_mask = cv2.dilate((pixels < CLIPPING_LEVEL).astype(np.uint8) * 255, np.ones((3, 3), np.uint8))
    if is_masked(photo) and (photo_mask := get_preview(photo).valid_mask):
        coverage = cv2.resize(photo_mask.pixels, gray.size, interpolation=cv2.INTER_AREA)
        valid_mask[cv2.erode(coverage, np.ones((3, 3), np.uint8)) < 255] = 0
    low, high = np.sort(pixels[::4, ::4], axis=None)[[(count := pixels[::4, ::4].size) // 100, -1 - count // 100]]
    pixels *= np.float32(255 / max(high - low, high / MAX_GAIN if gray.pixels.itemsize > 1 else 1 / MAX_GAIN, 1e-12))
    # The lower quartile of the absolute values of Gaussian noise is 0.32 sigma, and texture hardly raises it.
    responses = np.abs(cv2.filter2D(pixels, -1, _NOISE_KERNEL)[::3, ::3]).ravel()
    noise = _SMOOTHED_NOISE_RATIO * float(np.partition(responses, len(responses) // 4)[len(responses) // 4]) / 0.32
    # The last blocks are completed if they count as covered, and otherwise cropped.
    width, height = (max(1, int(side / BLOCK_SIZE + 0.3)) * BLOCK_SIZE for side in gray.size)
    pixels, valid_mask = (
        cv2.copyMakeBorder(image, 0, BLOCK_SIZE, 0, BLOCK_SIZE, border)[:height, :width].copy()
        for image, border in ((cv2.GaussianBlur(pixels, (3, 3), 0), cv2.BORDER_REPLICATE), (valid_mask, 0))
    )
    block_centers = gray.to_photo(compute_node_points(Box(0, 0, width, height), BLOCK_SIZE)[1:-1, 1:-1])
    min_contrast = max(MIN_CONTRAST, MIN_SIGNAL_TO_NOISE * noise)
    return DenseImage(gray.replace_pixels(pixels), valid_mask, min_contrast, block_centers)


def verify_overlaps(
    photos: Sequence[Photo],
    cameras: Mapping[int, Camera],
    pairs: Collection[Pair],
    executor: Executor,
    sufficient_fraction: float = MIN_VERIFIED_FRACTION,
) -> dict[Pair, OverlapScore]:
    """Return the score of each of `pairs`. A comparison ends once `sufficient_fraction` of its blocks match."""
    neighbors: dict[int, list[int]] = defaultdict(list)
    for a, b in sort_pairs_for_locality(pairs):
        neighbors[a].append(b)
    tasks = [
        (photos[a], cameras[a], [(photos[b], cameras[b]) for b in neighbors[a]], sufficient_fraction) for a in neighbors
    ]
    results = zip(neighbors, executor.map_tasks(_verify_neighbors, tasks), strict=True)
    return {(a, b): score for a, scores in results for b, score in zip(neighbors[a], scores, strict=True)}


@remote_task
def _verify_neighbors(
    photo: Photo, camera: Camera, neighbors: Sequence[tuple[Photo, Camera]], sufficient_fraction: float
) -> list[OverlapScore]:
    scores, rays = [], _unproject_inside_points(camera, _get_node_points(photo, 0))
    for other_photo, other_camera in neighbors:
        score = _score_nodes(photo, other_photo, _project_inside_rays(other_camera, rays), 0, sufficient_fraction)
        if score.verdict is not OverlapVerdict.TEXTURELESS and score.matched_fraction < sufficient_fraction:
            # Blur and large parallax decorrelate only the finest detail.
            coarse_score = score_camera_overlap(photo, other_photo, camera, other_camera, level=1)
            if coarse_score.verdict is OverlapVerdict.VERIFIED:
                score = replace(score, flow_correlations=_upsample_blocks(coarse_score.flow_correlations, score))
        scores.append(score)
    return scores


def _upsample_blocks(coarse_values: Array, score: OverlapScore) -> Array:
    row_indices, column_indices = (
        np.minimum(np.arange(count) // 2, coarse_count - 1)
        for count, coarse_count in zip(score.correlations.shape, coarse_values.shape, strict=True)
    )
    return np.asarray(np.maximum(coarse_values[row_indices[:, None], column_indices], score.flow_correlations))


def score_camera_overlap(
    photo_a: Photo, photo_b: Photo, camera_a: Camera, camera_b: Camera, level: int = 0, max_flow_fraction: float = 0.9
) -> OverlapScore:
    """Call `score_overlap` with the mapping between `camera_a` and `camera_b`."""
    nodes_b = _project_inside_rays(camera_b, _unproject_inside_points(camera_a, _get_node_points(photo_a, level)))
    return _score_nodes(photo_a, photo_b, nodes_b, level, max_flow_fraction)


def score_overlap(
    photo_a: Photo, photo_b: Photo, b_from_a: PointMapping, level: int = 0, max_flow_fraction: float = 0.9
) -> OverlapScore:
    """Compare `photo_a` with `photo_b` warped onto it. `b_from_a` maps photo pixels of shape (n, 2).

    Optical flow is estimated only if the aligned fraction is below `max_flow_fraction`.
    """
    nodes_a = _get_node_points(photo_a, level)
    nodes_b = b_from_a(nodes_a.reshape(-1, 2)).reshape(nodes_a.shape)
    return _score_nodes(photo_a, photo_b, nodes_b, level, max_flow_fraction)


def is_offset_determined(photo_a: Photo, photo_b: Photo, camera_a: Camera, camera_b: Camera) -> bool:
    """Return whether a shift in any direction breaks aligned blocks. Parallel edges alone leave one direction free."""
    nodes_a, shift_length = _get_node_points(photo_a, 0), PROBE_SHIFT / get_dense_image(photo_a).raster.scale

    def score_shift(shift: complex) -> OverlapScore:
        rays = _unproject_inside_points(camera_a, nodes_a + np.array([shift.real, shift.imag]))
        return _score_nodes(photo_a, photo_b, _project_inside_rays(camera_b, rays), 0, 0)

    aligned_mask = score_shift(0).aligned_mask
    shifts = shift_length * np.exp(1j * np.pi * np.arange(PROBE_DIRECTION_COUNT) / PROBE_DIRECTION_COUNT)
    return all(
        np.count_nonzero(aligned_mask & score.covered_mask & (score.correlations < MAX_UNRELATED_NCC))
        >= MIN_DETERMINING_BLOCK_COUNT
        for score in map(score_shift, shifts)
    )


def _get_node_points(photo: Photo, level: int) -> Points:
    """Return the centers of the blocks and of a ring of blocks around them, in photo pixels."""
    raster = get_dense_image(photo, level).raster
    return raster.to_photo(compute_node_points(Box.from_size(raster.size), BLOCK_SIZE))


def _unproject_inside_points(camera: Camera, points: Points) -> Rays:
    return camera.unproject_points(points) * _mask_image_circle(camera, points)


def _project_inside_rays(camera: Camera, rays: Rays) -> Points:
    points = camera.project_rays(rays)
    return points * _mask_image_circle(camera, points)


def _mask_image_circle(camera: Camera, points: Points) -> Array | float:
    """Return a factor that is NaN for the `points` outside the image circle, and otherwise 1."""
    if not (radius := camera.lens.circle_radius):
        return 1.0
    return np.where(np.linalg.norm(points - camera.lens.principal_point, axis=-1, keepdims=True) < radius, 1, np.nan)


def _score_nodes(photo_a: Photo, photo_b: Photo, nodes_b: Points, level: int, max_flow_fraction: float) -> OverlapScore:
    """Score the mapping that takes `_get_node_points` of `photo_a` to `nodes_b`."""
    image_a, image_b = get_dense_image(photo_a, level), get_dense_image(photo_b, level)
    nodes_b = image_b.raster.from_photo(nodes_b)
    x, y = nodes_b[1:-1, 1:-1, 0], nodes_b[1:-1, 1:-1, 1]
    inside_mask = (x > 0) & (x < image_b.raster.size[0]) & (y > 0) & (y < image_b.raster.size[1])
    coverage, variances_a, variances_b, correlations = np.zeros((4, *inside_mask.shape), np.float32)
    if has_overlap := inside_mask.any():
        block_box = Box.from_mask(inside_mask)
        detail_a, detail_b, mask = _warp_details(image_a, image_b, nodes_b, block_box.scale_coordinates(BLOCK_SIZE))
        slices = block_box.slices
        coverage[slices] = _average_blocks(mask)
        correlations[slices], variances_a[slices], variances_b[slices] = _correlate_blocks(detail_a, detail_b)
    covered_mask = coverage > MIN_BLOCK_COVERAGE
    textured_mask = covered_mask & (
        (variances_a > image_a.min_contrast**2 * coverage) | (variances_b > image_b.min_contrast**2 * coverage)
    )
    points, contrasts = image_a.block_centers, np.sqrt(np.maximum(variances_a, variances_b))
    score = OverlapScore(points, inside_mask, covered_mask, textured_mask, contrasts, correlations, correlations)
    if not (has_overlap and score.textured_count and score.aligned_fraction < max_flow_fraction):
        return score
    flow_map = _estimate_flow(detail_a, detail_b) + np.indices(mask.shape[::-1], np.float32).T
    moved_detail, moved_mask = (
        remap_image(image, flow_map, border_mode=cv2.BORDER_CONSTANT) for image in (detail_b, mask)
    )
    flow_correlations = correlations.copy()
    flow_correlations[slices] = _correlate_blocks(detail_a * moved_mask, moved_detail * mask)[0]
    return replace(score, flow_correlations=np.maximum(flow_correlations, correlations))


def _warp_details(image_a: DenseImage, image_b: DenseImage, nodes_b: Points, box: Box) -> tuple[Array, Array, Array]:
    """Return the high-pass detail of both images over `box` of `image_a`, and the 0-or-1 mask of their overlap."""
    full_box = Box.from_size(image_a.raster.size)
    coordinate_map = build_coordinate_map(crop_nodes(nodes_b, full_box, box, BLOCK_SIZE), box, BLOCK_SIZE)
    valid_b = remap_image(image_b.valid_mask, coordinate_map, border_mode=cv2.BORDER_CONSTANT)
    mask = (cv2.min(valid_b, image_a.valid_mask[box.slices]) == 255).astype(np.float32)
    pixels_a, pixels_b = image_a.raster.pixels[box.slices], remap_image(image_b.raster.pixels, coordinate_map)
    detail_a, detail_b = apply_high_pass([pixels_a, pixels_b], mask)
    return detail_a, detail_b, mask


def apply_high_pass(images: Sequence[Array], mask: Array) -> list[Array]:
    """Return `images` minus their local means inside the 0-or-1 `mask`, and 0 outside it."""
    weights = cv2.blur(mask, _HIGH_PASS_KERNEL_SIZE) + np.float32(1e-6)
    return [(pixels - cv2.blur(pixels * mask, _HIGH_PASS_KERNEL_SIZE) / weights) * mask for pixels in images]


def _average_blocks(values: Array) -> Array:
    return cv2.resize(values, None, fx=1 / BLOCK_SIZE, fy=1 / BLOCK_SIZE, interpolation=cv2.INTER_AREA)


def _correlate_blocks(detail_a: Array, detail_b: Array) -> tuple[Array, Array, Array]:
    """Return the NCC of each block of two zero-mean images, and the variances of both."""
    variances_a, variances_b = _average_blocks(detail_a * detail_a), _average_blocks(detail_b * detail_b)
    return _average_blocks(detail_a * detail_b) / np.sqrt(variances_a * variances_b + 1e-6), variances_a, variances_b


def _estimate_flow(detail_a: Array, detail_b: Array) -> Array:
    """Return a smooth flow from `detail_a` to `detail_b`. A finer flow would also match unrelated content."""
    height, width = detail_a.shape
    padding = (0, max(0, 64 - height), 0, max(0, 64 - width), cv2.BORDER_CONSTANT)  # DIS requires three octaves
    image_a, image_b = (
        cv2.convertScaleAbs(cv2.copyMakeBorder(detail / (np.abs(detail) + np.float32(12)), *padding), None, 127, 128)
        for detail in (detail_a, detail_b)
    )
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    estimator.setFinestScale(1)
    estimator.setGradientDescentIterations(8)
    flow: Array = estimator.calc(image_a, image_b, None)  # type: ignore[call-overload]
    return cv2.blur(flow[:height, :width], (7, 7))
