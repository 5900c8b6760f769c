"""Proves that the C code of a polynomial runs a loop, directly or through the original controller.

Both proofs are inductions over the control instants. While the state is in the code's region, the
code's output is within a proved error of a nominal controller. The tube of the nominal loop with
that control error stays in the region, so it holds the real loop too.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError, SingularityError
from polycast.dynamics.controller_graph import build_horner_model
from polycast.dynamics.controller_search import ControllerSearch, Proposal
from polycast.dynamics.falsification import Falsifier
from polycast.dynamics.loop_problem import LoopProblem, build_tube
from polycast.dynamics.loop_result import LoopVerification
from polycast.dynamics.loop_simulation import Scenarios
from polycast.dynamics.reachability import TubeBounds, compute_tube, decide_loop
from polycast.dynamics.requirements import Always, load_requirements
from polycast.dynamics.tube import Tube
from polycast.enclosure.code_rounding import bound_code_error, bound_code_rounding
from polycast.enclosure.loops import find_control_instants
from polycast.graph.model import Model
from polycast.ir.cost import estimate_cost
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import Box, as_region
from polycast.polynomial.proof import LoopClaim
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.tree import Tree
from polycast.regions.approximation.refinement import approximate_model
from polycast.regions.approximation.request import Request
from polycast.regions.budget import BudgetError, Deadline
from polycast.regions.firmware.formats import select_fixed_point_format
from polycast.regions.firmware.options import FirmwareOptions
from polycast.regions.firmware.search import approximate_for_firmware
from polycast.tracing.tensor import create_input_tensors, finish_graph

# Of the time limit, for one proof.
SHORT_TIME_FRACTION, MEDIUM_TIME_FRACTION, LONG_TIME_FRACTION = 0.05, 0.2, 0.55
MIN_PROOF_SECONDS = 5.0
REGION_PADDING, UNUSED_PADDING = 0.25, 2.0  # of the simulated range of an input, on each side
ROUNDING_FRACTIONS = (4e-3, 2e-4, 1e-6)  # of a control's range: what int32 may lose, cheapest first
ROUNDING_MARGIN, PIECES_MARGIN = 0.6, 0.35  # of the simulated margin, left by a control error
MIN_ERROR_FRACTION = 1e-5  # of a control's range, for pieces


class Replacement(NamedTuple):
    representation: Representation  # with its claim
    verification: LoopVerification


class Attempt(NamedTuple):
    """A proof that failed, for the error message."""

    description: str
    is_undecided: bool = False


class ControllerProver:
    """`scales` holds the user's input and output scales for int32, or None for either."""

    def __init__(
        self,
        search: ControllerSearch,
        precision: str,
        scales: tuple[Floats | None, Floats | None],
        deadline: Deadline,
        executor: Executor | None,
    ) -> None:
        self.search, self.problem, self.precision = search, search.problem, precision
        self.scales, self.deadline, self.executor = scales, deadline, executor
        self.attempts: list[Attempt] = []

    def count_bytes(self, replacement: Replacement) -> int:
        return estimate_cost(replacement.representation, self.precision).byte_count

    def prove_polynomial(self, proposal: Proposal) -> Replacement | None:
        """Prove the loop with the polynomial as its controller, and its rounding as an error."""
        search, polynomial = self.search, proposal.polynomial
        subject = f"A polynomial of {polynomial.constant_count} terms"
        region = self._choose_region(proposal)
        p = polynomial.build_representation(search.controller, region)
        model = build_horner_model(p)
        p = replace(
            p.with_terms(DenseTermSet(p.terms.variables, p.order)),
            tree=Tree.single_piece(),
            proof=Request(search.controller, region, precision=self.precision).build_proof(),
        )
        for fraction in ROUNDING_FRACTIONS if self.precision == "int32" else (0,):
            try:
                p, rounding = self._bound_rounding(p, proposal, fraction)
            except InputError as error:
                outcome = Attempt(f"{subject} has no {self.precision} code: {error}".rstrip("."))
                continue
            outcome = Attempt(f"{subject} passed in simulation, but not with its code's rounding")
            problem = self._add_region(self._replace_controller(model, rounding), region)
            if (proposal.deviation + rounding <= search.tolerance).all() and (
                falsifier := self._simulate_errors(
                    problem, ROUNDING_MARGIN * min(proposal.margin, 1)
                )
            ):
                seconds = self._choose_time_limit(
                    SHORT_TIME_FRACTION if search.is_small(polynomial) else MEDIUM_TIME_FRACTION
                )
                if (verification := self._prove_loop(problem, falsifier, subject, seconds)) is None:
                    return None
                p = replace(p, observed_error=proposal.deviation)
                return self._attach_claim(p, rounding, verification)
        self.attempts.append(outcome)
        return None

    def prove_pieces(self) -> Replacement | None:
        """Prove the loop for every controller within ε of the original, and approximate to ε."""
        search, controller = self.search, self.search.controller
        error = np.minimum(search.tolerance, search.control_ranges / 4)
        fraction = SHORT_TIME_FRACTION  # the largest error gives the fewest pieces, but is hardest
        while (error >= MIN_ERROR_FRACTION * search.control_ranges).any():
            if self.deadline.is_expired():
                return None
            problem = self._replace_controller(controller, error)
            subject = f"The original with a control error of {error.max():.3g}"
            if (
                falsifier := self._simulate_errors(problem, PIECES_MARGIN, descent_rounds=1)
            ) is not None:
                seconds = self._choose_time_limit(fraction)
                if (
                    verification := self._prove_loop(problem, falsifier, subject, seconds)
                ) is not None:
                    boxes = self._list_input_boxes(problem, falsifier, verification.tube)
                    return self._approximate_on_boxes(boxes, error, verification)
                error, fraction = error / 2, LONG_TIME_FRACTION
            error = error / 1.6
        self.attempts.append(Attempt("The loop tolerates too little control error for pieces"))
        return None

    def _choose_time_limit(self, fraction: float) -> float:
        """Each undecided proof gives the next one more time."""
        seconds = fraction * (120.0 if math.isinf(self.deadline.limit) else self.deadline.limit)
        undecided_count = sum(attempt.is_undecided for attempt in self.attempts)
        return max(seconds, MIN_PROOF_SECONDS * 1.2**undecided_count)

    def _choose_region(self, proposal: Proposal) -> Box:
        """A box of round numbers around the states of both loops, at all times."""
        search, problem = self.search, self.problem
        times, scenarios = problem.times, search.select_scenarios(256)
        if problem.loop.system.continuous:
            indices = np.arange(len(times))
            times = np.interp(np.arange(4 * indices[-1] + 1) / 4, indices, times)
            signals = [None if x is None else x.repeat(4, axis=0) for x in scenarios[1:]]
            scenarios = Scenarios(scenarios.states, *signals)
        states = search.simulate_polynomial(proposal.polynomial, scenarios, times).states
        states = states.reshape(-1, states.shape[2])[:, problem.loop.state_indices]
        states = np.vstack([states, search.visited])
        lower, upper = np.nanmin(states, axis=0), np.nanmax(states, axis=0)
        sizes = np.maximum(np.abs(lower), np.abs(upper))
        widths = np.maximum(upper - lower, 1e-3 * sizes)
        widths = np.where(widths > 1e-9 * widths.max(), widths, 1e-3 * widths.max() or 1.0)
        is_used = np.isin(np.arange(len(lower)), proposal.polynomial.factors)
        padding = np.where(is_used, REGION_PADDING, UNUSED_PADDING) * widths
        digits = (2 - np.floor(np.log10(widths))).astype(int).tolist()
        bounds = [
            map(round, x.tolist(), digits, strict=True) for x in (lower - padding, upper + padding)
        ]
        return Box(*map(list, bounds))

    def _bound_rounding(
        self, p: Representation, proposal: Proposal, fraction: float
    ) -> tuple[Representation, Floats]:
        """The polynomial with its integer format if any, and the control error to allow."""
        if self.precision != "int32":
            # The factor leaves room for the float64 exports, which sum in another order.
            factor = 16 if self.precision == "double" else 1.001
            return p, factor * bound_code_rounding(p, self.precision, convert_inputs=True)
        assert p.proof is not None
        search = self.search
        goal = np.minimum(fraction * search.control_ranges, search.tolerance - proposal.deviation)
        fixed_point = select_fixed_point_format(p, goal, *self.scales)
        p = replace(p, proof=replace(p.proof, fixed_point=fixed_point))
        return p, bound_code_rounding(p, self.precision, convert_inputs=True)

    def _replace_controller(self, controller: Model, error: Floats) -> LoopProblem:
        return self.problem._replace(loop=self.problem.loop.with_controller(controller, error))

    def _add_region(self, problem: LoopProblem, region: Box) -> LoopProblem:
        loop = problem.loop
        (x,) = create_input_tensors([(loop.system.state_count,)])
        inputs = x[loop.state_indices]
        graph = finish_graph(x.builder, [inputs - region.lower, region.upper - inputs])
        requirement = Always(Model(graph, input_names=loop.state_names))
        added = load_requirements(
            requirement, loop.state_names, loop.initial_box.center, problem.times[-1]
        )
        return problem._replace(requirements=problem.requirements + added)

    def _simulate_errors(
        self, problem: LoopProblem, min_margin: float, descent_rounds: int = 0
    ) -> Falsifier | None:
        """The simulations with control errors, if they leave `min_margin` of the original's."""
        loop, targets = problem.loop, self.search.target_margins
        falsifier = Falsifier(loop.system, loop.initial_box, problem.times, problem.margins)
        if falsifier.simulation.time_reached < problem.times[-1]:
            return None
        required = min_margin * np.append(targets, 0.0)
        for _, candidate in falsifier.rank_candidates():
            if (
                falsifier.descend(candidate, descent_rounds).margin
                <= required[candidate.requirement]
            ):
                return None
        return falsifier

    def _prove_loop(
        self, problem: LoopProblem, falsifier: Falsifier, subject: str, seconds: float
    ) -> LoopVerification | None:
        loop = problem.loop
        try:
            verdict = decide_loop(
                loop.system,
                loop.initial_box,
                problem.times,
                problem.margins,
                time_limit=min(seconds, self.deadline.remaining_seconds),
                executor=self.executor,
            )
        except (SingularityError, BudgetError) as error:
            self.attempts.append(Attempt(f"{subject} could not be proved: {error}".rstrip(".")))
            return None
        if verdict.holds:
            stated = problem._replace(requirements=self.problem.requirements)
            tube = build_tube(stated, verdict.tube, falsifier.simulation)
            return LoopVerification(True, tube, verdict.margin)
        if verdict.counterexample is not None:
            self.search.add_counterexample(verdict.counterexample)
            state = verdict.counterexample.tolist()
            self.attempts.append(Attempt(f"{subject} fails from the initial state {state}"))
        else:
            outcome = f"its proof ran out of time at t = {verdict.time_reached:g}"
            self.attempts.append(Attempt(f"{subject} passed in simulation, but {outcome}", True))
        return None

    def _list_input_boxes(
        self, problem: LoopProblem, falsifier: Falsifier, tube: Tube
    ) -> list[Box]:
        """Boxes that hold all that the controller reads. A verdict's tube may be loose, so it is
        intersected with one that is computed to be tight."""
        loop, states = problem.loop, falsifier.simulation.states
        is_sampled = loop.system.sample_period is not None or len(tube) == 1
        tubes: list[Tube | TubeBounds] = [tube]
        with suppress(SingularityError, BudgetError):
            tight = compute_tube(
                loop.system,
                loop.initial_box,
                problem.times,
                np.stack([states.min(axis=1), states.max(axis=1)]),
                rtol=0.5,
                max_cells=8,
                time_limit=min(MIN_PROOF_SECONDS, self.deadline.remaining_seconds),
                executor=self.executor,
            )
            tubes += [tight] if len(tight.times) == len(tube) else []
        lower = np.max([t.lower if is_sampled else t.span_lower for t in tubes], axis=0)
        upper = np.min([t.upper if is_sampled else t.span_upper for t in tubes], axis=0)
        rows = find_control_instants(loop.system, tube.times) if is_sampled else slice(None)
        lower, upper = (bounds[rows][:, loop.state_indices] for bounds in (lower, upper))
        return list(map(Box, lower, upper, strict=True))

    def _approximate_on_boxes(
        self, boxes: list[Box], error: Floats, verification: LoopVerification
    ) -> Replacement | None:
        controller, is_sampled = (
            self.search.controller,
            self.problem.loop.system.sample_period is not None,
        )
        request = Request(
            controller,
            as_region(boxes),
            tolerance=error,
            precision=self.precision,
            blend=not is_sampled,  # so that the differential equation has a solution
            convert_inputs=True,
        )
        try:
            deadline = Deadline(self.deadline.remaining_seconds)
            if self.precision == "int32":
                options = FirmwareOptions(*self.scales)
                p = approximate_for_firmware(request, options, deadline, self.executor)
            else:
                p = approximate_model(request, deadline, self.executor)
            total = bound_code_error(p, self.precision, convert_inputs=True)
        except (BudgetError, InputError, SingularityError) as failure:
            subject = f"The loop tolerates a control error of {error.max():.3g}"
            self.attempts.append(Attempt(f"{subject}, but pieces failed: {failure}".rstrip(".")))
            return None
        if total is None or not (total <= error).all():
            self.attempts.append(
                Attempt(f"The {self.precision} code of the pieces rounds too much")
            )
            return None
        return self._attach_claim(p, error, verification)

    def _attach_claim(
        self, p: Representation, control_error: Floats, verification: LoopVerification
    ) -> Replacement:
        assert p.proof is not None
        loop, system = self.problem.loop, self.problem.loop.system
        inputs = ", ".join(loop.state_names[index] for index in loop.state_indices)
        control_order = np.argsort(loop.control_indices)  # the plant's control for each output
        assumptions = [
            f"The plant's states are, in order: {', '.join(loop.state_names)}.",
            f"The inputs are, in order, the states {inputs}.",
            f"The outputs are, in order, the plant's controls at indices {control_order.tolist()}.",
        ]
        if system.sample_period is None:
            assumptions.append("The code acts continuously on the exact state, with no delay.")
        else:
            assumptions.append(
                "The code is given the exact state at each control instant, rounded to its input "
                "type. Its output is applied at once, and held for one period."
            )
        if system.control_error is not None:
            errors = system.control_error[control_order].tolist()
            assumptions.append(f"The applied controls are within {errors} of that output.")
        claim = LoopClaim(
            plant_digest=loop.plant.digest,
            period=system.sample_period,
            initial_box=loop.initial_box,
            time=float(self.problem.times[-1]),
            requirements=tuple(str(item.summary) for item in self.problem.requirements),
            control_error=control_error,
            continuous=system.continuous,
            disturbance=None if system.disturbance is None else Box(*system.disturbance),
            assumptions=tuple(assumptions),
        )
        return Replacement(replace(p, proof=replace(p.proof, loop=claim)), verification)
