"""Brings a document up to date with the files of the file store."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from panoweave.inputs.loading import load_inputs
from panoweave.inputs.masks import get_mask_paths
from panoweave.inputs.unresolved import resolve_photos
from panoweave.interchange.project import Project
from panoweave.model.photo import ExcludedPhoto, Photo
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName
from panoweave.web.editing.document import Document, UnassignedPhoto
from panoweave.web.editing.identifiers import compute_file_id, compute_input_id, compute_photo_id
from panoweave.web.editing.item import ItemDefinition
from panoweave.web.editing.projects import import_project, open_project
from panoweave.web.editing.registration import catch_errors, realign_photos
from panoweave.web.storage.file_store import FileStore


def scan_files(document: Document, file_store: FileStore, executor: Executor, realigns_all: bool = False) -> Document:
    """Return `document` with the current files. Unless `realigns_all`, only new and changed photos are aligned."""
    with executor.job.enter_stage(StageName.READING):
        document, projects = _load_files(document, file_store, executor)
    document, lost_ids = _update_items(document, executor)
    for path, project in projects.items():
        with catch_errors() as errors:
            document = import_project(document, project, path, executor)
        failures = [ExcludedPhoto(str(path), error) for error in errors]
        document = replace(document, unusable_files=[*document.unusable_files, *failures])
    if realigns_all:
        return realign_photos(document, document.photos.keys(), executor)
    document, new_ids = _find_new_photos(document)
    return realign_photos(document, new_ids | lost_ids, executor) if new_ids else document


def _load_files(document: Document, file_store: FileStore, executor: Executor) -> tuple[Document, dict[Path, Project]]:
    """Return `document` with the photos of `file_store`, and the projects that could be opened."""

    def is_removed(path: Path) -> bool:
        return compute_file_id(path) in document.removed_ids

    upload_count = len(file_store.uploaded_paths)
    input_set = file_store.load_input_set(is_removed, executor)
    unusable_files, notes, projects = list(input_set.excluded_photos), list(input_set.notes), {}
    for path in file_store.project_paths:
        if not is_removed(path):
            with catch_errors() as errors:
                projects[path], project_notes = open_project(path, file_store, input_set.photos, executor)
                notes += [f"{path.name}: {note}" for note in project_notes]
            unusable_files += [ExcludedPhoto(str(path), error) for error in errors]

    photos = {compute_photo_id(photo): photo for photo in input_set.photos}
    for photo in (photo for project in projects.values() for photo in project.alignment.photos):
        for path in [*get_mask_paths(photo), *photo.decode_settings.field_paths.given_paths]:
            photos.pop(compute_file_id(path), None)
        if compute_input_id(photo) not in photos and not any(map(is_removed, photo.source_paths)):
            photos[compute_input_id(photo)] = _open_input(photo, executor)
    photos = {
        key: document.photos[key] if _has_input(document.photos, photo) else photo for key, photo in photos.items()
    }
    return replace(
        document, photos=photos, unusable_files=unusable_files, notes=notes, upload_count=upload_count
    ), projects


def _open_input(photo: Photo, executor: Executor) -> Photo:
    """Return the input that a project's `photo` comes from."""
    if photo.decode_settings.lens_side:
        frames = load_inputs(photo.source_paths, executor).photos
        return next((frame for frame in frames if compute_photo_id(frame) == compute_input_id(photo)), photo)
    return replace(photo, masks=())


def _has_input(inputs: Mapping[str, Photo], photo: Photo) -> bool:
    """Return whether `inputs` contain the input of `photo`, with unchanged content."""
    match = inputs.get(compute_input_id(photo))
    return match is not None and match.fingerprint == photo.fingerprint


def _update_items(document: Document, executor: Executor) -> tuple[Document, set[str]]:
    """Build the pending items and hide those that lost a photo. Return the document and the photo IDs of the latter."""
    lost_ids: set[str] = set()
    for definition in [*(item.definition for item in document.items), *document.pending_definitions]:
        is_intact = all(_has_input(document.photos, photo) for photo in definition.alignment.photos)
        if is_intact and not document.find_item(definition.id):
            with catch_errors():
                document = document.with_definition(_resolve_definition(definition, executor), executor)
        if is_intact and document.find_item(definition.id):
            continue
        if definition.rectification and not definition.rectification.source_id:
            document = document.without_items([definition.id])
            document = replace(document, pending_definitions=[*document.pending_definitions, definition])
        else:
            document, lost_ids = document.with_dormant([definition]), lost_ids | definition.input_ids
    return document, lost_ids


def _resolve_definition(definition: ItemDefinition, executor: Executor) -> ItemDefinition:
    photos = resolve_photos(definition.alignment.photos, executor)
    return replace(definition, alignment=replace(definition.alignment, photos=photos))


def _find_new_photos(document: Document) -> tuple[Document, set[str]]:
    """Return `document` without new copies of assigned photos, and the IDs of the photos that need registration."""
    assigned_ids = {photo_id for definition in document.panoramas for photo_id in definition.input_ids}
    originals = {document.photos[photo_id].fingerprint: document.photos[photo_id] for photo_id in sorted(assigned_ids)}
    photos, unusable_files, new_ids = dict(document.photos), list(document.unusable_files), set()
    for photo_id, photo in document.photos.items():
        previous = document.unassigned_photos.get(photo_id, UnassignedPhoto("", ""))
        if photo_id in assigned_ids or photo_id in document.excluded_ids or previous.fingerprint == photo.fingerprint:
            continue
        if (original := originals.get(photo.fingerprint)) and original.path != photo.path:
            unusable_files.append(ExcludedPhoto(photos.pop(photo_id).name, f"it is a copy of {original.name}"))
        else:
            new_ids.add(photo_id)
    return replace(document, photos=photos, unusable_files=unusable_files), new_ids
