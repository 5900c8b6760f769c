"""Taylor models through products. For polynomials P, Q and remainders e, f,

    (P + e)(Q + f) = PQ + P(0) f + Q(0) e + (P - P(0)) f + (Q - Q(0)) e + e f.

Each factor's symbols are scaled by the other's constant, and the last three terms join the radius.
"""

import math
from functools import cache

import numpy as np

from polycast.base.rounding import ROUNDING_ERROR
from polycast.enclosure.compiled_functions import inflate
from polycast.enclosure.kernels.convolution import (
    MIN_VECTOR_COUNT,
    NORMS_SIZE,
    bound_convolution_error,
    compute_norms,
    convolve,
    gather_lane,
    scatter_lane,
)
from polycast.enclosure.kernels.workspace import (
    RULE,
    add_multiple,
    extend_row,
    get_element,
    get_symbols,
    get_terms,
    get_workspace,
    reset_element,
    set_interval,
    summarize_element,
    widen_interval,
)
from polycast.native.jit import callback, subroutine
from polycast.native.lanes import get_width, store_term
from polycast.native.simd import LANES, offset_pointer, splat
from polycast.native.structs import allocate_floats


@cache
def compile_product_rule():
    return callback(_apply_product, RULE)


def _apply_product(address, target, left, right, count):
    """Multiply `count` consecutive slots."""
    work, done = get_workspace(address), 0
    while count - done >= MIN_VECTOR_COUNT:
        lane_count = min(LANES, count - done)
        _multiply_polynomials(
            splat(0.0), work, target + done, left + done, right + done, lane_count
        )
        done += lane_count
    for i in range(done, count):
        _multiply_polynomials(0.0, work, target + i, left + i, right + i, np.int64(1))
    for i in range(count):
        _add_remainders(work, target + i, left + i, right + i)


@subroutine(_nrt=False)
def _multiply_polynomials(zero, work, target, left, right, lane_count):
    """Set each target to PQ, with the error of that product as its radius."""
    a_degree, b_degree = np.int64(0), np.int64(0)
    for lane in range(lane_count):
        a_degree = max(a_degree, get_element(work, left + lane).degree)
        b_degree = max(b_degree, get_element(work, right + lane).degree)
    if a_degree > b_degree:  # the convolution skips the zero terms of its left factor
        left, right, a_degree, b_degree = right, left, b_degree, a_degree
    degree, width = min(work.order, a_degree + b_degree), get_width(zero)
    term_count = work.degree_ends[degree]
    a, b = work.floats, offset_pointer(work.floats, term_count * width)
    for lane in range(lane_count):
        for block, slot in ((a, left + lane), (b, right + lane)):
            stop = get_element(work, slot).term_stop
            gather_lane(block, width, lane, get_terms(work, slot), stop, 1.0, term_count)
    a_norms, b_norms = allocate_floats(NORMS_SIZE), allocate_floats(NORMS_SIZE)
    compute_norms(zero, work, a_norms, a, a_degree)
    compute_norms(zero, work, b_norms, b, b_degree)
    errors = allocate_floats(LANES)
    error = bound_convolution_error(zero, work, a_norms, a_degree, b_norms, b_degree, degree)
    store_term(errors, 0, error)
    convolve(zero, work, b, a, a_degree, b, degree)
    for lane in range(lane_count):
        reset_element(work, target + lane, 0.0, errors[lane], 0.0, 0.0)
        extend_row(work, target + lane, degree, np.int64(0))
        scatter_lane(get_terms(work, target + lane), b, width, lane, term_count)


@subroutine(_nrt=False)
def _add_remainders(work, target, left, right):
    """Complete a product with its symbols, the rest of its radius, and its interval."""
    a, b, product = get_element(work, left), get_element(work, right), get_element(work, target)
    if not a.radius + b.radius < math.inf:
        set_interval(work, target, -math.inf, math.inf)
        return
    extend_row(work, target, product.degree, max(a.symbol_stop, b.symbol_stop))
    radius = product.radius + (a.noise + a.radius) * (b.noise + b.radius)
    for slot, other_slot in ((left, right), (right, left)):
        factor, other = get_element(work, slot), get_element(work, other_slot)
        constant = get_terms(work, other_slot)[0]
        symbols = get_symbols(work, slot)
        add_multiple(get_symbols(work, target), symbols, constant, factor.symbol_stop)
        radius += factor.radius * abs(constant)
        radius += (factor.noise + factor.radius) * max(other.fall, other.rise)
        radius += factor.noise * abs(constant) * 2 * ROUNDING_ERROR  # allowance: product_symbols
    corners = a.lower * b.lower, a.lower * b.upper, a.upper * b.lower, a.upper * b.upper
    lower = min(corners)
    if left == right:
        distance = max(a.lower, -a.upper, 0.0)
        lower = distance * distance
    product.lower, product.upper = widen_interval(lower, max(corners))
    if left == right or (a.lower >= 0 and b.lower >= 0):
        product.lower = max(product.lower, 0.0)
    product.radius = inflate(radius)
    summarize_element(work, target)
