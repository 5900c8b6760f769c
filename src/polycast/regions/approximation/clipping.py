"""Finding a clip at the end of a graph, so that it can be applied exactly after the polynomial.

A proof trusts this module. Each output is traced back through scalings, shifts and clips. Such a
chain equals its affine steps followed by one clip, to limits that the chain itself computes.
"""

import math
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.rounding import ROUNDING_ERROR, WEIGHT_ERROR, inflate_bound
from polycast.graph.maps import Dense, Diagonal, Map, Sparse
from polycast.graph.nodes import Elementwise, Graph, Linear, Node, Select

MAX_OUTPUTS = 64
MAX_DEPTH = 16


class FinalClip(NamedTuple):
    """The model is within `error` of clip(g, *limits). `graph` gives g, and then the model."""

    graph: Graph
    limits: Floats  # (2, outputs)
    error: Floats  # (outputs,)


class _Step(NamedTuple):
    """clip(scale · u + shift, lower, upper), where u is `element` of `node`."""

    node: int
    element: int
    scale: float = 1.0
    shift: float = 0.0
    lower: float = -math.inf
    upper: float = math.inf


def find_final_clip(graph: Graph) -> FinalClip | None:
    """Return the clip that ends `graph`, or None if no output has one."""
    count, last = graph.n_outputs, len(graph.nodes) - 1
    chains = [_trace_output(graph, j) for j in range(count)] if count <= MAX_OUTPUTS else []
    if not any(chains):
        return None
    depth = max(map(len, chains))
    chains = [c + [_Step(last, j)] * (depth - len(c)) for j, c in enumerate(chains)]
    outputs, ones = np.arange(count), np.ones(count)
    gathers = [
        (chain[0].node, Sparse(outputs[j : j + 1], np.array([chain[0].element]), ones[:1]))
        for j, chain in enumerate(chains)
    ]
    nodes: list[Node] = [*graph.nodes, Linear(count, tuple(gathers))]
    limits, size = np.outer([-np.inf, np.inf], ones), np.zeros(count)
    for scale, shift, lower, upper in np.array(chains)[..., 2:].transpose(1, 2, 0):
        if (scale != 1).any() or shift.any():
            nodes.append(Linear(count, ((len(nodes) - 1, Diagonal(scale.copy())),), shift.copy()))
        limits = np.clip(np.sort(scale * limits + shift, axis=0), lower, upper)
        finite = np.where(np.isfinite(limits), np.abs(limits), 0).max(axis=0)
        size = np.maximum(np.abs(scale) * size + np.abs(shift), finite)
    halves = (len(nodes) - 1, outputs), (last, count + outputs)
    nodes.append(Linear(2 * count, tuple((k, Sparse(rows, outputs, ones)) for k, rows in halves)))
    error = depth * (WEIGHT_ERROR + 2 * ROUNDING_ERROR) * size  # allowance: clip_limits
    return FinalClip(Graph(tuple(nodes)), limits, inflate_bound(error))


def _trace_output(graph: Graph, output: int) -> list[_Step]:
    """Return the steps from the earliest clip to this output, or none if there is no clip."""
    steps, node, element = list[_Step](), len(graph.nodes) - 1, output
    while len(steps) < MAX_DEPTH and (step := _find_step(graph, node, element)) is not None:
        steps.append(step)
        node, element = step.node, step.element
    while steps and (steps[-1].lower, steps[-1].upper) == (-math.inf, math.inf):
        steps.pop()
    return steps[::-1]


def _find_step(graph: Graph, index: int, element: int) -> _Step | None:
    node = graph.nodes[index]
    if isinstance(node, Linear):
        weights, shift = _list_weights(node, element)
        return _Step(*weights[0], shift) if len(weights) == 1 else None
    if isinstance(node, Elementwise) and node.function.name in ("relu", "clip"):
        return _Step(node.source, element, 1.0, 0.0, *node.function.limits)
    if isinstance(node, Select) and node.keys == node.values and node.group == 2:
        for constant in 2 * element, 2 * element + 1:
            if (value := _find_constant(graph, node.values, constant)) is not None:
                return _Step(node.values, constant ^ 1, lower=value)  # max(value, the other one)
    return None


def _find_constant(graph: Graph, index: int, element: int) -> float | None:
    """Return the value of an element that is a bias, or a copy of one with either sign."""
    node = graph.nodes[index]
    if not isinstance(node, Linear):
        return None
    weights, bias = _list_weights(node, element)
    if not weights:
        return bias
    source, column, weight = weights[0]
    if len(weights) > 1 or bias or abs(weight) != 1:
        return None
    value = _find_constant(graph, source, column)
    return None if value is None else weight * value


def _list_weights(node: Linear, element: int) -> tuple[list[tuple[int, int, float]], float]:
    """Return (node, element, weight) for each summand of `element`, and its bias."""
    weights = [
        (source, column, weight)
        for source, linear_map in node.terms
        for column, weight in _list_row(linear_map, element)
        if weight
    ]
    return weights, 0.0 if node.bias is None else float(node.bias[element])


def _list_row(linear_map: Map, row: int) -> list[tuple[int, float]]:
    if isinstance(linear_map, Diagonal):
        return [(row, float(linear_map.weights[row]))]
    if isinstance(linear_map, Dense):
        block, column = divmod(row, linear_map.weights.shape[1])
        weights = linear_map.weights[:, column].tolist()
        return list(enumerate(weights, block * len(weights)))
    selected = linear_map.rows == row
    columns, weights = linear_map.columns[selected].tolist(), linear_map.weights[selected].tolist()
    return list(zip(columns, weights, strict=True))
