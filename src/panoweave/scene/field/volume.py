"""Volume rendering of a neural field along camera rays.

Lengths are in scene units: the subject is at the origin and the cameras are at a distance of about 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from panoweave.scene.field.networks import HashGrid, NeuralField

PROPOSAL_SAMPLE_COUNT, FIELD_SAMPLE_COUNT = 64, 16
CONTRACTION_RADIUS = 0.5  # half-width of the uncontracted cube around the subject
NEAR_PLANE_FRACTION = 0.25  # near bound, relative to the camera-to-subject distance
_LINEAR_LENGTH, _LINEAR_FRACTION = 1.6, 0.85  # uniformly sampled ray length, and its fraction of samples
_UNIFORM_FRACTION = 0.25  # fraction of samples that ignore the proposal
_INITIAL_DENSITY = 3.0  # high, or the field fits the images on the background
_DISTORTION_WEIGHT = 0.002
# Floaters near a camera, unseen by the others, can fit any pixel, so weight at the start of a ray is penalized.
_OCCLUSION_WEIGHT, _OCCLUSION_RANGE = 0.01, 0.2


class VolumeRenderOutput(NamedTuple):
    color: Tensor  # (3, ray_count)
    depth: Tensor  # (ray_count,) distance at which transmittance falls to 0.5
    regularization_loss: Tensor | None  # only in training


class VolumeRenderer(nn.Module):
    """A neural field with a low-cost proposal density grid for importance sampling.

    Proposal sampling, contraction and distortion loss follow Barron et al., Mip-NeRF 360, 2022.
    """

    def __init__(self, field: NeuralField) -> None:
        super().__init__()
        self.field = field
        self.proposal_grid = HashGrid(3, resolution=79, channel_count=1, max_node_count=1 << 19)

    def forward(
        self, origins: Tensor, directions: Tensor, step: int, jitter: Tensor | None = None
    ) -> VolumeRenderOutput:
        """Render rays with (3, n) `origins` and unit `directions`.

        `jitter`, shape (2, n, 1) in [0, 1), offsets the samples and enables the regularization loss.
        """
        ray_count, device = origins.shape[1], origins.device
        coarse_jitter, fine_jitter = torch.full((2, ray_count, 1), 0.5, device=device) if jitter is None else jitter
        near = NEAR_PLANE_FRACTION * origins.square().sum(0).sqrt()[:, None]

        def sample_points(fractions: Tensor) -> Tensor:
            distances = near + _compute_ray_distances(fractions)
            return contract_points(torch.addcmul(origins[..., None], directions[..., None], distances))

        coarse_fractions = (torch.arange(PROPOSAL_SAMPLE_COUNT, device=device) + coarse_jitter) / PROPOSAL_SAMPLE_COUNT
        proposal_log_density = 8 * self.proposal_grid(sample_points(coarse_fractions).flatten(1)).view(ray_count, -1)
        proposal_weights = compute_sample_weights(proposal_log_density, 1 / PROPOSAL_SAMPLE_COUNT)
        edges = _resample_interval_edges(proposal_weights.detach(), fine_jitter)
        midpoints, widths = (edges[:, 1:] + edges[:, :-1]) / 2, edges.diff()
        log_density, colors = self.field(sample_points(midpoints), directions, step)
        weights = compute_sample_weights(log_density, widths)
        color = (weights * colors).sum(-1)
        median_indices = (weights.cumsum(1) < 0.5).sum(1, keepdim=True)
        depth = (near + _compute_ray_distances(midpoints.gather(1, median_indices)))[:, 0]
        if jitter is None:
            return VolumeRenderOutput(color, depth, None)
        proposal_indices = (midpoints * PROPOSAL_SAMPLE_COUNT).long().clamp_(max=PROPOSAL_SAMPLE_COUNT - 1)
        sampled_proposal = proposal_weights.gather(1, proposal_indices)
        proposal_loss = -(weights.detach() * (sampled_proposal + 1e-3).log()).sum(1)
        occlusion_loss = (weights * (1 - midpoints / _OCCLUSION_RANGE).clamp_(min=0)).sum(1)
        distortion_loss = _compute_distortion_loss(weights, midpoints, widths)
        loss = proposal_loss + _DISTORTION_WEIGHT * distortion_loss + _OCCLUSION_WEIGHT * occlusion_loss
        return VolumeRenderOutput(color, depth, loss.mean())


def contract_points(points: Tensor) -> Tensor:
    """Map all of space into [-1, 1]³, with the cube of `CONTRACTION_RADIUS` mapped linearly to [-0.5, 0.5]³."""
    inverse = CONTRACTION_RADIUS / points.abs().amax(0).clamp_(min=CONTRACTION_RADIUS)
    return points * ((2 - inverse) * inverse / (2 * CONTRACTION_RADIUS))


def compute_sample_weights(log_density: Tensor, widths: Tensor | float) -> Tensor:
    """Return the compositing weight of each ray interval. The last is opaque and models the background."""
    optical_depth = (log_density.clamp(max=11).exp() * (_INITIAL_DENSITY * widths))[:, :-1]
    transmittance = (-optical_depth.cumsum(1).clamp(max=30)).exp()
    return nn.functional.pad(transmittance, (1, 0), value=1) - nn.functional.pad(transmittance, (0, 1))


def _compute_ray_distances(fractions: Tensor) -> Tensor:
    """Map `fractions` in [0, 1] to distances: linear through the subject, then linear in inverse distance."""
    far_fractions = (fractions - _LINEAR_FRACTION).clamp_(min=0) / (1.005 - _LINEAR_FRACTION)
    return _LINEAR_LENGTH * fractions.clamp(max=_LINEAR_FRACTION) / _LINEAR_FRACTION / (1 - far_fractions)


def _resample_interval_edges(weights: Tensor, jitter: Tensor) -> Tensor:
    """Return the edges of ray intervals that hold equal fractions of `weights` (inverse CDF sampling)."""
    bin_count = weights.shape[1]
    weights = weights * (1 - _UNIFORM_FRACTION) + _UNIFORM_FRACTION / bin_count
    cdf = weights.cumsum(1)
    quantiles = (torch.arange(FIELD_SAMPLE_COUNT + 1, device=weights.device) + jitter) / (FIELD_SAMPLE_COUNT + 1)
    indices = torch.searchsorted(cdf, quantiles).clamp_(max=bin_count - 1)
    return (indices + 1 - (cdf.gather(1, indices) - quantiles) / weights.gather(1, indices)) / bin_count


def _compute_distortion_loss(weights: Tensor, midpoints: Tensor, widths: Tensor) -> Tensor:
    """Return the weighted mean distance between sample pairs of each ray, which is small at a surface."""
    pairwise_loss = 2 * weights * (midpoints * weights.cumsum(1) - (weights * midpoints).cumsum(1))
    return (pairwise_loss + weights * weights * widths / 3).sum(1)
