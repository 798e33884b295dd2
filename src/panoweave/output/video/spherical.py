"""Marks an MP4 or QuickTime file as a 360° video (Google's Spherical Video V1)."""

import os
import struct
import uuid
from pathlib import Path

from panoweave.geometry.canvas import Canvas
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.inputs.video_track import find_boxes

_BOX_UUID = uuid.UUID("ffcc8263-f855-4a93-8814-587a02521fdd")


def add_spherical_metadata(path: Path, canvas: Canvas) -> None:
    """Append the metadata of the equirectangular `canvas` to the first track. The movie box must be the last box."""
    (width, height), full_height = canvas.size, canvas.size[0] // 2
    fields = {
        "Spherical": "true",
        "Stitched": "true",
        "StitchingSoftware": SOFTWARE_NAME,
        "ProjectionType": "equirectangular",
        "FullPanoWidthPixels": width,
        "FullPanoHeightPixels": full_height,
        "CroppedAreaImageWidthPixels": width,
        "CroppedAreaImageHeightPixels": height,
        "CroppedAreaLeftPixels": 0,
        "CroppedAreaTopPixels": round((full_height - 1) / 2 - canvas.center[1]),
    }
    xml = (
        '<?xml version="1.0"?><rdf:SphericalVideo xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" '
        'xmlns:GSpherical="http://ns.google.com/videos/1.0/spherical/">'
        + "".join(f"<GSpherical:{name}>{value}</GSpherical:{name}>" for name, value in fields.items())
        + "</rdf:SphericalVideo>"
    ).encode()
    box = struct.pack(">I4s16s", 24 + len(xml), b"uuid", _BOX_UUID.bytes) + xml
    with path.open("r+b") as stream:
        movie = next(find_boxes(stream, range(stream.seek(0, os.SEEK_END)), b"moov"))
        track = next(find_boxes(stream, movie, b"trak"))
        stream.seek(track.stop)
        remainder = stream.read()
        stream.seek(track.stop)
        stream.write(box + remainder)
        for payload in (movie, track):
            stream.seek(payload.start - 8)
            stream.write(struct.pack(">I", 8 + len(payload) + len(box)))
