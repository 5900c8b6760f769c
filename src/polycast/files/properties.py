"""Properties in exact arithmetic: a union of input boxes, each with its unsafe conditions."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

MIN_WEIGHT = Fraction(1, 10**100)  # relative to a form's largest, so that no float64 underflows

type Number = Fraction | int
type Terms = tuple[tuple[int, Number], ...]  # (index, weight) pairs


class Direction(NamedTuple):
    """A weighted sum of inputs and outputs, whose largest weight is 1 or -1."""

    inputs: Terms
    outputs: Terms

    def negate(self) -> Direction:
        return Direction(*(tuple((index, -weight) for index, weight in terms) for terms in self))


class Offset(NamedTuple):
    """Ordered so that the smaller of two offsets of one direction is the stronger claim."""

    constant: Number
    is_closed: bool

    def admits(self, value: Number) -> bool:
        return value + self.constant >= 0 if self.is_closed else value + self.constant > 0


# For each entry, direction + constant >= 0; or > 0 unless it `is_closed`.
type Conjunction = dict[Direction, Offset]


class Interval(NamedTuple):
    """x + lower.constant >= 0 and -x + upper.constant >= 0; each is strict unless it is closed."""

    lower: Offset
    upper: Offset

    def contains(self, value: Number) -> bool:
        return self.lower.admits(value) and self.upper.admits(-value)

    @property
    def midpoint(self) -> Fraction:
        return Fraction(self.upper.constant - self.lower.constant, 2)


class Case(NamedTuple):
    """A box of inputs. A point in it is unsafe if it meets any of the `conditions`."""

    intervals: tuple[Interval, ...]
    conditions: list[Conjunction]
    lower: list[float]  # the box, rounded outward
    upper: list[float]


class Property(NamedTuple):
    """It holds if no point of any case is unsafe."""

    cases: list[Case]
    integer_inputs: frozenset[int] = frozenset()
    output_count: int | None = None  # if the property declares it


def build_inequality(
    inputs: Mapping[int, Number], outputs: Mapping[int, Number], constant: Number, is_closed: bool
) -> list[Conjunction]:
    """Return the claim inputs · x + outputs · y + constant >= 0 as a union of conjunctions."""
    scale = max((max(w, -w) for w in (*inputs.values(), *outputs.values())), default=0)
    if scale == 0:
        return [{}] if Offset(constant, is_closed).admits(0) else []

    def normalise(weights: Mapping[int, Number]) -> Terms:
        terms = [(i, w if scale == 1 else Fraction(w, scale)) for i, w in weights.items() if w]
        if any(weight not in (1, -1) and -MIN_WEIGHT < weight < MIN_WEIGHT for _, weight in terms):
            raise ValueError("its weights differ by a factor of more than 1e100")
        return tuple(sorted((i, int(w) if w in (1, -1) else w) for i, w in terms))

    constant = constant if scale == 1 else Fraction(constant, scale)
    if not -1e300 < constant < 1e300:
        raise ValueError("its constant is past the limit of 1e300")
    return [{Direction(normalise(inputs), normalise(outputs)): Offset(constant, is_closed)}]


def intersect(conjunction: Conjunction, other: Conjunction) -> Conjunction:
    """Add the claims of `other` to `conjunction`, and return it."""
    for direction, offset in other.items():
        conjunction[direction] = min(conjunction.get(direction, offset), offset)
    return conjunction


def build_cases(
    union: Iterable[Conjunction], input_count: int, integer_inputs: frozenset[int] = frozenset()
) -> list[Case]:
    """Take the input bounds out of each conjunction, and group them by box. Omit empty boxes."""
    ends = [[Direction(((i, sign),), ()) for sign in (1, -1)] for i in range(input_count)]
    cases: dict[tuple[Interval, ...], Case | None] = {}
    for conjunction in union:
        condition = dict(conjunction)
        for i, directions in enumerate(ends):
            for side, direction in zip(("lower", "upper"), directions, strict=True):
                if direction not in condition:
                    raise ValueError(f"X_{i} has no {side} bound")
                if i in integer_inputs:
                    constant, is_closed = condition[direction]
                    whole = math.floor(constant) if is_closed else math.ceil(constant) - 1
                    condition[direction] = Offset(whole, True)
        intervals = tuple(Interval(*map(condition.pop, directions)) for directions in ends)
        if intervals not in cases:
            lower = [0.0 - round_upward(interval.lower.constant) for interval in intervals]
            upper = [round_upward(interval.upper.constant) for interval in intervals]
            is_empty = not all(interval.contains(interval.midpoint) for interval in intervals)
            cases[intervals] = None if is_empty else Case(intervals, [], lower, upper)
        if (case := cases[intervals]) is not None:
            # If the whole box is unsafe, one of its bounds serves as the condition.
            case.conditions.append(condition or {ends[0][0]: intervals[0].lower})
    return [case for case in cases.values() if case is not None]


def round_upward(number: Number) -> float:
    """Return the least float64 at or above `number`."""
    nearest = float(number)
    return math.nextafter(nearest, math.inf) if nearest < number else nearest
