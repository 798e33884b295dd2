"""Import of project files. A project is untrusted: it can select only files of the file store, and no model."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.inputs.decoders.registry import compute_fingerprint
from panoweave.inputs.masks import MaskFile
from panoweave.inputs.unresolved import resolve_photos
from panoweave.interchange.project import Project, load_project
from panoweave.model.photo import FieldPaths, Photo
from panoweave.runtime.executor import Executor
from panoweave.web.editing.anchoring import CropRegion
from panoweave.web.editing.document import Document, OpenedProject
from panoweave.web.editing.identifiers import compute_file_id, compute_photo_id
from panoweave.web.editing.item import ItemDefinition, select_uncropped_canvas
from panoweave.web.editing.rectification import Rectification
from panoweave.web.storage.file_store import FileStore

ARCHIVED_PROJECT_NAME = "panorama.json"  # of the only project in an archive


def open_project(
    path: Path, file_store: FileStore, known_photos: Iterable[Photo], executor: Executor
) -> tuple[Project, list[str]]:
    """Return the project at `path` with its photos opened, and notes on what is ignored.

    A photo that is among `known_photos` is found by its content, under any name.
    """
    locate_file = partial(file_store.locate_file, path.parent)
    project, notes = load_project(path, locate_file)
    paths_by_fingerprint = {photo.fingerprint: photo.path for photo in known_photos}
    if not all(photo.path for photo in project.alignment.photos):
        raise PanoweaveError("It was made from arrays and refers to no photo files.")
    known_paths = {photo.path: paths_by_fingerprint.get(photo.fingerprint) for photo in project.alignment.photos}
    photos = [
        relocate_files(photo, lambda file: known_paths.get(file) or locate_file(str(file)))
        for photo in project.alignment.photos
    ]
    photos = resolve_photos(photos, executor)
    options = project.options
    if options.fill == "neural":
        options, notes = options.replace_values(fill="fast"), ["Its fill is set to Fast, since Neural loads a model."]
    return replace(project, alignment=replace(project.alignment, photos=photos), options=options), notes


def import_project(document: Document, project: Project, path: Path, executor: Executor) -> Document:
    """Return `document` with a card for `project`, unless the same content of `path` was imported before."""
    file_id, fingerprint = compute_file_id(path), compute_fingerprint([path])
    if (opened := document.opened_projects.get(file_id)) and opened.fingerprint == fingerprint:
        return document
    document = _add_card(document, project, path, executor)
    opened = OpenedProject(fingerprint, document.items[-1].definition.id)
    return replace(document, opened_projects={**document.opened_projects, file_id: opened})


def _add_card(document: Document, project: Project, path: Path, executor: Executor) -> Document:
    """Return `document` with a new card that renders like `project`, and whose framing survives later edits."""
    alignment, canvas = project.alignment, project.canvas
    item_id, default_name = document.allocate_item("Panorama")
    name = path.parent.name.removesuffix("-project") if path.name == ARCHIVED_PROJECT_NAME else path.stem
    options = (
        project.options.replace_values(crop="auto") if isinstance(project.options.crop, tuple) else project.options
    )
    definition = ItemDefinition(item_id, name or default_name, alignment, options)
    masks = {compute_photo_id(photo): photo.masks for photo in alignment.photos if photo.masks}
    document = document.with_masks(masks, executor)

    if len(alignment.photos) == 1 and alignment.is_planar:
        x, y = np.array([[0, 1, 1, 0], [0, 0, 1, 1]]) * np.array(canvas.size)[:, None] - 0.5
        corners = alignment.cameras[0].project_rays(canvas.unproject_pixels(x, y))
        return document.with_definition(replace(definition, rectification=Rectification(corners, canvas)), executor)
    automatic = document.with_definition(definition, executor)
    automatic_canvas = automatic.get_item(item_id).plan.canvas
    if automatic_canvas == canvas:
        return automatic
    if (automatic_canvas.projection, automatic_canvas.view) != (canvas.projection, canvas.view):
        view = dict(zip(("yaw", "pitch", "roll"), canvas.view, strict=True))
        definition = definition.with_options({"projection": canvas.projection, **view})
    crop = CropRegion.from_canvas(canvas, select_uncropped_canvas(alignment, canvas))
    return automatic.with_definition(replace(definition, crop=crop, pinned_canvas=canvas), executor)


def relocate_files(photo: Photo, map_path: Callable[[Path], Path]) -> Photo:
    """Return `photo` with `map_path` applied to the path of every file that it refers to."""
    settings, fields = photo.decode_settings, photo.decode_settings.field_paths
    return replace(
        photo,
        path=photo.path and map_path(photo.path),
        masks=tuple(MaskFile(map_path(mask.path)) if isinstance(mask, MaskFile) else mask for mask in photo.masks),
        decode_settings=replace(
            settings,
            channel_paths=tuple((name, map_path(path)) for name, path in settings.channel_paths),
            field_paths=FieldPaths(*(path and map_path(path) for path in (fields.flat, fields.dark))),
        ),
    )
