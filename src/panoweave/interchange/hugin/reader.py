"""Reader that converts a Hugin project to an alignment and a canvas."""

import os
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from pathlib import Path, PureWindowsPath

import numpy as np
from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.hugin import IDEAL_PROJECTIONS, HuginLens, compute_focal_length
from panoweave.geometry.orientation import Orientation
from panoweave.geometry.rotation import build_rotation
from panoweave.geometry.transforms import Motion
from panoweave.geometry.types import Pair, Points
from panoweave.inputs.color import select_target_profile
from panoweave.inputs.decoders.header import ImageHeader
from panoweave.inputs.decoders.registry import read_header, validate_photo_size
from panoweave.inputs.discovery import MAX_PHOTO_COUNT
from panoweave.inputs.masks import MaskPolygon, PolygonMask
from panoweave.inputs.unresolved import UnresolvedSource
from panoweave.interchange.hugin.camera_fit import HuginCamera
from panoweave.interchange.hugin.syntax import (
    CIRCULAR_CROP_CODES,
    ISO_100_STOPS,
    LENS_KIND_BY_CODE,
    PtoLine,
    parse_canvas,
    parse_crop,
    parse_lines,
)
from panoweave.interchange.paths import find_equivalent_path
from panoweave.model.alignment import Alignment
from panoweave.model.matches import TiePoints
from panoweave.model.photo import CaptureMetadata, DecodeSettings, Photo
from panoweave.runtime.files import read_text_file

_DEFAULT_FOV_DEGREES = 51.0  # Hugin's default for an image line without v
_PHOTOMETRIC_DEFAULTS = {"Er": 1, "Eb": 1, "Vb": 0, "Vc": 0, "Vd": 0, "Ra": 0, "Rb": 0, "Rc": 0, "Rd": 0, "Re": 0}
_MAX_PATH_LENGTH = 1024
_TRANSLATION_FIELDS = ("TrX", "TrY", "TrZ")


def read_pto(path: Path, locate_photo: Callable[[str], Path] | None = None) -> tuple[Alignment, Canvas, list[str]]:
    """Return the alignment, the canvas and notes on unsupported features.

    Photos have unresolved sources. Their files need to exist only if the project omits their sizes.
    `locate_photo`, if given, maps each file name in the project to the path that is read.
    """
    lines = parse_lines(read_text_file(path), path)
    panorama_lines, image_lines, point_lines, mask_lines = (
        [line for line in lines if line.kind == kind] for kind in "pick"
    )
    enabled_lines = {image_index: line for image_index, line in enumerate(image_lines) if not line.is_disabled}
    if not panorama_lines or not enabled_lines:
        missing = "enabled image line (i)" if panorama_lines else "panorama line (p)"
        raise PanoweaveError(f"{path} is not a complete Hugin project: it has no {missing}.")
    if len(enabled_lines) > MAX_PHOTO_COUNT:
        raise PanoweaveError(f"{path} has more than {MAX_PHOTO_COUNT:,} photos.")
    for line in point_lines + mask_lines:
        if any(not 0 <= line.get_int(name) < len(image_lines) for name in ("nN" if line.kind == "c" else "i")):
            raise line.make_error(f"it refers to an image that is not among the project's {len(image_lines)} images")
    notes = _list_import_notes(image_lines, point_lines)
    canvas = parse_canvas(panorama_lines[-1], notes)
    photo_paths = {
        image_index: locate_photo(line.fields.get("n", "")) if locate_photo else _resolve_photo_path(line, path.parent)
        for image_index, line in enabled_lines.items()
    }
    headers = {photo_path: read_header(photo_path) for photo_path in filter(os.path.isfile, photo_paths.values())}
    photos = {
        image_index: replace(
            _parse_photo(enabled_lines[image_index], photo_path, headers.get(photo_path)), input_index=input_index
        )
        for input_index, (image_index, photo_path) in enumerate(photo_paths.items())
    }
    target_profile = select_target_profile([photo for photo in photos.values() if photo.path in headers])
    for image_index, photo in photos.items():
        if photo.path in headers and photo.icc_profile != target_profile:
            photos[image_index] = replace(photo, decode_settings=DecodeSettings(target_profile=target_profile or b""))
    cameras = {image_index: _parse_camera(line, photos[image_index]) for image_index, line in enabled_lines.items()}
    stack_ids = _find_stack_ids(image_lines)
    polygons = _parse_masks(mask_lines, image_lines, stack_ids, photos, cameras)
    masked_photos = [
        replace(photo, masks=(PolygonMask(photo.size, tuple(polygons[index])),)) if polygons[index] else photo
        for index, photo in photos.items()
    ]
    has_translation = any(line.get_float(name, 0) for line in enabled_lines.values() for name in _TRANSLATION_FIELDS)
    brackets = _find_brackets(photos, stack_ids)
    motion: Motion = "homography" if has_translation else "rotation"
    return (
        Alignment(masked_photos, list(cameras.values()), motion, _parse_tie_points(point_lines, photos), brackets),
        canvas,
        notes,
    )


