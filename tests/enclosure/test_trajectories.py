"""Tubes contain closed-form and high-precision solutions, between the steps too, with no slack."""

import mpmath as mp
import numpy as np
import pytest

import polycast as pc
from polycast.enclosure.integration.integrator import FAILED, RUNNING, UNDECIDED
from polycast.enclosure.integration.trajectories import (
    Settings,
    enclose_trajectories,
    prepare_problem,
)
from polycast.enclosure.loops import LoopSystem, Margin, build_time_grid, find_control_instants


def trace_graph(function, input_count):
    return pc.load_model(function, example=np.full(input_count, 0.5)).graph


def enclose_box(system, lower, upper, time, order=3, span_count=1, margins=(), tolerance=0.005):
    lower, upper = np.array([lower], float), np.array([upper], float)
    times = build_time_grid(system, time, margins, span_count)
    problem = prepare_problem(system, times, np.flatnonzero(lower < upper), margins)
    return times, enclose_trajectories(problem, lower, upper, Settings(order, tolerance, 8))


@mp.workprec(100)
def assert_contains(times, result, solution):
    """`solution(t)` is the exact state. Check the times, and points inside every span."""
    assert result.progress["status"][0] == RUNNING
    for k, time in enumerate(times[1:], 1):
        samples = [(result.bounds[0, k], mp.mpf(time))]
        for fraction in (0.13, 0.5, 0.94):
            inside = time + (times[k - 1] - mp.mpf(time)) * fraction
            samples.append((result.span_bounds[0, k - 1], inside))
        for (lower, upper), t in samples:
            for low, value, high in zip(lower, solution(t), upper, strict=True):
                assert low <= value <= high


@pytest.mark.parametrize("order", [1, 2, 5])
@pytest.mark.parametrize(
    ("plant", "solution"),
    [
        (lambda x: x * (1 - x), lambda x, t: 1 / (1 + (1 / x - 1) * mp.exp(-t))),
        (lambda x: np.exp(-x), lambda x, t: mp.log(mp.exp(x) + t)),
        (np.sqrt, lambda x, t: (mp.sqrt(x) + t / 2) ** 2),
        (
            lambda x: -np.maximum(x, 0.25),
            lambda x, t: x * mp.exp(-t) if t < mp.log(4 * x) else (1 + mp.log(4 * x) - t) / 4,
        ),
        (lambda x: np.where(x < 1, 1.0, 0.5), lambda x, t: min(x + t, (1 + x + t) / 2)),
    ],
)
def test_enclose_trajectories_contains_closed_forms(plant, solution, order):
    system = LoopSystem(trace_graph(plant, 1), 1)
    for lower, upper in (0.5, 0.6), (0.5, 0.5):
        times, result = enclose_box(system, [lower], [upper], 2.0, order, span_count=7)
        for start in map(mp.mpf, (lower, upper)):
            assert_contains(times, result, lambda t, start=start: [solution(start, t)])
        assert np.ptp(result.bounds[0, -1]) <= 3 * (upper - lower) + 1e-5


@mp.workprec(70)
def test_enclose_trajectories_contains_mpmath_solution_of_sampled_loop():
    def plant(z, sin=np.sin):
        return [z[1], sin(z[0]) - z[1] * z[1] * z[1] / 4 + z[2]]

    controller = trace_graph(lambda x: -2 * np.tanh(x[:1] + x[1:]), 2)
    system = LoopSystem(trace_graph(plant, 3), 2, controller, period=0.25)
    for half_width in 0.0, 0.125:
        start = np.array([0.5, 0.25])
        times, result = enclose_box(system, start - 2 * half_width, start, 0.625, span_count=4)
        state, pieces = [*map(mp.mpf, start)], []
        for _ in range(3):
            control = -2 * mp.tanh(state[0] + state[1])
            pieces.append(mp.odefun(lambda t, x, u=control: plant([*x, u], mp.sin), 0, state))
            state = pieces[-1](0.25)
        assert_contains(times, result, lambda t, pieces=pieces: pieces[int(4 * t)](t % 0.25))
        assert np.ptp(result.bounds[0, -1], axis=0).max() <= 3 * half_width + 1e-7


