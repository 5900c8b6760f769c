"""The programs that the emitters read. Each is refused if it would void the result's loop proof."""

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.enclosure.code_rounding import bound_program_error, bound_program_rounding
from polycast.enclosure.integer_rounding import is_table_monotone
from polycast.ir.instructions import Program
from polycast.ir.lowering import adopt_data_box, lower_representation, select_precision
from polycast.ir.scales import choose_format, validate_scale
from polycast.ir.vector_code import VectorCode
from polycast.polynomial.magnitudes import bound_evaluation_error, bound_radii
from polycast.polynomial.proof import FixedPointFormat
from polycast.polynomial.representation import Representation

MAX_VALUES = 20_000_000  # coefficients in one export
MAX_SOURCE_VALUES = 5_000_000  # the same, for source code and for CasADi
SOLVER_SLACK = 1e-7  # IPOPT moves bounds outward by 1e-8 · max(1, |bound|)


def build_c_program(
    p: Representation,
    precision: str | None,
    input_scale: ArrayLike | None = None,
    output_scale: ArrayLike | None = None,
    clamp: bool = False,
) -> Program:
    """Return the program of the C export. By default the precision and scales are those proved."""
    precision = select_precision(p, precision)
    fixed_point = None
    if input_scale is not None or output_scale is not None:
        if precision != "int32":
            raise InputError(
                f'input_scale and output_scale need precision="int32", not {precision!r}.'
            )
        fixed_point = _rescale_format(adopt_data_box(p), input_scale, output_scale)
    program = lower_representation(
        p, precision, fixed_point=fixed_point, clamp=clamp, max_values=MAX_SOURCE_VALUES
    )
    if p.proof is not None and p.proof.loop is not None:
        bound = bound_program_rounding if p.error_bounds is None else bound_program_error
        _check_control_error(p, bound(program), f"C code in {precision}")
    if precision == "int32" and p.proof is not None and p.proof.monotone:
        assert program.fixed_point is not None
        is_table = program.fixed_point.interpolate
        if not (is_table and all(is_table_monotone(program, *claim) for claim in p.proof.monotone)):
            raise InputError(
                "This int32 code would not be proved monotone. Call approximate with monotone=, "
                'precision="int32" and these scales.'
            )
    return program


def build_vector_code(
    p: Representation, can_index: bool, max_values: int = MAX_VALUES, slack: float | None = 0.0
) -> VectorCode:
    """Return the operations of an export that computes in float64."""
    program = lower_representation(p, "double", max_values=max_values)
    check_float64_export(program.source)
    return VectorCode(program, can_index, slack)


def check_float64_export(p: Representation) -> None:
    """Refuse float64 code that sums the terms in an order of its own, if the loop proof does not
    allow for it. A proved error bound covers any such order."""
    if p.proof is not None and p.proof.loop is not None and p.error_bounds is None:
        radii = bound_radii(p.centers, *p.get_piece_bounds())
        error = bound_evaluation_error(p.terms, p.coefficients, radii).max(axis=0)
        _check_control_error(p, error, "This format")


def _check_control_error(p: Representation, errors: Floats, subject: str) -> None:
    assert p.proof is not None and p.proof.loop is not None
    allowed = p.proof.loop.control_error
    if (errors > allowed).any():
        j = int(np.argmax(errors - allowed))
        raise InputError(
            f"{subject} can be off by {errors[j]:.3g} in {p.output_names[j]!r}, but the loop was "
            f"proved for an error of {allowed[j]:.3g}, so the export would void the proof. Export "
            f"C in the precision that was proved ({p.proof.precision}), or run replace_controller "
            "with the precision that you need."
        )


def _rescale_format(
    p: Representation, input_scale: ArrayLike | None, output_scale: ArrayLike | None
) -> FixedPointFormat:
    inputs = validate_scale(input_scale, p.input_names, "input_scale")
    outputs = validate_scale(output_scale, p.output_names, "output_scale")
    if p.proof is not None and (proved := p.proof.fixed_point) is not None:
        inputs = proved.input_scale if inputs is None else inputs
        outputs = proved.output_scale if outputs is None else outputs
        if (inputs == proved.input_scale).all() and (outputs == proved.output_scale).all():
            return proved
    return choose_format(p, p.error_bound, inputs, outputs)
