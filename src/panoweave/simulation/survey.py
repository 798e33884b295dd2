"""A drone survey of a synthetic map: nadir photos with noisy GPS positions."""

import math
from pathlib import Path

import numpy as np
import PIL.Image
from PIL.ExifTags import GPS, IFD

from panoweave.geometry.transforms import transform_points
from panoweave.geometry.types import Image, Points
from panoweave.simulation.flat import extract_tiles, generate_map_image

ORIGIN_DEGREES = (8.5, 47.4)  # longitude and latitude of the map's top-left corner
METERS_PER_PIXEL = 0.2
METERS_PER_DEGREE = 111_200  # of latitude
HEADING_DEGREES = 20  # of the map's upward direction, clockwise from north
GPS_SIGMA_METERS = 0.7


def simulate_survey(seed: int = 0) -> list[tuple[Image, Points]]:
    """Return the photos of three flight lines, each with the longitude and latitude that its GPS reports."""
    rng, size = np.random.default_rng(seed), (560, 420)
    tiles = extract_tiles(
        generate_map_image((1600, 1100), seed), 4, 3, size, overlap=0.5, jitter=15, rotation_jitter=4, scale_jitter=0.02
    )
    centers = np.array([transform_points(map_from_tile, np.array([size]) / 2)[0] for _, map_from_tile in tiles])
    offsets = centers @ (1, -1j) * METERS_PER_PIXEL * np.exp(-1j * math.radians(HEADING_DEGREES))
    east_north = np.column_stack([offsets.real, offsets.imag]) + rng.normal(0, GPS_SIGMA_METERS, centers.shape)
    degrees = ORIGIN_DEGREES + east_north / METERS_PER_DEGREE / (math.cos(math.radians(ORIGIN_DEGREES[1])), 1)
    return [(image, position) for (image, _), position in zip(tiles, degrees, strict=True)]


def save_geotagged_jpeg(path: Path, image: Image, position: Points) -> None:
    """Write `image` with the GPS `position`: degrees east and north, both positive."""
    exif = PIL.Image.Exif()
    longitude, latitude = (
        (value // 1, value * 60 % 60 // 1, round(value * 3600 % 60, 4)) for value in position.tolist()
    )
    exif.get_ifd(IFD.GPSInfo).update(
        {GPS.GPSLongitudeRef: "E", GPS.GPSLongitude: longitude, GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: latitude}
    )
    PIL.Image.fromarray(image).save(path, "JPEG", quality=92, exif=exif)
