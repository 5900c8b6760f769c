"""Each rounding allowance of the Taylor-model rules is sufficient, in exact arithmetic.

A test's name holds the keys of the allowances without which it fails; see
scripts/mutate-allowances. Its inputs make that rounding the largest error.
"""

from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from proof_oracle import BITS, count_escapes, evaluate_graph_exactly, evaluate_polynomial_exactly

from polycast.enclosure import flat_graph, polynomial_range, reference
from polycast.enclosure.integration.integrator import (
    PROGRESS_DTYPE,
    advance_cells,
    open_integrator,
)
from polycast.enclosure.integration.zonotopes import absorb_radii
from polycast.enclosure.propagation import enclose_graph
from polycast.enclosure.taylor_models import TaylorModels, add_interval
from polycast.graph.functions import get_function
from polycast.graph.maps import Dense
from polycast.graph.nodes import Elementwise, Graph, Input, Linear, Product, Select

to_fractions = np.vectorize(Fraction, otypes=[object])


def build_models(coefficients, symbols=None, order=2):
    """Return models in one variable with no radius, from (cells, elements, terms)."""
    coefficients = np.array(coefficients, float)
    symbols = coefficients[..., :0] if symbols is None else np.array(symbols, float)
    zeros = np.zeros(coefficients.shape[:2])
    return TaylorModels(1, order, coefficients, symbols, zeros, zeros - np.inf, zeros + np.inf)


@mp.workprec(BITS)
def assert_encloses(graph, inputs):
    """Compare with the exact graph at both ends of the variable, with all symbols at 1."""
    outputs = enclose_graph(graph, inputs, keep_symbols=True).outputs
    shared_count = inputs.symbols.shape[2]
    for cell in range(len(inputs.radius)):
        for t in mp.mpf(-1), mp.mpf(1):
            point = evaluate_polynomial_exactly(inputs.terms[:, cell], inputs.degree, [t])
            point = [x + mp.fsum(row) for x, row in zip(point, inputs.symbols[cell], strict=True)]
            centers = evaluate_polynomial_exactly(outputs.terms[:, cell], outputs.degree, [t])
            for j, y in enumerate(evaluate_graph_exactly(graph, point)):
                shared, new = np.split(outputs.symbols[cell, j], [shared_count])
                allowed = mp.fsum([outputs.radius[cell, j], *np.abs(new)])
                assert abs(y - centers[j] - mp.fsum(shared)) <= allowed
                assert outputs.lower[cell, j] <= y <= outputs.upper[cell, j]


def build_linear_graph(weights, bias=None, exact=True):
    node = Linear(weights.shape[1], ((0, Dense(weights, exact=exact)),), bias)
    return Graph((Input(len(weights)), node))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def exact_weights(monkeypatch):
    monkeypatch.setattr(flat_graph, "WEIGHT_ERROR", 0.0)


def test_linear_sum_and_linear_terms(rng, exact_weights):
    coefficients = rng.normal(size=(4, 5, 2)) * [0, 1]
    assert_encloses(build_linear_graph(rng.normal(size=(5, 3))), build_models(coefficients))


def test_linear_constant(rng):
    graph = build_linear_graph(rng.normal(size=(5, 3)))
    assert_encloses(graph, build_models(rng.normal(size=(4, 5, 1))))


def test_linear_interval(rng, exact_weights):
    lower = rng.random((4, 2))
    assert count_escapes(build_linear_graph(rng.random((2, 5))), lower, lower + 1, 1, 0) == 0


def test_linear_underflow():
    graph = build_linear_graph(np.array([[1e-300, -1e-300]]))
    assert count_escapes(graph, [1e-100], [2e-100], 1, 0) == 0


@pytest.mark.parametrize("direction", [-1, 1])
def test_weight_error_and_linear_bias_interval(direction):
    def perturb(weight):
        return mp.mpf(weight) * (1 + direction * mp.mpf(2) ** -48)

    for weight, bias in (0.7, 0.0), (0.0, 0.7):
        graph = build_linear_graph(np.array([[weight]]), np.array([bias]), exact=False)
        assert count_escapes(graph, [1.1], [1.1], 1, 0, weight=perturb) == 0


def test_model_range():
    graph = Graph((Input(1), Elementwise(1, 0, get_function("relu"))))
    assert_encloses(graph, build_models([[[1.0, 1e-17]]]))


def test_function_range(rng):
    graph, lower = Graph((Input(1), Elementwise(1, 0, get_function("exp")))), rng.random((8, 1))
    assert count_escapes(graph, lower, lower + 1, 1, 0) == 0


@pytest.mark.parametrize("width", [1, 5])
def test_convolution(rng, width):
    graph = Graph((Input(width), Product(width, 0, 0)))
    assert_encloses(graph, build_models(rng.normal(size=(4, width, 2))))


def test_interval_operation(rng):
    lower = rng.random((8, 1))
    assert count_escapes(Graph((Input(1), Product(1, 0, 0))), lower, lower + 1, 1, 0) == 0


