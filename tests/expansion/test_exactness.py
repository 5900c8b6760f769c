import math

import numpy as np
import pytest
from networks import make_dense_model, make_random_layers, make_random_model
from taylor_oracle import compute_worst_error, expand_exactly

import polycast as pc
from polycast.expansion import runner
from polycast.expansion.plan import Plan, get_composition_plan
from polycast.expansion.strategies import list_strategies
from polycast.graph.functions import RECORDS, get_function
from polycast.polynomial import terms
from polycast.tracing.activations import gelu, silu, softmax
from polycast.tracing.tensor import apply_function


def expand_by_every_strategy(model, centers, order):
    wrt = tuple(range(model.n_inputs))
    return [
        Plan(model.graph, strategy, model.n_inputs, wrt).expand(centers)[0]
        for strategy in list_strategies(model.graph.nodes, model.n_inputs, order)
    ]


def assert_exact(model, center, order):
    exponents = terms.build_exponents(model.n_inputs, order)
    expected = expand_exactly(model.graph, center, exponents)
    for actual in expand_by_every_strategy(model, np.array([center]), order):
        assert compute_worst_error(actual[0], expected, exponents) < 1e-11


@pytest.mark.parametrize("name", RECORDS)
def test_expand_every_record_of_affine_and_nonlinear_arguments(name):
    def f(x):
        u = np.stack([0.3 + 0.7 * x[0] - 0.4 * x[1], 0.2 + x[0] * x[1] + np.sin(x[0])])
        signed = -u if get_function(name).domain[0] < -0.9 else u
        return apply_function(np.concatenate([u, signed]), name) + apply_function(
            0.4 - x[0] + x[1], name
        )

    assert_exact(pc.load_model(f, example=np.zeros(2)), np.array([0.1, 0.05]), 5)


@pytest.mark.parametrize("name", RECORDS)
def test_record_seeds_match_values(name):
    record = get_function(name)
    low, high = np.clip(record.domain, -30, 30)
    points = np.random.default_rng(0).uniform(low, high, (200, 1))
    model = pc.load_model(lambda x: apply_function(x, name), example=points[0])
    actual = pc.taylor(model, points, 0).coefficients[:, 0]
    np.testing.assert_allclose(actual, record.value(points), rtol=2e-15)


@pytest.mark.parametrize("seed", range(12))
def test_expand_random_graphs_matches_mpmath(seed):
    model = make_random_model(seed, steps=4, widths=(2, 3, 4))
    assert_exact(model, np.random.default_rng(seed).normal(size=model.n_inputs) / 2, 2 + seed % 3)


@pytest.mark.parametrize("seed", range(60))
def test_strategies_agree_on_random_graphs(seed):
    model, order = make_random_model(seed, widths=(3, 16, 18, 37)), 1 + seed % 7
    centers = np.random.default_rng(seed).normal(size=(3, model.n_inputs))
    *others, forward = expand_by_every_strategy(model, centers, order)
    np.testing.assert_allclose(forward[:, 0], model(centers), rtol=1e-12, atol=1e-13)
    exponents = terms.build_exponents(model.n_inputs, order)
    for actual in others:
        assert max(map(compute_worst_error, actual, forward, [exponents] * 3, strict=False)) < 1e-11


def test_expand_deep_network_at_high_order():
    assert_exact(
        make_dense_model(make_random_layers([2, 3, 3, 3, 3, 3, 1])), np.array([0.3, -0.2]), 9
    )


def test_expand_softmax_at_high_order():
    layers = make_random_layers([1, 4, 3])
    model = pc.load_model(
        lambda x: softmax(softmax(x @ layers[0][0]) @ layers[1][0]), example=np.zeros(1)
    )
    assert_exact(model, np.array([0.4]), 14)


def test_oracle_detects_planted_error():
    model = make_dense_model(make_random_layers([2, 3, 1]))
    p = pc.taylor(model, [0.1, 0.2], 3)
    changed = p.coefficients.copy()
    changed[-1] *= 1 + 1e-8
    assert (
        compute_worst_error(
            changed, expand_exactly(model.graph, p.center, p.exponents), p.exponents
        )
        > 1e-11
    )


