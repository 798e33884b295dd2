"""Initial poses, from pairwise relative poses composed along a maximum spanning tree."""

import math
from collections.abc import Mapping

import numpy as np

from panoweave.alignment.bundle_adjustment import Cameras
from panoweave.alignment.residuals import TiePointBatch
from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import compute_angle_between, compute_rotation_vectors
from panoweave.geometry.transforms import Motion
from panoweave.geometry.types import Array, Matrix, Pair
from panoweave.model.matches import PairMatches
from panoweave.numerics.graph import build_adjacency, build_maximum_spanning_tree, compute_tree_distances, make_pair
from panoweave.record import Record

MAX_DRIFT_PER_EDGE = 0.08  # fraction of the lens half angle
MIN_LOOP_REVOLUTIONS, MAX_LOOP_REVOLUTIONS = 0.62, 1.6  # apparent length of a 360° loop under a wrong focal length


class InitialPoses(Record, eq=False):
    """Cameras composed along a spanning tree, with loop closure statistics."""

    cameras: Cameras
    closure_errors: Array  # per pair: angular error over the drift allowed along its tree path
    loop_revolutions: Array  # per pair: camera revolutions around the loop that it closes


def build_confidence_tree(
    motion: Motion, batch: TiePointBatch, lenses: list[Lens], pair_matches: PairMatches, preferred_pair: Pair | None
) -> dict[int, int]:
    """Return the parent of each photo in the spanning tree of maximum confidence.

    Each consistent triangle raises the weight of its edges, and each inconsistent one lowers it.
    """
    pair_indices = {pair: index for index, pair in enumerate(pair_matches)}
    adjacency = build_adjacency(pair_matches)
    triangles = [
        (pair_indices[a, b], pair_indices[b, c], pair_indices[a, c])
        for a, b in pair_matches
        for c in adjacency[b]
        if c > b and (a, c) in pair_matches
    ]
    triangle_edges = np.array(triangles, int).reshape(-1, 3)
    relative_poses = _estimate_chainable_poses(motion, batch, lenses)
    b_from_a, c_from_b, c_from_a = relative_poses[triangle_edges.T]
    closure_errors = np.abs(c_from_b @ b_from_a - c_from_a)[:, :2, 2].max(1)
    consistent_edges = triangle_edges[closure_errors < 0.1 * lenses[0].half_field_of_view]
    consistent_counts = np.bincount(consistent_edges.ravel(), minlength=len(pair_matches))
    support = (1 + 2 * consistent_counts) / (1 + np.bincount(triangle_edges.ravel(), minlength=len(pair_matches)) / 2)
    if preferred_pair:
        support[pair_indices[preferred_pair]] = 1e3
    return build_maximum_spanning_tree(
        {pair: pair_match.confidence * support[pair_indices[pair]] for pair, pair_match in pair_matches.items()}
    )


def compute_initial_poses(
    motion: Motion, batch: TiePointBatch, lenses: list[Lens], parents: Mapping[int, int]
) -> InitialPoses:
    """Compose the relative poses of `batch` along the spanning tree `parents`."""
    b_from_a = _estimate_chainable_poses(motion, batch, lenses)
    a_from_b, rotation_vectors = np.linalg.inv(b_from_a), -compute_rotation_vectors(b_from_a)
    pair_indices = {pair: index for index, pair in enumerate(batch.pairs)}
    photo_rows = {photo_index: index for index, photo_index in enumerate(batch.photo_indices)}
    poses, cumulative_rotations = np.tile(np.eye(3), (len(photo_rows), 1, 1)), np.zeros((len(photo_rows), 3))
    for photo_index, parent in parents.items():
        if photo_index != parent:
            row, parent_row = photo_rows[photo_index], photo_rows[parent]
            pair_index = pair_indices[make_pair(photo_index, parent)]
            parent_from_child, sign = (a_from_b, 1) if parent < photo_index else (b_from_a, -1)
            poses[row] = poses[parent_row] @ parent_from_child[pair_index]
            world_rotation = poses[parent_row] @ rotation_vectors[pair_index] * sign
            cumulative_rotations[row] = cumulative_rotations[parent_row] + world_rotation

    rays_a, rays_b = (rays.mean(1) for rays in batch.compute_rays(lenses))
    transferred = np.linalg.solve(poses[batch.rows_b], poses[batch.rows_a] @ rays_a[..., None])[..., 0]
    half_angles = np.array([lens.half_field_of_view for lens in lenses])[batch.lens_indices[batch.rows_b]]
    max_drift = MAX_DRIFT_PER_EDGE * half_angles * np.array(compute_tree_distances(parents, batch.pairs))
    loop_rotations = (
        cumulative_rotations[batch.rows_a]
        + (poses[batch.rows_a] @ rotation_vectors[..., None])[..., 0]
        - cumulative_rotations[batch.rows_b]
    )
    cameras = {
        photo_index: Camera(lenses[batch.lens_indices[index]], poses[index])
        for photo_index, index in photo_rows.items()
    }
    closure_errors = compute_angle_between(transferred, rays_b) / max_drift
    return InitialPoses(cameras, closure_errors, np.linalg.norm(loop_rotations, axis=1) / (2 * math.pi))


def measure_loop_revolutions(initial_poses: InitialPoses, pair_matches: PairMatches) -> float | None:
    """Return the revolutions summed around the 360° loop of highest confidence, or None if there is none.

    The focal length is underestimated by this factor.
    """
    confidences = np.array([pair_match.confidence for pair_match in pair_matches.values()])
    revolutions = initial_poses.loop_revolutions
    confidences[(revolutions < MIN_LOOP_REVOLUTIONS) | (revolutions > MAX_LOOP_REVOLUTIONS)] = 0
    return float(revolutions[confidences.argmax()]) if confidences.any() else None


def _estimate_chainable_poses(motion: Motion, batch: TiePointBatch, lenses: list[Lens]) -> Matrix:
    # Perspective terms from one narrow overlap diverge when composed; bundle adjustment estimates them.
    return batch.estimate_relative_poses(lenses, "similarity" if motion in ("affine", "homography") else motion)
