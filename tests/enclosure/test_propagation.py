"""Taylor models contain high-precision values, with no slack."""

import numpy as np
import pytest
from networks import make_dense_model, make_random_layers, make_random_model
from proof_oracle import EVERY_FUNCTION, count_escapes, sample_probe_points

import polycast as pc
from polycast.enclosure import flat_graph, interpreter
from polycast.enclosure.polynomial_range import bound_model_range, bound_polynomial_maximum
from polycast.enclosure.propagation import enclose_graph
from polycast.enclosure.taylor_models import TaylorModels
from polycast.graph.functions import get_function
from polycast.graph.maps import Dense
from polycast.graph.nodes import Elementwise, Graph, Input, Linear, Product, Select
from polycast.polynomial.terms import count_terms, evaluate_monomials
from polycast.tracing.activations import log_softmax, softmax
from polycast.tracing.layers.normalization import layer_norm


def sample_intervals(f, count, seed=0):
    """Intervals of every width from an ulp up, inside the domain, some across the kinks."""
    rng = np.random.default_rng(seed)
    center = rng.normal(size=count) * rng.choice([0.1, 1, 5, 30], count)
    half = 10.0 ** rng.choice([-17, -15, -9, -3, -1, -0.5, 0, 0.5, 1.5], count)
    lower, upper = center - half, np.nextafter(center + half, np.inf)
    keep = (lower > f.domain[0]) & (upper < f.domain[1])
    for pole in f.poles:
        keep &= (upper < pole) | (pole < lower)
    return lower[keep], upper[keep]


def build_models(coefficients, symbols):
    zeros = np.zeros(coefficients.shape[:2])
    return TaylorModels(1, 3, coefficients, symbols, zeros, zeros - np.inf, zeros + np.inf)


def build_function_graph(f):
    return Graph((Input(1), Elementwise(1, 0, f)))


@pytest.mark.parametrize("f", EVERY_FUNCTION, ids=repr)
def test_enclose_graph_contains_every_function(f):
    for order in 1, 7:
        lower, upper = sample_intervals(f, 60, order)
        assert len(lower) >= 5
        assert count_escapes(build_function_graph(f), lower[:, None], upper[:, None], order) == 0


@pytest.mark.parametrize(("name", "sides"), [("sqrt", (0, 2)), ("asin", (-1, 1)), ("relu", (0, 0))])
def test_enclose_graph_accepts_closed_domain_boundary(name, sides):
    assert (
        count_escapes(
            build_function_graph(get_function(name)), [sides[0]], [sides[1]], 4, point_count=30
        )
        == 0
    )


@pytest.mark.parametrize("seed", range(24))
def test_enclose_graph_contains_random_graphs(seed):
    graph, rng = make_random_model(seed, widths=(2, 3, 5, 18)).graph, np.random.default_rng(seed)
    center = rng.normal(size=(4, graph.n_inputs))
    half = np.array([[0.0], [1e-4], [0.03], [0.4]])
    upper = np.nextafter(center + half, np.inf)
    assert count_escapes(graph, center - half, upper, 1 + seed % 6, is_finite=False) == 0
    assert count_escapes(graph, center[:1], upper[:1], 3, point_count=1) == 0


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "softplus", "relu", "sin", "step"])
@pytest.mark.parametrize("scale", [1e-200, 30.0, 1e8, 1e100])
def test_enclose_graph_contains_saturated_neurons(activation, scale):
    layers = make_random_layers([2, 5, 5, 2], seed=3)
    layers[0] = layers[0][0] * scale, layers[0][1] * scale
    center, half = np.array([0.3, -0.7]), np.array([[1e-16], [1e-10], [1e-2], [3.0]])
    assert (
        count_escapes(make_dense_model(layers, activation).graph, center - half, center + half, 4)
        == 0
    )


@pytest.mark.parametrize("exponents", [[-1, 0, 1], [-17, -8, 0, 8], [-320, -155, -150, 0, 150]])
def test_enclose_graph_contains_extreme_exact_weights(monkeypatch, exponents):
    """With no allowance for the weights, no slack hides the other steps' rounding."""
    monkeypatch.setattr(flat_graph, "WEIGHT_ERROR", 0.0)
    rng = np.random.default_rng(len(exponents))
    names = "tanh", "relu", "sin", "abs", "step", "atan", "asinh", "sqrt", "log", "reciprocal"

    def sample_numbers(*shape):
        x = rng.normal(size=shape)
        return x * 10.0 ** rng.choice(exponents, shape) if rng.random() < 0.7 else x.round()

    for trial in range(80):
        nodes = [Input(2), Linear(2, ((0, Dense(sample_numbers(2, 2))),), sample_numbers(2))]
        nodes.append(Elementwise(2, 1, get_function(rng.choice(names))))
        nodes.append(Product(2, 2, rng.integers(3)))
        nodes.append(
            Linear(
                6,
                ((3, Dense(sample_numbers(2, 6))), (1, Dense(sample_numbers(2, 6)))),
                sample_numbers(6),
            )
        )
        nodes.append(Select(2, 4, 4, 3))
        graph, center = Graph(tuple(nodes[: rng.integers(2, 7)])), sample_numbers(4, 2)
        half = np.abs(sample_numbers(4, 2)) * np.array([[0], [1e-16], [1e-6], [0.3]])
        options = {"point_count": 2, "is_finite": False}
        assert count_escapes(graph, center - half, center + half, 1 + trial % 7, **options) == 0


