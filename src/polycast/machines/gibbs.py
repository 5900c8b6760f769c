"""Bayesian factorization and multi-view machines, by block Gibbs sampling.

Each coordinate of the features' parameters has a normal prior whose mean and precision are drawn
too, as is the noise, so there is no penalty to tune. Classes use a probit model: a row's class is
that of its largest score plus standard normal noise.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import sparse, special

from polycast.base import progress
from polycast.base.arrays import Floats, Indices
from polycast.base.errors import TooLargeError
from polycast.machines.form import Matrix
from polycast.machines.gibbs_kernels import TILE, draw_features, mark_runs
from polycast.native.threads import run_tasks

MAX_DRAWS = 50
MAX_RETAINED_VALUES = 2**24  # fewer draws are kept where they would hold more parameters than this
MAX_STATE_VALUES = 2**30
MAX_BLOCK = 1024  # parameters of one feature
TASK_ENTRIES = 2**16  # non-zeros that one thread takes at a time
INITIAL_DEVIATION = 0.2
PRIOR_RATE = 0.01  # of the gamma prior on a parameter's precision; 1 would force large factors
NOISE_RATE = 1e-3  # of the gamma prior on the noise's precision, for targets of variance 1
LOGIT_PER_PROBIT = 1.7  # σ(1.7 z) is within 0.01 of Φ(z)


class Draws(NamedTuple):
    """The retained draws. An axis of draws has those of each output in turn."""

    thetas: Floats  # (features, draws, block)
    linear_weights: Floats  # (linear columns, draws)
    biases: Floats  # (draws,)
    noise: Floats  # the standard deviation at each retained sweep
    gain: float  # the scores' multiplier


class ColumnMatrix:
    """The rows by column, with a multi-view machine's constant features last."""

    def __init__(self, rows: Matrix, views: Indices | None) -> None:
        n, self.n_features = rows.shape
        self.n_views = 0 if views is None else int(views.max()) + 1
        matrix = sparse.csc_array(rows)
        if views is None:
            self.views = np.full(self.n_features, -1)
        else:
            matrix = sparse.hstack([matrix, sparse.csc_array(np.ones((n, self.n_views)))], "csc")
            self.views = np.append(views, np.arange(self.n_views))
        self.starts, self.values = matrix.indptr.astype(np.int64), matrix.data
        self.rows = matrix.indices.astype(np.int32, copy=False)  # MAX_STATE_VALUES bounds them
        self.is_used = np.diff(self.starts[: self.n_features + 1]) > 0
        self.stages = self._plan_stages(n)

    def _plan_stages(self, n_rows: int) -> list[list[tuple[int, int]]]:
        """List ranges of features. Those of one stage share no row, and can be drawn at once."""
        begins = np.empty(len(self.starts) - 1, bool)
        mark_runs(self.starts, self.rows, np.full(n_rows, -1), begins)
        bounds = np.append(np.flatnonzero(begins[: self.n_features]), self.n_features)
        stages, done = [], 0
        for run in np.flatnonzero(np.diff(self.starts[bounds]) > TASK_ENTRIES):
            first, stop = bounds[run : run + 2].tolist()
            entries = np.arange(self.starts[first], self.starts[stop], TASK_ENTRIES)
            cuts = np.searchsorted(self.starts, entries[1:])
            stages += [[(done, first)], list(pairwise([first, *cuts.tolist(), stop]))]
            done = stop
        return [*stages, [(done, self.n_features)]]


