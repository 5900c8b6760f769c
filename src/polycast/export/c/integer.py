"""The body of a C function for a program in int32. It is right where int has 16 bits, because every
operand is converted to int32_t before any arithmetic."""

from functools import partial
from itertools import count

import numpy as np

from polycast.base.arrays import Indices
from polycast.export.c.statements import (
    declare_sums,
    format_horner,
    format_piece_index,
    write_clamp,
    write_clip,
    write_region_test,
    write_tree_walk,
)
from polycast.export.c.syntax import FunctionWriter, format_integer, format_product
from polycast.ir.instructions import (
    CheckRegion,
    Clip,
    ComputeIntegerOffsets,
    FindCell,
    FindPiece,
    Program,
)
from polycast.ir.polynomial_instructions import IntegerHorner, Interpolate, list_corners


def write_integer_function(code: FunctionWriter, program: Program) -> None:
    """Write the statements that fill y, and return the status."""
    p, region, z = program.source, program.get_instruction(CheckRegion), "x"
    coordinates = [f"x[{i}]" for i in range(p.n_inputs)]
    for step in program.instructions:
        code.load_tables(step)
        match step:
            case CheckRegion() if step.clamp:
                write_region_test(code, step)
                z = write_clamp(code, step, "int32_t")
                coordinates = [f"{z}[{i}]" for i in range(p.n_inputs)]
            case CheckRegion():
                _write_guard(code, step)
            case FindPiece():
                write_tree_walk(code, step, z)
            case FindCell():
                coordinates = _write_cell(code, step, program, coordinates)
            case ComputeIntegerOffsets():
                _write_offsets(code, step, program, coordinates)
            case IntegerHorner():
                _write_horner(code, step)
            case Interpolate():
                _write_interpolation(code, step, p.n_pieces)
            case Clip():
                write_clip(code, step, "y")
    if not region.clamp:
        code.switch_block("else")
        code.write(*(f"y[{j}] = 0;" for j in range(p.n_outputs)))
        code.close_block()
    code.write("return status;")


def _write_guard(code: FunctionWriter, step: CheckRegion) -> None:
    """Open the block for the inputs in the region: outside it, a step could overflow."""
    if len(step.lowers) > 1:
        write_region_test(code, step)
        code.open_block("if (status == 0)")
        return
    tests, by_span = [], dict[int, list[str]]()
    for i, (lower, upper) in enumerate(zip(*np.r_[step.lowers, step.uppers].tolist(), strict=True)):
        if (span := upper - lower) < 2**32 - 1:
            by_span.setdefault(span, []).append(_format_distance(f"x[{i}]", lower))
    for span, distances in by_span.items():
        if span & (span + 1) == 0 and len(distances) > 1:  # one test for all, as for ADC counts
            distances = [f"({' | '.join(distances)})"]
        tests += [f"({distance} <= {span}u)" for distance in distances]
    code.write("int status = 1;")
    code.open_block(f"if ({'\n        && '.join(tests or ['status != 0'])})")
    code.write("status = 0;")


def _format_distance(value: str, origin: int) -> str:
    """value - origin, modulo 2^32."""
    if origin == 0:
        return f"(uint32_t){value}"
    return f"((uint32_t){value} {'+' if origin < 0 else '-'} {abs(origin)}u)"


def _format_shift(value: str, bits: int | np.integer) -> str:
    return f"({value} >> {bits})" if bits else value


def _format_sum(value: str, constant: int) -> str:
    if constant == 0:
        return value
    if constant == 2**31:
        return f"({value} - INT32_MIN)"
    is_negated = -(2**31) < constant < 0
    return f"({value} - {-constant})" if is_negated else f"({value} + {format_integer(constant)})"


def _find_used_offsets(program: Program) -> Indices:
    if (horner := program.find_instruction(IntegerHorner)) is None:
        return program.get_instruction(Interpolate).inputs
    return horner.terms.get_parents()[1][1:][horner.visited[1:].any(axis=1)]


