"""A memo of detected features, by detector settings and photo index."""

from collections.abc import Mapping, Sequence
from itertools import islice

from panoweave.features.base import Features
from panoweave.features.detection import DetectorSettings, detect_features
from panoweave.model.photo import Photo
from panoweave.registration.screening import ScreeningResult, limit_feature_count
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName


class FeatureStore:
    """Holds the features of `screening` and those of the latest other `DetectorSettings`."""

    def __init__(self, photos: Sequence[Photo], screening: ScreeningResult) -> None:
        self.initial_features: Mapping[int, Features] = screening.features
        self._photos = photos
        self._features = {screening.detector_settings: dict(screening.features)}

    def get_or_detect_features(
        self, settings: DetectorSettings, photo_indices: Sequence[int], executor: Executor
    ) -> dict[int, Features]:
        """Return the features of each of `photo_indices`."""
        if settings not in self._features:  # keep only the initial features, since a strategy is not repeated
            self._features = dict(islice(self._features.items(), 1))
        stored_features = self._features.setdefault(settings, {})
        missing_indices = [index for index in photo_indices if index not in stored_features]
        limited_settings = limit_feature_count(settings, len(photo_indices))
        with executor.job.enter_stage(StageName.FEATURES):
            tasks = [(self._photos[index], limited_settings) for index in missing_indices]
            stored_features |= zip(missing_indices, executor.map_tasks(detect_features, tasks), strict=True)
        return {index: stored_features[index] for index in photo_indices}
