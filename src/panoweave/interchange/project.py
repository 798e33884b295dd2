"""Saving and loading of projects: the data needed to map points and to render again from the source photos."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, Final

import msgspec
import numpy as np
from msgspec.structs import replace

from panoweave.composite.canvas.crop import resize_canvas
from panoweave.errors import PanoweaveError, UsageError
from panoweave.geometry.canvas import Canvas
from panoweave.interchange import project_schema as schema
from panoweave.interchange.fiji import write_tile_configuration
from panoweave.interchange.hugin.reader import read_pto
from panoweave.interchange.hugin.writer import write_pto
from panoweave.model.alignment import Alignment
from panoweave.model.warning import AlignmentWarning
from panoweave.options import Options, get_option_names
from panoweave.record import Record
from panoweave.runtime.files import read_text_file, write_atomically

PROJECT_FORMAT: Final = "panoweave-project"
PROJECT_VERSION = 1
# Not stored: the cameras, tie points and photo records reflect these files, and their paths are not portable.
_FILE_OPTION_NAMES = ("mask", "points", "lens", "positions", "reference", "tuner", "nadir", "flat_field", "dark_field")
# Run options are not stored: an untrusted project must not overwrite files or connect to a cluster.
_STORED_OPTION_NAMES = [
    name for name in get_option_names("alignment", "view", "image") if name not in _FILE_OPTION_NAMES
]


class Project(Record):
    alignment: Alignment
    options: Options
    canvas: Canvas  # at full resolution, before `scale` or `width`
    input_photo_count: int = 0  # including excluded photos and those of other panoramas


def validate_project_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".pto", ".txt"):
        raise UsageError(f"Unsupported project path {path}: a project ends in .json, .pto (Hugin) or .txt (Fiji).")


def save_project(project: Project, path: Path, force: bool = True) -> list[str]:
    """Write `project` to `path` atomically and return notes on what the format cannot represent."""
    validate_project_suffix(path)
    with write_atomically(path, force=force) as temporary_path:
        if path.suffix.lower() == ".json":
            write_json_project(project, temporary_path)
            return []
        writer = write_pto if path.suffix.lower() == ".pto" else write_tile_configuration
        canvas = resize_canvas(project.canvas, scale=project.options.scale, width=project.options.width)
        notes = ["This project format has no boundary warp, so the outline is unwarped."] * bool(canvas.boundary_warp)
        return notes + writer(project.alignment, replace(canvas, boundary_warp=None), temporary_path)


def load_project(path: Path, locate_photo: Callable[[str], Path] | None = None) -> tuple[Project, list[str]]:
    """Return the project at `path` and notes on file content that a `Project` cannot represent."""
    if path.suffix.lower() == ".json":
        project = read_json_project(path)
        if not project.options.fill_model:
            return project, []
        # An untrusted project must not select a model to download or load.
        note = f"Ignored fill_model={project.options.fill_model!r} in the project. To use it, pass --fill-model."
        return replace(project, options=project.options.replace_values(fill_model=None, fill_prompt=None)), [note]
    if path.suffix.lower() != ".pto":
        raise PanoweaveError(f"{path} is not a .json or .pto project. Create one with `panoweave align`.")
    alignment, canvas, notes = read_pto(path, locate_photo)
    # A later crop or fill must start from Hugin's view; these two projections would otherwise be recentered.
    pitch = 0.0 if canvas.projection in ("stereographic", "fisheye") else None
    return Project(alignment, Options(projection=canvas.projection, pitch=pitch), canvas), notes


def write_json_project(project: Project, path: Path) -> None:
    fields = msgspec.to_builtins(create_project_record(project, path.parent), enc_hook=_to_python_scalar)
    path.write_bytes(b"{\n" + b",\n".join(_encode_field(name, value) for name, value in fields.items()) + b"\n}\n")


def read_json_project(path: Path) -> Project:
    text = read_text_file(path)
    try:
        header = msgspec.json.decode(text, type=schema.FormatHeader)
        if header.format != PROJECT_FORMAT:
            raise PanoweaveError(f"{path} is not a panoweave project.")
        if header.version > PROJECT_VERSION:
            raise PanoweaveError(
                f"{path} has format version {header.version}, from a later panoweave. Upgrade panoweave to load it."
            )
        record = msgspec.json.decode(text, type=schema.ProjectRecord)
        alignment, canvas = create_alignment(record, path.parent), schema.create_canvas(record.canvas)
    except (ValueError, IndexError, RecursionError, msgspec.MsgspecError) as error:
        raise PanoweaveError(f"{path} is damaged, or is not a panoweave project: {error}.") from None
    try:
        if unknown_options := record.options.keys() - _STORED_OPTION_NAMES:
            raise PanoweaveError(f"{min(unknown_options)!r} is not an option that a project holds.")
        return Project(alignment, Options().replace_values(**record.options), canvas, record.input_photo_count)
    except PanoweaveError as error:
        raise PanoweaveError(f"{path} is damaged: {error}") from None


def _to_python_scalar(value: np.generic) -> Any:
    return value.item()


def _encode_field(name: str, value: Any) -> bytes:
    """Encode a top-level field, with one line per photo, camera or pair so that the file diffs well."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return b'"%b": [\n  %b\n]' % (name.encode(), b",\n  ".join(map(msgspec.json.encode, value)))
    return b'"%b": %b' % (name.encode(), msgspec.json.encode(value))


