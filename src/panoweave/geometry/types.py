"""Type aliases for the arrays passed between stages."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Points: TypeAlias = NDArray[Any]  # (..., 2): x right, y down; integer pixel centers
Rays: TypeAlias = NDArray[Any]  # (..., 3): x right, y down, z forward; any positive length
Matrix: TypeAlias = NDArray[Any]  # (3, 3) or (..., 3, 3)
Image: TypeAlias = NDArray[Any]  # (height, width) or RGB (height, width, 3); any dtype
Size: TypeAlias = tuple[int, int]  # width, height
Pair: TypeAlias = tuple[int, int]  # photo indices, the smaller first
