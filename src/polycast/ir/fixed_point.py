"""From a representation to its program in int32, with a power-of-two scale for each term.

The choices made here need no proof: `enclosure.integer_rounding` bounds the error and the range of
whatever program results.
"""

from dataclasses import replace

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError
from polycast.ir.instructions import (
    CheckRegion,
    Clip,
    ComputeIntegerOffsets,
    FindCell,
    Instruction,
    Program,
    find_used_inputs,
)
from polycast.ir.integer_region import (
    INT32_MAX,
    bound_piece_counts,
    convert_region,
    convert_tree,
    detect_grid,
    find_pieces,
)
from polycast.ir.polynomial_instructions import (
    IntegerHorner,
    Interpolate,
    Mask,
    index_corners,
    list_corners,
)
from polycast.ir.scales import choose_format
from polycast.polynomial.calculus import shift_center
from polycast.polynomial.proof import FixedPointFormat
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import TermSet

# By product width: the bits of an offset, and the relative size of a term that may be omitted.
OFFSET_BITS = {32: 15, 64: 30}
NEGLIGIBLE_TERM = {32: 2.0**-14, 64: 2.0**-27}
SUM_LIMIT = 0.98 * 2**31  # the rest is for rounded coefficients, and the halves that round shifts
MAX_NARROW_SHIFT = 24  # half of 2^24 fits in that rest
MIN_WIDTH_RATIO = 4  # pieces whose widths differ by this much scale their offsets separately


def lower_to_integers(
    p: Representation, fixed_point: FixedPointFormat | None, clamp: bool, convert_inputs: bool
) -> Program:
    """See `lower_representation`."""
    fixed_point = (
        fixed_point or (p.proof and p.proof.fixed_point) or choose_format(p, p.error_bound)
    )
    p, scale = p.add_divisors(), fixed_point.input_scale
    assert p.region is not None and p.rotation is None and not p.blend
    lowers, uppers = convert_region(p.region, scale, convert_inputs)
    region = CheckRegion(lowers.astype(np.int32), uppers.astype(np.int32), clamp)
    instructions: list[Instruction] = [region]
    grid, pieces = None, np.arange(p.n_pieces)
    # Linear pieces lose little accuracy about one shared centre, which saves finding their own.
    shares_center = p.order == 1 and fixed_point.product_bits == 32 and not fixed_point.interpolate
    if p.n_pieces > 1 or fixed_point.interpolate:
        tree = convert_tree(p, scale)
        if grid := detect_grid(tree, region, fixed_point.interpolate):
            grid = replace(grid, is_local=not shares_center)
        instructions.append(grid or tree)
    lower, upper = bound_piece_counts(p, region, scale, grid)
    if grid is not None:
        pieces = find_pieces(tree, lower)
    if shares_center and p.n_pieces > 1:
        hull = lower.min(axis=0, keepdims=True), upper.max(axis=0, keepdims=True)
        offsets = _lower_offsets(p, fixed_point, grid, 0 * p.centers[:1], *hull)
    else:
        offsets = _lower_offsets(p, fixed_point, grid, p.centers, lower, upper)
    origins, steps, radii = describe_offsets(offsets, grid, lower, upper)
    exact = rescale_coefficients(
        p.terms,
        p.coefficients[pieces],
        origins * scale - p.centers[pieces],
        steps * scale,
        fixed_point.output_scale,
    )
    if not fixed_point.interpolate:
        is_present = p.coefficients.any(axis=0)
        polynomial: Instruction = _lower_terms(p.terms, exact, is_present, radii, fixed_point)
    elif grid is None or p.terms.build_exponents(p.n_inputs).max() > 1:
        raise InputError("interpolate=True needs multilinear pieces on a grid of powers of two.")
    else:
        polynomial = _lower_table(p.terms, exact, grid, offsets, fixed_point)
    instructions += [offsets, polynomial]
    if p.clip is not None:  # inward, so that y never leaves the exact limits
        limits = np.clip(p.clip / fixed_point.output_scale, -INT32_MAX, INT32_MAX)
        first, last = np.ceil(limits[0]).astype(np.int32), np.floor(limits[1]).astype(np.int32)
        instructions.append(Clip(np.minimum(first, last), last))
    return Program(p, "int32", tuple(instructions), convert_inputs, fixed_point, pieces)


