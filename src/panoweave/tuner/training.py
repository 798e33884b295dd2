"""Network fitting with Adam. An ensemble of small networks is averaged to reduce variance on small datasets."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from panoweave.errors import PanoweaveError
from panoweave.geometry.types import Array
from panoweave.model.alignment import Alignment
from panoweave.registration.policy.network import POLICY_FORMAT, MultilayerPerceptron, PolicyModel
from panoweave.registration.policy.strategies import STRATEGY_CATALOG
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName
from panoweave.tuner.outcome_cache import OutcomeCache
from panoweave.tuner.outcomes import MeshCase, PairOutcome, evaluate_disconnected_pairs, evaluate_mesh_case
from panoweave.tuner.trials import generate_training_case

# Maps sample indices to the inputs and to a function that returns the loss gradient for given outputs.
BatchBuilder: TypeAlias = Callable[[Array], tuple[Array, Callable[[Array], Array]]]

BATCH_SIZE = 128
LEARNING_RATE = 0.01
TRAINING_CASES_PER_MESH_CASE = 6
TIME_LOSS_WEIGHT = 0.3  # of the log-time loss, relative to the cross-entropy


def fit_network(
    build_batch: BatchBuilder,
    sample_count: int,
    initial_output: Array,
    rng: np.random.Generator,
    step_count: int,
    ensemble_size: int = 4,
    hidden_size: int = 24,
    weight_decay: float = 0.3,
) -> MultilayerPerceptron:
    """Fit a perceptron with one hidden layer, starting from the constant `initial_output`.

    `weight_decay` applies to the weights, not to the biases.
    """
    inputs = build_batch(np.arange(sample_count))[0]
    mean, std = inputs.mean(0), inputs.std(0) + 0.05
    parameters = [
        rng.normal(0, inputs.shape[1] ** -0.5, (ensemble_size, inputs.shape[1], hidden_size)),
        np.zeros((ensemble_size, 1, hidden_size)),
        np.zeros((ensemble_size, hidden_size, len(initial_output))),
        np.tile(initial_output, (ensemble_size, 1, 1)),
    ]
    first_moments, second_moments = ([np.zeros_like(parameter) for parameter in parameters] for _ in range(2))
    for step in range(1, step_count + 1):
        batch_inputs, compute_gradient = build_batch(rng.integers(sample_count, size=BATCH_SIZE))
        batch_inputs = (batch_inputs - mean) / std
        activations = np.maximum(batch_inputs @ parameters[0] + parameters[1], 0)
        output_gradient = compute_gradient(activations @ parameters[2] + parameters[3]) / BATCH_SIZE
        hidden_gradient = (output_gradient @ parameters[2].mT) * (activations > 0)
        gradients = [
            batch_inputs.T @ hidden_gradient,
            hidden_gradient.sum(1)[:, None],
            activations.mT @ output_gradient,
            output_gradient.sum(1)[:, None],
        ]
        learning_rate = LEARNING_RATE * (1 - step / step_count)
        for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            first_moments[index] += 0.1 * (gradient - first_moments[index])
            second_moments[index] += 0.01 * (gradient**2 - second_moments[index])
            decay = 0 if index % 2 else learning_rate * weight_decay * parameter
            parameter -= learning_rate * first_moments[index] / (np.sqrt(second_moments[index]) + 1e-6) + decay
    # The mean of the ensemble is one network that has the hidden units of all members.
    hidden_weights = np.hstack([*np.concatenate(parameters[:2], axis=1)])
    output_weights = np.vstack([*parameters[2] / ensemble_size, parameters[3].mean(0)])
    arrays = (inputs.min(0), inputs.max(0), mean, std, hidden_weights, output_weights)
    return MultilayerPerceptron(*(array.round(4).tolist() for array in arrays))


def train_policy_model(
    datasets: Sequence[Alignment], case_count: int, seed: int, outcome_cache: OutcomeCache, executor: Executor
) -> PolicyModel:
    """Train both networks on `case_count` cases sampled from `datasets`."""

    def evaluate_pair_cases(indices: range) -> Iterator[list[PairOutcome]]:
        return executor.stream_tasks(_evaluate_training_case, [(datasets, seed, index) for index in indices])

    def evaluate_mesh_cases(indices: range) -> Iterator[MeshCase | None]:
        return (evaluate_mesh_case(datasets, seed, case_index) for case_index in executor.job.track_progress(indices))

    with executor.job.enter_stage(StageName.MATCHING_TRIALS):
        case_outcomes = outcome_cache.load_or_compute_outcomes(
            case_count, "pairs", list[PairOutcome], evaluate_pair_cases
        )
    with executor.job.enter_stage(StageName.MESH_TRIALS):
        mesh_results = outcome_cache.load_or_compute_outcomes(
            case_count // TRAINING_CASES_PER_MESH_CASE, "meshes", MeshCase | None, evaluate_mesh_cases
        )
    pair_outcomes = [outcome for case_pairs in case_outcomes for outcome in case_pairs]
    mesh_cases = [mesh_case for mesh_case in mesh_results if mesh_case]
    if not pair_outcomes or not mesh_cases:
        missing_data = "parallax" if pair_outcomes else "unmatched pair"
        raise PanoweaveError(f"The {case_count} training cases contain no {missing_data}. Increase --count or --towns.")
    with executor.job.enter_stage(StageName.POLICY_TRAINING):
        rng = np.random.default_rng(seed)
        return PolicyModel(
            POLICY_FORMAT, train_matching_network(pair_outcomes, rng), train_mesh_network(mesh_cases, rng)
        )


def train_matching_network(
    pair_outcomes: Sequence[PairOutcome], rng: np.random.Generator, step_count: int = 2500
) -> MultilayerPerceptron:
    """Train the network that predicts the reward, false-match probability and log time of each strategy.

    Every strategy was run on every pair, so any order of attempts can be replayed. Each sample marks a
    random subset of the failed strategies as tried, and the network predicts the outcomes of the others.
    """
    features = np.array([pair.policy_features for pair in pair_outcomes])
    measurements = [
        [
            (outcome.normalized_error is None, outcome.reward, outcome.is_false_match, outcome.seconds)
            for outcome in pair.strategy_outcomes
        ]
        for pair in pair_outcomes
    ]
    failed, rewards, false_matches, seconds = np.moveaxis(np.array(measurements, float), 2, 0)
    targets, log_seconds = np.hstack([rewards, false_matches]), np.log(seconds + 1e-3)

    def build_batch(indices: Array) -> tuple[Array, Callable[[Array], Array]]:
        # The order is independent of the outcomes and is truncated at the first match, as in the search.
        order = rng.random((len(indices), len(STRATEGY_CATALOG)))
        first_success = np.where(failed[indices] > 0, 1, order).min(1, keepdims=True)
        tried = order < rng.random((len(indices), 1)) ** 2
        loss_mask = ~(tried & (order >= first_success)).any(1, keepdims=True) & ~tried

        def compute_gradient(outputs: Array) -> Array:
            logits, predicted_log_seconds = np.split(outputs, [2 * len(STRATEGY_CATALOG)], axis=-1)
            gradients = [
                (1 + np.tanh(logits / 2)) / 2 - targets[indices],
                TIME_LOSS_WEIGHT * (predicted_log_seconds - log_seconds[indices]),
            ]
            return np.asarray(np.concatenate(gradients, -1) * np.tile(loss_mask, 3))

        return np.hstack([features[indices], tried]), compute_gradient

    base_rates = targets.mean(0).clip(1e-3, 1 - 1e-3)
    initial_output = np.r_[np.log(base_rates / (1 - base_rates)), log_seconds.mean(0)]
    return fit_network(build_batch, len(pair_outcomes), initial_output, rng, step_count)


def train_mesh_network(
    mesh_cases: Sequence[MeshCase], rng: np.random.Generator, step_count: int = 1000
) -> MultilayerPerceptron:
    """Train the network that predicts the relative loss of each mesh cell count."""
    features = np.array([mesh_case.policy_features for mesh_case in mesh_cases])
    losses = np.array([[outcome.loss for outcome in mesh_case.mesh_outcomes] for mesh_case in mesh_cases])
    losses -= losses.mean(1, keepdims=True)

    def build_batch(indices: Array) -> tuple[Array, Callable[[Array], Array]]:
        return features[indices], lambda outputs: (outputs - losses[indices]).clip(-0.2, 0.2)

    return fit_network(build_batch, len(mesh_cases), losses.mean(0), rng, step_count, hidden_size=6, weight_decay=1.0)


def _evaluate_training_case(datasets: Sequence[Alignment], seed: int, case_index: int) -> list[PairOutcome]:
    return evaluate_disconnected_pairs(generate_training_case(datasets, seed, case_index))
