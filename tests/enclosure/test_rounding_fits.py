"""Each rounding allowance of the univariate fits is sufficient, in exact arithmetic.

The kernels run as plain Python here, so that a test can replace the function's values and remove
the allowances that would hide the one under test. See scripts/mutate-allowances.
"""

from types import SimpleNamespace

import mpmath as mp
import numpy as np
import pytest
from proof_oracle import get_exact_function

from polycast.enclosure import compiled_functions
from polycast.enclosure.kernels import relaxations, univariate
from polycast.enclosure.kernels.relaxations import ERROR, POWERS, SCALE, SLOPE
from polycast.graph.functions import get_function


@pytest.fixture(autouse=True)
def interpret_kernels(monkeypatch):
    for module in compiled_functions, univariate, relaxations:
        for name, value in list(vars(module).items()):
            if hasattr(value, "py_func"):
                monkeypatch.setattr(module, name, value.py_func)
        monkeypatch.setattr(module, "allocate_floats", np.zeros)
    with mp.workprec(300), np.errstate(all="ignore"):
        yield


@pytest.fixture
def load_function(monkeypatch):
    """Return a loader of (entry, exact function). The values have the given relative error."""

    def load(name, *parameters, error=0.0):
        record = get_function(name, *parameters)

        def call_function(f, k, lo, hi):
            if k:
                return record.bound(k, lo, hi, *f.parameters)
            return float(get_exact_function(record, mp.mpf(lo)) * (1 + mp.mpf(error)))

        monkeypatch.setattr(compiled_functions, "_call_function", call_function)
        entry = compiled_functions.pack_functions([record]).view(np.recarray)[0]
        return entry, lambda u: get_exact_function(record, mp.mpf(u))

    return load


@pytest.fixture
def exact_values(monkeypatch):
    for module in compiled_functions, univariate:
        monkeypatch.setattr(module, "VALUE_ERROR", 0.0)


def assert_fit_holds(f, exact, center, radius, degree, points=(-1, -0.3, 1)):
    series, constants, errors = fits = np.zeros((3, univariate.MAX_NODE_COUNT))
    lo, hi = center - radius, center + radius
    assert univariate.fit_function(f, lo, hi, center, radius, degree, fits) == degree
    assert errors[degree] < np.inf
    series = [constants[degree], *(series[1 : degree + 1] if degree > 1 else series[:1])]
    for t in map(mp.mpf, points):
        fit = mp.fsum(a * mp.chebyt(k, t) for k, a in enumerate(series))
        assert abs(exact(center + t * radius) - fit) <= errors[degree]


def test_bound_residual_allows_value_error(load_function):
    f, exact = load_function("exp", error=7 * 2.0**-53)
    low, high = compiled_functions.bound_linear_residual(f, 0.25, 0.5, 0.0)
    assert low <= exact(0.25) and exact(0.5) <= high


def test_linear_residual(load_function, exact_values):
    (f, exact), slope = load_function("relu"), 1 + 2.0**-30
    for lo in np.random.default_rng(0).random(10):
        low, high = compiled_functions.bound_linear_residual(f, lo, lo + 1, slope)
        assert all(low <= exact(u) - mp.mpf(u) * slope <= high for u in (lo, lo + 1))


def test_interpolation_values(load_function):
    assert_fit_holds(*load_function("exp", error=7 * 2.0**-53), 0.0, 1e-20, 2)


def test_displacement_of_nodes(load_function):
    assert_fit_holds(*load_function("sin"), 1e6 * np.pi, 1e-11, 2)


def test_transform(load_function, exact_values, monkeypatch):
    """The true function is a constant plus the interpolant of the values at the exact nodes."""
    f, _ = load_function("exp")
    monkeypatch.setattr(univariate, "bound_derivative", lambda *_: 0.0)
    for degree in 6, 12, 20:
        count = degree + 1 + univariate.SPARE_NODES
        nodes = [mp.cos(mp.pi * (2 * j + 1) / (2 * count)) for j in range(count)]
        values = [float(3 + x) for x in nodes]
        remaining = iter(values)
        monkeypatch.setattr(univariate, "evaluate_function", lambda *_, it=remaining: next(it))

        def interpolate(t, nodes=nodes, values=values):
            weights = [mp.fprod((t - y) / (x - y) for y in nodes if y != x) for x in nodes]
            return mp.fdot(weights, values)

        assert_fit_holds(f, interpolate, 0.0, 1.0, degree)


