"""Polynomial constraints as sums of products of linear factors, built from parsed text."""

import math
from typing import NoReturn

from polycast.base.errors import InputError, PolycastError, TooLargeError
from polycast.tracing.expressions import reduce_expression
from polycast.tracing.parser import Operation, Relation, raise_text_error

MAX_DEGREE = 32
MAX_TERM_OPERATIONS = 500_000
MAX_FACTOR_VARIABLES = 4  # a bracket of more variables is multiplied out

# A factor (((i, a), ...), c) is Σ a·x_i - c, and a sum maps sorted factors to their coefficient.
# Kept whole, (x - 1e6)^2 and (x - y)^2 escape the cancellation that multiplying out would bring.
type Factor = tuple[tuple[tuple[int, float], ...], float]
type Sum = dict[tuple[Factor, ...], float]


class NotPolynomialError(InputError):
    """A text uses a function, divides by a variable, or has a fractional or negative power."""


def build_offset_factor(variable: int, center: float = 0.0) -> Factor:
    """The factor x - center."""
    return ((variable, 1.0),), center


def expand_relation(relation: Relation) -> Sum:
    """The relation's margin as a polynomial."""
    expander = _Expander(relation.text)
    terms = reduce_expression(relation.margin, expander.apply_operation)
    if not all(map(math.isfinite, terms.values())):
        expander.raise_error("a coefficient overflows float64. Rescale the constraint")
    return terms


class _Expander:
    def __init__(self, text: str) -> None:
        self.text, self.column, self.operation_count = text, 1, 0

    def raise_error(self, problem: str, error_type: type[PolycastError] = InputError) -> NoReturn:
        raise_text_error(self.text, self.column, problem, error_type)

    def apply_operation(self, operation: Operation, operands: list[Sum]) -> Sum:
        self.column = operation.column
        is_constant = bool(operands) and not any(operands[-1])
        constant = operands[-1][()] if is_constant else math.nan
        match operation.name:
            case "number":
                return {(): float(operation.value)}
            case "variable":
                return {(build_offset_factor(int(operation.value)),): 1.0}
            case "negate":
                return self.add_terms({}, operands[0], -1.0)
            case "+" | "-":
                return self.add_terms(operands[0], operands[1], 1 if operation.name == "+" else -1)
            case "*":
                return self.multiply_terms(*operands)
            case "/" if is_constant and constant:
                return self.multiply_terms(operands[0], {(): 1 / constant})
            case "^" if constant >= 0 and constant.is_integer():
                power: Sum = {(): 1.0}
                for _ in range(int(constant)):
                    power = self.multiply_terms(power, operands[0])
                return power
        return self.raise_error(f"{operation.name!r} makes it non-polynomial", NotPolynomialError)

    def add_terms(self, total: Sum, terms: Sum, scale: float) -> Sum:
        """total += scale · terms."""
        self.count_operations(len(terms))
        for factors, coefficient in terms.items():
            total[factors] = total.get(factors, 0.0) + scale * coefficient
        return total

    def multiply_terms(self, left: Sum, right: Sum) -> Sum:
        self.count_operations(len(left) * len(right))
        if max(map(len, left)) + max(map(len, right)) > MAX_DEGREE:
            self.raise_error(f"the degree exceeds the limit of {MAX_DEGREE}", TooLargeError)
        if any(left) and any(right):
            left, right = _as_factor(left), _as_factor(right)
        result: Sum = {}
        for first, a in left.items():
            for second, b in right.items():
                factors = tuple(sorted(first + second))
                result[factors] = result.get(factors, 0.0) + a * b
        return result

    def count_operations(self, count: int) -> None:
        self.operation_count += count
        if self.operation_count > MAX_TERM_OPERATIONS:
            self.raise_error(
                f"multiplying out takes over {MAX_TERM_OPERATIONS:,} operations. Simplify it",
                TooLargeError,
            )


def _as_factor(terms: Sum) -> Sum:
    """a·x + b·y + c as the single term a·(x + (b/a)·y + c/a); any other sum as it is."""
    if not 2 <= len(terms) <= MAX_FACTOR_VARIABLES + (() in terms) or max(map(len, terms)) > 1:
        return terms
    # Only products make other factors, so these are plain variables.
    slopes = sorted((factors[0][0][0][0], a) for factors, a in terms.items() if factors)
    lead = slopes[0][1]
    if not all(1e-30 * abs(a) < abs(lead) for a in terms.values()):
        return terms
    return {((tuple((i, a / lead) for i, a in slopes), -terms.get((), 0.0) / lead),): lead}
