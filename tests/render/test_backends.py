"""The conformance suite of `RenderBackend`. Expected pixels are computed with NumPy, independently of any backend."""

import pickle

import cv2
import numpy as np
import pytest

from panoweave.geometry.box import Box
from panoweave.imaging.grid import compute_node_points
from panoweave.imaging.raster import Raster
from panoweave.render.backends.base import PlaneFormat, RegionOverlap, TilePlan, WarpRegion

TILE_BOX = Box(64, 32, 128, 80)
SOURCE_WIDTH, SOURCE_HEIGHT = 160, 100
NODE_SPACING = 8
DTYPES = [np.uint8, np.uint16, np.float32]
INTERPOLATION_MODES = ["nearest", "linear", "cubic"]
TILE_Y, TILE_X = np.mgrid[TILE_BOX.slices]


def create_noise(dtype=np.uint8, channel_count=1, seed=0):
    shape = (SOURCE_HEIGHT, SOURCE_WIDTH, 3) if channel_count == 3 else (SOURCE_HEIGHT, SOURCE_WIDTH)
    return np.random.default_rng(seed).uniform(0, 65535 if dtype == np.uint16 else 255, shape).astype(dtype)


def create_constant(value, dtype=np.uint8):
    return np.full((SOURCE_HEIGHT, SOURCE_WIDTH), value, dtype)


def create_region(photo_index=0, box=TILE_BOX, offset=(0, 0), overlap=None):
    """Return a region whose photo coordinates are its canvas coordinates plus `offset`."""
    return WarpRegion(photo_index, box, compute_node_points(box, NODE_SPACING) + offset, NODE_SPACING, overlap)


def create_plan(pixels, regions, interpolation="cubic", **fields):
    """Return a plan of `TILE_BOX` in the format of `pixels`."""
    planes = (PlaneFormat(3 if pixels.ndim == 3 else 1, interpolation),)
    gain_boxes = {region.photo_index: TILE_BOX for region in regions}
    plan = TilePlan(TILE_BOX, regions, {}, gain_boxes, NODE_SPACING, None, pixels.dtype, planes, False)
    return plan._replace(**fields)


def composite_planes(backend, plan, *images, **raster_fields):
    sources = {index: backend.upload_source(Raster(image, **raster_fields)) for index, image in enumerate(images)}
    return backend.composite_tile(plan, sources)


def composite_tile(backend, plan, *images, **raster_fields):
    (pixels,) = composite_planes(backend, plan, *images, **raster_fields)
    return pixels


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    "offset", [(-20.25, 7.625), (-70.5, -35.125), (40.75, 30.5)], ids=["inside", "before", "beyond"]
)
def test_subpixel_translation_equals_the_general_map(backend, channel_count, offset):
    image, region = create_noise(np.uint16, channel_count), create_region(offset=offset)
    bent_nodes = region.map_nodes.copy()
    bent_nodes[-1, -1] += 1  # affects only the last cell
    tile, bent_tile = (
        composite_tile(backend, create_plan(image, [other]), image)
        for other in (region, region._replace(map_nodes=bent_nodes))
    )
    assert np.abs(tile.astype(int) - bent_tile)[:-NODE_SPACING].max() <= 2


@pytest.mark.parametrize("interpolation", INTERPOLATION_MODES)
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_integer_translation_preserves_values(backend, dtype, channel_count, interpolation):
    image = create_noise(dtype, channel_count)
    plan = create_plan(image, [create_region(offset=(-20, 7))], interpolation=interpolation)
    tile = composite_tile(backend, plan, image)
    assert tile.dtype == dtype
    assert np.abs(tile.astype(float) - image[TILE_BOX.add_offset(-20, 7).slices]).max() < 1e-9
    assert np.array_equal(image, create_noise(dtype, channel_count))


@pytest.mark.parametrize(
    ("interpolation", "kernel"),
    [("nearest", [0, 1, 0, 0]), ("linear", [0, 0.75, 0.25, 0]), ("cubic", np.array([-27, 225, 67, -9]) / 256)],
)
def test_quarter_pixel_translation_applies_interpolation_kernel(backend, interpolation, kernel):
    """The cubic kernel is that of Keys with a = −0.75."""
    image = create_noise(np.float32)
    plan = create_plan(image, [create_region(offset=(0.25, 0))], interpolation=interpolation)
    expected = sum(weight * image[TILE_Y, TILE_X + offset] for offset, weight in enumerate(kernel, -1))
    assert composite_tile(backend, plan, image) == pytest.approx(expected, abs=0.01)


def test_map_nodes_are_in_full_resolution_photo_pixels(backend):
    ramp = np.tile(np.arange(SOURCE_WIDTH, dtype=np.float32), (SOURCE_HEIGHT, 1))
    plan = create_plan(ramp, [create_region()], interpolation="linear")
    tile = composite_tile(backend, plan, ramp, scale=0.5, offset=(3.0, 0.0))
    assert tile == pytest.approx((TILE_X + 0.5) * 0.5 - 0.5 + 3, abs=0.01)


