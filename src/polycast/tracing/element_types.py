"""What a source's element types mean for a graph of real numbers.

float32 and float64 both stand for the reals. A cast to a coarser type, integer arithmetic that can
wrap around, and a NaN test that can be true all change the function, so each is refused.
"""

import numpy as np
from numpy.typing import DTypeLike

from polycast.base.arrays import Indices
from polycast.base.errors import UnsupportedError
from polycast.tracing.builder import Builder
from polycast.tracing.ranges import compute_range

EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class ObstacleError(UnsupportedError):
    """An operation is not modelled. Importers list `reason` beside the operation's name."""

    def __init__(self, reason: str, location: str = "") -> None:
        super().__init__(f"The model uses {reason}.{location}")
        self.reason = reason


def declare_float_type(builder: Builder, name: str) -> None:
    """Record the type of an input. A model whose inputs are in half precision may compute in it."""
    builder.epsilon = max(builder.epsilon, EPSILONS.get(name, 0.0))


def check_float_type(builder: Builder, name: str) -> None:
    """Record the type of a value that depends on the input, unless it narrows the model."""
    if EPSILONS.get(name, np.inf) > max(builder.epsilon, EPSILONS["float32"]):
        raise ObstacleError(
            f"a narrowing cast to {name}, whose rounding no bound covers (compute in float32)"
        )
    declare_float_type(builder, name)


def check_integer_range(builder: Builder, indices: Indices, dtype: DTypeLike) -> None:
    """Raise unless the elements at `indices` fit the integer `dtype` for every input."""
    (lower, upper), limits = compute_range(builder, indices), np.iinfo(np.dtype(dtype).name)
    if (lower < limits.min).any() or (upper > limits.max).any():
        raise ObstacleError(
            f"{limits.dtype} arithmetic with values from {np.nanmin(lower):g} to "
            f"{np.nanmax(upper):g}, which can wrap around (convert to a float type first)"
        )


def check_always_finite(builder: Builder, indices: Indices) -> None:
    """Raise unless a NaN or infinity test of the elements at `indices` is false for every input."""
    if np.isnan(compute_range(builder, indices)).any():
        raise ObstacleError(
            "a NaN or infinity test of a value that can be undefined (test the argument of the "
            "square root, logarithm or division instead)"
        )
