"""Algorithms on undirected graphs whose nodes are photo indices and whose edges are pairs."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from panoweave.geometry.types import Pair

Value = TypeVar("Value")


def build_adjacency(pairs: Iterable[Pair]) -> dict[int, list[int]]:
    adjacency: dict[int, list[int]] = defaultdict(list)
    for a, b in pairs:
        adjacency[a].append(b)
        adjacency[b].append(a)
    return adjacency


def find_connected_components(nodes: Iterable[int], pairs: Iterable[Pair]) -> list[list[int]]:
    """Return the connected components, largest first, each sorted."""
    adjacency, visited, components = build_adjacency(pairs), set[int](), []
    for start in nodes:
        if start not in visited:
            components.append(sorted(traverse_breadth_first(start, adjacency, len(adjacency) + 1)))
            visited.update(components[-1])
    return sorted(components, key=lambda component: (-len(component), component))


def label_components(components: Iterable[Iterable[int]]) -> dict[int, int]:
    """Return the index in `components` of each node."""
    return {node: index for index, component in enumerate(components) for node in component}


def select_subgraph(nodes: Collection[int], edges: Mapping[Pair, Value]) -> dict[Pair, Value]:
    """Return the `edges` with both endpoints in `nodes`."""
    node_set = set(nodes)
    return {pair: value for pair, value in edges.items() if node_set.issuperset(pair)}


def split_into_subgraphs(components: Sequence[Sequence[int]], edges: Mapping[Pair, Value]) -> list[dict[Pair, Value]]:
    """Return the result of `select_subgraph` for each of the disjoint `components`."""
    component_indices = label_components(components)
    subgraphs: list[dict[Pair, Value]] = [{} for _ in components]
    for a, b in sorted(edges):
        if a in component_indices and component_indices[a] == component_indices.get(b):
            subgraphs[component_indices[a]][a, b] = edges[a, b]
    return subgraphs


def make_pair(a: int, b: int) -> Pair:
    """Return (a, b) with the smaller index first."""
    return (a, b) if a < b else (b, a)


def build_maximum_spanning_tree(weights: Mapping[Pair, float]) -> dict[int, int]:
    """Return the parent of each node (Prim's algorithm), parents first. The root is its own parent."""
    adjacency = build_adjacency(weights)
    root = max(adjacency, key=lambda node: sum(weights[make_pair(node, neighbor)] for neighbor in adjacency[node]))
    parents: dict[int, int] = {}
    frontier = [(0.0, root, root)]
    while frontier:
        _, node, parent = heapq.heappop(frontier)
        if node not in parents:
            parents[node] = parent
            for neighbor in adjacency[node]:
                heapq.heappush(frontier, (-weights[make_pair(node, neighbor)], neighbor, node))
    return parents


def compute_tree_distances(parents: Mapping[int, int], pairs: Iterable[Pair]) -> list[int]:
    """Return the number of tree edges between the two nodes of each of `pairs`."""
    depths: dict[int, int] = {}
    for node, parent in parents.items():
        depths[node] = depths.get(parent, -1) + 1
    distances = []
    for a, b in pairs:
        edge_count = 0
        while a != b:
            a, b = (parents[a], b) if depths[a] > depths[b] else (a, parents[b])
            edge_count += 1
        distances.append(edge_count)
    return distances


def traverse_breadth_first(start: int, adjacency: Mapping[int, list[int]], max_count: int) -> list[int]:
    """Return up to `max_count` nodes in breadth-first order from `start`."""
    order, visited = [start], {start}
    for node in order:
        if len(order) >= max_count:
            break
        order += [neighbor for neighbor in dict.fromkeys(adjacency[node]) if neighbor not in visited]
        visited.update(adjacency[node])
    return order[:max_count]


def is_within_distance(a: int, b: int, adjacency: Mapping[int, list[int]], max_distance: int) -> bool:
    """Return whether a path of at most `max_distance` edges connects `a` and `b`."""
    reached = {a}
    for _ in range(max_distance - 1):
        reached.update([neighbor for node in reached for neighbor in adjacency[node]])
    return not reached.isdisjoint(adjacency[b])


def sort_pairs_for_locality(pairs: Collection[Pair]) -> list[Pair]:
    """Return `pairs` in breadth-first order from a peripheral node, so that few photos are cached at once."""
    adjacency = build_adjacency(pairs)
    ranks: dict[int, int] = {}
    for start in sorted(adjacency):
        if start not in ranks:
            peripheral = traverse_breadth_first(start, adjacency, len(adjacency))[-1]
            order = traverse_breadth_first(peripheral, adjacency, len(adjacency))
            ranks |= {node: rank for rank, node in enumerate(order, len(ranks))}
    return sorted(pairs, key=lambda pair: sorted((ranks[pair[0]], ranks[pair[1]]), reverse=True))


def find_bridges(pairs: Collection[Pair]) -> set[Pair]:
    """Return the edges of the connected graph `pairs` that lie on no cycle."""
    parents = build_maximum_spanning_tree(dict.fromkeys(pairs, 1.0))
    tree_pairs = {make_pair(node, parent) for node, parent in parents.items() if node != parent}
    # Each other edge toggles its own bit at both ends, so a subtree that no such edge leaves has no bit set.
    cut_bits = dict.fromkeys(parents, 0)
    for bit, pair in enumerate(set(pairs) - tree_pairs):
        for node in pair:
            cut_bits[node] ^= 1 << bit
    for node, parent in reversed(parents.items()):
        cut_bits[parent] ^= cut_bits[node]
    return {make_pair(node, parent) for node, parent in parents.items() if node != parent and not cut_bits[node]}
