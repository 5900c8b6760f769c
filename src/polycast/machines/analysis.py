"""The error of a machine against a known function on the cube, and its sample estimates.

A `model` or a `truth` here is anything that `multilinear` takes, or its result. Equations are
numbered as in Zhang, Cui and Gouza, "Reconciled Polynomial Machine".
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.interactions import multilinear
from polycast.api.multilinear import Multilinear
from polycast.base.arrays import (
    Floats,
    as_count,
    as_floats,
    as_generator,
    as_list,
    as_number,
    as_points,
)
from polycast.base.errors import InputError, TooLargeError
from polycast.interactions import walsh
from polycast.interactions.polynomials import as_binary
from polycast.polynomial import subsets
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.vectors import as_named_vector

MAX_SIMULATED = 10**9  # hypotheses × samples × trials


class Losses(NamedTuple):
    """Equation 9: Σ p(x)·‖f(x) - g(x)‖ over the training corners, over the rest, and over all."""

    empirical: float
    expected: float
    overall: float


class Coverage(NamedTuple):
    """How often a sample's mean loss missed the overall loss by more than Hoeffding's radius.

    `allowed` is what the bound promises. `observed` uses a loss bound fixed beforehand, and
    `observed_with_sample_maximum` the largest loss in the sample, which the bound does not allow.
    """

    radius: float
    allowed: float
    observed: float
    observed_with_sample_maximum: float


def build_full_multilinear(model: object, n_inputs: int | None = None) -> Multilinear:
    """Compute the model's polynomial, with a row for each of the 2^d subsets."""
    b = model if isinstance(model, Multilinear) else multilinear(model, n_inputs=n_inputs)
    b.require_complete("An exact figure over the cube")
    terms = DenseTermSet(tuple(range(b.n_inputs)), b.n_inputs, multilinear=True)
    return Multilinear.from_representation(b.representation.with_terms(terms))


def _subtract_truth(model: object, truth: Multilinear) -> Multilinear:
    polynomial = build_full_multilinear(model, truth.n_inputs)
    if polynomial.coefficients.shape != truth.coefficients.shape:
        raise InputError(
            f"The model has {polynomial.n_inputs} inputs and {polynomial.n_outputs} outputs, and "
            f"the truth {truth.n_inputs} and {truth.n_outputs}. Give functions of the same shape."
        )
    if (
        set(polynomial.input_names) == set(truth.input_names)
        and polynomial.input_names != truth.input_names
    ):
        raise InputError(
            "The model and the truth list their features in different orders. Use one."
        )
    return Multilinear(polynomial.coefficients - truth.coefficients, truth.input_names)


def compute_corner_losses(model: object, truth: Multilinear) -> Floats:
    """Compute ‖f(x) - g(x)‖ at every corner; `truth` must hold every subset."""
    return np.asarray(np.linalg.norm(_subtract_truth(model, truth).values(), axis=1))


def cube_losses(
    model: object, truth: object, training_points: ArrayLike, probability: ArrayLike = 0.5
) -> Losses:
    """Split the expected loss between the training corners and the rest (equation 9), exactly.

    Parameters
    ----------
    model, truth
        Anything that `multilinear` takes, or its result.
    training_points : array_like of shape (n, inputs)
        Rows of zeros and ones.
    probability : float or array_like of shape (inputs,)
        The probability that each feature is present.

    Returns
    -------
    Losses

    Raises
    ------
    InputError
        If the functions differ in shape, or a point is not a corner.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.cube_losses([0, 0, 0, 0], [0, 1, 1, 2], [[1, 1]])
    Losses(empirical=0.5, expected=0.5, overall=1.0)
    """
    shape = as_floats(training_points, "The training points").shape
    reference = build_full_multilinear(truth, shape[1] if len(shape) == 2 else None)
    d, names = reference.n_inputs, reference.input_names
    present = as_binary(as_points(training_points, names)[0], names, "Give corners of the cube.")
    probabilities = as_named_vector(probability, names, "probability")
    if ((probabilities < 0) | (probabilities > 1)).any():
        raise InputError(f"probability must be between 0 and 1; got {probabilities}.")
    weighted = compute_corner_losses(model, reference)
    for start in range(0, 2**d, 2**16):
        stop = min(2**d, start + 2**16)
        weighted[start:stop] *= subsets.build_corners(
            probabilities, 1 - probabilities, d, start, stop
        ).prod(axis=1)
    is_training = np.zeros(2**d, bool)
    is_training[subsets.rank_masks(present)] = True
    return Losses(
        float(weighted[is_training].sum()),
        float(weighted[~is_training].sum()),
        float(weighted.sum()),
    )