def describe_offsets(
    offsets: ComputeIntegerOffsets, grid: FindCell | None, lower: Indices, upper: Indices
) -> tuple[Indices, Floats, Floats]:
    """Return (origins, steps, radii), each (pieces, inputs), for pieces that span the counts from
    `lower` to `upper`: d = floor((X - origin) / step), and |d| <= radius."""
    origins, exponents = lower.copy(), np.zeros_like(lower)
    origins[:, offsets.inputs] = offsets.centers
    if grid is not None:
        origins[:, offsets.inputs] += (lower if grid.is_local else grid.origin)[..., offsets.inputs]
    left_shifts = 0 if offsets.left_shifts is None else offsets.left_shifts
    exponents[:, offsets.inputs] = offsets.right_shifts - left_shifts
    steps = np.ldexp(1.0, exponents)
    return origins, steps, np.ceil(np.maximum(upper - origins, origins - lower) / steps)


def rescale_coefficients(
    terms: TermSet, coefficients: Floats, shifts: Floats, steps: Floats, output_scale: Floats
) -> Floats:
    """Return the coefficients of y / output_scale in d, where offset = shifts + steps · d."""
    with np.errstate(all="ignore"):
        factors = evaluate_monomials(terms, steps)
        rescaled = shift_center(terms, coefficients, shifts) * factors[..., None] / output_scale
    if not (np.isfinite(rescaled).all() and (factors > 1e-200).all()):
        raise build_overflow_error()
    return rescaled


def evaluate_monomials(terms: TermSet, offsets: Floats) -> Floats:
    """(n, inputs) -> (n, terms)."""
    (parents, inputs), values = terms.get_parents(), np.ones((len(offsets), terms.count_terms()))
    for degree in range(1, terms.order + 1):
        rows = terms.get_degree_slice(degree)
        values[:, rows] = values[:, parents[rows]] * offsets[:, inputs[rows]]
    return values


def build_overflow_error() -> InputError:
    return InputError(
        "The terms of this polynomial overflow int32 at this output_scale. Give a larger "
        "output_scale (--output-scale), or omit it."
    )


