"""Camera pose estimation from the first applicable source: transforms.json, markers or COLMAP."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from panoweave.errors import InsufficientPhotosError, PanoweaveError, format_missing_extra_message
from panoweave.geometry.lenses.division import Lens
from panoweave.model.photo import Photo
from panoweave.runtime.executor import Executor
from panoweave.scene.poses.markers import estimate_marker_poses
from panoweave.scene.poses.transforms import read_transforms_poses
from panoweave.scene.poses.views import (
    PosedPhoto,
    PoseResults,
    normalize_poses,
    select_excluded_photos,
    select_posed_photos,
)

logger = logging.getLogger(__name__)

MIN_VIEW_COUNT = 6
_ADVICE_BY_SOURCE = {
    "transforms.json": "Check its file paths and sizes, or remove it to estimate the poses from the photos.",
    "markers": "Keep at least one marker fully visible in every photo.",
    "COLMAP": "Take a photo about every 10°, or place ArUco markers around the subject and use --lens.",
}


class TooFewViewsError(InsufficientPhotosError):
    """Fewer than `MIN_VIEW_COUNT` photos can be decoded or posed."""


def estimate_poses(
    photos: Sequence[Photo], transforms_path: Path | None, lens: Lens | None, executor: Executor
) -> tuple[str, PoseResults]:
    """Return the name of the pose source and the result for each photo, in the normalized scene frame."""
    if transforms_path:
        pose_source, pose_results = "transforms.json", read_transforms_poses(photos, transforms_path, lens)
    else:
        pose_source, pose_results = _estimate_poses_from_images(photos, lens, executor)
    views = select_posed_photos(pose_results)
    logger.debug("pose_source=%s posed_count=%d photo_count=%d", pose_source, len(views), len(photos))
    if len(views) < MIN_VIEW_COUNT:
        excluded_photos = select_excluded_photos(pose_results)
        names = ", ".join(Path(excluded.photo).name for excluded in excluded_photos[:8])
        ellipsis = ", ..." if len(excluded_photos) > 8 else ""
        raise TooFewViewsError(
            f"Only {len(views)} of {len(photos)} photos have a pose from {transforms_path or pose_source}, but a scene "
            f"requires {MIN_VIEW_COUNT}. Excluded: {names}{ellipsis}. {_ADVICE_BY_SOURCE[pose_source]}",
            excluded_photos,
        )
    normalized = iter(normalize_poses(views))
    return pose_source, [next(normalized) if isinstance(result, PosedPhoto) else result for result in pose_results]


def _estimate_poses_from_images(
    photos: Sequence[Photo], lens: Lens | None, executor: Executor
) -> tuple[str, PoseResults]:
    marker_results = estimate_marker_poses(photos, lens, executor) if lens else []
    posed_count = len(select_posed_photos(marker_results))
    if posed_count >= max(MIN_VIEW_COUNT, len(photos) / 2):
        return "markers", marker_results
    if not find_spec("pycolmap"):
        raise PanoweaveError(format_missing_extra_message("Pose estimation with COLMAP", "neural"))
    from panoweave.scene.poses.colmap import estimate_colmap_poses

    colmap_results = estimate_colmap_poses(photos, lens, executor)
    colmap_count = len(select_posed_photos(colmap_results))
    logger.debug("marker_posed_count=%d colmap_posed_count=%d", posed_count, colmap_count)
    if posed_count and posed_count >= colmap_count:
        return "markers", marker_results
    return "COLMAP", colmap_results
