"""The IDs by which the client and the saved document refer to files and photos. They depend only on names."""

import hashlib
import os
from pathlib import Path

from msgspec.structs import replace

from panoweave.model.photo import Photo


def compute_file_id(path: Path | str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:12]


def compute_photo_id(photo: Photo) -> str:
    return compute_file_id(photo.name)


def compute_input_id(photo: Photo) -> str:
    """Return the ID of the input that `photo` comes from: for one lens of a dual-fisheye frame, that of the frame."""
    if photo.decode_settings.lens_side:
        photo = replace(photo, decode_settings=replace(photo.decode_settings, lens_side=None))
    return compute_photo_id(photo)
