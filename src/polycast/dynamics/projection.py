"""Projection onto constraints: compiled Newton steps first, then a search with SciPy's SLSQP."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polycast.api.polynomial import Polynomial
from polycast.base.arrays import Floats
from polycast.base.errors import TooLargeError
from polycast.dynamics import newton
from polycast.dynamics.constraints import Constraint, ConstraintSources, read_constraints
from polycast.native.threads import run_ranges
from polycast.polynomial.term_set import DenseTermSet

MAX_VARIABLES = 2_000
MAX_CONSTRAINTS = 10_000
RESTARTS = 48
ROWS_PER_TASK = 2048
ROUNDING_GROWTH = 1e6  # past this times the prediction's, rounding may hide a miss


class Status(IntEnum):
    """How a state of a `Trajectory` came to meet the constraints.

    Attributes
    ----------
    FREE
        The prediction met them as it was.
    PROJECTED
        It was moved to a state that is shown to be the nearest of all that meet them.
    SEARCHED
        It was moved to the nearest state that a local search found. A nearer one may exist.

    Examples
    --------
    >>> import polycast as pc
    >>> run = pc.dynamics.rollout(lambda x: x + 1, [0], 2, inequalities="x0 <= 1.5")
    >>> [pc.dynamics.Status(status).name for status in run.status[1:]]
    ['FREE', 'PROJECTED']
    """

    FREE = newton.FREE
    PROJECTED = newton.NEAREST
    SEARCHED = newton.FEASIBLE


class Projection:
    """Moves rows to the nearest point that meets the constraints. Not shared between threads."""

    is_compiled = True  # whether `newton.project_rows` on the tables is all that a step needs

    def __init__(self, constraints: list[Constraint], tables: newton.ConstraintTables) -> None:
        self.constraints, self.tables = constraints, tables
        self.work = self._allocate_workspace()

    def _allocate_workspace(self) -> newton.Workspace:
        return newton.allocate_workspace(len(self.tables.columns), len(self.constraints))

    def apply(
        self, states: Floats, residuals: Floats, status: NDArray[np.int8], hints: Floats
    ) -> int | None:
        """Project in place. Returns the first row for which no point was found, if there is one.

        `hints` are points that probably meet the constraints, such as the states a step before.
        """

        def project_range(start: int, stop: int) -> None:
            rows = states[start:stop], residuals[start:stop], status[start:stop]
            newton.project_rows(self.tables, self._allocate_workspace(), *rows)

        if len(states) > ROWS_PER_TASK:
            run_ranges(project_range, len(states), ROWS_PER_TASK)
        elif newton.project_rows(self.tables, self.work, states, residuals, status):
            return None
        columns = self.tables.columns
        for row in np.flatnonzero(status > newton.NEAREST):
            with np.errstate(all="ignore"):
                point, status[row] = self._search_nearest_point(
                    states[row, columns], hints[row, columns]
                )
            if status[row] == newton.FAILED:
                return int(row)
            states[row, columns] = np.clip(point, *self.tables.bounds)
            residuals[row] = self.compute_violations(states[row]).max()
        return None

    def compute_residuals(self, states: Floats, residuals: Floats) -> None:
        """Write the largest amount by which each row misses a constraint."""
        if self.constraints:
            newton.compute_row_residuals(self.tables, self.work, states, residuals)

    def compute_violations(self, state: Floats) -> Floats:
        """By how much each constraint is missed at one state."""
        return np.abs(self._compute_violated_terms(state[self.tables.columns])[0])

    def _linearize_at(self, point: Floats) -> tuple[Floats, Floats]:
        self.work.x[:] = point
        newton.linearize_constraints(self.tables, self.work)
        return self.work.values.copy(), self.work.normals.copy()

    def _compute_violated_terms(self, point: Floats) -> tuple[Floats, Floats]:
        """The values and the Jacobian, with zeros for the inequalities that hold."""
        values, jacobian = self._linearize_at(point)
        holds = (values > 0) & (np.arange(len(values)) >= self.tables.n_equalities)
        values[holds], jacobian[holds] = 0.0, 0.0
        return values, jacobian

    def _search_nearest_point(self, target: Floats, hint: Floats) -> tuple[Floats, int]:
        """The nearest point that Newton's method and SLSQP find from many starts."""
        tables, work = self.tables, self.work
        work.y[:] = best = target
        distance, outcome = np.inf, newton.FAILED
        self._linearize_at(target)
        credible = ROUNDING_GROWTH * np.maximum(work.rounding, np.finfo(float).eps)

        def try_start(start: Floats, optimize: bool = True) -> bool:
            nonlocal best, distance, outcome
            work.x[:] = start
            newton.linearize_constraints(tables, work)
            result = newton.run_newton(tables, work, optimize)
            if result != newton.FAILED:
                point = work.x.copy()
                length = float((point - target) @ tables.metric @ (point - target)) ** 0.5
                if result == newton.NEAREST or (
                    length < distance * (1 - 1e-12)
                    and not self._is_rounding_artifact(point, credible)
                ):
                    best, distance, outcome = point, length, result
            return result == newton.NEAREST

        if try_start(target) or try_start(hint):
            return best, outcome
        try_start(hint, optimize=False)
        directions = np.random.default_rng(0).normal(size=(RESTARTS, len(target)))
        directions *= tables.spread / np.sqrt(max(1, len(target)))
        guess = 1 + np.abs(target / tables.spread).max(initial=0)
        for direction in directions:  # anything nearer than the best lies within its distance
            start = target + direction * (distance if distance < np.inf else guess)
            if try_start(start):
                return best, outcome
            try_start(start, optimize=False)  # Newton's method can step over a small island
        if not len(target):
            return best, outcome
        if outcome == newton.FAILED:
            for start in (target, *(target + guess * directions[:4])):
                try_start(self._minimize_violation(start), optimize=False)
        scale = distance if distance < np.inf else guess
        # Starting a little aside lets the solver leave a saddle point.
        for start in (best + 1e-2 * scale * directions[0], target + 1e-2 * scale * directions[1]):
            point = self._run_slsqp(target, start, scale)
            if try_start(point):
                break
            try_start(point, optimize=False)
        return best, outcome

    def _is_rounding_artifact(self, point: Floats, credible: Floats) -> bool:
        """Far enough out, rounding hides the miss of even x = y beside x² - y² = 1. So where a
        constraint's rounding is past `credible`, it must be seen to cross zero there, both ways,
        as its slope predicts and while the others go on holding."""
        values, jacobian = self._linearize_at(point)
        rounding = self.work.rounding.copy()
        rows = np.flatnonzero((values <= rounding) & (rounding > 0))
        slopes = jacobian[rows] * np.abs(point) / rounding[rows, None]
        for row in rows[rounding[rows] > credible[rows]]:
            change = 1000.0 * (rows == row)  # in units of rounding
            move = np.linalg.lstsq(slopes, change)[0] * np.abs(point)
            for sign in (1, -1):
                observed = self._linearize_at(point + sign * move)[0][rows] / rounding[rows]
                if not (np.abs(observed - sign * change) < 100).all():
                    return True
        return False

    def _minimize_violation(self, start: Floats) -> Floats:
        from scipy.optimize import least_squares

        try:
            solution: Floats = least_squares(
                lambda x: self._compute_violated_terms(x)[0],
                start,
                lambda x: self._compute_violated_terms(x)[1],
                x_scale=self.tables.spread,
                max_nfev=100,
            ).x
            return solution
        except ValueError:  # the constraints overflow there
            return start

    def _run_slsqp(self, target: Floats, start: Floats, scale: float) -> Floats:
        """SLSQP, in variables v = (x - target) / unit and with constraints of slope about 1."""
        from scipy.optimize import minimize

        unit, split = (scale or 1.0) * self.tables.spread, self.tables.n_equalities
        metric = self.tables.metric * np.outer(self.tables.spread, self.tables.spread)
        slopes = np.abs(self._linearize_at(start)[1]) @ unit
        slopes[slopes == 0] = 1.0

        def build_constraint(kind: str, rows: slice) -> dict[str, Any]:
            def linearize_scaled(v: Floats) -> tuple[Floats, Floats]:
                values, jacobian = self._linearize_at(target + unit * v)
                return (values / slopes)[rows], (jacobian * unit / slopes[:, None])[rows]

            return {
                "type": kind,
                "fun": lambda v: linearize_scaled(v)[0],
                "jac": lambda v: linearize_scaled(v)[1],
            }

        solution = minimize(
            lambda v: (v @ metric @ v / 2, metric @ v),
            (start - target) / unit,
            jac=True,
            method="SLSQP",
            constraints=[
                build_constraint("eq", slice(split)),
                build_constraint("ineq", slice(split, None)),
            ],
            options={"ftol": 1e-14},
        )
        return np.asarray(target + unit * solution.x, np.float64)


