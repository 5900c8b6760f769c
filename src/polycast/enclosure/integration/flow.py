"""One validated step of dx/dt = f(x, u, w), as a Taylor model in the initial state and in time.

At the start of a step, x and the held controls u are polynomials in s, the variables of the
initial cell, plus a zonotope. Each one's share of the zonotope is a variable e_j in [-1, 1], and
time is h·τ with τ in [0, 1]. Picard's operator x(0) + h ∫ f dτ acts on polynomials in (τ, s, e).
If it maps P ± r strictly into itself, then no solution can leave P ± r during the step.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Indices
from polycast.base.rounding import ROUNDING_ERROR
from polycast.enclosure.compiled_functions import inflate
from polycast.enclosure.interpreter import propagate_cell
from polycast.enclosure.kernels.workspace import (
    add_multiple,
    extend_row,
    get_element,
    get_terms,
    get_workspace,
    reset_element,
    set_interval,
    sum_magnitudes,
    summarize_element,
)
from polycast.enclosure.term_table import TermTable, build_term_table
from polycast.native.jit import subroutine
from polycast.native.simd import LANES, fma, load, maximum, offset_pointer, splat, store
from polycast.native.structs import FLOAT, FLOATS, INTEGER, INTEGERS, StructType, allocate_floats
from polycast.polynomial.terms import get_parents

MAX_FLOW_ORDER = (LANES - 2) // 2  # in s; then the order in τ fits one vector

# Row k is τ^k in the Bernstein basis of degree LANES - 1, whose last coefficient is the value at 1.
_BERNSTEIN = np.array([
    [math.comb(j, k) / math.comb(LANES - 1, k) for j in range(LANES)] for k in range(LANES)
])  # fmt: skip

FLOW = StructType(
    # The addresses of two workspaces; `margin` is 0 if no requirement applies.
    plant=INTEGER, margin=INTEGER, margin_count=INTEGER, active_margins=INTEGERS,
    # The plant's inputs are the states, the held controls, and then the disturbances.
    state_count=INTEGER, held_count=INTEGER, disturbance_count=INTEGER, disturbance=FLOATS,
    # The fields of FlowBasis.
    order=INTEGER, term_count=INTEGER, successors=INTEGERS, bases=INTEGERS, base_count=INTEGER,
    spatial_count=INTEGER,
    # One cell's (held_count, spatial_count) polynomials and (held_count, symbol_count) zonotope.
    terms=FLOATS, symbols=FLOATS, symbol_count=INTEGER,
    # The rows of the zonotope scaled to norm 1, and P as (held_count, term_count).
    directions=FLOATS, polynomials=FLOATS,
    # For each state: r; how far the image of P ± r can be from P, and from the next P; and at
    # τ = 1, the (base_count,) polynomial of that image and its error.
    radii=FLOATS, defects=FLOATS, image_radii=FLOATS, end_terms=FLOATS, end_errors=FLOATS,
    # For the choice of step.
    duration=FLOAT, duration_error=FLOAT, tolerance=FLOAT, horizon=FLOAT, base_rates=FLOATS,
    scales=FLOATS, scratch=FLOATS,
)  # fmt: skip


class FlowBasis(NamedTuple):
    """The monomials in (τ, s, e)."""

    table: TermTable
    successors: Indices  # the index of each term times τ, or -1
    bases: (
        Indices  # the terms without τ: those in s alone, in their usual order; each e_j; the rest
    )
    spatial_count: int


@lru_cache(maxsize=16)
def build_flow_basis(variable_count: int, held_count: int, order: int) -> FlowBasis:
    """Return the basis of `order` in s. Time has weight 1, so its order is about twice as high, and
    e has so much weight that it appears only linearly."""
    spatial_weight = 2 if order > 1 else 3
    degree = spatial_weight * (order + 1) - 1
    zonotope_weight = max(degree - 3, degree // 2 + 1)
    weights = (1,) + (spatial_weight,) * variable_count + (zonotope_weight,) * held_count
    table = build_term_table(weights, degree, has_time=True)
    successors = table.find_terms(table.keys + table.variable_keys[0])
    parents, variables = get_parents(variable_count, order)
    spatial_keys = np.zeros(len(parents), np.uint64)
    for _ in range(order if variable_count else 0):
        spatial_keys[1:] = spatial_keys[parents[1:]] + table.variable_keys[1 + variables[1:]]
    leading = table.find_terms(np.append(spatial_keys, table.variable_keys[1 + variable_count :]))
    rest = np.setdiff1d(np.arange(len(table.keys)), np.append(leading, successors))
    return FlowBasis(table, successors, np.append(leading, rest), len(spatial_keys))


@subroutine(_nrt=False)
def start_step(flow):
    """Set P to the initial state, which does not depend on τ, and r to 0."""
    for i in range(flow.held_count):
        polynomial = offset_pointer(flow.polynomials, i * flow.term_count)
        for term in range(flow.term_count):
            polynomial[term] = 0.0
        for k in range(flow.spatial_count):
            polynomial[flow.bases[k]] = flow.terms[i * flow.spatial_count + k]
        first = i * flow.symbol_count
        norm = inflate(sum_magnitudes(flow.symbols, first, first + flow.symbol_count))
        polynomial[flow.bases[flow.spatial_count + i]] = norm
        for k in range(first, first + flow.symbol_count):
            flow.directions[k] = flow.symbols[k] / norm
        flow.radii[i] = 0.0


@subroutine(_nrt=False)
def evaluate_on_step(flow, address, order, row_count, radii, disturbance_count):
    """Pass P ± radii and the disturbances through a graph, and return its first output slot.
    Below the full `order`, higher terms are ignored, so the result is only an estimate."""
    work = get_workspace(address)
    work.order = order
    for i in range(row_count):
        reset_element(work, i, 0.0, radii[i], -math.inf, math.inf)
        extend_row(work, i, order, np.int64(0))
        terms = get_terms(work, i)
        for term in range(work.degree_ends[order]):
            terms[term] = flow.polynomials[i * flow.term_count + term]
        summarize_element(work, i)
    for k in range(disturbance_count):
        lower, upper = flow.disturbance[k], flow.disturbance[disturbance_count + k]
        set_interval(work, row_count + k, lower, upper)
    return propagate_cell(address)


@subroutine(_nrt=False)
def apply_picard(flow, step, order):
    """Replace P by the truncated image of P ± r. Return whether f is bounded there.

    At the full `order`, P ± r held every solution if defects < radii. Then the new P ± image_radii
    holds them too, and they end within `end_errors` of `end_terms`.
    """
    count = flow.disturbance_count
    first = evaluate_on_step(flow, flow.plant, order, flow.held_count, flow.radii, count)
    work, is_bounded = get_workspace(flow.plant), True
    for i in range(flow.state_count):
        extend_row(work, first + i, flow.order, np.int64(0))
        rate, element = get_terms(work, first + i), get_element(work, first + i)
        polynomial = offset_pointer(flow.polynomials, i * flow.term_count)
        change, dropped, magnitude, initial_magnitude = 0.0, 0.0, 0.0, 0.0
        for base in range(flow.base_count):
            term, power = flow.bases[base], 1
            total = polynomial[term]
            initial_magnitude += abs(total)
            while term >= 0:
                value = step / power * rate[term]
                total, magnitude = total + value, magnitude + abs(rate[term])
                term, power = flow.successors[term], power + 1
                if term < 0:
                    dropped += abs(value)
                else:
                    change += abs(value - polynomial[term])
                    polynomial[term] = value
            flow.end_terms[i * flow.base_count + base] = total
        remainder = element.noise + element.radius
        error = step * remainder
        error += step * flow.duration_error * (magnitude + remainder)  # allowance: step_size
        flow.image_radii[i] = inflate(dropped + error)
        flow.defects[i] = inflate(change + dropped + error)
        # The sum over powers of τ, and the linear map of the zonotope in `finish_step`.
        rounding = (flow.order + flow.held_count + 3) * ROUNDING_ERROR  # allowance: step_end
        flow.end_errors[i] = inflate(error + rounding * (initial_magnitude + step * magnitude))
        is_bounded &= flow.defects[i] + flow.end_errors[i] < 1e300
    return is_bounded


@subroutine(_nrt=False)
def finish_step(flow):
    """Move the cell to the end of a validated step. Set `radii` to what its zonotope lacks."""
    for i in range(flow.state_count):
        end = offset_pointer(flow.end_terms, i * flow.base_count)
        for k in range(flow.spatial_count):
            flow.terms[i * flow.spatial_count + k] = end[k]
        row = offset_pointer(flow.symbols, i * flow.symbol_count)
        for k in range(flow.symbol_count):
            row[k] = 0.0
        for j in range(flow.held_count):
            direction = offset_pointer(flow.directions, j * flow.symbol_count)
            add_multiple(row, direction, end[flow.spatial_count + j], flow.symbol_count)
        mixed = sum_magnitudes(end, flow.spatial_count + flow.held_count, flow.base_count)
        flow.radii[i] = inflate(flow.end_errors[i] + mixed)


@subroutine(_nrt=False)
def bound_on_step(flow, polynomial, remainder):
    """Return bounds on polynomial(τ, s, e) ± remainder: lower and upper for the whole step, then
    for its end. Each lane bounds one Bernstein coefficient in τ, and their hull holds the range."""
    work, slopes = get_workspace(flow.plant), flow.scratch
    center, falls, rises = splat(0.0), splat(0.0), splat(0.0)
    for base in range(flow.base_count):
        term, power, coefficients = flow.bases[base], 0, splat(0.0)
        while term >= 0:
            coefficients = fma(load(_BERNSTEIN, power * LANES), polynomial[term], coefficients)
            term, power = flow.successors[term], power + 1
        if base == 0:
            center = coefficients
        elif 0 <= base - flow.spatial_count < flow.held_count:
            store(slopes, (base - flow.spatial_count) * LANES, coefficients)
        else:
            least = coefficients * work.least[flow.bases[base]]
            falls += maximum(-least, -coefficients)
            rises += maximum(least, coefficients)
    noise = splat(0.0)
    for k in range(flow.symbol_count):
        total = splat(0.0)
        for j in range(flow.held_count):
            total = fma(load(slopes, j * LANES), flow.directions[j * flow.symbol_count + k], total)
        noise += abs(total)
    magnitude = sum_magnitudes(polynomial, np.int64(0), flow.term_count)
    rounding = (flow.term_count + flow.symbol_count + 8) * ROUNDING_ERROR  # allowance: step_range
    slack = inflate(remainder + rounding * magnitude)
    if not magnitude + slack < 1e300:
        return -math.inf, math.inf, -math.inf, math.inf
    lowers, uppers = allocate_floats(LANES), allocate_floats(LANES)
    store(lowers, 0, center - (falls + noise + slack))
    store(uppers, 0, center + (rises + noise + slack))
    lower, upper = math.inf, -math.inf
    for lane in range(LANES):
        lower, upper = min(lower, lowers[lane]), max(upper, uppers[lane])
    return lower, upper, lowers[LANES - 1], uppers[LANES - 1]
