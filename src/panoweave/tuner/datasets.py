"""Training datasets: photos whose cameras are known, or were estimated before augmentation."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np

from panoweave import simulation as sim
from panoweave.errors import UsageError
from panoweave.geometry.camera import Camera
from panoweave.imaging.resampling import remap_image
from panoweave.inputs.decoders.registry import open_array
from panoweave.inputs.loading import load_inputs
from panoweave.model.alignment import Alignment
from panoweave.model.matches import EMPTY_TIE_POINTS
from panoweave.model.photo import Photo
from panoweave.options import Options
from panoweave.pipeline.registration import find_alignments
from panoweave.runtime.executor import Executor

MAX_SCENE_WIDTH = 4200  # pixels per 360°, matched to _SCENE_LENS
_SCENE_LENS = sim.create_pinhole_lens((1120, 840), 80)
_TOWN_LENS = sim.create_pinhole_lens((880, 660), 66)


def load_photo_datasets(directories: Sequence[Path], executor: Executor) -> Iterator[Alignment]:
    """Yield the alignments of each photo set. Each subdirectory of a directory is a separate set."""
    for directory in directories:
        subdirectories = sorted(path for path in directory.iterdir() if path.is_dir()) if directory.is_dir() else []
        for path in subdirectories or [directory]:
            yield from _align_photos(load_inputs(path, executor).photos, executor)


def sample_scene_datasets(paths: Sequence[Path], executor: Executor) -> Iterator[Alignment]:
    """Yield an alignment of two rings of photos sampled from each equirectangular image."""
    for scene in load_inputs(paths, executor).photos if paths else []:
        if abs(scene.size[0] / scene.size[1] - 2) > 0.01:
            raise UsageError(f"{scene.name} of size {scene.size} is not equirectangular: the aspect ratio must be 2:1.")
        pixels = scene.read_raster(min(1, MAX_SCENE_WIDTH / scene.size[0])).pixels
        angles = sim.generate_ring_angles(12, -14) + sim.generate_ring_angles(12, 14)
        cameras = [capture.camera for capture in sim.simulate_captures(angles, _SCENE_LENS, angle_jitter=4)]
        photos = [open_array(_render_view(camera, pixels), index) for index, camera in enumerate(cameras)]
        overlapping_pairs = [
            (a, b)
            for a, b in combinations(range(len(cameras)), 2)
            if cameras[a].optical_axis @ cameras[b].optical_axis > 0.45
        ]
        yield Alignment(photos, cameras, "rotation", dict.fromkeys(overlapping_pairs, EMPTY_TIE_POINTS))


def simulate_town_datasets(count: int, seed: int, executor: Executor) -> Iterator[Alignment]:
    """Yield alignments of handheld rows in `count` simulated towns, with increasing parallax."""
    for town_seed, parallax in enumerate(np.linspace(0.03, 0.45, count).tolist(), 1000 * seed):
        town = sim.build_town_square(town_seed)
        captures = sim.simulate_captures(
            sim.generate_row_angles(8, 28, 8), _TOWN_LENS, angle_jitter=2, parallax=parallax, noise=1, seed=town_seed
        )
        yield from _align_photos(
            [open_array(sim.render_photo(town, capture), index) for index, capture in enumerate(captures)], executor
        )


def _align_photos(photos: list[Photo], executor: Executor) -> list[Alignment]:
    alignments = find_alignments(photos, Options(tuner="off"), executor).alignments
    return [alignment for alignment in alignments if alignment.tie_points]


def _render_view(camera: Camera, equirectangular: np.ndarray) -> np.ndarray:
    width, height = camera.lens.size
    points = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)
    x, y, z = np.moveaxis(camera.unproject_points(points), -1, 0)
    angles = np.stack([np.arctan2(x, z), np.arctan2(y, np.hypot(x, z))], -1)
    coordinate_map = angles / np.pi * len(equirectangular) + np.array(equirectangular.shape[1::-1]) / 2 - 0.5
    return remap_image(equirectangular, coordinate_map.astype(np.float32), cv2.INTER_CUBIC, cv2.BORDER_WRAP)
