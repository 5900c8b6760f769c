"""Least squares with every term up to an order, in the Chebyshev basis on the data's box."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from polycast.base import progress
from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError, TooLargeError
from polycast.fitting.least_squares import RankDeficiencyError, solve_least_squares
from polycast.polynomial.basis import evaluate_chebyshev, from_chebyshev
from polycast.polynomial.box import Box
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import DenseTermSet, TermSet
from polycast.polynomial.terms import check_term_count

MAX_TERMS = 5000
MAX_ORDER = 40
BLOCK_VALUES = 2**17  # rows × terms held at once


@dataclass(frozen=True)
class Samples:
    """The rows to fit: (inputs, rows) `columns`, since NumPy is slow along short rows."""

    columns: Floats
    targets: Floats  # (rows, outputs)
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]

    @cached_property
    def box(self) -> Box:
        return Box(self.columns.min(axis=1), self.columns.max(axis=1))

    @cached_property
    def radii(self) -> Floats:
        return self.box.upper / 2 - self.box.lower / 2

    def scale_rows(self, rows: Indices) -> Floats:
        """Map these rows into [-1, 1], as (rows, inputs). A constant column is 0."""
        offsets = self.columns.take(rows, axis=1) - self.box.center[:, None]
        return (offsets / np.where(self.radii > 0, self.radii, 1.0)[:, None]).T

    def build_polynomial(self, terms: TermSet, coefficients: Floats) -> Representation:
        """Wrap the coefficients of powers of the offsets from the box's centre."""
        center, names = self.box.center[None].copy(), (self.input_names, self.output_names)
        coefficients = np.ascontiguousarray(coefficients)
        return Representation(terms, coefficients[None], center, *names, data_box=self.box)


def split_rows(row_count: int, holdout_count: int, rng: np.random.Generator) -> list[Indices]:
    """List the training rows, then the held-out rows if there are any."""
    is_held_out = np.zeros(row_count, np.bool_)
    is_held_out[rng.choice(row_count, holdout_count, replace=False)] = True
    return [rows for rows in map(np.flatnonzero, (~is_held_out, is_held_out)) if len(rows)]


def fit_dense(
    samples: Samples, order: int, ridge: float, holdout: float, rng: np.random.Generator
) -> tuple[list[Representation], list[Indices]]:
    """Fit the training rows and then all rows; also return the groups of `split_rows`."""
    (row_count, output_count), variables = samples.targets.shape, np.flatnonzero(samples.radii)
    check_term_count(len(samples.columns), order, output_count)
    size = check_term_count(len(variables), order)
    if size + output_count > MAX_TERMS or order > MAX_ORDER:
        raise TooLargeError(
            f"Order {order} has {size:,} terms, for {output_count:,} outputs; the limits are order "
            f"{MAX_ORDER} and {MAX_TERMS:,} terms and outputs. Lower the order, or use "
            'order="auto".'
        )
    terms = DenseTermSet(tuple(variables.tolist()), order if len(variables) else 0)
    used = _find_used_terms(samples, terms)
    if row_count < len(used) and ridge == 0:
        raise InputError(
            f"Order {order} has {len(used):,} terms, which {row_count:,} rows do not determine. "
            'Lower the order, use order="auto", give more rows, or set ridge (--ridge).'
        )
    holdout_count = min(int(holdout * row_count), row_count - (1 if ridge else len(used)))
    groups = split_rows(row_count, holdout_count, rng)
    width = size + output_count
    step = max(512, BLOCK_VALUES // width)

    def iterate_blocks(rows: Indices) -> Iterator[tuple[Floats, Floats]]:
        memory = np.empty(width * step)
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            block = memory[: width * len(part)].reshape(width, -1)
            evaluate_chebyshev(samples.scale_rows(part)[:, variables], terms.order, block[:size])
            block[size:] = samples.targets.take(part, axis=0).T
            yield (block[:size] if len(used) == size else block[used]).T, block[size:].T
            progress.report_progress("Fitting", start / len(rows))

    penalties = np.r_[0.0, np.full(len(used) - 1, ridge)]
    try:
        blocks = [partial(iterate_blocks, rows) for rows in groups]
        solutions = solve_least_squares(blocks, output_count, penalties)
    except RankDeficiencyError as error:
        raise InputError(_describe_deficiency(samples, order, len(used), error.rank)) from error
    fits = []
    for solution in solutions:
        series = np.zeros((1, size, output_count))
        series[0, used] = solution
        coefficients = from_chebyshev(series, samples.radii[None, variables], terms.order)
        dense = DenseTermSet(tuple(range(len(samples.columns))), order)
        fits.append(samples.build_polynomial(terms, coefficients[0]).with_terms(dense))
    return fits, groups


def _find_used_terms(samples: Samples, terms: TermSet) -> Indices:
    """Omit the powers of a column that has two values: on those, they are linear in it."""
    sides = zip(samples.columns, samples.box.lower, samples.box.upper, strict=True)
    is_binary = [
        all(((part == lower) | (part == upper)).all() for part in (column[:64], column))
        for column, lower, upper in sides
    ]
    factors = terms.list_factors()
    is_power = (factors[:, 1:] == factors[:, :-1]) & np.append(is_binary, False)[factors[:, 1:]]
    return np.flatnonzero(~is_power.any(axis=1))


def _describe_deficiency(samples: Samples, order: int, term_count: int, rank: int) -> str:
    cause = "some columns are functions of others, or too few of their combinations occur"
    for name, column in zip(samples.input_names, samples.columns, strict=True):
        if 2 < (count := len(np.unique(column))) <= order:
            cause = f"{name!r} has only {count} distinct values"
    return (
        f"The data do not determine a polynomial of order {order}: they fix {rank:,} of its "
        f"{term_count:,} coefficients, because {cause}. Lower the order, drop a column, use "
        'order="auto", or set ridge (--ridge).'
    )
