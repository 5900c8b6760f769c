"""The search over initial states, without the simulation that normally runs before it."""

import sys

import numpy as np
import pytest

import polycast as pc
from polycast.dynamics import reachability
from polycast.dynamics.reachability import compute_tube, confirm_violation, decide_loop
from polycast.enclosure.loops import LoopSystem, Margin, build_time_grid


def trace_graph(function, input_count):
    return pc.load_model(function, example=np.full(input_count, 0.5)).graph


def decide(system, box, time, condition, start=0.0, **options):
    margins = [Margin(trace_graph(condition, len(box)), start, time)]
    times = build_time_grid(system, time, margins)
    return decide_loop(system, box, times, margins, **{"time_limit": 600} | options)


@pytest.fixture(scope="module")
def wave():
    """y ends at sin(20 x) · x, whose maximum on [0, 0.9] is 0.70862, at x = 0.7104."""
    return LoopSystem(trace_graph(lambda z: [0 * z[0], np.sin(20 * z[0]) * z[0]], 2), 2)


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_decide_loop_splits_until_requirement_is_proved(wave, start):
    verdict = decide(wave, pc.Box([0, 0], [0.9, 0]), 1.0, lambda z: 0.71 - z[1:], start)
    assert verdict.holds and verdict.tube.cell_count > 1 and verdict.time_reached == 1
    assert 0 < verdict.margin <= 0.71 - 0.7086 and verdict.tube.upper[-1, 1] >= 0.7086


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_decide_loop_finds_narrow_violation(wave, start):
    verdict = decide(wave, pc.Box([0, 0], [0.9, 0]), 1.0, lambda z: 0.7085 - z[1:], start)
    x, _ = verdict.counterexample
    assert verdict.holds is False and np.sin(20 * x) * x > 0.7085


def test_decide_loop_margin_ignores_cells_without_bound():
    """The undivided box has no bound on 1 / (x² - x + 0.3), so it checks no margin."""
    plant = trace_graph(lambda z: [0 * z[0], 1 / (z[0] * z[0] - z[0] + 0.3)], 2)
    verdict = decide(LoopSystem(plant, 2), pc.Box([-3, 0], [3, 0]), 1.0, lambda z: 21 - z[1:], 1.0)
    assert verdict.holds and 0 < verdict.margin <= 1


def test_decide_loop_resumes_from_checkpoint(wave, tmp_path, monkeypatch):
    arguments = wave, pc.Box([0, 0], [0.9, 0]), 1.0, lambda z: 0.71 - z[1:]
    first = decide(*arguments, checkpoint=tmp_path / "loop")
    monkeypatch.setattr(reachability._LoopBounder, "bound_cells", None)
    second = decide(*arguments, checkpoint=tmp_path / "loop")
    assert first.holds and second.holds and (first.tube.upper == second.tube.upper).all()


def test_decide_loop_stops_refining_when_only_splits_help(wave, monkeypatch):
    tolerances, enclose_box = [], reachability._LoopSearch.enclose_box

    def record_tolerance(loop, settings):
        tolerances.append(settings.tolerance)
        return enclose_box(loop, settings)

    monkeypatch.setattr(reachability._LoopSearch, "enclose_box", record_tolerance)
    assert decide(wave, pc.Box([0, 0], [0.9, 0]), 1.0, lambda z: 0.71 - z[1:]).holds
    assert len(tolerances) <= 3


def test_decide_loop_refines_steps_for_disturbance():
    plant = trace_graph(lambda z: [z[1], z[2] - z[0]], 3)
    system, box = LoopSystem(plant, 2, disturbance=np.array([[-1.0], [1.0]])), pc.Box(0, [0, 0])
    assert decide(system, box, 2 * np.pi, lambda x: 4.05 - x[:1], 2 * np.pi).holds
    assert decide(system, box, 2 * np.pi, lambda x: 3.99 - x[:1], 2 * np.pi).holds is None


def test_decide_loop_reports_singular_trajectory():
    system = LoopSystem(trace_graph(lambda x: -1 / x, 1), 1)
    with pytest.raises(pc.SingularityError, match=r"no bound after time 0\.49999"):
        decide(system, pc.Box([0.9], [1.1]), 2.0, lambda x: 5 - x)


def test_compute_tube_reports_stiff_plant():
    system = LoopSystem(trace_graph(lambda x: -1e9 * x, 1), 1)
    with pytest.raises(pc.BudgetError, match=r"too stiff.* at time \d"):
        compute_tube(system, pc.Box([1], [2]), np.array([0.0, 1.0]), np.zeros((2, 2, 1)))


@pytest.mark.parametrize(("limit", "is_violated"), [(0.2, True), (0.26, False)])
def test_confirm_violation_needs_negative_margin(limit, is_violated):
    system = LoopSystem(trace_graph(lambda x: [x[1], 0 * x[1] - 2], 2), 2)
    margins = [Margin(trace_graph(lambda x: limit - x[:1], 2), 0.0, 1.0)]
    tube = confirm_violation(system, np.array([0.0, 1.0]), np.array([0.0, 1.0]), margins, 0.5)
    assert (tube is not None) == is_violated


@pytest.mark.parametrize(
    ("name", "holds"), [("pendulum", True), ("tora_remain", True), ("two_link_more", False)]
)
def test_decide_loop_matches_published_verdicts(shared, monkeypatch, name, holds):
    monkeypatch.syspath_prepend(shared / "loops")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    cases = pytest.importorskip("cases")
    case, controller = cases.CASES[name], pc.load_model(shared / "loops" / f"{name}.onnx")
    count = len(case.lower)
    plant = trace_graph(lambda z: case.plant(z[:count], z[count:]), count + controller.n_outputs)
    system = LoopSystem(plant, count, controller.graph, case.period)
    ((condition, start, _),) = case.requirements
    verdict = decide(system, pc.Box(case.lower, case.upper), case.time, condition, start)
    assert verdict.holds is holds
    if holds:
        _, path = cases.simulate(case, controller, cases.sample_starts(case, 200))
        assert (verdict.tube.span_lower[..., None] <= path[10::20]).all()
        assert (path[10::20] <= verdict.tube.span_upper[..., None]).all()
