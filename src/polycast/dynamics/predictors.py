"""The unconstrained prediction of one step, and the compiled loop that polynomials can run in."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.base.arrays import Floats, Indices, as_count, as_floats
from polycast.base.errors import InputError, SingularityError
from polycast.dynamics.newton import ConstraintTables, Workspace, project_rows
from polycast.dynamics.systems import System, evaluate_system, get_input_limits
from polycast.expansion.plan import get_expansion_plan
from polycast.graph.model import Model
from polycast.native.jit import kernel
from polycast.polynomial import terms
from polycast.polynomial.dense_evaluation import evaluate_into, get_workspace_size
from polycast.polynomial.piece_evaluation import evaluate_pieces, find_first_outside
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.tree import Tree

DEFAULT_ORDER = 3
MAX_INTERPRETED_ROWS = 64  # up to here, a model's expansion of order 0 is quicker than calling it


class Pieces(NamedTuple):
    """A polynomial or a piecewise one as arrays, to be used between `lower` and `upper`."""

    lower: Floats
    upper: Floats
    variables: Indices
    centers: Floats  # (pieces, variables)
    coefficients: Floats  # (pieces, terms of the variables, outputs)
    order: int

    @classmethod
    def from_polynomial(cls, coefficients: Floats, centers: Floats, order: int) -> Pieces:
        """One piece, valid everywhere."""
        far = np.full(centers.shape[1], np.inf)
        return cls(-far, far, np.arange(len(far)), centers, coefficients, order)


class Predictor:
    """(starts, inputs) -> (starts, outputs). `pieces`, if set, does that in `advance_steps`."""

    expansions = 0
    tree: Tree | None = None  # with None, `advance_steps` compiles no search for the piece

    def __init__(self, system: System, extrapolate: bool = False) -> None:
        self.system = system
        self.pieces: Pieces | None = None
        if isinstance(system, Model):
            return
        p = system.representation
        if isinstance(p.terms, DenseTermSet) and not p.stages:
            variables = np.array(p.terms.variables, np.int64)
            lower, upper = get_input_limits(system, extrapolate)
            centers, coefficients = p.centers.take(variables, axis=1), p.coefficients.copy()
            self.pieces = Pieces(lower, upper, variables, centers, coefficients, p.order)
            if p.n_pieces > 1 or len(variables) < p.n_inputs:
                self.tree = p.tree

    def __call__(self, inputs: Floats) -> Floats:
        if isinstance(self.system, Model) and len(inputs) <= MAX_INTERPRETED_ROWS:
            with suppress(SingularityError):  # the plain call below shows which start it was
                return get_expansion_plan(self.system.graph, 0).expand(inputs)[0][:, 0]
        return evaluate_system(self.system, inputs)


class Reexpander(Predictor):
    """Predicts with a Taylor polynomial, expanded anew when an input strays from its centre."""

    def __init__(
        self, model: System, order: int | None, radius: ArrayLike | None, n_starts: int
    ) -> None:
        if not isinstance(model, Model):
            raise InputError("order= and reexpand= expand a model. Give it, not its polynomial.")
        super().__init__(model)
        self.order = DEFAULT_ORDER if order is None else as_count(order, "order")
        self.radius = as_floats(np.inf if radius is None else radius, "reexpand")
        if (
            isinstance(radius, bool)
            or self.radius.shape not in ((), (model.n_inputs,))
            or not (self.radius >= 0).all()
        ):
            raise InputError(
                "reexpand is how far an input may move before the model is expanded again. "
                f"Give a distance, 0 or more, or one for each of the {model.n_inputs} inputs."
            )
        count = terms.check_term_count(model.n_inputs, self.order, n_starts * model.n_outputs)
        self.plan = get_expansion_plan(model.graph, self.order)
        self.coefficients = np.zeros((n_starts, count, model.n_outputs))
        self.centers = np.full((n_starts, model.n_inputs), np.nan)

    def refresh_expansions(self, inputs: Floats) -> int:
        """Expand again for the starts that have strayed, and count them."""
        near = (inputs >= self.centers - self.radius) & (inputs <= self.centers + self.radius)
        stale = np.flatnonzero(~near.all(axis=1))
        if len(stale):
            self.coefficients[stale] = self.plan.expand(inputs[stale])[0]
            self.centers[stale] = inputs[stale]
            self.expansions += len(stale)
            if len(inputs) == 1:
                whole = self.pieces or Pieces.from_polynomial(
                    self.coefficients, self.centers, self.order
                )
                whole.lower[:], whole.upper[:] = inputs[0] - self.radius, inputs[0] + self.radius
                self.pieces = whole
        return len(stale)

    def __call__(self, inputs: Floats) -> Floats:
        if self.refresh_expansions(inputs) == len(inputs):
            return self.coefficients[:, 0].copy()
        monomials = terms.evaluate_monomials(inputs - self.centers, self.order)
        return (monomials[:, None] @ self.coefficients)[:, 0]


@kernel
def advance_steps(
    tree: Tree | None,
    pieces: Pieces,
    schedule: Indices,
    tables: ConstraintTables,
    work: Workspace,
    current: Floats,
    controls: Floats,
    states: Floats,
    residuals: Floats,
    status: NDArray[np.int8],
    first: int,
    last: int,
) -> int:
    """Take steps `first` to `last`, but stop before any that needs Python, and return its number.

    `current` is (starts, outputs), and `controls` is (starts or 1, steps or 1, controls).
    """
    n_starts, n_outputs = current.shape
    n_inputs = len(pieces.lower)
    fed, n_hidden = n_inputs - controls.shape[2], n_outputs - states.shape[2]
    inputs, predicted = np.empty((n_starts, n_inputs)), np.empty(current.shape)
    scratch = np.empty(get_workspace_size(schedule))
    for step in range(first, last + 1):
        time = min(step, controls.shape[1]) - 1
        for row in range(n_starts):
            for i in range(fed):
                inputs[row, i] = current[row, i]
            for i in range(fed, n_inputs):
                inputs[row, i] = controls[min(row, len(controls) - 1), time, i - fed]
        if find_first_outside(pieces.lower, pieces.upper, inputs) >= 0:
            return step
        if tree is None:
            evaluate_into(
                predicted, pieces.coefficients[0], pieces.centers[0], schedule, inputs, scratch
            )
        else:
            cuts = tree.axes, tree.thresholds, tree.children
            evaluate_pieces(*cuts, *pieces[2:-1], schedule, inputs, predicted)
        for row in range(n_starts):
            for j in range(n_outputs):
                if not math.isfinite(predicted[row, j]):
                    return step
        if not project_rows(tables, work, predicted, residuals[step], status[step]):
            return step
        for row in range(n_starts):
            for j in range(n_outputs):
                current[row, j] = predicted[row, j]
            for j in range(n_hidden, n_outputs):
                states[step, row, j - n_hidden] = predicted[row, j]
    return last + 1
