"""The memory in which kernels hold the Taylor models of one cell.

Each live element of the graph has a slot, which consists of an ELEMENT_DTYPE record and a row of
floats: the polynomial's coefficients, then from `symbol_offset` the symbols' coefficients. The
slot claims that, at each point t of the cell, the element's value is

    Σ_α coefficient[α] · t^α  +  Σ_k symbol[k] · ξ_k  +  radius · η,    and lies in [lower, upper],

for some ξ_k in [-1, 1] that all elements share, and some η in [-1, 1] of its own. An element that
may be undefined or may overflow has an infinite radius and an infinite interval.
"""

import math

import numpy as np
from numba import types

from polycast.base.rounding import OVERFLOW_THRESHOLD, ROUNDING_ERROR
from polycast.enclosure.compiled_functions import FUNCTION_DTYPE, inflate
from polycast.enclosure.flat_graph import DENSE_DTYPE, NODE_DTYPE
from polycast.enclosure.term_table import pad_count
from polycast.native.jit import subroutine
from polycast.native.lanes import sum_lanes
from polycast.native.simd import (
    LANES,
    fma,
    load,
    make_caller,
    make_record_getter,
    maximum,
    offset_pointer,
    splat,
    store,
)
from polycast.native.structs import FLOAT, FLOATS, INTEGER, INTEGERS, SHORT_INTEGERS, StructType

# The polynomial stays within [constant - fall, constant + rise], and the symbols add at most
# `noise`. The row is valid before `term_stop` and `symbol_stop`, which are multiples of LANES, and
# counts as zero from there on. `constant` and `compensation` accumulate a linear node's sum.
ELEMENT_DTYPE = np.dtype([
    ("radius", "f8"), ("lower", "f8"), ("upper", "f8"), ("noise", "f8"), ("fall", "f8"),
    ("rise", "f8"), ("constant", "f8"), ("compensation", "f8"), ("degree", "i8"),
    ("term_stop", "i8"), ("symbol_stop", "i8"),
])  # fmt: skip

WORKSPACE = StructType(
    # The flat graph. `columns` holds slots, and `slots` gives each node's first slot.
    nodes=INTEGER, node_count=INTEGER, dense=INTEGER, functions=INTEGER, weights=FLOATS,
    row_starts=INTEGERS, columns=INTEGERS, sparse_weights=FLOATS, bias=FLOATS, slots=INTEGERS,
    spare_slot=INTEGER,
    # The addresses of the compiled rules.
    propagate=INTEGER, apply_linear=INTEGER, apply_function=INTEGER, apply_product=INTEGER,
    apply_select=INTEGER,
    # The term table. Results are truncated at `order`, which may be below the table's own.
    order=INTEGER, degree_ends=INTEGERS, pair_starts=INTEGERS, left=SHORT_INTEGERS,
    right=SHORT_INTEGERS, least=FLOATS, greatest=FLOATS, convolution_rounding=FLOAT,
    # The slots. The first `input_symbol_count` symbols belong to the caller and keep their indices.
    elements=INTEGER, rows=FLOATS, stride=INTEGER, symbol_offset=INTEGER, symbol_count=INTEGER,
    input_symbol_count=INTEGER, new_symbol_limit=INTEGER,
    # Scratch memory.
    floats=FLOATS, integers=INTEGERS,
    # By-products: the first node without a bound, and each variable's share of the remainders.
    failed_node=INTEGER, split_scores=FLOATS, linear_terms=INTEGERS, variable_count=INTEGER,
)  # fmt: skip
get_workspace = WORKSPACE.from_address

# A rule is compiled on its own, and only if a graph uses it. Its arguments are the workspace's
# address and four integers.
RULE = types.void(*[INTEGER] * 5)
call_rule = make_caller(RULE)

_get_element, _get_node = make_record_getter(ELEMENT_DTYPE), make_record_getter(NODE_DTYPE)
get_dense_term, get_function_entry = map(make_record_getter, (DENSE_DTYPE, FUNCTION_DTYPE))
pad = subroutine(pad_count, _nrt=False)


@subroutine(_nrt=False)
def get_node(work, index):
    return _get_node(work.nodes, index)


@subroutine(_nrt=False)
def get_element(work, slot):
    return _get_element(work.elements, slot)


@subroutine(_nrt=False)
def get_terms(work, slot):
    return offset_pointer(work.rows, slot * work.stride)


@subroutine(_nrt=False)
def get_symbols(work, slot):
    return offset_pointer(work.rows, slot * work.stride + work.symbol_offset)


@subroutine(_nrt=False)
def sum_magnitudes(values, start, stop):
    """Return the sum of |values[start:stop]|, not yet inflated."""
    total, vectors_stop = 0.0, stop - (stop - start) % LANES
    if vectors_stop > start:
        totals = splat(0.0)
        for i in range(start, vectors_stop, LANES):
            totals += abs(load(values, i))
        total = sum_lanes(totals)
    for i in range(vectors_stop, stop):
        total += abs(values[i])
    return total


