"""Constructions with sigmoid networks, and their measured errors.

Lemmas are numbered as in Zhang, Cui and Gouza, "Reconciled Polynomial Machine".
"""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from polycast.api.multilinear import Multilinear
from polycast.base.arrays import (
    Floats,
    as_count,
    as_floats,
    as_generator,
    as_indices,
    as_list,
    as_points,
)
from polycast.base.errors import InputError, TooLargeError
from polycast.graph.model import Model
from polycast.machines import descent
from polycast.machines.analysis import build_full_multilinear, compute_corner_losses
from polycast.machines.network_forms import HiddenLayerNetwork, Perceptron
from polycast.machines.problem import TrainingProblem
from polycast.machines.training import convert_to_sigmoid_layers
from polycast.polynomial import subsets
from polycast.tracing.tensor import apply_function, create_input_tensors, finish_graph

MAX_DERIVATIVE = 30  # beyond it, the terms of Lemma 1 cancel all their digits
MAX_GROUP = 10  # beyond it, so do the units of a product
MAX_FACTORS = 4096
FITTED_CORNERS = 4096


class Copy(NamedTuple):
    """A small network, and its exact errors over every corner of the cube."""

    network: HiddenLayerNetwork
    max_error: float
    mean_squared_error: float


class ProductNetwork(NamedTuple):
    """A network of sigmoid `units` in `layers`, and the worst error observed on [-1, 1]^n."""

    model: Model
    units: int
    layers: int
    observed_error: float


def sigmoid_terms(order: int) -> dict[tuple[int, int], int]:
    """Expand a derivative of y = σ(z) as Σ c · y^k (1 - y)^l (Lemma 1).

    Parameters
    ----------
    order : int

    Returns
    -------
    dict
        {(k, l): c}

    Raises
    ------
    TooLargeError
        Past order 30.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.sigmoid_terms(2)
    {(1, 2): 1, (2, 1): -1}
    """
    if as_count(order, "The order") > MAX_DERIVATIVE:
        raise TooLargeError(f"This formula stops at order {MAX_DERIVATIVE}. Use `taylor`.")
    terms = {(1, 0): 1}
    for _ in range(order):
        next_terms: Counter[tuple[int, int]] = Counter()
        for (k, rest), c in terms.items():
            next_terms[k, rest + 1] += k * c
            next_terms[k + 1, rest] -= rest * c
        terms = {powers: c for powers, c in next_terms.items() if c}
    return terms


def sigmoid_derivative(z: ArrayLike, order: int) -> Floats:
    """Evaluate a derivative of the sigmoid σ.

    Parameters
    ----------
    z : array_like
    order : int

    Returns
    -------
    ndarray
        In the shape of `z`.

    Raises
    ------
    TooLargeError
        Past order 30.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.sigmoid_derivative([0.0], 1)
    array([0.25])
    """
    points = as_floats(z, "z")
    y, complement = expit(points), expit(-points)
    terms = [float(c) * y**k * complement**m for (k, m), c in sigmoid_terms(order).items()]
    total: Floats = np.sum(terms, axis=0)
    return total


def perceptron_derivative(
    unit: Perceptron, points: ArrayLike, inputs: Sequence[int | str]
) -> Floats:
    """Evaluate a partial derivative of a perceptron (Lemma 2).

    Parameters
    ----------
    unit : Perceptron
    points : array_like of shape (n, inputs) or (inputs,)
    inputs : sequence of int or str
        The inputs to differentiate in, in turn.

    Returns
    -------
    ndarray of shape (n, 1), or (1,) at one point

    Raises
    ------
    InputError
        If `unit` is not a Perceptron.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.perceptron_derivative(pc.machines.Perceptron([2.0]), [0.0], [0])
    array([0.5])
    """
    if not isinstance(unit, Perceptron):
        raise InputError(f"Give a Perceptron, not a {type(unit).__name__}.")
    indices = [as_indices([i], unit.input_names, "inputs")[0] for i in as_list(inputs, "inputs")]
    rows, single = as_points(points, unit.input_names)
    slope = sigmoid_derivative(rows @ unit.weights + unit.thresholds, len(indices))
    values: Floats = unit.weights[indices].prod() * slope @ unit.mixing + (
        0 if indices else unit.bias
    )
    return values[0] if single else values


def shallow_copy(
    model: object,
    units: int,
    steps: int = 2000,
    seed: int | np.random.Generator = 0,
    n_inputs: int | None = None,
) -> Copy:
    """Fit one hidden layer of sigmoids to a model on the cube (Lemma 3).

    Parameters
    ----------
    model
        Anything that `multilinear` takes, or its result.
    units : int
    steps : int
        The most L-BFGS iterations.
    seed : int or numpy.random.Generator
    n_inputs : int, optional
        The number of features, if the model does not give it.

    Returns
    -------
    Copy

    Raises
    ------
    TooLargeError
        If the cube has too many corners to enumerate.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.shallow_copy([0, 0, 0, 1], units=3, steps=200).max_error < 0.01
    True
    """
    truth, rng = build_full_multilinear(model, n_inputs), as_generator(seed)
    d = truth.n_inputs
    if truth.n_terms <= FITTED_CORNERS:
        points = subsets.build_corners(np.ones(d), np.zeros(d), d, 0, truth.n_terms)
    else:
        points = rng.integers(2, size=(FITTED_CORNERS, d)).astype(np.float64)
    problem = TrainingProblem(points, truth(points), 0)
    network = descent.Network(d, as_count(units, "units", 1), truth.n_outputs, classes=False)
    batches = network.split_batches(problem.rows, problem.target)
    fit = network.minimize_loss(
        network.initialize_parameters(d, rng), batches, 1e-9, as_count(steps, "steps", 1), 0.0
    )
    copy = HiddenLayerNetwork(*convert_to_sigmoid_layers(problem, *network.unpack_layers(fit)))
    return _measure_copy(copy.named(truth.input_names, truth.output_names), truth)


