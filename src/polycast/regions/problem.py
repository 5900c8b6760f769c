"""A model on a box: its variables, its rounding floor, and what a cell costs to bound."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NoReturn

import numpy as np

from polycast.base.arrays import Floats, Indices, format_list
from polycast.base.errors import InputError, SingularityError, TooLargeError
from polycast.base.rounding import compute_midpoint
from polycast.enclosure.interpreter import get_symbol_limit
from polycast.enclosure.linear_bounds.program import Program, compile_program
from polycast.enclosure.linear_bounds.propagation import (
    Objectives,
    bound_linearly,
    build_range_forms,
)
from polycast.enclosure.propagation import Enclosure, enclose_graph
from polycast.enclosure.taylor_models import TaylorModels
from polycast.enclosure.term_table import MAX_ORDER
from polycast.files.access import PathLike
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.maps import Dense
from polycast.graph.model import Model
from polycast.graph.nodes import Elementwise, Graph, Linear, Product, Select
from polycast.importers import ModelSource, load_model, load_model_at
from polycast.parallel.batches import BatchRunner
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import Box, BoxLike, as_box
from polycast.polynomial.terms import count_terms
from polycast.regions.budget import Batching

MAX_CELL_BYTES = 2**31
MAX_VARIABLES = 4096
MAX_WITNESS_VALUES = 2**26  # a search keeps an input for each end of each output
BATCH_BYTES, BATCH_SECONDS = 2**24, 0.05
MAX_BATCH_CELLS = 256


def load_model_for_box(source: ModelSource, box: object) -> Model:
    """Load a model; a function is traced at the center of `box`."""
    return load_model_at(source, box.center) if isinstance(box, Box) else load_model(source)


def resolve_box(model: Model, box: BoxLike) -> Box:
    """Return `box` in the model's order, unless the model clips away all of one of its intervals,
    which means that its units are wrong."""
    box = as_box(box, model.input_names)
    if model.limits is not None:
        low, high = model.limits
        for i in np.flatnonzero((box.upper < low) | (box.lower > high)):
            raise InputError(
                f"The model clips {model.input_names[i]!r} to [{low[i]}, {high[i]}], and the box "
                f"has it in [{box.lower[i]}, {box.upper[i]}]. A .nnet model takes raw units. For "
                "a box in normalised units, as most VNN-LIB files have, use the ONNX network."
            )
    return box


class BoundingProblem:
    """Inputs whose interval is a few ulps wide or less are carried as plain intervals; the others
    are the `variables`. The cost estimates size the work, and never depend on the machine."""

    def __init__(self, graph: Graph, box: Box) -> None:
        self.graph, self.box, self.workers = graph, box, BatchRunner()
        half_widths = box.upper / 2 - box.lower / 2
        if half_widths.max() > 1e300:
            raise InputError(
                f"The box has a half-width of {half_widths.max():g}, past the limit of 1e300 for "
                "float64 proofs. Give a narrower box."
            )
        is_variable = half_widths > 2 * np.spacing(abs(box.center)) + 1e-140
        self.half_widths = np.where(is_variable, half_widths, 0.0)
        self.variables = np.flatnonzero(is_variable)
        self.n_variables = len(self.variables)
        self._count_operations()
        if graph.n_inputs * graph.n_outputs > MAX_WITNESS_VALUES:
            raise TooLargeError(
                f"{graph.n_inputs:,} inputs times {graph.n_outputs:,} outputs are past the "
                f"limit of {MAX_WITNESS_VALUES:,} for a proof. Load the model with fewer outputs."
            )
        if self.n_variables > MAX_VARIABLES or self.estimate_cell_bytes(1) > MAX_CELL_BYTES:
            raise TooLargeError(
                f"A proof over {self.n_variables:,} varying inputs of this model needs about "
                f"{self.estimate_cell_bytes(1):,} bytes; the limits are {MAX_VARIABLES:,} inputs "
                f"and {MAX_CELL_BYTES:,} bytes. Give more of the box's intervals zero width."
            )

    def _count_operations(self) -> None:
        nodes, live_count, dense_input_count = self.graph.nodes, 0, 0
        self.weight_count = self.curved_element_count = self.max_live_count = 0
        self.element_count, self.has_kinks = sum(node.size for node in nodes), False
        for node, expiring in zip(nodes, self.graph.last_uses, strict=True):
            live_count += node.size
            self.max_live_count = max(self.max_live_count, live_count)
            live_count -= sum(nodes[source].size for source in expiring)
            match node:
                case Linear():
                    for source, term in node.terms:
                        self.weight_count += term.weights.size * getattr(term, "repeat", 1)
                        dense_input_count += nodes[source].size * isinstance(term, Dense)
                case Elementwise():
                    self.has_kinks |= bool(node.function.kinks)
                    self.curved_element_count += node.size * (
                        node.function.piecewise_degree is None
                    )
                case Product():
                    self.curved_element_count += node.size
                case Select():
                    self.has_kinks |= not node.free
        self.symbol_count = min(dense_input_count, get_symbol_limit(self.graph))
        self.point_seconds = 5e-11 * self.weight_count + 2e-9 * self.element_count

    def set_executor(
        self,
        executor: Executor | None,
        checkpoint: PathLike | None,
        task: str,
        arguments: Mapping[str, object],
    ) -> None:
        """Run the batches on `executor`, with a `checkpoint` that only this same job may resume."""
        job = {"task": task, "model": self.graph, "box": (self.box.lower, self.box.upper)}
        self.workers = BatchRunner(executor, checkpoint, lambda: {**job, **arguments})

    @cached_property
    def linear_program(self) -> Program:
        return compile_program(self.graph)

    def compile_kernels(self, is_linear: bool) -> None:
        """Compile now what the search will need, so that its time limit need not cover that."""
        center = self.box.center
        if is_linear:
            bound_outputs(self.graph, center, center)
        if self.curved_element_count:
            enclose_intervals(self.graph, center[None], center[None])

    def estimate_cell_bytes(self, order: int) -> int:
        column_count = count_terms(self.n_variables, order) + self.symbol_count + 32
        return 16 * self.max_live_count * column_count

    def estimate_cell_seconds(self, order: int) -> float:
        """Return a rough time for the Taylor models of one cell."""
        column_count = count_terms(self.n_variables, order) + self.symbol_count / 3
        pair_count = math.comb(2 * self.n_variables + order + 1, order) if order > 1 else 0
        nonlinear_count = self.curved_element_count or self.element_count / 8
        return (
            column_count * (4e-11 * self.weight_count + 1e-9 * self.element_count)
            + 2e-7 * self.element_count
            + 1e-10 * pair_count * nonlinear_count
        )

    def estimate_linear_seconds(self) -> float:
        """Return a rough time for the linear bounds of a cell on which every neuron is unstable."""
        symbol_count = self.linear_program.max_symbols
        column_count = self.n_variables + symbol_count / 2
        row_count = symbol_count + 10 * self.graph.n_outputs
        forward = 1e-7 * self.element_count + 1e-10 * self.weight_count * column_count
        return 1e-5 + forward + 3e-11 * row_count * symbol_count * column_count

    def is_within_budget(self, order: int, seconds: float) -> bool:
        return (
            self.estimate_cell_seconds(order) <= seconds
            and self.estimate_cell_bytes(order) <= MAX_CELL_BYTES / 8
            and math.comb(2 * self.n_variables + order, order) <= 1_500_000
        )

    def choose_order(self, reference_order: int) -> int:
        """Return the order of Taylor model at which a box of many cells is proved soonest."""
        max_order, max_terms = min(MAX_ORDER, max(5, reference_order + 2)), 220
        order = 1
        while self.curved_element_count and order < max_order:
            if not self.is_within_budget(order + 1, 0.05):
                break
            if count_terms(self.n_variables, order + 1) > max_terms:
                break
            order += 1
        return order

    def plan_batches(self, order: int, is_linear: bool, cell_bytes: int) -> Batching:
        """Size the batches for Taylor models of `order` (0 for none), and perhaps linear bounds.

        `cell_bytes` is the size of the arrays that a batch holds for each cell.
        """
        seconds = self.estimate_cell_seconds(order) if order else 0.0
        if is_linear:  # few cells come near the estimate, and that many stay interruptible
            seconds += self.estimate_linear_seconds() / 4
            cell_bytes += 4 * self.linear_program.neuron_count
        count = int(
            np.clip(min(BATCH_BYTES / cell_bytes, BATCH_SECONDS / seconds), 1, MAX_BATCH_CELLS)
        )
        return Batching(count, count * seconds)

    def estimate_rounding_floor(self) -> Floats:
        """Return for each output about the remainder that is left however far a cell is split."""
        count = int(np.clip(0.01 / self.estimate_cell_seconds(0), 2, 32))
        points = sample_boxes(count, self.box.lower[None], self.box.upper[None])[0]
        evaluate_finite(self.graph, points)
        lower, upper = (
            np.where(self.half_widths > 0, points, x) for x in (self.box.lower, self.box.upper)
        )
        enclosure = enclose_intervals(self.graph, lower, upper)
        if enclosure.failed_node.all() and np.isinf(enclosure.outputs.radius).any(axis=1).all():
            raise_singular(self.graph, lower[0], upper[0])
        remainder = enclosure.outputs.remainder
        floor: Floats = np.where(remainder < np.inf, remainder, 0.0).max(axis=0)
        return floor


def sample_boxes(count: int, lower: Floats, upper: Floats) -> Floats:
    """Return (boxes, count, inputs) seeded points, half of them just inside the corners."""
    t = np.random.default_rng(0).uniform(-1, 1, (count, lower.shape[1]))
    t[::2] = np.sign(t[::2]) * (1 - 1e-3 * np.abs(t[::2]))
    lower, upper = lower[:, None], upper[:, None]
    return np.clip(compute_midpoint(lower, upper) + (upper / 2 - lower / 2) * t, lower, upper)


def enclose_intervals(graph: Graph, lower: Floats, upper: Floats) -> Enclosure:
    """Enclose the outputs on narrow (cells, inputs) boxes, with no variable."""
    no_variables: Indices = np.empty(0, np.int64)
    return enclose_graph(graph, TaylorModels.from_cells(lower, upper, no_variables, 1))


def bound_outputs(graph: Graph, lower: Floats, upper: Floats) -> Floats:
    """Return (2, outputs) proved lower and upper bounds on one narrow box."""
    forms = build_range_forms(1, graph.n_outputs)
    unknown, no_variables = np.full(forms.shape[:2], np.inf), np.empty(0, np.int64)
    signs = np.zeros((1, compile_program(graph).neuron_count), np.int8)
    box = lower[None], upper[None]
    ends = bound_linearly(
        graph, *box, no_variables, Objectives(forms), -unknown, unknown, signs
    ).bounds
    if np.isfinite(ends).all():
        return ends.reshape(2, -1) * [[-1.0], [1.0]]
    outputs = enclose_intervals(graph, *box).outputs  # these can pass over an undefined branch
    return np.vstack([outputs.lower, outputs.upper])


def evaluate_finite(graph: Graph, points: Floats) -> Floats:
    """Evaluate the graph at points of the box, or name the operation that has no value."""
    values = evaluate_graph(graph, points)
    if not np.isfinite(values).all():
        point = points[np.argmin(np.isfinite(values).all(axis=1))]
        raise_singular(graph, point, point)
    return values


def raise_singular(graph: Graph, lower: Floats, upper: Floats) -> NoReturn:
    """Raise the error for a narrow cell on which the graph has no finite bound."""
    node = graph.nodes[enclose_intervals(graph, lower[None], upper[None]).failed_node[0]]
    point = format_list([f"{x:.6g}" for x in compute_midpoint(lower, upper)])
    raise SingularityError(
        f"The model cannot be bounded near ({point}): there, "
        f"{getattr(node, 'title', 'a sum or product')} meets a pole, the edge of its domain or an "
        "overflow, or comes too near one to prove otherwise. Choose a box that stays away from "
        "that point."
    )
