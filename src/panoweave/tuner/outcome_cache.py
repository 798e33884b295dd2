"""On-disk outcome cache, so that resumed or repeated training never evaluates a case twice."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

import panoweave
from panoweave.model.alignment import Alignment
from panoweave.registration.policy.strategies import MESH_CELL_COUNTS, STRATEGY_CATALOG


class OutcomeCache:
    """Cached outcomes, keyed by datasets, seed, strategy catalog and package version."""

    def __init__(self, directory: Path, datasets: Sequence[Alignment], seed: int) -> None:
        fingerprints = [[photo.fingerprint for photo in dataset.photos] for dataset in datasets]
        key_text = repr((panoweave.__version__, STRATEGY_CATALOG, MESH_CELL_COUNTS, fingerprints, seed))
        self._directory = directory / hashlib.sha256(key_text.encode()).hexdigest()[:16]
        self._directory.mkdir(parents=True, exist_ok=True)

    def load_or_compute_outcomes(
        self, count: int, name: str, outcome_type: Any, compute_outcomes: Callable[[range], Iterable[Any]]
    ) -> list[Any]:
        """Return the first `count` outcomes of the series `name`, calling `compute_outcomes` on uncached indices."""
        path = self._directory / f"{name}.jsonl"
        with path.open("a+b") as file:
            file.seek(0)
            complete_lines = [line for line in file if line.endswith(b"\n")]  # a killed run may leave a partial line
            file.truncate(sum(map(len, complete_lines)))
            outcomes = msgspec.json.Decoder(outcome_type).decode_lines(b"".join(complete_lines[:count]))
            for outcome in compute_outcomes(range(len(outcomes), count)):
                file.write(msgspec.json.encode(outcome) + b"\n")
                file.flush()
                outcomes.append(outcome)
        return outcomes