def xor_fits(restarts: int = 8, seed: int | np.random.Generator = 0) -> tuple[Copy, Copy]:
    """Fit XOR with a perceptron, and with two hidden units.

    A perceptron's two diagonals have the same mean argument, so one of (0,0), (1,1) is at least
    as high as one of (0,1), (1,0). Its largest error is therefore never below 1/2.

    Parameters
    ----------
    restarts : int
        The number of fits of each kind, of which the best is returned.
    seed : int or numpy.random.Generator

    Returns
    -------
    tuple of two Copy

    Examples
    --------
    >>> import polycast as pc
    >>> perceptron, network = pc.machines.xor_fits()
    >>> perceptron.max_error > 0.499, network.max_error < 0.01
    (True, True)
    """
    points, values = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0.0, 1, 1, 0])
    truth, rng = build_full_multilinear(values), as_generator(seed)
    unit = descent.Network(2, 0, 1, classes=False, squash=True)
    batches, perceptrons, networks = unit.split_batches(points, 2 * values[:, None] - 1), [], []
    for _ in range(as_count(restarts, "restarts", 1)):
        fit = 2 * unit.minimize_loss(
            rng.standard_normal(3), batches, 0.0, 200, 0.0
        )  # tanh z = 2σ(2z) - 1
        perceptrons.append(_measure_copy(Perceptron(fit[:2], fit[2]), truth))
        networks.append(shallow_copy(truth, 2, 200, rng))
    best = (min(fits, key=lambda copy: copy.mean_squared_error) for fits in (perceptrons, networks))
    return next(best), next(best)


def _measure_copy(network: HiddenLayerNetwork, truth: Multilinear) -> Copy:
    losses = compute_corner_losses(network, truth)
    return Copy(network, float(losses.max()), float(np.mean(losses**2)))


def product_network(
    n_inputs: int, group: int = 2, seed: int | np.random.Generator = 0
) -> ProductNetwork:
    """Build a sigmoid network for x_1 ⋯ x_n that multiplies `group` values with 2^group units.

    A group of n gives Lemma 4's 2^n units in one layer, and a group of 2 Theorem 5's 4(n - 1).
    With n = group^k there are Lemma 5's 2^group (n - 1) / (group - 1), in k layers.

    Parameters
    ----------
    n_inputs : int
    group : int
    seed : int or numpy.random.Generator
        Chooses the points at which the error is observed.

    Returns
    -------
    ProductNetwork

    Raises
    ------
    TooLargeError
        Past 4,096 inputs, or groups of 10.

    Examples
    --------
    >>> import polycast as pc
    >>> built = pc.machines.product_network(4)
    >>> built.units, built.layers
    (12, 2)
    """
    n, group = as_count(n_inputs, "n_inputs", 2), as_count(group, "group", 2)
    if min(n, group) > MAX_GROUP or n > MAX_FACTORS:
        raise TooLargeError(
            f"Use at most {MAX_FACTORS:,} inputs, in groups of at most {MAX_GROUP}: a larger "
            "group loses every digit to rounding."
        )
    (x,) = create_input_tensors([(n,)])
    queue, units = deque((x[i], 0) for i in range(n)), 0
    while len(queue) > 1:
        factors, depths = zip(
            *[queue.popleft() for _ in range(min(group, len(queue)))], strict=True
        )
        queue.append((_build_product_layer(np.stack(factors)), max(depths) + 1))
        units += 2 ** len(factors)
    model = Model(finish_graph(x.builder, [queue[0][0]]))
    rng = as_generator(seed)
    inside = rng.uniform(-1, 1, (500, n))
    points = np.vstack([inside, np.sign(inside), inside > 0, np.ones(n)])
    error = np.abs(model(points)[:, 0] - points.prod(axis=1)).max()
    return ProductNetwork(model, units, queue[0][1], float(error))


def _build_product_layer(x: Any) -> Any:
    """Σ_s (Π s) σ(b + λ s·x) = (2λ)^n σ⁽ⁿ⁾(b) Π x · (1 + O(λ²)), over all the sign vectors s.

    The even derivatives of σ vanish at 0, so b is put where the n-th is largest. λ balances the
    λ² term against rounding, which the division by λ^n magnifies.
    """
    n = len(x)
    signs = np.array(list(product((1.0, -1.0), repeat=n)))
    biases = np.linspace(0, 2, 41)
    slopes = sigmoid_derivative(biases, n)
    best = np.abs(slopes).argmax()
    step = (1e-16 / abs(slopes[best])) ** (1 / (n + 2)) / 2
    hidden = apply_function(x @ (step * signs.T) + biases[best], "sigmoid")
    return hidden @ (signs.prod(axis=1) / ((2 * step) ** n * slopes[best]))
