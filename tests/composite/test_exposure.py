import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import panoweave
from panoweave import simulation as sim
from panoweave.geometry.rotation import build_rotation
from support.fisheye import SIDE, render_circle
from support.panoramas import LENS, get_scene, make_mosaic, make_panorama, render_captures

BRACKETED_CAPTURES = [
    replace(capture, gain=(2.0**stops,) * 3)
    for capture in sim.simulate_captures(sim.generate_row_angles(2, 25), LENS)
    for stops in (-1, 1, 3)
]
BRACKETS = ((0, 1, 2), (3, 4, 5))


def compute_gain_nonuniformity(image, expected):
    ratio = cv2.blur(image.astype(np.float32), (15, 15)) / cv2.blur(expected.astype(np.float32), (15, 15))
    return np.percentile(np.abs(ratio / np.median(ratio, (0, 1)) - 1), 95)


def test_compensation_corrects_exposure_white_balance_and_vignetting():
    degraded = sim.simulate_captures(sim.generate_ring_angles(9), LENS, exposure_jitter=0.4, vignetting=0.35)
    clean = sim.simulate_captures(sim.generate_ring_angles(9), LENS)
    degraded, clean = (
        [replace(capture, gain=tuple(0.5 * np.array(capture.gain))) for capture in captures]  # leaves headroom
        for captures in (degraded, clean)
    )
    expected, panorama = make_panorama(clean, exposure="off").render(), make_panorama(degraded)
    assert compute_gain_nonuniformity(panorama.render(), expected) < 0.02
    assert compute_gain_nonuniformity(panorama.render(exposure="off"), expected) > 0.08


def test_compensation_does_not_clip_high_dynamic_range():
    captures = sim.simulate_captures(sim.generate_row_angles(6, 35), LENS)
    longitudes = [
        np.arctan2(*capture.camera.unproject_points(LENS.sample_grid(2))[..., ::2].T).T for capture in captures
    ]
    texture = np.random.default_rng(0).uniform(0.9, 1.1, (300, 400))
    # Radiance rises 8x across the panorama; auto exposure maps each photo to mid gray.
    exposed_images = [np.exp(0.6 * cv2.resize(corners - corners.mean(), LENS.size)) * texture for corners in longitudes]
    image = make_panorama(captures, [(140 * values).astype(np.uint8) for values in exposed_images]).render()
    assert 70 < image[:, :50].mean() < image[:, -50:].mean() < 240


def make_alternating_exposures(dtype=np.uint8):
    """Return a mosaic whose bright tiles clip the sky. The sky is in rows 0 to 120."""
    rng = np.random.default_rng(0)
    scene = cv2.GaussianBlur(rng.normal(0, 1, (300, 1600)), (0, 0), 8)
    scene = 0.3 + 0.02 * scene / scene.std()
    scene[:120] *= 2.6
    gains = [(1.5, 1.6, 1.7), (1, 1, 1)] * 2 + [(1.6, 1.5, 1.5)]
    offsets = [(300 * index, 0) for index in range(5)]
    tiles = [(scene[:, x : x + 400, None] * gain).clip(0, 1) for (x, _), gain in zip(offsets, gains, strict=True)]
    return make_mosaic([np.rint(tile * np.iinfo(dtype).max).astype(dtype) for tile in tiles], offsets)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_clipped_sky_stays_white_and_resolved_sky_does_not_clip(dtype):
    image = make_alternating_exposures(dtype).render() / (np.iinfo(dtype).max / 255)
    assert np.percentile(image[:110, 730:870], 1) > 243
    assert (image[:110, 430:570].min(2) < 250).mean() > 0.99
    assert image[:110, 430:570].std() > 8
    ground_profile = cv2.blur(image[220:].mean((0, 2))[None], (100, 1))
    assert ground_profile.max() / ground_profile.min() < 1.4  # the exposures differ by a factor of 1.6


def make_tile_row(scene, gains):
    """Return a mosaic of 400 px wide tiles of `scene`, in 8-bit levels, with 100 px overlaps and one gain each."""
    offsets = [(300 * index, 0) for index in range(len(gains))]
    tiles = [scene[:, x : x + 400] * gain for (x, _), gain in zip(offsets, gains, strict=True)]
    return make_mosaic([np.rint(tile).clip(0, 255).astype(np.uint8) for tile in tiles], offsets)


def make_landscape(width, sky_color, ground_color):
    """Return a scene of 300 rows, with the sky in rows 0 to 120."""
    scene = np.empty((300, width, 3))
    scene[:120], scene[120:] = sky_color, ground_color
    return scene


def test_overcast_sky_that_one_photo_clips_stays_uniform():
    image = make_tile_row(make_landscape(1600, 244, 100), [0.92, 0.96, 1.1, 0.92, 0.96]).render()
    sky_profile, ground_profile = image[:100].mean((0, 2)), image[160:].mean((0, 2))
    assert sky_profile.min() > 235
    assert sky_profile.max() / sky_profile.min() < 1.025
    assert ground_profile.max() / ground_profile.min() < 1.025
    assert abs(2.2 * np.log2(ground_profile.mean() / 100)) < 1 / 3


def test_sky_with_clipped_blue_channel_keeps_its_hue():
    image = make_tile_row(make_landscape(700, (170, 210, 280), 100), [1.18, 0.9]).render()
    _, green, blue = image[:90, :150].mean((0, 1))
    assert blue > 245 and blue / green > 1.15  # 1.03 in the photo


