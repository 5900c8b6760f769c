"""Multilinear polynomials as representations, and the sums over their subsets."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError
from polycast.polynomial import subsets
from polycast.polynomial.box import Box
from polycast.polynomial.representation import Representation
from polycast.polynomial.sparse_terms import SparseTermSet
from polycast.polynomial.term_set import DenseTermSet, TermSet


def build_multilinear(
    terms: TermSet,
    coefficients: Floats,
    input_names: Sequence[str],
    output_names: Sequence[str],
    complete: bool = True,
) -> Representation:
    """Wrap (terms, outputs) Möbius coefficients, with 0 and 1 standing for themselves."""
    width = len(input_names)
    return Representation(
        terms, coefficients[None], np.zeros((1, width)), tuple(input_names), tuple(output_names),
        box=Box(np.zeros(width), 1.0), corners=np.repeat([[0.0], [1.0]], width, axis=1),
        complete=complete,
    )  # fmt: skip


def transform_corner_values(values: Floats, width: int, order: int) -> tuple[TermSet, Floats]:
    """Turn the values at the corners with up to `order` features into coefficients, in place."""
    subsets.sum_over_subsets(values, width, order, -1.0)
    return DenseTermSet(tuple(range(width)), order, multilinear=True), values


def merge_terms(factors: Indices, values: Floats, width: int) -> tuple[TermSet, Floats]:
    """Add up the (rows, outputs) values of equal rows of padded `factors`."""
    terms, indices = SparseTermSet.from_factors(factors, range(width), multilinear=True)
    sums = [np.bincount(indices, column, terms.count_terms()) for column in values.T]
    return terms, np.stack(sums, axis=1)


def compute_subset_values(p: Representation) -> Floats:
    """Compute the (terms, outputs) value with exactly each term's features present."""
    closed = p.add_divisors()
    values = closed.coefficients[0].copy()
    if isinstance(p.terms, DenseTermSet):
        subsets.sum_over_subsets(values, p.n_inputs, p.order, 1.0)
        return np.asarray(values)
    links = closed.terms.get_links()
    for feature in np.unique(links.input).tolist():
        selected = links.select_inputs(feature)
        values[selected.term] += values[selected.lower]
    return np.asarray(values[p.terms.find_indices_in(closed.terms)])


def shift_origin(terms: TermSet, coefficients: Floats, shift: float) -> None:
    """Rewrite coefficients in the variables z - shift, in place. `terms` holds all its divisors."""
    if isinstance(terms, DenseTermSet):
        subsets.sum_over_supersets(coefficients, len(terms.variables), terms.order, shift)
        return
    links = terms.get_links()
    for feature in np.unique(links.input).tolist():
        selected = links.select_inputs(feature)
        coefficients[selected.lower] += shift * coefficients[selected.term]


def as_binary(points: Floats, names: Sequence[str], remedy: str) -> NDArray[np.bool_]:
    """Return (n, inputs) zeros and ones as booleans; any other value is an error."""
    present: NDArray[np.bool_] = points == 1
    if not (is_valid := present | (points == 0)).all():
        row, column = np.argwhere(~is_valid)[0]
        raise InputError(
            f"Features must be 0 or 1, but {names[column]!r} is {points[row, column]} in row "
            f"{row}. {remedy}"
        )
    return present
