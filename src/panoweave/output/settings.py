"""The settings that image writers take."""

from collections.abc import Mapping
from typing import Literal

from panoweave.record import Record


class EncoderSettings(Record):
    quality: int  # 1 to 100; at 100, WebP is lossless
    tiff_compression: Literal["deflate", "jpeg"]
    strip_metadata: bool
    strip_location: bool
    force: bool
    georeference: bool
    fill: Literal["none", "fast", "neural"]  # the inpainting method, which the XMP packet declares
    memory_bytes: int
    content_options: Mapping[str, object]  # a write resumes only from tiles rendered with equal values
