"""The file format of a saved document. Alignments are stored as project records, so no photo is aligned again."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
from msgspec import Struct

from panoweave.errors import PanoweaveError
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Size
from panoweave.inputs.masks import MaskFile, MaskPolygon, PolygonMask
from panoweave.interchange.project import Project, create_alignment, create_project_record
from panoweave.interchange.project_schema import (
    CanvasRecord,
    FormatHeader,
    ProjectRecord,
    create_canvas,
    create_canvas_record,
)
from panoweave.model.alignment import Alignment
from panoweave.model.photo import PixelSource
from panoweave.options import Options
from panoweave.runtime.files import read_text_file, write_atomically
from panoweave.web.editing.anchoring import CropRegion
from panoweave.web.editing.document import Document, OpenedProject, UnassignedPhoto
from panoweave.web.editing.item import ItemDefinition
from panoweave.web.editing.rectification import Rectification

DOCUMENT_FORMAT: Final = "panoweave-web-document"
DOCUMENT_VERSION = 1
_UNUSED_CANVAS = Canvas("rectilinear", 1.0, (0.0, 0.0), (1, 1))  # a project record requires one


class SavedMask(Struct, omit_defaults=True):
    """A mask file, or polygons on a photo of `size`."""

    path: str | None = None
    size: Size = (0, 0)
    polygons: tuple[MaskPolygon, ...] = ()


class SavedItem(Struct):
    id: int
    name: str
    is_dormant: bool
    options: dict[str, Any]
    alignment: Any  # a `ProjectRecord`, as built-in types
    anchor: Any
    crop: tuple[list[list[float | None]], list[float]] | None  # edge rays and fractions
    rectification: tuple[list[list[float]], CanvasRecord, int | None] | None  # corners, canvas and source ID
    pinned_canvas: CanvasRecord | None


class SavedDocument(Struct):
    format: str
    version: int
    options: dict[str, Any]
    masks: dict[str, list[SavedMask]]
    control_points: list[tuple[tuple[str, str], list[list[float]]]]
    excluded_ids: frozenset[str]
    removed_ids: frozenset[str]
    opened_projects: dict[str, OpenedProject]
    unassigned_photos: dict[str, UnassignedPhoto]
    items: list[SavedItem]


class DocumentFile:
    """Reads and writes the document at `path`. The run options of a document are always those of `base_options`."""

    def __init__(self, path: Path, base_options: Options) -> None:
        self.path, self._base_options = path, base_options
        self._root = Path(path.anchor)  # paths are stored relative to it
        self._alignment_records = WeakKeyDictionary[Alignment, Any]()

    def read_document(self) -> Document:
        """Return the saved document, whose items are pending until a scan; an empty one if there is no file."""
        if not self.path.exists():
            return Document(self._base_options)
        try:
            fields = json.loads(read_text_file(self.path))
            if msgspec.convert(fields, FormatHeader).version > DOCUMENT_VERSION:
                raise PanoweaveError(f"{self.path} is from a later panoweave. Upgrade panoweave to open it.")
            return self._create_document(msgspec.convert(fields, SavedDocument))
        except (ValueError, IndexError, msgspec.MsgspecError) as error:
            raise PanoweaveError(f"{self.path} is damaged: {error}.") from None

    def write_document(self, document: Document) -> None:
        """Replace the file atomically. The standard encoder is used because it can escape any file name."""
        saved = SavedDocument(
            format=DOCUMENT_FORMAT,
            version=DOCUMENT_VERSION,
            options=_select_changed_options(document.options),
            masks={photo_id: list(map(_save_mask, masks)) for photo_id, masks in document.masks.items()},
            control_points=[(pair, rows.tolist()) for pair, rows in document.control_points.items()],
            excluded_ids=document.excluded_ids,
            removed_ids=document.removed_ids,
            opened_projects=dict(document.opened_projects),
            unassigned_photos=dict(document.unassigned_photos),
            items=[self._save_item(item, item in document.dormant_definitions) for item in document.definitions],
        )
        with write_atomically(self.path) as temporary_path, temporary_path.open("w", encoding="ascii") as file:
            temporary_path.chmod(0o600)
            file.write(json.dumps(_convert_to_builtins(saved)))
            file.flush()
            os.fsync(file.fileno())

    def _create_document(self, saved: SavedDocument) -> Document:
        return Document(
            options=self._base_options.replace_values(**saved.options),
            masks={photo_id: tuple(map(_create_mask, masks)) for photo_id, masks in saved.masks.items()},
            control_points={pair: np.array(rows) for pair, rows in saved.control_points},
            excluded_ids=saved.excluded_ids,
            removed_ids=saved.removed_ids,
            opened_projects=saved.opened_projects,
            unassigned_photos=saved.unassigned_photos,
            pending_definitions=[self._create_definition(item) for item in saved.items if not item.is_dormant],
            dormant_definitions=[self._create_definition(item) for item in saved.items if item.is_dormant],
        )

    def _save_item(self, definition: ItemDefinition, is_dormant: bool) -> SavedItem:
        crop, rectified, pinned_canvas = definition.crop, definition.rectification, definition.pinned_canvas
        rectification = None
        if rectified:
            rectification = rectified.corners.tolist(), create_canvas_record(rectified.canvas), rectified.source_id
        return SavedItem(
            id=definition.id,
            name=definition.name,
            is_dormant=is_dormant,
            options=_select_changed_options(definition.options),
            alignment=self._save_alignment(definition.alignment),
            anchor=definition.anchor and self._save_alignment(definition.anchor),
            crop=(crop.edge_rays.tolist(), crop.fractions.tolist()) if crop else None,
            rectification=rectification,
            pinned_canvas=create_canvas_record(pinned_canvas) if pinned_canvas else None,
        )

    def _create_definition(self, saved: SavedItem) -> ItemDefinition:
        rectification = None
        if saved.rectification:
            corners, canvas, source_id = saved.rectification
            rectification = Rectification(np.array(corners), create_canvas(canvas), source_id)
        return ItemDefinition(
            id=saved.id,
            name=saved.name,
            alignment=self._create_alignment(saved.alignment),
            options=self._base_options.replace_values(**saved.options),
            crop=CropRegion(*(np.array(values, float) for values in saved.crop)) if saved.crop else None,
            rectification=rectification,
            anchor=saved.anchor and self._create_alignment(saved.anchor),
            pinned_canvas=create_canvas(saved.pinned_canvas) if saved.pinned_canvas else None,
        )

    def _save_alignment(self, alignment: Alignment) -> Any:
        if alignment not in self._alignment_records:
            record = create_project_record(Project(alignment, Options(), _UNUSED_CANVAS), self._root)
            self._alignment_records[alignment] = _convert_to_builtins(record) | {"options": {}}
        return self._alignment_records[alignment]

    def _create_alignment(self, fields: Any) -> Alignment:
        return create_alignment(msgspec.convert(fields, ProjectRecord), self._root)


def _convert_to_builtins(value: Struct) -> Any:
    return msgspec.to_builtins(value, enc_hook=lambda scalar: scalar.item())


def _select_changed_options(options: Options) -> dict[str, Any]:
    defaults: Mapping[str, Any] = Options().get_group_values("alignment", "view", "image")
    return {name: getattr(options, name) for name, default in defaults.items() if getattr(options, name) != default}


def _save_mask(mask: PixelSource) -> SavedMask:
    if isinstance(mask, MaskFile):
        return SavedMask(str(mask.path))
    assert isinstance(mask, PolygonMask)
    return SavedMask(size=mask.size, polygons=mask.polygons)


def _create_mask(saved: SavedMask) -> PixelSource:
    return MaskFile(Path(saved.path)) if saved.path else PolygonMask(saved.size, saved.polygons)
