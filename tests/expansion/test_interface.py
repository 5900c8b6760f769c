import math
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import mpmath as mp
import numpy as np
import pytest
from networks import make_dense_model, make_random_layers, make_random_model
from taylor_oracle import expand_exactly

import polycast as pc
from polycast.expansion import runner
from polycast.native import threads
from polycast.tracing.activations import softmax
from polycast.tracing.tensor import apply_function

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compute_series(name, at, order):
    model = pc.load_model(lambda x: apply_function(x, name), example=np.zeros(1))
    return pc.taylor(model, at, order).coefficients[:, 0]


def test_taylor_saturated_sigmoid_keeps_relative_accuracy():
    expected = [1, 4.248354255291589e-18, -2.1241771276457945e-18, 7.080590425485981e-19]
    np.testing.assert_allclose(compute_series("sigmoid", 40, 3), expected, rtol=1e-12)
    np.testing.assert_allclose(compute_series("sigmoid", -40, 3)[1], expected[1], rtol=1e-12)


def test_taylor_saturated_softmax_keeps_relative_accuracy():
    p = pc.taylor(softmax, [40.0, 0.0], 1)
    np.testing.assert_allclose(p.coefficient((1, 0)), np.array([1, -1]) * math.exp(-40), rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "at", "expected"),
    [
        ("tanh", 200, [1, 0]),
        ("sigmoid", 800, [1, 0]),
        ("sigmoid", -800, [0, 0]),
        ("softplus", 800, [800, 1]),
        ("softplus", -800, [0, 0]),
    ],
)
def test_taylor_extreme_arguments_give_finite_coefficients(name, at, expected):
    np.testing.assert_allclose(compute_series(name, at, 4), [*expected, 0, 0, 0], atol=1e-170)


@pytest.mark.parametrize(("name", "max_argument"), [("exp", 740), ("tanh", 25)])
def test_vectorized_functions_within_four_ulps(name, max_argument):
    rng = np.random.default_rng(0)
    points = np.concatenate(
        [rng.uniform(-max_argument, min(max_argument, 709), 800), rng.normal(size=800) ** 5 / 9]
    )
    actual = pc.taylor(
        lambda x: apply_function(x, name), points.reshape(-1, 16), 0
    ).coefficients.ravel()
    with mp.workdps(40):
        errors = [
            abs(getattr(mp, name)(x) - y) / math.ulp(y) for x, y in zip(points, actual, strict=True)
        ]
    assert max(errors) < 4


def test_vectorized_log1p_within_four_ulps():
    rng = np.random.default_rng(0)
    magnitudes = 10 ** np.concatenate([rng.uniform(-300, 300, 400), rng.uniform(-18, 2, 800)])
    points = np.concatenate(
        [magnitudes, -(rng.random(200) ** 9), rng.random(200) ** 9 * 0.9 - 1 + 1e-15]
    )
    actual = pc.taylor(np.log1p, points.reshape(-1, 16), 0).coefficients.ravel()
    with mp.workdps(40):
        errors = [abs(mp.log1p(x) - y) / math.ulp(y) for x, y in zip(points, actual, strict=True)]
    assert max(errors) < 4
    for at in -1, -2:
        with pytest.raises(pc.SingularityError, match="log1p"):
            pc.taylor(np.log1p, at, 0)


def test_taylor_powers_and_gaussians_exact_at_zero():
    assert pc.taylor(lambda x: x**2, 0, 4).coefficients[:, 0].tolist() == [0, 0, 1, 0, 0]
    assert pc.taylor(lambda x: x**3.0, 0, 4).coefficients[:, 0].tolist() == [0, 0, 0, 1, 0]
    p = pc.taylor(lambda x: np.exp(-3 * np.sum((x - [1, 2]) ** 2)), [1, 2], 2)
    assert p.coefficients[:, 0].tolist() == [1, 0, 0, -3, 0, -3]


@pytest.mark.parametrize("order", [1, 2, 5])
@pytest.mark.parametrize(
    ("f", "operation"),
    [
        (np.sqrt, "sqrt"),
        (np.log, "log"),
        (lambda x: np.log(x - 1), "log"),
        (lambda x: 1 / x, "reciprocal"),
        (np.linalg.norm, "sqrt"),
        (lambda x: np.exp(-2 * np.linalg.norm(x)), "sqrt"),
        (lambda x: np.exp(x + 800), "exp"),
    ],
)
def test_taylor_singularity_error_names_operation(f, operation, order):
    with pytest.raises(pc.SingularityError, match=operation):
        pc.taylor(f, np.zeros(2), order)


