"""Detecting coefficients that lose their digits near a pole, as those of sin(x)/x do near 0.

A second run perturbs every seed by far more than its rounding. The change in the result, scaled
back, estimates the rounding error of the first run.
"""

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.expansion.flags import SEED_PERTURBATION
from polycast.expansion.operations import Schedule

ROUNDING_PER_CHANGE = 2.0**-53 / SEED_PERTURBATION
MAX_RELATIVE_ERROR = 1e-11


def detect_cancellation(
    schedule: Schedule, sizes: Floats, changes: Floats, is_absolute: bool = False
) -> NDArray[np.bool_]:
    """Return whether each centre is inaccurate.

    `sizes` and `changes` are (centres, terms): the largest coefficient over the outputs, and the
    largest change under the perturbation. An error is compared with the coefficients of its own
    degree or, if `is_absolute`, with all those up to its degree.
    """
    starts = [0, *map(schedule.count_terms, range(schedule.strategy.requested_order))]
    sizes, changes = (np.maximum.reduceat(x, starts, axis=1) for x in (sizes, changes))
    # A degree that vanishes by symmetry is judged by its neighbours.
    scales = np.maximum.accumulate(sizes, axis=1) if is_absolute else sizes.copy()
    roots = np.sqrt(sizes)
    scales[:, 1:-1] = np.maximum(scales[:, 1:-1], roots[:, :-2] * roots[:, 2:])
    return np.asarray(~(changes * ROUNDING_PER_CHANGE <= MAX_RELATIVE_ERROR * scales).all(axis=1))
