import pickle
from functools import cache

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from panoweave import PanoweaveError, UsageError
from panoweave import simulation as sim
from panoweave.geometry.camera import Camera
from panoweave.geometry.mesh import Mesh
from panoweave.output.writers.jpeg import encode_image
from panoweave.render.sources import SpilledRaster
from support.panoramas import LENS, get_scene, make_mosaic, make_panorama, render_captures


@cache
def get_ring_panorama():
    angles = sim.generate_ring_angles(9)
    captures = sim.simulate_captures(angles, LENS, angle_jitter=2, exposure_jitter=0.3, vignetting=0.2)
    return make_panorama(captures, crop="none")


def make_pixel_grid(size):
    return np.stack(np.meshgrid(np.arange(size[0]), np.arange(size[1])), -1).astype(float)


def test_region_render_equals_crop_of_full_render():
    panorama = get_ring_panorama()
    full_image, (width, height) = panorama.render(), panorama.size
    for left, top, right, bottom in [(0, 0, 40, height), (width - 70, 9, width, 200), (500, 100, 1030, 101)]:
        assert np.array_equal(panorama.render((left, top, right, bottom)), full_image[top:bottom, left:right])


def test_360_panorama_blends_across_wrap_boundary():
    half_width = get_ring_panorama().size[0] // 2
    rotated = np.roll(get_ring_panorama().render(yaw=180), half_width, axis=1).astype(int)
    difference = np.abs(rotated - get_ring_panorama().render())[60:-60]
    assert get_ring_panorama().canvas.wraps_horizontally
    assert np.hstack([difference[:, :20], difference[:, -20:]]).mean() < 0.5


def test_render_matches_equivalent_wide_angle_camera():
    captures = sim.simulate_captures(sim.generate_row_angles(3, 20, 0), LENS, exposure_jitter=0.25, vignetting=0.3)
    panorama = make_panorama(captures, projection="rectilinear")
    canvas = panorama.canvas
    principal_point_offset = tuple(np.array(canvas.center) - (np.array(canvas.size) - 1) / 2)
    wide_lens = replace(LENS, size=canvas.size, focal=canvas.focal, principal_point_offset=principal_point_offset)
    expected = sim.render_photo(get_scene(), sim.SimulatedCapture(Camera(wide_lens, np.eye(3))))
    image = panorama.render()
    ratio = cv2.blur(image.astype(np.float32), (21, 21)) / cv2.blur(expected.astype(np.float32), (21, 21))
    assert np.percentile(np.abs(ratio / np.median(ratio, (0, 1)) - 1), 98) < 0.025
    mean_gain = image.mean((0, 1)) / expected.mean((0, 1))
    assert mean_gain == pytest.approx(np.ones(3), abs=0.06)
    assert cv2.PSNR(image / mean_gain, expected.astype(float)) > 32


@pytest.mark.parametrize("blend", ["multiband", "two-band", "feather", "none"])
def test_blending_does_not_darken_border(blend):
    captures = sim.simulate_captures(sim.generate_row_angles(3), LENS, angle_jitter=6)
    panorama = make_panorama(captures, [np.full((300, 400, 3), 200, np.uint8)] * 3, crop="none", blend=blend)
    image, covered = panorama.render(), panorama.owners() >= 0
    assert not covered.all()
    assert set(np.unique(image[covered])) == {200}
    assert not image[~covered].any()


@pytest.mark.parametrize(
    ("blend", "transition_width", "max_gradient"),
    [("multiband", 108, 3), ("two-band", 98, 3), ("feather", 98, 3), ("none", 0, 30)],
)
def test_blend_mode_sets_width_of_intensity_transition(blend, transition_width, max_gradient):
    tiles = [np.full((600, 600), level, np.uint8) for level in (100, 130)]
    row = make_mosaic(tiles, [(0, 0), (300, 0)], exposure="off", blend=blend).render()[300].astype(int)
    assert (row[0], row[-1]) == (100, 130)
    assert np.abs(np.diff(row)).max() <= max_gradient
    assert np.count_nonzero((row > 100) & (row < 130)) == pytest.approx(transition_width, abs=4)


