"""The ICC profile that describes the written pixels.

A conversion between integer and float pixels applies `GAMMA`, so the photos' tone curves are rewritten to match.
"""

import logging
import struct
from typing import Any

import numpy as np

from panoweave.geometry.types import Array, Matrix
from panoweave.imaging.raster import GAMMA
from panoweave.inputs.preview import get_thumbnail
from panoweave.model.tiled_image import TiledImage
from panoweave.record import Record

logger = logging.getLogger(__name__)

CURVE_INPUTS = np.linspace(0, 1, 4096)
XYZ_FROM_SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
_CURVE_TAGS, _COLORANT_TAGS = (b"rTRC", b"gTRC", b"bTRC"), (b"rXYZ", b"gXYZ", b"bXYZ")
_COPIED_TAGS = (b"cprt", b"wtpt", b"chad", *_COLORANT_TAGS)
_HEADER_BYTES = 128
_CURVE_TOLERANCE = 0.01  # of white; the sRGB curve is this close to a gamma of 2.2
_PARSE_ERRORS = (KeyError, IndexError, ValueError, struct.error)


class ColorEncoding(Record, eq=False):
    """The meaning of pixel values under a matrix or gray profile."""

    curves: dict[bytes, Array]  # linear light at `CURVE_INPUTS`, by tag
    xyz_from_rgb: Matrix | None  # relative to D50; None for gray


def select_icc_profile(image: TiledImage, output_dtype: Any) -> bytes | None:
    """Return the profile of `image` written with pixels of `output_dtype`. None means the sRGB primaries."""
    photo = min(image.alignment.photos, key=lambda photo: photo.sort_key)
    profile = photo.icc_profile
    if not profile or profile[16:20] != (b"RGB " if image.channel_count == 3 else b"GRAY"):
        return None
    is_float_source, is_float_output = get_thumbnail(photo).pixels.dtype.kind == "f", np.dtype(output_dtype).kind == "f"
    if is_float_source == is_float_output:
        return profile
    try:
        return _reencode_profile(profile, GAMMA if is_float_source else 1 / GAMMA)
    except _PARSE_ERRORS:
        logger.warning("The photos' ICC profile has no tone curves and is omitted. Use --depth auto to keep it.")
        return None


def parse_color_encoding(profile: bytes) -> ColorEncoding | None:
    """Return None if `profile` is damaged or consists of lookup tables."""
    try:
        return _parse_encoding(_parse_tags(profile))
    except _PARSE_ERRORS:
        return None


def is_srgb_profile(profile: bytes) -> bool:
    encoding = parse_color_encoding(profile)
    if not encoding or encoding.xyz_from_rgb is None:
        return False
    has_srgb_curves = all(is_gamma_curve(curve, GAMMA) for curve in encoding.curves.values())
    return has_srgb_curves and has_srgb_primaries(encoding.xyz_from_rgb)


def has_srgb_primaries(xyz_from_rgb: Matrix) -> bool:
    return np.allclose(xyz_from_rgb, XYZ_FROM_SRGB, atol=0.002)


def is_gamma_curve(curve: Array, gamma: float) -> bool:
    return bool(np.abs(curve - CURVE_INPUTS**gamma).max() < _CURVE_TOLERANCE)


def _parse_tags(profile: bytes) -> dict[bytes, bytes]:
    table_start = _HEADER_BYTES + 4
    table = profile[table_start : table_start + 12 * min(100, int.from_bytes(profile[_HEADER_BYTES:table_start]))]
    return {name: profile[offset : offset + size] for name, offset, size in struct.iter_unpack(">4sII", table)}


def _parse_encoding(tags: dict[bytes, bytes], exponent: float = 1.0) -> ColorEncoding:
    """Return the encoding of the values that, raised to `exponent`, are encoded as `tags` describe."""
    names = (b"kTRC",) if b"kTRC" in tags else _CURVE_TAGS
    curves = {name: _evaluate_curve(tags[name], CURVE_INPUTS**exponent) for name in names}
    if b"kTRC" in tags:
        return ColorEncoding(curves, None)
    return ColorEncoding(
        curves, np.array([struct.unpack_from(">3i", tags[name], 8) for name in _COLORANT_TAGS]).T / 65536
    )


def _evaluate_curve(data: bytes, inputs: Array) -> Array:
    """Evaluate a `curv` or `para` element, as defined in sections 10.6 and 10.18 of ICC.1:2022."""
    if data[:4] == b"curv":
        table = np.frombuffer(data, ">u2", int.from_bytes(data[8:12]), 12)
        if len(table) < 2:
            return np.asarray(inputs ** (table[0] / 256 if len(table) else 1.0))
        return np.asarray(np.interp(inputs, np.linspace(0, 1, len(table)), table / 65535))
    function_type = int.from_bytes(data[8:10])
    parameters = (np.frombuffer(data, ">i4", (1, 3, 4, 5, 7)[function_type], 12) / 65536).tolist()
    gamma, a, b, c, d, e, f = parameters + [1, 1, 0, 0, 0, 0, 0][len(parameters) :]
    power = np.maximum(a * inputs + b, 0) ** abs(gamma)
    outputs = np.where(inputs >= d, power + e, c * inputs + f) if function_type > 2 else power + c
    return np.asarray(outputs.clip(0, 1))


def _reencode_profile(profile: bytes, exponent: float) -> bytes:
    """Return a profile for values that `profile` describes once they are raised to `exponent`."""
    source_tags = _parse_tags(profile)
    curves = _parse_encoding(source_tags, exponent).curves
    tags = {name: source_tags[name] for name in _COPIED_TAGS if name in source_tags}
    is_linear = all(is_gamma_curve(curve, 1) for curve in curves.values())
    for name, curve in curves.items():
        # An empty table is the identity. Unlike a sampled curve, it also applies to highlights above 1.
        table = np.rint(65535 * curve[: 0 if is_linear else None]).astype(">u2")
        tags[name] = struct.pack(">4s4xI", b"curv", len(table)) + table.tobytes()
    description = f"Primaries of the photos, {'linear' if is_linear else 'with tone curve'}"
    tags[b"desc"] = _encode_description(description, major_version=profile[8])
    table_bytes, data, data_offset = len(tags).to_bytes(4), b"", _HEADER_BYTES + 4 + 12 * len(tags)
    for name, element in tags.items():
        table_bytes += struct.pack(">4sII", name, data_offset + len(data), len(element))
        data += element + bytes(-len(element) % 4)
    header = (data_offset + len(data)).to_bytes(4) + profile[4:84]  # the rest holds the optional checksum
    return header.ljust(_HEADER_BYTES, b"\0") + table_bytes + data


def _encode_description(text: str, major_version: int) -> bytes:
    if major_version >= 4:
        return struct.pack(">4s4xII4sII", b"mluc", 1, 12, b"enUS", 2 * len(text), 28) + text.encode("utf-16-be")
    return struct.pack(">4s4xI", b"desc", len(text) + 1) + text.encode() + bytes(79)  # no Unicode or ScriptCode text
