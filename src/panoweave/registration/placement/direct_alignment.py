"""Direct alignment: the rotation of a photo without features, from the intensities of its posed neighbors.

Inverse compositional Gauss–Newton (Baker and Matthews) on log intensities, from coarse to fine. Vignetting is divided
out first, since it is as strong as the gradient of a clear sky, and each overlap has its own gain per channel.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import cv2
import numpy as np

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.alignment.overlap import compute_overlap_fractions, find_nearby_cameras
from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import compute_rotation_vectors
from panoweave.geometry.types import Array, Points
from panoweave.imaging.raster import GAMMA, Raster, get_white_level
from panoweave.inputs.preview import get_thumbnail
from panoweave.model.photo import Photo

LEVEL_SIZES = (24, 56, 128)  # pixels along the longer side of a photo
MAX_GRID_SIZE = 56  # samples along each side
MAX_ITERATION_COUNT = 8  # per level
MIN_SAMPLE_COUNT = 12  # per overlap
MAX_VIGNETTING_PAIR_COUNT = 40
CLIPPING_LEVEL = 0.98
RESIDUAL_SCALE = 0.01  # of the Cauchy loss, in log intensity
PRIOR_SAMPLE_COUNT = 30  # of unit loss, since a small overlap fits any pose
PRIOR_WEIGHT = 2e-4  # keeps the initial pose along a direction in which the intensities are constant


class DirectAligner:
    """Aligns photos of `photos` to posed neighbors. The vignetting is estimated from `fitted_cameras`."""

    def __init__(self, photos: Sequence[Photo], fitted_cameras: Cameras) -> None:
        self._photos = photos
        self._log_images: dict[tuple[int, int], Raster] = {}
        self._vignetting = np.zeros(2)  # log intensity per r² and r⁴
        self._vignetting = self._estimate_vignetting(fitted_cameras)

    def measure_error(self, index: int, camera: Camera, neighbors: Cameras) -> float:
        """Return the robust mean residual of photo `index` at the coarsest level; infinite without overlap."""
        size = LEVEL_SIZES[0]
        points = _sample_points(camera.lens, size)
        residuals = [values for _, values in self._compute_residuals(index, camera, points, neighbors, size)]
        losses = np.log1p((np.concatenate([np.empty((0, 3)), *residuals]) / RESIDUAL_SCALE) ** 2).mean(1)
        return float(losses.sum() + PRIOR_SAMPLE_COUNT) / (len(losses) + PRIOR_SAMPLE_COUNT) if residuals else math.inf

    def align_camera(self, index: int, camera: Camera, neighbors: Cameras, level_count: int = 3) -> Camera:
        """Return `camera` of photo `index`, rotated to fit `neighbors` on the `level_count` coarsest levels."""
        lens, initial_pose = camera.lens, camera.world_from_camera
        for size in LEVEL_SIZES[:level_count]:
            points, step_angle = _sample_points(lens, size), lens.half_field_of_view / size
            jacobian = self._compute_jacobian(index, lens, points, size, step_angle)
            for _ in range(MAX_ITERATION_COUNT):
                hessian = PRIOR_WEIGHT * len(points) * np.eye(3)
                gradient = hessian @ compute_rotation_vectors(camera.world_from_camera.T @ initial_pose)
                for mask, residuals in self._compute_residuals(index, camera, points, neighbors, size):
                    rows = (jacobian[mask] - jacobian[mask].mean(0)).reshape(-1, 3)
                    scale = max(RESIDUAL_SCALE, 2 * float(np.abs(residuals).mean()))
                    weighted_rows = rows / (1 + (residuals.reshape(-1, 1) / scale) ** 2)
                    hessian += weighted_rows.T @ rows
                    gradient += weighted_rows.T @ residuals.ravel()
                step = np.linalg.solve(hessian, gradient)
                camera = Camera(lens, camera.world_from_camera @ cv2.Rodrigues(step)[0])
                if np.linalg.norm(step) < 0.05 * step_angle:
                    break
        return camera

    def _compute_jacobian(self, index: int, lens: Lens, points: Points, size: int, step_angle: float) -> Array:
        """Return the derivatives of the intensities at `points` by rotation, shape (n, channel, axis)."""
        rays = lens.unproject_points(points)

        def sample_rotated(rotation_vector: Array) -> Array:
            return self._sample_image(index, lens, lens.project_rays(rays @ cv2.Rodrigues(rotation_vector)[0].T), size)

        differences = [sample_rotated(step) - sample_rotated(-step) for step in step_angle * np.eye(3)]
        return np.asarray(np.nan_to_num(np.stack(differences, -1) / (2 * step_angle)))

    def _compute_residuals(
        self, index: int, camera: Camera, points: Points, neighbors: Cameras, size: int
    ) -> Iterator[tuple[Array, Array]]:
        """Yield, per overlap, the mask of its `points` and their zero-mean residuals, shape (n, channel)."""
        values, rays = self._sample_image(index, camera.lens, points, size), camera.unproject_points(points)
        for other_index, other in find_nearby_cameras(camera, neighbors).items():
            other_points = other.project_rays(rays)
            mask = other.lens.compute_border_distance(other_points) > 1.5 * max(other.lens.size) / size
            if other_index == index or np.count_nonzero(mask) < MIN_SAMPLE_COUNT:
                continue
            residuals = values[mask] - self._sample_image(other_index, other.lens, other_points[mask], size)
            mask[mask.copy()] = is_finite = np.isfinite(residuals).all(1)
            if np.count_nonzero(is_finite) >= MIN_SAMPLE_COUNT:
                yield mask, residuals[is_finite] - residuals[is_finite].mean(0)

    def _sample_image(self, index: int, lens: Lens, points: Points, size: int) -> Array:
        """Return the log intensities without vignetting, shape (n, 3); NaN where they are clipped."""
        if (index, size) not in self._log_images:
            self._log_images[index, size] = _create_log_image(self._photos[index], size)
        values = self._log_images[index, size].sample_points(points[None])[0]
        return np.asarray(values - (_compute_radial_basis(lens, points) @ self._vignetting)[:, None])

    def _estimate_vignetting(self, cameras: Cameras) -> Array:
        indices, size, bases, differences = list(cameras), LEVEL_SIZES[1], [np.zeros((1, 2))], [np.zeros(1)]
        pairs = list(compute_overlap_fractions(list(cameras.values()), grid_size=5))
        for row_a, row_b in islice(pairs, 0, None, len(pairs) // MAX_VIGNETTING_PAIR_COUNT + 1):
            camera_a, camera_b = cameras[indices[row_a]], cameras[indices[row_b]]
            points = _sample_points(camera_a.lens, size)[::3]
            neighbor = {indices[row_b]: camera_b}
            for mask, residuals in self._compute_residuals(indices[row_a], camera_a, points, neighbor, size):
                points_b = camera_b.project_rays(camera_a.unproject_points(points[mask]))
                basis = _compute_radial_basis(camera_a.lens, points[mask]) - _compute_radial_basis(
                    camera_b.lens, points_b
                )
                bases.append(basis - basis.mean(0))
                differences.append(residuals.mean(1))
        design, targets = np.concatenate(bases), np.concatenate(differences)
        coefficients: Array = np.zeros(2)
        for _ in range(6):
            weighted = design / (1 + ((targets - design @ coefficients) / RESIDUAL_SCALE) ** 2)[:, None]
            coefficients = np.linalg.solve(weighted.T @ design + 1e-2 * np.eye(2), weighted.T @ targets)
        return coefficients


def _sample_points(lens: Lens, size: int) -> Points:
    return lens.sample_grid(min(size, MAX_GRID_SIZE), margin_fraction=2 / size).reshape(-1, 2)


def _compute_radial_basis(lens: Lens, points: Points) -> Array:
    squared_radii = ((points - lens.principal_point) ** 2).sum(1) / lens.radius**2
    return np.stack([squared_radii, squared_radii**2], 1)


def _create_log_image(photo: Photo, size: int) -> Raster:
    thumbnail = get_thumbnail(photo)
    pixels: Array = thumbnail.pixels.astype(np.float32) / np.float32(get_white_level(thumbnail.pixels.dtype))
    is_linear = thumbnail.pixels.dtype.kind == "f"
    raster = thumbnail.replace_pixels(np.fmax(pixels, 0) ** (1 / GAMMA) if is_linear else pixels)
    raster = raster.resize_to_scale(min(size / max(photo.size), raster.scale))
    pixels = cv2.GaussianBlur(raster.pixels, (3, 3), 0)
    log_pixels = np.where(is_linear or pixels < CLIPPING_LEVEL, np.log(pixels + np.float32(0.01)), np.float32(np.nan))
    return raster.replace_pixels(log_pixels if log_pixels.ndim == 3 else cv2.merge([log_pixels] * 3))
