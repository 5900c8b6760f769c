"""Source files for Python (NumPy only) and for MATLAB or Octave."""

import re
from collections.abc import Mapping

import numpy as np

from polycast.base.errors import InputError
from polycast.export import comments
from polycast.export.programs import MAX_SOURCE_VALUES, build_vector_code
from polycast.ir.vector_code import Constant, VectorCode
from polycast.polynomial.representation import Representation

BLOCK_VALUES = 2**20  # intermediate values held at once
NUMBERS_PER_LINE = 4

_PYTHON_OPERATORS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "minimum": "np.minimum({0}, {1})",
    "maximum": "np.maximum({0}, {1})",
    "greater": "1.0 * ({0} > {1})",
    "greater_equal": "1.0 * ({0} >= {1})",
    "matmul": "{0} @ {1}",
    "columns": "{0}[:, {1}]",
    "concatenate": "np.hstack([{operands}])",
    "select_side": "1 * ({0} >= {1})",
    "rows": "{0}[{1}[:, 0]]",
}

_PYTHON = '''

def evaluate(x, extrapolate=False):
    """(..., {m}) -> (..., {n}). A point outside the region is an error, unless `extrapolate`."""
    x = np.asarray(x, dtype=np.float64)
    if np.atleast_1d(x).shape[-1] != {m}:
        raise ValueError("each point must have {m} values")
    points = x.reshape(-1, {m})
    y = np.empty((len(points), {n}))
    for start in range(0, len(points), {block}):
        with np.errstate(invalid="ignore"):
            y[start : start + {block}], outside = _evaluate_block(points[start : start + {block}])
        if not extrapolate and np.any(outside):
            raise ValueError("a point is outside the box; extrapolate=True gives up the bound")
    return y.reshape(*x.shape[:-1], {n})


def _evaluate_block(x):
    {statements}
    return {output}, {outside}
'''

_MATLAB_OPERATORS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} .* {1}",
    "minimum": "min({0}, {1})",
    "maximum": "max({0}, {1})",
    "greater": "double({0} > {1})",
    "greater_equal": "double({0} >= {1})",
    "matmul": "{0} * {1}",
    "columns": "{0}(:, {1} + 1)",
    "concatenate": "[{operands}]",
    "select_side": "double({0} >= {1})",
    "rows": "{0}({1} + 1, :)",
}

_MATLAB = """
if size(x, 2) ~= {m} && numel(x) == {m}
    y = {name}(x(:).', nargin > 1 && extrapolate).';
    return
end
if size(x, 2) ~= {m}
    error('polycast:shape', 'Each row of x must have {m} values.');
end
points = double(x);
y = zeros(size(points, 1), {n});
for first = 1:{block}:size(points, 1)
    part = first:min(first + {block} - 1, size(points, 1));
    x = points(part, :);
    {statements}
    if ~(nargin > 1 && extrapolate) && any({outside})
        error('polycast:outside', 'A point is outside the box. Pass true to give up the bound.');
    end
    y(part, :) = {output};
end
end
"""

# Words that MATLAB or Octave reserve. Those that the function itself uses are refused too.
_RESERVED = """break case catch classdef continue do else elseif endfor endfunction endif endswitch
endwhile function global max otherwise parfor persistent reshape spmd switch try until while Inf"""


def to_python(p: Representation) -> str:
    code = build_vector_code(p, can_index=True, max_values=MAX_SOURCE_VALUES)
    lines = [f"# {line}".rstrip() for line in comments.describe_result(p)]
    lines += ["", "import numpy as np", ""]
    lines += [f"INPUT_NAMES = {p.input_names!a}", f"OUTPUT_NAMES = {p.output_names!a}"]
    for name, values in code.constants.items():
        numbers = _format_numbers(values, ", ", ",\n    ")
        lines.append(
            f"{name} = np.array([\n    {numbers}\n], np.{values.dtype}).reshape{values.shape}"
        )
    return "\n".join(lines) + "\n" + _PYTHON.format(**_fill_template(code, _PYTHON_OPERATORS, ""))


def to_matlab(p: Representation, name: str = "polynomial") -> str:
    code = build_vector_code(p, can_index=True, max_values=MAX_SOURCE_VALUES)
    template = re.sub(r"'[\w:]\w[^']*'|\{\w+\}", "", _MATLAB)
    if comments.validate_identifier(name) in {
        *re.findall(r"\w+", template + _RESERVED),
        *code.widths,
    }:
        raise InputError(f"MATLAB or this function already uses the name {name}. Choose another.")
    description = [
        *comments.describe_result(p, "{}({})", first=1),
        "",
        "x has a point in each row, or is one column. A point outside the region is an error,",
        "unless extrapolate is true.",
    ]
    lines = [f"function y = {name}(x, extrapolate)"]
    lines += [*(f"% {line}".rstrip() for line in description), ""]
    for key, values in code.constants.items():  # MATLAB's order is column-major
        numbers = _format_numbers(values.T, " ", " ...\n    ")
        lines.append(f"{key} = reshape([{numbers}], {list(np.atleast_2d(values).shape)});")
    fields = _fill_template(code, _MATLAB_OPERATORS, ";")
    return "\n".join(lines) + _MATLAB.format(name=name, **fields)


def _fill_template(
    code: VectorCode, operators: Mapping[str, str], terminator: str
) -> dict[str, object]:
    statements = (
        f"{target} = {operators[operator].format(*names, operands=', '.join(names))}{terminator}"
        for target, operator, names in code.operations
    )
    value_count = sum(code.widths[operation.target] for operation in code.operations)
    return {
        "m": code.widths["x"],
        "n": code.widths[code.output],
        "block": max(1, BLOCK_VALUES // value_count),
        "statements": "\n    ".join(statements),
        "output": code.output,
        "outside": code.outside or 0,
    }


def _format_numbers(values: Constant, separator: str, line_break: str) -> str:
    cells = list(map(repr, values.ravel().tolist()))
    step = NUMBERS_PER_LINE * (1 if values.dtype.kind == "f" else 4)
    return line_break.join(separator.join(cells[i : i + step]) for i in range(0, len(cells), step))
