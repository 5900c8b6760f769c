"""certify, approximate and bounds, through the public calls."""

import numpy as np
import pytest
from networks import make_dense_model, make_random_layers, make_random_model
from proof_oracle import compute_exact_errors, evaluate_graph_exactly, sample_probe_points
from scipy.optimize import linprog

import polycast as pc
from polycast.base import progress
from polycast.enclosure.reference import build_zero_reference
from polycast.native import threads
from polycast.polynomial.terms import evaluate_monomials
from polycast.regions.budget import Deadline, limit_blas_and_ignore_overflow
from polycast.regions.certify import certificate
from polycast.regions.error_bounder import Constraints
from polycast.regions.error_search import ErrorSearch
from polycast.regions.problem import BoundingProblem
from polycast.tracing.tensor import apply_function

SQUARE = pc.Box([-1, -1], [1, 1])
LINE = pc.Box(-1, 1)


def build_model(f, input_count=1, **options):
    return pc.load_model(f, example=np.full(input_count, 0.5), **options)


def assert_proved(model, q, count=6):
    """The exact error in the pieces is within their bounds, and so is the float64 error."""
    for piece in q.pieces[:: 1 + q.n_pieces // 8]:
        for x in sample_probe_points(piece.box.lower, piece.box.upper, count):
            errors = compute_exact_errors(model, piece.polynomial, x)
            assert all(e <= b for e, b in zip(errors, piece.error_bound, strict=True))
    points = q.box.sample(5000)
    assert (np.abs(model(points) - q(points)) <= q.error_bound).all()
    assert (q.observed_error <= q.error_bound).all()


def test_certify_covers_dropped_term():
    model = build_model(lambda x: (1 + x) ** 2)
    assert 1 <= pc.certify(model, pc.taylor(model, at=[0], order=1), LINE)[0] <= 1.1


@pytest.mark.parametrize("seed", range(8))
def test_certificate_and_bounds_contain_random_graphs(seed):
    model = make_random_model(seed, n_inputs=1 + seed % 2, steps=3, widths=(2, 3, 5))
    center = np.random.default_rng(seed).normal(size=model.n_inputs)
    box, p = pc.Box(center - 0.3, center + 0.5), pc.taylor(model, at=center, order=seed % 4)
    result, ranges = certificate(model, p, box, 0.5, time_limit=2), pc.bounds(model, box, rtol=0.2)
    for x in [
        *sample_probe_points(box.lower, box.upper, 6),
        *result.worst_inputs,
        *ranges.argmin,
        *ranges.argmax,
    ]:
        assert all(np.array(compute_exact_errors(model, p, x)) <= result.error_bound)
        values = np.array(evaluate_graph_exactly(model.graph, x))
        assert all(ranges.lower <= values) and all(values <= ranges.upper)
    worst = np.abs(model(result.worst_inputs) - p(result.worst_inputs)).diagonal()
    assert worst == pytest.approx(result.observed_error)


@pytest.mark.parametrize(
    "bump",
    [
        lambda d: np.exp(-((d * 1e8) ** 2)),
        lambda d: np.maximum(1 - np.abs(d) * 2e8, 0),
        lambda d: (np.tanh(d * 1e10 + 50) - np.tanh(d * 1e10 - 50)) / 2,
    ],
    ids=["gaussian", "relu", "tanh"],
)
def test_proofs_contain_narrow_bump(bump):
    model, top = build_model(lambda x: x / 4 + bump(x - 0.123456789)), [0.123456789]
    assert model(LINE.sample(100_000)).max() <= 0.25
    assert 1 <= pc.certify(model, pc.Polynomial([0, 0.25], [0]), LINE)[0] <= 1.11
    ranges = pc.bounds(model, LINE)
    assert model(top) <= ranges.upper < 1.05 and ranges.argmax[0] == pytest.approx(top, abs=1e-8)
    for q in pc.approximate(model, LINE, order=3), pc.approximate(model, LINE, tol=0.01):
        near = top + np.linspace(-3e-8, 3e-8, 601)[:, None]
        assert (np.abs(model(near) - q(near)) <= q.error_bound).all()
    assert q.error_bound <= 0.01


def test_approximate_is_near_linear_programming_optimum():
    model = make_dense_model(make_random_layers([2, 10, 1], seed=1))
    q = pc.approximate(model, SQUARE, order=4)
    axis = np.cos(np.linspace(0, np.pi, 31))
    points = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    basis, y, ones = evaluate_monomials(points, 4), model(points)[:, 0], np.ones((len(points), 1))
    rows = np.block([[basis, -ones], [-basis, -ones]])
    best = linprog(np.eye(16)[-1], rows, np.r_[y, -y], bounds=(None, None)).fun
    assert q.n_pieces == 1 and best <= q.error_bound[0] <= 1.25 * q.observed_error[0] + 1e-12
    assert q.observed_error[0] <= 1.06 * best
    assert_proved(model, q)


@pytest.mark.parametrize(
    ("model", "tol"),
    [
        (make_dense_model([(3 * w, b) for w, b in make_random_layers([2, 8, 8, 2])]), [1e-3, 1e-2]),
        (make_dense_model(make_random_layers([2, 8, 8, 1]), "relu"), 1e-2),
        (build_model(lambda x: np.clip(np.max(x) + np.sin(x[0]), -1, 0.5), 2), 1e-2),
        (build_model(lambda x: np.where(x[0] > 0.3, x[0], 0.3 + 0 * x[1]), 2), 1e-3),
        (build_model(lambda x: np.linalg.norm(x), 2), 1e-3),
        (build_model(lambda x: x[0] + 0.01 * apply_function(x[1] - 0.1, "step"), 2), 0.01),
        (build_model(lambda x: np.exp(x[0]) * x[1], 2), 1e-11),
    ],
    ids=["tanh", "relu", "clip-max", "where", "norm", "step", "fine"],
)
def test_approximate_proves_tolerance(model, tol):
    q = pc.approximate(model, SQUARE, tol=tol, rotate=False, clip=False)
    assert (q.error_bound <= tol).all() and q.n_pieces < 400
    assert_proved(model, q)


def test_certify_detects_changed_piece():
    model = build_model(lambda x: np.tanh(8 * x))
    q = pc.approximate(model, LINE, order=3, tol=1e-3)
    assert q.order == 3 and q.n_pieces > 2
    assert q.observed_error <= pc.certify(model, q) * 1.001 <= 1.2 * q.error_bound
    coefficients = q.coefficients.copy()
    coefficients[q.piece_of([0.9])[0], 0] += 0.5
    q = q.with_coefficients(coefficients)
    assert pc.certify(model, q) >= 0.499 and pc.certify(model, q, pc.Box(-1, -0.5)) < 2e-3
    with pytest.raises(pc.InputError, match="outside the pieces"):
        pc.certify(model, q, pc.Box(-2, 0))


def test_proofs_infer_input_shape_from_box():
    def f(x):
        return np.maximum(x[0] * x[1], 0)

    assert pc.bounds(f, SQUARE).lower == 0
    q = pc.approximate(f, SQUARE, tol=0.05)
    assert q.observed_error * 0.9 <= pc.certify(f, q) <= 0.055
    assert pc.certify(f, pc.taylor(f, at=[1, 1], order=1, wrt=[1]), pc.Box(0.5, 2)) < 1e-12


def test_piecewise_rejects_point_outside_box():
    q = pc.approximate(build_model(np.exp), pc.Box(-0.5, 0.5), tol=1e-6)
    with pytest.raises(pc.InputError, match="outside the box"):
        q([1.5])
    assert q([0.6], extrapolate=True) == pytest.approx(np.exp(0.6), abs=1e-3)


@pytest.mark.parametrize("ulps", [0, 1, 7])
@pytest.mark.parametrize("free", [0.0, 0.5])
def test_proofs_accept_degenerate_intervals(ulps, free):
    model = make_dense_model(make_random_layers([3, 6, 2]))
    lower = np.array([0.1, -2.0, 300.0])
    box = pc.Box(lower, lower + ulps * np.abs(np.spacing(lower)) + [0, free, 0])
    q, ranges = pc.approximate(model, box, order=3), pc.bounds(model, box)
    assert_proved(model, q)
    p = pc.taylor(model, at=lower + 0.01, order=3)
    bound = pc.certify(model, p, box)
    for x in sample_probe_points(box.lower, box.upper, 4):
        values = np.array(evaluate_graph_exactly(model.graph, x))
        assert all(ranges.lower <= values) and all(values <= ranges.upper)
        assert all(np.array(compute_exact_errors(model, p, x)) <= bound)
    assert free or (ranges.width < 1e-12).all()


def test_certify_keeps_or_varies_fixed_inputs():
    model = build_model(lambda x: x[0] + 10 * x[1] + x[2] ** 2, 3, names=["a", "b", "c"])
    p = pc.taylor(model, at=[0, 2, 0], order=1, wrt=["c", "a"])
    assert pc.certify(model, p, pc.Box([-0.5, -3], [0.5, 3])) == pytest.approx(0.25, rel=0.1)
    assert 10 <= pc.certify(model, p, pc.Box([-3, 1, -0.5], [3, 2, 0.5]))[0] <= 11.3
    permuted = pc.taylor(model, at=[0, 0, 0], order=2, wrt=["c", "a", "b"])
    assert pc.certify(model, permuted, pc.Box([-2] * 3, [2] * 3)) < 1e-11
    with pytest.raises(pc.InputError, match="polynomial's order"):
        pc.certify(model, permuted, pc.Box([-1, -2, -3], [1, 2, 3]))


def test_fix_keeps_bound_through_underflow():
    box = pc.Box([-1e-100, -1], [1e-100, 1])
    q = pc.approximate(lambda x: np.exp(x[0] + x[1]), box, order=4).fix({0: 1e-100})
    for x in -1.0, 0.3, 1.0:
        assert abs(np.exp(x) - q([x])[0]) <= q.error_bound[0] < 1e-3


def test_certify_accepts_very_high_order():
    model = build_model(np.exp)
    assert pc.certify(model, pc.taylor(model, at=[0], order=200), pc.Box(-2, 2)) < 1e-10


def test_bounds_meets_rtol_and_returns_extremal_inputs():
    model = build_model(
        lambda x: [np.sin(3 * x[0]) * np.cos(x[1]), np.abs(x[0] - 0.3) + 0 * x[1]], 2
    )
    ranges = pc.bounds(model, SQUARE, rtol=1e-6)
    assert (ranges.lower <= [-1, 0]).all() and (ranges.upper >= [1, 1.3]).all()
    assert (ranges.width <= np.array([2, 1.3]) * (1 + 1.001e-6)).all()
    assert model(ranges.argmax).diagonal() == pytest.approx(ranges.observed.upper)
    assert ranges.argmin[0] == pytest.approx([-np.pi / 6, 0], abs=3e-3)


@pytest.mark.parametrize(
    "f", [lambda x: 0 * x + 2, lambda x: np.maximum(x - 5, 0), lambda x: x - x]
)
def test_proofs_accept_constant_outputs(f):
    assert pc.bounds(build_model(f), LINE).width < 1e-12
    assert pc.approximate(build_model(f), LINE, tol=1e-9).n_pieces == 1


@pytest.mark.parametrize(
    ("f", "limits", "cause"),
    [
        (lambda x: np.sin(30 * x), {"max_pieces": 2, "order": 3}, "Pieces ran out"),
        (lambda x: np.sin(30 * x), {"time_limit": 1e-9, "order": 3}, "Time ran out"),
        (lambda x: apply_function(x - 0.3, "step"), {}, "jump"),
    ],
)
def test_approximate_budget_error_has_proved_result(f, limits, cause):
    with pytest.raises(pc.BudgetError, match=f"{cause}.*proved error is.*observed error") as caught:
        pc.approximate(build_model(f), LINE, tol=1e-6, **limits)
    assert caught.value.result.error_bound > 1e-6
    assert_proved(build_model(f), caught.value.result)


def test_bounds_timeout_has_proved_result():
    model, box = (
        make_dense_model(make_random_layers([4, 20, 20, 1]), "relu"),
        pc.Box([-3] * 4, [3] * 4),
    )
    with pytest.raises(pc.BudgetError, match="rtol") as caught:
        pc.bounds(model, box, time_limit=1e-9)
    assert caught.value.result.contains(model(box.sample(1000))).all()


@pytest.mark.parametrize(
    ("f", "operation"),
    [
        (lambda x: 1 / (x[0] - 0.3137 * x[1]), "reciprocal"),
        (lambda x: np.tanh(1 / (x[0] - 0.3137)), "reciprocal"),
        (lambda x: np.log(x[0] + 0.5), "log"),
        (lambda x: np.log(x[0] ** 2 + (x[1] - 0.1) ** 2), "log"),
        (lambda x: np.exp(1000 * x[0]), "exp"),
    ],
)
def test_proofs_name_singular_operation(f, operation):
    model, zero = build_model(f, 2), pc.Polynomial([0.0], [0, 0])
    for call in (
        pc.bounds,
        lambda *a: pc.approximate(*a, order=2),
        lambda m, b: pc.certify(m, zero, b),
    ):
        with pytest.raises(pc.SingularityError, match=operation):
            call(model, SQUARE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give order"),
        ({"tol": 1e-16}, "at or below rounding"),
        ({"tol": 0}, "above 0"),
        ({"tol": np.nan}, "above 0"),
        ({"tol": [1, 2]}, "one per output"),
        ({"order": -1}, "whole number"),
        ({"order": 25}, "past the limits"),
        ({"order": 2, "time_limit": "soon"}, "time_limit"),
        ({"tol": 1, "max_pieces": 0}, "max_pieces"),
    ],
)
def test_approximate_rejects_invalid_options(options, message):
    with pytest.raises(pc.PolycastError, match=message):
        pc.approximate(build_model(np.exp), LINE, **options)