def test_enclose_graph_contains_ties_and_large_logits():
    def f(x):
        top = np.max(np.stack([x[0], x[1], x[0], -x[1], x[0] * x[1]]))
        return [top, np.where(x[0] >= x[1], np.sin(x[0]), 5.0), *softmax(x * 300 + 1e4)]

    graph, half = pc.load_model(f, example=np.zeros(2)).graph, np.array([[0], [1e-3], [0.3]])
    for center in np.array([[0.5, 0.5], [0.0, 0.0], [-1.0, 0.2]]):
        assert count_escapes(graph, center - half, center + half, 3, point_count=9) == 0


@pytest.mark.parametrize("scale", [3.0, 100.0, 1e6])
@pytest.mark.parametrize(
    ("layer", "limit"),
    [
        (softmax, 1.0),
        (lambda x: softmax(x, allowed=np.array([True, False, True, True])), 1.0),
        (log_softmax, np.inf),
        (lambda x: layer_norm(x, -1, None, None, 1e-5), 2.00001),
    ],
)
def test_enclose_graph_bounds_softmax_and_normalization_on_wide_cells(layer, limit, scale):
    weights = np.random.default_rng(0).normal(size=(2, 4)) * scale
    graph = pc.load_model(lambda x: layer(x @ weights), example=np.zeros(2)).graph
    lower, upper = -np.ones((1, 2)), np.ones((1, 2))
    assert count_escapes(graph, lower, upper, 2, point_count=9) == 0
    outputs = enclose_graph(graph, TaylorModels.from_cells(lower, upper, np.arange(2), 2)).outputs
    assert (-limit <= outputs.lower).all() and (outputs.upper <= limit).all()


def test_enclose_graph_contains_values_at_symbol_limit(monkeypatch):
    monkeypatch.setattr(interpreter, "get_symbol_limit", lambda graph: 4)
    graph = make_dense_model(make_random_layers([2, 6, 6, 6, 6, 1])).graph
    assert count_escapes(graph, [-0.3, 0], [0.3, 0.5], 2, point_count=20) == 0


def test_enclose_graph_cancels_input_symbols():
    """An input's symbol must cancel in the output as it does in the model."""
    graph = pc.load_model(lambda x: np.sin(x[0]) - x[1], example=np.zeros(2)).graph
    inputs = build_models(np.zeros((1, 2, 2)), np.full((1, 2, 1), 0.01))
    assert enclose_graph(graph, inputs).outputs.remainder.item() < 1e-6


def test_enclose_graph_converges_at_rate_of_order():
    graph = make_dense_model(make_random_layers([2, 8, 8, 1])).graph
    half = np.array([[0.04, 0.04], [0.02, 0.02]])
    for order in 1, 3, 5:
        inputs = TaylorModels.from_cells(-half, half, np.arange(2), order)
        wide, narrow = enclose_graph(graph, inputs).outputs.remainder[:, 0]
        assert np.log2(wide / narrow) == pytest.approx(order + 1, abs=0.3)


def test_enclose_graph_propagates_undefined_values():
    graph = pc.load_model(lambda x: np.tanh(1 / x) * 0.0, example=np.ones(1)).graph
    inputs = TaylorModels.from_cells(
        np.array([[-1.0], [1.0]]), np.full((2, 1), 2.0), np.arange(1), 3
    )
    enclosure = enclose_graph(graph, inputs)
    assert np.isinf(enclosure.outputs.radius[:, 0]).tolist() == [True, False]
    assert graph.nodes[enclosure.failed_node[0]].function.name == "reciprocal"


@pytest.mark.parametrize(("n_variables", "order"), [(1, 20), (2, 7), (3, 4), (5, 2), (4, 1)])
def test_bound_polynomial_maximum_is_tight(n_variables, order):
    rng = np.random.default_rng(order)
    rows = rng.normal(size=(12, count_terms(n_variables, order)))
    result = bound_polynomial_maximum(rows, n_variables, order, -np.inf, 0.01, 1e7)
    sampled = (
        evaluate_monomials(
            sample_probe_points(-np.ones(n_variables), np.ones(n_variables), 5000), order
        )
        @ rows.T
    )
    attained = (evaluate_monomials(result.points, order) * rows).sum(axis=1)
    assert (np.abs(result.points) <= 1).all()
    assert (np.maximum(sampled.max(axis=0), attained) <= result.bounds).all()
    assert (result.bounds <= attained + 0.02).all()
    low_effort = bound_polynomial_maximum(rows, n_variables, order, -np.inf, 0.01, 200)
    assert (attained <= low_effort.bounds).all() and np.isfinite(low_effort.bounds).all()


def test_bound_model_range_resolves_cancellation():
    models = build_models(np.array([[[0.0, -3.0, 0.0, 4.0]]]), np.zeros((1, 1, 0)))  # T_3
    lower, upper = bound_model_range(models)
    assert -1.01 < lower.item() <= -1 and 1 <= upper.item() < 1.01
