"""Pose estimation with COLMAP structure from motion.

COLMAP reads PNG copies of the decoded photos, so EXIF orientation and all input formats are supported.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pycolmap

from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.types import Array, Size
from panoweave.imaging.raster import convert_pixels, convert_to_gray
from panoweave.interchange.lens_file import adapt_lens_to_photo
from panoweave.model.photo import ExcludedPhoto, Photo, argsort_by_capture_time
from panoweave.runtime.executor import Executor
from panoweave.scene.poses.views import OpenCVLens, PosedPhoto, PoseResults

MAX_SIDE_LENGTH, MAX_FEATURE_COUNT = 1200, 2000
MAX_EXHAUSTIVE_PHOTO_COUNT = 100  # larger sets use sequential matching, in capture order


def estimate_colmap_poses(photos: Sequence[Photo], lens: Lens | None, executor: Executor) -> PoseResults:
    capture_order = argsort_by_capture_time(list(photos))
    photos_by_name = {f"{rank:06}.png": photos[photo_index] for rank, photo_index in enumerate(capture_order)}
    log_level, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, int(pycolmap.logging.FATAL)
    try:
        with tempfile.TemporaryDirectory(prefix="panoweave-") as temporary_directory:
            directory = Path(temporary_directory)
            executor.map_tasks(_write_gray_copy, [(photo, directory / name) for name, photo in photos_by_name.items()])
            reconstructions = _run_reconstruction(directory, photos_by_name, lens, executor)
    finally:
        pycolmap.logging.minloglevel = log_level
    views_by_photo = {}
    if reconstructions:
        largest = max(reconstructions, key=lambda reconstruction: reconstruction.num_reg_images())
        for image in map(largest.image, largest.reg_image_ids()):
            photo = photos_by_name[image.name]
            pose = np.vstack([image.cam_from_world().inverse().matrix(), [0, 0, 0, 1]])
            camera_params = largest.camera(image.camera_id).params
            photo_lens = adapt_lens_to_photo(lens, photo) if lens else _convert_simple_radial(camera_params, photo.size)
            views_by_photo[photo] = PosedPhoto(photo, photo_lens, pose)
    return [views_by_photo.get(photo) or ExcludedPhoto(photo.name, "COLMAP could not register it") for photo in photos]


def _run_reconstruction(
    directory: Path, photos_by_name: dict[str, Photo], lens: Lens | None, executor: Executor
) -> list[pycolmap.Reconstruction]:
    database_path = directory / "database.db"
    pycolmap.Database.open(database_path).close()
    names_by_camera = defaultdict(list)
    for name, photo in photos_by_name.items():
        camera_key = adapt_lens_to_photo(lens, photo) if lens else (photo.size, photo.capture.camera_id)
        names_by_camera[camera_key].append(name)
    for image_names in names_by_camera.values():
        reader_options = _create_reader_options(photos_by_name[image_names[0]], lens)
        pycolmap.import_images(database_path, directory, pycolmap.CameraMode.SINGLE, image_names, reader_options)
    run_step = partial(_run_cancellable_step, executor)

    extraction = pycolmap.FeatureExtractionOptions(num_threads=executor.worker_count)
    extraction.sift.max_num_features = MAX_FEATURE_COUNT
    run_step(pycolmap.extract_features, database_path, directory, list(photos_by_name), extraction_options=extraction)

    verification = pycolmap.TwoViewGeometryOptions()
    verification.ransac.random_seed = 0
    is_exhaustive = len(photos_by_name) <= MAX_EXHAUSTIVE_PHOTO_COUNT
    match_features = pycolmap.match_exhaustive if is_exhaustive else pycolmap.match_sequential
    matching = pycolmap.FeatureMatchingOptions(num_threads=executor.worker_count)
    run_step(match_features, database_path, matching_options=matching, verification_options=verification)

    mapping = pycolmap.IncrementalPipelineOptions(num_threads=1, random_seed=0, min_model_size=3, extract_colors=False)
    mapping.ba_refine_focal_length = mapping.ba_refine_extra_params = lens is None
    reconstructions = run_step(pycolmap.incremental_mapping, database_path, directory, directory / "models", mapping)
    return list(reconstructions.values())


def _run_cancellable_step(executor: Executor, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the pycolmap `function` on a worker thread, and stop it if the job is canceled."""
    token = pycolmap.CancellationToken()
    future = executor.submit_task(partial(function, *args, **kwargs, cancellation_token=token))
    try:
        return executor.run_cancellable_task(future.result)
    finally:
        token.cancel()
        wait([future])  # COLMAP must release its database before the directory is removed


def _compute_copy_scale(size: Size) -> float:
    return min(1, MAX_SIDE_LENGTH / max(size))


def _write_gray_copy(photo: Photo, path: Path) -> None:
    gray = convert_pixels(convert_to_gray(photo.read_raster(_compute_copy_scale(photo.size)).pixels), np.uint8, 1)
    cv2.imencode(".png", gray)[1].tofile(path)


def _create_reader_options(photo: Photo, lens: Lens | None) -> pycolmap.ImageReaderOptions:
    """Return the reader options with the known intrinsics of the downscaled copy of `photo`.

    A calibrated `lens` is fitted with COLMAP's fisheye model, which also approximates other lens types.
    """
    scale, camera_model, camera_params = _compute_copy_scale(photo.size), "SIMPLE_RADIAL", []
    if lens:
        lens = adapt_lens_to_photo(lens, photo)
        radii = np.linspace(0, lens.radius, 50)
        rays = lens.unproject_points(lens.principal_point + np.outer(radii, (1, 0)))
        powers = np.arctan2(rays[:, :1], rays[:, 2:]) ** np.arange(1, 10, 2)
        focal, *coefficients = np.linalg.lstsq(powers, radii * scale)[0]
        camera_model = "OPENCV_FISHEYE"
        camera_params = [focal, focal, *(lens.principal_point + 0.5) * scale, *(k / focal for k in coefficients)]
    elif photo.capture.focal_length:
        camera_params = [photo.capture.focal_length * scale, *(side / 2 * scale for side in photo.size), 0]
    return pycolmap.ImageReaderOptions(camera_model=camera_model, camera_params=",".join(map(str, camera_params)))


def _convert_simple_radial(camera_params: Array, size: Size) -> OpenCVLens:
    """Convert SIMPLE_RADIAL `camera_params` of a downscaled copy to a lens for a photo of `size`."""
    focal, x, y = (float(value) / _compute_copy_scale(size) for value in camera_params[:3])
    return OpenCVLens(size, (focal, focal), (x - 0.5, y - 0.5), (float(camera_params[3]), 0, 0, 0, 0))
