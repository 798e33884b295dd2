"""The edits that the client can request. Each is a JSON object with camel-case keys; `kind` is its class name."""

from typing import Annotated, ClassVar, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from panoweave.calibration.rectification import compute_rectification
from panoweave.errors import PanoweaveError
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.interchange.control_points import validate_control_points
from panoweave.model.alignment import Alignment
from panoweave.runtime.executor import Executor
from panoweave.web.controls import validate_editable_options
from panoweave.web.editing.anchoring import MIN_CROP_SIZE, CropRegion, locate_canvas
from panoweave.web.editing.document import Document
from panoweave.web.editing.gestures import (
    BrushMode,
    apply_brush_stroke,
    project_stroke,
    rotate_view_by_drag,
    straighten_view,
)
from panoweave.web.editing.identifiers import compute_input_id
from panoweave.web.editing.item import ItemDefinition, PanoramaItem
from panoweave.web.editing.rectification import Rectification, rectify_panorama
from panoweave.web.editing.registration import realign_photos
from panoweave.web.editing.scanning import scan_files
from panoweave.web.preview.inspection import find_source_photo_id
from panoweave.web.storage.file_store import FileStore

PixelCoordinate: TypeAlias = Annotated[float, Meta(ge=-1e7, le=1e7)]
PixelPoint: TypeAlias = tuple[PixelCoordinate, PixelCoordinate]
PointPair: TypeAlias = tuple[PixelCoordinate, PixelCoordinate, PixelCoordinate, PixelCoordinate]
Corners: TypeAlias = tuple[PixelPoint, PixelPoint, PixelPoint, PixelPoint]
StrokePath: TypeAlias = Annotated[list[PixelPoint], Meta(min_length=1)]
StrokeRadius: TypeAlias = Annotated[float, Meta(gt=0, le=1e7)]
OptionValue: TypeAlias = str | float | int | bool | None


class Edit(msgspec.Struct, frozen=True, tag=True, tag_field="kind", rename="camel", forbid_unknown_fields=True):
    """Base class of edits. `label` is shown in progress reports and in the undo history."""

    label: ClassVar[str]

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        """Return a copy of `document` with this edit applied."""
        raise NotImplementedError


class ItemEdit(Edit, frozen=True):
    """Base class of edits that change the definition of one item."""

    item_id: int

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        return document.with_definition(self.redefine_item(document.get_item(self.item_id)), executor)

    def redefine_item(self, item: PanoramaItem) -> ItemDefinition:
        raise NotImplementedError


class DetectPanoramas(Edit, frozen=True):
    """A scan of the file store. New alignment `options` align every photo again."""

    label = "Detecting panoramas"
    options: dict[str, OptionValue] = {}
    restored_file_ids: frozenset[str] = frozenset()

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        validate_editable_options(self.options, "alignment")
        options = document.options.replace_values(**self.options)
        item_ids = {definition.id for definition in document.definitions}
        opened_projects = {  # a project whose card was removed opens again when it is dropped again
            file_id: opened
            for file_id, opened in document.opened_projects.items()
            if file_id not in self.restored_file_ids or opened.item_id in item_ids
        }
        removed_ids = document.removed_ids - self.restored_file_ids
        edited = replace(document, options=options, removed_ids=removed_ids, opened_projects=opened_projects)
        return scan_files(edited, file_store, executor, realigns_all=options != document.options)


class RemoveFiles(Edit, frozen=True):
    """Takes files off the page. No file in the served directory is deleted."""

    label = "Removing files"
    file_ids: frozenset[str]

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        return scan_files(replace(document, removed_ids=document.removed_ids | self.file_ids), file_store, executor)


class RenameItem(Edit, frozen=True):
    label = "Renaming"
    item_id: int
    name: Annotated[str, Meta(max_length=60)]

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        if not (name := " ".join(self.name.split())):
            raise PanoweaveError("The name cannot be empty.")
        item = document.get_item(self.item_id)
        return document.with_item(replace(item, definition=replace(item.definition, name=name)))


class RemoveItem(Edit, frozen=True):
    """Removes a rectified image, or one of several cards of the same photos."""

    label = "Removing an image"
    item_id: int

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        return document.without_items([self.item_id])


