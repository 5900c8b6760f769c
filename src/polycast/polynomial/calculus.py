"""Linear operations on one polynomial: derivatives, integrals, and changes of centre or basis."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from polycast.base.arrays import Floats, as_names
from polycast.base.errors import InputError
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import TermSet


def differentiate(p: Representation, index: int) -> Representation:
    """Return the partial derivative in one input."""
    return replace(build_gradient(p, index, 1), output_names=p.output_names)


def build_gradient(p: Representation, first: int = 0, count: int | None = None) -> Representation:
    """Return the derivatives in `count` inputs from `first`, as outputs, the input fastest."""
    p.reject_stages("A derivative", allowed=["rotation", "union"])
    p, count = p.add_divisors(), p.n_inputs - first if count is None else count
    if p.rotation is None:
        terms, slopes = _compute_slopes(p, first, count)
    else:  # the chain rule
        terms, slopes = _compute_slopes(p, 0, p.n_inputs)
        slopes = slopes @ p.rotation.matrix[:, first : first + count]
    names = _get_output_names(p.n_outputs * p.n_inputs)[: p.n_outputs * count]
    coefficients = slopes.reshape(p.n_pieces, -1, len(names))
    return p.with_coefficients(coefficients, terms=terms, output_names=names)


def _compute_slopes(p: Representation, first: int, count: int) -> tuple[TermSet, Floats]:
    """Return the terms and (pieces, terms, outputs, count) coefficients of derivatives in z."""
    links = p.terms.get_links().select_inputs(first, count)
    terms = p.terms.with_order(max(p.order - 1, 0), p.n_pieces * p.n_outputs * count)
    out = np.zeros((p.n_pieces, terms.count_terms(), p.n_outputs, count))
    slopes = p.coefficients.take(links.term, axis=1) * links.power[:, None]
    out.swapaxes(2, 3)[:, links.lower, links.input - first] = slopes
    return terms, out


@lru_cache(maxsize=4)
def _get_output_names(count: int) -> tuple[str, ...]:
    return as_names(None, count, "y")


def build_antiderivative(p: Representation, index: int) -> Representation:
    """Return the integral along one input, from the centre."""
    remedy = "Use `integrate`, or integrate each of `pieces`."
    require_one_piece(p, "An indefinite integral", remedy)
    p = p.to_dense()
    terms = p.terms.with_order(p.order + 1, p.n_outputs)
    links = terms.get_links().select_inputs(index)
    out = np.zeros((1, terms.count_terms(), p.n_outputs))
    out[:, links.term] = p.coefficients[:, links.lower] / links.power[:, None]
    return p.with_coefficients(out, terms=terms)


def require_one_piece(p: Representation, operation: str, remedy: str) -> None:
    """Raise an InputError unless `p` is one polynomial in x."""
    p.reject_stages(operation, allowed=["union", "blend"])
    if p.n_pieces > 1:
        raise InputError(
            f"{operation} needs one polynomial, but this has {p.n_pieces} pieces. {remedy}"
        )


def change_basis(
    terms: TermSet,
    coefficients: Floats,
    inputs: Iterable[int],
    build_matrices: Callable[[int], Floats],
) -> Floats:
    """Rewrite (pieces, terms, outputs) coefficients in other polynomials φ_j of some `inputs`.

    `build_matrices(i)` is (pieces, j, k) with (offset i)^k = Σ_{j <= k} matrix[j, k] · φ_j, and
    φ_0 = 1. Each input costs every path from an old coefficient to a new one at most one product
    and `order` sums. `terms` must hold the divisors of its terms.
    """
    out, divided = coefficients.copy(), np.empty(terms.count_terms(), np.int64)
    for index in inputs:
        _, target, power, lower = terms.get_links().select_inputs(index)
        if not len(target):
            continue
        matrix, source = build_matrices(index), out.take(target, axis=1)
        divided[target] = lower
        out[:, target] = source * matrix[:, power, power, None]
        for step in range(1, int(power.max()) + 1):
            if step > 1:
                left = power >= step
                target, power, source = target[left], power[left], source[:, left]
            target = divided[target]
            out[:, target] += source * matrix[:, power - step, power, None]
    return out


def shift_center(terms: TermSet, coefficients: Floats, shifts: Floats) -> Floats:
    """Return the coefficients about centres that are moved by (pieces, inputs) `shifts`."""

    def expand_binomials(index: int) -> Floats:  # (z + s)^k = (z + s) · (z + s)^(k - 1)
        size = 2 if terms.multilinear else terms.order + 1
        matrix = np.zeros((len(shifts), size, size))
        matrix[:, 0, 0] = 1
        for k in range(1, size):
            matrix[:, :, k] = matrix[:, :, k - 1] * shifts[:, index, None]
            matrix[:, 1:, k] += matrix[:, :-1, k - 1]
        return matrix

    moved = np.flatnonzero(shifts.any(axis=0)).tolist()
    return change_basis(terms, coefficients, moved, expand_binomials)


def count_shift_roundings(terms: TermSet) -> int:
    """Count the most roundings on a path through `shift_center`, with those of the shifts."""
    return 3 * terms.order + min(len(terms.variables), terms.count_terms()) * (terms.order + 1)


def recenter(p: Representation, centers: Floats) -> Representation:
    """Return one polynomial about each of these `centers`, free of any region."""
    require_one_piece(p, "Recentring", "Recentre the polynomial of one of its `pieces`.")
    p = p.add_divisors()
    copies = np.repeat(p.coefficients, len(centers), axis=0)
    return Representation(
        p.terms,
        shift_center(p.terms, copies, centers - p.centers),
        centers,
        p.input_names,
        p.output_names,
        fixed_inputs=p.fixed_inputs,
        data_box=p.data_box,
        noise=p.noise,
    )
