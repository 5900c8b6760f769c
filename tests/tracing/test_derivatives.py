import mpmath as mp
import numpy as np
import pytest
from networks import make_dense_model, make_random_layers, make_random_model
from proof_oracle import EVERY_FUNCTION, get_exact_function

import polycast as pc
from polycast.graph.functions import RECORDS
from polycast.tracing.activations import log_softmax, softmax
from polycast.tracing.derivatives.rules import SLOPE_RULES
from polycast.tracing.tensor import apply_function

CONTINUOUS = [f for f in EVERY_FUNCTION if f.name not in ("step", "cut_softplus")]


def load(function, n_inputs=1):
    return pc.load_model(function, example=np.full(n_inputs, 0.3))


def relu(x):
    return np.maximum(x, 0.0)


def test_slope_rules_cover_all_records():
    assert set(SLOPE_RULES) == set(RECORDS) - {"step"}


@pytest.mark.parametrize("function", CONTINUOUS, ids=repr)
def test_build_derivative_matches_mpmath(function):
    model = load(lambda x: apply_function(x, function.name, *function.parameters))
    points = [u for u in (-25, -0.7, 0.3, 0.9, 25) if function.domain[0] < u < function.domain[1]]
    for order in range(1, 2 if function.kinks else 4):
        actual = pc.build_derivative(model, *[0] * order)(np.array(points))[:, 0]
        with mp.workprec(300):
            expected = [
                mp.diff(lambda u: get_exact_function(function, u), u, order) for u in points
            ]
        np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-13, atol=1e-60)


def test_build_derivative_accepts_default_torch_softplus():
    model = load(lambda x: apply_function(x, "cut_softplus", 20.0))
    assert pc.build_derivative(model, 0)([[0.0], [21.0]]).tolist() == [[0.5], [1.0]]
    assert pc.build_derivative(model, 0, 0, 0, 0)([[0.0], [21.0]]).tolist() == [[-0.125], [0.0]]


def test_derivatives_match_jax():
    jax = pytest.importorskip("jax")
    layers = make_random_layers([3, 6, 5, 2])

    def forward(x, xp):
        hidden = xp.tanh(x @ layers[0][0] + layers[0][1])
        hidden = xp.sin(hidden @ layers[1][0]) * xp.exp(x[0] * x[1]) / (2 + x[2] ** 2)
        return hidden @ layers[2][0]

    model, x = load(lambda x: forward(x, np), 3), np.array([0.2, -0.4, 0.7])
    with jax.enable_x64():
        jacobian = np.asarray(jax.jacfwd(lambda x: forward(x, jax.numpy))(x))
        hessian = np.asarray(jax.hessian(lambda x: forward(x, jax.numpy))(x))
    np.testing.assert_allclose(pc.build_jacobian(model)(x), jacobian.ravel(), rtol=1e-12)
    np.testing.assert_allclose(pc.build_laplacian(model)(x), np.trace(hessian, 0, 1, 2), rtol=1e-12)
    np.testing.assert_allclose(pc.build_derivative(model, 2, 0)(x), hessian[:, 2, 0], rtol=1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_derivatives_match_taylor_coefficients(seed):
    model = make_random_model(seed, n_inputs=3)
    x = np.random.default_rng(seed).normal(size=3)
    p = pc.taylor(model, x, 2)
    for wrt in [0, 1, 2], [1]:
        try:
            jacobian = pc.build_jacobian(model, wrt)
        except pc.UnsupportedError as error:
            assert "may jump" in str(error)
            return
        np.testing.assert_allclose(jacobian(x), p.jacobian(x)[:, wrt].ravel(), atol=1e-12)
    try:
        laplacian = pc.build_laplacian(model)
    except pc.UnsupportedError as error:
        assert "across the kink" in str(error)
    else:
        np.testing.assert_allclose(laplacian(x), np.trace(p.hessian(x), 0, 1, 2), atol=1e-11)


@pytest.mark.parametrize("function", [softmax, log_softmax])
def test_build_laplacian_passes_through_softmax_pivot(function):
    model, x = load(lambda x: function(x * x[0]), 3), np.array([1.0, 2.0, 2.0])
    expected = np.trace(pc.taylor(model, x, 2).hessian(x), 0, 1, 2)
    np.testing.assert_allclose(pc.build_laplacian(model)(x), expected, atol=1e-13)


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda x: relu(x) - relu(-x), 1),
        (lambda x: np.abs(x) - np.abs(-x) + relu(-x), 0),
        (lambda x: np.maximum(x, 2 * x) + np.minimum(x, 2 * x), 3),
        (lambda x: np.max(np.concatenate([x, 3 * x, -x, 2 * x, 0 * x])), 3),
        (lambda x: np.clip(1 - x, -1, 1), -1),
        (lambda x: -relu(-x) - np.log1p(np.exp(-np.abs(x))), 0.5),
    ],
)
def test_build_derivative_takes_one_side_of_all_kinks(function, slope):
    assert pc.build_derivative(load(function), 0)([0.0]).tolist() == [slope]


