"""The monomials of a Taylor model, and the index table of their truncated product.

Each variable has a positive integer weight, and a monomial's degree is the weighted sum of its
exponents. With all weights 1, the order of terms is that of `polynomial.terms`. The integrator
gives time a smaller weight than the states, so that time has a higher order.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import TooLargeError
from polycast.native.simd import LANES

MAX_ORDER = 24
MAX_PAIR_COUNT = 30_000_000

type Keys = NDArray[np.uint64]


@dataclass(frozen=True, eq=False)
class TermTable:
    """Terms are sorted by degree, and those up to degree d end at degree_ends[d].

    A term's key is the sum of its variables' keys, modulo 2⁶⁴, so a product's key is the sum of
    its factors' keys. Keys are checked to be distinct. Term c of a product a · b is the sum of
    a[left[k]] · b[right[k]] over pair_starts[c] <= k < pair_starts[c + 1], with `left` ascending.
    """

    degree_ends: Indices
    keys: Keys
    variable_keys: Keys
    pair_starts: Indices
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    ranges: (
        Floats  # (2, padded terms): each monomial's least and greatest value; 0 for the constant
    )

    @property
    def order(self) -> int:
        return len(self.degree_ends) - 1

    def find_terms(self, keys: Keys) -> Indices:
        """Return the index of the term with each key, or -1."""
        return _find_keys(self.keys, keys)


def pad_count(count: int) -> int:
    """Round `count` up to a whole number of vectors."""
    return (count + LANES - 1) // LANES * LANES


@lru_cache(maxsize=32)
def build_term_table(weights: tuple[int, ...], order: int, has_time: bool = False) -> TermTable:
    """Return the table of all terms up to degree `order`. Variables lie in [-1, 1]; if `has_time`,
    the first lies in [0, 1]."""
    variable_keys = np.random.default_rng(0).integers(0, 2**64, len(weights), np.uint64)
    keys, degree_ends = _list_terms(np.array(weights, np.int64), variable_keys, order)
    if len(np.unique(keys)) < len(keys):
        raise RuntimeError(f"two terms share a key, for weights={weights} and order={order}")
    right_counts = np.repeat(degree_ends[::-1], np.diff(degree_ends, prepend=0))
    left = np.repeat(np.arange(len(keys)), right_counts)
    right = np.arange(len(left)) - np.repeat(np.cumsum(right_counts) - right_counts, right_counts)
    products = _find_keys(keys, keys[left] + keys[right])
    by_product = np.argsort(products, kind="stable")
    pair_starts = np.concatenate([[0], np.cumsum(np.bincount(products))])

    ranges = np.zeros((2, pad_count(len(keys))))
    ranges[:, 1 : len(keys)] = [[-1.0], [1.0]]
    squares = products[left == right]
    ranges[0, squares] = 0.0
    if has_time:
        multiples = _find_keys(keys, keys[squares] + variable_keys[0])
        ranges[0, multiples[multiples >= 0]] = 0.0
    pairs = left[by_product].astype(np.int32), right[by_product].astype(np.int32)
    return TermTable(degree_ends, keys, variable_keys, pair_starts, *pairs, ranges)


def _list_terms(weights: Indices, variable_keys: Keys, order: int) -> tuple[Keys, Indices]:
    """Return the keys and `degree_ends`. The terms of degree d whose last variable is i are that
    variable times a prefix of the terms of degree d - weights[i]."""
    variables = np.arange(len(weights))
    prefix_lengths = np.zeros((order + 1, len(weights)), np.int64)
    prefix_lengths[0] = 1
    keys, starts = np.zeros(1, np.uint64), np.zeros(order + 2, np.int64)
    starts[1] = 1
    for degree in range(1, order + 1):
        parent_degrees = np.maximum(degree - weights, 0)
        counts = np.where(weights <= degree, prefix_lengths[parent_degrees, variables], 0)
        prefix_lengths[degree] = np.cumsum(counts)
        starts[degree + 1] = starts[degree] + counts.sum()
        pair_count = np.diff(starts[: degree + 2]).astype(float) @ starts[degree + 1 : 0 : -1]
        if pair_count > MAX_PAIR_COUNT:
            raise TooLargeError(
                f"A Taylor model of order {order} in {len(weights):,} variables has more than "
                f"{MAX_PAIR_COUNT:,} pairs of terms. Lower the order, or fix more inputs."
            )
        shifts = starts[parent_degrees] - (prefix_lengths[degree] - counts)
        parents = np.arange(counts.sum()) + np.repeat(shifts, counts)
        keys = np.concatenate([keys, keys[parents] + np.repeat(variable_keys, counts)])
    return keys, starts[1:]


def _find_keys(keys: Keys, queries: Keys) -> Indices:
    by_key = np.argsort(keys)
    indices = by_key[np.minimum(np.searchsorted(keys[by_key], queries), len(keys) - 1)]
    return np.where(keys[indices] == queries, indices, -1)