def test_enclose_trajectories_does_not_wrap_rotation():
    system = LoopSystem(trace_graph(lambda x: [x[1], -x[0]], 2), 2)
    times, result = enclose_box(system, [0.99, -0.01], [1.01, 0.01], 200 * np.pi, span_count=9)
    assert_contains(times, result, lambda t: [0.99 * mp.cos(t), -0.99 * mp.sin(t)])
    assert np.ptp(result.bounds[0, -1], axis=0).max() <= 0.02 * 1.01


def test_enclose_trajectories_follows_stiff_decay():
    system = LoopSystem(trace_graph(lambda x: -1000 * x, 1), 1)
    times, result = enclose_box(system, [1], [2], 1.0, span_count=100)
    assert_contains(times, result, lambda t: [2 * mp.exp(-1000 * t)])
    assert result.bounds[0, 1, 1, 0] <= 2.01 * np.exp(-10)
    assert np.abs(result.bounds[0, -1]).max() < 1e-100


@pytest.mark.parametrize("is_control_error", [False, True])
def test_enclose_trajectories_covers_switching_signal(is_control_error):
    plant = trace_graph(lambda z: [z[1], z[2] - z[0]], 3)
    system = LoopSystem(plant, 2, disturbance=np.array([[-1.0], [1.0]]))
    if is_control_error:
        system = LoopSystem(plant, 2, trace_graph(lambda x: 0 * x[:1], 2), control_error=np.ones(1))
    lower, upper = enclose_box(system, [0, 0], [0, 0], 2 * np.pi, tolerance=1e-3)[1].bounds[
        0, -1, :, 0
    ]
    assert -4.15 < lower <= -4 and 4 <= upper < 4.15


def test_enclose_trajectories_adds_control_error_at_each_sample():
    plant, controller = trace_graph(lambda z: z[1:], 2), trace_graph(lambda x: -x, 1)
    system = LoopSystem(plant, 1, controller, period=1.5, control_error=np.array([0.25]))
    lower, upper = enclose_box(system, [0], [0], 4.5)[1].bounds[0, -1, :, 0]
    expected = 0.375 * (1 + 0.5 + 0.25)  # x becomes -x / 2 + 1.5 · error
    assert expected <= upper == -lower < expected + 1e-6


def test_enclose_trajectories_stops_before_blow_up():
    result = enclose_box(LoopSystem(trace_graph(np.square, 1), 1), [1], [1], 2.0)[1]
    assert result.progress["status"][0] == FAILED and 0.999 < result.time_reached[0] < 1
    assert np.isinf(result.bounds[0, -1]).all() and np.isinf(result.span_bounds).all()


def test_enclose_trajectories_rejects_non_unique_solutions_at_domain_boundary():
    result = enclose_box(LoopSystem(trace_graph(np.sqrt, 1), 1), [0], [1], 1.0)[1]
    assert result.progress["status"][0] == FAILED and result.time_reached[0] == 0


@pytest.mark.parametrize(("limit", "status"), [(0.2501, RUNNING), (0.2499, UNDECIDED)])
def test_enclose_trajectories_checks_margin_inside_span(limit, status):
    system = LoopSystem(trace_graph(lambda x: [x[1], 0 * x[1] - 2], 2), 2)
    margin = Margin(trace_graph(lambda x: limit - x[:1], 2), 0.0, 1.0)
    result = enclose_box(system, [0, 1], [0, 1], 1.0, margins=[margin])[1]
    assert result.progress["status"][0] == status
    assert result.progress["margin"][0] <= max(limit - 0.25, 0)
    assert result.time_reached[0] <= (1 if status == RUNNING else 0.49)


@pytest.mark.parametrize(
    ("time", "period", "expected"),
    [(0.3, 0.1, [0, 0.1, 0.2, 0.3]), (1.0, 0.3, [0, 0.3, 0.6, 0.9, 1.0])],
)
def test_build_time_grid_counts_periods(time, period, expected):
    system = LoopSystem(trace_graph(np.negative, 1), 1, period=period)
    times = build_time_grid(system, time)
    assert times == pytest.approx(expected) and times[-1] == time
    assert find_control_instants(system, times)[:-1].all()
