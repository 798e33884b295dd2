"""Conversion to linear light with the sRGB primaries, which readers of OpenEXR and Radiance files assume."""

import cv2
import numpy as np

from panoweave.geometry.types import Image
from panoweave.imaging.raster import convert_pixels
from panoweave.model.tiled_image import TiledImage
from panoweave.output.metadata.icc import (
    CURVE_INPUTS,
    XYZ_FROM_SRGB,
    has_srgb_primaries,
    is_gamma_curve,
    parse_color_encoding,
    select_icc_profile,
)


def convert_to_linear_srgb(image: TiledImage) -> TiledImage:
    """Return `image` as float32. A color outside the sRGB gamut gets a negative component."""
    profile = select_icc_profile(image, np.float32)
    encoding = parse_color_encoding(profile) if profile else None
    curves, matrix = list(encoding.curves.values()) if encoding else [], None
    is_linear = all(is_gamma_curve(curve, 1) for curve in curves)
    if encoding and encoding.xyz_from_rgb is not None and not has_srgb_primaries(encoding.xyz_from_rgb):
        matrix = np.linalg.solve(XYZ_FROM_SRGB, encoding.xyz_from_rgb)

    def convert_tile(pixels: Image) -> Image:
        pixels = convert_pixels(pixels, np.float32, 1)
        if not is_linear:  # values above 1 are outside the domain of a tone curve, and are kept
            channels = zip(cv2.split(pixels), curves, strict=True)
            pixels = cv2.merge(
                [np.where(x > 1, x, np.interp(x, CURVE_INPUTS, y).astype(np.float32)) for x, y in channels]
            )
        return pixels if matrix is None else cv2.transform(pixels, matrix)

    return image.map_pixels(convert_tile, np.float32)
