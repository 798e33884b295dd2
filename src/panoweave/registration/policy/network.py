"""The policy networks, and the tuner file that stores them. `msgspec.field` names are the keys of that file."""

import logging
from collections.abc import Collection
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from panoweave.alignment.mesh.energy import MeshObservations
from panoweave.errors import UsageError
from panoweave.geometry.types import Array
from panoweave.registration.policy.features import MESH_FEATURE_COUNT, PAIR_FEATURE_COUNT, compute_mesh_features
from panoweave.registration.policy.strategies import MESH_CELL_COUNTS, STRATEGY_CATALOG, MatchingStrategy
from panoweave.runtime.files import read_text_file

logger = logging.getLogger(__name__)

POLICY_FORMAT = "panoweave tuner 1"
DEFAULT_POLICY_PATH = Path(__file__).with_name("tuner.json")
MAX_POLICY_FILE_BYTES = 10 << 20
MAX_SECONDS_PER_MATCH = 3.0  # CPU time per pair that connecting a photo justifies
FALSE_MATCH_COST = 3.0  # relative to the benefit of a true match


class MultilayerPerceptron(msgspec.Struct, frozen=True):
    """A ReLU network with one hidden layer. Inputs are clipped to their range in training, and standardized."""

    input_min: list[float] = msgspec.field(name="least")
    input_max: list[float] = msgspec.field(name="most")
    input_mean: list[float] = msgspec.field(name="mean")
    input_deviation: list[float] = msgspec.field(name="spread")
    hidden_weights: list[list[float]] = msgspec.field(name="inner")  # the last row is the bias
    output_weights: list[list[float]] = msgspec.field(name="outer")  # the last row is the bias

    def __call__(self, inputs: Array) -> Array:
        hidden_weights, output_weights = np.array(self.hidden_weights), np.array(self.output_weights)
        standardized = (np.clip(inputs, self.input_min, self.input_max) - self.input_mean) / self.input_deviation
        activations = np.maximum(standardized @ hidden_weights[:-1] + hidden_weights[-1], 0)
        outputs: Array = activations @ output_weights[:-1] + output_weights[-1]
        return outputs

    def has_valid_shape(self, input_count: int, output_count: int) -> bool:
        """Return whether the parameters are consistent, with `input_count` inputs and `output_count` outputs."""
        input_statistics = (self.input_min, self.input_max, self.input_mean, self.input_deviation)
        return (
            {*map(len, input_statistics), len(self.hidden_weights) - 1} == {input_count}
            and {*map(len, self.hidden_weights)} == {len(self.output_weights) - 1}
            and {*map(len, self.output_weights)} == {output_count}
            and min(self.input_deviation) > 0
        )


class PolicyModel(msgspec.Struct, frozen=True):
    """The networks that select the matching strategy and the mesh size."""

    format: str
    # Input: pair features and a failure flag per strategy. Output, per strategy:
    # log odds of a true match, log odds of a false match, and log run time in seconds.
    matching_network: MultilayerPerceptron = msgspec.field(name="linking")
    # Input: mesh features. Output: the loss for each of MESH_CELL_COUNTS.
    mesh_network: MultilayerPerceptron = msgspec.field(name="warping")

    def select_strategy(
        self,
        pair_features: Array,
        failed_strategies: Collection[MatchingStrategy],
        candidates: Collection[MatchingStrategy],
    ) -> MatchingStrategy | None:
        """Return the candidate with the highest expected benefit per second, or None if none is worth its cost.

        `pair_features` has shape (pair_count, PAIR_FEATURE_COUNT).
        """
        failure_flags = [strategy in failed_strategies for strategy in STRATEGY_CATALOG]
        inputs = np.hstack([pair_features, np.tile(failure_flags, (len(pair_features), 1))])
        true_logits, false_logits, log_seconds = np.hsplit(self.matching_network(inputs), 3)
        benefits = _compute_union_probability(true_logits) - FALSE_MATCH_COST * _compute_union_probability(false_logits)
        benefit_rates = benefits / np.exp(log_seconds).mean(0)
        benefit_rates *= [strategy in candidates for strategy in STRATEGY_CATALOG]
        logger.debug("benefit_rates=%s", benefit_rates)
        return STRATEGY_CATALOG[benefit_rates.argmax()] if benefit_rates.max() * MAX_SECONDS_PER_MATCH > 1 else None

    def select_cell_count(self, observations: MeshObservations) -> int:
        """Return the mesh cell count with the lowest predicted loss."""
        return MESH_CELL_COUNTS[self.mesh_network(compute_mesh_features(observations)).argmin()]


def load_policy(option: str) -> PolicyModel | None:
    """Return the policy for the `tuner` option value: None for "off", the default for "on", else a file's."""
    if option.lower() == "off":
        return None
    return _load_default_policy() if option.lower() == "on" else _read_policy_file(Path(option))


@cache
def _load_default_policy() -> PolicyModel:
    return msgspec.json.decode(DEFAULT_POLICY_PATH.read_bytes(), type=PolicyModel)


def _read_policy_file(path: Path) -> PolicyModel:
    if not path.is_file():
        raise UsageError(f"tuner={path}: there is no file at this path. Give on, off or a file from `panoweave train`.")
    text = read_text_file(path) if path.stat().st_size <= MAX_POLICY_FILE_BYTES else ""
    try:
        policy = msgspec.json.decode(text, type=PolicyModel)
    except msgspec.DecodeError:
        raise UsageError(f"tuner={path} is not a tuner file. Create one with `panoweave train`.") from None
    strategy_count = len(STRATEGY_CATALOG)
    if not (
        policy.format == POLICY_FORMAT
        and policy.matching_network.has_valid_shape(PAIR_FEATURE_COUNT + strategy_count, 3 * strategy_count)
        and policy.mesh_network.has_valid_shape(MESH_FEATURE_COUNT, len(MESH_CELL_COUNTS))
    ):
        raise UsageError(f"tuner={path} is damaged or from another version. Create it again with `panoweave train`.")
    return policy


def _compute_union_probability(log_odds: Array) -> Array:
    """Return, per column of `log_odds`, the probability that the event occurs in at least one row."""
    probabilities: Array = -np.expm1(-np.logaddexp(0, log_odds).sum(0))
    return probabilities
