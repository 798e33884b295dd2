"""The scene pipeline: photo loading, pose estimation, training and export."""

import hashlib
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

from panoweave.errors import PanoweaveError, UsageError
from panoweave.generative.device import limit_torch_threads
from panoweave.inputs.color import unify_colors
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.loading import InputSet, PathLike, load_inputs
from panoweave.interchange.lens_file import read_lens
from panoweave.model.photo import ExcludedPhoto, Photo
from panoweave.record import Record
from panoweave.runtime.executor import Executor, start_executor
from panoweave.runtime.files import read_text_file
from panoweave.runtime.job import Job, StageName
from panoweave.scene.checkpoint import SceneCheckpoint, SceneDirectory, serialize_poses
from panoweave.scene.field.model import RadianceModel
from panoweave.scene.field.networks import FIELD_TYPES
from panoweave.scene.field.rays import RayDataset, compute_training_resolution
from panoweave.scene.orbit import write_orbit_video
from panoweave.scene.poses.estimation import MIN_VIEW_COUNT, TooFewViewsError, estimate_poses
from panoweave.scene.poses.transforms import find_transforms_file
from panoweave.scene.poses.views import PosedPhoto, select_excluded_photos, select_posed_photos
from panoweave.scene.reports import write_psnr_chart, write_psnr_csv, write_rendered_views
from panoweave.scene.training_loop import PsnrSample, run_training_loop

logger = logging.getLogger(__name__)

DEFAULT_MINUTES = 5
HOLDOUT_INTERVAL = 8
MAX_PHOTO_COUNT = 1000
_CHECKPOINT_INTERVAL_SECONDS = 60


class SceneResult(Record, eq=False):
    """A trained radiance field with its posed photos and evaluation results."""

    directory: SceneDirectory
    model: RadianceModel
    views: list[PosedPhoto]
    held_out_views: list[PosedPhoto]
    left_out: list[ExcludedPhoto]
    pose_source: str  # "transforms.json", "markers" or "COLMAP"
    start_step: int  # training step at the start of this run
    psnr_history: list[PsnrSample]
    view_psnrs: list[float]  # PSNR of each held-out view, in dB

    @property
    def psnr(self) -> float:
        """Mean PSNR of the held-out views, in dB."""
        return sum(self.view_psnrs) / len(self.view_psnrs)


def build_scene(
    photos: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    field: str | None = None,
    lens: PathLike | None = None,
    force: bool = False,
    jobs: int | None = None,
    job: Job | None = None,
) -> SceneResult:
    """Train a radiance field for `minutes` or `steps`, whichever limit is reached first.

    Training resumes from the checkpoint in the directory `output` unless `force` is set.
    """
    max_seconds = _resolve_time_limit(minutes, steps)
    if field is not None and field not in FIELD_TYPES:
        raise UsageError(f"Invalid field={field!r}. Choose from {', '.join(FIELD_TYPES)}.")
    input_paths = [Path(photos)] if isinstance(photos, str | os.PathLike) else [Path(path) for path in photos]
    directory, lens_path = SceneDirectory(Path(output)), None if lens is None else Path(lens)
    with limit_torch_threads(), start_executor(jobs, job) as executor:
        with executor.job.enter_stage(StageName.READING):
            input_set = _select_readable_photos(load_inputs(input_paths, executor), executor)
        with executor.job.enter_stage(StageName.POSE_ESTIMATION):
            checkpoint = _load_or_create_checkpoint(
                directory, input_set, input_paths, field, lens_path, force, executor
            )
        pose_results = checkpoint.deserialize_poses(input_set.photos)
        views = select_posed_photos(pose_results)
        held_out_views = views[::HOLDOUT_INTERVAL]
        training_views = [view for view in views if view not in held_out_views]
        max_side_length = compute_training_resolution([view.photo.size for view in views])
        with executor.job.enter_stage(StageName.READING):
            dataset = RayDataset.from_views(training_views, max_side_length, executor)
            held_out_datasets = [RayDataset.from_views([view], max_side_length, executor) for view in held_out_views]
            model = RadianceModel(checkpoint.field_type, dataset)
        if checkpoint.trainer_state:
            model.trainer.load_state(checkpoint.trainer_state)
        start_step = model.trainer.step
        logger.debug("start_step=%d max_side_length=%d device=%s", start_step, max_side_length, model.device)
        if not start_step and (max_seconds == 0 or steps == 0):
            raise UsageError(f"{directory.path} contains no trained scene, so minutes and steps must be above 0.")
        directory.create_directory()
        with executor.job.enter_stage(StageName.FIELD_TRAINING):
            _train_with_checkpoints(model, held_out_datasets, checkpoint, directory, max_seconds, steps, executor)
        if checkpoint.view_psnrs is None or not all(path.exists() for path in directory.output_paths):
            write_psnr_csv(directory.csv_path, checkpoint.psnr_history)
            write_psnr_chart(directory.chart_path, checkpoint.psnr_history)
            with executor.job.enter_stage(StageName.SCORING):
                checkpoint.view_psnrs = write_rendered_views(
                    directory.views_directory, model, held_out_views, max_side_length, executor
                )
            with executor.job.enter_stage(StageName.ORBIT_VIDEO):
                write_orbit_video(directory.orbit_path, model, views, executor)
            checkpoint.save(directory.checkpoint_path)
    return SceneResult(
        directory,
        model,
        views,
        held_out_views,
        [*input_set.excluded_photos, *select_excluded_photos(pose_results)],
        checkpoint.pose_source,
        start_step,
        checkpoint.psnr_history,
        checkpoint.view_psnrs,
    )


