"""Conversion of TIFF samples, in any photometric interpretation and sample format, to gray or RGB pixels."""

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from panoweave.geometry.types import Array
from panoweave.imaging.raster import convert_pixels, get_white_level
from panoweave.inputs.decoders.color_space import create_profile

GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
LAB_PHOTOMETRICS = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB)
JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
COLOR_SAMPLE_COUNTS = {
    **dict.fromkeys((*GRAY_PHOTOMETRICS, PHOTOMETRIC.PALETTE), 1),
    **dict.fromkeys((PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, *LAB_PHOTOMETRICS), 3),
    PHOTOMETRIC.SEPARATED: 4,
}


def convert_samples(samples: Array, page: TiffPage) -> Array:
    """Return gray or RGB pixels for `samples`, shape (height, width, n): the color samples, then optionally alpha."""
    color_count = COLOR_SAMPLE_COUNTS[PHOTOMETRIC(page.photometric)]
    pixels = _convert_color(samples[..., :color_count], page)
    if samples.shape[2] == color_count:
        return pixels
    max_alpha = _get_max_value(samples, page)
    opacity = samples[..., -1:] / np.float32(max_alpha)
    white_level = get_white_level(pixels.dtype)
    if EXTRASAMPLE.ASSOCALPHA in page.extrasamples and opacity.min() < 1:
        straight = pixels / np.maximum(opacity, np.float32(1e-3))
        pixels = (straight if pixels.dtype.kind == "f" else straight.round().clip(0, white_level)).astype(pixels.dtype)
    return np.dstack([pixels, (opacity >= 0.5) * pixels.dtype.type(white_level)])


def _get_max_value(samples: Array, page: TiffPage) -> int:
    if samples.dtype.kind == "f":
        return 1
    # tifffile scales samples of unequal bit depths to 8 bits.
    bit_depth = page.bitspersample if isinstance(page.bitspersample, int) else 8
    return (1 << bit_depth - (samples.dtype.kind == "i")) - 1


def _convert_color(samples: Array, page: TiffPage) -> Array:
    if page.photometric == PHOTOMETRIC.PALETTE:
        colormap = np.asarray(page.colormap).T
        # Some writers store 8-bit entries.
        palette = (colormap >> 8 if colormap.max() > 255 else colormap).astype(np.uint8)
        return np.take(palette, samples[..., 0], axis=0)
    if page.photometric in LAB_PHOTOMETRICS:
        return _convert_lab(samples, page)
    max_value = _get_max_value(samples, page)
    if samples.dtype.kind == "b":
        samples = samples.astype(np.uint8)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        samples = max_value - samples if samples.dtype.kind != "i" else ~samples
    if samples.dtype not in (np.uint8, np.uint16):
        samples = samples.astype(np.float32, copy=False)
        if nodata_text := page.tags.valueof("GDAL_NODATA"):
            samples[samples == np.float32(nodata_text.replace(",", "."))] = np.nan
    elif max_value < get_white_level(samples.dtype) and (samples.dtype == np.uint8 or samples.shape[2] > 1):
        # Gray samples of 9 to 15 bits are measurements and keep their values.
        samples = np.rint(samples * np.float32(get_white_level(samples.dtype) / max_value)).astype(samples.dtype)
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression not in JPEG_COMPRESSIONS
    if page.photometric != PHOTOMETRIC.SEPARATED and not is_ycbcr:
        return samples
    from panoweave.inputs.decoders.icc import convert_to_srgb

    mode, size = "YCbCr" if is_ycbcr else "CMYK", (samples.shape[1], samples.shape[0])
    image = Image.frombytes(mode, size, convert_pixels(samples, np.uint8, 1).tobytes())
    image.info = {"icc_profile": page.iccprofile} if page.iccprofile and not is_ycbcr else {}
    return np.array(convert_to_srgb(image))


def _convert_lab(samples: Array, page: TiffPage) -> Array:
    """Return sRGB pixels: uint8 for 8-bit `samples`, and otherwise uint16."""
    import imagecodecs

    lab = samples.astype(np.float32)
    if samples.dtype.kind != "f":
        unsigned, chroma_unit = samples.view(f"u{samples.itemsize}"), 256.0 ** (samples.itemsize - 1)
        lab[..., 0] = unsigned[..., 0] * (100 / get_white_level(unsigned.dtype))
        if page.photometric == PHOTOMETRIC.CIELAB:
            lab[..., 1:] = samples.view(f"i{samples.itemsize}")[..., 1:] / chroma_unit
        else:
            lab[..., 1:] = unsigned[..., 1:] / chroma_unit - 128
    profiles, dtype = (create_profile("lab4"), create_profile("srgb")), np.uint8 if samples.itemsize == 1 else np.uint16
    intent = imagecodecs.CMS.INTENT.RELATIVE_COLORIMETRIC
    return imagecodecs.cms_transform(
        lab, *profiles, colorspace="lab", outcolorspace="rgb", outdtype=dtype, intent=intent
    )
