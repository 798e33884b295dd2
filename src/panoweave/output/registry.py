"""Output format registry: selects a writer by file suffix."""

import logging
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from panoweave.errors import PanoweaveError, UsageError
from panoweave.geometry.types import Size
from panoweave.model.tiled_image import TiledImage, unify_planes
from panoweave.output.paths import get_suffix
from panoweave.output.settings import EncoderSettings
from panoweave.record import Record
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)


class FormatSpec(Record):
    name: str
    suffixes: tuple[str, ...]
    writer_module: str  # a module of this package, imported lazily
    max_side_length: int = 2**31 - 1
    supports_alpha: bool = True  # uncovered pixels are transparent, or their tiles are omitted
    supports_planes: bool = False  # its `write_image` takes a sequence of images
    supports_high_bit_depth: bool = False  # more than 8 bits per channel
    supports_float: bool = False
    supports_layers: bool = False  # it writes `TiledImage.layers`
    is_linear: bool = False  # it stores only linear light
    encoder_bytes_per_pixel: tuple[int, int] = (0, 0)  # below and at quality 100, if the encoder needs the whole image


FORMATS = (
    FormatSpec("JPEG", (".jpg", ".jpeg"), "writers.jpeg", 65_500, supports_alpha=False),
    FormatSpec("PNG", (".png",), "writers.png", 1_000_000, supports_high_bit_depth=True),
    FormatSpec(
        "TIFF",
        (".tif", ".tiff", ".ptif", ".btf", ".ome.tif", ".ome.tiff", ".ome.btf"),
        "writers.tiff",
        supports_planes=True,
        supports_high_bit_depth=True,
        supports_float=True,
    ),
    FormatSpec(
        "OME-Zarr",
        (".ome.zarr", ".zarr"),
        "writers.ome_zarr",
        supports_alpha=False,
        supports_planes=True,
        supports_high_bit_depth=True,
        supports_float=True,
    ),
    FormatSpec("PSD", (".psd",), "writers.psd", 30_000, supports_high_bit_depth=True, supports_layers=True),
    FormatSpec("PSB", (".psb",), "writers.psd", 300_000, supports_high_bit_depth=True, supports_layers=True),
    FormatSpec("OpenEXR", (".exr",), "writers.exr", supports_high_bit_depth=True, supports_float=True, is_linear=True),
    FormatSpec(
        "Radiance HDR",
        (".hdr",),
        "writers.radiance",
        supports_alpha=False,
        supports_high_bit_depth=True,
        supports_float=True,
        is_linear=True,
    ),
    FormatSpec("WebP", (".webp",), "writers.pillow", 16_383, encoder_bytes_per_pixel=(12, 35)),
    FormatSpec("AVIF", (".avif",), "writers.pillow", 32_768, encoder_bytes_per_pixel=(30, 30)),
    FormatSpec("Deep Zoom", (".dzi",), "web_tiles.deepzoom", supports_alpha=False),
    FormatSpec("Cubemap", (".cube.json",), "web_tiles.cubemap"),
    FormatSpec("HTML tour", (".html", ".htm"), "web_tiles.tour"),
)


def get_format_spec(path: Path) -> FormatSpec:
    for spec in FORMATS:
        if get_suffix(path) in spec.suffixes:
            return spec
    *other_suffixes, last_suffix = (spec.suffixes[0] for spec in FORMATS)
    raise UsageError(
        f"Cannot infer the output format from the suffix of {path}. Use {', '.join(other_suffixes)} or {last_suffix}."
    )


def check_format(path: Path, size: Size | None = None, plane_count: int = 1) -> None:
    """Raise `PanoweaveError` unless the format of `path` supports `size` and `plane_count`."""
    spec = get_format_spec(path)
    if plane_count > 1 and not spec.supports_planes:
        raise PanoweaveError(
            f"Cannot write {path}: the photos have {plane_count} planes, and the {spec.name} format supports one. "
            "Write a .tif, .ome.tif or .ome.zarr file."
        )
    if size and max(size) > spec.max_side_length:
        alternative = ".psb" if spec.name == "PSD" else ".tif or .dzi"
        max_width = max(2, size[0] * spec.max_side_length // max(size))
        raise PanoweaveError(
            f"Cannot write {path}: the output size {size[0]:,} × {size[1]:,} exceeds the {spec.name} limit of "
            f"{spec.max_side_length:,} pixels per side. Write a {alternative} file, or use --width {max_width}."
        )


def write_image(
    image: TiledImage | Sequence[TiledImage], path: Path, settings: EncoderSettings, executor: Executor
) -> None:
    """Render `image`, or a sequence of planes, and write it to `path` atomically."""
    planes = [image] if isinstance(image, TiledImage) else unify_planes(image)
    check_format(path, planes[0].canvas.size, len(planes))
    spec = get_format_spec(path)
    logger.debug("Writing image: format=%s size=%s plane_count=%d", spec.name, planes[0].canvas.size, len(planes))
    writer = import_module(f"{__package__}.{spec.writer_module}")
    writer.write_image(planes if spec.supports_planes else planes[0], path, settings, executor)
