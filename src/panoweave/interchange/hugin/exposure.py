"""The exposure values (Eev) of a written Hugin project."""

from contextlib import suppress
from itertools import pairwise

import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.imaging.raster import convert_pixels, convert_to_gray
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.decoders.registry import read_header
from panoweave.inputs.unresolved import UnresolvedSource
from panoweave.interchange.hugin.syntax import ISO_100_STOPS
from panoweave.model.alignment import Alignment
from panoweave.model.photo import Photo

_DEFAULT_BRACKET_STEP_STOPS = 2.0
_MIN_WELL_EXPOSED, _MAX_WELL_EXPOSED = 0.004, 0.8  # in linear light


def compute_exposure_values(alignment: Alignment) -> list[float]:
    """Return the Eev of each photo: from EXIF if all have it, and measured in brackets whose EXIF does not vary."""
    exif_stops = [_read_exposure_stops(photo) for photo in alignment.photos]
    values = np.array([0.0 if None in exif_stops else ISO_100_STOPS - (stops or 0) for stops in exif_stops])
    for bracket in map(list, alignment.brackets):
        if not np.ptp(values[bracket]):
            steps = [_measure_stop_difference(alignment.photos[a], alignment.photos[b]) for a, b in pairwise(bracket)]
            stops = np.cumsum([0.0, *steps])
            values[bracket] -= stops - stops.mean()
    return [round(float(value), 4) for value in values]


def _read_exposure_stops(photo: Photo) -> float | None:
    if photo.capture.exposure_stops is None and photo.path and isinstance(photo.source, UnresolvedSource):
        with suppress(DecodeError):
            return read_header(photo.path).capture.exposure_stops
    return photo.capture.exposure_stops


def _measure_stop_difference(darker: Photo, brighter: Photo) -> float:
    """Return the ratio of the photos' intensity quantiles in stops; a default if a file is missing."""
    quantiles = []
    for photo in (darker, brighter):
        try:
            source = read_header(photo.path).source if photo.path else photo.source
            pixels = source.decode_raster(1 / 8).resize_to_scale(1 / 8).pixels
        except PanoweaveError:
            return _DEFAULT_BRACKET_STEP_STOPS
        quantiles.append(np.percentile(convert_pixels(convert_to_gray(pixels), np.float32, 1), np.arange(1, 100)))
    dark, bright = quantiles
    valid_mask = (dark > _MIN_WELL_EXPOSED) & (bright < _MAX_WELL_EXPOSED) & (bright > dark)
    return (
        float(np.median(np.log2(bright[valid_mask] / dark[valid_mask])))
        if valid_mask.any()
        else _DEFAULT_BRACKET_STEP_STOPS
    )
