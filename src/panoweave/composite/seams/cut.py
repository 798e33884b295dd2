"""The cut of one layer against the composite of the layers below it."""

import math
from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.composite.layer import Layer
from panoweave.composite.seams.cost import MAX_INVISIBLE_ERROR, compute_defects, compute_seam_error, quantize_cost
from panoweave.composite.seams.images import INCLUDED_CENTRALITY, MAX_CENTRALITY, SeamImageProvider
from panoweave.composite.seams.moving_objects import MovingObject, detect_changes, seed_moving_objects
from panoweave.composite.seams.overlap import NO_SOURCE, CutLayer, LayerOverlap, ObjectInstance, composite_overlap
from panoweave.composite.seams.watershed import BACKGROUND, FOREGROUND, find_boundary, fuse_labels, segment_watershed
from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image
from panoweave.record import Record

MIN_SEED_MARGIN = 0.4  # centrality margin that fixes the label where photos agree
CENTRALITY_WEIGHT = 2  # error, in 8-bit levels, that equals the largest centrality margin
BORDER_DEFECT = 40
MIN_COVERED_DEFECT = 30  # a smaller defect of a lower seam does not attract this layer
TRACK_COST = 76  # plus a quarter of a pixel's own cost, this stays below the cost of a visible error
MIN_BRIGHT_LEVEL, MIN_CLIPPED_LEVEL = 150, 247  # in every channel
_AGREEMENT_KERNEL = np.ones((15, 15), np.uint8)


