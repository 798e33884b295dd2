"""Export of panoramas as one downloadable file: an image, a project or a ZIP archive."""

import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from panoweave.errors import PanoweaveError, UsageError
from panoweave.inputs.masks import get_mask_paths
from panoweave.model.photo import Photo, normalize_name
from panoweave.panorama import Panorama
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import translate_write_errors
from panoweave.runtime.job import StageName
from panoweave.web.editing.item import PanoramaItem
from panoweave.web.editing.projects import ARCHIVED_PROJECT_NAME, relocate_files
from panoweave.web.editing.registration import catch_errors
from panoweave.web.storage.file_store import FileStore, make_portable_name


class ExportFormat(NamedTuple):
    suffix: str
    title: str
    description: str
    is_for_sharing: bool = False  # written without the location
    photo_directory: str | None = None  # for a project: the path from it to its photos


EXPORT_FORMATS = {
    "jpg": ExportFormat(".jpg", "JPEG", "for sharing, without location", is_for_sharing=True),
    "png": ExportFormat(".png", "PNG", "lossless, transparent where no photo covers"),
    "tif": ExportFormat(".tif", "TIFF", "lossless, at any size and depth"),
    "webp": ExportFormat(".webp", "WebP", "smaller than JPEG, without location", is_for_sharing=True),
    "avif": ExportFormat(".avif", "AVIF", "smaller still, and slow to write", is_for_sharing=True),
    "html": ExportFormat(".html", "Web page", "a viewer with its tiles, for any host", is_for_sharing=True),
    "psd": ExportFormat(".psd", "Photoshop", "one masked layer per photo"),
    "psb": ExportFormat(".psb", "Photoshop large", "the same, beyond 30,000 pixels"),
    "exr": ExportFormat(".exr", "OpenEXR", "linear light, for HDR"),
    "hdr": ExportFormat(".hdr", "Radiance HDR", "linear light, for 3D lighting"),
    "ome": ExportFormat(".ome.tif", "OME-TIFF", "with channels, for Fiji and QuPath"),
    "zarr": ExportFormat(".ome.zarr", "OME-Zarr", "for microscopy viewers"),
    "zip": ExportFormat(".json", "Project with photos", "includes the original files", photo_directory="photos"),
    "json": ExportFormat(".json", "Project alone", "to save beside the photos", photo_directory=""),
    "pto": ExportFormat(".pto", "Hugin project", "to save beside the photos", photo_directory=""),
}


def export_items(
    items: Sequence[PanoramaItem], format_name: str, file_store: FileStore, output_directory: Path, executor: Executor
) -> tuple[Path | None, list[str]]:
    """Write `items` into the empty `output_directory`, each under the name of its card.

    Return the path of the file to download, if any item was written, and one message per item that failed.
    """
    if format_name not in EXPORT_FORMATS or not items:
        raise UsageError(f"Export requires a panorama and a format from {', '.join(EXPORT_FORMATS)}.")
    spec, stems = EXPORT_FORMATS[format_name], list(_generate_stems(items))
    files: dict[Path, Path] = {}  # by name in the archive
    failures = []
    for index, (item, stem) in enumerate(zip(items, stems, strict=True)):
        (directory := output_directory / str(index)).mkdir()
        name = ARCHIVED_PROJECT_NAME if spec.photo_directory and len(items) == 1 else stem + spec.suffix
        with catch_errors() as errors:
            files |= _export_item(item.panorama, spec, directory / name, file_store, executor)
        for error in errors:
            shutil.rmtree(directory)
            failures.append(f"{item.definition.name} was not exported: {error.replace(f'{directory}{os.sep}', '')}")
    if len(files) < 2:
        return next(iter(files.values()), None), failures
    archive_stem = (stems[0] if len(items) == 1 else "panoramas") + "-project" * (spec.photo_directory is not None)
    return _write_zip(files, output_directory / f"{archive_stem}.zip", executor), failures


def _generate_stems(items: Sequence[PanoramaItem]) -> Iterator[str]:
    """Yield the card names as file names that differ on any file system."""
    used_keys = set()
    for item in items:
        name = make_portable_name(os.fsencode(item.definition.name)[:200].decode(errors="ignore")).lstrip(".") or "_"
        candidates = (name if number == 1 else f"{name} ({number})" for number in count(1))
        stem = next(candidate for candidate in candidates if normalize_name(candidate) not in used_keys)
        used_keys.add(normalize_name(stem))
        yield stem


def _export_item(
    panorama: Panorama, spec: ExportFormat, path: Path, file_store: FileStore, executor: Executor
) -> dict[Path, Path]:
    """Write `panorama` to `path`, in an empty directory. Return the files of the export by their relative path."""
    input_paths = [file for photo in panorama.photos for file in _list_input_paths(photo)]
    if spec.photo_directory != "" and (missing := next((file for file in input_paths if not file.is_file()), None)):
        raise PanoweaveError(f"{missing} is missing. Put it back, or use “Rescan” to continue without it.")
    files = {}
    if spec.photo_directory is None:
        panorama.write(path, job=executor.job, strip_location=panorama.options.strip_location or spec.is_for_sharing)
    else:
        names = {file: Path(spec.photo_directory, file_store.get_relative_path(file)) for file in input_paths}
        photos = [relocate_files(photo, lambda file: path.parent / names[file]) for photo in panorama.photos]
        Panorama(replace(panorama.alignment, photos=photos), panorama.options, panorama.get_full_canvas()).save(path)
        files = {name: file for file, name in names.items() if spec.photo_directory}
    return {file.relative_to(path.parent): file for file in sorted(path.parent.rglob("*")) if file.is_file()} | files


def _list_input_paths(photo: Photo) -> list[Path]:
    return [*photo.source_paths, *get_mask_paths(photo), *photo.decode_settings.field_paths.given_paths]


def _write_zip(files: dict[Path, Path], path: Path, executor: Executor) -> Path:
    with (
        executor.job.enter_stage(StageName.ARCHIVING),
        translate_write_errors(Path(path.name)),
        zipfile.ZipFile(path, "w", strict_timestamps=False) as archive,
    ):
        for name, file in executor.job.track_progress(files.items()):
            archive.write(file, name)
    return path
