"""PTO syntax: each line starts with a type letter, followed by fields such as w4000, v=0 and n"a.jpg"."""

import math
import re
from pathlib import Path
from typing import TypeAlias

from msgspec import field

from panoweave.errors import PanoweaveError
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.hugin import LensKind, compute_focal_length, compute_horizontal_fov
from panoweave.geometry.projection import PROJECTIONS, ProjectionName
from panoweave.record import Record

LENS_KIND_BY_CODE: dict[int, LensKind] = {
    0: "rectilinear",
    1: "cylindrical",
    2: "fisheye",  # circular
    3: "fisheye",
    4: "equirectangular",
    8: "orthographic",
    10: "stereographic",
    20: "thoby",
    21: "equisolid",
}
PROJECTION_BY_CODE: dict[int, ProjectionName] = {
    0: "rectilinear",
    1: "cylindrical",
    2: "equirectangular",
    3: "fisheye",
    4: "stereographic",
    5: "mercator",
    6: "transverse-mercator",
    19: "panini",
}
CIRCULAR_FISHEYE_CODE = 2
CIRCULAR_CROP_CODES = (CIRCULAR_FISHEYE_CODE, 8, 20)
ISO_100_STOPS = math.log2(100)  # Eev plus `CaptureMetadata.exposure_stops`
DEFAULT_PANINI_PARAMETERS = [100, 0, 0]  # the value of field P

_FIELD_PATTERN = re.compile(r'([A-Za-z]+)("[^"]*"|\S*)')
_MAX_FIELD_MAGNITUDE = 1e9
# Hugin clamps the horizontal field of view to these values.
_MAX_FOV_DEGREES = {"rectilinear": 179.0, "stereographic": 359.0, "panini": 320.0, "transverse-mercator": 165.0}

PtoValue: TypeAlias = str | float


class PtoLine(Record):
    """One parsed line of a .pto file."""

    kind: str
    fields: dict[str, str]
    location: str = ""  # line number and path, for error messages
    is_disabled: bool = False
    links: dict[str, int] = field(default_factory=dict)  # by field name, the first image that shares its value

    def get_float(self, name: str, default: float | None = None) -> float:
        if name not in self.fields and default is not None:
            return default
        values = self.get_floats(name)
        if len(values) != 1:
            raise self.make_error(f"{name} must be one number, with a point for decimals, not {self.fields[name]!r}")
        return values[0]

    def get_int(self, name: str, default: int | None = None) -> int:
        return round(self.get_float(name, default))

    def get_floats(self, name: str) -> list[float]:
        if name not in self.fields:
            raise self.make_error(f"field {name} is missing")
        try:
            values = [float(token) for token in self.fields[name].replace(",", " ").split()]
        except ValueError:
            values = [math.nan]
        if not all(abs(value) < _MAX_FIELD_MAGNITUDE for value in values):
            raise self.make_error(f"{name} has the invalid value {self.fields[name][:40]!r}")
        return values

    def make_error(self, reason: str) -> PanoweaveError:
        return PanoweaveError(f"{self.location}: {reason}.")


def parse_lines(text: str, path: Path) -> list[PtoLine]:
    """Return the p, i, c and k lines, with each back-reference such as v=0 replaced by its value."""
    lines: list[PtoLine] = []
    image_lines: list[PtoLine] = []
    is_disabled = False
    for line_number, line_text in enumerate(text.split("\n"), 1):
        kind, field_text = [*line_text.split(None, 1), "", ""][:2]
        if kind == "*":
            break
        if kind == "#-hugin":
            is_disabled = "disabled" in field_text.split()
        if kind not in ("p", "i", "c", "k"):
            continue
        fields = {name: value.strip('"') for name, value in _FIELD_PATTERN.findall(field_text)}
        line = PtoLine(kind, fields, f"Line {line_number} of {path}", is_disabled and kind == "i")
        if field_text.count('"') % 2:
            raise line.make_error("a quotation mark is not closed; the file may be truncated")
        if kind == "i":
            for name, value in fields.items():
                if reference := name != "n" and re.fullmatch(r"=(\d{1,9})", value):
                    if int(reference[1]) >= len(image_lines) or name not in image_lines[int(reference[1])].fields:
                        raise line.make_error(f"{name}{value} refers to no field of an earlier image")
                    fields[name] = image_lines[int(reference[1])].fields[name]
                    line.links[name] = image_lines[int(reference[1])].links.get(name, int(reference[1]))
            image_lines.append(line)
            is_disabled = False
        lines.append(line)
    return lines


