"""Refining a uniform grid until its samples meet a tolerance. Nothing here is proved."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polycast.base import progress
from polycast.base.arrays import Floats
from polycast.graph.model import Model
from polycast.polynomial.magnitudes import bound_radii, bound_terms
from polycast.polynomial.representation import Representation
from polycast.regions.firmware.grid_fitting import (
    EXTRA_SAMPLES,
    GridFit,
    fit_polynomials,
    fit_spline,
)
from polycast.regions.firmware.grids import Grid

MIN_IMPROVEMENT = 0.9  # of the mean squared error; past it, the widest cells are halved
SEAM_STEP = 2.0**-38  # of the terms' size: a jump that rounding cannot reverse


class GridFamily(NamedTuple):
    """A polynomial of `degree` per cell or, with `slopes`, a spline; see `fit_spline`."""

    degree: int
    slopes: Floats | None = None

    def fit_grid(self, model: Model, grid: Grid) -> GridFit:
        if self.slopes is None:
            return fit_polynomials(model, grid, self.degree)
        return fit_spline(model, grid, self.degree, self.slopes)

    def count_cell_samples(self, variable_count: int) -> int:
        return int((self.degree + EXTRA_SAMPLES) ** variable_count)

    def count_cell_values(self, variable_count: int) -> int:
        """Return the fewest numbers that code stores per cell and output."""
        return math.comb(variable_count + self.degree, self.degree) if self.slopes is None else 1


def refine_grid(
    model: Model, grid: Grid, family: GridFamily, target: Floats, get_max_cells: Callable[[], float]
) -> Iterator[GridFit]:
    """Halve the cells along the input that helps most, and yield each fit within `target`."""
    grids, growth, previous_score = [grid], 1.0, math.inf
    while grids := [grid for grid in grids if growth * math.prod(grid.counts) <= get_max_cells()]:
        progress.report_progress(f"Fitting: {math.prod(grids[0].counts):,} cells")
        fits = [family.fit_grid(model, grid) for grid in grids]
        scores = [np.square(fit.residuals / target).mean() for fit in fits]
        is_stalled = min(scores) > MIN_IMPROVEMENT * previous_score
        best = int(
            np.argmin([np.square(grid.counts).sum() for grid in grids] if is_stalled else scores)
        )
        excess, previous_score = np.abs(fits[best].residuals / target).max(), scores[best]
        if excess <= 1:
            yield fits[best]
        # At best, the error falls as the (degree + 1)th power of the width along one input.
        growth = max(1, excess ** (1 / (family.degree + 1)) / 4)
        grids = grids[best].list_refinements()


def add_seam_steps(p: Representation, grid: Grid, signs: Floats) -> Representation:
    """Raise each cell a little above the previous one: a spline's seams match only to rounding."""
    radii = bound_radii(p.centers, *grid.cell_bounds)
    sizes = bound_terms(p.terms, p.coefficients, radii).sum(axis=1).max(axis=0)
    coefficients = p.coefficients.copy()
    coefficients[:, 0] += SEAM_STEP * sizes * (grid.cell_indices @ signs)
    return replace(p, coefficients=coefficients)
