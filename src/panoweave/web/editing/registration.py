"""Registration of a document's photos that replaces only the panoramas that an edit affects."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from panoweave.errors import CancelledError, PanoweaveError
from panoweave.interchange.control_points import validate_control_points
from panoweave.model.alignment import Alignment
from panoweave.pipeline.memory import check_photo_sizes, limit_composition, limit_registration
from panoweave.pipeline.priors import apply_focal_length
from panoweave.pipeline.registration import find_alignments
from panoweave.pipeline.seam_alignment import align_seams
from panoweave.pipeline.state import PanoramaState
from panoweave.pipeline.workflows.georeferencing import find_north_up_alignments
from panoweave.registration.exclusions import ExclusionCode
from panoweave.registration.stages import RegistrationResult
from panoweave.runtime.executor import Executor
from panoweave.web.editing.document import Document, UnassignedPhoto
from panoweave.web.editing.identifiers import compute_input_id, compute_photo_id
from panoweave.web.editing.item import ItemDefinition, build_draft_item, has_draft

_DEFAULT_VIEW = {"projection": "auto", "yaw": 0, "pitch": None, "roll": 0, "fov": None}


def realign_photos(
    document: Document, changed_ids: Set[str], executor: Executor, can_join_others: bool = True
) -> Document:
    """Return `document` with new alignments for the panoramas that have or gain a photo of `changed_ids`.

    Every other item stays the same object. Unless `can_join_others`, the other photos are not matched at all.
    If all those panoramas are new, the result is a draft: see `Document.complete`.
    """
    memberships = [definition.input_ids for definition in document.panoramas]
    result = _find_alignments(
        document, document.photos.keys() if can_join_others else _expand_ids(changed_ids, memberships), executor
    )
    members = {alignment: frozenset(map(compute_input_id, alignment.photos)) for alignment in result.alignments}
    affected_ids = _expand_ids(changed_ids, [*memberships, *members.values()])
    unassigned = {key: value for key, value in document.unassigned_photos.items() if key not in affected_ids}
    for photo, exclusion in result.exclusions.items():
        if (photo_id := compute_input_id(photo)) in affected_ids:
            is_usable = exclusion.code != ExclusionCode.UNREADABLE
            unassigned[photo_id] = UnassignedPhoto(photo.fingerprint, exclusion.reason, is_usable)

    document = document.with_dormant([other for other in document.panoramas if other.input_ids & affected_ids])
    document = replace(
        document, unassigned_photos=unassigned, notes=list(dict.fromkeys([*document.notes, *result.notes]))
    )
    members = {alignment: member_ids for alignment, member_ids in members.items() if member_ids & affected_ids}
    complete = partial(_add_alignments, document, members, affected_ids)
    if all(map(has_draft, members)) and not any(other.input_ids & affected_ids for other in document.definitions):
        with catch_errors():  # reported by `complete`
            return replace(_add_drafts(document, list(members), executor), complete=complete)
    return complete(executor)


def _add_drafts(document: Document, alignments: Sequence[Alignment], executor: Executor) -> Document:
    """Return `document` with a draft card for each of `alignments`, under the ID that its final card will get."""
    for alignment in alignments:
        definition = ItemDefinition(*document.allocate_item("Panorama"), alignment, document.options)
        document = document.with_item(build_draft_item(definition, executor))
    return document


def _add_alignments(
    document: Document, members: Mapping[Alignment, Set[str]], affected_ids: Set[str], executor: Executor
) -> Document:
    unassigned = dict(document.unassigned_photos)
    for alignment, member_ids in members.items():
        with (
            catch_errors() as errors,
            limit_composition(alignment.photos, document.options, executor) as limited_executor,
        ):
            document = _add_alignment(document, alignment, member_ids, limited_executor)
        for error in errors:
            unassigned |= {key: UnassignedPhoto(document.photos[key].fingerprint, error) for key in member_ids}
    return _update_rectified_panoramas(replace(document, unassigned_photos=unassigned), affected_ids, executor)


@contextmanager
def catch_errors() -> Iterator[list[str]]:
    """Yield a list that receives the message of a `PanoweaveError` in the block. Cancellation propagates."""
    messages: list[str] = []
    try:
        yield messages
    except CancelledError:
        raise
    except PanoweaveError as error:
        messages.append(str(error))


def _find_alignments(document: Document, photo_ids: Set[str], executor: Executor) -> RegistrationResult:
    included_ids = [key for key in document.photos if key in photo_ids and key not in document.excluded_ids]
    photos = apply_focal_length([document.photos[photo_id] for photo_id in included_ids], document.options)
    indices = {photo_id: index for index, photo_id in enumerate(included_ids)}
    control_points = {
        (indices[a], indices[b]): validate_control_points(rows, document.photos[a], document.photos[b])
        for (a, b), rows in document.control_points.items()
        if a in indices and b in indices
    }
    check_photo_sizes(photos, document.options)
    with limit_registration(photos, document.options, executor) as limited_executor:
        if document.options.georeference:
            return find_north_up_alignments(photos, document.options, limited_executor)
        return find_alignments(photos, document.options, limited_executor, control_points)


def _expand_ids(photo_ids: Set[str], groups: Sequence[Set[str]]) -> set[str]:
    """Return `photo_ids` and all IDs that are connected to them through overlapping `groups`."""
    expanded_ids = set(photo_ids)
    while new_groups := [group for group in groups if group & expanded_ids and not group <= expanded_ids]:
        expanded_ids.update(*new_groups)
    return expanded_ids


def _add_alignment(document: Document, alignment: Alignment, member_ids: Set[str], executor: Executor) -> Document:
    """Return `document` with a card for `alignment`, which takes over the edits of its predecessors."""
    state = align_seams(PanoramaState(alignment, document.options, cache=executor.cache), executor)
    alignment = state.alignment
    automatic_masks = {compute_photo_id(photo): photo.masks for photo in alignment.photos if photo.masks}
    document = replace(document, masks={**automatic_masks, **document.masks})
    predecessors = _find_predecessors(document.dormant_definitions, member_ids)
    if not predecessors:
        definition = ItemDefinition(*document.allocate_item("Panorama"), alignment, document.options)
        return document.with_definition(definition, executor, state)
    for definition in predecessors:
        with catch_errors() as errors:
            document = document.with_definition(definition.with_alignment(alignment, document.options), executor, state)
        if errors:  # such as a view that is impossible under another motion model
            definition = definition.with_options(_DEFAULT_VIEW).with_alignment(alignment, document.options)
            document = document.with_definition(definition, executor)
    return document


def _find_predecessors(definitions: Iterable[ItemDefinition], member_ids: Set[str]) -> list[ItemDefinition]:
    """Return the panorama that shares the most photos with `member_ids`, and any other cards of the same photos."""
    candidates = [other for other in definitions if not other.rectification and other.input_ids & member_ids]
    best = max(candidates, key=lambda other: len(other.input_ids & member_ids), default=None)
    return [other for other in candidates if best and other.input_ids == best.input_ids]


def _update_rectified_panoramas(document: Document, affected_ids: Set[str], executor: Executor) -> Document:
    for definition in document.definitions:
        if not (definition.rectification and definition.rectification.source_id):
            continue
        source = document.find_item(definition.rectification.source_id)
        if affected_ids & (source.definition if source else definition).input_ids:
            document = document.with_dormant([definition])
            if source:
                with catch_errors():  # it stays dormant while no photo shows its rectangle
                    document = document.with_definition(definition.with_source(source.definition.alignment), executor)
    return document