def test_recovered_highlights_do_not_take_tint_fitted_to_midtones():
    bright_tile, dark_tile = make_landscape(400, 255, (160, 120, 110)), make_landscape(400, 230, (80, 51, 55))
    tiles = [tile.astype(np.uint8) for tile in (bright_tile, dark_tile, bright_tile)]
    sky_color = make_mosaic(tiles, [(0, 0), (260, 0), (520, 0)]).render()[:90, 420:500].mean((0, 1))
    assert np.ptp(sky_color) < 6


def test_thin_highlights_in_dark_area_do_not_clip():
    scene = make_landscape(1000, 40, 90)
    scene[:120, np.add.outer(range(420, 580, 20), range(6))] = 280
    image = make_tile_row(scene, [1.15, 0.8, 1.15]).render()
    assert 230 < cv2.blur(image, (3, 3))[:110, 430:570].max() < 250


def test_back_to_back_lenses_get_equal_exposure_and_no_dark_band():
    radii = np.linalg.norm(np.indices((SIDE, SIDE)) - (SIDE - 1) / 2, axis=0)[..., None] / 235
    circles = [0.7 * render_circle(pose) for pose in (np.eye(3), build_rotation(181, 1, 0))]
    clean = panoweave.align(np.hstack(circles).astype(np.uint8), exposure="off").panoramas[0]
    frame = np.hstack([gain * np.exp(-0.4 * radii**8) * circle for gain, circle in zip((1, 0.9), circles, strict=True)])
    degraded, expected = clean.with_photos([frame.astype(np.uint8)]), clean.render()
    assert compute_gain_nonuniformity(degraded.render(), expected) > 0.12
    assert compute_gain_nonuniformity(degraded.render(exposure="auto"), expected) < 0.05


def test_float_output_is_linear_in_highlights():
    image = make_alternating_exposures().render(depth="float")
    assert image[:110, 430:570].mean() / image[150:, 430:570].mean() == pytest.approx(2.6**2.2, rel=0.15)


def test_quantitative_tiles_share_flat_field_without_per_tile_gain():
    specimen = cv2.GaussianBlur(np.random.default_rng(0).uniform(5000, 15000, (500, 500)), (0, 0), 12)
    x, y = np.meshgrid(*[np.linspace(-1, 1, 200)] * 2)
    illumination = np.exp(-0.15 * (x - 0.3) ** 2 - 0.1 * y**2)
    offsets = [(x, y) for x in (0, 150, 300) for y in (0, 150, 300)]
    tiles = [(specimen[y : y + 200, x : x + 200] * illumination).astype(np.uint16) for x, y in offsets]
    assert compute_gain_nonuniformity(make_mosaic(tiles, offsets).render(), specimen) < 0.015
    tiles[4] = (tiles[4] * 1.3).astype(np.uint16)
    ratio = make_mosaic(tiles, offsets).render() / specimen
    assert ratio[250, 250] / ratio[100, 100] == pytest.approx(1.3, abs=0.02)


def test_quantitative_data_is_contrast_stretched_only_for_8_bit_output(tmp_path):
    panorama = make_mosaic([np.full((100, 100), 300, np.uint16)] * 2, [(0, 0), (60, 0)])
    for name, expected_value in (("p.jpg", 170), ("p.png", 300)):
        panorama.write(tmp_path / name)
        assert cv2.imread(str(tmp_path / name), cv2.IMREAD_UNCHANGED)[50, 50] == pytest.approx(expected_value, abs=1)


def test_exposure_fusion_preserves_highlights_and_shadows():
    images = render_captures(BRACKETED_CAPTURES)
    fused = make_panorama(BRACKETED_CAPTURES, images, BRACKETS).render()
    underexposed, mid_exposure = (
        make_panorama(BRACKETED_CAPTURES[index::3], images[index::3]).render() for index in (0, 1)
    )
    assert (mid_exposure.min(2) > 250).mean() > 0.05
    assert (fused.min(2) > 250).mean() < 0.005
    assert fused[underexposed < 50].mean() > 1.3 * underexposed[underexposed < 50].mean()


def test_float_bracket_merge_yields_linear_radiance():
    merged = make_panorama(BRACKETED_CAPTURES, brackets=BRACKETS, depth="float").render()
    linear_images = [sim.render_linear_image(get_scene(), capture) for capture in BRACKETED_CAPTURES[1::3]]
    expected = make_panorama(BRACKETED_CAPTURES[1::3], linear_images).render()
    assert merged.dtype == np.float32
    assert merged.max() > 1.5
    assert np.percentile(np.abs(merged / expected - 1), 90) < 0.05


def test_mixed_inputs_promote_to_highest_bit_depth_and_channel_count():
    captures = sim.simulate_captures(sim.generate_row_angles(2), LENS)
    first, second = render_captures(captures)
    image = make_panorama(captures, [first[..., 1].copy(), second * np.uint16(257)]).render()
    assert (image.dtype, image.shape[2]) == (np.uint16, 3)
    assert image[:, :50].mean() > 10_000


def test_clipped_overlap_is_taken_from_photo_with_detail():
    source_labels = make_alternating_exposures().owners()
    assert (source_labels[10:100, 620:680] == 1).mean() > 0.8
