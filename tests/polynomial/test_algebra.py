import math
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from results import (
    KINDS,
    compute_exact_value,
    compute_exact_values,
    make_random_piecewise,
    make_random_polynomial,
    make_random_result,
    sample_result_points,
)

import polycast as pc
from polycast.polynomial.tree import Tree


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-11 * max(1, np.abs(expected).max()))


def test_variables_build_constraints():
    x, y = pc.variables(2)
    assert str(x**2 + y**2 - 1) == "y0 = -1 + x0^2 + x1^2"
    a, b = pc.variables(["a", "b"], center=[5, -1])
    assert pc.stack([a * b, 7, (3 - a) / 2])([2, 4]).tolist() == [8, 7, 0.5]


@pytest.mark.parametrize("kind", KINDS)
def test_arithmetic_matches_values_and_keeps_kind(kind):
    p = make_random_result(kind)
    q, points = p.output([1, 0]) * p.output(0), sample_result_points(p)
    a = compute_exact_values(p, points)
    b, matrix = a[:, ::-1] * a[:, :1], np.arange(6.0).reshape(3, 2)
    for result, expected in [
        (p + q, a + b),
        (p - q, a - b),
        (np.float64(2) - p / [3, 4], 2 - a / [3, 4]),
        (np.array([2.0, 3.0]) * -p, -a * [2, 3]),
        (p**3, a**3),
        (p**0, a**0),
        (matrix @ p, a @ matrix.T),
        (pc.stack([p, 1, q]), np.c_[a, np.ones(len(a)), b]),
    ]:
        assert type(result) is type(p) and getattr(result, "error_bound", None) is None
        assert_close(result(points), expected)


@pytest.mark.parametrize("kind", ["piecewise", "multilinear"])
def test_arithmetic_accepts_polynomial_operand(kind):
    p, q = make_random_result(kind), make_random_polynomial(center=np.zeros(3))
    points = sample_result_points(p)
    assert_close((q * p - q)(points), q(points) * p(points) - q(points))
    outer = make_random_polynomial(1, inputs=2, order=2)
    assert_close(outer(p)(points), outer(p(points)))


def test_multiply_and_compose_truncate_to_order():
    p, outer = make_random_polynomial(), make_random_polynomial(1, inputs=2, order=3, outputs=3)
    points = sample_result_points(p)
    assert_close(outer(p)(points), outer(compute_exact_values(p, points)))
    assert_close(outer([p.output(0), 2])(points), outer(np.c_[p(points)[:, 0], np.full(40, 2)]))
    for order in (0, 2, 5):
        assert_close(p.multiply(p, order).coefficients, (p * p).truncate(order).coefficients)
        assert_close(outer.compose(p, order).coefficients, outer(p).truncate(order).coefficients)


@pytest.mark.parametrize("block", [1, 2**17])
def test_compose_handles_several_blocks(block, monkeypatch):
    monkeypatch.setattr("polycast.polynomial.composition.BLOCK_VALUES", block)
    inner = make_random_polynomial(2, inputs=2, order=2, outputs=7)
    outer = make_random_polynomial(3, inputs=7, order=4, outputs=5)
    points = sample_result_points(inner)
    assert_close(
        outer(inner)(points), compute_exact_values(outer, compute_exact_values(inner, points))
    )


@pytest.mark.parametrize("kept", [0, 2**22])
def test_with_coefficients_drops_cached_derivatives(kept, monkeypatch):
    monkeypatch.setattr("polycast.api.result.MAX_CACHED_COEFFICIENTS", kept)
    p = pc.Polynomial([0, 0, 0, 1], [0])
    assert (p.jacobian([2]), p.hessian([2])) == (12, 12)
    p = p.with_coefficients(np.where(np.arange(p.n_terms)[:, None] == 3, 2, p.coefficients))
    assert (p.jacobian([2]), p.hessian([2])) == (24, 24)


def test_invert_returns_known_series():
    exp = pc.Polynomial([math.e / math.factorial(k) for k in range(9)], [1])
    log = exp.invert()
    assert log.center == math.e
    assert_close(log.coefficients[:, 0], [1] + [-((-1 / math.e) ** k) / k for k in range(1, 9)])
    (x,) = pc.variables(1)
    assert (x - x**2).invert(6).coefficients[:, 0].tolist() == [0, 1, 1, 2, 5, 14, 42]  # Catalan


