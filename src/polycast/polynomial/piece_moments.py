"""Moments of a piecewise polynomial under uniform inputs, in closed form.

Every Sobol index is a signed sum of V(S) = Var E[y | x_S]. That conditional mean is Σ_k g_k(x_S):
each piece's polynomial, averaged over the other inputs and weighted by its fraction of them. So
V(S) = Σ_(k, l) E[g_k · g_l], over the pairs of pieces whose projections on the inputs S overlap.
"""

from collections.abc import Iterable, Iterator
from itertools import combinations

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import TooLargeError
from polycast.polynomial.calculus import change_basis
from polycast.polynomial.distributions import Distribution, Uniform, expand_powers
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import DenseTermSet, TermSet

BLOCK_VALUES = 2**20
MAX_INTERACTION = 12  # inputs; each of their subsets is integrated


class PieceMoments:
    """The covariance is spreadᵀ · spread; the methods give variances."""

    def __init__(self, p: Representation, inputs: list[Distribution]) -> None:
        assert p.box is not None and p.tree is not None
        (low, high), (lower, upper) = np.array(inputs).T, p.get_piece_bounds()
        self.p, self.tree, self.width = p, p.tree, high - low
        self.varying = [i for i in p.terms.variables if self.width[i] > 0]
        self.lower, self.upper = np.clip(lower, low, high), np.clip(upper, low, high)
        self.fractions = self._compute_fractions(self.lower, self.upper)
        owns_value = (lower <= low) & ((low < upper) | (upper == p.box.upper))
        self.fractions[:, self.width == 0] = owns_value[:, self.width == 0]

        weights, variables = self.fractions.prod(axis=1), p.terms.variables
        legendre = _to_legendre(
            p.terms, p.coefficients, variables, p.centers, self.lower, self.upper
        )
        self.mean = weights @ legendre[:, 0] / weights.sum()
        legendre[:, 0] -= self.mean
        self.spread = (legendre * np.sqrt(weights)[:, None, None]).reshape(-1, p.n_outputs)
        self._closed = {
            (): np.zeros(p.n_outputs),
            tuple(self.varying): np.square(self.spread).sum(axis=0),
        }

    def _compute_fractions(self, lower: Floats, upper: Floats) -> Floats:
        return (upper - lower) / np.where(self.width > 0, self.width, 1)

    def compute_first_order(self) -> Floats:
        return np.array([self.compute_closed_variance([i]) for i in range(self.p.n_inputs)])

    def compute_total(self) -> Floats:
        others = [
            self.compute_closed_variance(set(self.varying) - {i}) for i in range(self.p.n_inputs)
        ]
        return self.compute_closed_variance(self.varying) - np.array(others)

    def compute_second_order(self) -> Floats:
        pairs = np.zeros((self.p.n_inputs, self.p.n_inputs, self.p.n_outputs))
        for a, b in combinations(self.varying, 2):
            pairs[a, b] = pairs[b, a] = self.compute_interaction((a, b))
        return pairs

    def compute_interaction(self, subset: tuple[int, ...]) -> Floats:
        if len(subset) > MAX_INTERACTION:
            raise TooLargeError(f"Give at most {MAX_INTERACTION} inputs for an interaction.")
        parts = (part for k in range(len(subset) + 1) for part in combinations(subset, k))
        return np.sum(
            [(-1) ** (len(subset) - len(s)) * self.compute_closed_variance(s) for s in parts],
            axis=0,
        )

    def compute_closed_variance(self, subset: Iterable[int]) -> Floats:
        """V(S)."""
        key = tuple(sorted(set(subset) & set(self.varying)))
        if key not in self._closed:
            self._closed[key] = self._compute_conditional_variance(list(key))
        return self._closed[key]

    def _compute_conditional_variance(self, retained: list[int]) -> Floats:
        p, terms = self.p, DenseTermSet(tuple(retained), self.p.order)
        others = [i for i in range(p.n_inputs) if i not in retained]
        parts = _to_legendre(p.terms, p.coefficients, others, p.centers, self.lower, self.upper)
        parts = parts[:, terms.find_indices_in(p.terms)]
        parts[:, 0] -= self.mean
        parts *= self.fractions[:, others].prod(axis=1)[:, None, None]
        # Pieces with the same projection add up, and the first of them stands for all.
        projections = np.hstack([side[:, retained] for side in (p.centers, self.lower, self.upper)])
        _, firsts, group = np.unique(projections, axis=0, return_index=True, return_inverse=True)
        summed = np.zeros_like(parts)
        np.add.at(summed, firsts[group.ravel()], parts)

        variance, step = np.zeros(p.n_outputs), max(1, BLOCK_VALUES // summed[0].size)
        for pairs in self._find_overlaps(firsts, retained):
            for start in range(0, pairs.shape[1], step):
                a, b = both = pairs[:, start : start + step]
                lower, upper = self.lower[both].max(axis=0), self.upper[both].min(axis=0)
                left, right = (
                    _to_legendre(terms, summed[k], retained, p.centers[k], lower, upper)
                    for k in both
                )
                weights = self._compute_fractions(lower, upper)[:, retained].clip(0).prod(
                    axis=1
                ) * (2 - (a == b))
                variance += weights @ (left * right).sum(axis=1)
        return variance

    def _find_overlaps(self, pieces: Indices, retained: list[int]) -> Iterator[Indices]:
        """Blocks of (2, k) pairs a <= b of `pieces` whose projections overlap."""
        axes, thresholds, children = self.tree
        is_listed = np.isin(np.arange(self.p.n_pieces), pieces)
        averaged = ~np.isin(axes, retained)
        step = max(1, 16 * BLOCK_VALUES // self.p.n_pieces)
        for start in range(0, len(pieces), step):
            a, matches = pieces[start : start + step], []
            node = np.full(len(a), 0 if len(axes) else -1)
            while len(a):
                leaf, b = node < 0, np.maximum(-1 - node, 0)
                matches.append(np.stack([a, b])[:, leaf & is_listed[b] & (a <= b)])
                a, cut = a[~leaf], node[~leaf]
                below = averaged[cut] | (self.lower[a, axes[cut]] < thresholds[cut])
                above = averaged[cut] | (self.upper[a, axes[cut]] > thresholds[cut])
                a = np.r_[a[below], a[above]]
                node = np.r_[children[cut[below], 0], children[cut[above], 1]]
            yield np.hstack(matches)


def _to_legendre(
    terms: TermSet,
    coefficients: Floats,
    inputs: Iterable[int],
    centers: Floats,
    lower: Floats,
    upper: Floats,
) -> Floats:
    """With `inputs` in the orthonormal polynomials of each row's own interval."""

    def matrices(i: int) -> Floats:
        return expand_powers(Uniform(lower[:, i], upper[:, i]), centers[:, i], terms.order)

    return change_basis(terms, coefficients, inputs, matrices)
