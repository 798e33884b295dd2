"""Generate the tables of docs/benchmarks.md.

python benchmarks/scene.py grid|mlp PHOTOS MINUTES   # held-out PSNR during training
python benchmarks/scene.py markers                   # pose errors from simulated ArUco markers
"""

import sys
from pathlib import Path

import numpy as np

from panoweave.generative.device import limit_torch_threads
from panoweave.geometry.lenses.division import Lens
from panoweave.inputs.loading import load_inputs
from panoweave.runtime.executor import Executor, start_executor
from panoweave.scene.building import HOLDOUT_INTERVAL
from panoweave.scene.field.model import RadianceModel
from panoweave.scene.field.rays import RayDataset, compute_training_resolution
from panoweave.scene.poses.estimation import estimate_poses
from panoweave.scene.poses.markers import estimate_marker_poses
from panoweave.scene.poses.transforms import find_transforms_file
from panoweave.scene.poses.views import PosedPhoto, select_posed_photos
from panoweave.scene.training_loop import run_training_loop
from panoweave.simulation.tabletop import compute_pose_errors, generate_orbit_poses, render_tabletop


def print_training_curve(field: str, directory: Path, minutes: float, executor: Executor) -> None:
    photos = load_inputs(directory, executor).photos
    _, pose_results = estimate_poses(photos, find_transforms_file(photos, [directory]), None, executor)
    views = select_posed_photos(pose_results)
    held_out_views = views[::HOLDOUT_INTERVAL]
    training_views = [view for view in views if view not in held_out_views]
    max_side_length = compute_training_resolution([view.photo.size for view in views])
    model = RadianceModel(field, RayDataset.from_views(training_views, max_side_length, executor))
    held_out_datasets = [RayDataset.from_views([view], max_side_length, executor) for view in held_out_views]
    print("| step | seconds | PSNR (dB) |\n|---|---|---|")
    for psnr_sample in run_training_loop(model, held_out_datasets, 0, 60 * minutes, None, executor):
        print(f"| {psnr_sample.step} | {psnr_sample.seconds:.1f} | {psnr_sample.psnr:.2f} |", flush=True)


def print_marker_pose_errors(executor: Executor) -> None:
    lens = Lens((800, 600), 750, (-0.08, 0.01, 0), (4, -3))
    true_poses = generate_orbit_poses(24, np.random.default_rng(0))
    print("| markers | posed | worst rotation | worst position, of the distance |\n|---|---|---|---|")
    for marker_ids in ((0, 1, 2, 3), (0,)):
        images = executor.map_tasks(render_tabletop, [(lens, pose, marker_ids, 3.0) for pose in true_poses])
        results = estimate_marker_poses(load_inputs(images, executor).photos, lens, executor)
        pairs = [
            (view.world_from_camera, pose)
            for view, pose in zip(results, true_poses, strict=True)
            if isinstance(view, PosedPhoto)
        ]
        rotation_errors, position_errors = compute_pose_errors(*map(np.array, zip(*pairs, strict=True)))
        errors = f"{rotation_errors.max():.2f}° | {position_errors.max():.2%}"
        print(f"| {len(marker_ids)} | {len(pairs)} of {len(true_poses)} | {errors} |")


if __name__ == "__main__":
    with limit_torch_threads(), start_executor() as executor:
        match sys.argv[1:]:
            case ["markers"]:
                print_marker_pose_errors(executor)
            case ["grid" | "mlp" as field_type, photos, minutes]:
                print_training_curve(field_type, Path(photos), float(minutes), executor)
            case _:
                sys.exit(__doc__)