@pytest.mark.parametrize(
    ("blend", "min_width", "max_width"), [("multiband", 1, 6), ("two-band", 1, 6), ("feather", 40, 70)]
)
def test_blend_mode_sets_width_of_detail_transition(blend, min_width, max_width):
    """Opposite stripes cancel where they are mixed; only feathering mixes the finest band over a wide area."""
    stripes = np.tile(np.array([[110], [120]], np.uint8), (300, 600))
    image = make_mosaic([stripes, 230 - stripes], [(0, 0), (300, 0)], exposure="off", blend=blend).render()
    contrast = np.abs(image[300].astype(int) - image[301])
    assert min_width <= np.count_nonzero(contrast < 8) <= max_width


def test_covered_pixels_equal_their_labeled_source_photo():
    panorama = get_ring_panorama().changed(exposure="off", blend="none", interpolation="nearest")
    source_labels, image, points = panorama.owners(), panorama.render(), make_pixel_grid(panorama.size)
    margins = []
    for index, photo in enumerate(panorama.photos):
        coordinate_map = panorama.to_photo(index, points)
        margins.append(np.nan_to_num(LENS.compute_border_distance(coordinate_map), nan=-9))
        unambiguous = (source_labels == index) & (np.abs(coordinate_map - coordinate_map.round()).max(-1) < 0.4)
        x, y = coordinate_map[unambiguous].round().astype(int).T
        assert np.array_equal(image[unambiguous], photo.read_raster().pixels[y, x])
    max_margin = np.max(margins, 0)
    assert (source_labels[max_margin > 0.1] >= 0).all()
    assert (source_labels[max_margin < -0.1] == -1).all()


def test_render_matches_point_mapping_with_mesh_warp():
    offsets = np.random.default_rng(0).normal(0, 2, (7, 8, 2)) @ (1, 1j)
    capture = sim.SimulatedCapture(Camera(LENS, np.eye(3), Mesh(LENS.size, offsets)))
    ramp = np.dstack([make_pixel_grid(LENS.size), np.zeros((300, 400))]).astype(np.float32)
    panorama = make_panorama(
        [capture], [ramp], projection="stereographic", yaw=40, interpolation="linear", crop="inside"
    )
    coordinate_map = panorama.to_photo(0, make_pixel_grid(panorama.size))
    assert np.abs(panorama.render()[..., :2] - coordinate_map)[2:-2, 2:-2].max() < 0.07
    assert np.abs(panorama.to_canvas(0, coordinate_map) - make_pixel_grid(panorama.size)).max() < 1e-3


def test_downscaling_does_not_alias():
    stripes = np.tile(np.array([0, 255], np.uint8), (600, 300))
    downscaled = make_mosaic([stripes] * 2, [(0, 0), (300, 0)], scale=0.21).render()
    assert downscaled[2:-2, 2:-2].std() < 4


def test_render_preserves_16_bit_values():
    image = np.random.default_rng(0).integers(0, 65536, (200, 500), np.uint16)
    panorama = make_mosaic([image[:, :300], image[:, 200:]], [(0, 0), (200, 0)], exposure="off")
    assert np.array_equal(panorama.render(), image)


def test_render_is_independent_of_thread_count_and_memory_budget(monkeypatch):
    captures = sim.simulate_captures(sim.generate_row_angles(4), LENS, angle_jitter=2, exposure_jitter=0.3)
    images = render_captures(captures)
    expected = make_panorama(captures, images, jobs=1).render()
    monkeypatch.setattr("panoweave.runtime.context.CACHE_FRACTION", 0.004)  # about three photos
    panorama = make_panorama(captures[::-1], images[::-1], jobs=3, memory="256M")
    assert np.array_equal(panorama.render(), expected)
    assert panorama.cache.eviction_count > 0


def test_spilled_photos_render_identical_pixels(monkeypatch):
    expected, spill_reads = get_ring_panorama().render(), []
    monkeypatch.setattr("panoweave.render.scheduler.MAX_SOURCE_CACHE_FRACTION", 0)
    map_raster = SpilledRaster.map_raster
    monkeypatch.setattr(SpilledRaster, "map_raster", lambda self: spill_reads.append(self) or map_raster(self))
    assert np.array_equal(get_ring_panorama().render(), expected)
    assert spill_reads


