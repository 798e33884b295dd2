"""Tests of the registration of stage tiles, with and without positions."""

import cv2
import numpy as np
import pytest
import tifffile
from msgspec.structs import replace

import panoweave
from panoweave import simulation as sim
from panoweave.registration.stage.correlation import TileImage, correlate_tiles
from panoweave.simulation.slide import BACKGROUND_LEVEL, SimulatedSlide

SLIDE = SimulatedSlide((4, 3), (192, 160), overlap=0.15, area_per_nucleus=300)


def write_tiles(directory, tiles, positions=None):
    """Write `tiles`, and return the options that give their `positions`."""
    for index, tile in enumerate(tiles):
        tifffile.imwrite(directory / f"{index}.tif", tile)
    if positions is None:
        return {}
    lines = [f"{index}.tif; ; ({x}, {y})\n" for index, (x, y) in enumerate(np.asarray(positions).tolist())]
    (directory / "positions.txt").write_text("".join(lines))
    return {"positions": directory / "positions.txt"}


def align_tiles(directory, tiles, positions=None, **options):
    result = panoweave.align(directory, jobs=1, **write_tiles(directory, tiles, positions), **options)
    (panorama,) = result.panoramas
    assert not result.left_out
    return panorama


def get_origins(panorama):
    return np.array([panorama.to_canvas(index, (0, 0)) for index in range(len(panorama.photos))])


def compute_tile_errors(panorama, true_positions, indices=slice(None)):
    differences = (get_origins(panorama) - true_positions)[indices]
    return np.hypot(*(differences - differences.mean(0)).T)


def create_empty_tile(shape, seed):
    return np.random.default_rng(seed).poisson(BACKGROUND_LEVEL, shape).astype(np.uint16)


@pytest.mark.parametrize("has_positions", [True, False])
def test_sparse_tiles_register_to_subpixel(has_positions, tmp_path):
    slide = SimulatedSlide((5, 4), (320, 256), area_per_nucleus=4000, seed=1)
    panorama = align_tiles(tmp_path, slide.render_tiles(), slide.stage_positions if has_positions else None)
    errors = compute_tile_errors(panorama, slide.true_positions)
    assert panorama.motion == "translation" and np.median(errors) < 0.1 and errors.max() < 0.4


