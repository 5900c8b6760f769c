"""Ranges that a layer guarantees but interval arithmetic cannot see, recorded on the nodes."""

import math
from dataclasses import replace

from polycast.graph.nodes import Elementwise, Product
from polycast.tracing.tensor import Operand, Tensor, apply_function


def apply_on_range(
    x: Operand, name: str, lower: float = -math.inf, upper: float = math.inf
) -> Operand:
    """Apply the function `name` to `x`, which lies in [lower, upper] wherever it is defined."""
    result = apply_function(x, name)
    if isinstance(result, Tensor):
        nodes = result.builder.nodes
        for index in result.builder.find_nodes(result.indices):
            if isinstance(node := nodes[index], Elementwise):
                nodes[index] = replace(node, argument_range=(lower, upper))
    return result


def multiply_in_range(left: Operand, right: Operand, lower: float, upper: float) -> Operand:
    """Return left · right, which lies in [lower, upper] wherever it is defined."""
    result = left * right
    if isinstance(result, Tensor):
        nodes = result.builder.nodes
        for index in result.builder.find_nodes(result.indices):
            if isinstance(node := nodes[index], Product):
                nodes[index] = replace(node, value_range=(lower, upper))
    return result
