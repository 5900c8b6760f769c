"""Bounds on ±(model - reference) for a batch of cells, from linear bounds and Taylor models.

Objective j is reference - model for output j, and objective n + j is model - reference.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import ROUNDING_ERROR, compute_center_radius, inflate_bound, round_up
from polycast.enclosure.combinations import add_polynomials, bound_line_constants
from polycast.enclosure.linear_bounds.lines import build_constraint_lines, clip_cells
from polycast.enclosure.linear_bounds.propagation import (
    LinearBounds,
    Objectives,
    bound_linearly,
    build_range_forms,
)
from polycast.enclosure.polynomial_range import bound_polynomial_maximum
from polycast.enclosure.propagation import enclose_graph
from polycast.enclosure.reference import Reference
from polycast.enclosure.taylor_models import TaylorModels
from polycast.enclosure.term_table import MAX_ORDER
from polycast.graph.nodes import Graph
from polycast.polynomial.basis import get_chains
from polycast.polynomial.terms import count_terms
from polycast.regions.budget import Batching
from polycast.regions.cells import CellBounds, Cells
from polycast.regions.problem import evaluate_finite
from polycast.regions.splitting import choose_neurons

MAX_WITNESS_COUNT = 6  # points per cell at which the model is evaluated
MAX_LINE_EFFORT = 3000.0  # linear bounds are cheap, so a split soon costs less than more effort


class Constraints(NamedTuple):
    """Restricts root box k to the points x with lower[k] <= matrix @ x <= upper[k]."""

    matrix: Floats  # (constraints, inputs)
    lower: Floats  # (roots, constraints); entries may be infinite
    upper: Floats

    def build_lines(
        self, lower: Floats, upper: Floats, variables: Indices, roots: Indices
    ) -> Floats:
        constants = np.hstack([-self.lower[roots], self.upper[roots]])
        return build_constraint_lines(
            lower, upper, variables, np.vstack([self.matrix, -self.matrix]), constants
        )

    def contains(self, roots: Indices, points: Floats) -> NDArray[np.bool_]:
        values = points @ self.matrix.T
        inside = (self.lower[roots, None] <= values) & (values <= self.upper[roots, None])
        return np.asarray(inside.all(axis=2))


class _Batch(NamedTuple):
    """The cells in work. The methods that bound them update the last three fields in place."""

    lower: Floats
    upper: Floats
    goals: Floats
    tolerances: Floats
    negated: Floats  # (cells, objectives, terms): the reference's part of each objective, in t
    errors: Floats  # (cells, objectives): the rounding in that
    bounds: Floats
    scores: Floats  # (cells, variables)
    peaks: Floats  # (cells, objectives, variables): the t at which each bound is about attained


class ErrorBounder(NamedTuple):
    """If `is_linear`, Taylor models are tried only on the cells where they might meet a goal."""

    graph: Graph
    variables: Indices
    reference: Reference
    pieces: Indices  # of the reference, per root
    constraints: Constraints | None
    is_linear: bool
    order: int
    efforts: tuple[float, float]  # for `bound_polynomial_maximum`: on roots, and on other cells
    batching: Batching

    def bound_cells(self, cells: Cells, goals: Floats, tolerances: Floats) -> CellBounds:
        variables, lower, upper, bounds = (
            self.variables,
            cells.lower,
            cells.upper,
            cells.bounds.copy(),
        )
        domain = None
        if self.constraints is not None:
            lines = self.constraints.build_lines(lower, upper, variables, cells.roots)[:, None]
            margins = np.ones((len(lower), 1))
            lower, upper = clip_cells(lower, upper, variables, lines, 0 * margins, margins)
            bounds[margins[:, 0] == 0] = -np.inf
            domain = self.constraints.build_lines(lower, upper, variables, cells.roots)
        center, radius = compute_center_radius(lower, upper)
        rescaled, errors = self.reference.rescale_to_cells(
            self.pieces[cells.roots], center[:, variables], radius[:, variables]
        )
        batch = _Batch(
            lower, upper, goals, tolerances, np.concatenate([rescaled, -rescaled], axis=1),
            np.tile(errors, 2), bounds, np.zeros((len(lower), len(variables))),
            np.zeros((*goals.shape, len(variables))),
        )  # fmt: skip
        effort = self.efforts[bool(cells.depths.any())]
        signs = neurons = None
        is_promising = bounds > -np.inf
        if self.is_linear:
            linear = self._bound_linearly(batch, cells, domain, effort)
            lower, upper = clip_cells(lower, upper, variables, linear.lines, goals, bounds)
            signs = linear.signs
            neurons = choose_neurons(linear.neurons, linear.neuron_scores, batch.scores)
            is_promising = (bounds > goals) & (bounds - 2 * linear.curvatures <= goals)
            is_promising |= np.isinf(linear.lines[:, :, 0, -1]) & (bounds > goals)
        if len(rows := np.flatnonzero(is_promising.any(axis=1))):
            part = _Batch._make(field[rows] for field in batch)
            self._bound_taylor_models(part, effort)
            for field, values in zip(batch[-3:], part[-3:], strict=True):
                field[rows] = values
        scores = np.zeros(lower.shape)
        scores[:, variables] = batch.scores
        points, values = self._sample_peaks(batch, cells, center, radius)
        return CellBounds(bounds, scores, points, values, lower, upper, signs, neurons)

    def evaluate_points(self, roots: Indices, points: Floats) -> Floats:
        """Return the objectives at (rows, samples, inputs) points; -inf outside the constraints."""
        is_inside = np.ones(points.shape[:2], np.bool_)
        if self.constraints is not None:
            is_inside = self.constraints.contains(roots, points)
        differences = -self.reference.evaluate_points(
            self.pieces[roots], points[..., self.variables]
        )
        differences[is_inside] += evaluate_finite(self.graph, points[is_inside])
        values = np.nan_to_num(np.concatenate([-differences, differences], axis=2), nan=0.0)
        return np.where(is_inside[..., None], values, -np.inf)

    def _bound_linearly(
        self, batch: _Batch, cells: Cells, domain: Floats | None, effort: float
    ) -> LinearBounds:
        """Fold the reference's linear part into the backward pass, and bound the rest of it."""
        n, forms = len(self.variables), build_range_forms(len(batch.goals), self.graph.n_outputs)
        objectives, curved = Objectives(forms), batch.negated[..., n + 1 :]
        if not self._is_reference_zero:
            powers = get_chains(n, self.reference.order).powers[:, n + 1 :]
            sizes = np.where((powers % 2 == 0).all(axis=0), np.maximum(curved, 0.0), np.abs(curved))
            rise = inflate_bound(sizes.sum(axis=2))
            forms["constant"][..., 0] = round_up(
                batch.negated[..., 0] + inflate_bound(rise + batch.errors)
            )
            offsets = batch.negated[..., 1 : n + 1] if self.reference.order else 0 * batch.peaks
            objectives = Objectives(forms, offsets, rise)
        linear = bound_linearly(
            self.graph, batch.lower, batch.upper, self.variables, objectives, batch.goals,
            batch.bounds, cells.signs, domain,
        )  # fmt: skip
        lines = linear.lines[:, :, 0]
        batch.bounds[:], batch.scores[:] = linear.bounds, linear.scores
        batch.peaks[:] = np.sign(lines[..., :n])
        if curved.size:
            is_open = (linear.bounds > batch.goals) & (lines[..., n] < np.inf)
            shares = np.where(is_open, rise / linear.slacks, 0.0)[..., None]
            batch.scores[:] += (_normalise(np.abs(curved) @ powers.T) * shares).sum(axis=1)
            effort = min(effort, MAX_LINE_EFFORT) if cells.depths.any() else effort
            self._bound_curved_lines(batch, lines, rise, is_open, effort)
        return linear

    def _bound_curved_lines(
        self, batch: _Batch, lines: Floats, rise: Floats, is_open: NDArray[np.bool_], effort: float
    ) -> None:
        """Put the reference's higher terms back in each line, in place of their bound `rise`."""
        n, order = len(self.variables), self.reference.order
        pairs = np.nonzero(is_open & (lines[..., n] - 2 * rise <= batch.goals))
        if order > MAX_ORDER or not len(pairs[0]):
            return
        rows, lines, rise = batch.negated[pairs], lines[pairs], rise[pairs]
        rows[:, 0], rows[:, 1 : n + 1] = 0.0, lines[:, :n]
        constants = bound_line_constants(lines, rise)
        goals, gaps = batch.goals[pairs] - constants, 0.3 * batch.tolerances[pairs]
        maxima = bound_polynomial_maximum(rows, n, order, goals, gaps, effort)
        batch.bounds[pairs] = np.fmin(batch.bounds[pairs], round_up(maxima.bounds + constants))
        batch.peaks[pairs] = maxima.points

    def _bound_taylor_models(self, batch: _Batch, effort: float) -> None:
        """Subtract the reference from the model's polynomial, and bound the difference."""
        n, shape = len(self.variables), batch.goals.shape
        inputs = TaylorModels.from_cells(batch.lower, batch.upper, self.variables, self.order)
        enclosure = enclose_graph(self.graph, inputs)
        model, negated = enclosure.outputs, batch.negated
        order = max(model.degree, min(self.reference.order, MAX_ORDER))
        size = count_terms(n, order)
        rows, errors = add_polynomials(
            np.hstack([-model.coefficients, model.coefficients]), negated, size
        )
        remainder = inflate_bound(np.tile(model.remainder, 2) + errors + batch.errors)
        goals, gaps = batch.goals - remainder, 0.3 * np.maximum(remainder, batch.tolerances)
        maxima = bound_polynomial_maximum(
            rows.reshape(-1, size), n, order, goals.ravel(), gaps.ravel(), effort
        )
        tops = maxima.bounds.reshape(shape)

        ends = np.hstack([-model.lower, model.upper])  # sharper where the model saturates or jumps
        if not self._is_reference_zero:
            spread = inflate_bound(np.abs(negated[..., 1:]).sum(axis=2) + batch.errors)
            ends = round_up(round_up(ends + negated[..., 0]) + spread)
        bounds = np.fmin(round_up(tops + remainder), ends)

        # The most urgent bound is loose by its remainder and by what the polynomial's bound leaves.
        urgency = np.where(
            batch.goals < np.inf, np.fmin(bounds, batch.bounds) - batch.goals, -np.inf
        )
        worst = np.arange(len(rows)), (urgency / batch.tolerances).argmax(axis=1)
        curvature = np.abs(rows[worst][:, n + 1 :]) @ get_chains(n, order).powers.T[n + 1 :]
        slack = np.maximum(tops - maxima.attained.reshape(shape), 0.0)[worst]
        scores = _normalise(enclosure.split_scores) * remainder[worst][:, None]
        scores += _normalise(curvature) * slack[:, None]
        is_better = (bounds <= batch.bounds) | (not self.is_linear)
        batch.scores[is_better[worst]] = scores[is_better[worst]]
        batch.peaks[is_better] = maxima.points.reshape(*shape, n)[is_better]
        np.fmin(batch.bounds, bounds, out=batch.bounds)

    def _sample_peaks(
        self, batch: _Batch, cells: Cells, center: Floats, radius: Floats
    ) -> tuple[Floats, Floats]:
        """Evaluate each root and each open cell where its most urgent bounds are attained."""
        urgency = (
            np.where(batch.goals < np.inf, batch.bounds - batch.goals, -np.inf) / batch.tolerances
        )
        worst = np.argsort(-urgency, axis=1, kind="stable")[:, :MAX_WITNESS_COUNT]
        rows = np.arange(len(worst))[:, None]
        points = np.repeat(center[:, None], worst.shape[1], axis=1)
        steps = batch.peaks[rows, worst] * radius[:, None, self.variables]
        points[..., self.variables] += steps * (1 + 8 * ROUNDING_ERROR)
        points = np.clip(points, batch.lower[:, None], batch.upper[:, None])
        is_needed = (urgency[rows, worst] > 0) | (cells.depths[:, None] == 0)
        values = np.full((*worst.shape, urgency.shape[1]), -np.inf)
        if is_needed.any():
            roots = cells.roots[np.nonzero(is_needed)[0]]
            values[is_needed] = self.evaluate_points(roots, points[is_needed][:, None])[:, 0]
        return points, values

    @property
    def _is_reference_zero(self) -> bool:
        reference = self.reference
        return not (reference.order or reference.coefficients.any() or reference.slack.any())


def _normalise(amounts: Floats) -> Floats:
    return amounts / (amounts.sum(axis=-1, keepdims=True) + 1e-300)
