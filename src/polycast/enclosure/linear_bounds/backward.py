"""The backward pass: upper bounds on LANES affine forms at once.

Any mixes in [-1, 1] and any multipliers >= 0 give valid bounds, so only `_substitute_symbols`
is part of the proof. `improve_multipliers` searches for those that give low ones.
"""

import math

from polycast.base.rounding import INFLATION, ROUNDING_ERROR, UNDERFLOW_ERROR
from polycast.enclosure.linear_bounds.workspace import (
    CENTER,
    MAGNITUDE,
    RADIUS,
    get_argument,
    get_block,
    get_summary,
    get_symbol,
    inline,
    routine,
)
from polycast.native.simd import (
    LANES,
    any_nonzero,
    fma,
    greater,
    load,
    maximum,
    minimum,
    offset_pointer,
    splat,
    store,
)

FIRST_RATE, RATE_DECAY = 0.5, 0.3  # the fraction of the way to a better line that a mix moves


@inline
def clear_targets(w):
    for i in range(w.variable_count + w.symbol_count):
        store(w.targets, i * LANES, splat(0.0))
    store(w.target_constants, 0, splat(0.0))
    store(w.target_errors, 0, splat(0.0))
    store(w.goals, 0, splat(math.inf))


@routine
def add_element(w, lane, element, weight, relative_error):
    """Add weight · element to the target in `lane`, with a `relative_error` for the sum."""
    summary, count = get_summary(w, element), w.variable_count + w.symbol_count
    for block in range(w.block_counts[element]):
        row = get_block(w, element, block)
        target = offset_pointer(w.targets, block * LANES * LANES + lane)
        for i in range(min(LANES, count - block * LANES)):
            target[i * LANES] += weight * row[i]
    w.target_constants[lane] += weight * summary[CENTER]
    w.target_errors[lane] += abs(weight) * (summary[RADIUS] + relative_error * summary[MAGNITUDE])


@routine
def minimise_bounds(w, pass_count):
    """Leave in `best` the lowest bound found on each target. Stop once all meet their goals."""
    start_passes(w)
    for index in range(pass_count):
        if index:
            for i in range(w.variable_count):
                store(w.maximiser, i * LANES, 2 * greater(load(w.coefficients, i * LANES), 0.0) - 1)
            improve_multipliers(w, index)
        run_pass(w)
        if not any_nonzero(greater(load(w.best, w.variable_count * LANES), load(w.goals, 0))):
            return


@inline
def start_passes(w):
    for j in range(w.symbol_count):
        store(w.mixes, j * LANES, splat(get_symbol(w.symbols, j).initial_mix))
    for k in range(w.constraint_count):
        store(w.multipliers, k * LANES, splat(0.0))
    store(w.best, w.variable_count * LANES, splat(math.inf))


@routine
def run_pass(w):
    """Bound the targets with the present mixes and multipliers, and keep each lane's best."""
    _substitute_symbols(w)
    lowest = offset_pointer(w.best, w.variable_count * LANES)
    for lane in range(LANES):
        if -math.inf < w.bounds[lane] < lowest[lane]:
            lowest[lane] = w.bounds[lane]
            for i in range(w.variable_count):
                w.best[i * LANES + lane] = w.coefficients[i * LANES + lane]


