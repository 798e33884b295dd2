import itertools

import numpy as np
import pytest

from panoweave import PanoweaveError
from panoweave import simulation as sim
from panoweave.composite.canvas.crop import find_largest_rectangle
from panoweave.geometry.projection import PROJECTIONS
from support.panoramas import LENS, make_mosaic, make_panorama

WIDE_LENS = sim.create_pinhole_lens((200, 150), 80)


def make_gray_panorama(directions, lens=LENS, jitter=1.5, **options):
    captures = sim.simulate_captures(directions, lens, angle_jitter=jitter)
    return make_panorama(captures, [np.full(lens.size[::-1], 99, np.uint8)] * len(captures), **options)


@pytest.mark.parametrize(
    ("directions", "projection"),
    [
        (sim.generate_row_angles(2, 20), "rectilinear"),
        (sim.generate_row_angles(5), "cylindrical"),
        (sim.generate_row_angles(5, pitch=30), "mercator"),
        (sim.generate_column_angles(5), "transverse-mercator"),
        (sim.generate_ring_angles(9), "equirectangular"),
        ([(-5, -80), (5, -70)], "rectilinear"),
    ],
)
def test_auto_projection_minimizes_distortion(directions, projection):
    assert make_gray_panorama(directions).projection == projection


@pytest.mark.parametrize("projection", PROJECTIONS)
def test_every_projection_contains_all_photos_at_full_resolution(projection):
    panorama = make_gray_panorama(sim.generate_row_angles(3, pitch=0), jitter=0, projection=projection, crop="none")
    canvas_points = np.concatenate(
        [panorama.to_canvas(index, LENS.sample_grid(9).reshape(-1, 2)) for index in range(3)]
    )
    assert canvas_points.min(0) == pytest.approx((0, 0), abs=2)
    assert canvas_points.max(0) == pytest.approx(np.array(panorama.size) - 1, abs=2)
    center, right_neighbor = panorama.to_canvas(1, LENS.principal_point + np.eye(2, 2, -1))
    assert right_neighbor - center == pytest.approx((1, 0), abs=0.01)
    assert (panorama.render() == 99).mean() > 0.6


def test_full_sphere_has_2_to_1_aspect_ratio_and_covered_poles():
    panorama = make_gray_panorama(sim.generate_sphere_angles(), WIDE_LENS)
    assert panorama.size[0] == 2 * panorama.size[1]
    assert (panorama.render() == 99).all()
    assert (panorama.render(width=100) == 99).all()
    stereographic = panorama.changed(projection="stereographic", width=300)
    assert stereographic.canvas.view[1] == -90
    assert (stereographic.render() == 99).all()


def test_cropped_360_panorama_wraps_horizontally():
    panorama = make_gray_panorama(sim.generate_ring_angles(9))
    assert panorama.canvas.wraps_horizontally
    assert panorama.changed(width=777).canvas.wraps_horizontally
    assert (panorama.render() == 99).all()


def test_inside_crop_is_fully_covered_and_near_maximal():
    uncropped = make_gray_panorama(sim.generate_row_angles(4), jitter=4, crop="none")
    cropped_image = uncropped.changed(crop="inside").render()
    assert (cropped_image == 99).all()
    assert cropped_image.size > 0.97 * find_largest_rectangle(uncropped.render() > 0).area


def test_auto_crop_skips_irregular_coverage_and_planar_mosaics():
    l_shaped = make_gray_panorama([(-80, -15), (-40, -15), (0, -15), (0, 15), (0, 45)])
    assert l_shaped.size == l_shaped.changed(crop="none").size != l_shaped.changed(crop="inside").size
    assert make_mosaic([np.ones((100, 100), np.uint8)] * 2, [(0, 0), (60, 5)]).size == (160, 105)


def test_largest_rectangle_matches_brute_force():
    rng = np.random.default_rng(0)
    for _ in range(30):
        mask = rng.random((7, 8)) < 0.8
        spans = itertools.product(itertools.combinations(range(8), 2), itertools.combinations(range(9), 2))
        max_area = max(
            (bottom - top) * (right - left)
            for (top, bottom), (left, right) in spans
            if mask[top:bottom, left:right].all()
        )
        box = find_largest_rectangle(mask)
        assert box.area == max_area
        assert mask[box.slices].all()


def test_width_option_sets_output_width():
    assert make_gray_panorama(sim.generate_row_angles(4), width=333).render().shape[1] == 333


def test_yaw_pitch_and_roll_rotate_view():
    def compute_center_offset(**view_angles):
        panorama = make_gray_panorama([(0, 0), (20, 0)], jitter=0, crop="none", **view_angles)
        return panorama.to_canvas(1, [LENS.principal_point])[0] - panorama.canvas.center

    assert compute_center_offset(yaw=20) == pytest.approx((0, 0), abs=1e-6)
    assert compute_center_offset(yaw=20, pitch=10)[1] > 50
    assert compute_center_offset(roll=90)[0] == pytest.approx(0, abs=1e-6)


def test_empty_view_raises_error():
    with pytest.raises(PanoweaveError, match="No photo is visible"):
        make_gray_panorama(sim.generate_row_angles(2), projection="rectilinear", yaw=180).render()


@pytest.mark.parametrize("view_angles", [{"yaw": 90}, {"pitch": -80}, {"yaw": 180}])
def test_edge_on_planar_mosaic_raises_error(view_angles):
    mosaic = make_mosaic([np.zeros((300, 400), np.uint8)] * 2, [(0, 0), (300, 0)])
    assert mosaic.changed(yaw=10, roll=90).size[1] > 600
    with pytest.raises(PanoweaveError, match="edge-on"):
        mosaic.changed(**view_angles).get_full_canvas()