@dataclass(frozen=True)
class _Request:
    """Arguments that compare by their content."""

    key: Hashable
    arguments: tuple[Any, ...] = field(compare=False)


def prepare_constraints(
    sources: tuple[ConstraintSources, ConstraintSources, ConstraintSources],
    namings: Sequence[Sequence[str]],
    weights: Floats,
    first: int,
    state: Floats,
) -> tuple[list[Constraint], newton.ConstraintTables]:
    """Read (equalities, inequalities, conserve) on the state that starts at column `first`."""
    arguments = sources, namings, weights.copy(), first
    return _prepare_cached(_Request(_build_cache_key(arguments), (*arguments, state)))


@lru_cache(maxsize=4)  # a control loop gives the same constraints at every step
def _prepare_cached(request: _Request) -> tuple[list[Constraint], newton.ConstraintTables]:
    (equalities, inequalities, conserve), namings, weights, first, state = request.arguments
    constraints = read_constraints(equalities, inequalities, conserve, namings, state=state)
    return constraints, build_tables(constraints, weights, first)


def _build_cache_key(value: object) -> Hashable:
    """A snapshot, which a later change to `value` does not alter."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return tuple([item if type(item) is str else _build_cache_key(item) for item in value])
    if isinstance(value, Polynomial):
        arrays = _build_cache_key([value.center, value.representation.coefficients])
        if isinstance(value.representation.terms, DenseTermSet):
            return Polynomial, value.input_names, arrays
    if isinstance(value, np.ndarray) and value.dtype == np.float64:
        return value.shape, value.tobytes()
    return object()  # equal to nothing else


def build_tables(
    constraints: Sequence[Constraint], weights: Floats, first: int
) -> newton.ConstraintTables:
    terms = [term for constraint in constraints for term in constraint.terms]
    factors = [factor for term in terms for factor in term]
    variables = np.array([i for form, _ in factors for i, _ in form], np.int64)
    # With a diagonal metric, a state that is in no constraint has no reason to move.
    columns = np.unique(variables) if weights.ndim == 1 else np.arange(len(weights))
    if len(columns) > MAX_VARIABLES or len(constraints) > MAX_CONSTRAINTS:
        raise TooLargeError(
            f"There are {len(constraints):,} constraints on {len(columns):,} states, past the "
            f"limits of {MAX_CONSTRAINTS:,} and {MAX_VARIABLES:,}. Use fewer."
        )
    if weights.ndim == 1:
        metric, inverse = np.diag(weights[columns]), 1 / weights[columns]
    else:
        metric, inverse = weights, np.linalg.inv(weights).diagonal().astype(float)
    return newton.ConstraintTables(
        n_equalities=sum(constraint.is_equality for constraint in constraints),
        columns=columns + first,
        owners=np.array([j for j, c in enumerate(constraints) for _ in c.terms], np.int64),
        coefficients=np.array([value for c in constraints for value in c.terms.values()], float),
        starts=np.cumsum([0, *map(len, terms)], dtype=np.int64),
        entries=np.cumsum([0, *(len(form) for form, _ in factors)], dtype=np.int64),
        variables=np.searchsorted(columns, variables),
        slopes=np.array([slope for form, _ in factors for _, slope in form], float),
        shifts=np.array([shift for _, shift in factors], float),
        bounds=_extract_variable_bounds(constraints, len(weights)).take(columns, axis=1),
        metric=metric,
        spread=np.sqrt(inverse),
    )


def _extract_variable_bounds(constraints: Sequence[Constraint], n_states: int) -> Floats:
    """(lower, upper), from the constraints a·(x - c) + b = 0 or >= 0 in a single state."""
    lower, upper = bounds = np.repeat([[-np.inf], [np.inf]], n_states, axis=1)
    for terms, is_equality, *_ in constraints:
        factors = [factor for term in terms for factor in term]
        if len(factors) == 1 and (slope := terms[(factors[0],)]):
            ((i, _),), shift = factors[0]
            bound = shift - terms.get((), 0.0) / slope
            if is_equality or slope > 0:
                lower[i] = max(lower[i], bound)
            if is_equality or slope < 0:
                upper[i] = min(upper[i], bound)
    return bounds
