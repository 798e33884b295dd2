"""Parsing of tile positions in a CSV table with a header, or in the global positions file of MIST."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from panoweave.errors import PanoweaveError

_COORDINATE_PATTERN = (
    r"(?:stage|tile|pos|position|offset)*{axis}(?:pos|position|coord|coordinate|offset)?(?:px|pixels?|[umnμ]m)?"
)
# The alternatives for each column, by descending priority. They match names without case and punctuation.
_COLUMN_PATTERNS = {
    "file": [r"(?:image|tile)?(?:file|filename|filepath|path)", r"(?:image|tile)?name|image|tile"],
    "x": [_COORDINATE_PATTERN.format(axis="x"), r"(?:grid|tile)?col(?:umn)?(?:index)?"],
    "y": [_COORDINATE_PATTERN.format(axis="y"), r"(?:grid|tile)?row(?:index)?"],
}
_MIST_PATTERN = re.compile(r"file: (.+?); corr: [^;]*; position: \(([^,]*), ([^)]*)\);")


def parse_position_table(text: str, path: Path) -> list[tuple[str, list[str]]]:
    """Return the location in `path`, and the texts of the file name, x and y, of each tile; none for another format."""
    lines = text.splitlines()
    if matches := [(number, match) for number, line in enumerate(lines, 1) if (match := _MIST_PATTERN.match(line))]:
        return [(f"Line {number} of {path}", list(match.groups())) for number, match in matches]
    for header_index, line in enumerate(lines[:20]):  # earlier lines are a title
        delimiter = max(";\t|,", key=line.count)
        rows = _read_rows(lines[header_index:], delimiter, header_index + 1, path)
        location, header = next(rows)
        if column_indices := _find_column_indices(header, location):
            return [
                (location, _select_cells(cells, column_indices, len(header), location))
                for location, cells in rows
                if any(cells) and cells != header and not cells[0].startswith("# ")
            ]
    return []


def _read_rows(lines: list[str], delimiter: str, first_number: int, path: Path) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(lines, first_number):
        (cells,) = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
        yield f"Line {number} of {path}", [cell.strip() for cell in cells]


def _find_column_indices(header: list[str], location: str) -> list[int]:
    """Return the indices of the file, x and y columns; none unless `header` has all of them."""
    names = [re.sub(r"[\W_]", "", name.casefold()) for name in header]
    candidate_lists = []
    for patterns in _COLUMN_PATTERNS.values():
        matches = ([index for index, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in patterns)
        candidate_lists.append(next(filter(None, matches), []))
    if not all(candidate_lists):
        return []
    for column, (first, *others) in zip(_COLUMN_PATTERNS, candidate_lists, strict=True):
        if others:
            raise PanoweaveError(
                f"{location} has two {column} columns, {header[first]} and {header[others[0]]}. Remove one."
            )
    return [indices[0] for indices in candidate_lists]


def _select_cells(cells: list[str], column_indices: list[int], column_count: int, location: str) -> list[str]:
    if len(cells) <= max(column_indices) or any(cells[column_count:]):
        raise PanoweaveError(f"{location} has {len(cells)} values, but its header has {column_count}.")
    return [cells[index] for index in column_indices]
