"""The state needed to resume training: poses, weights, optimizer state and PSNR history."""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from msgspec import Struct, field
from msgspec.structs import asdict

from panoweave.errors import PanoweaveError
from panoweave.geometry.lenses.division import Lens
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.photo import ExcludedPhoto, Photo
from panoweave.output.paths import check_output_path
from panoweave.runtime.files import write_atomically
from panoweave.scene.poses.views import OpenCVLens, PosedPhoto, PoseResults
from panoweave.scene.training_loop import PsnrSample

CHECKPOINT_FORMAT, CHECKPOINT_VERSION = f"{SOFTWARE_NAME} scene", 1

# The key in the file of each attribute whose name differs from it. The keys are released.
_STORED_KEYS = {
    # SceneCheckpoint
    "input_digest": "origin",
    "field_type": "kind",
    "pose_source": "source",
    "trainer_state": "trainer",
    "psnr_history": "curve",
    "view_psnrs": "scores",
    # Lens
    "principal_point_offset": "shift",
    "circle_radius": "circle",
    # OpenCVLens
    "principal_point": "centre",
    "is_fisheye": "fisheye",
    # VolumeRenderer and NeuralField. Adam state is stored by parameter index, so their order is fixed too.
    "proposal_grid": "guide",
    "grids": "lattices",
    "direction_layer": "sheen",
    "color_layer": "colour",
}
_ATTRIBUTE_NAMES = {key: name for name, key in _STORED_KEYS.items()}


class SceneCheckpoint(Struct):
    """The contents of `checkpoint.pt`."""

    input_digest: str  # SHA-256 of the photos, transforms.json and the lens file
    field_type: str  # "grid" or "mlp"
    pose_source: str
    poses: list[Any]  # per photo: (lens, matrix), or the exclusion reason
    trainer_state: dict[str, Any] = field(default_factory=dict)
    psnr_history: list[PsnrSample] = field(default_factory=list)
    view_psnrs: list[float] | None = None  # of the held-out views; None while the outputs are stale

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return the checkpoint at `path`, or None if the file is missing, corrupt or of another format.

        Only tensors and primitive values are deserialized, so the file cannot execute code.
        """
        try:
            data = torch.load(path, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, ValueError, LookupError, pickle.UnpicklingError):
            return None
        if not isinstance(data, dict) or data.pop("format", None) != CHECKPOINT_FORMAT:
            return None
        if (version := data.pop("version")) != CHECKPOINT_VERSION:
            raise PanoweaveError(
                f"{path} has checkpoint version {version}, but this panoweave reads version {CHECKPOINT_VERSION}. "
                "Move it, or choose another output directory."
            )
        data = _rename_keys(data, _ATTRIBUTE_NAMES)
        data["psnr_history"] = [PsnrSample(*values) for values in data["psnr_history"]]
        return cls(**data)

    def save(self, path: Path) -> None:
        history = [(sample.step, sample.seconds, sample.psnr) for sample in self.psnr_history]
        attributes = asdict(self) | {"psnr_history": history}
        data = {"format": CHECKPOINT_FORMAT, "version": CHECKPOINT_VERSION, **_rename_keys(attributes, _STORED_KEYS)}
        with write_atomically(path) as temporary_path:
            buffer = io.BytesIO()  # torch.save to a file would mask a disk-full OSError
            torch.save(data, buffer)
            temporary_path.write_bytes(buffer.getbuffer())

    def deserialize_poses(self, photos: Sequence[Photo]) -> PoseResults:
        def deserialize_pose(photo: Photo, pose: Any) -> PosedPhoto | ExcludedPhoto:
            if isinstance(pose, str):
                return ExcludedPhoto(photo.name, pose)
            lens, matrix = pose
            return PosedPhoto(photo, OpenCVLens(**lens) if "is_fisheye" in lens else Lens(**lens), np.array(matrix))

        return list(map(deserialize_pose, photos, self.poses))


def serialize_poses(pose_results: PoseResults) -> list[Any]:
    """Convert `pose_results` to the primitive values stored in `SceneCheckpoint.poses`."""

    def serialize_view(view: PosedPhoto) -> Any:
        lens = {name: np.array(value).tolist() for name, value in asdict(view.lens).items()}
        return lens, view.world_from_camera.tolist()

    return [result.reason if isinstance(result, ExcludedPhoto) else serialize_view(result) for result in pose_results]


def _rename_keys(value: Any, new_names: dict[str, str]) -> Any:
    """Return the nested `value` with `new_names` applied to each dot-separated part of its keys, in their order."""

    def rename_key(key: Any) -> Any:
        return ".".join(new_names.get(part, part) for part in key.split(".")) if isinstance(key, str) else key

    if isinstance(value, dict):
        return {rename_key(key): _rename_keys(item, new_names) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_rename_keys(item, new_names) for item in value)
    return value


class SceneDirectory:
    """The paths of the output files of a scene."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint_path = path / "checkpoint.pt"
        self.orbit_path = path / "orbit.mp4"
        self.views_directory = path / "views"
        self.csv_path = path / "psnr.csv"
        self.chart_path = path / "psnr.svg"
        self.output_paths = self.checkpoint_path, self.orbit_path, self.views_directory, self.csv_path, self.chart_path

    def load_existing_checkpoint(self, input_paths: Sequence[Path]) -> SceneCheckpoint | None:
        """Return the checkpoint in this directory, if any. Raise unless every output path may be written."""
        if not self.path.exists():
            check_output_path(self.path, input_paths=input_paths, force=False, is_derived=False)
            return None
        if not self.path.is_dir():
            raise PanoweaveError(
                f"Output {self.path} is a file, but a scene requires a directory. Choose another path."
            )
        if any(input_path.resolve().is_relative_to(self.views_directory.resolve()) for input_path in input_paths):
            raise PanoweaveError(f"{self.views_directory} contains an input file. Choose another output directory.")
        checkpoint = SceneCheckpoint.load(self.checkpoint_path)
        if not checkpoint and (existing_paths := [path for path in self.output_paths if path.exists()]):
            raise PanoweaveError(
                f"{existing_paths[0]} exists, but no valid checkpoint shows that panoweave wrote it. "
                "Move it, or choose another output directory."
            )
        for path in self.output_paths:
            if path != self.views_directory:
                check_output_path(path, input_paths=input_paths, force=True, is_derived=False)
        return checkpoint

    def create_directory(self) -> None:
        try:
            self.path.mkdir(exist_ok=True)
        except OSError as error:
            raise PanoweaveError(f"Cannot create the directory {self.path}: {error.strerror}.") from error
