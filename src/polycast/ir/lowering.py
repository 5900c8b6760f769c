"""From a representation to its program, in floating point. `fixed_point` handles int32."""

from dataclasses import replace

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError, TooLargeError
from polycast.graph.cost import PRECISIONS, validate_precision
from polycast.ir.fixed_point import lower_to_integers
from polycast.ir.instructions import (
    BeginBlend,
    CheckRegion,
    Clip,
    ComputeOffsets,
    EndBlend,
    FindPiece,
    Instruction,
    Numbers,
    Program,
    Rotate,
    find_used_inputs,
    number_nodes,
    sum_exponents,
)
from polycast.ir.polynomial_instructions import Horner
from polycast.polynomial.box import Box, get_box_bounds
from polycast.polynomial.domain import widen_data_box
from polycast.polynomial.magnitudes import bound_radii, bound_terms
from polycast.polynomial.proof import FixedPointFormat
from polycast.polynomial.representation import Representation
from polycast.polynomial.terms import format_count

FLOAT_LIMITS: dict[str, np.finfo] = {"double": np.finfo(np.float64), "float": np.finfo(np.float32)}
MAX_UNROLLED_TERMS = 1500  # above this, a loop over tables is smaller and compiles far sooner
MIN_LOOPED_DENSITY = 0.9  # outputs share their statements if they use this fraction of the terms
MAX_UNSCALED_EXPONENT = 48  # monomials within 2^±48 leave a float's range to the coefficients
CORRECTION_THRESHOLD = 16  # in roundings of y: the effect of a rounded centre that is corrected


def select_precision(p: Representation, precision: str | None) -> str:
    """Return `precision`; by default the one that was proved, or else "double"."""
    if precision is None:
        return (p.proof and p.proof.precision) or "double"
    return validate_precision(precision)


def adopt_data_box(p: Representation) -> Representation:
    """Return `p` with a region, if it is a fit: the points near its data, as a call accepts."""
    if p.box is not None or p.data_box is None:
        return p
    return replace(p, box=Box(*widen_data_box(p.data_box)))


def check_export_size(count: int, limit: int) -> None:
    """Raise a TooLargeError if an export would hold more than `limit` numbers."""
    if count > limit:
        raise TooLargeError(
            f"This export would hold {format_count(count)} numbers, above the limit of {limit:,} "
            "for its format. Shrink the polynomial with `truncate` or `drop_small`, or use `save`."
        )


def lower_representation(
    p: Representation,
    precision: str,
    *,
    fixed_point: FixedPointFormat | None = None,
    clamp: bool = False,
    convert_inputs: bool = False,
    max_values: int | None = None,
) -> Program:
    """Return the program that computes `p` in `precision`.

    `fixed_point` overrides the format in the proof of `p`. With `clamp`, inputs are moved into the
    region. With `convert_inputs`, which a loop claim implies, the range check accepts every point
    of the region after its conversion to `precision`, and the bounds include that conversion.
    """
    is_needed = p.find_nonzero_terms()
    is_needed = is_needed if is_needed.all() else p.terms.add_ancestors(is_needed)
    if max_values is not None:
        check_export_size(p.n_pieces * int(is_needed.sum()) * p.n_outputs, max_values)
    p = adopt_data_box(p if is_needed.all() else p.compact())
    convert_inputs |= p.proof is not None and p.proof.loop is not None
    if clamp and (p.region is None or p.union is not None):
        raise InputError("clamp (--clamp) needs a result whose region is one box. Omit clamp.")
    if validate_precision(precision) == "int32":
        return lower_to_integers(p, fixed_point, clamp, convert_inputs)

    instructions: list[Instruction] = []
    if p.region is not None:
        lowers, uppers = (round_to_nearest(side, precision) for side in get_box_bounds(p.region))
        instructions.append(CheckRegion(lowers, uppers, clamp))
    used = find_used_inputs(p.terms)
    if p.rotation is not None:
        needed = np.union1d(used, [] if p.tree is None else p.tree.axes)
        matrix = p.rotation.matrix * np.isin(np.arange(p.n_inputs), needed)[:, None]
        origin = p.rotation.origin * matrix.any(axis=0)
        instructions.append(
            Rotate(round_to_nearest(origin, precision), round_to_nearest(matrix, precision))
        )
    if p.n_pieces > 1:
        instructions.append(_lower_tree(p, precision))
    offsets, exponents = _lower_offsets(p, used, precision)
    instructions += [offsets, _lower_terms(p, exponents, precision)]
    if p.blend and p.n_pieces > 1:
        instructions.append(EndBlend(p.n_outputs))
    if p.clip is not None:  # inward, so that y never leaves the exact limits
        lower = round_upward(p.clip[0], precision)
        instructions.append(Clip(lower, -round_upward(-p.clip[1], precision)))
    return Program(p, precision, tuple(instructions), convert_inputs)


