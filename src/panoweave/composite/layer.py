"""A photo with its camera, gain map and seam mask."""

from collections.abc import Sequence

import cv2
import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.types import Array
from panoweave.imaging.raster import Raster
from panoweave.imaging.resampling import sample_smooth_image
from panoweave.inputs.preview import get_preview, is_masked
from panoweave.model.photo import MAX_CONTENT_ORDERED_COUNT, Photo
from panoweave.runtime.cache import CacheKey, CacheOwner, get_pixel_cache

SIGNED_DISTANCE_OFFSET = 128  # stored value of distance 0; one unit is one raster pixel


class Layer(CacheOwner):
    """A photo prepared for compositing. All data is in photo coordinates, so it is valid for any canvas.

    Each `coordinate_map` parameter is a float32 array of full-resolution photo pixel coordinates.
    """

    photo_index: int  # into the photos of the alignment
    photo: Photo
    camera: Camera
    gain_map: Array | None = None  # float32 gains on stored values; square grid, corner to corner
    seam_mask: Raster | None = None  # 255 hides lower layers, 0 shows them; None is all 255

    @property
    def signed_distance(self) -> Raster | None:
        """The signed distance to the mask or image circle boundary; None if every pixel is valid."""
        if not self.camera.lens.circle_radius and not is_masked(self.photo):
            return None
        key: CacheKey[Raster] = CacheKey("signed_distance", self.camera.lens)
        return get_pixel_cache().get_or_create(self.photo, key, self._compute_signed_distance)

    def sample_gain(self, coordinate_map: Array) -> Array:
        assert self.gain_map is not None
        scale_x, scale_y = ((len(self.gain_map) - 1) / (length - 1) for length in self.photo.size)
        return sample_smooth_image(self.gain_map, coordinate_map, (scale_x, scale_y), (0, 0))

    def compute_valid_mask(self, coordinate_map: Array, inset: float = 0.0) -> Array:
        """Return 255 at least `inset` photo pixels inside the valid area, else 0. `inset` may be negative."""
        width, height = self.photo.size
        valid_mask: Array = cv2.inRange(
            coordinate_map, (inset - 0.5, inset - 0.5), (width - 0.5 - inset, height - 0.5 - inset)
        )
        if radius := self.camera.lens.circle_radius:  # exact, since `signed_distance` has steps of several pixels
            offsets = cv2.subtract(coordinate_map, np.r_[self.camera.lens.principal_point, 0, 0])
            squared_radii = cv2.transform(cv2.multiply(offsets, offsets), np.ones((1, 2)))
            valid_mask &= cv2.inRange(squared_radii, (0,), (max(radius - 0.5 - inset, 0) ** 2,))
        if is_masked(self.photo) and (signed_distance := self.signed_distance):
            threshold = min(max(SIGNED_DISTANCE_OFFSET + inset * signed_distance.scale, 1), 255)
            valid_mask &= cv2.inRange(signed_distance.sample_points(coordinate_map), (threshold,), (255,))
        return valid_mask

    def _compute_signed_distance(self) -> Raster:
        preview, lens = get_preview(self.photo), self.camera.lens
        gray = preview.gray
        valid_mask = preview.valid_mask.pixels if preview.valid_mask else np.full_like(gray.pixels, 255)
        if lens.circle_radius:
            x, y = np.rint(gray.from_photo(lens.principal_point)).astype(int).tolist()
            circle_mask = cv2.circle(
                np.zeros_like(valid_mask), (x, y), int(lens.circle_radius * gray.scale), (255,), -1
            )
            valid_mask = valid_mask & circle_mask
        inner_distance, outer_distance = (
            cv2.distanceTransform(mask, cv2.DIST_L2, 3).clip(0, 127) for mask in (valid_mask, ~valid_mask)
        )
        return gray.replace_pixels((SIGNED_DISTANCE_OFFSET + inner_distance - outer_distance).astype(np.uint8))


def get_canonical_order(photos: Sequence[Photo]) -> list[int]:
    """Return indices of `photos` that do not depend on the input order.

    Arrays and small sets of files are sorted by fingerprint, so that file names have no effect either.
    """
    is_small = len(photos) <= MAX_CONTENT_ORDERED_COUNT
    fingerprints = [photo.fingerprint.partition("#")[0] if is_small or not photo.path else "" for photo in photos]
    return sorted(range(len(photos)), key=fingerprints.__getitem__)
