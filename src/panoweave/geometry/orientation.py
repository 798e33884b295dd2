"""The eight EXIF orientations."""

from typing import NamedTuple

import numpy as np

from panoweave.geometry.types import Array, Points, Size


class Orientation(NamedTuple):
    """The operations, in field order, that transform a stored image to an upright one."""

    transposed: bool = False
    mirror_x: bool = False
    mirror_y: bool = False

    @staticmethod
    def from_exif(code: int) -> "Orientation":
        return Orientation(code in (5, 6, 7, 8), code in (2, 3, 6, 7), code in (3, 4, 7, 8))

    @property
    def is_mirrored(self) -> bool:
        return self.transposed ^ self.mirror_x ^ self.mirror_y

    @property
    def matrix(self) -> Array:
        """The orthogonal 2 × 2 matrix from stored to upright offsets, relative to the image center."""
        signs = np.diag([-1.0 if self.mirror_x else 1.0, -1.0 if self.mirror_y else 1.0])
        return signs[:, ::-1] if self.transposed else signs

    def transform_size(self, size: Size) -> Size:
        """Convert a stored `size` to the upright size, or the reverse."""
        return size[::-1] if self.transposed else size

    def to_upright(self, points: Points, upright_size: Size) -> Points:
        offsets = points - _compute_center(self.transform_size(upright_size))
        upright_points: Points = offsets @ self.matrix.T + _compute_center(upright_size)
        return upright_points

    def to_stored(self, points: Points, upright_size: Size) -> Points:
        offsets = points - _compute_center(upright_size)
        stored_points: Points = offsets @ self.matrix + _compute_center(self.transform_size(upright_size))
        return stored_points


def _compute_center(size: Size) -> Points:
    return np.array([(side - 1) / 2 for side in size])
