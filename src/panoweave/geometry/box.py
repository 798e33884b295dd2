"""Axis-aligned rectangles with integer pixel coordinates."""

from typing import NamedTuple

import cv2
import numpy as np

from panoweave.geometry.types import Array, Size


class Box(NamedTuple):
    left: int
    top: int
    right: int  # exclusive, as is `bottom`
    bottom: int

    @staticmethod
    def from_size(size: Size) -> "Box":
        return Box(0, 0, *size)

    @staticmethod
    def from_mask(mask: Array) -> "Box":
        """Return the bounding box of the nonzero pixels of a bool or uint8 `mask`."""
        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        return Box(left, top, left + width, top + height)

    @property
    def size(self) -> Size:
        return self.right - self.left, self.bottom - self.top

    @property
    def area(self) -> int:
        return max(0, self.right - self.left) * max(0, self.bottom - self.top)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def get_relative_slices(self, outer_box: "Box") -> tuple[slice, slice]:
        """Return the (row, column) slices of this box in an array that covers `outer_box`."""
        left, top, right, bottom = self
        return slice(top - outer_box.top, bottom - outer_box.top), slice(left - outer_box.left, right - outer_box.left)

    def intersect_box(self, other: "Box") -> "Box":
        left, top = max(self.left, other.left), max(self.top, other.top)
        return Box(left, top, max(left, min(self.right, other.right)), max(top, min(self.bottom, other.bottom)))

    def add_margin(self, margin: int) -> "Box":
        return Box(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def add_offset(self, x: int, y: int) -> "Box":
        return Box(self.left + x, self.top + y, self.right + x, self.bottom + y)

    def scale_coordinates(self, factor: int) -> "Box":
        return Box(self.left * factor, self.top * factor, self.right * factor, self.bottom * factor)

    def get_cell_range(self, cell_size: int) -> "Box":
        """Return the index range of the grid cells, `cell_size` pixels wide, that this box intersects."""
        return Box(
            self.left // cell_size, self.top // cell_size, -(-self.right // cell_size), -(-self.bottom // cell_size)
        )

    def get_node_range(self, node_spacing: int) -> "Box":
        """Return `get_cell_range` with a margin of one: the grid nodes that enclose every pixel of this box."""
        left, top, right, bottom = self
        return Box(
            left // node_spacing - 1, top // node_spacing - 1, 1 - -right // node_spacing, 1 - -bottom // node_spacing
        )


EMPTY_BOX = Box(0, 0, 0, 0)
