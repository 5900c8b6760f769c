"""The graph's values at points."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from polycast.base.arrays import Floats
from polycast.graph.maps import Dense, Map, Sparse
from polycast.graph.nodes import Elementwise, Graph, Linear, Node, Product, Select

# Elements × points per node. Larger chunks leave the cache, and malloc does not keep their pages.
CHUNK_VALUES = 2**15
MIN_CHUNK = 128  # points; fewer would spend the time in Python and on reading weights
MIN_THREADED_VALUES = 2 * 10**6  # elements × points

type NodeValues = Sequence[Floats] | Mapping[int, Floats]

_RELEASED = np.empty(0)
_plans: WeakKeyDictionary[Graph, tuple[int, int]] = WeakKeyDictionary()
_shortcuts: WeakKeyDictionary[Linear, Callable[[Floats], Floats] | None] = WeakKeyDictionary()


@np.errstate(all="ignore")
def evaluate_graph(graph: Graph, points: Floats) -> Floats:
    """Map (n, inputs) points to (n, outputs) values, which are NaN outside a function's domain."""
    if len(points) <= 2:
        return _evaluate_chunk(graph, points)
    step, element_count = _plan_chunks(graph)
    if len(points) <= step:
        return _evaluate_chunk(graph, points)
    out = np.empty((len(points), graph.n_outputs))

    @np.errstate(all="ignore")
    def evaluate_range(start: int, stop: int) -> None:
        out[start:stop] = _evaluate_chunk(graph, points[start:stop])

    if len(points) * element_count < MIN_THREADED_VALUES:
        for start in range(0, len(points), step):
            evaluate_range(start, start + step)
        return out
    from polycast.native.threads import run_ranges  # imports numba, which small jobs do without
    from polycast.parallel.libraries import limit_blas_threads

    with limit_blas_threads():
        run_ranges(evaluate_range, len(points), step)
    return out


def _plan_chunks(graph: Graph) -> tuple[int, int]:
    """Return the number of points in a chunk, and the graph's number of elements."""
    if graph not in _plans:
        linear_maps = [m for node in graph.nodes if isinstance(node, Linear) for _, m in node.terms]
        repeat = max((m.repeat for m in linear_maps if isinstance(m, Dense)), default=1)
        step = max(MIN_CHUNK // min(repeat, 8), CHUNK_VALUES // graph.max_width)
        _plans[graph] = step, sum(node.size for node in graph.nodes)
    return _plans[graph]


def _evaluate_chunk(graph: Graph, points: Floats) -> Floats:
    values = [points]
    count, nodes = len(points), graph.nodes
    for index in range(1, len(nodes)):
        node = nodes[index]
        values.append(_RULES[type(node)](node, values, count))
        for source in graph.last_uses[index]:
            values[source] = _RELEASED
    return values[-1]


def evaluate_node(node: Node, values: NodeValues, count: int) -> Floats:
    """Evaluate one node at `count` points, from the (count, size) values of the nodes before it."""
    return _RULES[type(node)](node, values, count)


def _evaluate_linear(node: Linear, values: NodeValues, count: int) -> Floats:
    out = None
    for source, linear_map in node.terms:
        if out is None and not isinstance(linear_map, Sparse):
            out = linear_map.apply(values[source])
        elif out is None and (apply := _find_shortcut(node, linear_map, values[source].shape[1])):
            out = apply(values[source]).reshape(count, node.size)
        else:
            out = np.zeros((count, node.size)) if out is None else out
            linear_map.add_to(out, values[source])
    if out is None:
        out = np.zeros((count, node.size))
    if node.bias is not None:
        out += node.bias[None]  # equal ranks take NumPy's quick path
    return out


def _find_shortcut(node: Linear, linear_map: Map, width: int) -> Callable[[Floats], Floats] | None:
    """Return a faster form of a first term that repeats its source, or sums the slices of it."""
    if node not in _shortcuts and isinstance(linear_map, Sparse):
        rows, columns, weights = linear_map.rows, linear_map.columns, linear_map.weights
        entries, shortcut = np.arange(max(node.size, width)), None
        count, remainder = divmod(len(entries), min(node.size, width))
        if len(rows) == len(entries) and count > 1 and not remainder:
            if node.size > width and (rows == entries).all() and (columns == entries % width).all():
                shortcut = partial(_repeat_values, weights.reshape(count, width))
            elif (
                (rows == entries // count).all()
                and (columns == entries % count * node.size + rows).all()
                and node.size < width
            ):
                shortcut = partial(_sum_slices, weights.reshape(-1, count).T.copy())
        _shortcuts[node] = shortcut
    return _shortcuts.get(node)


def _repeat_values(weights: Floats, values: Floats) -> Floats:
    return np.asarray(values[:, None] * weights)


def _sum_slices(weights: Floats, values: Floats) -> Floats:
    return np.asarray(np.einsum("nkj,kj->nj", values.reshape(-1, *weights.shape), weights))


def _evaluate_select(node: Select, values: NodeValues, count: int) -> Floats:
    keys = values[node.keys].reshape(count, node.size, node.group)
    if node.keys == node.values:  # NumPy is slow to reduce a short last axis
        is_short = 1 < node.group < 10
        maximum: Floats = reduce(np.maximum, keys.transpose(2, 0, 1)) if is_short else keys.max(2)
        return maximum
    winner = keys.argmax(axis=2)[..., None]
    selected = np.take_along_axis(values[node.values].reshape(keys.shape), winner, 2)
    return np.where(np.isnan(keys).any(axis=2), np.nan, selected[..., 0])


_RULES: dict[type, Callable[[Any, NodeValues, int], Floats]] = {
    Linear: _evaluate_linear,
    Elementwise: lambda node, values, count: node.function.value(values[node.source]),
    Product: lambda node, values, count: values[node.left] * values[node.right],
    Select: _evaluate_select,
}