def create_project_record(project: Project, directory: Path) -> schema.ProjectRecord:
    alignment = project.alignment
    distinct_lenses = dict.fromkeys(camera.lens for camera in alignment.cameras)
    lens_indices = {lens: index for index, lens in enumerate(distinct_lenses)}
    return schema.ProjectRecord(
        format=PROJECT_FORMAT,
        version=PROJECT_VERSION,
        motion=alignment.motion,
        options={name: getattr(project.options, name) for name in _STORED_OPTION_NAMES},
        canvas=schema.create_canvas_record(project.canvas),
        photos=[schema.create_photo_record(photo, directory) for photo in alignment.photos],
        input_photo_count=project.input_photo_count,
        lenses=[schema.create_lens_record(lens) for lens in distinct_lenses],
        cameras=[schema.create_camera_record(camera, lens_indices[camera.lens]) for camera in alignment.cameras],
        pair_matches=[schema.create_pair_match_record(pair, points) for pair, points in alignment.tie_points.items()],
        brackets=[list(bracket) for bracket in alignment.brackets],
        inferred_indices=list(alignment.inferred_indices),
        reference_index=alignment.reference_index,
        strategies=list(alignment.strategies),
        is_exact=alignment.is_exact,
        is_stage_scan=alignment.is_stage_scan,
        cycle_indices=list(alignment.cycle_indices),
        warnings=[schema.WarningRecord(**msgspec.structs.asdict(warning)) for warning in alignment.warnings],
    )


def create_alignment(record: schema.ProjectRecord, directory: Path) -> Alignment:
    """Return the alignment that `record` describes. Raise `ValueError` or `IndexError` if it is inconsistent."""
    photos = [schema.create_unresolved_photo(photo, directory) for photo in record.photos]
    lenses = [schema.create_lens(lens) for lens in record.lenses]
    cameras = [schema.create_camera(camera, lenses[camera.lens_index]) for camera in record.cameras]
    tie_points = {pair_match.photo_indices: schema.create_tie_points(pair_match) for pair_match in record.pair_matches}
    if [camera.lens.size for camera in cameras] != [photo.size for photo in photos]:
        raise ValueError("its cameras do not match its photos in count or size")
    if len(record.cycle_indices) not in (0, len(photos)):
        raise ValueError(f"it lists the cycles of {len(record.cycle_indices)} of its {len(photos)} photos")
    max_index = max(chain(*tie_points, *record.brackets, record.inferred_indices, [record.reference_index or 0]))
    max_index = max([max_index, *chain(*(warning.photo_indices for warning in record.warnings))])
    if max_index >= len(photos):
        raise ValueError(f"it refers to a photo that it does not list (index {max_index} of {len(photos)} photos)")
    if len(set(chain(*record.brackets))) < sum(map(len, record.brackets)):
        raise ValueError(f"a photo is listed more than once in `stacks` ({record.brackets})")
    if any(a == b for a, b in tie_points):
        raise ValueError("an entry of `links` matches a photo to itself")
    if record.input_photo_count and max(photo.input_index for photo in photos) >= record.input_photo_count:
        raise ValueError(f"a photo's position is not below `among` ({record.input_photo_count})")
    return Alignment(
        photos,
        cameras,
        record.motion,
        tie_points,
        brackets=tuple(map(tuple, record.brackets)),
        inferred_indices=tuple(record.inferred_indices),
        reference_index=record.reference_index,
        strategies=tuple(record.strategies),
        is_exact=record.is_exact,
        is_stage_scan=record.is_stage_scan,
        cycle_indices=tuple(record.cycle_indices),
        warnings=tuple(AlignmentWarning(**msgspec.structs.asdict(warning)) for warning in record.warnings),
    )
