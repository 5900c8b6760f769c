"""The error of a program in int32, and the proof that none of its steps overflows.

Everything is in counts of the output. The program's integers define a polynomial in the offsets d
exactly, and each right shift subtracts a known interval from it. That polynomial is compared with
the source's, rewritten in d; the exact offsets differ from d by at most δ.
"""

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.rounding import ROUNDING_ERROR, inflate_bound
from polycast.ir.fixed_point import (
    build_overflow_error,
    describe_offsets,
    evaluate_monomials,
    rescale_coefficients,
)
from polycast.ir.instructions import (
    CheckRegion,
    Clip,
    ComputeIntegerOffsets,
    FindCell,
    Program,
    sum_exponents,
)
from polycast.ir.integer_region import INT32_MAX, INT32_MIN, bound_piece_counts
from polycast.ir.polynomial_instructions import (
    IntegerHorner,
    Interpolate,
    index_corners,
    list_corners,
)
from polycast.polynomial.box import get_box_bounds
from polycast.polynomial.calculus import count_shift_roundings
from polycast.polynomial.magnitudes import bound_monomials, bound_sum


def bound_integer_rounding(program: Program) -> tuple[Floats, Floats]:
    """Return the (pieces, outputs) error and the (inputs,) error of the piece lookup."""
    p, fixed_point, pieces = program.source, program.fixed_point, program.source_pieces
    assert fixed_point is not None and pieces is not None
    scale, output_scale = fixed_point.input_scale, fixed_point.output_scale
    grid, offsets = (
        program.find_instruction(FindCell),
        program.get_instruction(ComputeIntegerOffsets),
    )
    lower, upper = bound_piece_counts(p, program.get_instruction(CheckRegion), scale, grid)
    origins, steps, radii = describe_offsets(offsets, grid, lower, upper)
    factors = (steps[:, offsets.inputs] / 2.0**offsets.right_shifts) ** -1
    for side, sign, limit in ((upper, 1, INT32_MAX), (lower, -1, -INT32_MIN)):
        if (sign * (side - origins)[:, offsets.inputs] * factors > limit).any():
            raise build_overflow_error()

    count_errors = _bound_count_errors(program)
    centers = p.centers[pieces]
    errors = count_errors + 2 * ROUNDING_ERROR * (np.abs(origins) + np.abs(centers) / scale)
    errors += np.maximum(steps - 1, 0)  # allowance: offset_shift
    errors = inflate_bound(errors / steps)
    table = program.find_instruction(Interpolate)
    if table is not None:
        radii[:, table.inputs] = 2.0**table.fraction_bits
    extents = inflate_bound(radii + errors)

    coefficients, shifts = p.coefficients[pieces], origins * scale - centers
    exact = rescale_coefficients(p.terms, coefficients, shifts, steps * scale, output_scale)
    magnitudes = rescale_coefficients(
        p.terms, np.abs(coefficients), np.abs(shifts), steps * scale, output_scale
    )
    rounding_count = count_shift_roundings(p.terms) + len(exact[0]) + 2 * p.order + 4
    weights = 2 * rounding_count * ROUNDING_ERROR * magnitudes  # of this analysis, in float64
    weights += (np.abs(exact) + weights) * sum_exponents(p.terms, errors / extents)[..., None]
    bounds = bound_sum(inflate_bound(weights) * bound_monomials(p.terms, extents)[..., None])
    if table is None:
        bounds += _bound_horner(program.get_instruction(IntegerHorner), exact, radii)
    else:
        bounds += _bound_table(program, table, exact)
    if (clip := program.find_instruction(Clip)) is not None:
        assert p.clip is not None
        limits = np.clip(p.clip / output_scale, -INT32_MAX, INT32_MAX)
        distances = np.abs(np.stack([clip.lower, clip.upper]) - limits)
        bounds += (distances + ROUNDING_ERROR * np.abs(limits)).max(
            axis=0
        )  # allowance: clip_counts
    # In one box, a count just outside it selects the same piece as the side that it stands for.
    lookup_errors = count_errors * scale * (program.convert_inputs or p.union is not None)
    return inflate_bound(bounds * output_scale), lookup_errors


