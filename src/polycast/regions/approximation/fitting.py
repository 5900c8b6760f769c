"""Sampling a model on pieces, fitting each, and choosing where to split. Nothing here is proved."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base import progress
from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import compute_midpoint
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Graph, Input
from polycast.polynomial.basis import evaluate_chebyshev, from_chebyshev
from polycast.polynomial.calculus import shift_center
from polycast.polynomial.sparse_terms import SparseTermSet
from polycast.polynomial.term_set import DenseTermSet, TermSet
from polycast.regions.approximation.designs import TRIALS_PER_CLIMB, get_climb_steps, get_design
from polycast.regions.approximation.minimax import SeriesFit
from polycast.regions.problem import evaluate_finite

MAX_TERMS = 2500
MAX_SELECTION_TERMS = 600  # selecting terms takes cubic time per output
RIDGE = 1e-11  # of the number of points; thin unions of boxes do not determine every term
SPLIT_RIDGE = 1e-7
NOISE = 1e-13  # of the values: smaller errors are rounding, and have no peaks to find
MAX_EXCHANGES = 4
MAX_PROBE_EXCESS, KEPT_PROBE_EXCESS = 1.08, 0.7  # of the target: to fit again, and to keep a probe
WITNESS_COUNT = 4  # points at which a proof found a large error, kept per piece


class Anchor(NamedTuple):
    """The point z of `through`, and the value that its piece must have there."""

    point: Floats
    values: Floats


class FitJob(NamedTuple):
    """What every batch of pieces shares."""

    graph: Graph  # with twice the outputs if there is a final clip; see `Frame`
    variables: Indices
    linear_variables: tuple[int, ...]  # indices into `variables`, of those with a linear term only
    order: int
    point_count: int
    anchor: Anchor | None
    has_kinks: bool = False


class Fits(NamedTuple):
    coefficients: Floats  # (pieces, dense terms, outputs)
    centers: Floats  # (pieces, inputs)
    errors: Floats  # (pieces, outputs), at the samples
    is_saturated: NDArray[np.bool_]  # (pieces, outputs): fitted to the clipped output
    scores: Floats  # (pieces, inputs): how much a split of each input should help


@lru_cache(maxsize=32)
def get_dictionary(n_variables: int, order: int, linear: tuple[int, ...] = ()) -> TermSet:
    """Return the terms that a fit may use."""
    terms = DenseTermSet(tuple(range(n_variables)), order)
    if not linear:
        return terms
    factors = terms.list_factors()
    allowed = ~np.isin(factors, linear).any(axis=1) | ((factors >= 0).sum(axis=1) == 1)
    return SparseTermSet.from_factors(factors[allowed], terms.variables)[0]


@lru_cache(maxsize=8)
def _get_divisibility(terms: TermSet) -> NDArray[np.uint8]:
    """Return [i, j]: 1 if term i divides term j."""
    table = np.ones((terms.count_terms(),) * 2, np.uint8)
    for powers in terms.build_exponents(len(terms.variables)).T:
        table &= powers[:, None] <= powers
    return table


@cache
def compile_kernels() -> None:
    """Fit a line, so that compiling does not count against a time limit."""
    sides, job = np.zeros((1, 1, 1)), FitJob(Graph((Input(1),)), np.arange(1), (), 1, 4, None)
    fit_pieces(job, sides, sides + 1, np.ones(1, np.int64), sides[0] + 1, sides)


def fit_pieces(
    job: FitJob, lowers: Floats, uppers: Floats, counts: Indices, targets: Floats, witnesses: Floats
) -> Fits:
    """Fit each piece with few terms to (pieces, outputs) `targets`; to 0, as well as possible.

    Piece k is the first counts[k] of the (pieces, parts, inputs) boxes from `lowers` to `uppers`.
    `witnesses` are further (pieces, points, inputs) samples, or NaN.
    """
    fitters = [
        _PieceFitter(job, lower[:count], upper[:count], target)
        for lower, upper, count, target in zip(lowers, uppers, counts, targets, strict=True)
    ]
    rows = [fitter.fit(points) for fitter, points in zip(fitters, witnesses, strict=True)]
    fits = Fits._make(map(np.array, zip(*rows, strict=True)))
    terms = fitters[0].terms
    dense = DenseTermSet(terms.variables, job.order)
    series = np.zeros((len(rows), dense.count_terms(), targets.shape[1]))
    series[:, terms.find_indices_in(dense)] = fits.coefficients
    coefficients = from_chebyshev(series, np.array([f.radius for f in fitters]), job.order)
    for k, fitter in enumerate(fitters):
        if (anchor := fitter.anchor) is not None:  # expand about it, so that its value is exact
            shifts = (anchor.point - fitter.center)[None, job.variables]
            coefficients[k] = shift_center(dense, coefficients[k : k + 1], shifts)[0]
            coefficients[k, 0], fits.centers[k] = anchor.values, anchor.point
    return fits._replace(coefficients=coefficients)


class _Samples(NamedTuple):
    points: Floats  # (inputs, points)
    parts: Indices  # (points,)
    basis: Floats  # (terms, points)
    values: Floats  # (outputs, points)

    def extend(self, other: _Samples, columns: Indices) -> _Samples:
        pairs = zip(self, other, strict=True)
        return _Samples._make(
            np.concatenate([a, b.take(columns, axis=-1)], axis=-1) for a, b in pairs
        )


class _PieceFitter:
    """Fits one piece, in the Chebyshev basis of the box around its (parts, inputs) boxes."""

    def __init__(self, job: FitJob, lowers: Floats, uppers: Floats, targets: Floats) -> None:
        self.job, self.targets, variables = job, targets, job.variables
        self.lowers, self.uppers = lowers.T, uppers.T
        self.terms = get_dictionary(len(variables), job.order, job.linear_variables)
        self.lower, self.upper = lowers.min(axis=0), uppers.max(axis=0)
        self.center = compute_midpoint(self.lower, self.upper)
        radius = (self.upper / 2 - self.lower / 2)[variables]
        self.radius = np.where(radius > 4 * np.spacing(np.abs(self.center[variables])), radius, 1.0)
        self.anchor = job.anchor
        if job.anchor is not None:
            is_inside = (self.lower <= job.anchor.point) & (job.anchor.point <= self.upper)
            self.anchor = job.anchor if is_inside.all() else None
        self.is_saturated: NDArray[np.bool_] | None = None

    def fit(self, witnesses: Floats) -> tuple[np.ndarray, ...]:
        """Return one row of `Fits`, with Chebyshev coefficients of the dictionary's terms."""
        job, targets = self.job, self.targets
        design = get_design(len(job.variables), job.order, job.point_count)
        parts = np.arange(design.shape[1]) % self.lowers.shape[1]
        lower, upper = self._get_part_bounds(parts)
        points = self._move(compute_midpoint(lower, upper), parts, design)
        witnesses = witnesses[~np.isnan(witnesses).any(axis=1)].T
        if witnesses.size:
            points, parts = (
                np.hstack([points, witnesses]),
                np.r_[parts, self._find_parts(witnesses)],
            )
        samples = self._sample(points, parts)
        gram = samples.basis @ samples.basis.T
        gram.flat[:: len(gram) + 1] += RIDGE * len(parts)
        factor, scores = np.linalg.cholesky(gram, upper=True), np.zeros(len(self.center))
        fits = []
        for values, target in zip(samples.values, targets, strict=True):
            progress.report_progress("Fitting")
            fits.append(SeriesFit(samples.basis, factor, values, target))
        is_splittable = targets.all() and len(job.variables) > 0
        if len(job.variables) and all(fit.error <= fit.target or not fit.target for fit in fits):
            if is_splittable and len(gram) <= MAX_SELECTION_TERMS:
                for fit, values in zip(fits, samples.values, strict=True):
                    progress.report_progress("Fitting")
                    fit.select_terms(samples.basis, gram, _get_divisibility(self.terms), values)
            samples = self._exchange_peaks(fits, samples, gram)
        series = np.array([fit.get_series() for fit in fits])
        errors = np.array([fit.error for fit in fits])
        if is_splittable and (errors > targets).any():
            residuals = (samples.values - series @ samples.basis) / targets[:, None]
            sizes = np.abs(residuals).max(axis=0)
            if sizes[design.shape[1] :].max(initial=0) > 2 * sizes[: design.shape[1]].max():
                scores = self._score_peak(samples.points[:, sizes.argmax()])
            else:
                scores = self._score_splits(samples, gram, residuals)
        assert self.is_saturated is not None
        return series.T, self.center, errors, self.is_saturated, scores

    def _exchange_peaks(self, fits: list[SeriesFit], samples: _Samples, gram: Floats) -> _Samples:
        """A fit adapts to its samples, so look for higher peaks near its worst ones. Add those to
        the samples and to `gram`, and fit again, as an exchange algorithm does."""
        for seed in range(MAX_EXCHANGES if self.targets.all() else MAX_EXCHANGES // 2):
            series = np.array([fit.get_series() for fit in fits])
            scales = np.array([fit.target or max(fit.error, NOISE * fit.scale) for fit in fits])
            probes, excess = self._find_peaks(samples, series, scales, seed)
            if excess.max() <= MAX_PROBE_EXCESS:
                break
            columns = np.flatnonzero(excess > KEPT_PROBE_EXCESS)
            samples, added = samples.extend(probes, columns), probes.basis[:, columns]
            gram += added @ added.T
            for fit, values in zip(fits, samples.values, strict=True):
                fit.extend(samples.basis, values)
            if any(fit.error > fit.target > 0 for fit in fits):
                break
        return samples

    def _get_part_bounds(self, parts: Indices) -> tuple[Floats, Floats]:
        if self.lowers.shape[1] == 1:
            return self.lowers, self.uppers
        return self.lowers[:, parts], self.uppers[:, parts]

    def _find_parts(self, points: Floats) -> Indices:
        is_inside = (self.lowers[..., None] <= points[:, None]) & (
            points[:, None] <= self.uppers[..., None]
        )
        parts: Indices = is_inside.all(axis=0).argmax(axis=0)
        return parts

    def _move(self, points: Floats, parts: Indices, steps: Floats) -> Floats:
        """Move points within their parts, by (variables, points) `steps` in half-widths."""
        lower, upper = self._get_part_bounds(parts)
        offsets = np.zeros((len(lower), len(parts)))
        offsets[self.job.variables] = steps
        return np.minimum(np.maximum(points + (upper / 2 - lower / 2) * offsets, lower), upper)

    def _evaluate_basis(self, points: Floats) -> Floats:
        offsets = (points - self.center[:, None])[self.job.variables]
        return evaluate_chebyshev((offsets / self.radius[:, None]).T, self.terms)

    def _sample(self, points: Floats, parts: Indices) -> _Samples:
        values, count = evaluate_finite(self.job.graph, points.T.copy()).T, len(self.targets)
        if self.is_saturated is None:
            self.is_saturated = np.zeros(count, np.bool_)
            if len(values) > count and self.anchor is None:
                self.is_saturated = np.ptp(values[count:], axis=1) <= self.targets
        values = np.where(self.is_saturated[:, None], values[-count:], values[:count]).copy()
        basis = self._evaluate_basis(points)
        if self.anchor is not None:
            basis -= self._evaluate_basis(self.anchor.point[:, None])
            values -= self.anchor.values[:, None]
        return _Samples(points, parts, basis, values)

    def _find_peaks(
        self, samples: _Samples, series: Floats, scales: Floats, seed: int
    ) -> tuple[_Samples, Floats]:
        """Climb from the worst samples by random steps that shrink. Return where each climb ends,
        and the error there as a fraction of the (outputs,) `scales`."""

        def measure(trial: _Samples) -> Floats:
            errors = np.abs(trial.values - series @ trial.basis) / scales[:, None]
            return np.asarray(errors.max(axis=0))

        job = self.job
        all_steps = get_climb_steps(len(job.variables), job.point_count, job.has_kinks, seed)
        excess, count = measure(samples), all_steps.shape[2] // TRIALS_PER_CLIMB
        worst = np.resize(np.argsort(-excess)[:count], count)
        peaks, excess = _Samples._make(field[..., worst] for field in samples), excess[worst]
        parts = np.tile(peaks.parts, TRIALS_PER_CLIMB)
        for steps in all_steps:
            starts = np.tile(peaks.points, TRIALS_PER_CLIMB)
            trial = self._sample(self._move(starts, parts, steps), parts)
            heights = measure(trial)
            best = heights.reshape(-1, count).argmax(axis=0) * count + np.arange(count)
            is_higher = heights[best] > excess
            best = best[is_higher]
            excess[is_higher] = heights[best]
            for field, values in zip(peaks, trial, strict=True):
                field[..., is_higher] = values[..., best]
        return peaks, excess

    def _score_splits(self, samples: _Samples, gram: Floats, residuals: Floats) -> Floats:
        """Return, per input, how far fitting its two halves lowers the squared `residuals`."""
        scores, variables = np.zeros(len(self.center)), self.job.variables
        right = samples.basis @ residuals.T
        grams, rights = np.empty((2, *gram.shape)), np.empty((2, *right.shape))
        for i in variables:
            is_low = samples.points[i] < self.center[i]
            low = samples.basis.compress(is_low, axis=1)
            grams[0], rights[0] = low @ low.T, low @ residuals.compress(is_low, axis=1).T
            grams[1], rights[1] = gram - grams[0], right - rights[0]
            grams.reshape(2, -1)[:, :: len(gram) + 1] += SPLIT_RIDGE * len(is_low)
            scores[i] = (rights * np.linalg.solve(grams, rights)).sum()
        return scores

    def _score_peak(self, point: Floats) -> Floats:
        """Score each input by the model's second difference at a peak that the design missed."""
        steps = np.diag(self.upper / 2 - self.lower / 2) / 4
        moved = np.clip(point + np.vstack([steps, -steps, 0 * point]), self.lower, self.upper)
        values = np.nan_to_num(evaluate_graph(self.job.graph, moved))
        bends: Floats = np.abs(values[: len(point)] + values[len(point) : -1] - 2 * values[-1])
        return bends.max(axis=1)
