"""Quality metrics of a panorama and its photo pairs. Intensities range from 0 to 255."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from panoweave.geometry.types import Array, Pair
from panoweave.model.alignment import Alignment
from panoweave.quality.downsampler import TileDownsampler
from panoweave.quality.sampling import WINDOW_SIZE, ProbeSet, sample_probes, split_into_chunks
from panoweave.record import Record
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

TIE_POINT_SAMPLE_COUNT = 2000  # in total, but at least 20 per pair
MIN_WINDOW_COUNT = 4  # smaller overlaps are not scored
MIN_OVERLAP_SSIM = 0.6
MAX_RELATIVE_ERROR = 0.001  # fraction of the photo diagonal; at least 2 px
_BIN_COUNT = 32
_COLUMN_COUNT = 7 + 2 * _BIN_COUNT  # sums per pair; each group starts with its window count
_OVERLAP_COLUMNS, _SEAM_COLUMNS, _SOURCE_COLUMNS = slice(0, 3), slice(3, 5), slice(5, _COLUMN_COUNT)
_SSIM_CONSTANTS = (0.01 * 255) ** 2, (0.03 * 255) ** 2


class QualityMetrics(Record):
    """The metrics of a photo pair or a panorama; None if there is no data."""

    tie_point_count: int
    median_reprojection_error: float | None  # in full-resolution photo pixels
    p90_reprojection_error: float | None
    overlap_mse: float | None  # between two photos, after gain correction
    overlap_psnr: float | None
    overlap_ssim: float | None
    seam_step: float | None  # panorama step across a seam, minus the larger photo step
    source_mse: float | None  # between the photos and the panorama, in the overlaps
    histogram_difference: float | None  # between the photos and the panorama

    def to_json(self) -> dict[str, object]:
        """Return the metrics under their `--json` keys."""
        return {
            "ties": self.tie_point_count,
            "tie_median_px": self.median_reprojection_error,
            "tie_p90_px": self.p90_reprojection_error,
            "overlap_mse": self.overlap_mse,
            "overlap_psnr": self.overlap_psnr,
            "overlap_ssim": self.overlap_ssim,
            "seam_step": self.seam_step,
            "source_mse": self.source_mse,
            "histogram_difference": self.histogram_difference,
        }


class QualityResult(Record):
    """The metrics of a panorama and of each overlapping photo pair."""

    panorama: QualityMetrics
    pairs: Mapping[Pair, QualityMetrics]
    weak_pairs: Sequence[Pair]  # worst first

    def to_json(self, photo_names: Sequence[str]) -> dict[str, object]:
        """Return the `--json` representation. `photo_names` is indexed like the photos of the alignment."""
        weak_pairs = set(self.weak_pairs)
        pairs = [
            {"photos": [photo_names[a], photo_names[b]], **metrics.to_json(), "weak": (a, b) in weak_pairs}
            for (a, b), metrics in self.pairs.items()
        ]
        return {**self.panorama.to_json(), "pairs": pairs}


def evaluate_quality(alignment: Alignment, downsampler: TileDownsampler, executor: Executor) -> QualityResult:
    """Return the metrics of the panorama that `downsampler` collected, overall and for each overlapping pair."""
    photo_indices = np.array([layer.photo_index for layer in downsampler.plan.composition.layers])
    sums = _accumulate_pair_sums(sample_probes(downsampler, executor), photo_indices)
    errors = _compute_reprojection_errors(alignment)
    zero_sums, no_errors = np.zeros(_COLUMN_COUNT), np.empty(0)
    overlapping_pairs = {pair for pair, pair_sums in sums.items() if pair_sums[0] >= MIN_WINDOW_COUNT}
    pairs, severities = {}, {}
    for pair in sorted(errors.keys() | overlapping_pairs):
        tie_point_count = len(alignment.tie_points.get(pair, ()))
        pairs[pair] = _compute_metrics(tie_point_count, errors.get(pair, no_errors), sums.get(pair, zero_sums))
        severities[pair] = _compute_severity(pairs[pair], math.hypot(*alignment.photos[pair[1]].size))
    weak_pairs = sorted((pair for pair in pairs if severities[pair] > 1), key=lambda pair: -severities[pair])
    for pair in weak_pairs:
        logger.debug("Weak pair: pair=%s severity=%.2f metrics=%s", pair, severities[pair], pairs[pair])
    total_count = sum(map(len, alignment.tie_points.values()))
    all_errors = np.concatenate([no_errors, *errors.values()])
    return QualityResult(_compute_metrics(total_count, all_errors, sum(sums.values(), zero_sums)), pairs, weak_pairs)


def _compute_severity(metrics: QualityMetrics, diagonal: float) -> float:
    """Return the worst ratio of a metric to its threshold; a value above 1 marks a weak pair."""
    dissimilarity = 0 if metrics.overlap_ssim is None else (1 - metrics.overlap_ssim) / (1 - MIN_OVERLAP_SSIM)
    return max(dissimilarity, (metrics.median_reprojection_error or 0) / max(2, MAX_RELATIVE_ERROR * diagonal))


def _compute_reprojection_errors(alignment: Alignment) -> dict[Pair, Array]:
    """Return the tie point errors of each pair, in pixels of its second photo. Points are batched by camera."""
    max_count = max(20, TIE_POINT_SAMPLE_COUNT // max(1, len(alignment.tie_points)))
    tie_points = {pair: points[:max_count] for pair, points in alignment.tie_points.items() if len(points)}
    coordinates = {pair: points.points_a for pair, points in tie_points.items()}
    for side in (0, 1):  # unproject from the first photo, then project into the second
        pairs_by_photo = defaultdict(list)
        for pair in tie_points:
            pairs_by_photo[pair[side]].append(pair)
        for photo_index, pairs in pairs_by_photo.items():
            camera, batch = alignment.cameras[photo_index], np.concatenate([coordinates[pair] for pair in pairs])
            mapped = camera.project_rays(batch) if side else camera.unproject_points(batch)
            split_indices = np.cumsum([len(tie_points[pair]) for pair in pairs[:-1]])
            coordinates |= zip(pairs, np.split(mapped, split_indices), strict=True)
    errors = {pair: np.hypot(*(coordinates[pair] - tie_points[pair].points_b).T) for pair in tie_points}
    return {pair: pair_errors[np.isfinite(pair_errors)] for pair, pair_errors in errors.items()}


def _accumulate_pair_sums(probes: ProbeSet, photo_indices: Array) -> dict[Pair, Array]:
    """Return the metric sums of each photo pair. `photo_indices` maps layer indices to photo indices.

    Each probe compares its source layer with every other layer that observes it.
    """
    observations = probes.observations
    source_layers, probe_indices = probes.source_layers[observations.probe_indices], observations.probe_indices
    is_other = observations.layer_indices != source_layers
    source_rows = np.zeros(len(probes.source_layers), int)  # the observation of each probe in its source layer
    source_rows[probe_indices[~is_other]] = np.flatnonzero(~is_other)
    inside_source = np.bincount(probe_indices, observations.inside_photo & ~is_other, len(source_rows)) > 0
    covering_layers = np.where(observations.inside_seam_mask, observations.layer_indices[:, None], -1)
    top_layers = np.full((len(source_rows), 2), -1)  # the visible layer at each endpoint of each probe
    np.maximum.at(top_layers, probe_indices, covering_layers)

    overlap_mask = is_other & observations.inside_photo & (inside_source & ~probes.on_seam)[probe_indices]
    seam_mask = (
        is_other
        & (probes.on_seam & probes.inside_panorama)[probe_indices]
        & (top_layers[probe_indices] == np.c_[source_layers, observations.layer_indices]).all(1)
    )
    photo_pairs = np.sort(photo_indices[np.c_[source_layers, observations.layer_indices]])
    pair_keys, pair_indices = np.unique(photo_pairs @ [photo_indices.max() + 1, 1], return_inverse=True)
    sums = np.zeros((len(pair_keys), _COLUMN_COUNT))
    for row_mask, columns, compute_metric in [
        (overlap_mask, _OVERLAP_COLUMNS, _compute_overlap_metrics),
        (overlap_mask & probes.inside_panorama[probe_indices], _SOURCE_COLUMNS, _compute_source_metrics),
        (seam_mask, _SEAM_COLUMNS, _compute_seam_steps),
    ]:
        for rows in split_into_chunks(np.flatnonzero(row_mask)):
            windows = (
                observations.intensities[source_rows[probe_indices[rows]]],
                observations.intensities[rows],
                probes.panorama_intensities[probe_indices[rows]],
            )
            values = compute_metric(*np.array(windows, np.float32))
            np.add.at(sums[:, columns], pair_indices[rows], np.c_[np.ones(len(rows)), values])
    decoded_pairs = (divmod(key, int(photo_indices.max()) + 1) for key in pair_keys.tolist())
    return {(a, b): row for (a, b), row in zip(decoded_pairs, sums, strict=True) if a != b}


def _compute_overlap_metrics(a: Array, b: Array, panorama: Array) -> Array:
    """Return the MSE and SSIM (Wang et al.) between each window of `a` and `b`, shape (window_count, 2)."""
    mean_a, mean_b, aa, bb, ab = (
        values.sum(1).astype(float) / WINDOW_SIZE**2 for values in (a, b, a * a, b * b, a * b)
    )
    squared_means, mean_product = mean_a**2 + mean_b**2, 2 * mean_a * mean_b
    ssim = (mean_product + _SSIM_CONSTANTS[0]) * (2 * ab - mean_product + _SSIM_CONSTANTS[1])
    ssim /= (squared_means + _SSIM_CONSTANTS[0]) * (aa + bb - squared_means + _SSIM_CONSTANTS[1])
    return np.stack([aa + bb - 2 * ab, ssim], 1)


def _compute_source_metrics(a: Array, b: Array, panorama: Array) -> Array:
    """Return, per window, the MSE between photos and panorama, the photo histogram and the panorama histogram."""
    mse = ((a - panorama) ** 2 + (b - panorama) ** 2).mean(1, keepdims=True) / 2
    return np.hstack([mse, _compute_histograms(np.hstack([a, b])), _compute_histograms(panorama)])


def _compute_seam_steps(a: Array, b: Array, panorama: Array) -> Array:
    """Return, per window, the amount by which the panorama's step across the seam exceeds that of both photos."""
    windows = np.array([panorama, a, b]).reshape(3, -1, WINDOW_SIZE, WINDOW_SIZE)
    steps = np.abs(windows[..., 1] + windows[..., 2] - windows[..., -2] - windows[..., -3]) / 2
    return np.asarray(np.maximum(steps[0] - np.maximum(steps[1], steps[2]), 0).mean(1))


