"""Report the registered photo count, motion model, reprojection error and time for each photo set.

    python benchmarks/placement.py DIRECTORY...

The error is measured on held-out SIFT matches between all pairs, in full-resolution pixels. It includes
parallax, moving objects and repeated patterns. Time is single-thread CPU time, decoding to mesh warps.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np

from panoweave.features.detection import DetectorSettings, detect_features
from panoweave.inputs.loading import load_inputs
from panoweave.matching.descriptors import match_descriptors
from panoweave.numerics.neighbors import compute_motion_consistency_mask
from panoweave.options import Options
from panoweave.pipeline.registration import find_alignments
from panoweave.runtime.executor import start_executor

MIN_MATCH_COUNT = 20


def compute_held_out_errors(alignment):
    features = [
        detect_features(photo, DetectorSettings("sift", max_pixel_count=0.5e6, max_feature_count=1000))
        for photo in alignment.photos
    ]
    for a, b in itertools.combinations(range(len(features)), 2):
        size = alignment.photos[b].size
        matches = match_descriptors(features[a], features[b], (alignment.photos[a].size, size), ratio_threshold=0.7)
        flow = matches.target - matches.source
        matches = matches[
            compute_motion_consistency_mask(matches.source, flow, tolerance=max(size) / 300, max_gradient=0.3)
        ]
        if len(matches) >= MIN_MATCH_COUNT:
            transferred = alignment.cameras[b].project_rays(alignment.cameras[a].unproject_points(matches.source))
            yield from np.fmin(np.linalg.norm(transferred - matches.target, axis=1), 1e4)


def measure_registration(directory, executor):
    photos = load_inputs(directory, executor).photos
    start = time.process_time()
    alignments = find_alignments(photos, Options(), executor).alignments
    seconds = f"{time.process_time() - start:.2f}"
    if not alignments:
        return [directory.name, f"0 of {len(photos)}", "rejected", "", "", "", seconds]
    registered_counts = " + ".join(str(len(alignment.photos)) for alignment in alignments)
    largest = alignments[0]
    errors = list(compute_held_out_errors(largest))
    error_cells = [f"{value:.2f}" for value in np.percentile(errors, [50, 90])] if errors else ["", ""]
    return [
        directory.name,
        f"{registered_counts} of {len(photos)}",
        largest.motion,
        str(len(largest.strategies)),
        *error_cells,
        seconds,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    directories = parser.parse_args().directories
    print("| set | registered | motion | strategies | median px | p90 px | CPU s |\n|---|---|---|---|---|---|---|")
    with start_executor(1) as executor:
        for directory in directories:
            print("|", " | ".join(measure_registration(directory, executor)), "|", flush=True)


if __name__ == "__main__":
    main()
