"""Equations and constraints as text, such as "x^2 + sin(y) <= 1". Text is parsed, never run.

relations = sum, relation, sum, {relation, sum}         relation: = == <= >= < > ≤ ≥
sum       = product, {("+" | "-"), product}
product   = power, {("*" | "/"), power}
power     = signs, atom, [("^" | "**"), signs, atom]    signs: {"+" | "-"}
atom      = number | name | "(", sum, ")" | function, "(", sum, {",", sum}, ")"
"""

import math
import operator
import re
import sys
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, NoReturn

import numpy as np

from polycast.base.arrays import format_list
from polycast.base.errors import InputError, PolycastError, TooLargeError

MAX_LENGTH = 100_000
MAX_DEPTH = 50
MAX_EXACT_BITS = 4096  # a constant with a longer numerator or denominator is rounded to float64

# Each takes floats, arrays and symbolic tensors alike.
OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
    "^": operator.pow, "negate": operator.neg,
}  # fmt: skip
FUNCTIONS: dict[str, np.ufunc] = {
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos,
    "atan": np.arctan, "atan2": np.arctan2, "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
    "exp": np.exp, "log": np.log, "log10": np.log10, "sqrt": np.sqrt, "hypot": np.hypot,
    "abs": np.absolute, "sign": np.sign, "min": np.minimum, "max": np.maximum,
}  # fmt: skip

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
# The relation as written -> (as stored, whether the operands are swapped).
_RELATIONS = {
    "=": ("=", False), "==": ("=", False), ">=": (">=", False), "≥": (">=", False),
    ">": (">", False), "<=": (">=", True), "≤": (">=", True), "<": (">", True),
}  # fmt: skip


class Operation(NamedTuple):
    """One step of a stack machine: pop `operand_count` values and push the result."""

    name: str  # "number", "variable", or a key of OPERATORS or FUNCTIONS
    operand_count: int
    value: Fraction | int  # the number, or the variable's index
    column: int  # in the text, from 1


# Postfix order, so that a long sum needs no recursion. Constant subexpressions are folded.
type Expression = tuple[Operation, ...]


class Relation(NamedTuple):
    """left = right, left >= right or left > right. `text` is the whole text that states it."""

    left: Expression
    right: Expression
    operator: str
    text: str

    @property
    def margin(self) -> Expression:
        """left - right."""
        return *self.left, *self.right, Operation("-", 2, 0, self.right[-1].column)


def parse_expression(
    text: str, variables: Mapping[str, int], constants: Mapping[str, float] | None = None
) -> Expression:
    """Parse a formula. `variables` maps each name to its index, `constants` to its value."""
    parser = _Parser(text, variables, constants or {})
    expression = parser.parse_operand()
    if parser.token:
        parser.reject_token("an operator (+ - * / ^)")
    return expression


def parse_relations(
    text: str, variables: Mapping[str, int], constants: Mapping[str, float] | None = None
) -> list[Relation]:
    """Parse a relation, or a chain of them such as "-1 <= x <= 1"."""
    parser = _Parser(text, variables, constants or {})
    relations, previous = [], parser.parse_operand()
    while symbol := parser.accept(*_RELATIONS):
        stored, is_swapped = _RELATIONS[symbol]
        current = parser.parse_operand()
        left, right = (current, previous) if is_swapped else (previous, current)
        relations.append(Relation(left, right, stored, text))
        previous = current
    if parser.token or not relations:
        parser.reject_token("an operator (+ - * / ^) or a relation (= <= >=)")
    return relations


