"""WebP and AVIF writer. Pillow's encoders require the entire image in memory."""

import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from panoweave.geometry.box import Box
from panoweave.imaging.raster import convert_pixels
from panoweave.imaging.tiles import assemble_tiles, list_tile_boxes
from panoweave.model.tiled_image import TiledImage
from panoweave.output.metadata.exif import build_metadata
from panoweave.output.paths import get_suffix
from panoweave.output.settings import EncoderSettings
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically


def write_image(image: TiledImage, path: Path, settings: EncoderSettings, executor: Executor) -> None:
    metadata = build_metadata(image, settings, np.uint8)
    parameters: dict[str, Any] = {"quality": settings.quality, "exif": metadata.exif, "xmp": metadata.xmp}
    if get_suffix(path) == ".webp":
        # WebP has no grayscale mode, so a grayscale profile does not apply.
        icc_profile = metadata.icc_profile if image.channel_count == 3 else None
        parameters |= {"format": "WEBP", "icc_profile": icc_profile, "method": 2}
        if settings.quality == 100:
            parameters |= {"lossless": True, "quality": 25}  # in lossless mode, quality is the compression effort
    else:
        thread_count = max(2, executor.worker_count)  # the output is the same for every count except 1
        parameters |= {"format": "AVIF", "icc_profile": metadata.icc_profile, "speed": 9, "max_threads": thread_count}
    encode = partial(_encode_image, _render_pillow_image(image), parameters)
    with write_atomically(path, force=settings.force) as temporary_path:
        temporary_path.write_bytes(executor.run_cancellable_task(encode))


def _render_pillow_image(image: TiledImage) -> Image.Image:
    image = image.to_uint8(lambda pixels: convert_pixels(pixels, np.uint8, 1))
    tiles = image.render_tiles(list_tile_boxes(image.canvas.size))
    pixels, alpha = assemble_tiles(tiles, Box.from_size(image.canvas.size), image.dtype, image.channel_count)
    pillow_image = Image.fromarray(pixels)
    if not image.is_opaque:
        pillow_image.putalpha(Image.fromarray(alpha))
    return pillow_image


def _encode_image(pillow_image: Image.Image, parameters: dict[str, Any]) -> memoryview:
    buffer = io.BytesIO()
    try:
        pillow_image.save(buffer, **parameters)
    except Exception as error:  # the type varies by encoder; `write_atomically` adds the path to an OSError
        raise OSError(f"the encoder failed ({error}); write a .jpg or .tif file, or reduce --width") from error
    return buffer.getbuffer()
