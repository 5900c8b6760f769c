"""NumPy functions, written the ways that people write equations of motion."""
# ruff: noqa: E501

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from math import cos

import numba
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import sympy

import polycast as pc

X = np.array([0.3, -0.7])
STATE = sympy.symbols("angle rate")
GAIN = np.array([[1.0, 2.0], [-0.5, 0.25]])


def unpack_state(x):
    a, b = x
    return np.array([b, -np.sin(a)])


def convert_state(x):
    x = np.asarray(x, dtype=float)
    return [x[1], -math.sin(x[0])]


def fill_array(x):
    dx = np.zeros(2)
    dx[0] = x[1]
    dx[1] -= np.sin(x[0])
    return dx


def overwrite_state(x):
    x[0], x[1] = x[1], -np.sin(x[0])
    return x


def add_gravity(total, angle):
    total += np.array([0, -1]) * np.sin(angle)


def accumulate_in_helper(x):
    total = np.zeros(2)
    add_gravity(total, x[0])
    return total + [x[1], 0]  # noqa: RUF005


def import_locally(x):
    import numpy

    return numpy.asarray(x)[1], -numpy.sin(numpy.array([x[0], x[1]]))[0]


def solve_mass_matrix(x):
    mass = np.array([[0, 2 + cos(x[0])], [1, 0]])
    return np.linalg.solve(mass, np.array([-(2 + cos(x[0])) * np.sin(x[0]), x[1]]))


class Pendulum:
    gravity = 1.0

    def __call__(self, x):
        return self.slope(x)

    def slope(self, x, damping=0.0):
        return np.hstack([x[1], -self.gravity * np.sin(x[0]) - damping])


PENDULUMS = [
    unpack_state, convert_state, fill_array, overwrite_state, accumulate_in_helper, import_locally, solve_mass_matrix,
    numba.njit(fill_array), sympy.lambdify([STATE], sympy.Matrix([STATE[1], -sympy.sin(STATE[0])])),
    Pendulum(), Pendulum().slope, functools.partial(Pendulum.slope, Pendulum()),
    lambda x: fill_array(x) * 1, lambda x: {"angle": x[1], "rate": -np.sin(x[:1])},
    lambda x: (x[1:], [-np.sin(x[0])]), lambda *x: np.dot([[0, 1], [-1, 0]], [np.sin(x[0][0]), x[0][1]]),
]  # fmt: skip


@pytest.mark.parametrize("function", PENDULUMS)
def test_load_model_accepts_common_numpy_styles(function):
    example = X.copy()
    p = pc.taylor(pc.load_model(function, example=example), at=X, order=3)
    s, c = math.sin(X[0]), math.cos(X[0])
    expected = np.zeros((10, 2))
    expected[[0, 2], 0] = X[1], 1
    expected[[0, 1, 3, 6], 1] = -s, -c, s / 2, c / 6
    np.testing.assert_allclose(p.coefficients, expected, atol=1e-14)
    np.testing.assert_array_equal(example, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [max(x[0], 0), min(x), max(-1, min(1, 3 * x[1])), max(len(x), 1)],
        lambda x: [math.atan2(*x), math.hypot(*x, 1), math.log(2 + x[0], 3), math.erf(x[1])],
        lambda x: np.maximum(np.array([x[0], 0.1]), 0) * np.linalg.norm([x[0], 2]) + np.exp([x[0], 1]),
        lambda x: np.append(scipy.special.softmax(GAIN @ x), scipy.special.logsumexp(x)),
        lambda x: scipy.linalg.solve(GAIN + np.diag(x * x), x) * scipy.special.expit([x[0], 1]),
        lambda x: np.array(x, ndmin=2).T @ np.full((1, 3), x[0]) + np.add.reduce(x),
        lambda x: np.tanh(x @ np.random.default_rng(0).normal(size=(2, 3))),
        lambda x: np.r_[x[0], 1.0, x[1]],
        lambda x: np.ones(3),
        np.tanh,
    ],
)  # fmt: skip
def test_load_model_matches_function_values(function):
    model = pc.load_model(function, example=[0, 0])
    for point in np.random.default_rng(0).uniform(-1, 1, (5, 2)):
        np.testing.assert_allclose(model(point), np.ravel(function(point)), rtol=1e-12)


def test_taylor_matches_sympy_through_linear_solve():
    def acceleration(x, sin, cos, solve):
        mass = [[2 + cos(x[0]), x[1], 0, 1], [x[1], 3, 1, 0], [0, 1, 2, x[0]], [1, 0, x[0], 4]]
        return solve(mass, [sin(x[0]), 1, 0, x[1] ** 2])[0]

    a, b = symbols = sympy.symbols("a b")
    exact = acceleration(
        symbols, sympy.sin, sympy.cos, lambda m, r: sympy.Matrix(m).LUsolve(sympy.Matrix(r))
    )
    model = pc.load_model(lambda x: acceleration(x, np.sin, np.cos, np.linalg.solve), example=X)
    expected = sympy.lambdify(symbols, exact.diff(a, b))(*X)
    assert pc.taylor(model, at=X, order=2).coefficient((1, 1))[0] == pytest.approx(expected, 1e-12)


