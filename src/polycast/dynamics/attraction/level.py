"""The largest level of V below which every state of the box is proved to converge.

A state is an obstacle if V does not decrease there, outside the neighbourhood that contracts, or if
the system leaves the box from it. Branch and bound gives a lower bound on V over the obstacles.
Below that level a trajectory stays in the box and V falls at a rate that finitely many cells bound
away from 0, so it enters the neighbourhood. This also rules out a second component of the set.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.base.rounding import round_down
from polycast.dynamics.attraction.system import StableSystem
from polycast.enclosure.constrained_range import bound_constrained_minimum
from polycast.enclosure.propagation import enclose_graph
from polycast.enclosure.taylor_models import TaylorModels
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Graph
from polycast.regions.branch_and_bound import BranchAndBound
from polycast.regions.budget import Batching, Deadline
from polycast.regions.cells import CellBounds, Cells
from polycast.regions.problem import BoundingProblem, raise_singular
from polycast.tracing.derivatives.transform import linearize_with_poles
from polycast.tracing.tensor import create_input_tensors

# The outputs of a condition graph. The system's outputs follow, and then the poles at its jumps.
_VALUE, _CHANGE, _DISTANCE, _SYSTEM = range(4)

MIN_CELL_WIDTH = 1e-5  # relative to the distance from the equilibrium; then V's change counts as 0
MAX_ORDER = 4


class Level(NamedTuple):
    """No obstacle has V <= `proved`. `obstacle` is the lowest found, with V = `observed`."""

    proved: float
    observed: float
    obstacle: Floats
    is_tight: bool


def build_condition_graph(system: StableSystem, lyapunov: Graph) -> Graph:
    """Return the graph of V, its change, the squared distance in the metric, and the system."""
    n = len(system.box)
    (x,) = create_input_tensors([(n,)])
    if system.continuous:
        field, field_poles = linearize_with_poles(system.graph, x, range(n))
        function, poles = linearize_with_poles(lyapunov, x, range(n))
        value, outputs = function.values[-1], field.values[-1]
        rate = function.push_forward(outputs[None])[-1]
        change, poles = x.lift(0.0 if rate is None else rate), poles + field_poles
    else:
        value, outputs, poles = x.apply_graph(lyapunov), x.apply_graph(system.graph), []
        change = outputs.apply_graph(lyapunov) - value
    z = (x - system.equilibrium) @ system.metric.T
    parts = value, change, np.sum(z * z), outputs, *poles
    indices = np.concatenate([part.indices.ravel() for part in parts])
    return x.builder.finish(indices, merge_duplicates=True)


def find_obstacles(
    system: StableSystem, conditions: Graph, points: Floats, radius: float = 0.0
) -> tuple[Floats, NDArray[np.bool_]]:
    """Return V at `points`, and which are obstacles for a neighbourhood of `radius`."""
    values = evaluate_graph(conditions, points)
    is_rising = ~(values[:, _CHANGE] < 0) & (values[:, _DISTANCE] > radius**2)
    is_leaving = system.is_leaving(points, values[:, _SYSTEM : _SYSTEM + points.shape[1]])
    return values[:, _VALUE], is_rising | is_leaving


class LevelBounder(NamedTuple):
    """The objective is -V on the obstacles.

    Root 0 is the box. In continuous time, the lower faces and then the upper faces follow.
    """

    system: StableSystem
    conditions: Graph
    radius: float
    order: int
    batching: Batching

    def bound_cells(self, cells: Cells, goals: Floats, tolerances: Floats) -> CellBounds:
        system, n = self.system, cells.lower.shape[1]
        inputs = TaylorModels.from_cells(cells.lower, cells.upper, np.arange(n), self.order)
        enclosure = enclose_graph(self.conditions, inputs)
        models = enclosure.outputs
        lower, upper = models.lower, models.upper
        low, high = lower[:, _SYSTEM : _SYSTEM + n], upper[:, _SYSTEM : _SYSTEM + n]
        # On each cell, one signed output is >= 0 at all obstacles, if `is_constrained`.
        on_face = cells.roots > 0
        columns = np.where(on_face, _SYSTEM + (cells.roots - 1) % n, _CHANGE)
        signs = np.where(on_face & (cells.roots <= n), -1.0, 1.0)
        is_constrained = enclosure.failed_node == 0
        if not system.continuous:
            is_constrained &= ((system.box.lower <= low) & (high <= system.box.upper)).all(axis=1)
        levels = bound_constrained_minimum(models, _VALUE, columns, signs)
        levels = np.fmax(lower[:, _VALUE], np.where(is_constrained, levels, -np.inf))
        is_near = upper[:, _DISTANCE] <= round_down(self.radius**2)
        bounds = np.where(is_near, -np.inf, -levels)
        points, values = self._sample_cells(cells, bounds > goals[:, 0])
        return CellBounds(bounds[:, None], np.zeros(cells.lower.shape), points, values[..., None])

    def _sample_cells(self, cells: Cells, is_open: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        widths, box = cells.upper - cells.lower, self.system.box
        points = cells.lower + widths / 2
        distances = np.abs((points - self.system.equilibrium) / box.width).max(axis=1)
        is_narrow = (widths / box.width).max(axis=1) < MIN_CELL_WIDTH * distances
        levels, is_obstacle = find_obstacles(
            self.system, self.conditions, points[is_open], self.radius
        )
        values = np.full(len(points), -np.inf)
        is_obstacle = (is_obstacle | is_narrow[is_open]) & np.isfinite(levels)
        values[is_open] = np.where(is_obstacle, -levels, -np.inf)
        return points[:, None], values[:, None]


def search_level(
    system: StableSystem, conditions: Graph, radius: float, rtol: float, deadline: Deadline
) -> Level:
    """Bound V on the obstacles from below, to within `rtol` of its rise from the equilibrium."""
    box, n = system.box, len(system.box)
    lower, upper = np.tile(box.lower, (2 * n + 1, 1)), np.tile(box.upper, (2 * n + 1, 1))
    np.fill_diagonal(upper[1 : n + 1], box.lower)
    np.fill_diagonal(lower[n + 1 :], box.upper)
    roots = slice(None if system.continuous else 1)
    problem = BoundingProblem(conditions, box)
    order = min(problem.choose_order(0), MAX_ORDER)
    batching = problem.plan_batches(order, False, 2000 * conditions.n_outputs)
    whole = TaylorModels.from_cells(lower[:1], upper[:1], np.arange(n), order)
    ceiling = min(float(enclose_graph(conditions, whole).outputs.upper[0, _VALUE]), 1e300)
    floor = float(evaluate_graph(conditions, system.equilibrium[None])[0, _VALUE])

    def get_goals(observed: Floats) -> float:
        lowest = -float(observed.max())
        return -(ceiling if lowest > ceiling else lowest - rtol * abs(lowest - floor))

    search = BranchAndBound(lower[roots], upper[roots], 1, problem.workers)
    bounder = LevelBounder(system, conditions, radius, order, batching)
    search.run(bounder, get_goals, deadline, "Proving the level")
    if (cell := search.singular_cell) is not None:
        raise_singular(conditions, cell.lower[0], cell.upper[0])
    proved = min(float(round_down(-search.bounds.max())), ceiling)
    obstacle = search.witnesses[search.observed.argmax(), 0]
    return Level(proved, -float(search.observed.max()), obstacle, search.is_complete)