@inline
def _substitute_symbols(w):
    """Add the constraints; then replace each symbol, last to first, by a line that lies above."""
    coefficients, count = w.coefficients, w.variable_count + w.symbol_count
    total = load(w.target_constants, 0)
    size = abs(total)  # the sum of the magnitudes of all terms
    for i in range(count):
        values = load(w.targets, i * LANES)
        store(coefficients, i * LANES, values)
        size += abs(values)
    for k in range(w.constraint_count):
        row = offset_pointer(w.constraints, k * (w.row_size + 2))
        multiplier = load(w.multipliers, k * LANES)
        total = fma(multiplier, row[w.row_size], total)
        size = fma(multiplier, abs(row[w.row_size]) + row[w.row_size + 1], size)
        add_multiple(coefficients, multiplier, row, count)
    for j in range(w.symbol_count - 1, -1, -1):
        symbol = get_symbol(w.symbols, j)
        slopes, offsets = symbol.slopes, symbol.offsets
        values = load(coefficients, (w.variable_count + j) * LANES)
        mix = load(w.mixes, j * LANES)
        positive, right = maximum(values, 0.0), maximum(mix, 0.0)
        negative, left = positive - values, right - mix
        slope = positive * fma(left, slopes[0], right * slopes[1])
        slope = fma(negative, fma(left, slopes[2], right * slopes[3]), slope)
        total = fma(positive, fma(left, offsets[0], fma(right, offsets[1], 1.0)), total)
        total = fma(negative, fma(left, offsets[2], fma(right, offsets[3], 1.0)), total)
        size = fma(abs(values), symbol.size, size)
        add_multiple(coefficients, slope, get_argument(w, j, 0), symbol.length)
    for i in range(w.variable_count):
        total += abs(load(coefficients, i * LANES))
    rounding_count = 3 * (count + w.constraint_count) + 16
    error = size * (rounding_count * ROUNDING_ERROR)  # allowance: backward_pass
    store(w.bounds, 0, total + fma(error + load(w.target_errors, 0), INFLATION, UNDERFLOW_ERROR))


@inline
def add_multiple(coefficients, factor, row, length):
    if any_nonzero(factor):
        for i in range(length):
            store(coefficients, i * LANES, fma(factor, row[i], load(coefficients, i * LANES)))


@inline
def _evaluate_row(point, row, length):
    total = splat(0.0)
    for i in range(length):
        total = fma(load(point, i * LANES), row[i], total)
    return total


@routine
def improve_multipliers(w, index):
    """Before pass `index`, move towards the best lines for the variables in `maximiser`."""
    point, count = w.maximiser, w.variable_count + w.symbol_count
    rate = FIRST_RATE / (1 + RATE_DECAY * (index - 1))
    for j in range(w.symbol_count):
        symbol = get_symbol(w.symbols, j)
        slopes, offsets = symbol.slopes, symbol.offsets
        z = _evaluate_row(point, get_argument(w, j, 0), symbol.length)
        positive = greater(load(w.coefficients, (w.variable_count + j) * LANES), 0.0)
        negative, mix = 1 - positive, load(w.mixes, j * LANES)
        left = positive * fma(z, slopes[0], offsets[0]) + negative * fma(z, slopes[2], offsets[2])
        right = positive * fma(z, slopes[1], offsets[1]) + negative * fma(z, slopes[3], offsets[3])
        value = fma(maximum(mix, 0.0), right, fma(maximum(-mix, 0.0), left, 1.0))
        store(point, (w.variable_count + j) * LANES, (positive - negative) * value)
        direction = greater(-1e-6, right) - greater(-1e-6, left)
        mix = fma(direction - mix, rate * abs(direction), mix)
        store(w.mixes, j * LANES, minimum(maximum(mix, -1.0), 1.0))

    # A projected subgradient step, of the length that would just reach the goal (Polyak's).
    square_sum = splat(1e-6)
    for k in range(w.constraint_count):
        row = offset_pointer(w.constraints, k * (w.row_size + 2))
        value = (_evaluate_row(point, row, count) + row[w.row_size]) / row[w.row_size + 1]
        value *= maximum(greater(0.0, value), greater(load(w.multipliers, k * LANES), 0.0))
        store(w.gradients, k * LANES, value / row[w.row_size + 1])
        square_sum = fma(value, value, square_sum)
    length = maximum(load(w.bounds, 0) - load(w.goals, 0), 0.0) / square_sum
    for k in range(w.constraint_count):
        multiplier = load(w.multipliers, k * LANES) - length * load(w.gradients, k * LANES)
        store(w.multipliers, k * LANES, maximum(multiplier, 0.0))
