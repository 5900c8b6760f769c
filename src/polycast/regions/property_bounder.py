"""Bounds on the margins of a property for a batch of cells, and gradient ascent on them."""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import compute_midpoint, inflate_bound, round_up
from polycast.enclosure.combinations import mix_polynomials
from polycast.enclosure.linear_bounds.lines import clip_cells
from polycast.enclosure.linear_bounds.propagation import LinearBounds, Objectives, bound_linearly
from polycast.enclosure.polynomial_range import bound_polynomial_maximum
from polycast.enclosure.propagation import enclose_graph
from polycast.enclosure.taylor_models import TaylorModels
from polycast.regions.budget import Batching
from polycast.regions.candidates import Candidates
from polycast.regions.cells import CellBounds, Cells
from polycast.regions.gradients import Tape
from polycast.regions.margins import Margins
from polycast.regions.problem import evaluate_finite
from polycast.regions.splitting import choose_neurons

ASCENT_STEP_COUNT = 24
FIRST_STEP, LAST_STEP = 0.3, 0.003  # as fractions of the cell's widths
POLYNOMIAL_EFFORT = 2e4


class PropertyBounder(NamedTuple):
    """Taylor models are tried only where they might prove what the linear bounds could not."""

    margins: Margins
    candidates: Candidates
    variables: Indices
    order: int
    batching: Batching

    def bound_cells(self, cells: Cells, goals: Floats, tolerances: Floats) -> CellBounds:
        variables, forms = self.variables, self.margins.forms[cells.roots]
        lower, upper, bounds = cells.lower.copy(), cells.upper.copy(), cells.bounds.copy()
        if len(integers := self.candidates.integer_inputs):
            low, high = np.ceil(lower[:, integers]), np.floor(upper[:, integers])
            bounds[(low > high).any(axis=1)] = -np.inf
            kept = np.ix_(np.flatnonzero((low <= high).all(axis=1)), integers)
            lower[kept], upper[kept] = np.ceil(lower[kept]), np.floor(upper[kept])
        linear = bound_linearly(
            self.margins.graph,
            lower,
            upper,
            variables,
            Objectives(forms),
            goals,
            bounds,
            cells.signs,
        )
        bounds, scores = linear.bounds, np.zeros(lower.shape)
        scores[:, variables] = linear.scores
        clipped_lower, clipped_upper = clip_cells(
            lower, upper, variables, linear.lines, goals, bounds
        )
        is_promising = (bounds - 2 * linear.curvatures <= goals) | np.isinf(
            linear.lines[:, :, 0, -1]
        )
        if (is_promising := is_promising & (bounds > goals)).any():
            self._bound_taylor_models(lower, upper, forms, goals, linear, is_promising)
        points, values = self._sample_cells(
            clipped_lower, clipped_upper, cells.roots, linear, goals
        )
        neurons = choose_neurons(linear.neurons, linear.neuron_scores, scores)
        return CellBounds(
            bounds,
            scores,
            points,
            values,
            clipped_lower,
            clipped_upper,
            linear.signs,
            neurons,
        )

    def evaluate_points(self, cases: Indices, points: Floats) -> tuple[Floats, Floats]:
        """Return candidates near (points, inputs), and their (points, conditions) margins."""
        points, is_valid = self.candidates.snap_points(cases, points)
        outputs = evaluate_finite(self.margins.graph, points)
        margins = self.margins.evaluate_forms(cases, outputs).min(axis=2)
        return points, np.where(is_valid[:, None], margins, -np.inf)

    def _sample_cells(
        self, lower: Floats, upper: Floats, cases: Indices, linear: LinearBounds, goals: Floats
    ) -> tuple[Floats, Floats]:
        """Evaluate each open cell at its center, and where its highest bound is attained."""
        points = np.repeat(compute_midpoint(lower, upper)[:, None], 2, axis=1)
        values = np.full((len(lower), 2, goals.shape[1]), -np.inf)
        is_open = linear.bounds > goals
        if len(rows := np.flatnonzero(is_open.any(axis=1))):
            lines = linear.lines[
                rows, np.where(is_open, linear.bounds, -np.inf)[rows].argmax(axis=1)
            ]
            slopes = lines[np.arange(len(rows)), lines[..., -1].argmin(axis=1), :-1]
            selected = np.ix_(rows, self.variables)
            points[:, 1][selected] = np.where(slopes > 0, upper[selected], lower[selected])
            snapped, margins = self.evaluate_points(
                np.repeat(cases[rows], 2), points[rows].reshape(-1, lower.shape[1])
            )
            points[rows], values[rows] = (
                snapped.reshape(len(rows), 2, -1),
                margins.reshape(len(rows), 2, -1),
            )
        return points, values

    def _bound_taylor_models(
        self, lower: Floats, upper: Floats, forms: np.ndarray, goals: Floats,
        linear: LinearBounds, is_selected: np.ndarray,
    ) -> None:  # fmt: skip
        """Lower `linear.bounds` by bounding each form, and the mix that the linear bounds chose."""
        rows = np.flatnonzero(is_selected.any(axis=1))
        inputs = TaylorModels.from_cells(lower[rows], upper[rows], self.variables, self.order)
        model = enclose_graph(self.margins.graph, inputs).outputs
        local_cells, objectives = np.nonzero(is_selected[rows])
        pairs = rows[local_cells], objectives
        forms = forms[pairs]
        is_padding, outputs = forms["output"] < 0, (local_cells[:, None], forms["output"])
        ends = np.where(forms["factor"] > 0, model.upper[outputs], -model.lower[outputs])
        bounds = np.where(is_padding, np.inf, round_up(ends + forms["constant"])).min(axis=1)

        weights = linear.weights[pairs]  # they sum to exactly 1
        signed = model.coefficients[outputs] * forms["factor"][..., None]
        polynomials, errors = mix_polynomials(signed, weights, forms["constant"])
        errors += np.where(weights > 0, weights * model.remainder[outputs], 0.0).sum(axis=1)
        remainders = inflate_bound(errors)
        maxima = bound_polynomial_maximum(
            polynomials, len(self.variables), model.degree, goals[pairs] - remainders,
            0.3 * remainders, POLYNOMIAL_EFFORT,
        )  # fmt: skip
        bounds = np.fmin(bounds, round_up(maxima.bounds + remainders))
        linear.bounds[pairs] = np.fmin(linear.bounds[pairs], bounds)