def _resolve_photo_path(line: PtoLine, directory: Path) -> Path:
    name = line.fields.get("n")
    if not name or "\0" in name or len(name) > _MAX_PATH_LENGTH:
        raise line.make_error("the image has no file name n")
    windows_path = PureWindowsPath(name)
    # A project from another machine may contain backslashes or a directory that does not exist here.
    candidates = [directory / name, directory / windows_path.as_posix(), directory / windows_path.name]
    return next(filter(os.path.isfile, chain(candidates, map(find_equivalent_path, candidates))), candidates[0])


def _parse_photo(line: PtoLine, path: Path, header: ImageHeader | None) -> Photo:
    size, orientation = (line.get_int("w", 0), line.get_int("h", 0)), 1
    if header:
        orientation = header.orientation
        size = Orientation.from_exif(orientation).transform_size(size) if any(size) else header.source.size
    elif not any(size):
        raise line.make_error(f"it specifies no size (w, h), and {path} does not exist")
    validate_photo_size(f"{line.location}, {path.name}", size)
    exif_stops = header.capture.exposure_stops if header else None
    capture = CaptureMetadata(
        exposure_stops=ISO_100_STOPS - line.get_float("Eev") if "Eev" in line.fields else exif_stops
    )
    photo = Photo(UnresolvedSource(str(path)), path, size, "", capture, orientation=orientation)
    return replace(photo, icc_profile=header.icc_profile, is_gray=header.source.is_gray) if header else photo


def _parse_camera(line: PtoLine, photo: Photo) -> Camera:
    def get_floats(*names: str) -> list[float]:
        return [line.get_float(name, 0) for name in names]

    lens_code, fov_degrees = line.get_int("f", 0), line.get_float("v", _DEFAULT_FOV_DEGREES)
    if lens_code not in LENS_KIND_BY_CODE:
        raise line.make_error(f"f{lens_code} is not a Hugin lens type")
    (a, b, c, d, e, g, t), lens_kind = get_floats(*"abcdegt"), LENS_KIND_BY_CODE[lens_code]
    width, height = Orientation.from_exif(photo.orientation).transform_size(photo.size)
    focal = compute_focal_length(IDEAL_PROJECTIONS[lens_kind], width, fov_degrees) if 1e-6 < fov_degrees <= 360 else 0
    if not focal > 1e-3:
        raise line.make_error(f"the field of view v{fov_degrees:g} is invalid for a {lens_kind} lens")
    if a + b + c >= 1 or abs(g * t) >= width * height:
        raise line.make_error("its distortion (a, b, c) or shear (g, t) inverts the image")
    lens = HuginLens(photo.size, focal, (a, b, c), (d, e), None, lens_kind, (g, t), photo.orientation)
    if lens_code in CIRCULAR_CROP_CODES and parse_crop(line).area:
        lens = replace(
            lens, circle_radius=float(np.hypot(*(_parse_crop_polygon(line, photo) - lens.principal_point).T).max())
        )
    x, y, z = get_floats(*_TRANSLATION_FIELDS)
    normal_x, normal_y, normal_z = build_rotation(*get_floats("Tpy", "Tpp"))[:, 2].tolist()
    if abs(x * normal_x + y * normal_y - z * normal_z - 1) < 1e-9:
        raise line.make_error("its camera position (TrX, TrY, TrZ) lies in the scene plane")
    return HuginCamera(lens, build_rotation(*get_floats(*"ypr")), (x, y, -z), (normal_x, normal_y, normal_z)).camera


def _to_upright_points(points: Points, photo: Photo) -> Points:
    return Orientation.from_exif(photo.orientation).to_upright(points, photo.size)


def _parse_crop_polygon(line: PtoLine, photo: Photo) -> Points:
    left, top, right, bottom = parse_crop(line)
    if line.get_int("f", 0) not in CIRCULAR_CROP_CODES:
        return _to_upright_points(np.array([[left, top], [right, top], [right, bottom], [left, bottom]]) - 0.5, photo)
    center = _to_upright_points(np.array([left + right - 1, top + bottom - 1]) / 2, photo)
    return np.array(MaskPolygon.from_circle("crop", center, min(right - left, bottom - top) / 2).vertices)


