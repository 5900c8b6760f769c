"""Truncated products of series, through index tables.

Products and the recurrences of elementary functions are all one sum,
    out[c] = Σ_t weights[t] · A[left[t]] · B[right[t]],   starts[c] <= t < starts[c + 1],
over terms numbered as in `terms`. A table for one order also serves every lower order.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import TooLargeError
from polycast.native.jit import kernel, subroutine
from polycast.native.simd import LANES, fma, load, splat, store
from polycast.polynomial.terms import count_terms, format_count, get_parents, get_rank_table

MAX_PAIRS = 250_000_000  # 4 GB of table
MAX_CACHED_PAIRS = 2_000_000  # smaller tables are cached

PRODUCT = 0  # A · B
SQUARE = 1  # A · A, each pair of terms once
INTEGRAL = 2  # y where dy = B · dA, but for its constant


class ProductTable(NamedTuple):
    starts: Indices
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    weights: Floats


@lru_cache(maxsize=1024)
def count_pairs(n_inputs: int, order: int, left_degree: int, right_degree: int) -> int:
    """How many pairs of terms a truncated product multiplies."""
    return sum(
        (count_terms(n_inputs, a) - count_terms(n_inputs, a - 1))
        * count_terms(n_inputs, min(right_degree, order - a))
        for a in range(min(left_degree, order) + 1)
    )


def get_product_table(
    n_inputs: int, order: int, left_degree: int, right_degree: int, kind: int = PRODUCT
) -> ProductTable:
    """The table for every term up to `order`, where A and B stop at the degrees given."""
    sizes = n_inputs, order, min(left_degree, order), min(right_degree, order)
    return (_get_cached_table if check_pairs(*sizes) < MAX_CACHED_PAIRS else _build_table)(
        *sizes, kind
    )


def check_pairs(n_inputs: int, order: int, left_degree: int, right_degree: int) -> int:
    """The `count_pairs`, if it is within the limit."""
    pairs = count_pairs(n_inputs, order, left_degree, right_degree)
    if pairs > MAX_PAIRS:
        raise TooLargeError(
            f"A product of order {order} in {n_inputs:,} inputs has {format_count(pairs)} pairs of "
            f"terms, past the limit of {MAX_PAIRS:,}. Lower the order or use fewer inputs."
        )
    return pairs


def _build_table(
    n_inputs: int, order: int, left_degree: int, right_degree: int, kind: int
) -> ProductTable:
    parent, variable = get_parents(n_inputs, order)
    sums = np.cumsum(get_rank_table(n_inputs, order), axis=0)
    starts = np.zeros(len(parent) + 1, np.int64)
    for _ in range(2):  # the first pass only counts
        size = starts[-1]
        built = ProductTable(
            starts, np.empty(size, np.int32), np.empty(size, np.int32), np.empty(size)
        )
        work = np.empty((3, order + 1), np.int64)
        _list_pairs(parent, variable, sums, left_degree, right_degree, kind, work, *built)
    return built


_get_cached_table = lru_cache(maxsize=64)(_build_table)


@kernel(_nrt=False)
def _list_pairs(
    parent: Any, variable: Any, sums: Any, left_degree: int, right_degree: int, kind: int,
    work: Any, starts: Any, left: Any, right: Any, weights: Any,
) -> None:  # fmt: skip
    """Split each monomial c into a · b in every way, counting through a's exponents."""
    inputs, powers, taken = work[0], work[1], work[2]
    count, last = 0, sums.shape[1] - 1
    for c in range(len(parent)):
        distinct, degree, term = 0, 0, c
        while term > 0:  # the last variable comes first
            if distinct == 0 or inputs[distinct - 1] != variable[term]:
                inputs[distinct], powers[distinct], taken[distinct] = variable[term], 0, 0
                distinct += 1
            powers[distinct - 1] += 1
            degree, term = degree + 1, parent[term]
        # Along one variable i, c_i · y[c] = Σ a_i · A[a] · B[b]. The lowest power has fewest pairs.
        along = 0
        for i in range(distinct):
            if powers[i] < powers[along]:
                along = i
        used, place = 0, 0
        while True:
            if degree - used <= right_degree and (kind != INTEGRAL or (c > 0 and taken[along] > 0)):
                a = sums[used - 1, last] if used > 0 else 0
                b = sums[degree - used - 1, last] if degree > used else 0
                a_filled, b_filled = 0, 0
                for i in range(distinct - 1, -1, -1):
                    a_next, b_next = a_filled + taken[i], b_filled + powers[i] - taken[i]
                    a += sums[a_next, inputs[i]] - sums[a_filled, inputs[i]]
                    b += sums[b_next, inputs[i]] - sums[b_filled, inputs[i]]
                    a_filled, b_filled = a_next, b_next
                if kind != SQUARE or a <= b:
                    if len(left) > 0:
                        left[count], right[count] = a, b
                        weights[count] = 2.0 if kind == SQUARE and a < b else 1.0
                        if kind == INTEGRAL:
                            weights[count] = taken[along] / powers[along]
                    count += 1
            place = 0
            while place < distinct and (taken[place] == powers[place] or used == left_degree):
                used -= taken[place]
                taken[place] = 0
                place += 1
            if place == distinct:
                break
            taken[place] += 1
            used += 1
        starts[c + 1] = count


