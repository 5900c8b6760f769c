"""Taylor models through linear nodes.

Terms and symbols pass through the weights. The interval and the radius pass through the weights'
magnitudes. The constant terms hold most of the magnitude, so they are summed with compensation.
"""

from functools import cache

import numpy as np

from polycast.base.rounding import ROUNDING_ERROR, UNDERFLOW_ERROR, WEIGHT_ERROR
from polycast.enclosure.compiled_functions import inflate
from polycast.enclosure.kernels.workspace import (
    RULE,
    add_scaled_row,
    bound_variation,
    extend_row,
    get_dense_term,
    get_element,
    get_node,
    get_terms,
    get_workspace,
    reset_element,
    summarize_element,
)
from polycast.native.jit import callback, subroutine
from polycast.native.simd import LANES, any_nonzero, fma, load, offset_pointer, splat, store
from polycast.native.structs import allocate_floats

_SUMS_SIZE = 5 * LANES


@cache
def compile_linear_rule():
    return callback(_apply_linear, RULE)


def _apply_linear(address, index, unused_first, unused_second, unused_third):
    work = get_workspace(address)
    node, first_slot = get_node(work, index), work.slots[index]
    for i in range(node.size):
        _start_sum(work, node, node.start + i, first_slot + i)
    for k in range(node.first_dense, node.stop_dense):
        dense = get_dense_term(work.dense, k)
        for repetition in range(dense.repeat):
            source = work.slots[dense.source] + repetition * dense.input_count
            target = first_slot + repetition * dense.output_count
            _add_dense_sums(work, node, dense, source, target)
            _add_dense_rows(work, dense, source, target)
    for slot in range(first_slot, first_slot + node.size):
        element = get_element(work, slot)
        get_terms(work, slot)[0] = element.constant + element.compensation
        element.radius = inflate(element.radius * (1 + 2 * node.relative_error))
        summarize_element(work, slot)


@subroutine(_nrt=False)
def _start_sum(work, node, row, slot):
    """Set `slot` to the bias and the sparse terms of the graph's element `row`."""
    bias = work.bias[row]
    slack = node.relative_error * abs(bias)  # allowance: linear_bias_interval
    slack += node.underflow_error  # allowance: linear_underflow
    radius = (WEIGHT_ERROR + 2 * ROUNDING_ERROR) * abs(bias)  # allowance: linear_bias
    sums = bias - slack, bias + slack, radius, bias, 0.0
    reset_element(work, slot, 0.0, 0.0, 0.0, 0.0)
    for k in range(work.row_starts[row], work.row_starts[row + 1]):
        source, weight = work.columns[k], work.sparse_weights[k]
        add_scaled_row(work, slot, source, weight)
        sums = _accumulate(sums, weight, _widen_source(work, node, source))
    element = get_element(work, slot)
    element.lower, element.upper, element.radius, element.constant, element.compensation = sums


@subroutine(_nrt=False)
def _widen_source(work, node, slot):
    """Return the lower side, upper side, radius and constant that a weight multiplies.

    Each side moves outward by the relative error, and out of the range where a product could
    underflow. Zero stays zero, so that a sum of squares stays inside the domain of a root.
    """
    element, constant = get_element(work, slot), get_terms(work, slot)[0]
    radius = element.radius + UNDERFLOW_ERROR + node.weight_error * abs(constant)
    radius += 4 * ROUNDING_ERROR * abs(constant)  # allowance: linear_constant
    radius += node.relative_error * bound_variation(element)  # allowance: linear_terms
    widening = node.relative_error  # allowance: linear_interval
    lower = element.lower - widening * abs(element.lower)
    upper = element.upper + widening * abs(element.upper)
    if abs(lower) < UNDERFLOW_ERROR:
        lower = -2 * UNDERFLOW_ERROR if element.lower < 0 else 0.0
    if abs(upper) < UNDERFLOW_ERROR:
        upper = 2 * UNDERFLOW_ERROR if element.upper > 0 else 0.0
    return lower, upper, radius, constant


