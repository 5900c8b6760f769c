"""The forms that are polynomials at every real point: linear, full, factorized and multi-view."""

import math
import operator
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, Indices, as_count, as_floats
from polycast.base.errors import InputError
from polycast.machines.form import BATCH_VALUES, Form, as_parameter, evaluate_monomials
from polycast.polynomial import subsets
from polycast.polynomial.sparse_terms import pad_factors


class LinearModel(Form):
    """The linear model bias + x·weights. ψ is the identity.

    Parameters
    ----------
    weights : array_like of shape (inputs, outputs) or (inputs,)
    bias : float or array_like of shape (outputs,)

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.LinearModel([1.0, 2.0], 3.0)([1, 1])
    array([6.])
    """

    name = "linear"
    fields: ClassVar[tuple[str, ...]] = ("weights", "bias")

    def __init__(self, weights: ArrayLike, bias: ArrayLike = 0.0) -> None:
        self.weights = as_parameter(weights, "The weights", (None, None))
        self.bias = as_parameter(bias, "The bias", self.weights.shape[1:])
        self.center = np.zeros(len(self.weights))
        self.named(None)

    @property
    def n_parameters(self) -> int:
        return self.weights.size + self.bias.size

    @property
    def dimension(self) -> int:
        return subsets.count_subsets(self.n_inputs, self.interaction_order)

    @property
    def interaction_order(self) -> int:
        return 1

    @property
    def _width(self) -> int:
        return self.n_outputs

    def scores(self, offsets: Any) -> Any:
        return offsets @ self.weights + self.bias

    def _members(self) -> Indices:
        count = subsets.count_subsets(self.n_inputs, self.interaction_order)
        return subsets.get_members(np.arange(count), self.n_inputs, self.interaction_order)

    def _psi(self) -> Floats:
        return np.vstack([self.bias, self.weights])


class FullPolynomial(Form):
    """One free weight for each listed monomial of x - center. ψ is the identity.


    Parameters
    ----------
    monomials : array_like of shape (terms, order)
        Each term's ascending inputs, repeated for powers and padded with -1.
    weights : array_like of shape (terms, outputs) or (terms,)
    center : array_like of shape (inputs,)
    bias : float or array_like of shape (outputs,)

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.FullPolynomial([[0, 0], [1, -1]], [1.0, 2.0], [0, 0])([3, 1])
    array([11.])
    """

    name = "polynomial"
    fields = ("monomials", "weights", "center", "bias")

    def __init__(
        self, monomials: ArrayLike, weights: ArrayLike, center: ArrayLike, bias: ArrayLike = 0.0
    ) -> None:
        self.center = as_parameter(center, "The centre", (None,))
        self.weights = as_parameter(weights, "The weights", (None, None))
        self.bias = as_parameter(bias, "The bias", self.weights.shape[1:])
        listed = as_parameter(monomials, "The monomials", (len(self.weights), None))
        padded = np.where(listed < 0, self.n_inputs, listed)
        if not np.isin(listed, np.arange(-1, self.n_inputs)).all() or (np.diff(padded) < 0).any():
            raise InputError("List each monomial's input numbers in ascending order, then -1s.")
        self.monomials = listed.astype(np.int64)
        self.named(None)

    @property
    def n_parameters(self) -> int:
        return self.weights.size + self.bias.size

    @property
    def dimension(self) -> int:
        return len(self.weights) + 1

    @property
    def interaction_order(self) -> int:
        return int(self.monomials.shape[1])

    @property
    def _width(self) -> int:
        return self.dimension

    def scores(self, offsets: Any) -> Any:
        return evaluate_monomials(offsets, self.monomials) @ self.weights + self.bias

    def _members(self) -> Indices:
        return np.vstack([np.full(self.interaction_order, -1), self.monomials])

    def _psi(self) -> Floats:
        return np.vstack([self.bias, self.weights])


