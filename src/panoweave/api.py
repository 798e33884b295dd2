"""Entry points from input photos to panoramas. `Panorama` runs the later stages, from canvas to output."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from msgspec.structs import asdict
from numpy.typing import ArrayLike

from panoweave.errors import PanoweaveWarning, UsageError
from panoweave.geometry.types import Image
from panoweave.inputs.in_memory import InMemoryInput
from panoweave.inputs.loading import Inputs, PathLike, create_unusable_photo_error, load_inputs
from panoweave.model.photo import ExcludedPhoto
from panoweave.options import Options, get_option_names
from panoweave.pipeline.alignment import align_inputs
from panoweave.record import Record
from panoweave.runtime.context import open_executor
from panoweave.runtime.job import Job, StageName

if TYPE_CHECKING:
    from panoweave.keywords import AlignKeywords
    from panoweave.panorama import Panorama


RECTIFY_OPTION_NAMES = [
    "lens",
    "scale",
    "width",
    *(name for name in get_option_names("image", "run") if name not in ("exposure", "blend")),
]


class AlignmentResult(Record):
    """The panoramas found by `align`, the excluded photos, and notes on the inputs."""

    panoramas: list["Panorama"]  # by descending photo count
    left_out: list[ExcludedPhoto]
    notes: list[str]


def align(photos: Inputs, *, job: Job | None = None, **options: "Unpack[AlignKeywords]") -> AlignmentResult:
    """Find all panoramas in `photos`: paths, RGB arrays, PIL images, bytes or open files.

    `options` are the command-line options, such as `projection="cylindrical"`. Pass `job` to monitor or
    cancel the operation.
    """
    parsed_options = Options().replace_values(**options)
    with open_executor(job, parsed_options) as executor:
        result = align_inputs(photos, parsed_options, executor)
    from panoweave.panorama import Panorama  # late, so that `align_inputs` decodes photos during the imports

    panoramas = [Panorama(**asdict(state)) for state in result.states]
    return AlignmentResult(panoramas, result.excluded_photos, result.notes)


def stitch(photos: Inputs, *, job: Job | None = None, **options: "Unpack[AlignKeywords]") -> Image:
    """Return the largest panorama in `photos` as an array. Warn about omitted photos and unverified regions."""
    result = align(photos, job=job, **options)
    largest, *other_panoramas = result.panoramas
    messages = [f"{excluded.photo} was excluded: {excluded.reason}." for excluded in result.left_out]
    messages += [
        f"{', '.join(photo.name for photo in panorama.photos)} form another panorama; use `align` to get all."
        for panorama in other_panoramas
    ]
    image = largest.render(job=job)  # first, so that `job` observes the canvas selection
    for message in (*messages, *map(str, largest.warnings)):
        warnings.warn(message, PanoweaveWarning, stacklevel=2)
    return image


def rectify(
    photo: PathLike | InMemoryInput, corners: ArrayLike, *, job: Job | None = None, **options: "Unpack[AlignKeywords]"
) -> Image:
    """Rectify the quadrilateral with the (x, y) `corners` top left, top right, bottom right, bottom left.

    `options` are the command-line options, such as `width=2000`.
    """
    return create_rectified_panorama(photo, corners, job=job, **options).render(job=job)


def create_rectified_panorama(
    photo: PathLike | InMemoryInput, corners: ArrayLike, *, job: Job | None = None, **options: "Unpack[AlignKeywords]"
) -> "Panorama":
    """Return the single-photo panorama that `rectify` renders."""
    from panoweave.calibration.rectification import compute_rectification
    from panoweave.panorama import Panorama
    from panoweave.pipeline.priors import load_lenses
    from panoweave.pipeline.rendering import validate_render_options

    parsed_options = Options(exposure="off").replace_values(**options)
    if unsupported_names := options.keys() - RECTIFY_OPTION_NAMES:
        raise UsageError(f"{min(unsupported_names)} is not an option of rectify, whose view is set by `corners`.")
    validate_render_options(parsed_options)
    with open_executor(job, parsed_options) as executor, executor.job.enter_stage(StageName.READING):
        input_set = load_inputs([photo], executor)
    if not input_set.photos:
        raise create_unusable_photo_error(input_set.excluded_photos[0])
    if len(input_set.photos) > 1:
        raise UsageError(f"rectify requires one photo, but {photo!s} contains {len(input_set.photos)}.")
    lens_paths = [Path(parsed_options.lens)] if isinstance(parsed_options.lens, str) else []
    lens = load_lenses(parsed_options.lens, input_set.photos)[0] if parsed_options.lens else None
    alignment, canvas = compute_rectification(input_set.photos[0], corners, lens)
    return Panorama(alignment, parsed_options, canvas, frozenset(lens_paths), input_photo_count=1, cache=executor.cache)
