"""Sums and products. Each gives a new function, so none keeps a bound."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, as_floats, as_names, require_finite
from polycast.base.errors import InputError
from polycast.polynomial import subsets
from polycast.polynomial.alignment import align_operands, require_same_order
from polycast.polynomial.representation import Representation
from polycast.polynomial.sparse_terms import SparseTermSet, sort_factors
from polycast.polynomial.term_set import TermSet
from polycast.polynomial.terms import check_value_count


def build_constant(like: Representation, value: ArrayLike) -> Representation:
    """Return a number, or one per output, as a polynomial on the pieces of `like`."""
    values = np.atleast_1d(as_floats(value, "A constant"))
    require_finite(values, "A constant")
    if values.ndim != 1 or not len(values):
        raise InputError(f"Give a number, or one per output, not an array of shape {values.shape}.")
    return like.with_coefficients(
        np.tile(values, (like.n_pieces, 1, 1)),
        terms=like.terms.with_order(0),
        output_names=as_names(None, len(values), "y"),
        clip=None,
    )


def _pair_operands(
    a: Representation, b: Representation
) -> tuple[Representation, Representation, tuple[str, ...]]:
    """Return both operands, aligned, and the output names of their sum or product."""
    if a.n_outputs != b.n_outputs and 1 not in (a.n_outputs, b.n_outputs):
        raise InputError(
            f"Cannot combine {a.n_outputs} outputs with {b.n_outputs}. Give both the same number, "
            "or choose one with `output`."
        )
    require_same_order(a.output_names, b.output_names)
    left, right = align_operands([a, b])
    return left, right, (a if a.n_outputs >= b.n_outputs else b).output_names


def _is_constant(p: Representation) -> bool:
    return p.order == 0 and p.clip is None and bool((p.coefficients == p.coefficients[0]).all())


def _with_clip(
    result: Representation, clip: Floats, transform: Callable[[Floats], Floats]
) -> Representation:
    """A monotone function of clip(y) is that function of y, clipped to the transformed limits."""
    with np.errstate(all="ignore"):
        limits = np.nan_to_num(transform(clip), nan=0.0, posinf=np.inf, neginf=-np.inf)
    return replace(result, clip=np.sort(limits, axis=0))


def _combine_noise(
    operands: Sequence[Representation], combine: Callable[..., Floats]
) -> Floats | None:
    if all(p.noise is None for p in operands):
        return None
    return combine(*(np.zeros(p.n_outputs) if p.noise is None else p.noise for p in operands))


def add(a: Representation, b: Representation, sign: float = 1.0) -> Representation:
    """Return a + sign · b."""
    if a.clip is not None and _is_constant(b):
        result = add(replace(a, clip=None), b, sign)
        return _with_clip(result, a.clip, lambda y: y + sign * b.coefficients[0])
    a, b, names = _pair_operands(a, b)
    terms = a.terms.with_order(max(a.order, b.order), a.n_pieces * len(names))
    out = np.zeros((a.n_pieces, terms.count_terms(), len(names)))
    out[:, : a.terms.count_terms()] = a.coefficients
    out[:, : b.terms.count_terms()] += sign * b.coefficients
    noise = _combine_noise([a, b], lambda left, right: left + right)
    return a.with_coefficients(out, terms=terms, output_names=names, noise=noise)


def multiply(a: Representation, b: Representation, order: int | None = None) -> Representation:
    """Return the product: whole, or up to `order`."""
    if a.clip is not None and _is_constant(b):
        result = multiply(replace(a, clip=None), b, order)
        return _with_clip(result, a.clip, lambda y: y * b.coefficients[0])
    if a.blend and b.blend and not (_is_constant(a) or _is_constant(b)):
        a.reject_stages("A product of two piecewise results", allowed=["rotation", "union"])
    a, b, names = _pair_operands(a, b)
    order = a.order + b.order if order is None else min(order, a.order + b.order)
    if isinstance(a.terms, SparseTermSet):
        terms, out = _multiply_sparse(a, b, order)
    else:
        terms = a.terms.with_order(order, a.n_pieces * len(names))
        out = multiply_coefficients(terms, a.coefficients, b.coefficients, (a.order, b.order))
    sizes = [np.abs(p.coefficients[:, 0]).max(axis=0) for p in (a, b)]
    noise = _combine_noise([a, b], lambda left, right: left * sizes[1] + (sizes[0] + left) * right)
    return a.with_coefficients(out, terms=terms, output_names=names, noise=noise)


def divide(p: Representation, constant: Representation) -> Representation:
    """Return p / constant, with one rounding per coefficient."""
    divisor = constant.coefficients
    p = multiply(p, constant.with_coefficients(np.ones_like(divisor)))
    noise = _combine_noise([p], lambda level: level / np.abs(divisor[0, 0]))
    result = p.with_coefficients(p.coefficients / divisor, noise=noise)
    return result if p.clip is None else _with_clip(result, p.clip, lambda y: y / divisor[0])


def multiply_coefficients(terms: TermSet, a: Floats, b: Floats, degrees: tuple[int, int]) -> Floats:
    """Multiply dense (pieces, terms, columns) arrays of these degrees; one column is broadcast."""
    if 0 in degrees:
        return (a * b)[:, : terms.count_terms()]
    count, width = len(terms.variables), max(a.shape[2], b.shape[2])
    if terms.multilinear:  # z² = z: multiply the values at the corners, and transform back
        values = np.zeros((2, terms.count_terms(), width))
        for table, factor in zip(values, (a[0], b[0]), strict=True):
            table[: len(factor)] = factor[: len(table)]
            subsets.sum_over_subsets(table, count, terms.order, 1.0)
        product: Floats = values[0] * values[1]
        subsets.sum_over_subsets(product, count, terms.order, -1.0)
        return product[None]

    from polycast.polynomial.products import multiply_series

    left, right = (
        np.broadcast_to(x, (*x.shape[:2], width)).swapaxes(0, 1).reshape(x.shape[1], -1)
        for x in (a, b)
    )
    product = multiply_series(left, right, count, degrees, terms.order)
    return product.reshape(-1, len(a), width).swapaxes(0, 1)


def _multiply_sparse(a: Representation, b: Representation, order: int) -> tuple[TermSet, Floats]:
    """Multiply every pair of non-zero terms of two single polynomials."""
    rows = [np.flatnonzero(p.find_nonzero_terms()) for p in (a, b)]
    width = a.order + b.order + max(a.n_outputs, b.n_outputs)
    check_value_count(len(rows[0]) * len(rows[1]) * width, "The product")
    left, right = (grid.ravel() for grid in np.meshgrid(*rows))
    factors = sort_factors(np.hstack([a.terms.list_factors(left), b.terms.list_factors(right)]))
    if a.terms.multilinear:  # z² = z
        factors[:, 1:][factors[:, 1:] == factors[:, :-1]] = -1
        factors = sort_factors(factors)
    low = (factors >= 0).sum(axis=1) <= order
    terms, indices = SparseTermSet.from_factors(
        factors[low], a.terms.variables, a.terms.multilinear
    )
    products = a.coefficients[0, left[low]] * b.coefficients[0, right[low]]
    out = np.zeros((1, terms.count_terms(), products.shape[1]))
    np.add.at(out[0], indices, products)
    return terms, out


def raise_to_power(p: Representation, exponent: int) -> Representation:
    p.terms.with_order(p.order * exponent, p.n_pieces * p.n_outputs)
    result = replace(build_constant(p, np.ones(p.n_outputs)), output_names=p.output_names)
    for bit in f"{exponent:b}":
        result = multiply(result, result)
        if bit == "1":
            result = multiply(result, p)
    return result


def transform_outputs(p: Representation, matrix: ArrayLike) -> Representation:
    """Return p @ matrix: linear combinations of the outputs."""
    p.reject_stages("A product with a matrix", allowed=["rotation", "union", "blend"])
    weights = as_floats(matrix, "The matrix")
    require_finite(weights, "The matrix")
    if weights.ndim not in (1, 2) or len(weights) != p.n_outputs or not weights.size:
        raise InputError(
            f"The matrix must have {p.n_outputs} entries, one per output, along the side that "
            "meets the polynomial. Transpose or resize it."
        )
    weights = weights.reshape(p.n_outputs, -1)
    out, noise = p.coefficients @ weights, _combine_noise([p], lambda n: n @ np.abs(weights))
    return p.with_coefficients(out, output_names=as_names(None, out.shape[2], "y"), noise=noise)


def stack(parts: Sequence[Representation]) -> Representation:
    """Return one map with the outputs of all the `parts`."""
    parts = align_operands(parts)
    names = [name for p in parts for name in p.output_names]
    terms = parts[0].terms.with_order(max(p.order for p in parts), parts[0].n_pieces * len(names))
    return parts[0].with_coefficients(
        np.concatenate([p.with_terms(terms).coefficients for p in parts], axis=2),
        terms=terms,
        noise=_combine_noise(parts, lambda *levels: np.concatenate(levels)),
        output_names=as_names(names if len(set(names)) == len(names) else None, len(names), "y"),
    )
