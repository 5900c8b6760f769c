"""VNN-LIB 1 files: SMT-LIB assertions about the inputs X_0, X_1, ... and the outputs Y_0, ..."""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise

from polycast.base.errors import InputError
from polycast.files.access import PathLike, read_text
from polycast.files.properties import (
    Conjunction,
    Number,
    Property,
    build_cases,
    build_inequality,
    intersect,
)

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 64
MAX_COPIED_BOUNDS = 5_000_000  # alternatives × bounds, when disjunctions are multiplied out
MAX_FACTOR = 2**8192  # for a numerator or denominator: products are exact, and would grow

_TOKEN = re.compile(r';[^\n]*|([()]|"[^"]*"|\|[^|]*\||[^\s();]+)')
_VARIABLE = re.compile(r"([XY])_(0|[1-9][0-9]{0,8})")
_NUMBER = re.compile(r"[-+]?([0-9]{1,400}(\.[0-9]{0,1100})?|\.[0-9]{1,1100})([eE][-+]?[0-9]{1,3})?")
# Each relation between a and b, as claims (sign, is_closed) that sign · (a - b) >= 0.
_RELATIONS = {
    ">=": [(1, True)], ">": [(1, False)], "<=": [(-1, True)], "<": [(-1, False)],
    "=": [(1, True), (-1, True)],
}  # fmt: skip
_IGNORED_COMMANDS = (
    "set-logic",
    "set-info",
    "set-option",
    "check-sat",
    "get-model",
    "get-value",
    "exit",
)

type _Term = str | _Group
type _Sum = dict[str, Number]  # the weight of each variable, and under "" the constant


class _Group(list[_Term]):
    """The terms between two brackets; `offset` is where it starts in the text."""

    offset = 0


class _SyntaxError(ValueError):
    def __init__(self, offset: int, problem: str) -> None:
        super().__init__(problem)
        self.offset = offset


def read_property(path: PathLike, is_box_only: bool = False) -> Property:
    """Read a file. If `is_box_only`, skip the assertions about outputs, and allow only bounds."""
    text = read_text(path, MAX_BYTES)
    try:
        return _Reader(is_box_only).read_commands(_parse(text))
    except ValueError as error:
        line = text.count("\n", 0, error.offset) + 1 if isinstance(error, _SyntaxError) else None
        remedy = "or give the box directly" if is_box_only else "and compares weighted sums"
        raise InputError(
            f"Cannot use {path}{f', line {line}' if line else ''}: {error}. Give a VNN-LIB 1 text "
            f"file that bounds every input X_i by two finite numbers, {remedy}."
        ) from error


def _parse(text: str) -> Iterator[_Group]:
    """Yield each command in turn."""
    stack: list[_Group] = []
    for match in _TOKEN.finditer(text):
        if (token := match[1]) is None:
            continue
        if token == "(":
            stack.append(_Group())
            stack[-1].offset = match.start()
            if len(stack) > MAX_DEPTH:
                raise _SyntaxError(match.start(), f"brackets nest more than {MAX_DEPTH} deep")
        elif not stack:
            raise _SyntaxError(match.start(), f"{_quote(token)} stands outside any command")
        elif token != ")":
            stack[-1].append(token)
        elif len(stack) == 1:
            yield stack.pop()
        else:
            stack[-2].append(stack[-1])
            stack.pop()
    if stack:
        raise _SyntaxError(stack[0].offset, "a bracket is never closed")