@pytest.mark.parametrize("scale", [1, 1e15])
def test_invert_is_independent_of_units(scale):
    p = make_random_polynomial(3, outputs=3) * [scale, 1, 1]
    identity = p.invert(4).compose(p, 4).coefficients
    assert_allclose(identity[:4], np.vstack([p.center, np.eye(3)]), atol=1e-12)
    assert_allclose(identity[4:], 0, atol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
def test_derivative_matches_jacobian_and_hessian(kind):
    p = make_random_result(kind)
    points = sample_result_points(p, 4)[:6]
    jacobian, hessian = p.jacobian(points), p.hessian(points)
    assert p.jacobian(points[0]).shape == (2, 3) and p.hessian(points[0]).shape == (2, 3, 3)
    for a, b in product(range(3), repeat=2):
        assert_close(hessian[:, :, a, b], compute_exact_values(p, points, (a, b)))
        assert_close(p.derivative(a, f"x{b}")(points), hessian[:, :, a, b])
    for i in range(3):
        assert_close(jacobian[:, :, i], compute_exact_values(p, points, (i,)))
    assert getattr(p.derivative(0), "error_bound", None) is None


def test_derivative_keeps_box():
    q = make_random_piecewise()
    with pytest.raises(pc.InputError, match="outside the box"):
        q.jacobian([0, 0, 0])
    assert np.isfinite(q.jacobian([0, 0, 0], extrapolate=True)).all()


def test_integral_matches_expected_values():
    x, y = pc.variables(2)
    assert (x**2 * y).integrate(pc.Box([0, 1], [3, 2])) == pytest.approx(9 * 1.5, rel=1e-14)
    for p in (
        make_random_polynomial(),
        make_random_result("multilinear"),
        make_random_piecewise(pieces=1),
    ):
        points = sample_result_points(p)
        assert_close(p.integral(2).derivative(2)(points), p(points))
    p = make_random_polynomial()
    assert_close(p.integral("x1")([0, p.center[1], 0]), [0, 0])


def test_recenter_keeps_values():
    for p in (
        make_random_polynomial(),
        make_random_result("multilinear"),
        make_random_piecewise(pieces=1),
    ):
        moved, points = p.recenter([1, -2, 0.5]), sample_result_points(p)
        assert type(moved) is pc.Polynomial and moved.center.tolist() == [1, -2, 0.5]
        assert_close(moved(points), p(points))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fixed", [[0], [1], [0, 2]])
def test_fix_matches_original_values(kind, fixed):
    p = make_random_result(kind)
    free, points = [i for i in range(3) if i not in fixed], sample_result_points(p)
    for values in points[[0, -1, -2]][:, fixed]:  # on cuts and faces too
        points[:, fixed] = values
        section = p.fix(dict(zip(fixed, values, strict=True)))
        assert section.input_names == tuple(f"x{i}" for i in free)
        assert_close(section(points[:, free]), p(points))


@pytest.mark.parametrize("seed", range(6))
def test_reductions_keep_valid_bounds(seed):
    q = make_random_piecewise(seed, pc.Box([999.9, -0.3], [1000.4, 0.1]), pieces=4, order=5)
    points = sample_result_points(q, 8)
    points[:, 1] = at = points[0, 1]
    for smaller, inputs in [(q.truncate(2), 2), (q.drop_small(1e-2), 2), (q.fix({1: at}), 1)]:
        for point in points:
            truth, bound = compute_exact_value(q, point), smaller.error_bound
            assert (abs(compute_exact_value(smaller, point[:inputs]) - truth) <= bound).all()
            computed = compute_exact_value(pc.Polynomial(smaller(point[:inputs])[None], [0]), [0])
            assert (abs(computed - truth) <= bound).all()
    assert (q.fix({1: at}).error_bound < 1e-12).all()


def test_truncate_bound_is_tight():
    q = pc.Piecewise(pc.Box(-1, 1), Tree.single_piece(), [[[1], [2], [1]]], error_bounds=[[0.25]])
    assert 1.25 <= q.truncate(1).error_bound[0] < 1.25 + 1e-12
    small = q.drop_small(1.5)
    assert np.count_nonzero(small.coefficients) == 2 and small.observed_error is None
    assert small.dropped[0] == pytest.approx(1) and 1.25 <= small.error_bound[0] < 1.25 + 1e-12


def test_drop_small_uses_box():
    x, y = pc.variables(2)
    p = 1e-6 * x**3 + y + 0.01 * y**4
    small = p.drop_small(1e-3, pc.Box([-100, -0.1], [100, 0.1]))
    assert str(small) == "y0 = x1 + 1e-06*x0^3" and small.order == 3
    assert 1e-6 <= small.dropped[0] < 1.000001e-6


@pytest.mark.parametrize("kind", KINDS)
def test_load_model_accepts_results(kind):
    p = make_random_result(kind)
    points = sample_result_points(p)
    assert_close(pc.load_model(p)(points), p(points))
    assert_close(pc.taylor(p, at=points[0], order=1).derivative_tensor(1), p.jacobian(points[0]))


def test_taylor_rejects_center_outside_piecewise_box():
    q = make_random_piecewise()
    with pytest.raises(pc.SingularityError, match="box"):
        pc.taylor(q, at=[0, 0, 0], order=1)
    assert_close(q.to_model(extrapolate=True)([0, 0, 0]), q([0, 0, 0], extrapolate=True))


def test_load_model_traces_polynomial_call():
    p = make_random_polynomial()

    def function(x):
        return np.sin(p([x[0], 2.0, x[1]])) + p(np.array([x[1], x[0], x[0]])) + p(x[[0, 1, 1]])

    assert_close(
        pc.load_model(function, example=np.zeros(2))([1, 2]), function(np.array([1.0, 2.0]))
    )


def test_arithmetic_rejects_incomplete_multilinear():
    b = pc.Multilinear([1, 2, 3, 4], list("abc"), complete=False)
    for use in (lambda: b + 1, b.statistics, lambda: b.export("c"), lambda: b.truncate(2)):
        with pytest.raises(pc.InputError, match="not computed"):
            use()
    assert b.truncate(1)([1, 1, 1]) == 10 and "orders above 1" in b.to_latex()


X, Y = pc.variables(2)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: X + X.recenter(1), pc.InputError, "recenter"),
        (lambda: X + pc.variables(3)[0], pc.InputError, "different inputs"),
        (lambda: pc.variables(["a", "b"])[0] + pc.variables(["b", "a"])[0], pc.InputError, "names"),
        (lambda: make_random_piecewise(0) + make_random_piecewise(1), pc.InputError, "pieces"),
        (lambda: pc.stack([X, Y]) + [1, 2, 3], pc.InputError, "outputs"),  # noqa: RUF005
        (lambda: X + "a", pc.InputError, "real numbers"),
        (lambda: X * np.nan, pc.InputError, "finite"),
        (lambda: X / Y, pc.InputError, "divided"),
        (lambda: 1 / Y, pc.InputError, "divided"),
        (lambda: X / 0, pc.InputError, "divided"),
        (lambda: X**-1, pc.InputError, "whole number"),
        (lambda: X**5000, pc.TooLargeError, "limit"),
        (lambda: (X * 1e200) ** 2, pc.SingularityError, "overflows"),
        (lambda: X.compose(X), pc.InputError, "one for each"),
        (lambda: X.invert(), pc.InputError, "square"),
        (lambda: pc.stack([X + Y, 2 * X + 2 * Y + X**2]).invert(), pc.SingularityError, "singular"),
        (lambda: X.derivative("z"), pc.InputError, "no match"),
        (lambda: X.fix({0: 1, 1: 2}), pc.InputError, "every input"),
        (lambda: X.drop_small(0.1), pc.InputError, "Box"),
        (lambda: make_random_piecewise().fix({0: 0}), pc.InputError, "outside the box"),
        (lambda: make_random_piecewise().recenter(0), pc.InputError, "pieces"),
        (lambda: pc.variables(10**9), pc.TooLargeError, "limit"),
    ],
)
def test_invalid_arguments_raise(call, error, words):
    with pytest.raises(error, match=words):
        call()


