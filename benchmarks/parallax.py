"""Benchmark the mesh warp: line straightness, scalability and accuracy against a tuned APAP.

    python benchmarks/parallax.py [DIRECTORY...]

Each DIRECTORY contains two photos with parallax.
"""

import argparse
import itertools
import math
import time
import tracemalloc
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from msgspec.structs import replace

import panoweave
from panoweave import simulation as sim
from panoweave.alignment.mesh.estimation import estimate_meshes
from panoweave.geometry.box import Box
from panoweave.geometry.camera import Camera
from panoweave.geometry.transforms import to_homogeneous
from panoweave.imaging.grid import build_coordinate_map, compute_node_points
from panoweave.imaging.resampling import remap_image
from panoweave.inputs.preview import get_preview
from panoweave.model.matches import TiePoints
from panoweave.options import Options
from panoweave.pipeline.seam_alignment import align_seams
from panoweave.pipeline.state import PanoramaState
from panoweave.registration.policy.network import load_policy
from panoweave.runtime.executor import start_executor

SIGMAS, GAMMAS = (0.015, 0.025, 0.04, 0.08), (0.0005, 0.002, 0.01)  # APAP radius in diagonals; minimum weight
GRID_SPACING = 10  # in preview pixels
MIN_LINE_LENGTH = 50  # in pixels


def fit_meshes(cameras, tie_points, photos, executor):
    return estimate_meshes(cameras, tie_points, None, None, photos, executor, load_policy("on").select_cell_count)


def align_with_and_without_mesh(photos, executor):
    """Return (alignment, global cameras, the same cameras with mesh and seam warps)."""
    alignment = panoweave.align(photos, parallax="off").panoramas[0].alignment
    global_cameras = dict(enumerate(alignment.cameras))
    mesh_cameras = fit_meshes(global_cameras, alignment.tie_points, alignment.photos, executor)
    state = PanoramaState(replace(alignment, cameras=list(mesh_cameras.values())), Options())
    return alignment, global_cameras, dict(enumerate(align_seams(state, executor).alignment.cameras))


def transfer_points(cameras, a, b, points):
    return cameras[b].project_rays(cameras[a].unproject_points(points))


def compute_line_deviations(scene, captures, cameras):
    """Yield each scene line's deviation from straight in a rectilinear view, as a fraction of its length."""
    line_points = scene.segments[:, :1] + np.linspace(0, 1, 200)[:, None] * np.diff(scene.segments, axis=1)
    for capture, camera in zip(captures, cameras.values(), strict=True):
        for line in capture.project_points(line_points):
            visible_points = line[camera.lens.compute_border_distance(line) > 0]
            if len(visible_points) > 2 and math.dist(visible_points[0], visible_points[-1]) > MIN_LINE_LENGTH:
                line_samples = np.linspace(visible_points[0], visible_points[-1], 17)
                rays = camera.unproject_points(line_samples) @ camera.camera_from_world.T
                points = rays[:, :2] / rays[:, 2:]
                points -= points.mean(0)
                tangential, perpendicular = np.linalg.svd(points)[2] @ points.T
                yield np.abs(perpendicular).max() / np.ptp(tangential)


def print_line_deviations(executor):
    print("| photos | pivot offset | p90 error, px: global | mesh | lines | within 0.2% | median deviation | maximum |")
    print("|---" * 8 + "|")
    for photo_count, pivot_offset in itertools.product((2, 4), (0.05, 0.15, 0.3, 0.5)):
        deviations, global_errors, mesh_errors = [], [], []
        for seed in range(3):
            scene, lens = sim.build_town_square(seed), sim.create_pinhole_lens((1000, 750), 65)
            angles = sim.generate_row_angles(photo_count, 32, 8)
            captures = sim.simulate_captures(angles, lens, angle_jitter=1, parallax=pivot_offset, noise=1, seed=seed)
            images = [sim.render_photo(scene, capture) for capture in captures]
            alignment, global_cameras, mesh_cameras = align_with_and_without_mesh(images, executor)
            deviations += compute_line_deviations(scene, captures, mesh_cameras)
            for errors, cameras in ((global_errors, global_cameras), (mesh_errors, mesh_cameras)):
                for (a, b), tie_points in alignment.tie_points.items():
                    residuals = transfer_points(cameras, a, b, tie_points.points_a) - tie_points.points_b
                    errors += np.linalg.norm(residuals, axis=1).tolist()
        error_cells = f"{np.percentile(global_errors, 90):.1f} | {np.percentile(mesh_errors, 90):.1f}"
        pass_fraction = np.mean(np.array(deviations) <= 0.002)
        line_cells = f"{len(deviations)} | {pass_fraction:.1%} | {np.median(deviations):.2%} | {max(deviations):.2%}"
        print(f"| {photo_count} | {pivot_offset} m | {error_cells} | {line_cells} |", flush=True)


