"""Common subexpression elimination, for graphs that inline several related models."""

from collections.abc import Hashable, Sequence

from polycast.graph.maps import Dense, Diagonal, Map
from polycast.graph.nodes import Elementwise, Linear, Node, Product, Select


def merge_duplicate_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Point every reader at the first of equal nodes, which leaves the others unused.

    A value that is computed once has one remainder in a proof, which can then cancel.
    """
    first_positions: dict[Hashable, int] = {}
    map_numbers: dict[Hashable, int] = {}
    numbers_by_id: dict[int, int] = {}
    merged, positions = list[Node](), list[int]()

    def get_map_number(linear_map: Map) -> int:
        if id(linear_map) not in numbers_by_id:
            key = _describe_map(linear_map)
            numbers_by_id[id(linear_map)] = map_numbers.setdefault(key, len(map_numbers))
        return numbers_by_id[id(linear_map)]

    for original in nodes:
        node = original.with_sources([positions[source] for source in original.sources])
        details: Hashable = None
        sources = tuple(sorted(node.sources)) if isinstance(node, Product) else node.sources
        match node:
            case Linear(bias=bias):
                numbers = tuple(get_map_number(linear_map) for _, linear_map in node.terms)
                details = numbers, None if bias is None else bias.tobytes()
            case Elementwise():
                details = node.function
            case Select():
                details = node.group, node.free
        key = type(node).__name__, node.size, sources, details
        positions.append(first_positions.setdefault(key, len(merged)))
        merged.append(node)
    return merged


def _describe_map(linear_map: Map) -> Hashable:
    if isinstance(linear_map, Dense):  # related models share their matrices
        return id(linear_map.weights), linear_map.repeat
    if isinstance(linear_map, Diagonal):
        return linear_map.weights.tobytes()
    return linear_map.rows.tobytes(), linear_map.columns.tobytes(), linear_map.weights.tobytes()
