"""A graph's chain rule: each node's derivative as a linear function of its sources' derivatives.

At a kink, all nodes must take the same side. With a slope of 1 at 0, relu(x) - relu(-x) would
get the slope 2, which neither side has. So a tie is broken by the argument's own derivative along
one direction, which gives the limit of the Jacobian at x + εd as ε falls to 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.base.errors import UnsupportedError
from polycast.graph.maps import Dense, Map, Sparse
from polycast.graph.nodes import Elementwise, Graph, Linear, Node, Product, Select
from polycast.tracing.derivatives.rules import (
    MIN_SOFTPLUS_THRESHOLD,
    SLOPE_RULES,
    SOFTPLUS_THRESHOLD_LABEL,
)
from polycast.tracing.derivatives.tangents import (
    Tangent,
    count_products,
    scale_tangent,
    sum_tangents,
)
from polycast.tracing.tensor import Tensor, apply_function, select_by_key

KINK_LABEL = "the slope of "  # starts the label of the nodes that choose a side of a kink

# Receives a jump's operation and the values that are 0 at it.
type JumpHandler = Callable[[str, Tensor], None]


class Term(NamedTuple):
    """map(factor · tangent of source). None stands for the identity."""

    source: int
    factor: Tensor | None = None
    map: Map | None = None


class Linearization:
    """`graph` replayed on the (inputs,) tensor `x`, with the chain rule in the inputs `variables`.

    `direction` breaks ties at kinks. Without it the slopes are right almost everywhere along any
    curve, which is enough for bounds. A jump is refused, unless there is an `on_jump`.
    """

    def __init__(
        self,
        graph: Graph,
        x: Tensor,
        variables: Sequence[int],
        direction: Floats | None = None,
        on_jump: JumpHandler | None = None,
    ) -> None:
        self.graph, self.builder, self._on_jump = graph, x.builder, on_jump
        self.values, self.terms = [x], list[list[Term]]([[]])
        self.is_varying = [np.isin(np.arange(graph.n_inputs), variables)]  # by node and element
        self.directional: list[Tangent] = [None if direction is None else direction[None]]
        positions = [self.builder.gather_node(x.indices)]
        needed, guards = _find_needed_nodes(graph)
        for position, node in enumerate(graph.nodes[1:], 1):
            sources = [positions[source] for source in node.sources]
            positions.append(self.builder.append(node.with_sources(sources)))
            self.values.append(Tensor(self.builder, self.builder.get_node_indices(positions[-1])))
            is_varying = self._find_varying(node) & (position in needed)
            terms = self._linearize_node(node, is_varying) if is_varying.any() else []
            self.terms.append([term for term in terms if self.is_varying[term.source].any()])
            self.is_varying.append(is_varying & bool(self.terms[-1]))
            self.directional.append(self.push_node(position, self.directional))
        self.guards = [self.values[position] for position in guards]

    def push_node(self, position: int, tangents: Sequence[Tangent]) -> Tangent:
        """Return the tangent of one node, from the `tangents` of the nodes before it."""
        parts = [(scale_tangent(tangents[t.source], t.factor), t.map) for t in self.terms[position]]
        return sum_tangents(self.builder, parts, self.graph.nodes[position].size)

    def push_forward(self, seeds: Floats | Tensor) -> list[Tangent]:
        """Return every node's derivatives along the (directions, inputs) `seeds`."""
        tangents: list[Tangent] = [seeds]
        for position in range(1, len(self.terms)):
            tangents.append(self.push_node(position, tangents))
        return tangents

    def pull_back(self, seeds: Floats) -> Tangent:
        """Return the gradients of the (combinations, outputs) `seeds` of the outputs."""
        nodes, transposes = self.graph.nodes, dict[int, Floats]()
        parts: list[list[tuple[Tangent, Map | None]]] = [[] for _ in nodes]
        parts[-1].append((seeds, None))
        for position in range(len(nodes) - 1, 0, -1):
            adjoint = sum_tangents(self.builder, parts[position], nodes[position].size)
            for source, factor, linear_map in self.terms[position]:
                part = adjoint, None if linear_map is None else _transpose(linear_map, transposes)
                if factor is not None:
                    summed = sum_tangents(self.builder, [part], nodes[source].size)
                    part = scale_tangent(summed, factor), None
                parts[source].append(part)
        return sum_tangents(self.builder, parts[0], nodes[0].size)

    def _find_varying(self, node: Node) -> NDArray[np.bool_]:
        masks = self.is_varying
        if isinstance(node, Linear):
            counts = (
                count_products(linear_map, masks[source], node.size)
                for source, linear_map in node.terms
                if masks[source].any()
            )
            return np.asarray(sum(counts, np.zeros(node.size)) > 0)
        combined = np.logical_or.reduce([masks[source] for source in node.sources])
        return np.asarray(combined.reshape(node.size, -1).any(axis=1))

    def _linearize_node(self, node: Node, is_varying: NDArray[np.bool_]) -> list[Term]:
        match node:
            case Linear():
                return [Term(source, None, linear_map) for source, linear_map in node.terms]
            case Product(left=left, right=right) if left == right:
                return [Term(left, self.values[left] * 2)]
            case Product(left=left, right=right):
                return [Term(left, self.values[right]), Term(right, self.values[left])]
            case Elementwise():
                return self._linearize_function(node, is_varying)
            case Select():
                return self._linearize_selection(node)
        raise AssertionError(node)

    def _linearize_function(self, node: Elementwise, is_varying: NDArray[np.bool_]) -> list[Term]:
        u, name, parameters = self.values[node.source], node.function.name, node.function.parameters
        if name == "step":
            self._report_jump(node, u[is_varying])
            return []
        if name == "cut_softplus" and (self._on_jump or parameters[0] < MIN_SOFTPLUS_THRESHOLD):
            self._report_jump(node, u[is_varying] - parameters[0])

        @cache
        def build_gate(kink: float) -> Tensor:
            offset = u - kink if kink else u
            return self._build_gate(offset, self._get_directional(node.source), node.title)

        with self.builder.use_label(f"the derivative of {node.title}"):
            slope = SLOPE_RULES[name](u, self.values[-1], build_gate, *parameters)
        return [Term(node.source, slope)]

    def _linearize_selection(self, node: Select) -> list[Term]:
        rows, shape = np.arange(node.size), (node.size, node.group)
        if node.free:  # the outputs do not depend on which element is selected
            return [Term(node.values, None, Sparse(rows, rows * node.group, np.ones(node.size)))]
        is_maximum = node.keys == node.values
        is_negligible = node.label == SOFTPLUS_THRESHOLD_LABEL
        if not (is_maximum or is_negligible) and self.is_varying[node.keys].any():
            raise make_jump_error(node.label or "a selection by the largest key")
        slopes = self._get_directional(node.keys) if is_maximum else None
        slopes = None if slopes is None else slopes.reshape(shape)
        keys = self.values[node.keys].reshape(shape)
        gates, *_ = self._select_largest(keys, slopes, node.title)
        columns = np.arange(node.size * node.group)
        total = Sparse(columns // node.group, columns, np.ones(len(columns)))
        return [Term(node.values, gates.reshape(-1), total)]

    def _select_largest(
        self, keys: Tensor, slopes: Tensor | None, title: str
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return one-hot gates for the largest key of each row, that key, and its slope."""
        if keys.shape[1] == 1:
            return keys.lift(np.ones(keys.shape)), keys[:, 0], _take(slopes, 0)
        halves = slice(keys.shape[1] // 2), slice(keys.shape[1] // 2, None)
        (left, left_key, left_slope), (right, right_key, right_slope) = (
            self._select_largest(keys[:, half], _take(slopes, half), title) for half in halves
        )
        difference = None if left_slope is None else left_slope - right_slope
        gate = self._build_gate(left_key - right_key, difference, title)
        gates = [
            weight[:, None] if part.shape[1] == 1 else part * weight[:, None]
            for part, weight in ((left, gate), (right, 1 - gate))
        ]
        slope = None if difference is None else right_slope + gate * difference
        largest = keys.lift(np.maximum(left_key, right_key))
        return keys.lift(np.concatenate(gates, axis=1)), largest, slope

    def _build_gate(self, offset: Tensor, slope: Tensor | None, title: str) -> Tensor:
        """Return 1 where `offset` > 0 and 0 where it is < 0. At 0, do the same for `slope`."""
        with self.builder.use_label(KINK_LABEL + title):
            if slope is None:
                gate: Tensor = apply_function(offset, "step")
                return gate
            zeros, ones = (offset.lift(np.full(offset.shape, value)) for value in (0.0, 1.0))
            keys = np.stack([zeros, offset, -offset], axis=-1)  # the first wins a tie
            values = np.stack([apply_function(slope, "step"), ones, zeros], axis=-1)
            return offset.lift(select_by_key(offset.lift(keys), offset.lift(values)))

    def _get_directional(self, position: int) -> Tensor | None:
        tangent = self.directional[position]
        return None if tangent is None else self.values[0].lift(tangent)[0]

    def _report_jump(self, node: Elementwise, offsets: Tensor) -> None:
        operation = node.label if node.label.startswith(KINK_LABEL) else node.title
        if self._on_jump is not None:
            self._on_jump(operation, offsets)
        elif SOFTPLUS_THRESHOLD_LABEL not in operation:
            raise make_jump_error(operation)


def make_jump_error(operation: str) -> UnsupportedError:
    """Return the error for a jump in `operation`, which may be the slope of a kink."""
    if operation.startswith(KINK_LABEL):
        return UnsupportedError(
            f"The second derivative does not exist across the kink of "
            f"{operation.removeprefix(KINK_LABEL)}. Take first derivatives only, or use a smooth "
            "activation."
        )
    return UnsupportedError(
        f"The model may jump at {operation} (a comparison, sign or where), so it cannot be "
        "differentiated. Write a continuous choice with maximum, minimum, clip or abs."
    )


def _find_needed_nodes(graph: Graph) -> tuple[set[int], list[int]]:
    """Return the nodes that the outputs vary with, and the guards: those that are only multiplied
    by 0, to make the outputs NaN outside a domain."""
    needed, guards = {len(graph.nodes) - 1}, list[int]()
    for position, node in reversed(list(enumerate(graph.nodes))):
        if position in needed and isinstance(node, Linear):
            needed.update(source for source, linear_map in node.terms if linear_map.weights.any())
            guards += node.sources
        elif position in needed:
            needed.update(node.sources)
    return needed, sorted(set(guards) - needed)


def _take(values: Tensor | None, columns: int | slice) -> Tensor | None:
    return None if values is None else values[:, columns]


def _transpose(linear_map: Map, transposes: dict[int, Floats]) -> Map:
    """Return the transposed map. `transposes` keeps one copy of each matrix, by its id."""
    if not isinstance(linear_map, Dense):
        return linear_map.transpose()
    if id(linear_map.weights) not in transposes:
        transposes[id(linear_map.weights)] = np.ascontiguousarray(linear_map.weights.T)
    return replace(linear_map, weights=transposes[id(linear_map.weights)])
