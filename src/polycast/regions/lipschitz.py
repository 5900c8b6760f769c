"""Lipschitz constants, by branch and bound on the norm of the Jacobian.

A box is convex and the model is continuous on it, so its best constant is the supremum of that
norm. The model's own outputs and a pole at each of its jumps are bounded beside the Jacobian, so
that no cell has a finite bound unless the model is defined and continuous there.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError, UnsupportedError, format_list
from polycast.base.rounding import compute_center_radius
from polycast.enclosure.matrix_norms import (
    MatrixZonotopes,
    bound_matrix_norms,
    convert_to_zonotopes,
)
from polycast.enclosure.propagation import enclose_graph
from polycast.enclosure.relu_jacobian import Layer, enclose_relu_jacobian, extract_relu_layers
from polycast.enclosure.taylor_models import TaylorModels
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Elementwise, Graph
from polycast.polynomial.box import Box
from polycast.polynomial.terms import count_terms
from polycast.regions.branch_and_bound import BranchAndBound, GoalFunction
from polycast.regions.budget import Batching, Deadline, limit_blas_and_ignore_overflow
from polycast.regions.cells import CellBounds, Cells
from polycast.regions.problem import BoundingProblem, enclose_intervals, raise_singular
from polycast.tracing.derivatives.transform import JUMP_LABEL, build_guarded_jacobian

# In a narrower cell, rounding could put a sample on different sides of kinks that coincide.
MIN_SAMPLED_WIDTH = 1e-9  # relative to the cell's coordinates
MAX_ORDER = 3
BATCH_VALUES = 2**20  # about the size of the largest array in a batch of a ReLU network's cells


class LipschitzBounder(NamedTuple):
    """`graph` gives the (row_count, variables) Jacobian, and then the guards.

    A plain ReLU network is bounded through its `layers`, and any other by Taylor models of `order`.
    """

    graph: Graph
    layers: list[Layer] | None
    variables: Indices
    row_count: int
    norm: float
    order: int
    batching: Batching

    def bound_cells(self, cells: Cells, goals: Floats, tolerances: Floats) -> CellBounds:
        variables, scores = self.variables, np.zeros(cells.lower.shape)
        if self.layers is None:
            matrices, scores[:, variables], slopes = self._enclose_graph(cells)
            bounds, neurons = bound_matrix_norms(matrices, self.norm), None
        else:
            jacobians = enclose_relu_jacobian(
                self.layers, cells.lower, cells.upper, variables, cells.signs
            )
            bounds = np.where(
                jacobians.is_empty, -np.inf, bound_matrix_norms(jacobians.matrices, self.norm)
            )
            scores[:, variables] = jacobians.split_scores
            # No bisection separates kinks that cross, and up to one per variable cross at a point.
            neurons = np.where(jacobians.unstable_counts <= len(variables), jacobians.strongest, -1)
            slopes = np.random.default_rng(cells.depths.sum()).normal(
                size=jacobians.split_scores.shape
            )
        points, values = self._sample_cells(cells, slopes, bounds > goals[:, 0])
        return CellBounds(bounds[:, None], scores, points, values[..., None], neurons=neurons)

    def _enclose_graph(self, cells: Cells) -> tuple[MatrixZonotopes, Floats, Floats]:
        """Return the Jacobians, the split scores, and the direction in which the entries grow."""
        count = len(self.variables)
        inputs = TaylorModels.from_cells(cells.lower, cells.upper, self.variables, self.order)
        enclosure = enclose_graph(self.graph, inputs, keep_symbols=True)
        entries = enclosure.outputs.select(np.s_[:, : self.row_count * count])
        matrices = convert_to_zonotopes(entries, self.row_count)
        matrices.radius[enclosure.failed_node > 0] = np.inf
        slopes = np.zeros((len(cells.lower), count))
        if entries.degree:
            slopes = np.vecmat(
                entries.coefficients[..., 0], entries.coefficients[..., 1 : count + 1]
            )
        return matrices, enclosure.split_scores, slopes

    def _sample_cells(
        self, cells: Cells, slopes: Floats, is_open: NDArray[np.bool_]
    ) -> tuple[Floats, Floats]:
        """Evaluate the norm near the corner that `slopes` point to, or at a point further in."""
        variables, rng = self.variables, np.random.default_rng(0)
        points, radius = compute_center_radius(cells.lower, cells.upper)
        is_wide = (radius > MIN_SAMPLED_WIDTH * np.abs(points))[:, variables].all(axis=1)
        # The offsets are pseudo-random, so that no sample lies on a kink or a face.
        offsets = 1 - rng.uniform(1e-5, 1e-4, slopes.shape)
        offsets[1::3] *= rng.random(offsets[1::3].shape)
        points[:, variables] += np.where(slopes < 0, -offsets, offsets) * radius[:, variables]
        values, is_sampled = np.full(len(points), -np.inf), is_open & is_wide | (cells.depths == 0)
        values[is_sampled] = self._evaluate_norms(points[is_sampled])
        return points[:, None], values[:, None]

    def _evaluate_norms(self, points: Floats) -> Floats:
        shape = self.row_count, len(self.variables)
        entries = evaluate_graph(self.graph, points)[:, : shape[0] * shape[1]]
        entries[~np.isfinite(entries).all(axis=1)] = 0.0
        return np.asarray(np.linalg.matrix_norm(entries.reshape(-1, *shape), ord=self.norm))


class LipschitzSearch:
    """After `run`, `upper` is proved and `lower` is attained at `point`."""

    def __init__(self, graph: Graph, box: Box, norm: float) -> None:
        variables = np.flatnonzero(box.lower < box.upper)
        if not len(variables):
            raise InputError("box is a single point. Give at least one input an interval.")
        self.problem = problem = BoundingProblem(
            build_guarded_jacobian(graph, variables.tolist()), box
        )
        is_curved = BoundingProblem(graph, box).curved_element_count > 0
        order = min(problem.choose_order(0), MAX_ORDER) if is_curved else 1
        cell_bytes = (
            32
            * problem.graph.n_outputs
            * (problem.symbol_count + count_terms(len(variables), order))
        )
        batching = problem.plan_batches(order, False, cell_bytes)
        if (layers := extract_relu_layers(graph)) is not None:
            row_count = len(variables) + sum(len(layer.bias) for layer in layers) // 4
            rows = BATCH_VALUES // (
                row_count * max(graph.max_width // 2, graph.n_outputs * len(variables))
            )
            batching = Batching(int(np.clip(rows, 1, 512)), 0.05)
        self._bounder = LipschitzBounder(
            problem.graph, layers, variables, graph.n_outputs, norm, order, batching
        )

    def estimate_rounding_floor(self) -> float:
        """Return about the bound that is left on a constant model, however far cells are split."""
        with limit_blas_and_ignore_overflow():
            size = self._bounder.row_count * len(self._bounder.variables)
            floor = self.problem.estimate_rounding_floor()[:size].sum()
            if (layers := self._bounder.layers) is not None:
                scale = np.prod([np.abs(layer.weights).sum(axis=0).max() for layer in layers])
                floor += 1e-12 * size * scale
            return 4 * float(floor) + 1e-100

    def run(self, get_goal: GoalFunction, deadline: Deadline, max_cells: int | None = None) -> None:
        box = self.problem.box
        count = sum(len(x.bias) for x in self._bounder.layers or () if x.leak is not None)
        search = BranchAndBound(
            box.lower[None], box.upper[None], 1, self.problem.workers, neuron_count=count
        )
        with limit_blas_and_ignore_overflow():
            search.run(
                self._bounder, get_goal, deadline, "Bounding the Jacobian", max_cells=max_cells
            )
        self.lower, self.upper = max(0.0, search.observed.item()), float(search.bounds.item())
        self.point, self.is_complete = search.witnesses[0, 0], search.is_complete
        self.cell_count, self._singular_cell = search.cell_count, search.singular_cell

    def raise_if_singular(self) -> None:
        """Name the operation that kept a cell from having a finite bound."""
        if (cell := self._singular_cell) is None:
            return
        graph = self.problem.graph
        node = graph.nodes[enclose_intervals(graph, cell.lower, cell.upper).failed_node[0]]
        if isinstance(node, Elementwise) and node.label.startswith(JUMP_LABEL):
            point = format_list([f"{x:.6g}" for x in cell.lower[0]])
            raise UnsupportedError(
                f"The model may jump at {node.label.removeprefix(JUMP_LABEL)} near ({point}), so "
                "it has no Lipschitz constant. Choose a box on one side of it, or write a "
                "continuous choice with maximum, minimum, clip or abs."
            )
        raise_singular(graph, cell.lower[0], cell.upper[0])
