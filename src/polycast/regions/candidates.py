"""The points that may serve as counterexamples, and the proof that one is unsafe."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.files.properties import (
    Case,
    Conjunction,
    Direction,
    Interval,
    Number,
    Property,
    round_upward,
)
from polycast.graph.nodes import Graph
from polycast.regions.problem import bound_outputs

# Input -> the exact weights of all inputs, and then the constant, that give its value.
type Substitutions = dict[int, list[Fraction]]


class Candidates(NamedTuple):
    """Candidates lie in a case's box as written, have the model's input type wherever the box has
    such a value, and meet the equations between inputs."""

    lower: Floats  # (cases, inputs)
    upper: Floats
    dtype: str
    integer_inputs: Indices
    dependent_inputs: Indices
    substitutions: Floats  # (dependent inputs, inputs + 1)

    def snap_points(self, cases: Indices, points: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        """Return a nearby candidate for each of (points, inputs), and whether it is in its box."""
        points, lower, upper = (
            points.astype(self.dtype).astype(float),
            self.lower[cases],
            self.upper[cases],
        )
        points[:, self.integer_inputs] = np.round(points[:, self.integer_inputs])
        points = np.clip(points, lower, upper)
        points[:, self.dependent_inputs] = (
            points @ self.substitutions[:, :-1].T + self.substitutions[:, -1]
        )
        clipped = np.clip(points, lower, upper)
        is_whole = (points[:, self.integer_inputs] % 1 == 0).all(axis=1)
        return clipped, (clipped == points).all(axis=1) & is_whole


def build_candidates(
    specification: Property, dtype: np.dtype[np.floating], substitutions: Substitutions
) -> Candidates:
    cases = specification.cases
    ends = np.array(
        [[_find_inner_ends(interval, dtype) for interval in case.intervals] for case in cases]
    )
    matrix = np.array(list(substitutions.values()), float).reshape(-1, ends.shape[1] + 1)
    indices = (
        np.array(list(inputs), np.int64)
        for inputs in (sorted(specification.integer_inputs), substitutions)
    )
    return Candidates(ends[..., 0], ends[..., 1], dtype.name, next(indices), next(indices), matrix)


def _find_inner_ends(interval: Interval, dtype: np.dtype[np.floating]) -> tuple[float, float]:
    """Return the least and greatest values of `dtype` in the interval, or else its midpoint."""
    ends = []
    for sign, offset in (1, interval.lower), (-1, interval.upper):
        end = dtype.type(
            np.clip(float(-offset.constant), -np.finfo(dtype).max, np.finfo(dtype).max)
        )
        if not offset.admits(Fraction(float(end))):
            end = np.nextafter(end, dtype.type(math.inf))
        ends.append(sign * float(end) + 0.0)
    return (ends[0], ends[1]) if ends[0] <= ends[1] else (float(interval.midpoint),) * 2


def solve_equations(cases: list[Case]) -> tuple[Substitutions, set[Direction]]:
    """Solve the equations between inputs that all conditions share. Return them too."""
    first, *others = (condition for case in cases for condition in case.conditions)
    equations = {
        direction
        for direction, (constant, is_closed) in first.items()
        if is_closed and not direction.outputs
        and first.get(direction.negate()) == (-constant, True)
        and all(c.get(d) == first[d] for c in others for d in (direction, direction.negate()))
    }  # fmt: skip
    substitutions: Substitutions = {}
    is_free = [
        -interval.lower.constant < interval.upper.constant for interval in cases[0].intervals
    ]
    for direction in sorted(equations):
        row = [Fraction(0)] * len(is_free) + [Fraction(first[direction].constant)]
        for i, weight in direction.inputs:
            row[i] = Fraction(weight)
        for i, substitution in substitutions.items():
            row = _substitute(row, i, substitution)
        if not (pivots := [i for i, free in enumerate(is_free) if free and row[i]]):
            continue
        pivot = min(pivots, key=lambda i: abs(row[i]))  # so that whole weights stay whole
        solved = [-weight / row[pivot] * (i != pivot) for i, weight in enumerate(row)]
        substitutions = {i: _substitute(other, pivot, solved) for i, other in substitutions.items()}
        substitutions[pivot] = solved
    return substitutions, equations


def _substitute(row: list[Fraction], index: int, substitution: list[Fraction]) -> list[Fraction]:
    return [
        a * (i != index) + row[index] * b
        for i, (a, b) in enumerate(zip(row, substitution, strict=True))
    ]


def is_proved_unsafe(
    graph: Graph, case: Case, point: Floats, candidates: Candidates, substitutions: Substitutions
) -> bool:
    """Return whether a candidate is proved to meet a condition of its case.

    An input that the property fixes at a value that is no float, as X_0 = 0.1 does, takes that
    exact value; the outputs must then be unsafe from there to the value in the model's input type.
    """
    exact = [
        Fraction(x) if interval.contains(Fraction(x)) else interval.midpoint
        for x, interval in zip(point.tolist(), case.intervals, strict=True)
    ]
    for i, row in substitutions.items():
        exact[i] = sum((weight * x for weight, x in zip(row, exact, strict=False)), row[-1])
    if not all(map(Interval.contains, case.intervals, exact, strict=True)):
        return False
    if any(exact[i].denominator != 1 for i in candidates.integer_inputs):
        return False
    ends = [[-round_upward(-x) for x in exact], [round_upward(x) for x in exact]]
    hull = np.array([*ends, point, point.astype(candidates.dtype)], float)
    lower, upper = bound_outputs(graph, hull.min(axis=0), hull.max(axis=0)).tolist()

    def is_met(condition: Conjunction) -> bool:
        for direction, offset in condition.items():
            lowest: Number = sum(weight * exact[i] for i, weight in direction.inputs)
            for j, weight in direction.outputs:
                if not math.isfinite(end := lower[j] if weight > 0 else upper[j]):
                    return False
                lowest += weight * Fraction(end)
            if not offset.admits(lowest):
                return False
        return True

    return any(map(is_met, case.conditions))
