"""The minimum of one Taylor model where another is not negative."""

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import ROUNDING_ERROR, inflate_bound, round_down
from polycast.enclosure.taylor_models import TaylorModels


@np.errstate(all="ignore")
def bound_constrained_minimum(
    models: TaylorModels, objective: int, constraints: Indices, signs: Floats
) -> Floats:
    """Return for each cell a lower bound on the element `objective` where g >= 0, with g the
    element `constraints[cell]` times `signs[cell]`. It is infinite if g < 0 on the whole cell.

    Where g >= 0, f >= f - λg for any λ >= 0. With the λ that best cancels the slopes, the bound's
    error is of second order in the cell's width at a constrained minimum.
    """
    rows, linear = np.arange(len(signs)), slice(1, models.n_variables + 1)
    remainders = models.remainder
    f, g = (
        models.coefficients[:, objective],
        models.coefficients[rows, constraints] * signs[:, None],
    )
    ratios = np.vecdot(f[:, linear], g[:, linear]) / np.vecdot(g[:, linear], g[:, linear])
    multipliers = np.where((ratios > 0) & (ratios < 1e100), ratios, 0.0)
    scaled = multipliers[:, None] * g
    difference = f - scaled
    error = 2 * ROUNDING_ERROR * (np.abs(f) + np.abs(scaled)).sum(axis=1)  # allowance: lagrangian
    error += remainders[:, objective] + multipliers * remainders[rows, constraints]
    minima = round_down(
        difference[:, 0] - inflate_bound(np.abs(difference[:, 1:]).sum(axis=1) + error)
    )
    tops = np.where(signs > 0, models.upper[rows, constraints], -models.lower[rows, constraints])
    return np.where(tops < 0, np.inf, np.where(minima < np.inf, minima, -np.inf))
