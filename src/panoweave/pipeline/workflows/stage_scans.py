"""The steps that only microscope tiles need: loading of cycles and measured fields, and the output's description."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from panoweave.composite.composition import Composition
from panoweave.errors import UsageError
from panoweave.inputs.discovery import expand_wildcards
from panoweave.inputs.loading import Inputs, InputSet, create_unusable_photo_error, load_inputs
from panoweave.inputs.microscopy.cycles import merge_cycle_metadata
from panoweave.model.photo import Photo
from panoweave.model.tiled_image import TiledImage
from panoweave.runtime.executor import Executor


def load_cycles(inputs: Inputs, executor: Executor, ignored_paths: list[Path]) -> InputSet:
    """Load each item of `inputs` as one imaging cycle."""
    items = [inputs] if isinstance(inputs, str) or not isinstance(inputs, Iterable) else list(inputs)
    cycles = [
        cycle
        for item in items
        for cycle in (expand_wildcards(Path(item)) if isinstance(item, str | os.PathLike) else [item])
    ]
    if len(cycles) < 2:
        raise UsageError("cycles requires at least two inputs: one file or directory per imaging cycle.")
    input_set, first_photos = InputSet([], [], []), list[Photo]()
    for cycle_index, cycle in enumerate(cycles):
        loaded = load_inputs(cast(Inputs, cycle), executor, ignored_paths)
        if not loaded.photos:
            raise create_unusable_photo_error(loaded.excluded_photos[0])
        first_photos.append(loaded.photos[0])
        for photo in loaded.photos:
            location = replace(photo.stage_location, cycle_index=cycle_index)
            input_set.photos.append(replace(photo, stage_location=location, input_index=len(input_set.photos)))
        input_set.excluded_photos.extend(loaded.excluded_photos)
        input_set.paths.extend(loaded.paths)
        input_set.notes.extend(note for note in loaded.notes if note not in input_set.notes)
    merge_cycle_metadata(first_photos)  # fails before registration, not after
    return input_set


def describe_stage_images(
    images: Sequence[TiledImage], compositions: Sequence[Composition], exposure: str
) -> list[TiledImage]:
    """Return `images`, the planes of a mosaic, with the applied corrections and the channels of all cycles."""
    alignment = images[0].alignment
    if alignment.cycle_indices:
        first_photos = dict(zip(alignment.cycle_indices[::-1], alignment.photos[::-1], strict=True))
        metadata = merge_cycle_metadata([first_photos[index] for index in sorted(first_photos)])
        photos = [replace(alignment.photos[0], plane_metadata=metadata), *alignment.photos[1:]]
        alignment = replace(alignment, photos=photos)
    paths = alignment.photos[0].decode_settings.field_paths
    gain_flags = [composition.layers[0].gain_map is not None for composition in compositions]
    flat_text = "estimated from the tiles" if any(gain_flags) else "none"
    if any(gain_flags) and not all(gain_flags):
        flat_text += f" for planes {', '.join(str(index) for index, has_gain in enumerate(gain_flags) if has_gain)}"
    is_quantitative = compositions[0].pixel_format.quantitative
    has_gains = exposure == "gain" if alignment.is_stage_scan else exposure != "off" and not is_quantitative
    description = (
        f"Dark field: {paths.dark.name if paths.dark else 'none'}. "
        f"Flat field: {paths.flat.name if paths.flat else flat_text}. "
        f"Per-tile gain: {'estimated' if has_gains else 'none'}."
    )
    return [replace(image, alignment=alignment, description=description) for image in images]
