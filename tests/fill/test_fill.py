import subprocess
import sys

import cv2
import numpy as np
import pytest

from panoweave import simulation as sim
from panoweave.errors import CancelledError, UsageError
from panoweave.fill.filling import FillSettings, fill_array, inpaint_tiles
from panoweave.fill.tile_buffer import TileBuffer, create_masked_tile
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.imaging.tiles import list_tile_boxes
from panoweave.options import Options
from panoweave.runtime.executor import start_executor
from panoweave.runtime.job import Job
from panoweave.runtime.spill import SpillFile
from support.panoramas import LENS, make_panorama

FAST_OPTIONS = Options(fill="fast")
FAST_SETTINGS = FillSettings("fast", None, None, 1 << 30)
CYLINDER_CANVAS = Canvas("cylindrical", 500, (0, 0), (600, 200))
SPHERE_CANVAS = Canvas("equirectangular", 320 / np.pi, (319.5, 159.5), (640, 320))


def make_landscape(width=600, height=200):
    """Return an image of a smooth sky gradient above textured ground, and its validity mask.

    The mask excludes wavy top and bottom borders and a hole on the horizon.
    """
    y, x = np.mgrid[:height, :width]
    sky = np.dstack([90 + y / 3, 140 + y / 3, np.full(y.shape, 230)])
    ground = np.array([110, 130, 70]) + 30 * np.random.default_rng(0).standard_normal((height, width, 1))
    image = np.where((y < height // 2)[..., None], sky, ground).clip(0, 255).astype(np.uint8)
    border_width = 20 + 10 * np.sin(x / 30)
    return image, (y > border_width) & (y < height - border_width) & (np.hypot(x - width / 2, y - height / 2) > 20)


def compute_high_pass_magnitude(image):
    gray = image.astype(np.float32).reshape(*image.shape[:2], -1).mean(2)
    return np.abs(gray - cv2.blur(gray, (3, 3)))


def test_fill_continues_texture_gradient_and_horizon():
    image, valid_mask = make_landscape()
    result = fill_array(image, valid_mask, FAST_OPTIONS)
    assert np.array_equal(result[valid_mask], image[valid_mask])
    detail, expected_detail = compute_high_pass_magnitude(result), compute_high_pass_magnitude(image)
    assert detail[150:][~valid_mask[150:]].mean() == pytest.approx(expected_detail[150:].mean(), rel=0.15)
    assert detail[:50].max() < 2
    assert np.abs(result[:50].astype(int) - image[:50]).max() < 15
    assert result[88:96, 290:310, 2].mean() > 200 and result[104:112, 290:310, 2].mean() < 100


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint16, 3), (np.uint16, 257), (np.float32, 0.2)])
def test_fill_supports_grayscale_at_any_bit_depth(dtype, scale):
    color_image, valid_mask = make_landscape(240, 160)
    image = (color_image[..., 2].astype(float) * scale).astype(dtype)
    result = fill_array(image, valid_mask, FAST_OPTIONS)
    assert result.dtype == dtype and np.array_equal(result[valid_mask], image[valid_mask])
    assert result[:5].mean() == pytest.approx(230 * scale, rel=0.03)
    assert compute_high_pass_magnitude(result)[-8:].mean() == pytest.approx(
        compute_high_pass_magnitude(image)[-8:].mean(), rel=0.25
    )


@pytest.mark.parametrize("shape", [(1, 2), (3, 700), (700, 3), (9, 9), (40, 40)])
def test_fill_propagates_single_valid_pixel(shape):
    valid_mask = np.zeros(shape, bool)
    valid_mask[0, 0] = True
    assert (fill_array(np.full((*shape, 3), 77, np.uint8), valid_mask, FAST_OPTIONS) == 77).all()


def test_fill_handles_full_and_empty_masks():
    image, valid_mask = make_landscape(64, 64)
    assert np.array_equal(fill_array(image, np.ones_like(valid_mask), FAST_OPTIONS), image)
    assert not fill_array(image, np.zeros_like(valid_mask), FAST_OPTIONS).any()


def test_filled_panorama_is_uncropped_and_tagged_as_synthetic(tmp_path):
    panorama = make_panorama(sim.simulate_captures(sim.generate_row_angles(3), LENS), fill="fast")
    unfilled = panorama.changed(fill="none", crop="none")
    image, valid_mask = panorama.render(), unfilled.owners() >= 0
    assert not valid_mask.all() and image[~valid_mask].max(1).min() > 0
    assert np.array_equal(image[valid_mask], unfilled.render()[valid_mask])
    for name, variant, is_inpainted in (("filled.jpg", panorama, True), ("unfilled.jpg", unfilled, False)):
        variant.write(tmp_path / name)
        assert (b"compositeSynthetic" in (tmp_path / name).read_bytes()) == is_inpainted


def make_tile_renderer(image, valid_mask):
    return lambda boxes: (
        create_masked_tile(box, (image * valid_mask[..., None])[box.slices], valid_mask[box.slices]) for box in boxes
    )


