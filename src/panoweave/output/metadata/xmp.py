"""XMP properties that EXIF lacks: photo sphere geometry and the digital source type of inpainted images."""

import math

from panoweave.geometry.canvas import Canvas
from panoweave.inputs.decoders.header import SOFTWARE_NAME

_NAMESPACES = {
    "GPano": "http://ns.google.com/photos/1.0/panorama/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
}
_SOURCE_TYPE_URI_PREFIX = "http://cv.iptc.org/newscodes/digitalsourcetype/"


def build_photo_sphere_properties(canvas: Canvas, heading_degrees: float | None) -> dict[str, object]:
    """Return the Google Photo Sphere (GPano) properties of an equirectangular `canvas`."""
    width, height = canvas.size
    full_width = max(width, round(2 * math.pi * canvas.focal))
    full_height = max(height, round(math.pi * canvas.focal))
    left, top = (full_width - 1) / 2 - canvas.center[0], (full_height - 1) / 2 - canvas.center[1]
    pose = {} if heading_degrees is None else {"GPano:PoseHeadingDegrees": f"{round(heading_degrees, 1) % 360:.1f}"}
    return {
        **pose,
        "GPano:ProjectionType": "equirectangular",
        "GPano:UsePanoramaViewer": True,
        "GPano:StitchingSoftware": SOFTWARE_NAME,
        "GPano:FullPanoWidthPixels": full_width,
        "GPano:FullPanoHeightPixels": full_height,
        "GPano:CroppedAreaImageWidthPixels": width,
        "GPano:CroppedAreaImageHeightPixels": height,
        "GPano:CroppedAreaLeftPixels": min(max(round(left), 0), full_width - width),
        "GPano:CroppedAreaTopPixels": min(max(round(top), 0), full_height - height),
    }


def build_inpainting_properties(is_model_generated: bool) -> dict[str, object]:
    """Return the IPTC digital source type of an image that contains inpainted pixels."""
    source_type = "compositeWithTrainedAlgorithmicMedia" if is_model_generated else "compositeSynthetic"
    return {"Iptc4xmpExt:DigitalSourceType": _SOURCE_TYPE_URI_PREFIX + source_type}


def encode_packet(properties: dict[str, object]) -> bytes:
    """Return an XMP packet, or empty bytes without `properties`. Values are trusted and not escaped."""
    if not properties:
        return b""
    prefixes = sorted({name.partition(":")[0] for name in properties})
    attributes = {f"xmlns:{prefix}": _NAMESPACES[prefix] for prefix in prefixes} | properties
    attribute_text = "".join(f'\n  {name}="{value}"' for name, value in attributes.items())
    return (
        '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>\n<x:xmpmeta xmlns:x="adobe:ns:meta/">\n'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">\n'
        f'<rdf:Description rdf:about=""{attribute_text}/>\n</rdf:RDF>\n</x:xmpmeta>\n<?xpacket end="w"?>'
    ).encode()
