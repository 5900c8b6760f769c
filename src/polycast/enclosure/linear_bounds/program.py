"""What the linear bounds need to know of a graph, beside its flat form."""

from collections import Counter, defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.enclosure.flat_graph import FlatGraph, flatten_graph
from polycast.enclosure.linear_bounds.lowering import lower_selects
from polycast.graph.nodes import Elementwise, Graph, Linear, Node

MAX_SYMBOLS = 2048
MAX_ROW_VALUES = 2**23  # symbols × slots
MAX_CELL_PRODUCTS = 2**31  # symbols × weights, which keeps one cell under a second


class Program(NamedTuple):
    """A *rectifier* is the function z above 0 and a · z below, with a < 1: ReLU, leaky ReLU or abs.

    Its elements are the *neurons*, and the signs of their arguments can be inherited and split on.
    """

    flat: FlatGraph
    slots: Indices  # per element: where its row is stored; later nodes reuse the slots
    left_slopes: Floats  # per node: a rectifier's a, and otherwise NaN
    # Per node: a rectifier's first neuron, or -1. A linear node that only a ReLU reads has the
    # ReLU's, since it need not compute the elements that the ReLU maps to zero.
    first_neurons: Indices
    slot_count: int
    neuron_count: int
    max_symbols: int
    weight_count: int


_programs: WeakKeyDictionary[Graph, Program] = WeakKeyDictionary()


def compile_program(graph: Graph) -> Program:
    """Return the cached program of `graph`. It is valid in this process only."""
    if graph not in _programs:
        _programs[graph] = _build_program(graph)
    return _programs[graph]


def _build_program(original: Graph) -> Program:
    graph, indices = lower_selects(original)
    flat = flatten_graph(graph)
    if graph is not original:  # keep the ranges that hold by construction
        for field in "lower", "upper":
            flat.nodes[field][indices] = flatten_graph(original).nodes[field]
    left_slopes = np.array([_get_left_slope(node) for node in graph.nodes])
    sizes = np.where(left_slopes < 1, flat.nodes["size"], 0)
    first_neurons = np.where(left_slopes < 1, np.cumsum(sizes) - sizes, -1)
    reader_counts = Counter(source for node in graph.nodes for source in node.sources)
    for index in np.flatnonzero(left_slopes == 0):
        (source,) = graph.nodes[index].sources
        if reader_counts[source] == 1 and isinstance(graph.nodes[source], Linear):
            first_neurons[source] = first_neurons[index]
    slots, dense = _allocate_slots(graph), flat.dense
    slot_count = int(slots.max()) + 1
    weight_count = int((dense["input_count"] * dense["output_count"] * dense["repeat"]).sum())
    weight_count += len(flat.columns)
    max_symbols = min(
        sum(node.size for node in graph.nodes[1:] if not isinstance(node, Linear)),
        MAX_SYMBOLS,
        MAX_ROW_VALUES // slot_count,
        MAX_CELL_PRODUCTS // max(weight_count, 1),
    )
    counts = slot_count, int(sizes.sum()), max_symbols, weight_count
    return Program(flat, slots, left_slopes, first_neurons, *counts)


def _get_left_slope(node: Node) -> float:
    if not isinstance(node, Elementwise):
        return np.nan
    name, (parameter, *_) = node.function.name, (*node.function.parameters, np.nan)
    slope = {"relu": 0.0, "abs": -1.0, "leaky_relu": parameter}.get(name, np.nan)
    return slope if -1e100 < slope < 1 else np.nan


def _allocate_slots(graph: Graph) -> Indices:
    """Give each node consecutive slots, from an expired node of its size if there is one."""
    starts, count = list[int](), 0
    free_starts = defaultdict[int, list[int]](list)
    for node, expiring in zip(graph.nodes, graph.last_uses, strict=True):
        if free_starts[node.size]:
            starts.append(free_starts[node.size].pop())
        else:
            starts.append(count)
            count += node.size
        for source in expiring:
            free_starts[graph.nodes[source].size].append(starts[source])
    sizes = np.array([node.size for node in graph.nodes])
    offsets: Indices = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
    return offsets + np.arange(len(offsets))
