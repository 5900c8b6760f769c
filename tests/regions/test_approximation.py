"""`approximate` with unions, rotations, clips and blends, against 640-bit arithmetic."""

import mpmath as mp
import numpy as np
import pytest
from proof_oracle import BITS, evaluate_graph_exactly, evaluate_polynomial_exactly

import polycast as pc

CUBE = pc.Box([-1, -2, 0], [1, 2, 3])
STAIRS = [pc.Box([k / 3 - 1, k / 2 - 1, 0], [k / 3 - 0.6, k / 2 - 0.4, 1]) for k in range(5)]


def compute_ridge(x):
    return np.tanh(6 * x[0] - 3 * x[1] + 2 * x[2] - 3) + 0.1 * x[1]


def compute_saturated(x):
    return 3 - 2 * np.clip(2 * x[0] * x[1] + x[2] - 1, -1, 0.5)


def compute_two_limits(x):
    inner = np.stack([3 * x[0] + x[1] * x[2], x[1] - 2 * x[0] ** 2])
    return np.minimum(np.maximum(inner, np.array([-1.0, -2.0])), np.array([2.0, 0.5]))


def compute_kink(x):
    return np.abs(x[0] * x[1] - 0.2) + x[2]


def load_function(function):
    return pc.load_model(function, example=np.full(3, 0.5))


@mp.workprec(BITS)
def evaluate_exactly(q, point):
    """Follow the documented meaning of the saved fields, in exact arithmetic."""
    fields, z = q.to_fields(), [mp.mpf(x) for x in point]
    if "rotation_matrix" in fields:
        offsets = [x - origin for x, origin in zip(z, fields["rotation_origin"], strict=True)]
        z = [mp.fdot(row.tolist(), offsets) for row in fields["rotation_matrix"]]

    def evaluate_node(node):
        if node < 0:
            offsets = [z[i] - fields["centers"][-1 - node, i] for i in fields["variables"]]
            return np.array(
                evaluate_polynomial_exactly(fields["coefficients"][-1 - node], q.order, offsets)
            )
        axis, (low, high) = fields["axes"][node], fields["children"][node]
        distance = z[axis] - fields["thresholds"][node]
        weight = 0.5 + distance / fields["overlap"][axis] if fields["blend"] else distance >= 0
        if not 0 < weight < 1:
            return evaluate_node(high if weight > 0 else low)
        return (1 - weight) * evaluate_node(low) + weight * evaluate_node(high)

    values = evaluate_node(0 if q.n_pieces > 1 else -1)
    return values if fields["clip"] is None else np.clip(values, *fields["clip"])


CASES = {
    "rotation": (compute_ridge, CUBE, {}, ("rotation",)),
    "rotated union": (compute_ridge, STAIRS, {"order": 3}, ("rotation", "union")),
    "rotated blend": (compute_ridge, CUBE, {"blend": True}, ("rotation", "blend")),
    "clip": (compute_saturated, CUBE, {}, ("clip",)),
    "clip per output": (compute_two_limits, CUBE, {}, ("clip",)),
    "union": (compute_kink, STAIRS, {"rotate": False}, ("union",)),
    "blend": (compute_kink, CUBE, {"blend": True, "rotate": False, "order": 3}, ("blend",)),
}
TOLERANCE = 0.03


@pytest.fixture(scope="module", params=CASES)
def case(request):
    function, region, options, stages = CASES[request.param]
    model = load_function(function)
    q = pc.approximate(model, region, tol=TOLERANCE, precision="float", **options)
    assert q.stages == stages
    return model, q


def test_approximate_bound_holds_with_stages(case):
    model, q = case
    points = q.representation.region.sample(20_000)
    errors = np.abs(model(points) - q(points))
    assert (errors <= q.error_bound).all() and (q.observed_error <= q.error_bound).all()
    assert (pc.export.c_error_bound(q, "float") <= TOLERANCE).all()
    for point in points[np.argsort(-errors.max(axis=1))[:8]]:
        exact = evaluate_exactly(q, point)
        assert all(np.abs(exact - evaluate_graph_exactly(model.graph, point)) <= q.error_bound)
        assert exact.astype(float) == pytest.approx(q(point), abs=1e-12)


def test_staged_result_survives_save_and_load(case, tmp_path):
    model, q = case
    q.save(tmp_path / "q.npz")
    loaded, points = pc.load(tmp_path / "q.npz"), q.representation.region.sample(100)
    assert np.array_equal(loaded(points), q(points)) and str(loaded) == str(q)
    assert loaded.export("c") == q.export("c") and loaded.proof.model_digest == model.digest


def test_certify_bounds_staged_result_and_detects_change(case):
    model, q = case
    assert (pc.certify(model, q, rtol=0.5) <= 2 * TOLERANCE).all()
    coefficients = q.coefficients.copy()
    coefficients[:, 0] += 0.2
    found = pc.certificate(model, q.with_coefficients(coefficients), rtol=0.5)
    assert (found.error_bound >= found.observed_error).all() and (found.observed_error > 0.17).all()