def test_taylor_singularity_error_names_center():
    with pytest.raises(pc.SingularityError, match="centre 2: log"):
        pc.taylor(np.log, [[1.0], [2.0], [0.0]], 2)


def test_taylor_ignores_singular_unselected_branch():
    p = pc.taylor(lambda x: np.where(x > 0, np.log(x), x * x), [-1.0, 2.0], 2)
    assert p([-1.5, 2.0]) == pytest.approx([2.25, math.log(2)])
    partial = pc.taylor(lambda x: np.sqrt(x).sum(), [0.0, 4.0], 2, wrt=[1])
    assert partial.coefficients[:, 0] == pytest.approx([2, 1 / 4, -1 / 64])


def test_taylor_rejects_overflow():
    with pytest.raises(pc.SingularityError, match="overflow"):
        pc.taylor(lambda x: np.sin(1e100 * x), 0, 5)


def test_taylor_order_200_is_finite():
    p = pc.taylor(np.exp, 0, 200)
    assert np.isfinite(p.coefficients).all()
    assert p.coefficient(3) == pytest.approx(1 / 6)
    assert p.derivative_tensor(3).item() == pytest.approx(1)


def test_taylor_matches_known_coefficients():
    p = pc.taylor(lambda x: np.sin(np.prod(x) ** 2), [0.1, 0.2, 0.3, 0.4], 4)
    assert p.coefficient((1, 1, 1, 1))[0] == pytest.approx(0.038399999982800732, rel=1e-13)
    expected = [
        0.99505475368673045,
        0.0098660371654401913,
        -0.0098172471815212178,
        0.0064800194209436137,
    ]
    np.testing.assert_allclose(
        pc.taylor(lambda x: np.tanh(x + 3), 0, 3).coefficients[:, 0], expected, rtol=1e-13
    )


def test_taylor_second_derivative_includes_cross_term():
    a, b = math.tanh(0.3), math.tanh(-0.7)
    g, da, db = math.tanh(a + b), 1 - a * a, 2 * (1 - b * b)
    expected = -2 * g * (1 - g * g) * (da + db) ** 2 + (1 - g * g) * (-2 * a * da - 4 * b * db)
    p = pc.taylor(lambda x: np.tanh(np.tanh(x + 0.3) + np.tanh(2 * x - 0.7)), 0, 2)
    assert p.derivative_tensor(2).item() == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("activation", ["tanh", "softplus"])
def test_taylor_truncation_matches_lower_order(activation):
    model = make_dense_model(make_random_layers([2, 3, 3, 3, 3, 3, 1]), activation)
    low = pc.taylor(model, 5, 3)
    np.testing.assert_allclose(
        pc.taylor(model, 5, 10).coefficients[:10], low.coefficients, rtol=1e-11
    )
    np.testing.assert_allclose(low([5, 5]), model([5, 5]), rtol=1e-14)


def test_taylor_takes_upper_side_and_lists_kinks():
    p = pc.taylor(lambda x: np.maximum(x, 0) + 10 * (x >= 0), [1.0, 0.0], 2)
    assert p([1.0, -0.5]).tolist() == [11, 9.5]
    assert sorted(p.kinks) == [("relu", (1,)), ("step", (1,))]
    assert pc.taylor(np.max, [1.0, 1.0], 3).kinks == (("max", (0,)),)
    assert pc.taylor(softmax, [1.0, 1.0], 3).kinks == ()
    assert pc.taylor(lambda x: np.maximum(np.maximum(x, 0), 0), [-1.0, 1.0], 2).kinks == ()


def test_taylor_lists_kinks_per_center():
    centers = np.random.default_rng(0).integers(2, size=(300, 3)).astype(float)
    for center, p in zip(centers, pc.taylor(np.abs, centers, 1), strict=True):
        assert [u for kink in p.kinks for u in kink.units] == np.flatnonzero(center == 0).tolist()


def test_taylor_relu_network_has_degree_one():
    model = make_dense_model(make_random_layers([12, 64, 64, 2]), "relu")
    p = pc.taylor(model, 0.1, 9)
    assert not p.coefficients[13:].any()
    np.testing.assert_allclose(p(p.center + 1e-5), model(p.center + 1e-5), atol=1e-14)


