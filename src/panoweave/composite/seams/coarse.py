"""Seam finding. Layers are added in sequence, each cut against the composite of the lower layers."""

import logging
from collections.abc import Collection, Sequence

from panoweave.composite.layer import Layer
from panoweave.composite.pixel_format import PixelFormat
from panoweave.composite.seams.cut import cut_layer
from panoweave.composite.seams.images import SeamImageProvider
from panoweave.composite.seams.instances import restore_instances
from panoweave.composite.seams.local_alignment import align_layer
from panoweave.composite.seams.overlap import CutLayer
from panoweave.composite.seams.refinement import refine_cut
from panoweave.inputs.preview import MAX_THUMBNAIL_PIXEL_COUNT
from panoweave.record import Record
from panoweave.runtime.executor import Executor, remote_task

logger = logging.getLogger(__name__)

MAX_TOTAL_SEAM_PIXELS = 60e6  # over all seam masks; large jobs get coarser seams
MAX_WARPED_DEFECT_RATIO = 0.9  # a seam warp that leaves more of the defects is discarded
LAYER_CLUSTER_SIZE = 64  # neighboring layers processed together, for cache locality


class SeamSettings(Record):
    keep_moving_objects: bool = False  # show every instance instead of at most one
    solve_warps: bool = False  # give the cameras that have a mesh a seam warp where no clean seam exists


def find_seams(
    layers: Sequence[Layer],
    neighbor_lists: Sequence[Sequence[int]],
    pixel_format: PixelFormat,
    inferred_indices: Collection[int],
    executor: Executor,
    settings: SeamSettings,
) -> list[Layer]:
    """Return `layers` with their seam masks, bottom layer first."""
    max_pixel_count = min(MAX_THUMBNAIL_PIXEL_COUNT, MAX_TOTAL_SEAM_PIXELS / len(layers))
    has_detail = max_pixel_count == MAX_THUMBNAIL_PIXEL_COUNT and not pixel_format.quantitative
    provider = SeamImageProvider(pixel_format, max_pixel_count, has_detail)
    # A layer with an inferred pose lies beneath the others, which are not cut against it and so hide it.
    is_posed = [layer.photo_index not in inferred_indices for layer in layers]
    neighbor_lists = [[j for j in others if is_posed[j] == is_posed[i]] for i, others in enumerate(neighbor_lists)]
    batches = _partition_into_batches(neighbor_lists)
    logger.debug("max_pixel_count=%d batch_count=%d", max_pixel_count, len(batches))
    finished_layers: dict[int, CutLayer] = {}
    z_order: dict[int, int] = {}
    for batch in batches:
        lower_lists = [
            sorted((other for other in neighbor_lists[index] if other in finished_layers), key=z_order.__getitem__)
            for index in batch
        ]
        tasks = [
            (layers[index], [finished_layers[i] for i in lower_indices], provider, settings)
            for index, lower_indices in zip(batch, lower_lists, strict=True)
        ]
        for index, added_layer in zip(batch, executor.map_tasks(_add_layer, tasks), strict=True):
            z_order[index], finished_layers[index] = len(finished_layers), added_layer
    finished_layers = dict(sorted(finished_layers.items(), key=lambda item: is_posed[item[0]]))
    if settings.keep_moving_objects:
        return [finished.layer for finished in finished_layers.values()]
    return restore_instances(finished_layers, neighbor_lists)


def _partition_into_batches(neighbor_lists: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return batches of mutually non-overlapping layer indices, which can be processed in parallel."""
    order = dict[int, None]()
    for start in range(len(neighbor_lists)):
        cluster = [] if start in order else [start]
        order.setdefault(start)
        for index in cluster:
            unvisited = [other for other in neighbor_lists[index] if other not in order]
            del unvisited[LAYER_CLUSTER_SIZE - len(cluster) :]
            cluster += unvisited
            order.update(dict.fromkeys(unvisited))
    batches: dict[tuple[int, int], list[int]] = {}
    key_by_layer: dict[int, tuple[int, int]] = {}
    for position, index in enumerate(order):
        neighbor_keys = {key_by_layer.get(other) for other in neighbor_lists[index]}
        candidate_keys = ((position // LAYER_CLUSTER_SIZE, color) for color in range(len(neighbor_keys) + 1))
        key_by_layer[index] = next(key for key in candidate_keys if key not in neighbor_keys)
        batches.setdefault(key_by_layer[index], []).append(index)
    return list(batches.values())


@remote_task
def _add_layer(
    layer: Layer, lower_layers: Sequence[CutLayer], provider: SeamImageProvider, settings: SeamSettings
) -> CutLayer:
    """Cut `layer`. If a seam warp is solved, the result equals that of a call with the warped layer."""
    if not (cut := cut_layer(layer, lower_layers, provider, settings.keep_moving_objects)):
        return CutLayer(layer)
    cut = refine_cut(cut)
    warped_layer = align_layer(cut) if settings.solve_warps else None
    if warped_layer and (warped_cut := cut_layer(warped_layer, lower_layers, provider, settings.keep_moving_objects)):
        warped_cut = refine_cut(warped_cut)
        logger.debug("photo_index=%d defect=%d warped=%d", layer.photo_index, cut.total_defect, warped_cut.total_defect)
        if warped_cut.total_defect < MAX_WARPED_DEFECT_RATIO * cut.total_defect:
            cut = warped_cut
    return cut.create_layer()