def ascend_margins(
    bounder: PropertyBounder, cases: Indices, conditions: Indices, points: Floats,
    lower: Floats, upper: Floats,
) -> tuple[Floats, Floats]:  # fmt: skip
    """Climb one margin from each point, inside its cell, by steps along the gradient's signs.

    Return the best point of each climb, and all its margins.
    """
    margins, candidates, rows = bounder.margins, bounder.candidates, np.arange(len(points))
    forms, best_points, best = (
        margins.forms[cases, conditions],
        points.copy(),
        np.full(len(points), -np.inf),
    )
    momentum = np.zeros(points.shape)
    with np.errstate(all="ignore"):
        for step in np.geomspace(FIRST_STEP, LAST_STEP, ASCENT_STEP_COUNT):
            points, is_valid = candidates.snap_points(cases, points)
            tape = Tape(margins.graph, points)
            values = margins.evaluate_forms(cases, tape.values[-1])[rows, conditions]
            is_better = is_valid & (values.min(axis=1) > best)
            best[is_better], best_points[is_better] = (
                values.min(axis=1)[is_better],
                points[is_better],
            )
            least, seeds = forms[rows, values.argmin(axis=1)], np.zeros(tape.values[-1].shape)
            seeds[rows, least["output"]] = least["factor"]
            gradients = tape.compute_gradients(seeds)
            gradients += (
                gradients[:, candidates.dependent_inputs] @ candidates.substitutions[:, :-1]
            )
            gradients *= upper - lower
            momentum = momentum / 2 + gradients / (
                np.abs(gradients).sum(axis=1, keepdims=True) + 1e-300
            )
            points = np.clip(points + step * (upper - lower) * np.sign(momentum), lower, upper)
        return bounder.evaluate_points(cases, best_points)