def error_by_order(model: object, truth: object, n_inputs: int | None = None) -> Floats:
    """Split the mean squared error over the cube by interaction order.

    This is equations 11 to 16 in an orthogonal basis, so the parts add up. Above a model's own
    order, the part is the truth's remainder, which no choice of parameters changes.

    Parameters
    ----------
    model, truth
        Anything that `multilinear` takes, or its result.
    n_inputs : int, optional
        The number of features, if the functions do not give it.

    Returns
    -------
    ndarray of shape (inputs + 1, outputs)

    Raises
    ------
    InputError
        If the functions differ in shape.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.error_by_order([0, 0, 0, 0], [0, 1, 1, 0]).ravel()
    array([0.25, 0.  , 0.25])
    """
    error = _subtract_truth(model, build_full_multilinear(truth, n_inputs))
    return walsh.sum_energy_by_order(error.walsh().representation)


def hoeffding_probability(
    radius: float, n_samples: int, loss_bound: float, n_hypotheses: int = 1
) -> float:
    """Bound the probability that a sample's mean loss is off by `radius` (equations 33 and 34).

    Losses lie in [0, loss_bound]. That bound and the hypotheses must be fixed before the sample
    is drawn; for a trained machine, use held-out rows and one hypothesis.

    Parameters
    ----------
    radius : float
    n_samples : int
    loss_bound : float
        The largest possible loss.
    n_hypotheses : int

    Returns
    -------
    float

    Raises
    ------
    InputError
        If `radius` is negative, or `loss_bound` is not positive and finite.

    Examples
    --------
    >>> import polycast as pc
    >>> round(pc.machines.hoeffding_probability(0.1, 200, 1.0), 4)
    0.0366
    """
    radius, loss_bound = as_number(radius, "radius"), as_number(loss_bound, "loss_bound")
    if not (radius >= 0 and 0 < loss_bound < math.inf):
        raise InputError(
            f"radius must be 0 or more, and loss_bound positive and finite; got {radius} and "
            f"{loss_bound}."
        )
    exponent = 2 * as_count(n_samples, "n_samples", 1) * min(radius / loss_bound, 1e100) ** 2
    return math.exp(
        min(0, math.log(2 * as_count(n_hypotheses, "n_hypotheses", 1, math.inf)) - exponent)
    )


def hoeffding_radius(
    probability: float, n_samples: int, loss_bound: float, n_hypotheses: int = 1
) -> float:
    """Compute the radius at which `hoeffding_probability` equals `probability`.

    Parameters
    ----------
    probability : float
    n_samples : int
    loss_bound : float
        The largest possible loss.
    n_hypotheses : int

    Returns
    -------
    float

    Raises
    ------
    InputError
        If `probability` is not between 0 and 1.

    Examples
    --------
    >>> import polycast as pc
    >>> round(pc.machines.hoeffding_radius(0.05, 200, 1.0), 4)
    0.096
    """
    probability = as_number(probability, "probability")
    loss_bound = as_number(loss_bound, "loss_bound")
    if not (0 < probability < 1 and 0 <= loss_bound < math.inf):
        raise InputError(
            "probability must be between 0 and 1, and loss_bound finite and 0 or more; got "
            f"{probability} and {loss_bound}."
        )
    exponent = math.log(2 * as_count(n_hypotheses, "n_hypotheses", 1, math.inf)) - math.log(
        probability
    )
    return loss_bound * math.sqrt(exponent / (2 * as_count(n_samples, "n_samples", 1)))


def hoeffding_coverage(
    models: Sequence[object],
    truth: object,
    n_samples: int,
    probability: float = 0.05,
    trials: int = 1000,
    seed: int | np.random.Generator = 0,
    n_inputs: int | None = None,
) -> Coverage:
    """Simulate samples of uniform corners, and count those on which Hoeffding's bound fails.

    Parameters
    ----------
    models : list
        The hypotheses, each as `multilinear` takes it.
    truth
        The function that they predict.
    n_samples : int
        The corners in each sample.
    probability : float
        The rate of failure that the bound allows.
    trials : int
        The number of samples.
    seed : int or numpy.random.Generator
    n_inputs : int, optional
        The number of features, if the functions do not give it.

    Returns
    -------
    Coverage

    Raises
    ------
    TooLargeError
        Past 10^9 simulated losses.

    Examples
    --------
    >>> import polycast as pc
    >>> coverage = pc.machines.hoeffding_coverage([[0, 0, 0, 0]], [0, 0, 0, 1], 30)
    >>> coverage.observed <= coverage.allowed
    True
    """
    models = as_list(models, "The models")
    unit_radius = hoeffding_radius(probability, n_samples, 1.0, len(models))
    if len(models) * n_samples * as_count(trials, "trials", 1) > MAX_SIMULATED:
        raise TooLargeError(f"The simulation is past {MAX_SIMULATED:,} losses. Use fewer trials.")
    truth, rng = build_full_multilinear(truth, n_inputs), as_generator(seed)
    losses = np.array([compute_corner_losses(model, truth) for model in models])
    overall, radius = losses.mean(axis=1), unit_radius * float(losses.max())
    failures = np.zeros(2)
    for _ in range(trials):
        sample = losses[:, rng.integers(losses.shape[1], size=n_samples)]
        deviation = np.abs(sample.mean(axis=1) - overall).max()
        failures += deviation > np.array([radius, unit_radius * sample.max()])
    return Coverage(radius, probability, *(failures / trials).tolist())
