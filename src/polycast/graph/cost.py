"""The size and the operation count of a model, for comparison with exported code."""

from typing import NamedTuple

import numpy as np

from polycast.base.errors import InputError
from polycast.graph.maps import Dense, Sparse
from polycast.graph.nodes import Graph, Linear, Select

PRECISIONS: dict[str, type[np.number]] = {
    "double": np.float64,
    "float": np.float32,
    "int32": np.int32,
}


class Cost(NamedTuple):
    """What one evaluation needs on the target.

    Attributes
    ----------
    byte_count : int
        All constant data, without the machine code.
    operation_count : int
        Additions, multiplications, shifts, comparisons and function calls, in the worst case.
    """

    byte_count: int
    operation_count: int


def validate_precision(precision: object) -> str:
    """Return `precision` if it is a key of PRECISIONS."""
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise InputError(
            f"precision (--precision) is {precision!r}; expected int32, double or float."
        )
    return precision


def estimate_graph_cost(graph: Graph, precision: str) -> Cost:
    """Count each distinct weight array once. A map that only copies elements is free."""
    sizes: dict[int, int] = {}
    operation_count = 0
    for node in graph.nodes[1:]:
        if isinstance(node, Linear):
            if node.bias is not None and node.bias.any():
                sizes[id(node.bias)] = node.size
            for _, linear_map in node.terms:
                weights = linear_map.weights
                if isinstance(linear_map, Dense):
                    sizes[id(weights)] = weights.size
                    operation_count += 2 * weights.size * linear_map.repeat
                else:
                    sizes[id(weights)] = product_count = int((np.abs(weights) != 1).sum())
                    is_copy = (
                        isinstance(linear_map, Sparse)
                        and len(node.terms) == 1
                        and node.bias is None
                        and weights.size <= node.size
                    )
                    operation_count += product_count + (0 if is_copy else weights.size)
        else:
            operation_count += node.size * (node.group - 1 if isinstance(node, Select) else 1)
    item_size = np.dtype(PRECISIONS[validate_precision(precision)]).itemsize
    return Cost(item_size * sum(sizes.values()), operation_count)
