"""Bounds on the error of exported code, as `float_rounding` and `integer_rounding` prove them."""

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.base.rounding import inflate_bound, require_default_arithmetic
from polycast.enclosure.float_rounding import bound_float_rounding
from polycast.enclosure.integer_rounding import bound_integer_rounding
from polycast.ir.instructions import Program
from polycast.ir.lowering import lower_representation
from polycast.polynomial.representation import Representation


def bound_code_rounding(p: Representation, precision: str, convert_inputs: bool = False) -> Floats:
    """Return, per output, a bound on |C code - the exact polynomial of the piece it selects|.

    With `convert_inputs`, the polynomial is taken at any real point of the region, and the code at
    that point's conversion to `precision`.
    """
    program = lower_representation(p, precision, convert_inputs=convert_inputs)
    return bound_program_rounding(program)


def bound_code_error(
    p: Representation, precision: str, convert_inputs: bool = False
) -> Floats | None:
    """Return, per output, a bound on |C code - model|; None if `p` has no proved bound."""
    if p.error_bounds is None:
        return None
    program = lower_representation(p, precision, convert_inputs=convert_inputs)
    return bound_program_error(program)


def bound_program_rounding(program: Program) -> Floats:
    """As `bound_code_rounding`, for a program."""
    bound: Floats = _analyze_program(program)[0].max(axis=0)
    return bound


def bound_program_error(program: Program) -> Floats:
    """As `bound_code_error`, for a program whose source has a proved bound."""
    p = program.source
    assert p.error_bounds is not None
    rounding, lookup_errors = _analyze_program(program)
    overlap = np.zeros(p.n_inputs) if p.overlap is None else p.overlap
    for axis in [] if p.tree is None else np.unique(p.tree.axes).tolist():
        if lookup_errors[axis] > overlap[axis]:
            raise InputError(
                f"In {program.precision}, the code can miss a split of axis {axis} by "
                f"{lookup_errors[axis]:.1e}, but the pieces are proved only {overlap[axis]:.1e} "
                f'past it. Approximate with precision="{program.precision}" (--precision).'
            )
    pieces = slice(None) if program.source_pieces is None else program.source_pieces
    bound: Floats = inflate_bound(p.error_bounds[pieces] + rounding).max(axis=0)
    return bound


def _analyze_program(program: Program) -> tuple[Floats, Floats]:
    """Return the (pieces, outputs) rounding, and how far past a split of each axis the exact point
    can lie when the code selects a piece."""
    require_default_arithmetic()
    analyze = bound_integer_rounding if program.precision == "int32" else bound_float_rounding
    with np.errstate(all="ignore"):
        return analyze(program)
