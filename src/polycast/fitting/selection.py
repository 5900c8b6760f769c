"""A sparse series whose terms are chosen by cross-validation."""

import math

import numpy as np
from scipy import linalg

from polycast.base import progress
from polycast.base.arrays import Floats, Indices
from polycast.fitting.product_basis import ProductBasis, SparseSeries
from polycast.fitting.relevance import TermPrior, estimate_term_prior
from polycast.fitting.stepwise import fit_stepwise
from polycast.polynomial.sparse_terms import pad_factors

FOLD_COUNT = 5
VALIDATION_ROWS = 800  # further folds are skipped once this many rows are validated
MAX_CANDIDATE_TERMS = 10_000
MAX_DESIGN_VALUES = 15_000_000  # rows × candidate terms
ERROR_TOLERANCE = 1.05  # fewer terms are preferred up to this ratio of cross-validation errors
EXACT_ERROR = 1e-12  # a mean squared residual, over the variance, that float32 rounding can cause


def select_series(basis: ProductBasis, target: Floats) -> SparseSeries:
    """Fit a (rows,) target by stepwise or by ridge regression, whichever validates better.

    The rows must be in random order.
    """
    magnitude = float(np.abs(target).max())
    if np.ptp(target) == 0 or len(basis.degrees) == 0:
        return SparseSeries(np.full((1, 1), -1), target.mean(keepdims=True), np.zeros(1))
    mean, deviation = float(np.mean(target / magnitude)), float(np.std(target / magnitude))
    series = _select_standardized(basis, (target / magnitude - mean) / deviation)
    weights = series.weights * deviation
    weights[0] += mean
    return series._replace(weights=weights * magnitude)


def stack_series(series: list[SparseSeries]) -> tuple[Indices, Floats]:
    """Join one series for each output, as padded terms and (terms, outputs) weights."""
    length = max(part.terms.shape[1] for part in series)
    terms = np.concatenate([pad_factors(part.terms, length) for part in series])
    return terms, linalg.block_diag(*(part.weights[:, None] for part in series))


def _select_standardized(basis: ProductBasis, target: Floats) -> SparseSeries:
    progress.report_progress("Selecting terms", 0.0)
    stepwise = fit_stepwise(basis, target)
    if (training_error := np.mean((basis.evaluate_series(stepwise) - target) ** 2)) < EXACT_ERROR:
        return stepwise  # at least half of the rows are surplus, and confirm it
    fold_of_row = np.arange(len(target)) % FOLD_COUNT
    fold_count = min(FOLD_COUNT, len(target), math.ceil(FOLD_COUNT * VALIDATION_ROWS / len(target)))
    folds = [
        (np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold))
        for fold in range(fold_count)
    ]
    validation_count = sum(len(validation) for _, validation in folds)
    progress.report_progress("Selecting terms", 0.2)
    prior = estimate_term_prior(
        basis, target, min(MAX_CANDIDATE_TERMS, MAX_DESIGN_VALUES // len(target))
    )
    ridge, ridge_error = _fit_pruned_ridge(basis, target, prior, folds)
    # The prior has seen the validation rows, which gains about 2/rows for each input that it uses.
    input_count = len(np.unique(basis.variables[ridge.terms[ridge.terms >= 0]]))
    max_error, error = (ERROR_TOLERANCE + 2 * input_count / len(target)) * ridge_error, 0.0
    for index, (training, validation) in enumerate(folds):
        if max(error, training_error) > max_error:
            break
        progress.report_progress("Selecting terms", 0.5 + index / 10)
        series = fit_stepwise(basis.select_rows(training), target[training])
        residual = basis.select_rows(validation).evaluate_series(series) - target[validation]
        error += float(residual @ residual) / validation_count
    return ridge if max(error, training_error) > max_error else stepwise


def _fit_pruned_ridge(
    basis: ProductBasis, target: Floats, prior: TermPrior, folds: list[tuple[Indices, Indices]]
) -> tuple[SparseSeries, float]:
    """Retain the largest weights of the posterior mean; also return the cross-validation error."""
    deviations = 1 / np.sqrt(np.r_[np.min(prior.penalties[1:], initial=1.0), prior.penalties[1:]])
    design = basis.evaluate_terms(prior.terms)
    design *= deviations[:, None]  # now every weight has the penalty 1
    is_wide = len(design) > len(target)
    gram = design.T @ design if is_wide else design @ design.T

    def fit_rows(training: Indices, validation: Indices) -> tuple[Floats, Indices]:
        """Compute the weights, and the terms in descending order of them after the constant."""
        right_side = np.zeros(len(target))
        if is_wide:
            right_side[training] = _solve_ridge(gram[np.ix_(training, training)], target[training])
            weights = design @ right_side
        else:
            right_side[training], excluded = target[training], design[:, validation]
            weights = _solve_ridge(gram - excluded @ excluded.T, design @ right_side)
        return weights, np.r_[0, 1 + np.argsort(-np.abs(weights * deviations)[1:], kind="stable")]

    errors = np.zeros(len(design))  # by the number of retained terms
    for training, validation in folds:
        weights, ranked = fit_rows(training, validation)
        residuals = np.cumsum(design[:, validation][ranked] * weights[ranked, None], axis=0)
        residuals -= target[validation]
        errors += np.einsum("ij,ij->i", residuals, residuals)
    errors /= sum(len(validation) for _, validation in folds)
    last = int(np.argmax(errors <= ERROR_TOLERANCE * errors[len(errors) // 2 :].mean()))
    weights, ranked = fit_rows(np.arange(len(target)), np.arange(0))
    retained = ranked[: last + 1]
    weights = (weights * deviations)[retained]
    return SparseSeries(prior.terms[retained], weights, prior.penalties[retained]), errors[last]


def _solve_ridge(gram: Floats, right_side: Floats) -> Floats:
    """Solve (gram + I) x = right_side; the shift grows where rounding in `gram` exceeds 1."""
    shift = max(1.0, 1e-14 * float(np.trace(gram)))
    factor = linalg.cho_factor(gram + shift * np.eye(len(gram)), check_finite=False)
    return np.asarray(linalg.cho_solve(factor, right_side, check_finite=False))
