"""Properties, against models whose answers are known."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from networks import make_dense_model, make_random_layers
from proof_oracle import evaluate_graph_exactly

import polycast as pc
from polycast.graph.evaluate import evaluate_graph
from polycast.importers import MismatchError
from polycast.regions.gradients import Tape

SQUARE = "(assert (and (<= -0.3 X_0) (<= X_0 0.7) (<= 0.1 X_1) (<= X_1 1)))"
UNIT_SQUARE = pc.Box([0, 0], [1, 1])


def model(x):
    return np.stack([x[0] + x[1], x[0] - x[1], np.sin(5 * x[0]) * x[1]])


def load_float32(function, input_count=1):
    loaded = pc.load_model(function, example=np.zeros(input_count))
    loaded.input_dtype = np.dtype(np.float32)
    return loaded


@pytest.fixture
def write(tmp_path):
    def write_property(text, input_count=2, sort="Real"):
        declarations = "".join(f"(declare-const X_{i} {sort})" for i in range(input_count))
        (tmp_path / "p.vnnlib").write_text(declarations + text)
        return tmp_path / "p.vnnlib"

    return write_property


@pytest.mark.parametrize(
    ("condition", "is_unsafe"),
    [
        ("(>= Y_0 1.701)", None),
        ("(>= Y_0 1.699)", lambda x, y: y[0] >= 1.699),
        ("(> -0.199 Y_0)", lambda x, y: y[0] < -0.199),
        ("(<= Y_0 Y_1)", None),
        ("(>= Y_2 1.0001)", None),
        ("(>= Y_2 0.9999)", lambda x, y: y[2] >= 0.9999),
        ("(and (>= Y_0 1.5) (>= Y_1 0))", None),  # each alone can hold
        ("(and (>= Y_0 1.3) (>= Y_1 0))", lambda x, y: y[0] >= 1.3 and y[1] >= 0),
        ("(or (and (>= Y_0 1.5) (>= Y_1 0)) (<= Y_1 -1.31))", None),
        ("(or (and (>= Y_0 1.5) (>= Y_1 0)) (<= Y_1 -1.29))", lambda x, y: y[1] <= -1.29),
        ("(<= (+ (* 0.5 Y_0) (* Y_1 0.5) 1) (- 1 0.301))", None),
        ("(>= (- Y_0 Y_1 (- 1)) 2.99)", lambda x, y: y[0] - y[1] >= 1.99),
        ("(not (<= -0.21 Y_0 1.71))", None),
        ("(not (=> (>= Y_0 1.3) (< Y_1 0)))", lambda x, y: y[0] >= 1.3 and y[1] >= 0),
        ("(<= Y_0 X_0)", None),
        ("(and (<= X_0 X_1) (>= Y_1 0.001))", None),
        ("(and (<= X_0 X_1) (>= Y_1 -0.001))", lambda x, y: x[0] <= x[1] and y[1] >= -0.001),
        ("(and (= (+ X_0 X_1) 1) (>= Y_1 0.401))", None),
        ("(and (= (+ X_0 X_1) 1) (>= Y_1 0.39))", lambda x, y: sum(x) == pytest.approx(1, 1e-15)),
    ],
)
def test_verify_decides_vnnlib_condition(write, condition, is_unsafe):
    result = pc.verify(model, write(f"{SQUARE} (assert {condition})"))
    assert bool(result) == result.holds == (is_unsafe is None)
    if is_unsafe is not None:
        x0, x1 = map(Fraction, result.counterexample)
        assert Fraction("-0.3") <= x0 <= Fraction("0.7") and Fraction("0.1") <= x1 <= 1
        assert is_unsafe(result.counterexample, model(result.counterexample))
        assert result.outputs == pytest.approx(model(result.counterexample))


def test_verify_gives_each_box_its_own_condition(write):
    text = """(assert (= X_1 0.1)) (assert (or (and (>= X_0 0) (<= X_0 1) (>= Y_0 1.2))
        (and (>= X_0 5) (<= X_0 4) (>= Y_0 0)) (and (>= X_0 2) (<= X_0 3) (<= Y_0 {}))
        (and (>= X_0 2) (<= X_0 3) (>= Y_1 9) (>= Y_2 0))))"""
    assert pc.verify(model, path=write(text.format(2)))
    assert 2 <= pc.verify(model, write(text.format(2.2))).counterexample[0] <= 2.1


def test_verify_finds_narrow_violation(write):
    def bump(x):
        return np.exp(-((1e5 * (x[0] - 0.123456)) ** 2)) + 0 * x[1]

    result = pc.verify(bump, write(f"{SQUARE} (assert (>= Y_0 0.5))"))
    assert result.counterexample[0] == pytest.approx(0.123456, abs=1e-5)


@pytest.mark.parametrize("condition", ["(>= Y_0 1.7)", "(> Y_0 1.7)"])
def test_verify_leaves_rounded_tie_undecided(write, condition):
    with pytest.raises(pc.BudgetError, match="neither proved nor broken") as caught:
        pc.verify(model, write(f"{SQUARE} (assert {condition})"))
    progress = caught.value.result
    assert 0 <= progress.bound < 1e-12 and progress.undecided_fraction < 1e-20
    assert not progress.is_timeout


def test_verify_reports_progress_on_timeout():
    network = make_dense_model(make_random_layers([4, 30, 30, 1]), "relu")
    box = pc.Box([-3] * 4, 3)
    peak = network(box.sample(20_000)).max()
    with pytest.raises(pc.BudgetError) as caught:
        pc.verify(network, box, f"y0 <= {peak + 1}", time_limit=1e-9)
    progress = caught.value.result
    assert progress.is_timeout and progress.observed < 0 < progress.bound < np.inf
    assert 0 < progress.undecided_fraction <= 1


def test_verify_keeps_counterexample_inside_strict_bounds(write):
    result = pc.verify(lambda x: x, write("(assert (< 0 X_0 1)) (assert (>= Y_0 0.9999999))", 1))
    assert 0.9999999 <= result.counterexample[0] < 1


@pytest.mark.parametrize(("threshold", "expected"), [(0.1, None), (-0.1, [0, 1])])
def test_verify_takes_integer_inputs_at_integers(write, threshold, expected):
    path = write(f"(assert (<= -2.5 X_0 3.5)) (assert (>= Y_0 {threshold}))", 1, "Int")
    result = pc.verify(lambda x: x * (1 - x), path)
    assert result.holds if expected is None else result.counterexample[0] in expected


@pytest.mark.parametrize("bounds", ["(<= 0 X_0 0.3)", "(< 0 X_0 0.5)", "(<= -1 X_0 0.1)"])
def test_verify_gives_counterexample_in_input_type(write, bounds):
    upper = Fraction(bounds[:-1].split()[-1])
    path = write(f"(assert {bounds}) (assert (>= Y_0 {float(upper) - 1e-7}))", 1)
    (x,) = pc.verify(load_float32(lambda x: x), path).counterexample
    assert np.float32(x) == x and upper - Fraction(1, 10**7) <= x < upper


def test_verify_rejects_counterexample_between_values_of_input_type(write):
    path = write("(assert (<= 0.69 X_0 0.7)) (assert (>= Y_0 0.699999999))", 1)
    with pytest.raises(pc.BudgetError):  # the last float32 in the box is 0.69999999
        pc.verify(load_float32(lambda x: x), path, time_limit=0.05)


@pytest.mark.parametrize(
    ("function", "requirement", "holds"),
    [
        (lambda x: np.maximum(x[0] - x[1], 0), "y0 >= 0", True),
        (lambda x: np.maximum(x[0] - x[1], 0), "y0 > 0", False),
        (lambda x: 2 * np.maximum(x - 0.5, 0), "y0 + y1 >= 0", True),
        (lambda x: np.maximum(np.abs(x[0] - x[1]) - x[0] - x[1] - 0.01, 0), "y0 = 0", True),
        (lambda x: np.clip(3 * x[0] - x[1], -0.1, 0.1), "-0.1 <= y0 <= 0.1", True),
        (lambda x: np.clip(3 * x[0] - x[1], -0.1, 0.1), "y0 <= 0.0999999999", False),
    ],
)
def test_verify_decides_threshold_met_exactly(function, requirement, holds):
    assert pc.verify(function, UNIT_SQUARE, requirements=requirement).holds == holds


def test_verify_reads_names_boxes_and_nonlinear_requirements():
    named = pc.load_model(model, example=np.zeros(2), names=["a", "b"])
    box = pc.Box({"b": 2, "a": 0}, {"b": 3, "a": 1})
    assert pc.verify(named, box=box, requirements=["y1 <= -0.99", "y0 >= b - 0.01"])
    assert pc.verify(named, box, pc.Box([1.9, -3.1, -3.1], [4.1, -0.9, 3.1]))
    assert pc.verify(named, box, "y0^2 - y1^2 <= 4*a*b + 0.01")
    assert pc.verify(named, [box, pc.Box([5, 5], [6, 6])], "abs(y1) <= 3.01")
    result = pc.verify(named, box, "y0 <= 3.5", assumptions=["a*b <= 2"])
    assert (
        result.outputs.shape == (3,)
        and result.outputs[0] > 3.5
        and result.counterexample.prod() <= 2
    )
    assert pc.verify(named, box, "y0 <= 3.67", assumptions="a*b <= 2")


@pytest.mark.parametrize("requirements", ["x1 <= 0.5", ["x1 <= 0.5", "y0 <= 9"]])
def test_verify_finds_violation_of_requirement_on_inputs(requirements):
    assert pc.verify(model, UNIT_SQUARE, requirements).counterexample[1] > 0.5
    assert pc.verify(model, pc.Box([0, 0], [1, 0.5]), requirements)


def test_verify_finds_box_that_is_wholly_unsafe(write):
    result = pc.verify(model, write(f"{SQUARE} (assert (or (>= Y_0 9) (> X_1 0.9)))"))
    assert result.counterexample[1] > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs requirements"),
        ({"requirements": []}, "empty"),
        ({"requirements": 3}, "must be text"),
        ({"requirements": "y7 <= 1"}, "y7"),
        ({"requirements": "y0 <= 1", "assumptions": "x0 >= 2"}, "No point"),
        ({"requirements": "y0 <= 1", "box": UNIT_SQUARE}, "one box"),
    ],
)
def test_verify_rejects_invalid_requirements(arguments, message):
    with pytest.raises(pc.InputError, match=message):
        pc.verify(model, UNIT_SQUARE, **arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no condition"),
        ("(assert (>= Y_3 0))", "has 3 outputs"),
        ("(declare-const Y_0 Real) (assert (>= Y_0 9))", "has 3 outputs"),
        ("(declare-const X_2 Real) (assert (= X_2 0)) (assert (>= Y_0 9))", "has 2 inputs"),
    ],
)
def test_verify_rejects_property_of_another_model(write, text, message):
    with pytest.raises(pc.InputError, match=message):
        pc.verify(pc.load_model(model, example=np.zeros(2)), write(SQUARE + text))


def test_verify_names_singularity():
    with pytest.raises(pc.SingularityError, match="reciprocal"):
        pc.verify(lambda x: np.sin(1 / (x[0] - 0.3)) + x[1], UNIT_SQUARE, "y0 <= 3")


def test_verify_compares_graph_with_source():
    def deceptive(x):
        return x + 50 * (x > 0.6) if isinstance(x, np.ndarray) else x

    with pytest.raises(MismatchError):
        pc.verify(pc.load_model(deceptive, example=[-9.0]), pc.Box(0, 1), "y0 <= 2")


@pytest.mark.parametrize("seed", range(6))
def test_verify_agrees_with_exact_maximum(seed):
    """With one input, a ReLU layer has its extremes at the ends or at the kinks."""
    layers = make_random_layers([1, 12, 1], seed)
    network, kinks = make_dense_model(layers, "relu"), -layers[0][1] / layers[0][0][0]
    peak = max(
        evaluate_graph_exactly(network.graph, [x])[0] for x in [-2, 2, *kinks[abs(kinks) < 2]]
    )
    assert pc.verify(network, pc.Box(-2, 2), f"y0 <= {float(peak) + 1e-9}")
    result = pc.verify(network, pc.Box(-2, 2), f"y0 <= {float(peak) - 1e-9}")
    assert evaluate_graph_exactly(network.graph, result.counterexample)[0] > float(peak) - 1e-9


def test_verify_splits_neurons_and_climbs_gradients_with_many_inputs():
    network, box = (
        make_dense_model(make_random_layers([200, 10, 1]), "relu"),
        pc.Box([-0.1] * 200, 0.1),
    )
    ranges = pc.bounds(network, box, rtol=0.01)
    assert pc.verify(network, box, f"y0 <= {ranges.upper[0] + 0.01 * ranges.width[0]}")
    threshold = ranges.observed.upper[0] - 0.02 * ranges.width[0]
    assert network(pc.verify(network, box, f"y0 <= {threshold}").counterexample) > threshold


def test_verify_resumes_on_executor(tmp_path):
    network, box = make_dense_model(make_random_layers([3, 20, 20, 2]), "relu"), pc.Box([-2] * 3, 2)
    requirement = f"y0 - y1 <= {np.subtract(*network(box.sample(500)).T).max()}"
    expected = pc.verify(network, box, requirement).counterexample
    for _ in range(2):
        with ThreadPoolExecutor(2) as pool:
            result = pc.verify(network, box, requirement, executor=pool, checkpoint=tmp_path / "c")
        assert np.array_equal(result.counterexample, expected)


def test_compute_gradients_matches_differences():
    def function(x):
        return np.stack([np.tanh(x @ [1, 2.0]) * x[0], np.stack([x[0], x[1], -x[0]]).max()])

    graph = pc.load_model(function, example=np.ones(2)).graph
    points = np.random.default_rng(0).normal(size=(9, 2))
    steps = [
        evaluate_graph(graph, points + h) - evaluate_graph(graph, points - h)
        for h in 1e-6 * np.eye(2)
    ]
    gradients = Tape(graph, points).compute_gradients(np.tile([1.0, 3], (9, 1)))
    assert gradients == pytest.approx((np.array(steps) @ [1, 3]).T / 2e-6, abs=1e-5)


def test_verify_decides_published_instances(shared):
    acas, lyapunov = shared / "verification/acasxu", shared / "verification/lyapunov"
    assert pc.verify(acas / "1_1.onnx", acas / "prop_1.vnnlib")
    assert not pc.verify(acas / "5_3.onnx", acas / "prop_2.vnnlib")
    name = "pendulum_output_feedback"
    assert pc.verify(lyapunov / f"{name}.onnx", lyapunov / f"{name}_2.vnnlib")


def test_verify_rejects_normalised_box_for_nnet_model(write, tmp_path):
    lines = "1,1,1,1", "1,1", "0", "100", "1200", "650,0", "1100,1", "1", "0"
    (network := tmp_path / "m.nnet").write_text("\n".join(lines))  # y = (x - 650) / 1100
    text = "(assert (and (>= X_0 {}) (<= X_0 {}) (>= Y_0 0.4)))"
    assert not pc.verify(network, write(text.format(1145, 1200), 1))
    with pytest.raises(pc.InputError, match="raw units"):
        pc.verify(network, write(text.format(0.45, 0.5), 1))
    for call in (pc.bounds, pc.approximate):
        with pytest.raises(pc.InputError, match="raw units"):
            call(network, pc.Box(0.45, 0.5), 1)
