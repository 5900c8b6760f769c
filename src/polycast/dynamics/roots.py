"""Damped Newton iteration for the equilibria of a system, from many guesses at once."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from polycast.api.piecewise import Piecewise
from polycast.api.taylor import taylor
from polycast.base.arrays import Floats
from polycast.base.errors import SingularityError
from polycast.dynamics.systems import System, evaluate_system, get_input_limits
from polycast.graph.evaluate import evaluate_node
from polycast.graph.model import Model
from polycast.graph.nodes import Elementwise, Graph, Linear, Product, Select
from polycast.importers import load_model
from polycast.polynomial.box import Box

MAX_ITERATIONS = 150
EPSILON = float(np.finfo(float).eps)


def compute_values_and_jacobians(system: System, points: Floats) -> tuple[Floats, Floats]:
    """(n, outputs) values and (n, outputs, inputs) Jacobians."""
    if not isinstance(system, Model):
        return evaluate_system(system, points), system.jacobian(points, extrapolate=True)
    coefficients = taylor(system, at=points, order=1).coefficients
    return coefficients[:, 0], coefficients[:, 1:].swapaxes(1, 2)


class RootSearch:
    """Solves f(x) = 0, or f(x) = x for a step. The iterates stay inside `box`, if there is one.

    Without a box, `units` is the typical size of each state.
    """

    def __init__(
        self, system: System, controls: Floats, continuous: bool, box: Box | None, units: Floats
    ) -> None:
        self.system, self.controls, self.continuous = system, controls, continuous
        self.box, self.units, self.n = box, units, system.n_outputs
        self.identity = 0.0 if continuous else np.eye(self.n)
        self.lower, self.upper = get_input_limits(system)[:, : self.n]
        if box is not None:
            self.lower, self.upper = np.clip([box.lower, box.upper], self.lower, self.upper)

    def get_scales(self, points: Floats) -> Floats:
        if self.box is None:
            return self.units + np.abs(points)
        return np.broadcast_to(self.box.width, points.shape)

    def append_controls(self, points: Floats) -> Floats:
        return np.hstack([points, np.tile(self.controls, (len(points), 1))])

    def compute_residuals(self, points: Floats) -> Floats:
        values = evaluate_system(self.system, self.append_controls(points))
        return values if self.continuous else values - points

    def linearize_at(self, points: Floats) -> tuple[Floats, Floats]:
        """The residual and the system's Jacobian at each point; NaN where the model is singular."""
        # Many iterates may be clipped to one singular point, which is then isolated only once.
        inputs, inverse = np.unique(self.append_controls(points), axis=0, return_inverse=True)
        values = np.full((len(inputs), self.n), np.nan)
        jacobians = np.full((*values.shape, inputs.shape[1]), np.nan)
        is_defined = np.isfinite(evaluate_system(self.system, inputs)).all(axis=1)
        if isinstance(self.system, Piecewise) and self.system.representation.union is not None:
            is_defined &= self.system.contains(inputs)
        pending = [np.flatnonzero(is_defined)]
        while pending:
            rows = pending.pop()
            try:
                result = compute_values_and_jacobians(self.system, inputs[rows])
                values[rows], jacobians[rows] = result
            except SingularityError:
                pending += np.array_split(rows, 2) if len(rows) > 1 else []
        return values[inverse] - (0.0 if self.continuous else points), jacobians[inverse]

    def scale_jacobians(self, points: Floats, jacobians: Floats) -> tuple[Floats, Floats]:
        """The residual's Jacobian per unit of scale with rows of norm 1, and the rows' norms."""
        slopes = (jacobians[..., : self.n] - self.identity) * self.get_scales(points)[:, None]
        norms = np.abs(slopes).sum(axis=2) + 1e-300
        return slopes / norms[..., None], norms

    def find_roots(self, guesses: Floats) -> tuple[Floats, Floats]:
        """The points that converged, best first, and how far each may be from the true root."""
        points = guesses.clip(self.lower, self.upper)
        residuals, jacobians = self.linearize_at(points)
        damping = np.isfinite(jacobians).all(axis=(1, 2)).astype(float)
        for _ in range(MAX_ITERATIONS):
            if not len(rows := np.flatnonzero(damping > 1e-6)):
                break
            current, scales = points[rows], self.get_scales(points[rows])
            slopes, norms = self.scale_jacobians(current, jacobians[rows])
            moves = _solve_least_squares(slopes, residuals[rows] / norms)
            moves *= damping[rows, None] * scales
            trials = (current - moves).clip(self.lower, self.upper)
            trials = np.where(np.isfinite(trials), trials, current)
            new, new_jacobians = self.linearize_at(trials)
            sizes = [np.linalg.norm(r / norms, axis=1) for r in (new, residuals[rows])]
            is_better = (sizes[0] < sizes[1]) & np.isfinite(new_jacobians).all(axis=(1, 2))
            accepted = rows[is_better]
            points[accepted], residuals[accepted] = trials[is_better], new[is_better]
            jacobians[accepted] = new_jacobians[is_better]
            damping[rows] = np.where(is_better, np.minimum(1, 2 * damping[rows]), damping[rows] / 4)
            is_moving = np.abs(moves) > 2 * EPSILON * np.abs(current) + 1e-20 * scales
            damping[rows[~is_moving.any(axis=1)]] = 0
        # A root is a point whose residual a very small move, or rounding, would account for.
        allowed = 1e-9 * self.scale_jacobians(points, jacobians)[1]
        allowed += 1e-15 * (np.abs(jacobians[..., : self.n]) @ np.abs(points)[..., None])[..., 0]
        roots = np.flatnonzero((np.abs(residuals) <= allowed).all(axis=1))
        roots = roots[np.argsort(np.abs(residuals[roots]).max(axis=1), kind="stable")]
        if isinstance(self.system, Model):  # a polynomial's domain has no boundary
            roots = roots[~self.is_stalled(points[roots], residuals[roots], jacobians[roots])]
        uncertainty, is_spurious = self.assess_roots(
            points[roots], residuals[roots], jacobians[roots]
        )
        return points[roots[~is_spurious]], uncertainty[~is_spurious]

    def is_stalled(self, points: Floats, residuals: Floats, jacobians: Floats) -> NDArray[np.bool_]:
        """Whether the last small move leaves the model's domain before the residual is gone. A
        slope that grows without bound, as in sqrt(x) + 1e-6, makes any residual look small."""
        slopes, norms = self.scale_jacobians(points, jacobians)
        near = points
        far = points - _solve_least_squares(slopes, residuals / norms) * self.get_scales(points)
        is_blocked = ~np.isfinite(self.compute_residuals(far)).all(axis=1)
        for _ in range(60 if is_blocked.any() else 0):  # bisect for the boundary of the domain
            middle = (near + far) / 2
            is_inside = np.isfinite(self.compute_residuals(middle)).all(axis=1, keepdims=True)
            near, far = np.where(is_inside, middle, near), np.where(is_inside, far, middle)
        before, after = (np.abs(r).max(axis=1) for r in (residuals, self.compute_residuals(near)))
        return np.asarray(is_blocked & (after > 1e-3 * before))

    def assess_roots(
        self, points: Floats, residuals: Floats, jacobians: Floats
    ) -> tuple[Floats, NDArray[np.bool_]]:
        """The uncertainty of each root, and whether it is only an artifact of saturation.

        Rounding blurs a multiple root: x - (x - 1)^5 seems fixed as far as 0.001 from 1. A root
        that is not isolated, where a function has also reached its limit, is no root: x·exp(-x²)
        underflows at 30, and tanh(x) - 1 rounds to 0 at 20.
        """
        graph, scales = load_model(self.system).graph, self.get_scales(points)
        rounding, is_saturated = _estimate_rounding(graph, self.append_controls(points))
        slopes, norms = self.scale_jacobians(points, jacobians)
        noise = (np.abs(residuals) + rounding) / norms
        inverses = np.abs(np.linalg.pinv(slopes, rcond=1e-100))
        uncertainty = 10 * (inverses @ noise[..., None])[..., 0] * scales + 1e-20 * scales
        is_blurred = (uncertainty > 1e-3 * np.abs(points) + 1e-9 * scales).any(axis=1)
        is_blurred |= np.linalg.matrix_rank(slopes) < (scales > 0).sum(axis=1)
        return np.fmin(uncertainty, 0.01 * scales), is_blurred & is_saturated


