"""Measure the time, peak memory and file size of each output format, without the renderer.

    python benchmarks/writers.py PHOTO [--size 12000x3000] [--formats .jpg .tif ...] [--into DIRECTORY]

The image repeats the tiles of PHOTO. They arrive column by column, as for a single row of photos. A Photoshop file
has only the blended layer. For some formats, the time of the codec alone is given too.
"""

import argparse
import io
import math
import resource
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.imaging.raster import convert_pixels
from panoweave.imaging.tiles import TILE_SIZE, Tile
from panoweave.inputs.loading import load_inputs
from panoweave.model.alignment import Alignment
from panoweave.model.tiled_image import TiledImage
from panoweave.options import Options
from panoweave.output.registry import get_format_spec, write_image
from panoweave.output.settings import EncoderSettings
from panoweave.pipeline.settings import select_settings
from panoweave.runtime.executor import start_executor

FORMATS = [".jpg", ".png", ".tif", ".ptif", ".ome.tif", ".webp", ".avif", ".dzi", ".cube.json"]
FORMATS += [".ome.zarr", ".psb", ".exr", ".hdr"]


def encode_exr(pixels):
    import OpenEXR

    OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION}, {"RGB": pixels}).write(io.BytesIO())


def encode_blosc(pixels):
    import imagecodecs

    imagecodecs.blosc_encode(np.moveaxis(pixels, 2, 0).tobytes(), 1, compressor="zstd", typesize=1, numthreads=1)


def encode_zip_with_prediction(pixels):
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    compressor.compress(np.ascontiguousarray(np.diff(np.moveaxis(pixels, 2, 0))))


CODECS = {  # the library call alone, on an RGB array
    ".ome.zarr": encode_blosc,
    ".psb": encode_zip_with_prediction,
    ".exr": encode_exr,
    ".hdr": lambda pixels: cv2.imencode(".hdr", pixels),
}


def measure_codec(pixels, suffix):
    """Return the CPU milliseconds per megapixel of the codec of `suffix`, as text."""
    if suffix not in CODECS or pixels.ndim != 3:
        return ""
    CODECS[suffix](pixels[:16].copy())  # imports the library
    start = time.process_time()
    CODECS[suffix](pixels)
    return f"{1e9 * (time.process_time() - start) / math.prod(pixels.shape[:2]):.1f}"


def measure_writer(photo_path, size, suffix, parent_directory):
    with tempfile.TemporaryDirectory(dir=parent_directory) as output_directory, start_executor() as executor:
        photo = load_inputs(photo_path, executor).photos[0]
        pixels = photo.read_raster().pixels
        if get_format_spec(Path(f"out{suffix}")).is_linear:
            pixels = convert_pixels(pixels, np.float32, 1)
        height, width = (side // TILE_SIZE * TILE_SIZE for side in pixels.shape[:2])

        def generate_tiles(boxes):
            for box in sorted(boxes):
                top = (box.top + box.left // width * TILE_SIZE) % height  # a row that repeats would compress too well
                tile_pixels = pixels[top:, box.left % width :][: box.size[1], : box.size[0]]
                yield Tile(box, tile_pixels.copy(), None)

        canvas = Canvas("equirectangular", size[0] / (2 * math.pi), ((size[0] - 1) / 2, (size[1] - 1) / 2), size)
        alignment = Alignment([photo], [Camera(Lens(photo.size, canvas.focal), np.eye(3))], "rotation")
        channel_count = 3 if pixels.ndim == 3 else 1
        image = TiledImage(canvas, pixels.dtype, channel_count, alignment, generate_tiles, is_opaque=True)
        settings = select_settings(Options(), EncoderSettings)
        start = time.process_time()
        write_image(image, Path(output_directory, f"out{suffix}"), settings, executor)
        seconds = time.process_time() - start
        output_bytes = sum(path.stat().st_size for path in Path(output_directory).rglob("*") if path.is_file())
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    ms_per_megapixel = 1e9 * seconds / math.prod(size)
    codec_time = measure_codec(pixels, suffix)
    return (
        f"| `{suffix}` | {ms_per_megapixel:.1f} | {codec_time} | {peak_bytes / 1e6:,.0f} | {output_bytes / 1e6:,.1f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--size", type=lambda text: tuple(map(int, text.split("x"))), default=(12000, 3000))
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--into", type=Path, help="parent of the temporary output directory")
    arguments = parser.parse_args()
    print("| format | CPU ms per megapixel | codec alone | peak MB | file MB |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for suffix in arguments.formats:
            future = pool.submit(measure_writer, arguments.photo, arguments.size, suffix, arguments.into)
            print(future.result(), flush=True)


if __name__ == "__main__":
    main()
