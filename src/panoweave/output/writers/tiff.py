"""TIFF writer: strips for compatibility, or a tiled pyramid for large images and pyramid suffixes."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy import uint16, uint32
from PIL.ExifTags import Base as Tag

from panoweave.errors import PanoweaveError
from panoweave.geometry.types import Size
from panoweave.imaging.tiles import TILE_SIZE, list_tile_boxes
from panoweave.model.tiled_image import TiledImage
from panoweave.output.metadata.exif import OutputMetadata, build_metadata
from panoweave.output.paths import get_suffix
from panoweave.output.pyramid import DeflateCodec, JpegCodec, PyramidLevel, render_pyramids
from panoweave.output.settings import EncoderSettings
from panoweave.output.strips import compute_strip_height, render_strips
from panoweave.output.tile_store import open_tile_store
from panoweave.output.writers.tiff_container import TiffContainerWriter, TiffFields
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically

logger = logging.getLogger(__name__)

MAX_STRIP_TIFF_PIXEL_COUNT = 250_000_000  # larger images are written as tiled pyramids
_MAX_CLASSIC_TIFF_BYTES = 4_000_000_000
_COMPRESSION_JPEG, _COMPRESSION_DEFLATE = 7, 8
_PHOTOMETRIC_GRAY, _PHOTOMETRIC_RGB, _PHOTOMETRIC_YCBCR = 1, 2, 6
_UNASSOCIATED_ALPHA, _PREDICTOR_HORIZONTAL, _SUBFILE_REDUCED = 2, 2, 1


def write_image(planes: Sequence[TiledImage], path: Path, settings: EncoderSettings, executor: Executor) -> None:
    first_plane = planes[0]
    is_large = math.prod(first_plane.canvas.size) > MAX_STRIP_TIFF_PIXEL_COUNT
    is_ome, has_pyramid_suffix = get_suffix(path).startswith(".ome"), get_suffix(path) in (".ptif", ".btf")
    is_lossy = settings.tiff_compression == "jpeg"
    if is_lossy and first_plane.dtype != np.uint8:
        raise PanoweaveError(
            f"Cannot write {path}: tiff_compression=jpeg requires 8 bits, and the image is {first_plane.dtype}. "
            "Use --depth 8 or --tiff-compression deflate."
        )
    if settings.georeference and (settings.strip_location or settings.strip_metadata):
        raise PanoweaveError(
            f"Cannot write {path}: a GeoTIFF states its location, which strip_location and strip_metadata omit. "
            "Write a .png or .jpg file, or omit that option."
        )
    is_pyramid = is_large or has_pyramid_suffix or is_ome or is_lossy or settings.georeference
    # OME treats alpha as a channel, and OpenCV and Pillow misread high-bit-depth grayscale with alpha.
    is_high_bit_depth_gray = first_plane.channel_count == 1 and first_plane.dtype != np.uint8
    include_alpha = not (first_plane.is_opaque or is_lossy or is_ome or is_high_bit_depth_gray)
    logger.debug("TIFF layout: is_pyramid=%s is_lossy=%s include_alpha=%s", is_pyramid, is_lossy, include_alpha)
    metadata = build_metadata(first_plane, settings, first_plane.dtype)
    description = first_plane.description.encode("ascii", "backslashreplace")
    if is_ome:
        from panoweave.output.metadata.ome import build_ome_xml  # imports tifffile

        description = build_ome_xml(planes, metadata)
    extra_fields: TiffFields = {Tag.ImageDescription: description} if description else {}
    if settings.georeference:
        from panoweave.output.georeference import compute_georeference

        extra_fields |= compute_georeference(first_plane.alignment, first_plane.canvas).to_geotiff_fields()
    if is_pyramid:
        codec = JpegCodec(settings.quality) if is_lossy else DeflateCodec()
        _write_pyramids(planes, path, settings, executor, metadata, extra_fields, codec, include_alpha)
    else:
        write_strips(planes, path, settings, executor, metadata, extra_fields, include_alpha)


def write_strips(
    planes: Sequence[TiledImage],
    path: Path,
    settings: EncoderSettings,
    executor: Executor,
    metadata: OutputMetadata,
    extra_fields: TiffFields,
    include_alpha: bool,
) -> None:
    """Write one page of Deflate strips per plane. `extra_fields` are added to the first page."""
    size, dtype, channel_count = planes[0].canvas.size, planes[0].dtype, planes[0].channel_count + include_alpha
    uncompressed_bytes = len(planes) * math.prod(size) * channel_count * dtype.itemsize
    with write_atomically(path, force=settings.force) as temporary_path, temporary_path.open("wb") as file:
        tiff = TiffContainerWriter(file, is_bigtiff=uncompressed_bytes > _MAX_CLASSIC_TIFF_BYTES)
        for plane in planes:
            strips = render_strips(plane, path, settings.memory_bytes, executor, include_alpha=include_alpha)
            segments = executor.pipe_tasks(DeflateCodec().encode, strips)
            fields = _build_pixel_fields(size, dtype, channel_count, is_lossy=False)
            fields[Tag.RowsPerStrip] = uint32(compute_strip_height(size[0]))
            fields[Tag.StripOffsets], fields[Tag.StripByteCounts] = tiff.write_segments(segments)
            tiff.write_ifd(fields | _build_metadata_fields(tiff, metadata) | extra_fields, is_page=True)
            extra_fields = {}


def _write_pyramids(
    planes: Sequence[TiledImage],
    path: Path,
    settings: EncoderSettings,
    executor: Executor,
    metadata: OutputMetadata,
    extra_fields: TiffFields,
    codec: JpegCodec | DeflateCodec,
    include_alpha: bool,
) -> None:
    # OME requires reduced levels in SubIFDs; OpenSlide and image servers expect them as additional pages.
    levels_as_pages = len(planes) == 1 and not get_suffix(path).startswith(".ome")
    with open_tile_store(path, planes, settings) as store:
        pyramids = render_pyramids(planes, store, codec, executor, include_alpha=include_alpha)
        with write_atomically(path, force=settings.force) as temporary_path, temporary_path.open("wb") as file:
            tiff = TiffContainerWriter(file, is_bigtiff=True)
            for pyramid in pyramids:
                base_fields, *reduced_fields = (_write_level_tiles(level, tiff, executor) for level in pyramid)
                reduced_fields = [fields | {Tag.NewSubfileType: uint32(_SUBFILE_REDUCED)} for fields in reduced_fields]
                if reduced_fields and not levels_as_pages:
                    offsets = [tiff.write_ifd(fields, is_page=False) for fields in reduced_fields]
                    base_fields[Tag.SubIFDs] = tiff.to_offset_array(offsets)
                base_fields |= _build_metadata_fields(tiff, metadata) | extra_fields
                for fields in [base_fields, *reduced_fields] if levels_as_pages else [base_fields]:
                    tiff.write_ifd(fields, is_page=True)
                extra_fields = {}


def _write_level_tiles(level: PyramidLevel, tiff: TiffContainerWriter, executor: Executor) -> TiffFields:
    """Copy the tiles of `level` into `tiff` and return the fields that describe them."""
    is_lossy = isinstance(level.codec, JpegCodec)
    fields = _build_pixel_fields(level.size, level.dtype, level.channel_count, is_lossy=is_lossy)
    fields[Tag.TileWidth] = fields[Tag.TileLength] = uint32(TILE_SIZE)
    tiles = map(level.read_encoded_tile, executor.job.track_progress(list_tile_boxes(level.size)))
    fields[Tag.TileOffsets], fields[Tag.TileByteCounts] = tiff.write_segments(tiles)
    return fields


def _build_pixel_fields(size: Size, dtype: np.dtype[Any], channel_count: int, *, is_lossy: bool) -> TiffFields:
    fields: TiffFields = {
        Tag.ImageWidth: uint32(size[0]),
        Tag.ImageLength: uint32(size[1]),
        Tag.BitsPerSample: np.full(channel_count, 8 * dtype.itemsize, uint16),
        Tag.SampleFormat: np.full(channel_count, 3 if dtype.kind == "f" else 1, uint16),
        Tag.SamplesPerPixel: uint16(channel_count),
        Tag.PlanarConfiguration: uint16(1),
        Tag.Compression: uint16(_COMPRESSION_JPEG if is_lossy else _COMPRESSION_DEFLATE),
        Tag.PhotometricInterpretation: uint16(
            _PHOTOMETRIC_GRAY if channel_count < 3 else _PHOTOMETRIC_YCBCR if is_lossy else _PHOTOMETRIC_RGB
        ),
    }
    if channel_count in (2, 4):
        fields[Tag.ExtraSamples] = uint16(_UNASSOCIATED_ALPHA)
    if is_lossy and channel_count == 3:
        fields[Tag.YCbCrSubSampling] = np.full(2, 2, uint16)
    if not is_lossy and dtype.kind == "u":
        fields[Tag.Predictor] = uint16(_PREDICTOR_HORIZONTAL)
    return fields


def _build_metadata_fields(tiff: TiffContainerWriter, metadata: OutputMetadata) -> TiffFields:
    payloads = {Tag.XMLPacket: metadata.xmp, Tag.InterColorProfile: metadata.icc_profile}
    payload_fields = {tag: np.frombuffer(data, np.uint8) for tag, data in payloads.items() if data}
    return metadata.build_exif_fields(tiff, is_tiff_file=True) | payload_fields
