"""The tiles of an OME-TIFF: the planes, channel names, pixel size, stage position and well of each series."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, ParseError, fromstring

import numpy as np
from msgspec.structs import replace

from panoweave.inputs.decoders.base import FileSource
from panoweave.inputs.decoders.header import ImageHeader
from panoweave.model.photo import StageLocation
from panoweave.model.plane_metadata import PlaneMetadata, parse_length_unit


def apply_ome_metadata(header: ImageHeader, xml: str, page_planes: Sequence[Sequence[FileSource]]) -> ImageHeader:
    """Return `header` with the metadata of `xml`, given the planes of each IFD. Invalid metadata is ignored."""
    try:
        root = fromstring(xml)
        wells = {
            reference.get("ID"): f"{plate_index} {well.get('Row')} {well.get('Column')}"
            for plate_index, plate in enumerate(root.iterfind("{*}Plate"))
            for well in plate.iterfind("{*}Well")
            for reference in well.iterfind("{*}WellSample/{*}ImageRef")
        }
        images = root.findall("{*}Image")
        series = [
            _describe_image(replace(header, planes=planes), image, wells.get(image.get("ID"), ""))
            for image in images
            if (planes := _select_planes(image, page_planes, root.get("UUID"), header.source.path.name))
        ]
    except (ParseError, ValueError, KeyError, IndexError, OverflowError):
        return header
    locations = {tile.stage_location for tile in series}
    has_tiles = len({tile.source.size for tile in series}) < len(series)
    if has_tiles and (len(locations) > 1 or not series[0].stage_location.position):
        return replace(header, series=tuple(series))
    if not series:
        return header
    is_complete = series[0].planes == header.planes
    return replace(
        header,
        stage_location=series[0].stage_location,
        plane_metadata=series[0].plane_metadata if is_complete else None,
    )


def _get_axes(pixels: Element) -> dict[str, int]:
    """Return the size of each plane axis, slowest first. The samples of an RGB page are one channel."""
    sample_count = int(next(pixels.iterfind("{*}Channel"), Element("")).get("SamplesPerPixel", 1))
    sizes = {axis: int(pixels.attrib[f"Size{axis}"]) for axis in reversed(pixels.attrib["DimensionOrder"][2:])}
    return sizes | {"C": sizes["C"] // max(sample_count, 1)}


def _select_planes(
    image: Element, page_planes: Sequence[Sequence[FileSource]], file_uuid: str | None, file_name: str
) -> tuple[FileSource, ...]:
    """Return the planes of `image` that are in this file, in `DimensionOrder`."""
    pixels, page_indices = image.findall("{*}Pixels")[0], dict[int, int]()
    axes = _get_axes(pixels)
    for entry in pixels.iterfind("{*}TiffData"):
        uuid = entry.find("{*}UUID")
        if uuid is not None and not (uuid.text == file_uuid if file_uuid else uuid.get("FileName") == file_name):
            continue
        coordinates = [int(entry.get(f"First{axis}", 0)) for axis in axes]
        first_plane, first_page = int(np.ravel_multi_index(coordinates, list(axes.values()))), int(entry.get("IFD", 0))
        count = int(entry.get("PlaneCount", 1 if "IFD" in entry.attrib else len(page_planes)))
        page_indices |= {first_plane + offset: first_page + offset for offset in range(min(count, len(page_planes)))}
    if any(not 0 <= index < len(page_planes) for index in page_indices.values()):
        return ()  # an interrupted acquisition
    return tuple(plane for _, index in sorted(page_indices.items()) for plane in page_planes[index])


def _describe_image(header: ImageHeader, image: Element, well: str) -> ImageHeader:
    pixels = image.findall("{*}Pixels")[0]
    size_x, size_y, size_z = (_read_length(pixels, f"PhysicalSize{axis}") for axis in "XYZ")
    pixel_size = (size_x, size_y) if size_x > 0 and size_y > 0 else None
    candidates = [(plane, "PositionX", "PositionY") for plane in pixels.iterfind("{*}Plane[@PositionX]")][:1]
    candidates += [(label, "X", "Y") for label in image.iterfind("{*}StageLabel")]
    positions = (
        (_read_length(element, name_x, size_x) / size_x, _read_length(element, name_y, size_y) / size_y)
        for element, name_x, name_y in candidates
        if pixel_size
    )
    position = next((position for position in positions if np.abs(position).max() < 1e9), None)
    axes, names = _get_axes(pixels), tuple(channel.get("Name", "") for channel in pixels.iterfind("{*}Channel"))
    has_names = any(names) and len(names) == axes["C"]
    metadata = PlaneMetadata(
        tuple(axes.items()), names if has_names else (), pixel_size, size_z if size_z > 0 else None
    )
    is_complete = math.prod(axes.values()) == len(header.planes)
    return replace(
        header, plane_metadata=metadata if is_complete else None, stage_location=StageLocation(position, well)
    )


def _read_length(element: Element, name: str, pixel_size: float = math.nan) -> float:
    """Return the attribute `name` in micrometers, or NaN. An uncalibrated stage is assumed to use micrometers."""
    unit = element.get(f"{name}Unit", "um")
    factor = {"pixel": pixel_size, "reference frame": 1.0}.get(unit) or parse_length_unit(unit)
    length = float(element.get(name, "nan")) * factor
    return length if math.isfinite(length) else math.nan
