"""The one table of terms: the order of monomials, in closed form.

A monomial of degree k is its factors, the variable indices i_1 <= ... <= i_k. Terms go by degree,
and inside a degree the rank is Σ_r C(i_r + r - 1, r). For three inputs:
1; x0, x1, x2; x0², x0·x1, x1², x0·x2, x1·x2, x2². So the terms of degree k whose last variable is
x_i are x_i times a prefix of the terms of degree k - 1.

Multilinear terms, with i_1 < ... < i_k, keep that order; their rank is Σ_r C(i_r, r).
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError, TooLargeError
from polycast.polynomial.frozen import freeze_array

MAX_COEFFICIENTS = 250_000_000  # terms × outputs: 2 GB
MAX_ORDER = 1000


def count_terms(n_inputs: int, order: int, multilinear: bool = False) -> int:
    """Count the terms of degree `order` or less, which is where degree `order + 1` starts."""
    if multilinear:
        return sum(math.comb(n_inputs, degree) for degree in range(order + 1))
    return math.comb(n_inputs + order, order) if order >= 0 else 0


def get_degree_slice(n_inputs: int, degree: int, multilinear: bool = False) -> slice:
    """Return the indices of the terms of exactly this degree."""
    start = count_terms(n_inputs, degree - 1, multilinear)
    return slice(start, count_terms(n_inputs, degree, multilinear))


def find_order(n_terms: int, n_inputs: int, multilinear: bool = False) -> int:
    """Return the order at which there are exactly `n_terms` terms."""
    for order in range(1 + (n_inputs if multilinear else MAX_ORDER)):
        if (count := count_terms(n_inputs, order, multilinear)) == n_terms:
            return order
        if count > n_terms:
            break
    if multilinear:
        raise InputError(
            f"No order has {n_terms} subsets of {n_inputs} features. Give a value for every "
            "subset up to the order."
        )
    raise InputError(
        f"No order has {n_terms} terms in {n_inputs} inputs. Give every term up to the order, "
        "or use Polynomial.from_terms."
    )


def check_order(order: int) -> None:
    if order > MAX_ORDER:
        raise TooLargeError(f"Order {order:,} is past the limit of {MAX_ORDER:,}. Lower it.")


def check_term_count(n_inputs: int, order: int, columns: int = 1) -> int:
    """Return the number of terms, if a (terms, columns) array is within the limit."""
    check_order(order)
    count = count_terms(n_inputs, order)
    if count * columns > MAX_COEFFICIENTS:
        too_high = next(
            d for d in range(order + 1) if count_terms(n_inputs, d) * columns > MAX_COEFFICIENTS
        )
        raise TooLargeError(
            f"Order {order} in {n_inputs:,} inputs has {format_count(count)} terms, each with "
            f"{columns:,} values, past the limit of {MAX_COEFFICIENTS:,} values. "
            f"Order {too_high - 1} would fit; or use fewer inputs."
        )
    return count


def check_subset_count(n_inputs: int, order: int, columns: int = 1) -> int:
    """Return the number of multilinear terms, if a (terms, columns) array is within the limit."""
    count = 0
    for size in range(min(order, n_inputs) + 1):
        count += math.comb(n_inputs, size)
        if count * columns > MAX_COEFFICIENTS:
            request = "The full transform" if order >= n_inputs else f"Order {order}"
            raise TooLargeError(
                f"{request} of {n_inputs:,} features and {columns:,} output(s) is past the limit "
                f"of {MAX_COEFFICIENTS:,} coefficients. Ask for the low orders with "
                f"max_order={size - 1} or less (--max-order), or vary fewer features with wrt "
                "(--wrt)."
            )
    return count


def check_value_count(count: int, description: str) -> None:
    """Refuse an array of `count` values that is past the limit."""
    if count > MAX_COEFFICIENTS:
        raise TooLargeError(
            f"{description} would hold {format_count(count)} values, past the limit of "
            f"{MAX_COEFFICIENTS:,}. Use fewer terms, inputs or points."
        )


def format_count(count: int) -> str:
    """Format a count for a message, however large."""
    return f"{count:,}" if count < 10**18 else f"about 10^{round(math.log10(count))}"


@lru_cache(maxsize=64)
def get_rank_table(n_inputs: int, order: int, multilinear: bool = False) -> Indices:
    """Return table[r, i]: what variable i adds to a term's rank as its r-th factor.

    Column `n_inputs` counts the terms of degree r.
    """
    table = np.zeros((order + 1, n_inputs + 1), np.int64)
    table[0] = 1
    for r in range(1, order + 1):
        table[r, 1:] = np.cumsum(table[r - 1, :-1] if multilinear else table[r - 1, 1:])
    return freeze_array(table)


@lru_cache(maxsize=32)
def get_parents(n_inputs: int, order: int, multilinear: bool = False) -> tuple[Indices, Indices]:
    """Return (parent, variable): term t is term parent[t] times its last variable, for t >= 1."""
    parent, variable = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
    ranks = get_rank_table(n_inputs, order, multilinear)
    for degree in range(1, order + 1):
        lengths = np.diff(ranks[degree])  # how many terms end in each variable
        offsets = np.arange(ranks[degree, -1]) - np.repeat(ranks[degree, :-1], lengths)
        parent.append(count_terms(n_inputs, degree - 2, multilinear) + offsets)
        variable.append(np.repeat(np.arange(n_inputs), lengths))
    return freeze_array(np.concatenate(parent)), freeze_array(np.concatenate(variable))


def unrank_factors(ranks: Indices, degree: int, within: ArrayLike | None = None) -> Indices:
    """Return the (k, degree) factors of this degree's terms, or of those ranked `within`."""
    rest = np.arange(ranks[degree, -1]) if within is None else np.array(within, np.int64)
    factors = np.empty((len(rest), degree), np.int64)
    for r in range(degree, 0, -1):
        factors[:, r - 1] = np.searchsorted(ranks[r], rest, side="right") - 1
        rest -= ranks[r, factors[:, r - 1]]
    return factors


