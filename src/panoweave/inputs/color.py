"""Consistent color within one panorama: one ICC profile, and one white balance per RAW camera."""

import logging
import struct
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from panoweave.inputs.decoders.registry import apply_color_settings
from panoweave.model.photo import Photo

logger = logging.getLogger(__name__)

_SRGB_GAMUT_VOLUME = 0.16


def unify_colors(photos: Sequence[Photo]) -> list[Photo]:
    """Return `photos` in one color space, which depends on neither their names nor their order.

    A photo that needs no conversion is returned as is, so that its cached pixels stay valid.
    """
    target_profile, white_balances = select_target_profile(photos), _select_white_balances(photos)
    unified_photos = []
    for photo in photos:
        settings = photo.decode_settings
        if photo.icc_profile != target_profile and not settings.channel_paths:
            settings = replace(settings, target_profile=target_profile or b"")
        if photo.white_balance and photo.white_balance != white_balances[photo.capture.camera_id]:
            settings = replace(settings, white_balance=white_balances[photo.capture.camera_id])
        unified_photos.append(photo if settings is photo.decode_settings else apply_color_settings(photo, settings))
    logger.debug("profile_size=%d white_balances=%s", len(target_profile or b""), white_balances)
    return unified_photos


def select_target_profile(photos: Sequence[Photo]) -> bytes | None:
    """Return the profile of the color photos with the largest gamut and, among equals, the most frequent one."""
    frequencies = Counter(photo.icc_profile for photo in [photo for photo in photos if not photo.is_gray] or photos)
    if len(frequencies) < 2:
        return next(iter(frequencies), None)
    return max(frequencies, key=lambda profile: (_compute_gamut_volume(profile), frequencies[profile], profile or b""))


def _compute_gamut_volume(profile: bytes | None) -> float:
    """Return the XYZ volume that the colorants of `profile` span, rounded; that of sRGB if it has none."""
    try:
        data = profile or b""
        offsets = [struct.unpack_from(">I", data, data.index(tag, 128) + 4)[0] for tag in (b"rXYZ", b"gXYZ", b"bXYZ")]
        colorants = np.array([struct.unpack_from(">3i", data, offset + 8) for offset in offsets]) / 65536
    except (ValueError, struct.error):
        return _SRGB_GAMUT_VOLUME
    return round(abs(float(np.linalg.det(colorants))), 2)


def _select_white_balances(photos: Sequence[Photo]) -> dict[str, tuple[float, ...]]:
    """Return, by camera, the white balance of the RAW photo with the median ratio of red to blue."""
    candidates: dict[str, list[tuple[float, tuple[float, ...]]]] = defaultdict(list)
    for photo in photos:
        if multipliers := photo.white_balance:
            candidates[photo.capture.camera_id].append((multipliers[0] / (multipliers[2] or 1), multipliers))
    return {camera_id: sorted(entries)[len(entries) // 2][1] for camera_id, entries in candidates.items()}