class SetOptions(ItemEdit, frozen=True):
    label = "Setting an option"
    options: dict[str, OptionValue]
    keeps_framing: bool = False  # for a fill, which otherwise extends the automatic crop

    def redefine_item(self, item: PanoramaItem) -> ItemDefinition:
        validate_editable_options(self.options, "view", "image")
        definition = item.definition.with_options(self.options)
        if self.keeps_framing and not definition.crop:
            return definition.with_crop(CropRegion.from_canvas(item.plan.canvas, item.uncropped_canvas))
        return definition


class SetNadir(Edit, frozen=True):
    """Selects a photo of the document as the patch over the tripod, so that the client never names a path."""

    label = "Setting the nadir patch"
    item_id: int
    photo_id: str | None

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        path = document.get_photo(self.photo_id).path if self.photo_id else None
        definition = document.get_item(self.item_id).definition.with_options({"nadir": path})
        return document.with_definition(definition, executor)


class RotateView(ItemEdit, frozen=True):
    """A pointer drag that rotates the view. `start` and `end` are in pixels of the uncropped canvas."""

    label = "Rotating the view"
    start: PixelPoint
    end: PixelPoint
    is_roll: bool = False

    def redefine_item(self, item: PanoramaItem) -> ItemDefinition:
        return _set_view(item, rotate_view_by_drag(item.uncropped_canvas, self.start, self.end, self.is_roll))


class StraightenView(ItemEdit, frozen=True):
    """A line that becomes horizontal or vertical. `start` and `end` are in pixels of the uncropped canvas."""

    label = "Straightening"
    start: PixelPoint
    end: PixelPoint

    def redefine_item(self, item: PanoramaItem) -> ItemDefinition:
        return _set_view(item, straighten_view(item.uncropped_canvas, self.start, self.end))


class SetCrop(ItemEdit, frozen=True):
    """A manual crop. `box` is (left, top, right, bottom) in pixels of the uncropped canvas; None keeps an edge."""

    label = "Cropping"
    box: tuple[int | None, int | None, int | None, int | None]

    def redefine_item(self, item: PanoramaItem) -> ItemDefinition:
        uncropped = item.uncropped_canvas
        edges = zip(self.box, locate_canvas(item.plan.canvas, uncropped).tolist(), strict=True)
        box = Box(*(round(old) if new is None else new for new, old in edges))
        if min((box := box.intersect_box(Box.from_size(uncropped.size))).size) < MIN_CROP_SIZE:
            raise PanoweaveError(f"The crop must be at least {MIN_CROP_SIZE} pixels per side, not {box.size}.")
        return item.definition.with_crop(CropRegion.from_canvas(uncropped.crop_to_box(box), uncropped))


class ExcludePhoto(Edit, frozen=True):
    label = "Excluding a photo"
    photo_id: str

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        input_ids = {compute_input_id(document.get_photo(self.photo_id))}
        edited = replace(document, excluded_ids=document.excluded_ids | input_ids)
        return realign_photos(edited, input_ids, executor, can_join_others=False)


class IncludePhoto(Edit, frozen=True):
    label = "Including a photo"
    photo_id: str

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        edited = replace(document, excluded_ids=document.excluded_ids - {self.photo_id})
        return realign_photos(edited, {self.photo_id}, executor)


class PaintMask(Edit, frozen=True):
    """A stroke on a photo, in photo pixels."""

    label = "Painting a mask"
    photo_id: str
    mode: BrushMode
    path: StrokePath
    radius: StrokeRadius

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        photo = document.get_masked_photo(self.photo_id)
        masks = apply_brush_stroke(photo, self.mode, np.array(self.path), self.radius)
        return document.with_masks({self.photo_id: masks}, executor)