def test_build_jacobian_takes_one_side_for_all_inputs():
    jacobian = pc.build_jacobian(load(lambda x: np.maximum(x[0], x[1]) + relu(x[1] - x[0]), 2))
    assert jacobian([1.0, 1.0]).tolist() in ([1, 0], [-1, 2])


def test_bounds_of_derivative_cover_both_sides_of_kink():
    result = pc.bounds(pc.build_derivative(load(np.abs), 0), pc.Box([-1], [1]))
    np.testing.assert_allclose([result.lower, result.upper], [[-1], [1]], atol=0.03)
    assert result.lower <= -1 and result.upper >= 1


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (np.sign, [0], "may jump at step"),
        (lambda x: np.where(x > 0, x + 1, x), [0], "may jump"),
        (lambda x: apply_function(x, "cut_softplus", 1.0), [0], "may jump at cut_softplus"),
        (relu, [0, 0], "across the kink of relu"),
        (lambda x: np.abs(x[0] + x[1]), [0, 1], "across the kink of abs"),
        (lambda x: np.maximum(x[0], x[1]), [1, 1], "across the kink of max"),
    ],
)
def test_build_derivative_rejects_jumps(function, inputs, message):
    with pytest.raises(pc.UnsupportedError, match=message):
        pc.build_derivative(load(function, 2), *inputs)


def test_build_derivative_ignores_jumps_in_other_inputs():
    model = load(lambda x: np.where(x[0] > 0, relu(x[0]), 2.0) * np.sin(x[1]), 2)
    actual = pc.build_derivative(model, 1, 1)([[3.0, 1.0], [-3.0, 1.0]])
    np.testing.assert_allclose(actual[:, 0], -np.sin(1) * np.array([3, 2]))


def test_build_derivative_keeps_domain_of_result():
    q = pc.approximate(np.exp, pc.Box([0], [1]), order=6)
    inside, outside = pc.build_derivative(q, 0)([[0.5], [2.0]])[:, 0]
    assert inside == pytest.approx(np.exp(0.5), abs=1e-4) and np.isnan(outside)


def test_load_model_shares_nodes_between_derivatives():
    u = make_dense_model(make_random_layers([2, 8, 8, 1]))
    u_t, u_x, u_xx = (pc.build_derivative(u, *inputs) for inputs in ([0], [1], [1, 1]))
    residual = load(lambda v: u_t(v) + u(v) * u_x(v) - 0.1 * u_xx(v), 2)
    names = [node.function.name for node in residual.graph.nodes if hasattr(node, "function")]
    assert sorted(names) == ["sech2", "sech2", "tanh", "tanh"]
    assert u_xx.output_names == ("d2y0/dx1^2",)