def test_load_model_fixes_arguments():
    def plant(t, x, u, mass=2.0):
        return [x[1], (u[0] if t < 1 else 0) / mass - np.sin(x[0])]

    model = pc.load_model(plant, example=(0.0, X, [0.5]), fixed={"t": 0})
    assert [port.name for port in model.inputs] == ["x", "u"]
    np.testing.assert_allclose(model([0.1, 0.2, 3]), plant(0, [0.1, 0.2], [3]))
    by_name = pc.load_model(plant, example={"u": [0], "x": X, "mass": 1.0}, fixed={"t": 0, 0: 0.1})
    np.testing.assert_allclose(by_name([0.2, 3, 4]), plant(0, [0.1, 0.2], [3], 4))
    scalars = pc.load_model(lambda a, b: a * b, example=(1.0, 2.0))
    assert scalars([3, 4]) == 12


@pytest.mark.parametrize("kind", ["model", "polynomial"])
def test_load_model_inlines_called_model(kind):
    controller = pc.load_model(lambda x: np.tanh(GAIN @ x)[:1], example=X)
    if kind == "polynomial":
        controller = pc.taylor(controller, at=X, order=3)

    def loop(x):
        batch = controller(np.stack([x, -x]))
        return [x[1] + batch.sum(), controller([x[0], 0.5])[0] * controller(x)[0]]

    np.testing.assert_allclose(
        pc.load_model(loop, example=X)([0.2, 0.1]), loop(np.array([0.2, 0.1]))
    )


def test_load_model_accepts_example_on_domain_boundary():
    assert pc.load_model(lambda x: math.sqrt(x[0]) / x[1], example=[0, 0])([4, 2]) == 1
    assert pc.load_model(lambda x: np.linalg.inv(np.diag(x))[0, 0], example=[0, 0])([4, 2]) == 0.25


def test_load_model_ignores_unselected_random_output():
    def policy(x, *, gain):
        return {"mean": gain * x, "sample": x + np.random.default_rng().normal()}

    model = pc.load_model(policy, example={"x": X, "gain": 1.0}, fixed={"gain": 2}, outputs="mean")
    np.testing.assert_array_equal(model(X), 2 * X)


def branch_on_input(x):
    if x[0] > 0:
        return x
    return -x


def count_calls(x, calls=[]):  # noqa: B006
    calls.append(1)
    return x * len(calls)


BUFFER = np.zeros(2)


def write_global_buffer(x):
    BUFFER[0] = x[1]
    return BUFFER


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branch_on_input, r"control flow(.|\n)*in branch_on_input: if x\[0\] > 0"),
        (lambda x: x * np.random.default_rng().normal(), "random"),
        (lambda x: 1 + x + 1e-11 * np.random.default_rng().normal(size=2), "random"),
        (count_calls, "keeps state"),
        (lambda x: x * (1.000001 if isinstance(x, np.ndarray) else 1), "original gives"),
        (lambda x: x if isinstance(x, np.ndarray) else x[:1], "original has 2"),
        (lambda x: float(x[0]), "leave out float"),
        (write_global_buffer, r"np.array\(\[...\]\)"),
        (lambda x: x % 2, "remainder"),
        (lambda x: x[5], "IndexError"),
        (lambda x: None, "returns nothing"),
        (lambda x: "text", "real numbers"),
    ],
)
def test_load_model_rejects_unsupported_source(function, message):
    with pytest.raises(pc.ModelError, match=message):
        pc.load_model(function, example=np.zeros(2))


def test_load_model_tolerates_ill_conditioned_source():
    def chaotic(x):
        for _ in range(80):
            x = 3.9 * x / 7 * (1 - x) * 7
        return x

    assert 0 <= pc.load_model(chaotic, example=[0.3])([0.3])[0] <= 1
    single = pc.load_model(lambda x: np.exp(x.astype(np.float32)), example=X)
    np.testing.assert_allclose(single(X), np.exp(X), rtol=1e-15)


def test_load_model_is_thread_safe():
    def scaled(x, factor):
        y = np.zeros(2)
        y[:] = unpack_state(x) * factor + math.sin(x[0])
        return y

    def load(factor):
        return pc.load_model(functools.partial(scaled, factor=factor), example=X)(X)

    before, library = dict(globals()), (np.zeros, math.sin, max)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(load, range(16)))
    np.testing.assert_allclose(actual, [scaled(X, factor) for factor in range(16)])
    assert globals().keys() == before.keys() and library == (np.zeros, math.sin, max)
    assert all(globals()[name] is value for name, value in before.items())
