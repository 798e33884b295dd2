"""Writer that converts an alignment and its canvas to a Hugin project."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.hugin import IDEAL_PROJECTIONS, HuginLens, compute_horizontal_fov
from panoweave.geometry.orientation import Orientation
from panoweave.geometry.rotation import decompose_rotation, fit_rotation
from panoweave.geometry.types import Points
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.inputs.masks import MaskPolygon, PolygonMask, get_mask_polygons
from panoweave.interchange.hugin.camera_fit import HuginCamera, fit_hugin_lens, fit_planar_camera
from panoweave.interchange.hugin.exposure import compute_exposure_values
from panoweave.interchange.hugin.syntax import (
    CIRCULAR_CROP_CODES,
    CIRCULAR_FISHEYE_CODE,
    LENS_KIND_BY_CODE,
    PtoValue,
    build_canvas_fields,
    format_line,
    parse_canvas,
    parse_lines,
)
from panoweave.interchange.paths import compute_relative_path
from panoweave.model.alignment import Alignment
from panoweave.model.photo import Photo, abbreviate_names

_HUGIN_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".tif", ".tiff", ".png", ".bmp", ".pgm", ".ppm"}
_CIRCULAR_CROP_KINDS = {LENS_KIND_BY_CODE[code] for code in CIRCULAR_CROP_CODES}
_MAX_CONTROL_POINTS_PER_PAIR = 25
_MAX_UNREPORTED_ERROR_PIXELS = 0.5


def write_pto(alignment: Alignment, canvas: Canvas, path: Path) -> list[str]:
    """Write a .pto file to `path` and return notes on what it cannot represent."""
    for photo in alignment.photos:
        if photo.decode_settings.lens_side or photo.decode_settings.series_index:
            raise PanoweaveError(f"A Hugin project cannot refer to {photo.name}, a part of a file. Save a .json file.")
    if canvas.projection == "transverse":
        notes = write_pto(alignment, replace(canvas, projection="transverse-mercator"), path)
        return ["Hugin has no transverse cylindrical projection; the .pto specifies transverse Mercator.", *notes]
    can_recenter = alignment.is_planar and canvas.projection == "rectilinear"
    exposure_values = compute_exposure_values(alignment)
    mean_exposure_value = float(np.mean(exposure_values))
    panorama_line = format_line(
        "p", **build_canvas_fields(canvas, can_recenter), E=mean_exposure_value, R=0, n='"TIFF_m c:LZW r:CROP"'
    )
    hugin_canvas = parse_canvas(parse_lines(panorama_line, path)[0], [])
    fits = [
        _fit_hugin_camera(replace(camera, mesh=None), photo, canvas, hugin_canvas, alignment.is_planar)
        for photo, camera in zip(alignment.photos, alignment.cameras, strict=True)
    ]
    lenses = [fit.lens for fit, _ in fits]
    lines = ["# hugin project file", f"# written by {SOFTWARE_NAME}", "#hugin_ptoversion 2", panorama_line, "m i0", ""]
    lines += [*_format_image_lines(alignment, [fit for fit, _ in fits], exposure_values, path.parent), ""]
    lines += [*(f"v y{index} p{index} r{index}" for index in range(1, len(fits)) if not alignment.is_planar), "v", ""]
    lines += [*_format_mask_lines(alignment.photos, lenses), *_format_control_point_lines(alignment, lenses), ""]
    path.write_text("\n".join(lines), "utf-8", "surrogateescape", newline="\n")
    return list(_list_export_notes(alignment, lenses, max(error for _, error in fits)))


def _fit_hugin_camera(
    camera: Camera, photo: Photo, canvas: Canvas, hugin_canvas: Canvas, is_planar: bool
) -> tuple[HuginCamera, float]:
    """Fit a Hugin camera that projects onto `hugin_canvas` as `camera` does onto `canvas`.

    Return it with its maximum error, in canvas pixels.
    """
    is_mirrored = Orientation.from_exif(photo.orientation).is_mirrored
    lens = fit_hugin_lens(camera.lens, 1 if is_mirrored else photo.orientation)
    points = camera.lens.sample_grid(11).reshape(-1, 2)
    projected = canvas.project_rays(camera.unproject_points(points))
    inside_mask = ((projected > -1) & (projected < canvas.size)).all(1)
    finite_mask = np.isfinite(projected).all(1)
    # The canvases differ by a rotation and by a subpixel offset, which each photo's pose absorbs.
    rotation = canvas.world_from_view.T
    if inside_mask.sum() > 3 and not is_planar:
        rays = camera.unproject_points(points[inside_mask])
        rotation = fit_rotation(rays, hugin_canvas.unproject_pixels(*projected[inside_mask].T))
    if is_planar and finite_mask.sum() > 30:
        rays = hugin_canvas.unproject_pixels(*projected[finite_mask].T)
        hugin_camera = fit_planar_camera(lens, points[finite_mask], rays[:, :2] / rays[:, 2:])
    else:
        world_from_camera = fit_rotation(lens.unproject_points(points), camera.unproject_points(points))
        hugin_camera = HuginCamera(lens, rotation @ world_from_camera)
    hugin_rays = hugin_camera.camera.unproject_points(points[inside_mask])
    errors = np.abs(hugin_canvas.project_rays(hugin_rays) - projected[inside_mask])
    errors[:, 0] = np.minimum(errors[:, 0], np.abs(errors[:, 0] - canvas.size[0]))  # modulo the 360° wrap
    return hugin_camera, float(np.nan_to_num(np.hypot(*errors.T)).max(initial=0))


def _format_image_lines(
    alignment: Alignment, hugin_cameras: Sequence[HuginCamera], exposure_values: Sequence[float], directory: Path
) -> Iterator[str]:
    first_index_by_lens: dict[HuginLens, int] = {}
    bracket_ids = {index: min(bracket) for bracket in alignment.brackets for index in bracket}
    for index, (photo, hugin_camera) in enumerate(zip(alignment.photos, hugin_cameras, strict=True)):
        lens, (x, y, z) = hugin_camera.lens, hugin_camera.position
        yaw, pitch, roll = decompose_rotation(hugin_camera.rotation)
        width, height = lens.stored_size
        fov_degrees = compute_horizontal_fov(IDEAL_PROJECTIONS[lens.kind], width, lens.focal)
        lens_fields: dict[str, PtoValue] = {"v": fov_degrees}
        lens_fields |= zip("abcdegt", (*lens.distortion, *lens.principal_point_offset, *lens.shear), strict=True)
        if (first_index := first_index_by_lens.setdefault(lens, index)) != index:
            lens_fields = dict.fromkeys(lens_fields, f"={first_index}")
        code = max(code for code, kind in LENS_KIND_BY_CODE.items() if kind == lens.kind)
        code = CIRCULAR_FISHEYE_CODE if lens.circle_radius and lens.kind == "fisheye" else code
        if lens.circle_radius and code in CIRCULAR_CROP_CODES:
            center = _to_stored_points(lens.principal_point, lens) + 0.5
            crop_bounds = np.rint(center[:, None] + (-lens.circle_radius, lens.circle_radius)).astype(int)
            lens_fields["S"] = ",".join(map(str, crop_bounds.ravel()))
        name = compute_relative_path(photo.path, directory) if photo.path else photo.name
        if set(name) & set('"\r\n'):
            raise PanoweaveError(f"A Hugin project cannot refer to {name!r}. Rename it without quotes or line breaks.")
        pose_fields = {"y": yaw, "p": pitch, "r": roll, "TrX": x, "TrY": y, "TrZ": -z}
        stack_id = bracket_ids.get(index, index)
        stack_fields: dict[str, PtoValue] = {
            "Eev": exposure_values[index],
            "j": index if stack_id == index else f"={stack_id}",
        }
        yield format_line("i", w=width, h=height, f=code, **lens_fields, **pose_fields, **stack_fields, n=f'"{name}"')


def _to_stored_points(points: Points, lens: HuginLens) -> Points:
    return Orientation.from_exif(lens.orientation).to_stored(points, lens.size)


def _format_mask_lines(photos: Sequence[Photo], lenses: Sequence[HuginLens]) -> Iterator[str]:
    for index, photo in enumerate(photos):
        polygons, lens = get_mask_polygons(photo), lenses[index]
        has_crop = lens.kind in _CIRCULAR_CROP_KINDS or any(polygon.kind == "crop" for polygon in polygons)
        if lens.circle_radius and not has_crop:  # Hugin's crop of this lens type is a rectangle
            polygons += (MaskPolygon.from_circle("crop", lens.principal_point, lens.circle_radius),)
        for kind, vertices in polygons:
            if kind == "crop":  # exclude the frame, with the crop as a hole
                frame = (np.array([(0, 0), (0, 1), (1, 1), (1, 0), (0, 0)]) * np.add(photo.size, 3) - 2).tolist()
                vertices = (*vertices, vertices[0], *frame)
            stored_vertices = _to_stored_points(np.reshape(vertices, (-1, 2)), lenses[index])
            coordinates = " ".join(f"{value:.1f}" for value in stored_vertices.ravel())
            yield format_line("k", i=index, t=int(kind == "keep"), p=f'"{coordinates}"')


def _format_control_point_lines(alignment: Alignment, lenses: Sequence[HuginLens]) -> Iterator[str]:
    for (a, b), tie_points in alignment.tie_points.items():
        subset = tie_points[:_MAX_CONTROL_POINTS_PER_PAIR]
        rows = np.hstack([_to_stored_points(subset.points_a, lenses[a]), _to_stored_points(subset.points_b, lenses[b])])
        for row in rows.round(3).tolist():
            yield format_line("c", n=a, N=b, **dict(zip("xyXY", row, strict=True)), t=0)


def _list_export_notes(alignment: Alignment, lenses: Sequence[HuginLens], max_error: float) -> Iterator[str]:
    photos = alignment.photos
    if any(camera.mesh for camera in alignment.cameras):
        yield "Hugin has no local warps, so the correction for parallax is not in the .pto."
    if max_error > _MAX_UNREPORTED_ERROR_PIXELS:
        yield f"Hugin's camera model approximates these cameras; the maximum error in the .pto is {max_error:.1f} px."
    if any(not isinstance(mask, PolygonMask) for photo in photos for mask in photo.masks):
        yield "Hugin's masks are polygons, so mask images are not in the .pto."
    if any(photo.planes or photo.decode_settings.channel_paths for photo in photos):
        yield "Hugin has no planes or channels; it reads only the first of each photo."
    if any(photo.decode_settings.target_profile is not None for photo in photos):
        yield "Hugin does not convert between the photos' color profiles."
    if mirrored_names := [
        photo.name for photo, lens in zip(photos, lenses, strict=True) if lens.orientation != photo.orientation
    ]:
        yield f"Hugin ignores EXIF mirroring. Save these photos upright: {abbreviate_names(mirrored_names)}."
    if unsupported_names := [
        photo.name for photo in photos if not photo.path or photo.path.suffix.lower() not in _HUGIN_IMAGE_SUFFIXES
    ]:
        yield f"Hugin cannot open {abbreviate_names(unsupported_names)}. Convert them to TIFF and update the .pto."
