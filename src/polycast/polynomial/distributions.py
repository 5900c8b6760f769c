"""Distributions of one input, each known by its orthonormal polynomials φ_0 = 1, φ_1, ...

These obey (x - mean) · φ_k = b_(k+1) · φ_(k+1) + a_k · φ_k + b_k · φ_(k-1), with a_0 = 0. A
parameter may be an array with one entry per input.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.base.rounding import compute_midpoint
from polycast.polynomial.box import Box, as_box
from polycast.polynomial.vectors import as_named_vector

QUADRATURE_POINTS, QUADRATURE_RANGE = 2048, 5.0  # on each side; the last probability is 1e-101
MAX_SUPPORT = 2**20  # values of a discrete distribution on each side of its median
MAX_TAIL_ENERGY = 1e-7  # the part of a polynomial's variance that the last nodes may hold


class Uniform(NamedTuple):
    """The uniform distribution from `lower` to `upper`.

    Parameters
    ----------
    lower, upper : float or array_like of shape (inputs,)

    Examples
    --------
    >>> import polycast as pc
    >>> (x,) = pc.variables(1)
    >>> (x * x).statistics(pc.Uniform(0, 3)).mean
    array([3.])
    """

    lower: Any = -1.0
    upper: Any = 1.0

    def check_parameters(self) -> None:
        Box(self.lower, self.upper)

    def compute_recurrence(self, k: Floats) -> tuple[Any, Any, Any]:
        """Return (mean, a_k, b_k) for k >= 1: Legendre."""
        radius = np.asarray(self.upper / 2 - self.lower / 2)[..., None]
        return compute_midpoint(self.lower, self.upper), 0 * k, radius * k / np.sqrt(4 * k**2 - 1)


class Normal(NamedTuple):
    """The normal distribution with this mean and standard deviation.

    Parameters
    ----------
    mean, std : float or array_like of shape (inputs,)

    Examples
    --------
    >>> import polycast as pc
    >>> (x,) = pc.variables(1)
    >>> (x * x).statistics(pc.Normal(1, 2)).mean
    array([5.])
    """

    mean: Any = 0.0
    std: Any = 1.0

    def check_parameters(self) -> None:
        if self.std < 0:
            raise InputError(f"A standard deviation must be 0 or more, not {self.std}.")

    def compute_recurrence(self, k: Floats) -> tuple[Any, Any, Any]:
        """Hermite."""
        return self.mean, 0 * k, self.std * np.sqrt(k)


class Bernoulli(NamedTuple):
    """The distribution that is 1 with this probability, and else 0.

    Parameters
    ----------
    probability : float or array_like of shape (inputs,)

    Examples
    --------
    >>> import polycast as pc
    >>> (x,) = pc.variables(1)
    >>> (x * x).statistics(pc.Bernoulli(0.25)).mean
    array([0.25])
    """

    probability: Any = 0.5

    def check_parameters(self) -> None:
        if not 0 <= self.probability <= 1:
            raise InputError(f"A probability must be in [0, 1], not {self.probability}.")

    def compute_recurrence(self, k: Floats) -> tuple[Any, Any, Any]:
        """Two points carry only φ_0 and φ_1."""
        q = self.probability
        return q, (k == 1) * (1 - 2 * q), (k == 1) * np.sqrt(q * (1 - q))


class FrozenDistribution(Protocol):
    """A univariate SciPy distribution with its parameters, such as scipy.stats.gamma(2)."""

    def support(self) -> tuple[float, float]: ...
    def mean(self) -> float: ...


class SciPyDistribution(NamedTuple):
    """Its recurrence comes from Stieltjes' procedure on a quadrature rule for the distribution."""

    frozen: Any

    def compute_recurrence(self, k: Floats) -> tuple[Any, Any, Any]:
        nodes, weights, is_extreme = self._build_quadrature()
        mean, diagonal, off_diagonal = weights @ nodes, np.zeros(len(k)), np.zeros(len(k))
        offsets, basis = nodes - mean, [np.sqrt(weights)]  # φ_j(nodes) · √weights
        for j in range(min(len(k), len(nodes) - 1)):  # n points carry only n polynomials
            vector = offsets * basis[-1]
            for previous in basis * 2:
                vector -= (previous @ vector) * previous
            off_diagonal[j] = np.linalg.norm(vector)
            basis.append(vector / off_diagonal[j])
            if not np.sum(basis[-1][is_extreme] ** 2) < MAX_TAIL_ENERGY:
                raise InputError(
                    f"The variance of a power {j + 1} is infinite under this distribution, or its "
                    "tails are too heavy to compute it. Truncate the distribution."
                )
            diagonal[j] = offsets @ basis[-1] ** 2
        return mean, diagonal, off_diagonal

    def _build_quadrature(self) -> tuple[Floats, Floats, NDArray[np.bool_]]:
        """Return nodes, their probabilities, and which nodes stand for the tails beyond them."""
        frozen, (lower, upper) = self.frozen, self.frozen.support()
        quantile = getattr(frozen, "ppf", None) or frozen.icdf
        upper_quantile = getattr(frozen, "isf", None) or frozen.iccdf
        if hasattr(frozen, "pmf") and frozen.pmf(frozen.median()) > 0:
            nodes = self._list_support()
            weights = np.asarray(frozen.pmf(nodes), np.float64)
            is_extreme = ((nodes == nodes[0]) & (nodes > lower)) | (
                (nodes == nodes[-1]) & (nodes < upper)
            )
        else:  # the tanh-sinh rule in the probability, whose nodes reach far into the tails
            steps = (np.arange(QUADRATURE_POINTS) + 0.5) * (QUADRATURE_RANGE / QUADRATURE_POINTS)
            tails = 1 / (1 + np.exp(np.pi * np.sinh(steps)))
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                sides = np.array([quantile(tails), upper_quantile(tails)], np.float64)
            is_valid = np.logical_and.accumulate(np.isfinite(sides), axis=1)
            is_last = np.arange(len(steps)) >= is_valid.sum(axis=1, keepdims=True) - 16
            nodes, is_extreme = sides[is_valid], is_last[is_valid]
            weights = np.tile(np.cosh(steps) * tails * (1 - tails), (2, 1))[is_valid]
        if not weights.sum() > 0:
            raise InputError("The distribution has invalid parameters. Check them.")
        return nodes[weights > 0], weights[weights > 0] / weights.sum(), is_extreme[weights > 0]

    def _list_support(self) -> Floats:
        """List the values of a discrete distribution, out to where the probability vanishes."""
        if (values := getattr(getattr(self.frozen, "dist", self.frozen), "xk", None)) is not None:
            return np.asarray(values - values[0] + self.frozen.support()[0], np.float64)
        (lower, upper), median, radius = self.frozen.support(), self.frozen.median(), 64
        while (
            radius < MAX_SUPPORT
            and self.frozen.pmf(median + np.array([-radius, radius])).max() > 1e-150
        ):
            radius *= 2
        return np.arange(max(lower, median - radius), min(upper, median + radius) + 1.0)


