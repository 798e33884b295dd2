"""Training cases: small sets of virtual views with ground truth, augmented with realistic degradations."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Self

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.geometry.box import Box
from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import build_rotation
from panoweave.geometry.types import Image, Pair, Points, Rays
from panoweave.imaging.grid import build_coordinate_map, compute_node_points
from panoweave.imaging.resampling import remap_image
from panoweave.inputs.decoders.registry import open_array
from panoweave.inputs.preview import get_preview
from panoweave.model.alignment import Alignment
from panoweave.model.matches import TiePoints
from panoweave.model.photo import CaptureMetadata, Photo
from panoweave.numerics.graph import build_adjacency
from panoweave.record import Record

SHARED_DEGRADATION_PROBABILITY = 0.6  # that it affects all photos of a case instead of one
MIN_OVERLAP = 0.07
MAX_LOW_OVERLAP = 0.18
UNAUGMENTED_FRACTION = 0.15  # of all training cases
DEGRADATION_PROBABILITY, LOW_OVERLAP_PROBABILITY, ROLL_PROBABILITY, SCALE_PROBABILITY = 0.22, 0.3, 0.22, 0.2
DISTRACTOR_PROBABILITY, EXIF_FOCAL_PROBABILITY = 0.15, 0.7
_HOLDOUT_GRID_SIZE = 20  # points per side; those in an overlap are the held-out matches
_NODE_SPACING = 16


class Degradations(Record):
    """The degradation strengths of one photo."""

    blur: float = 0.0  # Gaussian sigma, in thousandths of the diagonal
    motion_blur: float = 0.0  # length, in thousandths of the diagonal
    underexposure: float = 0.0  # in stops
    haze: float = 0.0  # fraction of contrast lost
    noise: float = 1.0  # standard deviation, in gray levels

    @classmethod
    def sample_per_photo(cls, photo_count: int, probability: float, rng: np.random.Generator) -> list[Self]:
        """Return random degradations for `photo_count` photos. Each type occurs in the case with `probability`."""
        ranges = {
            "blur": (2, 9),
            "motion_blur": (10, 40),
            "underexposure": (3, 8),
            "haze": (0.7, 0.95),
            "noise": (6, 28),
        }
        photo_strengths: list[dict[str, float]] = [{} for _ in range(photo_count)]
        for name, (minimum, maximum) in ranges.items():
            if rng.random() < probability:
                strength = rng.uniform(minimum, maximum)
                is_shared = rng.random() < SHARED_DEGRADATION_PROBABILITY
                for strengths in photo_strengths if is_shared else [photo_strengths[rng.integers(photo_count)]]:
                    strengths[name] = strength
        return [cls(**strengths) for strengths in photo_strengths]


def degrade_image(image: Image, degradations: Degradations, rng: np.random.Generator) -> Image:
    """Return the uint8 `image` with `degradations` and JPEG compression applied, as uint8."""
    pixels: Image = image.astype(np.float32)
    pixels_per_unit = math.hypot(*image.shape) / 1000
    if degradations.blur:
        pixels = cv2.GaussianBlur(pixels, (0, 0), degradations.blur * pixels_per_unit)
    if degradations.motion_blur:
        kernel_size = max(1, round(degradations.motion_blur * pixels_per_unit / 2)) * 2 + 1
        pixels = cv2.blur(pixels, (kernel_size, 1) if int(degradations.motion_blur) % 2 else (1, kernel_size))
    gain = 2 ** ((rng.uniform(-0.3, 0.3) - degradations.underexposure) / 2.2)
    pixels = (pixels * (1 - degradations.haze) + 190 * degradations.haze) * gain
    pixels += (
        rng.standard_normal(pixels.shape, np.float32) * degradations.noise * math.sqrt(gain * (1 - degradations.haze))
    )
    quantized = np.rint(pixels).clip(0, 255).astype(np.uint8)
    jpeg_data = cv2.imencode(".jpg", quantized, [cv2.IMWRITE_JPEG_QUALITY, 88])[1]
    return np.asarray(cv2.imdecode(jpeg_data, cv2.IMREAD_GRAYSCALE))


class TrainingCase(Record, eq=False):
    """A small set of photos with ground-truth correspondences."""

    photos: list[Photo]
    held_out_points: dict[Pair, TiePoints]  # per overlap; never given to a strategy
    panorama_photo_count: int  # the remaining photos are distractors from another dataset


class _VirtualView(Record, eq=False):
    """A virtual camera at the optical center of `photo`. It resamples that photo, preserving its parallax."""

    photo: Photo
    source_camera: Camera
    camera: Camera

    def to_photo_points(self, points: Points) -> Points:
        return replace(self.source_camera, mesh=None).project_rays(self.camera.unproject_points(points))

    def unproject_points(self, points: Points) -> Rays:
        return self.source_camera.unproject_points(self.to_photo_points(points))

    def project_rays(self, rays: Rays) -> Points:
        return self.camera.project_rays(
            replace(self.source_camera, mesh=None).unproject_points(self.source_camera.project_rays(rays))
        )


def generate_training_case(
    datasets: Sequence[Alignment], seed: int, case_index: int, variant_index: int = 0
) -> TrainingCase:
    """Return the deterministic case `case_index` of `seed`.

    `variant_index` changes the noise and the rotation jitter, but not the views or degradations.
    """
    rng = np.random.default_rng([seed, case_index])
    noise_rng = np.random.default_rng([seed, case_index, variant_index + 1])
    is_augmented = rng.random() > UNAUGMENTED_FRACTION
    has_low_overlap, is_rolled, is_scaled = (
        is_augmented and rng.random() < probability
        for probability in (LOW_OVERLAP_PROBABILITY, ROLL_PROBABILITY, SCALE_PROBABILITY)
    )
    weights = np.sqrt([len(source.photos) for source in datasets])
    for _ in range(200):
        source, distractor_source = rng.choice(len(datasets), 2, p=weights / weights.sum())
        if len(views := _sample_view_sequence(datasets[source], has_low_overlap, is_rolled, is_scaled, rng)) > 1:
            break
    else:
        raise PanoweaveError("The photos overlap too little to sample a training case. Add photos or increase --towns.")
    panorama_photo_count = len(views)
    if rng.random() < DISTRACTOR_PROBABILITY and distractor_source != source:
        distractor_views = _sample_view_sequence(datasets[distractor_source], False, False, False, rng)
        views += distractor_views[: min(int(rng.integers(1, 3)), 4 - panorama_photo_count)]
    views = [_jitter_view(view, noise_rng) for view in views]
    has_exif_focal, photos = rng.random() < EXIF_FOCAL_PROBABILITY, []
    degradations = Degradations.sample_per_photo(len(views), DEGRADATION_PROBABILITY * is_augmented, rng)
    for index, view in enumerate(views):
        image = degrade_image(_render_virtual_view(view), degradations[index], noise_rng)
        focal_length = view.camera.lens.focal if has_exif_focal else None
        capture = CaptureMetadata(focal_length=focal_length, timestamp=float(index))
        photos.append(replace(open_array(image, index), capture=capture))
    correspondences = {
        (a, b): _compute_correspondences(views[a], views[b]) for a, b in combinations(range(panorama_photo_count), 2)
    }
    held_out_points = {pair: tie_points for pair, tie_points in correspondences.items() if len(tie_points) >= 4}
    return TrainingCase(photos, held_out_points, panorama_photo_count)


def _sample_view_sequence(
    dataset: Alignment, has_low_overlap: bool, is_rolled: bool, is_scaled: bool, rng: np.random.Generator
) -> list[_VirtualView]:
    """Return views of a random walk over the photos of `dataset`, each overlapping the previous one."""
    adjacency = build_adjacency(dataset.tie_points)
    path = [int(rng.choice(sorted(adjacency)))]
    for _ in range(rng.choice([1, 2, 3], p=[0.45, 0.4, 0.15])):
        if candidates := sorted(set(adjacency[path[-1]]) - set(path)):
            path.append(int(rng.choice(candidates)))
    width_fraction = rng.uniform(0.5, 0.62) if is_rolled else rng.uniform(0.6, 0.97)  # of the photo width
    pixel_count = rng.uniform(0.1e6, 0.3e6) if rng.random() < 0.8 else rng.uniform(0.4e6, 0.7e6)
    augmented_position, views = rng.integers(2), list[_VirtualView]()
    for position, photo_index in enumerate(path):
        photo, camera = dataset.photos[photo_index], dataset.cameras[photo_index]
        is_augmented = position == augmented_position
        roll = rng.choice([90, 180, rng.uniform(-60, 60)], p=[0.3, 0.1, 0.6]) if is_rolled and is_augmented else 0
        focal_ratio = rng.uniform(1.25, 2.3) if is_scaled and is_augmented else 1
        for _ in range(12):
            view = _sample_view(photo, camera, width_fraction, pixel_count, focal_ratio, roll, rng)
            if view and (not views or _is_overlap_in_range(views[-1], view, has_low_overlap and position == 1)):
                views.append(view)
                break
        else:
            break
    return views


def _sample_view(
    photo: Photo,
    camera: Camera,
    width_fraction: float,
    pixel_count: float,
    focal_ratio: float,
    roll: float,
    rng: np.random.Generator,
) -> _VirtualView | None:
    """Return a view with random yaw and pitch, or None if it extends beyond `photo`."""
    size = np.array(photo.size)
    scale = min(math.sqrt(pixel_count / size.prod()) / width_fraction, 1.2 * get_preview(photo).gray.scale)
    width, height = np.rint(size * width_fraction * scale).astype(int).tolist()
    lens = Lens((width, height), camera.lens.focal * scale * focal_ratio)
    max_angles = np.arctan(size / 2 / camera.lens.focal) - np.arctan(np.array(lens.size) / 2 / lens.focal)
    yaw, pitch = np.degrees(max_angles) * rng.uniform(-1, 1, 2)
    view = _VirtualView(photo, camera, Camera(lens, camera.world_from_camera @ build_rotation(yaw, pitch, roll)))
    return view if (camera.lens.compute_border_distance(view.to_photo_points(lens.sample_grid(2))) > 0).all() else None


def _is_overlap_in_range(a: _VirtualView, b: _VirtualView, has_low_overlap: bool) -> bool:
    unwarped_views = [replace(view, source_camera=replace(view.source_camera, mesh=None)) for view in (a, b)]
    overlap = len(_compute_correspondences(*unwarped_views)) / _HOLDOUT_GRID_SIZE**2
    return MIN_OVERLAP < overlap < (MAX_LOW_OVERLAP if has_low_overlap else 0.7)


def _jitter_view(view: _VirtualView, rng: np.random.Generator) -> _VirtualView:
    lens, pose = view.camera.lens, view.camera.world_from_camera
    return replace(view, camera=Camera(lens, pose @ build_rotation(*np.degrees(rng.uniform(-2, 2, 2) / lens.focal))))


def _compute_correspondences(a: _VirtualView, b: _VirtualView) -> TiePoints:
    points_a = a.camera.lens.sample_grid(_HOLDOUT_GRID_SIZE, 0.02).reshape(-1, 2)
    points_b = b.project_rays(a.unproject_points(points_a))
    return TiePoints(points_a, points_b)[b.camera.lens.compute_border_distance(points_b) > 0]


def _render_virtual_view(view: _VirtualView) -> Image:
    lens, gray = view.camera.lens, get_preview(view.photo).gray
    gray = gray.resize_to_scale(min(gray.scale, 1.3 * lens.focal / view.source_camera.lens.focal))
    box = Box.from_size(lens.size)
    coordinate_map = build_coordinate_map(
        gray.from_photo(view.to_photo_points(compute_node_points(box, _NODE_SPACING))), box, _NODE_SPACING
    )
    return remap_image(gray.pixels, coordinate_map, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)
