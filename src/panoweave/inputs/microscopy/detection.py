"""A test from headers alone for whether a photo may come from a microscope or scanner stage."""

from panoweave.model.photo import Photo, StageLocation


def may_be_stage_tile(photo: Photo) -> bool:
    """Return whether `photo` has a stage location, or has no focal length and is gray or a TIFF."""
    is_tiff = photo.path is not None and photo.path.suffix.lower() in (".tif", ".tiff")
    is_technical = photo.is_gray or is_tiff or bool(photo.planes)
    return photo.stage_location != StageLocation() or (is_technical and not photo.capture.focal_length)
