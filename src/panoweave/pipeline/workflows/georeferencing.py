"""Registration of a survey as north-up planar mosaics."""

from collections.abc import Sequence

from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.model.photo import Photo
from panoweave.options import Options
from panoweave.output.georeference import check_position_count, read_position, rotate_north_up
from panoweave.pipeline.registration import find_alignments
from panoweave.registration.stages import RegistrationResult
from panoweave.runtime.executor import Executor


def find_north_up_alignments(photos: Sequence[Photo], options: Options, executor: Executor) -> RegistrationResult:
    """Like `find_alignments`. Raise `PanoweaveError` unless at least one mosaic can be georeferenced."""
    if len(photos) > 1:
        check_position_count(len(set(map(read_position, photos)) - {None}), len(photos))
    result = find_alignments(photos, options, executor)
    if not all(alignment.is_planar for alignment in result.alignments):
        result = find_alignments(photos, options.replace_values(motion="homography"), executor)
    alignments, errors = [], []
    for alignment in result.alignments:
        try:
            alignments.append(rotate_north_up(alignment))
        except PanoweaveError as error:  # raised again when this mosaic is written
            alignments.append(alignment)
            errors.append(error)
    if errors and len(errors) == len(alignments):
        raise errors[0]
    return replace(result, alignments=alignments)