class FactorizationMachine(LinearModel):
    """A linear model of x - center, plus a rank-k coefficient for each set of t distinct features.

    That coefficient is Σ_f Π_{i in the set} V[i, f]: for a pair, <V_i, V_j>. Rows are taken as
    they are, never normalised.

    Parameters
    ----------
    vectors : array_like of shape (inputs, k) or (orders, inputs, k)
        The matrix V, or one for each order from 2 up.
    weights : array_like of shape (inputs, outputs) or (inputs,), optional
    bias : float or array_like of shape (outputs,)
    center : float or array_like of shape (inputs,)
    mixing : array_like of shape (k, outputs), optional
        The weight of each column of the factors; by default 1.
    draws : int
        The number of machines whose factors are side by side.
    powers : array_like of shape (exponents, inputs, outputs), optional
        The weights of each input's square, cube and so on.

    Examples
    --------
    >>> import polycast as pc
    >>> print(pc.machines.FactorizationMachine([[1.0, 2.0], [3.0, 1.0]]).to_polynomial())
    y0 = 5*x0*x1
    """

    name = "fm"
    fields = ("vectors", "weights", "bias", "center", "mixing", "draws", "powers")

    def __init__(
        self,
        vectors: ArrayLike,
        weights: ArrayLike | None = None,
        bias: ArrayLike = 0.0,
        center: ArrayLike = 0.0,
        mixing: ArrayLike | None = None,
        draws: int = 1,
        powers: ArrayLike | None = None,
    ) -> None:
        array = as_floats(vectors, "The factors")
        stacked = array[None] if array.ndim == 2 else array
        self.vectors = as_parameter(stacked, "The factors", (None, None, None))
        _, d, rank = self.vectors.shape
        self.mixing = as_parameter(
            np.ones(rank) if mixing is None else mixing, "mixing", (rank, None)
        )
        weights = 0.0 if weights is None else weights
        super().__init__(as_parameter(weights, "The weights", (d, self.mixing.shape[1])), bias)
        self.center = as_parameter(center, "The centre", (d,))
        self.draws = as_count(draws, "draws", 1)
        shape = None, d, self.n_outputs
        self.powers = None if powers is None else as_parameter(powers, "powers", shape)
        # The (exponent - 2, input) pairs of the powers that occur
        self._power_terms = np.argwhere(
            np.zeros((0, d)) if self.powers is None else self.powers.any(axis=2)
        )

    @property
    def n_parameters(self) -> int:
        power_count = len(self._power_terms) * self.n_outputs
        return super().n_parameters + self.vectors.size // self.draws + power_count

    @property
    def dimension(self) -> int:
        return super().dimension + len(self._power_terms)

    @property
    def interaction_order(self) -> int:
        return min(len(self.vectors) + 1, self.n_inputs)

    @property
    def _width(self) -> int:
        return len(self.mixing)

    def scores(self, offsets: Any) -> Any:
        total = super().scores(offsets)
        for order in range(2, self.interaction_order + 1):
            total = (
                total
                + _compute_elementary_sums(offsets, self._vector_powers[order - 2]) @ self.mixing
            )
        for exponent, weights in enumerate(() if self.powers is None else self.powers, 2):
            total = total + offsets**exponent @ weights
        return total

    @cached_property
    def _vector_powers(self) -> list[list[Floats]]:
        """V, V², ... for each order, up to that order."""
        return [list(accumulate([v] * t, np.multiply)) for t, v in enumerate(self.vectors, 2)]

    def _members(self) -> Indices:
        distinct, (exponents, inputs) = super()._members(), self._power_terms.T
        order = max(distinct.shape[1], int(exponents.max(initial=-2)) + 2)
        repeated = np.where(np.arange(order) < exponents[:, None] + 2, inputs[:, None], -1)
        return np.vstack([pad_factors(distinct, order), repeated])

    def _psi(self) -> Floats:
        members, parts = self._members(), [super()._psi()]
        for order in range(2, self.interaction_order + 1):
            sets = members[subsets.get_size_slice(self.n_inputs, order), :order]
            parts.append(_reconcile_factors(self.vectors[order - 2], sets, self.mixing))
        if self.powers is not None:
            parts.append(self.powers[*self._power_terms.T])
        return np.vstack(parts)