@pytest.mark.parametrize("period", [13, 400], ids=["periodic", "unique"])
@pytest.mark.parametrize("offset", [(100, 0), (101, 0), (100, 1), (101, 1)])
def test_fine_texture_gives_the_nearest_peak_at_even_and_odd_offsets(period, offset):
    cell = np.random.default_rng(0).integers(1000, size=(period, period), dtype=np.uint16)
    specimen, (x, y) = np.tile(cell, (400 // period,) * 2), offset
    a, b = TileImage(specimen[:160, :160]), TileImage(specimen[y : y + 160, x : x + 160])
    assert correlate_tiles(a, b, np.array([102.0, 2.0]), np.full(2, 20.0)).offset == pytest.approx(offset, abs=0.05)


@pytest.mark.parametrize("has_positions", [True, False])
def test_hot_pixels_and_dust_do_not_attract_tiles(has_positions, tmp_path):
    rng, shape = np.random.default_rng(0), SLIDE.tile_size[::-1]
    hot_pixels = np.where(rng.random(shape) < 0.001, rng.uniform(5000, 40000, shape), 0)
    dust = 1 - cv2.GaussianBlur((rng.random(shape) < 0.0005).astype(float), None, 4) * 30
    tiles = [(tile * dust / 4 + hot_pixels).astype(np.uint16) for tile in SLIDE.render_tiles()]
    panorama = align_tiles(tmp_path, tiles, SLIDE.stage_positions if has_positions else None)
    assert compute_tile_errors(panorama, SLIDE.true_positions).max() < 0.5


@pytest.mark.parametrize("axes", [[[1, 0], [0, -1]], [[-1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1], [1, 0]]])
def test_flipped_and_swapped_stage_axes_are_detected(axes, tmp_path):
    panorama = align_tiles(tmp_path, SLIDE.render_tiles(), SLIDE.stage_positions @ axes)
    assert compute_tile_errors(panorama, SLIDE.true_positions).max() < 0.1


@pytest.mark.parametrize(
    "order",
    [
        [0, 1, 2, 3, 7, 6, 5, 4, 8, 9, 10, 11],
        [8, 4, 0, 9, 5, 1, 10, 6, 2, 11, 7, 3],
        [3, 7, 11, 10, 6, 2, 1, 5, 9, 8, 4, 0],
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 9],
    ],
    ids=["serpentine", "columns-upward", "serpentine-columns-leftward", "incomplete-row"],
)
def test_grid_is_inferred_for_any_scan_order(order, tmp_path):
    panorama = align_tiles(tmp_path, map(SLIDE.render_tile, order))
    assert panorama.alignment.is_stage_scan and compute_tile_errors(panorama, SLIDE.true_positions[order]).max() < 0.1


@pytest.mark.parametrize(
    "stage_from_image",
    [np.eye(2) * 1e-6, np.eye(2) * 0.65, np.eye(2) * 2, [[0, -650], [650, 0]], [[0.94, 0.34], [-0.34, 0.94]]],
    ids=["meters", "micrometers", "binned", "swapped-nanometers", "rotated"],
)
def test_positions_in_another_unit_are_calibrated_from_the_overlaps(stage_from_image, tmp_path):
    options = write_tiles(tmp_path, SLIDE.render_tiles(), (SLIDE.stage_positions - 5000) @ stage_from_image)
    result = panoweave.align(tmp_path, jobs=1, **options)
    assert compute_tile_errors(result.panoramas[0], SLIDE.true_positions).max() < 0.1
    is_scaled = abs(np.linalg.det(stage_from_image) - 1) > 0.1
    assert any("positions were multiplied by" in note for note in result.notes) == is_scaled


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_wells_are_separated_after_calibration(unit, tmp_path):
    tiles = [*SLIDE.render_tiles(), *replace(SLIDE, seed=1).render_tiles()]
    options = write_tiles(tmp_path, tiles, np.vstack([SLIDE.stage_positions, SLIDE.stage_positions + 9000]) * unit)
    first, second = panoweave.align(tmp_path, jobs=1, **options).panoramas
    assert compute_tile_errors(first, SLIDE.true_positions).max() < 0.1 and len(second.photos) == 12


def test_edges_that_cross_abutting_tiles_do_not_calibrate_them(tmp_path):
    rng, positions = np.random.default_rng(0), [(0, 0), (160, 0), (0, 160), (160, 160)]
    stripes = [cv2.GaussianBlur(rng.uniform(0, 9000, (320, 1)), None, 2) for _ in range(2)]
    image = stripes[0] * (np.abs(np.arange(320) - 160) < 8) + stripes[1].T * (np.abs(np.arange(320) - 160) < 8)[:, None]
    panorama = align_tiles(
        tmp_path, [image[y : y + 160, x : x + 160].astype(np.uint16) for x, y in positions], positions
    )
    assert compute_tile_errors(panorama, positions).max() < 0.01


@pytest.mark.parametrize("name_format", ["img_r{row:03}_c{column:03}.tif", "1-Pos_{column:03}_{row:03}.tif"])
def test_row_and_column_in_names_position_an_irregular_scan(name_format, tmp_path):
    indices_by_name = {
        name_format.format(row=index // 4, column=index % 4): index for index in (1, 2, 4, 5, 6, 7, 10, 11)
    }
    for name, index in indices_by_name.items():
        tifffile.imwrite(tmp_path / name, SLIDE.render_tile(index))
    (panorama,) = panoweave.align(tmp_path, jobs=1).panoramas
    true_positions = SLIDE.true_positions[[indices_by_name[photo.path.name] for photo in panorama.photos]]
    assert panorama.alignment.is_stage_scan and compute_tile_errors(panorama, true_positions).max() < 0.1


@pytest.mark.parametrize("has_positions", [True, False])
def test_wells_in_file_names_are_separate_mosaics(has_positions, tmp_path):
    slides, rows = {"A01": SLIDE, "B02": replace(SLIDE, seed=1)}, ["file,x,y"]
    for well, slide in slides.items():
        for index, (x, y) in enumerate(slide.stage_positions):
            tifffile.imwrite(tmp_path / f"{well}_s{index + 1}.tif", slide.render_tile(index))
            rows.append(f"{well}_s{index + 1}.tif,{x},{y}")
    (tmp_path / "positions.csv").write_text("\n".join(rows))
    result = panoweave.align(tmp_path, jobs=1, positions=tmp_path / "positions.csv" if has_positions else None)
    for panorama, slide in zip(result.panoramas, slides.values(), strict=True):
        assert panorama.alignment.is_stage_scan and compute_tile_errors(panorama, slide.true_positions).max() < 0.1


def test_damaged_tile_leaves_a_gap_in_the_grid(tmp_path):
    write_tiles(tmp_path, SLIDE.render_tiles())
    (tmp_path / "5.tif").write_bytes(b"damaged")
    result = panoweave.align(tmp_path, jobs=1)
    assert len(result.left_out) == 1
    assert compute_tile_errors(result.panoramas[0], np.delete(SLIDE.true_positions, 5, 0)).max() < 0.1


def test_two_slides_in_sequence_are_not_one_grid(tmp_path):
    slide = replace(SLIDE, grid_size=(3, 2), overlap=0.3)
    write_tiles(tmp_path, [*slide.render_tiles(), *replace(slide, seed=1).render_tiles()])
    assert all(len(panorama.photos) <= 6 for panorama in panoweave.align(tmp_path, jobs=1).panoramas)


def test_stage_model_positions_islands_and_warns_about_each(tmp_path):
    slide = replace(SLIDE, grid_size=(5, 3), stage_error=1.0)
    tiles = [create_empty_tile((160, 192), i) if i % 5 == 2 else tile for i, tile in enumerate(slide.render_tiles())]
    panorama = align_tiles(tmp_path, tiles, slide.stage_positions @ [[1.02, 0.02], [-0.02, 1.02]])
    assert compute_tile_errors(panorama, slide.true_positions).max() < 2.5
    assert compute_tile_errors(panorama, slide.true_positions, [0, 1, 5, 6, 10, 11]).max() < 0.1
    island_warning, empty_warning = panorama.alignment.warnings
    assert "6 tiles" in island_warning.message and empty_warning.photo_indices == (2, 7, 12)


def test_warning_names_only_the_unmatched_pair(tmp_path):
    slide = replace(SLIDE, grid_size=(4, 1))
    tiles = list(slide.render_tiles())
    tiles[1][:, -50:], tiles[2][:, :50] = create_empty_tile((2, 160, 50), 0)
    (warning,) = align_tiles(tmp_path, tiles, slide.stage_positions).alignment.warnings
    assert (warning.kind, warning.photo_indices) == ("unverified", (1, 2))


def test_max_shift_bounds_the_correction_and_the_default_finds_a_slip(tmp_path):
    slide = replace(SLIDE, stage_error=0.5)
    positions = slide.stage_positions + np.outer(np.arange(12) == 5, (0, 17))
    assert compute_tile_errors(align_tiles(tmp_path, slide.render_tiles(), positions), slide.true_positions).max() < 0.1
    bounded_panorama = align_tiles(tmp_path, slide.render_tiles(), positions, max_shift=3)
    assert compute_tile_errors(bounded_panorama, positions).max() < 2


def test_distant_groups_of_tiles_are_separate_mosaics(tmp_path):
    slide = replace(SLIDE, grid_size=(2, 2))
    tiles = [*slide.render_tiles(), *replace(slide, seed=1).render_tiles()]
    options = write_tiles(tmp_path, tiles, [*slide.stage_positions, *slide.stage_positions + 9000])
    assert [len(panorama.photos) for panorama in panoweave.align(tmp_path, jobs=1, **options).panoramas] == [4, 4]


def test_rotated_tiles_get_more_than_a_translation(tmp_path):
    tiles = sim.extract_tiles(sim.generate_map_image((900, 700)), 3, 2, (320, 280), rotation_jitter=1.0)
    panorama = align_tiles(tmp_path, [tile for tile, _ in tiles], [pose[:2, 2].round() for _, pose in tiles])
    assert panorama.motion not in ("translation", "rotation")


@pytest.mark.parametrize("overlap", [0, 30])
def test_tiles_cut_from_one_image_are_joined_exactly(overlap, tmp_path):
    image = sim.generate_map_image((400, 300))
    positions = [(x, y) for y in (0, 120, 240) for x in (0, 150, 300)]
    tiles = [image[y : y + 120 + overlap, x : x + 150 + overlap] for x, y in positions]
    panorama = align_tiles(tmp_path, tiles, positions)
    assert np.array_equal(panorama.render(), image) and not panorama.alignment.warnings


@pytest.mark.parametrize("divisor", [1, 32], ids=["16-bit", "8-bit"])
def test_flat_field_is_estimated_and_a_dim_tile_keeps_its_values(divisor, tmp_path):
    slide = replace(SLIDE, vignetting=0.35, overlap=0.2)
    tiles = [tile * (0.8 if index == 5 else 1) / divisor for index, tile in enumerate(slide.render_tiles())]
    tiles = [np.rint(tile).astype(np.uint16 if divisor == 1 else np.uint8) for tile in tiles]
    panorama = align_tiles(tmp_path, tiles, slide.stage_positions)

    def compute_ratios(image, box):
        """Return the ratio of the output to the exactly corrected tile within `box`, for each tile."""
        outputs = [image[y:, x:][box].mean() for x, y in np.rint(get_origins(panorama)).astype(int)]
        return np.array(outputs) / [(tile / slide.flat_field)[box].mean() for tile in tiles]

    image, boxes = panorama.render(), (np.s_[45:80, 50:95], np.s_[80:115, 95:140])
    ratios = np.array([compute_ratios(image, box) for box in boxes])
    assert image.dtype == tiles[0].dtype and np.abs(ratios / ratios.mean() - 1).max() < 0.03
    equalized_ratios = compute_ratios(panorama.render(exposure="gain"), boxes[0])
    assert equalized_ratios[5] / np.median(equalized_ratios) > 1.15


def test_large_grid_is_found_beside_an_unrelated_file(tmp_path):
    slide = SimulatedSlide((7, 5), (128, 96), overlap=0.2, stage_error=2, area_per_nucleus=250)
    write_tiles(tmp_path, [*slide.render_tiles(), SLIDE.render_tile(0)])
    result = panoweave.align(tmp_path, jobs=1)
    assert len(result.left_out) == 1 and result.panoramas[0].alignment.is_stage_scan
    assert compute_tile_errors(result.panoramas[0], slide.true_positions).max() < 0.2


def test_undecodable_tile_outside_the_screened_sample_is_excluded(tmp_path, monkeypatch):
    monkeypatch.setattr("panoweave.registration.stage.scans.MAX_SCREENED_TILE_COUNT", 3)
    options = write_tiles(tmp_path, SLIDE.render_tiles(), SLIDE.stage_positions)
    tifffile.imwrite(tmp_path / "6.tif", SLIDE.render_tile(6), compression="zlib")
    (tmp_path / "6.tif").write_bytes((tmp_path / "6.tif").read_bytes()[:-2000] + bytes(2000))
    result = panoweave.align(tmp_path, jobs=1, **options)
    assert [excluded.photo for excluded in result.left_out] == [str(tmp_path / "6.tif")]
    assert compute_tile_errors(result.panoramas[0], np.delete(SLIDE.true_positions, 6, 0)).max() < 0.1
