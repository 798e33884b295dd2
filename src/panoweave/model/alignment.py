"""The result of alignment: the photos of one panorama and their cameras."""

from collections.abc import Mapping, Sequence

from msgspec import field

from panoweave.geometry.camera import Camera
from panoweave.geometry.transforms import Motion
from panoweave.geometry.types import Pair
from panoweave.model.matches import TiePoints
from panoweave.model.photo import Photo
from panoweave.model.warning import AlignmentWarning
from panoweave.record import Record


class Alignment(Record, eq=False):
    """The photos of one panorama and their cameras. All indices refer to `photos`.

    The world frame is level, with +z at the panorama center; a planar scene is the plane z = 1.
    If `reference_index` is set, the world frame is the camera frame of that photo instead.
    """

    photos: Sequence[Photo]  # in input order
    cameras: Sequence[Camera]
    motion: Motion
    tie_points: Mapping[Pair, TiePoints] = field(default_factory=dict)
    brackets: tuple[tuple[int, ...], ...] = ()  # exposure brackets, each darkest first
    inferred_indices: tuple[int, ...] = ()  # textureless photos, posed from adjacent captures
    reference_index: int | None = None
    strategies: tuple[str, ...] = ()  # matching strategies tried, in order
    warnings: tuple[AlignmentWarning, ...] = ()  # most severe first; empty if every overlap is verified
    is_exact: bool = False  # the overlaps are equal pixel for pixel, as in screen captures
    is_stage_scan: bool = False  # tiles from a motorized stage, whose values are measurements
    cycle_indices: tuple[int, ...] = ()  # the imaging cycle of each photo; empty for a single cycle

    @property
    def is_planar(self) -> bool:
        return self.motion != "rotation"