def _compute_histograms(intensities: Array) -> Array:
    bin_indices = (intensities * (_BIN_COUNT / 256)).astype(int) + _BIN_COUNT * np.arange(len(intensities))[:, None]
    return np.bincount(bin_indices.ravel(), minlength=_BIN_COUNT * len(intensities)).reshape(-1, _BIN_COUNT)


def _compute_histogram_difference(a: Array, b: Array) -> float:
    """Return Bhattacharyya distance / 10 + (1 − correlation) for the histograms `a` and `b`."""
    a, b = a / a.sum(), b / b.sum()
    distance = math.sqrt(max(0, 1 - np.sqrt(a * b).sum()))
    a, b = a - 1 / _BIN_COUNT, b - 1 / _BIN_COUNT
    return distance / 10 + 1 - float(a @ b + 1e-12) / (math.sqrt((a @ a) * (b @ b)) + 1e-12)


def _compute_metrics(tie_point_count: int, errors: Array, sums: Array) -> QualityMetrics:
    def compute_mean(columns: slice, index: int, digit_count: int, min_count: int = MIN_WINDOW_COUNT) -> float | None:
        window_count, *totals = sums[columns][:3].tolist()
        return round(totals[index] / window_count, digit_count) if window_count >= min_count else None

    def get_error_quantile(quantile: float) -> float | None:
        return round(float(sorted_errors[int(quantile * len(errors))]), 3) if len(errors) else None

    sorted_errors, histograms = np.sort(errors), sums[-2 * _BIN_COUNT :].reshape(2, -1)
    overlap_mse, source_mse = compute_mean(_OVERLAP_COLUMNS, 0, 2), compute_mean(_SOURCE_COLUMNS, 0, 2)
    return QualityMetrics(
        tie_point_count=tie_point_count,
        median_reprojection_error=get_error_quantile(0.5),
        p90_reprojection_error=get_error_quantile(0.9),
        overlap_mse=overlap_mse,
        overlap_psnr=None if overlap_mse is None else round(10 * math.log10(255**2 / max(overlap_mse, 0.01)), 2),
        overlap_ssim=compute_mean(_OVERLAP_COLUMNS, 1, 4),
        seam_step=compute_mean(_SEAM_COLUMNS, 0, 2, min_count=1),
        source_mse=source_mse,
        histogram_difference=None if source_mse is None else round(_compute_histogram_difference(*histograms), 4),
    )
