"""Panoramas built from ground-truth cameras, for testing compositing independently of alignment."""

from functools import cache

import numpy as np

from panoweave import Panorama
from panoweave import simulation as sim
from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.inputs.decoders.registry import open_array
from panoweave.model.alignment import Alignment
from panoweave.options import Options

LENS = sim.create_pinhole_lens((400, 300), 60)
get_scene = cache(sim.build_town_square)


def render_captures(captures):
    return [sim.render_photo(get_scene(), capture) for capture in captures]


def make_panorama(captures, images=None, brackets=(), **options):
    """Return a panorama with the cameras of `captures`. `images` defaults to their simulated renderings."""
    photos = [open_array(image, index) for index, image in enumerate(images or render_captures(captures))]
    alignment = Alignment(photos, [capture.camera for capture in captures], "rotation", brackets=brackets)
    return Panorama(alignment, Options().replace_values(**options))


def make_mosaic(tiles, offsets, **options):
    """Return a planar mosaic of equally sized `tiles` whose top-left corners are at `offsets`, in pixels."""
    lens = Lens(tiles[0].shape[1::-1], 1000.0)
    cameras = [Camera(lens, np.array([[1, 0, x / 1000], [0, 1, y / 1000], [0, 0, 1]])) for x, y in offsets]
    photos = [open_array(tile, index) for index, tile in enumerate(tiles)]
    return Panorama(Alignment(photos, cameras, "translation"), Options().replace_values(**options))


def save_photos(output_directory, captures):
    """Render `captures` to JPEG files in `output_directory` and return their paths."""
    output_directory.mkdir(parents=True, exist_ok=True)
    return [
        sim.save_jpeg(output_directory / f"photo{index + 1}.jpg", image, capture, elapsed_seconds=index)
        for index, (capture, image) in enumerate(zip(captures, render_captures(captures), strict=True))
    ]
