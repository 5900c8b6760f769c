"""The compiled loops of `subsets`, apart so that its tables can be had without numba."""

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.native.jit import kernel, subroutine


@subroutine
def _advance_subset(members: Indices, first: int, size: int) -> int:
    """Step members[first:size] to the next subset; return the last index that changed."""
    index = first
    while index + 1 < size and members[index] + 1 == members[index + 1]:
        members[index] = index
        index += 1
    members[index] += 1
    return index


@kernel
def add_between_sizes(
    large: Floats, small: Floats, table: Indices, size: int, r: int, factor: float, upward: bool
) -> None:
    """Add between each subset of this size and the same without its r-th member.

    Subsets that differ only in their first r - 1 members lie side by side, at both sizes.
    """
    width = len(large) // table[size, -1]
    members = np.empty(size, np.int64)
    above = np.empty(size + 1, np.int64)  # above[p]: what members p... add to the smaller position
    for index in range(size):
        members[index], above[index] = index, size - index
    above[size] = 0
    here = 0
    while here < len(large):
        length, there = table[r - 1, members[r - 1]] * width, above[r] * width
        for j in range(length):
            big, little = np.uint64(here + j), np.uint64(there + j)
            if upward:
                large[big] += factor * small[little]
            else:
                small[little] += factor * large[big]
        here += length
        for index in range(_advance_subset(members, r - 1, size), r - 1, -1):
            above[index] = above[index + 1] + table[index, members[index]]


@kernel
def fill_corners(points: Floats, at: Floats, baseline: Floats, table: Indices, start: int) -> None:
    n_inputs, size = len(at), 0
    while start >= table[size, n_inputs]:
        start -= table[size, n_inputs]
        size += 1
    members = np.empty(len(table), np.int64)
    for r in range(size, 0, -1):
        i = n_inputs - 1
        while table[r, i] > start:
            i -= 1
        members[r - 1] = i
        start -= table[r, i]
    for row in range(len(points)):
        for i in range(n_inputs):
            points[row, i] = baseline[i]
        for index in range(size):
            points[row, members[index]] = at[members[index]]
        if size == 0 or members[0] == n_inputs - size:
            size += 1
            for index in range(size):
                members[index] = index
        else:
            _advance_subset(members, 0, size)


@kernel
def evaluate_multilinear(
    out: Floats, coefficients: Floats, points: Floats, table: Indices, starts: Indices
) -> None:
    """A depth-first walk over the subsets of each row's support."""
    order = len(table) - 1
    support = np.empty(points.shape[1], np.int64)
    taken, rank = np.empty(order + 1, np.int64), np.zeros(order + 1, np.int64)
    product = np.empty(order + 1)
    product[0] = 1.0
    for row in range(len(points)):
        count = 0
        for i in range(points.shape[1]):
            if points[row, i] != 0:
                support[count] = i
                count += 1
        for j in range(out.shape[1]):
            out[row, j] = coefficients[0, j]
        depth, candidate = 0, 0
        while depth > 0 or (candidate < count and order > 0):
            if candidate < count and depth < order:
                i = support[candidate]
                depth += 1
                taken[depth] = candidate
                rank[depth] = rank[depth - 1] + table[depth, i]
                product[depth] = product[depth - 1] * points[row, i]
                for j in range(out.shape[1]):
                    out[row, j] += product[depth] * coefficients[starts[depth] + rank[depth], j]
                candidate += 1
            else:
                candidate = taken[depth] + 1
                depth -= 1


@kernel
def add_jacobian(
    out: Floats, columns: Floats, points: Floats, table: Indices, starts: Indices
) -> None:
    """Horner's scheme, H[S] = c[S] + Σ_{i > S} x_i H[S + i], where ∂/∂x_i = Σ_{S < i} x^S H[S + i].

    The subsets of one size that end in i lie side by side, and less i they start the size below.
    """
    order, n_inputs = len(table) - 1, points.shape[1]
    products, horner = np.empty(starts[order] + 1), np.empty(columns.shape[1])
    products[0] = 1.0
    for row in range(len(points)):
        for size in range(1, order):
            for i in range(n_inputs):
                small, large = np.uint64(starts[size - 1]), np.uint64(starts[size] + table[size, i])
                x = points[row, i]
                for t in range(np.uint64(table[size - 1, i])):
                    products[large + t] = x * products[small + t]
        for j in range(len(columns)):
            for term in range(len(horner)):
                horner[term] = columns[j, term]
            for size in range(order, 0, -1):
                small = np.uint64(starts[size - 1])
                for i in range(n_inputs):
                    large, x, slope = np.uint64(starts[size] + table[size, i]), points[row, i], 0.0
                    for t in range(np.uint64(table[size - 1, i])):
                        slope += products[small + t] * horner[large + t]
                        horner[small + t] += x * horner[large + t]
                    out[row, j, i] += slope
