"""Conversion of a validated fit to an alignment: leveling, pose inference and mesh warps."""

import logging
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, pairwise
from typing import Literal

from msgspec.structs import replace

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.alignment.leveling.planar import level_planar_cameras
from panoweave.alignment.leveling.upright import apply_upright_correction
from panoweave.alignment.leveling.wave_correction import apply_wave_correction
from panoweave.alignment.mesh.estimation import estimate_cell_count, estimate_meshes
from panoweave.geometry.types import Pair
from panoweave.imaging.raster import is_quantitative_image
from panoweave.inputs.preview import get_thumbnail
from panoweave.model.alignment import Alignment
from panoweave.model.matches import MatchOrigin, TiePoints
from panoweave.numerics.graph import make_pair
from panoweave.registration.placement.pose_inference import infer_cameras, infer_stack_cameras
from panoweave.registration.placement.stacks import find_stacks
from panoweave.registration.policy.network import PolicyModel
from panoweave.registration.solver import ComponentFit
from panoweave.registration.verification.holes import find_holes
from panoweave.registration.verification.overlaps import (
    list_inference_warnings,
    list_overlap_warnings,
    score_all_overlaps,
)
from panoweave.registration.view_graph import ViewGraph
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName

logger = logging.getLogger(__name__)


def finalize_alignment(
    graph: ViewGraph,
    component: ComponentFit,
    unassigned_indices: Collection[int],
    reference_index: int | None,
    parallax: Literal["auto", "off"] | int,
    policy: PolicyModel | None,
    strategy_names: Sequence[str],
    executor: Executor,
) -> Alignment:
    """Return the alignment of `component`, including those of `unassigned_indices` whose poses can be inferred."""
    photos, fit = graph.photos, component.fit
    tie_points = {
        pair: edge.tie_points for pair, edge in fit.pair_matches.items() if edge.origin is not MatchOrigin.ASSUMED
    }
    matched_indices = {index for pair in tie_points for index in pair}
    reference_index = reference_index if reference_index in fit.cameras else None
    if fit.motion == "rotation":
        cameras = apply_wave_correction(fit.cameras, fit.pair_matches)
        inferred_cameras, brackets = _infer_unassigned_cameras(graph, component, cameras, unassigned_indices)
        if inferred_cameras:
            cameras = apply_wave_correction(cameras | inferred_cameras, fit.pair_matches)
        if reference_index is None:
            cameras = apply_upright_correction(cameras, fit.pair_matches, photos, executor)
    else:
        focal_lengths = {index: photos[index].capture.focal_length for index in fit.cameras}
        cameras = level_planar_cameras(fit.cameras, fit.motion, focal_lengths)
        inferred_cameras, brackets = _infer_unassigned_cameras(graph, component, cameras, unassigned_indices)
        cameras |= inferred_cameras
    if reference_index is not None:
        reference_from_world = cameras[reference_index].camera_from_world
        cameras = {index: camera.transform_pose(reference_from_world) for index, camera in cameras.items()}

    first_photo = photos[component.photo_indices[0]]
    is_quantitative = fit.motion != "rotation" and is_quantitative_image(get_thumbnail(first_photo).pixels)
    logger.debug("motion=%s parallax=%s is_quantitative=%s", fit.motion, parallax, is_quantitative)
    is_rigid = is_quantitative or (fit.motion == "translation" and component.is_single_view)
    if tie_points and parallax != "off" and not (is_rigid and parallax == "auto"):
        rigid_cameras = {index: cameras[index] for index in sorted(matched_indices)}
        cell_count = None if parallax == "auto" else parallax
        select_cell_count = policy.select_cell_count if policy else estimate_cell_count
        with executor.job.enter_stage(StageName.LOCAL_WARP):
            cameras |= estimate_meshes(
                rigid_cameras, tie_points, cell_count, reference_index, photos, executor, select_cell_count
            )
        if meshes := [camera.mesh for camera in cameras.values() if camera.mesh]:
            strategy_names = [*strategy_names, "local warps of {} × {} cells".format(*meshes[0].cell_counts)]

    with executor.job.enter_stage(StageName.VERIFICATION):
        scores = score_all_overlaps(photos, cameras, tie_points, executor)
        warnings = list_overlap_warnings(cameras, scores, fit.pair_matches)
        bracket_pairs = [pair for bracket in brackets for pair in pairwise(sorted(bracket))]
        warnings += list_inference_warnings(photos, cameras, tie_points, bracket_pairs, scores)
        warnings += find_holes(cameras, fit.motion != "rotation")

    photo_indices = sorted(cameras, key=lambda index: photos[index].input_index)
    new_indices = {index: new_index for new_index, index in enumerate(photo_indices)}
    return Alignment(
        [photos[index] for index in photo_indices],
        [cameras[index] for index in photo_indices],
        fit.motion,
        reindex_tie_points(tie_points, new_indices),
        tuple(tuple(new_indices[index] for index in bracket) for bracket in brackets),
        tuple(new_indices[index] for index in photo_indices if index not in matched_indices),
        None if reference_index is None else new_indices[reference_index],
        tuple(strategy_names),
        warnings=tuple(
            replace(warning, photo_indices=tuple(sorted(new_indices[index] for index in warning.photo_indices)))
            for warning in warnings
        ),
    )


def reindex_tie_points(tie_points: Mapping[Pair, TiePoints], new_indices: Mapping[int, int]) -> dict[Pair, TiePoints]:
    """Return `tie_points` with photo indices mapped through `new_indices`, and each pair in ascending order."""
    return {
        make_pair(new_indices[a], new_indices[b]): points if new_indices[a] < new_indices[b] else points.inverse
        for (a, b), points in tie_points.items()
    }


def _infer_unassigned_cameras(
    graph: ViewGraph, component: ComponentFit, cameras: Cameras, unassigned_indices: Collection[int]
) -> tuple[Cameras, list[list[int]]]:
    """Return cameras for those of `unassigned_indices` that continue the sequence of `cameras`, and all brackets."""
    if not unassigned_indices:
        return {}, component.brackets
    has_timestamp = [photo.capture.timestamp is not None for photo in graph.photos]
    first_index = component.photo_indices[0]
    candidates = [index for index in sorted(unassigned_indices) if has_timestamp[index] == has_timestamp[first_index]]
    photos, order, brackets = graph.photos, graph.sort_by_acquisition_order([*cameras, *candidates]), component.brackets
    stacks = find_stacks(photos, order, cameras) if brackets else []
    # One exposure represents each stack in the capture pattern: a posed one, or else the middle one.
    followers = set(chain(*stacks)) - {
        _get_middle_item([index for index in stack if index in cameras] or stack) for stack in stacks
    }
    inferred_cameras, is_rotational = {}, component.fit.motion == "rotation"
    if is_rotational:
        leader_cameras = {index: camera for index, camera in cameras.items() if index not in followers}
        inferred_cameras = infer_cameras(photos, [index for index in order if index not in followers], leader_cameras)
    for stack in stacks:
        if stack_cameras := infer_stack_cameras(photos, stack, cameras | inferred_cameras, is_rotational):
            inferred_cameras |= stack_cameras
            members = [index for index in stack if index in cameras or index in inferred_cameras]
            brackets = sorted([members, *(bracket for bracket in brackets if set(bracket).isdisjoint(stack))])
    logger.debug("candidate_indices=%s inferred_indices=%s", candidates, list(inferred_cameras))
    return inferred_cameras, brackets


def _get_middle_item(indices: Sequence[int]) -> int:
    return indices[len(indices) // 2]
