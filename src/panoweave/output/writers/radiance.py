"""Radiance HDR writer that encodes strips in parallel. Each scanline is compressed separately."""

from pathlib import Path

import cv2
import numpy as np

from panoweave.geometry.types import Image
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.tiled_image import TiledImage
from panoweave.output.linear_light import convert_to_linear_srgb
from panoweave.output.metadata.exif import build_text_fields
from panoweave.output.settings import EncoderSettings
from panoweave.output.strips import render_strips
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically


def write_image(image: TiledImage, path: Path, settings: EncoderSettings, executor: Executor) -> None:
    width, height = image.canvas.size
    comments = "".join(f"# {name}: {text}\n" for name, text in build_text_fields(image, settings).items())
    header = f"#?RADIANCE\nSOFTWARE={SOFTWARE_NAME}\n{comments}FORMAT=32-bit_rle_rgbe\n\n-Y {height} +X {width}\n"
    strips = render_strips(convert_to_linear_srgb(image), path, settings.memory_bytes, executor, include_alpha=False)
    with write_atomically(path, force=settings.force) as temporary_path, temporary_path.open("wb") as file:
        file.write(header.encode())
        file.writelines(executor.pipe_tasks(_encode_scanlines, strips))


def _encode_scanlines(strip: Image) -> bytes:
    bgr_pixels = cv2.cvtColor(strip, cv2.COLOR_RGB2BGR if strip.ndim == 3 else cv2.COLOR_GRAY2BGR)
    data = cv2.imencode(".hdr", np.maximum(bgr_pixels, 0, out=bgr_pixels))[1].tobytes()  # RGBE has no sign
    return data[data.index(b"\n", data.index(b"\n-Y ") + 1) + 1 :]
