"""Bounds on the objectives of one cell, after the forward pass, and where to split that cell.

An objective is the minimum of some forms (a conjunction), plus a linear offset.
"""

import math

import numpy as np

from polycast.base.rounding import ROUNDING_ERROR, UNDERFLOW_ERROR
from polycast.enclosure.linear_bounds.backward import add_element, clear_targets, minimise_bounds
from polycast.enclosure.linear_bounds.lines import choose_weights, round_weight
from polycast.enclosure.linear_bounds.quadratic import minimise_quadratic_bounds
from polycast.enclosure.linear_bounds.workspace import (
    LOWER,
    MAX_QUADRATIC_COLUMNS,
    MAX_QUADRATIC_VARIABLES,
    UPPER,
    get_argument,
    get_node,
    get_summary,
    get_symbol,
    inline,
    routine,
)
from polycast.native.simd import LANES, make_record_getter, offset_pointer
from polycast.native.structs import FLOATS, INTEGER, INTEGERS, StructType

PASS_COUNT = 5  # backward passes per objective
CONSTRAINED_PASS_COUNT = 12  # the same if there are constraints, whose multipliers start at 0
SLOPE_BLAME = 0.02  # of a bound's slope, so that an input that moves no symbol is split in the end
MIN_PRODUCT_SHARE = 0.03  # of a form's bound, from which second order is tried
MIX_STEP = 1.6  # between the ratios in which neighbouring lanes mix two forms
FORM_BLAME = 0.3  # the least share of a conjunction's blame that follows its single forms

# A form is factor · outputs[output] + constant, with a factor of ±1. An output of -1 is padding.
# If `is_strict`, only values above 0 matter, so that a bound of exactly 0 becomes negative.
FORM_DTYPE = np.dtype([("output", "i8"), ("factor", "f8"), ("constant", "f8"), ("is_strict", "i8")])
get_form = make_record_getter(FORM_DTYPE)

# The arrays of one cell; see `bound_linearly` for their meaning.
OBJECTIVES = StructType(
    count=INTEGER,
    width=INTEGER,
    forms=INTEGER,
    has_offsets=INTEGER,
    offsets=FLOATS,
    goals=FLOATS,
    bounds=FLOATS,
    lines=FLOATS,
    weights=FLOATS,
    slacks=FLOATS,
    curvatures=FLOATS,
    # Scratch space.
    pending=INTEGERS,  # indices of lines
    mixed=FLOATS,
    sizes=FLOATS,  # (objectives, 2, row_size); see `_get_sizes`
    blame=FLOATS,  # per column: its share in the open objectives' slack
)


@routine
def bound_objectives(w, o):
    """Bound each form of every open objective, and then the best mix of each one's forms."""
    n, width, outputs = w.variable_count, o.width, get_node(w.nodes, w.node_count - 1).start
    for i in range(n + w.symbol_count):
        o.blame[i] = 0.0
    for is_mixing in (False, True):
        count = 0
        for objective in range(o.count):
            size = 0
            while size < width and get_form(o.forms, objective * width + size).output >= 0:
                if not o.has_offsets:
                    end = _bound_interval(w, get_form(o.forms, objective * width + size), outputs)
                    o.bounds[objective] = min(o.bounds[objective], end)
                size += 1
            if o.bounds[objective] <= o.goals[objective]:
                continue
            first_line = objective * (width + 1)
            if not is_mixing:
                for k in range(size):
                    o.pending[count + k] = first_line + k
                count += size
            elif size > 1:
                lines = offset_pointer(o.lines, first_line * (n + 1))
                choose_weights(
                    lines, size, n, offset_pointer(o.weights, objective * width), o.mixed
                )
                o.pending[count] = first_line + width
                count += 1
        for first in range(0, count, LANES):
            _bound_lines(w, o, offset_pointer(o.pending, first), min(LANES, count - first))
    for objective in range(o.count):
        if o.bounds[objective] > o.goals[objective]:
            curvature = _bound_quadratically(w, o, objective)
            if o.bounds[objective] > o.goals[objective]:
                _add_blame(w, o, objective, curvature)