def _estimate_rounding(graph: Graph, points: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """A first-order estimate of the outputs' rounding errors, and whether at each point some
    smooth function no longer responds to its argument."""
    values, errors = [points], [EPSILON * np.abs(points)]
    is_saturated = np.zeros(len(points), bool)
    for node in graph.nodes[1:]:
        values.append(value := evaluate_node(node, values, len(points)))
        error = EPSILON * np.abs(value)
        if isinstance(node, Linear):
            for source, linear_map in node.terms:
                replace(linear_map, weights=np.abs(linear_map.weights)).add_to(
                    error, errors[source]
                )
        elif isinstance(node, Product):
            error += np.abs(values[node.left]) * errors[node.right]
            error += np.abs(values[node.right]) * errors[node.left]
        elif isinstance(node, Select):
            candidates = errors[node.values].reshape(*value.shape, node.group)
            error += np.fmin.reduce(candidates, axis=2)
        elif isinstance(node, Elementwise):
            argument, function = values[node.source], node.function
            error += np.abs(function.value(argument + errors[node.source]) - value)
            if not function.kinks:
                change = np.abs(function.value(1.001 * argument) - value)
                is_saturated |= ((np.abs(argument) > 3) & (change <= 1e-13)).any(axis=1)
        errors.append(np.nan_to_num(error))
    return errors[-1], is_saturated


def _solve_least_squares(matrices: Floats, vectors: Floats) -> Floats:
    try:
        solutions = np.linalg.solve(matrices, vectors[..., None])
    except np.linalg.LinAlgError:
        solutions = np.linalg.pinv(np.nan_to_num(matrices)) @ vectors[..., None]
    return np.asarray(solutions[..., 0], np.float64)