class PaintPanorama(Edit, frozen=True):
    """A stroke in pixels of the panorama, which masks `photo_id` or else the photo that is shown there.

    Erasing applies to every photo. Keeping one photo releases the others from being kept at the same position.
    """

    label = "Painting a mask"
    item_id: int
    mode: BrushMode
    path: StrokePath
    radius: StrokeRadius
    photo_id: str | None = None

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        item, path, masks = document.get_item(self.item_id), np.array(self.path), {}
        target_id = None if self.mode == "erase" else self.photo_id or find_source_photo_id(item, path, executor)
        for photo_id, camera in zip(item.definition.photo_ids, item.definition.alignment.cameras, strict=True):
            is_erased = self.mode != "drop" and photo_id in document.masks
            if (photo_id == target_id or is_erased) and (
                stroke := project_stroke(item.plan.canvas, camera, path, self.radius)
            ):
                mode = self.mode if photo_id == target_id else "erase"
                photo = document.get_masked_photo(photo_id)
                masks[photo_id] = apply_brush_stroke(photo, mode, *stroke, preserves_drop=self.mode == "keep")
        return document.with_masks(masks, executor)


class ClearMask(Edit, frozen=True):
    label = "Clearing a mask"
    photo_id: str

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        return document.with_masks({self.photo_id: ()}, executor)


class SetControlPoints(Edit, frozen=True):
    """Replaces a pair's control points. Each point is (x, y) in the first photo, then in the second."""

    label = "Setting control points"
    photo_ids: tuple[str, str]
    points: list[PointPair]

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        photo_a, photo_b = map(document.get_photo, self.photo_ids)
        if photo_a is photo_b or not document.photos.keys() >= set(self.photo_ids):
            raise PanoweaveError("Control points require two different photos, and no lens of a 360° camera.")
        pair_ids = set(self.photo_ids)
        control_points = {pair: rows for pair, rows in document.control_points.items() if set(pair) != pair_ids}
        if self.points:
            control_points[self.photo_ids] = np.array(self.points)
            validate_control_points(control_points[self.photo_ids], photo_a, photo_b)
        edited = replace(document, control_points=control_points, excluded_ids=document.excluded_ids - pair_ids)
        return realign_photos(edited, pair_ids, executor)


class RectifyPhoto(Edit, frozen=True):
    """Adds a rectified image of a photo, or moves the corners of the image `item_id`."""

    label = "Rectifying"
    photo_id: str
    corners: Corners
    item_id: int | None = None

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        alignment, canvas = compute_rectification(document.get_photo(self.photo_id), self.corners)
        definition = _define_rectified(document, self.item_id, alignment, Rectification(np.array(self.corners), canvas))
        return document.with_definition(definition, executor)


class RectifyPanorama(Edit, frozen=True):
    """Like `RectifyPhoto`, with `corners` in pixels of the uncropped canvas of the panorama `source_id`."""

    label = "Rectifying"
    source_id: int
    corners: Corners
    item_id: int | None = None

    def apply_to(self, document: Document, file_store: FileStore, executor: Executor) -> Document:
        source = document.get_item(self.source_id)
        corner_rays = source.uncropped_canvas.unproject_pixels(*np.array(self.corners).T)
        alignment, canvas = rectify_panorama(source.definition.alignment, corner_rays)
        rectification = Rectification(corner_rays, canvas, self.source_id)
        definition = _define_rectified(document, self.item_id, alignment, rectification)
        return document.with_definition(replace(definition, anchor=source.definition.alignment), executor)


AnyEdit: TypeAlias = (
    DetectPanoramas
    | RemoveFiles
    | RenameItem
    | RemoveItem
    | SetOptions
    | SetNadir
    | RotateView
    | StraightenView
    | SetCrop
    | ExcludePhoto
    | IncludePhoto
    | PaintMask
    | PaintPanorama
    | ClearMask
    | SetControlPoints
    | RectifyPhoto
    | RectifyPanorama
)


def _set_view(item: PanoramaItem, canvas: Canvas) -> ItemDefinition:
    """Return the definition of `item` with the view and projection of `canvas`, so that it looks as it was dragged."""
    yaw, pitch, roll = canvas.view
    return item.definition.with_options({"projection": canvas.projection, "yaw": yaw, "pitch": pitch, "roll": roll})


def _define_rectified(
    document: Document, item_id: int | None, alignment: Alignment, rectification: Rectification
) -> ItemDefinition:
    if item_id:
        return replace(document.get_item(item_id).definition, alignment=alignment, rectification=rectification)
    options = document.options.replace_values(georeference=False)
    return ItemDefinition(*document.allocate_item("Rectified"), alignment, options, rectification=rectification)
