"""The composition of stage tiles: one flat field and geometric seams, at a cost that suits thousands of tiles."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from msgspec.structs import replace

from panoweave.composite.bounding_spheres import compute_photo_spheres, find_sphere_neighbors
from panoweave.composite.composition import Composition, ExposureSettings, create_layers
from panoweave.composite.exposure.compensation import compensate_exposure
from panoweave.composite.exposure.flat_field import estimate_flat_gain
from panoweave.composite.layer import Layer
from panoweave.composite.pixel_format import PixelFormat, select_pixel_format
from panoweave.composite.seams.coarse import SeamSettings, find_seams
from panoweave.geometry.types import Array
from panoweave.imaging.raster import Raster
from panoweave.inputs.microscopy.channels import average_planes, list_channel_planes
from panoweave.inputs.preview import is_masked
from panoweave.model.alignment import Alignment
from panoweave.numerics.graph import make_pair
from panoweave.numerics.sampling import select_spread_indices
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName

MAX_FLAT_FIELD_TILE_COUNT = 16  # whose overlaps with all their neighbors are sampled
FORMAT_SAMPLE_COUNT = 64
SEAM_MASK_LENGTH = 64  # in cells, along the longer side of a tile


def compute_stage_composition(alignment: Alignment, settings: ExposureSettings, executor: Executor) -> Composition:
    """Return the composition of the first cycle of the stage scan `alignment`."""
    return _compose_cycle(alignment, min(alignment.cycle_indices, default=0), settings, executor)


def compute_stage_planes(
    alignment: Alignment, first_cycle: Composition, settings: ExposureSettings, executor: Executor
) -> list[Composition]:
    """Return the composition of each plane of each cycle. The planes of a channel share its flat field."""
    later_indices = sorted(set(alignment.cycle_indices))[1:]
    compositions = []
    for cycle in [first_cycle, *(_compose_cycle(alignment, index, settings, executor) for index in later_indices)]:
        photo, plane_compositions = cycle.layers[0].photo, {0: cycle}
        neighbor_lists = _find_neighbors(cycle.layers) if photo.planes else []
        for plane_indices in list_channel_planes(photo) if photo.planes else ():
            layers = _select_planes(cycle.layers, plane_indices)
            pixel_format = _select_format(layers, settings, executor)
            layers = _correct_exposure(layers, neighbor_lists, pixel_format, settings, executor)
            for index in plane_indices:
                plane_layers = _select_planes(cycle.layers, (index,))
                plane_layers = [replace(a, gain_map=b.gain_map) for a, b in zip(plane_layers, layers, strict=True)]
                plane_compositions[index] = Composition(plane_layers, pixel_format, planar=True)
        # With several cycles the channel is the slowest axis, so that their planes can be concatenated.
        order = list(chain(*list_channel_planes(photo))) if later_indices else sorted(plane_compositions)
        compositions += [plane_compositions[index] for index in order]
    return compositions


def _compose_cycle(
    alignment: Alignment, cycle_index: int, settings: ExposureSettings, executor: Executor
) -> Composition:
    layers = create_layers(alignment, settings.depth)
    if alignment.cycle_indices:
        layers = [layer for layer in layers if alignment.cycle_indices[layer.photo_index] == cycle_index]
    pixel_format, neighbor_lists = _select_format(layers, settings, executor), _find_neighbors(layers)
    layers = _correct_exposure(layers, neighbor_lists, pixel_format, settings, executor)
    with executor.job.enter_stage(StageName.SEAMS):
        if any(is_masked(layer.photo) for layer in layers):
            layers = find_seams(
                layers, neighbor_lists, pixel_format, alignment.inferred_indices, executor, SeamSettings()
            )
        else:
            layers = _add_midline_seams(layers, neighbor_lists)
    return Composition(layers, pixel_format, planar=True)


def _select_planes(layers: Sequence[Layer], plane_indices: tuple[int, ...]) -> list[Layer]:
    return [
        replace(
            layer,
            photo=replace(layer.photo, source=average_planes(layer.photo, plane_indices), planes=()),
            gain_map=None,
        )
        for layer in layers
    ]


def _find_neighbors(layers: Sequence[Layer]) -> list[list[int]]:
    return find_sphere_neighbors(compute_photo_spheres([layer.camera for layer in layers], planar=True))


def _select_format(layers: Sequence[Layer], settings: ExposureSettings, executor: Executor) -> PixelFormat:
    photos = [layers[index].photo for index in select_spread_indices(len(layers), FORMAT_SAMPLE_COUNT)]
    photos += [layer.photo for layer in layers if not layer.photo.is_gray][:1]
    with executor.job.enter_stage(StageName.EXPOSURE_COMPENSATION):
        pixel_format = select_pixel_format(photos, True, settings.depth, executor)
    # Float output of 8-bit or color tiles is linear light, as for photos.
    return replace(pixel_format, quantitative=pixel_format.quantitative or settings.depth != "float")


def _correct_exposure(
    layers: list[Layer],
    neighbor_lists: Sequence[Sequence[int]],
    pixel_format: PixelFormat,
    settings: ExposureSettings,
    executor: Executor,
) -> list[Layer]:
    with executor.job.enter_stage(StageName.EXPOSURE_COMPENSATION):
        if settings.exposure == "gain":
            return compensate_exposure(
                layers, neighbor_lists, replace(pixel_format, quantitative=False), True, executor
            )
        if settings.exposure == "off" or layers[0].photo.decode_settings.field_paths.flat:
            return layers
        return _apply_estimated_flat_field(layers, neighbor_lists, executor)


def _apply_estimated_flat_field(
    layers: list[Layer], neighbor_lists: Sequence[Sequence[int]], executor: Executor
) -> list[Layer]:
    """Return `layers` with the gain map that a sample of their overlaps gives, if they are from one camera."""
    if len({layer.photo.size for layer in layers}) > 1:
        return layers
    indices = select_spread_indices(len(layers), MAX_FLAT_FIELD_TILE_COUNT)
    pairs = sorted({make_pair(a, b) for a in indices for b in neighbor_lists[a][:8]})
    gain_map = estimate_flat_gain(layers, pairs, executor)
    return [replace(layer, gain_map=gain_map) for layer in layers]


def _add_midline_seams(layers: Sequence[Layer], neighbor_lists: Sequence[Sequence[int]]) -> list[Layer]:
    """Return translated `layers`, in the same order, with seams along the middle of their overlaps."""
    sizes = np.array([layer.photo.size for layer in layers])
    centers = np.array([layer.camera.world_from_camera[:2, 2] * layer.camera.lens.focal for layer in layers])
    seamed_layers = []
    for index, layer in enumerate(layers):
        cell_size = max(1.0, sizes[index].max() / SEAM_MASK_LENGTH)
        x, y = (
            center - length / 2 + (np.arange(round(length / cell_size) or 1) + 0.5) * cell_size
            for center, length in zip(centers[index], sizes[index], strict=True)
        )
        own_centrality = _compute_centrality(x - centers[index, 0], y - centers[index, 1], sizes[index] / 2)
        visible_mask = np.ones(own_centrality.shape, bool)
        lower_indices = np.array([other for other in neighbor_lists[index] if other < index], int)
        gaps = np.abs(centers[lower_indices] - centers[index]) - (sizes[lower_indices] + sizes[index]) / 2
        for lower in lower_indices[(gaps < 0).all(1)]:
            # The inset keeps this tile visible in every cell that the lower tile does not cover entirely.
            half_size = sizes[lower] / 2 - cell_size
            visible_mask &= own_centrality >= _compute_centrality(
                x - centers[lower, 0], y - centers[lower, 1], half_size
            )
        seam_mask = None if visible_mask.all() else Raster(visible_mask * np.uint8(255), 1 / cell_size)
        seamed_layers.append(replace(layer, seam_mask=seam_mask))
    return seamed_layers


def _compute_centrality(x: Array, y: Array, half_size: Array) -> Array:
    """Return the product of the distances to the nearest vertical and horizontal borders of a centered rectangle."""
    return np.outer(np.maximum(half_size[1] - np.abs(y), 0), np.maximum(half_size[0] - np.abs(x), 0))
