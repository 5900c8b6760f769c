"""Linear bounds on a batch of cells. Each cell passes through the graph in compiled code."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import (
    INFLATION,
    ROUNDING_ERROR,
    UNDERFLOW_ERROR,
    compute_center_radius,
    require_default_arithmetic,
)
from polycast.enclosure.flat_graph import FUNCTION, LINEAR
from polycast.enclosure.linear_bounds.affine import apply_linear
from polycast.enclosure.linear_bounds.nonlinear import (
    append_constraint,
    apply_nonlinear,
    tighten_arguments,
)
from polycast.enclosure.linear_bounds.objectives import (
    FORM_DTYPE,
    OBJECTIVES,
    bound_objectives,
    propagate_blame,
)
from polycast.enclosure.linear_bounds.program import compile_program
from polycast.enclosure.linear_bounds.workspace import (
    BOUNDED,
    CENTER,
    EMPTY,
    LOWER,
    MAX_CONSTRAINTS,
    RADIUS,
    UPPER,
    WORKSPACE,
    allocate_workspace,
    get_block,
    get_node,
    get_sums,
    inline,
    summarise_element,
)
from polycast.graph.nodes import Graph
from polycast.native.jit import kernel
from polycast.native.simd import LANES, offset_pointer, splat, store
from polycast.native.structs import Struct

_get_workspace, _get_objectives = WORKSPACE.from_address, OBJECTIVES.from_address
_FORM_SIZE = FORM_DTYPE.itemsize


class Objectives(NamedTuple):
    """On a cell, objective k is the minimum of its forms, plus offsets[k] · t for the cell's scaled
    variables t."""

    forms: NDArray[np.void]  # (cells, objectives, width) of FORM_DTYPE, with the padding last
    offsets: Floats | None = None  # (cells, objectives, variables)
    offset_slacks: Floats | None = None  # (cells, objectives): how loose those are; only a hint


class LinearBounds(NamedTuple):
    """`bounds`, `lines` and `signs` are proved. The rest only steer a search."""

    bounds: Floats  # (cells, objectives); -inf if the assumed signs contradict each other
    lines: Floats  # (cells, objectives, width + 1, variables + 1): one per form, then their mix
    signs: NDArray[np.int8]
    weights: Floats  # (cells, objectives, width): the mix of the forms; they sum to exactly 1
    scores: Floats  # (cells, variables): each one's share in the slack, summed over the objectives
    neurons: Indices  # the neuron with the largest share, or -1
    neuron_scores: Floats
    slacks: Floats  # (cells, objectives): about how much the relaxations add to each open bound
    curvatures: Floats  # the part of that which comes from smooth functions and products


def build_range_forms(cell_count: int, output_count: int) -> NDArray[np.void]:
    """Return the forms of the objectives -y_0, -y_1, ..., and then y_0, y_1, ..."""
    forms = np.zeros((cell_count, 2 * output_count, 1), FORM_DTYPE)
    forms["output"][..., 0] = np.tile(np.arange(output_count), 2)
    forms["factor"][..., 0] = np.repeat([-1.0, 1.0], output_count)
    return forms


def bound_linearly(
    graph: Graph,
    lower: Floats,
    upper: Floats,
    variables: Indices,
    objectives: Objectives,
    goals: Floats,
    bounds: Floats,
    signs: NDArray[np.int8],
    constraints: Floats | None = None,
) -> LinearBounds:
    """Lower the known `bounds` on `objectives` over (cells, inputs) boxes, towards `goals`.

    The bounds hold at the points of a cell where the neurons' arguments have the given `signs`
    (±1 if proved, ±2 if assumed, 0 if unknown), and where all `constraints` are >= 0. Those are
    (cells, constraints, variables + 1) lines. A cell on which the graph may be undefined or may
    overflow keeps its bounds.
    """
    require_default_arithmetic()
    cell_count, objective_count, width = objectives.forms.shape
    n = len(variables)
    workspace = allocate_workspace(compile_program(graph), n)
    slacks = np.zeros(goals.shape) if objectives.offset_slacks is None else objectives.offset_slacks
    result = LinearBounds(
        bounds=np.array(bounds, order="C"),
        lines=np.full((cell_count, objective_count, width + 1, n + 1), np.inf),
        signs=np.array(signs, order="C"),
        weights=np.tile(np.eye(1, width), (cell_count, objective_count, 1)),
        scores=np.zeros((cell_count, n)),
        neurons=np.full(cell_count, -1),
        neuron_scores=np.zeros(cell_count),
        slacks=np.array(slacks, order="C"),
        curvatures=np.zeros(goals.shape),
    )
    cell = Struct(OBJECTIVES)
    cell.assign({
        "count": objective_count, "width": width, "has_offsets": objectives.offsets is not None,
        "forms": np.ascontiguousarray(objectives.forms),
        "pending": np.empty(objective_count * width, np.int64),
        "sizes": np.empty((objective_count, 2, workspace.fields["row_size"])),
        "mixed": np.empty(n + 1),
        "blame": np.empty(workspace.fields["row_size"]),
    })  # fmt: skip
    boxes = np.stack([*compute_center_radius(lower, upper), lower, upper], axis=1)
    offsets, constraints = (
        np.zeros((cell_count, 0, n + 1)) if array is None else array
        for array in (objectives.offsets, constraints)
    )
    inputs = boxes, variables, offsets, goals, constraints[:, :MAX_CONSTRAINTS]
    arrays = [*(np.array(array, order="C") for array in inputs), *result]
    _bound_cells(workspace.address, cell.address, *arrays)
    return result


@kernel(_nrt=False)
def _bound_cells(
    workspace_address, objectives_address, boxes, variables, offsets, goals, constraints,
    bounds, lines, signs, weights, scores, neurons, neuron_scores, slacks, curvatures,
):  # fmt: skip
    w, o = _get_workspace(workspace_address), _get_objectives(objectives_address)
    n, all_forms = w.variable_count, o.forms
    for cell in range(len(boxes)):
        w.signs = offset_pointer(signs, cell * signs.shape[1])
        w.symbol_count = w.constraint_count = 0
        _load_inputs(w, boxes[cell], variables)
        for k in range(constraints.shape[1]):
            _load_constraint(w, constraints[cell, k])
        outcome = _propagate_forms(w)
        if outcome == EMPTY:
            for objective in range(o.count):
                bounds[cell, objective] = -math.inf
        elif outcome == BOUNDED:
            first = cell * o.count
            o.forms = all_forms + first * o.width * _FORM_SIZE
            o.weights = offset_pointer(weights, first * o.width)
            o.offsets = offset_pointer(offsets, cell * offsets.shape[1] * n)
            o.lines = offset_pointer(lines, first * (o.width + 1) * (n + 1))
            o.goals, o.bounds = offset_pointer(goals, first), offset_pointer(bounds, first)
            o.slacks, o.curvatures = (
                offset_pointer(slacks, first),
                offset_pointer(curvatures, first),
            )
            bound_objectives(w, o)
            neurons[cell], neuron_scores[cell] = propagate_blame(w, o)
            for i in range(n):
                scores[cell, i] = o.blame[i]


@inline
def _load_inputs(w, box, variables):
    """A variable is center + radius · t_i, and any other input is a plain interval."""
    node, block_count, column = get_node(w.nodes, 0), -(-w.variable_count // LANES), 0
    for i in range(node.size):
        for row in (CENTER, RADIUS, LOWER, UPPER):
            get_sums(w, row)[i] = box[row, i]
        for block in range(block_count):
            store(get_block(w, i, block), 0, splat(0.0))
        if column < w.variable_count and variables[column] == i:
            get_block(w, i, column // LANES)[column % LANES] = box[RADIUS, i]
            get_sums(w, RADIUS)[i] = 0.0
            column += 1
        summarise_element(w, node, i, block_count)


@inline
def _load_constraint(w, line):
    """Store a line that is >= 0, unless it is so on the whole cell."""
    norm = 0.0
    for i in range(w.variable_count):
        norm += abs(line[i])
    constant = line[w.variable_count] - norm
    constant += (
        (w.variable_count + 2) * ROUNDING_ERROR * (norm + abs(constant))
    )  # allowance: loaded_constraint
    if constant < norm:
        row = append_constraint(w)
        for i in range(w.variable_count):
            row[i] = line[i]
        row[w.row_size], row[w.row_size + 1] = constant, norm * INFLATION + UNDERFLOW_ERROR


@inline
def _propagate_forms(w):
    for index in range(1, w.node_count):
        node, first_neuron = get_node(w.nodes, index), w.first_neurons[index]
        if node.kind == LINEAR:
            outcome = apply_linear(w, node, first_neuron)
        else:
            if node.kind == FUNCTION and w.symbol_count > 0:
                tighten_arguments(w, node, first_neuron)
            outcome = apply_nonlinear(w, node, first_neuron, w.left_slopes[index])
        if outcome != BOUNDED:
            return outcome
    return BOUNDED
