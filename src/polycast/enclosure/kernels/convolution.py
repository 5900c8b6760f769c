"""Truncated products of polynomials, on blocks that are laid out as [term][lane].

A block has one lane, for a narrow node, or LANES lanes; see `native.lanes`.
"""

from polycast.enclosure.term_table import MAX_ORDER
from polycast.native.jit import subroutine
from polycast.native.lanes import load_term, multiply_add, store_term
from polycast.native.simd import LANES

MIN_VECTOR_COUNT = 4  # fewer elements are multiplied faster one at a time
NORMS_SIZE = (MAX_ORDER + 1) * LANES


@subroutine(_nrt=False)
def gather_lane(block, width, lane, values, value_count, scale, term_count):
    """Set `term_count` terms of one lane to scale · values[:value_count], followed by zeros."""
    for term in range(min(value_count, term_count)):
        block[term * width + lane] = scale * values[term]
    for term in range(value_count, term_count):
        block[term * width + lane] = 0.0


@subroutine(_nrt=False)
def scatter_lane(values, block, width, lane, term_count):
    for term in range(term_count):
        values[term] = block[term * width + lane]


@subroutine(_nrt=False)
def convolve(zero, work, out, a, a_degree, b, degree):
    """Set out = a · b up to `degree`. `out` may be `b`, because terms are written from the top."""
    starts, left, right = work.pair_starts, work.left, work.right
    a_count = work.degree_ends[a_degree]
    for term in range(work.degree_ends[degree] - 1, -1, -1):
        total = zero
        for k in range(starts[term], starts[term + 1]):
            if left[k] >= a_count:
                break
            total = multiply_add(load_term(zero, a, left[k]), load_term(zero, b, right[k]), total)
        store_term(out, term, total)


@subroutine(_nrt=False)
def compute_norms(zero, work, norms, block, degree):
    """Set norms[d] to the sum of the magnitudes of the terms of degree d, for d <= `degree`."""
    start = 0
    for d in range(degree + 1):
        total = zero
        for term in range(start, work.degree_ends[d]):
            total += abs(load_term(zero, block, term))
        store_term(norms, d, total)
        start = work.degree_ends[d]


@subroutine(_nrt=False)
def bound_convolution_error(zero, work, a_norms, a_degree, b_norms, b_degree, degree):
    """Return the error of `convolve`, not yet inflated: the dropped terms and the rounding."""
    rounding = work.convolution_rounding  # allowance: convolution
    error = zero
    for i in range(a_degree + 1):
        a_norm = load_term(zero, a_norms, i)
        for j in range(b_degree + 1):
            error += a_norm * load_term(zero, b_norms, j) * (1.0 if i + j > degree else rounding)
    return error