def test_proofs_reject_invalid_boxes_and_polynomials():
    model = build_model(np.exp)
    for lower, upper in (1, 0), (np.nan, 1), (0, np.inf):
        with pytest.raises(pc.InputError):
            pc.Box(lower, upper)
    for call in (
        lambda: pc.bounds(model, SQUARE),
        lambda: pc.bounds(model, [0, 1]),
        lambda: pc.bounds(model, LINE, rtol=0),
        lambda: pc.certify(model, pc.Polynomial([1.0], [0])),
        lambda: pc.certify(model, pc.Polynomial([1.0], [0, 0]), LINE),
        lambda: pc.certify(model, pc.Polynomial([[1.0, 2.0]], [0]), LINE),
        lambda: pc.certify(model, np.exp, LINE),
    ):
        with pytest.raises(pc.InputError):
            call()


def test_approximate_is_independent_of_thread_count():
    model = make_dense_model([(3 * w, b) for w, b in make_random_layers([2, 8, 8, 1])])
    with threads.limit_threads(1):
        serial = pc.approximate(model, SQUARE, order=3, tol=1e-3)
    parallel = pc.approximate(model, SQUARE, order=3, tol=1e-3)
    assert serial.n_pieces > 50
    assert np.array_equal(serial.coefficients, parallel.coefficients)
    assert np.array_equal(serial.error_bounds, parallel.error_bounds)


