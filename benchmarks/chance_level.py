"""Measure how much of an overlap matches by chance, on photos of one panorama that are known not to overlap.

    python benchmarks/chance_level.py DIRECTORY... [--count 100]

Each DIRECTORY contains one set of photos. In each false pair, one photo of a true link is replaced by a photo of the
same set that overlaps neither, so the subject, the noise and the shape of the overlap are those of the job.
"""

import argparse
from pathlib import Path

import numpy as np

from panoweave.alignment.overlap import compute_covered_fraction
from panoweave.matching.verification.dense import OverlapScore, OverlapVerdict, verify_overlaps
from panoweave.model.alignment import Alignment
from panoweave.runtime.executor import Executor, start_executor
from panoweave.tuner.datasets import load_photo_datasets


def score_false_pairs(alignment: Alignment, count: int, executor: Executor) -> list[OverlapScore]:
    """Return the scores of at most `count` false pairs."""
    photos, cameras, scores = alignment.photos, alignment.cameras, []
    triples = [(a, b, c) for a, b in alignment.tie_points for c in range(len(photos))]
    for a, b, c in np.random.default_rng(0).permutation(triples):
        is_disjoint = not compute_covered_fraction([cameras[c]], [cameras[a], cameras[b]])
        if is_disjoint and photos[c].size == photos[b].size:
            scores += verify_overlaps(
                [photos[a], photos[c]], {0: cameras[a], 1: cameras[b]}, [(0, 1)], executor
            ).values()
        if len(scores) == count:
            break
    return scores


def print_row(name: str, scores: list[OverlapScore]) -> None:
    if scores := [score for score in scores if score.verdict is not OverlapVerdict.TEXTURELESS]:
        percentiles = np.percentile([100 * score.matched_fraction for score in scores], [1, 50, 95, 99, 100])
        verdicts = (OverlapVerdict.CONTRADICTED, OverlapVerdict.DOUBTFUL, OverlapVerdict.VERIFIED)
        counts = [sum(score.verdict is verdict for score in scores) for verdict in verdicts]
        print(f"| {len(scores)} {name} |", " | ".join(f"{value:.0f}" for value in (*percentiles, *counts)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=100, help="maximum number of false pairs per panorama")
    arguments = parser.parse_args()
    print("| pairs | matched %, p1 | median | p95 | p99 | maximum | contradicted | doubtful | verified |")
    print("|---" * 9 + "|")
    false_scores: list[OverlapScore] = []
    true_scores: list[OverlapScore] = []
    with start_executor(1) as executor:
        for alignment in load_photo_datasets(arguments.directories, executor):
            scores, cameras = (
                score_false_pairs(alignment, arguments.count, executor),
                dict(enumerate(alignment.cameras)),
            )
            print_row(f"false, {Path(alignment.photos[0].name).parent.name}", scores)
            false_scores += scores
            true_scores += verify_overlaps(alignment.photos, cameras, alignment.tie_points, executor).values()
    print_row("false", false_scores)
    print_row("true links", true_scores)


if __name__ == "__main__":
    main()
