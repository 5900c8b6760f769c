"""Flow maps, equilibria and closed loops, against closed forms and SciPy's integrator."""

from pathlib import Path

import numpy as np
import pytest
from networks import make_dense_model, make_random_layers
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import polycast as pc
from polycast.dynamics import closed_loop, equilibria, flow_map, linearize
from polycast.dynamics.packing import pack_graph

CONTROLLER = Path(__file__).parents[2] / "examples" / "pendulum_controller.onnx"


def pendulum(x, u):
    return np.stack([x[1], 9.81 * np.sin(x[0]) - 0.1 * x[1] + u[0]])


def orbit(x):
    return np.concatenate([x[2:], -x[:2] * (x[0] ** 2 + x[1] ** 2) ** -1.5])


def integrate_with_scipy(f, start, time):
    return solve_ivp(lambda t, x: f(x), (0, time), start, "DOP853", rtol=1e-13, atol=1e-13).y[:, -1]


@pytest.mark.parametrize("time", [0.5, -0.7])
def test_flow_map_matches_closed_form(time):
    p = flow_map(lambda x: x * x, at=[1.0], time=time, order=8)  # x / (1 - t x)
    expected = [1 / (1 - time)] + [time ** (k - 1) / (1 - time) ** (k + 1) for k in range(1, 9)]
    np.testing.assert_allclose(p.coefficients[:, 0], expected, rtol=1e-8)


def test_flow_map_controls_error_at_equilibrium():
    matrix = np.array([[0, 1], [-400, -0.5]])
    p = flow_map(lambda x: matrix @ x, at=[0, 0], time=2.0, order=2)
    np.testing.assert_allclose(p.derivative_matrix(1), expm(2 * matrix), atol=1e-7)
    assert not p.derivative_matrix(2).any()


@pytest.mark.parametrize(
    ("make", "center"),
    [
        (lambda: orbit, [1, 0, 0, 1.1]),
        (lambda: make_dense_model(make_random_layers([3, 16, 3])), [0.1, 0.2, 0.3]),
        (lambda: closed_loop(pendulum, CONTROLLER), [0.5, 0.0]),
    ],
)
def test_flow_map_matches_scipy(make, center):
    f = make()
    p = flow_map(f, at=center, time=1.0, order=5)
    for direction in np.random.default_rng(0).normal(size=(3, len(center))):
        start = center + 0.01 * direction / np.linalg.norm(direction)
        np.testing.assert_allclose(p(start), integrate_with_scipy(f, start, 1.0), rtol=0, atol=1e-9)


def test_flow_map_makes_controls_inputs():
    p = flow_map(pendulum, at=[0.2, 0], controls=[1.0], time=0.1, order=5)
    expected = integrate_with_scipy(lambda x: pendulum(x, [-1.0]), [0.25, 0.1], 0.1)
    np.testing.assert_allclose(p([0.25, 0.1, -1.0]), expected, atol=1e-9)


def test_flow_map_handles_zero_time_and_order():
    assert flow_map(orbit, [1, 0, 0, 1], time=0, order=2)([1, 2, 3, 4]).tolist() == [1, 2, 3, 4]
    p = flow_map(orbit, [1, 0, 0, 1], time=np.pi, order=0)
    assert p.coefficients[0] == pytest.approx([-1, 0, 0, -1], abs=1e-8)


def test_flow_map_rejects_high_order_across_kink():
    def f(x):  # from x < 0 the flow is (e^(t + x) - 1), so its second derivative is not zero
        return 1 + np.maximum(x, 0)

    with pytest.raises(pc.SingularityError, match=r"kink of relu.*order 1"):
        flow_map(f, at=[-0.5], time=1.0, order=2)
    first = flow_map(f, at=[-0.5], time=1.0, order=1).coefficients[:, 0]
    assert first == pytest.approx([np.exp(0.5) - 1, np.exp(0.5)], rel=1e-7)
    assert flow_map(f, at=[-0.5], time=0.4, order=3)([-0.6]) == pytest.approx([-0.2])
    with pytest.raises(pc.SingularityError, match="order 0"):
        flow_map(lambda x: np.where(x > 0, 2.0, 1.0), at=[-0.5], time=1.0, order=1)


@pytest.mark.parametrize("f", [lambda x: x * x, lambda x: -1 / (2 * np.sqrt(x)) * 4 / 3])
def test_flow_map_reports_time_of_singularity(f):
    with pytest.raises(pc.SingularityError, match=r"past t = (1|0\.99999)"):
        flow_map(f, at=[1.0], time=2.0, order=1)


@pytest.mark.parametrize(
    "options",
    [{"time": np.nan}, {"order": -1}, {"order": 500}, {"rtol": 0}, {"at": [1, np.inf, 0, 1]}],
)
def test_flow_map_rejects_invalid_arguments(options):
    with pytest.raises(pc.PolycastError):
        flow_map(orbit, **{"at": [1, 0, 0, 1], "time": 1, "order": 2} | options)