Distribution = Uniform | Normal | Bernoulli
type Marginal = Distribution | FrozenDistribution
type InputDistribution = Box | Marginal | Sequence[Marginal]


def as_distributions(inputs: Any, names: Sequence[str]) -> list[Any]:
    """Return one distribution, with plain numbers as its parameters, for each input."""
    count = len(names)
    if isinstance(inputs, Box):
        box = as_box(inputs, names, "inputs")
        inputs = Uniform(box.lower, box.upper)
    if isinstance(inputs, Distribution):
        parameters = [
            as_named_vector(v, names, f"{type(inputs).__name__}'s parameter") for v in inputs
        ]
        each = [type(inputs)(*values) for values in zip(*parameters, strict=True)]
        for distribution in each:
            distribution.check_parameters()
        return each
    if hasattr(inputs, "support"):
        if getattr(inputs, "numargs", 0) or np.ndim(inputs.support()) != 1:
            raise InputError("Give a SciPy distribution one number for each of its parameters.")
        return [SciPyDistribution(inputs)] * count
    listed = inputs if isinstance(inputs, list | tuple) else []
    is_marginal = [isinstance(x, Distribution) or hasattr(x, "support") for x in listed]
    if len(listed) == count and all(is_marginal):
        return [as_distributions(entry, names[i : i + 1])[0] for i, entry in enumerate(listed)]
    raise InputError(
        f"Say how the {count} inputs vary: give a Box with {count} sides, a Uniform, Normal, "
        "Bernoulli or frozen SciPy distribution, or a list with one of those per input."
    )


def expand_powers(distribution: Distribution, centers: Floats, order: int) -> Floats:
    """Compute (pieces, j, k): the coefficient of φ_j in (x - centre)^k, for each centre."""
    mean, a, b = distribution.compute_recurrence(np.arange(1.0, order + 1))
    diagonal = (mean - centers)[:, None] + np.r_[0, a]
    matrices = np.zeros((len(centers), order + 1, order + 1))
    matrices[:, 0, 0] = 1
    for k in range(1, order + 1):
        before = matrices[:, :, k - 1]
        matrices[:, :, k] = diagonal * before
        matrices[:, 1:, k] += b * before[:, :-1]
        matrices[:, :-1, k] += b * before[:, 1:]
    return matrices
