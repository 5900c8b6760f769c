"""Projection onto constraints that are not polynomials, such as an energy with 1/r.

Each such constraint is replaced by the paraboloid that matches it at the latest iterate, and the
prediction is projected onto the paraboloids. That converges quadratically. The full Taylor
polynomial of order 2 would not do: it may have a second branch, or no zero at all.
"""

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.base.errors import InputError, SingularityError
from polycast.dynamics import newton
from polycast.dynamics.constraints import Constraint
from polycast.dynamics.factored import build_offset_factor
from polycast.dynamics.projection import Projection, build_tables
from polycast.expansion.plan import get_expansion_plan
from polycast.graph.evaluate import evaluate_graph
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.terms import check_term_count

MAX_ITERATIONS = 60  # for one state
MOVE_TOLERANCE = 1e-10  # relative to the state


class ModelProjection(Projection):
    """`initial_states` has a row for each row that is projected, and sets what is conserved."""

    is_compiled = False

    def __init__(
        self, constraints: list[Constraint], weights: Floats, first: int, initial_states: Floats
    ) -> None:
        n = len(weights)
        check_term_count(n, 2, 100 * len(constraints))
        monomials = DenseTermSet(tuple(range(n)), 2).list_factors()
        self.rows, self.columns = monomials[n + 1 :].T  # of each quadratic term in the Hessian
        keys = [tuple(build_offset_factor(i) for i in row if i >= 0) for row in monomials.tolist()]
        quadratic = dict.fromkeys(keys, 0.0)
        expanded = [c if c.graph is None else c._replace(terms=quadratic) for c in constraints]
        super().__init__(constraints, build_tables(expanded, weights, first))
        graphs = {j: c.graph for j, c in enumerate(constraints) if c.graph is not None}
        self.expanded = np.array(list(graphs))
        self.plans = [get_expansion_plan(graph, 2) for graph in graphs.values()]
        is_expanded = np.isin(self.tables.owners, self.expanded)
        self.term_indices = np.flatnonzero(is_expanded).reshape(len(graphs), -1)
        self.factor_indices = np.flatnonzero(np.repeat(is_expanded, np.diff(self.tables.starts)))
        self.factor_variables = self.tables.variables[self.tables.entries[self.factor_indices]]
        self.targets = np.zeros((len(initial_states), len(graphs)))
        for column, (index, graph) in enumerate(graphs.items()):
            if constraints[index].is_conserved:
                self.targets[:, column] = evaluate_graph(graph, initial_states)[:, 0]
                if not np.isfinite(self.targets[:, column]).all():
                    raise InputError(
                        f"{constraints[index].label} is undefined at x0, so it cannot be conserved."
                    )

    def apply(
        self, states: Floats, residuals: Floats, status: NDArray[np.int8], hints: Floats
    ) -> int | None:
        for row in range(len(states)):
            # A prediction outside the constraints' domain starts from the state before it.
            if not any(
                self._project_row(row, states, residuals, status, start, hints[row : row + 1])
                for start in (states[row], hints[row])
            ):
                self._expand_at(row, states[row])
                return row
        return None

    def compute_residuals(self, states: Floats, residuals: Floats) -> None:
        for row, state in enumerate(states):
            is_defined = self._expand_at(row, state)
            residuals[row] = self.compute_violations(state).max() if is_defined else np.nan

    def _project_row(
        self,
        row: int,
        states: Floats,
        residuals: Floats,
        status: NDArray[np.int8],
        start: Floats,
        hint: Floats,
    ) -> bool:
        columns, outputs = self.tables.columns, (residuals[row : row + 1], status[row : row + 1])
        point = start.copy()
        if not self._expand_at(row, point):
            return False
        for _ in range(MAX_ITERATIONS):
            trial = states[row : row + 1].copy()
            if super().apply(trial, *outputs, hint) is not None:
                return False
            move = trial[0] - point
            size = np.abs(point[columns] / self.tables.spread).max()
            is_converged = np.abs(move[columns] / self.tables.spread).max() <= MOVE_TOLERANCE * size
            if is_converged and self._expand_at(row, trial[0]):
                is_free = (trial[0] == states[row]).all()
                status[row] = newton.FREE if is_free else newton.FEASIBLE
                states[row], residuals[row] = trial[0], self.compute_violations(trial[0]).max()
                return True
            if not self._move_point(row, point, move):
                return False
        return False

    def _move_point(self, row: int, point: Floats, move: Floats) -> bool:
        """Add the largest of move, move/2, ... over which the constraints are nearly linear."""
        n, columns = len(self.tables.columns), self.tables.columns
        old = self.tables.coefficients[self.term_indices[:, : n + 1]]
        is_equality = self.expanded < self.tables.n_equalities
        for _ in range(MAX_ITERATIONS):
            if self._expand_at(row, point + move):
                values = self.tables.coefficients[self.term_indices[:, 0]]
                error = np.abs(values - old[:, 0] - old[:, 1:] @ move[columns])
                allowed = np.abs(old[:, 0]) + np.abs(old[:, 1:]) @ np.abs(move[columns])
                if ((error <= allowed / 4) | (~is_equality & (values >= 0))).all():
                    point += move
                    return True
            move = move / 2
        return False

    def _expand_at(self, row: int, state: Floats) -> bool:
        """Put the paraboloids at `state` in the tables. False if one does not exist."""
        center = state[None, self.tables.columns]
        n, spread = center.size, self.tables.spread
        for plan, indices, target in zip(
            self.plans, self.term_indices, self.targets[row], strict=True
        ):
            try:
                coefficients = plan.expand(center)[0].ravel()
            except SingularityError:
                return False
            coefficients[0] -= target
            gradient, form = coefficients[1 : n + 1], np.zeros((n, n))
            normal = gradient * spread**2
            tangent = np.eye(n) - np.outer(normal, gradient) / (normal @ gradient + 1e-300)
            form[self.rows, self.columns] = coefficients[n + 1 :]
            form = tangent.T @ form @ tangent
            coefficients[n + 1 :] = (form + np.tril(form, -1).T)[self.rows, self.columns]
            self.tables.coefficients[indices] = coefficients
        self.tables.shifts[self.factor_indices] = center[0, self.factor_variables]
        return True
