"""A graph's operation counts and smoothness, for `polycast inspect`."""

import math
from collections import Counter
from typing import NamedTuple

from polycast.graph.maps import Dense
from polycast.graph.nodes import Elementwise, Graph, Linear, Node, Product, Select


class Summary(NamedTuple):
    operations: dict[str, int]  # elements, by kind of operation
    n_weights: int  # in the distinct matrices
    kinks: list[str]  # the operations that are not smooth everywhere
    singularities: list[str]  # those that are undefined somewhere
    smoothness: str


def summarize_graph(graph: Graph) -> Summary:
    operations: Counter[str] = Counter()
    matrices: dict[int, int] = {}
    kinks, singularities = set(), set()
    is_nonlinear = False
    for node in graph.nodes[1:]:
        operations[name := _get_operation_name(node)] += node.size
        if isinstance(node, Linear):
            matrices |= {
                id(m.weights): m.weights.size for _, m in node.terms if isinstance(m, Dense)
            }
        elif isinstance(node, Elementwise):
            function = node.function
            is_nonlinear |= function.piecewise_degree is None
            if function.kinks:
                kinks.add(name)
            if function.poles or any(map(math.isfinite, function.domain)):
                singularities.add(name)
        elif isinstance(node, Product):
            is_nonlinear = True
        elif isinstance(node, Select) and not node.free and node.group > 1:
            kinks.add(name)
    smoothness = "piecewise " * bool(kinks) + ("smooth" if is_nonlinear else "linear")
    return Summary(
        dict(operations), sum(matrices.values()), sorted(kinks), sorted(singularities), smoothness
    )


def _get_operation_name(node: Node) -> str:
    match node:
        case Elementwise():
            return node.function.name
        case Product():
            return "product"
        case Select(free=False) if node.group > 1:
            return "max" if node.keys == node.values else "choice"
    return "linear"
