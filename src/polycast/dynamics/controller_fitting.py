"""Sparse polynomials that imitate a controller on the states that its loop visits.

For each order, backward elimination from the dense least-squares fit ranks the monomials. A
polynomial of a given size then takes the order whose leading monomials fit best.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.graph.model import Model
from polycast.polynomial.box import Box
from polycast.polynomial.representation import Representation
from polycast.polynomial.sparse_terms import SparseTermSet
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.terms import count_terms

MAX_ORDER = 10
MAX_MONOMIALS = 1_100  # of one order
JITTER = 0.02  # of each state's range; trajectories alone leave the fit ill-conditioned
MIN_INPUT_EFFECT = 0.2  # of a control's range
MAX_DOUBLING_COUNT = 16  # of an input's range
# Large coefficients that cancel make a loop hard to prove, since an enclosure bounds the truncation
# of each monomial separately. So a scaled coefficient c of degree d costs RIDGE · (d - 1)² · c².
RIDGE = 3e-6
ORDER_PENALTY = 1.1  # a higher order is harder to prove, so it must fit this much better
SIZE_GROWTH = 1.12
MINIMAX_ROUNDS = 12
CLIP_ROUNDS = 5
SATURATION_BAND = 0.02  # of a control's range: this near its extreme, it counts as saturated
MIN_SATURATED_FRACTION = 0.1  # of the visited states, for a clip to be tried


class Samples(NamedTuple):
    """States, the controller's outputs at them, and whether each was visited or is jittered."""

    states: Floats
    controls: Floats
    is_visited: NDArray[np.bool_]

    def join(self, other: Samples) -> Samples:
        return Samples._make(map(np.concatenate, zip(self, other, strict=True)))


@dataclass(frozen=True, eq=False)
class SparsePolynomial:
    """Σ_t coefficients[t] · Π_j z[factors[t, j]], where z = (x - center) / scale and z[-1] = 1.

    The sum is then limited to `clip`, which is (2, outputs) and may be infinite.
    """

    center: Floats
    scale: Floats
    clip: Floats
    factors: Indices  # (terms, order), padded with -1
    support: NDArray[np.bool_]  # (terms, outputs): the coefficients that may be non-zero
    coefficients: Floats
    ridge: float = RIDGE

    def __call__(self, states: Floats) -> Floats:
        return (self.evaluate_monomials(states) @ self.coefficients).clip(*self.clip)

    @property
    def constant_count(self) -> int:
        return int(self.support.sum() + np.isfinite(self.clip).sum())

    @property
    def penalties(self) -> Floats:
        degrees: Indices = (self.factors >= 0).sum(axis=1)
        return np.asarray(self.ridge * (np.maximum(degrees - 1.0, 0) ** 2 + 1e-5), np.float64)

    def evaluate_monomials(self, states: Floats) -> Floats:
        """(count, terms)."""
        z = np.vstack([((states - self.center) / self.scale).T, np.ones(len(states))])
        monomials: Floats = z[self.factors[:, 0]]
        for column in self.factors.T[1:]:
            monomials *= z[column]
        return np.transpose(monomials)

    def fit_samples(self, samples: Samples, is_minimax: bool) -> Self:
        """Least squares; or if `is_minimax`, nearly the least maximum error on visited states."""
        monomials, coefficients = self.evaluate_monomials(samples.states), 0 * self.coefficients
        for output, rows in enumerate(self.support.T):
            rounds = MINIMAX_ROUNDS * is_minimax
            clip, penalties = self.clip[:, output], self.penalties[rows]
            fit = _fit_weighted(monomials[:, rows], penalties, samples, output, clip, rounds)
            coefficients[rows, output] = fit[0]
        return replace(self, coefficients=coefficients)

    def build_representation(self, controller: Model, region: Box) -> Representation:
        """The polynomial on `region`, in the controller's own inputs and outputs."""
        divisors = np.append(self.scale, 1.0)[self.factors].prod(axis=1)
        terms, rows = SparseTermSet.from_factors(self.factors, range(controller.n_inputs))
        coefficients = np.zeros((1, terms.count_terms(), controller.n_outputs))
        coefficients[0, rows] = self.coefficients / divisors[:, None]
        center = np.where(np.isin(np.arange(len(self.center)), self.factors), self.center, 0.0)
        names = controller.input_names, controller.output_names
        clip = self.clip.copy() if np.isfinite(self.clip).any() else None
        return Representation(terms, coefficients, center[None], *names, box=region, clip=clip)


