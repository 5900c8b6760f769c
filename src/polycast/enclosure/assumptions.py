"""A check, on the machine that proves, of the accuracy that proofs assume of the C library."""

from functools import lru_cache

import numpy as np

from polycast.base.errors import PolycastError
from polycast.base.rounding import UNDERFLOW_ERROR, VALUE_ERROR
from polycast.graph.functions import Function

_MAGNITUDES = np.r_[np.geomspace(1e-9, 0.1, 8), np.linspace(0.13, 4.1, 24), np.geomspace(5, 690, 8)]


@lru_cache(maxsize=256)
@np.errstate(all="ignore")
def require_accurate_function(function: Function) -> None:
    """Compare `seed`, which calls the C library, with `value`, which calls NumPy.

    This detects a library that trades digits for speed. It cannot detect one bad point.
    """
    points = np.r_[-_MAGNITUDES, _MAGNITUDES]
    points = points[(points > function.domain[0]) & (points < function.domain[1])]
    a, b, *_ = *function.parameters, 0.0, 0.0
    for u, expected in zip(points.tolist(), function.value(points).tolist(), strict=True):
        if abs(expected) < 1e300:
            value = function.seed(u, a, b)[0]
            if not abs(value - expected) <= 2 * VALUE_ERROR * abs(expected) + UNDERFLOW_ERROR:
                raise PolycastError(
                    f"Nothing can be proved on this machine: the C library gives {function!r} at "
                    f"{u!r} as {value!r} and NumPy gives {expected!r}; expected agreement within "
                    "8 ulps. Use libraries that are not built on low-accuracy functions."
                )
