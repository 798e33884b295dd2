"""Discovery of photo files in directory trees, such as a camera's memory card."""

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from panoweave.errors import PanoweaveError
from panoweave.model.photo import ExcludedPhoto, compute_natural_sort_key

MAX_PHOTO_COUNT = 50_000

CAMERA_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".heic", ".heif", ".hif"}
RAW_SUFFIXES = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw"),
    *(".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw"),
}
IMAGE_SUFFIXES = {".png", ".tif", ".tiff", ".btf", ".webp", ".avif", ".bmp", ".jp2", ".pgm", ".ppm", ".czi", ".lif"}
IMAGE_SUFFIXES |= CAMERA_SUFFIXES | RAW_SUFFIXES
VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mts", ".m2ts", ".mpg", ".mpeg", ".3gp", ".wmv"}

_SYSTEM_DIRECTORY_PATTERN = re.compile(
    r"thumbs?|thumbnails?|thmbnl|thm|@eadir|__macosx|\$recycle\.bin|lost\+found|system volume information",
    re.IGNORECASE,
)
_THUMBNAIL_PATTERN = re.compile(
    r"^(?:thumb(?:nail)?|thm|tn)[-_. ](.+)\.\w+$|^(.+)[-_. ](?:thumb(?:nail)?|thm|tn)\.\w+$", re.IGNORECASE
)


def expand_wildcards(path: Path) -> list[Path]:
    """Expand a pattern such as *.jpg in `path`, since Windows shells pass it unexpanded."""
    if os.path.lexists(path) or not re.search(r"[*?]", str(path)):
        return [path]
    pattern = str(path).replace("[", "[[]")  # escape brackets, which are common in names
    return sorted(map(Path, glob.glob(pattern)), key=compute_natural_sort_key) or [path]  # noqa: PTH207 (it may be absolute)


def find_input_files(
    paths: Iterable[Path], ignored_paths: Iterable[Path], excluded_photos: list[ExcludedPhoto] | None = None
) -> list[Path]:
    """Return the files in `paths` and the images under its directories, deduplicated, in natural order.

    Unreadable subdirectories are appended to `excluded_photos`.
    """
    excluded_photos = [] if excluded_photos is None else excluded_photos
    ignored_real_paths = {path.resolve() for path in ignored_paths}
    files_by_real_path: dict[str, str] = {}
    for path in sorted(paths, key=lambda path: (_is_directory(path), compute_natural_sort_key(path))):
        entries = (
            _walk_image_files(str(path), excluded_photos) if path.is_dir() else [(str(path), os.path.realpath(path))]
        )
        for file, real_path in entries:
            files_by_real_path.setdefault(real_path, file)
            if len(files_by_real_path) > MAX_PHOTO_COUNT + len(ignored_real_paths):
                raise PanoweaveError(f"The inputs contain more than {MAX_PHOTO_COUNT:,} photos. Pass a subdirectory.")
    files = [Path(file) for real_path, file in files_by_real_path.items() if Path(real_path) not in ignored_real_paths]
    return sorted(files, key=lambda path: (compute_natural_sort_key(path), path))


def find_duplicate_raw_files(files: list[Path]) -> set[Path]:
    """Return the RAW files that the camera also saved as JPEG or HEIC."""

    def get_capture_key(path: Path) -> tuple[Path, str]:
        return path.parent, path.stem.casefold()

    developed_keys = {get_capture_key(path) for path in files if path.suffix.lower() in CAMERA_SUFFIXES}
    return {path for path in files if path.suffix.lower() in RAW_SUFFIXES and get_capture_key(path) in developed_keys}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _is_directory(path: Path) -> bool:
    """Return whether `path` is a directory. Raise `PanoweaveError` unless it is that or a regular file."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, ValueError):
        raise PanoweaveError(f"{path} does not exist.") from None
    except OSError as error:
        raise PanoweaveError(f"{path} cannot be read ({error.strerror}).") from None
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise PanoweaveError(f"{path} is neither a regular file nor a directory.")
    return stat.S_ISDIR(mode)


def _walk_image_files(root: str, excluded_photos: list[ExcludedPhoto]) -> Iterator[tuple[str, str]]:
    """Yield (path, resolved path) for each image under `root`, as strings: `Path` is too slow for huge trees."""
    pending_directories, suffixes = [root], tuple(IMAGE_SUFFIXES)
    while pending_directories:
        directory = pending_directories.pop()
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            if directory == root:
                raise PanoweaveError(f"{directory} cannot be read ({error.strerror}).") from None
            excluded_photos.append(ExcludedPhoto(directory, f"the directory cannot be read ({error.strerror})"))
            continue
        if directory != root and any(entry.name == ".panoweave" for entry in entries):
            continue  # a tile directory written by panoweave
        real_directory = os.path.realpath(directory) + os.sep
        tile_directories = {entry.name[:-4] + "_files" for entry in entries if entry.name.endswith(".dzi")}
        sibling_names = {name for entry in entries for name in (entry.name, entry.name.rpartition(".")[0])}
        for entry in entries:
            if _is_hidden(entry):
                continue
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in tile_directories and not _SYSTEM_DIRECTORY_PATTERN.fullmatch(entry.name):
                    pending_directories.append(entry.path)
            elif (
                entry.name.lower().endswith(suffixes)
                and _is_file_or_broken_link(entry)
                and not _is_thumbnail(entry.name, sibling_names)
            ):
                yield entry.path, os.path.realpath(entry.path) if entry.is_symlink() else real_directory + entry.name


def _is_file_or_broken_link(entry: os.DirEntry[str]) -> bool:
    """Accept broken symbolic links as files, so that the summary reports the missing photo."""
    return (entry.is_symlink() and not os.path.exists(entry)) or entry.is_file()  # noqa: PTH110 (it never raises)


def _is_thumbnail(name: str, sibling_names: set[str]) -> bool:
    """Match a name such as IMG_1_thumb.jpg only if IMG_1 is a sibling, since thumb_butte.jpg may be a photo."""
    name_match = _THUMBNAIL_PATTERN.match(name)
    return bool(name_match and (name_match[1] or name_match[2]) in sibling_names)


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    attributes = getattr(entry.stat(follow_symlinks=False), "st_file_attributes", 0) if os.name == "nt" else 0
    return entry.name.startswith(".") or bool(attributes & stat.FILE_ATTRIBUTE_HIDDEN)
