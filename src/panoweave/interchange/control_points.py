"""Reader of user control points in CSV or JSON. docs/reference/interchange.md describes the formats."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeAlias

import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.geometry.types import Pair, Points
from panoweave.inputs.masks import find_photo
from panoweave.interchange.numbers import parse_numbers
from panoweave.model.matches import TiePoints
from panoweave.model.photo import Photo, format_size
from panoweave.runtime.files import read_text_file

ControlPointRow: TypeAlias = tuple[str, list[str]]  # location in the file, and values in `COLUMNS` order

COLUMNS = ["photo_a", "x_a", "y_a", "photo_b", "x_b", "y_b"]
MIN_CONTROL_POINT_COUNT = 4
MIN_AXIS_RATIO = 0.01  # minor over major principal axis; below it, points are collinear
MAX_FILE_BYTES = 20 << 20


def read_control_points(path: Path, photos: Sequence[Photo]) -> dict[Pair, TiePoints]:
    """Return the tie points in the file at `path`, keyed by pairs of indices into `photos`."""
    with suppress(OSError):  # reading the file reports the error
        if path.stat().st_size > MAX_FILE_BYTES:
            raise PanoweaveError(f"The points file {path} is larger than {MAX_FILE_BYTES >> 20} MB.")
    text = read_text_file(path)
    try:
        rows = _parse_json_rows(text) if path.suffix.lower() == ".json" else _parse_csv_rows(text)
        return build_tie_points(rows, photos)
    except (json.JSONDecodeError, RecursionError) as error:
        failure_reason = f"it is not valid JSON ({error})"
    except (csv.Error, PanoweaveError) as error:
        failure_reason = str(error).rstrip(".")
    raise PanoweaveError(f"The points file {path} cannot be used: {failure_reason}.")


def _parse_json_rows(text: str) -> Iterator[ControlPointRow]:
    entries = json.loads(text)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise PanoweaveError(f"it must be a list of objects, each with {', '.join(COLUMNS)}")
    for entry_number, entry in enumerate(entries, 1):
        values = [str(value) for value in entry.values()]
        location = f"entry {entry_number}"
        yield location, [values[index] for index in _find_column_indices(list(entry), location)]


def _parse_csv_rows(text: str) -> Iterator[ControlPointRow]:
    reader = csv.reader(text.splitlines(), delimiter=max(";\t|,", key=text.count), skipinitialspace=True)
    rows = [(f"line {reader.line_num}", [cell.strip() for cell in row]) for row in reader]
    rows = [(location, cells) for location, cells in rows if any(cells) and not cells[0].startswith("# ")]
    header_index = next((index for index, (_, cells) in enumerate(rows) if _is_header_row(cells)), None)
    column_names = COLUMNS if header_index is None else rows[header_index][1]
    column_indices = _find_column_indices(column_names, "the header")
    for location, cells in rows[0 if header_index is None else header_index + 1 :]:
        if len(cells) <= max(column_indices) or any(cells[len(column_names) :]):
            raise PanoweaveError(f"{location} has {len(cells)} values; expected {','.join(column_names)}")
        if cells != column_names:
            yield location, [cells[index] for index in column_indices]


def _is_header_row(cells: list[str]) -> bool:
    return not set(map(_normalize_column_name, cells)).isdisjoint(map(_normalize_column_name, COLUMNS))


def _find_column_indices(names: list[str], location: str) -> list[int]:
    keys = [_normalize_column_name(name) for name in names]
    for column in COLUMNS:
        if keys.count(_normalize_column_name(column)) != 1:
            raise PanoweaveError(
                f"{location} must have {column} exactly once; the required columns are {', '.join(COLUMNS)}"
            )
    return [keys.index(_normalize_column_name(column)) for column in COLUMNS]


def _normalize_column_name(name: str) -> str:
    """Return a canonical key, so that `x_a`, `X A` and `x1` name the same column."""
    return re.sub(r"[\W_]", "", name.casefold()).replace("1", "a").replace("2", "b").replace("image", "photo")


def build_tie_points(rows: Iterator[ControlPointRow], photos: Sequence[Photo]) -> dict[Pair, TiePoints]:
    resolve_photo = cache(lambda name: find_photo(name.strip().replace("\\", "/"), photos) if name.strip() else None)
    index_by_photo = {photo: index for index, photo in enumerate(photos)}
    points: dict[Pair, set[tuple[float, ...]]] = defaultdict(set)
    row_list = list(rows)
    entries: list[tuple[str, str]] = []
    max_magnitudes: list[float] = []
    for location, values in row_list:
        for name, x, y in (values[:3], values[3:]):
            if not (photo := resolve_photo(name)):
                raise PanoweaveError(f"{location} names {name!r}, which is not among the photos")
            entries += [(location, x), (location, y)]
            max_magnitudes += photo.size
    coordinates = iter(parse_numbers(entries, max_magnitudes))
    for location, values in row_list:
        observations = []
        for name, x, y in (values[:3], values[3:]):
            point, photo = (next(coordinates), next(coordinates)), resolve_photo(name)
            assert photo
            if not all(-1 <= value <= side for value, side in zip(point, photo.size, strict=True)):
                raise PanoweaveError(f"{location}: ({x}, {y}) is outside {name}, which is {format_size(photo.size)}")
            observations.append((index_by_photo[photo], point))
        (a, point_a), (b, point_b) = sorted(observations)
        if a == b:
            raise PanoweaveError(f"{location} matches {values[0]} to itself")
        points[a, b].add(point_a + point_b)
    if not points:
        raise PanoweaveError("it contains no points")
    return {
        (a, b): validate_control_points(np.array(sorted(points[a, b])), photos[a], photos[b]) for a, b in sorted(points)
    }


def validate_control_points(rows: Points, photo_a: Photo, photo_b: Photo) -> TiePoints:
    """Return `rows` of (x_a, y_a, x_b, y_b) as shuffled tie points; raise if too few or collinear."""
    pair_label = f"between {photo_a.name} and {photo_b.name}"
    if len(rows) < MIN_CONTROL_POINT_COUNT:
        raise PanoweaveError(f"too few points {pair_label}: {len(rows)}, but the minimum is {MIN_CONTROL_POINT_COUNT}")
    tie_points = TiePoints(rows[:, :2], rows[:, 2:])[np.random.default_rng(0).permutation(len(rows))]
    for points in (tie_points.points_a, tie_points.points_b):
        major_axis, minor_axis = np.linalg.svd(points - points.mean(0), compute_uv=False)
        if minor_axis <= MIN_AXIS_RATIO * major_axis:
            raise PanoweaveError(f"the points {pair_label} are collinear; add one that is off their line")
    return tie_points
