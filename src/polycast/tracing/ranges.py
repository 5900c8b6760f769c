"""The range of every element of a graph under construction, over all real inputs.

Plain interval arithmetic is enough to decide what tracing needs: whether a NaN test can be true,
and whether integer arithmetic can wrap around. A NaN bound marks a possibly undefined element.
"""

from dataclasses import replace

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.graph.functions import Function
from polycast.graph.nodes import Elementwise, Linear, Node, Product, Select
from polycast.tracing.builder import Builder


@np.errstate(all="ignore")
def compute_range(builder: Builder, indices: Indices) -> Floats:
    """Return the (2, *indices.shape) lower and upper bounds of the elements at `indices`."""
    for index in range(len(builder.ranges), len(builder.nodes)):
        builder.ranges.append(_bound_node(builder.nodes[index], builder.ranges))
    result = np.empty((2, indices.size))
    for node, part, offsets in builder.group_by_node(indices.ravel()):
        result[:, part] = builder.ranges[node][:, offsets]
    return result.reshape(2, *indices.shape)


def _bound_node(node: Node, ranges: list[Floats]) -> Floats:
    if isinstance(node, Linear):
        return _bound_linear(node, ranges)
    if isinstance(node, Elementwise):
        return _bound_function(node.function, np.clip(ranges[node.source], *node.argument_range))
    if isinstance(node, Product):
        left, right = ranges[node.left], ranges[node.right]
        # 0 · ∞ is 0 here: an infinite bound is never attained.
        corners = np.nan_to_num(left[:, None] * right, posinf=np.inf, neginf=-np.inf)
        lower, upper = corners.min(axis=(0, 1)), corners.max(axis=(0, 1))
        if node.left == node.right:
            lower = np.maximum(lower, 0.0)
        return np.where(np.isnan(left[0]) | np.isnan(right[0]), np.nan, [lower, upper])
    if isinstance(node, Select):
        keys, values = (ranges[source].reshape(2, node.size, node.group) for source in node.sources)
        lower = values[0].max(axis=1) if node.keys == node.values else values[0].min(axis=1)
        return np.where(np.isnan(keys[0]).any(axis=1), np.nan, [lower, values[1].max(axis=1)])
    return np.repeat([[-np.inf], [np.inf]], node.size, axis=1)


def _bound_linear(node: Linear, ranges: list[Floats]) -> Floats:
    # Rows: the finite parts of (-lower, upper), where each is infinite, and where it is undefined.
    totals = np.zeros((5, node.size))
    for source, linear_map in node.terms:
        outward = ranges[source] * [[-1.0], [1.0]]
        finite = np.where(np.isfinite(outward), outward, 0.0)
        rows = np.vstack([finite, np.isinf(outward), np.isnan(outward[0])])
        replace(linear_map, weights=np.maximum(linear_map.weights, 0.0)).add_to(totals, rows)
        flipped = rows[[1, 0, 3, 2, 4]]
        replace(linear_map, weights=np.maximum(-linear_map.weights, 0.0)).add_to(totals, flipped)
    bias = np.zeros(node.size) if node.bias is None else node.bias
    bounds = np.where(totals[2:4] > 0, np.inf, totals[:2]) * [[-1.0], [1.0]] + bias
    return np.where((totals[4] != 0) | ~np.isfinite(bias), np.nan, bounds)


def _bound_function(function: Function, argument: Floats) -> Floats:
    lower, upper = argument
    values = function.value(
        np.stack([lower, upper, *(np.clip(k, *argument) for k in function.kinks)])
    )
    is_defined = (function.domain[0] <= lower) & (upper <= function.domain[1])
    for edge in filter(np.isfinite, function.domain):  # √0 is defined and log 0 is not
        if not np.isfinite(function.value(np.array([edge]))[0]):
            is_defined &= (lower != edge) & (upper != edge)
    for pole in function.poles:
        is_defined &= (pole < lower) | (upper < pole)
    bounds = np.array(function.limits, np.float64)[:, None]
    if function.monotone:
        bounds = np.stack([np.fmax(values.min(0), bounds[0]), np.fmin(values.max(0), bounds[1])])
    return np.where(is_defined, bounds, np.nan)