def get_factors(n_inputs: int, degree: int) -> Indices:
    """Return the (terms of this degree, degree) factors."""
    return unrank_factors(get_rank_table(n_inputs, degree), degree)


def rank_factors(factors: NDArray[np.integer], n_inputs: int, multilinear: bool = False) -> Indices:
    """Return the indices of terms given as (..., degree) factors."""
    degree = factors.shape[-1]
    table = get_rank_table(n_inputs, degree, multilinear)
    ranks: Indices = table[np.arange(1, degree + 1), factors].sum(axis=-1)
    return count_terms(n_inputs, degree - 1, multilinear) + ranks


def rank_exponents(exponents: ArrayLike) -> Indices:
    """Return the indices of terms given as (..., inputs) exponents."""
    powers = np.asarray(exponents, dtype=np.int64)
    n_inputs, reached = powers.shape[-1], np.cumsum(powers, axis=-1)
    degree = powers.sum(axis=-1)
    # Variable i is the factors reached - powers + 1 ... reached.
    sums = np.cumsum(get_rank_table(n_inputs, int(degree.max(initial=0))), axis=0)
    columns = np.arange(n_inputs)
    ranks: Indices = (sums[reached, columns] - sums[reached - powers, columns]).sum(axis=-1)
    return np.where(degree > 0, sums[degree - 1, n_inputs], 0) + ranks


def rank_products(n_inputs: int, left_degree: int, right_degree: int) -> Indices:
    """Return [a, b]: the index of the a-th term of one degree times the b-th term of the other."""
    left, right = get_factors(n_inputs, left_degree), get_factors(n_inputs, right_degree)
    merged = np.empty((len(left), len(right), left_degree + right_degree), np.int32)
    merged[..., :left_degree], merged[..., left_degree:] = left[:, None], right
    merged.sort(axis=-1)
    return rank_factors(merged, n_inputs)


def build_exponents(n_inputs: int, order: int) -> Indices:
    """Return the (terms, inputs) exponents."""
    check_term_count(n_inputs, order, n_inputs)
    return count_factors(*get_parents(n_inputs, order), n_inputs)


def count_factors(parent: Indices, variable: Indices, n_inputs: int) -> Indices:
    """Return the (terms, n_inputs) exponents of any table of parents."""
    table = np.zeros((len(parent), n_inputs), np.int64)
    rows = ancestors = np.arange(1, len(parent))
    while len(rows):
        table[rows, variable[ancestors]] += 1
        ancestors = parent[ancestors]
        rows, ancestors = rows[ancestors > 0], ancestors[ancestors > 0]
    return table


def compute_factorials(n_inputs: int, order: int) -> Floats:
    """Return α! for each term: a derivative is α! times its coefficient. Infinite past 170!."""
    parent, variable = get_parents(n_inputs, order)
    last_power, result = np.zeros(len(parent)), np.ones(len(parent))
    with np.errstate(over="ignore"):
        for degree in range(1, order + 1):
            rows = get_degree_slice(n_inputs, degree)
            last_power[rows] = (
                last_power[parent[rows]] * (variable[parent[rows]] == variable[rows]) + 1
            )
            result[rows] = result[parent[rows]] * last_power[rows]
    return result


def evaluate_monomials(offsets: Floats, order: int) -> Floats:
    """Map (n, inputs) offsets to the (n, terms) values of every monomial."""
    n_inputs = offsets.shape[1]
    parent, variable = get_parents(n_inputs, order)
    values = np.ones((len(parent), len(offsets)))
    for degree in range(1, order + 1):
        rows = get_degree_slice(n_inputs, degree)
        values[rows] = values[parent[rows]] * offsets.T[variable[rows]]
    return values.T