@subroutine(_nrt=False)
def extend_row(work, slot, degree, symbol_count):
    """Make the row valid up to at least this degree and number of symbols, by appending zeros."""
    element = get_element(work, slot)
    terms, symbols = get_terms(work, slot), get_symbols(work, slot)
    element.degree = max(element.degree, degree)
    while element.term_stop < work.degree_ends[degree]:
        store(terms, element.term_stop, splat(0.0))
        element.term_stop += LANES
    while element.symbol_stop < symbol_count:
        store(symbols, element.symbol_stop, splat(0.0))
        element.symbol_stop += LANES


@subroutine(_nrt=False)
def reset_element(work, slot, constant, radius, lower, upper):
    """Start a model that is a constant plus a radius. `summarize_element` completes it."""
    element, terms = get_element(work, slot), get_terms(work, slot)
    store(terms, 0, splat(0.0))
    terms[0], element.degree, element.term_stop, element.symbol_stop = constant, 0, LANES, 0
    element.radius, element.lower, element.upper = radius, lower, upper
    element.noise = element.fall = element.rise = 0.0


@subroutine(_nrt=False)
def set_interval(work, slot, lower, upper):
    """Make the element a plain interval. If a side is NaN or too large, it has no bound."""
    center = lower / 2 + upper / 2
    radius = inflate(max(upper - center, center - lower))
    if not (abs(center) < OVERFLOW_THRESHOLD and radius < OVERFLOW_THRESHOLD):
        center, radius, lower, upper = 0.0, math.inf, -math.inf, math.inf
    reset_element(work, slot, center, radius, lower, upper)


@subroutine(_nrt=False)
def add_multiple(out, values, weight, stop):
    """Add weight · values[:stop] to out[:stop]; `stop` is a multiple of LANES."""
    for i in range(0, stop, LANES):
        store(out, i, fma(load(values, i), weight, load(out, i)))


@subroutine(_nrt=False)
def add_scaled_row(work, target, source, weight):
    """Add `weight` times the terms and symbols of `source` to those of `target`."""
    element = get_element(work, source)
    extend_row(work, target, element.degree, element.symbol_stop)
    add_multiple(get_terms(work, target), get_terms(work, source), weight, element.term_stop)
    add_multiple(get_symbols(work, target), get_symbols(work, source), weight, element.symbol_stop)


@subroutine(_nrt=False)
def bound_variation(element):
    """Return at least the sum of the magnitudes of all but the constant term, symbols included."""
    return element.fall + element.rise + element.noise + element.radius


@subroutine(_nrt=False)
def summarize_element(work, slot):
    """Compute `noise`, `fall` and `rise`, and narrow the interval to the range of the model.
    If the interval alone is the better enclosure, or the model overflowed, keep only that."""
    element, terms = get_element(work, slot), get_terms(work, slot)
    falls, rises = splat(0.0), splat(0.0)
    for i in range(0, element.term_stop, LANES):
        coefficients = load(terms, i)
        first, second = coefficients * load(work.least, i), coefficients * load(work.greatest, i)
        falls, rises = falls + maximum(-first, -second), rises + maximum(first, second)
    element.fall, element.rise = inflate(sum_lanes(falls)), inflate(sum_lanes(rises))
    symbols = get_symbols(work, slot)
    element.noise = inflate(sum_magnitudes(symbols, np.int64(0), element.symbol_stop))
    lower = -math.inf if math.isnan(element.lower) else element.lower
    upper = math.inf if math.isnan(element.upper) else element.upper
    is_finite = abs(terms[0]) + bound_variation(element) < OVERFLOW_THRESHOLD
    if is_finite:
        slack = 2 * ROUNDING_ERROR * abs(terms[0])  # allowance: model_range
        slack += element.noise + element.radius
        lower = max(lower, terms[0] - inflate(element.fall + slack))
        upper = min(upper, terms[0] + inflate(element.rise + slack))
    element.lower, element.upper = lower, upper
    if not (is_finite and element.radius <= inflate(upper / 2 - lower / 2)):
        set_interval(work, slot, lower, upper)


@subroutine(_nrt=False)
def restrict_element(work, slot, lower, upper):
    """Intersect the interval of a bounded element with [lower, upper]."""
    element = get_element(work, slot)
    if element.radius < math.inf:
        element.lower, element.upper = max(element.lower, lower), min(element.upper, upper)
        summarize_element(work, slot)


@subroutine(_nrt=False)
def copy_element(work, target, source):
    original = get_element(work, source)
    reset_element(work, target, 0.0, original.radius, original.lower, original.upper)
    add_scaled_row(work, target, source, 1.0)
    copy = get_element(work, target)
    copy.noise, copy.fall, copy.rise = original.noise, original.fall, original.rise


@subroutine(_nrt=False)
def widen_interval(lower, upper):
    """Return an interval that holds the exact values of two sides that were rounded once."""
    error = 4 * ROUNDING_ERROR  # allowance: interval_operation
    return lower - inflate(error * abs(lower)), upper + inflate(error * abs(upper))