def quote_text(text: str) -> str:
    """A user's text for a message: shortened, with control characters escaped."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def raise_text_error(
    text: str, column: int, problem: str, error_type: type[PolycastError] = InputError
) -> NoReturn:
    raise error_type(f"In {quote_text(text)}, at character {column}: {problem}.")


class _Parser:
    """Recursive descent. Each `parse_` method appends its operations to `output`."""

    def __init__(
        self, text: str, variables: Mapping[str, int], constants: Mapping[str, float]
    ) -> None:
        if len(text) > MAX_LENGTH:
            raise TooLargeError(
                f"The text has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Shorten it."
            )
        self.text, self.variables, self.constants = text, variables, {"pi": math.pi, **constants}
        # Names such as "x[0]" or "pitch rate" are matched whole, the longest first.
        names = [n for n in (*variables, *constants) if n in text and not re.fullmatch(r"\w*", n)]
        escaped = [re.escape(name) + r"(?!\w)" for name in sorted(names, key=len, reverse=True)]
        pattern = "|".join([*escaped, _NUMBER, r"\w+", r"\*\*|[<>=]=|\S"])
        self.tokens = [(match.group(), match.start() + 1) for match in re.finditer(pattern, text)]
        self.tokens.append(("", len(text) + 1))
        self.index = 0
        self.output: list[Operation] = []

    @property
    def token(self) -> str:
        return self.tokens[self.index][0]

    @property
    def column(self) -> int:
        return self.tokens[self.index][1]

    def accept(self, *choices: str) -> str:
        """Consume and return the next token if it is one of `choices`; otherwise return ""."""
        token = self.token if self.token in choices else ""
        self.index += bool(token)
        return token

    def reject_token(self, expected: str) -> NoReturn:
        actual = quote_text(self.token) if self.token else "the end"
        raise_text_error(self.text, self.column, f"expected {expected}, but found {actual}")

    def parse_operand(self) -> Expression:
        self.output = []
        self.parse_sum(0)
        return tuple(self.output)

    def parse_sum(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            problem = f"brackets nest more than {MAX_DEPTH} deep. Remove some"
            raise_text_error(self.text, self.column, problem, TooLargeError)
        self.parse_product(depth)
        while symbol := self.accept("+", "-"):
            column = self.column
            self.parse_product(depth)
            self.emit_operation(symbol, 2, column)

    def parse_product(self, depth: int) -> None:
        self.parse_power(depth)
        while symbol := self.accept("*", "/"):
            column = self.column
            self.parse_power(depth)
            self.emit_operation(symbol, 2, column)

    def parse_power(self, depth: int, is_exponent: bool = False) -> None:
        is_negative, start = False, self.column
        while sign := self.accept("+", "-"):
            is_negative ^= sign == "-"
        self.parse_atom(depth)
        if is_exponent and self.token in ("^", "**"):
            self.reject_token("brackets, since a^b^c is ambiguous")
        if self.accept("^", "**"):
            column = self.column
            self.parse_power(depth, is_exponent=True)
            self.emit_operation("^", 2, column)
        if is_negative:
            self.emit_operation("negate", 1, start)

    def parse_atom(self, depth: int) -> None:
        token, column = self.tokens[self.index]
        if self.accept("("):
            self.parse_sum(depth + 1)
            if not self.accept(")"):
                self.reject_token("an operator or ')'")
        elif token in FUNCTIONS and self.tokens[self.index + 1][0] == "(":
            self.index += 2
            for separator in "," * (FUNCTIONS[token].nin - 1) + ")":
                self.parse_sum(depth + 1)
                if not self.accept(separator):
                    self.reject_token(f"an operator or '{separator}'")
            self.emit_operation(token, FUNCTIONS[token].nin, column)
        elif re.fullmatch(_NUMBER, token):
            rounded = float(self.accept(token))  # 1e-999999999 must not be expanded
            is_exact = 0 < rounded < math.inf and len(token) <= 1000
            self.emit_number(Fraction(token) if is_exact else rounded, column)
        elif token and token in self.variables:
            self.output.append(Operation("variable", 0, self.variables[self.accept(token)], column))
        elif token and token in self.constants:
            self.emit_number(self.constants[self.accept(token)], column)
        elif token.isidentifier() and self.tokens[self.index + 1][0] == "(":
            self.reject_token(f"a function ({', '.join(FUNCTIONS)})")
        else:
            names = format_list([quote_text(name) for name in (*self.variables, *self.constants)])
            self.reject_token(f"a number, '(' or a name ({names})")

    def emit_number(self, value: Fraction | float, column: int) -> None:
        if not -sys.float_info.max <= value <= sys.float_info.max:
            raise_text_error(self.text, column, "a constant is undefined or overflows float64")
        exact = Fraction(value)
        if _count_bits(exact) > MAX_EXACT_BITS:
            exact = Fraction(float(exact))
        self.output.append(Operation("number", 0, exact, column))

    def emit_operation(self, name: str, operand_count: int, column: int) -> None:
        operands = self.output[-operand_count:]
        if name == "/" and operands[1].name == "number" and operands[1].value == 0:
            raise_text_error(self.text, column, "the divisor is 0")
        if all(operand.name == "number" for operand in operands):
            del self.output[-operand_count:]
            self.emit_number(_fold_constants(name, [Fraction(x.value) for x in operands]), column)
        else:
            self.output.append(Operation(name, operand_count, 0, column))


def _fold_constants(name: str, operands: list[Fraction]) -> Fraction | float:
    """The value of an operation on numbers: exact for rational arithmetic, otherwise rounded."""
    if name == "^":
        base, exponent = operands
        is_short = _count_bits(base) * abs(exponent) <= MAX_EXACT_BITS
        if base and exponent.denominator == 1 and is_short:
            return base ** int(exponent)
    elif name in OPERATORS:
        return Fraction(OPERATORS[name](*operands))
    with np.errstate(all="ignore"):
        return float(FUNCTIONS.get(name, np.power)(*map(float, operands)))


def _count_bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
