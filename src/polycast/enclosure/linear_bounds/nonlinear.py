"""Affine forms through elementwise functions and products, which create the symbols."""

import math

import numpy as np

from polycast.base.rounding import UNDERFLOW_ERROR
from polycast.enclosure.compiled_functions import SMOOTH, has_kink
from polycast.enclosure.flat_graph import PRODUCT
from polycast.enclosure.linear_bounds.backward import add_element, clear_targets, minimise_bounds
from polycast.enclosure.linear_bounds.relaxation import (
    RESIDUAL,
    SECOND_SLOPE,
    SLOPE,
    relax_function,
    relax_product,
    relax_rectifier,
    scale_element,
)
from polycast.enclosure.linear_bounds.workspace import (
    ASSUMED,
    BOUNDED,
    CENTER,
    EMPTY,
    LOWER,
    MAX_CONSTRAINTS,
    PROVED,
    RADIUS,
    UNBOUNDED,
    UNKNOWN,
    UPPER,
    copy_row,
    get_argument,
    get_block,
    get_function_entry,
    get_node,
    get_summary,
    get_sums,
    get_symbol,
    inline,
    routine,
    set_zero,
    summarise_element,
)
from polycast.native.simd import LANES, fma, load, offset_pointer, splat, store


@routine
def tighten_arguments(w, node, first_neuron):
    """Narrow the intervals of a function's arguments by backward passes, where it is not linear."""
    f, source = get_function_entry(w.functions, node.function), get_node(w.nodes, node.left).start
    count = 0
    for j in range(node.size):
        summary = get_summary(w, source + j)
        is_bent = f.piecewise_degree == SMOOTH or has_kink(f, summary[LOWER], summary[UPPER])
        is_known = first_neuron >= 0 and w.signs[first_neuron + j] != UNKNOWN
        if is_bent and not is_known and w.block_counts[source + j] > 0:
            w.selected[count] = source + j
            count += 1
    count = min(count, 2 * (w.max_symbols - w.symbol_count))  # keeps the time of a cell bounded
    for first in range(0, count, LANES // 2):
        clear_targets(w)
        lane_count = min(LANES, 2 * (count - first))
        for lane in range(lane_count):
            add_element(w, lane, w.selected[first + lane // 2], 1.0 - 2 * (lane % 2), 0.0)
        minimise_bounds(w, np.int64(1))
        bounds = offset_pointer(w.best, w.variable_count * LANES)
        for lane in range(0, lane_count, 2):
            summary = get_summary(w, w.selected[first + lane // 2])
            summary[UPPER] = min(summary[UPPER], bounds[lane])
            summary[LOWER] = max(summary[LOWER], -bounds[lane + 1])


@routine
def apply_nonlinear(w, node, first_neuron, left_slope):
    """Compute a function or product node. `first_neuron` is -1 unless it is a rectifier."""
    left, right = get_node(w.nodes, node.left).start, get_node(w.nodes, node.right).start
    length, block_count = w.variable_count + w.symbol_count, 0
    columns = w.selected  # of each element's symbol, or -1
    for j in range(node.size):
        argument, columns[j] = get_summary(w, left + j), -1
        block_count = max(block_count, w.block_counts[left + j], w.block_counts[right + j])
        lower, upper = argument[LOWER], argument[UPPER]
        sign = _update_sign(w, left + j, first_neuron + j) if first_neuron >= 0 else UNKNOWN
        if sign != UNKNOWN:
            lower, upper = (max(lower, 0.0), upper) if sign > 0 else (lower, min(upper, 0.0))
        if lower > upper:
            return EMPTY
        if sign != UNKNOWN:
            scale_element(w, j, argument, 1.0 if sign > 0 else left_slope, lower, upper)
            continue

        symbol = get_symbol(w.symbols, w.symbol_count)
        for line in range(4):
            symbol.slopes[line] = symbol.offsets[line] = 0.0
        symbol.size, symbol.initial_mix, symbol.length, symbol.neuron = 2.0, 0.0, length, -1
        symbol.is_curved = symbol.is_product = node.kind == PRODUCT
        if first_neuron >= 0:
            relax_rectifier(w, j, argument, left_slope, symbol)
            symbol.neuron = first_neuron + j
        elif node.kind == PRODUCT:
            relax_product(w, j, argument, get_summary(w, right + j), left == right, symbol)
        else:
            f = get_function_entry(w.functions, node.function)
            if not relax_function(w, j, argument, f, symbol):
                return UNBOUNDED
            symbol.is_curved = f.piecewise_degree == SMOOTH
        residual, radius = get_sums(w, RESIDUAL)[j], get_sums(w, RADIUS)[j]
        noise = 4 * radius + 1e-13 * abs(get_sums(w, CENTER)[j]) + 1e3 * UNDERFLOW_ERROR
        if residual > noise and w.symbol_count < w.max_symbols and symbol.size < 1e100:
            symbol.norms[0] = copy_row(w, left + j, 1.0, get_argument(w, w.symbol_count, 0))
            if node.kind == PRODUCT:
                symbol.norms[1] = copy_row(w, right + j, 1.0, get_argument(w, w.symbol_count, 1))
            columns[j] = w.variable_count + w.symbol_count
            block_count = max(block_count, columns[j] // LANES + 1)
            w.symbol_count += 1
        else:
            get_sums(w, RADIUS)[j] = radius + residual

    is_finite = True
    for j in range(node.size):
        if get_sums(w, LOWER)[j] == 0 == get_sums(w, UPPER)[j]:
            set_zero(w, node.start + j)
            continue
        for block in range(block_count):
            values = splat(0.0)
            if block < w.block_counts[left + j]:
                values = load(get_block(w, left + j, block), 0) * get_sums(w, SLOPE)[j]
            if node.kind == PRODUCT and block < w.block_counts[right + j]:
                other = load(get_block(w, right + j, block), 0)
                values = fma(other, get_sums(w, SECOND_SLOPE)[j], values)
            store(get_block(w, node.start + j, block), 0, values)
        if columns[j] >= 0:
            row = get_block(w, node.start + j, columns[j] // LANES)
            row[columns[j] % LANES] = get_sums(w, RESIDUAL)[j]
        is_finite &= summarise_element(w, node, j, block_count)
    return BOUNDED if is_finite else UNBOUNDED


@inline
def _update_sign(w, element, neuron):
    """Return the sign of a neuron's argument. Record one that is proved, or impose one assumed."""
    summary, sign = get_summary(w, element), np.int64(w.signs[neuron])
    is_unstable = summary[LOWER] < 0 < summary[UPPER]
    if sign == UNKNOWN and not is_unstable:
        sign = w.signs[neuron] = -PROVED if summary[UPPER] <= 0 else PROVED
    elif abs(sign) == ASSUMED and is_unstable and w.constraint_count < MAX_CONSTRAINTS:
        row, factor = append_constraint(w), 1.0 if sign > 0 else -1.0
        row[w.row_size] = np.nextafter(factor * summary[CENTER] + summary[RADIUS], math.inf)
        row[w.row_size + 1] = copy_row(w, element, factor, row)
    return sign


@inline
def append_constraint(w):
    """Return a zeroed row of `constraints`, to be filled in."""
    row = offset_pointer(w.constraints, w.constraint_count * (w.row_size + 2))
    w.constraint_count += 1
    for i in range(w.row_size):
        row[i] = 0.0
    return row
