"""Reads what the user states about the photos, from files or from arrays and objects."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from panoweave.errors import PanoweaveError, UsageError
from panoweave.geometry.lenses.division import FULL_FRAME_DIAGONAL_MM, Lens
from panoweave.geometry.types import Pair
from panoweave.inputs.decoders.base import ArraySource
from panoweave.inputs.masks import find_photo
from panoweave.model.matches import TiePoints
from panoweave.model.photo import Photo
from panoweave.options import InMemoryValue, Options

if TYPE_CHECKING:
    from panoweave.interchange.fiji import TileConfiguration

MAX_LENS_FIT_ERROR = 1e-3  # of the photo diagonal


def bind_input_names(options: Options, inputs: object) -> Options:
    """Return `options` whose in-memory values know the paths in `inputs`, so that an index means a position there."""
    items = inputs if isinstance(inputs, list | tuple) else ()
    if not (path_count := sum(isinstance(item, str | os.PathLike) for item in items)):
        return options
    array_names = map(str, count(path_count))  # in-memory photos are numbered after the files
    names = tuple(os.fspath(item) if isinstance(item, str | os.PathLike) else next(array_names) for item in items)
    values = {name: getattr(options, name) for name in ("mask", "points", "positions")}
    bound = {
        name: replace(value, input_names=names) for name, value in values.items() if isinstance(value, InMemoryValue)
    }
    return options.replace_values(**bound)


def apply_focal_length(photos: list[Photo], options: Options) -> list[Photo]:
    """Return `photos` with the focal length of `options`, if any, instead of that of their EXIF."""
    if not (options.focal_length or options.focal_length_35mm):
        return photos
    diagonal_ratio = (options.focal_length_35mm or 0) / FULL_FRAME_DIAGONAL_MM
    focal_lengths = [options.focal_length or diagonal_ratio * math.hypot(*photo.size) for photo in photos]
    return [
        replace(photo, capture=replace(photo.capture, focal_length=focal_length))
        for photo, focal_length in zip(photos, focal_lengths, strict=True)
    ]


def load_mask_arrays(mask: InMemoryValue, photos: Sequence[Photo]) -> list[tuple[str | None, ArraySource]]:
    """Return (photo name, mask) for one array, a sequence with one array or None per photo, or a mapping."""
    with _translate_errors("mask", "an array, one array per photo, or a mapping from photo to array"):
        is_single = not isinstance(mask.value, Mapping | list | tuple)
        entries = [(None, mask.value)] if is_single else _list_named_entries(mask, photos)
        return [(name, _create_mask_source(np.asarray(array))) for name, array in entries if array is not None]


def load_control_points(points: str | InMemoryValue, photos: Sequence[Photo]) -> dict[Pair, TiePoints]:
    """Return the tie points of a file, of rows like its own, or of a mapping from photo pairs to (n, 4) arrays."""
    from panoweave.interchange.control_points import build_tie_points, read_control_points

    if isinstance(points, str):
        return read_control_points(Path(points), photos)
    with _translate_errors(
        "points", "rows of (photo_a, x_a, y_a, photo_b, x_b, y_b), or a mapping from pairs to (n, 4)"
    ):
        rows = points.value
        if isinstance(rows, Mapping):
            rows = [(a, xa, ya, b, xb, yb) for (a, b), array in rows.items() for xa, ya, xb, yb in array]
        text_rows = [
            (f"row {index}", [_name_photo(a, points), str(xa), str(ya), _name_photo(b, points), str(xb), str(yb)])
            for index, (a, xa, ya, b, xb, yb) in enumerate(rows)
        ]
        return build_tie_points(iter(text_rows), photos)


def load_positions(positions: str | InMemoryValue, photos: Sequence[Photo]) -> "TileConfiguration":
    """Return the top-left corner of each tile, by photo index, for a file, an (n, 2) array or a mapping."""
    from panoweave.interchange.fiji import TileConfiguration, read_tile_configuration

    if isinstance(positions, str):
        return read_tile_configuration(Path(positions), photos)
    with _translate_errors("positions", "finite (x, y) for each photo, or a mapping from photo to (x, y)"):
        origins = {}
        for name, (x, y) in _list_named_entries(positions, photos):
            if not (photo := find_photo(name, photos)):
                raise PanoweaveError(f"{name} is not among the photos")
            origins[photos.index(photo)] = (float(x), float(y), 0.0)
        np.asarray_chkfinite(list(origins.values()))
        return TileConfiguration(dict(sorted(origins.items())), [])


def load_lenses(lens: str | InMemoryValue, photos: Sequence[Photo]) -> list[Lens]:
    """Return the lens of each photo, for a lens file or for OpenCV's camera matrix and distortion coefficients."""
    from panoweave.geometry.lenses.opencv import fit_lens
    from panoweave.interchange.lens_file import adapt_lens_to_photo, read_lens

    if isinstance(lens, str):
        calibrated = read_lens(Path(lens))
        return [adapt_lens_to_photo(calibrated, photo) for photo in photos]
    with _translate_errors("lens", "(camera_matrix, distortion_coefficients), or an entry of Panorama.cameras"):
        value, size = lens.value, photos[0].size
        if hasattr(value, "camera_matrix"):
            matrix, coefficients = value.camera_matrix, value.distortion_coefficients
        else:
            matrix, coefficients = (value, ()) if len(value) == 3 else value
        if any(photo.size != size for photo in photos):
            raise PanoweaveError("a camera matrix requires photos of one size")
        is_fisheye = getattr(value, "distortion_model", "") == "fisheye"
        arrays = np.asarray_chkfinite(matrix, float).reshape(3, 3), np.asarray_chkfinite(coefficients, float).ravel()
        fitted, error = fit_lens(size, *arrays, is_fisheye)
        if not error < MAX_LENS_FIT_ERROR * math.hypot(*size):
            raise PanoweaveError(f"a radial model with square pixels deviates from it by {error:.1f} px")
        return [fitted] * len(photos)


def _list_named_entries(option: InMemoryValue, photos: Sequence[Photo]) -> list[tuple[str, Any]]:
    if isinstance(option.value, Mapping):
        return [(_name_photo(key, option), value) for key, value in option.value.items()]
    if len(option.value) != len(photos):
        raise PanoweaveError(f"it has {len(option.value)} entries, but there are {len(photos)} photos")
    if len(option.input_names) == len(photos):
        return list(zip(option.input_names, option.value, strict=True))
    return [(photo.name if photo.path else str(photo.input_index), option.value[photo.input_index]) for photo in photos]


def _name_photo(key: Any, option: InMemoryValue) -> str:
    """Return a name that `find_photo` accepts, for a name, a path or an input index."""
    if isinstance(key, str | os.PathLike):
        return str(os.fspath(key))
    return option.input_names[int(key)] if option.input_names else str(int(key))


def _create_mask_source(array: Any) -> ArraySource:
    """A single channel excludes its zeros. RGB has the color coding of a mask file."""
    if array.dtype.kind not in "buif" or array.shape[2:] not in ((), (3,)) or array.ndim < 2 or not array.size:
        raise ValueError(f"{array.dtype} of shape {array.shape}")
    return ArraySource((array != 0).astype(np.uint8) * 255 if array.ndim == 2 else array.astype(np.uint8))


@contextmanager
def _translate_errors(option_name: str, expected_text: str) -> Iterator[None]:
    try:
        yield
    except PanoweaveError as error:
        raise UsageError(f"{option_name} cannot be used: {str(error).rstrip('.')}.") from None
    except (ValueError, TypeError, IndexError) as error:
        raise UsageError(f"{option_name} must be a path, {expected_text} ({error}).") from None