@subroutine(_nrt=False)
def convolve(
    out: Any, a: Any, b: Any, pairs: Any, first: int, stop: int, factor: float, add: bool
) -> None:
    """out[c] (+)= factor · (the table's sum) for first <= c < stop, on [term][16 lanes] blocks.

    `pairs` is a Table, or a tuple of pointers to its four arrays.
    """
    starts, left, right, weights = pairs
    for c in range(first, stop):
        total = splat(0.0)
        for t in range(starts[c], starts[c + 1]):
            total = fma(load(a, left[t] * LANES) * weights[t], load(b, right[t] * LANES), total)
        store(out, c * LANES, fma(total, factor, load(out, c * LANES) if add else splat(0.0)))


def multiply_series(
    a: Floats, b: Floats, n_inputs: int, degrees: tuple[int, int], order: int
) -> Floats:
    """The product, up to `order`, of (terms, columns) series of these degrees, column by column."""
    shape = count_terms(n_inputs, order), max(a.shape[1], b.shape[1])
    if (len(a), len(b)) != (count_terms(n_inputs, degrees[0]), count_terms(n_inputs, degrees[1])):
        raise ValueError("the degrees do not match the series")
    if degrees[0] > degrees[1]:  # tables build fastest with the low degree on the left
        a, b = b, a
    # Nearly full series share the table of a rounder order, as a composition has one of each order.
    grain = 2 ** (order // (4 * n_inputs or 1)).bit_length()
    shared = -(-order // grain) * grain
    sizes, rows = (order, min(degrees), max(degrees)), (len(a), len(b))
    if (
        min(degrees) >= order - 1
        and count_pairs(n_inputs, shared, shared, shared) < MAX_CACHED_PAIRS
    ):
        sizes, rows = (shared, shared, shared), (shape[0], shape[0])
    left, right, out = (np.zeros((count, shape[1])) for count in (*rows, shape[0]))
    left[: len(a)], right[: len(b)] = a[: rows[0]], b[: rows[1]]
    _multiply_columns(out, left, right, *get_product_table(n_inputs, *sizes)[:3])
    return out


@kernel(_nrt=False)
def _multiply_columns(out: Any, a: Any, b: Any, starts: Any, left: Any, right: Any) -> None:
    for c in range(len(out)):
        for t in range(starts[c], starts[c + 1]):
            for column in range(out.shape[1]):
                out[c, column] += a[left[t], column] * b[right[t], column]
