"""Arguments that hold one number, or one number per input or output."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, as_floats, as_points, require_finite
from polycast.base.errors import InputError
from polycast.base.names import get_labels


def as_vector(values: ArrayLike, length: int, parameter: str) -> Floats:
    """Return (length,) finite numbers, from that many or from one."""
    array = as_floats(values, parameter).ravel()
    if array.size not in (1, length):
        raise InputError(f"{parameter} must be one number or {length}, not {array.size}.")
    require_finite(array, parameter)
    return np.broadcast_to(array, length).copy()


def as_named_vector(values: ArrayLike, names: Sequence[str], parameter: str) -> Floats:
    """Return a finite number for each of `names`. A Series or a mapping is matched by name."""
    if get_labels(values) is not None:
        values, _ = as_points(values, names, parameter)
    return as_vector(values, len(names), parameter)