def _parse_masks(
    mask_lines: list[PtoLine],
    image_lines: list[PtoLine],
    stack_ids: list[int],
    photos: dict[int, Photo],
    cameras: dict[int, Camera],
) -> dict[int, list[MaskPolygon]]:
    """Return the crop and mask polygons of each photo, by image index.

    Mask types: 0 and 1 exclude and include in one image, 2 and 3 in its stack, 4 excludes for its lens.
    """
    polygons: dict[int, list[MaskPolygon]] = {index: [] for index in photos}
    for index, photo in photos.items():
        if parse_crop(image_lines[index]).area:
            polygons[index].append(MaskPolygon.from_array("crop", _parse_crop_polygon(image_lines[index], photo)))
    lens_ids = [tuple(map(line.fields.get, "whv")) for line in image_lines]
    for mask_line in mask_lines:
        owner_index, mask_type = mask_line.get_int("i"), mask_line.get_int("t", 0)
        coordinates = mask_line.get_floats("p")
        if len(coordinates) % 2:
            raise mask_line.make_error(f"the mask polygon p has an odd coordinate count ({len(coordinates)})")
        stored_vertices, is_stack_mask = np.reshape(coordinates, (-1, 2)), mask_type in (2, 3)
        group_ids = stack_ids if is_stack_mask else lens_ids if mask_type == 4 else range(len(image_lines))
        for index in (index for index in photos if group_ids[index] == group_ids[owner_index]):
            vertices = _to_upright_points(stored_vertices, photos[index])
            if is_stack_mask and index != owner_index and owner_index in photos:  # a hand-held stack has several poses
                rays = cameras[owner_index].unproject_points(_to_upright_points(stored_vertices, photos[owner_index]))
                transferred_vertices = cameras[index].project_rays(rays)
                vertices = np.where(np.isfinite(transferred_vertices), transferred_vertices, vertices)
            polygons[index].append(MaskPolygon.from_array("keep" if mask_type in (1, 3) else "drop", vertices))
    return polygons


def _parse_tie_points(lines: list[PtoLine], photos: dict[int, Photo]) -> dict[Pair, TiePoints]:
    rows_by_pair: dict[Pair, list[list[float]]] = defaultdict(list)
    for line in lines:
        a, b = line.get_int("n"), line.get_int("N")
        if a != b and a in photos and b in photos and line.get_int("t", 0) == 0:
            rows_by_pair[min(a, b), max(a, b)].append([line.get_float(name) for name in ("xyXY" if a < b else "XYxy")])
    return {
        (photos[a].input_index, photos[b].input_index): TiePoints(
            _to_upright_points(np.array(rows)[:, :2], photos[a]), _to_upright_points(np.array(rows)[:, 2:], photos[b])
        )
        for (a, b), rows in sorted(rows_by_pair.items())
    }


def _find_stack_ids(image_lines: list[PtoLine]) -> list[int]:
    """Return the first image of the stack of each image. A stack has linked j fields or, without those, one pose.

    Equal j values mean nothing: Hugin writes j0 for every image that is not linked.
    """
    linked_indices = {line.links["j"] for line in image_lines if "j" in line.links}
    first_index_by_pose: dict[tuple[float, ...], int] = {}
    return [
        line.links.get("j", index)
        if "j" in line.links or index in linked_indices
        else first_index_by_pose.setdefault(_get_pose_key(line), index)
        for index, line in enumerate(image_lines)
    ]


def _find_brackets(photos: dict[int, Photo], stack_ids: list[int]) -> tuple[tuple[int, ...], ...]:
    """Return the input indices of each stack whose photos differ in exposure, darkest first."""
    stacks: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for image_index, photo in photos.items():
        stacks[stack_ids[image_index]].append((photo.capture.exposure_stops or ISO_100_STOPS, photo.input_index))
    brackets = [sorted(stack) for stack in stacks.values() if max(stack)[0] - min(stack)[0] > 0.5]
    return tuple(sorted(tuple(input_index for _, input_index in bracket) for bracket in brackets))


def _get_pose_key(line: PtoLine) -> tuple[float, ...]:
    return tuple(line.get_float(name, 0) for name in (*"yprde", *_TRANSLATION_FIELDS))


def _list_import_notes(image_lines: list[PtoLine], point_lines: list[PtoLine]) -> list[str]:
    notes = []
    if disabled_names := [line.fields.get("n", "?") for line in image_lines if line.is_disabled]:
        notes.append(f"Excluded the photos that are disabled in Hugin: {', '.join(disabled_names)}.")
    if len(image_lines) > 1 and len(set(map(_get_pose_key, image_lines))) == 1:
        notes.append("All photos have the same pose. Optimize the project in Hugin, or run `panoweave stitch`.")
    has_photometric_values = any(
        line.get_float(name, default) != default
        for line in image_lines
        for name, default in _PHOTOMETRIC_DEFAULTS.items()
    )
    if has_photometric_values or len({line.get_float("Eev", 0) for line in image_lines}) > 1:
        notes.append("Hugin's exposure, white balance, vignetting and response curve are ignored and estimated again.")
    if any(line.fields.get("Vf") for line in image_lines):
        notes.append("Hugin's flat-field images are ignored.")
    if line_point_count := sum(line.get_int("t", 0) != 0 for line in point_lines):
        notes.append(f"{line_point_count} line control points are ignored; the poses from Hugin are kept.")
    return notes
