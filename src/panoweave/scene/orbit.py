"""The orbit video and its camera path around the subject."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.types import Array
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically
from panoweave.scene.field.model import RadianceModel
from panoweave.scene.poses.views import PosedPhoto

FRAME_RATE = 15
_DEGREES_PER_FRAME = 4
_MAX_AZIMUTH_GAP = math.radians(100)  # between photos, for a 360° orbit
_BATCHES_PER_FRAME = 128  # bounds render time: a slower field gets smaller frames


def compute_orbit_poses(positions: Array) -> tuple[Array, list[int]]:
    """Return (pose_count, 3, 4) world-from-camera matrices and their indices in playback order.

    The path has the median elevation and the 80th-percentile distance of `positions`. It is a 360° loop if
    the cameras surround the subject; otherwise it oscillates over the arc that they cover.
    """
    azimuths = np.sort(np.arctan2(positions[:, 1], positions[:, 0]))
    gaps = np.diff(azimuths, append=azimuths[0] + math.tau)
    is_loop = bool(gaps.max() < _MAX_AZIMUTH_GAP)
    arc = math.tau if is_loop else math.tau - gaps.max()
    pose_count = max(round(math.degrees(arc) / _DEGREES_PER_FRAME * (1 if is_loop else 1.5)), 8)
    fractions = np.arange(pose_count) / pose_count if is_loop else (1 - np.cos(np.linspace(0, np.pi, pose_count))) / 2
    angles = azimuths[gaps.argmax()] + gaps.max() + arc * fractions
    height = float(np.clip(np.median(normalize_rays(positions)[:, 2]), -0.98, 0.98))
    distance = np.percentile(np.linalg.norm(positions, axis=1), 80)
    radius = math.sqrt(1 - height**2)
    forward = -np.stack([radius * np.cos(angles), radius * np.sin(angles), np.full(pose_count, height)], 1)
    right = normalize_rays(np.cross(forward, (0, 0, 1)))
    poses = np.stack([right, np.cross(forward, right), forward, -forward * distance], -1)
    return poses, [*range(pose_count), *(() if is_loop else range(pose_count - 2, 0, -1))]


def write_orbit_video(path: Path, model: RadianceModel, views: Sequence[PosedPhoto], executor: Executor) -> None:
    poses, frame_indices = compute_orbit_poses(np.array([view.position for view in views]))
    scale = min(1, math.sqrt(_BATCHES_PER_FRAME * model.batch_size / math.prod(views[0].photo.size)))
    width, height = (2 * max(round(side * scale / 2), 8) for side in views[0].photo.size)  # codecs need even sizes
    lens = Lens((width, height), height / 2 / math.tan(views[0].vertical_fov / 2))
    rays = normalize_rays(lens.unproject_points(np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)))
    frames = []
    for pose in executor.job.track_progress(poses):
        rendered = model.render_view(pose[:, 3], rays @ pose[:, :3].T, executor)
        frames.append(cv2.cvtColor(rendered.image, cv2.COLOR_RGB2BGR))
    with (
        write_atomically(path) as temporary_path,
        tempfile.TemporaryDirectory(prefix="panoweave-") as temporary_directory,
    ):
        encoded_path = Path(temporary_directory, path.name)  # OpenCV selects the container by the suffix
        writer = cv2.VideoWriter(str(encoded_path), cv2.VideoWriter.fourcc(*"mp4v"), FRAME_RATE, lens.size)
        if not writer.isOpened():
            raise PanoweaveError(f"Cannot write {path}: this build of OpenCV has no MPEG-4 encoder.")
        for frame_index in frame_indices:
            writer.write(frames[frame_index])
        writer.release()
        shutil.copyfile(encoded_path, temporary_path)