@subroutine(_nrt=False, forceinline=True)
def _accumulate(sums, weight, source):
    """Return `sums` plus weight · source. The sums and the weight are floats or vectors."""
    lower, upper, radius, constant, compensation = sums
    positive = (weight + abs(weight)) * 0.5
    negative = weight - positive
    product = weight * source[3]
    total = constant + product
    added = total - constant
    lost = (constant - (total - added)) + (product - added)  # exactly, by Knuth's two-sum
    return (
        lower + (positive * source[0] + negative * source[1]),
        upper + (positive * source[1] + negative * source[0]),
        radius + abs(weight) * source[2],
        total,
        compensation + lost,
    )


@subroutine(_nrt=False)
def _add_dense_sums(work, node, dense, source, target):
    """Accumulate the intervals, radii and constants of one slice, LANES outputs at a time."""
    inputs, block = work.floats, allocate_floats(_SUMS_SIZE)
    for i in range(dense.input_count):
        entry = offset_pointer(inputs, 4 * i)
        entry[0], entry[1], entry[2], entry[3] = _widen_source(work, node, source + i)
    for first in range(0, dense.output_count, LANES):
        zero = splat(0.0)
        sums = zero, zero, zero, zero, zero
        for i in range(dense.input_count):
            entry = offset_pointer(inputs, 4 * i)
            weights = load(work.weights, dense.offset + i * dense.output_count + first)
            sums = _accumulate(sums, weights, (entry[0], entry[1], entry[2], entry[3]))
        for k in range(5):
            store(block, k * LANES, sums[k])
        for lane in range(min(LANES, dense.output_count - first)):
            element = get_element(work, target + first + lane)
            old = (
                element.lower, element.upper, element.radius, element.constant,
                element.compensation + block[4 * LANES + lane],
            )  # fmt: skip
            part = (
                block[lane],
                block[LANES + lane],
                block[2 * LANES + lane],
                block[3 * LANES + lane],
            )
            new = _accumulate(old, 1.0, part)
            element.lower, element.upper, element.radius = new[:3]
            element.constant, element.compensation = new[3:]


@subroutine(_nrt=False)
def _add_dense_rows(work, dense, source, target):
    """Accumulate the terms and symbols of one slice, LANES columns at a time."""
    degree, symbol_stop = np.int64(0), np.int64(0)
    for slot in range(source, source + dense.input_count):
        element = get_element(work, slot)
        degree, symbol_stop = max(degree, element.degree), max(symbol_stop, element.symbol_stop)
    for slot in range(target, target + dense.output_count):
        extend_row(work, slot, degree, symbol_stop)
    panel, active = work.floats, work.integers
    for column in range(0, work.symbol_offset + symbol_stop, LANES):
        count = 0  # of the inputs that are not zero in these columns
        for i in range(dense.input_count):
            element = get_element(work, source + i)
            if column < element.term_stop or 0 <= column - work.symbol_offset < element.symbol_stop:
                values = load(get_terms(work, source + i), column)
                store(panel, count * LANES, values)
                active[count] = i
                count += any_nonzero(values)
        # Two outputs fill the vector registers. Past the end, the last output is repeated.
        for j in range(0, dense.output_count if count else 0, 2):
            second = min(j + 1, dense.output_count - 1)
            out0, out1 = get_terms(work, target + j), get_terms(work, target + second)
            weights0 = offset_pointer(work.weights, dense.transposed_offset + j * dense.input_count)
            weights1 = offset_pointer(weights0, (second - j) * dense.input_count)
            sum0, sum1 = load(out0, column), load(out1, column)
            for k in range(count):
                values, i = load(panel, k * LANES), active[k]
                sum0, sum1 = fma(values, weights0[i], sum0), fma(values, weights1[i], sum1)
            store(out0, column, sum0)
            store(out1, column, sum1)
