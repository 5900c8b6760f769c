"""The compiled pass of one cell through a whole graph, and the workspaces that it runs in."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from weakref import WeakKeyDictionary

import numpy as np

from polycast.base.arrays import Indices
from polycast.base.rounding import ROUNDING_ERROR, require_default_arithmetic
from polycast.enclosure.flat_graph import FUNCTION, LINEAR, PRODUCT, SELECT, flatten_graph
from polycast.enclosure.kernels.affine import compile_linear_rule
from polycast.enclosure.kernels.elementwise import compile_function_rule
from polycast.enclosure.kernels.product import compile_product_rule
from polycast.enclosure.kernels.selection import SPARE_SLOT_COUNT, compile_select_rule
from polycast.enclosure.kernels.symbols import promote_radii
from polycast.enclosure.kernels.workspace import (
    ELEMENT_DTYPE,
    RULE,
    WORKSPACE,
    call_rule,
    get_element,
    get_node,
    get_terms,
    get_workspace,
    restrict_element,
)
from polycast.enclosure.term_table import TermTable, pad_count
from polycast.graph.nodes import Graph
from polycast.native.jit import callback, subroutine
from polycast.native.simd import LANES
from polycast.native.structs import Struct

MAX_CACHED_BYTES = 2**25  # of one idle workspace

_interpreters: WeakKeyDictionary[Graph, Interpreter] = WeakKeyDictionary()


def get_symbol_limit(graph: Graph) -> int:
    """Return how many symbols a cell may create before the smallest are given up."""
    return int(np.clip(2**21 // graph.max_width, 16, 1024))


def get_interpreter(graph: Graph) -> Interpreter:
    """Return the cached interpreter of `graph`."""
    if graph not in _interpreters:
        _interpreters[graph] = Interpreter(graph)
    return _interpreters[graph]


class Interpreter:
    """A graph with a slot for each element, and a pool of idle workspaces."""

    def __init__(self, graph: Graph) -> None:
        flat = flatten_graph(graph)
        kinds, sizes, starts = (flat.nodes[name] for name in ("kind", "size", "start"))
        slots, spare_slot = _assign_slots(graph)
        column_nodes = np.searchsorted(starts, flat.columns, "right") - 1
        self.slot_count, self.max_width = spare_slot + SPARE_SLOT_COUNT, graph.max_width
        self.symbol_limit = min(get_symbol_limit(graph), int(sizes[kinds != LINEAR].sum()))
        self.fields = flat._asdict() | {
            "columns": flat.columns + (slots - starts)[column_nodes],
            "node_count": len(kinds),
            "slots": slots,
            "spare_slot": spare_slot,
            "new_symbol_limit": self.symbol_limit,
            "propagate": _compile_propagation().address,
        }
        for name, users, compile_rule in (
            ("apply_linear", [LINEAR], compile_linear_rule),
            ("apply_function", [FUNCTION, SELECT], compile_function_rule),
            ("apply_product", [PRODUCT, SELECT], compile_product_rule),
            ("apply_select", [SELECT], compile_select_rule),
        ):
            if np.isin(kinds, users).any():
                self.fields[name] = compile_rule().address
        self._idle: list[tuple[TermTable, int, Struct]] = []

    @contextmanager
    def open_workspace(self, table: TermTable, input_symbol_count: int = 0) -> Iterator[Struct]:
        """Lend a WORKSPACE to this thread."""
        require_default_arithmetic()
        capacity = pad_count(input_symbol_count + self.symbol_limit)
        try:
            idle_table, idle_capacity, workspace = self._idle.pop()
        except IndexError:
            idle_table, idle_capacity = None, 0
        if idle_table is table and idle_capacity >= capacity:
            capacity = idle_capacity
        else:
            workspace = self._create_workspace(table, capacity)
        workspace.assign({"input_symbol_count": input_symbol_count, "order": table.order})
        yield workspace
        if 8 * self.slot_count * (len(table.keys) + capacity) <= MAX_CACHED_BYTES:
            self._idle.append((table, capacity, workspace))

    def _create_workspace(self, table: TermTable, symbol_capacity: int) -> Struct:
        symbol_offset = table.ranges.shape[1]
        stride = (symbol_offset + symbol_capacity) | LANES  # an odd multiple avoids cache conflicts
        scratch_size = LANES * max(2 * symbol_offset, self.max_width + 1, symbol_capacity)
        workspace = Struct(WORKSPACE)
        workspace.assign(self.fields)
        workspace.assign({
            "degree_ends": table.degree_ends, "pair_starts": table.pair_starts,
            "left": table.left, "right": table.right,
            "least": table.ranges[0], "greatest": table.ranges[1],
            # A pair's product rounds once, and meets fewer additions than there are pairs.
            "convolution_rounding": np.diff(table.pair_starts).max() * ROUNDING_ERROR,
            "elements": np.zeros(self.slot_count, ELEMENT_DTYPE),
            "rows": _allocate_aligned(self.slot_count * stride),
            "stride": stride, "symbol_offset": symbol_offset,
            "floats": _allocate_aligned(scratch_size),
            "integers": np.zeros(self.max_width + 2 * LANES, np.int64),
        })  # fmt: skip
        return workspace


def _allocate_aligned(count: int) -> np.ndarray:
    """Return zeros that start on a cache line."""
    buffer = np.zeros(count + 8)
    return buffer[-buffer.ctypes.data % 64 // 8 :]


def _assign_slots(graph: Graph) -> tuple[Indices, int]:
    """Return each node's first slot, and the number of slots. Expired nodes' slots are reused."""
    slots, slot_count = [], 0
    free_slots: defaultdict[int, list[int]] = defaultdict(list)
    for node, expired in zip(graph.nodes, graph.last_uses, strict=True):
        if free_slots[node.size]:
            slots.append(free_slots[node.size].pop())
        else:
            slots.append(slot_count)
            slot_count += node.size
        for source in expired:
            free_slots[graph.nodes[source].size].append(slots[source])
    return np.array(slots), slot_count


@cache
def _compile_propagation():
    return callback(_propagate, RULE)


@subroutine(_nrt=False)
def propagate_cell(address):
    """Compute the models of the outputs from those of the inputs, which are in the first slots.
    Return the slot of the first output."""
    work = get_workspace(address)
    call_rule(work.propagate, (address, 0, 0, 0, 0))
    return work.slots[work.node_count - 1]


def _propagate(address, unused_first, unused_second, unused_third, unused_fourth):
    work = get_workspace(address)
    work.symbol_count, work.failed_node = work.input_symbol_count, 0
    for index in range(work.node_count):
        node, target = get_node(work, index), work.slots[index]
        left, right = work.slots[node.left], work.slots[node.right]
        if node.kind == LINEAR:
            call_rule(work.apply_linear, (address, index, 0, 0, 0))
        elif node.kind == FUNCTION:
            call_rule(work.apply_function, (address, target, left, node.function, node.size))
        elif node.kind == PRODUCT:
            call_rule(work.apply_product, (address, target, left, right, node.size))
        elif node.kind == SELECT:
            call_rule(work.apply_select, (address, index, 0, 0, 0))
        for slot in range(target, target + node.size):
            if node.lower > -math.inf or node.upper < math.inf:
                restrict_element(work, slot, node.lower, node.upper)
            if work.failed_node == 0 and get_element(work, slot).radius == math.inf:
                work.failed_node = index
        if node.kind != LINEAR:
            if index > 0:
                _add_split_scores(work, node, target, left, right)
            if index < work.node_count - 1:
                promote_radii(work, index)


@subroutine(_nrt=False)
def _add_split_scores(work, node, target, left, right):
    """Divide the node's radii among the variables, in proportion to its sources' linear terms."""
    group = max(node.group, 1)
    for i in range(node.size * group if work.variable_count else 0):
        radius = min(get_element(work, target + i // group).radius, 1e100)
        for side in range(1 if left == right else 2):
            slot = (right if side else left) + i
            terms, stop = get_terms(work, slot), get_element(work, slot).term_stop
            norm = 1e-100
            for k in range(work.variable_count):
                norm += abs(terms[work.linear_terms[k]]) if work.linear_terms[k] < stop else 0.0
            for k in range(work.variable_count):
                if work.linear_terms[k] < stop:
                    work.split_scores[k] += abs(terms[work.linear_terms[k]]) * (radius / norm)
