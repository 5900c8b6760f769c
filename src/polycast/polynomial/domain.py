"""Checks that points lie where a result has a meaning."""

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.polynomial.box import Box
from polycast.polynomial.representation import Representation
from polycast.polynomial.text import escape_name

DATA_MARGIN = 0.25  # of the data's width on each side: new samples fall a little outside the old


def require_inside(p: Representation, points: Floats) -> None:
    """Raise an InputError for the first of the (n, inputs) points that is outside the region."""
    from polycast.polynomial.piece_evaluation import find_first_outside

    assert p.box is not None
    if (row := find_first_outside(p.box.lower, p.box.upper, points)) >= 0:
        problem = f"is outside the box: {_describe_outside(p, p.box, points[row])}"
    elif p.union is not None and not (inside := p.union.contains(points)).all():
        row = int(inside.argmin())
        problem = f"is outside the region: {points[row].tolist()} is in none of its boxes"
    else:
        return
    raise InputError(
        f"Point {row} {problem}. Approximate on a larger box, or pass extrapolate=True "
        "(--extrapolate) and give up the error bound."
    )


def widen_data_box(box: Box) -> tuple[Floats, Floats]:
    """Return (lower, upper) of the points at which a fit to data in `box` may be evaluated."""
    margin = 2 * DATA_MARGIN * (box.upper / 2 - box.lower / 2)
    return box.lower - margin, box.upper + margin


def require_near_data(p: Representation, points: Floats) -> None:
    """Raise an InputError for the first point that is far outside the data of a fit."""
    assert p.data_box is not None
    lower, upper = widen_data_box(p.data_box)
    if (is_far := (points < lower) | (points > upper)).any():
        row = int(is_far.any(axis=1).argmax())
        point = np.where(is_far[row], points[row], p.data_box.lower)
        raise InputError(
            f"Point {row} is far outside the data of this fit: "
            f"{_describe_outside(p, p.data_box, point)}. The data do not determine a value there. "
            "Check the units, or pass extrapolate=True (--extrapolate)."
        )


def _describe_outside(p: Representation, box: Box, point: Floats) -> str:
    i = int(np.argmin((point >= box.lower) & (point <= box.upper)))
    return f"{escape_name(p.input_names[i])} is {point[i]}, not in [{box.lower[i]}, {box.upper[i]}]"
