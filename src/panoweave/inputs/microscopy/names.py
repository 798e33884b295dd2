"""What the file names of tiles state: z and time indices, grid cells, wells, and the scan of a repeated position."""

import math
import re
from collections.abc import Hashable, Sequence
from itertools import product

import numpy as np

from panoweave.geometry.types import Points
from panoweave.model.plane_metadata import PlaneMetadata

_STACK_PATTERNS = {"Z": r"(?<![a-z])z[-_]?\d+", "T": r"(?<![a-z])(?:time|tp|t)[-_]?\d+"}
_TILE_NUMBER_PATTERN = r"(?<![a-z])(?:s|f|m|xy|x|r|row|pos|position|tile|field|site)[-_ ]?\d+"
_WELL_PATTERN = re.compile(r"(?<![A-Za-z\d])[A-P]\d\d?(?![a-z\d])")


def get_stack_pattern(name: str) -> str:
    """Return the pattern of the z and time tokens in names like `name`. Without a tile number, `t1` is one."""
    has_tile_number = re.search(_TILE_NUMBER_PATTERN, name, re.IGNORECASE)
    return "|".join(_STACK_PATTERNS.values()) if has_tile_number else _STACK_PATTERNS["Z"]


def parse_stack_names(names: Sequence[str]) -> PlaneMetadata | None:
    """Return the axes and channels of planes with `names` like `z01-DAPI`; None unless they form a whole stack."""
    coordinates = {
        axis: ["".join(re.findall(pattern, name, re.IGNORECASE)) for name in names]
        for axis, pattern in _STACK_PATTERNS.items()
    }
    stack_pattern = re.compile(f"-?(?:{'|'.join(_STACK_PATTERNS.values())})", re.IGNORECASE)
    coordinates["C"] = [stack_pattern.sub("", name).strip("-") for name in names]
    values = {axis: list(dict.fromkeys(column)) for axis, column in coordinates.items() if len(set(column)) > 1}
    axes = sorted(values, key=lambda axis: -coordinates[axis].index(values[axis][1]))  # slowest first
    if values.keys() <= {"C"} or math.prod(map(len, values.values())) != len(names):
        return None
    if list(zip(*map(coordinates.__getitem__, axes), strict=True)) != list(product(*map(values.__getitem__, axes))):
        return None
    return PlaneMetadata(tuple((axis, len(values[axis])) for axis in axes), tuple(values.get("C", ())))


def parse_grid_cells(names: Sequence[str]) -> Points | None:
    """Return the two numbers that vary in `names`, if they identify each tile as a row and a column would."""
    number_lists = [re.findall(r"\d{1,9}", name) for name in names]
    if len(set(map(len, number_lists))) > 1:
        return None
    numbers = np.array(number_lists, float)
    cells = numbers[:, np.ptp(numbers, 0) > 0]
    return cells if cells.shape[1] == 2 and len(np.unique(cells, axis=0)) == len(names) else None


def find_well_name(name: str) -> str:
    """Return the first token of `name` like `B07`, or an empty string."""
    return match[0] if (match := _WELL_PATTERN.search(name)) else ""


def label_repeated_scans(names: Sequence[str], positions: Sequence[Hashable]) -> list[str]:
    """Return the scan of each tile: the shortest prefix or suffix of `names` within which no position repeats.

    All labels are equal if most `positions` are unique, or if no such part of the names exists.
    """
    if len(set(positions)) <= 0.75 * len(positions):
        token_lists = [re.findall(r"\d+|\D+", name) for name in names]
        lengths = range(1, max(map(len, token_lists)) + 1)
        candidates = [
            ["".join(tokens[part]) for tokens in token_lists]
            for length in lengths
            for part in (slice(length), slice(-length, None))
        ]
        candidates = [labels for labels in candidates if len(set(zip(labels, positions, strict=True))) == len(names)]
        labels = min(candidates, key=lambda labels: len(set(labels)), default=list(names))
        if len(set(labels)) <= len(names) / 2:
            return labels
    return [""] * len(names)