class _Reader:
    """Multiplies the assertions out into a union of conjunctions, within one budget."""

    def __init__(self, is_box_only: bool) -> None:
        self.is_box_only, self.copied_count = is_box_only, 0
        self.declared: dict[str, set[int]] = {"X": set(), "Y": set()}
        self.integer_inputs: set[int] = set()

    def read_commands(self, commands: Iterator[_Group]) -> Property:
        assertions = []
        for command in commands:
            match command:
                case ["declare-const", str(name), sort] | ["declare-fun", str(name), [], sort]:
                    self._declare(command, name, sort)
                case ["assert", _]:
                    assertions.append(command)
                case [name, *_] if name in _IGNORED_COMMANDS:
                    pass
                case _:
                    raise _SyntaxError(
                        command.offset, f"{_quote(command)} is not a VNN-LIB 1 command"
                    )
        for letter, indices in self.declared.items():
            if max(indices, default=-1) >= len(indices) or not (indices or letter == "Y"):
                raise ValueError(
                    f"the variables are not declared as {letter}_0, {letter}_1, ... without gaps"
                )
        union = self._conjoin([self._expand(command[1], command, False) for command in assertions])
        integer_inputs = frozenset(self.integer_inputs)
        if not (cases := build_cases(union, len(self.declared["X"]), integer_inputs)):
            raise ValueError("it allows no input, as when a lower bound is above upper")
        return Property(cases, integer_inputs, len(self.declared["Y"]) or None)

    def _declare(self, command: _Group, name: str, sort: _Term) -> None:
        if (match := _VARIABLE.fullmatch(name)) is None:
            raise _SyntaxError(
                command.offset, f"{_quote(name)} is not a name of the form X_i or Y_j"
            )
        letter, index = match[1], int(match[2])
        if index in self.declared[letter]:
            raise _SyntaxError(command.offset, f"{name} is declared twice")
        if sort == "Int" and letter == "X":
            self.integer_inputs.add(index)
        elif sort != "Real":
            raise _SyntaxError(
                command.offset,
                f"{name} has the sort {_quote(sort)}, but must be Real, or Int for an input",
            )
        self.declared[letter].add(index)

    def _expand(self, formula: _Term, parent: _Group, is_negated: bool) -> list[Conjunction]:
        group = formula if isinstance(formula, _Group) else parent
        match formula:
            case "true" | "false":
                return [{}] if (formula == "true") != is_negated else []
            case ["not", part]:
                return self._expand(part, group, not is_negated)
            case ["and" | "or" as operator, *parts] if parts or operator == "and":
                unions = [self._expand(part, group, is_negated) for part in parts]
                return self._join(unions, (operator == "and") != is_negated)
            case ["=>", premise, result]:
                unions = [
                    self._expand(premise, group, not is_negated),
                    self._expand(result, group, is_negated),
                ]
                return self._join(unions, is_negated)
            case _ if self.is_box_only and not _mentions_input(formula):
                return [{}]
            case [str(relation), _, _, *_] if relation in _RELATIONS:
                flip = -1 if is_negated else 1
                try:
                    unions = [
                        self._compare(left, right, sign * flip, is_closed != is_negated)
                        for left, right in pairwise(map(self._read_sum, group[1:]))
                        for sign, is_closed in _RELATIONS[relation]
                    ]
                except ValueError as error:
                    raise _SyntaxError(group.offset, f"in {_quote(group)}, {error}") from None
                return self._join(unions, not is_negated)
        raise _SyntaxError(
            group.offset, f"{_quote(formula)} is not a comparison, and, or, not or =>"
        )

    def _compare(self, left: _Sum, right: _Sum, sign: int, is_closed: bool) -> list[Conjunction]:
        difference = _add_sums([(sign, left), (-sign, right)])
        constant = difference.pop("", 0)
        inputs, outputs = (
            {int(name[2:]): weight for name, weight in difference.items() if name[0] == letter}
            for letter in "XY"
        )
        if self.is_box_only and len(inputs) + len(outputs) > 1:
            raise ValueError("the comparison is not a bound on one input")
        return build_inequality(inputs, outputs, constant, is_closed)

    def _read_sum(self, term: _Term) -> _Sum:
        match term:
            case str() if match := _VARIABLE.fullmatch(term):
                declared = self.declared[match[1]]
                if declared and int(match[2]) not in declared:
                    raise ValueError(f"{term} is not declared")
                return {term: 1}
            case str() if _NUMBER.fullmatch(term):
                return {"": Fraction(term)}
            case ["+", *parts] if parts:
                return _add_sums([(1, self._read_sum(part)) for part in parts])
            case ["-", first, *rest]:
                subtracted = [(-1, self._read_sum(part)) for part in rest or [first]]
                return _add_sums([(1, self._read_sum(first)), *subtracted] if rest else subtracted)
            case ["*" | "/" as operator, first, *rest] if rest:
                product = self._read_sum(first)
                for factor in map(self._read_sum, rest):
                    if operator == "*" and product.keys() == {""}:
                        product, factor = factor, product
                    if factor.keys() != {""} or (operator == "/" and not factor[""]):
                        break
                    scale = factor[""] if operator == "*" else Fraction(1, factor[""])
                    product = _add_sums([(scale, product)])
                    if any(
                        max(abs(w.numerator), w.denominator) > MAX_FACTOR for w in product.values()
                    ):
                        break
                else:
                    return product
        raise ValueError(f"{_quote(term)} is not a number, a variable, or a weighted sum of those")

    def _join(self, unions: list[list[Conjunction]], is_conjunction: bool) -> list[Conjunction]:
        if is_conjunction:
            return self._conjoin(unions)
        return _remove_duplicates([conjunction for union in unions for conjunction in union])

    def _conjoin(self, unions: list[list[Conjunction]]) -> list[Conjunction]:
        result: list[Conjunction] = [{}]
        for union in sorted(unions, key=len):
            if len(result) == len(union) == 1:
                intersect(result[0], union[0])
                continue
            for one, other in (result, union), (union, result):
                self.copied_count += len(other) * sum(len(conjunction) + 4 for conjunction in one)
            if self.copied_count > MAX_COPIED_BOUNDS:
                raise ValueError("its disjunctions (or) give too many alternatives")
            result = [intersect(dict(a), b) for a in result for b in union]
        return _remove_duplicates(result)


def _add_sums(terms: Sequence[tuple[Number, _Sum]]) -> _Sum:
    total: _Sum = {}
    for scale, weights in terms:
        for name, weight in weights.items():
            scaled = weight if scale == 1 else -weight if scale == -1 else scale * weight
            total[name] = total[name] + scaled if name in total else scaled
    return total


def _remove_duplicates(union: list[Conjunction]) -> list[Conjunction]:
    if len(union) < 2:
        return union
    return list({frozenset(conjunction.items()): conjunction for conjunction in union}.values())


def _mentions_input(term: _Term) -> bool:
    return term.startswith("X_") if isinstance(term, str) else any(map(_mentions_input, term))


def _quote(term: _Term) -> str:
    def format_term(part: _Term) -> str:
        return part if isinstance(part, str) else f"({' '.join(map(format_term, part[:6]))})"

    return repr(format_term(term)[:80])
