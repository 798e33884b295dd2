"""Source labels: the index of the photo that supplies each pixel."""

from collections.abc import Iterator, Sequence

import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array
from panoweave.imaging.tiles import list_tile_boxes
from panoweave.render.backends.base import TilePlan, composite_regions
from panoweave.render.backends.opencv import blend_overlap
from panoweave.render.block_layout import ScaledLayer
from panoweave.render.footprints import find_tile_layers, group_tile_boxes
from panoweave.render.plan import RenderPlan, RenderSettings
from panoweave.render.tile_plan import plan_block
from panoweave.runtime.executor import Executor, remote_task


def render_source_labels(plan: RenderPlan, executor: Executor) -> Array:
    """Return the index of the photo with the largest weight at each canvas pixel, or −1 if it is uncovered."""
    labels = np.empty(plan.canvas.size[::-1], np.int16 if max(plan.composition.native_focals) < 2**15 else np.int32)
    for box, tile_labels in render_label_tiles(plan, executor):
        labels[box.slices] = tile_labels
    return labels


def render_label_tiles(plan: RenderPlan, executor: Executor) -> Iterator[tuple[Box, Array]]:
    """Yield the box and the source labels of each tile."""
    blocks = group_tile_boxes(plan, list_tile_boxes(plan.canvas.size))
    block_layers = find_tile_layers(plan, list(blocks))
    tasks = [(plan.settings, layers, *block) for layers, block in zip(block_layers, blocks.items(), strict=True)]
    for boxes, block_labels in zip(blocks.values(), executor.stream_tasks(_render_block_labels, tasks), strict=True):
        yield from zip(boxes, block_labels, strict=True)


def find_seam_pixels(labels: Array) -> Array:
    """Return a mask of the pixels adjacent to another source label. `labels` has an extra one-pixel border."""
    center = labels[1:-1, 1:-1]
    neighbors = labels[:-2, 1:-1], labels[2:, 1:-1], labels[1:-1, :-2], labels[1:-1, 2:]
    return np.asarray(np.any([(neighbor != center) & (neighbor >= 0) for neighbor in neighbors], 0) & (center >= 0))


@remote_task
def _render_block_labels(
    settings: RenderSettings, scaled_layers: Sequence[ScaledLayer], block_box: Box, tile_boxes: Sequence[Box]
) -> list[Array]:
    return list(map(_render_tile_labels, plan_block(settings, scaled_layers, block_box, tile_boxes).tile_plans))


def _render_tile_labels(plan: TilePlan) -> Array:
    labels = np.full(plan.box.size[::-1], -1, np.int32)
    composite_regions(
        plan,
        labels,
        lambda index, out: out.fill(plan.regions[index].photo_index),
        lambda index, foreground, background: blend_overlap(
            foreground, background, plan.regions[index], hard_seams=True
        ),
    )
    return labels if plan.alpha is None else np.where(plan.alpha > 0, labels, -1)
