"""Equations of motion are written one number at a time, but series arithmetic works on 16 lanes.

So narrow products and functions at the same depth are put side by side in one node, and the
linear nodes between them are multiplied out. That rounds the weights: it is not for proofs.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from polycast.base.arrays import Floats
from polycast.graph.maps import Dense
from polycast.graph.nodes import Elementwise, Graph, Linear, Node, Product, Select
from polycast.native.simd import LANES

MAX_WIDTH = 256  # of a packed node, whose maps are dense
MAX_SOURCES = 4

_packed: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()


class _Affine(NamedTuple):
    """bias + Σ (new node) @ matrix."""

    matrices: dict[int, Floats]
    bias: Floats


def pack_graph(graph: Graph) -> Graph:
    """A graph of the same function, with fewer narrow nodes if it can be."""
    if graph not in _packed:
        narrow = sum(isinstance(n, Product | Elementwise) and n.size < LANES for n in graph.nodes)
        # A dense map would carry an undefined lane past the choice that drops it.
        if (
            narrow < 2
            or graph.max_width > MAX_WIDTH
            or any(isinstance(n, Select) for n in graph.nodes)
        ):
            return graph
        _packed[graph] = _Packer(graph).graph
    return _packed[graph]


class _Packer:
    def __init__(self, graph: Graph) -> None:
        self.old, self.nodes = graph.nodes, [graph.nodes[0]]
        self.forms = {0: self.slice_node(0, 0, graph.n_inputs)}
        depths = [0]
        groups: dict[tuple[int, Any], list[int]] = defaultdict(list)
        for position, node in enumerate(graph.nodes[1:], 1):
            depth = max((depths[source] for source in node.sources), default=0)
            depths.append(depth + (not isinstance(node, Linear)))
            # At each depth the linear nodes come last, and keep their order.
            kind = node.function if isinstance(node, Elementwise) else type(node)
            groups[2 * depths[-1] + isinstance(node, Linear), kind].append(position)
        for (_, kind), positions in sorted(groups.items(), key=lambda group: group[0][0]):
            if kind is Linear:
                for position in positions:
                    self.forms[position] = self.fold_linear_node(self.old[position])
                continue
            count = max(1, MAX_WIDTH // max(self.old[position].size for position in positions))
            for first in range(0, len(positions), count):
                self.pack_nodes(positions[first : first + count])
        self.emit_linear_node([self.forms[len(self.old) - 1]])
        self.graph = Graph(tuple(self.nodes))

    def slice_node(self, node: int, first: int, size: int) -> _Affine:
        return _Affine({node: np.eye(self.nodes[node].size, size, -first)}, np.zeros(size))

    def fold_linear_node(self, node: Any) -> _Affine:
        matrices: dict[int, Floats] = {}
        bias = np.zeros(node.size) if node.bias is None else node.bias.copy()
        for source, linear_map in node.terms:
            linear_map.add_to(bias, self.forms[source].bias)
            for new, matrix in self.forms[source].matrices.items():
                if new not in matrices:
                    matrices[new] = np.zeros((len(matrix), node.size))
                linear_map.add_to(matrices[new], matrix)
        form = _Affine(matrices, bias)
        # A running sum, as along residual connections, would otherwise be added up again and again.
        return (
            form
            if len(matrices) <= MAX_SOURCES
            else self.slice_node(self.emit_linear_node([form]), 0, node.size)
        )

    def emit_linear_node(self, forms: list[_Affine]) -> int:
        """A new node that holds these side by side."""
        bias, first = np.concatenate([form.bias for form in forms]), 0
        matrices: dict[int, Floats] = {}
        for form in forms:
            for new, matrix in form.matrices.items():
                if new not in matrices:
                    matrices[new] = np.zeros((len(matrix), len(bias)))
                matrices[new][:, first : first + len(form.bias)] = matrix
            first += len(form.bias)
        terms = tuple((new, Dense(matrix)) for new, matrix in matrices.items())
        self.nodes.append(Linear(len(bias), terms, bias if bias.any() or not terms else None))
        return len(self.nodes) - 1

    def pack_nodes(self, positions: list[int]) -> None:
        members: list[Node] = [self.old[position] for position in positions]
        columns = list(zip(*(member.sources for member in members), strict=True))
        # A square keeps its single source, which halves its work.
        made = {
            column: self.emit_linear_node([self.forms[s] for s in column])
            for column in dict.fromkeys(columns)
        }
        joined = members[0].with_sources([made[column] for column in columns])
        self.nodes.append(replace(joined, size=sum(member.size for member in members)))
        first = 0
        for position, member in zip(positions, members, strict=True):
            self.forms[position] = self.slice_node(len(self.nodes) - 1, first, member.size)
            first += member.size
