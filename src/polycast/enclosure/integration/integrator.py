"""The validated integrator: it carries cells across one span of time, in steps that it chooses.

Every step is validated by `flow.apply_picard`, so the choice of step affects only tightness.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.rounding import ROUNDING_ERROR
from polycast.enclosure.integration.flow import (
    FLOW,
    apply_picard,
    bound_on_step,
    build_flow_basis,
    evaluate_on_step,
    finish_step,
    start_step,
)
from polycast.enclosure.integration.zonotopes import absorb_rows, get_scratch_size
from polycast.enclosure.interpreter import get_interpreter
from polycast.enclosure.kernels.workspace import (
    extend_row,
    get_element,
    get_terms,
    get_workspace,
    sum_magnitudes,
)
from polycast.enclosure.loops import TIME_TOLERANCE
from polycast.enclosure.taylor_models import TaylorModels
from polycast.graph.nodes import Graph
from polycast.native.jit import kernel, subroutine
from polycast.native.simd import offset_pointer
from polycast.native.structs import Struct

TICK_COUNT = 2**44  # of a span. Steps are whole numbers of ticks, so that they add up exactly
MIN_REJECTED_TICKS = 2**16  # a shorter valid step is always taken, so that a jump can be crossed
MAX_VALIDATION_COUNT = 6  # attempts to validate one step
MAX_REJECTION_COUNT = 3  # of valid steps in a row, for their error

RUNNING, UNDECIDED, FAILED = range(3)

# The progress of one cell. `tick` is its position in the span, and `step` its next step size.
# `margin` is the least proved lower bound on the margins. A step on which that is not positive is
# halved up to `refinement_limit` times; then the cell stops as UNDECIDED, unless it is a probe.
# A FAILED cell has no valid step, and `failed_node` is a node of the plant that had no bound.
PROGRESS_DTYPE = np.dtype([
    ("tick", "i8"), ("step", "f8"), ("step_count", "i8"), ("status", "i8"), ("failed_node", "i8"),
    ("margin", "f8"), ("refinement_limit", "i8"), ("is_probe", "i8"), ("is_violated", "i8"),
])  # fmt: skip


@contextmanager
def open_integrator(
    plant: Graph, margin: Graph | None, models: TaylorModels, tolerance: float, horizon: float
) -> Iterator[Struct]:
    """Lend a FLOW for cells that are shaped like `models`, which hold the states and the controls.

    The error that smaller steps would avoid should total `tolerance` times a cell's width over the
    time `horizon`, plus 10 · `tolerance` times the error that they would not avoid.
    """
    state_count, (_, held_count, symbol_count) = plant.n_outputs, models.symbols.shape
    basis = build_flow_basis(models.n_variables, held_count, models.order)
    term_count, flow = len(basis.table.keys), Struct(FLOW)
    sizes = {
        **dict.fromkeys(["radii", "defects", "image_radii", "end_errors"], held_count),
        "base_rates": state_count, "scales": state_count, "directions": held_count * symbol_count,
        "polynomials": held_count * term_count, "end_terms": state_count * len(basis.bases),
        "scratch": get_scratch_size(held_count, symbol_count),
    }  # fmt: skip
    flow.assign({name: np.zeros(size) for name, size in sizes.items()})
    flow.assign({
        "state_count": state_count, "held_count": held_count, "symbol_count": symbol_count,
        "disturbance_count": plant.n_inputs - held_count, "tolerance": tolerance,
        "horizon": horizon,
        "order": basis.table.order, "term_count": term_count, "successors": basis.successors,
        "bases": basis.bases, "base_count": len(basis.bases), "spatial_count": basis.spatial_count,
    })  # fmt: skip
    with ExitStack() as stack:
        for name, graph in ("plant", plant), ("margin", margin):
            if graph is not None:
                workspace = stack.enter_context(get_interpreter(graph).open_workspace(basis.table))
                workspace.assign({
                    "variable_count": models.n_variables,
                    "linear_terms": basis.bases[1:],
                    "split_scores": np.zeros(models.n_variables),
                })  # fmt: skip
                flow.assign({name: workspace.address})
        yield flow


def advance_cells(
    flow: Struct,
    span: Floats,
    disturbance: Floats,
    active_margins: np.ndarray,
    models: TaylorModels,
    progress: np.ndarray,
    bounds: Floats,
    scores: Floats,
    max_step_count: int,
) -> None:
    """Take up to `max_step_count` steps in each RUNNING cell, from span[0] towards span[1].

    `models` must have all terms and no radius, and is updated in place. So are the (cells, 2,
    states) `bounds` on the span so far, and the (cells, variables) split `scores`.
    """
    duration = span[1] - span[0]
    flow.assign({
        "duration": duration,
        # Both times may be off, and a term of the integral meets four roundings.
        "duration_error": 4 * TIME_TOLERANCE * span[1] / duration + 4 * ROUNDING_ERROR,
        "disturbance": np.ascontiguousarray(disturbance),
        "active_margins": active_margins,
        "margin_count": len(active_margins) if active_margins.any() else 0,
    })  # fmt: skip
    arrays = models.coefficients, models.symbols, models.lower, models.upper
    _advance_cells(flow.address, *arrays, progress, bounds, scores, max_step_count)


_get_flow = FLOW.from_address


@kernel(_nrt=False)
def _advance_cells(address, terms, symbols, lower, upper, progress, bounds, scores, max_step_count):
    flow = _get_flow(address)
    for index in range(len(progress)):
        cell = progress[index]
        flow.terms = offset_pointer(terms, index * flow.held_count * flow.spatial_count)
        flow.symbols = offset_pointer(symbols, index * flow.held_count * flow.symbol_count)
        for _ in range(max_step_count):
            if cell.tick < TICK_COUNT and cell.status == RUNNING:
                _find_step(flow, cell, offset_pointer(scores, index * scores.shape[1]))
            else:
                break
            if cell.status != RUNNING:
                break
            for i in range(flow.state_count):
                polynomial = offset_pointer(flow.polynomials, i * flow.term_count)
                sides = bound_on_step(flow, polynomial, flow.image_radii[i])
                bounds[index, 0, i] = min(bounds[index, 0, i], sides[0])
                bounds[index, 1, i] = max(bounds[index, 1, i], sides[1])
                lower[index, i], upper[index, i] = sides[2], sides[3]
            finish_step(flow)
            count = flow.symbol_count
            absorb_rows(flow.symbols, flow.held_count, count, flow.radii, count, flow.scratch)


@subroutine(_nrt=False)
def _find_step(flow, cell, scores):
    """Validate a step that is accurate and proves the margins, and advance cell.tick; or set
    cell.status."""
    work = get_workspace(flow.plant)
    start_step(flow)
    for k in range(work.variable_count):
        work.split_scores[k] = 0.0
    # The error per unit of time that no smaller step would avoid.
    if not apply_picard(flow, 1.0, flow.order):
        cell.status, cell.failed_node = FAILED, work.failed_node
        return
    for i in range(flow.state_count):
        element = get_element(work, work.slots[work.node_count - 1] + i)
        flow.base_rates[i] = element.noise + element.radius
    total = 1e-300 + sum_magnitudes(work.split_scores, np.int64(0), work.variable_count)
    for k in range(work.variable_count):
        scores[k] += work.split_scores[k] / total

    rejection_count, refinement_count, size, fallback_size = 0, 0, cell.step, 0.0
    rejected_excess = math.inf
    while True:
        remaining = TICK_COUNT - cell.tick
        step_count = np.ceil(remaining * (flow.duration / TICK_COUNT) / size - 0.25)
        if not step_count <= remaining:
            cell.status = FAILED
            return
        ticks = int(np.ceil(remaining / max(step_count, 1.0)))
        size = flow.duration * (ticks / TICK_COUNT)
        if not _validate_step(flow, size):
            size, cell.failed_node = size * 0.4, work.failed_node
            continue
        excess, allowed, unavoidable = _measure_error(flow)
        factor = min(max(0.8 * (allowed / max(excess, 1e-300)) ** (1 / 3), 0.25), 2.0)
        if ticks < MIN_REJECTED_TICKS or 0.8 * rejected_excess < excess < 10 * unavoidable:
            factor = 4.0  # the error does not come from the size of the step
        if factor < 0.8 and rejection_count < MAX_REJECTION_COUNT:
            rejection_count, rejected_excess = rejection_count + 1, excess
            size, fallback_size = size * min(factor, 0.5), max(fallback_size, size)
            continue
        margin = _bound_margins(flow, cell)
        is_undecided = not (margin > 0 or cell.is_violated)
        if is_undecided and refinement_count < cell.refinement_limit and ticks > 1:
            refinement_count, size = refinement_count + 1, size / 2
            continue
        cell.margin = min(cell.margin, margin)
        if not (margin > 0 or cell.is_probe):
            cell.status = UNDECIDED
            return
        # Steps shrink only by rejection. If that did not help, the next one starts large again.
        growth = max(factor, 1.25) * 2.0**refinement_count
        cell.step = size * growth if factor >= 0.8 else fallback_size
        cell.tick, cell.step_count = cell.tick + ticks, cell.step_count + 1
        return


@subroutine(_nrt=False)
def _validate_step(flow, size):
    """Compute P for a step of this size, and return whether some r was proved to hold."""
    start_step(flow)
    for order in range(1, flow.order):  # each iteration settles one more degree
        if not apply_picard(flow, size, order):
            return False
    for attempt in range(MAX_VALIDATION_COUNT):
        if not apply_picard(flow, size, flow.order):
            return False
        is_valid = True
        for i in range(flow.state_count):
            is_valid &= flow.defects[i] < flow.radii[i]
        if is_valid:  # the smaller radii are now proved too, and give a smaller error
            for i in range(flow.state_count):
                flow.radii[i] = flow.image_radii[i]
            return apply_picard(flow, size, flow.order)
        if attempt == 0:
            _guess_radii(flow)
        for i in range(flow.state_count if attempt else 0):
            flow.radii[i] = max(flow.radii[i], 2 * flow.defects[i])
    return False


@subroutine(_nrt=False)
def _guess_radii(flow):
    """Set r from the image of P alone. Errors spread between the states, so each gets a part of
    the mean relative error."""
    _set_scales(flow)
    mean = 0.0
    for i in range(flow.state_count):
        mean += flow.image_radii[i] / flow.scales[i] / flow.state_count
    for i in range(flow.state_count):
        flow.radii[i] = 2 * flow.image_radii[i] + 0.1 * mean * flow.scales[i]


@subroutine(_nrt=False)
def _set_scales(flow):
    """Set the scale on which each state's error matters: its width, or a small part of its size."""
    largest = 0.0
    for i in range(flow.state_count):
        end = offset_pointer(flow.end_terms, i * flow.base_count)
        magnitude = abs(end[0]) + abs(flow.terms[i * flow.spatial_count])
        flow.scales[i] = sum_magnitudes(end, np.int64(1), flow.base_count) + 1e-6 * magnitude
        flow.scales[i] += flow.end_errors[i]
        largest = max(largest, flow.scales[i])
    for i in range(flow.state_count):
        flow.scales[i] += 1e-9 * largest + 1e-100


