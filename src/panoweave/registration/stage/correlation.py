"""The translation between two tiles, by normalized cross-correlation (NCC) within a window of offsets."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Matrix, Points

MIN_OVERLAP_PIXELS = 6
CORRELATION_AREA_PIXELS = 12  # pixels per independent sample of band-passed noise
MIN_RELIABLE_AREA_PIXELS = 3000
MIN_Z_SCORE = 5.0  # above the maximum of noise over a window
PROXIMITY_PENALTY = 0.1  # on the NCC at the window's border, so that a repeated pattern gives its nearest peak
MIN_OFFSET_VARIANCE = 0.03**2  # in squared pixels: the bias of peak interpolation
MIN_TEXTURE_RATIO = 0.5  # of band-pass to pixel-difference standard deviation; white noise has 0.2
MIN_COARSE_WINDOW_PIXELS = 16  # a smaller window is searched at full resolution only
COARSE_PEAK_RADIUS = 3  # in half-resolution pixels; the band-pass filter leaves no wider peak
MAX_COARSE_RIVAL_RATIO = 0.5  # subsampling lowers a sharp peak to no less than 0.64 of its height


class TileCorrelation(NamedTuple):
    offset: Points  # of the second tile's origin in the first tile
    information: Matrix  # (2, 2): the inverse covariance of `offset`
    ncc: float = 0.0
    z_score: float = 0.0  # of `ncc`, if the tiles were independent noise

    def scale_coordinates(self, factor: float) -> "TileCorrelation":
        return self._replace(offset=self.offset * factor, information=self.information / factor**2)


class TileImage(NamedTuple):
    """The gray pixels of a tile, and the fixed pattern to subtract from them."""

    pixels: Array
    pattern: Array | None = None

    @property
    def box(self) -> Box:
        return Box(0, 0, self.pixels.shape[1], self.pixels.shape[0])

    def crop_pixels(self, box: Box) -> Array:
        pixels = self.pixels[box.slices].astype(np.float32)
        return pixels if self.pattern is None else pixels - self.pattern[box.slices]


def correlate_tiles(
    a: TileImage, b: TileImage, expected_offset: Points, radius: Points, has_prior: bool = True
) -> TileCorrelation:
    """Return the best offset of `b` in `a` within `radius`, per axis, of `expected_offset`; NCC 0 if there is none.

    If `has_prior`, offsets near `expected_offset` are preferred.
    """
    peak = _find_integer_peak(a, b, expected_offset, radius, has_prior)
    correlation = None if peak is None else _refine_peak(a, b, *peak)
    if correlation is None or (np.abs(correlation.offset - expected_offset) > radius).any():
        return TileCorrelation(expected_offset, np.zeros((2, 2)))
    return correlation


def filter_band_pass(pixels: Array, stride: Literal[1, 2] = 1) -> Array:
    """Return every `stride`th of float32 `pixels`, without shot noise and the illumination's low frequencies."""
    if stride == 1:
        smoothed = cv2.GaussianBlur(pixels, (5, 5), 1.0, borderType=cv2.BORDER_REFLECT)
    else:
        smoothed = cv2.pyrDown(pixels, borderType=cv2.BORDER_REFLECT)
    return cv2.subtract(smoothed, cv2.blur(smoothed, (16 // stride + 1,) * 2, borderType=cv2.BORDER_REFLECT), smoothed)


def has_textured_overlap(a: TileImage, b: TileImage, offset: Points) -> bool:
    """Return whether either tile has more than noise in their overlap at `offset`."""
    box_a, box_b = _get_overlap_boxes(a, b, *np.rint(offset).astype(int).tolist())
    return min(box_a.size) >= MIN_OVERLAP_PIXELS and any(
        filter_band_pass(pixels).std() > MIN_TEXTURE_RATIO * np.diff(pixels).std()
        for pixels in (a.crop_pixels(box_a), b.crop_pixels(box_b))
    )


def measure_deformation(a: TileImage, b: TileImage, offset: Points) -> float | None:
    """Return by how many pixels the offsets of the two halves of the overlap differ, beyond their uncertainty.

    A translation gives 0, and a rotation or scale between the tiles more. Return None if a half does not match.
    """
    box, _ = _get_overlap_boxes(a, b, *np.rint(offset).astype(int).tolist())
    x, y = (box.left + box.right) // 2, (box.top + box.bottom) // 2
    is_wide = box.size[0] > box.size[1]
    halves = (box._replace(right=x), box._replace(left=x)) if is_wide else (box._replace(bottom=y), box._replace(top=y))
    first, second = (
        correlate_tiles(TileImage(a.crop_pixels(half)), b, offset - half[:2], np.full(2, 8.0)) for half in halves
    )
    if min(first.z_score, second.z_score) < MIN_Z_SCORE:
        return None
    variances = np.diag(np.linalg.inv(first.information) + np.linalg.inv(second.information))
    differences = first.offset + halves[0][:2] - second.offset - halves[1][:2]
    return max(0.0, float((np.abs(differences) - 2 * np.sqrt(variances)).max()))


def _get_overlap_boxes(a: TileImage, b: TileImage, x: int, y: int) -> tuple[Box, Box]:
    box_a = a.box.intersect_box(b.box.add_offset(x, y))
    return box_a, box_a.add_offset(-x, -y)


def _find_integer_peak(
    a: TileImage, b: TileImage, expected_offset: Points, radius: Points, has_prior: bool
) -> tuple[int, int] | None:
    """Return the offset of the window with the best NCC, from half resolution if no other peak there comes close."""
    size_a, size_b = a.box.size, b.box.size
    centers, radii = expected_offset.tolist(), radius.tolist()
    left, top = (max(round(centers[axis] - radii[axis]), MIN_OVERLAP_PIXELS - size_b[axis]) for axis in (0, 1))
    right, bottom = (min(round(centers[axis] + radii[axis]), size_a[axis] - MIN_OVERLAP_PIXELS) for axis in (0, 1))
    if left > right or top > bottom:
        return None
    box_a = a.box.intersect_box(Box(left, top, right + size_b[0], bottom + size_b[1]))
    box_b = b.box.intersect_box(Box(-right, -bottom, size_a[0] - left, size_a[1] - top))
    crop_a, crop_b = a.crop_pixels(box_a), b.crop_pixels(box_b)
    origin = box_a.left - box_b.left, box_a.top - box_b.top  # the offset at which the crops' origins coincide

    def score_offsets(stride: Literal[1, 2]) -> tuple[Array, Array, Array]:
        """Return the x and y of every `stride`th offset, and their scores."""
        shifts = [
            np.arange(-((origin[axis] - lower) // stride), (upper - origin[axis]) // stride + 1)
            for axis, (lower, upper) in enumerate([(left, right), (top, bottom)])
        ]
        x, y = (stride * shifts[axis] + origin[axis] for axis in (0, 1))
        scores = _compute_ncc_scores(
            filter_band_pass(crop_a, stride), filter_band_pass(crop_b, stride), shifts[0], shifts[1], stride
        )
        if has_prior:
            distances = np.hypot((x - centers[0]) / max(radii[0], 1), (y[:, None] - centers[1]) / max(radii[1], 1))
            scores *= 1 - PROXIMITY_PENALTY * distances
        return x, y, scores

    if min(right - left, bottom - top) >= MIN_COARSE_WINDOW_PIXELS:
        x, y, scores = score_offsets(2)
        if (peak := _find_dominant_peak(scores)) is not None:
            return round(x[0] + 2 * peak[0]), round(y[0] + 2 * peak[1])
    x, y, scores = score_offsets(1)
    row, column = divmod(int(scores.argmax()), len(x))
    return (int(x[column]), int(y[row])) if scores.any() else None


def _find_dominant_peak(scores: Array) -> Points | None:
    """Return the subpixel (x, y) of the maximum of `scores`; None if it is on the border or has a rival."""
    row, column = divmod(int(scores.argmax()), scores.shape[1])
    if not (0 < row < len(scores) - 1 and 0 < column < scores.shape[1] - 1):
        return None
    rivals = scores.copy()
    rivals[
        tuple(slice(max(0, index - COARSE_PEAK_RADIUS), index + COARSE_PEAK_RADIUS + 1) for index in (row, column))
    ] = 0
    if rivals.max() >= MAX_COARSE_RIVAL_RATIO * scores[row, column]:
        return None
    step, _, _ = _fit_gaussian_peak(scores[row - 1 : row + 2, column - 1 : column + 2].ravel().tolist())
    return np.add(step, (column, row))


def _compute_ncc_scores(a: Array, b: Array, x: Array, y: Array, stride: int) -> Array:
    """Return the NCC of the overlap with the origin of `b` at each column `x` and row `y` of `a` (Padfield, 2012).

    It is reduced for a small overlap, which correlates by chance.
    """
    energy_a, area = _sum_overlap_energy(a, x, y, b.shape)
    energy_b, _ = _sum_overlap_energy(b, -x, -y, a.shape)
    energy = np.sqrt(np.maximum(energy_a * energy_b, 0))
    reliabilities = np.sqrt(np.minimum(1, area / min(area.max() / 4, MIN_RELIABLE_AREA_PIXELS / stride**2)))
    return np.asarray(_cross_correlate(a, b, x, y) * reliabilities / (energy + (1e-3 * energy.max() or math.inf)))


def _cross_correlate(a: Array, b: Array, x: Array, y: Array) -> Array:
    """Return the sum of products with the origin of `b` at each of the columns `x` and rows `y` of `a`."""
    height, width = (
        cv2.getOptimalDFTSize(int(max(length_a - min(shifts[0], 0), length_b + max(shifts[-1], 0))))
        for length_a, length_b, shifts in zip(a.shape, b.shape, (y, x), strict=True)
    )
    spectrum_a, spectrum_b = (
        cv2.dft(cv2.copyMakeBorder(crop, 0, height - len(crop), 0, width - crop.shape[1], cv2.BORDER_CONSTANT))
        for crop in (a, b)
    )
    products = cv2.idft(cv2.mulSpectrums(spectrum_a, spectrum_b, 0, conjB=True), flags=cv2.DFT_SCALE)
    return products[y][:, x]


def _sum_overlap_energy(pixels: Array, x: Array, y: Array, other_shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the sum of squares and the pixel count under a rectangle of `other_shape` at each of `x` and `y`."""
    integral = cv2.integral(pixels * pixels, sdepth=cv2.CV_64F)
    left, right = np.maximum(x, 0), np.minimum(x + other_shape[1], pixels.shape[1])
    top, bottom = np.maximum(y, 0), np.minimum(y + other_shape[0], len(pixels))
    row_sums = integral[bottom] - integral[top]
    return row_sums[:, right] - row_sums[:, left], (bottom - top)[:, None] * (right - left)


def _refine_peak(a: TileImage, b: TileImage, x: int, y: int) -> TileCorrelation | None:
    """Fit a Gaussian to the NCC around the offset (`x`, `y`).

    Both tiles are filtered after cropping to their overlap, so that the filter's border effects are equal.
    """
    box_a, box_b = _get_overlap_boxes(a, b, x, y)
    crop_a, crop_b = filter_band_pass(a.crop_pixels(box_a)), filter_band_pass(b.crop_pixels(box_b))
    ncc_values = _correlate_neighborhood(crop_a, crop_b)
    if not any(ncc_values):
        return None
    step, curvatures, axes = _fit_gaussian_peak(ncc_values)
    ncc, sample_count = min(max(*ncc_values, 1e-3), 0.999), box_a.add_margin(-1).area / CORRELATION_AREA_PIXELS
    variances = 2 * (1 - ncc) / (ncc * sample_count) / curvatures + MIN_OFFSET_VARIANCE
    z_score = math.atanh(ncc) * math.sqrt(sample_count)
    return TileCorrelation(np.add(step, (x, y)), axes / variances @ axes.T, ncc, z_score)


def _correlate_neighborhood(a: Array, b: Array) -> list[float]:
    """Return the NCC of the interior of `b` with `a`, of the same shape, at the 3 × 3 offsets around zero.

    In a flattened image each offset is a contiguous slice, so all products are two calls. Every call on an image
    releases the GIL, which costs more than the products of a small overlap.
    """
    mask = np.zeros_like(b)
    mask[1:-1, 1:-1] = 1
    margin = b.shape[1] + 1
    flat_mask = mask.ravel()[margin:-margin]
    template = b.ravel()[margin:-margin] * flat_mask
    windows, squared_windows = (
        np.ndarray((3, 3, len(template)), a.dtype, pixels, strides=(*a.strides, a.itemsize)) for pixels in (a, a * a)
    )
    energies = np.vecdot(squared_windows, flat_mask).astype(float) * float(template @ template)
    return list((np.vecdot(windows, template) / (np.sqrt(energies) + 1e-30)).ravel().tolist())


def _fit_gaussian_peak(values: Sequence[float]) -> tuple[Points, Array, Matrix]:
    """Fit a Gaussian to 3 × 3 `values` in row-major order.

    Return its position relative to their center, and the curvatures of its logarithm along the columns of the matrix.
    """
    top_left, top, top_right, left, center, right, bottom_left, bottom, bottom_right = (
        math.log(max(value, 1e-3)) for value in values
    )
    xx, yy, xy = (
        2 * center - left - right,
        2 * center - top - bottom,
        (top_right + bottom_left - top_left - bottom_right) / 4,
    )
    angle, spread = math.atan2(2 * xy, xx - yy) / 2, math.hypot((xx - yy) / 2, xy)
    axes = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    curvatures = np.maximum([(xx + yy) / 2 + spread, (xx + yy) / 2 - spread], 1e-4)  # an edge constrains one direction
    steps = np.dot(((right - left) / 2, (bottom - top) / 2), axes) / curvatures
    return axes @ steps.clip(-1.5, 1.5), curvatures, axes
