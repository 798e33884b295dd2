"""Camera poses from transforms.json, in the formats of NeRF, Instant NGP and nerfstudio."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import find_nearest_rotation
from panoweave.geometry.types import Size
from panoweave.interchange.lens_file import adapt_lens_to_photo
from panoweave.model.photo import ExcludedPhoto, Photo
from panoweave.runtime.files import read_text_file
from panoweave.scene.poses.views import OpenCVLens, PosedPhoto, PoseResults

TRANSFORMS_FILE_NAME = "transforms.json"
_OPENGL_AXIS_SIGNS = np.array([1, -1, -1])  # OpenGL cameras have y up and look along -z
_PINHOLE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")

BoundedFloat: TypeAlias = Annotated[float, msgspec.Meta(gt=-1e12, lt=1e12)]
PositiveLength: TypeAlias = Annotated[float, msgspec.Meta(gt=0, lt=1e12)]
FieldOfViewAngle: TypeAlias = Annotated[float, msgspec.Meta(gt=0, lt=math.pi)]


class _TransformsFrame(msgspec.Struct):
    """An entry of "frames". Missing keys default to the top-level values of the file."""

    file_path: str
    transform_matrix: Annotated[list[tuple[float, float, float, float]], msgspec.Meta(min_length=3, max_length=4)]
    camera_model: str = "OPENCV"
    is_fisheye: bool = False
    camera_angle_x: FieldOfViewAngle | None = None
    fl_x: PositiveLength | None = None
    fl_y: PositiveLength | None = None
    w: PositiveLength | None = None
    h: PositiveLength | None = None
    cx: BoundedFloat | None = None
    cy: BoundedFloat | None = None
    k1: BoundedFloat = 0
    k2: BoundedFloat = 0
    k3: BoundedFloat = 0
    k4: BoundedFloat = 0
    p1: BoundedFloat = 0
    p2: BoundedFloat = 0


def find_transforms_file(photos: Sequence[Photo], input_paths: Sequence[Path]) -> Path | None:
    """Return the path of transforms.json, or None.

    Search `input_paths`, then the photo directories, then their parents if the file there lists a photo.
    """
    photo_directories = sorted({photo.path.absolute().parent for photo in photos if photo.path})
    for directory in [*sorted(input_paths), *photo_directories]:
        if (directory / TRANSFORMS_FILE_NAME).is_file():
            return directory / TRANSFORMS_FILE_NAME
    for path in (photo_directory.resolve().parent / TRANSFORMS_FILE_NAME for photo_directory in photo_directories):
        if path.is_file() and any(_match_frames(photos, path, match_by_stem=False)):
            return path
    return None


def read_transforms_poses(photos: Sequence[Photo], path: Path, lens: Lens | None) -> PoseResults:
    frames = _match_frames(photos, path, match_by_stem=True)
    return [_create_posed_photo(photo, frame, path, lens) for photo, frame in zip(photos, frames, strict=True)]


def _match_frames(photos: Sequence[Photo], path: Path, match_by_stem: bool) -> list[_TransformsFrame | None]:
    """Return the frame of each photo, matched by path with or without the suffix.

    If no path matches and `match_by_stem` is set, match by unique file stem, which finds moved photos.
    """
    frames = {PurePosixPath(frame.file_path.replace("\\", "/")): frame for frame in _read_frames(path)}
    by_path = {(path.parent / frame_path).resolve(): frame for frame_path, frame in frames.items()}
    photo_paths = [Path(photo.name) for photo in photos]
    matches = [
        by_path.get(file_path.resolve()) or by_path.get(file_path.resolve().with_suffix(""))
        for file_path in photo_paths
    ]
    if any(matches) or not match_by_stem:
        return matches
    stems = [file_path.stem.casefold() for file_path in photo_paths]
    frame_stem_counts, photo_stem_counts = Counter(frame_path.stem.casefold() for frame_path in frames), Counter(stems)
    by_stem = {frame_path.stem.casefold(): frame for frame_path, frame in frames.items()}
    return [by_stem[stem] if frame_stem_counts[stem] == photo_stem_counts[stem] == 1 else None for stem in stems]


def _read_frames(path: Path) -> list[_TransformsFrame]:
    try:
        document = msgspec.convert(json.loads(read_text_file(path)), dict[str, Any])
        if "frames" not in document:
            raise ValueError('the key "frames" is missing')
        entries = msgspec.convert(document["frames"], list[dict[str, Any]])
        return msgspec.convert([document | entry for entry in entries], list[_TransformsFrame], strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise PanoweaveError(f"Cannot read poses from {path}: {error}.") from None


def _create_posed_photo(
    photo: Photo, frame: _TransformsFrame | None, path: Path, lens: Lens | None
) -> PosedPhoto | ExcludedPhoto:
    if not frame:
        return ExcludedPhoto(photo.name, f"{path.name} does not list it")
    pose = np.eye(4)
    pose[:3] = frame.transform_matrix[:3]
    pose[:3, :3] *= _OPENGL_AXIS_SIGNS
    if not np.isfinite(pose).all() or np.linalg.det(pose[:3, :3]) <= 0 or np.linalg.cond(pose[:3, :3]) > 1.05:
        return ExcludedPhoto(photo.name, f"its matrix in {path.name} is not a rigid transform")
    pose[:3, :3] = find_nearest_rotation(pose[:3, :3])
    if frame.w and frame.h and abs(math.log(frame.w / frame.h * photo.size[1] / photo.size[0])) > 0.02:
        sizes = f"{photo.size[0]} × {photo.size[1]}, but {path.name} specifies {frame.w:g} × {frame.h:g}"
        return ExcludedPhoto(photo.name, f"its size is {sizes}")
    photo_lens = adapt_lens_to_photo(lens, photo) if lens else _create_frame_lens(frame, photo.size, path)
    return PosedPhoto(photo, photo_lens, pose)


def _create_frame_lens(frame: _TransformsFrame, size: Size, path: Path) -> OpenCVLens:
    is_fisheye = frame.is_fisheye or frame.camera_model == "OPENCV_FISHEYE"
    if not is_fisheye and frame.camera_model not in _PINHOLE_MODELS:
        raise PanoweaveError(
            f"{path} has the unsupported camera model {frame.camera_model!r}. Use OPENCV or OPENCV_FISHEYE."
        )
    width, height = frame.w or size[0], frame.h or size[1]
    focal = frame.fl_x or (frame.camera_angle_x and width / 2 / math.tan(frame.camera_angle_x / 2))
    if not focal:
        raise PanoweaveError(f"{path} specifies neither fl_x nor camera_angle_x. Add one, or use --lens.")
    scale_x = size[0] / width  # the photos may have been resized
    scale_y = size[1] / height if frame.h else scale_x
    x = size[0] / 2 if frame.cx is None else frame.cx * scale_x
    y = size[1] / 2 if frame.cy is None else frame.cy * scale_y
    focal_lengths = focal * scale_x, (frame.fl_y or focal) * scale_y
    distortion = frame.k1, frame.k2, *((frame.k3, frame.k4) if is_fisheye else (frame.p1, frame.p2, frame.k3))
    return OpenCVLens(size, focal_lengths, (x - 0.5, y - 0.5), distortion, is_fisheye)