@inline
def _bound_interval(w, form, outputs):
    """Bound a form from its output's interval. A sum that is 0 is exact, so ties are decided."""
    summary = get_summary(w, outputs + form.output)
    end = (summary[UPPER] if form.factor > 0 else -summary[LOWER]) + form.constant
    if end == 0:
        return -UNDERFLOW_ERROR if form.is_strict else 0.0
    return np.nextafter(end, math.inf) if form.constant != 0 else end


@routine
def _add_form(w, o, lane, objective, slot, weight):
    """Add `weight` times one form of an objective, with its offset, to the target in `lane`."""
    n, form = w.variable_count, get_form(o.forms, objective * o.width + slot)
    if form.output < 0 or weight == 0:
        return
    error = (2 * o.width + 4) * ROUNDING_ERROR  # allowance: objective_sum
    element = get_node(w.nodes, w.node_count - 1).start + form.output
    add_element(w, lane, element, weight * form.factor, error)
    w.target_constants[lane] += weight * form.constant
    w.target_errors[lane] += error * abs(weight * form.constant)
    for i in range(n * o.has_offsets):
        w.targets[i * LANES + lane] += weight * o.offsets[objective * n + i]
        w.target_errors[lane] += error * abs(weight * o.offsets[objective * n + i])
    w.goals[lane] = o.goals[objective]


@inline
def _bound_lines(w, o, pending, lane_count):
    """Compute up to LANES lines. Line `width` of an objective is that of its mix."""
    n, width = w.variable_count, o.width
    clear_targets(w)
    for lane in range(lane_count):
        objective, slot = divmod(pending[lane], width + 1)
        for k in range(width):
            weight = o.weights[objective * width + k] if slot == width else 1.0 * (slot == k)
            _add_form(w, o, lane, objective, k, weight)
    minimise_bounds(w, np.int64(CONSTRAINED_PASS_COUNT if w.constraint_count else PASS_COUNT))
    for lane in range(lane_count):
        objective, slot = divmod(pending[lane], width + 1)
        _keep_line(w, o, objective, slot, lane)
        total = _record_sizes(w, o, objective, lane)
        total += abs(w.best[n * LANES + lane] - o.goals[objective])
        latest, shares = _get_sizes(w, o, objective, 0), _get_sizes(w, o, objective, 1)
        for i in range(n + w.symbol_count if slot < width else 0):
            shares[i] = (shares[i] if slot else 0.0) + latest[i] / total


@inline
def _get_sizes(w, o, objective, row):
    """Row 0 holds each column's part in the objective's latest bound. Row 1 holds the same for the
    bounds of the single forms, each relative to that bound's distance from the goal."""
    return offset_pointer(o.sizes, (2 * objective + row) * w.row_size)


@routine
def _record_sizes(w, o, objective, lane):
    n, sizes, total = w.variable_count, _get_sizes(w, o, objective, 0), UNDERFLOW_ERROR
    for i in range(n + w.symbol_count):
        sizes[i] = abs(w.coefficients[i * LANES + lane]) * (SLOPE_BLAME if i < n else 1.0)
        total += sizes[i]
    return total


@inline
def _keep_line(w, o, objective, slot, lane):
    line = offset_pointer(o.lines, (objective * (o.width + 1) + slot) * (w.variable_count + 1))
    for i in range(w.variable_count + 1):
        line[i] = w.best[i * LANES + lane]
    o.bounds[objective] = min(o.bounds[objective], line[w.variable_count])


@inline
def _choose_pair(w, o, objective):
    """Return the two forms with the lowest bounds relative to their slopes, and the ratio of their
    scales. The two are the same if the objective has one form."""
    n, first, second = w.variable_count, 0, 0
    first_key, second_key, first_scale, second_scale = math.inf, math.inf, 1.0, 1.0
    for slot in range(o.width):
        line = offset_pointer(o.lines, (objective * (o.width + 1) + slot) * (n + 1))
        scale = abs(line[n] - o.goals[objective]) + UNDERFLOW_ERROR
        for i in range(n):
            scale += abs(line[i])
        key = (line[n] - o.goals[objective]) / scale
        if key < first_key:
            second, second_key, second_scale = first, first_key, first_scale
            first, first_key, first_scale = slot, key, scale
        elif key < second_key:
            second, second_key, second_scale = slot, key, scale
    return first, second if second_key < math.inf else first, first_scale / second_scale


