"""The exact strategies for expanding a graph, with their costs.

A strategy propagates series forward up to some degree k. The forward strategy has k = order. With
a lower k, `backward` supplies the rest, which is exact while order <= 2k + 1.
"""

from typing import NamedTuple

from polycast.expansion.cost import Cost, Workload, estimate_cost
from polycast.graph.nodes import Elementwise, Node, Product, Select

MAX_BACKWARD_ORDER = 16  # past this the forward strategy is always as good


class Strategy(NamedTuple):
    requested_order: int
    order: int  # the highest degree, up to the requested one, in which the output has terms
    forward_degree: int
    degrees: tuple[int, ...]  # each node's true degree, up to requested_order + 1
    cost: Cost


def compute_degrees(nodes: tuple[Node, ...], input_degree: int, unbounded: int) -> tuple[int, ...]:
    degrees = [min(input_degree, unbounded)]
    for node in nodes[1:]:
        match node:
            case Elementwise(source=source, function=function):
                factor = function.piecewise_degree
                degree = degrees[source] * (unbounded if factor is None else factor)
            case Product():
                degree = degrees[node.left] + degrees[node.right]
            case Select():
                degree = degrees[node.values]
            case _:
                degree = max((degrees[source] for source in node.sources), default=0)
        degrees.append(min(degree, unbounded))
    return tuple(degrees)


def list_strategies(
    nodes: tuple[Node, ...], variable_count: int, order: int, input_degree: int = 1
) -> list[Strategy]:
    """Return every exact strategy, the forward one last."""
    degrees = compute_degrees(nodes, input_degree, order + 1)
    top = min(order, degrees[-1])
    lowest = top // 2 if input_degree == 1 and top <= MAX_BACKWARD_ORDER else top
    workload = Workload(nodes, degrees)
    return [
        Strategy(
            order,
            top,
            forward_degree,
            degrees,
            estimate_cost(workload, variable_count, order, top, forward_degree),
        )
        for forward_degree in range(lowest, top + 1)
    ]
