"""Which weights are a model's own numbers, untouched by any rounding of ours.

An importer passes what it reads through `mark_verbatim`. The mark is on the read-only memory: a
slice or a transpose keeps it, and a computed result lies in new memory and does not.
"""

import numpy as np
from numpy.typing import NDArray


class _VerbatimArray(np.ndarray):
    pass


def mark_verbatim(array: NDArray[np.floating], copy: bool = True) -> NDArray[np.floating]:
    """Return a marked float64 copy of floats that are exactly the model's, or a marked view."""
    if copy:
        marked = _VerbatimArray(array.shape, np.float64)
        marked[...] = array
    else:
        # Two views, since NumPy skips a base whose own base has the new view's type.
        marked = array.view(_VerbatimArray).view(_VerbatimArray)
    marked.flags.writeable = False
    return marked.view(np.ndarray)


def is_verbatim(array: NDArray[np.generic], copied: bool = False) -> bool:
    """Whether `array` is part of a marked array; with `copied`, of one that nothing else shares."""
    base: object = array
    while type(base) is np.ndarray:
        base = base.base
    return (
        isinstance(base, _VerbatimArray)
        and not base.flags.writeable
        and (base.flags.owndata or not copied)
    )