@inline
def _bound_quadratically(w, o, objective):
    """If products cause much of an objective's slack, bound mixes of two forms to second order."""
    n, count = w.variable_count, w.variable_count + w.symbol_count
    shares, product_share = _get_sizes(w, o, objective, 1), 0.0
    for j in range(w.symbol_count):
        product_share += shares[n + j] * get_symbol(w.symbols, j).is_product
    if (
        n > MAX_QUADRATIC_VARIABLES
        or count > MAX_QUADRATIC_COLUMNS
        or not product_share > MIN_PRODUCT_SHARE
    ):
        return 0.0
    first, second, scale_ratio = _choose_pair(w, o, objective)
    ratio, step, best, goal = scale_ratio, MIX_STEP, 0, o.goals[objective]
    for _ in range(2):  # each round refines the grid of mixes around the best one
        clear_targets(w)
        for lane in range(LANES):
            share = 1 / (1 + ratio * step ** (lane - (LANES + 1) / 2))
            w.shares[lane] = round_weight(share) if lane > 1 else 1.0 - lane
            _add_form(w, o, lane, objective, first, w.shares[lane])
            _add_form(w, o, lane, objective, second, 1 - w.shares[lane])
        minimise_quadratic_bounds(w)
        lowest = math.inf
        for lane in range(LANES):
            scale = w.shares[lane] * scale_ratio + (1 - w.shares[lane])
            if (w.best[n * LANES + lane] - goal) / scale < lowest:
                best, lowest = lane, (w.best[n * LANES + lane] - goal) / scale
        if lowest == math.inf:
            return 0.0
        _keep_line(w, o, objective, o.width, best)
        if best < 2 or first == second or lowest <= 0:
            break
        ratio, step = 1 / w.shares[best] - 1, step ** (2 / (LANES - 2))
    _record_sizes(w, o, objective, best)
    sizes, curvature = _get_sizes(w, o, objective, 0), 0.0
    for i in range(count):
        sizes[i] += w.remainders[i * LANES + best]
        curvature += w.remainders[i * LANES + best] * (i < n)
    return curvature


@inline
def _add_blame(w, o, objective, curvature):
    """Share one unit of blame among the columns, by their sizes in the objective's bound.

    A conjunction's bound may be tight for one form, and above the goal. Then only a split that
    separates the forms can help, so part of the blame follows the single forms' sizes.
    """
    n, count = w.variable_count, w.variable_count + w.symbol_count
    sizes, shares = _get_sizes(w, o, objective, 0), _get_sizes(w, o, objective, 1)
    total, share_total = o.slacks[objective] + UNDERFLOW_ERROR, UNDERFLOW_ERROR
    for i in range(count):
        total, share_total = total + sizes[i], share_total + shares[i]
        curvature += sizes[i] * (i >= n and get_symbol(w.symbols, i - n).is_curved)
    o.slacks[objective], o.curvatures[objective] = total, curvature
    explained = 1.0
    if o.width > 1 and get_form(o.forms, objective * o.width + 1).output >= 0:
        explained = min(1 - FORM_BLAME, 2 * total / (o.bounds[objective] - o.goals[objective]))
    for i in range(count if total + share_total < math.inf else 0):
        o.blame[i] += explained * sizes[i] / total + (1 - explained) * shares[i] / share_total


@routine
def propagate_blame(w, o):
    """Pass the symbols' blame back to the inputs. Return the most blamed neuron, and its blame."""
    n, neuron, neuron_blame = w.variable_count, -1, 0.0
    for j in range(w.symbol_count - 1, -1, -1):
        symbol = get_symbol(w.symbols, j)
        if o.blame[n + j] > neuron_blame and symbol.neuron >= 0:
            neuron, neuron_blame = symbol.neuron, o.blame[n + j]
        for factor in range(1 + symbol.is_product):
            share = o.blame[n + j] / (symbol.norms[factor] * (1 + symbol.is_product))
            row = get_argument(w, j, factor)
            for i in range(symbol.length):
                o.blame[i] += share * abs(row[i])
    return neuron, neuron_blame