@subroutine(_nrt=False)
def _measure_error(flow):
    """Return three errors per unit of time, relative to the cell's width: what a smaller step
    might avoid, how much of that is allowed, and what it would not avoid."""
    _set_scales(flow)
    work, error, unavoidable, rounding = get_workspace(flow.plant), 0.0, 0.0, 0.0
    for i in range(flow.state_count):
        slot = work.slots[work.node_count - 1] + i
        element = get_element(work, slot)
        rounding += 1e-11 * abs(get_terms(work, slot)[0]) / flow.scales[i]
        error += (element.noise + element.radius) / flow.scales[i]
        unavoidable += flow.base_rates[i] / flow.scales[i]
    allowed = flow.tolerance * (1 / flow.horizon + 10 * unavoidable) + rounding
    return error - unavoidable, allowed, unavoidable


@subroutine(_nrt=False)
def _bound_margins(flow, cell):
    """Return a lower bound on the active margins during a validated step, and record whether one
    is proved negative at its end."""
    margin = math.inf
    if flow.margin_count:
        work, count = get_workspace(flow.margin), flow.state_count
        first = evaluate_on_step(
            flow, flow.margin, flow.order, count, flow.image_radii, np.int64(0)
        )
        for i in range(flow.margin_count):
            if flow.active_margins[i]:
                extend_row(work, first + i, flow.order, np.int64(0))
                element = get_element(work, first + i)
                remainder = element.noise + element.radius
                lower, _, _, end_upper = bound_on_step(flow, get_terms(work, first + i), remainder)
                margin = min(margin, max(lower, element.lower))
                cell.is_violated |= min(end_upper, element.upper) < 0
    return margin
