"""Output to a directory: names derived from the photos, and a manifest that lets a later run skip unchanged work."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.inputs.decoders.registry import compute_fingerprint
from panoweave.inputs.masks import get_mask_paths
from panoweave.model.photo import Photo, argsort_by_capture_time
from panoweave.output.layers import check_layer_paths
from panoweave.output.paths import append_to_stem, get_suffix
from panoweave.pipeline.output_paths import OutputPaths
from panoweave.pipeline.state import PanoramaState
from panoweave.runtime.files import write_atomically

logger = logging.getLogger(__name__)

MANIFEST_NAME = ".panoweave-batch.json"
_MAX_STEM_BYTES = 100  # per photo, so that a name of two stems fits in 255 bytes


class ManifestEntry(msgspec.Struct, frozen=True):
    """What an output file was made from, and its digest when it was written."""

    fingerprints: tuple[str, ...]  # of the photos
    option_digest: str
    file_digest: str


class BatchOutputPaths(OutputPaths):
    """The outputs of several panoramas, each named after its photos."""

    image_paths: Sequence[Path] = ()

    def add_panorama_number(self, panorama_number: int) -> OutputPaths:
        image_path = self.image_paths[panorama_number - 1]
        name = image_path.name.removesuffix(get_suffix(image_path))
        paths = {kind: append_to_stem(path, name) for kind, path in self.paths.items()}
        paths.pop("report", None)
        paths["output"] = image_path
        derived_kinds = frozenset(paths)
        if panorama_number == 1 and "report" in self.paths:
            paths["report"] = self.paths["report"]
        return OutputPaths(paths, derived_kinds)


class BatchDirectory:
    """An output directory with its manifest."""

    def __init__(self, directory: Path, suffix: str) -> None:
        self._directory, self._suffix = directory, suffix
        try:
            self._entries = msgspec.json.decode((directory / MANIFEST_NAME).read_bytes(), type=dict[str, ManifestEntry])
        except FileNotFoundError:
            self._entries = {}
        except msgspec.DecodeError as error:
            raise PanoweaveError(f"{directory / MANIFEST_NAME} is damaged ({error}). Delete it.") from None

    def name_outputs(self, states: Sequence[PanoramaState]) -> list[Path]:
        """Return one path per panorama. Equal names, from different source directories, get a digest suffix."""
        names = [_name_panorama(state.alignment.photos) for state in states]
        counts, paths = Counter(name.casefold() for name in names), []
        for fingerprints, name in zip(map(_list_fingerprints, states), names, strict=True):
            entry = self._entries.get(name + self._suffix)
            is_unique = counts[name.casefold()] == 1 or (entry is not None and entry.fingerprints == fingerprints)
            if entry and set(entry.fingerprints).isdisjoint(fingerprints):
                is_unique = False  # an earlier run wrote this name for other photos
            digest_suffix = "" if is_unique else f"-{_compute_digest(fingerprints)[:6]}"
            paths.append(self._directory / f"{name}{digest_suffix}{self._suffix}")
        return paths

    def is_up_to_date(self, state: PanoramaState, path: Path) -> bool:
        """Whether `path` was rendered from the same photos and options. The user may have edited it since."""
        entry = self._entries.get(path.name)
        sources = (_list_fingerprints(state), _compute_option_digest(state))
        return entry is not None and path.exists() and (entry.fingerprints, entry.option_digest) == sources

    def prepare_output(self, state: PanoramaState, path: Path, other_outputs: OutputPaths) -> PanoramaState:
        """Return `state`, with `force` set if `path` may be updated. Raise an error if a file may not be replaced."""
        outputs = BatchOutputPaths(other_outputs.paths, image_paths=[path]).add_panorama_number(1)
        is_updatable = self._is_updatable(state, path)
        logger.debug("batch output: path=%s is_updatable=%s", path, is_updatable)
        checked_paths = {kind: path for kind, path in outputs.paths.items() if kind != "output" or not is_updatable}
        replace(outputs, paths=checked_paths).check_writable(state.input_paths, state.options.force)
        if "layers" in outputs.paths:
            check_layer_paths(state.alignment, outputs.paths["layers"], state.input_paths, state.options.force)
        return replace(state, options=state.options.replace_values(force=True)) if is_updatable else state

    def record_output(self, state: PanoramaState, path: Path) -> None:
        file_digest = compute_fingerprint([path]) if path.is_file() else ""  # a format may be a directory
        self._entries[path.name] = ManifestEntry(_list_fingerprints(state), _compute_option_digest(state), file_digest)
        with write_atomically(self._directory / MANIFEST_NAME) as temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(self._entries))

    def _is_updatable(self, state: PanoramaState, path: Path) -> bool:
        """Whether `path` is an unedited output, made with the same options."""
        entry = self._entries.get(path.name)
        if not (entry and path.is_file()):
            return False
        return (entry.option_digest, entry.file_digest) == (_compute_option_digest(state), compute_fingerprint([path]))


def _name_panorama(photos: Sequence[Photo]) -> str:
    """Return the stems of the first and last photo in capture order, or one stem if they are the same file."""
    order = argsort_by_capture_time(list(photos))
    stems = (os.fsencode(Path(photos[index].name).stem)[:_MAX_STEM_BYTES] for index in (order[0], order[-1]))
    return "-".join(dict.fromkeys(stem.decode(errors="ignore") for stem in stems))


def _list_fingerprints(state: PanoramaState) -> tuple[str, ...]:
    return tuple(sorted(photo.fingerprint for photo in state.alignment.photos))


def _compute_option_digest(state: PanoramaState) -> str:
    """Return a digest of the options that determine the image, and of the content of the files that they name."""
    values = state.options.content_options
    paths = {path for photo in state.alignment.photos for path in get_mask_paths(photo)}
    paths |= {Path(value) for value in values.values() if isinstance(value, str)} & state.input_paths
    return _compute_digest([repr(values), *sorted(compute_fingerprint([path]) for path in paths)])


def _compute_digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(texts)).encode()).hexdigest()
