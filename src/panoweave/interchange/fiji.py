"""Reading and writing of tile positions in the TileConfiguration.txt of Fiji's stitching plugin."""

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.geometry.canvas import Canvas
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.interchange.numbers import parse_numbers
from panoweave.interchange.paths import compute_relative_path
from panoweave.interchange.position_table import parse_position_table
from panoweave.model.alignment import Alignment
from panoweave.model.photo import Photo, abbreviate_names, normalize_name
from panoweave.record import Record
from panoweave.runtime.files import read_text_file

# name; series; (x, y)
_TILE_PATTERN = re.compile(
    r'(?P<name>.+?)[;\t,][ "]*(?P<series>\d{1,9})?[;\t, "]*\((?P<point>[^()]*\d[^()]*)\)[\s;,"]*(#.*)?'
)
_SETTING_PATTERN = re.compile(r"(dim|multiseries)\s*=\s*(\w+)[\s;,]*(#.*)?", re.IGNORECASE)
_EXAMPLE_LINE = "tile.tif; ; (120.5, 0.0)"
_MAX_TILE_COORDINATE = 1e9  # in pixels
_MAX_UNREPORTED_ERROR_PIXELS = 0.5


TileKey: TypeAlias = tuple[str, int | None]  # file name and series index
TilePosition: TypeAlias = tuple[float, float, float]  # x and y in pixels, z in planes
_TileRow: TypeAlias = tuple[str, TileKey, list[str]]  # location in the file, key and coordinates


class TileConfiguration(Record):
    positions: dict[int, TilePosition]  # of the top-left corner of each listed photo, by photo index
    notes: list[str]  # on tiles without a photo, and photos without a tile


def read_tile_configuration(path: Path, photos: Sequence[Photo]) -> TileConfiguration:
    files_by_key: dict[TileKey, list[tuple[int, Path]]] = {}
    for index, photo in enumerate(photos):
        for file in photo.source_paths:
            key = (normalize_name(file.name), photo.decode_settings.series_index)
            files_by_key.setdefault(key, []).append((index, file))
    tiles, positions, unmatched_names = parse_tile_configuration(read_text_file(path), path), {}, []
    for (name, series_index), position in tiles.items():
        file_name = normalize_name(PureWindowsPath(name).name)  # accepts both path separators
        matches = files_by_key.get((file_name, series_index or 0)) or files_by_key.get((file_name, None), [])
        for cycle_index in {photos[index].stage_location.cycle_index for index, _ in matches}:
            candidates = [match for match in matches if photos[match[0]].stage_location.cycle_index == cycle_index]
            positions[_select_photo_index(name, candidates, path)] = position
        unmatched_names += [] if matches else [name if series_index is None else f"{name} (series {series_index})"]
    if not positions:
        raise PanoweaveError(f"None of the tiles in {path}, such as {unmatched_names[0]}, is among the photos.")
    notes = []
    if unmatched_names:
        notes.append(f"{path} lists tiles that are not among the photos: {abbreviate_names(unmatched_names)}.")
    if unlisted_names := [photo.name for index, photo in enumerate(photos) if index not in positions]:
        notes.append(f"{path} has no position for {abbreviate_names(unlisted_names)}.")
    return TileConfiguration(dict(sorted(positions.items())), notes)


def _select_photo_index(name: str, candidates: list[tuple[int, Path]], path: Path) -> int:
    """Return the photo index of the one of `candidates`, given as (index, file), whose directory matches `name`."""
    if len(candidates) > 1:
        parts = PureWindowsPath(name).parts
        expected_path = path.parent.joinpath(*parts).resolve()
        exact_matches = [(index, file) for index, file in candidates if file.resolve() == expected_path]
        suffix_matches = [(index, file) for index, file in candidates if file.parts[-len(parts) :] == parts]
        candidates = exact_matches or suffix_matches or candidates
    if len(candidates) > 1:
        (_, file_a), (_, file_b) = candidates[:2]
        raise PanoweaveError(f"{name} in {path} could be {file_a} or {file_b}. Specify more of its path.")
    return candidates[0][0]


def _parse_tile_lines(text: str, path: Path) -> list[_TileRow]:
    rows: list[_TileRow] = []
    dimension_count = 2
    for line_number, line in enumerate((line.strip() for line in text.split("\n")), 1):
        if line.lstrip('"').startswith("#") or not line.strip(';,\t "'):
            continue
        location = f"Line {line_number} of {path}"
        if setting_match := _SETTING_PATTERN.fullmatch(line):
            dimension_count = 2 + (setting_match[2] == "3") if setting_match[1].lower() == "dim" else dimension_count
        elif len(line) < 1000 and "\0" not in line and (tile_match := _TILE_PATTERN.fullmatch(line)):
            coordinates = _split_coordinates(tile_match["point"], dimension_count, location)
            series_index = int(tile_match["series"]) if tile_match["series"] else None
            rows.append((location, (tile_match["name"].strip('" '), series_index), coordinates))
        elif rows or re.search(r"\.\w+\W*[;\t,].*\d", line[:1000]):  # earlier text is a title
            hint = "" if rows else " A table needs a header with the columns file, x and y."
            raise PanoweaveError(f"{location} does not have the form `{_EXAMPLE_LINE}`: {line[:80]!r}.{hint}")
    return rows


