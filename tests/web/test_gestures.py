"""Tests of the conversion of drags and brush strokes."""

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from panoweave.geometry.canvas import Canvas
from panoweave.inputs.decoders.registry import open_array
from panoweave.web.editing.gestures import apply_brush_stroke, rotate_view_by_drag, straighten_view


@pytest.mark.parametrize("is_roll", [False, True])
def test_drag_maps_start_point_to_end_point(is_roll):
    canvas = Canvas("fisheye" if is_roll else "equirectangular", 200.0, (600.0, 300.0), (1200, 600), (20.0, 5.0, -3.0))
    start, end = ((700.0, 300.0), (680.0, 360.0)) if is_roll else ((900.0, 280.0), (850.0, 330.0))
    start_ray = canvas.unproject_pixels(*np.array(start))
    assert rotate_view_by_drag(canvas, start, end, is_roll).project_rays(start_ray) == pytest.approx(end, abs=1)


@pytest.mark.parametrize("projection", ["rectilinear", "cylindrical"])
def test_drag_at_end_of_narrow_panorama_rolls_about_center(projection):
    canvas = Canvas(projection, 2000.0, (600.0, 300.0), (1200, 600))
    rays = canvas.unproject_pixels(np.array([1100.0, 600]), np.array([340.0, 300]))
    dragged_point, center = rotate_view_by_drag(canvas, (1100, 340), (1100, 300), False).project_rays(rays)
    assert dragged_point == pytest.approx((1100, 300), abs=0.5) and center == pytest.approx((600, 300), abs=2)


@pytest.mark.parametrize(
    ("start", "end", "axis"), [((500, 280), (720, 300), 1), ((880, 290), (950, 300), 1), ((640, 200), (650, 380), 0)]
)
def test_straightened_line_is_horizontal_or_vertical(start, end, axis):
    canvas = Canvas("equirectangular", 200.0, (600.0, 300.0), (1200, 600), (20.0, 5.0, -3.0))
    points = straighten_view(canvas, start, end).project_rays(canvas.unproject_pixels(*np.array([start, end]).T))
    assert points[0, axis] == pytest.approx(points[1, axis], abs=0.1)
    assert points == pytest.approx(np.array([start, end]), abs=25)


def test_mask_strokes_overwrite_in_order_and_preserve_holes():
    photo, expected = open_array(np.zeros((300, 400, 3), np.uint8), 0), np.full((300, 400, 3), 255, np.uint8)
    closed_polyline = np.array([[50, 50], [350, 50], [350, 250], [50, 250], [50, 50]])
    for mode, color, polyline in [
        ("drop", (0, 0, 0), closed_polyline),
        ("keep", (0, 255, 0), np.array([[200, 0], [200, 299]])),
        ("erase", (255, 255, 255), np.array([[50, 150], [50, 150]])),
    ]:
        radius = 5 if mode == "erase" else 15
        photo = replace(photo, masks=apply_brush_stroke(photo, mode, polyline.astype(float), radius))
        cv2.polylines(expected, [polyline.astype(np.int32)], False, color, 2 * radius)
    assert np.array_equal(photo.masks[0].decode_raster(1.0).pixels, expected)
