"""Matching strategies, and the view graph statistics from which the next one is selected."""

from enum import Enum, auto
from typing import Self

from msgspec.structs import replace

from panoweave.features.detection import DetectorSettings
from panoweave.matching.verification.two_view import MatcherSettings
from panoweave.options import Auto, DetectorName, EstimatorName
from panoweave.record import Record

_LENIENT_MATCHER = MatcherSettings(ratio_threshold=0.9, threshold_scale=0.7)
_HOUGH_MATCHER = MatcherSettings("hough", ratio_threshold=0.9, threshold_scale=0.7)
MESH_CELL_COUNTS = (3, 4, 6, 8, 10, 14)


class MatchingMethod(Enum):
    FEATURES = auto()
    TILES = auto()
    STARS = auto()


class StrategyTarget(Enum):
    """The class of photos to which a strategy applies; see `GraphStatistics`."""

    DISCONNECTED = auto()
    REJECTED = auto()
    STATIC = auto()
    WEAKLY_CONNECTED = auto()


_TARGET_SUFFIXES = {
    StrategyTarget.DISCONNECTED: "",
    StrategyTarget.REJECTED: ", strict",
    StrategyTarget.STATIC: ", on what moves",
    StrategyTarget.WEAKLY_CONNECTED: ", across weak links",
}


class StrategyOverrides(Record):
    """The user's choices, which replace those of every strategy unless they are "auto"."""

    detector: Auto | DetectorName = "auto"
    estimator: Auto | EstimatorName = "auto"


class MatchingStrategy(Record):
    """A matching method with its settings and the class of photos to which it applies."""

    method: MatchingMethod = MatchingMethod.FEATURES
    detector_settings: DetectorSettings = DetectorSettings()
    matcher_settings: MatcherSettings = MatcherSettings()
    target: StrategyTarget = StrategyTarget.DISCONNECTED

    def apply_overrides(self, overrides: StrategyOverrides) -> Self:
        detector_settings, matcher_settings = self.detector_settings, self.matcher_settings
        if overrides.detector != "auto":
            detector_settings = replace(detector_settings, detector=overrides.detector)
        if overrides.estimator != "auto":
            matcher_settings = replace(matcher_settings, estimator=overrides.estimator)
        return replace(self, detector_settings=detector_settings, matcher_settings=matcher_settings)

    def __str__(self) -> str:
        """Return the released description, which project files and `--json` contain as `recipes`."""
        if self.method is not MatchingMethod.FEATURES:
            return "phase correlation" if self.method is MatchingMethod.TILES else "star patterns"
        detection, matching = self.detector_settings, self.matcher_settings
        return (
            f"{detection.max_feature_count} {detection.detector} at {detection.max_pixel_count / 1e6:g} MP, "
            f"sensitivity {detection.sensitivity:g}, ratio {matching.ratio_threshold:g}, "
            f"estimator {matching.estimator}{_TARGET_SUFFIXES[self.target]}"
        )


class GraphStatistics(Record):
    """The state of a registration search. All counts but `match_count` are numbers of photos."""

    disconnected_count: int = 0  # textured, and outside the largest component
    textureless_count: int = 0  # textureless, and without matches
    rejected_count: int = 0  # in components that failed validation
    static_count: int = 0  # in components with a single view and exposure
    weakly_connected_count: int = 0  # in components joined only by unreliable matches
    match_count: int = 0
    translation_fraction: float = 0.0  # of the matches that are pure translations
    has_uniform_tiles: bool = False  # most photos have the same size and no focal length
    has_star_field: bool = False  # a disconnected photo shows stars


INITIAL_STRATEGY = MatchingStrategy()
# Tuner files depend on the order of the catalog.
# Downsampling is fast and reduces blur and noise. All detectors but "corners" tolerate rotation and scale.
STRATEGY_CATALOG = tuple(
    MatchingStrategy(detector_settings=detection, matcher_settings=matching)
    for detection, matching in (
        (DetectorSettings("corners", 0.03e6, 400, 8), MatcherSettings("ces", ratio_threshold=0.9, threshold_scale=0.7)),
        (DetectorSettings("corners", 0.11e6, 800, 20), _LENIENT_MATCHER),
        (DetectorSettings("corners", 0.3e6, 2000, 30), _LENIENT_MATCHER),
        (DetectorSettings("corners", 1e6, 2500, 6), MatcherSettings()),
        (DetectorSettings("orb", 0.1e6, 1000, 5), _HOUGH_MATCHER),
        (DetectorSettings("orb", 0.3e6, 1500, 3), _LENIENT_MATCHER),
        (DetectorSettings("mops", 0.1e6, 800, 30), _LENIENT_MATCHER),
        (DetectorSettings("mops", 0.3e6, 1200, 30), _LENIENT_MATCHER),
        (DetectorSettings("sift", 0.015e6, 400, 10), _LENIENT_MATCHER),
        (DetectorSettings("sift", 0.04e6, 600, 10), _HOUGH_MATCHER),
        (DetectorSettings("sift", 0.1e6, 1200, 10), _LENIENT_MATCHER),
        (DetectorSettings("sift", 0.6e6, 2500, 5), MatcherSettings(ratio_threshold=0.85)),
    )
)
FALLBACK_STRATEGY = STRATEGY_CATALOG[10]  # matches the most training cases
