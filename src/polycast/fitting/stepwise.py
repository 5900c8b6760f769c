"""Stepwise regression: a few terms out of very many, for targets that are nearly sparse.

Each step adds the candidates that correlate most with the residual, and drops the terms that are
no longer significant. A candidate is a parent times one more function, so all the correlations
are one matrix product. The extended Bayesian information criterion chooses among the steps.
"""

import math
from collections.abc import Iterable
from itertools import combinations

import numpy as np
from scipy import linalg

from polycast.base.arrays import Floats, Indices
from polycast.fitting.product_basis import ProductBasis, SparseSeries

MAX_TERMS = 400
MAX_STEPS = 60
MAX_STEPS_WITHOUT_GAIN = 6
MAX_SCAN_OPERATIONS = 1e9  # rows × parents × functions, for the parents that are always scanned
MIN_SQUARED_T_STATISTIC = 8.0
EXACT_RESIDUAL = 1e-13  # relative to the target's norm; a smaller residual is rounding

type Term = tuple[int, ...]


def fit_stepwise(basis: ProductBasis, target: Floats) -> SparseSeries:
    """Select terms for a (rows,) target, and fit them by least squares."""
    row_count = len(target)
    max_terms = min(MAX_TERMS, row_count // 2)
    min_squares = max(EXACT_RESIDUAL**2 * float(target @ target), np.finfo(float).tiny)
    fixed_parents = _list_fixed_parents(basis)
    fixed_values = basis.evaluate_terms(_pad_terms(fixed_parents))
    terms: list[Term] = [()]
    best_score, best_step = math.inf, 0
    for step in range(MAX_STEPS):
        terms, weights, residual = _fit_significant_terms(basis, terms, target, min_squares)
        squares = max(float(residual @ residual), min_squares)
        score = row_count * math.log(squares) + _compute_term_cost(basis, terms)
        if step == 0 or score < best_score:
            best_score, best_step = score, step
            best = SparseSeries(_pad_terms(terms), weights, np.zeros(len(terms)))
        count = min(max(3, len(terms) // 2), max_terms - len(terms))
        if squares == min_squares or count <= 0 or step - best_step >= MAX_STEPS_WITHOUT_GAIN:
            break
        # The neighbours of the selected terms are few, so a smaller correlation is evidence there.
        parents = sorted(
            {part for t in terms for part in (t, *combinations(t, max(len(t) - 1, 0)))}
        )
        parent_values = basis.evaluate_terms(_pad_terms(parents))
        terms = terms + _find_candidates(basis, parents, parent_values, residual, terms, count)
        count = min(count, max_terms - len(terms))
        terms += _find_candidates(basis, fixed_parents, fixed_values, residual, terms, count)
    return best


def _pad_terms(terms: list[Term]) -> Indices:
    length = max(1, *map(len, terms))
    return np.array([term + (-1,) * (length - len(term)) for term in terms], np.int64)


def _list_fixed_parents(basis: ProductBasis) -> list[Term]:
    """List the parents that find terms with no lower-order part, such as x0·x1·x2 alone."""
    linear = np.flatnonzero(basis.degrees == 1).tolist()
    parents: list[Term] = [()]
    for length in (1, 2):
        if math.comb(len(linear), length) * basis.values.size <= MAX_SCAN_OPERATIONS:
            parents += combinations(linear, length)
    return parents


def _find_candidates(
    basis: ProductBasis,
    parents: list[Term],
    parent_values: Floats,
    residual: Floats,
    selected: Iterable[Term],
    count: int,
) -> list[Term]:
    """Find the `count` new terms (a parent times a function) closest to the residual."""
    functions = basis.values[:-1]
    scores = np.abs(parent_values @ (functions * residual).T)
    scores /= np.sqrt(np.einsum("ij,ij->i", parent_values, parent_values) + 1e-300)[:, None]
    scores /= np.sqrt(np.einsum("ij,ij->i", functions, functions) + 1e-300)
    for variables in np.append(basis.variables, -1)[_pad_terms(parents)].T:
        scores[variables[:, None] == basis.variables] = 0
    visited, candidates = set(selected), list[Term]()
    ranked = np.argpartition(-scores.ravel(), min(8 * count, scores.size - 1))[: 8 * count + 1]
    for index in ranked[np.argsort(-scores.ravel()[ranked], kind="stable")].tolist():
        parent, function = divmod(index, len(functions))
        term = tuple(sorted((*parents[parent], function)))
        if len(candidates) < count and scores[parent, function] > 0 and term not in visited:
            visited.add(term)
            candidates.append(term)
    return candidates


def _fit_significant_terms(
    basis: ProductBasis, terms: list[Term], target: Floats, min_squares: float
) -> tuple[list[Term], Floats, Floats]:
    """Eliminate the least significant term until none is left to drop, and fit the others.

    Returns the retained terms, their weights and the residual. The constant is always retained.
    """
    design = basis.evaluate_terms(_pad_terms(terms)).T
    (triangle,) = linalg.qr(np.column_stack([design, target]), mode="r", check_finite=False)
    pivots = np.abs(np.diag(triangle)[: len(terms)])
    if not (independent := pivots > 1e-7 * np.linalg.norm(design, axis=0)).all():
        terms = [term for term, keep in zip(terms, independent, strict=True) if keep]
        return _fit_significant_terms(basis, terms, target, min_squares)
    count = len(terms)
    inverse = linalg.solve_triangular(triangle[:count, :count], np.eye(count))
    weights, covariance = inverse @ triangle[:count, count], inverse @ inverse.T
    squares = float(np.sum(triangle[count:, count] ** 2))
    threshold = MIN_SQUARED_T_STATISTIC * max(squares / max(len(target) - count, 1), min_squares)
    retained = np.ones(count, np.bool_)
    while len(removable := np.flatnonzero(retained)[1:]):
        losses = weights[removable] ** 2 / np.diag(covariance)[removable]
        if losses.min() >= threshold:
            break
        index = removable[losses.argmin()]
        direction = covariance[index] / covariance[index, index]
        weights -= weights[index] * direction
        covariance -= np.outer(direction, covariance[index])
        retained[index] = False
    indices = np.flatnonzero(retained)
    weights = linalg.lstsq(
        triangle[:count, indices], triangle[:count, count], lapack_driver="gelsy"
    )[0]
    return [terms[i] for i in indices], weights, target - design[:, indices] @ weights


def _compute_term_cost(basis: ProductBasis, terms: list[Term]) -> float:
    """Compute the penalty: per term, log(rows) and the cost of choosing its functions."""
    choices = len(terms) + sum(map(len, terms))
    return len(terms) * math.log(basis.row_count) + choices * math.log(len(basis.values))
