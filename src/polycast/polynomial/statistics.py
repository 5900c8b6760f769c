"""Moments and Sobol indices in closed form.

In a basis of products of orthonormal polynomials, the mean is the constant coefficient, and each
other coefficient's square is variance owed to exactly the inputs of its term.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices, as_indices
from polycast.base.errors import InputError, SingularityError
from polycast.polynomial import magnitudes
from polycast.polynomial.box import get_box_bounds
from polycast.polynomial.calculus import change_basis
from polycast.polynomial.distributions import (
    Bernoulli,
    Distribution,
    InputDistribution,
    Uniform,
    as_distributions,
    expand_powers,
)
from polycast.polynomial.piece_moments import PieceMoments
from polycast.polynomial.representation import Representation
from polycast.polynomial.terms import check_term_count

NOISE_BOUND = 1e-12  # where the noise is unknown, a proved error this small is taken for it


class Statistics:
    """A polynomial's outputs under independent inputs, as `statistics` returns them.

    A Sobol index is a fraction of an output's variance.

    Attributes
    ----------
    mean, variance, std : ndarray of shape (outputs,)
    defined : ndarray of bool, of shape (outputs,)
        False where an output is constant up to rounding. Its indices are then NaN.

    Examples
    --------
    >>> import polycast as pc
    >>> x, y = pc.variables(["x", "y"])
    >>> s = (x * y).statistics(pc.Uniform(-1, 1))
    >>> s.interaction(["x", "y"])
    array([1.])
    """

    def __init__(self, p: Representation, inputs: InputDistribution | None = None) -> None:
        p.reject_stages(
            "A closed form of the statistics", allowed=[] if inputs is None else ["union"]
        )
        if inputs is None:
            inputs = Bernoulli() if p.terms.multilinear else p.box or p.data_box
        self.input_names, self.output_names = p.input_names, p.output_names
        self.inputs = as_distributions(inputs, p.input_names)
        if p.tree is not None:
            _require_uniform_inside(p, self.inputs)
        p = replace(p.add_divisors(), cells=None)
        with np.errstate(over="ignore", invalid="ignore"):
            self._moments = (_Moments if p.n_pieces == 1 else PieceMoments)(p, self.inputs)
            self.mean, self._spread = self._moments.mean, self._moments.spread
            self.variance: Floats = np.square(self._spread).sum(axis=0)
        if not np.isfinite([self.mean, self.variance]).all():
            raise SingularityError("The variance overflows float64. Rescale the outputs.")
        self.std = np.sqrt(self.variance)
        noise = magnitudes.estimate_rounding_noise(self.mean)
        if p.noise is not None:
            noise += p.noise
        elif p.error_bound is not None:
            noise += np.where(p.error_bound < NOISE_BOUND, p.error_bound, 0)
        self.defined: NDArray[np.bool_] = self.std > noise

    @cached_property
    def covariance(self) -> Floats:
        """(outputs, outputs)."""
        check_term_count(len(self.mean), 1, len(self.mean))
        return self._spread.T @ self._spread

    @cached_property
    def first_order(self) -> Floats:
        """(inputs, outputs): the fraction that each input explains alone."""
        return self._normalize_variances(self._moments.compute_first_order())

    @cached_property
    def total(self) -> Floats:
        """(inputs, outputs): the fraction in which each input has any part."""
        return self._normalize_variances(self._moments.compute_total())

    @cached_property
    def second_order(self) -> Floats:
        """(inputs, inputs, outputs): what each pair explains beyond its two first-order indices."""
        check_term_count(len(self.inputs), 1, len(self.inputs) * len(self.mean))
        return self._normalize_variances(self._moments.compute_second_order())

    def interaction(self, inputs: Sequence[int | str]) -> Floats:
        """(outputs,): the fraction owed to exactly these inputs together, by name or number."""
        if not (subset := as_indices(inputs, self.input_names, "The interaction")):
            raise InputError("An interaction needs at least one input.")
        return self._normalize_variances(self._moments.compute_interaction(subset))

    def _normalize_variances(self, variances: Floats) -> Floats:
        return np.clip(variances / np.where(self.defined, self.variance, np.nan), 0, 1)

    def __repr__(self) -> str:
        lines = []
        for j, name in enumerate(self.output_names):
            lines.append(f"{name!r}: mean {self.mean[j]:.6g}, standard deviation {self.std[j]:.6g}")
            if not self.defined[j]:
                lines.append("  Sobol indices are undefined: this output is constant.")
                continue
            for i in np.argsort(-self.total[:, j])[:10]:
                indices = f"first order {self.first_order[i, j]:.4f}, total {self.total[i, j]:.4f}"
                lines.append(f"  {self.input_names[i]!r}: {indices}")
        return "\n".join(lines)


def _require_uniform_inside(p: Representation, inputs: list[Distribution]) -> None:
    assert p.region is not None
    if all(isinstance(distribution, Uniform) for distribution in inputs):
        (lower, upper), (lowers, uppers) = np.array(inputs).T, get_box_bounds(p.region)
        if ((lowers <= lower) & (upper <= uppers)).all(axis=1).any():
            return
    raise InputError(
        "This polynomial holds only in its box, so the inputs must be uniform inside "
        "it. Give such a Box; or, to extrapolate, use the polynomial of its `pieces`."
    )


class _Moments:
    """Of one polynomial. The covariance is spreadᵀ · spread; the methods give variances."""

    def __init__(self, p: Representation, inputs: list[Distribution]) -> None:
        power = 1 if p.terms.multilinear else p.order
        orthonormal = change_basis(
            p.terms,
            p.coefficients,
            p.terms.variables,
            lambda i: expand_powers(inputs[i], p.centers[:, i], power),
        )[0]
        self.mean, self.spread = orthonormal[0], orthonormal[1:]
        self.energy, self.links, self.n_inputs = orthonormal**2, p.terms.get_links(), p.n_inputs
        self.supports = np.bincount(self.links.term, minlength=len(orthonormal))

    def _sum_energy(self, groups: Indices, terms: Indices, count: int) -> Floats:
        return np.stack([np.bincount(groups, e[terms], count) for e in self.energy.T], axis=1)

    def compute_total(self) -> Floats:
        return self._sum_energy(self.links.input, self.links.term, self.n_inputs)

    def compute_first_order(self) -> Floats:
        alone = self.supports[self.links.term] == 1
        return self._sum_energy(self.links.input[alone], self.links.term[alone], self.n_inputs)

    def compute_second_order(self) -> Floats:
        rows, m = np.flatnonzero(self.supports[self.links.term] == 2), self.n_inputs
        rows = rows[np.argsort(self.links.term[rows], kind="stable")]
        first, second = self.links.input[rows].reshape(-1, 2).T
        pairs = self._sum_energy(first * m + second, self.links.term[rows[::2]], m * m)
        return pairs.reshape(m, m, -1) + pairs.reshape(m, m, -1).swapaxes(0, 1)

    def compute_interaction(self, subset: tuple[int, ...]) -> Floats:
        terms = np.concatenate([self.links.select_inputs(i).term for i in subset])
        members = np.bincount(terms, minlength=len(self.energy))
        is_exact = (members == len(subset)) & (self.supports == members)
        return np.asarray(self.energy[is_exact].sum(axis=0))
