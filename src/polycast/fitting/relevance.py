"""Ridge regression with automatic relevance determination, for targets that are smooth.

The weight of a term has a normal prior whose variance is the product of λ_j over the term's
functions. For the function of degree k in input i, λ = a_i · r_i^(k - 1). Summed over every term,
this is a product kernel, so the marginal likelihood of a, r and the noise is maximised without
listing any term. The terms of largest prior variance are then fitted explicitly.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from polycast.base.arrays import Floats, Indices
from polycast.fitting.product_basis import ProductBasis
from polycast.fitting.relevance_kernels import add_gradient, fill_covariance

MAX_ROWS = 1000  # of those that estimate the prior: each step inverts a (rows, rows) matrix
MAX_KERNEL_OPERATIONS = 2e8  # rows² × functions
MAX_ITERATIONS = 40
MIN_NOISE = 1e-11  # relative to the prior variance at a point; it bounds the condition number
LOG_RELEVANCE_DEVIATION = 4.0  # of the normal hyperprior on log a_i about their mean
LOG_DECAY_DEVIATION = 1.5  # the same for log r_i


class TermPrior(NamedTuple):
    """Terms in descending order of prior variance, and the noise variance over each of those."""

    terms: Indices
    penalties: Floats


def estimate_term_prior(basis: ProductBasis, target: Floats, max_terms: int) -> TermPrior:
    """Estimate the prior from the first rows of a target of mean 0 and variance 1."""
    row_count = min(len(target), MAX_ROWS, int((MAX_KERNEL_OPERATIONS / len(basis.values)) ** 0.5))
    likelihood = _MarginalLikelihood(basis.select_rows(np.arange(row_count)), target[:row_count])
    count = len(likelihood.starts) - 1
    initial = np.r_[0.0, -4.0, np.full(count, -np.log(count + 2)), np.full(count, -2.0)]
    bounds = [(-10, 15), (np.log(MIN_NOISE), 5), *[(-30, -1e-3)] * (2 * count)]
    parameters = optimize.minimize(
        likelihood.compute_loss, initial, jac=True, method="L-BFGS-B", bounds=bounds,
        options={"maxiter": MAX_ITERATIONS, "ftol": 1e-5},
    ).x  # fmt: skip
    variances = likelihood.compute_variances(parameters)
    terms, term_variances = _list_likely_terms(variances, likelihood.starts, max_terms)
    total = likelihood.compute_total_variance(variances)
    noise = np.exp(parameters[1]) * total + max(total - term_variances.sum(), 0)  # unlisted terms
    useful = term_variances > 1e-3 * noise / len(target)  # the data cannot move the other weights
    useful[0] = True
    return TermPrior(terms[useful], np.r_[0.0, noise / term_variances[useful][1:]])


class _MarginalLikelihood:
    """The covariance is s · (K / E[K] + noise · I); the parameters are log(s, noise, a, r)."""

    def __init__(self, basis: ProductBasis, target: Floats) -> None:
        self.basis, self.target = basis, target
        self.starts = np.append(np.flatnonzero(basis.degrees == 1), len(basis.degrees))
        self.inputs = np.cumsum(basis.degrees == 1) - 1

    def compute_variances(self, parameters: Floats) -> Floats:
        log_relevances, log_decays = parameters[2:].reshape(2, -1)[:, self.inputs]
        return np.asarray(np.exp(log_relevances + log_decays * (self.basis.degrees - 1)))

    def compute_total_variance(self, variances: Floats) -> float:
        return float(np.exp(min(np.log1p(np.bincount(self.inputs, variances)).sum(), 600)))

    def compute_loss(self, parameters: Floats) -> tuple[float, Floats]:
        """Compute the negative log posterior, and its gradient."""
        values, target, row_count = self.basis.values, self.target, len(self.target)
        (scale, noise), variances = np.exp(parameters[:2]), self.compute_variances(parameters)
        signal = np.zeros((row_count, row_count))
        fill_covariance(signal, values, variances, self.starts)
        signal /= self.compute_total_variance(variances)
        covariance = signal + noise * np.eye(row_count)
        factor, failed = linalg.lapack.dpotrf(covariance.T, overwrite_a=1)
        if failed or not np.isfinite(np.diag(factor)).all():
            return 1e10, np.zeros(len(parameters))
        solution = linalg.lapack.dpotrs(factor, target)[0]
        misfit = target @ solution / scale
        loss = (misfit + row_count * parameters[0]) / 2 + np.log(np.diag(factor)).sum()
        # ∂loss/∂C is (C⁻¹ - C⁻¹y yᵀC⁻¹ / s) / 2; an entry below the diagonal counts twice.
        weighted = linalg.lapack.dpotri(factor, overwrite_c=1)[0].T
        weighted -= np.outer(solution, solution / scale)
        weighted[np.diag_indices(row_count)] /= 2
        noise_slope = noise * np.trace(weighted)
        weighted *= signal
        slopes = (
            -weighted.sum() * variances / (1 + np.bincount(self.inputs, variances))[self.inputs]
        )
        add_gradient(slopes, weighted, values, variances, self.starts)
        logs = parameters[2:].reshape(2, -1)
        deviations = np.array([[LOG_RELEVANCE_DEVIATION], [LOG_DECAY_DEVIATION]])
        scores = (logs - logs.mean(axis=1, keepdims=True)) / deviations
        gradient = scores / deviations
        gradient[0] += np.bincount(self.inputs, slopes)
        gradient[1] += np.bincount(self.inputs, slopes * (self.basis.degrees - 1))
        loss += (scores**2).sum() / 2
        return loss, np.r_[(row_count - misfit) / 2, noise_slope, gradient.ravel()]


def _list_likely_terms(variances: Floats, starts: Indices, count: int) -> tuple[Indices, Floats]:
    """List the `count` terms of largest prior variance, and those variances, in descending order.

    Every λ is below 1, so a term that is dropped has no extension that would be retained.
    """
    terms, products = np.full((1, 1), -1), np.ones(1)
    for start, stop in zip(starts[-2::-1], starts[:0:-1], strict=True):
        extended = np.outer(np.r_[1.0, variances[start:stop]], products).ravel()
        ranked = np.argsort(-extended, kind="stable")[:count]
        choices, parents = np.divmod(ranked, len(products))
        terms, products = terms[parents], extended[ranked]
        if (terms[choices > 0, -1] >= 0).any():
            terms = np.pad(terms, ((0, 0), (0, 1)), constant_values=-1)
        longer = np.flatnonzero(choices)
        terms[longer] = np.column_stack([start + choices[longer] - 1, terms[longer, :-1]])
    return terms, products
