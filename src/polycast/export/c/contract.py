"""What a C file promises, and the compile-time checks of what those promises assume."""

from polycast.enclosure.code_rounding import bound_program_error, bound_program_rounding
from polycast.export import comments
from polycast.ir.instructions import CheckRegion, Program


def format_comment(program: Program, name: str, has_jacobian: bool) -> str:
    """Return the comment that opens the source and the header."""
    p = program.source
    paragraphs = [[comments.format_title(p)], comments.describe_ports(p)]
    if program.fixed_point is not None:
        paragraphs.append(_describe_scales(program))
    if has_jacobian:
        paragraphs.append([f"jacobian[j * {p.n_inputs} + i] is dy[j]/dx[i]. No bound covers it."])
    if p.region is None:
        paragraphs.append([
            "This polynomial has no box and no error bound, so the status is always 0.",
            "For both, make it with polycast approximate.",
        ])  # fmt: skip
    else:
        paragraphs += [_describe_status(program), _describe_bounds(program)]
        paragraphs.append(comments.describe_proof(p))
        paragraphs.append(
            comments.wrap_text(
                f"Define {name.upper()}_SELF_TEST to compile {name}_self_test, which runs stored "
                "test vectors and returns the number that fail."
            )
        )
    lines = [line for paragraph in paragraphs if paragraph for line in ("", *paragraph)][1:]
    return "/*\n" + "".join(f" * {line}".rstrip() + "\n" for line in lines) + " */"


def format_compiler_checks(program: Program, name: str) -> list[str]:
    """Return lines that stop a compiler whose arithmetic would void the bound."""
    if program.precision == "int32":
        return [
            "",
            "/* C leaves it to the compiler whether >> rounds a negative number down. */",
            f"typedef char {name}_needs_arithmetic_shift[((-3L >> 1) == -2L) ? 1 : -1];",
        ]
    macro, digits = ("FLT", 24) if program.precision == "float" else ("DBL", 53)
    lines = [
        "#include <float.h>",
        "",
        f"#if (FLT_RADIX != 2) || ({macro}_MANT_DIG != {digits})",
        f'#error "This code needs a {program.precision} with {digits} binary digits."',
        "#endif",
        "#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(_M_FP_FAST) || \\",
        "    (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)",
        '#error "Compile this without -ffast-math, which voids its bound and its NaN test."',
        "#endif",
    ]
    if program.precision == "double":
        lines += [
            "/* -fsingle-precision-constant would round the tables, which voids the bound. */",
            f"typedef char {name}_needs_double_literals[(sizeof(0.1) == sizeof(double)) ? 1 : -1];",
        ]
    return lines


def _describe_scales(program: Program) -> list[str]:
    region, fixed_point = program.get_instruction(CheckRegion), program.fixed_point
    assert fixed_point is not None
    ranges = zip(region.lowers.min(axis=0), region.uppers.max(axis=0), strict=True)
    lines = ["The arguments are integers. The values above are:"]
    for i, (scale, (first, last)) in enumerate(zip(fixed_point.input_scale, ranges, strict=True)):
        lines.append(f"  x[{i}] * {scale}, for x[{i}] from {first} to {last}")
    return lines + [f"  y[{j}] * {scale}" for j, scale in enumerate(fixed_point.output_scale)]


def _describe_status(program: Program) -> list[str]:
    is_integer = program.precision == "int32"
    if program.get_instruction(CheckRegion).clamp:
        outcome = "y is then the value at the nearest point of the box"
    elif is_integer:
        outcome = "y is then 0"
    else:
        outcome = "the results then come from the nearest piece, and nothing is promised"
    condition = "outside" if is_integer else "outside or NaN"
    return comments.wrap_text(
        f"The status is 0 if x is in the region. It is 1 if x is {condition}: {outcome}."
    )


def _describe_bounds(program: Program) -> list[str]:
    p, precision = program.source, program.precision
    if p.error_bounds is None:
        heading = f"Proved bound on this code's rounding alone, in {precision}:"
        bounds = bound_program_rounding(program)
    else:
        heading = f"Proved bound on |y - model(x)|, with this code's rounding in {precision}:"
        bounds = bound_program_error(program)
    if precision == "int32":
        conditions = "It holds at status 0, for the scaled values. No step can overflow."
    else:
        conditions = "It holds at status 0, in IEEE 754 arithmetic with its default rounding."
    if program.convert_inputs:
        conditions += f" It includes the conversion of the exact state to {precision}."
    elif precision != "double":
        conditions += (
            " An accepted x[i] that lies just outside the region, by the rounding of its sides, "
            "stands for the nearest side."
        )
    if p.proof is not None and p.proof.monotone and "int32" not in (precision, p.proof.precision):
        conditions += " Monotonicity is proved for the exact polynomial, before this rounding."
    return [
        heading,
        *comments.list_bounds(bounds),
        *comments.wrap_text(conditions),
        *comments.describe_observed_error(p),
    ]