def _lower_offsets(
    p: Representation,
    fixed_point: FixedPointFormat,
    grid: FindCell | None,
    preferred_centers: Floats,
    lower: Indices,
    upper: Indices,
) -> ComputeIntegerOffsets:
    inputs = find_used_inputs(p.terms)
    if grid is not None:
        if fixed_point.interpolate:
            inputs = np.flatnonzero(upper[-1] > lower[0])
        lower, upper = 0 * lower[:1], upper[:1] - lower[:1]
        centers = lower if fixed_point.interpolate or p.order < 2 else (upper + 1) // 2
    else:  # the given centre keeps a sparse polynomial sparse
        centers = np.rint(preferred_centers / fixed_point.input_scale).clip(-INT32_MAX, INT32_MAX)
        is_near = (lower <= centers) & (centers <= upper)
        centers = np.where(is_near, centers.astype(np.int64), (lower + upper + 1) // 2)
    radii = np.maximum(upper - centers, centers - lower)[:, inputs]
    bits = np.frexp(np.maximum(radii - 3, 1))[1].astype(np.int64)  # 3: the margin of the bounds
    left_shifts = np.minimum(bits.max(axis=0), 30) - np.minimum(bits, 30)
    is_uneven = p.order > 1 and 2 ** left_shifts.max(initial=0) >= MIN_WIDTH_RATIO
    right_shifts = np.maximum(bits.max(axis=0) - OFFSET_BITS[fixed_point.product_bits], 0)
    return ComputeIntegerOffsets(
        inputs, centers[:, inputs], left_shifts if is_uneven else None, right_shifts
    )


def _count_fraction_bits(magnitudes: Floats, limit: float) -> Indices:
    """Return the largest f for which magnitudes · 2^f <= limit."""
    return np.floor(np.log2(limit / np.maximum(magnitudes, 1e-280))).astype(np.int64)


def _lower_terms(
    terms: TermSet, exact: Floats, is_present: Mask, radii: Floats, fixed_point: FixedPointFormat
) -> IntegerHorner:
    """Give h[t] the most fraction bits that its range allows, and no more than its children."""
    sizes = np.abs(exact) * evaluate_monomials(terms, radii)[..., None]
    negligible = NEGLIGIBLE_TERM[fixed_point.product_bits] * sizes.sum(axis=1).max(axis=0)
    stored = is_present | (sizes.max(axis=0) > negligible)  # moving the centre can add terms
    stored[0] = True
    exact, visited = exact * stored, terms.add_ancestors(stored)
    (parents, inputs), wide = terms.get_parents(), fixed_point.product_bits == 64
    levels = [terms.get_degree_slice(degree) for degree in range(1, terms.order + 1)]
    is_inner = np.zeros_like(stored)
    np.logical_or.at(is_inner, parents[1:], visited[1:])

    ranges = np.abs(exact).swapaxes(0, 1).copy()
    for rows in reversed(levels):
        factors = np.maximum(radii, 1).T[inputs[rows], :, None]
        np.add.at(ranges, parents[rows], ranges[rows] * factors)
    bits = _count_fraction_bits(ranges.max(axis=1), SUM_LIMIT)
    coefficient_limit = 0.99 * 2.0 ** (fixed_point.coefficient_bits - 1)
    leaf_bits = _count_fraction_bits(np.abs(exact).max(axis=0), coefficient_limit)
    bits = np.where(is_inner, bits, np.minimum(bits, leaf_bits))
    for rows in reversed(levels):
        np.minimum.at(bits, parents[rows], bits[rows].copy())
    bits[0] = np.clip(bits[0], 0, MAX_NARROW_SHIFT) * is_inner[0]
    right_shifts = bits.copy()
    for rows in levels:  # a leaf is stored at its parent's scale, which saves a shift
        max_shifts = 62 if wide else MAX_NARROW_SHIFT * is_inner[rows]
        right_shifts[rows] = np.clip(bits[rows] - bits[parents[rows]], 0, max_shifts)
        bits[rows] = bits[parents[rows]] + right_shifts[rows]

    # Adding half of the divisor makes the shift of h[t] round to nearest.
    halves = (np.ldexp(1.0, right_shifts) - 1) / 2 * stored
    halves[1:] *= not wide
    targets = np.ldexp(exact, bits) + halves
    if not np.abs(targets).max() <= INT32_MAX:
        raise build_overflow_error()
    limit = 2.0 ** (fixed_point.coefficient_bits - 1) - 1
    left_shifts = np.maximum(-_count_fraction_bits(np.abs(targets).max(axis=0), limit), 0)
    coefficients = np.rint(np.ldexp(targets, -left_shifts)).astype(np.int64)
    return IntegerHorner(terms, coefficients, "unrolled", left_shifts, right_shifts, wide)


def _lower_table(
    terms: TermSet,
    exact: Floats,
    grid: FindCell,
    offsets: ComputeIntegerOffsets,
    fixed_point: FixedPointFormat,
) -> Interpolate:
    """Take each node's value from one of its cells. They agree if the pieces are continuous."""
    inputs, output_count = offsets.inputs, exact.shape[2]
    fraction_bits, strides = grid.shifts[inputs] - offsets.right_shifts, grid.strides[inputs]
    corners = list_corners(len(inputs))
    corner_offsets = np.zeros((len(corners), len(grid.counts)))
    corner_offsets[:, inputs] = corners << fraction_bits
    indices = index_corners(grid, inputs)
    values = np.zeros((indices.max() + 1, output_count))
    values[indices] = evaluate_monomials(terms, corner_offsets) @ exact

    wide = fixed_point.product_bits == 64
    node_limit = 2.0 ** min(fixed_point.coefficient_bits, 30) - 2 - len(inputs)
    bits = np.minimum(
        _count_fraction_bits(np.ptp(values, axis=0), node_limit),
        _count_fraction_bits(np.abs(values).max(axis=0), SUM_LIMIT / 2),
    )
    for k in range(0 if wide else len(inputs)):  # (b - a) · d must fit
        pairs = indices[:, corners[:, k] == 0]
        differences = np.abs(values[pairs + strides[k]] - values[pairs]).max(axis=(0, 1))
        limit = SUM_LIMIT / 2.0 ** fraction_bits[k] - 2 - len(inputs)
        bits = np.minimum(bits, _count_fraction_bits(differences, limit))
    bits = np.where(bits < 2, 0, np.minimum(bits, MAX_NARROW_SHIFT))  # one bit is not worth a shift
    # Each level of interpolation, and the last shift, rounds down: add half of that.
    targets = np.ldexp(values, bits) + (len(inputs) + 2.0**bits - 1) / 2
    if not np.abs(targets).max() <= INT32_MAX:
        raise build_overflow_error()
    nodes = np.rint(targets).astype(np.int64)
    smallest, largest = nodes.min(axis=0), nodes.max(axis=0)
    # Unsigned 16-bit nodes load in one Thumb instruction.
    is_biased = ((smallest < 0) | (largest >= 2**16)) & (largest - smallest < 2**16)
    biases = smallest * is_biased
    return Interpolate(nodes - biases, inputs, strides, fraction_bits, biases, bits, wide)
