"""The values that define a panorama, and the memo of the stages that follow alignment."""

import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from msgspec import field
from msgspec.structs import replace

from panoweave.geometry.canvas import Canvas
from panoweave.inputs.loading import InputSet
from panoweave.inputs.masks import get_mask_paths
from panoweave.model.alignment import Alignment
from panoweave.options import Options
from panoweave.record import Record
from panoweave.runtime.cache import PixelCache

Result = TypeVar("Result")


class StageMemo:
    """Stage results for one alignment, keyed by the settings that each depends on. Thread-safe."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty memo."""
        return StageMemo, ()

    def get_result(self, key: Hashable) -> Any | None:
        return self._results.get(key)

    def get_or_compute(self, key: Hashable, compute_result: Callable[[], Result]) -> Result:
        """Return the result for `key`. Concurrent callers wait for one call of `compute_result`."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._results:
                self._results[key] = compute_result()
            return cast(Result, self._results[key])


class PanoramaState(Record, eq=False):
    """The input of the rendering stages. States with the same `alignment` share `memo`; derived ones share `cache`."""

    alignment: Alignment
    options: Options
    fixed_canvas: Canvas | None = None  # at full resolution; if None, `options` select the canvas
    auxiliary_paths: frozenset[Path] = frozenset()  # inputs other than the photos and masks of `alignment`
    input_photo_count: int = 0  # of the input set, including excluded photos
    notes: list[str] = field(default_factory=list)  # unsupported features of the loaded project
    cache: PixelCache = field(default_factory=PixelCache)
    memo: StageMemo = field(default_factory=StageMemo)

    @property
    def input_paths(self) -> frozenset[Path]:
        """The files that no output may replace."""
        return self.auxiliary_paths.union(
            [Path(self.options.nadir)] if self.options.nadir else [],
            *(
                photo.source_paths + get_mask_paths(photo) + photo.decode_settings.field_paths.given_paths
                for photo in self.alignment.photos
            ),
        )

    def replace_photos(self, input_set: InputSet, full_canvas: Canvas) -> Self:
        """Return a state with the photos of `input_set` on `full_canvas`. Gains and seams are solved again."""
        return replace(
            self,
            alignment=replace(self.alignment, photos=input_set.photos),
            fixed_canvas=full_canvas,
            auxiliary_paths=self.input_paths.union(input_set.paths),
            memo=StageMemo(),
        )