def test_knot_values(load_function, exact_values):
    f, exact = load_function("clip", -1.0, 1.0)
    for lo, hi in np.random.default_rng(0).uniform([-0.701, 0.7], [-0.7, 0.701], (20, 2)):
        center = lo / 2 + hi / 2
        radius = compiled_functions.inflate(max(hi - center, center - lo))
        series, constants, errors = fits = np.zeros((3, 2))
        univariate.fit_function(f, lo, hi, center, radius, 1, fits)
        for u in lo, hi:
            line = constants[1] + series[0] * (mp.mpf(u) - center) / radius
            assert abs(exact(u) - line) <= errors[1]


def test_knot_values_cover_rounding_of_fit(load_function, exact_values, monkeypatch):
    (f, _), calls = load_function("clip", -1.0, 1.0), []

    def record_fit(f, count, values, gaps, fit, sag, fit_error):
        calls.append((fit[0], fit_error))
        return 0.0, 0.0

    monkeypatch.setattr(univariate, "bound_residual", record_fit)
    for lo, hi in np.random.default_rng(0).uniform([-1.9, 0.1], [-1.1, 0.9], (20, 2)):
        center, radius, fits = lo / 2 + hi / 2, hi - lo, np.zeros((3, 2))
        univariate.fit_function(f, lo, hi, center, radius, 1, fits)
        value, fit_error = calls.pop()
        assert abs(mp.mpf(value) - fits[0, 0] * (mp.mpf(lo) - center) / radius) <= fit_error


@pytest.fixture
def assert_relaxation_holds(monkeypatch):
    """Return a check of the relaxation of constant + Σ series[k] · T_k on ±half_width,
    which is fitted exactly, for the element offset + slope · t."""

    def check(constant, series, half_width, offset, slope):
        degree, relaxation = len(series), np.zeros(relaxations.RELAXATION_SIZE)
        element = SimpleNamespace(lower=-half_width, upper=half_width, degree=1, radius=0.0)
        element.noise, element.fall, element.rise = 0.0, slope, slope

        def fit_function(f, lo, hi, center, radius, max_degree, fits):
            fits[0][: degree + 1], fits[1][degree] = [series[0], *series], constant
            fits[2][:], fits[2][degree] = 1e9, 0.0
            return degree

        monkeypatch.setattr(relaxations, "fit_function", fit_function)
        monkeypatch.setattr(relaxations, "get_element", lambda *_: element)
        monkeypatch.setattr(relaxations, "get_terms", lambda *_: [offset, slope])
        monkeypatch.setattr(relaxations, "sum_magnitudes", lambda *_: slope)
        work = SimpleNamespace(order=degree, degree_ends=[1, 2])
        assert relaxations.choose_relaxation(work, None, 0, np.inf, relaxation) == degree
        t = (offset + mp.mpf(slope)) / relaxations.inflate(half_width)
        exact = constant + mp.fsum(a * mp.chebyt(k, t) for k, a in enumerate(series, 1))
        powers, s = relaxation[POWERS : POWERS + degree + 1], mp.mpf(slope * relaxation[SCALE])
        value = mp.fsum(a * s**j for j, a in enumerate(powers))
        if degree == 1:
            value = mp.mpf(powers[0]) + relaxation[SLOPE] * slope
        assert abs(exact - value) <= relaxation[ERROR]

    return check


def test_scaling(assert_relaxation_holds):
    assert_relaxation_holds(0.0, [0.7], 3.0, 0.0, 1.1)


def test_fit_constant(assert_relaxation_holds):
    assert_relaxation_holds(1e6, [0.7], 3.0, 0.3, 1.1)


def test_slope_underflow(assert_relaxation_holds):
    assert_relaxation_holds(0.0, [1e-100], 1e250, 0.0, 5e249)


def test_change_of_basis(assert_relaxation_holds):
    assert_relaxation_holds(0.0, [0.0] * 19 + [0.7], 1.0, 0.1, 0.8)