def test_bounds_restores_blas_threads_after_interrupt():
    from threadpoolctl import threadpool_info

    def interrupt(activity, fraction):
        if activity.startswith("Bounding"):
            raise KeyboardInterrupt

    before = threadpool_info()
    with pytest.raises(KeyboardInterrupt), progress.use_listener(interrupt):
        pc.bounds(make_dense_model(make_random_layers([2, 20, 20, 1]), "relu"), SQUARE)
    assert threadpool_info() == before


def test_proofs_are_tight_on_published_networks(shared):
    quad = pc.load_model(shared / "models" / "quad_sigmoid_torch.onnx")
    box = pc.Box([-0.4] * 6 + [0] * 6, [0.4] * 6 + [0] * 6)
    result = certificate(quad, pc.taylor(quad, at=box.center, order=5), box)
    assert (result.error_bound <= 1.1 * result.observed_error).all()
    burgers = pc.load_model(shared / "models" / "pinn_burgers_tanh.onnx")
    q = pc.approximate(burgers, pc.Box([0, -1], [1, 1]), tol=1e-3)
    assert q.n_pieces <= 100 and q.error_bound <= 1e-3
    assert_proved(burgers, q, count=0)


@pytest.fixture
def near_rounding(shared):
    attitude = pc.load_model(shared / "models" / "attitude_sigmoid_torch.onnx")
    lower = np.array([-0.45, -0.55, 0.65, -0.75, 0.85, -0.65])
    box = pc.Box(lower, lower + 0.01)
    p = pc.taylor(attitude, at=box.center, order=5)
    return attitude, p, certificate(attitude, p, box)