def test_rig_renderer_matches_render_and_reuses_gains():
    captures = sim.simulate_captures(sim.generate_row_angles(3), LENS, exposure_jitter=0.3)
    frames = render_captures(captures)
    panorama = make_panorama(captures, frames)
    renderer = panorama.prepare()
    assert np.array_equal(renderer(frames), panorama.render())
    assert np.array_equal(pickle.loads(pickle.dumps(renderer))(frames), panorama.render())
    darkened = renderer([frames[0] // 2, frames[1], frames[2]])
    assert np.array_equal(darkened[:, -150:], panorama.render()[:, -150:])
    assert darkened[:, :100].mean() < 0.55 * panorama.render()[:, :100].mean()
    with pytest.raises(UsageError, match="3 photos, but 2 frames"):
        renderer(frames[:2])
    with pytest.raises(UsageError, match=r"shape \(10, 400, 3\)"):
        renderer([frame[:10] for frame in frames])


@pytest.mark.parametrize("options", [{}, {"scale": 0.4, "blend": "feather", "exposure": "off"}, {"depth": "16"}])
def test_backend_matches_default_backend_on_stills_and_rigs(backend, monkeypatch, options):
    captures = sim.simulate_captures(sim.generate_row_angles(3), LENS, angle_jitter=2, exposure_jitter=0.3)
    frames, gains = render_captures(captures), [0.8, 1.0, 0.9]
    panorama = make_panorama(captures, frames, crop="none", **options)
    expected, expected_with_gains = panorama.render(), panorama.prepare()(frames, gains)
    monkeypatch.setattr("panoweave.pipeline.rendering.create_backend", lambda name: backend)
    renderer, white_level = panorama.prepare(), np.iinfo(expected.dtype).max
    assert cv2.PSNR(panorama.render(), expected, white_level) > 58
    assert cv2.PSNR(renderer(frames, gains), expected_with_gains, white_level) > 50
    assert cv2.PSNR(renderer(frames), expected, white_level) > 50


def test_large_photos_render_the_same_pixels_in_any_region():
    """Photos of this size are planned in blocks of several tiles."""
    image = cv2.resize(np.random.default_rng(0).integers(0, 256, (40, 330), np.uint8), (3300, 601))
    panorama = make_mosaic([image[:, :2000], image[:, 1300:] // 2], [(0, 0), (1300.3, 0.4)], exposure="off")
    assert np.array_equal(panorama.render((1540, 520, 1900, 590)), panorama.render()[520:590, 1540:1900])


def test_rig_gains_equal_scaled_frames():
    frames = [np.full((300, 400, 3), 100, np.uint8)] * 3
    renderer = make_panorama(sim.simulate_captures(sim.generate_row_angles(3), LENS), frames, exposure="off").prepare()
    gains = np.array([[1.2, 1.0, 0.9], [1.0, 1.0, 1.0], [0.8, 0.8, 0.8]])
    expected = renderer([np.rint(frame * gain).astype(np.uint8) for frame, gain in zip(frames, gains, strict=True)])
    assert np.abs(renderer(frames, gains).astype(int) - expected).max() <= 1
    with pytest.raises(UsageError, match=r"its shape is \(2,\)"):
        renderer(frames, [1, 1])


def test_cuda_backend_without_gpu_is_a_usage_error(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch").cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match="backend=cuda requires an NVIDIA GPU"):
        get_ring_panorama().changed(backend="cuda")


def test_jpeg_of_odd_size_matches_render_in_sharpness_and_color(tmp_path):
    panorama = get_ring_panorama().changed(width=1531, quality=98)
    panorama.write(tmp_path / "out.jpg")
    reference_jpeg = np.frombuffer(encode_image(panorama.render(), 98), np.uint8)
    actual, expected = cv2.imread(str(tmp_path / "out.jpg")), cv2.imdecode(reference_jpeg, cv2.IMREAD_COLOR)
    assert cv2.PSNR(actual, expected) > 40
    assert actual.mean((0, 1)) == pytest.approx(expected.mean((0, 1)), abs=0.3)
    assert cv2.Laplacian(actual, cv2.CV_32F).std() == pytest.approx(cv2.Laplacian(expected, cv2.CV_32F).std(), rel=0.02)


def test_rig_renderer_rejects_plans_exceeding_memory_budget():
    with pytest.raises(PanoweaveError, match="exceeds memory=256M"):
        get_ring_panorama().changed(scale=8, memory="256M").prepare()


def test_render_rejects_output_exceeding_memory_budget():
    with pytest.raises(PanoweaveError, match="use `write`"):
        get_ring_panorama().render(scale=16, memory="256M")
