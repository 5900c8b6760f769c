"""The body of a C function for a program in float or double."""

from functools import partial
from itertools import count

import numpy as np

from polycast.export.c.statements import (
    declare_sums,
    format_horner,
    format_piece_index,
    write_clamp,
    write_clip,
    write_region_test,
    write_tree_walk,
)
from polycast.export.c.syntax import FunctionWriter, format_index
from polycast.ir.instructions import (
    BeginBlend,
    CheckRegion,
    Clip,
    ComputeOffsets,
    EndBlend,
    FindPiece,
    Program,
    Rotate,
    find_used_inputs,
)
from polycast.ir.polynomial_instructions import Horner


def write_float_function(code: FunctionWriter, program: Program, result: str) -> None:
    """Write the statements that fill the array named `result`, and return the status."""
    p, real, z, y, status = program.source, program.precision, "x", result, "0"
    for step in program.instructions:
        code.load_tables(step)
        match step:
            case CheckRegion():
                write_region_test(code, step)
                z, status = write_clamp(code, step, real) if step.clamp else z, "status"
            case Rotate():
                z = _write_rotation(code, step, real, z)
            case BeginBlend():
                _begin_blend(code, step, real, z, p.n_outputs)
                y = "value"
            case FindPiece():
                write_tree_walk(code, step, z)
            case ComputeOffsets():
                _write_offsets(code, step, program, z)
            case Horner():
                _HORNER_WRITERS[step.layout](code, step, real, y)
            case EndBlend():
                with code.write_loop("j", p.n_outputs):
                    code.write("total[j] += weight * value[j];")
                code.close_block()
                with code.write_loop("j", p.n_outputs):
                    code.write(f"{result}[j] = total[j];")
            case Clip():
                write_clip(code, step, result)
    code.write(f"return {status};")


def _format_constant(value: float, real: str) -> str:
    return f"{value:.1f}{'f' * (real == 'float')}"


def _write_rotation(code: FunctionWriter, step: Rotate, real: str, x: str) -> str:
    origin_indices, matrix_indices = count(), count()
    for i in np.flatnonzero(step.matrix.any(axis=0)).tolist():
        origin = f" - {code.read_table('origin', next(origin_indices))}" if step.origin[i] else ""
        code.write(f"const {real} u{i} = {x}[{i}]{origin};")
    code.write(f"{real} z[{len(step.matrix)}];")
    for row, entries in enumerate(step.matrix):
        products = [
            f"{code.read_table('rotation', next(matrix_indices))} * u{i}"
            for i in np.flatnonzero(entries).tolist()
        ] or [_format_constant(0, real)]
        code.write(*(f"z[{row}] {'+' * (k > 0)}= {term};" for k, term in enumerate(products)))
    return "z"


def _begin_blend(code: FunctionWriter, step: BeginBlend, real: str, z: str, width: int) -> None:
    """Open a loop over the pieces of non-zero weight, with a stack of the pending subtrees."""
    zero, half, one = (_format_constant(value, real) for value in (0, 0.5, 1))
    code.write(
        f"size_t nodes[{step.depth + 1}];",
        f"{real} weights[{step.depth + 1}];",
        f"{real} value[{width}];",
        f"{real} total[{width}] = {{{', '.join([zero] * width)}}};",
        "size_t pending = 1u;",
        "nodes[0] = 0u;",
        f"weights[0] = {one};",
    )
    code.open_block("while (pending > 0u)")
    code.write("--pending;", "size_t node = nodes[pending];", f"{real} weight = weights[pending];")
    with code.write_block(f"while (node < {len(step.axes)}u)"):
        offset = f"({z}[i] - {code.read_table('threshold', 'node')})"
        code.write(
            f"const size_t i = {code.read_table('axis', 'node')};",
            f"const {real} fraction = ({offset} * {code.read_table('gain', 'i')}) + {half};",
            f"const size_t right = {code.read_table('child', '(node * 2u) + 1u')};",
            f"node = (fraction >= {one}) ? right : {code.read_table('child', 'node * 2u')};",
        )
        with code.write_block(f"if ((fraction > {zero}) && (fraction < {one}))"):
            code.write(
                "nodes[pending] = right;",
                "weights[pending] = weight * fraction;",
                "++pending;",
                f"weight *= {one} - fraction;",
            )
    code.write(f"const size_t piece = node - {len(step.axes)}u;")