def make_nonlinear_map(x):
    return np.stack([np.exp(x[0]) + x[1] ** 2 * x[2], x[0] * x[1] - x[2]])


@pytest.mark.parametrize("first, second", [([0], [1]), ([0, 1], [1, 0]), ([0, 2], [0, 1])])
def test_arithmetic_rejects_permuted_default_names(first, second):
    a, b = (
        pc.taylor(make_nonlinear_map, at=[0, 0, 0], order=2, wrt=wrt) for wrt in (first, second)
    )
    with pytest.raises(pc.InputError, match="different inputs"):
        a + b


def test_arithmetic_rejects_permuted_names():
    a, b = pc.variables(["a", "b"])
    swapped = pc.stack([b, a]).rename(outputs=["b", "a"])
    for mistake in (lambda: (a - b)(swapped), lambda: swapped + swapped.output(["a", "b"])):
        with pytest.raises(pc.InputError, match="would pair"):
            mistake()
    assert (a - b)(swapped.output(["a", "b"]))([5, 3]) == 2


def test_arithmetic_keeps_common_fixed_inputs():
    a, b = (pc.taylor(make_nonlinear_map, at=[0, 1, last], order=2, wrt=[0]) for last in (2, 3))
    assert (a - b).held == {"x1": 1}
    assert (pc.variables(1)[0] * a).held == {"x1": 1, "x2": 2}


def test_arithmetic_rejects_different_corners():
    b, p = (
        pc.multilinear(make_nonlinear_map, at=[2, 2, 2]),
        pc.taylor(make_nonlinear_map, at=[0, 0, 0], order=2),
    )
    with pytest.raises(pc.InputError, match="to_polynomial"):
        b - p
    assert_close((b.to_polynomial() - p)([1, 0, 1]), make_nonlinear_map([2, 0, 2]) - p([1, 0, 1]))


def test_vector_arguments_match_series_by_name():
    row = pytest.importorskip("pandas").Series({"b": 2.0, "a": 1.0})
    a, b = pc.variables(["a", "b"], row)
    assert a.center.tolist() == a.recenter(row).center.tolist() == [1, 2]
    assert (a - b).statistics(pc.Normal(row, 1)).mean == -1


@pytest.mark.parametrize("order, count", [(0, 1), (1, 6), (3, 26), (5, 32)])
def test_multilinear_jacobian_equals_edge_difference(order, count):
    rng = np.random.default_rng(order)
    b, points = pc.Multilinear(rng.normal(size=(count, 2)), list("abcde")), rng.normal(size=(4, 5))
    points[0, ::2] = 0
    for i, chosen in enumerate(np.eye(5, dtype=bool)):
        high, low = (b.extension(np.where(chosen, value, points)) for value in (1, 0))
        assert_close(b.jacobian(points)[..., i], high - low)
        assert_close(b.jacobian(points[0])[..., i], (high - low)[0])
