"""Division of tiles into the scans that become separate mosaics."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.geometry.types import Points
from panoweave.inputs.microscopy.names import find_well_name, label_repeated_scans
from panoweave.model.photo import Photo, compute_natural_sort_key
from panoweave.registration.stage.layout import cluster_tiles, has_pixel_scale


def group_scans(
    photos: Sequence[Photo], positions: dict[Photo, Points], has_cycles: bool
) -> list[tuple[list[Photo], ...]]:
    """Return each scan as the photos of each cycle.

    Regions, repetitions of the same positions, and distant groups of tiles are separate scans.
    """
    regions: dict[tuple[int, str], list[Photo]] = defaultdict(list)
    for photo in photos:
        pixel_size = photo.plane_metadata and photo.plane_metadata.pixel_size  # an overview has a larger one
        name = f"{photo.stage_location.region} {pixel_size[0]:.2g}" if pixel_size else photo.stage_location.region
        regions[photo.stage_location.cycle_index, name].append(photo)
    scans_by_cycle: dict[int, list[list[Photo]]] = defaultdict(list)
    for cycle_index, name in sorted(regions, key=lambda key: (key[0], compute_natural_sort_key(key[1]))):
        region = regions[cycle_index, name]
        if not positions:
            scans_by_cycle[cycle_index].append(region)
            continue
        points = [tuple(positions[photo]) for photo in region]
        for scan in group_photos(region, label_repeated_scans([photo.name for photo in region], points)):
            # Positions in another unit are clustered after their calibration. A cycle may have one tile per well.
            sizes = np.array([photo.size for photo in scan])
            can_cluster = has_cycles or has_pixel_scale(np.array([positions[photo] for photo in scan]), sizes)
            scans_by_cycle[cycle_index] += cluster_photos(scan, positions) if can_cluster else [scan]
    scan_counts = [len(scans) for scans in scans_by_cycle.values()]
    if len(set(scan_counts)) > 1:
        raise PanoweaveError(f"The cycles differ in their number of wells or regions: {scan_counts}.")
    return list(zip(*scans_by_cycle.values(), strict=True))


def cluster_photos(photos: Sequence[Photo], origins: dict[Photo, Points]) -> list[list[Photo]]:
    """Return each spatially separate group of `photos`, in input order."""
    clusters = cluster_tiles(np.array([origins[photo] for photo in photos]), np.array([photo.size for photo in photos]))
    groups = [[photos[index] for index in cluster] for cluster in clusters]
    return sorted(groups, key=lambda group: min(photo.input_index for photo in group))


def split_wells(photos: Sequence[Photo]) -> list[list[Photo]]:
    """Return the photos of each well that their file names state; nothing if there is only one."""
    wells = group_photos(photos, [find_well_name(photo.path.name) if photo.path else "" for photo in photos])
    return wells if len(wells) > 1 else []


def group_photos(photos: Sequence[Photo], labels: Sequence[Hashable]) -> list[list[Photo]]:
    groups: dict[Hashable, list[Photo]] = defaultdict(list)
    for photo, label in zip(photos, labels, strict=True):
        groups[label].append(photo)
    return list(groups.values())
