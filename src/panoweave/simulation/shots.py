"""Simulated captures: their parameters and layouts, the sensor model that renders them, and JPEG output."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TypeAlias

import cv2
import numpy as np
import PIL.Image
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import IFDRational

from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import FULL_FRAME_DIAGONAL_MM, Lens
from panoweave.geometry.rotation import build_rotation
from panoweave.geometry.types import Array, Image, Points, Size
from panoweave.record import Record
from panoweave.simulation.render import render_scene
from panoweave.simulation.town.landscape import create_balloon_texture
from panoweave.simulation.town.scene import SyntheticScene
from panoweave.simulation.town.textures import UP, create_billboard

GAMMA = 2.2
FloatTriple: TypeAlias = tuple[float, float, float]
ViewAngles: TypeAlias = tuple[float, float]  # (yaw, pitch) in degrees
_START_TIME = datetime(2024, 6, 1, 10, 10)


class SimulatedCapture(Record, eq=False):
    """The ground-truth camera, exposure and moving object of one photo."""

    camera: Camera
    position: FloatTriple = (0.0, 0.0, 0.0)  # in meters
    gain: FloatTriple = (1.0, 1.0, 1.0)  # applied to linear RGB
    vignetting: float = 0.0  # fraction of light lost at the corners; quadratic in radius
    noise: float = 0.0  # standard deviation in 8-bit levels
    balloon_center: FloatTriple | None = None  # a magenta moving object, if not None
    balloon_diameter: float = 1.2  # in meters
    seed: int = 0  # seed of the sensor noise

    def project_points(self, points: Array) -> Points:
        """Project the (..., 3) world `points` to photo coordinates, ignoring occlusion."""
        return self.camera.project_rays(points - np.array(self.position))


def render_linear_image(scene: SyntheticScene, capture: SimulatedCapture) -> Image:
    """Return linear float32 RGB before noise and clipping. White is 1 at unit gain."""
    quads = list(scene.quads)
    if capture.balloon_center is not None:
        base_center = np.array(capture.balloon_center) - UP * capture.balloon_diameter / 2
        balloon = create_billboard(create_balloon_texture(capture.balloon_diameter), base_center)
        quads.append((float(np.linalg.norm(capture.balloon_center)), balloon))
        quads.sort(key=lambda entry: -entry[0])
    encoded = render_scene(scene, [quad for _, quad in quads], capture.camera, np.array(capture.position))
    linear = cv2.LUT(encoded, (np.linspace(0, 1, 256)[:, None, None] ** GAMMA * capture.gain).astype(np.float32))
    lens = capture.camera.lens
    if capture.vignetting or lens.circle_radius:
        x, y = (
            np.arange(side, dtype=np.float32) - float(center)
            for side, center in zip(lens.size, lens.principal_point, strict=True)
        )
        radius_squared = x**2 + y[:, None] ** 2
        transmission = 1 - radius_squared * (capture.vignetting / lens.radius**2)
        if lens.circle_radius:
            transmission *= (lens.circle_radius + 0.5 - np.sqrt(radius_squared)).clip(0, 1)
        linear = cv2.multiply(linear, cv2.merge([transmission.clip(0, 1)] * 3))
    return linear


def render_photo(scene: SyntheticScene, capture: SimulatedCapture) -> Image:
    """Return the photo of `capture` as gamma-encoded 8-bit RGB, with sensor noise."""
    encoded = render_linear_image(scene, capture) ** (1 / GAMMA) * 255
    if capture.noise:
        encoded += np.random.default_rng(capture.seed).standard_normal(encoded.shape, np.float32) * capture.noise
    photo: Image = np.rint(encoded).clip(0, 255).astype(np.uint8)
    return photo


def create_pinhole_lens(size: Size = (640, 480), field_of_view: float = 60.0) -> Lens:
    """Return a distortion-free lens with a horizontal `field_of_view` in degrees."""
    return Lens(size, size[0] / 2 / math.tan(math.radians(field_of_view) / 2))


def generate_row_angles(count: int, step: float = 30.0, pitch: float = 5.0) -> list[ViewAngles]:
    return [((index - (count - 1) / 2) * step, pitch) for index in range(count)]


def generate_column_angles(count: int, step: float = 22.0, yaw: float = 0.0) -> list[ViewAngles]:
    return [(yaw, pitch) for pitch, _ in generate_row_angles(count, step)]


def generate_ring_angles(count: int, pitch: float = 5.0) -> list[ViewAngles]:
    return [(360 * index / count, pitch) for index in range(count)]


def generate_sphere_angles(step: float = 45.0) -> list[ViewAngles]:
    """Return rings of view angles from nadir to zenith, at most `step` degrees apart in both directions."""
    pitches = np.linspace(-90, 90, math.ceil(180 / step) + 1).tolist()
    return [
        angles
        for pitch in pitches
        for angles in generate_ring_angles(math.ceil(360 * math.cos(math.radians(pitch)) / step), pitch)
    ]


def simulate_captures(
    view_angles: Sequence[ViewAngles],
    lens: Lens,
    *,
    angle_jitter: float = 0.0,
    parallax: float = 0.0,
    exposure_jitter: float = 0.0,
    vignetting: float = 0.0,
    noise: float = 0.0,
    seed: int = 0,
) -> list[SimulatedCapture]:
    """Return one capture for each (yaw, pitch) in `view_angles`.

    Each angle is perturbed by up to `angle_jitter` degrees. The camera is `parallax` meters in front of
    the pivot. Exposure varies by up to `exposure_jitter` stops, and each channel by a further 10% of that.
    """
    rng, captures = np.random.default_rng(seed), []
    for yaw, pitch in view_angles:
        pose = build_rotation(*(rng.uniform(-1, 1, 3) * angle_jitter + (yaw, pitch, 0)))
        x, y, z = (parallax * (pose[:, 2] + rng.uniform(-0.2, 0.2, 3))).tolist()
        red, green, blue = (2 ** (exposure_jitter * (rng.uniform(-1, 1) + rng.uniform(-0.1, 0.1, 3)))).tolist()
        noise_seed = int(rng.integers(2**31))
        captures.append(
            SimulatedCapture(Camera(lens, pose), (x, y, z), (red, green, blue), vignetting, noise, seed=noise_seed)
        )
    return captures


def create_demo_captures() -> list[SimulatedCapture]:
    """Return seven hand-held captures that span 200°."""
    angles, lens = generate_row_angles(7, 22, 13), create_pinhole_lens((1400, 1050), 68)
    return simulate_captures(
        angles, lens, angle_jitter=1.0, parallax=0.04, exposure_jitter=0.35, vignetting=0.25, noise=1.0, seed=1
    )


def save_jpeg(
    path: Path, image: Image, capture: SimulatedCapture | None = None, *, elapsed_seconds: float = 0, quality: int = 92
) -> Path:
    """Write `image` to `path` as a JPEG, and return `path`.

    With `capture`, EXIF stores its focal length, its exposure time and `_START_TIME` + `elapsed_seconds`.
    """
    exif = PIL.Image.Exif()
    if capture is not None:
        lens, tags = capture.camera.lens, exif.get_ifd(IFD.Exif)
        tags[Base.FocalLengthIn35mmFilm] = round(lens.focal * FULL_FRAME_DIAGONAL_MM / math.hypot(*lens.size))
        tags[Base.DateTimeOriginal] = f"{_START_TIME + timedelta(seconds=elapsed_seconds):%Y:%m:%d %H:%M:%S}"
        tags[Base.ExposureTime] = IFDRational(round(capture.gain[1] * 4000), 1_000_000)  # 1/250 s at a gain of 1
    PIL.Image.fromarray(image).save(path, "JPEG", quality=quality, exif=exif if capture else b"")
    return path
