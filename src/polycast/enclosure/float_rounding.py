"""The rounding of a program in float or double.

With d the computed offsets and d* the exact ones, |d - d*| <= δ and |d|, |d*| <= R,

    |y - Σ a·d*^α| <= Σ R^α · (|a - ã| + |ã|·γ(n_α) + |a|·Σ_i α_i·δ_i / R_i) + underflow,

where ã is the stored coefficient and n_α counts the roundings between it and y. Fusing a product
with a sum only lowers that count.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import compute_gamma, inflate_bound
from polycast.ir.instructions import (
    BeginBlend,
    CheckRegion,
    Clip,
    ComputeOffsets,
    Program,
    Rotate,
    find_used_inputs,
    sum_exponents,
)
from polycast.ir.lowering import FLOAT_LIMITS, build_range_error
from polycast.ir.polynomial_instructions import Horner
from polycast.polynomial.box import get_box_bounds
from polycast.polynomial.magnitudes import bound_monomials, bound_radii, bound_sum
from polycast.polynomial.term_set import TermSet

DOUBLE_ROUNDING = 1 + 2.0**-10  # a processor may round to a wider format first


class Arithmetic(NamedTuple):
    """One operation errs by at most unit · |result| + tiny, if |result| <= largest."""

    precision: str
    unit: float
    tiny: float
    largest: float

    def require_range(self, magnitudes: Floats) -> None:
        if not (2 * magnitudes <= self.largest).all():
            raise build_range_error(self.precision)


def bound_float_rounding(program: Program) -> tuple[Floats, Floats]:
    """Return the (pieces, outputs) rounding and the (inputs,) error of the piece lookup."""
    p, limits = program.source, FLOAT_LIMITS[program.precision]
    unit = float(limits.eps) / 2 * DOUBLE_ROUNDING
    arithmetic = Arithmetic(program.precision, unit, float(limits.tiny), float(limits.max))
    z_errors = _bound_coordinate_errors(program, arithmetic)
    # In one box, a rounded side selects the same piece as the exact side.
    is_lookup_exact = not (program.convert_inputs or p.rotation or p.union or p.blend)
    lookup_errors = 0 * z_errors if is_lookup_exact else z_errors
    exponents, radii, offset_errors = _bound_offsets(program, arithmetic, z_errors)

    stored = program.get_instruction(Horner).coefficients.astype(np.float64)
    exact = np.ldexp(p.coefficients, sum_exponents(p.terms, exponents)[..., None])
    growth = compute_gamma(_count_roundings(p.terms, stored.any(axis=(0, 2))), unit)[:, None]
    monomials = bound_monomials(p.terms, radii)[..., None]
    weights = np.zeros_like(exact)
    weights += np.abs(exact - stored)  # allowance: stored_coefficients
    weights += np.abs(stored) * growth  # allowance: horner_steps
    weights += np.abs(exact) * sum_exponents(p.terms, offset_errors / radii)[..., None]
    bounds = bound_sum(inflate_bound(weights) * monomials)
    # A term's scaling, product and sum may each underflow, and later factors multiply the loss.
    amplification = (1 + growth.max()) * monomials.max(axis=1)
    bounds += 4 * len(growth) * amplification * arithmetic.tiny  # allowance: code_underflow
    largest_factors = bound_monomials(p.terms, np.maximum(radii, 1))[..., None]
    arithmetic.require_range(bound_sum(np.abs(stored) * largest_factors * (1 + growth)))

    if (blend := program.find_instruction(BeginBlend)) is not None:
        assert p.tree is not None and p.overlap is not None
        # A weight is non-zero only within overlap / 2 · (1 + 4·unit) of the stored threshold.
        shifts = np.zeros(p.n_inputs)
        np.maximum.at(shifts, blend.axes, np.abs(blend.thresholds - p.tree.thresholds))
        lookup_errors = inflate_bound(z_errors + shifts + p.overlap * (0.5 + 2 * unit))
        magnitudes = (bound_sum(np.abs(stored) * monomials) + bounds).max(axis=0)
        count = 2 * blend.depth + _count_blended_pieces(blend, p.overlap) + 1
        gamma = compute_gamma(count, unit) + count * arithmetic.tiny
        bounds += gamma * magnitudes + count * arithmetic.tiny  # allowance: blend_weights
    if (clip := program.find_instruction(Clip)) is not None:
        assert p.clip is not None
        shifts = np.nan_to_num(np.abs(np.stack([clip.lower, clip.upper]) - p.clip)).max(axis=0)
        bounds += shifts  # allowance: clip_limits
    return inflate_bound(bounds), lookup_errors


def _bound_coordinate_errors(program: Program, arithmetic: Arithmetic) -> Floats:
    """Return the (inputs,) distance from the computed z to that of the point it stands for."""
    p, region = program.source, program.get_instruction(CheckRegion)
    assert p.region is not None
    exact, stored = np.stack(get_box_bounds(p.region)), np.stack([region.lowers, region.uppers])
    errors: Floats = np.abs(stored - exact).max(axis=(0, 1))  # allowance: rounded_sides
    if program.convert_inputs:
        magnitudes = np.abs(exact).max(axis=(0, 1))
        errors = arithmetic.unit * magnitudes + arithmetic.tiny  # allowance: float_conversion
    if (rotate := program.find_instruction(Rotate)) is None:
        return errors
    assert p.rotation is not None
    matrix, origin = rotate.matrix.astype(np.float64), rotate.origin.astype(np.float64)
    radii = np.abs(exact - p.rotation.origin).max(axis=(0, 1))
    errors = errors + np.abs(origin - p.rotation.origin) * matrix.any(axis=0)
    magnitudes = np.abs(matrix) @ (radii + errors)
    arithmetic.require_range(np.r_[radii + errors, magnitudes])
    counts = np.count_nonzero(matrix, axis=1) + 1
    rounding = compute_gamma(counts, arithmetic.unit) * magnitudes + 2 * counts * arithmetic.tiny
    errors = np.abs(matrix) @ errors + np.abs(matrix - p.rotation.matrix) @ radii
    errors += rounding  # allowance: rotation_steps
    inflated: Floats = inflate_bound(errors)
    return inflated


def _bound_offsets(
    program: Program, arithmetic: Arithmetic, z_errors: Floats
) -> tuple[Indices, Floats, Floats]:
    """Return (e, R, δ), each (pieces, inputs), where d* = (z - center) · 2^-e."""
    p, offsets = program.source, program.get_instruction(ComputeOffsets)
    centers, corrections, scales = np.zeros((3, *p.centers.shape))
    centers[:, offsets.inputs], scales[:] = offsets.centers, 1
    if offsets.corrections is not None:
        corrections[:, offsets.inputs] = offsets.corrections
    if offsets.scales is not None:
        scales[:, offsets.inputs] = offsets.scales
    radii = bound_radii(p.centers, *p.get_piece_bounds())
    errors = np.zeros_like(radii) + z_errors
    errors += np.abs(p.centers - centers - corrections)  # allowance: rounded_centers
    differences = radii + errors + np.abs(corrections)
    arithmetic.require_range(differences[:, find_used_inputs(p.terms)])
    counts = 1 * (centers != 0) + 2 * (corrections != 0)
    errors += counts * arithmetic.unit * differences  # allowance: offset_subtraction
    errors = inflate_bound((errors + arithmetic.tiny * counts) * scales + arithmetic.tiny)
    return 1 - np.frexp(scales)[1].astype(np.int64), inflate_bound(radii * scales + errors), errors


def _count_roundings(terms: TermSet, is_nonzero: NDArray[np.bool_]) -> Indices:
    """Return n_α. A coefficient is added to the sum over its term's children. That value is then
    multiplied, and added to its siblings and to its parent's coefficient, and so on to the root."""
    parents = terms.get_parents()[0]
    child_counts = np.bincount(parents[1:], minlength=len(parents))
    counts = np.zeros(len(parents), np.int64)
    for degree in range(1, terms.order + 1):
        rows = terms.get_degree_slice(degree)
        counts[rows] = (counts + child_counts + is_nonzero)[parents[rows]]
    return counts + (child_counts > 0)


def _count_blended_pieces(blend: BeginBlend, overlap: Floats) -> int:
    """Return a bound on the number of pieces with a non-zero weight at one point: the thresholds
    within `overlap` of it form a grid, and each of those pieces holds a cell of that grid."""
    counts = []
    for axis in np.unique(blend.axes).tolist():
        thresholds = np.unique(blend.thresholds[blend.axes == axis]).astype(np.float64)
        ends = np.searchsorted(thresholds, thresholds + 2 * overlap[axis], side="right")
        counts.append(1 + int((ends - np.arange(len(ends))).max()))
    return min(math.prod(counts), len(blend.axes) + 1)
