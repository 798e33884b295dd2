"""Color spaces that a file declares by a code instead of an ICC profile: DCF Adobe RGB and ITU-T H.273 (CICP)."""

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from panoweave.geometry.types import Array
from panoweave.imaging.raster import GAMMA, get_white_level

SRGB_PRIMARIES_CODE = 1
PQ_TRANSFER_CODE, HLG_TRANSFER_CODE = 16, 18
_CHROMATICITIES_BY_CODE = {  # (x, y) of red, green and blue
    SRGB_PRIMARIES_CODE: ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06)),
    9: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),  # Display P3
}
_D65_WHITE_POINT = (0.3127, 0.329, 1.0)
_REFERENCE_WHITE_NITS = 203.0  # ITU-R BT.2408
_SHOULDER_START = 0.5  # linear light relative to reference white
_FIXED_PROFILE_DATE = b"\x07\xd0\0\1\0\1\0\0\0\0\0\0"
# The `colr` box of ISO media and QuickTime files, or the `cICP` chunk of PNG.
_COLOR_CODE_PATTERN = re.compile(rb"colrncl[xc]\0(.)\0(.)|\0\0\0\x04cICP(.)(.)", re.DOTALL)


class ColorCodes(NamedTuple):
    """The H.273 codes of the color primaries and the transfer characteristics."""

    primaries: int = SRGB_PRIMARIES_CODE
    transfer: int = 0

    @property
    def hdr_transfer(self) -> int | None:
        return self.transfer if self.transfer in (PQ_TRANSFER_CODE, HLG_TRANSFER_CODE) else None

    def select_profile(self, embedded_profile: bytes | None) -> bytes | None:
        """Return the ICC profile of the decoded pixels, which for HDR are those of `tone_map_hdr`."""
        primaries = self.primaries if self.primaries in _CHROMATICITIES_BY_CODE else SRGB_PRIMARIES_CODE
        if self.hdr_transfer or (not embedded_profile and primaries != SRGB_PRIMARIES_CODE):
            return create_gamma_profile(primaries)
        return embedded_profile or None


def find_color_codes(container_header: bytes) -> ColorCodes:
    code_match = _COLOR_CODE_PATTERN.search(container_header)
    return ColorCodes(*b"".join(code_match.groups(b""))) if code_match else ColorCodes()


@cache
def create_gamma_profile(primaries_code: int) -> bytes:
    """Return an ICC profile with the given primaries and the exponent `GAMMA`."""
    primaries = [value for x, y in _CHROMATICITIES_BY_CODE[primaries_code] for value in (x, y, 1.0)]
    return create_profile("rgb", whitepoint=_D65_WHITE_POINT, primaries=primaries, gamma=GAMMA)


def create_profile(name: str, **parameters: Any) -> bytes:
    """Return the profile `name` of `imagecodecs.cms_profile`, with a fixed date so that outputs are reproducible."""
    import imagecodecs

    profile: bytes = imagecodecs.cms_profile(name, **parameters)
    return profile[:24] + _FIXED_PROFILE_DATE + profile[36:]


def tone_map_hdr(pixels: Array, transfer_code: int) -> Array:
    """Convert PQ or HLG `pixels` to the exponent `GAMMA`, compressing highlights. Dtype and alpha are unchanged."""
    converted: Array = _build_tone_curve(transfer_code, pixels.dtype)[pixels]
    if pixels.ndim == 3 and pixels.shape[2] in (2, 4):
        converted[..., -1] = pixels[..., -1]
    return converted


@cache
def _build_tone_curve(transfer_code: int, dtype: np.dtype[Any]) -> Array:
    white_level = get_white_level(dtype)
    signal = np.arange(white_level + 1) / white_level
    if transfer_code == PQ_TRANSFER_CODE:  # the EOTFs of ITU-R BT.2100
        power = signal ** (1 / 78.84375)
        nits = 1e4 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1e3 * scene**1.2
    linear = nits / _REFERENCE_WHITE_NITS
    excess = np.maximum(linear - _SHOULDER_START, 0)
    compressed = linear - excess + excess / (1 + excess / (1 - _SHOULDER_START))
    curve: Array = np.rint(compressed ** (1 / GAMMA) * white_level).astype(dtype)
    return curve