@pytest.mark.parametrize("interpolation", INTERPOLATION_MODES)
def test_source_border_is_replicated(backend, interpolation):
    image = create_noise()
    plan = create_plan(image, [create_region(offset=(-80, 40))], interpolation=interpolation)
    expected = image[np.minimum(TILE_Y + 40, SOURCE_HEIGHT - 1), np.maximum(TILE_X - 80, 0)]
    assert np.array_equal(composite_tile(backend, plan, image), expected)


def test_gains_are_interpolated_per_channel_and_saturated(backend):
    image, channel_gains = np.dstack([create_constant(200)] * 3), np.array([0.004, 0.01, 0.015])
    gain_nodes = (compute_node_points(TILE_BOX, NODE_SPACING)[..., :1] * channel_gains).astype(np.float32)
    regions = [create_region(box=box) for box in (TILE_BOX._replace(right=99), TILE_BOX._replace(left=99))]
    tile = composite_tile(backend, create_plan(image, regions, gain_nodes={0: gain_nodes}), image)
    assert np.abs(tile - np.minimum(200 * TILE_X[..., None] * channel_gains, 255)).max() < 0.51


@pytest.mark.parametrize("hard_seams", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_overlap_combines_regions_by_weight(backend, dtype, hard_seams):
    images = create_constant(40, dtype), create_constant(200, dtype)
    fraction = np.clip((TILE_X - 80) / 32, 0, 1).astype(np.float32)
    overlap_box = TILE_BOX._replace(left=80, right=112)
    weight = fraction[overlap_box.get_relative_slices(TILE_BOX)]
    overlap = RegionOverlap(overlap_box, 1e4 * (1 - weight), 1e4 * weight)
    regions = [
        create_region(0, TILE_BOX._replace(right=112)),
        create_region(1, TILE_BOX._replace(left=80), overlap=overlap),
    ]
    tile = composite_tile(backend, create_plan(images[0], regions, hard_seams=hard_seams), *images)
    assert tile == pytest.approx(40 + 160 * (fraction > 0.5 if hard_seams else fraction), abs=0.01)


@pytest.mark.parametrize("interpolation", INTERPOLATION_MODES)
def test_uncovered_pixels_are_zero_even_with_undefined_map_nodes(backend, interpolation):
    image, region, alpha = create_noise(), create_region(), np.where(TILE_X < 96, 255, 0).astype(np.uint8)
    region.map_nodes[:, -2:] = np.nan
    tile = composite_tile(backend, create_plan(image, [region], alpha=alpha, interpolation=interpolation), image)
    assert np.array_equal(tile, image[TILE_BOX.slices] & alpha)


def test_plan_without_regions_is_black(backend):
    plan = create_plan(create_noise(channel_count=3), [], alpha=np.zeros(TILE_X.shape, np.uint8))
    assert np.array_equal(composite_tile(backend, plan), np.zeros((*TILE_X.shape, 3)))


def test_luma_and_subsampled_color_equal_those_of_the_full_rgb_tile(backend):
    images = [cv2.GaussianBlur(create_noise(channel_count=3, seed=seed), (0, 0), 0.6) for seed in (1, 2)]
    overlap_box = TILE_BOX._replace(left=80, right=112)
    weight = np.tile(np.linspace(0, 1e4, 32, dtype=np.float32), (48, 1))
    regions = [
        create_region(0, TILE_BOX._replace(right=112), offset=(3, -5)),
        create_region(1, TILE_BOX._replace(left=80), overlap=RegionOverlap(overlap_box, 1e4 - weight, weight)),
    ]
    gain_nodes = np.ones_like(compute_node_points(TILE_BOX, NODE_SPACING)[..., :1], np.float32) * np.float32([1.1] * 3)
    alpha = np.where(TILE_Y < 70, 255, 0).astype(np.uint8)
    plan = create_plan(images[0], regions, gain_nodes={1: gain_nodes}, alpha=alpha)
    rgb = composite_tile(backend, plan, *images).astype(float)
    planes = PlaneFormat(1, "cubic"), PlaneFormat(3, "linear", subsampling=2)
    luma, color = composite_planes(backend, plan._replace(planes=planes), *images)
    assert luma == pytest.approx(rgb @ [0.299, 0.587, 0.114], abs=1.6)
    assert color == pytest.approx(rgb.reshape(24, 2, 32, 2, 3).mean((1, 3)), abs=2.5)


def test_luma_follows_the_saturation_of_a_single_channel(backend):
    image = np.dstack([create_constant(value) for value in (240, 100, 20)])
    gain_nodes = np.full((*compute_node_points(TILE_BOX, NODE_SPACING).shape[:2], 3), 1.5, np.float32)
    planes = PlaneFormat(1, "cubic"), PlaneFormat(3, "linear", subsampling=2)
    plan = create_plan(image, [create_region()], gain_nodes={0: gain_nodes}, planes=planes)
    luma, color = composite_planes(backend, plan, image)
    assert (color == (255, 150, 30)).all()
    assert luma == pytest.approx(np.full_like(luma, 168), abs=2)


def test_unpickled_backend_is_the_same_cache_key(backend):
    assert pickle.loads(pickle.dumps(backend)) in {backend}
