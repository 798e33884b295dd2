"""Fronto-parallel rectification of a scene rectangle from its four corners in one photo."""

import logging
import math

import numpy as np
from numpy.typing import ArrayLike

from panoweave.errors import UsageError
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.transforms import fit_planar_transform
from panoweave.geometry.types import Array, Matrix, Points
from panoweave.model.alignment import Alignment
from panoweave.model.photo import Photo

logger = logging.getLogger(__name__)

CORNER_NAMES = ("top left", "top right", "bottom right", "bottom left")
MIN_CORNER_SINE = math.sin(math.radians(1))  # below it, a corner is collinear with its neighbors
DEFAULT_FOCAL_DIAGONALS = 0.75  # between a phone lens and a normal lens
CORNER_ERROR_PIXELS = 1.0
_UNIT_SQUARE = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])


def compute_rectification(photo: Photo, corners: ArrayLike, lens: Lens | None = None) -> tuple[Alignment, Canvas]:
    """Return the alignment and canvas that rectify the quadrilateral `corners`.

    The canvas covers exactly the rectangle, at its true aspect ratio and about the photo's resolution.
    """
    points = _validate_corners(corners, photo)
    side_lengths = np.linalg.norm(points - np.roll(points, -1, 0), axis=1)
    lens = lens or Lens(photo.size, _estimate_focal_length(photo, points, float(side_lengths.min())))
    logger.debug("Rectification: focal=%.1f exif_focal=%s", lens.focal, photo.capture.focal_length)
    camera_from_square = _fit_square_homography(lens.unproject_points(points))
    scene_width, scene_height = np.linalg.norm(camera_from_square[:, :2], axis=0)
    scale = math.sqrt(side_lengths[::2].max() * side_lengths[1::2].max() / (scene_width * scene_height))
    width, height = max(2, round(scale * scene_width)), max(2, round(scale * scene_height))
    canvas = Canvas("rectilinear", lens.focal, ((width - 1) / 2, (height - 1) / 2), (width, height))
    world_from_square = np.array([[width, 0, -width / 2], [0, height, -height / 2], [0, 0, lens.focal]]) / lens.focal
    camera = Camera(lens, world_from_square @ np.linalg.inv(camera_from_square))
    return Alignment([photo], [camera], "homography"), canvas


def _fit_square_homography(rays: Array) -> Matrix:
    """Return camera-from-unit-square. Its first two columns are the 3D rectangle sides, up to scale."""
    return fit_planar_transform("homography", _UNIT_SQUARE, rays[:, :2] / rays[:, 2:])


def _estimate_focal_length(photo: Photo, corners: Points, shortest_side: float) -> float:
    """Return the focal length that makes the sides orthogonal, under a prior from EXIF or the default.

    If two sides are parallel in the photo, the focal length is unobservable and the prior decides.
    """
    exif_focal = photo.capture.focal_length
    prior_focal = exif_focal or DEFAULT_FOCAL_DIAGONALS * math.hypot(*photo.size)
    prior_sigma = 0.02 if exif_focal else 0.7
    log_ratios = np.linspace(-3, 3, 6001)
    prior_sides = _fit_square_homography(Lens(photo.size, prior_focal).unproject_points(corners))[:, :2]
    sides = prior_sides * np.exp(np.outer(log_ratios, (0, 0, 1)))[..., None]
    cosines = sides.prod(2).sum(1) / np.linalg.norm(sides, axis=1).prod(1)
    # A robust loss, so that a shape that no focal length makes rectangular gives no extreme estimate.
    cost = 6 * np.log1p((cosines * shortest_side / CORNER_ERROR_PIXELS) ** 2 / 6) + (log_ratios / prior_sigma) ** 2
    return prior_focal * math.exp(log_ratios[cost.argmin()])


def _validate_corners(corners: ArrayLike, photo: Photo) -> Points:
    corner_order = ", ".join(CORNER_NAMES)
    try:
        points = np.array(corners, float)
    except (TypeError, ValueError):
        raise UsageError(f"Each of the corners must be two numbers, x and y, in the order {corner_order}.") from None
    if points.shape != (4, 2) or not np.isfinite(points).all():
        raise UsageError(
            f"Expected exactly four corners, each two finite numbers x and y, in the order {corner_order}."
        )
    size = np.array(photo.size)
    for name, point in zip(CORNER_NAMES, points, strict=True):
        if (np.abs(point - size / 2) > size).any():
            raise UsageError("The {} corner ({:g}, {:g}) is far outside the {} × {} photo.".format(name, *point, *size))
    edges = (np.roll(points, -1, 0) - points) @ (1, 1j)
    corner_sines = np.sin(np.angle(edges * np.roll(edges, 1).conj()))
    if (np.abs(corner_sines) < MIN_CORNER_SINE).any():
        name = CORNER_NAMES[np.abs(corner_sines).argmin()]
        raise UsageError(f"The {name} corner and its two neighbors are collinear. Select the corners of a rectangle.")
    if reflex_count := int((corner_sines < 0).sum()):
        reason = {4: "they are counterclockwise", 2: "two sides cross"}.get(reflex_count, "the polygon is concave")
        raise UsageError(f"The corners are out of order: {reason}. The expected order is {corner_order}.")
    return points