def format_line(kind: str, /, **fields: PtoValue) -> str:
    """Return one .pto line. Numbers use fixed-point notation because Hugin cannot parse exponents."""
    tokens = (
        name + (value if isinstance(value, str) else f"{value:z.12f}".rstrip("0").rstrip("."))
        for name, value in fields.items()
    )
    return " ".join([kind, *tokens])


def parse_canvas(line: PtoLine, notes: list[str]) -> Canvas:
    """Return the canvas of a p `line`. If its projection is unsupported, append a note to `notes`."""
    code, width, height = line.get_int("f"), line.get_int("w"), line.get_int("h")
    projection = PROJECTION_BY_CODE.get(code, "equirectangular")
    has_custom_parameters = (
        projection == "panini" and "P" in line.fields and line.get_floats("P") != DEFAULT_PANINI_PARAMETERS
    )
    if code not in PROJECTION_BY_CODE or has_custom_parameters:
        description = f"f{code} with P={line.fields['P']!r}" if has_custom_parameters else f"f{code}"
        notes.append(f"Hugin's projection {description} is not supported; {projection} is used instead.")
    if min(width, height) < 1 or line.get_float("v") < 1e-6:
        raise line.make_error("the panorama's width w, height h and field of view v must be positive")
    width += width % 2 if code == 2 else 0
    fov_degrees = min(line.get_float("v"), _MAX_FOV_DEGREES.get(projection, 360.0))
    focal_length = compute_focal_length(PROJECTIONS[projection], width, fov_degrees)
    canvas = Canvas(projection, focal_length, ((width - 1) / 2, (height - 1) / 2), (width, height))
    crop = parse_crop(line).intersect_box(Box.from_size(canvas.size))
    return canvas.crop_to_box(crop) if crop.area else canvas


def parse_crop(line: PtoLine) -> Box:
    """Return the crop box S of `line`, or an empty box if it has none."""
    bounds = line.get_floats("S") if "S" in line.fields else [0, 0, 0, 0]
    if len(bounds) != 4:
        raise line.make_error("the crop S must be left,right,top,bottom")
    left, right, top, bottom = map(round, bounds)
    return Box(left, top, right, bottom)


def build_canvas_fields(canvas: Canvas, can_recenter: bool) -> dict[str, PtoValue]:
    """Return the p line fields. If `can_recenter`, the photo poses absorb the offset and no crop is needed."""
    projection, (width, height) = PROJECTIONS[canvas.projection], canvas.size
    left, full_width = (
        (0, width) if can_recenter or projection.is_periodic else _compute_centering_padding(canvas.center[0], width)
    )
    top, full_height = (0, height) if can_recenter else _compute_centering_padding(canvas.center[1], height)
    full_width += full_width % 2 if canvas.projection == "equirectangular" else 0
    spans_360 = projection.is_periodic and full_width >= math.tau * canvas.focal - 0.01
    fov_degrees = 360.0 if spans_360 else compute_horizontal_fov(projection, full_width, canvas.focal)
    code = next(code for code, name in PROJECTION_BY_CODE.items() if name == canvas.projection)
    fields: dict[str, PtoValue] = {"f": code, "w": full_width, "h": full_height}
    fields["v"] = fov_degrees if fov_degrees < 360 else 360
    if (full_width, full_height) != canvas.size:
        fields["S"] = f"{left},{left + width},{top},{top + height}"
    if canvas.projection == "panini":
        fields["P"] = '"{} {} {}"'.format(*DEFAULT_PANINI_PARAMETERS)
    return fields


def _compute_centering_padding(center: float, length: int) -> tuple[int, int]:
    """Return the leading margin and padded length that put `center` within 0.25 pixels of the midpoint."""
    centered_length = round(2 * center + 1)
    margin = max(0, length - centered_length)
    return margin, centered_length + 2 * margin
