"""A C function that runs test vectors on the target, to check its compiler and arithmetic."""

import numpy as np

from polycast.base.arrays import Floats
from polycast.enclosure.code_rounding import bound_program_rounding
from polycast.export.c.syntax import C_TYPES, FunctionWriter, format_product
from polycast.graph.cost import PRECISIONS
from polycast.ir.instructions import CheckRegion, Program, Table
from polycast.ir.integer_evaluation import run_integer_program
from polycast.ir.integer_region import INT32_MAX, INT32_MIN
from polycast.ir.lowering import lower_representation
from polycast.ir.vector_code import NUMPY_OPERATORS, VectorCode
from polycast.polynomial.magnitudes import bound_evaluation_error, bound_radii

VECTOR_COUNT = 12


def write_self_test(code: FunctionWriter, program: Program, name: str) -> None:
    """Integer results must match exactly, and floating-point ones within the proved rounding."""
    p, c_type, is_integer = program.source, C_TYPES[program.precision], program.precision == "int32"
    code.tables = _build_integer_vectors(program) if is_integer else _build_float_vectors(program)
    code.write("int failures = 0;")
    with code.write_loop("k", VECTOR_COUNT):
        code.write(f"{c_type} x[{p.n_inputs}];", f"{c_type} y[{p.n_outputs}];")
        with code.write_loop("i", p.n_inputs):
            code.write(
                f"x[i] = {code.read_table('input', f'{format_product("k", p.n_inputs)} + i')};"
            )
        status = f"(int){code.read_table('expected_status', 'k')}" if is_integer else "0"
        code.write("int failed = 0;")
        with code.write_block(f"if ({name}_eval(x, y) != {status})"):
            code.write("failed = 1;")
        expected = code.read_table("expected", f"{format_product('k', p.n_outputs)} + j")
        with code.write_loop("j", p.n_outputs):
            if is_integer:
                test = f"y[j] != {expected}"
            else:
                code.write(
                    f"const {c_type} error = y[j] - {expected};",
                    f"const {c_type} limit = {code.read_table('tolerance', 'j')};",
                )
                test = "!((error <= limit) && (error >= -limit))"
            with code.write_block(f"if ({test})"):
                code.write("failed = 1;")
        code.write("failures += failed;")
    code.write("return failures;")


def _sample_region(region: CheckRegion) -> Floats:
    """Return seeded points of the region, the first two of them corners."""
    boxes = np.linspace(0, len(region.lowers) - 1, VECTOR_COUNT).astype(np.int64)
    lower, upper = (side[boxes].astype(np.float64) for side in (region.lowers, region.uppers))
    fractions = np.random.default_rng(0).random(lower.shape)
    fractions[:2] = [[0], [1]]
    return np.clip((1 - fractions) * lower + fractions * upper, lower, upper)


def _build_integer_vectors(program: Program) -> dict[str, Table]:
    points = np.rint(_sample_region(program.get_instruction(CheckRegion))).astype(np.int64)
    points[-2:] = [[INT32_MIN], [INT32_MAX]]
    y, statuses = run_integer_program(program, points)
    return {
        "input": points.astype(np.int32).ravel(),
        "expected": y.ravel(),
        "expected_status": statuses.astype(np.uint8),
    }


def _build_float_vectors(program: Program) -> dict[str, Table]:
    p, dtype = program.source, PRECISIONS[program.precision]
    points = _sample_region(program.get_instruction(CheckRegion)).astype(dtype)
    reference = VectorCode(lower_representation(p, "double"), can_index=True)
    with np.errstate(all="ignore"):
        y = reference.run(NUMPY_OPERATORS, points.astype(np.float64), reference.constants)[0]
    # Three roundings: of the code, of the reference, and of the stored reference.
    radii = bound_radii(p.centers, *p.get_piece_bounds())
    tolerance = 3 * bound_program_rounding(program)
    tolerance += bound_evaluation_error(p.terms, p.coefficients, radii).max(axis=0)
    if p.error_bound is not None and (p.rotation is not None or p.blend):
        tolerance += 2 * p.error_bound  # the two may select or weigh the pieces differently
    return {
        "input": points.ravel(),
        "expected": y.astype(dtype).ravel(),
        "tolerance": tolerance.astype(dtype),
    }