def sample_controller(
    controller: Model, visited: Floats, errors: Floats, ranges: Floats, count: int
) -> Samples:
    """Label `count` of the visited states, and a jittered copy of each.

    A quarter are those with the largest `errors`, and the others are random.
    """
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(visited))[: count - count // 4]
    visited = visited[np.union1d(rows, np.argsort(-errors)[: count // 4])]
    states = np.vstack([visited, visited + JITTER * ranges * rng.normal(size=visited.shape)])
    controls, is_visited = controller(states), np.arange(len(states)) < len(visited)
    is_defined = np.isfinite(controls).all(axis=1)
    return Samples(states[is_defined], controls[is_defined], is_visited[is_defined])


def find_input_ranges(controller: Model, visited: Floats, control_ranges: Floats) -> Floats:
    """The range of each input, widened until it changes some control by MIN_INPUT_EFFECT.

    A fit could otherwise use a huge gain on an input that barely varies, and so amplify the
    remainders of an enclosure.
    """
    states = np.random.default_rng(0).choice(visited, 32)
    ranges: Floats = np.ptp(visited, axis=0)
    controls, max_range = controller(states), ranges.max()
    for index in np.flatnonzero(ranges):
        steps = np.minimum(ranges[index] * 2.0 ** np.arange(MAX_DOUBLING_COUNT + 1), max_range)
        shifted = np.tile(states, (len(steps), 1, 1))
        shifted[:, :, index] += steps[:, None]
        outputs = controller(shifted.reshape(-1, len(ranges))).reshape(-1, *controls.shape)
        is_weak = (np.abs(outputs - controls) < MIN_INPUT_EFFECT * control_ranges).all(axis=(1, 2))
        ranges[index] = steps[np.cumprod(is_weak[:-1]).sum()]
    return ranges


def find_saturation(controls: Floats) -> Floats:
    """(2, outputs): each extreme at which many of the (count, outputs) controls lie, or ∓inf."""
    extremes = np.stack([controls.min(axis=0), controls.max(axis=0)])
    is_near = np.abs(controls - extremes[:, None]) < SATURATION_BAND * np.ptp(controls, axis=0)
    is_saturated = is_near.mean(axis=1) >= MIN_SATURATED_FRACTION
    return np.where(is_saturated, extremes.astype(np.float32), [[-np.inf], [np.inf]])


class _Ranking(NamedTuple):
    """The monomials of one order, best first, for one output."""

    factors: Indices
    errors: Floats  # [k]: the weighted root-mean-square error with the first k


def iterate_supports(
    samples: Samples,
    ranges: Floats,
    units: Floats,
    clip: Floats,
    max_offset: float,
    is_minimax: bool,
) -> Iterator[SparsePolynomial]:
    """Yield polynomials of growing size, with coefficients still to be fitted.

    Each new term goes to the output whose error is largest in its `units`: the maximum error if
    `is_minimax`, and else the root-mean-square. An input is centred at 0 if the middle of its
    values is within `max_offset` times its entry in `ranges` of that.
    """
    visited = samples.states[samples.is_visited]
    lower, upper = visited.min(axis=0), visited.max(axis=0)
    # A centre of 0 needs no storage, and one that is a float32 needs no rounding.
    middle = lower / 2 + upper / 2
    center = middle.astype(np.float32).astype(np.float64)
    center[np.abs(middle) <= max_offset * ranges] = 0.0
    scale = np.maximum(np.maximum(upper - center, center - lower), ranges / 2) + 1e-300
    variables = np.flatnonzero(upper - lower > 1e-9 * np.abs(middle))
    empty = SparsePolynomial(center, scale, clip, np.full((1, 1), -1), np.ones(0, bool), np.ones(0))
    rankings: list[list[_Ranking]] = [[] for _ in units]  # by output, then by order - 1

    def select_monomials(output: int, count: int) -> tuple[float, Indices]:
        """The best error with `count` monomials, or inf if there are not so many, and those."""
        known = rankings[output]
        while not known or (
            len(known) < MAX_ORDER
            and len(variables)
            and count_terms(len(variables), len(known)) <= 3 * count
            and count_terms(len(variables), len(known) + 1) <= MAX_MONOMIALS
        ):
            dense = DenseTermSet(tuple(range(len(variables))), len(known) + 1).list_factors()
            template = replace(empty, factors=np.append(variables, -1)[dense])
            known.append(_rank_monomials(template, samples, output, is_minimax))
        options = [
            (ranking.errors[count] * ORDER_PENALTY**order, order)
            for order, ranking in enumerate(known)
            if count < len(ranking.errors)
        ]
        error, order = min(options, default=(np.inf, 0))
        factors = known[order].factors[:count]
        if is_minimax and error < np.inf:
            template = replace(empty, factors=factors)
            monomials, limits = template.evaluate_monomials(samples.states), clip[:, output]
            solution = _fit_weighted(monomials, template.penalties, samples, output, limits, 3)[0]
            residuals = (monomials @ solution).clip(*limits) - samples.controls[:, output]
            error = np.abs(residuals[samples.is_visited]).max()
        return float(error), factors

    counts = np.zeros(len(units), int)
    selected = [select_monomials(output, 0) for output in range(len(units))]
    priorities, next_size = np.array([error for error, _ in selected]) / units, 1.0
    while priorities.max() >= 0:
        output = int(priorities.argmax())
        error, factors = select_monomials(output, counts[output] + 1)
        priorities[output] = error / units[output] if error < np.inf else -1
        if error < np.inf:
            counts[output], selected[output] = len(factors), (error, factors)
        if counts.sum() >= next_size or priorities.max() < 0:
            next_size = max(counts.sum() + 1, SIZE_GROWTH * counts.sum())
            yield _merge_outputs(empty, [factors for _, factors in selected])


def _rank_monomials(
    template: SparsePolynomial, samples: Samples, output: int, is_minimax: bool
) -> _Ranking:
    """Remove monomials one at a time, each time the one whose loss raises the error least."""
    monomials, clip = template.evaluate_monomials(samples.states), template.clip[:, output]
    solution, gram, squared_error = _fit_weighted(
        monomials, template.penalties, samples, output, clip, 3 * is_minimax
    )
    inverse, remaining = np.linalg.inv(gram), np.arange(len(gram))
    errors = [squared_error]
    for last in reversed(range(len(gram))):
        # Without monomial i the squared error rises by c_i² / (G⁻¹)_ii.
        losses = solution[: last + 1] ** 2 / np.abs(inverse.diagonal()[: last + 1])
        pair = [int(losses.argmin()), last]
        for array in (solution, remaining, inverse, inverse.T):
            array[pair] = array[pair[::-1]]
        column = inverse[:last, last] / inverse[last, last]
        solution[:last] -= solution[last] * column
        inverse[:last, :last] -= np.outer(column, inverse[last, :last])
        errors.append(errors[-1] + losses.min())
    return _Ranking(template.factors[remaining], np.sqrt(errors[::-1]))


def _fit_weighted(
    monomials: Floats,
    penalties: Floats,
    samples: Samples,
    output: int,
    clip: Floats,
    minimax_rounds: int,
) -> tuple[Floats, Floats, float]:
    """The coefficients, the Gram matrix and the weighted squared error for one output.

    Each round of Lawson's method moves weight to the visited states with the largest errors. A
    saturated sample has almost no weight while the polynomial is past the clip there.
    """
    controls, is_visited = samples.controls[:, output], samples.is_visited
    is_saturated = np.abs(controls - clip[:, None]) < SATURATION_BAND * np.ptp(controls)
    weights = np.where(is_visited, 1.0, 0.1 if minimax_rounds else 1.0)
    targets, is_clipped = controls, np.zeros(len(controls), bool)
    for remaining in reversed(range(1 + minimax_rounds + CLIP_ROUNDS * is_saturated.any())):
        roots = np.sqrt(np.where(is_clipped, 0.01, 1.0) * weights / weights.sum())
        weighted = monomials * roots[:, None]
        gram = weighted.T @ weighted
        gram[np.diag_indices_from(gram)] += penalties
        solution = np.linalg.solve(gram, (roots * targets) @ weighted)
        values = monomials @ solution
        errors = np.abs(values.clip(*clip) - controls)
        is_clipped = is_saturated[0] & (values < clip[0]) | is_saturated[1] & (values > clip[1])
        targets = np.where(is_clipped, values, controls)
        if 0 < remaining <= minimax_rounds:
            updated = weights[is_visited] * (errors[is_visited] + 1e-300)
            weights[is_visited] = 0.02 + updated / updated.mean()
    return solution, gram, float(((roots * errors) ** 2).sum() + penalties @ solution**2)


def _merge_outputs(template: SparsePolynomial, selections: list[Indices]) -> SparsePolynomial:
    order = max(factors.shape[1] for factors in selections)
    padded = [np.pad(f, ((0, 0), (0, order - f.shape[1])), constant_values=-1) for f in selections]
    factors, rows = np.unique(np.vstack(padded), axis=0, return_inverse=True)
    support = np.zeros((len(factors), len(selections)), bool)
    support[rows, np.repeat(np.arange(len(selections)), list(map(len, selections)))] = True
    return replace(template, factors=factors, support=support, coefficients=np.zeros(support.shape))