OPERATIONS = {
    "affine": (lambda q: 1 - q * 3, lambda y, x: 1 - 3 * y),
    "quotient": (lambda q: q / -4, lambda y, x: y / -4),
    "square": (lambda q: q**2, lambda y, x: y**2),
    "sum with a polynomial": (lambda q: q + pc.variables(3)[1], lambda y, x: y + x[:, 1:2]),
    "stack": (lambda q: pc.stack([q, q]), lambda y, x: np.hstack([y, y])),
    "output": (lambda q: q.output(0), lambda y, x: y[:, :1]),
}


def test_algebra_on_staged_result_is_right_or_refused(case):
    _, q = case
    points, refused = q.representation.region.sample(200), set()
    for name, (operate, expect) in OPERATIONS.items():
        try:
            values = operate(q)(points)
        except pc.InputError as error:
            assert "is not supported for a result with" in str(error)
            refused.add(name)
        else:
            assert values == pytest.approx(expect(q(points), points), abs=1e-9), name
    assert not refused & {"affine", "quotient", "output"}
    with pytest.raises(pc.InputError, match="is not supported for a result with"):
        q.statistics()


def test_reductions_of_staged_result_keep_a_true_bound(case):
    model, q = case
    points = q.representation.region.sample(2000)
    for smaller in q.truncate(1), q.drop_small(0.05):
        assert (np.abs(model(points) - smaller(points)) <= smaller.error_bound).all()
    if not {"rotation", "blend"} & set(q.stages):
        section = q.fix({1: 0.05})
        points = section.representation.region.sample(500)
        expected = model(np.insert(points, 1, 0.05, axis=1))
        assert (np.abs(expected - section(points)) <= section.error_bound).all()


def test_jacobian_of_staged_result_equals_differences(case):
    _, q = case
    points = q.representation.region.sample(20)
    if "blend" in q.stages:
        with pytest.raises(pc.InputError, match="blended"):
            q.jacobian(points)
    else:
        steps = [q(points + h, True) - q(points - h, True) for h in 1e-7 * np.eye(3)]
        assert q.jacobian(points) == pytest.approx(np.stack(steps, axis=2) / 2e-7, abs=1e-5)


def test_union_refuses_points_between_boxes_and_ignores_poles_there():
    boxes = [pc.Box(-2, -1), pc.Box(1, 2)]
    q = pc.approximate(lambda x: np.sqrt(x * x - 0.5), boxes, tol=1e-4)
    assert q.contains([[-1.0], [0.0], [1.5], [3.0]]).tolist() == [True, False, True, False]
    assert q([1.5]) == pytest.approx(np.sqrt(1.75), abs=1e-4)
    with pytest.raises(pc.InputError, match="in none of its boxes"):
        q([0.0])


def test_blend_is_continuous_across_splits():
    def measure_jump(blend):
        q = pc.approximate(lambda x: np.exp(3 * x), pc.Box(-1, 1), order=1, tol=0.05, blend=blend)
        at = q.tree.thresholds[:, None]
        return np.abs(q(at + 1e-10) - q(at - 1e-10)).max()

    assert measure_jump(True) < 1e-7 < 1e-3 < measure_jump(False)


@pytest.mark.parametrize("function", [compute_ridge, compute_kink])
@pytest.mark.parametrize("point", [[0.0, 0.0, 1.5], [0.1, 2.0, 0.3]])
def test_through_gives_exact_value(function, point):
    model = load_function(function)
    q = pc.approximate(model, CUBE, tol=0.05, through=point, blend=True)
    assert q(point) == model(point) and q.error_bound <= 0.05
    with pytest.raises(pc.InputError, match="outside the region"):
        pc.approximate(model, CUBE, tol=0.05, through=[9, 9, 9])


def test_approximate_keeps_few_terms_and_rotation_is_smaller():
    q = pc.approximate(lambda x: x[0] ** 3 + x[1] * x[2], pc.Box([-1] * 6, 1), tol=1e-6)
    assert q.n_pieces == 1 and np.count_nonzero(q.coefficients) <= 8 < q.n_terms
    rotated, plain = (
        pc.approximate(compute_ridge, CUBE, tol=0.1, rotate=rotate) for rotate in (True, False)
    )
    assert 5 * rotated.estimate_cost().byte_count < plain.estimate_cost().byte_count


def test_rotation_is_not_used_where_model_is_undefined_past_box():
    q = pc.approximate(
        lambda x: compute_ridge(x) + 1e-3 * np.sqrt(x + np.array([1.01, 2.01, 0.01])).sum(),
        CUBE,
        tol=0.2,
    )
    assert "rotation" not in q.stages and q.error_bound <= 0.2