class SeamCut(Record, eq=False):
    """A labeling of `overlap`. The arrays cover `box`, which contains every seam."""

    overlap: LayerOverlap
    box: Box
    labels: Array  # 255 where the layer is shown, 0 where the composite below it is
    fixed_seeds: Array  # the labels that borders, masks and moving objects require
    error: Array  # see `compute_seam_error`
    detail_images: tuple[Image, Image]  # see `LayerOverlap.sample_detail`
    moving_objects: list[MovingObject]

    @cached_property
    def seam_mask(self) -> Array:
        """255 on the pixels on both sides of the seam."""
        return find_boundary(self.labels)

    @cached_property
    def seam_defects(self) -> Array:
        return np.asarray(compute_defects(self.error) & self.seam_mask)

    @property
    def total_defect(self) -> float:
        """The sum of the defects of this seam and of the lower seams that remain visible."""
        lower_defects = cv2.subtract(self.overlap.lower_defects[self.box.slices], self.labels)
        return cv2.sumElems(self.seam_defects)[0] + cv2.sumElems(lower_defects)[0]

    def find_seam_pixels(self, min_error: float) -> Array:
        """Return the boolean mask of the pixels of `seam_mask` whose error exceeds `min_error`."""
        return np.asarray((self.seam_mask > 0) & (self.error > min_error))

    def find_windows(self, mask: Array, radius: int) -> list[Box]:
        """Return boxes, relative to `box`, around the groups of pixels within `radius` of the boolean `mask`."""
        dilated_mask = cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8))
        contours, _ = cv2.findContours(dilated_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        return [Box(x, y, x + width, y + height) for x, y, width, height in map(cv2.boundingRect, contours)]

    def create_layer(self) -> CutLayer:
        """Return the layer of `overlap` with this cut as its seam mask."""
        foreground, slices = self.overlap.foreground, self.box.slices
        opacity = np.full(foreground.size[::-1], 255, np.uint8)
        opacity[slices] = cv2.max(cv2.GaussianBlur(self.labels, (3, 3), 0), ~self.overlap.background_mask[slices])
        defects = np.zeros_like(opacity)
        defects[slices] = self.seam_defects
        # Where the layer barely reaches a lower one, its border is a seam that leaves no room for blending.
        overlap = self.overlap
        abutting_mask = (overlap.foreground_mask | overlap.background_mask) == 0
        defects[abutting_mask & (overlap.source_indices != NO_SOURCE) & (foreground.pixels[..., 3] > 0)] = BORDER_DEFECT
        layer = replace(self.overlap.layer, seam_mask=foreground.replace_pixels(opacity))
        instances = tuple(filter(None, map(self._create_instance, self.moving_objects)))
        return CutLayer(layer, defects if cv2.hasNonZero(defects) else None, instances)

    def _create_instance(self, moving_object: MovingObject) -> ObjectInstance | None:
        overlap, (_, mask, core_mask, label) = self.overlap, moving_object
        box = moving_object.box.add_offset(*self.box[:2])
        if label == FOREGROUND:
            owner, image, valid_mask = overlap.layer, overlap.foreground.pixels, overlap.foreground_mask
        else:
            source_indices = np.unique(overlap.source_indices[box.slices][core_mask > 0]).tolist()
            if len(source_indices) != 1 or source_indices == [NO_SOURCE]:
                return None
            owner, image = overlap.lower_layers[source_indices[0]], overlap.background
            valid_mask = overlap.background_mask
        polygon = cv2.convexHull(np.argwhere(mask)[:, ::-1].astype(np.int32)).reshape(-1, 2)
        outline_mask = cv2.polylines(np.zeros_like(mask), [polygon], isClosed=True, color=(255,))
        has_clean_outline = self.error[moving_object.box.slices][outline_mask > 0].max() < MAX_INVISIBLE_ERROR
        *color, centrality = cv2.mean(image[box.slices], core_mask)
        return ObjectInstance(
            owner.photo_index,
            outline=overlap.layer.camera.unproject_points(overlap.foreground.to_photo(polygon + box[:2])),
            area=cv2.countNonZero(core_mask) / overlap.foreground.scale**2,
            color=tuple(color),
            centrality=centrality,
            is_restorable=bool(has_clean_outline and valid_mask[box.slices][mask > 0].all()),
        )


def cut_layer(
    layer: Layer, lower_layers: Sequence[CutLayer], provider: SeamImageProvider, keep_moving_objects: bool
) -> SeamCut | None:
    """Return the cut with the least visible seams, including those of lower layers that `layer` can cover.

    Return None if `layer` overlaps none of `lower_layers`.
    """
    if not lower_layers or not (overlap := composite_overlap(layer, lower_layers, provider)).background_mask.any():
        return None
    box = Box.from_mask(overlap.background_mask).add_margin(3).intersect_box(Box.from_size(overlap.foreground.size))
    foreground, background = overlap.foreground.pixels[box.slices], overlap.background[box.slices]
    foreground_centrality, background_centrality = cv2.extractChannel(foreground, 3), cv2.extractChannel(background, 3)
    centrality_margin = cv2.divide(
        cv2.subtract(foreground_centrality, background_centrality, dtype=cv2.CV_32F),
        cv2.add(foreground_centrality, background_centrality, dtype=cv2.CV_32F) + 1,
    )
    detail_images = overlap.sample_detail(box, overlap.detail_factor)
    error = compute_seam_error(overlap, box, detail_images)
    diagonal = math.hypot(*overlap.foreground.size)
    moving_objects, track_mask = detect_changes(foreground, background, overlap.shared_mask[box.slices], diagonal)
    cost = quantize_cost(error + CENTRALITY_WEIGHT * np.abs(centrality_margin))
    cost = cv2.max(cost, cv2.add(cost // 4, TRACK_COST) & track_mask)

    fixed_seeds = np.zeros_like(cost)
    valid_masks = {FOREGROUND: overlap.foreground_mask[box.slices], BACKGROUND: overlap.background_mask[box.slices]}
    seed_moving_objects(fixed_seeds, moving_objects, valid_masks, keep_moving_objects)
    fixed_seeds[(valid_masks[FOREGROUND] == 0) | (background_centrality > MAX_CENTRALITY)] = BACKGROUND
    fixed_seeds[(foreground_centrality == INCLUDED_CENTRALITY) | (valid_masks[BACKGROUND] == 0)] = FOREGROUND

    seeds, free_mask = fixed_seeds.copy(), fixed_seeds == 0
    agreement_mask = free_mask & (
        cv2.dilate(cv2.convertScaleAbs(error) | track_mask, _AGREEMENT_KERNEL) < MAX_INVISIBLE_ERROR
    )
    seeds[agreement_mask & (centrality_margin > MIN_SEED_MARGIN)] = FOREGROUND
    seeds[agreement_mask & (centrality_margin < -MIN_SEED_MARGIN)] = BACKGROUND
    foreground_level, background_level = _compute_min_channel(foreground), _compute_min_channel(background)
    seeds[free_mask & _find_lost_highlights(foreground_level, background_level)] = BACKGROUND
    seeds[free_mask & _find_lost_highlights(background_level, foreground_level)] = FOREGROUND
    labels = segment_watershed(cost, seeds)

    lower_defects = overlap.lower_defects[box.slices]
    defect_mask = free_mask & (lower_defects > MIN_COVERED_DEFECT)
    if (defect_mask & (labels == 0)).any():
        covering_labels = segment_watershed(cost, np.where(defect_mask, FOREGROUND, fixed_seeds))
        labels = fuse_labels(labels, covering_labels, compute_defects(error), lower_defects)
    return SeamCut(overlap, box, labels, fixed_seeds, error, detail_images, moving_objects)


def _compute_min_channel(image: Image) -> Array:
    red, green, blue, _ = cv2.split(image)
    return cv2.min(cv2.min(red, green), blue)


def _find_lost_highlights(level: Array, other_level: Array) -> Array:
    """Return the regions that are clipped in `level` and bright but not clipped in `other_level`.

    A dark region is an object in front of the highlight, and a narrow one results from misalignment.
    """
    lost_mask = (level >= MIN_CLIPPED_LEVEL) & (other_level >= MIN_BRIGHT_LEVEL) & (other_level < MIN_CLIPPED_LEVEL)
    return cv2.erode(lost_mask.view(np.uint8), _AGREEMENT_KERNEL[:9, :9]).view(bool)
