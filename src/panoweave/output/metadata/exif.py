"""EXIF, XMP and ICC metadata of output images."""

import io
import math
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace
from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag

from panoweave.geometry.types import Size
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.tiled_image import TiledImage
from panoweave.output.metadata import xmp
from panoweave.output.metadata.icc import is_srgb_profile, select_icc_profile
from panoweave.output.metadata.source_tags import MICRONS_PER_INCH, SourceTags, read_source_tags
from panoweave.output.settings import EncoderSettings
from panoweave.output.writers.tiff_container import TiffContainerWriter, TiffFields
from panoweave.record import Record

_RESOLUTION_UNIT_NONE, _RESOLUTION_UNIT_INCH = 1, 2
_DEFAULT_DPI = 72.0  # by the EXIF standard, if the resolution is unknown
_COLOR_SPACE_SRGB, _COLOR_SPACE_UNCALIBRATED, _CHROMA_CENTERED = 1, 0xFFFF, 1
_MAX_HEADING_PHOTO_COUNT = 16
_VERSION_TAGS: dict[int, dict[int, Any]] = {
    IFD.Exif: {Tag.ExifVersion: b"0232"},
    IFD.GPSInfo: {GPS.GPSVersionID: b"\2\3\0\0"},
}


class OutputMetadata(Record):
    tags: SourceTags
    xmp: bytes = b""
    icc_profile: bytes | None = None
    size: Size | None = None  # None omits the tags that EXIF requires, which a web tile does not need
    is_linear: bool = False

    @property
    def dpi(self) -> tuple[float, float] | None:
        return self.tags.dpi

    @property
    def exif(self) -> bytes:
        """The EXIF payload of a JPEG APP1 segment."""
        tiff = TiffContainerWriter(file := io.BytesIO(), is_bigtiff=False)
        tiff.write_ifd(self.build_exif_fields(tiff), is_page=True)
        return b"Exif\0\0" + file.getvalue()

    def build_exif_fields(self, tiff: TiffContainerWriter, is_tiff_file: bool = False) -> TiffFields:
        """Return the fields of the main IFD, after writing the EXIF and GPS IFDs that they point to into `tiff`."""
        text_tags = {tag: text for tag, text in self.tags.main.items() if isinstance(text, str)}
        text_tags[Tag.Software] = SOFTWARE_NAME
        fields: TiffFields = {tag: text.rstrip("\0").encode("latin-1") for tag, text in text_tags.items()}
        exif_tags = dict(self.tags.exif)
        if self.size:
            is_unitless = is_tiff_file and not self.dpi  # ImageJ would take a default as a calibration
            fields[Tag.XResolution], fields[Tag.YResolution] = self.dpi or [1.0 if is_unitless else _DEFAULT_DPI] * 2
            fields[Tag.ResolutionUnit] = np.uint16(_RESOLUTION_UNIT_NONE if is_unitless else _RESOLUTION_UNIT_INCH)
        if self.size and (exif_tags or not is_tiff_file):
            is_srgb = not self.is_linear and (not self.icc_profile or is_srgb_profile(self.icc_profile))
            exif_tags[Tag.ColorSpace] = _COLOR_SPACE_SRGB if is_srgb else _COLOR_SPACE_UNCALIBRATED
            exif_tags[Tag.FlashPixVersion] = b"0100"
        if self.size and not is_tiff_file:
            fields[Tag.YCbCrPositioning] = np.uint16(_CHROMA_CENTERED)
            exif_tags[Tag.ComponentsConfiguration] = b"\1\2\3\0"  # Y, Cb, Cr
            exif_tags[Tag.ExifImageWidth], exif_tags[Tag.ExifImageHeight] = self.size
        gps_tags = dict(self.tags.gps)
        if gps_tags and is_tiff_file:  # validators require it in TIFF files
            gps_tags.setdefault(GPS.GPSProcessingMethod, b"ASCII\0\0\0")
        for group, tags in [(IFD.Exif, exif_tags), (IFD.GPSInfo, gps_tags)]:
            if tags:
                fields[group] = tiff.write_tag_ifd(_VERSION_TAGS[group] | tags, group)
        return fields