def _write_offsets(code: FunctionWriter, step: ComputeOffsets, program: Program, z: str) -> None:
    p, columns = program.source, {i: k for k, i in enumerate(step.inputs.tolist())}
    horner = program.get_instruction(Horner)
    is_tabulated = horner.layout == "tabulated"
    if not (horner.visited[1:].any() or is_tabulated):
        code.write(f"(void){z};")
        return
    used = set(find_used_inputs(p.terms).tolist())
    code.write(f"{program.precision} d[{p.n_inputs}];")
    for i in range(p.n_inputs) if is_tabulated else sorted(used):
        offset = f"{z}[{i}]"
        if i in columns:
            index = format_piece_index(p.n_pieces, len(columns), columns[i])
            offset = f"{offset} - {code.read_table('center', index)}"
            if step.corrections is not None:
                offset = f"({offset}) - {code.read_table('correction', index)}"
            if step.scales is not None:
                offset = f"({offset}) * {code.read_table('scale', index)}"
        code.write(f"d[{i}] = {offset};")


def _multiply_by_offset(_term: int, input_index: int, value: str) -> str:
    return f"d[{input_index}] * {value}"


def _write_unrolled(code: FunctionWriter, step: Horner, real: str, y: str) -> None:
    piece_count, _, output_count = step.coefficients.shape
    code.write_pointer("c", "coefficient", format_piece_index(piece_count, int(step.stored.sum())))
    declare_sums(code, step, real)
    indices = count()

    def read_next(_term: int) -> str:
        return code.read_table("coefficient", next(indices), "c")

    for j in range(output_count):
        assign = partial("{}[{}] = {};".format, y, j)
        code.write(*format_horner(step, j, read_next, _multiply_by_offset, assign))


def _write_looped(code: FunctionWriter, step: Horner, real: str, y: str) -> None:
    """With vector instructions the loop is padded: the extra iterations read the next term's
    coefficients, and their results are discarded."""
    piece_count, term_count, output_count = step.coefficients.shape
    target, limit, indices = y, format_index(output_count), count(0, output_count)
    if step.padding:
        target, limit = "lanes", "lane_count"
        code.write(
            "#if defined(__SSE2__) || defined(__ARM_NEON)",
            f"const size_t lane_count = {output_count + step.padding}u;",
            "#else",
            f"const size_t lane_count = {output_count}u;",
            "#endif",
            f"{real} lanes[{output_count + step.padding}];",
        )

    def read_next(_term: int) -> str:
        return code.read_table("coefficient", next(indices), "c")

    with code.write_loop("j", limit):
        index = format_piece_index(piece_count, term_count * output_count, "j")
        code.write_pointer("c", "coefficient", index)
        declare_sums(code, step, real)
        assign = partial("{}[j] = {};".format, target)
        code.write(*format_horner(step, 0, read_next, _multiply_by_offset, assign))
    if step.padding:
        with code.write_loop("j", output_count):
            code.write(f"{y}[j] = lanes[j];")


def _write_tabulated(code: FunctionWriter, step: Horner, real: str, y: str) -> None:
    piece_count, _, output_count = step.coefficients.shape
    zero, order = _format_constant(0, real), step.terms.order
    with code.write_loop("j", output_count):
        first, after = (format_piece_index(piece_count, output_count, "j", k) for k in (0, 1))
        code.write(
            f"const size_t last = (size_t){code.read_table('start', after)} - 1u;",
            f"{real} h[{order + 1}] = {{{', '.join([zero] * (order + 1))}}};",
        )
        head = f"for (size_t t = (size_t){code.read_table('start', first)}; t < last; ++t)"
        with code.write_block(head):
            code.write(
                f"const size_t word = (size_t){code.read_table('step', 't')};",
                f"const size_t degree = word & {2**step.degree_bits - 1}u;",
                f"const {real} sum = h[degree] + {code.read_table('coefficient', 't')};",
                f"h[degree] = {zero};",
                f"h[degree - 1u] += d[word >> {step.degree_bits}u] * sum;",
            )
        code.write(f"{y}[j] = h[0] + {code.read_table('coefficient', 'last')};")


_HORNER_WRITERS = {
    "unrolled": _write_unrolled,
    "looped": _write_looped,
    "tabulated": _write_tabulated,
}
