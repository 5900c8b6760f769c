"""Builds a graph from arrays of element indices.

Every element of every node has an index, and a symbolic tensor is an array of those indices. So
reshaping, slicing and joining add no node until some arithmetic needs the elements contiguous.
Nothing here rounds: weights are moved, never combined.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import ModelError, TooLargeError
from polycast.graph.maps import Diagonal, Map, Sparse
from polycast.graph.model import Model
from polycast.graph.nodes import Graph, Input, Linear, Node
from polycast.tracing.deduplication import merge_duplicate_nodes
from polycast.tracing.verbatim import is_verbatim

MAX_NODES = 1_000_000
MAX_NODE_ELEMENTS = 50_000_000
MAX_GRAPH_ELEMENTS = 400_000_000
MAX_SPARSE_ENTRIES = 200_000_000
MAX_CACHED_SIZE = 4096  # elements; a larger gather or map is seldom repeated, and costly to look up


def check_size(size: int) -> None:
    """Refuse a tensor past the limit. Call this before allocating one from a declared shape."""
    if size > MAX_NODE_ELEMENTS:
        raise TooLargeError(
            f"The model needs a tensor of {size:,} values, past the limit of "
            f"{MAX_NODE_ELEMENTS:,}. Use a smaller input, or one sample instead of a batch."
        )


def check_totals(nodes: int, elements: int = 0, sparse_entries: int = 0) -> None:
    """Refuse a graph past the limits."""
    if nodes > MAX_NODES or elements > MAX_GRAPH_ELEMENTS or sparse_entries > MAX_SPARSE_ENTRIES:
        raise TooLargeError(
            f"The model has more than {MAX_NODES:,} operations, {MAX_GRAPH_ELEMENTS:,} "
            f"intermediate values or {MAX_SPARSE_ENTRIES:,} sparse weights. "
            "Use a shorter sequence or a smaller input."
        )


class Builder:
    """A graph under construction. Elements 0 ... n_inputs - 1 are its inputs."""

    def __init__(self, n_inputs: int) -> None:
        if n_inputs < 1:
            raise ModelError("The model has no real-valued input left. Leave at least one free.")
        self.nodes: list[Node] = []
        self.label = ""
        self.epsilon = 2.0**-52  # of the narrowest float type that the source computes in
        self.inner_calls: list[tuple[Model, Indices]] = []  # inlined models and their arguments
        self.ranges: list[Floats] = []  # per node, filled on demand by `compute_range`
        # While a user's function runs: the constant arrays that it updated in place with a tensor,
        # each with its former content. See `guards.reject_aliased_writes`.
        self.overwritten: list[tuple[ref[NDArray[Any]], NDArray[Any]]] | None = None
        self.inlined_count = 0  # graphs replayed in this one; several may repeat each other
        self.holds_infinity = False  # in a constant, such as a mask
        self._starts = [0]  # each node's first element number, then the next free one
        self._sparse_entries = 0
        self._copies: dict[tuple[Any, ...], Floats] = {}
        self._positions: dict[Hashable, int] = {}
        self._maps: dict[Hashable, Map] = {}
        self._zeros: set[int] = set()
        self.add(Input(n_inputs))

    @contextmanager
    def use_label(self, label: str) -> Iterator[None]:
        """Name the model's operation that the nodes added inside the block come from."""
        outer, self.label = self.label, label
        try:
            yield
        finally:
            self.label = outer

    @contextmanager
    def check_repetition(self, count: int) -> Iterator[None]:
        """Refuse at once if the block, done `count` more times, would pass the limits."""
        before = len(self.nodes), self._starts[-1], self._sparse_entries
        yield
        after = len(self.nodes), self._starts[-1], self._sparse_entries
        check_totals(*(new + count * (new - old) for old, new in zip(before, after, strict=True)))

    def add(self, node: Node) -> Indices:
        """Append a node and return its elements."""
        return self.get_node_indices(self.append(node)) if node.size else np.empty(0, np.int64)

    def append(self, node: Node) -> int:
        """Append a node that is not empty and return its position."""
        check_size(node.size)
        check_totals(len(self.nodes), self._starts[-1], self._sparse_entries)
        self.nodes.append(node)
        self._starts.append(self._starts[-1] + node.size)
        return len(self.nodes) - 1

    def append_cached(self, key: Hashable, make: Callable[[], Node]) -> int:
        """The position of the node that `key` describes, made only the first time. A value that
        is computed once also has one remainder in a proof, which can then cancel."""
        if key is None:
            return self.append(make())
        if key not in self._positions:
            self._positions[key] = self.append(make())
        return self._positions[key]

    def get_node_indices(self, position: int) -> Indices:
        return np.arange(self._starts[position], self._starts[position + 1])

    def add_constant(self, values: Floats) -> Indices:
        check_size(values.size)
        if values.size == 0:
            return np.empty(values.shape, np.int64)
        key = ("constant", values.tobytes()) if values.size <= MAX_CACHED_SIZE else None
        position = self.append_cached(key, lambda: Linear(values.size, (), values.flatten()))
        self.holds_infinity |= bool(np.isinf(values).any())
        if not values.any():
            self._zeros.add(position)
        return self.get_node_indices(position).reshape(values.shape)

    def get_constant_values(self, indices: Indices) -> Floats:
        """Return the value of each element that was added as a constant, and NaN for the others."""
        values = np.full(indices.size, np.nan)
        for position, part, offsets in self.group_by_node(indices.ravel()):
            node = self.nodes[position]
            if isinstance(node, Linear) and not node.terms:
                values[part] = 0.0 if node.bias is None else node.bias[offsets]
        return values.reshape(indices.shape)

    def find_nodes(self, indices: Indices) -> set[int]:
        """Return the positions of the nodes that `indices` lie in."""
        return {position for position, _, _ in self.group_by_node(indices.ravel())}

    def find_dependents(self, positions: set[int]) -> set[int]:
        """Return `positions` and the positions of all nodes that depend on them."""
        dependents = set(positions)
        for position in range(min(positions, default=len(self.nodes)), len(self.nodes)):
            if not dependents.isdisjoint(self.nodes[position].sources):
                dependents.add(position)
        return dependents

    def copy_weights(self, weights: NDArray[np.floating]) -> Floats:
        """Return a private float64 copy of a matrix, shared by all the steps that use it."""
        if is_verbatim(weights, copied=True) and weights.flags.c_contiguous:
            return np.asarray(weights, np.float64)
        key = weights.ctypes.data, weights.shape, weights.strides
        if key not in self._copies or not (self._copies[key] == weights).all():
            self._copies[key] = np.array(weights, dtype=np.float64, order="C")
        return self._copies[key]

    def find_node_order(self, flat: Indices) -> Indices | None:
        """If `flat` is a whole node out of order, the indices that sort it."""
        if flat.size < 2:
            return None
        node = self._find_node(flat[0])
        if flat.size != self.nodes[node].size or self._find_run(flat) is not None:
            return None
        order = np.zeros(flat.size, np.int64)
        order.put(flat - self._starts[node], np.arange(flat.size), mode="clip")
        return None if self._find_run(flat[order]) is None else order

    def gather_node(self, indices: Indices) -> int:
        """Return a node that holds the non-empty `indices` in C order, added if there is none."""
        flat = indices.ravel()
        run = self._find_run(flat)
        if run is not None and flat.size == self.nodes[run[0]].size:
            return run[0]
        key = ("gather", flat.tobytes()) if flat.size <= MAX_CACHED_SIZE else None
        return self.append_cached(
            key, lambda: Linear(flat.size, self.build_scaled_terms(flat, np.ones(())))
        )

    def build_scaled_terms(self, flat: Indices, weights: Floats) -> tuple[tuple[int, Map], ...]:
        """The terms of out[i] = weights[i] · flat[i]; one weight may stand for all."""
        size, run = flat.size, self._find_run(flat)
        if run is None or run[0] in self._zeros:
            return self.build_sparse_terms(flat[:, None], np.full(size, weights)[:, None])
        node, offset = run
        whole = size == self.nodes[node].size
        key = (size, offset, whole, weights.tobytes()) if size <= MAX_CACHED_SIZE else None
        linear_map = self._maps.get(key)  # the steps of a recurrent model share their maps
        if linear_map is None:
            rows, factors = np.arange(size), np.full(size, weights)
            linear_map = Diagonal(factors) if whole else Sparse(rows, rows + offset, factors)
            if key is not None:
                self._maps[key] = linear_map
        return ((node, linear_map),)

    def build_sparse_terms(self, indices: Indices, weights: Floats) -> tuple[tuple[int, Map], ...]:
        """The terms of out[i] = Σ_j weights[i, j] · elements[i, j]."""
        flat, weights = indices.ravel(), weights.flatten()
        self._sparse_entries += flat.size
        rows = np.arange(flat.size) // max(indices.shape[1], 1)
        return tuple(
            (node, Sparse(rows[part], offsets, weights[part]))
            for node, part, offsets in self.group_by_node(flat)
            if node not in self._zeros  # such as padding
        )

    def group_by_node(self, flat: Indices) -> Iterator[tuple[int, Indices | slice, Indices]]:
        """Yield each node that `flat` refers to, that part of `flat`, and its offsets there."""
        if flat.size and (node := self._find_node(flat.min())) == self._find_node(flat.max()):
            yield node, slice(None), flat - self._starts[node]
            return
        order = np.argsort(flat, kind="stable")
        ascending, done = flat[order], 0
        while done < len(order):
            node = self._find_node(ascending[done])
            stop = int(ascending.searchsorted(self._starts[node + 1]))
            part = np.sort(order[done:stop])
            yield node, part, flat[part] - self._starts[node]
            done = stop

    def _find_node(self, index: int | np.int64) -> int:
        return bisect_right(self._starts, int(index)) - 1

    def _find_run(self, flat: Indices) -> tuple[int, int] | None:
        """(node, offset in it) if `flat` counts up by ones inside one node."""
        if flat.size == 0:
            return None
        first, stop = int(flat[0]), int(flat[-1]) + 1
        node = self._find_node(first)
        if stop - first != flat.size or stop > self._starts[node + 1]:
            return None
        if flat.size > 2 and flat.tobytes() != np.arange(first, stop).tobytes():
            return None
        return node, first - self._starts[node]

    def finish(self, outputs: Indices, merge_duplicates: bool = False) -> Graph:
        """The graph of `outputs`, without the nodes that they do not need."""
        if outputs.size == 0:
            raise ModelError("The model's output is empty. Choose an output that has values.")
        last = self.gather_node(outputs)
        if last == 0:
            self.add(Linear(outputs.size, ((0, Diagonal(np.ones(outputs.size))),)))
            last = len(self.nodes) - 1
        nodes = _prune_nodes(self.nodes[: last + 1])
        if merge_duplicates or self.inlined_count > 1:
            nodes = _prune_nodes(merge_duplicate_nodes(nodes))
        return Graph(tuple(_prune_nodes(_merge_sums(nodes))))


