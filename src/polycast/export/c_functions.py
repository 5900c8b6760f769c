"""What the exported C computes, without a compiler: its bound, and its integer results."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.base.arrays import Floats, as_points
from polycast.base.errors import InputError
from polycast.enclosure.code_rounding import bound_program_error, bound_program_rounding
from polycast.export.programs import build_c_program
from polycast.ir.integer_evaluation import run_integer_program
from polycast.ir.integer_region import INT32_MAX, INT32_MIN
from polycast.polynomial.representation import ResultLike, as_representation


def c_error_bound(
    result: ResultLike,
    precision: str | None = None,
    *,
    input_scale: ArrayLike | None = None,
    output_scale: ArrayLike | None = None,
) -> Floats | None:
    """Return the proved distance from the exported C code to the model, as its header states it.

    Parameters
    ----------
    result : result
    precision : {"double", "float", "int32"}, optional
        By default the precision that was proved, or else "double".
    input_scale, output_scale : array_like, optional
        As for `export`.

    Returns
    -------
    ndarray of shape (outputs,), or None
        In the model's units. None if `result` has no proved error bound.

    Raises
    ------
    InputError
        If the export would be refused.

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> q = pc.approximate(np.sin, pc.Box(0, 1), tol=1e-4, precision="float")
    >>> bool(pc.export.c_error_bound(q) <= 1e-4)
    True
    """
    p = as_representation(result)
    program = build_c_program(p, precision, input_scale, output_scale)
    return None if p.error_bounds is None else bound_program_error(program)


def evaluate_int32(
    result: ResultLike,
    counts: ArrayLike,
    *,
    clamp: bool = False,
    input_scale: ArrayLike | None = None,
    output_scale: ArrayLike | None = None,
) -> NDArray[np.int32]:
    """Compute what the int32 C code returns, bit for bit.

    Parameters
    ----------
    result : result
    counts : array_like of shape (n, inputs) or (inputs,)
        The integers that the C function receives: value / input_scale.
    clamp : bool
        Move points into the box first, as the export with ``clamp=True`` does.
    input_scale, output_scale : array_like, optional
        As for `export`.

    Returns
    -------
    ndarray of int32, of shape (n, outputs) or (outputs,)
        Multiply by the output scale for the values.

    Raises
    ------
    InputError
        If a count is not an int32, or is outside the region and `clamp` is False.

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> q = pc.approximate(np.sin, pc.Box(0, 1), tol=1e-3)
    >>> pc.export.evaluate_int32(q, [512], input_scale=1 / 1024, output_scale=0.01)
    array([48], dtype=int32)
    """
    p = as_representation(result)
    points, is_single = as_points(counts, p.input_names, "counts")
    is_valid = (points == np.floor(points)) & (points >= INT32_MIN) & (points <= INT32_MAX)
    if not is_valid.all():
        row, column = np.argwhere(~is_valid)[0]
        raise InputError(
            f"counts[{row}, {column}] is {points[row, column]}; expected an int32. "
            "Divide values by input_scale and round them."
        )
    program = build_c_program(p, "int32", input_scale, output_scale, clamp)
    bound_program_rounding(program)  # refuses a program that could overflow
    y, statuses = run_integer_program(program, points.astype(np.int64))
    if statuses.any() and not clamp:
        raise InputError(
            f"counts[{statuses.argmax()}] is outside the region, where the C code returns the "
            "status 1 and zeros. Pass clamp=True for the value at the nearest point of the box."
        )
    return y[0] if is_single else y