class FeatureGroup:
    """Features that share a prior. With `rank` 0, each has only a linear weight."""

    def __init__(self, columns: ColumnMatrix, thetas: Floats, precision: float, rank: int) -> None:
        self.columns, self.thetas, self.rank = columns, thetas, rank
        self.prior = np.stack([np.zeros(thetas.shape[1]), np.full(thetas.shape[1], precision)])

    def sweep_features(self, state: Floats, noise_precision: float, rng: Generator) -> None:
        columns, block = self.columns, self.thetas.shape[1]
        normals = rng.standard_normal(self.thetas.shape)
        normals[: columns.n_features][~columns.is_used] = 0  # these stay at the prior's mean

        def draw_range(first: int, stop: int, prior: Floats = self.prior) -> None:
            draw_features(
                state, columns.starts, columns.rows, columns.values, columns.views, self.thetas,
                self.rank, noise_precision, prior, normals, first, stop,
                np.empty((block + 1, TILE)), np.empty((block + 1, block + 1)),
            )  # fmt: skip

        for stage in columns.stages:
            run_tasks(lambda i, stage=stage: draw_range(*stage[i]), len(stage))  # type: ignore[misc]
        if columns.n_views:
            unit_prior = np.stack([np.zeros(block), np.ones(block)])
            draw_range(columns.n_features, len(columns.views), unit_prior)

    def draw_prior(self, rng: Generator) -> None:
        """Draw each coordinate's mean and precision, under a normal-gamma prior of unit weight."""
        used = self.thetas[: self.columns.n_features][self.columns.is_used]
        weight = len(used) + 1
        mean = used.sum(axis=0) / weight
        squares = ((used - mean) ** 2).sum(axis=0) + mean**2 + PRIOR_RATE
        self.prior[1] = rng.gamma(weight / 2, 2 / squares)
        self.prior[0] = rng.normal(mean, 1 / np.sqrt(weight * self.prior[1]))


class Chain:
    """The parameters of one output, and each row's residual and sums."""

    def __init__(
        self,
        columns: ColumnMatrix,
        target: Floats,
        degree: int,
        rank: int,
        rng: Generator,
        linear_columns: ColumnMatrix | None = None,
    ) -> None:
        block, width = _get_block_sizes(columns.n_views, degree, rank)
        precision = 1 + len(columns.values) / len(target)  # long rows must not start with huge sums
        thetas = rng.normal(0, INITIAL_DEVIATION / np.sqrt(precision), (len(columns.views), block))
        thetas[columns.n_features + 1 :] += 1  # so that a product of many views is not 0
        self.groups = [FeatureGroup(columns, thetas, precision, rank)]
        self.linear_weights = np.zeros((linear_columns.n_features if linear_columns else 0, 1))
        if linear_columns is not None:
            self.groups.append(FeatureGroup(linear_columns, self.linear_weights, precision, 0))
        self.thetas, self.bias, self.rng = thetas, 0.0, rng
        self.state = np.zeros((len(target), width))
        self.residual = self.state[:, 0]
        self.residual[:] = target
        self.groups[0].sweep_features(self.state, 0.0, rng)

    def draw_parameters(self, noise_precision: float) -> None:
        deviation = 1 / np.sqrt(len(self.residual) * noise_precision)
        shift = self.residual.mean() + self.rng.standard_normal() * deviation
        self.bias += shift
        self.residual -= shift
        for group in self.groups:
            group.sweep_features(self.state, noise_precision, self.rng)
            group.draw_prior(self.rng)


