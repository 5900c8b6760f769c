"""Proposes polynomial controllers, smallest first, that run a loop in simulation."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile, takewhile
from typing import NamedTuple

import numpy as np

from polycast.base import progress
from polycast.base.arrays import Floats
from polycast.base.errors import SingularityError
from polycast.dynamics.controller_fitting import (
    Samples,
    SparsePolynomial,
    find_input_ranges,
    find_saturation,
    iterate_supports,
    sample_controller,
)
from polycast.dynamics.controller_tuning import tune_coefficients
from polycast.dynamics.falsification import Falsifier
from polycast.dynamics.loop_problem import LoopProblem
from polycast.dynamics.loop_simulation import Scenarios, Simulation, simulate_loop
from polycast.enclosure.loops import find_control_instants
from polycast.graph.model import Model

DEFAULT_TOLERANCE = 0.05  # of each control's range
TOLERANCE_RESERVE = 0.04  # of the tolerance, for rounding and for states that were not sampled
MIN_MARGIN_FRACTION = 0.1  # of the network's margin; a thinner one is unlikely to be proved
VALIDATION_COUNT, SCREENING_COUNT, TUNING_COUNT = 1024, 96, 16  # trajectories
FIRST_SAMPLE_COUNT, ADDED_SAMPLE_COUNT = 2000, 400
MAX_VISITED_STATES = 40_000
MAX_REFITS = 4
NEAR_MISS = 1.7  # times the tolerance; a fit within this is repeated with less regularisation


class Proposal(NamedTuple):
    """A polynomial, and what simulation showed."""

    polynomial: SparsePolynomial
    deviation: Floats  # (outputs,): from the network, on the states that either loop visits
    margin: float  # the least over the requirements, as a fraction of the network's


class ControllerSearch:
    """`tolerance` is the largest deviation from the controller, or None for the default."""

    def __init__(self, problem: LoopProblem, controller: Model, tolerance: Floats | None) -> None:
        self.problem, self.controller, loop = problem, controller, problem.loop
        self.falsifier = Falsifier(
            loop.system, loop.initial_box, problem.times, problem.margins, count=VALIDATION_COUNT
        )
        self.scenarios = self.falsifier.build_scenarios(self.falsifier.points)
        simulation = self.falsifier.simulation
        if simulation.time_reached < problem.times[-1]:
            raise SingularityError(
                f"With its own controller, the loop cannot be simulated past t = "
                f"{simulation.time_reached:.6g}: a trajectory blows up, leaves the plant's domain "
                "or is too stiff. Shorten the time or shrink the initial box."
            )
        self.visited = self.list_visited_states(simulation)
        self.controls: Floats = controller(self.visited)
        sizes = np.abs(self.controls).max(axis=0)
        self.control_ranges = np.maximum(np.ptp(self.controls, axis=0), 1e-3 * sizes) + 1e-30
        self.tolerance = DEFAULT_TOLERANCE * self.control_ranges if tolerance is None else tolerance
        self.is_minimax = bool(np.isfinite(self.tolerance).any())
        self.units = np.minimum(self.tolerance, self.control_ranges)
        self.state_ranges = find_input_ranges(controller, self.visited, self.control_ranges)
        # Where the network itself fails, aim at a small fraction of the margin's spread.
        margins = simulation.margins
        fallback = 0.1 * np.ptp(margins, axis=0) + 0.1 * np.abs(margins.min(axis=0)) + 1e-300
        self.target_margins = np.where(margins.min(axis=0) > 0, margins.min(axis=0), fallback)
        lower, upper = simulation.states.min(axis=(0, 1)), simulation.states.max(axis=(0, 1))
        reach = 5 * (upper - lower) + 1e-3 * (upper - lower).max()
        self.max_steps = 5 * (simulation.step_count + len(problem.times))  # more means divergence
        self.limits = np.stack([lower - reach, upper + reach])
        extremity = np.abs(self.controls - self.controls.mean(axis=0)) / self.control_ranges
        self.samples = self.sample_states(self.visited, extremity, FIRST_SAMPLE_COUNT)

    def list_visited_states(self, simulation: Simulation) -> Floats:
        """(count, inputs): what the controller reads."""
        system, times = self.problem.loop.system, self.problem.times
        is_read = find_control_instants(system, times) | (system.sample_period is None)
        is_read[1:][-1:] = system.sample_period is None
        states = simulation.states[is_read].reshape(-1, system.state_count)
        states = states[np.isfinite(states).all(axis=1)][:, self.problem.loop.state_indices]
        if len(states) > MAX_VISITED_STATES:
            return np.random.default_rng(0).choice(states, MAX_VISITED_STATES, replace=False)
        return states

    def sample_states(self, states: Floats, errors: Floats, count: int) -> Samples:
        return sample_controller(
            self.controller, states, errors.max(axis=1), self.state_ranges, count
        )

    def select_scenarios(self, count: int) -> Scenarios:
        """An even subset, which includes the last: the corners and any counterexample."""
        total = len(self.scenarios.states)
        spread = np.linspace(0, total - 1, count - count // 2).astype(int)
        return self.scenarios.select_rows(np.union1d(spread, np.arange(total)[-(count // 2) :]))

    def add_counterexample(self, state: Floats) -> None:
        rows = np.append(np.arange(len(self.scenarios.states)), 0)
        self.scenarios = self.scenarios.select_rows(rows)
        self.scenarios.states[-1] = state

    def simulate_polynomial(
        self, polynomial: SparsePolynomial, scenarios: Scenarios, times: Floats | None = None
    ) -> Simulation:
        loop = self.problem.loop
        return simulate_loop(
            loop.system,
            scenarios,
            self.problem.times if times is None else times,
            self.problem.margins,
            rtol=1e-5,
            policy=lambda x: polynomial(x[:, loop.state_indices])[:, loop.control_indices],
            limits=self.limits,
            max_steps=self.max_steps,
        )

    def iterate_polynomials(self) -> Iterator[SparsePolynomial]:
        """Unfitted polynomials by size, with and without a clip where the controller saturates."""
        saturation = find_saturation(self.controls)
        clips = [np.inf * np.array([[-1.0], [1.0]]).repeat(len(self.units), axis=1)]
        clips += [saturation] if np.isfinite(saturation).any() else []

        def iterate_family(max_offset: float) -> Iterator[SparsePolynomial]:
            families = [
                iterate_supports(
                    self.samples, self.state_ranges, self.units, clip, max_offset, self.is_minimax
                )
                for clip in clips
            ]
            return iter(heapq.merge(*families, key=lambda polynomial: polynomial.constant_count))

        # Centres at 0 need no storage, which counts for few terms. True ones condition the fit.
        yield from takewhile(self.is_small, iterate_family(1.0))
        yield from dropwhile(self.is_small, iterate_family(0.15))

    def is_small(self, polynomial: SparsePolynomial) -> bool:
        """Whether it has no more terms than an affine law."""
        return polynomial.constant_count <= (len(self.state_ranges) + 1) * len(self.units)

    def propose_controller(self, polynomial: SparsePolynomial) -> Proposal | None:
        """Fit the polynomial, again with the states that it visits, until it passes or fails."""
        progress.report_progress(f"Fitting a polynomial of {polynomial.constant_count} terms")
        samples, allowed = self.samples, (1 - TOLERANCE_RESERVE) * self.tolerance
        may_tune, is_tuned = not self.is_small(polynomial), False  # tuning is the slower way
        for refit in range(MAX_REFITS + 1):
            if is_tuned:
                scenarios = self.select_scenarios(TUNING_COUNT)
                polynomial = tune_coefficients(
                    self.problem,
                    polynomial,
                    samples,
                    scenarios,
                    self.target_margins,
                    allowed,
                    self.max_steps,
                )
            else:
                polynomial = polynomial.fit_samples(samples, self.is_minimax)
            fit_errors = np.abs(polynomial(samples.states) - samples.controls)[samples.is_visited]
            excess = (fit_errors / allowed).max()
            if excess > (NEAR_MISS if may_tune and not is_tuned and refit < 2 else 1.05):
                return None
            if excess > 1.05:
                polynomial = replace(polynomial, ridge=polynomial.ridge / 5)
            states, errors = self.visited, np.abs(polynomial(self.visited) - self.controls)
            deviation, margin = errors.max(axis=0), np.inf
            for count in (SCREENING_COUNT, VALIDATION_COUNT):
                if not (deviation <= allowed).all() or margin < MIN_MARGIN_FRACTION:
                    break
                simulation = self.simulate_polynomial(polynomial, self.select_scenarios(count))
                states = self.list_visited_states(simulation)
                errors = np.abs(polynomial(states) - self.controller(states))
                deviation = np.maximum(deviation, errors.max(axis=0))
                is_complete = simulation.time_reached == self.problem.times[-1]
                margin = (
                    (simulation.margins / self.target_margins).min() if is_complete else -np.inf
                )
            if (deviation <= allowed).all() and margin >= MIN_MARGIN_FRACTION:
                return Proposal(polynomial, deviation, float(margin))
            is_tuned |= may_tune and refit >= 1 and -np.inf < margin < MIN_MARGIN_FRACTION
            if refit >= 2 and margin < 0 and not self.is_minimax and not may_tune:
                break
            added = self.sample_states(states, errors / self.units, ADDED_SAMPLE_COUNT)
            samples = samples.join(added)
            if states is self.visited and len(self.samples.states) < 4 * FIRST_SAMPLE_COUNT:
                self.samples = self.samples.join(added)  # these will be hard for the next one too
        return None