def test_equilibria_classifies_pendulum():
    actual = equilibria(pendulum, pc.Box([-4, -1], [4, 1]), continuous=True, controls=[0])
    np.testing.assert_allclose(
        [e.state for e in actual], [[-np.pi, 0], [0, 0], [np.pi, 0]], atol=1e-12
    )
    assert [e.stability for e in actual] == ["stable", "unstable", "stable"]
    np.testing.assert_allclose(actual[1].A, [[0, 1], [9.81, -0.1]])
    assert actual[1].B.tolist() == [[0], [1]]
    assert actual[1].eigenvalues == pytest.approx(sorted(np.roots([1, 0.1, -9.81]), reverse=True))
    (upright,) = equilibria(closed_loop(pendulum, CONTROLLER), [0.2, 0], continuous=True)
    assert upright.stability == "stable" and abs(upright.state[0]) < 0.01


@pytest.mark.parametrize(
    ("rate", "verdict"), [(2.5, "stable"), (3.0, "marginal"), (3.5, "unstable")]
)
def test_equilibria_classifies_logistic_map(rate, verdict):
    (x,) = pc.variables(1)
    origin, other = equilibria(rate * x * (1 - x), pc.Box([0], [1]), continuous=False)
    assert (origin.stability, other.stability) == ("unstable", verdict)
    assert other.state == pytest.approx([1 - 1 / rate]) and other.eigenvalues == pytest.approx(
        [2 - rate]
    )


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: (x - 0.3) ** 2, [(0.3, "marginal")]),
        (lambda x: x * x + 1e-6, []),
        (lambda x: 1e-12 * (0.3 - x), [(0.3, "stable")]),
        (lambda x: np.sqrt(x) - 0.5, [(0.25, "unstable")]),
    ],
)
def test_equilibria_handles_degenerate_roots(f, expected):
    actual = equilibria(f, pc.Box([-1], [1]), continuous=True)
    assert [(round(e.state[0], 6), e.stability) for e in actual] == expected


def test_linearize_matches_closed_form():
    value, A, B = linearize(pendulum, [1.0, 2.0], controls=[3.0])
    np.testing.assert_allclose(value, pendulum([1.0, 2.0], [3.0]))
    np.testing.assert_allclose(np.hstack([A, B]), [[0, 1, 0], [9.81 * np.cos(1), -0.1, 1]])


@pytest.mark.parametrize("seed", range(10))
def test_pack_graph_preserves_values(seed):
    def scalars(x):
        rng, values = np.random.default_rng(seed), [*x, np.float64(2.0)]
        for _ in range(30):
            a, b = values[rng.integers(len(x))], values[rng.integers(len(values))]
            values.append(
                [a * b, (a + b) ** 2, np.sin(a - 2 * b) + 1, np.tanh(a + b)][rng.integers(4)]
            )
        wide = np.tanh(np.stack(values[-4:]) @ rng.normal(size=(4, 20)))
        return np.stack([values[-1], values[-7] * wide.sum(), sum(values), 0 * x[0] + 3])

    graph = pc.load_model(scalars, example=np.ones(4)).graph
    points = np.random.default_rng(0).uniform(-1, 1, (5, 4))
    np.testing.assert_allclose(
        pc.Model(pack_graph(graph))(points), pc.Model(graph)(points), rtol=1e-10
    )
    assert len(pack_graph(graph).nodes) < len(graph.nodes)


@pytest.mark.parametrize("continuous", [True, False])
@pytest.mark.parametrize("n", [2, 3])
def test_equilibria_marks_integrator_chain_marginal(n, continuous):
    for basis in np.random.default_rng(0).normal(size=(4, n, n)):
        matrix = basis @ (np.eye(n, k=1) + (not continuous) * np.eye(n)) @ np.linalg.inv(basis)
        (actual,) = equilibria(lambda x, a=matrix: a @ x, np.zeros(n), continuous=continuous)
        assert actual.stability == "marginal"


@pytest.mark.parametrize("power", [3, 5])
def test_equilibria_merges_multiple_root(power):
    (actual,) = equilibria(lambda x: x + (1 - x) ** power, pc.Box([-1], [2]), continuous=False)
    assert actual.stability == "marginal" and abs(actual.state[0] - 1) < 2e-3


def test_equilibria_separates_small_roots():
    actual = equilibria(lambda x: x * (1e-12 - x * x), [[-2e-6], [1e-8], [2e-6]], continuous=True)
    assert [e.stability for e in actual] == ["stable", "unstable", "stable"]