@pytest.mark.parametrize("wrt", [[2, 0], ["x2", "x0"], np.array([-1, 0])])
def test_taylor_wrt_fixes_other_inputs(wrt):
    model, center = make_random_model(1, n_inputs=3, steps=3, widths=[3]), np.array([0.1, 0.2, 0.3])
    p = pc.taylor(model, center, 3, wrt=wrt)
    full = np.column_stack([p.exponents[:, 1], 0 * p.exponents[:, 0], p.exponents[:, 0]])
    np.testing.assert_allclose(
        p.coefficients, expand_exactly(model.graph, center, full), atol=1e-13
    )
    assert (p.input_names, p.center.tolist(), p.held) == (("x2", "x0"), [0.3, 0.1], {"x1": 0.2})


def test_taylor_wrt_selects_among_many_inputs():
    model = make_dense_model(make_random_layers([40, 20, 20, 1]))
    wrt, center = list(range(37, 0, -2)), np.linspace(-1, 1, 40)
    hessian = pc.taylor(model, center, 2).derivative_tensor(2)[0]
    actual = pc.taylor(model, center, 2, wrt=wrt).derivative_tensor(2)[0]
    np.testing.assert_allclose(actual, hessian[np.ix_(wrt, wrt)], atol=1e-15)


@pytest.mark.parametrize(("sizes", "order"), [([2, 32, 32, 2], 3), ([8, 64, 64, 64, 2], 5)])
def test_taylor_is_bitwise_independent_of_batches_and_threads(sizes, order, monkeypatch):
    model = make_dense_model(make_random_layers(sizes))
    centers = np.random.default_rng(0).normal(size=(101, sizes[0]))
    batched = pc.taylor(model, centers, order)
    assert len(batched) == 101 and len(batched[::50]) == 3
    with threads.limit_threads(1):
        assert (pc.taylor(model, centers, order).coefficients == batched.coefficients).all()
    with ThreadPoolExecutor(4) as pool:
        separate = list(pool.map(lambda x: pc.taylor(model, x, order).coefficients, centers))
    assert (np.array(separate) == batched.coefficients).all()
    monkeypatch.setattr(runner, "TASK_CYCLES", 100_000)  # as for a long job, in many slices
    model = make_dense_model(make_random_layers(sizes))
    assert (pc.taylor(model, centers, order).coefficients == batched.coefficients).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_taylor_runs_in_forked_child():
    model = make_dense_model(make_random_layers([8, 64, 64, 64, 2]))
    expected = pc.taylor(model, 0.1, 5).coefficients
    with multiprocessing.get_context("fork").Pool(1) as pool:
        actual = pool.apply_async(pc.taylor, (model, 0.1, 5)).get(60)
    assert (actual.coefficients == expected).all()
    assert (pc.taylor(pickle.loads(pickle.dumps(model)), 0.1, 5).coefficients == expected).all()


def test_taylor_copies_arguments():
    layers, center = make_random_layers([2, 3, 1]), np.array([0.1, 0.2])
    model = make_dense_model(layers)
    p = pc.taylor(model, center, 2)
    layers[0][0][:] = layers[0][1][:] = center[:] = 0
    assert p.center.tolist() == [0.1, 0.2]
    np.testing.assert_allclose(pc.taylor(model, p.center, 3).coefficients[:6], p.coefficients)


def test_taylor_accepts_empty_centers():
    assert len(pc.taylor(make_dense_model(make_random_layers([2, 3, 1])), np.zeros((0, 2)), 2)) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"at": [1, 2]}, "3 values"),
        ({"at": np.array([0, np.nan, 0])}, "entry 1 is nan"),
        ({"at": np.inf}, "finite"),
        ({"at": "abc"}, "real numbers"),
        ({"order": -1}, "0 or more"),
        ({"order": 2.5}, "whole number"),
        ({"wrt": [3]}, "no match"),
        ({"wrt": [0, 0]}, "twice"),
        ({"wrt": []}, "empty"),
    ],
)
def test_taylor_rejects_invalid_arguments(arguments, message):
    with pytest.raises(pc.InputError, match=message):
        pc.taylor(
            make_dense_model(make_random_layers([3, 4, 1])), **{"at": 0, "order": 2, **arguments}
        )


def test_taylor_rejects_large_job_with_feasible_order():
    model = make_dense_model(make_random_layers([48, 256, 256, 12]))
    with pytest.raises(pc.TooLargeError, match=rf"{math.comb(58, 10):,} terms.*Order \d would fit"):
        pc.taylor(model, 0, 10)
    with pytest.raises(pc.TooLargeError, match="limit"):
        pc.taylor(model, 0, 10**9)
    with pytest.raises(pc.TooLargeError, match="centres in one call"):
        pc.taylor(model, np.zeros((10_000, 48)), 3)
