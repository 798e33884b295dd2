"""OME-XML metadata: the axes, channel names and physical sizes of an OME-TIFF."""

import uuid
from collections.abc import Sequence
from typing import Any

import tifffile

from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.tiled_image import TiledImage
from panoweave.output.metadata.exif import OutputMetadata
from panoweave.output.metadata.planes import describe_planes


def build_ome_xml(planes: Sequence[TiledImage], metadata: OutputMetadata) -> bytes:
    first_plane, plane_metadata = planes[0], describe_planes(planes, metadata)
    width, height = first_plane.canvas.size
    axes = dict(plane_metadata.axes, Y=height, X=width) | ({"S": 3} if first_plane.channel_count == 3 else {})
    sizes = zip("XYZ", (*(plane_metadata.pixel_size or (None, None)), plane_metadata.z_spacing), strict=True)
    attributes: dict[str, Any] = {f"PhysicalSize{axis}": size for axis, size in sizes if size}
    if plane_metadata.channel_names:
        attributes["Channel"] = {"Name": list(map(_to_printable_text, plane_metadata.channel_names))}
    if first_plane.description:
        attributes["Description"] = _to_printable_text(first_plane.description)
    xml = tifffile.OmeXml(Creator=SOFTWARE_NAME, UUID=str(_compute_uuid(first_plane)))
    shape, stored_shape = tuple(axes.values()), (len(planes), 1, 1, height, width, first_plane.channel_count)
    xml.addimage(first_plane.dtype, shape, stored_shape, axes="".join(axes), **attributes)
    return xml.tostring(declaration=True).encode("ascii", "xmlcharrefreplace")


def _to_printable_text(text: str) -> str:
    """XML cannot represent control characters."""
    return "".join(char if char.isprintable() else " " for char in text)


def _compute_uuid(image: TiledImage) -> uuid.UUID:
    """Return a deterministic UUID. The hashed text, including its spelling, determines the bytes of the file."""
    canvas, fingerprints = image.canvas, [photo.fingerprint for photo in image.alignment.photos]
    hashed_text = (
        f"(Canvas(projection={canvas.projection!r}, focal={canvas.focal!r}, centre={canvas.center!r}, "
        f"size={canvas.size!r}, view={canvas.view!r}), {fingerprints!r})"
    )
    return uuid.uuid5(uuid.NAMESPACE_OID, hashed_text)
