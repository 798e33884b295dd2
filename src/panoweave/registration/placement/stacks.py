"""Exposure stacks in a capture sequence, so that a clipped or black exposure can follow the others of its stack."""

from collections.abc import Sequence

import numpy as np

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.inputs.preview import get_thumbnail
from panoweave.model.photo import Photo
from panoweave.registration.validation import is_single_view

MAX_STACK_SIZE = 9
MIN_STACKED_FRACTION = 0.6  # of the sequence


def find_stacks(photos: Sequence[Photo], capture_order: Sequence[int], cameras: Cameras) -> list[list[int]]:
    """Return the runs of `capture_order` that repeat its first order of exposures, each sorted darkest first.

    The photos of a run that have one of `cameras` must show a single view.
    """
    exposures = [photos[index].capture.exposure_stops for index in capture_order]
    if None in exposures or len(set(exposures)) == 1:
        exposures = [float(get_thumbnail(photos[index]).pixels[::4, ::4].mean()) for index in capture_order]
    values = np.array(exposures, float)

    def list_runs(size: int) -> list[list[int]]:
        runs, start, pattern = [], 0, values[:size].argsort()
        while start + size <= len(values):
            run = [capture_order[start + rank] for rank in pattern]
            posed_cameras = [cameras[index] for index in run if index in cameras]
            is_ascending = (np.diff(values[start + pattern]) > 0).all()
            if is_stack := is_ascending and (len(posed_cameras) < 2 or is_single_view(posed_cameras)):
                runs.append(run)
            start += size if is_stack else 1
        return runs

    candidates = [list_runs(size) for size in range(2, min(MAX_STACK_SIZE, len(values)) + 1)]
    stacks = max(candidates, key=lambda runs: sum(map(len, runs)), default=[])
    return stacks if sum(map(len, stacks)) > MIN_STACKED_FRACTION * len(values) else []
