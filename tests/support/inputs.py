"""Small images, and helpers that load them as photos."""

import cv2
import msgspec
import numpy as np
from PIL import Image, ImageCms

from panoweave.inputs.loading import load_inputs
from panoweave.interchange.project_schema import PhotoRecord, create_photo_record, create_unresolved_photo
from panoweave.runtime.executor import start_executor

COLOR_IMAGE = cv2.resize(np.random.default_rng(0).integers(30, 226, (4, 5, 3), np.uint8), (101, 75))
GRAY_IMAGE = COLOR_IMAGE[..., 1].copy()


def load_input_set(*inputs):
    with start_executor(1) as executor:
        return load_inputs(inputs, executor)


def make_swapped_icc_profile():
    """Return an sRGB ICC profile with the red and green primaries swapped."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")


def write_images(directory, names, pixels=GRAY_IMAGE):
    """Write `pixels` plus the index of each name: as JPEG for a .jpg name, and otherwise as TIFF."""
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image_format = "JPEG" if name.lower().endswith(".jpg") else "TIFF"
        Image.fromarray(pixels + np.uint8(index)).save(directory / name, image_format)
    return directory


def round_trip_records(photos, save_directory, load_directory):
    """Serialize `photos` as a project does, and return the unresolved photos that it would load."""
    text = msgspec.json.encode([create_photo_record(photo, save_directory) for photo in photos])
    assert save_directory.name.encode() not in text
    records = msgspec.json.decode(text, type=list[PhotoRecord])
    return [create_unresolved_photo(record, load_directory) for record in records]
