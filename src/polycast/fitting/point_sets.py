"""One polynomial for a model on sample points, which may lie on a thin set. Nothing is proved."""

from dataclasses import replace

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError, TooLargeError
from polycast.enclosure.term_table import MAX_ORDER
from polycast.fitting.errors import measure_errors
from polycast.fitting.regression import Samples, fit_dense, split_rows
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.model import Model
from polycast.importers import check_source
from polycast.polynomial.box import Box
from polycast.polynomial.domain import widen_data_box
from polycast.polynomial.evaluation import evaluate_representation
from polycast.polynomial.representation import Representation
from polycast.polynomial.terms import count_terms
from polycast.polynomial.tree import Tree
from polycast.regions.approximation.fitting import MAX_TERMS
from polycast.regions.budget import BudgetError, Deadline
from polycast.regions.problem import resolve_box

MIN_POINTS = 10
HOLDOUT_FRACTION = 0.2
MIN_DAMPING = 1e-12  # just above the rank threshold of `solve_least_squares`


def approximate_on_points(
    model: Model, points: Floats, order: int | None, tolerance: Floats | None, deadline: Deadline
) -> Representation:
    """Fit at `order`, or at the lowest order up to it whose observed error is within `tolerance`.

    The error is the largest at any of the (n, inputs) `points`, including those held out.
    """
    points, values = _evaluate_distinct_points(model, points)
    rng = np.random.default_rng(0)
    check_source(model, None, None, rng.choice(points, MIN_POINTS, replace=False))
    rows, _ = split_rows(len(points), int(HOLDOUT_FRACTION * len(points)), rng)
    samples = Samples(points[rows].T.copy(), values[rows], model.input_names, model.output_names)
    box = Box(*widen_data_box(resolve_box(model, Box(points.min(axis=0), points.max(axis=0)))))
    max_order = _choose_max_order(int(np.count_nonzero(samples.radii)), order)
    best, min_excess = None, np.inf
    for trial_order in range(max_order if tolerance is None else 0, max_order + 1):
        p = _fit_with_damping(samples, trial_order, rng)
        errors = np.abs(evaluate_representation(p, points) - values).max(axis=0)
        p = replace(
            p, box=box, tree=Tree.single_piece(), observed_error=errors, is_sampled=True,
            data_box=None,
        )  # fmt: skip
        if tolerance is None or (errors <= tolerance).all():
            return p
        if (excess := (errors / tolerance).max()) < min_excess:
            best, min_excess = p, excess
        if deadline.is_expired():
            break
    if trial_order < max_order:
        remedy = "Raise time_limit (--time-limit) or tol"
    else:
        remedy = f"Raise tol{'' if order is None else ' or order'}, give more points, or give a box"
    raise BudgetError(
        f"tol is not met on the sample points: up to order {trial_order}, the observed error is "
        f"at least {min_excess:.3g} times tol. {remedy}.",
        best,
    )


def _evaluate_distinct_points(model: Model, points: Floats) -> tuple[Floats, Floats]:
    """Drop repeated rows, so that no held-out point is also a training point."""
    points = np.unique(points, axis=0)
    if len(points) < MIN_POINTS:
        raise InputError(
            f"Got {len(points)} distinct sample points; at least {MIN_POINTS} are needed to hold "
            "some out. For a box, give pc.Box(lower, upper) (--lower and --upper)."
        )
    values = evaluate_graph(model.graph, points)
    if not (is_finite := np.isfinite(values).all(axis=1)).all():
        raise InputError(
            f"The model is not finite at the sample point {points[is_finite.argmin()].tolist()}. "
            "Remove that point."
        )
    return points, values


def _choose_max_order(n_variables: int, order: int | None) -> int:
    limit = max(k for k in range(MAX_ORDER + 1) if count_terms(n_variables, k) <= MAX_TERMS)
    if order is not None and order > limit:
        raise TooLargeError(
            f"Order {order:,} in {n_variables:,} varying inputs is past the limits of order "
            f"{MAX_ORDER} and {MAX_TERMS:,} terms. Give an order of at most {limit}."
        )
    return limit if order is None else order


def _fit_with_damping(samples: Samples, order: int, rng: np.random.Generator) -> Representation:
    """Solve least squares with the ridge rows · damping², which makes the solution unique.

    On a thin set some polynomials nearly vanish, and a fit can take huge multiples of them that
    spoil it just off the set. A damping just below the relative residual of a first fit prevents
    that, and adds at most damping / 2 times the norm of the coefficients to the rms residual.
    """

    def fit_outputs(subset: Samples, damping: float) -> Representation:
        return fit_dense(subset, order, len(subset.targets) * damping**2, 0.0, rng)[0][0]

    p, targets = fit_outputs(samples, MIN_DAMPING), samples.targets
    residuals = measure_errors(evaluate_representation(p, samples.columns.T.copy()), targets).rms
    ranges = np.ptp(targets, axis=0)
    ratios = np.maximum(residuals / np.where(ranges > 0, ranges, np.inf), MIN_DAMPING)
    dampings, coefficients = 10.0 ** np.floor(np.log10(ratios)), p.coefficients.copy()
    for damping in np.unique(dampings[dampings > 2 * MIN_DAMPING]):
        outputs = np.flatnonzero(dampings == damping)
        names = tuple(samples.output_names[j] for j in outputs)
        subset = replace(samples, targets=targets[:, outputs], output_names=names)
        coefficients[..., outputs] = fit_outputs(subset, damping).coefficients
    return p.with_coefficients(coefficients)
