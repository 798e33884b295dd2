"""Initial feature detection, which also identifies unreadable, duplicate and textureless photos."""

from collections.abc import Sequence

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.features.base import Features
from panoweave.features.detection import DetectorSettings, detect_features
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.preview import get_preview, is_masked
from panoweave.model.photo import Photo
from panoweave.record import Record
from panoweave.registration.exclusions import Exclusion, ExclusionCode
from panoweave.runtime.executor import Executor, remote_task

MIN_TEXTURE_CONTRAST = 2.5  # in gray levels
MAX_TOTAL_FEATURE_COUNT = 1_200_000  # over all photos, which bounds memory


class ScreeningResult(Record):
    """The features of the accepted photos, and the reasons for excluding the others."""

    detector_settings: DetectorSettings
    features: dict[int, Features]  # of each accepted photo, by index
    textureless_indices: frozenset[int]
    exclusions: dict[int, Exclusion]  # of each excluded photo, by index


def screen_photos(
    photos: Sequence[Photo], settings: DetectorSettings, required_indices: set[int], executor: Executor
) -> ScreeningResult:
    """Screen `photos`. Those in `required_indices`, which options refer to, are kept even if duplicates."""
    features: dict[int, Features] = {}
    exclusions: dict[int, Exclusion] = {}
    textureless_indices: set[int] = set()
    index_by_fingerprint = {photos[index].fingerprint: index for index in required_indices}
    tasks = [(photo, limit_feature_count(settings, len(photos))) for photo in photos]
    for index, outcome in enumerate(executor.map_tasks(_screen_photo, tasks)):
        if isinstance(outcome, Exclusion):
            exclusions[index] = outcome
            continue
        photo_features, is_textureless = outcome
        original_index = index_by_fingerprint.setdefault(photos[index].fingerprint, index)
        if original_index != index and not is_textureless and index not in required_indices:
            exclusions[index] = Exclusion(ExclusionCode.DUPLICATE, f"it is a copy of {photos[original_index].name}")
            continue
        features[index] = photo_features
        if is_textureless:
            textureless_indices.add(index)
    return ScreeningResult(settings, features, frozenset(textureless_indices), exclusions)


def limit_feature_count(settings: DetectorSettings, photo_count: int) -> DetectorSettings:
    """Return `settings` with a feature count at which `photo_count` photos stay within the total limit."""
    max_count_per_photo = max(150, MAX_TOTAL_FEATURE_COUNT // photo_count)
    return replace(settings, max_feature_count=min(settings.max_feature_count, max_count_per_photo))


@remote_task
def _screen_photo(photo: Photo, settings: DetectorSettings) -> tuple[Features, bool] | Exclusion:
    """Return the features of `photo` and whether it is textureless, or its exclusion."""
    try:
        features = detect_features(photo, settings)
    except DecodeError as error:
        return Exclusion(ExclusionCode.UNREADABLE, error.reason)
    # This call also caches the thumbnail while the preview is in memory.
    if is_masked(photo) and (valid_mask := get_preview(photo).valid_mask) and not valid_mask.pixels.any():
        return Exclusion(ExclusionCode.FULLY_MASKED, "all of its pixels are transparent or masked")
    return features, len(features) < 30 and _is_textureless(photo)


def _is_textureless(photo: Photo) -> bool:
    gray = get_preview(photo).gray.pixels.astype(np.float32)
    band_pass = cv2.absdiff(cv2.blur(gray, (5, 5)), cv2.blur(gray, (15, 15)))[8:-8, 8:-8]
    return bool(np.count_nonzero(band_pass > MIN_TEXTURE_CONTRAST) < 10)
