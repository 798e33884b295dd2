import json

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from panoweave import Panorama, PanoweaveError
from panoweave import simulation as sim
from panoweave.errors import UsageError
from panoweave.inputs.decoders.registry import open_array
from support.panoramas import LENS, make_mosaic, make_panorama

UNEVEN_ROW = [(-54, 2.5), (-18, -2), (18, 3), (54, -1)]


def make_uniform_panorama(directions, **options):
    captures = sim.simulate_captures(directions, LENS, angle_jitter=0.5)
    return make_panorama(captures, [np.full(LENS.size[::-1], 99, np.uint8)] * len(captures), **options)


def compute_retained_fraction(panorama):
    """Return the fraction of photo pixels that are within the output."""
    grid = LENS.sample_grid(81)[1::2, 1::2].reshape(-1, 2)
    points = np.concatenate([panorama.to_canvas(index, grid) for index in range(len(panorama.photos))])
    return ((points >= -0.5) & (points <= np.array(panorama.size) - 0.5)).all(1).mean()


@pytest.mark.parametrize("region", ["120,40,500,111", "120, 40, 500, 111", (120, 40, 500, 111)])
def test_crop_region_is_in_pixels_of_uncropped_image(region):
    uncropped = make_uniform_panorama(UNEVEN_ROW, crop="none")
    cropped = uncropped.changed(crop=region)
    assert cropped.size == (500, 111)
    assert uncropped.to_canvas(1, [[5, 5]])[0] - cropped.to_canvas(1, [[5, 5]])[0] == pytest.approx((120, 40))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": "0,0,5000,10"}, "not within the uncropped image"),
        ({"crop": "1,2,3"}, "X,Y,W,H"),
        ({"crop": "0,0,0,10"}, "X,Y,W,H"),
        ({"aspect": "3:0"}, "aspect cannot be"),
        ({"fov": 200, "projection": "rectilinear"}, "cannot show fov=200"),
        ({"boundary_warp": 2}, "boundary_warp cannot be"),
    ],
)
def test_invalid_framing_raises_usage_error(options, message):
    with pytest.raises(UsageError, match=message):
        make_uniform_panorama(UNEVEN_ROW, **options).get_full_canvas()


@pytest.mark.parametrize(("aspect", "ratio"), [("3:1", 3), ("2:3", 2 / 3), ("12", 12)])
def test_aspect_crop_is_covered_and_near_maximal(aspect, ratio):
    panorama = make_uniform_panorama(UNEVEN_ROW, crop="inside", aspect=aspect)
    width, height = panorama.size
    assert height == pytest.approx(width / ratio, abs=1)
    assert (panorama.render() == 99).all()
    larger_kernel = np.ones((round(1.03 * height), round(1.03 * width)), np.uint8)
    assert not cv2.erode(panorama.render(crop="none", aspect=None), larger_kernel, borderValue=0).any()


def test_aspect_without_crop_keeps_full_height():
    uncropped = make_uniform_panorama(UNEVEN_ROW, crop="none")
    assert uncropped.changed(aspect="2:1").size == (2 * uncropped.size[1], uncropped.size[1])


@pytest.mark.parametrize("projection", ["rectilinear", "cylindrical", "stereographic"])
def test_fov_sets_horizontal_angle_around_yaw(projection):
    panorama = make_uniform_panorama(sim.generate_ring_angles(9), fov=80, yaw=30, pitch=0, projection=projection)
    canvas = panorama.canvas
    rays = canvas.unproject_pixels(np.array([-0.5, canvas.size[0] - 0.5]), np.array(canvas.center[1]))
    assert np.degrees(np.arctan2(rays[:, 0], rays[:, 2])) == pytest.approx((-10, 70), abs=0.3)
    assert (panorama.render() == 99).all()


def test_fov_of_planar_mosaic_raises_error():
    with pytest.raises(UsageError, match="planar"):
        make_mosaic([np.ones((100, 100), np.uint8)] * 2, [(0, 0), (60, 5)], fov=30).get_full_canvas()