def _prune_nodes(nodes: list[Node]) -> list[Node]:
    """The input, the last node and what it depends on, renumbered."""
    needed = {0, len(nodes) - 1}
    for position in reversed(range(len(nodes))):
        if position in needed:
            needed.update(nodes[position].sources)
    if len(needed) == len(nodes):
        return nodes
    renumbered = {old: new for new, old in enumerate(sorted(needed))}
    return [nodes[i].with_sources([renumbered[s] for s in nodes[i].sources]) for i in renumbered]


def _merge_sums(nodes: list[Node]) -> list[Node]:
    """Absorb each linear node that is only added to another, as in (x W + h R) + b."""
    readers = Counter(source for node in nodes for source in node.sources)
    merged = list(nodes)
    for position, node in enumerate(nodes):
        if not isinstance(node, Linear):
            continue
        terms: list[tuple[int, Map]] = []
        bias = node.bias
        for source, linear_map in node.terms:
            inner = merged[source]
            if (
                isinstance(inner, Linear)
                and isinstance(linear_map, Diagonal)
                and readers[source] == 1
                and len(inner.terms) <= 8  # long sums would be copied again and again
                and (bias is None or inner.bias is None)  # adding two biases would round
                and (linear_map.weights == 1).all()
            ):
                terms += inner.terms
                bias = inner.bias if bias is None else bias
            else:
                terms.append((source, linear_map))
        merged[position] = Linear(node.size, tuple(terms), bias)
    return merged
