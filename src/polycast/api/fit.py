"""Polynomials fitted to data."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.polynomial import Polynomial
from polycast.base.arrays import (
    Floats,
    as_count,
    as_floats,
    as_generator,
    as_names,
    as_number,
    require_finite,
)
from polycast.base.errors import InputError
from polycast.base.names import get_labels
from polycast.fitting.errors import Errors, measure_errors
from polycast.fitting.regression import Samples, fit_dense
from polycast.polynomial.evaluation import evaluate_representation


class Fit(Polynomial):
    """A `Polynomial` fitted to data, which refuses points far outside their `box`.

    Attributes
    ----------
    training : Errors
        The error on all the rows: `rows`, and per output `rms`, `worst` and `r2`.
    held_out : Errors or None
        The error on the held-out rows, of a fit to the other rows.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.fit([0, 1, 2, 3, 4], [1, 3, 5, 7, 9], order=1).training.r2.round(6)
    array([1.])
    """

    held_out: Errors | None
    training: Errors


def fit(
    X: ArrayLike,
    Y: ArrayLike,
    order: int | Literal["auto"],
    *,
    ridge: float = 0.0,
    holdout: float = 0.2,
    seed: int = 0,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Fit:
    """Fit a polynomial to data. Its error is observed, not proved.

    Each column is scaled to [-1, 1], so units and offsets do not change the fit. A column with two
    values enters each term at most once.

    Parameters
    ----------
    X : array_like of shape (rows, inputs)
    Y : array_like of shape (rows, outputs) or (rows,)
    order : int or "auto"
        An integer fits every term up to that degree by least squares. "auto" gives a sparse
        polynomial whose terms, and so whose order, are chosen by cross-validation.
    ridge : float
        The penalty on the squares of the Chebyshev coefficients, apart from the constant.
    holdout : float
        The fraction of the rows on which the error is measured first. The result is then fitted
        to all rows.
    seed : int
        Chooses those rows.
    input_names, output_names : sequence of str, optional
        By default, the columns of data frames.

    Returns
    -------
    Fit

    Raises
    ------
    InputError
        If a value is not finite, or the data do not determine every coefficient.
    TooLargeError
        Past order 40, or 5,000 terms.

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> X = np.random.default_rng(0).uniform(-1, 1, (60, 5))
    >>> p = pc.fit(X, X[:, 0] * X[:, 3] ** 2 + 1, order="auto")
    >>> p.order, p([0.5, 0, 0, 0.5, 0]).round(6)
    (3, array([1.125]))
    """
    x, y = _as_matrices(X, Y)
    samples = Samples(
        np.ascontiguousarray(x.T),
        y,
        as_names(_get_names(X) if input_names is None else input_names, x.shape[1], "x"),
        as_names(_get_names(Y) if output_names is None else output_names, y.shape[1], "y"),
    )
    ridge, holdout = _as_bounded(ridge, "ridge", math.inf), _as_bounded(holdout, "holdout", 1.0)
    rng = as_generator(as_count(seed, "seed"))
    if isinstance(order, str) and order == "auto":
        from polycast.fitting.sparse import fit_sparse  # SciPy's optimisers are slow to import

        if ridge:
            raise InputError(f'order="auto" chooses its own penalties. Leave out ridge={ridge}.')
        fits, groups = fit_sparse(samples, holdout, rng)
    else:
        fits, groups = fit_dense(
            samples, as_count(order, 'order, unless "auto",'), ridge, holdout, rng
        )
    training, held_out = measure_errors(evaluate_representation(fits[-1], x), y), None
    if len(groups) > 1:
        held_out = measure_errors(evaluate_representation(fits[0], x[groups[1]]), y[groups[1]])
    return Fit.from_representation(fits[-1], training=training, held_out=held_out)


def _as_matrices(X: ArrayLike, Y: ArrayLike) -> tuple[Floats, Floats]:
    x, y = as_floats(X, "X"), as_floats(Y, "Y")
    if 0 in (x.ndim, y.ndim, x.size, y.size) or len(x) != len(y):
        raise InputError(
            f"X has shape {x.shape} and Y has shape {y.shape}. Give one row of each per sample."
        )
    x, y = x.reshape(len(x), -1), y.reshape(len(y), -1)
    require_finite(x, "X")
    require_finite(y, "Y")
    return x, y


def _get_names(table: object) -> Sequence[str] | None:
    """Get a frame's columns, or the name of a series, whose index labels rows and not columns."""
    if getattr(table, "ndim", 2) == 2:
        return get_labels(table)
    return [name] if isinstance(name := getattr(table, "name", None), str) else None


def _as_bounded(value: float, parameter: str, limit: float) -> float:
    if not 0 <= (number := as_number(value, parameter)) < limit:
        raise InputError(f"{parameter} must be at least 0 and below {limit}; got {number}.")
    return number
