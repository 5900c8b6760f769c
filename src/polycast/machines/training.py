"""From rows and targets to a trained form, for each reconciliation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import sparse

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import TooLargeError
from polycast.machines import descent, gibbs
from polycast.machines.form import Form, Matrix, evaluate_monomials, is_sparse
from polycast.machines.network_forms import HiddenLayerNetwork, Perceptron
from polycast.machines.polynomial_forms import (
    FactorizationMachine,
    FullPolynomial,
    LinearModel,
    MultiViewMachine,
)
from polycast.machines.problem import TrainingProblem

MAX_MONOMIALS = 2_000_000
MAX_EXPANDED_VALUES = 250_000_000
MAX_POWER = 8  # of a single feature in a factorization machine
EXACT_RIDGE_WORK = 2e9  # rows × columns × the smaller of the two
PERCEPTRON_MARGIN = 1.2  # a perceptron's output range over the targets'


@dataclass(frozen=True)
class TrainingSettings:
    """The estimators' parameters, checked. `views` numbers each feature's view."""

    degree: int
    rank: int
    units: int
    views: Indices
    n_iter: int | None


def _train_linear(problem: TrainingProblem, settings: TrainingSettings, rng: Generator) -> Form:
    weights, bias = problem.unscale_layer(_fit_linear(problem.rows, problem, settings, rng))
    return LinearModel(weights, bias)


def _fit_linear(
    rows: Matrix, problem: TrainingProblem, settings: TrainingSettings, rng: Generator
) -> Floats:
    """Fit the (columns + 1, outputs) weights and bias, in the targets' own units."""
    target = problem.target_columns
    n, d = rows.shape
    if not problem.n_classes and n > 1 and n * d * min(n, d) <= EXACT_RIDGE_WORK:
        from sklearn.linear_model import RidgeCV

        ridge = RidgeCV(np.logspace(-8, 6, 29)).fit(rows, target[:, 0])  # exact leave-one-out
        layer = np.append(ridge.coef_, ridge.intercept_)[:, None]
    else:
        network = descent.Network(rows.shape[1], 0, target.shape[1], problem.n_classes > 0)
        ((layer,),) = descent.train_network(network, rows, target, settings.n_iter, rng)
    layer = layer * problem.deviation
    layer[-1] += problem.offset
    return np.asarray(layer)


def _train_polynomial(problem: TrainingProblem, settings: TrainingSettings, rng: Generator) -> Form:
    members, expanded = _expand_monomials(problem, settings.degree)
    layer = _fit_linear(expanded, problem, settings, rng)
    scale = np.append(problem.scale, 1.0)[members].prod(axis=1)
    return FullPolynomial(members, layer[:-1] * scale[:, None], problem.center, layer[-1])


