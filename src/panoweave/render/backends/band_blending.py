"""Blending of the low-frequency bands (Burt and Adelson) on a grid, as a factor on each layer's gain.

It uses only operators that NumPy arrays and PyTorch tensors share, so every backend runs the same code.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from panoweave.geometry.types import Array
from panoweave.imaging.pyramid import OPENCV_PYRAMID, PyramidKernels, WeightLevel, blend_pyramids


class BandLayer(NamedTuple):
    """One photo on its box of the grid. Arrays are float32; all but `coordinate_map` have the photos' channels."""

    photo_index: int
    scale: float  # of the copy of the photo to sample
    coordinate_map: Array  # full-resolution photo pixels
    gain: Array | None  # exposure compensation
    valid_mask: Array  # 0 or 1


class BandPlan(NamedTuple):
    """The part of the blend that does not depend on pixel values."""

    layers: Sequence[BandLayer]
    seam_level: WeightLevel  # the box and the seam weight of each layer
    blend_levels: Sequence[WeightLevel]
    intensity_offset: float  # regularizes the division by a low band


def compute_band_gains(
    plan: BandPlan, samples: Sequence[Any], kernels: PyramidKernels = OPENCV_PYRAMID
) -> dict[int, Any]:
    """Return gain nodes by photo index that compensate exposure and blend the low bands of the layers.

    `samples` are float32, at each layer's `coordinate_map`. Only differences from the hard-seam composite are blended.
    They are zero outside `valid_mask`, so the black border of a layer does not bleed in.
    """
    layers, boxes = plan.layers, plan.seam_level.boxes
    bands = [band if layer.gain is None else band * layer.gain for layer, band in zip(layers, samples, strict=True)]
    composite = plan.seam_level.sum_weighted(bands, kernels)
    differences = [
        (band - composite[box.slices]) * layer.valid_mask for layer, band, box in zip(layers, bands, boxes, strict=True)
    ]
    blended = blend_pyramids(differences, plan.blend_levels, kernels)
    gain_nodes = {}
    for layer, band, difference, box in zip(layers, bands, differences, boxes, strict=True):
        gain = (1 + (blended[box.slices] - difference) / (abs(band) + plan.intensity_offset)).clip(0.5, 2)
        gain_nodes[layer.photo_index] = gain if layer.gain is None else gain * layer.gain
    return gain_nodes


def scale_by_gains(images: dict[int, Any], gains: Any) -> dict[int, Any]:
    """Return `images`, by photo index, multiplied by `gains`, which has one row per photo or is None."""
    return images if gains is None else {index: image * gains[index] for index, image in images.items()}
