"""reach and verify_loop as a user calls them, against closed forms and SciPy's integrator."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

import polycast as pc
from polycast.dynamics import Always, AtEnd, Avoid, ClosedLoop, reach, verify_loop
from polycast.dynamics.falsification import Falsifier
from polycast.dynamics.loop_problem import load_problem

CONTROLLER = Path(__file__).parents[2] / "examples" / "pendulum_controller.onnx"
BOX, ORIGIN = pc.Box([0.4, -0.2], [0.6, 0.2]), pc.Box([0, 0], [0, 0])


def pendulum(x, u):
    return np.stack([x[1], 9.81 * np.sin(x[0]) - 0.1 * x[1] + u[0]])


def integrate_sampled(controller, state, period, times):
    """The states at `times`, by SciPy, one period at a time."""
    states = []
    for start in np.arange(0, times[-1] - 1e-9, period):
        u = controller(state)
        solution = solve_ivp(
            lambda t, x, u=u: pendulum(x, u),
            (0, period),
            state,
            dense_output=True,
            rtol=1e-12,
            atol=1e-13,
        ).sol
        states += [solution(t - start) for t in times[len(states) :] if t <= start + period + 1e-9]
        state = solution(period)
    return np.array(states)


def test_reach_contains_sampled_loop_between_instants():
    tube, times = reach(ClosedLoop(pendulum, CONTROLLER, 0.3), BOX, time=1), np.linspace(0, 1, 38)
    assert tube.names == ("angle", "rate") and tube.times[-1] == 1 and tube.tight
    for state in [BOX.lower, BOX.upper, *BOX.sample(2)]:
        path = integrate_sampled(pc.load_model(CONTROLLER), state, 0.3, times)
        assert all(tube.get_bounds(t, t).contains(x) for t, x in zip(times, path, strict=True))
    assert (tube.lower <= tube.observed_lower).all() and (tube.observed_upper <= tube.upper).all()


def test_simulation_matches_scipy():
    problem = load_problem(ClosedLoop(pendulum, CONTROLLER, 0.3), BOX, 1, Always("rate >= -5"))
    simulation = Falsifier(problem.loop.system, BOX, problem.times, problem.margins).simulation
    controller, dense = pc.load_model(CONTROLLER), np.linspace(0, 1, 1001)
    expected = integrate_sampled(controller, simulation.states[0, 5], 0.3, problem.times)
    np.testing.assert_allclose(simulation.states[:, 5], expected, atol=1e-5)
    rates = integrate_sampled(controller, simulation.states[0, 5], 0.3, dense)[:, 1]
    assert simulation.margins[5, 0] == pytest.approx(rates.min() + 5, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"step": lambda x: -x}, np.exp(-1) * np.array([1, 2])),
        ({"step": lambda x, u: u - x, "controls": [[3]]}, 3 - np.exp(-1) * np.array([2, 1])),
        ({"step": lambda x, u: x + u, "controls": lambda x: -2 * x}, np.exp(-1) * np.array([1, 2])),
        ({"step": ClosedLoop(lambda x, u: u, lambda x: -x, 0.3)}, 0.7**3 * 0.9 * np.array([1, 2])),
        ({"step": ClosedLoop(lambda x: x / 2, period=0.25, continuous=False)}, [1 / 16, 1 / 8]),
        ({"step": ClosedLoop(lambda x: 0 * x, disturbance=pc.Box([-1], [2]))}, [0, 4]),
        ({"step": ClosedLoop(lambda x, u: u, lambda x: 0 * x, 0.5, control_error=0.5)}, [0.5, 2.5]),
    ],
)
def test_reach_matches_closed_form(arguments, expected):
    box = reach(box=pc.Box([1], [2]), time=1, **arguments)[-1]
    assert box.lower <= expected[0] and expected[1] <= box.upper
    assert [box.lower[0], box.upper[0]] == pytest.approx(expected, abs=1e-3)


def test_verify_loop_finds_violation_between_control_instants():
    loop = ClosedLoop(lambda x, u: np.stack([x[1], u[0]]), lambda x: 0 * x[:1] - 2, period=1)
    start = pc.Box([0, 1], [0, 1])
    result = verify_loop(loop, start, 1, [AtEnd("abs(x0) <= 0.01"), Always("x0 <= 0.2")])
    assert not result and result.counterexample.tolist() == [0, 1]
    assert result.violated_requirement == 1 and 0.27 < result.violation_time < 0.73
    assert verify_loop(loop, start, 1, [Always("x0 <= 0.251"), Always("x0 <= 0.2", (0.75, 1))])


def test_verify_loop_finds_switching_disturbance():
    loop = ClosedLoop(lambda x, w: np.stack([x[1], w[0] - x[0]]), disturbance=pc.Box([-1], [1]))
    result = verify_loop(loop, ORIGIN, 2 * np.pi, AtEnd("x0 <= 3.8"))
    assert not result.holds and result.tube.lower[-1, 0] > 3.8
    assert result.disturbances[5] == -1 and result.disturbances[-5] == 1
    assert verify_loop(loop, ORIGIN, 2 * np.pi, AtEnd("x0 <= 4.3")).holds


@pytest.mark.parametrize(
    ("requirement", "holds"),
    [
        (Avoid(pc.Box([0.9, 0.9], [2, 2])), True),
        (Avoid(pc.Box([0.7, 0.7], [0.71, 0.71])), False),
        (Avoid(pc.Box([0.7, 0.7], [0.71, 0.71]), during=(1, 2)), True),
        (Avoid(["x0 >= 0.6", "x1 >= 0.9"]), True),
        (Avoid(lambda x: 0.8 - x @ x), True),
        (Always(lambda x: np.stack([1.05 - x @ x, x[0] + 0.3])), False),
        (AtEnd(pc.Box(pd.Series({"x1": 0.8, "x0": -0.5}), pd.Series({"x1": 1, "x0": -0.3}))), True),
    ],
)
def test_verify_loop_decides_each_kind_of_condition(requirement, holds):
    rotation = ClosedLoop(lambda x: np.stack([-x[1], x[0]]))
    assert verify_loop(rotation, pc.Box([0.99, 0], [1.01, 0]), 2, requirement).holds is holds


def test_closed_loop_matches_controller_by_name():
    def compute_rates(x):
        return np.stack([9.81 * np.sin(x[1]) - 0.1 * x[0] + x[3], x[0], 1 + 0 * x[2]])

    plant = pc.load_model(
        compute_rates, example=np.zeros(4), names=["Rate", "angle", "t", "torque"]
    )
    box = pc.Box([-0.2, 0.4, 0], [0.2, 0.6, 0])
    expected = reach(ClosedLoop(pendulum, CONTROLLER, 0.1), BOX, time=0.3)
    tube = reach(ClosedLoop(plant, CONTROLLER, 0.1), box, time=0.3)
    np.testing.assert_allclose(tube.upper[-1], [*expected.upper[-1, ::-1], 0.3], atol=1e-2)


def test_verify_loop_raises_budget_error_with_tube():
    loop, start = ClosedLoop(lambda x: np.stack([-x[1], x[0]])), pc.Box([1, 0], [1, 0])
    with pytest.raises(pc.BudgetError, match="undecided") as caught:  # the margin is exactly 0
        verify_loop(loop, start, 1, Always("x0^2 + x1^2 <= 1", (0.5, 1)), time_limit=None)
    error = pickle.loads(pickle.dumps(caught.value))
    assert -1e-6 < error.margin <= 0 and error.time_reached < 1 and error.tube[0] == start


def test_verify_loop_rejects_requirement_between_discrete_steps():
    loop = ClosedLoop(lambda x: 0.5 * x, continuous=False)
    with pytest.raises(pc.InputError, match="contains no step"):
        verify_loop(loop, pc.Box([1], [2]), 3, Always("x0 >= 100", during=(1.2, 1.8)))


def test_reach_reports_time_of_blow_up():
    with pytest.raises(pc.SingularityError, match=r"after time 0\.9"):
        reach(lambda x: x * x, pc.Box([1], [1]), time=2)


def test_verify_loop_compares_graph_with_source():
    def plant(x):  # tracing cannot see the branch, which only late states take
        return 50 + 0 * x if type(x) is np.ndarray and x[0] > 90 else 10 + 0 * x

    assert verify_loop(ClosedLoop(plant), pc.Box([1], [2]), 1, Always("x0 <= 103"))
    with pytest.raises(pc.UnsupportedError):
        verify_loop(ClosedLoop(plant), pc.Box([1], [2]), 10, Always("x0 <= 103"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": 0}, "period must be positive"),
        ({"time": -1}, "time must be 0 or more"),
        ({"time": 1e9}, "limit"),
        ({"control_error": -1}, "control_error"),
        ({"control_error": [1, 2]}, "control_error"),
        ({"disturbance": pc.Box([0], [1])}, "one for each of the 2 states"),
        ({"names": ["angle", "speed"]}, "do not match"),
        ({"controller": None}, "takes 2 arguments"),
        ({"controller": pc.variables(1)[0]}, "controller takes 1"),
        ({"box": pc.Box([0] * 3, [1] * 3)}, "3"),
        ({"box": [0, 1]}, "must be a Box"),
        ({"continuous": False, "time": 0.25}, "whole number of steps"),
        ({"requirements": []}, "one or more"),
        ({"requirements": ["angle <= 1"]}, "Always"),
        ({"requirements": Always("speed <= 1")}, "'speed'"),
        ({"requirements": Always("angle = 0")}, "equality"),
        ({"requirements": Always("angle <= 1", (0, 2))}, "during"),
        ({"requirements": AtEnd(pc.Box([0], [1]))}, "1 sides"),
    ],
)
def test_verify_loop_rejects_invalid_arguments(options, message):
    options = {"controller": CONTROLLER, "period": 0.1} | options
    box, time = options.pop("box", BOX), options.pop("time", 1)
    requirements = options.pop("requirements", Always("x0 <= 1"))
    with pytest.raises(pc.PolycastError, match=message):
        verify_loop(ClosedLoop(pendulum, **options), box, time, requirements)


@pytest.mark.parametrize("limit", [1, 0.5])
def test_loop_verification_survives_save_and_load(limit, tmp_path):
    requirements = [Always(f"abs(angle) <= {limit}"), Avoid("angle * rate >= 5")]
    result = verify_loop(ClosedLoop(pendulum, CONTROLLER, 0.1), BOX, 0.5, requirements)
    result.save(tmp_path / "result.npz")
    result.tube.save(tmp_path / "tube.npz")
    loaded = pc.load(tmp_path / "result.npz")
    assert repr(loaded) == repr(result) and loaded.holds is (limit == 1)
    for tube in (loaded.tube, pc.load(tmp_path / "tube.npz")):
        for name, value in vars(result.tube).items():
            np.testing.assert_equal(getattr(tube, name), value)
        assert tube.requirements[0].bounds.tolist() == [[-limit, -np.inf], [limit, np.inf]]
        with pytest.raises(ValueError, match="read-only"):
            tube.upper[0] = 0


def test_report_keeps_names_as_text(tmp_path):
    pytest.importorskip("matplotlib")
    loop = ClosedLoop(lambda x: -x, names=["<script>a", "$b$"])
    requirements = [AtEnd(pc.Box([0, -1], [1, 1])), Avoid("<script>a >= 3"), Always("$b$ <= 9")]
    result = verify_loop(loop, BOX, 1, requirements)
    result.report(tmp_path / "loop.html")
    page = (tmp_path / "loop.html").read_text()
    assert "<script" not in page and "&lt;script&gt;a" in page and page.count("<img") == 2
    labels = [text.get_text() for text in result.plot(phase=(0, "$b$")).legends[0].get_texts()]
    assert {"proved tube", "simulations", "goal", "obstacle", "required"} <= set(labels)