def print_scaling(executor):
    """Print solver time and peak memory on planar mosaics with synthetic tie points."""
    print("\n| photos | CPU seconds | peak MB |\n" + "|---" * 3 + "|")
    lens, rng = sim.create_pinhole_lens((1600, 1200)), np.random.default_rng(0)
    for grid_size in (10, 32):
        offsets = np.array(list(itertools.product(range(grid_size), repeat=2))) * (1000, 750)
        poses = [np.array([[1, 0, x], [0, 1, y], [0, 0, 1]]) for x, y in offsets / lens.focal]
        cameras, tie_points = {photo_index: Camera(lens, pose) for photo_index, pose in enumerate(poses)}, {}
        for a, step in itertools.product(cameras, (1, grid_size)):
            if a + step in cameras and (translation := offsets[a + step] - offsets[a]).min() >= 0:
                points_a = rng.uniform(translation, lens.size, (100, 2))
                parallax = 8 * np.sin(points_a[:, ::-1] / 300 + a)
                tie_points[a, a + step] = TiePoints(points_a, points_a - translation + parallax)
        start = time.process_time()
        fit_meshes(cameras, tie_points, (), executor)
        seconds = time.process_time() - start
        tracemalloc.start()
        fit_meshes(cameras, tie_points, (), executor)
        _, peak_bytes = tracemalloc.get_traced_memory()
        print(f"| {len(cameras):,} | {seconds:.2f} | {peak_bytes / 1e6:.0f} |", flush=True)
        tracemalloc.stop()


def warp_points_apap(tie_points, size, sigma, gamma, points):
    """Map `points` by the moving DLT of Zaragoza et al.: one distance-weighted homography per point."""
    center, scale = np.array(size) / 2, math.hypot(*size) / 4
    p, q, queries = (
        (coordinates - center) / scale
        for coordinates in (tie_points.points_a, tie_points.points_b, points.reshape(-1, 2))
    )
    source = to_homogeneous(p)
    rows = np.zeros((len(p), 2, 9))
    rows[:, 0, :3] = rows[:, 1, 3:6] = source
    rows[:, :, 6:] = -q[:, :, None] * source[:, None]
    weights = np.maximum(np.exp(-(np.abs(queries @ [[1], [1j]] - p @ (1, 1j)) ** 2) / (4 * sigma) ** 2), gamma)
    normal_matrices = weights**2 @ (rows.transpose(0, 2, 1) @ rows).reshape(-1, 81)
    homographies = np.linalg.eigh(normal_matrices.reshape(-1, 9, 9))[1][..., 0].reshape(-1, 3, 3)
    transformed = (homographies @ to_homogeneous(queries)[..., None])[..., 0]
    return (transformed[:, :2] / transformed[:, 2:] * scale + center).reshape(points.shape)


def warp_to_first_photo(first, second, mapping):
    """Return `second` resampled into the frame of `first` by `mapping`; uncovered pixels are NaN."""
    box = Box.from_size(first.size)
    map_nodes = second.from_photo(mapping(first.to_photo(compute_node_points(box, GRID_SPACING))))
    coordinate_map = build_coordinate_map(map_nodes, box, GRID_SPACING)
    pixels = second.pixels.astype(np.float32)
    return remap_image(pixels, coordinate_map, border_mode=cv2.BORDER_CONSTANT, border_value=np.nan)


def compute_overlap_errors(first, second, overlap_mask):
    """Return the MSE between the photos, and between the photos and their feathered blend, in the overlap."""
    a, b = first[overlap_mask].astype(float), second[overlap_mask]
    b = (b - b.mean()) * a.std() / b.std() + a.mean()
    padded_masks = (np.pad(mask, 1).astype(np.uint8) for mask in (np.ones_like(overlap_mask), np.isfinite(second)))
    weight_a, weight_b = (
        cv2.distanceTransform(mask, cv2.DIST_L2, 3)[1:-1, 1:-1][overlap_mask] for mask in padded_masks
    )
    panorama = (weight_a * a + weight_b * b) / (weight_a + weight_b)
    return np.array([np.mean((a - b) ** 2), np.mean((np.array([a, b]) - panorama) ** 2)])


def compare_with_apap(directory, executor):
    """Return the errors of the global cameras, of APAP with the best settings for this pair, and of the mesh."""
    alignment, global_cameras, mesh_cameras = align_with_and_without_mesh(directory, executor)
    first, second = (get_preview(photo).gray for photo in alignment.photos)
    apap_mapping = partial(warp_points_apap, alignment.tie_points[0, 1], alignment.photos[0].size)
    apap_images = [
        warp_to_first_photo(first, second, partial(apap_mapping, *setting))
        for setting in itertools.product(SIGMAS, GAMMAS)
    ]
    global_image, mesh_image = (
        warp_to_first_photo(first, second, partial(transfer_points, cameras, 0, 1))
        for cameras in (global_cameras, mesh_cameras)
    )

    def compute_errors(image, apap_image):
        return compute_overlap_errors(first.pixels, image, np.isfinite(apap_image + mesh_image + global_image))

    best_apap_image = min(apap_images, key=lambda image: compute_errors(image, image)[0])
    return [compute_errors(image, best_apap_image) for image in (global_image, best_apap_image, mesh_image)]


def print_apap_comparison(directories, executor):
    print("\n| set | overlap MSE: global | APAP | mesh | change | photo-to-panorama MSE: APAP | mesh | change |")
    print("|---" * 8 + "|")
    ratios = []
    for directory in directories:
        global_errors, apap_errors, mesh_errors = compare_with_apap(directory, executor)
        ratios.append(mesh_errors / apap_errors)
        columns = " | ".join(
            f"{a:.1f} | {b:.1f} | {b / a - 1:+.0%}" for a, b in zip(apap_errors, mesh_errors, strict=True)
        )
        print(f"| `{directory.name}` | {global_errors[0]:.1f} | {columns} |", flush=True)
    print("| geometric mean | | | | {:+.0%} | | | {:+.0%} |".format(*np.exp(np.log(ratios).mean(0)) - 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="*", type=Path)
    directories = parser.parse_args().directories
    with start_executor(1) as executor:
        print_line_deviations(executor)
        print_scaling(executor)
        if directories:
            print_apap_comparison(directories, executor)


if __name__ == "__main__":
    main()
