"""Rewrite a graph's Select nodes with ReLUs, steps and products, which have linear bounds."""

import numpy as np

from polycast.base.arrays import Indices
from polycast.graph.functions import get_function
from polycast.graph.maps import Sparse
from polycast.graph.nodes import Elementwise, Graph, Linear, Node, Product, Select

type _Slice = tuple[int, Indices]  # a node, and some of its elements


def lower_selects(graph: Graph) -> tuple[Graph, list[int]]:
    """Return a graph of the same function without Select nodes, and each node's index in it."""
    if not any(isinstance(node, Select) for node in graph.nodes):
        return graph, list(range(len(graph.nodes)))
    nodes, indices = list[Node](), list[int]()
    for node in graph.nodes:
        node = node.with_sources([indices[source] for source in node.sources])
        if isinstance(node, Select):
            _append_tournament(nodes, node)
        else:
            nodes.append(node)
        indices.append(len(nodes) - 1)
    return Graph(tuple(nodes)), indices


def _append_tournament(nodes: list[Node], select: Select) -> None:
    """Halve each group until one entry is left. Of two equal keys the earlier one wins."""

    def append(node: Node) -> _Slice:
        nodes.append(node)
        return len(nodes) - 1, np.arange(node.size)

    def append_sum(*terms: tuple[float, _Slice]) -> _Slice:
        rows = np.arange(len(terms[0][1][1]))
        maps = [
            (source, Sparse(rows, columns, np.full(len(rows), weight)))
            for weight, (source, columns) in terms
        ]
        return append(Linear(len(rows), tuple(maps)))

    keys, values, group = select.keys, select.values, select.group
    if group == 1:
        append_sum((1.0, (values, np.arange(select.size))))
    while group > 1:
        offsets, starts = np.arange(0, group, 2), np.arange(select.size)[:, None] * group
        first, second = ((starts + np.minimum(offsets + k, group - 1)).ravel() for k in (0, 1))
        size, is_maximum = len(first), keys == values
        lead = append_sum((1.0, (keys, first)), (-1.0, (keys, second)))[0]
        if is_maximum or group > 2:
            excess = append(Elementwise(size, lead, get_function("relu"), select.label))
            keys = append_sum((1.0, (keys, second)), (1.0, excess))[0]
        if is_maximum:
            values = keys
        else:
            switch = append(Elementwise(size, lead, get_function("step"), select.label))[0]
            difference = append_sum((1.0, (values, first)), (-1.0, (values, second)))[0]
            change = append(Product(size, switch, difference))
            values = append_sum((1.0, (values, second)), (1.0, change))[0]
        group = len(offsets)
