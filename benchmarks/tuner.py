"""Compare strategy selection policies on small cases sampled from photos outside the training set.

    python benchmarks/tuner.py DIRECTORY... [--scene IMAGE] [--count 500]

Each DIRECTORY contains one set of photos. Two simulated towns are always added.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from panoweave.features.detection import DetectorSettings
from panoweave.options import Options
from panoweave.pipeline.registration import find_alignments
from panoweave.registration.policy.network import load_policy
from panoweave.registration.policy.strategies import (
    FALLBACK_STRATEGY,
    MESH_CELL_COUNTS,
    STRATEGY_CATALOG,
    MatchingStrategy,
)
from panoweave.runtime.executor import start_executor
from panoweave.tuner.datasets import load_photo_datasets, sample_scene_datasets, simulate_town_datasets
from panoweave.tuner.outcomes import (
    FALSE_MATCH_THRESHOLD,
    compute_median_transfer_error,
    compute_normalized_error,
    evaluate_disconnected_pairs,
    evaluate_mesh_case,
    run_first_pass,
)
from panoweave.tuner.trials import generate_training_case

POLICY_LABELS = ("(a) best fixed settings", "(b) rule-based escalation", "(c) network", "(d) oracle")
MIN_HELD_OUT_COUNT = 20  # held-out matches required to evaluate a pair


def select_heuristic_strategy(graph, matcher, components, tried):
    """Return the next strategy of the rule-based escalation baseline, or None."""
    disconnected = [photo for component in components[1:] for photo in component]
    median_feature_count = np.median([len(matcher.feature_store.initial_features[photo]) for photo in disconnected])
    isolated_count = sum(len(component) == 1 for component in components[1:])
    is_sparse = not graph.matches or (median_feature_count < 300 and isolated_count > len(graph.photo_indices) / 4)
    candidates = {
        MatchingStrategy(detector_settings=DetectorSettings("sift", max_feature_count=1000)): median_feature_count > 60,
        MatchingStrategy(
            detector_settings=DetectorSettings("corners", max_pixel_count=1e6, max_feature_count=2500, sensitivity=6)
        ): True,
        MatchingStrategy(
            detector_settings=DetectorSettings("sift", max_pixel_count=0.6e6, max_feature_count=2500, sensitivity=5)
        ): is_sparse,
    }
    return next(
        (strategy for strategy, is_applicable in candidates.items() if is_applicable and strategy not in tried), None
    )


def make_oracle_selector(other_variant):
    """Return a selector of the strategy that matched the most pairs in `other_variant` of the case.

    Equal counts are resolved in favor of the best fixed strategy.
    """
    pair_outcomes = evaluate_disconnected_pairs(other_variant)

    def score_strategy(index):
        outcomes = [pair.strategy_outcomes[index] for pair in pair_outcomes]
        return (
            sum(round(a.reward) - a.is_false_match for a in outcomes),
            STRATEGY_CATALOG[index] == FALLBACK_STRATEGY,
            sum(a.reward for a in outcomes),
        )

    best_strategy = STRATEGY_CATALOG[max(range(len(STRATEGY_CATALOG)), key=score_strategy)]
    return lambda graph, matcher, components, tried: None if best_strategy in tried else best_strategy


def evaluate_policy(case, tuner, selector, executor):
    """Return (success, error, seconds, is_wrong) for `case`.

    Success requires exactly the expected photos, each aligned within tolerance.
    """
    photos = [replace(photo) for photo in case.photos]  # new objects bypass the caches
    start = time.process_time()
    result = find_alignments(photos, Options(parallax="off", tuner=tuner), executor, select_strategy=selector)
    seconds = time.process_time() - start
    errors, is_wrong, is_complete = [], False, False
    for alignment in result.alignments:
        cameras = {photo.input_index: camera for photo, camera in zip(alignment.photos, alignment.cameras, strict=True)}
        is_complete |= list(cameras) == list(range(case.panorama_photo_count))
        is_wrong |= min(cameras) < case.panorama_photo_count <= max(cameras)
        for (a, b), tie_points in case.held_out_points.items():
            if len(tie_points) >= MIN_HELD_OUT_COUNT and {a, b} <= cameras.keys():
                transferred = cameras[b].project_rays(cameras[a].unproject_points(tie_points.points_a))
                normalized_error = compute_normalized_error(case, (a, b), transferred)
                errors.append((normalized_error, compute_median_transfer_error(case, (a, b), transferred)))
    max_normalized_error, max_error = np.max(errors, axis=0) if errors else (0, np.nan)
    success = is_complete and max_normalized_error <= 1
    return success, max_error if success else np.nan, seconds, is_wrong or max_normalized_error > FALSE_MATCH_THRESHOLD


def compare_policies(dataset, seed, case_index, tuner, executor):
    """Return the category of case `case_index` and its result under each of `POLICY_LABELS`."""
    case = generate_training_case(dataset, seed, case_index, variant_index=1)
    first_component = next(component for component in run_first_pass(case)[0].find_components() if 0 in component)
    category = (
        "hard"
        if len(first_component) < case.panorama_photo_count
        else "distractor"
        if case.panorama_photo_count < len(case.photos)
        else "easy"
    )
    oracle = (
        make_oracle_selector(generate_training_case(dataset, seed, case_index))
        if category == "hard"
        else lambda *_: None
    )
    policies = [("off", None), ("off", select_heuristic_strategy), (tuner, None), ("off", oracle)]
    # Rotate the order, since the first policy runs with cold CPU caches.
    results = {
        index: evaluate_policy(case, *policies[index], executor) for index in np.roll(range(len(policies)), case_index)
    }
    return category, [results[index] for index in range(len(policies))]


def format_confidence_interval(statistic, rows, format_spec):
    """Format `statistic(rows)` with its 95% bootstrap confidence interval over cases."""
    resamples = np.random.default_rng(0).integers(len(rows), size=(1000, len(rows)))
    low, high = np.nanpercentile([statistic(rows[indices]) for indices in resamples], [2.5, 97.5])
    return f"{statistic(rows):{format_spec}} ({low:{format_spec}} to {high:{format_spec}})"


def print_strategy_comparison(by_category):
    print("| cases | settings | success | wrong | error | ms | time over (b) |\n" + "|---" * 7 + "|")
    for category, outcomes in sorted(
        by_category.items(), key=lambda item: ("hard", "distractor", "easy").index(item[0])
    ):
        for index, label in enumerate(POLICY_LABELS):
            statistics = [
                (lambda rows, index=index: rows[:, index, 0].mean(), ".1%"),
                (lambda rows, index=index: rows[:, index, 3].mean(), ".1%"),
                (lambda rows, index=index: np.nanmedian(rows[:, index, 1]), ".2f"),
                (lambda rows, index=index: 1000 * rows[:, index, 2].mean(), ".0f"),
                (lambda rows, index=index: rows[:, index, 2].sum() / rows[:, 1, 2].sum(), ".2f"),
            ]
            cells = [
                format_confidence_interval(statistic, np.array(outcomes), format_spec)
                for statistic, format_spec in statistics
            ]
            print("|", " | ".join(["" if index else f"{len(outcomes)} {category}", label, *cells]), "|")
    successes = np.array(by_category["hard"])[..., 0]
    for name, baseline in (("(a)", 0), ("(b)", 1), ("(d)", 3)):
        advantage = format_confidence_interval(
            lambda rows, baseline=baseline: 100 * (rows[:, 2] - rows[:, baseline]).mean(), successes, ".1f"
        )
        print(f"\nOn hard cases (c) leads {name} by {advantage} points.", end="")
    print("\n")


def print_cell_count_comparison(cases, policy):
    table = np.array(
        [
            [(np.log(mesh.error), mesh.line_deviation, mesh.seconds, mesh.loss) for mesh in case.mesh_outcomes]
            for case in cases
        ]
    )
    predicted_losses = policy.mesh_network(np.array([case.policy_features for case in cases]))
    cell_counts = {
        "heuristic (`--tuner off`)": [case.default_cell_count for case in cases],
        "best fixed count": [MESH_CELL_COUNTS[table[..., 3].mean(0).argmin()]] * len(cases),
        "network": np.take(MESH_CELL_COUNTS, predicted_losses.argmin(1)),
        "oracle": np.take(MESH_CELL_COUNTS, table[..., 3].argmin(1)),
    }
    print(f"| {len(cases)} mesh cases | cells | error | line deviation, % | ms per photo | loss over heuristic |")
    print("|---" * 6 + "|")
    metrics_by_policy = {
        name: np.array(
            [
                [np.interp(n, MESH_CELL_COUNTS, column) for column in rows.T]
                for n, rows in zip(policy_counts, table, strict=True)
            ]
        )
        for name, policy_counts in cell_counts.items()
    }
    baseline = next(iter(metrics_by_policy.values()))
    for name, rows in metrics_by_policy.items():
        log_error, line_deviation, seconds, _ = rows.mean(0)
        loss = format_confidence_interval(np.mean, rows[:, 3] - baseline[:, 3], "+.3f")
        mean_cell_count = np.mean(cell_counts[name])
        print(
            f"| {name} | {mean_cell_count:.1f} | {np.exp(log_error):.2f} | {line_deviation:.3f} "
            f"| {1000 * seconds:.1f} | {loss} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="*", type=Path)
    parser.add_argument("--scene", action="append", default=[], type=Path, help="an equirectangular image")
    parser.add_argument("--count", type=int, default=500, help="number of cases")
    parser.add_argument("--seed", type=int, default=1, help="must differ from the training seed")
    parser.add_argument("--tuner", default="on", help="a file that `panoweave train` wrote")
    arguments = parser.parse_args()
    with start_executor(1) as executor:
        dataset = [
            *load_photo_datasets(arguments.directories, executor),
            *sample_scene_datasets(arguments.scene, executor),
            *simulate_town_datasets(2, arguments.seed, executor),
        ]
        by_category = defaultdict(list)
        for case_index in range(arguments.count):
            category, outcomes = compare_policies(dataset, arguments.seed, case_index, arguments.tuner, executor)
            by_category[category].append(outcomes)
        print_strategy_comparison(by_category)
        mesh_results = (evaluate_mesh_case(dataset, arguments.seed, index) for index in range(arguments.count // 4))
        if mesh_cases := [case for case in mesh_results if case]:
            print_cell_count_comparison(mesh_cases, load_policy(arguments.tuner))


if __name__ == "__main__":
    main()
