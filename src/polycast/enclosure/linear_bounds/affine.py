"""Affine forms through linear nodes. Elements that are exactly zero cost nothing."""

import math

from polycast.base.rounding import UNDERFLOW_ERROR
from polycast.enclosure.linear_bounds.workspace import (
    BOUNDED,
    CENTER,
    LOWER,
    MAGNITUDE,
    PROVED,
    RADIUS,
    UNBOUNDED,
    UNKNOWN,
    UPPER,
    get_block,
    get_dense_term,
    get_node,
    get_summary,
    get_sums,
    inline,
    routine,
    set_zero,
    summarise_element,
)
from polycast.native.simd import LANES, fma, load, maximum, minimum, offset_pointer, splat, store


@routine
def apply_linear(w, node, first_neuron):
    """Compute a linear node. `first_neuron` is that of the ReLU that alone reads it, or -1."""
    block_count = _sum_sparse_summaries(w, node)
    for k in range(node.first_dense, node.stop_dense):
        term = get_dense_term(w.dense, k)
        block_count = max(block_count, _add_dense_summaries(w, term, node.relative_error))
    count = 0
    for j in range(node.size):
        element = node.start + j
        if first_neuron >= 0:
            sign = w.signs[first_neuron + j]
            if sign == -PROVED or (sign == UNKNOWN and -math.inf < get_sums(w, UPPER)[j] <= 0):
                set_zero(w, element)
                continue
        w.selected[count] = j
        count += 1
        for block in range(block_count):
            total = splat(0.0)
            for k in range(w.row_starts[element], w.row_starts[element + 1]):
                if block < w.block_counts[w.columns[k]]:
                    total = fma(
                        load(get_block(w, w.columns[k], block), 0), w.sparse_weights[k], total
                    )
            store(get_block(w, element, block), 0, total)
    for k in range(node.first_dense, node.stop_dense):
        _add_dense_rows(w, get_dense_term(w.dense, k), node.start, count)
    is_finite = True
    for k in range(count):
        get_sums(w, RADIUS)[w.selected[k]] *= 1 + 2 * node.relative_error
        is_finite &= summarise_element(w, node, w.selected[k], block_count)
    return BOUNDED if is_finite else UNBOUNDED


@inline
def _widen(summary, relative_error):
    """Return what a weight multiplies: the center, and the radius and ends with its error added.

    Each end also leaves the range in which a product could underflow. Zero stays zero, so that a
    sum of squares stays inside the domain of a root.
    """
    low, high = summary[LOWER], summary[UPPER]
    form_error = relative_error * summary[MAGNITUDE]  # allowance: affine_form
    interval_error = relative_error  # allowance: affine_interval
    lower, upper = low - interval_error * abs(low), high + interval_error * abs(high)
    if abs(lower) < UNDERFLOW_ERROR:
        lower = -2 * UNDERFLOW_ERROR if low < 0 else 0.0
    if abs(upper) < UNDERFLOW_ERROR:
        upper = 2 * UNDERFLOW_ERROR if high > 0 else 0.0
    return summary[CENTER], summary[RADIUS] + form_error, lower, upper


@inline
def _sum_sparse_summaries(w, node):
    """Set rows 0 to 3 of `sums` from the bias and the sparse terms. Return their block count."""
    block_count = 0
    for j in range(node.size):
        center = w.bias[node.start + j]
        radius = node.relative_error * abs(center) + node.underflow_error  # allowance: affine_bias
        lower, upper = center - radius, center + radius
        for k in range(w.row_starts[node.start + j], w.row_starts[node.start + j + 1]):
            weight = w.sparse_weights[k]
            value, spread, low, high = _widen(get_summary(w, w.columns[k]), node.relative_error)
            center, radius = center + weight * value, radius + abs(weight) * spread
            lower += min(weight * low, weight * high)
            upper += max(weight * low, weight * high)
            block_count = max(block_count, w.block_counts[w.columns[k]])
        get_sums(w, CENTER)[j], get_sums(w, RADIUS)[j] = center, radius
        get_sums(w, LOWER)[j], get_sums(w, UPPER)[j] = lower, upper
    return block_count


@inline
def _add_dense_summaries(w, term, relative_error):
    """Add a dense term to rows 0 to 3 of `sums`, and return its source's block count."""
    values, spreads, lows, highs = get_sums(w, 4), get_sums(w, 5), get_sums(w, 6), get_sums(w, 7)
    source, nonzero, block_count = get_node(w.nodes, term.source).start, w.nonzero, 0
    for part in range(term.repeat):
        count = 0
        for i in range(term.input_count):
            element = source + part * term.input_count + i
            if get_summary(w, element)[MAGNITUDE] != 0:
                values[count], spreads[count], lows[count], highs[count] = _widen(
                    get_summary(w, element), relative_error
                )
                nonzero[count] = term.offset + i * term.output_count
                block_count = max(block_count, w.block_counts[element])
                count += 1
        for first in range(0, term.output_count, LANES):
            matrix, center, radius = offset_pointer(w.weights, first), splat(0.0), splat(0.0)
            for k in range(count):
                weights = load(matrix, nonzero[k])
                center, radius = (
                    fma(weights, values[k], center),
                    fma(abs(weights), spreads[k], radius),
                )
            start, size = part * term.output_count + first, min(LANES, term.output_count - first)
            _add_lanes(get_sums(w, CENTER), start, center, size)
            _add_lanes(get_sums(w, RADIUS), start, radius, size)
            lower = upper = splat(0.0)
            for k in range(count):
                weights = load(matrix, nonzero[k])
                low, high = weights * lows[k], weights * highs[k]
                lower, upper = lower + minimum(low, high), upper + maximum(low, high)
            _add_lanes(get_sums(w, LOWER), start, lower, size)
            _add_lanes(get_sums(w, UPPER), start, upper, size)
    return block_count


@inline
def _add_lanes(target, start, values, count):
    """Add the first `count` lanes of `values` to `target`; the others come from the next row."""
    previous = load(target, start + count)
    store(target, start, load(target, start) + values)
    store(target, start + count, previous)


@inline
def _add_dense_rows(w, term, target, selected_count):
    """Add a dense term to the rows of the selected elements from `target`, two at a time."""
    source, selected, nonzero, stop = get_node(w.nodes, term.source).start, w.selected, w.nonzero, 0
    for part in range(term.repeat):
        first, count, block_count = stop, 0, 0
        while stop < selected_count and selected[stop] < (part + 1) * term.output_count:
            stop += 1
        base = source + part * term.input_count
        for i in range(term.input_count):  # a node's nonzero rows all have one block count
            nonzero[count] = i
            count += w.block_counts[base + i] > 0
            block_count = max(block_count, w.block_counts[base + i])
        matrix = offset_pointer(w.weights, term.transposed_offset)
        matrix = offset_pointer(matrix, -part * term.output_count * term.input_count)
        for block in range(block_count):
            inputs, outputs = get_block(w, base, block), get_block(w, target, block)
            for k in range(first, stop, 2):
                a, b = selected[k], selected[min(k + 1, stop - 1)]
                sum_a, sum_b = load(outputs, a * LANES), load(outputs, b * LANES)
                weights_a = offset_pointer(matrix, a * term.input_count)
                weights_b = offset_pointer(matrix, b * term.input_count)
                for m in range(count):
                    values = load(inputs, nonzero[m] * LANES)
                    sum_a = fma(values, weights_a[nonzero[m]], sum_a)
                    sum_b = fma(values, weights_b[nonzero[m]], sum_b)
                store(outputs, a * LANES, sum_a)
                store(outputs, b * LANES, sum_b)
