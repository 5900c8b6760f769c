"""Taylor models through elementwise functions.

An element is u = P(t) + e, with e its symbols and radius. With a fit g of the function f,

    f(u) = g(P) + slope · e + (g'(ζ) - slope) · e + (f - g)(u),

so the symbols pass through scaled by the slope, and the last two terms join the radius.
"""

import math
from functools import cache

import numpy as np

from polycast.enclosure.compiled_functions import bound_monotone_range, inflate
from polycast.enclosure.kernels.convolution import (
    MIN_VECTOR_COUNT,
    NORMS_SIZE,
    bound_convolution_error,
    compute_norms,
    convolve,
    gather_lane,
    scatter_lane,
)
from polycast.enclosure.kernels.relaxations import (
    ERROR,
    POWERS,
    REACH,
    RELAXATION_SIZE,
    SCALE,
    SLOPE,
    choose_relaxation,
)
from polycast.enclosure.kernels.workspace import (
    RULE,
    add_multiple,
    add_scaled_row,
    copy_element,
    extend_row,
    get_element,
    get_function_entry,
    get_symbols,
    get_terms,
    get_workspace,
    reset_element,
    set_interval,
    summarize_element,
)
from polycast.native.jit import callback, subroutine
from polycast.native.lanes import get_width, load_term, store_term
from polycast.native.simd import LANES, offset_pointer, splat
from polycast.native.structs import allocate_floats

_QUEUE_SIZE = RELAXATION_SIZE * LANES


@cache
def compile_function_rule():
    return callback(_apply_function, RULE)


def _apply_function(address, target, source, function_index, count):
    """Apply a function to `count` consecutive slots. Elements whose fit has degree 2 or more wait
    in a queue, with their offset and degree in `work.integers`, until they fill a block."""
    work = get_workspace(address)
    f = get_function_entry(work.functions, function_index)
    queue, queued = allocate_floats(_QUEUE_SIZE), 0
    for i in range(count):
        relaxation = offset_pointer(queue, queued * RELAXATION_SIZE)
        degree = _start_element(work, f, target + i, source + i, relaxation)
        if degree > 1:
            work.integers[2 * queued], work.integers[2 * queued + 1] = i, degree
            queued += 1
        if queued == LANES or (i == count - 1 and queued >= MIN_VECTOR_COUNT):
            _compose(splat(0.0), work, target, source, queue, np.int64(0), queued)
            queued = 0
    for entry in range(queued):
        _compose(0.0, work, target, source, queue, entry, np.int64(1))


@subroutine(_nrt=False)
def _start_element(work, f, target, source, relaxation):
    """Compute f(source) and return the degree of the fit. From degree 2 on, the polynomial is left
    to `_compose`."""
    argument = get_element(work, source)
    if f.is_relu and argument.lower >= 0:
        copy_element(work, target, source)
        return np.int64(1)
    if f.is_relu and argument.upper <= 0:
        reset_element(work, target, 0.0, 0.0, 0.0, 0.0)
        return np.int64(0)
    lower, upper = bound_monotone_range(f, argument.lower, argument.upper)
    degree = np.int64(0)
    if not math.isnan(lower):
        degree = choose_relaxation(work, f, source, upper / 2 - lower / 2, relaxation)
    if degree == 0:
        set_interval(work, target, lower, upper)
        return degree
    reset_element(work, target, 0.0, inflate(relaxation[ERROR]), lower, upper)
    if degree == 1:
        add_scaled_row(work, target, source, relaxation[SLOPE])
        get_terms(work, target)[0] = relaxation[POWERS]
        summarize_element(work, target)
    else:
        extend_row(work, target, np.int64(0), argument.symbol_stop)
        symbols = get_symbols(work, source)
        add_multiple(get_symbols(work, target), symbols, relaxation[SLOPE], argument.symbol_stop)
    return degree


@subroutine(_nrt=False)
def _compose(zero, work, target, source, queue, first, lane_count):
    """Complete queued elements with g(P), by Horner's scheme in s.

    The partial sum h that is still to be multiplied by s^j is only needed to degree order - j.
    """
    entries, width = offset_pointer(work.integers, 2 * first), get_width(zero)
    s_degree, fit_degree = np.int64(0), np.int64(0)
    for lane in range(lane_count):
        s_degree = max(s_degree, get_element(work, source + entries[2 * lane]).degree)
        fit_degree = max(fit_degree, entries[2 * lane + 1])
    term_count = work.degree_ends[min(work.order, s_degree * fit_degree)]
    s, h = work.floats, offset_pointer(work.floats, term_count * width)
    block = allocate_floats(_QUEUE_SIZE)  # the relaxations, lane by lane
    for lane in range(lane_count):
        slot = source + entries[2 * lane]
        relaxation = offset_pointer(queue, (first + lane) * RELAXATION_SIZE)
        used = POWERS + 1 + entries[2 * lane + 1]
        gather_lane(block, width, lane, relaxation, used, 1.0, POWERS + 1 + fit_degree)
        stop = get_element(work, slot).term_stop
        gather_lane(s, width, lane, get_terms(work, slot), stop, relaxation[SCALE], term_count)
    store_term(s, 0, zero)
    for term in range(term_count):
        store_term(h, term, zero)
    s_norms, h_norms = allocate_floats(NORMS_SIZE), allocate_floats(NORMS_SIZE)
    compute_norms(zero, work, s_norms, s, s_degree)
    store_term(h, 0, load_term(zero, block, POWERS + fit_degree))
    h_degree, error = np.int64(0), zero
    for j in range(fit_degree - 1, -1, -1):
        degree = min(work.order - j, h_degree + s_degree)
        compute_norms(zero, work, h_norms, h, h_degree)
        error *= load_term(zero, block, REACH)
        error += bound_convolution_error(zero, work, s_norms, s_degree, h_norms, h_degree, degree)
        convolve(zero, work, h, s, s_degree, h, degree)
        store_term(h, 0, load_term(zero, block, POWERS + j))
        h_degree = degree
    store_term(block, ERROR, error)
    for lane in range(lane_count):
        slot = target + entries[2 * lane]
        extend_row(work, slot, h_degree, np.int64(0))
        scatter_lane(get_terms(work, slot), h, width, lane, work.degree_ends[h_degree])
        element = get_element(work, slot)
        element.radius = inflate(element.radius + block[ERROR * width + lane])
        summarize_element(work, slot)
