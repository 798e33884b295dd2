"""Georeferencing of a planar mosaic: a similarity from its plane to UTM coordinates, fitted to GPS positions."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import utm
from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array
from panoweave.inputs.decoders.header import parse_gps_position
from panoweave.model.alignment import Alignment
from panoweave.model.photo import Photo
from panoweave.output.metadata.source_tags import read_source_tags
from panoweave.output.writers.tiff_container import TiffFields
from panoweave.record import Record

logger = logging.getLogger(__name__)

MIN_POSITION_COUNT = 3  # two positions fit any similarity exactly, so they cannot be checked
MAX_RELATIVE_RESIDUAL = 0.5  # of the positions' spread; above it, they do not determine north
_OUTLIER_FACTOR, _MAX_HYPOTHESIS_COUNT = 4.0, 200  # the factor applies to the median residual
_FOCAL_LENGTHS_IN_DIAGONALS = np.arange(0.4, 1.21, 0.05).tolist()  # tried for photos that record none
_MAX_RIVAL_COST_RATIO = 0.6
_EPSG_UTM_NORTH, _EPSG_UTM_SOUTH = 32600, 32700
_TAG_PIXEL_SCALE, _TAG_TIE_POINT, _TAG_GEO_KEYS = 33550, 33922, 34735


class Georeference(Record):
    """The position of a north-up image in a UTM zone. Lengths are in meters."""

    epsg: int
    origin: tuple[float, float]  # easting and northing of the top-left corner of the top-left pixel
    pixel_size: float
    residual: float  # RMS distance between the fitted and the recorded positions, without outliers
    inlier_count: int
    outlier_count: int

    def to_geotiff_fields(self) -> TiffFields:
        # Version 1.1.0 with three keys: a projected model, pixels that are areas, and the coordinate system.
        keys = [1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, self.epsg]
        return {
            _TAG_PIXEL_SCALE: np.array([self.pixel_size, self.pixel_size, 0.0]),
            _TAG_TIE_POINT: np.array([0, 0, 0, *self.origin, 0.0]),
            _TAG_GEO_KEYS: np.array(keys, np.uint16),
        }


class _SimilarityFit(NamedTuple):
    """`easting - 1j * northing = factor * (x + 1j * y) + offset`, for a point (x, y) of the world plane."""

    residual: float
    factor: complex
    offset: complex
    inlier_mask: Array
    errors: Array  # of every position, in meters


def read_position(photo: Photo) -> tuple[float, float] | None:
    """Return the latitude and longitude of `photo` in degrees; None if they are missing or outside UTM's range."""
    position = parse_gps_position(read_source_tags(photo.path).gps)
    return position if position and -80 <= position[0] <= 84 else None


def check_position_count(position_count: int, photo_count: int) -> None:
    if position_count < MIN_POSITION_COUNT:
        raise PanoweaveError(
            f"--georeference requires {MIN_POSITION_COUNT} photos with distinct GPS positions, but the {photo_count} "
            f"photos have {position_count}. UTM covers the latitudes from 80° S to 84° N."
        )


def rotate_north_up(alignment: Alignment) -> Alignment:
    """Return `alignment` in a world frame whose x axis points east and whose y axis points south."""
    factor = _fit_alignment(alignment)[1].factor
    cosine, sine = factor.real / abs(factor), factor.imag / abs(factor)
    rotation = np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])
    return replace(alignment, cameras=[camera.transform_pose(rotation) for camera in alignment.cameras])


def compute_georeference(alignment: Alignment, canvas: Canvas) -> Georeference:
    """Return the position of `canvas`, a view of a result of `rotate_north_up`."""
    epsg, fit = _fit_alignment(alignment)
    if canvas.projection != "rectilinear" or any(canvas.view) or abs(np.angle(fit.factor)) > 1e-5:
        raise PanoweaveError("The mosaic is not north-up for these GPS positions. Stitch it again with --georeference.")
    origin = fit.factor * (complex(-0.5, -0.5) - complex(*canvas.center)) / canvas.focal + fit.offset
    inlier_count, outlier_count = int(fit.inlier_mask.sum()), int((~fit.inlier_mask).sum())
    pixel_size = abs(fit.factor) / canvas.focal
    return Georeference(epsg, (origin.real, -origin.imag), pixel_size, fit.residual, inlier_count, outlier_count)


