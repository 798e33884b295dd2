"""Tests of reading control point files."""

import json
import re

import cv2
import numpy as np
import pytest

import panoweave
from panoweave.interchange.control_points import COLUMNS, read_control_points
from support.inputs import load_input_set

HEADER = ",".join(COLUMNS)
POINTS = [(210.5, 20), (290, 30), (280, 180), (220, 170)]
ROWS = [f"a.png,{x},{y},b.png,{x - 200},{y + 5}" for x, y in POINTS]
VALID_CSV = "\n".join([HEADER, *ROWS])


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    """A directory of two unrelated photos."""
    photo_directory, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name in ("a.png", "b.png"):
        cv2.imwrite(str(photo_directory / name), cv2.resize(rng.integers(0, 255, (20, 30, 3), np.uint8), (300, 200)))
    return photo_directory


def write_and_read_points(photo_directory, path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_control_points(path, load_input_set(photo_directory).photos)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", VALID_CSV),
        ("p.csv", "\n".join(ROWS)),
        (
            "p.csv",
            "\ufeffMy points\r\n\r\n" + VALID_CSV.replace(HEADER, HEADER.upper()).replace("\n", "\r\n") + "\r\n,,,,,",
        ),
        ("p.csv", VALID_CSV.replace(",", ";").replace(".5", ",5")),
        ("p.csv", re.sub(r";(\d+)(?:\.(\d))?", r";\1,\g<2>000", VALID_CSV.replace(",", ";")).replace("5000", "500")),
        ("p.csv", VALID_CSV.replace(".png", ".PNG")),
        ("p.txt", VALID_CSV.replace(",", "\t")),
        ("p.csv", VALID_CSV.replace("photo_a,x_a,y_a,photo_b,x_b,y_b", "image1, x1, y1, image2, x2, y2")),
        ("p.csv", "\n".join(",".join(["note", *line.split(",")[::-1]]) for line in [HEADER, *ROWS])),
        ("p.csv", "\n".join(",".join(row.split(",")[3:] + row.split(",")[:3]) for row in ROWS + ROWS)),
        (
            "p.JSON",
            json.dumps([dict(zip(COLUMNS, ["a.png", x, y, "b.png", x - 200, y + 5], strict=True)) for x, y in POINTS]),
        ),
    ],
)
def test_format_variants_yield_identical_control_points(photo_directory, tmp_path, name, content):
    ((pair, tie_points),) = write_and_read_points(photo_directory, tmp_path / name, content).items()
    assert pair == (0, 1)
    assert sorted(map(tuple, tie_points.points_a)) == sorted(POINTS)
    assert (tie_points.points_b - tie_points.points_a == (-200, 5)).all()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "", "no points"),
        ("p.csv", "\n".join(ROWS[:3]), "too few points between .*a.png and .*b.png: 3"),
        ("p.csv", "\n".join(f"a.png,{200 + i},{i},b.png,{i},{i}" for i in range(0, 90, 10)), "collinear"),
        ("p.csv", VALID_CSV + "\na.png,1,2", "line 6 has 3 values"),
        ("p.csv", VALID_CSV.replace("290", "two"), "line 3 has 'two' where a number"),
        ("p.csv", VALID_CSV.replace("290", "nan"), "line 3.* is outside"),
        ("p.csv", VALID_CSV.replace("290", "900"), "is outside a.png, which is 300 × 200"),
        ("p.csv", VALID_CSV.replace("290", '"1,290"'), "thousands or decimals"),
        ("p.csv", VALID_CSV.replace("b.png", "c.png"), "'c.png', which is not among"),
        ("p.csv", VALID_CSV.replace("b.png", "a.png"), "to itself"),
        ("p.csv", VALID_CSV.replace("y_b", "z"), "header must have y_b"),
        ("p.csv", VALID_CSV.encode("utf-16"), "not UTF-8"),
        ("p.json", "[{", "not valid JSON"),
        ("p.json", "[[1, 2]]", "list of objects"),
        ("p.json", '[{"photo_a": "a.png"}]', "entry 1 must have x_a"),
    ],
)
def test_reader_reports_cause_of_invalid_file(photo_directory, tmp_path, name, content, message):
    with pytest.raises(panoweave.PanoweaveError, match=message):
        write_and_read_points(photo_directory, tmp_path / name, content)


def test_missing_file_error_includes_filename(tmp_path):
    with pytest.raises(panoweave.PanoweaveError, match=r"missing\.csv"):
        read_control_points(tmp_path / "missing.csv", [])


def test_control_points_align_unmatched_photos(photo_directory, tmp_path):
    with pytest.raises(panoweave.PanoweaveError):
        panoweave.align(photo_directory)
    (tmp_path / "p.csv").write_text(VALID_CSV)
    (panorama,) = panoweave.align(photo_directory, points=tmp_path / "p.csv").panoramas
    transferred = panorama.to_photo(1, panorama.to_canvas(0, POINTS))
    assert np.abs(transferred - POINTS - (-200, 5)).max() < 1
