"""Tests of the bound on strategies for an input of unrelated photos."""

from unittest.mock import Mock

from panoweave.registration.policy import selection
from panoweave.registration.policy.strategies import STRATEGY_CATALOG
from panoweave.registration.view_graph import ViewGraph


def count_strategies(sequence_lengths, monkeypatch, executor):
    """Return the number of strategies selected for each sequence, if none gives a match."""
    monkeypatch.setattr(selection, "PolicyFeatureExtractor", Mock())
    policy, matcher = Mock(), Mock(**{"select_bridge_pairs.return_value": []})
    policy.select_strategy = lambda _features, _tried, candidates: next(iter(candidates), None)
    select_strategy, counts = selection.create_strategy_selector([], policy, "auto", executor), []
    for rank, length in enumerate(sequence_lengths):
        indices, tried = list(range(100 * rank, 100 * rank + length)), []
        graph = ViewGraph([], indices, frozenset())
        while strategy := select_strategy(graph, matcher, [[index] for index in indices], tried):
            tried.append(strategy)
        counts.append(len(tried))
    return counts


def test_few_unmatched_photos_do_not_limit_later_sequences(monkeypatch, executor):
    assert count_strategies([3, 3, 3], monkeypatch, executor) == [len(STRATEGY_CATALOG)] * 3


def test_many_unmatched_photos_limit_later_sequences(monkeypatch, executor):
    assert count_strategies([20, 3, 9], monkeypatch, executor) == [len(STRATEGY_CATALOG), 2, 2]
