"""Version 1 of the JSON project format, and its conversion from and to the runtime types.

The keys and their order are released. `field(name=...)` pins a key that differs from its field name, and an
`array_like` record is stored by field order. No runtime class is serialized directly.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType, field

from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import BoundaryWarp, Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.lenses.hugin import HuginLens, LensKind
from panoweave.geometry.mesh import Mesh
from panoweave.geometry.projection import ProjectionName
from panoweave.geometry.transforms import Motion
from panoweave.geometry.types import Array, Pair
from panoweave.inputs.decoders.registry import MAX_PHOTO_SIDE_LENGTH
from panoweave.inputs.masks import MaskFile, MaskPolygon, PolygonKind, PolygonMask, get_mask_paths, get_mask_polygons
from panoweave.inputs.unresolved import UnresolvedSource
from panoweave.interchange.paths import compute_relative_path
from panoweave.model.matches import TiePoints
from panoweave.model.photo import DecodeSettings, FieldPaths, LensSide, Photo, VideoFrameRef
from panoweave.model.warning import WarningKind

MAX_STORED_TIE_POINT_COUNT = 60  # per photo pair
_MAX_FOCAL_LENGTH = 1e12  # in pixels

Index: TypeAlias = Annotated[int, Meta(ge=0)]
SideLength: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_PHOTO_SIDE_LENGTH)]
OrientationCode: TypeAlias = Annotated[int, Meta(ge=1, le=8)]
BoundedFloat: TypeAlias = Annotated[float, Meta(ge=-1e12, le=1e12)]  # so that its powers do not overflow
Vector2: TypeAlias = tuple[BoundedFloat, BoundedFloat]
Vector3: TypeAlias = tuple[BoundedFloat, BoundedFloat, BoundedFloat]


class BoundaryWarpRecord(Struct):
    lower: Vector2
    upper: Vector2
    offsets: list[list[Vector2]]  # by row, in units of the focal length
    is_periodic: bool = field(name="periodic")


class CanvasRecord(Struct):
    projection: ProjectionName
    focal_length: BoundedFloat = field(name="focal")
    center: Vector2 = field(name="centre")
    size: tuple[int, int]
    view_angles: Vector3 = field(name="view", default=(0.0, 0.0, 0.0))
    boundary_warp: BoundaryWarpRecord | UnsetType = UNSET


class _LensFields(Struct, tag_field="model"):
    size: tuple[int, int]
    focal_length: float = field(name="focal")
    distortion: Vector3 = (0.0, 0.0, 0.0)
    principal_point_offset: Vector2 = field(name="shift", default=(0.0, 0.0))
    image_circle_radius: BoundedFloat | None = field(name="circle", default=None)


class DivisionLensRecord(_LensFields, tag="division"):
    pass


class HuginLensRecord(_LensFields, tag="hugin"):
    kind: LensKind = "rectilinear"
    shear: Vector2 = (0.0, 0.0)
    orientation: OrientationCode = 1


LensRecord: TypeAlias = DivisionLensRecord | HuginLensRecord


class CameraRecord(Struct, omit_defaults=True):
    lens_index: Index = field(name="lens")
    world_from_camera: tuple[Vector3, Vector3, Vector3]
    mesh_offsets: list[list[Vector2]] | None = field(name="mesh", default=None)  # by row, in photo pixels
    seam_offsets: list[list[Vector2]] | None = field(name="seam_mesh", default=None)  # added on a subdivided grid


class PairMatchRecord(Struct):
    photo_indices: tuple[Index, Index] = field(name="photos")
    tie_points: list[tuple[float, float, float, float]] = field(name="ties")  # x_a, y_a, x_b, y_b


class VideoFrameRecord(Struct, array_like=True, forbid_unknown_fields=True):
    frame_index: int
    timestamp_ms: float


class MaskPolygonRecord(Struct, array_like=True, forbid_unknown_fields=True):
    kind: PolygonKind
    vertices: tuple[Vector2, ...]


class PhotoRecord(Struct, omit_defaults=True):
    """Paths are relative to the project directory and use `/` as the separator."""

    path: str | None  # None for an array
    size: tuple[SideLength, SideLength]
    fingerprint: str  # empty for a project from another program
    input_index: Index = field(name="position", default=0)
    orientation: OrientationCode = 1
    video_frame: VideoFrameRecord | None = field(name="frame", default=None)
    channel_paths: dict[str, str] = field(name="channels", default_factory=dict)
    white_balance: tuple[float, ...] | None = None
    target_profile: bytes | None = field(name="converted_to", default=None)
    plane_indices: tuple[Index, ...] = field(name="planes", default=())
    mask_paths: tuple[str, ...] = field(name="masks", default=())
    mask_polygons: tuple[MaskPolygonRecord, ...] = field(name="outlines", default=())
    series_index: Index | None = field(name="series", default=None)
    flat_field: str | None = None
    dark_field: str | None = None
    lens_side: LensSide | None = None


class FormatHeader(Struct):
    """The keys that identify the format of a project or lens file, in every version."""

    format: str = ""
    version: int = 0


class WarningRecord(Struct):
    kind: WarningKind
    photo_indices: tuple[Index, ...] = field(name="photos")
    ray: Vector3
    message: str


class ProjectRecord(Struct, omit_defaults=True):
    format: Literal["panoweave-project"]
    version: int
    motion: Motion
    options: dict[str, Any]
    canvas: CanvasRecord
    photos: Annotated[list[PhotoRecord], Meta(min_length=1)]
    input_photo_count: Index = field(name="among")
    lenses: list[LensRecord]
    cameras: list[CameraRecord]
    pair_matches: list[PairMatchRecord] = field(name="links")
    brackets: list[Annotated[list[Index], Meta(min_length=2)]] = field(name="stacks")
    inferred_indices: list[Index] = field(name="inferred")
    reference_index: Index | None = field(name="reference")
    strategies: list[str] = field(name="recipes")
    is_exact: bool = field(name="exact", default=False)
    is_stage_scan: bool = field(name="stage_scan", default=False)
    cycle_indices: list[Index] = field(name="cycles", default_factory=list)
    warnings: list[WarningRecord] = field(default_factory=list)


def create_canvas_record(canvas: Canvas) -> CanvasRecord:
    record = CanvasRecord(canvas.projection, canvas.focal, canvas.center, canvas.size, canvas.view)
    if warp := canvas.boundary_warp:
        offsets = [[(offset.real, offset.imag) for offset in row] for row in warp.offsets]
        record.boundary_warp = BoundaryWarpRecord(warp.lower, warp.upper, offsets, warp.is_periodic)
    return record


def create_canvas(record: CanvasRecord) -> Canvas:
    if min(*record.size, record.focal_length) <= 0:
        raise ValueError(f"its canvas is empty (size={record.size}, focal={record.focal_length})")
    warp = None if record.boundary_warp is UNSET else _create_boundary_warp(record.boundary_warp)
    return Canvas(record.projection, record.focal_length, record.center, record.size, record.view_angles, warp)


def _create_boundary_warp(record: BoundaryWarpRecord) -> BoundaryWarp:
    if not np.less(record.lower, record.upper).all():
        raise ValueError(f"its boundary warp is empty (lower={record.lower}, upper={record.upper})")
    warp = BoundaryWarp(record.lower, record.upper, (), record.is_periodic)
    return warp.replace_offsets(_create_mesh_offsets(record.offsets))


def _create_mesh_offsets(rows: list[list[Vector2]]) -> Array:
    if len(rows) < 3 or len(rows[0]) < 3 or len(set(map(len, rows))) > 1:
        raise ValueError("a mesh is not a grid of at least 3 × 3 vertices")
    return np.asarray(np.array(rows) @ (1, 1j))


def create_lens_record(lens: Lens) -> LensRecord:
    values = lens.size, lens.focal, lens.distortion, lens.principal_point_offset, lens.circle_radius
    if isinstance(lens, HuginLens):
        return HuginLensRecord(*values, lens.kind, lens.shear, lens.orientation)
    return DivisionLensRecord(*values)


def create_lens(record: LensRecord) -> Lens:
    focal_length, circle_radius = record.focal_length, record.image_circle_radius
    values = record.size, focal_length, record.distortion, record.principal_point_offset, circle_radius
    lens = (
        HuginLens(*values, record.kind, record.shear, record.orientation)
        if isinstance(record, HuginLensRecord)
        else Lens(*values)
    )
    if not (0 < focal_length < _MAX_FOCAL_LENGTH and lens.radius >= 1):
        raise ValueError(f"a lens has an impossible focal length ({focal_length}) or circle ({circle_radius})")
    return lens


def create_camera_record(camera: Camera, lens_index: int) -> CameraRecord:
    grids = (camera.mesh.offsets, camera.mesh.seam_offsets) if camera.mesh else ()
    rows = (np.stack([offsets.real, offsets.imag], -1).tolist() for offsets in grids if offsets is not None)
    return CameraRecord(lens_index, camera.world_from_camera.tolist(), *rows)


def create_camera(record: CameraRecord, lens: Lens) -> Camera:
    world_from_camera, rows = np.array(record.world_from_camera), record.mesh_offsets
    if np.linalg.matrix_rank(world_from_camera) < 3:
        raise ValueError("a camera's world_from_camera is singular")
    if rows is None:
        return Camera(lens, world_from_camera)
    seam_offsets = None if record.seam_offsets is None else _create_mesh_offsets(record.seam_offsets)
    return Camera(lens, world_from_camera, Mesh(lens.size, _create_mesh_offsets(rows), seam_offsets))


def create_pair_match_record(pair: Pair, tie_points: TiePoints) -> PairMatchRecord:
    rows = np.hstack([tie_points.points_a, tie_points.points_b])[:MAX_STORED_TIE_POINT_COUNT]
    return PairMatchRecord(pair, rows.astype(float).round(3).tolist())


def create_tie_points(record: PairMatchRecord) -> TiePoints:
    return TiePoints(*np.hsplit(np.reshape(record.tie_points, (-1, 4)), 2))


def create_photo_record(photo: Photo, project_directory: Path) -> PhotoRecord:
    settings, frame = photo.decode_settings, photo.decode_settings.video_frame
    fields = settings.field_paths
    return PhotoRecord(
        path=compute_relative_path(photo.path, project_directory) if photo.path else None,
        size=photo.size,
        fingerprint=photo.fingerprint,
        input_index=photo.input_index,
        orientation=photo.orientation,
        video_frame=VideoFrameRecord(frame.frame_index, frame.timestamp_ms) if frame else None,
        channel_paths={name: compute_relative_path(path, project_directory) for name, path in settings.channel_paths},
        white_balance=settings.white_balance,
        target_profile=settings.target_profile,
        plane_indices=settings.plane_indices,
        mask_paths=tuple(compute_relative_path(path, project_directory) for path in get_mask_paths(photo)),
        mask_polygons=tuple(MaskPolygonRecord(polygon.kind, polygon.vertices) for polygon in get_mask_polygons(photo)),
        lens_side=settings.lens_side,
        series_index=settings.series_index,
        flat_field=compute_relative_path(fields.flat, project_directory) if fields.flat else None,
        dark_field=compute_relative_path(fields.dark, project_directory) if fields.dark else None,
    )


def create_unresolved_photo(record: PhotoRecord, project_directory: Path) -> Photo:
    """Create a photo from `record` without file access. It has no pixels until `resolve_photos` is called."""
    frame = record.video_frame
    settings = DecodeSettings(
        video_frame=VideoFrameRef(frame.frame_index, frame.timestamp_ms) if frame else None,
        channel_paths=tuple((name, project_directory / path) for name, path in record.channel_paths.items()),
        white_balance=record.white_balance,
        target_profile=record.target_profile,
        plane_indices=record.plane_indices,
        lens_side=record.lens_side,
        series_index=record.series_index,
        field_paths=FieldPaths(
            *(project_directory / name if name else None for name in (record.flat_field, record.dark_field))
        ),
    )
    file_masks = tuple(MaskFile(project_directory / path) for path in record.mask_paths)
    polygons = tuple(MaskPolygon(polygon.kind, polygon.vertices) for polygon in record.mask_polygons)
    return Photo(
        UnresolvedSource(record.path or f"array {record.input_index}"),
        None if record.path is None else project_directory / record.path,
        record.size,
        record.fingerprint,
        masks=(*file_masks, PolygonMask(record.size, polygons)) if polygons else file_masks,
        input_index=record.input_index,
        orientation=record.orientation,
        decode_settings=settings,
    )