def parse_tile_configuration(text: str, path: Path) -> dict[TileKey, TilePosition]:
    """Parse Fiji's format, or a table of positions."""
    rows: list[_TileRow] = [
        (location, (name, None), [x, y, "0"]) for location, (name, x, y) in parse_position_table(text, path)
    ] or _parse_tile_lines(text, path)
    if not rows:
        raise PanoweaveError(f"{path} lists no tiles. Expected lines of the form `{_EXAMPLE_LINE}`.")
    entries = [(location, coordinate) for location, _, coordinates in rows for coordinate in coordinates]
    numbers = iter(parse_numbers(entries, [_MAX_TILE_COORDINATE] * len(entries)))
    tiles: dict[TileKey, TilePosition] = {}
    for location, key, _ in rows:
        position = (next(numbers), next(numbers), next(numbers))
        if not all(abs(value) <= _MAX_TILE_COORDINATE for value in position):
            raise PanoweaveError(f"{location} has a coordinate beyond ±{_MAX_TILE_COORDINATE:,.0f} pixels.")
        if tiles.setdefault(key, position) != position:
            raise PanoweaveError(f"{location} assigns a second position to {key[0]}. List each file once.")
    return tiles


def _split_coordinates(text: str, dimension_count: int, location: str) -> list[str]:
    """Return the texts of x, y and z. Commas may separate them, be their decimal marks, or both."""
    fields = text.split(",")
    comma_pairs = [",".join(fields[index : index + 2]) for index in range(0, len(fields), 2)] * (len(fields) % 2 == 0)
    for coordinates in (re.split(r";|,\s", text), fields, comma_pairs):
        if len(coordinates) in (2, dimension_count):
            return [*coordinates, "0"][:3]
    cause = (
        "three numbers, but no preceding `dim = 3`" if len(fields) == 3 else f"no position of {dimension_count} numbers"
    )
    raise PanoweaveError(f"{location} has {cause}.")


def write_tile_configuration(alignment: Alignment, canvas: Canvas, path: Path) -> list[str]:
    """Write the top-left corner of each tile, in tile pixels from the canvas origin.

    Return notes on what the format cannot represent.
    """
    photos, cameras = alignment.photos, alignment.cameras
    points = np.array([camera.lens.sample_grid(5).reshape(-1, 2) for camera in cameras])
    rays = [camera.unproject_points(photo_points) for camera, photo_points in zip(cameras, points, strict=True)]
    projected = np.array([canvas.project_rays(photo_rays) for photo_rays in rays])
    if not np.isfinite(projected).all():
        raise PanoweaveError("The photos are rotated too far for a tile file of translations. Use .json or .pto.")
    scale = np.median(np.sqrt(projected.var(1).sum(1) / points.var(1).sum(1)))
    translations = (projected + 0.5) / (1.0 if abs(scale - 1) < 1e-3 else scale) - 0.5 - points
    origins = translations.mean(1)
    lines = [f"# written by {SOFTWARE_NAME}", "dim = 2", ""]
    if any(photo.decode_settings.series_index is not None for photo in photos):
        lines.insert(2, "multiseries = true")
    for photo, (x, y) in zip(photos, origins.tolist(), strict=True):
        name = compute_relative_path(photo.path, path.parent) if photo.path else photo.name
        if set(name) & set(";\r\n"):
            raise PanoweaveError(f"A tile file cannot refer to {name!r}. Rename it without semicolons or line breaks.")
        series_text = "" if photo.decode_settings.series_index is None else photo.decode_settings.series_index
        lines.append(f"{'./' * name.startswith('#')}{name}; {series_text}; ({x:z.3f}, {y:z.3f})")
    path.write_text("\n".join([*lines, ""]), "utf-8", "surrogateescape", newline="\n")

    notes = []
    if (max_error := np.linalg.norm(translations - origins[:, None], axis=2).max()) > _MAX_UNREPORTED_ERROR_PIXELS:
        notes.append(f"A tile file stores only translations; the maximum error is {max_error:.1f} px.")
    if any(photo.decode_settings.channel_paths for photo in photos):
        notes.append("The tile file names each tile's first channel; the other channels have the same positions.")
    if any(photo.decode_settings.plane_indices for photo in photos):
        notes.append("The z offsets are not in the tile file.")
    if any(photo.orientation != 1 for photo in photos):
        notes.append("The positions are for upright photos, and Fiji does not apply EXIF orientation.")
    if any(not photo.path or photo.decode_settings.video_frame for photo in photos):
        notes.append("Fiji cannot open arrays or single frames of a video by name; save them as files.")
    return notes