@pytest.mark.parametrize(("sizes", "order"), [([5, 40, 40, 40, 2], 4), ([24, 130, 130, 130, 1], 3)])
def test_taylor_wide_networks_match_nested_autodiff(sizes, order):
    torch = pytest.importorskip("torch")
    layers = make_random_layers(sizes)

    def network(x, tanh, silu, gelu, as_array):
        for (weights, bias), activation in zip(
            layers, [tanh, silu, gelu, lambda u: u], strict=True
        ):
            x = activation(x @ as_array(weights) + as_array(bias))
        return x

    def reference(x):
        functional = torch.nn.functional
        return network(x, torch.tanh, lambda u: u * u.sigmoid(), functional.gelu, torch.tensor)

    center = np.linspace(-1, 1, sizes[0])
    p = pc.taylor(lambda x: network(x, np.tanh, silu, gelu, np.asarray), center, order)
    for degree in range(1, order + 1):
        reference = (torch.func.jacrev if degree == 1 else torch.func.jacfwd)(reference)
        expected = reference(torch.tensor(center)).numpy()
        assert np.abs(p.derivative_tensor(degree) - expected).max() < 1e-11 * np.abs(expected).max()


def test_taylor_single_tanh_layer_matches_closed_form():
    """Equations 119 to 124."""
    (inner, b), (outer, c) = layers = make_random_layers([3, 7, 2])
    p, s = pc.taylor(make_dense_model(layers), 0, 4), np.tanh(b)
    np.testing.assert_allclose(p.derivative_tensor(0), s @ outer + c, rtol=1e-13)
    factors = [
        1 - s**2,
        -2 * s + 2 * s**3,
        -2 + 8 * s**2 - 6 * s**4,
        16 * s - 40 * s**3 + 24 * s**5,
    ]
    for degree, factor in enumerate(factors, 1):
        axes = "abcd"[:degree]
        formula = f"lj,l,{','.join(axis + 'l' for axis in axes)}->j{axes}"
        expected = np.einsum(formula, outer, factor, *[inner] * degree)
        np.testing.assert_allclose(p.derivative_tensor(degree), expected, atol=1e-13)


@pytest.mark.parametrize("order", range(6))
def test_taylor_error_converges_at_order_plus_one(order):
    model, center = make_dense_model(make_random_layers([3, 12, 12, 2])), np.array([0.2, -0.4, 0.1])
    p, directions = pc.taylor(model, center, order), np.random.default_rng(0).normal(size=(50, 3))
    far, near = (
        np.abs(p(x) - model(x)).max() for x in center + np.multiply.outer([0.02, 0.01], directions)
    )
    assert math.log2(far / near) == pytest.approx(order + 1, abs=0.15)


def test_compose_matches_expansion_of_composite():
    inner, outer = make_dense_model(make_random_layers([2, 5, 3])), make_random_model(3, n_inputs=3)
    series = pc.taylor(inner, np.array([[0.1, 0.2], [0.5, -1.0]]), 4)
    actual = get_composition_plan(outer.graph, 2, 4).compose(series.coefficients)
    for coefficients, p in zip(actual, series, strict=True):
        both = pc.load_model(lambda x: outer(inner(x)), example=np.zeros(2))
        assert (
            compute_worst_error(
                coefficients, expand_exactly(both.graph, p.center, p.exponents), p.exponents
            )
            < 1e-11
        )


@pytest.mark.parametrize("seed", range(12))
def test_interpreter_stays_in_bounds_and_ignores_stale_memory(seed, monkeypatch):
    model = make_random_model(seed, n_inputs=(2, 5, 17)[seed % 3], widths=(3, 16, 37, 70))
    centers, order = np.random.default_rng(seed).normal(size=(5, model.n_inputs)), 1 + seed % 4
    expected, acquired = expand_by_every_strategy(model, centers, order), []

    def acquire_dirty_memory(size):
        acquired.append(np.full(size + 128, np.nan))
        return acquired[-1][64:-64].view(np.int64)

    monkeypatch.setattr(runner, "_acquire_memory", acquire_dirty_memory)
    np.testing.assert_array_equal(expand_by_every_strategy(model, centers, order), expected)
    assert all(np.isnan(memory[:64]).all() and np.isnan(memory[-64:]).all() for memory in acquired)
