"""A leaf as a polynomial in the presence z of its features, and that polynomial's indices.

With q the pattern of an explained row and p that of a background row (see `tree_walk`), their
mixture reaches the leaf if it takes every feature in p from the first and every one in q from the
second. That is Π_{i in p} z_i · Π_{i in q} (1 - z_i), or 0 if p and q overlap. Only the distinct
patterns matter, so the cost is rows plus background and not their product.

The interaction index of a set T is the mean of the derivative along T at z = (t, ..., t), where t
is uniform for Shapley's index and 1/2 for Banzhaf's. `weights[a, b]` is the mean of t^a (1 - t)^b.
"""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.interactions.tree_walk import (
    DEPTH,
    DONE,
    Walk,
    count_bits,
    count_patterns,
    find_next_leaf,
    sort_path_bits,
)
from polycast.native.jit import kernel, subroutine


class IndexScratch(NamedTuple):
    """The arrays that `add_indices` reuses at each leaf."""

    sorted_bits: Indices
    subsets: Indices  # the path's sets of the requested size, as patterns
    effects: Floats  # (subsets, distinct q)
    columns: Indices  # (bits, words): the distinct p that have each bit, as a bitset
    tables: Floats  # (2, 2^bits)


@kernel(_nrt=False)
def list_terms(
    factors: Indices, coefficients: Floats, walk: Walk, stop_tree: int, sorted_bits: Indices
) -> float:
    """Count the terms of one explained row; and write them, unless `factors` is empty.

    The coefficients are sums over the background. A negative count is the walk's error.
    """
    nodes, total = walk.nodes, 0.0
    while True:
        leaf = find_next_leaf(walk, stop_tree)
        if leaf < 0:
            return total if leaf == DONE else leaf
        q, count = walk.patterns[walk.state[DEPTH], 0], walk.feature_counts[walk.state[DEPTH]]
        sort_path_bits(sorted_bits, walk, count)
        for key in range(1, 1 + count_patterns(walk, 1, len(walk.keys))):
            p, part = walk.keys[key], q
            if p < 0 or p & q:
                continue
            if len(factors) == 0:
                total += 2.0 ** count_bits(q)
            while len(factors):  # every subset of q
                term, length = int(total), 0
                for rank in range(count):
                    if (p | part) >> sorted_bits[rank] & 1:
                        factors[term, length] = walk.path_features[sorted_bits[rank]]
                        length += 1
                weight = walk.key_counts[key] * (1 - 2 * (count_bits(part) & 1))
                for j in range(nodes.values.shape[1]):
                    coefficients[term, nodes.first_outputs[leaf] + j] = (
                        weight * nodes.values[leaf, j]
                    )
                total += 1
                if part == 0:
                    break
                part = (part - 1) & q


@subroutine(_nrt=False)
def _fill_effects_by_pairs(
    scratch: IndexScratch, walk: Walk, weights: Floats, sizes: tuple[int, int, int, int]
) -> None:
    """Sum over the pairs of patterns that do not overlap, which bitsets find 64 at a time."""
    bit_count, subset_count, q_count, p_count = sizes
    first, columns, word_count = walk.explained_count, scratch.columns, (p_count + 63) >> 6
    for word in range(word_count):
        for bit in range(bit_count + 1):
            columns[bit, word] = 0
    for i in range(p_count):
        p = walk.keys[first + i]
        for bit in range(bit_count):
            columns[bit, i >> 6] |= (p >> bit & 1) << (i & 63)
        columns[bit_count, i >> 6] |= np.int64(p >= 0) << (i & 63)
    for key in range(q_count):
        q = walk.keys[key]
        for t in range(subset_count):
            scratch.effects[t, key] = 0.0
        for word in range(word_count):
            candidates, remaining = columns[bit_count, word], q
            while remaining:
                candidates &= ~columns[count_bits((remaining & -remaining) - 1), word]
                remaining &= remaining - 1
            while candidates:
                i = first + 64 * word + count_bits((candidates & -candidates) - 1)
                candidates &= candidates - 1
                p, count = walk.keys[i], walk.key_counts[i]
                for t in range(subset_count):
                    subset = scratch.subsets[t]
                    if subset & ~(p | q) == 0:
                        weight = weights[count_bits(p & ~subset), count_bits(q & ~subset)]
                        sign = 1 - 2 * (count_bits(q & subset) & 1)
                        scratch.effects[t, key] += sign * count * weight


