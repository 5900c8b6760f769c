"""A compiled walk over the leaves of an ensemble, which finds where each row leaves each path.

The distinct features on the path to a leaf get the bits 0, 1, ... A row's pattern has the bits of
the features on which it fails a split of that path. The explained rows come first, then the
background. A feature that is not varied always takes the background's value, so a background row
that fails on it gets the sign bit: it never reaches the leaf.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.importers.trees.kernels import route_rows
from polycast.importers.trees.nodes import Nodes
from polycast.native.jit import subroutine

MAX_PATH_FEATURES = 63  # the bits of a pattern, without its sign
DONE, PATH_TOO_LONG = -1, -2
STACK_SIZE, NEXT_TREE, DEPTH = range(3)  # the entries of `Walk.state`
HASH_MULTIPLIER = -0x61C8864680B583EB  # 2^64 over the golden ratio, as a signed integer


class Walk(NamedTuple):
    """The inputs and the scratch arrays of one thread's walk."""

    nodes: Nodes
    inputs: Floats  # (columns, rows)
    features: Indices  # (columns,): the feature that each column belongs to, or -1
    explained_count: int
    state: Indices
    stack: Indices  # (entries, 3): a node, its depth, and whether it is child 0
    goes_first: NDArray[np.bool_]  # (depth, rows): at the split at each depth
    patterns: Indices  # (depth, rows)
    bits: Indices  # (depth,): of the split at each depth
    feature_counts: Indices  # (depth,): distinct features above each depth
    path_features: Indices  # by bit
    buckets: Indices  # a hash table, empty between uses
    keys: Indices  # (rows,): the distinct patterns of the explained rows, then of the background
    key_counts: Floats  # (rows,): how many rows have each
    key_buckets: Indices  # (rows,)
    key_indices: Indices  # (rows,): each row's pattern, as an index into its part of `keys`


def create_walk(
    nodes: Nodes, inputs: Floats, features: Indices, explained_count: int, depth: int
) -> Walk:
    row_count = inputs.shape[1]

    def allocate(*shape: int) -> Indices:
        return np.zeros(shape, np.int64)

    return Walk(
        nodes, inputs, features, explained_count, allocate(3), allocate(depth + 2, 3),
        np.zeros((depth + 1, row_count), np.bool_), allocate(depth + 1, row_count),
        allocate(depth + 1), allocate(depth + 2), allocate(MAX_PATH_FEATURES + 1),
        allocate(4 << row_count.bit_length()), allocate(row_count), np.zeros(row_count),
        allocate(row_count), allocate(row_count),
    )  # fmt: skip


@intrinsic  # type: ignore[untyped-decorator]
def count_bits(typing_context: Any, value: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@subroutine(_nrt=False)
def find_next_leaf(walk: Walk, stop_tree: int) -> int:
    """Advance to a leaf, whose patterns are `walk.patterns[walk.state[DEPTH]]`."""
    nodes, state, stack = walk.nodes, walk.state, walk.stack
    while state[STACK_SIZE] > 0 or state[NEXT_TREE] < stop_tree:
        if state[STACK_SIZE] == 0:
            node, depth = nodes.roots[state[NEXT_TREE]], 0
            state[NEXT_TREE] += 1
        else:
            state[STACK_SIZE] -= 1
            top = state[STACK_SIZE]
            node, depth, is_first = stack[top, 0], stack[top, 1], stack[top, 2] > 0
            above, below = walk.patterns[depth - 1], walk.patterns[depth]
            goes_first, flag = walk.goes_first[depth - 1], 1 << walk.bits[depth - 1]
            for row in range(len(below)):
                below[row] = above[row] | (flag if goes_first[row] != is_first else 0)
            if flag < 0:
                for row in range(walk.explained_count):
                    below[row] = above[row]
        if nodes.children[node, 0] < 0:
            state[DEPTH] = depth
            return int(node)
        feature, count = walk.features[nodes.columns[node]], walk.feature_counts[depth]
        bit = 0
        while bit < count and walk.path_features[bit] != feature:
            bit += 1
        if feature < 0:
            bit = MAX_PATH_FEATURES
        elif bit == MAX_PATH_FEATURES:
            return PATH_TOO_LONG
        elif bit == count:
            walk.path_features[bit], count = feature, count + 1
        walk.bits[depth], walk.feature_counts[depth + 1] = bit, count
        route_rows(walk.goes_first[depth], walk.inputs[nodes.columns[node]], nodes, node)
        for side in range(2):
            top = state[STACK_SIZE]
            stack[top, 0], stack[top, 1] = nodes.children[node, side], depth + 1
            stack[top, 2] = 1 - side
            state[STACK_SIZE] += 1
    return DONE


@subroutine(_nrt=False)
def count_patterns(walk: Walk, start: int, stop: int) -> int:
    """List the distinct patterns of these rows from `walk.keys[start]` on, and count them."""
    patterns, buckets = walk.patterns[walk.state[DEPTH]], walk.buckets
    keys, counts, end, mask = walk.keys, walk.key_counts, start, len(buckets) - 1
    for row in range(np.uint64(start), np.uint64(stop)):
        pattern = patterns[row]
        bucket = np.uint64(pattern * HASH_MULTIPLIER >> 32 & mask)
        entry = buckets[bucket]
        while entry != 0 and keys[np.uint64(entry - 1)] != pattern:
            bucket = np.uint64(np.int64(bucket) + 1 & mask)
            entry = buckets[bucket]
        if entry == 0:
            keys[end], counts[end], walk.key_buckets[end] = pattern, 0.0, bucket
            end += 1
            entry = buckets[bucket] = end
        counts[np.uint64(entry - 1)] += 1.0
        walk.key_indices[row] = entry - 1 - start
    for index in range(start, end):
        buckets[walk.key_buckets[index]] = 0
    return end - start


@subroutine(_nrt=False)
def sort_path_bits(sorted_bits: Indices, walk: Walk, count: int) -> None:
    """List the bits of the path in ascending order of their features."""
    for bit in range(count):
        rank = 0
        for other in range(count):
            rank += walk.path_features[other] < walk.path_features[bit]
        sorted_bits[rank] = bit
