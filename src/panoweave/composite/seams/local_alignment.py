"""Alignment of a layer to the composite below it, where no seam avoids a visible error (after Liao et al., 2025)."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.alignment.mesh.seam_warp import Displacements, fit_seam_warp
from panoweave.composite.layer import Layer
from panoweave.composite.seams.cost import MAX_INVISIBLE_ERROR
from panoweave.composite.seams.cut import SeamCut
from panoweave.features.lines import detect_line_segments
from panoweave.geometry.types import Array, Image, Points
from panoweave.imaging.resampling import remap_image
from panoweave.matching.optical_flow import compute_flow

MIN_GAP_ERROR = 18  # in 8-bit levels
MIN_GAP_AREA = 12  # in seam image pixels
FLOW_WINDOW_RADIUS = 0.08  # fraction of the diagonal
FLOW_PATCH_SIZE, PATCH_SIZE = 8, 9  # in detail image pixels
# Half resolution pays for the small stride. With a larger one, the flow of a thin object depends on the patch grid.
FLOW_PATCH_STRIDE, FLOW_FINEST_LEVEL = 2, 1
# Limits on the defect that remains, as a fraction of the initial one. They avoid a fit or a cut that cannot succeed.
MAX_FLOW_DEFECT_RATIO, MAX_WARP_DEFECT_RATIO = 0.6, 0.75
MAX_FLOW_VARIANCE_RATIO = 0.7  # a vector that leaves more of a patch difference is replaced by zero
POINT_GROUP_WEIGHTS = (1, 0.5, 0.1)  # on the seam, around its gaps, and in the rest of the overlap
NOISE_VARIANCE, OUTLIER_VARIANCE = 25.0, 200.0  # of a patch difference, in 8-bit levels²
MIN_FLOW_VARIANCE = 0.25  # in detail image pixels²
_GAP_KERNEL = np.ones((29, 29), np.uint8)
_PATCH_AXIS = np.arange(PATCH_SIZE) - PATCH_SIZE // 2
_PATCH_OFFSETS = (_PATCH_AXIS + 1j * _PATCH_AXIS[:, None]).astype(np.complex64).ravel()  # x + iy


class _PatchSet(NamedTuple):
    """Background patches at points of a cut, to compare with the foreground at displaced positions."""

    cut: SeamCut
    points: Array  # (x, y) on the grid of the cut
    targets: Array  # one flattened patch per point

    @property
    def photo_points(self) -> Points:
        return self.cut.overlap.foreground.to_photo(self.points + self.cut.box[:2])

    def compute_variances(self, vectors: Points | float) -> Array:
        """Return the variance of each patch difference, for `vectors` in detail image pixels."""
        centers = _to_detail_points(self.cut, self.points) + vectors
        return np.asarray((_sample_patches(self.cut.detail_images[0], centers) - self.targets).var(1))

    def match_flow(self, flow: Array) -> tuple[Points, Array, Array]:
        """Return `flow` where it improves the match and 0 elsewhere, and the variances without and with it."""
        x, y = _to_detail_points(self.cut, self.points).T
        initial_variances, flow_variances = self.compute_variances(0), self.compute_variances(flow[y, x])
        is_improved = flow_variances < MAX_FLOW_VARIANCE_RATIO * initial_variances
        return (
            flow[y, x] * is_improved[:, None],
            initial_variances,
            np.where(is_improved, flow_variances, initial_variances),
        )


def align_layer(cut: SeamCut) -> Layer | None:
    """Return the layer of `cut` with a seam warp, or None if its seam has no gap that a warp can close."""
    layer, raster, gap_mask = cut.overlap.layer, cut.overlap.foreground, cut.find_seam_pixels(MIN_GAP_ERROR)
    if not (mesh := layer.camera.mesh) or np.count_nonzero(gap_mask) < MIN_GAP_AREA:
        return None
    shared_mask = cut.overlap.shared_mask[cut.box.slices]
    seam_points = _sample_mask(cv2.dilate(cut.seam_mask, _GAP_KERNEL[:3, :3]) & shared_mask, 3)
    if not len(seam_points):
        return None
    flow, seam_patches = _compute_gap_flow(cut, gap_mask), _create_patch_set(cut, seam_points)
    _, initial_variances, flow_variances = seam_patches.match_flow(flow)
    if _sum_defects(flow_variances) >= MAX_FLOW_DEFECT_RATIO * _sum_defects(initial_variances):
        return None

    near_points = _sample_mask(cv2.dilate(gap_mask.view(np.uint8), _GAP_KERNEL) & shared_mask, 4)
    point_groups = seam_points, near_points, _sample_mask(shared_mask, 12)
    weights = np.repeat(POINT_GROUP_WEIGHTS, [len(points) for points in point_groups])
    patches, scale = _create_patch_set(cut, np.concatenate(point_groups)), raster.scale * cut.overlap.detail_factor
    vectors, _, variances = patches.match_flow(flow)
    precisions = _compute_precisions(patches.targets, variances) * (weights * scale**2)[:, None, None]
    gap_points = _sample_mask(gap_mask, 1)[np.argsort(-cut.error[gap_mask], kind="stable")]
    warped_mesh = fit_seam_warp(
        mesh,
        Displacements(patches.photo_points, vectors / scale, precisions),
        raster.to_photo(gap_points + cut.box[:2]),
        detect_line_segments(layer.photo),
    )
    warp_vectors = warped_mesh.warp_points(mesh.unwarp_points(seam_patches.photo_points)) - seam_patches.photo_points
    warp_variances = seam_patches.compute_variances(warp_vectors * scale)
    if _sum_defects(warp_variances) >= MAX_WARP_DEFECT_RATIO * _sum_defects(initial_variances):
        return None
    return replace(layer, camera=replace(layer.camera, mesh=warped_mesh))


def _create_patch_set(cut: SeamCut, points: Array) -> _PatchSet:
    return _PatchSet(cut, points, _sample_patches(cut.detail_images[1], _to_detail_points(cut, points)))


def _to_detail_points(cut: SeamCut, points: Array) -> Array:
    return np.asarray(points * cut.overlap.detail_factor + cut.overlap.detail_factor // 2)


def _sum_defects(variances: Array) -> float:
    return float(np.maximum(np.sqrt(variances) - MAX_INVISIBLE_ERROR, 0).sum())


def _compute_gap_flow(cut: SeamCut, gap_mask: Array) -> Array:
    """Return the flow from the background to the foreground detail image around `gap_mask`, and zero elsewhere."""
    foreground, background = cut.detail_images
    flow = np.zeros((*foreground.shape, 2), np.float32)
    for window in cut.find_windows(gap_mask, round(FLOW_WINDOW_RADIUS * math.hypot(*cut.overlap.foreground.size))):
        box = window.scale_coordinates(cut.overlap.detail_factor)
        if min(box.size) >= 4 * FLOW_PATCH_SIZE:
            images = background[box.slices].copy(), foreground[box.slices].copy()
            flow[box.slices] = compute_flow(*images, FLOW_PATCH_SIZE, FLOW_PATCH_STRIDE, FLOW_FINEST_LEVEL)
    return flow


def _sample_mask(mask: Array, spacing: int) -> Array:
    """Return the (x, y) of the nonzero pixels of `mask` on a grid of `spacing` pixels, in row order."""
    return np.asarray(np.argwhere(mask[::spacing, ::spacing])[:, ::-1] * spacing)


def _sample_patches(image: Image, points: Points) -> Array:
    positions = (points @ (1, 1j)).astype(np.complex64)[:, None] + _PATCH_OFFSETS
    return remap_image(image, positions.view(np.float32).reshape(len(points), -1, 2)).astype(np.float32)


def _compute_precisions(patches: Array, variances: Array) -> Array:
    """Return the inverse covariance of each match: its structure tensor, divided by the variance of its residual."""
    pixels = patches.reshape(-1, PATCH_SIZE, PATCH_SIZE)
    differences = pixels[:, 1:-1, 2:] - pixels[:, 1:-1, :-2], pixels[:, 2:, 1:-1] - pixels[:, :-2, 1:-1]
    gradients = np.stack(differences, 1).reshape(len(patches), 2, -1) / 2
    tensors = gradients @ gradients.transpose(0, 2, 1) / gradients.shape[2]
    total_variances = NOISE_VARIANCE + variances + MIN_FLOW_VARIANCE * np.trace(tensors, axis1=1, axis2=2)
    return np.asarray(tensors / (total_variances * (1 + (variances / OUTLIER_VARIANCE) ** 2))[:, None, None])