def _bound_count_errors(program: Program) -> Floats:
    """Return the (inputs,) distance, in counts, from X to the point of the region it stands for."""
    p, region = program.source, program.get_instruction(CheckRegion)
    assert p.region is not None and program.fixed_point is not None
    lowers, uppers = (side / program.fixed_point.input_scale for side in get_box_bounds(p.region))
    excess = np.maximum(lowers - region.lowers, region.uppers - uppers)
    excess += 2 * ROUNDING_ERROR * np.maximum(np.abs(lowers), np.abs(uppers))
    errors: Floats = np.maximum(excess.max(axis=0), 0)  # allowance: nearest_count
    if program.convert_inputs:  # by rounding or by truncation
        errors = np.maximum(errors, 1.0)  # allowance: count_conversion
    return errors


def _bound_horner(step: IntegerHorner, exact: Floats, radii: Floats) -> Floats:
    """For an integer v, v >> s is (v - b ± b) / 2^s with b = (2^s - 1) / 2."""
    terms, (parents, inputs) = step.terms, step.terms.get_parents()
    levels = [terms.get_degree_slice(degree) for degree in range(1, terms.order + 1)]
    values = np.ldexp(step.coefficients.astype(np.float64), step.left_shifts)
    divisors = np.ldexp(1.0, step.right_shifts)

    ranges = np.abs(values).swapaxes(0, 1).copy()  # of h[t], and of every partial sum of it
    for rows in reversed(levels):
        factors, quotients = radii.T[inputs[rows], :, None], ranges[rows] / divisors[rows, None]
        products = factors * quotients + (1 if step.wide else factors)
        np.add.at(ranges, parents[rows], products * step.visited[rows, None])
    if not inflate_bound(ranges.max()) <= INT32_MAX:
        raise build_overflow_error()

    units = 1 / divisors  # the counts of y that one count of h[t] adds, per unit of d^α
    for rows in levels:
        units[rows] *= units[parents[rows]]
    halves = (divisors - 1) / 2 * step.visited
    monomials = bound_monomials(terms, radii)[..., None]
    truncation = halves * units * monomials
    if step.wide:  # the shift follows the product, so its error is in the parent's units
        halves[1:] = 0
        truncation[:, 1:] = (units[parents] * monomials[:, parents] * step.visited)[:, 1:]
    errors = (
        np.abs((values - halves) * units - exact) * monomials
    )  # allowance: integer_coefficients
    errors += truncation  # allowance: horner_shifts
    return bound_sum(inflate_bound(errors))


def _bound_table(program: Program, step: Interpolate, exact: Floats) -> Floats:
    """Two multilinear functions differ most at a corner of the cell. A level of interpolation
    rounds down by less than one count of the nodes, and stays between its two values."""
    grid, corners = program.get_instruction(FindCell), list_corners(len(step.inputs))
    nodes = step.nodes[index_corners(grid, step.inputs)]
    for k, bits in enumerate(step.fraction_bits.tolist()):
        differences = np.abs(nodes[:, corners[:, k] == 1] - nodes[:, corners[:, k] == 0])
        if (int(differences.max()) + k) << (0 if step.wide else bits) > INT32_MAX:
            raise build_overflow_error()
    if np.abs(nodes + step.biases).max() > INT32_MAX:
        raise build_overflow_error()
    offsets = np.zeros((len(corners), len(grid.counts)))
    offsets[:, step.inputs] = corners << step.fraction_bits
    divisors = np.ldexp(1.0, step.right_shifts)
    errors = (nodes + step.biases) / divisors - evaluate_monomials(
        program.source.terms, offsets
    ) @ exact
    truncation = (len(step.inputs) + divisors - 1) / divisors  # allowance: table_shifts
    bounds: Floats = np.maximum(errors, truncation - errors).max(axis=1)
    return inflate_bound(bounds)


def is_table_monotone(program: Program, input_index: int, output_index: int, sign: int) -> bool:
    """Test whether sign · y[output_index] never decreases as X[input_index] grows.

    It is enough that the nodes do not. floor((1 - t)·a + t·b) never decreases in a or b, nor in t
    if a <= b; it starts at a, and never passes b, where the next cell starts.
    """
    table, grid = program.get_instruction(Interpolate), program.get_instruction(FindCell)
    corners = list_corners(len(table.inputs))
    nodes = sign * table.nodes[index_corners(grid, table.inputs), output_index]
    is_upper = corners[:, table.inputs == input_index].any(axis=1)
    return not is_upper.any() or bool((nodes[:, is_upper] >= nodes[:, ~is_upper]).all())
