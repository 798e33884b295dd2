"""Warnings about the regions of a panorama that could not be verified."""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np

from panoweave.geometry.canvas import Canvas
from panoweave.model.photo import Photo, abbreviate_names
from panoweave.record import Record


class WarningKind(StrEnum):
    """The values are released as the `kind` of a warning in `--json` and in projects."""

    MISALIGNED = "misaligned"  # the pixels of an overlap contradict the poses
    PARALLAX = "parallax"  # a region of an overlap is displaced beyond the reach of the local warps
    UNVERIFIED = "unverified"  # no pixels confirm the pose of a photo
    HOLE = "hole"  # no photo covers a region that photos surround


class AlignmentWarning(Record):
    """A warning of an `Alignment`. It is independent of the canvas."""

    kind: WarningKind
    photo_indices: tuple[int, ...]
    ray: tuple[float, float, float]  # the position, in the world frame of the alignment
    message: str  # a lowercase clause without photo names or a final period


class CanvasWarning(Record):
    """A warning of a `Panorama`: the names of its photos, and its position in output pixels."""

    kind: WarningKind
    photos: tuple[str, ...]
    position: tuple[int, int] | None  # (x, y); None if it is outside the output image
    message: str

    def __str__(self) -> str:
        position_text = f"at {self.position}" if self.position else "outside the image"
        return f"{abbreviate_names(list(self.photos))} {position_text}: {self.message}."

    def to_json(self) -> dict[str, object]:
        position = list(self.position) if self.position else None
        return {"kind": str(self.kind), "photos": list(self.photos), "position": position, "message": self.message}


def project_warnings(
    warnings: Sequence[AlignmentWarning], photos: Sequence[Photo], canvas: Canvas
) -> list[CanvasWarning]:
    """Return `warnings` with the names of their `photos` and their positions on `canvas`."""
    canvas_warnings = []
    for warning in warnings:
        x, y = np.rint(canvas.project_rays(np.array(warning.ray)))
        position = (int(x), int(y)) if 0 <= x < canvas.size[0] and 0 <= y < canvas.size[1] else None
        names = tuple(photos[index].name for index in warning.photo_indices)
        canvas_warnings.append(CanvasWarning(warning.kind, names, position, warning.message))
    return canvas_warnings