@pytest.mark.parametrize(
    "directions",
    [UNEVEN_ROW, [(0, -25), (3, 0), (-2, 25)], [(yaw, 2 * (-1) ** (yaw // 40)) for yaw in range(0, 360, 40)]],
)
def test_full_boundary_warp_retains_photos_and_is_invertible(directions):
    unwarped = make_uniform_panorama(directions, crop="inside")
    panorama = unwarped.changed(boundary_warp=1, crop="auto")
    assert compute_retained_fraction(panorama) > 0.97 > compute_retained_fraction(unwarped) + 0.04
    assert (panorama.render() == 99).all()
    assert panorama.canvas.wraps_horizontally == unwarped.canvas.wraps_horizontally
    points = LENS.sample_grid(15).reshape(-1, 2)
    assert panorama.to_photo(1, panorama.to_canvas(1, points)) == pytest.approx(points, abs=0.01)


def test_boundary_warp_of_360_panorama_is_continuous_at_wrap_boundary():
    canvas = make_uniform_panorama([(yaw, yaw % 7 - 3) for yaw in range(0, 360, 40)], boundary_warp=0.6).canvas
    rows = np.arange(canvas.size[1])
    left_rays, right_rays = (canvas.unproject_pixels(np.array(x), rows) for x in (-0.49, canvas.size[0] - 0.51))
    assert np.abs(left_rays - right_rays).max() * canvas.focal < 0.05


def test_boundary_warp_preserves_detected_lines():
    def measure_bend(is_drawn):
        images = [np.full((300, 400), 99, np.uint8) for _ in range(2)]
        images[0][50:70, 40:380] += 100 * is_drawn
        mosaic = make_mosaic(images, [(0, 0), (220, -30)], boundary_warp=0.8)
        x, y = mosaic.to_canvas(0, np.linspace((40, 50), (380, 50), 20)).T
        return np.abs(np.polyval(np.polyfit(x, y, 1), x) - y).max()

    assert measure_bend(True) < 0.5 * measure_bend(False)


def test_render_matches_warped_mapping():
    panorama = make_uniform_panorama(UNEVEN_ROW, boundary_warp=0.7, exposure="off", blend="none")
    ramp = np.dstack([*np.meshgrid(np.arange(400), np.arange(300)), np.zeros((300, 400))]).astype(np.float32)
    photos = [open_array(ramp + np.float32(index) * np.float32([0, 0, 1]), index) for index in range(4)]
    image = Panorama(replace(panorama.alignment, photos=photos), panorama.options, panorama.canvas).render()
    y, x = np.nonzero(np.abs(image[..., 2] - 1) < 1e-3)
    assert len(x) > 20_000
    assert np.percentile(np.abs(panorama.to_photo(1, np.column_stack([x, y])) - image[y, x, :2]), 99) < 0.2


def test_boundary_warp_combines_with_fill():
    panorama = make_uniform_panorama(UNEVEN_ROW, boundary_warp=0.5, width=300)
    empty_fractions = [(panorama.render(crop="none", boundary_warp=amount) == 0).mean() for amount in (0, 0.5)]
    assert empty_fractions[1] < 0.7 * empty_fractions[0]
    filled = panorama.changed(fill="fast")
    assert filled.canvas == panorama.changed(crop="none").canvas
    assert filled.render().min() > 90


def test_project_stores_boundary_warp(tmp_path):
    panorama = make_uniform_panorama(UNEVEN_ROW, boundary_warp=0.4, crop=(10, 20, 600, 200), aspect="2:1")
    panorama.save(tmp_path / "warped.json")
    loaded = Panorama.load(tmp_path / "warped.json")
    assert loaded.canvas.boundary_warp
    assert (loaded.canvas, loaded.options) == (panorama.canvas, panorama.options)
    assert any("boundary warp" in note for note in panorama.save(tmp_path / "warped.pto"))

    record = json.loads((tmp_path / "warped.json").read_text())
    record["canvas"]["boundary_warp"]["offsets"][0].pop()
    (tmp_path / "damaged.json").write_text(json.dumps(record))
    with pytest.raises(PanoweaveError, match="damaged"):
        Panorama.load(tmp_path / "damaged.json")


@pytest.mark.parametrize("amount", [0, 0.3])
def test_warped_image_is_not_tagged_as_photo_sphere(tmp_path, amount):
    make_uniform_panorama(UNEVEN_ROW, projection="equirectangular", boundary_warp=amount).write(tmp_path / "out.jpg")
    with Image.open(tmp_path / "out.jpg") as image:
        assert (b"GPano" in image.info.get("xmp", b"")) == (amount == 0)


def compute_longitude_spread(panorama):
    """Return the largest range of longitudes within an output column, in degrees."""
    x, y = (np.linspace(0, length - 1, 20) for length in panorama.size)
    rays = panorama.canvas.unproject_pixels(x[None], y[:, None])
    return np.degrees(np.ptp(np.arctan2(rays[..., 0], rays[..., 2]), axis=0).max())


def test_default_warp_retains_more_and_keeps_verticals_and_horizon():
    panorama = make_uniform_panorama(UNEVEN_ROW)
    assert compute_retained_fraction(panorama) > compute_retained_fraction(panorama.changed(crop="inside")) + 0.08
    assert (panorama.render() == 99).all()
    assert compute_longitude_spread(panorama) < 0.05
    longitudes = np.radians(np.linspace(-75, 75, 30))
    horizon = panorama.canvas.project_rays(np.column_stack([np.sin(longitudes), 0 * longitudes, np.cos(longitudes)]))
    assert np.ptp(horizon[:, 1]) < 0.005 * panorama.size[0]


@pytest.mark.parametrize(
    "options", [{"boundary_warp": 0}, {"projection": "cylindrical"}, {"crop": "inside"}, {"aspect": 4}]
)
def test_explicit_framing_disables_default_warp(options):
    assert make_uniform_panorama(UNEVEN_ROW, **options).canvas.boundary_warp is None


def test_reference_and_360_panoramas_are_not_warped_by_default():
    panorama = make_uniform_panorama(UNEVEN_ROW)
    assert Panorama(replace(panorama.alignment, reference_index=1), panorama.options).canvas.boundary_warp is None
    assert make_uniform_panorama([(yaw, yaw % 7 - 3) for yaw in range(0, 360, 40)]).canvas.boundary_warp is None


def test_default_crop_keeps_tower_that_largest_rectangle_cuts():
    captures = sim.simulate_captures([(-7, 0), (7, 0), (-7, 6)], LENS, angle_jitter=0)
    images = []
    for capture in captures:
        rays = capture.camera.unproject_points(np.dstack(np.meshgrid(np.arange(400.0), np.arange(300.0))))
        x, y = np.moveaxis(rays[..., :2] / rays[..., 2:], -1, 0)
        is_tower = (np.abs(x + 0.25) < 0.1) & (y > -0.47) & (y < -0.25)
        images.append(np.where(is_tower, 40 + 100 * (np.sin(90 * y) > 0), 200).astype(np.uint8))
    panorama, tower_top = make_panorama(captures, images, boundary_warp=0), np.array([-0.25, -0.47, 1])
    assert panorama.changed(crop="inside").canvas.project_rays(tower_top)[1] < 0
    assert panorama.canvas.project_rays(tower_top)[1] > 0


def test_diagonal_sweep_is_sheared_only_over_vertical_lines():
    captures = sim.simulate_captures([(-45, 18), (-15, 6), (15, -6), (45, -18)], LENS, angle_jitter=0)
    images = []
    for capture in captures:
        rays = capture.camera.unproject_points(np.dstack(np.meshgrid(np.arange(400.0), np.arange(300.0))))
        images.append((120 + 400 * np.sin(40 * np.arctan2(rays[..., 0], rays[..., 2]))).clip(40, 200).astype(np.uint8))
    panorama = make_panorama(captures, images)
    assert compute_retained_fraction(panorama) > 0.8
    assert panorama.render().min() > 0
    assert compute_longitude_spread(panorama) < 0.1
    assert make_panorama(captures, [np.full((300, 400), 99, np.uint8)] * 4).canvas.boundary_warp is None
