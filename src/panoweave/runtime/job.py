"""Progress reporting, stage timing and cancellation for one call."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import TypeAlias, TypeVar

from panoweave.errors import CancelledError

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
ProgressCallback: TypeAlias = Callable[[str, int, int], None]  # stage name, completed task count, total task count


class StageName(StrEnum):
    """A stage. The values are released: they are passed to progress callbacks and are keys of `--json`."""

    READING = "reading"
    FEATURES = "features"
    MATCHING = "matching"
    ALIGNMENT = "alignment"
    LOCAL_WARP = "parallax"
    VERIFICATION = "verification"
    CANVAS_SELECTION = "framing"
    EXPOSURE_COMPENSATION = "colour"
    SEAMS = "seams"
    RENDERING = "rendering"
    INPAINTING = "filling"
    SCORING = "scoring"
    REPORT = "report"
    LAYERS = "layers"
    BOARD_DETECTION = "boards"
    LENS_CALIBRATION = "lens"
    POSE_ESTIMATION = "posing"
    FIELD_TRAINING = "training"
    ORBIT_VIDEO = "filming"
    SCENE_VIEWER = "viewing"
    MATCHING_TRIALS = "linking"
    MESH_TRIALS = "warping"
    POLICY_TRAINING = "learning"
    SIMULATION = "shooting"
    ARCHIVING = "packing"


class Job:
    """A handle on a running call. `progress(stage, done, total)` observes it, and `cancel` stops it."""

    def __init__(self, progress: ProgressCallback | None = None) -> None:
        self.seconds: dict[str, float] = {}  # by stage name
        self._progress = progress
        self._stage_name = ""
        self._stage_start_time = 0.0
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        """Make the running call raise `CancelledError`. Thread-safe."""
        self._cancelled.set()

    def raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError("Cancelled.")

    @contextmanager
    def enter_stage(self, stage: StageName) -> Iterator[None]:
        """Attribute time and progress to `stage`. Time in a nested stage counts for the nested stage only."""
        logger.debug("stage=%s", stage)
        outer_name = self._switch_stage(stage.value)
        self.report_progress()
        try:
            yield
        finally:
            self._switch_stage(outer_name)

    def report_progress(self, completed_count: int = 0, total_count: int = 0) -> None:
        """Call the progress callback, or raise `CancelledError` if the job is cancelled."""
        self.raise_if_cancelled()
        if self._progress:
            self._progress(self._stage_name, completed_count, total_count)

    def track_progress(self, items: Collection[Item]) -> Iterator[Item]:
        """Yield `items`, and report progress before each."""
        for completed_count, item in enumerate(items):
            self.report_progress(completed_count, len(items))
            yield item

    def _switch_stage(self, name: str) -> str:
        now, previous_name = time.perf_counter(), self._stage_name
        if previous_name:
            self.seconds[previous_name] = self.seconds.get(previous_name, 0.0) + now - self._stage_start_time
        self._stage_name, self._stage_start_time = name, now
        return previous_name
