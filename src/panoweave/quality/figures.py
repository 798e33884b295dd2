"""The data of the report figures: a preview with seams and photo outlines, and the match graph."""

import base64

import cv2
import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array, Image, Pair, Points
from panoweave.imaging.raster import GAMMA, get_white_level
from panoweave.model.alignment import Alignment
from panoweave.output.writers.jpeg import encode_image
from panoweave.quality.metrics import QualityResult
from panoweave.record import Record
from panoweave.render.labels import find_seam_pixels, render_source_labels
from panoweave.render.plan import RenderPlan
from panoweave.render.scheduler import render_image
from panoweave.runtime.executor import Executor

MAX_FIGURE_WIDTH, MAX_FIGURE_HEIGHT = 1800, 1200
MAX_LABEL_COUNT = 150
_SEAM_COLOR = (60, 220, 255, 255)  # BGRA


class GraphNode(Record):
    """A photo: its center and outline, in figure pixels."""

    x: int
    y: int
    color: str
    outline_path_data: str


class GraphEdge(Record):
    """A photo pair with tie points."""

    pair: Pair
    tie_point_count: int
    is_weak: bool
    path_data: str
    stroke_width: float


class FigureData(Record):
    """The values that templates/figures.html draws for one panorama."""

    width: int
    height: int
    max_css_width: int
    preview_url: str
    seam_overlay_url: str
    node_radius: int
    label_font_size: int | None  # None if the nodes are too many to label
    nodes: list[GraphNode]  # indexed like the photos
    edges: list[GraphEdge]  # in drawing order: weak pairs last


def build_figure_data(plan: RenderPlan, alignment: Alignment, quality: QualityResult, executor: Executor) -> FigureData:
    scale = min(1, MAX_FIGURE_WIDTH / plan.canvas.size[0], MAX_FIGURE_HEIGHT / plan.canvas.size[1])
    canvas, cameras = plan.canvas.scale_resolution(scale), alignment.cameras
    preview_plan, (width, height) = plan.with_canvas(canvas), canvas.size
    has_labels = len(cameras) <= MAX_LABEL_COUNT
    radius = max(width, height) / (90 if len(cameras) <= 30 else 130 if has_labels else 400)
    optical_axes = np.array([camera.unproject_points(camera.lens.principal_point) for camera in cameras])
    centers = np.nan_to_num(canvas.project_rays(optical_axes))
    centers = np.clip(centers, radius, np.maximum(np.array(canvas.size) - radius, radius))
    nodes = [
        GraphNode(round(x), round(y), _get_photo_color(photo_index), _format_outline_path(cameras[photo_index], canvas))
        for photo_index, (x, y) in enumerate(centers.tolist())
    ]
    return FigureData(
        width=width,
        height=height,
        max_css_width=min(max(width, 600), 720 * width // height),
        preview_url=encode_data_url(render_image(preview_plan, executor)[0], plan.composition.pixel_format.white_level),
        seam_overlay_url=_encode_seam_overlay(render_source_labels(preview_plan, executor)),
        node_radius=round(radius),
        label_font_size=round(1.1 * radius) if has_labels else None,
        nodes=nodes,
        edges=_build_graph_edges(quality, centers, canvas),
    )


def encode_data_url(pixels: Image, white_level: float | None = None) -> str:
    """Return `pixels` as a JPEG data URL without metadata, mapping `white_level` to white."""
    normalized = np.clip(pixels / np.float32(white_level or get_white_level(pixels.dtype)), 0, 1)
    gamma_encoded = cv2.pow(normalized, 1 / GAMMA) if pixels.dtype.kind == "f" else normalized
    display_pixels = cv2.convertScaleAbs(gamma_encoded, alpha=255)
    return "data:image/jpeg;base64," + base64.b64encode(encode_image(display_pixels, 85)).decode()


def _encode_seam_overlay(source_labels: Array) -> str:
    overlay = np.zeros((*source_labels.shape, 4), np.uint8)
    overlay[find_seam_pixels(np.pad(source_labels, 1, "edge"))] = _SEAM_COLOR
    return "data:image/png;base64," + base64.b64encode(cv2.imencode(".png", overlay)[1].tobytes()).decode()


def _format_outline_path(camera: Camera, canvas: Canvas) -> str:
    """Return SVG path data, split where the photo border leaves the projection or crosses the wrap boundary."""
    points = canvas.project_rays(camera.unproject_points(camera.lens.sample_border(17)))
    connected = [False, *(np.abs(np.diff(points, axis=0)).max(1) < max(canvas.size) / 2)]
    vertices = zip(connected, points.tolist(), strict=True)
    return "".join(
        f"{'L' if is_connected else 'M'}{x:.0f} {y:.0f}" for is_connected, (x, y) in vertices if np.isfinite(x + y)
    )


def _build_graph_edges(quality: QualityResult, centers: Points, canvas: Canvas) -> list[GraphEdge]:
    width, edges, weak_pairs = canvas.size[0], [], set(quality.weak_pairs)
    for (a, b), metrics in sorted(quality.pairs.items(), key=lambda item: item[0] in weak_pairs):
        if not metrics.tie_point_count:
            continue
        (x, y), (other_x, other_y) = centers[a], centers[b]
        wrap_offset = width * round((other_x - x) / width) if canvas.wraps_horizontally else 0
        dx, dy = other_x - wrap_offset - x, other_y - y
        # Edges are curved so that those along a row of photos do not overlap.
        curve = f"q{dx / 2 + dy / 6:.0f} {dy / 2 - dx / 6:.0f} {dx:.0f} {dy:.0f}"
        path_data = "".join(f"M{x + x_offset:.0f} {y:.0f}{curve}" for x_offset in sorted({0, wrap_offset}))
        stroke_width = round(1 + min(metrics.tie_point_count, 400) ** 0.5 / 6, 1)
        edges.append(GraphEdge((a, b), metrics.tie_point_count, (a, b) in weak_pairs, path_data, stroke_width))
    return edges


def _get_photo_color(photo_index: int) -> str:
    return f"hsl({(200 + photo_index * 137) % 360} 85% 70%)"