def round_to_nearest(values: Floats, precision: str) -> Numbers:
    """Convert to `precision`, or raise an InputError on overflow."""
    with np.errstate(over="ignore", under="ignore"):
        nearest: Numbers = values.astype(PRECISIONS[precision])
    if (np.isfinite(values) & ~np.isfinite(nearest)).any():
        raise build_range_error(precision)
    return nearest


def round_upward(values: Floats, precision: str) -> Numbers:
    """For x of this precision, x >= values exactly when x >= round_upward(values)."""
    nearest = round_to_nearest(values, precision)
    return np.where(nearest < values, np.nextafter(nearest, np.inf), nearest)


def build_range_error(precision: str) -> InputError:
    return InputError(
        f"This polynomial has numbers outside the range of a C {precision}. Rescale the inputs "
        f"and outputs{', or export in double' if precision == 'float' else ''}."
    )


def _lower_tree(p: Representation, precision: str) -> FindPiece:
    assert p.tree is not None
    axes, thresholds, children = p.tree
    arrays = axes, round_upward(thresholds, precision), number_nodes(children)
    if not p.blend:
        return FindPiece(*arrays)
    assert p.overlap is not None
    gains = np.zeros(p.n_inputs)
    gains[axes] = 1 / p.overlap[axes]
    return BeginBlend(*arrays, round_to_nearest(gains, precision))


def _lower_offsets(
    p: Representation, used: Indices, precision: str
) -> tuple[ComputeOffsets, Indices]:
    """Also return the (pieces, inputs) exponents e for which d = (z - center) · 2^-e."""
    exponents = np.zeros(p.centers.shape, np.int64)
    exact = np.where(np.isin(np.arange(p.n_inputs), used), p.centers, 0.0)
    centers = round_to_nearest(exact, precision)
    corrections = round_to_nearest(exact - centers, precision)
    is_corrected = corrections.any()
    if p.region is not None and precision == "float":
        radii = bound_radii(p.centers, *p.get_piece_bounds())
        exponents[:, used] = np.frexp(radii[:, used])[1].clip(-120, 120)
        if np.abs(exponents).max() * p.order <= MAX_UNSCALED_EXPONENT:
            exponents[:] = 0
        with np.errstate(all="ignore"):
            sizes = bound_terms(p.terms, p.coefficients, radii)
            effects = sizes * sum_exponents(p.terms, np.abs(corrections) / radii)[..., None]
        negligible = CORRECTION_THRESHOLD * 2.0**-24 * sizes.sum(axis=1).max(axis=0)
        is_corrected = (effects.sum(axis=1) > negligible).any()
    inputs = np.flatnonzero(exact.any(axis=0) | exponents.any(axis=0))
    scales = round_to_nearest(np.ldexp(1.0, -exponents[:, inputs]), precision)
    offsets = ComputeOffsets(
        inputs,
        centers[:, inputs],
        corrections[:, inputs] if is_corrected else None,
        scales if exponents.any() else None,
    )
    return offsets, exponents


def _lower_terms(p: Representation, exponents: Indices, precision: str) -> Horner:
    exact = p.coefficients
    if exponents.any():
        with np.errstate(over="ignore", under="ignore"):
            exact = np.ldexp(exact, sum_exponents(p.terms, exponents)[..., None])
    coefficients = round_to_nearest(exact, precision)
    is_subnormal = np.abs(exact) < FLOAT_LIMITS[precision].smallest_normal
    if p.region is None and (is_subnormal & (exact != coefficients)).any():
        raise build_range_error(precision)  # without a region, no term is known to be negligible
    horner = Horner(p.terms, coefficients, "unrolled")
    tabulated = replace(horner, layout="tabulated")
    if p.terms.count_terms() > MAX_UNROLLED_TERMS:
        return tabulated
    statement_count = int(horner.visited.sum())
    if p.n_outputs > 1 and horner.stored.mean() >= MIN_LOOPED_DENSITY:
        horner, statement_count = Horner(p.terms, coefficients, "looped"), len(horner.stored)
    if statement_count > MAX_UNROLLED_TERMS:
        return tabulated
    if p.n_pieces == 1 or coefficients[:, horner.stored].all():
        return horner
    return min(horner, tabulated, key=Instruction.count_bytes)
