"""Polynomials and splines fitted on a uniform grid. Nothing here is proved."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import compute_midpoint
from polycast.graph.model import Model
from polycast.polynomial.basis import evaluate_chebyshev, from_chebyshev
from polycast.polynomial.calculus import shift_center
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.terms import rank_exponents
from polycast.regions.firmware.grids import Grid
from polycast.regions.problem import evaluate_finite

EXTRA_SAMPLES = 4  # per cell and axis, beyond the degree
LAWSON_STEPS = 8
RIDGE = 1e-9  # on the differences of a spline's coefficients; a thin last cell leaves some free


class GridFit(NamedTuple):
    grid: Grid
    terms: DenseTermSet
    coefficients: Floats  # (cells, terms, outputs), about the centres of the cells
    residuals: Floats  # (samples, outputs)

    def build_representation(self, model: Model) -> Representation:
        return Representation(
            self.terms,
            self.coefficients,
            compute_midpoint(*self.grid.cell_bounds),
            model.input_names,
            model.output_names,
            self.grid.box,
            self.grid.build_tree(),
            observed_error=np.abs(self.residuals).max(axis=0),
        )


def fit_polynomials(model: Model, grid: Grid, order: int) -> GridFit:
    """Fit each cell separately, near minimax by Lawson's reweighted least squares."""
    (t, _, values), v = _sample_model(model, grid, order), len(grid.counts)
    values = _group_by_cell(values, grid.counts).swapaxes(1, 2)  # (cells, outputs, samples)
    design = t[np.indices((len(t),) * v).reshape(v, -1).T]
    basis = evaluate_chebyshev(design, order)
    products, size = (basis[:, None] * basis).reshape(-1, len(design)).T, len(basis)
    weights, series = np.ones(values.shape), np.zeros((*values.shape[:2], size))
    residuals = values
    for _ in range(LAWSON_STEPS):
        grams = (weights @ products).reshape(*series.shape, size)
        series += np.linalg.solve(grams, ((weights * residuals) @ basis.T)[..., None])[..., 0]
        residuals = values - series @ basis
        weights *= np.abs(residuals)
        weights = weights / (weights.max(axis=2, keepdims=True) + 1e-300) + 1e-4
    lower, upper = (side[:, grid.variables] for side in grid.cell_bounds)
    is_thin = upper - lower < 1e-6 * (grid.steps * grid.scale)[grid.variables]
    coefficients = from_chebyshev(
        series.swapaxes(1, 2), np.where(is_thin, 1e100, upper / 2 - lower / 2), order
    )
    terms = DenseTermSet(tuple(grid.variables.tolist()), order)
    return GridFit(grid, terms, coefficients, residuals.swapaxes(1, 2).reshape(-1, model.n_outputs))