def build_metadata(image: TiledImage, settings: EncoderSettings, output_dtype: Any) -> OutputMetadata:
    """Return the metadata for `image` written with pixels of `output_dtype`."""
    tags = SourceTags() if settings.strip_metadata else _select_source_tags(image)
    if settings.strip_location:
        tags = replace(tags, gps={})
    properties: dict[str, object] = {}
    if image.canvas.projection == "equirectangular" and not (image.alignment.is_planar or image.canvas.boundary_warp):
        heading = _estimate_heading(image) if tags.gps else None
        properties |= xmp.build_photo_sphere_properties(image.canvas, heading)
    properties |= _build_inpainting_properties(image, settings)
    profile, is_linear = select_icc_profile(image, output_dtype), np.dtype(output_dtype).kind == "f"
    return OutputMetadata(tags, xmp.encode_packet(properties), profile, image.canvas.size, is_linear)


def build_tile_metadata(image: TiledImage, settings: EncoderSettings) -> OutputMetadata:
    """Return the metadata for web tiles, which omits author, capture time and location."""
    packet = xmp.encode_packet(_build_inpainting_properties(image, settings))
    return OutputMetadata(SourceTags(), packet, select_icc_profile(image, np.uint8))


def build_text_fields(image: TiledImage, settings: EncoderSettings) -> dict[str, str]:
    """Return the inpainting mark as names and ASCII values, for formats without XMP."""
    return {name.partition(":")[2]: str(value) for name, value in _build_inpainting_properties(image, settings).items()}


def _build_inpainting_properties(image: TiledImage, settings: EncoderSettings) -> dict[str, object]:
    if not image.is_inpainted:
        return {}
    return xmp.build_inpainting_properties(is_model_generated=settings.fill == "neural")


def _select_source_tags(image: TiledImage) -> SourceTags:
    """Return the tags of the earliest photo. A planar mosaic keeps its resolution, scaled to the output."""
    earliest_photo = min(
        image.alignment.photos,
        key=lambda photo: (photo.capture.timestamp is None, photo.capture.timestamp, photo.sort_key),
    )
    tags = read_source_tags(earliest_photo.path)
    if earliest_photo.plane_metadata and (pixel_size := earliest_photo.plane_metadata.pixel_size):
        tags = replace(tags, dpi=(MICRONS_PER_INCH / pixel_size[0], MICRONS_PER_INCH / pixel_size[1]))
    if not (tags.dpi and image.alignment.is_planar and image.canvas.projection == "rectilinear"):
        return replace(tags, dpi=None)
    scale = _compute_median_scale(image)
    return replace(tags, dpi=(tags.dpi[0] * scale, tags.dpi[1] * scale))


def _compute_median_scale(image: TiledImage) -> float:
    """Return the median number of output pixels per photo pixel, measured at the photo centers."""
    scales = []
    for camera in image.alignment.cameras[:: 1 + len(image.alignment.cameras) // 50]:
        photo_points = np.array(camera.lens.size) / 2 + [[0, 0], [1, 0], [0, 1]]
        canvas_points = image.canvas.project_rays(camera.unproject_points(photo_points))
        scales.append(abs(np.linalg.det(canvas_points[1:] - canvas_points[0])) ** 0.5)
    return round(float(np.median(scales)), 6)


def _estimate_heading(image: TiledImage) -> float | None:
    """Return the compass heading of the view center in degrees: the circular median over the photos that have one."""
    photos, headings = image.alignment.photos, []
    order = sorted(range(len(photos)), key=lambda index: photos[index].sort_key)
    for index in order[:: math.ceil(len(order) / _MAX_HEADING_PHOTO_COUNT)]:
        x, y, z = image.alignment.cameras[index].optical_axis @ image.canvas.world_from_view
        with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
            direction = float(read_source_tags(photos[index].path).gps[GPS.GPSImgDirection])
            if math.isfinite(direction) and abs(y) < 0.9:  # a heading is undefined near a pole
                headings.append(math.radians(direction) - math.atan2(x, z))
    if not headings:
        return None
    differences = np.angle(np.exp(1j * np.subtract.outer(headings, headings)))
    medoid_index = np.abs(differences).sum(0).argmin()
    return math.degrees(headings[medoid_index] + np.median(differences[:, medoid_index]))
