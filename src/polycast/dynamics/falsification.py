"""Searches by simulation for a scenario that violates a requirement. It proves nothing.

A scenario is a point of [-1, 1]^d: the initial state, then the disturbance and the control error
on each of a few segments of the horizon.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.dynamics.loop_simulation import (
    Scenarios,
    Simulation,
    sample_box,
    simulate_loop,
)
from polycast.enclosure.loops import LoopSystem, Margin, find_control_instants
from polycast.polynomial.box import Box

SAMPLE_COUNT = 64
MAX_SIMULATED_VALUES = 20_000_000  # times × trajectories × states
MAX_SEGMENTS = 32
MAX_SIGNAL_VALUES = 256  # of one scenario
DESCENT_STEPS = np.array([2, 1, 0.5, 0.25, 0.1, 0.03, 0.01])
DIFFERENCE_STEP = 1e-3


class Candidate(NamedTuple):
    """One scenario, and the least simulated margin of one requirement in it."""

    point: Floats
    requirement: int
    margin: float
    time: float


class Falsifier:
    """Samples scenarios on construction; `descend` then lowers the margin of the worst."""

    def __init__(
        self,
        system: LoopSystem,
        box: Box,
        times: Floats,
        margins: Sequence[Margin] = (),
        *,
        count: int = SAMPLE_COUNT,
        rtol: float = 1e-6,
    ) -> None:
        self.system, self.box, self.times, self.margins = system, box, times, margins
        self.rtol = rtol
        disturbance = np.empty((2, 0)) if system.disturbance is None else system.disturbance
        error = np.empty(0) if system.control_error is None else system.control_error
        self.signal_bounds = np.hstack([disturbance, [-error, error]])
        self.disturbance_count, width = disturbance.shape[1], self.signal_bounds.shape[1]
        spans = np.arange(len(times) - 1)
        self.segment_count = max(
            1, min(len(spans), MAX_SEGMENTS, MAX_SIGNAL_VALUES // (width or 1))
        )
        self.segments = spans * self.segment_count // max(1, len(spans))
        # A control error is held from one control instant to the next.
        is_set = find_control_instants(system, times)[:-1] | (system.sample_period is None)
        self.holds = np.maximum.accumulate(spans * is_set)
        count = max(2, min(count, MAX_SIMULATED_VALUES // (len(times) * len(box))))
        extents = (box.lower < box.upper).astype(np.float64)
        signals = sample_box(-np.ones(width * self.segment_count), np.ones(1), count, seed=1)
        signals[1::2] = np.tile(signals[1::2, :width], self.segment_count)  # half are constant
        self.points = np.hstack([sample_box(-extents, extents, count), signals])
        self.simulation = self.simulate_points(self.points)

    @property
    def has_signals(self) -> bool:
        return bool(self.signal_bounds.size)

    def build_scenarios(self, points: Floats) -> Scenarios:
        n, k = len(self.box), self.disturbance_count
        states = _map_to_bounds(points[:, :n], self.box.lower, self.box.upper)
        if not self.has_signals:
            return Scenarios(states)
        by_segment = points[:, n:].reshape(len(points), self.segment_count, -1).swapaxes(0, 1)
        signals = _map_to_bounds(by_segment, *self.signal_bounds)[self.segments]
        return Scenarios(
            states,
            signals[..., :k] if k else None,
            signals[self.holds, :, k:] if k < signals.shape[2] else None,
        )

    def simulate_points(self, points: Floats) -> Simulation:
        scenarios = self.build_scenarios(points)
        return simulate_loop(self.system, scenarios, self.times, self.margins, rtol=self.rtol)

    def rank_candidates(self) -> list[tuple[float, Candidate]]:
        """Each requirement's worst sample, with its margin in units of the samples' spread."""
        ranked = []
        for index, margins in enumerate(self.simulation.margins.T):
            if np.isfinite(margins).all():
                candidate = _select_worst(self.points, self.simulation, index)
                ranked.append((candidate.margin / (float(np.ptp(margins)) + 1e-300), candidate))
        return sorted(ranked, key=lambda item: item[0])

    def descend(self, candidate: Candidate, max_rounds: int) -> Candidate:
        """Projected descent on one requirement's margin, with finite-difference gradients."""
        for _ in range(max_rounds):
            point = candidate.point
            steps = np.where(point > 0, -DIFFERENCE_STEP, DIFFERENCE_STEP)
            probes = np.vstack([point, point + np.diag(steps)])
            margins = self.simulate_points(probes).margins[:, candidate.requirement]
            if not np.isfinite(margins).all():
                break
            gradient = (margins[1:] - margins[0]) / steps
            gradient[point * np.sign(gradient) <= -1] = 0  # blocked by a face of the cube
            if not gradient.any():
                break
            directions = np.stack([np.sign(gradient), gradient / np.abs(gradient).max()])
            trials = (point - DESCENT_STEPS[:, None, None] * directions).clip(-1, 1)
            trials = trials.reshape(-1, len(point))
            best = _select_worst(trials, self.simulate_points(trials), candidate.requirement)
            if not best.margin < candidate.margin - 1e-3 * abs(candidate.margin):
                break
            candidate = best
        return candidate


def _select_worst(points: Floats, simulation: Simulation, requirement: int) -> Candidate:
    row = int(simulation.margins[:, requirement].argmin())
    margin, time = (x[row, requirement] for x in (simulation.margins, simulation.margin_times))
    return Candidate(points[row], requirement, float(margin), float(time))


def _map_to_bounds(points: Floats, lower: Floats, upper: Floats) -> Floats:
    return np.clip((1 - points) / 2 * lower + (1 + points) / 2 * upper, lower, upper)
