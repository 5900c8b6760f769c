"""Units for a CasADi problem's variables, equations and cost. IPOPT's tolerances are absolute."""

from typing import Any

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import SingularityError, import_extra
from polycast.dynamics.roots import compute_values_and_jacobians
from polycast.dynamics.systems import System

RESCALE_RATIO = 100.0  # a unit changes only if it is wrong by this factor
MIN_RELATIVE_UNIT = 1e-4  # of the largest state's: a smaller state may be only rounding
COST_PROBE = 0.01  # the relative change of the variables from which the cost's unit is estimated


class ProblemScaling:
    """`unit_parameter` and `cost_factor` are the CasADi parameters that scale rows and cost."""

    def __init__(self, opti: Any, step: System, states: Any, controls: Any | None) -> None:
        self.opti, self.step, self.states, self.controls = opti, step, states, controls
        self.units, self.cost_unit = np.ones(step.n_inputs), 1.0
        self.unit_parameter, self.cost_factor = opti.parameter(step.n_inputs), opti.parameter()
        self._write_parameters()

    def _write_parameters(self) -> None:
        self.opti.set_value(self.unit_parameter, self.units)
        self.opti.set_value(self.cost_factor, 1 / self.cost_unit)

    def estimate_units(self, states: Floats, controls: Floats) -> Floats:
        """The size of each state and control on a trajectory.

        A state counts as at least as large as the terms that make it, and a control as large as
        it must be to matter.
        """
        n, inputs = self.step.n_outputs, np.hstack([states[:-1], controls])
        sizes = np.append(np.abs(states).max(axis=0), np.abs(controls).max(axis=0))
        try:
            slopes = np.abs(compute_values_and_jacobians(self.step, inputs[:1])[1][0])
        except SingularityError:
            return self.units
        sizes[:n] = np.maximum(sizes[:n], slopes @ sizes)
        sizes[:n] = np.maximum(sizes[:n], min(1.0, MIN_RELATIVE_UNIT * sizes[:n].max()))
        with np.errstate(all="ignore"):
            needed = (sizes[:n, None] / slopes[:, n:]).min(axis=0)
        sizes[n:] = np.maximum(sizes[n:], np.nan_to_num(COST_PROBE * needed, posinf=0))
        return np.where((sizes > 1e-100) & (sizes < 1e100), sizes, self.units)

    def set_units(self, units: Floats) -> bool:
        """Adopt `units` if the present ones are far from them, which makes CasADi rebuild."""
        if not _is_far(units, self.units):
            return False
        self.units, n = units, self.step.n_outputs
        for variable, row in ((self.states, units[:n]), (self.controls, units[n:])):
            if variable is not None:
                self.opti.set_linear_scale(variable, np.tile(row, (variable.shape[0], 1)))
        self.opti.minimize(self.opti.f)  # CasADi applies a new scale only after another change
        self._write_parameters()
        return True

    def reset_units(self) -> bool:
        """Return to units of 1, and say whether that is a change."""
        is_changed, self.cost_unit = self.cost_unit != 1, 1.0
        self._write_parameters()
        return self.set_units(np.ones(len(self.units))) or is_changed

    def adapt_units(self, states: Floats, controls: Floats, cost: Any, solved: Any) -> bool:
        """Take the units from a solution, and say whether that is a change."""
        units = self.estimate_units(states, controls)
        cost_unit = self._estimate_cost_unit(cost, solved, units)
        is_cost_far = _is_far(np.array(cost_unit), np.array(self.cost_unit))
        if is_cost_far:
            self.cost_unit = cost_unit
            self._write_parameters()
        return self.set_units(units) or is_cost_far

    def _estimate_cost_unit(self, cost: Any, solved: Any, units: Floats) -> float:
        """How much the cost varies, per variable, over a change of one unit near the solution."""
        casadi, n = import_extra("casadi", "casadi"), self.step.n_outputs
        symbols = casadi.symvar(casadi.MX(cost))
        function, rng = casadi.Function("cost", symbols, [cost]), np.random.default_rng(0)
        values = [np.reshape(solved.value(symbol), symbol.shape) for symbol in symbols]
        offsets = [np.zeros(symbol.shape) for symbol in symbols]
        for symbol, offset in zip(symbols, offsets, strict=True):
            for variable, row in ((self.states, units[:n]), (self.controls, units[n:])):
                if variable is not None and casadi.is_equal(symbol, variable):
                    offset += COST_PROBE * row * rng.choice([-1, 1], offset.shape)
        center, *sides = (
            float(function.call([v + sign * d for v, d in zip(values, offsets, strict=True)])[0])
            for sign in (0, 1, -1)
        )
        slope, curvature = abs(sides[0] - sides[1]), abs(sum(sides) - 2 * center)
        unit = (slope / COST_PROBE + curvature / COST_PROBE**2) / self.states.numel()
        return unit if 1e-200 < unit < 1e200 else self.cost_unit


def _is_far(new: Floats, old: Floats) -> bool:
    return bool((np.maximum(new / old, old / new) > RESCALE_RATIO).any())
