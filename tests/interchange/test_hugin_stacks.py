"""Tests of Hugin stacks, exposure values and circular crops, read and written."""

import re

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from panoweave.inputs.masks import get_mask_polygons
from panoweave.interchange.hugin.reader import read_pto
from panoweave.interchange.hugin.writer import write_pto
from panoweave.model.photo import CaptureMetadata
from support.inputs import COLOR_IMAGE

STACK_LINES = [
    'i w101 h75 f0 v60 y0 Eev12 j0 n"0.png"',
    'i w101 h75 f0 v=0 y1 Eev14 j=0 n"1.png"',
    'i w101 h75 f0 v=0 y30 Eev12 j0 n"2.png"',
    'i w101 h75 f0 v=0 y60 Eev9 j0 n"3.png"',
    'i w101 h75 f0 v=0 y61 Eev12 j=3 n"4.png"',
]


def read_lines(directory, *lines):
    (directory / "in.pto").write_text("\n".join(["p f2 w720 h360 v360", *lines]), "utf-8")
    return read_pto(directory / "in.pto")[:2]


def read_exposure_values(path):
    return [float(value) for value in re.findall(r"Eev(\S+)", path.read_text())]


def test_linked_stacks_and_exposure_values_round_trip(tmp_path):
    alignment, canvas = read_lines(tmp_path, *STACK_LINES)
    write_pto(alignment, canvas, tmp_path / "out.pto")
    assert alignment.brackets == read_pto(tmp_path / "out.pto")[0].brackets == ((1, 0), (4, 3))
    assert read_exposure_values(tmp_path / "out.pto") == [12, 14, 12, 9, 12]


def test_exposure_values_are_measured_without_exif(tmp_path):
    Image.fromarray(COLOR_IMAGE).save(tmp_path / "0.png")
    Image.fromarray((COLOR_IMAGE * 2 ** (-3 / 2.2)).round().astype(np.uint8)).save(tmp_path / "1.png")
    alignment, canvas = read_lines(tmp_path, *STACK_LINES[:2])
    photos = [replace(photo, capture=CaptureMetadata()) for photo in alignment.photos]
    write_pto(replace(alignment, photos=photos), canvas, tmp_path / "out.pto")
    assert read_exposure_values(tmp_path / "out.pto") == pytest.approx([-1.5, 1.5], abs=0.05)


def test_stack_mask_covers_same_rays_in_each_photo_of_its_stack(tmp_path):
    alignment, _ = read_lines(tmp_path, *STACK_LINES, 'k i0 t2 p"10 10 40 10 40 40"')
    polygons = [get_mask_polygons(photo) for photo in alignment.photos]
    assert list(map(len, polygons)) == [1, 1, 0, 0, 0]
    rays = [alignment.cameras[index].unproject_points(np.array(polygons[index][0].vertices)) for index in (0, 1)]
    assert np.allclose(np.cross(*rays), 0, atol=1e-6)


@pytest.mark.parametrize(("lens_code", "is_circular"), [(2, True), (8, True), (20, True), (3, False), (21, False)])
def test_crop_shape_follows_lens_type_in_both_directions(tmp_path, lens_code, is_circular):
    alignment, canvas = read_lines(tmp_path, f'i w400 h300 f{lens_code} v120 S60,340,10,290 n"a.jpg"')
    write_pto(alignment, canvas, tmp_path / "out.pto")
    for photo in (alignment.photos[0], read_pto(tmp_path / "out.pto")[0].photos[0]):
        is_visible = photo.masks[0].decode_raster(1).pixels[..., 0] > 0
        assert is_visible.sum() == pytest.approx(280**2 * (np.pi / 4 if is_circular else 1), rel=0.02)


def test_image_circle_is_written_for_any_lens_type(tmp_path):
    alignment, canvas = read_lines(tmp_path, 'i w400 h300 f21 v120 n"a.jpg"')
    camera = replace(alignment.cameras[0], lens=replace(alignment.cameras[0].lens, circle_radius=100))
    write_pto(replace(alignment, cameras=[camera]), canvas, tmp_path / "out.pto")
    mask = read_pto(tmp_path / "out.pto")[0].photos[0].masks[0].decode_raster(1).pixels[..., 0]
    assert np.count_nonzero(mask) == pytest.approx(np.pi * 100**2, rel=0.03)


def test_photo_is_found_in_another_case_and_normal_form(tmp_path):
    (tmp_path / "Köln").mkdir()
    Image.fromarray(COLOR_IMAGE).save(tmp_path / "Köln" / "É.PNG")
    alignment, _ = read_lines(tmp_path, 'i f0 v60 n"ko\u0308ln/e\u0301.png"')
    assert alignment.photos[0].path.samefile(tmp_path / "Köln" / "É.PNG")
