"""polycast export"""

import sys
from typing import Annotated

from typer import Option

from polycast.base.errors import InputError
from polycast.cli.options import InputScale, Json, Output, OutputScale, SavedFile
from polycast.cli.output import write_json
from polycast.cli.terminal import print_text

EXAMPLES = """
polycast export controller.npz -o controller.c
polycast export controller.npz --precision float --jacobian --name law -o law.c
polycast export sensor.npz --precision int32 --input-scale 1 --clamp -o sensor.c
polycast export controller.npz -o controller.onnx
polycast export controller.npz --to latex --digits 4
"""

# The other suffixes are their format's name.
_FORMATS_BY_SUFFIX = {"py": "python", "m": "matlab", "tex": "latex", "cc": "c", "cpp": "c"}


def command(
    saved: SavedFile,
    to: Annotated[
        str | None,
        Option(
            metavar="FORMAT", help="c, python, matlab, onnx, latex, json or csv; or as -o ends."
        ),
    ] = None,
    output: Output = None,
    name: Annotated[
        str | None, Option(metavar="WORD", help="c, matlab: the function's name, or its prefix.")
    ] = None,
    precision: Annotated[
        str | None,
        Option(metavar="TYPE", help="c: double, float or int32; by default as proved, or double."),
    ] = None,
    input_scale: InputScale = None,
    output_scale: OutputScale = None,
    clamp: Annotated[
        bool, Option("--clamp", help="c: move inputs outside the box to its nearest point.")
    ] = False,
    jacobian: Annotated[bool, Option("--jacobian", help="c: add the Jacobian.")] = False,
    extrapolate: Annotated[
        bool, Option("--extrapolate", help="onnx: give values outside the box, not NaN.")
    ] = False,
    digits: Annotated[
        int | None, Option(metavar="N", help="latex: round to this many digits.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a saved polynomial as code or data for another tool."""
    from polycast.api.load import load
    from polycast.cli.values import read_optional_vector
    from polycast.export import FORMATS, c_error_bound, export
    from polycast.export.comments import format_bound
    from polycast.export.formats import find_header_path, is_generated_header
    from polycast.polynomial.representation import as_representation

    if to is None:
        suffix = "" if output is None else output.suffix[1:].lower()
        if (to := _FORMATS_BY_SUFFIX.get(suffix, suffix)) not in FORMATS:
            raise InputError(f"Say which format to write, with --to: {', '.join(FORMATS)}.")
    if output is None and (json or to.lower() == "onnx"):
        raise InputError("--json and the onnx format need a file to write. Give one with -o.")
    p = as_representation(load(saved), partial=True)
    scales = {
        "input_scale": read_optional_vector(input_scale, p.input_names, "--input-scale"),
        "output_scale": read_optional_vector(output_scale, p.output_names, "--output-scale"),
    }
    options: dict[str, object] = {"name": name, "precision": precision, "digits": digits, **scales}
    options |= {"jacobian": jacobian, "extrapolate": extrapolate, "clamp": clamp}
    provided = {key: v for key, v in options.items() if v is not None and v is not False}
    content = export(p, to, output, **provided)
    if output is None:
        sys.stdout.write(str(content))
        return
    bound = header = None
    if to.lower() == "c":
        bound, header = c_error_bound(p, precision, **scales), find_header_path(output)
        header = header if header is not None and is_generated_header(header) else None
    if json:
        summary = {"output": output, "format": to, "bytes": len(content), "error_bound": bound}
        write_json(summary | {"header": header})
        return
    print_text(f"Wrote {output} ({len(content):,} bytes){f' and {header}' if header else ''}.")
    if bound is not None:
        print_text(
            f"Proved error in the box, with the code's rounding: {format_bound(bound.max())}"
        )