def test_product_symbols():
    """The two selections copy a constant and a symbol exactly."""
    negated = Linear(2, ((0, Dense(-np.eye(2))),))
    graph = Graph((Input(2), negated, Select(1, 0, 0, 2), Select(1, 1, 0, 2), Product(1, 2, 3)))
    assert_encloses(graph, build_models([[[0.7], [0.0]]], [[[0.0], [0.3]]]))


def test_select_sum():
    graph = Graph((Input(2), Select(1, 0, 0, 2)))
    assert_encloses(graph, build_models([[[1.0, 1e-17], [1.0, 0.0]]], order=1))


def test_control_offset():
    models = add_interval(build_models([[[1.0]]]), np.array([1e-17]), 0.0)
    assert Fraction(models.coefficients.item()) + Fraction(models.radius.item()) > 1 + Fraction(
        1e-17
    )


def test_merge_keeps_support_function(rng):
    sizes = rng.random((20, 1, 12))
    symbols = np.concatenate([sizes, 2 * sizes], axis=1)
    merged = absorb_radii(build_models(np.zeros((20, 2, 1)), symbols), 5).symbols
    exact_sums, merged_sums = (np.abs(to_fractions(x)).sum(axis=2) for x in (symbols, merged))
    assert (exact_sums <= merged_sums).all()
    assert (np.abs(np.array([2, -1]) @ merged).sum(axis=1) < 1e-12).all()  # nothing was boxed


def integrate_constant_rate(start, rate, span):
    """Return the end of dx/dt = rate as (center, radius), and the upper bound on the span."""
    plant = Graph((Input(1), Linear(1, (), np.array([rate]))))
    models = absorb_radii(build_models([[[start, 0.0]]], order=1), 16)
    progress, bounds = np.zeros(1, PROGRESS_DTYPE), np.array([[[np.inf], [-np.inf]]])
    progress["step"] = 1.0
    with open_integrator(plant, None, models, 0.1, 1.0) as flow:
        arguments = np.array(span), np.zeros((2, 0)), np.zeros(0, np.int64), models, progress
        advance_cells(flow, *arguments, bounds, np.zeros((1, 1)), 100)
    radius = np.abs(to_fractions(models.symbols)).sum()
    return Fraction(models.coefficients[0, 0, 0]), radius, Fraction(bounds[0, 1, 0])


def test_step_size_allows_inexact_times():
    center, radius, _ = integrate_constant_rate(0.0, 1.0, [1024.0, 1024.5])
    assert Fraction(1, 2) + Fraction(2048, 2**48) <= center + radius


def test_step_end_and_step_range():
    center, radius, upper = integrate_constant_rate(1.0, 1e-17, [0.0, 1.0])
    assert 1 + Fraction(1e-17) <= min(center + radius, upper)


def test_chebyshev_basis():
    row = np.zeros((1, 25))
    row[0, 0], row[0, 2::2] = 1.0, 2.0**-53
    result = polynomial_range.bound_polynomial_maximum(row, 1, 24, -np.inf, 0.0, 1e4)
    assert to_fractions(row).sum() <= result.bounds.item()


def test_bisection(rng, monkeypatch):
    polynomial_range._build_bisection_matrices.cache_clear()
    polynomial_range._build_bisection_matrices(2)
    monkeypatch.setattr(polynomial_range, "ROUNDING_ERROR", 0.0)  # the change of basis is exact
    rows = np.column_stack([np.ones(20), rng.random(20), -np.ones(20)])
    bounds = polynomial_range.bound_polynomial_maximum(rows, 1, 2, -np.inf, 0.0, 1e6).bounds
    assert (1 + to_fractions(rows[:, 1]) ** 2 / 4 <= to_fractions(bounds)).all()


def test_rescale_to_cells(rng):
    coefficients, center = rng.random((1, 2, 8)), rng.random((1, 1))
    polynomial = reference.Reference(coefficients, np.zeros((1, 1)), 1, np.zeros((1, 8)))
    rescaled, error = polynomial.rescale_to_cells(np.zeros(1, int), center, np.ones((1, 1)))
    constant, slope = to_fractions(coefficients[0])
    exact = constant + slope * Fraction(center.item())
    assert (np.abs(exact - to_fractions(rescaled[0, :, 0])) <= error[0]).all()


def build_line_reference(variables):
    """Return the reference of 1 + 1e-17·x at x = 1."""
    coefficients, point = np.array([[[1.0], [1e-17]]]), np.ones((1, 1))
    return reference.build_reference(
        coefficients, 0 * point, 1, np.arange(1), point, point, variables
    )


def test_evaluation_slack_covers_float_evaluation():
    error = 1 + Fraction(1e-17) - Fraction(1.0 + 1e-17)
    assert 0 < error <= build_line_reference(np.arange(1)).slack.item()


def test_fixed_inputs(monkeypatch):
    monkeypatch.setattr(reference, "bound_evaluation_error", lambda *_: np.zeros((1, 1)))
    result = build_line_reference(np.arange(0))
    assert 1 + Fraction(1e-17) - Fraction(result.coefficients.item()) <= result.slack.item()