class MultiViewMachine(Form):
    """Σ_f Π_p (constants[p, f] + Σ_{i in view p} vectors[i, f] · x_i): a rank-k CP tensor.


    Parameters
    ----------
    views : sequence of int
        The number of each feature's view.
    vectors : array_like of shape (inputs, k)
    constants : array_like of shape (views, k)
    bias : float or array_like of shape (outputs,)
        One more parameter, which the plain machine does not have.
    mixing : array_like of shape (k, outputs), optional
        The weight of each column of the factors; by default 1.
    draws : int
        The number of machines whose factors are side by side.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.MultiViewMachine([0, 1], [[1.0], [2.0]], [[1.0], [0.0]])([1, 1])
    array([4.])
    """

    name = "mvm"
    fields = ("views", "vectors", "constants", "bias", "mixing", "draws")

    def __init__(
        self,
        views: Sequence[int],
        vectors: ArrayLike,
        constants: ArrayLike,
        bias: ArrayLike = 0.0,
        mixing: ArrayLike | None = None,
        draws: int = 1,
    ) -> None:
        self.vectors = as_parameter(vectors, "The factors", (None, None))
        d, rank = self.vectors.shape
        self.constants = as_parameter(constants, "The constants", (None, rank))
        numbers = as_parameter(views, "views", (d,))
        if not np.array_equal(np.unique(numbers), np.arange(len(self.constants))):
            raise InputError(
                f"Number each feature's view from 0 to {len(self.constants) - 1}, using them all."
            )
        self.views = numbers.astype(np.int64)
        self.mixing = as_parameter(
            np.ones(rank) if mixing is None else mixing, "mixing", (rank, None)
        )
        self.bias = as_parameter(bias, "The bias", self.mixing.shape[1:])
        self.center, self.draws = np.zeros(d), as_count(draws, "draws", 1)
        self.named(None)

    @property
    def n_parameters(self) -> int:
        factorized = (self.vectors.size + self.constants.size) // self.draws
        return factorized + (self.n_outputs if self.bias.any() else 0)

    @property
    def dimension(self) -> int:
        return math.prod(size + 1 for size in np.bincount(self.views).tolist())

    @property
    def interaction_order(self) -> int:
        return len(self.constants)

    @property
    def _width(self) -> int:
        return len(self.mixing)

    def scores(self, offsets: Any) -> Any:
        product: Any = 1.0
        for view, constant in enumerate(self.constants):
            inside = np.flatnonzero(self.views == view)
            product = (offsets[:, inside] @ self.vectors[inside] + constant) * product
        return product @ self.mixing + self.bias

    def _enumerate_view_members(self) -> Indices:
        """List (dimension, views): one feature of each view p, or inputs + p for its constant."""
        options = [
            np.append(self.n_inputs + view, np.flatnonzero(self.views == view))
            for view in range(len(self.constants))
        ]
        return np.stack([grid.ravel() for grid in np.meshgrid(*options, indexing="ij")], axis=1)

    def _members(self) -> Indices:
        members = np.sort(self._enumerate_view_members(), axis=1)
        return np.where(members < self.n_inputs, members, -1)

    def _psi(self) -> Floats:
        psi = _reconcile_factors(
            np.vstack([self.vectors, self.constants]), self._enumerate_view_members(), self.mixing
        )
        psi[0] += self.bias
        return psi


def _reconcile_factors(vectors: Floats, sets: Indices, mixing: Floats) -> Floats:
    """For each row of `sets`, compute Σ_f mixing[f] · Π_{i in the row} vectors[i, f]."""
    batches = np.array_split(sets, 1 + sets.size * len(mixing) // BATCH_VALUES)
    return np.vstack([vectors[batch].prod(axis=1) @ mixing for batch in batches])


def _compute_elementary_sums(rows: Any, vector_powers: list[Floats]) -> Any:
    """Compute the (n, k) sums over sets of t distinct features of Π x_i V[i, f], given V ... V^t.

    Newton's identities give it from power sums, which are matrix products:
    t·e_t = Σ_s (-1)^(s-1) e_(t-s) p_s, with p_s = Σ_i (x_i V[i, f])^s.
    """
    row_powers = accumulate([rows] * len(vector_powers), operator.mul)
    powers = [x @ v for x, v in zip(row_powers, vector_powers, strict=True)]
    sums = [powers[0]]  # e_1, e_2, ...
    for t in range(2, len(powers) + 1):
        total = powers[t - 1]
        for s in range(t - 1, 0, -1):
            total = sums[t - s - 1] * powers[s - 1] - total
        sums.append(total / t)
    return sums[-1]