def _fit_alignment(alignment: Alignment) -> tuple[int, _SimilarityFit]:
    """Return the EPSG code of the local UTM zone and the similarity to it."""
    order = sorted(range(len(alignment.photos)), key=lambda index: alignment.photos[index].sort_key)
    positions = {index: position for index in order if (position := read_position(alignment.photos[index]))}
    check_position_count(len(set(positions.values())), len(order))
    latitudes, longitudes = np.array(list(positions.values())).T
    central_index = np.argsort(longitudes, kind="stable")[len(longitudes) // 2]
    zone = utm.latlon_to_zone_number(0.0, longitudes[central_index])  # EPSG zones have no exceptions for Norway
    is_northern = bool(np.median(latitudes) >= 0)
    eastings, northings = utm.from_latlon(latitudes, longitudes, zone, force_northern=is_northern)[:2]
    targets = eastings - 1j * northings
    fits = [
        _fit_similarity(points, targets)
        for points in _list_ground_points([(alignment.photos[index], alignment.cameras[index]) for index in positions])
        if np.isfinite(points).all()
    ]
    fit = _select_fit(fits)
    spread = float(np.std(targets[fit.inlier_mask]))
    logger.debug("zone=%d residuals=%s spread=%.2f", zone, [fit.residual for fit in fits], spread)
    if not fit.residual < MAX_RELATIVE_RESIDUAL * spread:
        raise PanoweaveError(
            f"Cannot georeference the mosaic: its GPS positions have a spread of {spread:.1f} m, and differ from the "
            f"photos' layout by {fit.residual:.1f} m. Cover a larger area, or omit --georeference."
        )
    return (_EPSG_UTM_NORTH if is_northern else _EPSG_UTM_SOUTH) + zone, fit


def _list_ground_points(views: Sequence[tuple[Photo, Camera]]) -> list[Array]:
    """Return the candidates for the points of the world plane below the cameras, as x + 1j * y, by descending prior.

    A tilted camera's nadir depends on its focal length, which planar cameras do not estimate. The photo center needs
    neither that nor the tilt, so it is the better estimate unless the recorded focal length is known.
    """
    centers = np.array([_locate_nadir(camera, 0.0) for _, camera in views])
    if all(photo.capture.focal_length for photo, _ in views):
        return [np.array([_locate_nadir(camera, photo.capture.focal_length or 0) for photo, camera in views]), centers]
    return [centers] + [
        np.array([_locate_nadir(camera, focal * math.hypot(*photo.size)) for photo, camera in views])
        for focal in _FOCAL_LENGTHS_IN_DIAGONALS
    ]


def _locate_nadir(camera: Camera, focal: float) -> complex:
    """Return the point of the world plane below `camera`, if its true focal length is `focal` pixels."""
    x, y, z = np.cross(camera.camera_from_world[:, 0], camera.camera_from_world[:, 1])
    ratio = (focal / camera.lens.focal) ** 2
    ray = camera.world_from_camera @ (ratio * x, ratio * y, z)
    return complex(*ray[:2] / ray[2])


def _select_fit(fits: Sequence[_SimilarityFit]) -> _SimilarityFit:
    """Return the first of `fits` unless another is clearly better. A rejected position counts as a large error."""
    max_error = _OUTLIER_FACTOR * np.fmin.reduce([fit.residual for fit in fits])
    costs = np.array([np.mean(np.fmin(fit.errors, max_error) ** 2) for fit in fits])
    return fits[int(costs.argmin()) if costs.min() < _MAX_RIVAL_COST_RATIO * costs[0] else 0]


def _fit_similarity(points: Array, targets: Array) -> _SimilarityFit:
    """Fit by least median of squares on pairs of points, then by least squares on the inliers."""
    first, second = np.random.default_rng(0).integers(len(points), size=(2, _MAX_HYPOTHESIS_COUNT))
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = (targets[first] - targets[second]) / (points[first] - points[second])
        distances = np.abs(factors[:, None] * (points - points[first, None]) + targets[first, None] - targets)
        distances = np.nan_to_num(distances, nan=math.inf)
        # A hypothesis fits its own pair exactly, so the median is taken over the other points.
        medians = np.sort(distances)[:, len(points) // 2 + 1]
        inlier_mask = distances[medians.argmin()] <= 2 * _OUTLIER_FACTOR * medians.min() + 1e-3
        for _ in range(3):
            centered_points, mean_target = points - points[inlier_mask].mean(), targets[inlier_mask].mean()
            inliers = centered_points[inlier_mask]
            factor = np.vdot(inliers, targets[inlier_mask] - mean_target) / np.vdot(inliers, inliers)
            errors, fitted_mask = np.abs(factor * centered_points + mean_target - targets), inlier_mask
            inlier_mask = ~(errors > _OUTLIER_FACTOR * np.median(errors) + 1e-3)
    offset = mean_target - factor * points[fitted_mask].mean()
    return _SimilarityFit(
        float(np.sqrt(np.mean(errors[fitted_mask] ** 2))), complex(factor), complex(offset), fitted_mask, errors
    )
