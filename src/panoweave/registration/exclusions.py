"""The causes for which registration excludes a photo."""

from enum import Enum, auto

from panoweave.record import Record


class ExclusionCode(Enum):
    UNREADABLE = auto()
    FULLY_MASKED = auto()
    DUPLICATE = auto()
    TEXTURELESS = auto()
    NO_OVERLAP = auto()
    CONTRADICTED = auto()
    MARGINAL_COMPONENT = auto()
    # Validation failures, which apply to every photo of a component.
    DIVERGED_FIT = auto()
    ORBIT = auto()
    IMPLAUSIBLE_LENS = auto()
    OVERSTRETCHED = auto()
    HIGH_REPROJECTION_ERROR = auto()


class Exclusion(Record):
    """Why a photo is excluded. Decisions depend on `code` only; `reason` is the message for the user."""

    code: ExclusionCode
    reason: str


CONTRADICTED_MATCHES = Exclusion(
    ExclusionCode.CONTRADICTED, "its matches are false: the overlaps that they imply show different content"
)