@subroutine(_nrt=False)
def _sum_over_subsets(table: Floats, bit_count: int) -> None:
    for bit in range(bit_count):
        for index in range(np.uint64(1 << bit_count >> 1)):
            lower = index + (index >> np.uint64(bit) << np.uint64(bit))
            table[lower + np.uint64(1 << bit)] += table[lower]


@subroutine(_nrt=False)
def _fill_effects_by_tables(
    scratch: IndexScratch, walk: Walk, weights: Floats, sizes: tuple[int, int, int, int]
) -> None:
    """Compute single features' indices in time bits · 2^bits, whatever the number of patterns.

    With S present, the leaf is reached by the M[S] background rows whose p is within S, if S
    avoids q. Feature j gets Σ_S M[S] · (w1 if j is in S, else -w0), and that is
    Σ_{S with j} (w0 + w1) M[S] - Σ_S w0 M[S]: two sums over the subsets of the complement of q.
    """
    k, _, q_count, p_count = sizes
    both, absent = scratch.tables[0], scratch.tables[1]
    for subset in range(1 << k):
        both[subset] = 0.0
    for i in range(walk.explained_count, walk.explained_count + p_count):
        if walk.keys[i] >= 0:
            both[walk.keys[i]] = walk.key_counts[i]
    _sum_over_subsets(both, k)
    for subset in range(1 << k):
        size = count_bits(subset)
        w0 = weights[size, k - size - 1] if size < k else 0.0
        w1 = weights[size - 1, k - size] if size > 0 else 0.0
        absent[subset], both[subset] = w0 * both[subset], (w0 + w1) * both[subset]
    _sum_over_subsets(both, k)
    _sum_over_subsets(absent, k)
    for key in range(q_count):
        allowed = ~walk.keys[key] & (1 << k) - 1
        for bit in range(k):
            scratch.effects[bit, key] = (
                both[allowed] - both[allowed & ~(1 << bit)] - absent[allowed]
            )


@kernel(_nrt=False)
def add_indices(
    sums: Floats,
    walk: Walk,
    stop_tree: int,
    scratch: IndexScratch,
    weights: Floats,
    binomials: Indices,
) -> int:
    """Add the indices of the sets of len(binomials) - 1 features to (sets, outputs, rows) sums.

    The sums are over the background. Returns the last result of the walk.
    """
    nodes, row_count, size = walk.nodes, walk.explained_count, len(binomials) - 1
    while True:
        leaf = find_next_leaf(walk, stop_tree)
        if leaf < 0:
            return leaf
        k = walk.feature_counts[walk.state[DEPTH]]
        subset, subset_count = (1 << size) - 1, 0
        while subset >> k == 0:  # the next integer with as many bits, by Gosper's method
            scratch.subsets[subset_count] = subset
            subset_count += 1
            carried = subset + (subset & -subset)
            subset = carried | (subset ^ carried) >> 2 + count_bits((subset & -subset) - 1)
            if size == 0:
                break
        if subset_count == 0:
            continue
        q_count = count_patterns(walk, 0, row_count)
        p_count = count_patterns(walk, row_count, len(walk.keys))
        sizes = k, subset_count, q_count, p_count
        if size == 1 and min(q_count * p_count // 8, scratch.tables.shape[1]) >> k:
            _fill_effects_by_tables(scratch, walk, weights, sizes)
        else:
            _fill_effects_by_pairs(scratch, walk, weights, sizes)
        sort_path_bits(scratch.sorted_bits, walk, k)
        for t in range(subset_count):
            index, length, effects = 0, 0, scratch.effects[t]
            for rank in range(k):
                if scratch.subsets[t] >> scratch.sorted_bits[rank] & 1:
                    length += 1
                    index += binomials[length, walk.path_features[scratch.sorted_bits[rank]]]
            for j in range(nodes.values.shape[1]):
                value, target = nodes.values[leaf, j], sums[index, nodes.first_outputs[leaf] + j]
                for row in range(row_count if value != 0 else 0):
                    target[row] += value * effects[np.uint64(walk.key_indices[row])]