@pytest.mark.parametrize(
    ("f", "near", "continuous", "expected"),
    [
        (lambda x: -x * np.exp(-x * x), pc.Box([-100], [100]), True, [0]),
        (lambda x: -x * np.exp(-x * x), pc.Box([-1e6], [3e5]), True, [0]),
        (lambda x: x - x * np.exp(-x * x), pc.Box([-100], [90]), False, [0]),
        (lambda x: np.tanh(x) - 1, [18.7], True, []),
        (lambda x: np.tanh(x) - 1, pc.Box([-50], [50]), True, []),
        (lambda x: x * (x - 0.001), pc.Box([-1000], [1000]), True, [0, 0.001]),
        (lambda x: (x - 5) * (x - 5.000001), pc.Box([-1000], [1000]), True, [5, 5.000001]),
        (lambda x: x * (x - 1e-12), pc.Box([-1e-6], [1e-6]), True, [0, 1e-12]),
        (lambda x: x * x - 2 * x + 1, pc.Box([-1000], [1000]), True, [1]),
        (lambda x: np.tanh(x + 1) - np.tanh(1), pc.Box([-9], [10]), True, [0]),
    ],
)
def test_equilibria_do_not_depend_on_scale_or_saturation(f, near, continuous, expected):
    states = [e.state[0] for e in equilibria(f, near, continuous=continuous)]
    assert states == pytest.approx(expected, rel=1e-7, abs=1e-14)


def test_equilibria_rejects_underflow_in_coupled_system():
    def f(x):
        return np.stack([x[1] - x[0] * np.exp(-(x[0] ** 2)), -x[1]])

    (origin,) = equilibria(f, pc.Box([-90, -1], [100, 1]), continuous=True)
    assert origin.stability == "stable" and origin.state == pytest.approx([0, 0])


@pytest.mark.parametrize(
    "f", [lambda v: -2 - v / abs(v), lambda v: -2 - v / np.sqrt(v * v), lambda v: -2 - np.sign(v)]
)
def test_flow_map_detects_jump_written_with_continuous_functions(f):
    with pytest.raises(pc.SingularityError, match=r"t = 0\.33333.*order 0"):
        flow_map(f, [1.0], 1, 1)
    assert flow_map(f, [1.0], 1, 0).coefficients[0] == pytest.approx([-2 / 3], abs=1e-7)


@pytest.mark.parametrize(
    "force",
    [
        lambda x: 1e6 * np.maximum(x - 0.999, 0),
        lambda x: 1e2 * np.logaddexp(0, 1e4 * (x - 0.999)),
        lambda x: 1e3 * np.exp(-(((x - 0.9) / 2e-3) ** 2)),
        lambda x: 1e5 * np.maximum(0, 2e-3 - np.abs(x - 0.5)),
        lambda x: 50 * (np.tanh(1e4 * (x - 0.5)) - np.tanh(1e4 * (x - 0.502))),
    ],
)
def test_flow_map_resolves_narrow_features(force):
    def f(x):
        return np.stack([x[1], -1 - force(x[0])])

    start = [0, 2**0.5]
    expected = solve_ivp(lambda t, x: f(x), (0, 3), start, max_step=1e-3, rtol=1e-10, atol=1e-12)
    assert flow_map(f, start, 3, 1)(start) == pytest.approx(expected.y[:, -1], abs=1e-5)


@pytest.mark.parametrize(
    ("f", "start", "time"),
    [(lambda x: x * x, 1, 1), (np.exp, 0, 1), (lambda x: 1 + x * x, 0, np.pi / 2),
     (lambda x: -0.5 / x, 1, 1), (lambda x: x**3, 1, 0.5)],
)  # fmt: skip
def test_flow_map_detects_blow_up_at_final_time(f, start, time):
    with pytest.raises(pc.SingularityError, match=r"cannot be followed|kink"):
        flow_map(f, [start], time, 1)
    assert np.isfinite(flow_map(f, [start], 0.9999 * time, 1).coefficients).all()


def test_flow_map_accepts_annotations_that_are_undefined_at_run_time():
    def f(x: Undefined, u: Undefined) -> Undefined:  # noqa: F821
        return u - x

    assert flow_map(f, [0], 1, 1, controls=[1])([0, 1]) == pytest.approx([1 - np.exp(-1)])


@pytest.mark.parametrize(
    "size", [np.linalg.norm, lambda v: (v @ v) ** 0.5, lambda v: (v @ v) ** 1.5]
)
def test_flow_map_treats_zero_norm_as_kink(size):
    def f(x):
        return np.stack([1 + 0 * x[0], size(x[:1])])

    with pytest.raises(pc.SingularityError, match="crosses a kink"):
        flow_map(f, [-0.5, 0], 1, 2)
    assert flow_map(f, [-0.5, 0], 0.25, 4).coefficient([1, 0])[1] == pytest.approx(
        size(np.array([0.25])) - size(np.array([0.5]))
    )


@pytest.mark.parametrize("near", [pc.Box(0, 1), [0.7]])
def test_equilibria_rejects_domain_boundary(near):
    assert pc.dynamics.equilibria(lambda x: np.sqrt(x) + 1e-6, near, continuous=True) == []
    (empty_tank,) = pc.dynamics.equilibria(lambda x: -np.sqrt(x), near, continuous=True)
    assert empty_tank.state == pytest.approx(0, abs=1e-12)
