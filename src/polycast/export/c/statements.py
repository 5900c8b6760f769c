"""The statements that floating-point and integer code share."""

from collections.abc import Callable, Iterator

import numpy as np

from polycast.export.c.syntax import FunctionWriter, format_index, format_product
from polycast.ir.instructions import CheckRegion, Clip, FindPiece
from polycast.ir.polynomial_instructions import Horner


def write_region_test(code: FunctionWriter, step: CheckRegion) -> None:
    """Declare `status`. The comparisons are false for NaN."""
    box_count, input_count = step.lowers.shape
    index = "i" if box_count == 1 else f"{format_product('box', input_count)} + i"
    lower, upper = code.read_table("lower", index), code.read_table("upper", index)
    test = f"(x[i] >= {lower}) && (x[i] <= {upper})"
    if box_count == 1:
        code.write("int status = 0;")
        with code.write_loop("i", input_count), code.write_block(f"if (!({test}))"):
            code.write("status = 1;")
        return
    code.write("int status = 1;")
    with code.write_block(f"for (size_t box = 0u; (box < {box_count}u) && (status != 0); ++box)"):
        code.write("size_t i = 0u;")
        with code.write_block(f"while ((i < {input_count}u) && {test})"):
            code.write("++i;")
        with code.write_block(f"if (i == {input_count}u)"):
            code.write("status = 0;")


def write_clamp(code: FunctionWriter, step: CheckRegion, c_type: str) -> str:
    """Declare the inputs moved into the box, and return their name. NaN moves to the lower side."""
    code.write(f"{c_type} clamped[{step.lowers.shape[1]}];")
    with code.write_loop("i", step.lowers.shape[1]):
        code.write(
            f"const {c_type} low = {code.read_table('lower', 'i')};",
            f"const {c_type} high = {code.read_table('upper', 'i')};",
            "clamped[i] = (x[i] >= low) ? ((x[i] <= high) ? x[i] : high) : low;",
        )
    return "clamped"


def write_tree_walk(code: FunctionWriter, step: FindPiece, z: str) -> None:
    """Declare `piece`."""
    code.write("size_t node = 0u;")
    with code.write_block(f"while (node < {len(step.axes)}u)"):
        value, threshold = code.read_table("axis", "node"), code.read_table("threshold", "node")
        side = f"(({z}[{value}] >= {threshold}) ? 1u : 0u)"
        code.write(f"node = {code.read_table('child', f'(node * 2u) + {side}')};")
    code.write(f"const size_t piece = node - {len(step.axes)}u;")


def write_clip(code: FunctionWriter, step: Clip, y: str) -> None:
    for index, (side, j) in enumerate(np.argwhere(step.find_active_limits()).tolist()):
        limit = code.read_table("limit", index)
        with code.write_block(f"if ({y}[{j}] {'<>'[side]} {limit})"):
            code.write(f"{y}[{j}] = {limit};")


def format_piece_index(piece_count: int, stride: int, *offsets: str | int) -> str:
    """Return the index into a table that has `stride` entries per piece."""
    return format_index(format_product("piece", stride) if piece_count > 1 else 0, *offsets)


def declare_sums(code: FunctionWriter, step: Horner, c_type: str) -> None:
    """Declare the running sums, one for each degree below the order."""
    order = int(step.degrees[step.visited.any(axis=1)].max())
    code.write(*(f"{c_type} h{degree};" for degree in range(order)))


def format_horner(
    step: Horner,
    output: int,
    format_coefficient: Callable[[int], str],
    format_product: Callable[[int, int, str], str],
    format_result: Callable[[str], str],
) -> Iterator[str]:
    """Yield the statements of one output. `format_coefficient(term)` is called in post-order, and
    `format_product(term, input, value)` multiplies the value of a term by its offset."""
    terms = step.post_order[step.visited[step.post_order, output]]
    columns = (
        terms,
        step.degrees[terms],
        step.terms.get_parents()[1][terms],
        step.stored[terms, output],
    )
    is_started = [False] * (step.terms.order + 1)
    for term, degree, input_index, is_stored in zip(*(c.tolist() for c in columns), strict=True):
        parts = [f"h{degree}"] * is_started[degree]
        parts += [format_coefficient(term)] if is_stored else []
        value, is_started[degree] = f"({' + '.join(parts)})" if parts[1:] else parts[0], False
        if degree == 0:
            yield format_result(value)
        else:
            operator, is_started[degree - 1] = "+=" if is_started[degree - 1] else "=", True
            yield f"h{degree - 1} {operator} {format_product(term, input_index, value)};"