def fit_spline(model: Model, grid: Grid, degree: int, slopes: Floats) -> GridFit:
    """Fit a tensor-product B-spline by least squares. Degree 1 is a table with interpolation.

    Where the (inputs, outputs) `slopes` are not 0, the coefficients are made monotone along that
    input, and change by at least that much over its range. The spline then does too.
    """
    (_, axes, values), widths = _sample_model(model, grid, degree), grid.steps * grid.scale
    segments = _compute_segments(degree)
    net, matrices = values, []
    for k, (i, points) in enumerate(zip(grid.variables, axes, strict=True)):
        cells = np.arange(len(points))[:, None]
        fractions = (points / grid.scale[i] - grid.origins[i]) / grid.steps[i] - cells
        entries = fractions.reshape(-1, 1) ** np.arange(degree + 1) @ segments.T
        columns = np.repeat(cells + np.arange(degree + 1), points.shape[1], axis=0)
        pointers = np.arange(0, entries.size + 1, degree + 1)
        matrices.append(matrix := sparse.csr_array((entries.ravel(), columns.ravel(), pointers)))
        size = matrix.shape[1]
        differences = sparse.eye_array(size - 1, size, k=1) - sparse.eye_array(size - 1, size)
        solver = splu(sparse.csc_array(matrix.T @ matrix + RIDGE * differences.T @ differences))
        net = _transform_axis(solver.solve, _transform_axis(matrix.T.dot, net, k), k)
    for k, i in enumerate(grid.variables):
        ramp = np.linspace(-0.5, 0.5, net.shape[k]).reshape(-1, *[1] * (net.ndim - 1 - k))
        signed = net * np.sign(slopes[i])
        below = np.flip(np.minimum.accumulate(np.flip(signed, k), axis=k), k)
        middle = (below + np.maximum.accumulate(signed, axis=k)) / 2
        net = np.where(slopes[i] != 0, middle * np.sign(slopes[i]) + ramp * slopes[i], net)
    fitted = net
    for k, matrix in enumerate(matrices):
        fitted = _transform_axis(matrix.dot, fitted, k)
    residuals = (values - fitted).reshape(-1, model.n_outputs)
    bias = residuals.max(axis=0) / 2 + residuals.min(axis=0) / 2

    local = net + bias
    for k, (i, count) in enumerate(zip(grid.variables, grid.counts, strict=True)):
        windows = np.arange(count)[:, None] + np.arange(degree + 1)
        factors = segments / widths[i] ** np.arange(degree + 1)

        def convert(y: Floats, windows: Indices = windows, factors: Floats = factors) -> Floats:
            return (factors.T @ y[windows]).reshape(-1, y.shape[1])

        local = _transform_axis(convert, local, k)
    terms = DenseTermSet(tuple(grid.variables.tolist()), degree * len(grid.counts))
    powers = np.indices((degree + 1,) * len(grid.counts)).reshape(len(grid.counts), -1).T
    coefficients = np.zeros((math.prod(grid.counts), terms.count_terms(), model.n_outputs))
    coefficients[:, rank_exponents(powers)] = _group_by_cell(local, grid.counts)
    shifts = (
        compute_midpoint(*grid.cell_bounds)
        - (grid.origins + grid.cell_indices * grid.steps) * grid.scale
    )
    return GridFit(grid, terms, shift_center(terms, coefficients, shifts), residuals - bias)


def _compute_segments(degree: int) -> Floats:
    """Return [j, p]: the coefficient of t^p, for t in [0, 1], in the j-th B-spline over a cell."""
    n, binomial = degree, math.comb
    return np.array([
        [
            binomial(n, p) / math.factorial(n)
            * sum((-1) ** r * binomial(n + 1, r) * (n - j - r) ** (n - p) for r in range(n - j + 1))
            for p in range(n + 1)
        ]
        for j in range(n + 1)
    ])  # fmt: skip


def _transform_axis(transform: Callable[[Floats], Floats], values: Floats, axis: int) -> Floats:
    """Apply a map of matrices to the columns along `axis`."""
    moved = np.moveaxis(values, axis, 0)
    return np.moveaxis(
        transform(moved.reshape(len(moved), -1)).reshape(-1, *moved.shape[1:]), 0, axis
    )


def _group_by_cell(values: Floats, counts: tuple[int, ...]) -> Floats:
    """(cells · k, cells · k, ..., outputs) -> (all cells, k · k · ..., outputs)."""
    v, size = len(counts), len(values) // counts[0]
    split = values.reshape(*(n for count in counts for n in (count, size)), -1)
    grouped = split.transpose(*range(0, 2 * v, 2), *range(1, 2 * v, 2), 2 * v)
    return grouped.reshape(math.prod(counts), size**v, -1)


def _sample_model(model: Model, grid: Grid, degree: int) -> tuple[Floats, list[Floats], Floats]:
    """Return Chebyshev points t of [-1, 1], their (cells, len(t)) images along each variable,
    and the model on the product of those: (cells · len(t), ..., outputs)."""
    t = -np.cos(np.linspace(0, np.pi, degree + EXTRA_SAMPLES))
    axes = [
        np.clip(e[:-1, None] + np.diff(e)[:, None] * (t + 1) / 2, e[0], e[-1]) for e in grid.edges
    ]
    points = np.tile(grid.box.center, (*(axis.size for axis in axes), 1))
    points[..., grid.variables] = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    values = evaluate_finite(model.graph, points.reshape(-1, len(grid.box)))
    return t, axes, values.reshape(*points.shape[:-1], -1)