def sample_posterior(
    rows: Matrix,
    target: NDArray[Any],
    n_classes: int,
    views: Indices | None,
    degree: int,
    rank: int,
    sweeps: int | None,
    rng: Generator,
    linear_rows: Matrix | None = None,
) -> Draws:
    """Sample for standardised targets (`n_classes` is 0) or class numbers.

    Without `views` the model is a factorization machine of this degree, plus a linear function of
    `linear_rows`.
    """
    (row_count, feature_count), outputs = rows.shape, n_classes if n_classes > 2 else 1
    block, width = _get_block_sizes(0 if views is None else int(views.max()) + 1, degree, rank)
    if (
        block > MAX_BLOCK
        or outputs * max(row_count * width, feature_count * block) > MAX_STATE_VALUES
    ):
        raise TooLargeError(
            f"This needs {block:,} parameters for each of {feature_count:,} features and {width:,} "
            f"sums for each of {row_count:,} rows, for {outputs} output(s). The limits are "
            f"{MAX_BLOCK:,} per feature and {MAX_STATE_VALUES:,} values in all. Lower the rank or "
            "the degree."
        )
    columns = ColumnMatrix(rows, views)
    linear_columns = None if linear_rows is None else ColumnMatrix(linear_rows, None)
    if sweeps is None:  # small data are cheap to sweep, and their posterior is wide
        sweeps = int(np.clip(2e7 / (len(columns.values) + 1), 30, 300))
    latent = np.zeros((outputs, row_count)) if n_classes else target[None]
    chains = [Chain(columns, values, degree, rank, rng, linear_columns) for values in latent]
    max_count = int(np.clip(MAX_RETAINED_VALUES // (outputs * chains[0].thetas.size), 4, MAX_DRAWS))
    retained = np.unique(np.linspace(sweeps - 1, sweeps // 3, max_count).round()).tolist()
    thetas = np.empty((len(chains[0].thetas), outputs, len(retained), block))
    linear_weights = np.empty((len(chains[0].linear_weights), outputs, len(retained)))
    biases, noise = np.empty((outputs, len(retained))), np.empty(len(retained))
    moments, noise_precision = np.zeros((2, *latent.shape) if n_classes else 0), 1.0
    for sweep in range(sweeps):
        progress.report_progress("Sampling", sweep / sweeps)
        if n_classes:
            scores = latent - [chain.residual for chain in chains]
            draw_latent(latent, scores, target, rng)
            for chain, residual in zip(chains, latent - scores, strict=True):
                chain.residual[:] = residual
        else:
            squares = np.einsum("i,i", chains[0].residual, chains[0].residual)
            noise_precision = rng.gamma((row_count + 1) / 2, 2 / (squares + NOISE_RATE))
        for chain in chains:
            chain.draw_parameters(noise_precision)
        if sweep in retained:
            draw = retained.index(sweep)
            noise[draw] = noise_precision**-0.5
            for j, chain in enumerate(chains):
                thetas[:, j, draw], biases[j, draw] = chain.thetas, chain.bias
                linear_weights[:, j, draw] = chain.linear_weights[:, 0]
            if n_classes:  # only the differences between several classes' scores count
                scores -= scores.mean(axis=0) if outputs > 1 else 0
                moments += np.stack([scores, scores**2]) / len(retained)
    gain = 1.0
    if n_classes:  # E Φ(z) = Φ(mean / √(1 + variance)); a difference of two scores has twice that
        variance = float(np.mean(moments[1] - moments[0] ** 2))
        gain = LOGIT_PER_PROBIT / np.sqrt((1 + variance) * min(outputs, 2))
    shape = -1, biases.size
    return Draws(
        thetas.reshape(*shape, block), linear_weights.reshape(shape), biases.ravel(), noise, gain
    )


def _get_block_sizes(n_views: int, degree: int, rank: int) -> tuple[int, int]:
    """Get the parameters per feature and the values per row."""
    if n_views:
        return rank, 1 + rank * n_views
    return 1 + rank * (degree - 1), 1 + rank * degree * (degree - 1) // 2


def draw_latent(latent: Floats, scores: Floats, classes: Indices, rng: Generator) -> None:
    """Redraw the noisy scores, given that each row's own class has the largest."""
    if len(latent) == 1:
        side = 2.0 * classes - 1
        latent[0] = side * _draw_truncated_normal(side * scores[0], 0.0, rng)
        return
    own = classes, np.arange(len(classes))
    latent[:] = -_draw_truncated_normal(-scores, -latent[own], rng)
    latent[own] = -np.inf
    latent[own] = _draw_truncated_normal(scores[own], latent.max(axis=0), rng)


def _draw_truncated_normal(mean: Floats, bound: Floats | float, rng: Generator) -> Floats:
    """Draw N(mean, 1) above `bound`, by inversion in logarithms to reach far tails."""
    log_tail = special.log_ndtr(mean - bound) - rng.standard_exponential(mean.shape)
    return np.asarray(mean - special.ndtri_exp(log_tail))