@pytest.mark.xfail(strict=True, reason="compiled Taylor models have a rounding floor near 1e-12")
def test_certificate_is_tight_near_rounding(near_rounding):
    *_, result = near_rounding
    assert (result.error_bound <= 1.5 * result.observed_error).all()


def test_certificate_contains_exact_error_near_rounding(near_rounding):
    attitude, p, result = near_rounding
    for j, x in enumerate(result.worst_inputs):
        assert compute_exact_errors(attitude, p, x)[j] <= result.error_bound[j] < 2e-12


def test_certify_matches_inputs_by_name():
    model = build_model(lambda x: x[0] + 10 * x[1], 2, names=["a", "b"])
    box = pc.Box({"b": 0, "a": 0}, {"b": 1, "a": 5})
    b, a = pc.variables([" B (m)", "A"])
    assert pc.certify(model, a + 10 * b, box) < 1e-12
    assert 5 <= pc.certify(model, 10 * b, box) <= 5.5
    b, c = pc.variables(["b", "c"])
    with pytest.raises(pc.InputError, match="p's inputs"):
        pc.certify(model, b + 10 * c, SQUARE)


def test_certify_matches_outputs_by_name():
    model = build_model(lambda x: np.concatenate([x, 2 * x]))
    model = pc.Model(model.graph, output_names=["lift", "drag"])
    assert (
        pc.certify(model, pc.Polynomial([[0, 0], [2, 1]], [0], None, ["drag", "lift"]), LINE)
        < 1e-12
    ).all()
    with pytest.raises(pc.InputError, match="p's outputs"):
        pc.certify(model, pc.Polynomial([[0, 0], [1, 2]], [0], None, ["lift", "thrust"]), LINE)


