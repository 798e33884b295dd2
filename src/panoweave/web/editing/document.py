"""The immutable document of a session: the user's edits, and the photos and cards that they apply to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple, Self

from msgspec import field
from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.geometry.types import Array
from panoweave.model.photo import ExcludedPhoto, Photo, PixelSource
from panoweave.options import Options
from panoweave.pipeline.state import PanoramaState
from panoweave.record import Record
from panoweave.runtime.executor import Executor
from panoweave.web.editing.identifiers import compute_photo_id
from panoweave.web.editing.item import ItemDefinition, PanoramaItem, build_item


class UnassignedPhoto(NamedTuple):
    """Why registration put a photo in no panorama."""

    fingerprint: str
    reason: str
    is_usable: bool = True  # False if the photo cannot be decoded


class OpenedProject(NamedTuple):
    """The record that keeps a scan from importing a project twice."""

    fingerprint: str
    item_id: int


class Document(Record, eq=False):
    """An edit stays in its field while its photo is excluded or missing, and applies again once the photo is back."""

    options: Options  # for registration; each item has its own rendering options
    masks: Mapping[str, tuple[PixelSource, ...]] = field(default_factory=dict)  # by photo ID
    control_points: Mapping[tuple[str, str], Array] = field(default_factory=dict)  # rows of (x_a, y_a, x_b, y_b)
    excluded_ids: frozenset[str] = frozenset()  # of photos
    removed_ids: frozenset[str] = frozenset()  # of files
    opened_projects: Mapping[str, OpenedProject] = field(default_factory=dict)  # by file ID
    items: Sequence[PanoramaItem] = field(default_factory=list)
    pending_definitions: Sequence[ItemDefinition] = ()  # built by the next scan that finds their photos
    dormant_definitions: Sequence[ItemDefinition] = ()  # whose photos currently form no such panorama
    unassigned_photos: Mapping[str, UnassignedPhoto] = field(default_factory=dict)  # by photo ID

    # The results of the last scan, which are not saved.
    photos: Mapping[str, Photo] = field(default_factory=dict)  # the inputs, without masks
    unusable_files: Sequence[ExcludedPhoto] = ()
    notes: Sequence[str] = ()
    upload_count: int | None = None  # None before the first scan

    # Set for a draft, which is displayed but never saved, edited or exported. It returns the final document.
    complete: "Callable[[Executor], Document] | None" = None

    @property
    def definitions(self) -> list[ItemDefinition]:
        return [*(item.definition for item in self.items), *self.pending_definitions, *self.dormant_definitions]

    @property
    def panoramas(self) -> list[ItemDefinition]:
        """The definitions of the items that are not rectified."""
        return [item.definition for item in self.items if not item.definition.rectification]

    @cached_property
    def displayed_photos(self) -> dict[str, Photo]:
        """The inputs, and the lenses of dual-fisheye frames, by photo ID."""
        photos = (photo for item in self.items for photo in item.panorama.photos)
        return {
            **self.photos,
            **{compute_photo_id(photo): photo for photo in photos if photo.decode_settings.lens_side},
        }

    @property
    def has_photo_edits(self) -> bool:
        return any((self.masks, self.control_points, self.excluded_ids, self.removed_ids))

    def has_same_content(self, other: "Document") -> bool:
        """Return whether a scan that turned `other` into this document changed nothing that undo could revert."""
        names = ("options", "removed_ids", "items", "photos")
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def find_item(self, item_id: int | None) -> PanoramaItem | None:
        return next((item for item in self.items if item.definition.id == item_id), None)

    def get_item(self, item_id: int) -> PanoramaItem:
        if not (item := self.find_item(item_id)):
            raise PanoweaveError(f"Panorama {item_id} no longer exists.")
        return item

    def get_photo(self, photo_id: str) -> Photo:
        if photo_id not in self.displayed_photos:
            raise PanoweaveError(f"Photo {photo_id} no longer exists.")
        return self.displayed_photos[photo_id]

    def get_masked_photo(self, photo_id: str) -> Photo:
        return replace(self.get_photo(photo_id), masks=self.masks.get(photo_id, ()))

    def allocate_item(self, name_prefix: str) -> tuple[int, str]:
        """Return an unused item ID, and an unused name of the form "`name_prefix` N"."""
        used_names = {definition.name for definition in self.definitions}
        name = next(name for number in count(1) if (name := f"{name_prefix} {number}") not in used_names)
        return max((definition.id for definition in self.definitions), default=0) + 1, name

    def with_item(self, item: PanoramaItem) -> Self:
        """Return a copy in which `item` replaces every item and definition with the same ID."""
        document = self.without_items([item.definition.id])
        return replace(document, items=sorted([*document.items, item], key=lambda other: other.definition.id))

    def with_definition(
        self, definition: ItemDefinition, executor: Executor, state: PanoramaState | None = None
    ) -> Self:
        """Return a copy with an item built from `definition`. `state` may hold its gains and seams already."""
        previous = self.find_item(definition.id)
        state = previous.panorama if previous else state
        return self.with_item(build_item(definition.with_masks(self.masks), executor, state))

    def without_items(self, item_ids: Iterable[int]) -> Self:
        item_ids = set(item_ids)
        return replace(
            self,
            items=[item for item in self.items if item.definition.id not in item_ids],
            pending_definitions=[other for other in self.pending_definitions if other.id not in item_ids],
            dormant_definitions=[other for other in self.dormant_definitions if other.id not in item_ids],
        )

    def with_dormant(self, definitions: Sequence[ItemDefinition]) -> Self:
        """Return a copy that shows no card for `definitions`, but keeps their edits."""
        document = self.without_items(definition.id for definition in definitions)
        return replace(document, dormant_definitions=[*document.dormant_definitions, *definitions])

    def with_masks(self, masks: Mapping[str, tuple[PixelSource, ...]], executor: Executor) -> Self:
        """Return a copy with new `masks`, by photo ID. The items keep their framing."""
        document = replace(self, masks={key: value for key, value in {**self.masks, **masks}.items() if value})
        for item in self.items:
            if not masks.keys().isdisjoint(item.definition.photo_ids):
                document = document.with_definition(replace(item.definition, pinned_canvas=item.plan.canvas), executor)
        return document
