"""Data for the overlays and the tools: outlines, problem spots, coverage and the residuals of control points."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from panoweave.alignment.overlap import is_in_view
from panoweave.composite.layer import Layer
from panoweave.errors import PanoweaveError
from panoweave.geometry.box import Box
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import fit_rotation, normalize_rays
from panoweave.geometry.transforms import fit_planar_transform, transform_points
from panoweave.geometry.types import Array, Points, Rays, Size
from panoweave.imaging.raster import Raster, convert_pixels
from panoweave.inputs.masks import get_mask_polygons
from panoweave.inputs.preview import get_thumbnail
from panoweave.output.web_tiles.cubemap import FACE_ANGLES
from panoweave.quality.downsampler import TileDownsampler
from panoweave.quality.metrics import evaluate_quality
from panoweave.render.labels import render_source_labels
from panoweave.runtime.executor import Executor
from panoweave.web.editing.gestures import trace_polygons
from panoweave.web.editing.item import PanoramaItem
from panoweave.web.preview.tiles import compute_world_from_cube, get_face_canvas

MAX_SEAM_COUNT = 5
MIN_HOMOGRAPHY_POINT_COUNT = 6  # with fewer, a homography absorbs a wrong point
_LABEL_PIXEL_COUNT = 0.3e6
_COVERAGE_PIXEL_COUNT = 40_000


def compute_photo_outlines(item: PanoramaItem, face: str) -> list[dict[str, Any]]:
    """Return the border and center of each photo, in pixels of `face` or as unit rays for a cube face.

    A point that cannot be projected is NaN, which is encoded as JSON null.
    """
    canvas = get_face_canvas(item, face)

    def project_points(camera: Camera, points: Points) -> Any:
        rays = camera.unproject_points(points)
        if face in FACE_ANGLES:
            return normalize_rays(rays @ compute_world_from_cube(item)).round(4).tolist()
        return canvas.project_rays(rays).round(4).tolist()

    photo_outlines = []
    for photo_id, camera in zip(item.definition.photo_ids, item.panorama.alignment.cameras, strict=True):
        border = camera.lens.sample_border(25 if len(item.definition.photo_ids) < 300 else 3)
        photo_outlines.append(
            {
                "photo": photo_id,
                "border": project_points(camera, border),
                "center": project_points(camera, camera.lens.principal_point),
            }
        )
    return photo_outlines


def find_weak_pairs(item: PanoramaItem, executor: Executor) -> list[dict[str, Any]]:
    """Return the poorly aligned photo pairs with their metrics, worst first."""
    quality = evaluate_quality(item.panorama.alignment, TileDownsampler(item.plan), executor)
    return [
        {
            "photos": [item.definition.photo_ids[index] for index in pair],
            "medianError": quality.pairs[pair].median_reprojection_error,
            "similarity": quality.pairs[pair].overlap_ssim,
        }
        for pair in quality.weak_pairs
    ]


def list_spots(item: PanoramaItem, executor: Executor) -> list[dict[str, Any]]:
    """Return the verification warnings, then the worst point of each of the worst seams.

    Each has its position in the image (None if outside), its photos, and the photos that could supply it.
    """
    canvas, photo_ids = item.plan.canvas, item.definition.photo_ids
    spots: list[tuple[str, str, tuple[int, ...], Rays]] = [
        (warning.kind, warning.message, warning.photo_indices, np.array(warning.ray))
        for warning in item.panorama.alignment.warnings
    ]
    seams = sorted(_measure_seams(item, executor), key=lambda seam: -seam[0])[:MAX_SEAM_COUNT]
    spots += [("seam", f"the photos differ by {step:.0f} of 255 levels", pair, ray) for step, pair, ray in seams]
    descriptions = []
    for kind, message, photo_indices, ray in spots:
        position = canvas.project_rays(ray)
        is_visible = ((position >= 0) & (position < canvas.size)).all()
        sources = [layer for layer in item.plan.composition.layers if _compute_coverage(layer, ray[None, None]).any()]
        descriptions.append(
            {
                "kind": kind,
                "message": message,
                "photos": [photo_ids[index] for index in photo_indices],
                "position": position.round(1).tolist() if is_visible else None,
                "sources": [photo_ids[index] for index in sorted(layer.photo_index for layer in sources)],
            }
        )
    return descriptions


def find_source_photo_id(item: PanoramaItem, points: Points, executor: Executor) -> str:
    """Return the ID of the photo that supplies most of `points`, which are pixels of the image."""
    labels = Counter(
        int(render_source_labels(item.plan.with_canvas(item.plan.canvas.crop_to_box(box)), executor)[4, 4])
        for x, y in points[:: len(points) // 12 + 1].round().astype(int).tolist()
        for box in [Box(x, y, x + 1, y + 1).add_margin(4)]
    )
    del labels[-1]
    if not labels:
        raise PanoweaveError("No photo is shown there. Paint on the image.")
    return item.definition.photo_ids[labels.most_common(1)[0][0]]


def find_sole_coverage(item: PanoramaItem, photo_id: str | None) -> dict[str, Any]:
    """Return the polygons that only one photo covers, and whether a mask leaves a hole there.

    They are in pixels of the photo `photo_id`, or else of the image.
    """
    canvas, layers = item.plan.canvas, item.plan.composition.layers
    if photo_id and photo_id not in item.definition.photo_ids:
        raise PanoweaveError(f"Photo {photo_id} is not part of {item.definition.name}.")
    index = item.definition.photo_ids.index(photo_id) if photo_id else None
    size = canvas.size if index is None else item.panorama.photos[index].size
    scale = math.sqrt(_COVERAGE_PIXEL_COUNT / math.prod(size))
    grid = Raster(np.zeros([math.ceil(side * scale) for side in size[::-1]], np.int32), scale)
    points = grid.to_photo(np.moveaxis(np.indices(grid.pixels.shape)[::-1], 0, -1).astype(float))
    if index is None:
        rays = canvas.unproject_pixels(points[..., 0], points[..., 1])
    else:
        rays = item.panorama.alignment.cameras[index].unproject_points(points)
    photo_counts, is_in_frame = grid.pixels + (index is not None), np.zeros(grid.pixels.shape, bool)
    for layer in layers:
        if layer.photo_index != index and is_in_view(layer.camera, rays[::8, ::8]).any():
            photo_counts += _compute_coverage(layer, rays)
            if get_mask_polygons(layer.photo):
                is_in_frame |= layer.camera.lens.compute_border_distance(layer.camera.project_rays(rays)) > 1 / scale
    polygons = trace_polygons((photo_counts == 1).astype(np.uint8))
    return {
        "polygons": [grid.to_photo(vertices).round(1).tolist() for vertices in polygons],
        "hasHole": bool((is_in_frame & (photo_counts == 0)).any()),
    }


def convert_point(source: Canvas, target: Canvas, x: float, y: float) -> Any:
    """Return the pixel of `target` that shows the pixel (`x`, `y`) of `source`."""
    return target.project_rays(source.unproject_pixels(np.array(x), np.array(y))).tolist()


def compute_point_residuals(rows: Points, size_a: Size, size_b: Size) -> list[float]:
    """Return the residual in pixels of each (x_a, y_a, x_b, y_b) row, under the motion model that fits best."""
    points_a, points_b = rows[:, :2], rows[:, 2:]
    transferred = [transform_points(fit_planar_transform("similarity", points_a, points_b), points_a)]
    if len(rows) >= MIN_HOMOGRAPHY_POINT_COUNT:
        transferred.append(transform_points(fit_planar_transform("homography", points_a, points_b), points_a))
    for focal_ratio in np.geomspace(0.2, 6, 150).tolist():
        lens_a, lens_b = (Lens(size, focal_ratio * math.hypot(*size)) for size in (size_a, size_b))
        rays = lens_a.unproject_points(points_a)
        transferred.append(lens_b.project_rays(rays @ fit_rotation(rays, lens_b.unproject_points(points_b)).T))
    residuals = np.nan_to_num(np.linalg.norm(np.array(transferred) - points_b, axis=2), nan=math.hypot(*size_b))
    return list(residuals[(residuals**2).sum(1).argmin()].round(1).tolist())


def _compute_coverage(layer: Layer, rays: Rays) -> Array:
    """Return whether `layer` has a valid pixel at each of `rays`, shape (row_count, column_count, 3)."""
    return np.asarray(layer.compute_valid_mask(_map_to_photo(layer, rays)) > 0).reshape(rays.shape[:2])


def _map_to_photo(layer: Layer, rays: Rays) -> Array:
    return np.asarray(np.nan_to_num(layer.camera.project_rays(rays), nan=-1e6).clip(-1e6, 1e6), np.float32)


def _measure_seams(item: PanoramaItem, executor: Executor) -> Iterator[tuple[float, tuple[int, ...], Rays]]:
    """Yield the largest intensity difference along each seam, beyond its median, with its photos and its ray."""
    canvas = item.plan.canvas.limit_pixel_count(_LABEL_PIXEL_COUNT)
    labels = render_source_labels(item.plan.with_canvas(canvas), executor)
    neighbors = np.where(labels[1:, :-1] != labels[:-1, :-1], labels[1:, :-1], labels[:-1, 1:])
    pairs = np.sort(np.stack([labels[:-1, :-1], neighbors], -1))
    y, x = np.nonzero((pairs[..., 0] >= 0) & (pairs[..., 0] != pairs[..., 1]))
    pairs, rays = pairs[y, x], canvas.unproject_pixels(x, y)
    layers = {layer.photo_index: layer for layer in item.plan.composition.layers}
    for pair in np.unique(pairs, axis=0).tolist():
        seam_rays = rays[(pairs == pair).all(1)][None, :30_000]
        a, b = (_sample_intensities(item, layers[index], seam_rays) for index in pair)
        steps = cv2.blur(np.abs(a - b - np.median(a - b)), (5, 1))[0]
        yield float(steps.max()), tuple(pair), seam_rays[0, steps.argmax()]


def _sample_intensities(item: PanoramaItem, layer: Layer, rays: Rays) -> Array:
    pixels = item.plan.composition.pixel_format.to_display(
        get_thumbnail(layer.photo).sample_grid(_map_to_photo(layer, rays))
    )
    return np.asarray(convert_pixels(pixels, np.uint8, 3).mean(-1), np.float32)
