"""A sparse polynomial whose terms are chosen by cross-validation, in the Legendre basis."""

import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import product

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError, SingularityError, TooLargeError
from polycast.fitting.least_squares import solve_least_squares
from polycast.fitting.product_basis import ProductBasis, SparseSeries
from polycast.fitting.regression import Samples, split_rows
from polycast.fitting.selection import select_series, stack_series
from polycast.polynomial.representation import Representation
from polycast.polynomial.sparse_terms import SparseTermSet

MAX_DEGREE = 10  # in one input
MAX_INPUTS = 1000
MAX_SELECTION_ROWS = 5000  # further rows refine the weights of the terms that these select
MIN_ROWS = 8
BLOCK_ROWS = 2048


def fit_sparse(
    samples: Samples, holdout: float, rng: np.random.Generator
) -> tuple[list[Representation], list[Indices]]:
    """Fit the training rows and then all rows; also return the groups of `split_rows`."""
    input_count, row_count = samples.columns.shape
    if row_count < MIN_ROWS:
        raise InputError(f'order="auto" needs at least {MIN_ROWS} rows; got {row_count}.')
    if input_count > MAX_INPUTS:
        raise TooLargeError(
            f'order="auto" takes at most {MAX_INPUTS:,} columns; got {input_count:,}. Drop some, '
            "or train a PolynomialMachineRegressor."
        )
    groups = split_rows(row_count, min(int(holdout * row_count), row_count - MIN_ROWS // 2), rng)
    # n distinct values determine the degrees below n.
    degrees = np.minimum([len(np.unique(column)) - 1 for column in samples.columns], MAX_DEGREE)

    def build_basis(rows: Indices) -> ProductBasis:
        return ProductBasis.from_legendre(samples.scale_rows(rows), degrees)

    def select_terms(rows: Indices) -> list[SparseSeries]:
        rows = rng.permutation(rows)[:MAX_SELECTION_ROWS]
        basis = build_basis(rows)
        return [select_series(basis, target) for target in samples.targets[rows].T]

    def iterate_blocks(
        rows: Indices, terms: Indices, output: int
    ) -> Iterator[tuple[Floats, Floats]]:
        for part in np.array_split(rows, len(rows) // BLOCK_ROWS + 1):
            yield build_basis(part).evaluate_terms(terms).T, samples.targets[part, output, None]

    if len(groups[0]) <= MAX_SELECTION_ROWS:
        fits = [select_terms(np.concatenate(groups[: k + 1])) for k in range(len(groups))]
    else:
        fits = [[] for _ in groups]
        for output, series in enumerate(select_terms(groups[0])):
            blocks = [partial(iterate_blocks, rows, series.terms, output) for rows in groups]
            for fit, weights in zip(
                fits, solve_least_squares(blocks, 1, series.penalties), strict=True
            ):
                fit.append(series._replace(weights=weights[:, 0]))
    basis = build_basis(groups[0][:1])
    return [_convert_to_monomials(samples, basis, *stack_series(fit)) for fit in fits], groups


@cache
def _expand_legendre(degree: int) -> list[tuple[int, float]]:
    """List the (power, coefficient) pairs of the orthonormal polynomial of this degree."""
    coefficients = np.polynomial.legendre.leg2poly([0] * degree + [math.sqrt(2 * degree + 1)])
    return [(power, float(value)) for power, value in enumerate(coefficients) if value]


def _convert_to_monomials(
    samples: Samples, basis: ProductBasis, terms: Indices, weights: Floats
) -> Representation:
    sources, scales, monomials = [], [], []
    for index, padded in enumerate(terms):
        variables, degrees = (
            basis.variables[padded[padded >= 0]],
            basis.degrees[padded[padded >= 0]],
        )
        for parts in product(*map(_expand_legendre, degrees.tolist())):
            sources.append(index)
            scales.append(math.prod(value for _, value in parts))
            monomials.append(np.repeat(variables, [power for power, _ in parts]))
    factors = np.full((len(monomials), max(map(len, monomials))), -1)
    for row, monomial in zip(factors, monomials, strict=True):
        row[: len(monomial)] = monomial
    term_set, indices = SparseTermSet.from_factors(factors, range(len(samples.columns)))
    coefficients = np.zeros((term_set.count_terms(), weights.shape[1]))
    np.add.at(coefficients, indices, weights[sources] * np.array(scales)[:, None])
    with np.errstate(all="ignore"):
        radii = np.append(samples.radii, 1.0)[term_set.factors].prod(axis=1)
        coefficients /= radii[:, None]
    if not (np.isfinite(coefficients).all() and np.isfinite(radii).all()):
        raise SingularityError("A coefficient is outside float64's range. Rescale the columns.")
    return samples.build_polynomial(term_set, coefficients)
