"""The centres that the kernels report: on a kink, at a singular point, or near a pole."""

from dataclasses import dataclass

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import SingularityError
from polycast.expansion.cancellation import detect_cancellation
from polycast.expansion.diagnostics import find_singular_node, list_kinks
from polycast.expansion.flags import (
    KINK,
    NEAR_POLE,
    OVERFLOW,
    PERTURB_SEEDS,
    REPLAY_SIDES,
    SINGULARITY,
)
from polycast.expansion.kinks import CONTINUITY_TOLERANCE, get_directions, select_sides
from polycast.expansion.operations import Schedule
from polycast.expansion.runner import Runner
from polycast.expansion.strategies import list_strategies
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Graph, Node
from polycast.polynomial.terms import evaluate_monomials

MAX_CHUNK_VALUES = 2**20  # sides and coefficients of the centres that are repaired together
MAX_MULTIPRECISION_OPERATIONS = 5e6  # about a minute

_SINGULAR = (
    "There is no Taylor polynomial at {}: {} is singular, undefined or too large for float64 at "
    "its argument {:.6g}. Expand about another point."
)
_ISOLATED = (
    "There is no Taylor polynomial at {}: the model jumps there, in {}, and its value matches "
    "neither side. Expand about a point beside the jump."
)
_CANCELLED = (
    "The Taylor coefficients at {} lose their digits beside a pole, and could not be recomputed "
    "in higher precision. Lower the order, or expand farther from the zero of the denominator."
)
_OVERFLOWED = (
    "The Taylor coefficients at {} overflow float64, or the model holds an infinite or NaN "
    "weight. Lower the order, or rescale the inputs."
)