def test_fill_is_independent_of_requested_tiles_and_thread_count():
    image, valid_mask = make_landscape()
    tile_renderer, last_box = make_tile_renderer(image, valid_mask), list_tile_boxes(CYLINDER_CANVAS.size)[-1]
    with start_executor(3) as executor:
        (tile,) = inpaint_tiles(tile_renderer, CYLINDER_CANVAS, image.dtype, 3, FAST_SETTINGS, executor)([last_box])
    expected = fill_array(image, valid_mask, Options(fill="fast", jobs=1))
    assert tile.alpha is None
    assert np.array_equal(tile.pixels, expected[last_box.slices])


def test_fill_reports_progress_and_supports_cancellation():
    image, valid_mask = make_landscape()
    job = Job(lambda stage, done, total: job.cancel() if stage == "filling" and done else None)
    tile_renderer, boxes = make_tile_renderer(image, valid_mask), list_tile_boxes(CYLINDER_CANVAS.size)
    with start_executor(2, job) as executor, pytest.raises(CancelledError):
        next(inpaint_tiles(tile_renderer, CYLINDER_CANVAS, image.dtype, 3, FAST_SETTINGS, executor)(boxes))


@pytest.fixture(scope="module")
def filled_sphere():
    """An equirectangular image inpainted at both poles and at the wrap boundary, its steepest gradient."""
    rays = SPHERE_CANVAS.unproject_pixels(np.arange(640.0)[None], np.arange(320.0)[:, None])
    noise = cv2.GaussianBlur(np.random.default_rng(0).standard_normal((320, 640)), (0, 0), 1) * 30
    image = (128 + 80 * rays[..., 0] + noise).clip(0, 255).astype(np.uint8)
    valid_mask = np.zeros((320, 640), bool)
    valid_mask[70:230, 30:-30] = True
    result = fill_array(image, valid_mask, FAST_OPTIONS, SPHERE_CANVAS)
    assert np.array_equal(result[valid_mask], image[valid_mask])
    return result.astype(np.float32)


def test_fill_is_continuous_across_wrap_boundary(filled_sphere):
    column_differences = np.abs(filled_sphere - np.roll(filled_sphere, 1, 1))[80:240].mean(0)
    assert column_differences[0] < 1.3 * np.median(column_differences)


def test_filled_pole_converges_with_undistorted_texture(filled_sphere):
    assert filled_sphere[0].std() < 6 and filled_sphere[-1].std() < 6
    nadir_canvas = Canvas("rectilinear", SPHERE_CANVAS.focal, (19.5, 19.5), (40, 40), (0, -90, 0))
    coordinate_map = SPHERE_CANVAS.project_rays(
        nadir_canvas.unproject_pixels(np.arange(40.0)[None], np.arange(40.0)[:, None])
    ).astype(np.float32)
    nadir_image = cv2.remap(filled_sphere, coordinate_map, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    assert compute_high_pass_magnitude(nadir_image).mean() == pytest.approx(
        compute_high_pass_magnitude(filled_sphere[100:200]).mean(), rel=0.35
    )


def test_tile_buffer_spills_to_disk_and_preserves_earlier_version():
    image, valid_mask = make_landscape(700, 600)
    empty_buffer = TileBuffer((700, 600), image.dtype, 3, SpillFile(memory_bytes=1000))
    buffer = empty_buffer.replace_tiles(make_tile_renderer(image, valid_mask)(list_tile_boxes(empty_buffer.size)))
    updated_buffer = buffer.replace_tiles(
        make_tile_renderer(image, np.ones_like(valid_mask))(list_tile_boxes(empty_buffer.size))
    )
    box = Box(300, 280, 690, 600)
    assert np.array_equal(buffer.read_valid_mask(box), valid_mask[box.slices])
    assert np.array_equal(buffer.read_pixels(box), (image * valid_mask[..., None])[box.slices])
    assert np.array_equal(updated_buffer.read_pixels(box), image[box.slices])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fill": "fast", "fill_model": "x"}, "--fill neural"), ({"fill": "neural", "fill_prompt": "x"}, "--fill-model")],
)
def test_fill_rejects_inapplicable_options(options, message):
    with pytest.raises(UsageError, match=message):
        fill_array(*make_landscape(64, 64), Options(**options))


def test_without_torch_fast_fill_works_and_neural_fill_names_extra():
    script = """
import sys
sys.modules["torch"] = None  # as if it were not installed
import numpy as np, panoweave
from panoweave.fill.filling import FillSettings, fill_array
from panoweave.options import Options
image, valid_mask = np.ones((30, 30), np.uint8), np.tri(30, dtype=bool)
print(fill_array(image, valid_mask, Options(fill="fast")).all())
fill_array(image, valid_mask, Options(fill="neural"))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert process.stdout.strip() == "True"
    assert "requires the `neural` extra" in process.stderr.splitlines()[-1]
