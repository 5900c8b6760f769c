"""A graph as a few flat arrays, which compiled bounders interpret. Nothing is compiled per model.

Nodes keep their indices. Element i of a node has the global index `node.start + i`.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import ROUNDING_ERROR, UNDERFLOW_ERROR, WEIGHT_ERROR
from polycast.enclosure.assumptions import require_accurate_function
from polycast.enclosure.compiled_functions import pack_functions
from polycast.graph.functions import Function, get_function
from polycast.graph.maps import Dense, Sparse
from polycast.graph.nodes import Elementwise, Graph, Linear, Product, Select
from polycast.native.simd import LANES

INPUT, LINEAR, FUNCTION, PRODUCT, SELECT = range(5)

# `left` and `right` are source nodes: the argument, the factors, or the keys and the values.
# `function` indexes `functions`; for a SELECT it is relu, and step follows it.
# A LINEAR node has the terms dense[first_dense:stop_dense] beside its sparse rows.
# `relative_error` covers one product in its sums: the weight's error and the sum's rounding.
# `weight_error` is the first part alone, which is 0 if all its matrices are exact.
# `underflow_error` is 0 unless a weight or bias is so small that a product could underflow.
# [lower, upper] is a range that holds by construction, such as [0, 1] for a softmax.
NODE_DTYPE = np.dtype([
    ("kind", "i8"), ("start", "i8"), ("size", "i8"), ("left", "i8"), ("right", "i8"),
    ("function", "i8"), ("group", "i8"), ("is_free", "i8"), ("first_dense", "i8"),
    ("stop_dense", "i8"), ("last_use", "i8"), ("relative_error", "f8"), ("weight_error", "f8"),
    ("underflow_error", "f8"), ("lower", "f8"), ("upper", "f8"),
])  # fmt: skip

# In `weights`, the (inputs, outputs) matrix is at `offset` and its transpose at the other offset.
DENSE_DTYPE = np.dtype([
    ("source", "i8"), ("input_count", "i8"), ("output_count", "i8"), ("repeat", "i8"),
    ("offset", "i8"), ("transposed_offset", "i8"),
])  # fmt: skip


class FlatGraph(NamedTuple):
    """Element e of a LINEAR node is bias[e], plus its dense terms, plus the sum of
    sparse_weights[k] · element columns[k] over row_starts[e] <= k < row_starts[e + 1]."""

    nodes: np.ndarray
    dense: np.ndarray
    weights: Floats  # padded, so that a vector load may run past the last matrix
    row_starts: Indices
    columns: Indices
    sparse_weights: Floats
    bias: Floats
    functions: np.ndarray


_flat_graphs: WeakKeyDictionary[Graph, FlatGraph] = WeakKeyDictionary()


def flatten_graph(graph: Graph) -> FlatGraph:
    """Return the cached flat form of `graph`. It holds addresses, so it must not be pickled."""
    if graph not in _flat_graphs:
        _flat_graphs[graph] = _build_flat_graph(graph)
    return _flat_graphs[graph]


def _build_flat_graph(graph: Graph) -> FlatGraph:
    nodes = np.zeros(len(graph.nodes), NODE_DTYPE)
    nodes["size"] = [node.size for node in graph.nodes]
    nodes["start"] = np.cumsum(nodes["size"]) - nodes["size"]
    nodes["lower"], nodes["upper"] = -np.inf, np.inf
    nodes["last_use"] = len(nodes)
    has_select = any(isinstance(node, Select) for node in graph.nodes)
    functions: dict[Function, int] = (
        {get_function("relu"): 0, get_function("step"): 1} if has_select else {}
    )
    for index, (node, entry) in enumerate(zip(graph.nodes, nodes, strict=True)):
        for source in graph.last_uses[index]:
            nodes[source]["last_use"] = index
        match node:
            case Linear():
                entry["kind"] = LINEAR
            case Elementwise():
                entry["kind"], entry["left"], entry["right"] = FUNCTION, node.source, node.source
                entry["function"] = functions.setdefault(node.function, len(functions))
                _restrict_node(nodes[node.source], *node.argument_range)
            case Product():
                entry["kind"], entry["left"], entry["right"] = PRODUCT, node.left, node.right
                _restrict_node(entry, *node.value_range)
            case Select():
                entry["kind"], entry["left"], entry["right"] = SELECT, node.keys, node.values
                entry["group"], entry["is_free"] = node.group, node.free
    for function in functions:
        require_accurate_function(function)
    dense, weights = _pack_dense_terms(graph, nodes)
    row_starts, columns, sparse_weights, bias = _pack_sparse_terms(graph, nodes)

    # Each product rounds once and meets one addition per summand; widening an interval adds two.
    summand_counts = np.maximum.reduceat(np.diff(row_starts), nodes["start"]) + 4
    input_totals = np.concatenate([[0], np.cumsum(dense["input_count"])])
    summand_counts += input_totals[nodes["stop_dense"]] - input_totals[nodes["first_dense"]]
    summation_errors = summand_counts * ROUNDING_ERROR  # allowance: linear_sum
    nodes["relative_error"] = WEIGHT_ERROR + summation_errors
    is_tiny = _is_tiny(bias)
    is_tiny[np.searchsorted(row_starts, np.flatnonzero(_is_tiny(sparse_weights)), "right") - 1] = 1
    nodes["underflow_error"][np.logical_or.reduceat(is_tiny, nodes["start"])] = UNDERFLOW_ERROR
    packed = pack_functions(list(functions))
    return FlatGraph(nodes, dense, weights, row_starts, columns, sparse_weights, bias, packed)


def _restrict_node(entry: np.void, lower: float, upper: float) -> None:
    entry["lower"], entry["upper"] = max(entry["lower"], lower), min(entry["upper"], upper)


def _is_tiny(weights: Floats) -> np.ndarray:
    return (np.abs(weights) > 0) & (np.abs(weights) < UNDERFLOW_ERROR)


def _pack_dense_terms(graph: Graph, nodes: np.ndarray) -> tuple[np.ndarray, Floats]:
    """Return `dense` and `weights`, and fill in the nodes. A shared matrix is stored once."""
    entries: list[tuple[int, ...]] = []
    parts, size = [], 0
    stored: dict[int, tuple[int, bool]] = {}
    for node, entry in zip(graph.nodes, nodes, strict=True):
        entry["first_dense"] = len(entries)
        for source, linear_map in node.terms if isinstance(node, Linear) else ():
            if not (isinstance(linear_map, Dense) and linear_map.exact):
                entry["weight_error"] = WEIGHT_ERROR  # allowance: weight_error
            if not isinstance(linear_map, Dense):
                continue
            matrix = linear_map.weights
            if id(matrix) not in stored:
                stored[id(matrix)] = size, bool(_is_tiny(matrix).any())
                parts += [matrix.ravel(), matrix.T.ravel()]
                size += 2 * matrix.size
            offset, has_tiny_weight = stored[id(matrix)]
            if has_tiny_weight:
                entry["underflow_error"] = UNDERFLOW_ERROR
            entries.append((source, *matrix.shape, linear_map.repeat, offset, offset + matrix.size))
        entry["stop_dense"] = len(entries)
    return np.array(entries, DENSE_DTYPE), np.concatenate([*parts, np.zeros(LANES)])


def _pack_sparse_terms(graph: Graph, nodes: np.ndarray) -> tuple[Indices, Indices, Floats, Floats]:
    """Return `row_starts`, `columns`, `sparse_weights` and `bias`."""
    starts, bias = nodes["start"].tolist(), np.zeros(nodes["size"].sum())
    parts = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    for node, start in zip(graph.nodes, starts, strict=True):
        if not isinstance(node, Linear):
            continue
        if node.bias is not None:
            bias[start : start + node.size] = node.bias
        for source, linear_map in node.terms:
            if isinstance(linear_map, Dense):
                continue
            if isinstance(linear_map, Sparse):
                rows, columns = linear_map.rows, linear_map.columns
            else:
                rows = columns = np.arange(node.size)
            parts.append((rows + start, columns + starts[source], linear_map.weights))
    rows, columns, weights = map(np.concatenate, zip(*parts, strict=True))
    by_row = np.argsort(rows, kind="stable")
    row_starts = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=len(bias)))])
    return row_starts, columns[by_row], weights[by_row], bias