def _expand_monomials(problem: TrainingProblem, degree: int) -> tuple[Indices, Matrix]:
    """List the monomials up to `degree` that some row has, and compute their values."""
    rows, two_valued, d = problem.rows, problem.find_two_valued_columns(), problem.rows.shape[1]
    pattern, row_lengths = abs(rows), (rows != 0).sum(axis=1)
    levels, parts = [np.arange(d)[:, None]], [rows]
    for _ in range(1, degree):
        _check_expansion(0, int(row_lengths @ (parts[-1] != 0).sum(axis=1)) // (len(levels) + 1))
        if not is_sparse(rows):
            _check_expansion(len(levels[-1]) * d // (len(levels) + 1), 0)
        parent, variable = (abs(parts[-1]).T @ pattern).nonzero()
        last = levels[-1][parent, -1]
        new = np.flatnonzero(variable >= last + two_valued[last])
        if not len(new):
            break
        new = new[np.lexsort((variable[new], parent[new]))]
        levels.append(np.column_stack([levels[-1][parent[new]], variable[new]]))
        _check_expansion(sum(map(len, levels)), 0)
        step = max(1, 2**22 // max(1, rows.size // d * len(levels)))
        batches = [
            evaluate_monomials(rows, levels[-1][i : i + step]) for i in range(0, len(new), step)
        ]
        parts.append(_stack_columns(batches))
    padded = [
        np.pad(m, ((0, 0), (0, len(levels) - m.shape[1])), constant_values=-1) for m in levels
    ]
    return np.vstack(padded), _stack_columns(parts)


def _stack_columns(parts: list[Matrix]) -> Matrix:
    return sparse.hstack(parts, "csr") if is_sparse(parts[0]) else np.hstack(parts)


def _check_expansion(n_monomials: int, n_values: int) -> None:
    if n_monomials > MAX_MONOMIALS or n_values > MAX_EXPANDED_VALUES:
        raise TooLargeError(
            f"The full polynomial is past the limit of {MAX_MONOMIALS:,} monomials or "
            f'{MAX_EXPANDED_VALUES:,} values of them. Lower the degree, or use "fm".'
        )


def _train_factorization(
    problem: TrainingProblem, settings: TrainingSettings, rng: Generator
) -> Form:
    width, rank = problem.rows.shape[1], settings.rank
    degree = max(2, min(settings.degree, width))
    # Factors multiply distinct features, so the powers of a numeric one get weights of their own.
    numeric = np.flatnonzero(~problem.find_two_valued_columns())
    exponents = range(2, max(2, min(settings.degree, MAX_POWER)) + 1)
    powers = None
    if len(numeric):
        columns = _stack_columns([problem.rows[:, numeric] ** k for k in exponents])
        powers = TrainingProblem(columns, problem.target, problem.n_classes)
    draws = gibbs.sample_posterior(
        problem.rows, problem.target, problem.n_classes, None, degree, rank, settings.n_iter, rng,
        None if powers is None else powers.rows,
    )  # fmt: skip
    gain, thetas = draws.gain * problem.deviation, draws.thetas
    thetas *= problem.prior_scale[:, None, None]
    separate = {"weights": thetas[..., 0] * gain, "bias": draws.biases * gain + problem.offset}
    if powers is not None:
        weights, bias = powers.unscale_layer(
            np.vstack([draws.linear_weights * gain, separate["bias"]])
        )
        scales = np.array([problem.scale[numeric] ** k for k in exponents])[..., None]
        separate |= {"bias": bias, "powers": np.zeros((len(exponents), width, len(bias)))}
        separate["powers"][:, numeric] = weights.reshape(*scales.shape[:2], -1) * scales
    vectors = thetas[..., 1:].reshape(width, -1, degree - 1, rank).transpose(2, 0, 1, 3)
    shared = {"vectors": vectors.reshape(degree - 1, width, -1), "center": problem.center}
    return _average_draws(FactorizationMachine, shared, separate, draws, problem, rank)


def _train_multi_view(problem: TrainingProblem, settings: TrainingSettings, rng: Generator) -> Form:
    width, views, rank = problem.rows.shape[1], settings.views, settings.rank
    draws = gibbs.sample_posterior(
        problem.rows, problem.target, problem.n_classes, views, 0, rank, settings.n_iter, rng
    )
    vectors, constants = np.split(draws.thetas.reshape(len(draws.thetas), -1), [width])
    vectors *= problem.prior_scale[:, None]
    np.subtract.at(constants, views, problem.center[:, None] * vectors)
    shared = {"views": views, "vectors": vectors, "constants": constants}
    separate = {"bias": draws.biases * draws.gain * problem.deviation + problem.offset}
    return _average_draws(MultiViewMachine, shared, separate, draws, problem, rank)


def _average_draws(
    form_class: type[Form],
    shared: dict[str, Any],
    separate: dict[str, Floats],
    draws: gibbs.Draws,
    problem: TrainingProblem,
    rank: int,
) -> Form:
    """Build the mean of the draws' polynomials: factors go side by side, and the rest is averaged.

    The last axis of each array in `separate` has the draws of each output in turn.
    """
    count = len(draws.noise)
    averaging = np.repeat(np.eye(len(draws.biases) // count), count, axis=0) / count
    means = {name: values @ averaging for name, values in separate.items()}
    mixing = np.repeat(averaging, rank, axis=0) * draws.gain * problem.deviation
    form = form_class(**shared, **means, mixing=mixing, draws=count)  # type: ignore[call-arg]
    if not problem.n_classes:
        form.posterior = separate | {"noise": draws.noise * problem.deviation}
    return form


def _train_perceptron(problem: TrainingProblem, settings: TrainingSettings, rng: Generator) -> Form:
    if problem.n_classes:  # the classifier itself puts the sigmoid on these scores
        return _train_linear(problem, settings, rng)
    low, high = problem.target.min(), problem.target.max()
    middle, radius = (low + high) / 2, PERCEPTRON_MARGIN * (high - low) / 2
    target = (problem.target_columns - middle) / (radius or 1.0)
    network = descent.Network(problem.rows.shape[1], 0, 1, classes=False, squash=True)
    ((layer,),) = descent.train_network(network, problem.rows, target, settings.n_iter, rng)
    return Perceptron(*convert_to_sigmoid_layers(problem, layer, np.array([[radius], [middle]])))


def _train_hidden_layer(
    problem: TrainingProblem, settings: TrainingSettings, rng: Generator
) -> Form:
    target, d = problem.target_columns, problem.rows.shape[1]
    network = descent.Network(d, settings.units, target.shape[1], problem.n_classes > 0)
    fits = descent.train_network(network, problem.rows, target, settings.n_iter, rng)
    # The average of several networks is one wider network.
    first = np.hstack([hidden for hidden, _ in fits])
    second = np.vstack([out[:-1] for _, out in fits] + [sum(out[-1] for _, out in fits)])
    return HiddenLayerNetwork(*convert_to_sigmoid_layers(problem, first, second / len(fits)))


def convert_to_sigmoid_layers(
    problem: TrainingProblem, first: Floats, second: Floats
) -> tuple[Floats, ...]:
    """Rewrite tanh layers on scaled data as sigmoid layers on raw data: tanh z = 2σ(2z) - 1."""
    mixing = second[:-1] * problem.deviation
    bias = second[-1] * problem.deviation + problem.offset - mixing.sum(axis=0)
    return *problem.unscale_layer(2 * first), 2 * mixing, bias


LEARNERS: dict[str, Callable[[TrainingProblem, TrainingSettings, Generator], Form]] = {
    "linear": _train_linear,
    "polynomial": _train_polynomial,
    "fm": _train_factorization,
    "mvm": _train_multi_view,
    "perceptron": _train_perceptron,
    "network": _train_hidden_layer,
}
FORMS: dict[str, type[Form]] = {
    form.name: form
    for form in (
        LinearModel, FullPolynomial, FactorizationMachine, MultiViewMachine, Perceptron,
        HiddenLayerNetwork,
    )
}  # fmt: skip
