"""Synthetic images with known pixels, for testing the writers without the renderer."""

import cv2
import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.imaging.raster import get_white_level
from panoweave.imaging.tiles import Tile
from panoweave.inputs.decoders.registry import open_array
from panoweave.model.alignment import Alignment
from panoweave.model.tiled_image import TiledImage
from panoweave.options import Options
from panoweave.output.registry import write_image
from panoweave.runtime.executor import start_executor


def make_texture(width, height, dtype=np.uint8, channel_count=3, seed=0):
    coarse_noise = np.random.default_rng(seed).random((height // 24 + 2, width // 24 + 2, channel_count), np.float32)
    return (cv2.resize(coarse_noise, (width, height)) * get_white_level(dtype)).astype(dtype)


def make_tiled_image(pixels, alpha=None, *, canvas=None, photos=None, motion="rotation", on_tile=None, **image_fields):
    """Return an image that yields its tiles in shuffled order and calls `on_tile(box)` before each one."""
    height, width = pixels.shape[:2]
    photos = photos or [open_array(make_texture(64, 48), 0)]
    cameras = [Camera(Lens(photo.size, 100.0), np.eye(3)) for photo in photos]

    def generate_tiles(boxes):
        for index in np.random.default_rng(1).permutation(len(boxes)):
            box = boxes[index]
            if on_tile:
                on_tile(box)
            tile_alpha = None if alpha is None or alpha[box.slices].all() else alpha[box.slices]
            yield Tile(box, pixels[box.slices], tile_alpha)

    canvas = canvas or Canvas("rectilinear", 100.0, ((width - 1) / 2, (height - 1) / 2), (width, height))
    channel_count = 3 if pixels.ndim == 3 else 1
    return TiledImage(
        canvas,
        pixels.dtype,
        channel_count,
        Alignment(photos, cameras, motion),
        generate_tiles,
        is_opaque=alpha is None,
        **image_fields,
    )


def write_test_image(image, path, job=None, **options):
    """Write `image` to `path` with `options` and return `path`."""
    options = Options(**options)
    with start_executor(options.jobs, job) as executor:
        write_image(image, path, options, executor)
    return path