def _write_cell(
    code: FunctionWriter, step: FindCell, program: Program, coordinates: list[str]
) -> list[str]:
    """Declare `piece`, and return the expressions for the coordinates within its cell."""
    indices, used = [], _find_used_offsets(program)
    columns = (step.origin, step.shifts, step.counts, step.strides)
    for i, (origin, shift, cell_count, stride) in enumerate(np.transpose(columns).tolist()):
        distance = _format_distance(coordinates[i], origin)
        if cell_count > 1:
            indices.append(format_product(f"({distance} >> {shift}u)", stride))
            distance += f" & {2**shift - 1}u" * step.is_local
        if i in used:
            code.write(f"const uint32_t u{i} = {distance};")
    if indices:
        code.write(f"const uint32_t piece = {' + '.join(indices)};")
    return [f"(int32_t)u{i}" for i in range(len(coordinates))]


def _write_offsets(
    code: FunctionWriter, step: ComputeIntegerOffsets, program: Program, coordinates: list[str]
) -> None:
    used, piece_count = _find_used_offsets(program), program.source.n_pieces
    for k in np.flatnonzero(np.isin(step.inputs, used)).tolist():
        i, index = int(step.inputs[k]), format_piece_index(piece_count, len(step.inputs), k)
        if len(step.centers) > 1:
            offset = f"({coordinates[i]} - (int32_t){code.read_table('center', index)})"
        else:
            offset = _format_sum(coordinates[i], -int(step.centers[0, k]))
        if step.left_shifts is not None:
            offset = f"({offset} * ((int32_t)1 << {code.read_table('left_shift', index)}))"
        code.write(f"const int32_t d{i} = {_format_shift(offset, step.right_shifts[k])};")


def _format_scaled_product(left: str, right: str, bits: int | np.integer, wide: bool) -> str:
    """(left · right) >> bits."""
    if wide:
        return f"(int32_t){_format_shift(f'((int64_t){left} * (int64_t){right})', bits)}"
    return _format_shift(f"({left} * {right})", bits)


def _write_horner(code: FunctionWriter, step: IntegerHorner) -> None:
    piece_count, _, output_count = step.coefficients.shape
    code.write_pointer("c", "coefficient", format_piece_index(piece_count, int(step.stored.sum())))
    declare_sums(code, step, "int32_t")
    indices = count()

    def read_next(j: int, term: int) -> str:
        value = f"(int32_t){code.read_table('coefficient', next(indices), 'c')}"
        shift = int(step.left_shifts[term, j])  # shifting a negative number left is undefined
        return f"({value} * {2**shift})" if shift else value

    def multiply(j: int, term: int, input_index: int, value: str) -> str:
        if step.wide:
            return _format_scaled_product(
                f"d{input_index}", value, step.right_shifts[term, j], True
            )
        return f"d{input_index} * {_format_shift(value, step.right_shifts[term, j])}"

    def assign(j: int, value: str) -> str:
        return f"y[{j}] = {_format_shift(value, step.right_shifts[0, j])};"

    for j in range(output_count):
        formats = (partial(function, j) for function in (read_next, multiply, assign))
        code.write(*format_horner(step, j, *formats))


def _write_interpolation(code: FunctionWriter, step: Interpolate, piece_count: int) -> None:
    output_count = len(step.biases)
    code.write_pointer("c", "node", format_piece_index(piece_count, output_count))
    offsets = (list_corners(len(step.inputs)) @ step.strides * output_count).tolist()
    code.write(*(f"int32_t v{k};" for k in range(len(offsets))))
    for j in range(output_count):
        code.write(
            *(
                f"v{k} = (int32_t){code.read_table('node', offset + j, 'c')};"
                for k, offset in enumerate(offsets)
            )
        )
        for level, (i, bits) in enumerate(zip(step.inputs, step.fraction_bits, strict=True)):
            for a in range(0, len(offsets), 2 << level):
                difference = f"(v{a + (1 << level)} - v{a})"
                code.write(
                    f"v{a} += {_format_scaled_product(difference, f'd{i}', bits, step.wide)};"
                )
        value = _format_sum("v0", int(step.biases[j]))
        code.write(f"y[{j}] = {_format_shift(value, step.right_shifts[j])};")
