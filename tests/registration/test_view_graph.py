"""Tests of the immutable view graph."""

from panoweave.model.matches import EMPTY_TIE_POINTS, PairMatch
from panoweave.registration.view_graph import ViewGraph


def make_matches(*pairs):
    return {pair: PairMatch(EMPTY_TIE_POINTS, 1.0) for pair in pairs}


def test_add_matches_appends_to_new_graph():
    graph = ViewGraph([], range(4), matches=make_matches((2, 3), (0, 1)))
    new_matches = make_matches((1, 2), (2, 3))
    extended_graph = graph.add_matches(new_matches)
    assert list(extended_graph.matches) == [(2, 3), (0, 1), (1, 2)]
    assert extended_graph.matches[2, 3] is new_matches[2, 3]
    assert extended_graph.find_components() == [[0, 1, 2, 3]]
    assert list(graph.matches) == [(2, 3), (0, 1)]


def test_remove_matches_splits_component_in_new_graph():
    graph = ViewGraph([], range(4), matches=make_matches((2, 3), (0, 1), (1, 2)))
    assert graph.remove_matches([(0, 1), (0, 3)]).find_components() == [[1, 2, 3], [0]]
    assert graph.find_components() == [[0, 1, 2, 3]]