@dataclass
class Repair:
    """`runner` runs `schedule`; `ray_runner` expands the same nodes along a ray."""

    nodes: tuple[Node, ...]
    schedule: Schedule
    wrt: tuple[int, ...] | None
    runner: Runner
    ray_runner: Runner

    def repair_centers(
        self, inputs: Floats, result: Floats, diagnostics: Indices, numbers: Indices | None
    ) -> Indices:
        """Correct `result` in place, or raise SingularityError. Return the diagnostics of kinks.

        Both refer to row i of `inputs` as centre `numbers[i]`. A single centre needs no number.
        """
        reported = np.unique(diagnostics[:, 1])
        step = max(1, MAX_CHUNK_VALUES // (self.runner.side_count + result[0].size))
        kinks = []
        for start in range(0, len(reported), step):
            rows = reported[start : start + step]
            own = diagnostics[(diagnostics[:, 1] >= rows[0]) & (diagnostics[:, 1] <= rows[-1])]
            own[:, 1] = np.searchsorted(rows, own[:, 1])
            kinks.append(own[own[:, 0] == KINK])
            own_numbers = None if numbers is None else numbers[rows]
            if own_numbers is not None:
                kinks[-1][:, 1] = own_numbers[kinks[-1][:, 1]]
            result[rows] = self._repair_chunk(inputs[rows], result[rows], own, own_numbers)
        return np.concatenate(kinks)

    @np.errstate(all="ignore")
    def _repair_chunk(
        self, inputs: Floats, result: Floats, diagnostics: Indices, numbers: Indices | None
    ) -> Floats:
        count, kinks = len(inputs), diagnostics[diagnostics[:, 0] == KINK]
        sides = np.zeros((count, self.runner.side_count), np.int32)
        directions, is_isolated = np.zeros(count, np.int64), np.zeros(count, bool)
        if len(kinks):
            sides, directions, is_isolated = select_sides(self.ray_runner, self._build_rays(inputs))
            if sides.any():
                result, diagnostics = self.runner.run(inputs, REPLAY_SIDES, sides)
        is_inaccurate = np.zeros(count, bool)
        is_inaccurate[diagnostics[diagnostics[:, 0] == NEAR_POLE, 1]] = True
        if is_inaccurate.any():
            perturbed, _ = self.runner.run(inputs, REPLAY_SIDES | PERTURB_SEEDS, sides)
            sizes, changes = np.abs(result).max(axis=2), np.abs(perturbed - result).max(axis=2)
            is_inaccurate &= detect_cancellation(self.schedule, sizes, changes)

        faults = diagnostics[(diagnostics[:, 0] == SINGULARITY) | (diagnostics[:, 0] == OVERFLOW)]
        for row in sorted({*faults[:, 1], *np.flatnonzero(is_isolated | is_inaccurate)}):
            own, center = faults[faults[:, 1] == row], inputs[row, : self.schedule.input_count]
            limit, location = None, "the centre" if numbers is None else f"centre {numbers[row]}"
            if singular := find_singular_node(self.nodes, center, own, sides[row]):
                cause = _SINGULAR.format(location, *singular)
                limit = self._remove_singularity(inputs[row])
            elif is_isolated[row]:
                operations = {
                    k.operation for k in list_kinks(self.nodes, kinks[kinks[:, 1] == row])
                }
                cause = _ISOLATED.format(location, ", ".join(sorted(operations)))
                limit = self._remove_singularity(inputs[row])
            elif is_inaccurate[row]:
                cause = (_OVERFLOWED if OVERFLOW in own[:, 0] else _CANCELLED).format(location)
                limit = self._compute_limit(inputs[row], [directions[row]] * 2)
                is_severe = detect_cancellation(self.schedule, sizes[[row]], changes[[row]], True)
                if limit is None and not len(own) and not is_severe[0]:
                    continue  # too large to recompute, and only negligible terms are uncertain
            elif OVERFLOW in own[:, 0]:
                cause = _OVERFLOWED.format(location)
            else:
                continue  # every singular element is in a branch that is not taken
            if limit is None:
                raise SingularityError(cause)
            result[row] = limit
        return result

    def _remove_singularity(self, inputs: Floats) -> Floats | None:
        """Return the limit from opposite directions, unless the model's own value differs."""
        limit = self._compute_limit(inputs, [0, 3])
        if limit is None:
            return None
        value = evaluate_graph(Graph(self.nodes), inputs[None, : self.schedule.input_count])[0]
        differs = np.abs(value - limit[0]) > CONTINUITY_TOLERANCE * np.abs(limit[:2]).max(axis=0)
        return None if (differs & np.isfinite(value)).any() else limit

    def _build_rays(self, inputs: Floats) -> Floats:
        """Return the inputs as (centres, directions, terms, inputs) series along each direction."""
        schedule, directions = self.schedule, get_directions(self.schedule.variable_count)
        series = inputs.reshape(len(inputs), -1, schedule.input_count)
        shape = len(inputs), len(directions), self.ray_runner.shape[0], schedule.input_count
        rays = np.zeros(shape)
        rays[:, :, 0] = series[:, None, 0]
        if self.wrt is not None:
            rays[:, :, 1, list(self.wrt)] = directions
            return rays
        order = schedule.strategy.requested_order
        monomials = evaluate_monomials(directions, order)
        for degree in range(1, order + 1):
            terms = slice(schedule.count_terms(degree - 1), schedule.count_terms(degree))
            rays[:, :, degree] = monomials[:, terms] @ series[:, terms]
        return rays

    def _compute_limit(self, inputs: Floats, directions: list[int]) -> Floats | None:
        """Return one centre's coefficients from multiple precision, or None."""
        from polycast.expansion.multiprecision import compute_limit  # mpmath is slow to import

        order, variable_count = self.schedule.strategy.requested_order, self.schedule.variable_count
        cost = list_strategies(self.nodes, variable_count, order, order + 1)[-1].cost
        if cost.multiply_adds > MAX_MULTIPRECISION_OPERATIONS:
            return None
        rays = self._build_rays(inputs[None])[0]
        steps = rays[directions, 1]
        # A true singularity shows along one ray, at a fraction of the cost.
        if (
            variable_count > 1
            and compute_limit(self.nodes, rays[0, : order + 1], 1, order, steps) is None
        ):
            return None
        series = inputs.reshape(-1, self.schedule.input_count)
        if self.wrt is not None and order > 0:
            series = np.vstack([series, np.zeros((variable_count, series.shape[1]))])
            series[1 + np.arange(variable_count), list(self.wrt)] = 1
        return compute_limit(self.nodes, series, variable_count, order, steps)
