"""Second-order bounds, for targets that are sums of products, such as a Lyapunov function.

Bounding each product's symbol by ±1 loses the target's concavity. Here those symbols are multiplied
out into a quadratic form sᵀQs, and a modified LDLᵀ factorisation over the cell's variables gives

    sᵀQs <= remainder - Σ_k d_k (m_k · s)²,    with d_k > 0.

Each square lies above its tangent at any y_k, which leaves an affine form for the backward pass.
The lanes hold different mixes of two forms: lane 0 is the first form, and lane 1 the second.
"""

from polycast.base.rounding import ROUNDING_ERROR, UNDERFLOW_ERROR
from polycast.enclosure.linear_bounds.backward import (
    add_multiple,
    improve_multipliers,
    run_pass,
    start_passes,
)
from polycast.enclosure.linear_bounds.workspace import get_argument, get_symbol, inline, routine
from polycast.native.simd import LANES, fma, load, maximum, minimum, offset_pointer, splat, store

PASS_COUNT = 4
SWEEP_COUNT = 5  # of coordinate ascent towards the point of tangency, before each pass


@inline
def _get_factor(w, k):
    """Row k of -Q; after the factorisation, m_k from entry k + 1 on, with d_k at entry k."""
    return offset_pointer(w.factors, k * w.row_size * LANES)


@routine
def minimise_quadratic_bounds(w):
    """As `minimise_bounds`, for lanes that mix two forms in the ratio shares : 1 - shares.

    It also leaves in `remainders` each column's part of the remainder, and stops as soon as one
    lane meets its goal.
    """
    n, count = w.variable_count, w.variable_count + w.symbol_count
    for i in range(count):
        is_product = i >= n and get_symbol(w.symbols, i - n).is_product
        store(w.untilted, i * LANES, splat(0.0) if is_product else load(w.targets, i * LANES))
        store(w.remainders, i * LANES, splat(0.0))
        store(w.maximiser, i * LANES, splat(0.0))
        for k in range(n):
            store(_get_factor(w, k), i * LANES, splat(0.0))
    size = abs(load(w.target_constants, 0))  # the sum of the magnitudes of all terms
    for lane in range(2):
        weights = 1 - load(w.shares, 0) if lane else load(w.shares, 0)
        size = fma(weights, _expand_products(w, lane, weights), size)
    size = fma(_factorise(w), 5.0, size)
    constants = load(w.target_constants, 0)
    for i in range(count):
        constants += load(w.remainders, i * LANES)
        size += abs(load(w.untilted, i * LANES))
    error = size * ((4 * count + 32) * ROUNDING_ERROR)  # allowance: quadratic
    store(w.target_errors, 0, load(w.target_errors, 0) + error)

    start_passes(w)
    for i in range(n):
        store(w.coefficients, i * LANES, load(w.untilted, i * LANES))
        store(w.tangents, i * LANES, splat(0.0))
    for index in range(PASS_COUNT):
        _find_maximiser(w)
        if index:
            improve_multipliers(w, index)
        _apply_tangents(w, constants)
        run_pass(w)
        for lane in range(LANES):
            if w.best[n * LANES + lane] <= w.goals[lane]:
                return


