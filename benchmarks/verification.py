"""Count the wrong panoramas that have no warning, on simulated hard jobs with known cameras.

    python benchmarks/verification.py DIRECTORY... [--scene IMAGE] [--count 1000] [--seed 1] [--processes 2]

Each DIRECTORY contains one set of photos. `--count` is the number of jobs, of which half are `degraded`:

    degraded   a training case of the tuner whose first matching pass leaves a photo disconnected
    facades    views of a town with repeated windows, in two groups that do not overlap
    wallpaper  views of a periodic pattern, in which only stains are unique
    posters    views of a wall with two copies of one poster
    sky        a row of views under a row of views that show mostly sky
"""

import argparse
import multiprocessing
import time
from collections import defaultdict
from functools import cache
from itertools import combinations, count
from pathlib import Path

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave import simulation as sim
from panoweave.geometry.camera import Camera
from panoweave.inputs.decoders.registry import open_array
from panoweave.model.matches import TiePoints
from panoweave.model.photo import CaptureMetadata
from panoweave.numerics.graph import find_connected_components, select_subgraph
from panoweave.options import Options
from panoweave.pipeline.registration import find_alignments
from panoweave.runtime.executor import start_executor
from panoweave.simulation.repetition import generate_print, generate_wallpaper, render_plane
from panoweave.tuner.datasets import load_photo_datasets, sample_scene_datasets, simulate_town_datasets
from panoweave.tuner.outcomes import FALSE_MATCH_THRESHOLD, compute_normalized_error, run_first_pass
from panoweave.tuner.trials import TrainingCase, generate_training_case

JOB_KINDS = 10 * ("degraded",) + 5 * ("posters",) + 2 * ("wallpaper", "sky") + ("facades",)
MIN_HELD_OUT_COUNT = 20  # held-out matches required to evaluate a pair
PLANE_SIZE = (2200, 900)
get_town = cache(sim.build_town_square)


def create_case(images, cameras, rng):
    """Return a case of noisy `images`, whose held-out points come from the true `cameras`."""
    has_focal_length, held_out_points = rng.random() < 0.7, {}
    photos = [
        replace(
            open_array((image + rng.normal(0, 1.5, image.shape[:2])[..., None]).clip(0, 255).astype(np.uint8), index),
            capture=CaptureMetadata(focal_length=cameras[index].lens.focal if has_focal_length else None),
        )
        for index, image in enumerate(images)
    ]
    for a, b in combinations(range(len(cameras)), 2):
        points_a = cameras[a].lens.sample_grid(20).reshape(-1, 2)
        points_b = cameras[b].project_rays(cameras[a].unproject_points(points_a))
        if len(tie_points := TiePoints(points_a, points_b)[cameras[b].lens.compute_border_distance(points_b) > 0]):
            held_out_points[a, b] = tie_points
    return TrainingCase(photos, held_out_points, len(photos))


def generate_town_case(view_angles, rng, seed):
    lens = sim.create_pinhole_lens((480, 360), 60)
    captures = sim.simulate_captures(view_angles, lens, angle_jitter=1.5, exposure_jitter=0.3, seed=rng.integers(1e9))
    town = get_town(1000 * seed + int(rng.integers(6)))
    images = [sim.render_photo(town, capture) for capture in captures]
    return create_case(images, [capture.camera for capture in captures], rng)


def generate_plane_case(plane, rng):
    field_of_view = rng.uniform(15, 40)
    lens = sim.create_pinhole_lens((520, 390), field_of_view)
    angles = sim.generate_row_angles(rng.integers(2, 4), field_of_view * rng.uniform(0.55, 0.8), 0)
    captures = sim.simulate_captures(angles, lens, angle_jitter=field_of_view / 30, seed=rng.integers(1e9))
    cameras = [Camera(lens, capture.camera.world_from_camera) for capture in captures]
    return create_case([render_plane(plane, camera) for camera in cameras], cameras, rng)