def test_bounds_matches_box_by_name():
    model = build_model(lambda x: x[0] + 10 * x[1], 2, names=["angle", "rate"])
    ranges = pc.bounds(
        model, pc.Box({"Rate (rad/s)": 0, "angle": 0}, {"Rate (rad/s)": 2, "angle": 1})
    )
    assert ranges.upper == pytest.approx([21])
    with pytest.raises(pc.InputError, match="speed"):
        pc.bounds(model, pc.Box({"speed": 0, "angle": 0}, {"speed": 2, "angle": 1}))


def test_certificate_is_tight_on_relu_network():
    model, box = make_dense_model(make_random_layers([3, 30, 30, 2]), "relu"), pc.Box([-1] * 3, 1)
    points = box.sample(500)
    p = pc.fit(points, model(points), order=3)
    result = certificate(model, p, box, rtol=0.05, time_limit=None)
    assert result.tight and (result.error_bound <= 1.05 * result.observed_error).all()
    for j, x in enumerate(result.worst_inputs):
        assert compute_exact_errors(model, p, x)[j] <= result.error_bound[j]


@pytest.mark.parametrize("function", [np.abs, np.sinh])
def test_error_search_stays_inside_constraints(function):
    """On x0 + x1 <= 0.5, and on a second root box that the constraint leaves empty."""
    model = build_model(lambda x: function(x[0] + x[1] + 1.5), 2)
    lower, upper = np.array([[-1.0, -1], [0.5, 0.5]]), np.ones((2, 2))
    constraints = Constraints(np.ones((1, 2)), np.full((2, 1), -np.inf), np.full((2, 1), 0.5))
    with limit_blas_and_ignore_overflow():
        problem, reference = BoundingProblem(model.graph, SQUARE), build_zero_reference(2, 1)
        search = ErrorSearch(problem, reference, lower, upper, np.zeros(2, int), constraints)
        search.run(lambda observed: observed + 0.02, Deadline(None), "Testing")
    assert search.is_complete and function(2) <= search.bounds[0, 1, 0] <= function(2) + 0.02
    assert search.witnesses[0, 1, 0].sum() <= 0.5
