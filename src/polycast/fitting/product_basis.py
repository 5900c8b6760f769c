"""Products of univariate orthonormal polynomials, evaluated on the rows of a data set."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from polycast.base.arrays import Floats, Indices


class SparseSeries(NamedTuple):
    """Σ_t weights[t] · (term t), with the ridge penalty on each weight that produced it."""

    terms: Indices  # (terms, length), as in `ProductBasis`; the constant is first
    weights: Floats
    penalties: Floats


@dataclass(frozen=True)
class ProductBasis:
    """Function j is the polynomial of degree `degrees[j]` in the input `variables[j]`.

    The functions are sorted by variable, then by degree. A term is a product of functions of
    distinct variables, stored as their ascending indices and padded with -1. The last row of
    `values` is 1, so that the index -1 needs no special case.
    """

    values: Floats  # (functions + 1, rows)
    variables: Indices
    degrees: Indices

    @classmethod
    def from_signs(cls, signs: Floats) -> Self:
        """Build the Walsh basis of (rows, inputs) values that are -1 or 1."""
        row_count, input_count = signs.shape
        values = np.ones((input_count + 1, row_count))
        values[:-1] = signs.T
        return cls(values, np.arange(input_count), np.ones(input_count, np.int64))

    @classmethod
    def from_legendre(cls, points: Floats, max_degrees: Indices) -> Self:
        """Build the Legendre basis of (rows, inputs) points in [-1, 1]."""
        variables = np.repeat(np.arange(len(max_degrees)), max_degrees)
        degrees = np.arange(len(variables)) - np.searchsorted(variables, variables) + 1
        values = np.ones((len(variables) + 1, len(points)))
        for variable in np.flatnonzero(max_degrees):
            table = np.polynomial.legendre.legvander(points[:, variable], max_degrees[variable])
            values[:-1][variables == variable] = table.T[1:]
        values[:-1] *= np.sqrt(2 * degrees + 1)[:, None]
        return cls(values, variables, degrees)

    @property
    def row_count(self) -> int:
        return int(self.values.shape[1])

    def select_rows(self, rows: Indices) -> ProductBasis:
        return ProductBasis(self.values.take(rows, axis=1), self.variables, self.degrees)

    def evaluate_terms(self, terms: Indices) -> Floats:
        """Compute the (terms, rows) values of these terms."""
        products = self.values[terms[:, 0]]
        for column in terms.T[1:]:
            longer = np.flatnonzero(column >= 0)
            products[longer] *= self.values[column[longer]]
        return products

    def evaluate_series(self, series: SparseSeries) -> Floats:
        return series.weights @ self.evaluate_terms(series.terms)