def generate_case(kind, datasets, seed, job_index):
    rng = np.random.default_rng([seed, job_index])
    yaw = rng.uniform(0, 360)
    if kind == "facades":
        offsets = np.array([0, rng.uniform(25, 45), 170, 170 + rng.uniform(25, 45)])
        return generate_town_case([(yaw + offset, rng.uniform(0, 8)) for offset in offsets], rng, seed)
    if kind == "sky":
        top_pitch = rng.uniform(35, 42)
        return generate_town_case([(yaw + 38 * i, pitch) for pitch in (8, top_pitch) for i in range(3)], rng, seed)
    if kind == "wallpaper":
        plane = generate_wallpaper(PLANE_SIZE, int(rng.integers(80, 220)), int(rng.integers(60, 400)), rng)
        return generate_plane_case(plane, rng)
    if kind == "posters":
        plane = cv2.resize(generate_print((PLANE_SIZE[0] // 3, PLANE_SIZE[1] // 3), rng), PLANE_SIZE)
        poster = generate_print(tuple(rng.integers(180, 320, 2)), rng)
        for x in (rng.integers(600, 800), rng.integers(1120, 1320)):
            y = rng.integers(250, 400)
            plane[y : y + len(poster), x : x + poster.shape[1]] = poster
        return generate_plane_case(plane, rng)
    return next(filter(is_hard, (generate_training_case(datasets, seed, index) for index in count(1000 * job_index))))


def is_hard(case):
    first_component = next(component for component in run_first_pass(case)[0].find_components() if 0 in component)
    return len(first_component) < case.panorama_photo_count


def evaluate_case(case, tuner, executor):
    """Return (is_right, is_right with a warning, is_wrong, is_wrong without a warning, CPU seconds)."""
    start_time = time.process_time()
    result = find_alignments([replace(photo) for photo in case.photos], Options(tuner=tuner), executor)
    seconds = time.process_time() - start_time
    true_groups = find_connected_components(range(case.panorama_photo_count), case.held_out_points)
    is_wrong = is_silently_wrong = False
    accurate_groups = []
    for alignment in result.alignments:
        cameras = {photo.input_index: camera for photo, camera in zip(alignment.photos, alignment.cameras, strict=True)}
        if min(cameras) >= case.panorama_photo_count:  # a panorama of the distractors
            continue
        errors = [
            compute_normalized_error(
                case, (a, b), cameras[b].project_rays(cameras[a].unproject_points(points.points_a))
            )
            for (a, b), points in select_subgraph(cameras, case.held_out_points).items()
            if len(points) >= MIN_HELD_OUT_COUNT
        ]
        is_subset = any(cameras.keys() <= set(group) for group in true_groups)
        if not is_subset or max(errors, default=0) > FALSE_MATCH_THRESHOLD:
            is_wrong, is_silently_wrong = True, is_silently_wrong or not alignment.warnings
        elif max(errors, default=0) <= 1:
            accurate_groups.append(sorted(cameras))
    is_right = sorted(accurate_groups) == sorted(true_groups)
    has_warning = any(alignment.warnings for alignment in result.alignments)
    return is_right, is_right and has_warning, is_wrong, is_silently_wrong, seconds


def run_job(job_index):
    kind = JOB_KINDS[job_index % len(JOB_KINDS)]
    with start_executor(1) as executor:
        case = generate_case(kind, DATASETS, ARGUMENTS.seed, job_index)
        return job_index, kind, [evaluate_case(case, tuner, executor) for tuner in ARGUMENTS.tuner or ["on"]]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", nargs="*", type=Path)
    parser.add_argument("--scene", action="append", default=[], type=Path, help="an equirectangular image")
    parser.add_argument("--count", type=int, default=1000, help="number of jobs")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kind", action="append", choices=set(JOB_KINDS), help="run only the jobs of this kind")
    parser.add_argument("--tuner", action="append", help="on, off or a tuner file; repeat it to compare several")
    parser.add_argument("--processes", type=int, default=1, help="more than 1 requires fork")
    return parser.parse_args()


def load_datasets():
    with start_executor() as executor:
        return [
            *load_photo_datasets(ARGUMENTS.directories, executor),
            *sample_scene_datasets(ARGUMENTS.scene, executor),
            *simulate_town_datasets(2, ARGUMENTS.seed, executor),
        ]


def print_results(results):
    print("| jobs | tuner | right | right, with a warning | wrong | wrong, no warning | CPU ms |\n" + "|---" * 7 + "|")
    rows_by_kind = defaultdict(list)
    for _, kind, outcomes in results:
        rows_by_kind[kind].append(outcomes)
    for kind, rows in (rows_by_kind | {"in all": [outcomes for *_, outcomes in results]}).items():
        for tuner, (*counts, seconds) in zip(ARGUMENTS.tuner or ["on"], np.sum(rows, axis=0), strict=True):
            cells = [f"{len(rows)} {kind}", tuner, *(f"{value:.0f}" for value in (*counts, 1000 * seconds / len(rows)))]
            print("|", " | ".join(cells), "|")
    print("Wrong, no warning:", [(index, kind) for index, kind, outcomes in results if outcomes[0][3]])


if __name__ == "__main__":
    ARGUMENTS = parse_arguments()
    kinds = ARGUMENTS.kind or JOB_KINDS
    DATASETS = load_datasets() if "degraded" in kinds else []
    job_indices = [index for index in range(ARGUMENTS.count) if JOB_KINDS[index % len(JOB_KINDS)] in kinds]
    if ARGUMENTS.processes == 1:
        print_results(list(map(run_job, job_indices)))
    else:
        with multiprocessing.get_context("fork").Pool(ARGUMENTS.processes) as pool:
            print_results(pool.map(run_job, job_indices, chunksize=1))
