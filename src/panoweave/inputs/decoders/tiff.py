"""TIFF decoding, for any bit depth and plane count."""

import logging
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from panoweave.geometry.types import Array
from panoweave.inputs.decoders.base import CORRUPT_FILE_REASON, DecodeError, FileSource
from panoweave.inputs.decoders.header import ImageHeader, get_exif_orientation, read_exif_tags, select_exif_profile
from panoweave.inputs.decoders.tiff_samples import (
    COLOR_SAMPLE_COUNTS,
    GRAY_PHOTOMETRICS,
    JPEG_COMPRESSIONS,
    LAB_PHOTOMETRICS,
    convert_samples,
)
from panoweave.inputs.microscopy.ome_series import apply_ome_metadata
from panoweave.model.photo import format_size

MAX_PLANE_COUNT = 10_000
_ALPHA_SAMPLE_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_SRGB_CONVERTED_PHOTOMETRICS = (PHOTOMETRIC.SEPARATED, *LAB_PHOTOMETRICS)

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # silences unknown-tag warnings


class TiffSource(FileSource):
    """A TIFF plane decoded by tifffile and imagecodecs."""

    page_offset: int = 0  # of its IFD, so that the chain of IFDs is not traversed
    sample_indices: tuple[int, ...] = (0,)

    def read_stored_pixels(self, reduction: int) -> Array:
        with self.open_stream() as stream, tifffile.TiffFile(stream) as file:
            file.filehandle.seek(self.page_offset)
            page = TiffPage(file, index=0)
            samples = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # planar samples, y, x, interleaved samples
            samples = np.moveaxis(samples, 0, 2).reshape(*samples.shape[1:3], -1)
            if samples.shape[2] > len(self.sample_indices):
                samples = samples[..., self.sample_indices]
            return convert_samples(samples, page)


class ContiguousTiffSource(FileSource):
    """An uncompressed gray plane. Parsing the IFD again would take longer than reading a microscope tile."""

    data_offset: int = 0
    dtype: str = "uint8"

    def read_stored_pixels(self, reduction: int) -> Array:
        pixels = np.empty(self.stored_size[::-1], self.dtype)
        with self.open_stream() as stream:
            stream.seek(self.data_offset)
            if cast(BufferedIOBase, stream).readinto(pixels.data.cast("B")) < pixels.nbytes:
                raise DecodeError(self.path, CORRUPT_FILE_REASON)
        return pixels


class LzwTiffSource(FileSource):
    """A file of one gray LZW plane, which libtiff decodes in one call. It accepts damaged data of other codecs."""

    def read_stored_pixels(self, reduction: int) -> Array:
        import imagecodecs

        return np.asarray(imagecodecs.tiff_decode(self.read_bytes()))


def read_header(path: Path, stream: BinaryIO) -> ImageHeader:
    tags = read_exif_tags(stream)
    orientation = get_exif_orientation(tags)
    stream.seek(0)
    with tifffile.TiffFile(stream) as file:
        if len(file.pages) > MAX_PLANE_COUNT:
            raise DecodeError(path, f"it has more than {MAX_PLANE_COUNT:,} planes")
        pages = [page.aspage() for page in file.pages]
        main_page = next((page for page in pages if not page.is_reduced), pages[0])
        if _is_raw_file(main_page):
            from panoweave.inputs.decoders import raw

            stream.seek(0)
            return raw.read_header(path, stream)
        # Pages with another layout are thumbnails, masks or pyramid levels.
        main_layout = _get_page_layout(main_page)
        all_pages, pages = pages, [page for page in pages if _get_page_layout(page) == main_layout]
        if (file.imagej_metadata or {}).get("images", 1) > len(pages):
            raise DecodeError(path, "it is an ImageJ stack without one IFD per plane; save it as OME-TIFF")
        planes = tuple(plane for page in pages for plane in create_plane_sources(path, page, orientation))
        is_converted = main_page.photometric in _SRGB_CONVERTED_PHOTOMETRICS
        icc_profile = None if is_converted else main_page.iccprofile or select_exif_profile(tags)
        has_unused_samples = not planes[0].is_gray and main_page.samplesperpixel > len(_group_samples(main_page)[0])
        notes = ("Ignored the TIFF samples that are neither color nor alpha.",) * has_unused_samples
        xmp = main_page.tags.valueof("XMP", b"")
        is_opaque = all(page.dtype in (np.uint8, np.uint16) and not page.extrasamples for page in all_pages)
        header = ImageHeader(
            planes, tags, xmp, icc_profile, main_page.software, orientation, notes=notes, is_opaque=is_opaque
        )
        if not file.ome_metadata:
            return header
        page_planes = [create_plane_sources(path, page, orientation) for page in all_pages]
        return apply_ome_metadata(header, file.ome_metadata, page_planes)