def _resolve_time_limit(minutes: float | None, steps: int | None) -> float:
    """Validate `minutes` and `steps`, and return the training time limit in seconds."""
    for name, value in (("minutes", minutes), ("steps", steps)):
        if value is not None and not 0 <= value < math.inf:
            raise UsageError(f"{name} must be finite and at least 0, not {value}.")
    return 60 * minutes if minutes is not None else 60 * DEFAULT_MINUTES if steps is None else math.inf


def _select_readable_photos(input_set: InputSet, executor: Executor) -> InputSet:
    if len(input_set.photos) > MAX_PHOTO_COUNT:
        raise PanoweaveError(f"A scene supports at most {MAX_PHOTO_COUNT:,} photos, not {len(input_set.photos):,}.")
    exclusions = executor.map_tasks(_check_decodable, [(photo,) for photo in input_set.photos])
    photos = [photo for photo, exclusion in zip(input_set.photos, exclusions, strict=True) if not exclusion]
    excluded_photos = [*input_set.excluded_photos, *filter(None, exclusions)]
    if len(photos) < MIN_VIEW_COUNT:
        raise TooFewViewsError(
            f"A scene requires at least {MIN_VIEW_COUNT} readable photos, not {len(photos)}. Use 30 or more.",
            excluded_photos,
        )
    return InputSet(unify_colors(photos), excluded_photos, input_set.paths)


def _check_decodable(photo: Photo) -> ExcludedPhoto | None:
    """Return an exclusion record if `photo` cannot be decoded, else None."""
    try:
        photo.source.decode_raster(1 / 8)
    except DecodeError as error:
        return ExcludedPhoto(photo.name, error.reason)
    return None


def _load_or_create_checkpoint(
    directory: SceneDirectory,
    input_set: InputSet,
    input_paths: list[Path],
    field_type: str | None,
    lens_path: Path | None,
    force: bool,
    executor: Executor,
) -> SceneCheckpoint:
    """Return the checkpoint in `directory`, or a new checkpoint that contains only poses."""
    transforms_path = find_transforms_file(input_set.photos, input_paths)
    camera_files = [path for path in (transforms_path, lens_path) if path]
    digest_parts = [*(photo.fingerprint for photo in input_set.photos), *map(read_text_file, camera_files)]
    input_digest = hashlib.sha256("\0".join(digest_parts).encode()).hexdigest()
    existing = directory.load_existing_checkpoint([*input_set.paths, *camera_files])
    if existing and not force:
        has_same_inputs = existing.input_digest == input_digest
        if has_same_inputs and field_type in (None, existing.field_type):
            return existing
        mismatch = f"the {existing.field_type} field" if has_same_inputs else "other photos, poses or --lens"
        raise PanoweaveError(
            f"{directory.path} contains a scene trained with {mismatch}. "
            "Choose another output directory, or use --force to restart training."
        )
    lens = read_lens(lens_path) if lens_path else None
    try:
        pose_source, pose_results = estimate_poses(input_set.photos, transforms_path, lens, executor)
    except TooFewViewsError as error:
        error.left_out[:0] = input_set.excluded_photos
        raise
    return SceneCheckpoint(input_digest, field_type or "grid", pose_source, serialize_poses(pose_results))


def _train_with_checkpoints(
    model: RadianceModel,
    held_out_datasets: list[RayDataset],
    checkpoint: SceneCheckpoint,
    directory: SceneDirectory,
    max_seconds: float,
    max_steps: int | None,
    executor: Executor,
) -> None:
    """Train `model`, saving `checkpoint` periodically, on completion and on interruption."""

    def save_checkpoint() -> None:
        checkpoint.trainer_state = model.trainer.get_state()
        checkpoint.save(directory.checkpoint_path)

    last_save_seconds = previous_seconds = checkpoint.psnr_history[-1].seconds if checkpoint.psnr_history else 0.0
    initial_sample_count = len(checkpoint.psnr_history)
    try:
        for psnr_sample in run_training_loop(
            model, held_out_datasets, previous_seconds, max_seconds, max_steps, executor
        ):
            checkpoint.psnr_history.append(psnr_sample)
            checkpoint.view_psnrs = None
            if psnr_sample.seconds > last_save_seconds + _CHECKPOINT_INTERVAL_SECONDS:
                save_checkpoint()
                last_save_seconds = psnr_sample.seconds
    finally:
        if len(checkpoint.psnr_history) > initial_sample_count:
            save_checkpoint()
