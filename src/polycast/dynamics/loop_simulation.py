"""Floating-point simulation of many trajectories of a loop at once. Nothing here is proved."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.dynamics.events import interpolate_steps
from polycast.dynamics.packing import pack_graph
from polycast.enclosure.loops import LoopSystem, Margin, find_control_instants
from polycast.graph.evaluate import evaluate_graph

MAX_EXTRA_STEPS = 20_000  # beyond 20 for each span; past them the simulation stops
MIN_RELATIVE_STEP = 1e-10  # of the horizon; a shorter step means a blow-up
MAX_BUFFERED_VALUES = 100_000  # of the states whose margins are evaluated together

# Dormand and Prince's pair of order 5. The last stage is at the end of the step.
_STAGE_WEIGHTS = np.array([
    [1 / 5, 0, 0, 0, 0, 0],
    [3 / 40, 9 / 40, 0, 0, 0, 0],
    [44 / 45, -56 / 15, 32 / 9, 0, 0, 0],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729, 0, 0],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656, 0],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
])  # fmt: skip
_ERROR_WEIGHTS = np.array(
    [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]
)


class Scenarios(NamedTuple):
    """Initial states, and signals that are constant on each span between two times."""

    states: Floats  # (count, states)
    disturbances: Floats | None = None  # (spans, count, disturbances); None for the centre
    control_errors: Floats | None = None  # (spans, count, controls); None for zero

    def select_rows(self, rows: Indices) -> Scenarios:
        signals = [None if signal is None else signal[:, rows] for signal in self[1:]]
        return Scenarios(self.states[rows], *signals)


class Simulation(NamedTuple):
    """`states` is NaN past `time_reached`, which is short of the horizon after a blow-up."""

    states: Floats  # (times, count, states)
    margins: Floats  # (count, requirements): the least value, or inf if the span was not reached
    margin_times: Floats  # (count, requirements): when it was attained
    time_reached: float
    step_count: int


def sample_box(lower: Floats, upper: Floats, count: int, seed: int = 0) -> Floats:
    """Seeded points: the centre, then points inside the box, on its faces and at its corners."""
    rng = np.random.default_rng(seed)
    fractions = rng.random((count, len(lower)))
    is_on_face = rng.random(fractions.shape) < np.linspace(-0.5, 2, count)[:, None]
    fractions = np.where(is_on_face, fractions.round(), fractions)
    free = np.flatnonzero(lower < upper)
    if 2 ** len(free) <= count // 2:
        corners = (np.arange(2 ** len(free))[:, None] >> np.arange(len(free))) & 1
        fractions[-len(corners) :, free] = corners
    fractions[0] = 0.5
    return np.clip((1 - fractions) * lower + fractions * upper, lower, upper)


@np.errstate(all="ignore")
def simulate_loop(
    system: LoopSystem,
    scenarios: Scenarios,
    times: Floats,
    margins: Sequence[Margin] = (),
    *,
    rtol: float = 1e-6,
    policy: Callable[[Floats], Floats] | None = None,
    limits: Floats | None = None,
    max_steps: int | None = None,
) -> Simulation:
    """Simulate until the last of `times`, which include every control instant.

    `policy` stands in for the system's controller. The simulation stops early if a trajectory
    blows up or leaves the (2, states) `limits`, or after `max_steps`.
    """
    simulator = _Simulator(system, scenarios, times, rtol, policy)
    simulator.max_steps = max_steps or simulator.max_steps
    monitor = _MarginMonitor(margins, len(scenarios.states), system.continuous)
    states = np.full((len(times), *scenarios.states.shape), np.nan)
    state = states[0] = scenarios.states
    time = 0.0
    monitor.record(time, state, 0 * state)
    for span in range(len(times) - 1):
        for time, state, rate in simulator.iterate_steps(span, states[span]):
            monitor.record(time, state, rate)
        if time < times[span + 1]:
            break
        states[span + 1] = state
        if limits is not None and not ((limits[0] <= state) & (state <= limits[1])).all():
            break
    monitor.evaluate_buffer()
    return Simulation(
        states, monitor.minima, monitor.minimum_times, float(time), simulator.step_count
    )


class _Simulator:
    """All trajectories take the same steps, which the least accurate one chooses."""

    def __init__(
        self,
        system: LoopSystem,
        scenarios: Scenarios,
        times: Floats,
        rtol: float,
        policy: Callable[[Floats], Floats] | None,
    ) -> None:
        self.system, self.scenarios, self.times, self.rtol = system, scenarios, times, rtol
        self.plant, self.policy = pack_graph(system.plant), policy
        if policy is None and (controller := system.controller) is not None:
            self.policy = lambda state: evaluate_graph(controller, state)
        self.is_sampled = system.sample_period is not None
        self.is_instant = find_control_instants(system, times)
        count, n = scenarios.states.shape
        self.inputs = np.zeros((count, system.plant.n_inputs))
        ends = [n, n + system.control_count]
        self.state, self.controls, self.disturbance = np.hsplit(self.inputs, ends)
        if system.disturbance is not None:
            self.disturbance[:] = system.disturbance.mean(axis=0)
        self.control_error: Floats | float = 0.0
        self.rates = np.empty((len(_ERROR_WEIGHTS), count, n))
        self.step_size, self.step_count = np.inf, 0
        self.max_steps = MAX_EXTRA_STEPS + 20 * len(times)
        self.instant_count, self.peak = 0, np.zeros(n)

    def evaluate_plant(self, state: Floats) -> Floats:
        self.state[:] = state
        if self.policy is not None and not self.is_sampled:
            self.controls[:] = self.policy(state) + self.control_error
        return evaluate_graph(self.plant, self.inputs)

    def set_inputs(self, span: int, state: Floats) -> None:
        if self.scenarios.disturbances is not None:
            self.disturbance[:] = self.scenarios.disturbances[span]
        if self.is_sampled and not self.is_instant[span]:
            return
        if self.scenarios.control_errors is not None:
            self.control_error = self.scenarios.control_errors[span]
        if self.system.schedule is not None:
            self.controls[:] = self.system.schedule[self.instant_count]
        elif self.policy is not None and self.is_sampled:
            self.controls[:] = self.policy(state) + self.control_error
        self.instant_count += 1

    def iterate_steps(self, span: int, state: Floats) -> Iterator[tuple[float, Floats, Floats]]:
        """Yield (time, state, rate) at the start of the span and after each step."""
        time, stop = self.times[span : span + 2].tolist()
        self.set_inputs(span, state)
        rates, flat_rates = self.rates, self.rates.reshape(len(self.rates), -1)
        rates[0] = self.evaluate_plant(state)
        if not np.isfinite(rates[0]).all():
            return
        if not self.system.continuous:
            yield stop, rates[0].copy(), rates[0]
            return
        yield time, state, rates[0].copy()
        while time < stop and self.step_count < self.max_steps:
            self.step_count += 1
            part_count = max(1, np.ceil((stop - time) / self.step_size))
            h = (stop - time) / part_count
            for stage, weights in enumerate(h * _STAGE_WEIGHTS, 1):
                end = state + weights[:stage].dot(flat_rates[:stage]).reshape(state.shape)
                rates[stage] = self.evaluate_plant(end)
            errors = np.abs(_ERROR_WEIGHTS.dot(flat_rates)).reshape(state.shape).max(axis=0)
            sizes = np.maximum(np.abs(state), np.abs(end)).max(axis=0)
            # A state that stays at 0 holds only the rounding errors of the others.
            scale = sizes + 1e-4 * self.peak + 1e-7 * sizes.max() + 1e-300
            error = np.nan_to_num(h * (errors / scale).max() / self.rtol, nan=np.inf)
            self.step_size = h * min(5.0, max(0.2, 0.9 * (error + 1e-300) ** -0.2))
            if error <= 1:
                time, state, rates[0] = stop if part_count == 1 else time + h, end, rates[-1]
                self.peak = np.maximum(self.peak, sizes)
                self.step_size = max(self.step_size, 10 * MIN_RELATIVE_STEP * self.times[-1])
                yield time, state, rates[0].copy()
            elif h < MIN_RELATIVE_STEP * self.times[-1]:
                return


class _MarginMonitor:
    """Keeps the least margins, at the ends of each step and at three times inside it."""

    def __init__(self, margins: Sequence[Margin], count: int, is_continuous: bool) -> None:
        self.margins = margins
        self.fractions = np.linspace(0, 1, 5 if is_continuous else 2)
        self.minima = np.full((count, len(margins)), np.inf)
        self.minimum_times = np.zeros(self.minima.shape)
        self.buffer: list[tuple[float, Floats, Floats]] = []

    def record(self, time: float, state: Floats, rate: Floats) -> None:
        if self.margins:
            self.buffer.append((time, state, rate))
        if len(self.buffer) * state.size > MAX_BUFFERED_VALUES:
            self.evaluate_buffer()

    def evaluate_buffer(self) -> None:
        if not self.buffer:
            return
        times, states, rates = map(np.array, zip(self.buffer[0], *self.buffer, strict=True))
        del self.buffer[:-1]
        for index, margin in enumerate(self.margins):
            span = margin.covers(times)
            sample_times, samples = times[span], states[span]
            if len(sample_times) > 1:
                samples = interpolate_steps(sample_times, samples, rates[span], self.fractions)
                offsets = np.outer(np.diff(sample_times), self.fractions)
                sample_times = (sample_times[:-1, None] + offsets).ravel()
            if not len(sample_times):
                continue
            values = evaluate_graph(margin.graph, samples.reshape(-1, states.shape[2])).min(axis=1)
            values = np.where(np.isnan(values), np.inf, values).reshape(len(sample_times), -1)
            is_lower = values.min(axis=0) < self.minima[:, index]
            self.minima[is_lower, index] = values.min(axis=0)[is_lower]
            self.minimum_times[is_lower, index] = sample_times[values.argmin(axis=0)][is_lower]