@routine
def _expand_products(w, lane, weights):
    """Add `weights` times the products in one lane's target, multiplied out. Return their size."""
    n, count, linear = w.variable_count, w.variable_count + w.symbol_count, w.scratch_row
    product_count, constant, error, size = 0, 0.0, 0.0, 0.0
    for i in range(count):
        linear[i] = 0.0
    for j in range(w.symbol_count):
        symbol, coefficient = get_symbol(w.symbols, j), w.targets[(n + j) * LANES + lane]
        if not symbol.is_product or coefficient == 0:
            continue
        scale, a, b = coefficient * symbol.scale, symbol.constants[0], symbol.constants[1]
        first, second = get_argument(w, j, 0), get_argument(w, j, 1)
        for i in range(symbol.length):
            linear[i] += scale * (b * first[i] + a * second[i])
        constant += scale * (a * b) - coefficient * symbol.shift
        reach_a, reach_b = abs(a) + symbol.norms[0], abs(b) + symbol.norms[1]
        error += abs(scale) * (
            symbol.radii[0] * (reach_b + symbol.radii[1]) + symbol.radii[1] * reach_a
        )
        size += abs(scale) * (reach_a * reach_b) + abs(coefficient)
        size += (1 + reach_a) * (1 + reach_b) * (1 + abs(scale)) * 1e-280  # covers underflow
        w.products[product_count], w.product_scales[product_count] = j, scale / 2
        product_count += 1
    add_multiple(w.untilted, weights, linear, count)
    store(w.target_constants, 0, fma(weights, constant, load(w.target_constants, 0)))
    store(w.target_errors, 0, fma(weights, error, load(w.target_errors, 0)))

    row = w.scratch_row  # of Q, which is symmetric
    for i in range(count if product_count else 0):
        for block in range(i // LANES * LANES, count, LANES):
            total = splat(0.0)
            for p in range(product_count):
                j, scale = w.products[p], w.product_scales[p]
                if max(i, block) < get_symbol(w.symbols, j).length:
                    first, second = get_argument(w, j, 0), get_argument(w, j, 1)
                    total += fma(
                        load(second, block),
                        scale * first[i],
                        load(first, block) * (scale * second[i]),
                    )
            store(row, block, total)
        if i < n:
            add_multiple(
                offset_pointer(_get_factor(w, i), i * LANES),
                -weights,
                offset_pointer(row, i),
                count - i,
            )
            continue
        remainder = max(row[i], 0.0)  # the products of two symbols are bounded one by one
        for j in range(i + 1, count):
            remainder += 2 * abs(row[j])
        store(w.remainders, i * LANES, fma(weights, remainder, load(w.remainders, i * LANES)))
    return size


@inline
def _factorise(w):
    """Factorise -Q, raising each pivot as far as keeps the factors small. Return their size."""
    n, count, size = w.variable_count, w.variable_count + w.symbol_count, splat(0.0)
    for k in range(n):
        factor, symbol_norm = _get_factor(w, k), splat(0.0)
        for i in range(n, count):
            symbol_norm += abs(load(factor, i * LANES))
        diagonal = load(factor, k * LANES)
        pivot = maximum(maximum(diagonal, symbol_norm), UNDERFLOW_ERROR)
        for i in range(k + 1, n):
            entry = abs(load(factor, i * LANES))
            other = maximum(maximum(load(_get_factor(w, i), i * LANES), entry), UNDERFLOW_ERROR)
            pivot = maximum(pivot, entry * (entry / other))
        store(w.remainders, k * LANES, pivot - diagonal)  # times t_k², which is at most 1
        store(factor, k * LANES, pivot)
        norm, inverse = splat(1.0), 1 / pivot
        for i in range(k + 1, n):
            entry, later = load(factor, i * LANES) * inverse, _get_factor(w, i)
            for j in range(i, count):
                store(
                    later, j * LANES, fma(-entry, load(factor, j * LANES), load(later, j * LANES))
                )
        for i in range(k + 1, count):
            entry = load(factor, i * LANES) * inverse
            store(factor, i * LANES, entry)
            norm += abs(entry)
            if i >= n:  # the square's own products of two symbols, which are not in Q
                store(
                    w.remainders,
                    i * LANES,
                    fma(abs(entry), symbol_norm, load(w.remainders, i * LANES)),
                )
        size = fma(pivot * norm, norm, size)
    return size


@inline
def _evaluate_factor(w, k):
    """Return the part of m_k · s that comes from the variables, at the maximiser."""
    total = load(w.maximiser, k * LANES)
    for i in range(k + 1, w.variable_count):
        total = fma(load(_get_factor(w, k), i * LANES), load(w.maximiser, i * LANES), total)
    return total


@inline
def _find_maximiser(w):
    """Maximise coefficients · t - Σ d_k (m_k · t - y_k)² over the cell, by coordinate ascent."""
    n, offsets = w.variable_count, w.offsets
    for k in range(n):
        store(offsets, k * LANES, _evaluate_factor(w, k) - load(w.tangents, k * LANES))
    for _ in range(SWEEP_COUNT):
        for i in range(n):
            curvature = load(_get_factor(w, i), i * LANES)
            slope = load(w.coefficients, i * LANES) / 2 - curvature * load(offsets, i * LANES)
            for k in range(i):
                entry = load(_get_factor(w, k), i * LANES)
                scaled = entry * load(_get_factor(w, k), k * LANES)
                curvature, slope = (
                    fma(scaled, entry, curvature),
                    fma(-scaled, load(offsets, k * LANES), slope),
                )
            previous = load(w.maximiser, i * LANES)
            step = minimum(maximum(previous + slope / curvature, -1.0), 1.0) - previous
            store(w.maximiser, i * LANES, previous + step)
            store(offsets, i * LANES, load(offsets, i * LANES) + step)
            for k in range(i):
                store(
                    offsets,
                    k * LANES,
                    fma(step, load(_get_factor(w, k), i * LANES), load(offsets, k * LANES)),
                )


@inline
def _apply_tangents(w, constants):
    """Set the targets by -d · u² <= d · y² - 2 d · y · u, with each y taken at the maximiser."""
    count = w.variable_count + w.symbol_count
    for i in range(count):
        store(w.targets, i * LANES, load(w.untilted, i * LANES))
    for k in range(w.variable_count):
        factor, tangent = _get_factor(w, k), _evaluate_factor(w, k)
        store(w.tangents, k * LANES, tangent)
        scaled = load(factor, k * LANES) * tangent
        constants, slope = fma(scaled, tangent, constants), -2 * scaled
        store(w.targets, k * LANES, load(w.targets, k * LANES) + slope)
        for i in range(k + 1, count):
            store(
                w.targets,
                i * LANES,
                fma(slope, load(factor, i * LANES), load(w.targets, i * LANES)),
            )
    store(w.target_constants, 0, constants)
