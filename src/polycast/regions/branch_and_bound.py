"""The one branch and bound: upper bounds on the maxima of several objectives over boxes.

Each round splits the cells whose bounds are furthest above their goals, and has a bounder bound
the children. The state is plain arrays and no choice depends on threads or on the clock, so only a
time limit that expires can change a result, and a checkpoint can replay the rounds.

The invariant: every point of a root box lies in an open cell, or has no objective above `settled`.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from polycast.base import progress
from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import UNDERFLOW_ERROR, compute_midpoint
from polycast.parallel.batches import BatchRunner
from polycast.regions.budget import Deadline, map_batches
from polycast.regions.cells import Bounder, CellBounds, Cells
from polycast.regions.splitting import choose_axes

MAX_OPEN_BYTES = 2**26  # past half of this, the search goes depth first
MAX_UNBOUNDED_DEPTH = 200  # splits after which a cell without a finite bound counts as singular

# From the (roots, objectives) values observed so far, the bounds that suffice. A goal may rise
# during a search, but never falls. An infinite goal ends the work on that objective.
type GoalFunction = Callable[[Floats], ArrayLike]


class BranchAndBound:
    """A search over the (roots, inputs) boxes from `lower` to `upper`.

    `bounds` (proved) and `observed` are (roots, objectives), and `witnesses` holds the point of
    each observed value. `half_widths` is 0 for the inputs that must not be split. If
    `seeks_violation`, half of each round goes to the cells whose own points came nearest to a goal.
    """

    def __init__(
        self,
        lower: Floats,
        upper: Floats,
        objective_count: int,
        runner: BatchRunner,
        *,
        half_widths: Floats | None = None,
        neuron_count: int = 0,
        seeks_violation: bool = False,
    ) -> None:
        count = len(lower)
        self.runner, self.seeks_violation = runner, seeks_violation
        self.half_widths = (
            (upper / 2 - lower / 2).max(axis=0) if half_widths is None else half_widths
        )
        self.observed = np.full((count, objective_count), -np.inf)
        self.settled = self.observed.copy()
        self.witnesses = np.repeat(compute_midpoint(lower, upper)[:, None], objective_count, axis=1)
        self.cell_count = self.split_count = 0
        self.is_complete = False
        self.singular_cell: Cells | None = None  # where no split gives a finite bound
        zeros, signs = np.zeros(count, np.int64), np.zeros((count, neuron_count), np.int8)
        self.open = Cells(
            lower, upper, np.arange(count), -self.observed, signs, zeros, np.ones(count),
            np.zeros(count), zeros,
        )  # fmt: skip
        self._deferred = list[Cells]()  # a stack of open cells that wait for memory
        self._stuck_volume = 0.0  # of the cells that missed a goal and could not be split

    @property
    def bounds(self) -> Floats:
        bounds = self.settled.copy()
        for cells in self.open, *self._deferred:
            np.maximum.at(bounds, cells.roots, cells.bounds)
        return bounds

    @property
    def undecided_fraction(self) -> float:
        """The mean fraction of a root box on which some bound is still above its goal."""
        volume = sum(float(cells.volumes.sum()) for cells in (self.open, *self._deferred))
        return min(1.0, (volume + self._stuck_volume) / len(self.observed))

    def record_points(self, roots: Indices, points: Floats, values: Floats) -> None:
        """Observe (rows, samples, objectives) values at (rows, samples, inputs) points."""
        if not values.size:
            return
        best = values.max(axis=1)
        rows, objectives = np.nonzero(best > self.observed[roots])
        order = np.argsort(best[rows, objectives], kind="stable")  # the last assignment counts
        rows, objectives = rows[order], objectives[order]
        samples = values[rows, :, objectives].argmax(axis=1)
        self.observed[roots[rows], objectives] = best[rows, objectives]
        self.witnesses[roots[rows], objectives] = points[rows, samples]

    def compute_goals(self, get_goals: GoalFunction) -> tuple[Floats, Floats]:
        """Return the goals, and for each objective the least gap from an observed value to one."""
        goals = np.broadcast_to(np.asarray(get_goals(self.observed), float), self.observed.shape)
        gaps = np.where(goals > self.observed, goals - self.observed, np.inf).min(axis=0)
        return goals, np.where(gaps < np.inf, np.maximum(gaps, UNDERFLOW_ERROR), 1.0)

    def run(
        self,
        bounder: Bounder,
        get_goals: GoalFunction,
        deadline: Deadline,
        activity: str,
        *,
        max_cells: int | None = None,
        after_round: Callable[[], None] | None = None,
    ) -> None:
        """Work until every bound meets its goal, or no cell can be split, or `deadline` expires.

        The first round always finishes, so that every root has a bound. `max_cells` limits the
        number of parts of the roots. `after_round` may look at `open` and call `record_points`.
        """
        new, waiting = self.open, self.open.select(slice(0))
        while True:
            self.open = Cells.join([waiting, self._bound(bounder, new, get_goals, deadline)])
            if after_round is not None:
                after_round()
            goals, tolerances = self.compute_goals(get_goals)
            urgency = self._settle_open_cells(goals, tolerances)
            while not len(urgency) and self._deferred:
                self.open = self._deferred.pop()
                urgency = self._settle_open_cells(goals, tolerances)
            count = min(len(urgency), max(2 * bounder.batching.rows, len(urgency) // 4))
            if max_cells is not None:
                count = min(count, max_cells - len(self.observed) - self.split_count)
            if count <= 0 or deadline.is_expired() or self.singular_cell is not None:
                self.is_complete = bool((self.bounds <= goals).all())
                return
            message = f"{activity}: {self.cell_count:,} cells"
            progress.report_progress(message, 1 - self.undecided_fraction)
            selected, rest = self._select(urgency, count)
            new, waiting = self.open.select(selected).split(), self.open.select(rest)
            self.split_count += len(selected)
            if self._is_memory_short(len(urgency), 8 * bounder.batching.rows):
                self._deferred.append(waiting)
                waiting = waiting.select(slice(0))

    def _bound(
        self, bounder: Bounder, cells: Cells, get_goals: GoalFunction, deadline: Deadline
    ) -> Cells:
        """Bound `cells`. Those that `deadline` leaves out keep their parents' bounds."""
        goals, tolerances = self.compute_goals(get_goals)
        goals = goals[cells.roots]
        rows = goals, np.broadcast_to(tolerances, goals.shape), *cells
        limit = deadline if self.cell_count else None
        results = map_batches(self.runner, _bound_batch, bounder, rows, bounder.batching, limit)
        bounds, scores, points, values, lower, upper, signs, neurons = results
        count = len(bounds)
        done, goals = cells.select(slice(count)), goals[:count]
        self.cell_count += count
        self.record_points(done.roots, points, values)

        bounds = np.fmin(done.bounds, bounds)
        is_clipped = ((lower > done.lower) | (upper < done.upper)).any(axis=1)
        outside = np.minimum(bounds[is_clipped], goals[is_clipped])
        np.maximum.at(self.settled, done.roots[is_clipped], outside)
        widths = done.upper - done.lower
        fractions = np.divide(upper - lower, widths, out=np.ones(widths.shape), where=widths > 0)
        is_unbounded = ((bounds == np.inf) & (goals < np.inf)).any(axis=1)
        scores = np.where(is_unbounded[:, None], 0.0, scores * fractions)
        axes = choose_axes(lower, upper, scores, self.half_widths)
        for row in np.flatnonzero(
            is_unbounded & ((axes < 0) | (done.depths > MAX_UNBOUNDED_DEPTH))
        ):
            self.singular_cell = done.select(slice(row, row + 1))
            break
        attained = (values.max(axis=1, initial=-np.inf) - goals) / tolerances
        done = done._replace(
            lower=lower,
            upper=upper,
            bounds=bounds,
            signs=signs,
            volumes=done.volumes * fractions.prod(axis=1),
            attained=np.where(bounds > goals, attained, -np.inf).max(axis=1),
            splits=np.where(neurons >= 0, lower.shape[1] + neurons, axes),
        )
        return (
            done
            if count == len(cells.roots)
            else Cells.join([done, cells.select(slice(count, None))])
        )

    def _settle_open_cells(self, goals: Floats, tolerances: Floats) -> Floats:
        """Close the cells that need, or allow, no more work. Return the others' urgency."""
        cells = self.open
        goals = goals[cells.roots]
        is_open = (cells.bounds > goals).any(axis=1)
        is_stuck = is_open & (cells.splits < 0)
        is_open &= ~is_stuck
        self._stuck_volume += float(cells.volumes[is_stuck].sum())
        np.maximum.at(self.settled, cells.roots[~is_open], cells.bounds[~is_open])
        self.open, goals = cells.select(is_open), goals[is_open]
        excess = np.where(goals < np.inf, self.open.bounds - goals, 0.0)
        return np.max(excess / tolerances, axis=1)

    def _select(self, urgency: Floats, count: int) -> tuple[Indices, Indices]:
        """Return the rows of the `count` open cells to split next, and those of the others."""
        if (is_unbounded := urgency == np.inf).any():  # depth first, so that a pole is soon found
            ranking = np.argsort(np.where(is_unbounded, -self.open.depths, 1), kind="stable")
            count = min(count, 8, int(is_unbounded.sum()))
        else:
            ranking = np.argsort(-urgency, kind="stable")
            if self.seeks_violation:
                tail = ranking[count // 2 :]
                tail[:] = tail[np.argsort(-self.open.attained[tail], kind="stable")]
        return ranking[:count], ranking[count:]

    def _is_memory_short(self, open_count: int, min_count: int) -> bool:
        """Whether the open cells fill half of the memory that the deferred ones leave.

        The cells that wait are then deferred until their split siblings are finished. The stack's
        levels halve down to `min_count` cells each, and the depth of a cell is bounded.
        """
        cell_bytes = sum(field[:1].nbytes for field in self.open)
        free_count = MAX_OPEN_BYTES // cell_bytes - sum(
            len(cells.roots) for cells in self._deferred
        )
        return open_count > max(free_count // 2, min_count)


def _bound_batch(
    bounder: Bounder, goals: Floats, tolerances: Floats, *fields: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Run on a worker: return the fields of `CellBounds`, with the defaults filled in."""
    cells = Cells._make(fields)
    with np.errstate(all="ignore"):
        result: CellBounds = bounder.bound_cells(cells, goals, tolerances)
    defaults = cells.lower, cells.upper, cells.signs, np.full(len(goals), -1)
    optional = zip(result[4:], defaults, strict=True)
    filled = (np.asarray(default if value is None else value) for value, default in optional)
    return *result[:4], *filled
