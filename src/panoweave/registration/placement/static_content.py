"""Registration of photos with frame-fixed content, which is masked for matching and never cut by a seam."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.alignment.overlap import sample_grid_points
from panoweave.geometry.types import Points
from panoweave.inputs.masks import MaskPolygon, PolygonKind, add_mask_polygons
from panoweave.inputs.preview import MAX_PREVIEW_PIXEL_COUNT, compute_pyramid_scale
from panoweave.inputs.static_mask import StaticContent, detect_static_content
from panoweave.model.alignment import Alignment
from panoweave.model.photo import Photo, argsort_by_capture_time
from panoweave.numerics.graph import build_adjacency
from panoweave.registration.stages import RegistrationResult
from panoweave.registration.validation import is_single_view
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName

logger = logging.getLogger(__name__)

MIN_PLACED_FRACTION = 0.6  # of the masked photos; with fewer in panoramas, the masks may have hidden the scene
MASK_GROWTH_PIXELS = 4  # in preview pixels; rasterization enlarges an excluded polygon by less


def register_without_static_content(
    photos: Sequence[Photo], register: Callable[[Sequence[Photo]], RegistrationResult], executor: Executor
) -> RegistrationResult:
    """Call `register` on `photos`, in the same order, with their frame-fixed content masked."""
    with executor.job.enter_stage(StageName.FEATURES):
        contents = _find_static_contents(photos, executor)
    if not contents:
        return register(photos)
    originals = {_mask_photo(photo, contents.get(photo)): photo for photo in photos}
    result = register(list(originals))
    placed_count = sum(
        originals[photo] in contents
        for alignment in result.alignments
        if not is_single_view(alignment.cameras)
        for photo in alignment.photos
    )
    logger.debug("masked_count=%d placed_count=%d", len(contents), placed_count)
    if placed_count < MIN_PLACED_FRACTION * len(contents):
        unmasked_result = register(photos)
        if sum(photo in contents for item in unmasked_result.alignments for photo in item.photos) > placed_count:
            return unmasked_result
    return replace(
        result,
        alignments=[_mask_for_output(alignment, originals, contents) for alignment in result.alignments],
        exclusions={originals[photo]: exclusion for photo, exclusion in result.exclusions.items()},
    )


def _find_static_contents(photos: Sequence[Photo], executor: Executor) -> dict[Photo, StaticContent]:
    """Return the frame-fixed content of each photo that has any. Photos with a user's mask are left to that mask."""
    groups: dict[object, dict[str, list[Photo]]] = defaultdict(lambda: defaultdict(list))
    for photo in photos:
        if not photo.masks:
            groups[photo.size, photo.capture.camera_id][photo.fingerprint].append(photo)
    contents: dict[Photo, StaticContent] = {}
    for copies_by_fingerprint in groups.values():
        distinct_photos = [copies[0] for copies in copies_by_fingerprint.values()]
        ordered_photos = [distinct_photos[rank] for rank in argsort_by_capture_time(distinct_photos)]
        if len(ordered_photos) > 1 and (content := detect_static_content(ordered_photos, executor)):
            contents |= {photo: content for copies in copies_by_fingerprint.values() for photo in copies}
    return contents


def _mask_photo(photo: Photo, content: StaticContent | None) -> Photo:
    outlines = content.outlines if content else []
    return add_mask_polygons(photo, [MaskPolygon.from_array("drop", outline) for outline in outlines])


def _mask_for_output(
    alignment: Alignment, originals: Mapping[Photo, Photo], contents: Mapping[Photo, StaticContent]
) -> Alignment:
    """Return `alignment` with each overlay either excluded or included as a whole. A background stays excluded."""
    photo_contents = [contents.get(originals[photo]) for photo in alignment.photos]
    adjacency = build_adjacency(alignment.tie_points)

    def select_kind(index: int, outline: Points) -> PolygonKind | None:
        camera = alignment.cameras[index]
        grid = sample_grid_points(camera, 24)
        inner_points = [point for point in grid if cv2.pointPolygonTest(outline.astype(np.float32), point, False) > 0]
        rays = camera.unproject_points(np.vstack([outline, *inner_points]).clip(1, np.array(camera.lens.size) - 2))
        is_covered, has_conflict = np.zeros(len(rays), bool), False
        for other_index in adjacency[index]:
            points = (other := alignment.cameras[other_index]).project_rays(rays)
            is_visible, content = other.lens.compute_border_distance(points) > 0, photo_contents[other_index]
            is_static = is_visible & (content.mask.sample_points(points[None])[0] > 0 if content else False)
            is_covered |= is_visible & ~is_static
            has_conflict |= bool(is_static.any())
        if is_covered.all():
            return "drop"
        if not has_conflict:
            return "keep"
        # Copies overlap each other: a data bar along a row of tiles, or a tripod, whose removal would leave a hole.
        return "drop" if alignment.is_planar else None

    polygons: dict[int, list[MaskPolygon]] = defaultdict(list)
    for index, content in enumerate(photo_contents):
        for outline in content.outlines if content and not content.is_background else ():
            if kind := select_kind(index, outline):
                polygons[index].append(MaskPolygon.from_array(kind, outline))
            # Seams avoid the border of a photo, so an overlay that touches it must also be cut out of the neighbors.
            for other_index in adjacency[index] if kind == "keep" else ():
                if (points := _transfer_outline(outline, alignment, index, other_index)) is not None:
                    polygons[other_index].append(MaskPolygon.from_array("drop", points))
    photos = [
        add_mask_polygons(photo if content and content.is_background else originals[photo], polygons[index])
        for index, (photo, content) in enumerate(zip(alignment.photos, photo_contents, strict=True))
    ]
    return replace(alignment, photos=photos)


def _transfer_outline(outline: Points, alignment: Alignment, index: int, other_index: int) -> Points | None:
    """Return `outline`, of photo `index`, in photo `other_index`; None if that photo does not see it."""
    camera, other = alignment.cameras[index], alignment.cameras[other_index]
    inset = MASK_GROWTH_PIXELS / compute_pyramid_scale(camera.lens.size, MAX_PREVIEW_PIXEL_COUNT)
    points = other.project_rays(camera.unproject_points(outline.clip(inset, np.array(camera.lens.size) - 1 - inset)))
    return points if np.isfinite(points).all() and (other.lens.compute_border_distance(points) > 0).any() else None
