"""Composition of polynomial maps, and the series of an inverse."""

from itertools import pairwise

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError, SingularityError
from polycast.polynomial.alignment import require_same_order
from polycast.polynomial.arithmetic import multiply_coefficients
from polycast.polynomial.calculus import require_one_piece, shift_center
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import DenseTermSet, TermSet

MAX_CONDITION = 1e12  # of a Jacobian to invert, once its rows and columns are scaled
BLOCK_VALUES = 2**17  # of the products in a composition, made at once


def compose(
    outer: Representation, inner: Representation, order: int | None = None
) -> Representation:
    """Return outer(inner(x)): whole, or up to `order`, by Horner's scheme.

    About the inner map's constant, outer = H_1, where H_t = c_t + Σ_i g_i · H_(t·i) over the terms
    t·i whose parent is t. No g_i has a constant, so at degree k, H counts only up to `order` - k.
    """
    require_one_piece(outer, "The outer function of a composition", "Compose their models instead.")
    inner.reject_stages("A composition", allowed=["rotation", "union"])
    if inner.n_outputs != outer.n_inputs:
        raise InputError(
            f"The outer polynomial has {outer.n_inputs} inputs, but the inner one gives "
            f"{inner.n_outputs} values. Give one for each input."
        )
    require_same_order(outer.input_names, inner.output_names)
    if not isinstance(outer.terms, DenseTermSet):
        outer = outer.to_dense()
    if inner.terms.multilinear or not isinstance(inner.terms, DenseTermSet):
        inner = inner.to_dense()
    order = outer.order * inner.order if order is None else min(order, outer.order * inner.order)
    n_pieces, top = inner.n_pieces, min(outer.order, order)
    outer.terms.with_order(outer.order, n_pieces * outer.n_outputs)
    degrees = [outer.terms.get_degree_slice(k) for k in range(top + 1)]
    families = [  # the terms that H needs at each degree
        inner.terms.with_order(
            min(order - k, (top - k) * inner.order),
            n_pieces * (rows.stop - rows.start) * outer.n_outputs,
        )
        for k, rows in enumerate(degrees)
    ]
    offsets = inner.coefficients.copy()
    copies = np.repeat(outer.coefficients, n_pieces, axis=0)
    constants = shift_center(outer.terms, copies, offsets[:, 0] - outer.centers[0])
    offsets[:, 0] = 0
    parent, variable = outer.terms.get_parents()
    level = constants[:, None, degrees[top]]  # (pieces, terms of H, terms t, outputs)
    for k in reversed(range(top)):
        own, children = degrees[k], degrees[k + 1]
        size = families[k].count_terms()
        sums = np.zeros((n_pieces, size, own.stop - own.start, outer.n_outputs))
        sums[:, 0] = constants[:, own]
        orders = families[k + 1].order, min(inner.order, families[k].order)
        factors = offsets[:, : inner.terms.count_terms(orders[1])]
        links = parent[children] - own.start, variable[children]
        _add_products(sums, families[k], level, factors, orders, *links)
        level = sums
    names = outer.output_names
    return inner.with_coefficients(level[:, :, 0], terms=families[0], output_names=names)


def _add_products(
    sums: Floats,
    terms: TermSet,
    level: Floats,
    factors: Floats,
    degrees: tuple[int, int],
    parent: Indices,
    variable: Indices,
) -> None:
    """sums[:, :, parent[t]] += level[:, :, t] · factors[:, :, variable[t]], for each t."""
    n_pieces, size, _, n_outputs = sums.shape
    step = 1 + max(128, BLOCK_VALUES // (n_pieces * size)) // n_outputs
    for start in range(0, len(parent), step):
        part = slice(start, start + step)
        left = level[:, :, part].reshape(*level.shape[:2], -1)
        right = factors.take(variable[part], axis=2).repeat(n_outputs, axis=2)
        products = multiply_coefficients(terms, left, right, degrees)
        products = products.reshape(n_pieces, size, -1, n_outputs)
        # The terms that end in one variable have consecutive parents.
        boundaries = np.flatnonzero(np.diff(variable[part], prepend=-1, append=-1)).tolist()
        for first, stop in pairwise(boundaries):
            at = parent[start + first]
            sums[:, :, at : at + stop - first] += products[:, :, first:stop]


def invert(p: Representation, order: int) -> Representation:
    """Return the series of the inverse map about p(centre).

    With p = y0 + A·d + N(d), the offset d(y) solves d = A⁻¹(y - y0 - N(d)). N starts at degree 2,
    so each pass through that equation settles one more degree.
    """
    from polycast.polynomial.products import check_pairs

    require_one_piece(p, "Inversion", "Invert the polynomial of one of its `pieces`.")
    m = p.n_inputs
    if p.n_outputs != m:
        raise InputError(
            f"Only a square map has an inverse, and this has {m} inputs and {p.n_outputs} "
            "outputs. Use `fix` or `output` to make them equal."
        )
    p = p.to_dense()
    p = p.with_terms(p.terms.with_order(max(p.order, 1)))
    p.terms.with_order(order, m)
    check_pairs(m, order, order, order)
    inverse = _invert_matrix(p.coefficients[0, 1 : m + 1])
    nonlinear = -p.coefficients @ inverse
    nonlinear[:, : m + 1] = 0
    names, image = p.input_names, p.coefficients[:, 0].copy()

    def build_map(terms: TermSet, series: Floats, constant: Floats | float) -> Representation:
        series = series.copy()
        series[0, 0], series[0, 1 : m + 1] = constant, inverse
        return Representation(terms, series, image, p.output_names, names)

    offset = build_map(p.terms.with_order(1), np.zeros((1, m + 1, m)), 0.0)
    for degree in range(2, order + 1):
        terms = p.terms.with_order(min(degree, p.order))
        series = nonlinear[:, : terms.count_terms()]
        outer = Representation(terms, series, 0 * p.centers, names, names)
        offset = compose(outer, offset, degree).with_terms(terms.with_order(degree))
        offset = build_map(offset.terms, offset.coefficients, 0.0)
    return build_map(offset.terms, offset.coefficients, p.centers[0])


def _invert_matrix(matrix: Floats) -> Floats:
    with np.errstate(all="ignore"):  # units must not decide whether a map counts as singular
        columns = np.abs(matrix).max(axis=0)
        rows = np.abs(matrix / columns).max(axis=1, keepdims=True)
        scaled = matrix / columns / rows
    if not (np.isfinite(scaled).all() and np.linalg.cond(scaled) < MAX_CONDITION):
        raise SingularityError(
            "The Jacobian at the centre is singular, so the inverse has no series there. "
            "Expand about another point."
        )
    inverse: Floats = np.linalg.inv(scaled) / columns[:, None] / rows.T
    return inverse
