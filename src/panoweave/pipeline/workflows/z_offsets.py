"""Application of the z offsets of a tile configuration to tiles that are stacks of planes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.inputs.decoders.registry import select_planes
from panoweave.model.photo import Photo
from panoweave.output.metadata.planes import read_photo_metadata


def crop_to_common_z_range(photos: Sequence[Photo], z_offsets: Mapping[int, float]) -> tuple[list[Photo], list[str]]:
    """Return `photos` with only the z planes that all contain, and notes. `z_offsets` are in planes, by photo index.

    The photos have equal plane counts. One without an offset gets the median.
    """
    median = float(np.median(list(z_offsets.values())))
    starts = [math.floor(z_offsets.get(index, median) - min(z_offsets.values()) + 0.5) for index in range(len(photos))]
    plane_count = max(1, len(photos[0].planes))
    axes = dict((photos[0].plane_metadata or read_photo_metadata(photos[0], plane_count)).axes)
    axes = axes if math.prod(axes.values()) == plane_count else {"Z": plane_count}
    if (z_count := axes.get("Z", 1)) == 1:
        return list(photos), ["The z positions are ignored, since each tile has one z plane."]
    if not (z_span := max(starts)):
        return list(photos), []
    if z_span >= z_count:
        raise PanoweaveError(
            f"The tiles share no z plane: their z positions differ by {z_span} planes, and each has {z_count}. "
            "Stitch fewer tiles, or set z to 0 to join planes by their index."
        )
    plane_indices, z_axis = np.arange(plane_count).reshape(list(axes.values())), list(axes).index("Z")
    cropped_photos = [
        select_planes(photo, tuple(plane_indices.take(range(z_span - start, z_count - start), z_axis).ravel().tolist()))
        for photo, start in zip(photos, starts, strict=True)
    ]
    return cropped_photos, [
        f"Applied the z offsets: the output has the {z_count - z_span} of {z_count} z planes that all tiles share."
    ]