def create_plane_sources(path: Path, page: TiffPage, orientation: int = 1) -> list[FileSource]:
    """Return one source per plane of `page`. Raise `DecodeError` if it cannot be decoded."""
    _validate_page(path, page)
    size, is_gray = _get_page_layout(page)[:2], page.photometric in GRAY_PHOTOMETRICS
    is_plain_gray = page.photometric == PHOTOMETRIC.MINISBLACK and page.samplesperpixel == 1
    is_plain_gray &= page.dtype in (np.uint8, np.uint16) and page.bitspersample in (8, 16)
    if is_plain_gray and page.compression == COMPRESSION.LZW and not page.parent.pages.is_multipage:
        return [LzwTiffSource(path, size, orientation, True)]
    if is_plain_gray and page.is_final and page.parent.byteorder == "<":
        return [
            ContiguousTiffSource(path, size, orientation, True, page.dataoffsets[0], f"<u{page.bitspersample // 8}")
        ]
    return [TiffSource(path, size, orientation, is_gray, page.offset, samples) for samples in _group_samples(page)]


def _is_raw_file(main_page: TiffPage) -> bool:
    """Recognize sensor data, and the thumbnail that precedes it in DNG, NEF and ARW files."""
    is_sensor_data = main_page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
    return is_sensor_data or (main_page.is_reduced and bool(main_page.subifds))


def _get_page_layout(page: TiffPage) -> tuple[int, int, bool, bool]:
    return page.imagewidth, page.imagelength, page.is_reduced, page.is_mask


def _validate_page(path: Path, page: TiffPage) -> None:
    """Raise `DecodeError` if `page` is truncated or has an encoding that cannot be decoded."""
    size = _get_page_layout(page)[:2]
    is_uncompressed = page.compression == COMPRESSION.NONE and not page.is_subsampled and all(page.databytecounts)
    expected_bytes = size[0] * size[1] * page.samplesperpixel * np.min(page.bitspersample).item() // 8
    segment_ends = np.add(page.dataoffsets, page.databytecounts)
    if segment_ends.max() > page.parent.filehandle.size or (
        is_uncompressed and sum(page.databytecounts) < expected_bytes
    ):
        raise DecodeError(path, f"the file is too short for the {format_size(size)} pixels in its header")
    if page.photometric not in COLOR_SAMPLE_COUNTS:
        feature = f"photometric interpretation {getattr(page.photometric, 'name', page.photometric)}"
    elif page.compression not in tifffile.TIFF.DECOMPRESSORS:
        feature = f"compression {getattr(page.compression, 'name', page.compression)}"
    elif page.dtype is None or page.dtype.kind == "c":
        feature = f"{page.bitspersample}-bit sample format {getattr(page.sampleformat, 'name', page.sampleformat)}"
    elif page.is_subsampled and page.compression not in JPEG_COMPRESSIONS:
        feature = "chroma subsampling without JPEG compression"
    elif page.imagedepth > 1:
        feature = f"ImageDepth {page.imagedepth}"
    else:
        return
    raise DecodeError(path, f"its TIFF {feature} is not supported")


def _group_samples(page: TiffPage) -> list[tuple[int, ...]]:
    """Return the sample indices of each plane of `page`: color, then alpha. Each extra gray sample is a plane."""
    color_samples = tuple(range(COLOR_SAMPLE_COUNTS[PHOTOMETRIC(page.photometric)]))
    extra_samples = range(len(color_samples), page.samplesperpixel)
    sample_types = dict(zip(extra_samples, page.extrasamples, strict=False))
    alpha_samples = tuple(sample for sample in extra_samples if sample_types.get(sample) in _ALPHA_SAMPLE_TYPES)[:1]
    is_gray = page.photometric in GRAY_PHOTOMETRICS
    return [color_samples + alpha_samples] + [
        (sample, *alpha_samples) for sample in extra_samples if is_gray and sample not in alpha_samples
    ]
