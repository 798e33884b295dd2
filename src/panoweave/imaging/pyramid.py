"""Laplacian pyramid blending (Burt and Adelson) of images that each cover a box of the result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Size


class PyramidKernels(NamedTuple):
    """The operations of a Gaussian pyramid with the 5 × 5 binomial kernel, for one array type."""

    reduce_image: Callable[[Any], Any]
    expand_image: Callable[[Any, Size], Any]
    create_zeros: Callable[[Any, Size], Any]  # of the type and channel count of the given image


OPENCV_PYRAMID = PyramidKernels(
    cv2.pyrDown,
    lambda image, size: cv2.pyrUp(image, dstsize=size),
    lambda image, size: np.zeros((size[1], size[0], *image.shape[2:]), image.dtype),
)


class WeightLevel(NamedTuple):
    """The weights of one level. The edges of `boxes` are even, except on the coarsest level and at the border."""

    size: Size
    boxes: Sequence[Box]
    weights: Sequence[Any]  # one array per box; they sum to 1 wherever one is positive

    def sum_weighted(self, images: Sequence[Any], kernels: PyramidKernels = OPENCV_PYRAMID, base: Any = None) -> Any:
        """Return the weighted sum of `images`, one per box. If `base` is given, it is added to that in place."""
        total = kernels.create_zeros(images[0], self.size) if base is None else base
        for image, box, weight in zip(images, self.boxes, self.weights, strict=True):
            view = total[box.slices]
            view += image * weight
        return total


def blend_bands(images: Sequence[Array], weights: Sequence[Array], level_count: int) -> Array:
    """Return the Laplacian pyramid blend of `images` under `weights` of their shape, with `level_count` reductions."""
    size = images[0].shape[1], images[0].shape[0]
    levels = build_weight_pyramid(weights, [Box.from_size(size)] * len(images), size, level_count)
    return np.asarray(blend_pyramids(images, levels))


def build_weight_pyramid(
    weights: Sequence[Array], boxes: Sequence[Box], size: Size, level_count: int, repeat_count: int = 1
) -> list[WeightLevel]:
    """Return `weights` and `level_count` reductions, normalized per level, with each channel `repeat_count` times."""
    total = OPENCV_PYRAMID.create_zeros(weights[0], size) + np.float32(1e-20)
    for weight, box in zip(weights, boxes, strict=True):
        total[box.slices] += weight
    normalized = [weight / total[box.slices] for weight, box in zip(weights, boxes, strict=True)]
    level = WeightLevel(size, boxes, [cv2.merge([weight] * repeat_count) for weight in normalized])
    if not level_count:
        return [level]
    reduced_weights, reduced_boxes = list(map(cv2.pyrDown, weights)), [box.get_cell_range(2) for box in boxes]
    reduced_size = Box.from_size(size).get_cell_range(2).size
    return [level, *build_weight_pyramid(reduced_weights, reduced_boxes, reduced_size, level_count - 1, repeat_count)]


def blend_pyramids(
    images: Sequence[Any], levels: Sequence[WeightLevel], kernels: PyramidKernels = OPENCV_PYRAMID
) -> Any:
    """Return the Laplacian pyramid blend of `images`, which are of the array type that `kernels` accept."""
    level, *coarser_levels = levels
    if not coarser_levels:
        return level.sum_weighted(images, kernels)
    reduced_images = [kernels.reduce_image(image) for image in images]
    bands = [
        image - kernels.expand_image(reduced_image, box.size)
        for image, reduced_image, box in zip(images, reduced_images, level.boxes, strict=True)
    ]
    base = kernels.expand_image(blend_pyramids(reduced_images, coarser_levels, kernels), level.size)
    return level.sum_weighted(bands, kernels, base)
